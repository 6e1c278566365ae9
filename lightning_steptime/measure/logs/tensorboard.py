"""Writes scalars, charts and text through TensorBoard's ``SummaryWriter``."""

import re
import textwrap
from dataclasses import dataclass
from typing import Any

from fsspec.core import url_to_fs

from lightning_steptime.record.buckets import STEP_BUCKETS

PART = "the TensorBoard charts"

_LAYOUT_TAG = b"custom_scalars__config__"
# A run with more is one that is resumed, and has its layout already. Searching it would delay the training.
_MAX_SEARCHED_BYTES = 4_000_000


@dataclass(frozen=True)
class Board:
    """One TensorBoard run: its ``SummaryWriter``, its folder, and the prefix that its keys get."""

    writer: Any
    folder: str
    prefix: str = ""

    def add_scalars(self, step: int, metrics: dict[str, float]) -> None:
        """Write all metrics as one event, which costs far less than an event for each."""
        from tensorboard.compat.proto.summary_pb2 import Summary  # slow to import

        summary = Summary()
        for key, value in metrics.items():
            summary.value.add(tag=self.prefix + key, simple_value=value)
        self.writer.file_writer.add_summary(summary, step)

    def add_charts(self) -> None:
        """Add our layout if the run has none. TensorBoard shows a run's last one, so the user's always wins."""
        if self._may_have_layout():
            return
        prefix = re.escape(self.prefix)
        charts = {
            "Step time by bucket (ms)": ["Multiline", [f"{prefix}steptime/{name}_ms$" for name in STEP_BUCKETS]],
            "Learning rate: live and expected": ["Multiline", [f"{prefix}lr/.*$", f"{prefix}lr_expected/.*$"]],
            "Host memory and its limit (MB)": ["Multiline", [f"{prefix}steptime/(host|workers)_memory.*$"]],
            "GPU memory and its limit (MB)": ["Multiline", [f"{prefix}steptime/device_memory.*$"]],
        }
        self.writer.add_custom_scalars({"lightning-steptime": charts})

    def _may_have_layout(self) -> bool:
        self.writer.flush()
        filesystem, folder = url_to_fs(self.folder)
        files = [file for file in filesystem.ls(folder, detail=True) if "tfevents" in file["name"].rpartition("/")[2]]
        if sum(file["size"] for file in files) > _MAX_SEARCHED_BYTES:
            return True
        return any(_LAYOUT_TAG in filesystem.cat_file(file["name"]) for file in files)

    def add_text(self, tag: str, text: str, step: int) -> None:
        """Write the text and flush it, since the job may be killed before the next flush."""
        # Indented, it is a Markdown code block that no name inside it can close.
        self.writer.add_text(self.prefix + tag, textwrap.indent(text, "    "), step)
        self.writer.flush()
