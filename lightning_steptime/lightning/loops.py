"""Reads the position and loaders of Lightning's loops."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from lightning_steptime.base import internals
from lightning_steptime.lightning.namespaces import Trainer, is_a
from lightning_steptime.measure.batches import batch_shape as batch_shape


def logging_step(trainer: Trainer) -> int:
    """Return the step at which ``self.log`` lands now. Unlike ``global_step``, it ticks once a step in every mode."""
    return int(internals.LOGGING_STEP.of(trainer))


def logging_step_reader(trainer: Trainer) -> Callable[[], int]:
    """Return a function that gives ``logging_step(trainer)`` without running any Python code."""
    return partial(internals.LOGGING_STEP.of, trainer)


def batch_counts(trainer: Trainer) -> Any:
    """Return Lightning's live counters of this epoch's batches, of which ``processed`` counts the finished ones."""
    return internals.BATCHES_PROCESSED.owner(trainer)


def epoch_counts(trainer: Trainer) -> Any:
    """Return Lightning's live counters of epochs, of which ``completed`` is ``trainer.current_epoch``."""
    return internals.EPOCHS_PROCESSED.owner(trainer)


def loop_of(trainer: Trainer, stage: str) -> Any:
    return internals.LOOPS[stage].of(trainer)


def evaluation_loop(trainer: Trainer, stage: str) -> Any:
    """Return the loop that evaluates in this stage, which for a fit is its validation loop."""
    return internals.FITS_VALIDATION_LOOP.of(trainer) if stage == "fit" else loop_of(trainer, stage)


def loaders_of(loop: Any) -> list[Any]:
    combined = internals.COMBINED_LOADER.of(loop)
    return list(combined.flattened) if combined is not None else []


def train_loaders(trainer: Trainer) -> list[Any]:
    return loaders_of(loop_of(trainer, "fit"))


def fetches_inside_step(loop: Any) -> bool:
    """Tell whether the step takes ``dataloader_iter``, and so fetches its own batches."""
    return is_a(internals.DATA_FETCHER.of(loop), internals.STEP_FETCHER_CLASS.name)


def has_read_ahead(loop: Any) -> bool:
    """Tell whether the loop holds a prefetched batch, as it does for a loader without a length."""
    return bool(getattr(internals.DATA_FETCHER.of(loop), "batches", None))


def current_loader(loop: Any) -> int:
    """Return the index of the loader that an evaluation loop has just read. Loaders read together count as one."""
    return int(getattr(internals.LOADER_ITERATOR.of(loop), internals.LOADER_INDEX.name, 0))


def replicas(trainer: Trainer) -> int:
    """Return how many ranks read different data. With tensor parallelism that is less than the world size."""
    return int((trainer.distributed_sampler_kwargs or {}).get("num_replicas", trainer.world_size))


def planned_steps(trainer: Trainer, stage: str, steps: int, first_global_step: int) -> dict[str, int]:
    """Return the counts of steps at which this ``epoch`` and the ``run`` will end, each where it is known."""
    if stage != "fit":
        batches = loop_of(trainer, stage).max_batches
        to_go = dict.fromkeys(("epoch", "run"), sum(batches) - steps)
    else:
        per_step = trainer.accumulate_grad_batches
        in_epoch = (trainer.num_training_batches - batch_counts(trainer).processed) / per_step
        in_run = math.inf
        if trainer.max_epochs is not None and trainer.max_epochs >= 0:
            later_epochs = trainer.max_epochs - trainer.current_epoch - 1
            in_run = in_epoch + (later_epochs * -(-trainer.num_training_batches // per_step) if later_epochs > 0 else 0)
        if trainer.max_steps >= 0:  # with several optimizers, `global_step` counts each one's update
            updates = max(1, (trainer.global_step - first_global_step) / steps) if steps else 1
            in_run = min((trainer.max_steps - trainer.global_step) / updates, in_run)
        to_go = {"epoch": min(in_epoch, in_run), "run": in_run}
    return {name: steps + math.ceil(count) for name, count in to_go.items() if math.isfinite(count)}


def has_finished_batch(trainer: Trainer) -> bool:
    """Tell whether the fit is in the hooks that end a batch, with the batch's own work done."""
    progress = internals.BATCH_PROGRESS.of(trainer).current
    return bool(progress.processed > progress.completed)


def is_within_batch(trainer: Trainer) -> bool:
    """Tell whether the fit has fetched a batch whose work is not done."""
    progress = internals.BATCH_PROGRESS.of(trainer).current
    return bool(progress.ready > progress.processed)
