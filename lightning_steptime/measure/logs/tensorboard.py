"""Writes scalars, charts, pictures and text to one TensorBoard run."""

import re
import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from fsspec.core import url_to_fs

PART = "the TensorBoard charts"

_LAYOUT_TAG = b"custom_scalars__config__"
# A run with more is one that is resumed, and has its layout already. Searching it would delay the training.
_MAX_SEARCHED_BYTES = 4_000_000


@dataclass(frozen=True)
class Board:
    """One TensorBoard run. TensorBoard is slow to import, so each method imports what it needs."""

    add_summary: Callable[[Any, int], object]
    flush: Callable[[], object]
    folder: str | None = None
    """The folder of a run that is the user's, and may have a layout already."""
    prefix: str = ""

    def add_scalars(self, step: int, metrics: dict[str, float]) -> None:
        """Write all metrics as one event, which costs far less than an event for each."""
        from tensorboard.compat.proto.summary_pb2 import Summary

        summary = Summary()
        for key, value in metrics.items():
            summary.value.add(tag=self.prefix + key, simple_value=value)
        self.add_summary(summary, step)

    def add_charts(self, charts: dict[str, list[str]]) -> None:
        """Add charts that overlay the keys which match some patterns, unless the run has a layout of its own."""
        from torch.utils.tensorboard.summary import custom_scalars

        if not self._may_have_layout():
            prefix = re.escape(self.prefix)
            layout = {title: ["Multiline", [f"{prefix}{key}$" for key in keys]] for title, keys in charts.items()}
            self.add_summary(custom_scalars({"lightning-steptime": layout}), 0)

    def _may_have_layout(self) -> bool:
        if self.folder is None:
            return False
        self.flush()
        filesystem, folder = url_to_fs(self.folder)
        files = [file for file in filesystem.ls(folder, detail=True) if "tfevents" in file["name"].rpartition("/")[2]]
        if sum(file["size"] for file in files) > _MAX_SEARCHED_BYTES:
            return True
        return any(_LAYOUT_TAG in filesystem.cat_file(file["name"]) for file in files)

    def add_text(self, tag: str, text: str, step: int) -> None:
        """Write the text and flush it, since the job may be killed before the next flush."""
        from torch.utils.tensorboard import summary

        # Indented, it is a Markdown code block that no name inside it can close.
        self.add_summary(summary.text(self.prefix + tag, textwrap.indent(text, "    ")), step)
        self.flush()
