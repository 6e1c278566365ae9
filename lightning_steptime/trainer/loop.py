"""Where a fit stands, and what it is made of."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from lightning_steptime.trainer.namespaces import Trainer, is_a


def logging_step(trainer: Trainer) -> int:
    """The x at which ``self.log`` lands now. Unlike ``global_step``, it ticks once a step in every mode."""
    return int(trainer.fit_loop.epoch_loop._batches_that_stepped)


def train_loaders(trainer: Trainer) -> list[Any]:
    combined = trainer.fit_loop._combined_loader
    return list(combined.flattened) if combined is not None else []


def fetches_inside_step(trainer: Trainer) -> bool:
    """Whether the module has ``training_step(dataloader_iter)``."""
    return is_a(trainer.fit_loop._data_fetcher, "_DataLoaderIterDataFetcher")


def replicas(trainer: Trainer) -> int:
    """How many ranks read different data. With tensor parallelism that is less than the world size."""
    return int((trainer.distributed_sampler_kwargs or {}).get("num_replicas", trainer.world_size))


def batch_size(batch: object, depth: int = 0) -> int | None:
    """Lightning's rule: the length of the first tensor. Only plain containers are searched; an iterator is not."""
    parts: Iterable[object] = ()
    if isinstance(batch, (list, tuple)):
        parts = batch
    elif isinstance(batch, torch.Tensor):
        return (batch.shape or (1,))[0]
    elif isinstance(batch, Mapping):
        parts = batch.values()
    elif dataclasses.is_dataclass(batch):
        parts = (getattr(batch, field.name, None) for field in dataclasses.fields(batch))
    if depth < 8:
        for part in parts:
            if (size := batch_size(part, depth + 1)) is not None:
                return size
    return None
