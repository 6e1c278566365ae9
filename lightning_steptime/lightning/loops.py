"""Reads the position and loaders of Lightning's loops.

The Trainer keeps these in private objects, one for each stage, so the rest of the adapter asks here.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from lightning_steptime.base import mailbox
from lightning_steptime.base.guard import Guard
from lightning_steptime.lightning import internals
from lightning_steptime.lightning.namespaces import Trainer, is_a


def logging_step(trainer: Trainer) -> int:
    """Return the step at which ``self.log`` logs now. It counts a step once, however many optimizers update."""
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


def open_mailbox(trainer: Trainer, topic: str, guard: Guard) -> mailbox.Mailbox | None:
    """Open a channel for messages between ranks. Call it in ``setup``, which Lightning follows with a barrier."""
    return guard.run(mailbox.PART, mailbox.Mailbox.open, topic, trainer.global_rank, trainer.world_size)


def has_finished_batch(trainer: Trainer) -> bool:
    """Tell whether the fit is in the hooks that end a batch, with the batch's own work done."""
    counts = internals.BATCH_PROGRESS.of(trainer).current
    return bool(counts.processed > counts.completed)


def is_within_batch(trainer: Trainer) -> bool:
    """Tell whether the fit has fetched a batch whose work is not done."""
    counts = internals.BATCH_PROGRESS.of(trainer).current
    return bool(counts.ready > counts.processed)
