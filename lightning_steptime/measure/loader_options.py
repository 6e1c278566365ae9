"""A DataLoader's options as plain data, which outlast it: ``iter(DataLoader(...))`` frees the loader at once."""

from typing import Any, NamedTuple

from torch.utils.data import IterableDataset


class LoaderOptions(NamedTuple):
    """How one DataLoader is set up."""

    batch_size: int | None
    num_workers: int
    persistent_workers: bool
    pin_memory: bool
    prefetched_batches: int
    """How many batches all of its workers load ahead."""
    reads_a_stream: bool
    """Whether its data set is an ``IterableDataset``."""


def options_of(loader: Any) -> LoaderOptions:
    return LoaderOptions(
        batch_size=loader.batch_size,
        num_workers=int(loader.num_workers),
        persistent_workers=bool(loader.persistent_workers),
        pin_memory=bool(loader.pin_memory),
        prefetched_batches=loader.num_workers * (loader.prefetch_factor or 0),
        reads_a_stream=isinstance(loader.dataset, IterableDataset),
    )
