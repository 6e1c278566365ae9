"""Notes the checkpoints that a fit saves, and the one that it resumes from, so that restarts can be linked up later.

A job that is restarted leaves one record for each attempt. Nothing is put into a checkpoint to link them. Instead, both
the attempt that saves a checkpoint and the attempt that loads it describe the checkpoint in their own records:

    first attempt:   "saved":        {"path": "/runs/last.ckpt", "global_step": 20, "hash": "9f2c...", "steps": 20}
    second attempt:  "resumed_from": {"path": "/runs/last.ckpt", "global_step": 20, "hash": "9f2c..."}

``record/jobs.py`` matches the two. A path is not enough for that, since last.ckpt is overwritten again and again, and a
file may be moved. So the description has the global step and a hash of a few weights too.
"steps" counts the steps that the saving attempt had made. If that attempt went on to make 25, the restart lost 5.
"""

import hashlib
import os
from collections.abc import Mapping
from threading import get_native_id
from typing import Any

import torch

from lightning_steptime.base.patches import Function
from lightning_steptime.base.urls import public_url
from lightning_steptime.lightning import run_length
from lightning_steptime.lightning.probes.trainer_probe import TrainerProbe
from lightning_steptime.record.schema import Checkpoint, CheckpointFacts

_HASHED_TENSORS = 8  # at most
_HASHED_VALUES = 8  # of each tensor


class Checkpoints(TrainerProbe):
    """The probe that describes each checkpoint which passes through the strategy's save and load methods on rank 0.

    ``_saving`` and ``_loading`` take the strategy's method and return its replacement. Their own work runs through
    ``guarded``, which gives None after an error, so that a fault here cannot break the user's save or load.
    """

    name = "the record of checkpoints"

    def on_setup(self) -> None:
        self._resumed_from: Checkpoint | None = None
        self._has_started = False  # whether the first epoch has begun
        if self.loop.rank == 0:
            self.patches.wrap(self.trainer.strategy, "save_checkpoint", self._saving)
            self.patches.wrap(self.trainer.strategy, "load_checkpoint", self._loading)

    def on_start(self) -> None:
        self._has_started = True

    def facts(self) -> CheckpointFacts:
        return {"resumed_from": self._resumed_from} if self._resumed_from else {}

    def _saving(self, save: Function) -> Function:
        def saving(checkpoint: Any, filepath: Any, *args: Any, **kwargs: Any) -> Any:
            # Describe the checkpoint before saving it, since some strategies take the dictionary apart.
            described = self.guarded(self._describe_if_training, checkpoint, filepath)
            result = save(checkpoint, filepath, *args, **kwargs)
            if described:
                self.guarded(self._note_saved, described)
            return result

        return saving

    def _describe_if_training(self, checkpoint: Any, path: Any) -> Checkpoint | None:
        """Describe the checkpoint if the training thread is saving it during training, and otherwise return None."""
        return _describe(checkpoint, path) if self._has_started and get_native_id() == self.timeline.thread else None

    def _note_saved(self, checkpoint: Checkpoint) -> None:
        """Write the save to the record at once, since a job that is being preempted may be killed right after it."""
        self.run.record_now({"saved": {**checkpoint, "steps": self.run.counter.steps_done()}})

    def _loading(self, load: Function) -> Function:
        def loading(checkpoint_path: Any, *args: Any, **kwargs: Any) -> Any:
            checkpoint = load(checkpoint_path, *args, **kwargs)
            self.guarded(self._note_loaded, checkpoint, checkpoint_path)
            return checkpoint

        return loading

    def _note_loaded(self, checkpoint: Any, path: Any) -> None:
        """Keep the checkpoint that the fit resumes from, which is the first one loaded before training begins."""
        # `is_resumed` is False without a `ckpt_path`, and for the checkpoint with which the Tuner undoes its trials.
        if not (self._has_started or self._resumed_from) and run_length.is_resumed(self.trainer):
            self._resumed_from = _describe(checkpoint, path)


def _describe(checkpoint: Mapping[str, Any], path: Any) -> Checkpoint:
    # Two attempts may reach one local file by different relative paths or links, so the real path is recorded.
    # `public_url` removes the login and the query from a URL, since they may hold secrets.
    path = str(path) if "://" in str(path) else os.path.realpath(str(path))
    return {"path": public_url(path), "global_step": int(checkpoint.get("global_step", 0)), "hash": _hash(checkpoint)}


def _hash(checkpoint: Mapping[str, Any]) -> str:
    """Return a hash of the first few values of a few weight tensors, which is cheap however large the model is.

    The result is "" if no tensor is suitable, as in a sharded checkpoint. The hash then counts as unknown.
    Changing which values are hashed would keep new attempts from matching the saves in existing records.
    """
    tensors = [
        value
        for value in checkpoint.get("state_dict", {}).values()
        # Take only plain, dense tensors with readable data. A sharded tensor is a subclass, and a meta tensor is empty.
        if type(value) is torch.Tensor and (value.is_cpu or value.is_cuda) and value.layout == torch.strided
        # Of those, take floats of 16 bits or more, and only if `view(-1)` can flatten them without a copy.
        if value.is_floating_point() and value.element_size() > 1 and value.is_contiguous()
    ]
    # Spread the choice over the model, and always include its last tensor. Of 20, these are 19, 16, 13 and so on to 1.
    stride = len(tensors) // _HASHED_TENSORS + 1
    spread = tensors[::-stride]
    values = [each.detach().view(-1)[:_HASHED_VALUES].tolist() for each in spread]
    return hashlib.sha256(repr(values).encode()).hexdigest()[:16] if values else ""
