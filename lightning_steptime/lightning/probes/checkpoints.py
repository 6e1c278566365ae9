"""Notes the checkpoints that a fit saves, and the one that it resumes from.

That is how the attempts of a restarted job are later joined, and the steps that a restart lost are counted.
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
    """Records the checkpoints by which a resumed run is linked to the one before. It puts nothing into them."""

    name = "the record of checkpoints"

    def on_setup(self) -> None:
        self._resumed_from: Checkpoint | None = None
        self._has_started = False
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
            described = self.guarded(self._describe_if_ours, checkpoint, filepath)
            result = save(checkpoint, filepath, *args, **kwargs)
            if described:
                self.guarded(self._note_saved, described)
            return result

        return saving

    def _describe_if_ours(self, checkpoint: Any, path: Any) -> Checkpoint | None:
        """Describe the checkpoint, or return None if it is saved before the first epoch or by another thread."""
        return _describe(checkpoint, path) if self._has_started and get_native_id() == self.timeline.thread else None

    def _note_saved(self, checkpoint: Checkpoint) -> None:
        self.run.record_now({"saved": {**checkpoint, "steps": self.run.counter.steps_done()}})

    def _loading(self, load: Function) -> Function:
        def loading(checkpoint_path: Any, *args: Any, **kwargs: Any) -> Any:
            checkpoint = load(checkpoint_path, *args, **kwargs)
            self.guarded(self._note_loaded, checkpoint, checkpoint_path)
            return checkpoint

        return loading

    def _note_loaded(self, checkpoint: Any, path: Any) -> None:
        if not (self._has_started or self._resumed_from) and run_length.is_resumed(self.trainer):
            self._resumed_from = _describe(checkpoint, path)


def _describe(checkpoint: Mapping[str, Any], path: Any) -> Checkpoint:
    path = str(path) if "://" in str(path) else os.path.realpath(str(path))
    return {"path": public_url(path), "global_step": int(checkpoint.get("global_step", 0)), "hash": _hash(checkpoint)}


def _hash(checkpoint: Mapping[str, Any]) -> str:
    """Return a hash of a few weights, which identifies a checkpoint that was moved. It is empty for a sharded one."""
    tensors = [
        value
        for value in checkpoint.get("state_dict", {}).values()
        if type(value) is torch.Tensor and (value.is_cpu or value.is_cuda) and value.layout == torch.strided
        if value.is_floating_point() and value.element_size() > 1 and value.is_contiguous()
    ]
    stride = len(tensors) // _HASHED_TENSORS + 1
    spread = tensors[::-stride]  # from the last tensor backwards
    values = [each.detach().view(-1)[:_HASHED_VALUES].tolist() for each in spread]
    return hashlib.sha256(repr(values).encode()).hexdigest()[:16] if values else ""
