"""This module adds charts of several scalars to TensorBoard, and the findings and the summary as text."""

import re
import textwrap
from typing import Any

from fsspec.core import url_to_fs

from lightning_steptime.lightning.logs.loggers import key_prefix, may_write_to
from lightning_steptime.lightning.namespaces import Trainer, is_a
from lightning_steptime.record.buckets import STEP_BUCKETS

PART = "the TensorBoard charts"

_LAYOUT_TAG = b"custom_scalars__config__"
# A run with more is one that is resumed, and has its layout already. Searching it would delay the training.
_MAX_SEARCHED_BYTES = 4_000_000


def add_charts(trainer: Trainer) -> None:
    """Add our layout to each run that has none. TensorBoard shows a run's last one, so the user's always wins."""
    for logger in _tensorboard_loggers(trainer):
        if _may_have_layout(logger):
            continue
        prefix = re.escape(key_prefix(logger))
        charts = {
            "Step time by bucket (ms)": ["Multiline", [f"{prefix}steptime/{name}_ms$" for name in STEP_BUCKETS]],
            "Learning rate: live and expected": ["Multiline", [f"{prefix}lr/.*$", f"{prefix}lr_expected/.*$"]],
            "Host memory and its limit (MB)": ["Multiline", [f"{prefix}steptime/(host|workers)_memory.*$"]],
            "GPU memory and its limit (MB)": ["Multiline", [f"{prefix}steptime/device_memory.*$"]],
        }
        logger.experiment.add_custom_scalars({"lightning-steptime": charts})


def _may_have_layout(logger: Any) -> bool:
    logger.experiment.flush()
    filesystem, folder = url_to_fs(logger.log_dir)
    files = [file for file in filesystem.ls(folder, detail=True) if "tfevents" in file["name"].rpartition("/")[2]]
    if sum(file["size"] for file in files) > _MAX_SEARCHED_BYTES:
        return True
    return any(_LAYOUT_TAG in filesystem.cat_file(file["name"]) for file in files)


def add_text(trainer: Trainer, tag: str, text: str, step: int) -> None:
    """Write the text to each TensorBoard logger and flush it, since the job may be killed before the next flush."""
    for logger in _tensorboard_loggers(trainer):
        # Indented, it is a Markdown code block that no name inside it can close.
        logger.experiment.add_text(key_prefix(logger) + tag, textwrap.indent(text, "    "), step)
        logger.experiment.flush()


def _tensorboard_loggers(trainer: Trainer) -> list[Any]:
    return [logger for logger in trainer.loggers if is_a(logger, "TensorBoardLogger") and may_write_to(logger)]
