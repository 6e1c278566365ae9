"""Writes scalars, pictures and text to one TensorBoard run."""

import struct
import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

PART = "the picture and the text in TensorBoard"  # what a warning calls this code if it fails
_RGB = 3  # TensorBoard's code for this color space


@dataclass(frozen=True)
class Board:
    """One TensorBoard run. TensorBoard is slow to import, so each method imports what it needs."""

    add_summary: Callable[[Any, int], object]
    flush: Callable[[], object]
    prefix: str = ""

    def add_scalars(self, step: int, metrics: dict[str, float]) -> None:
        """Write all metrics as one event, which costs far less than an event for each."""
        from tensorboard.compat.proto.summary_pb2 import Summary

        summary = Summary()
        for key, value in metrics.items():
            summary.value.add(tag=self.prefix + key, simple_value=value)
        self.add_summary(summary, step)

    def add_image(self, tag: str, png: bytes, step: int) -> None:
        from tensorboard.compat.proto.summary_pb2 import Summary

        width, height = struct.unpack_from(">II", png, offset=16)  # in the PNG's header
        image = Summary.Image(height=height, width=width, colorspace=_RGB, encoded_image_string=png)
        self.add_summary(Summary(value=[Summary.Value(tag=self.prefix + tag, image=image)]), step)

    def add_text(self, tag: str, text: str, step: int) -> None:
        """Write the text and flush it, since the job may be killed before the next flush."""
        from torch.utils.tensorboard import summary

        # Indented, it is a Markdown code block that no name inside it can close.
        self.add_summary(summary.text(self.prefix + tag, textwrap.indent(text, "    ")), step)
        self.flush()
