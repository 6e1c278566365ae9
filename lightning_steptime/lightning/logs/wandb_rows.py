"""Adds our points to a W&B run without making rows of our own.

Each row advances W&B's step, and W&B drops whatever the user then logs with a lower ``step=``. So a point joins the row
that is open, which the user's next write or the run's end completes. Of several points in one row, the last is kept.
"""

import posixpath
import sys
from typing import Any


def syncs_tensorboard() -> bool:
    """Tell whether W&B reads TensorBoard's event files, as it does with ``sync_tensorboard=True``."""
    return bool(getattr(sys.modules.get("wandb"), "patched", {}).get("tensorboard"))


class WandbRows:
    """Writes points to one W&B run, each with its step under a key of ours.

    ``trainer/global_step`` stays the user's: it belongs to the whole row, and W&B copies its last value to later rows.
    """

    def __init__(self, run: Any, prefix: str) -> None:
        self._run = run
        self._prefix = prefix
        self._defined: set[str] = set()

    def add(self, step: int, metrics: dict[str, float]) -> None:
        step_key = self._prefix + _step_key(metrics)
        row = {self._prefix + key: value for key, value in metrics.items()}
        if step_key not in self._defined:
            self._run.define_metric(step_key, hidden=True)
            self._defined.add(step_key)
        for key in row.keys() - self._defined:
            # By its whole name, since a pattern would compete with Lightning's `*`.
            self._run.define_metric(key, step_metric=step_key)
            self._defined.add(key)
        self._run.log({**row, step_key: step}, commit=False)


def _step_key(metrics: dict[str, float]) -> str:
    """Return the key for a point's x axis: ``steptime/step``, ``steptime/epoch/step`` or the like.

    A step's point and an epoch's point may share a row, so each kind has its own key, in the folder of its metrics.
    """
    folders = [posixpath.dirname(key) for key in metrics if key.startswith("steptime/")]
    return f"{min(folders, key=len, default='steptime')}/step"
