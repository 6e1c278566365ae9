"""Notices when code reads a value that changes as a fit goes on, such as ``global_step``.

A schedule that reads such a value cannot be replayed, that is, run ahead of the training to predict its LRs.
Watching for reads changes classes permanently, so it is only for a process that will not go on to train.
"""

from collections.abc import Callable
from typing import Any

import torch

from lightning_steptime.lightning import internals
from lightning_steptime.lightning.namespaces import Trainer, is_users
from lightning_steptime.schedule.replay.replayer import Replay

_TRAINER_PROGRESS = ("global_step", "current_epoch", "callback_metrics", "logged_metrics", "is_last_batch")
_LOOP_PROGRESS = ("global_step", "batch_idx", "total_batch_idx")


def report_reads_of_progress(trainer: Trainer, on_read: Callable[[str], None]) -> None:
    """Call ``on_read`` with the name of each of Lightning's progress counters that is read from now on."""
    epoch_loop = internals.EPOCH_LOOP.of(trainer)
    _watch(type(trainer), _TRAINER_PROGRESS, on_read)
    _watch(type(epoch_loop), _LOOP_PROGRESS, on_read)


def watch_replay(trainer: Trainer, replay: Replay) -> None:
    """Have the replay note reads of Lightning's counters, and of the user's attributes that are None, empty or 0."""
    report_reads_of_progress(trainer, replay.progress_read.append)
    for owner in users_objects(trainer):
        _watch(type(owner), unset_attributes(owner), replay.unset_read.append)


def users_objects(trainer: Trainer) -> list[Any]:
    """Return the module, and the callbacks that are neither Lightning's nor ours."""
    return [trainer.lightning_module, *(each for each in trainer.callbacks if is_users_code(type(each)))]


def is_users_code(function_or_class: object) -> bool:
    module = getattr(function_or_class, "__module__", None) or ""
    return is_users(function_or_class) and not module.startswith("lightning_steptime.")


def unset_attributes(owner: Any) -> tuple[str, ...]:
    """Return the names of the user's own attributes that are None, empty or 0, as a counter is before training."""
    values = dict(vars(owner))
    if isinstance(owner, torch.nn.Module):
        values |= dict(owner.named_buffers(recurse=False))
        bases = (kind for kind in type(owner).__mro__ if kind.__name__ == "LightningModule" and not is_users(kind))
        blank_module = next(bases, torch.nn.Module)()  # its attributes are Lightning's or torch's, not the user's
        for name in vars(blank_module):
            values.pop(name, None)
    return tuple(name for name, value in values.items() if _is_unset(value))


def _is_unset(value: Any) -> bool:
    if type(value) is torch.Tensor:  # a scalar on a GPU is not read, and counts as unset
        return value.numel() == 1 and not (value.is_cpu and value.item())
    return value is None or (type(value) in (int, float, list, dict) and not value)


def _watch(kind: Any, names: tuple[str, ...], on_read: Callable[[str], None]) -> None:
    get = kind.__getattribute__

    def watching(self: object, name: str) -> Any:
        if name in names:
            on_read(name)
        return get(self, name)

    if names:
        kind.__getattribute__ = watching
