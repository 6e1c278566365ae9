"""Where a run stands, and what it is made of."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from lightning_steptime import internals
from lightning_steptime.trainer.namespaces import Trainer, is_a


def logging_step(trainer: Trainer) -> int:
    """The x at which ``self.log`` lands now. Unlike ``global_step``, it ticks once a step in every mode."""
    return int(internals.LOGGING_STEP.of(trainer))


def loop_of(trainer: Trainer, stage: str) -> Any:
    return internals.LOOPS[stage].of(trainer)


def evaluation_loop(trainer: Trainer, stage: str) -> Any:
    """A fit's is that of its validation."""
    return internals.FITS_VALIDATION_LOOP.of(trainer) if stage == "fit" else loop_of(trainer, stage)


def loaders_of(loop: Any) -> list[Any]:
    combined = internals.COMBINED_LOADER.of(loop)
    return list(combined.flattened) if combined is not None else []


def train_loaders(trainer: Trainer) -> list[Any]:
    return loaders_of(loop_of(trainer, "fit"))


def fetches_inside_step(loop: Any) -> bool:
    """Whether the step takes ``dataloader_iter``."""
    return is_a(internals.DATA_FETCHER.of(loop), internals.STEP_FETCHER_CLASS.name)


def has_read_ahead(loop: Any) -> bool:
    """A loader without a length is read one ahead, so its first batch comes with its iterator."""
    return bool(getattr(internals.DATA_FETCHER.of(loop), "batches", None))


def current_loader(loop: Any) -> int:
    """The index of the loader that an evaluation loop has just read. Loaders that are read together count as one."""
    return int(getattr(internals.LOADER_ITERATOR.of(loop), internals.LOADER_INDEX.name, 0))


def replicas(trainer: Trainer) -> int:
    """How many ranks read different data. With tensor parallelism that is less than the world size."""
    return int((trainer.distributed_sampler_kwargs or {}).get("num_replicas", trainer.world_size))


def batch_shape(batch: object, depth: int = 0) -> tuple[int, ...] | None:
    """The first tensor's, whose length is the batch size by Lightning's rule.

    Only plain containers are searched; an iterator is not.
    """
    parts: Iterable[object] = ()
    if isinstance(batch, (list, tuple)):
        parts = batch
    elif isinstance(batch, torch.Tensor):
        return (batch.size(0),) if batch.is_nested else batch.shape or (1,)
    elif isinstance(batch, Mapping):
        parts = batch.values()
    elif dataclasses.is_dataclass(batch):
        parts = (getattr(batch, field.name, None) for field in dataclasses.fields(batch))
    if depth < 8:
        for part in parts:
            if (shape := batch_shape(part, depth + 1)) is not None:
                return shape
    return None
