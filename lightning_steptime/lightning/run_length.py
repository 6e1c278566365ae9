"""Reads from a Trainer how long its fit will really be, how far it has come, and what in it may affect the LR.

An LR schedule is right only for one length of run, so the LR check needs the true one. The Trainer's own numbers
mislead with streams, resumed runs and some callbacks, and the corrections for those are here.

``internals.NAME.of(x)`` reads a private attribute of Lightning's from ``x``, and ``is_a`` tests for a class by name.
"""

import math
from collections.abc import Sized
from pathlib import PurePath
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from lightning_steptime.lightning import internals
from lightning_steptime.lightning.loops import replicas, train_loaders
from lightning_steptime.lightning.namespaces import Trainer, is_a, is_users


def plan_fields(trainer: Trainer, batch: int, batches_seen: int | None) -> dict[str, Any]:
    """Return what is left of the run, as arguments for the ``Plan`` that the schedule's rules count updates with.

    ``batch`` counts this epoch's finished batches. ``batches_seen`` is the length of the last whole epoch, if any.
    """
    loaders = train_loaders(trainer)
    swa = _callback(trainer, "StochasticWeightAveraging")
    # SWA adds an epoch without updates to the Trainer's max_epochs.
    max_epochs = trainer.max_epochs if swa is None else internals.SWA_EPOCHS.of(swa)
    timer = _callback(trainer, "Timer")
    sampler = getattr(loaders[0], "batch_sampler", None) if loaders else None
    size = getattr(sampler, "batch_size", None)
    length = _batches_per_epoch(trainer, batches_seen)
    # After some resumes Lightning has counted an epoch twice. It stops by that count, so the run has one epoch fewer.
    lost_epochs = internals.EPOCHS_PROCESSED.of(trainer) - trainer.current_epoch
    has_time_limit = timer is not None and timer.time_remaining() is not None
    return {
        "batches_per_epoch": length,
        "max_epochs": None if max_epochs is None or max_epochs < 0 else max_epochs - lost_epochs,
        "max_steps": None if trainer.max_steps == -1 else trainer.max_steps,
        "accumulation": _accumulation(trainer),
        "epoch": trainer.current_epoch,
        "batch": min(batch, length - 1) if length else batch,  # resumed at an epoch's end, it runs one more batch
        "updates_done": trainer.global_step,  # under manual optimization, the sum over all optimizers
        "world_size": trainer.world_size,
        "replicas": replicas(trainer),  # the ranks that read different data
        "num_nodes": trainer.num_nodes,
        "batch_size": size if isinstance(size, int) else None,
        "optimizers": len(trainer.optimizers),
        "may_stop_early": bool(_callback(trainer, "EarlyStopping")) or has_time_limit,
        # For a loader without a length, the number is only the Trainer's limit, and the epoch may end sooner.
        "length_is_a_limit": not batches_seen and length is not None and not all(map(_has_len, loaders)),
        "swa_epoch": swa.swa_start if swa else None,
        # Whether the batches left over at an epoch's end make an update. Under DeepSpeed they do not.
        "updates_on_short_window": not trainer.strategy.handles_gradient_accumulation,
        "is_manual": not trainer.lightning_module.automatic_optimization,
    }


def _has_len(loader: Any) -> bool:
    return isinstance(loader.dataset if isinstance(loader, DataLoader) else loader, Sized)


def _accumulation(trainer: Trainer) -> tuple[tuple[int, int], ...]:
    """Return pairs of an epoch and the gradient accumulation from that epoch on."""
    schedule = _callback(trainer, "GradientAccumulationScheduler")
    if schedule is None:
        return ((0, trainer.accumulate_grad_batches),)
    changes = dict(schedule.scheduling)
    epoch = trainer.current_epoch
    if is_resumed(trainer):  # an epoch that is resumed in its middle skips the hook that applies the schedule
        changes[epoch] = trainer.accumulate_grad_batches
        changes[epoch + 1] = schedule.get_accumulate_grad_batches(epoch + 1)
    return tuple(sorted(changes.items()))


def _batches_per_epoch(trainer: Trainer, batches_seen: int | None) -> int | None:
    # This is one rank's share of the batches, with `limit_train_batches` applied.
    stated = trainer.num_training_batches
    streams = any(isinstance(getattr(loader, "dataset", None), IterableDataset) for loader in train_loaders(trainer))
    is_unreliable = math.isinf(stated) or streams  # a stream may be shorter than it says, or than its limit
    if batches_seen and is_unreliable and not trainer.reload_dataloaders_every_n_epochs:
        return int(min(batches_seen, stated))
    return None if math.isinf(stated) else int(stated)


def batches_done_in_epoch(trainer: Trainer) -> int:
    return int(internals.BATCHES_PROCESSED.of(trainer))


def scheduler_calls(trainer: Trainer) -> int:
    """Return how often Lightning has called ``lr_scheduler_step``."""
    return int(internals.SCHEDULER_CALLS.of(trainer))


def closes_step(trainer: Trainer) -> bool:
    """Tell whether the current batch is the last of its gradient accumulation window."""
    return not internals.SHOULD_ACCUMULATE.of(trainer)()


def is_resumed(trainer: Trainer) -> bool:
    """Tell whether the fit resumes from a checkpoint, other than one with which the Tuner undoes its trial steps."""
    name = PurePath(str(trainer.ckpt_path)).name
    return trainer.ckpt_path is not None and not name.startswith((".lr_find_", ".scale_batch_size_"))


def has_lr_finder(trainer: Trainer) -> bool:
    return _callback(trainer, "LearningRateFinder") is not None


def warms_up_by_hand(trainer: Trainer) -> bool:
    """Tell whether the LR may be set beside a scheduler on purpose: in ``optimizer_step``, or by fine-tuning."""
    return is_users(trainer.lightning_module.optimizer_step) or _callback(trainer, "BaseFinetuning") is not None


def monitors_of(trainer: Trainer, class_name: str, metric: str | None) -> list[Any]:
    """Return the callbacks of this class, EarlyStopping or ModelCheckpoint, that follow this metric."""
    callbacks: list[Any] = [callback for callback in trainer.callbacks if is_a(callback, class_name)]
    return [callback for callback in callbacks if metric and callback.monitor == metric]


def batches_between_validations(trainer: Trainer) -> int | None:
    """Return the batches between validations if those fall within an epoch, and otherwise None."""
    every = trainer.val_check_batch
    length = trainer.num_training_batches
    return int(every) if trainer.enable_validation and every and every < length else None


def name_of_logged(trainer: Trainer, value: object) -> str | None:
    """Return the name under which this very object was logged, without computing or syncing pending metrics."""
    return next((name for name, logged in internals.CALLBACK_METRICS.of(trainer).items() if logged is value), None)


def _callback(trainer: Trainer, class_name: str) -> Any:
    return next((callback for callback in trainer.callbacks if is_a(callback, class_name)), None)
