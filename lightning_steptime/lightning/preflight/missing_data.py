"""Lets ``check-lr`` count a run whose data is not on this machine: each data set gets the length given."""

import math
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from lightning_utilities.core.inheritance import get_all_subclasses
from torch.utils.data import ConcatDataset, DataLoader, Dataset, IterableDataset, Subset

from lightning_steptime.base.patches import Function, patch_permanently
from lightning_steptime.lightning import internals
from lightning_steptime.lightning.loops import replicas, train_loaders
from lightning_steptime.lightning.namespaces import Trainer

_COMPUTED_FROM_PARTS = (Subset, ConcatDataset)


def assume_length(length: int) -> None:
    """Give every data set this length. It changes classes permanently, so this process must not train."""

    def change(kind: Any) -> None:
        if issubclass(kind, _COMPUTED_FROM_PARTS) or kind is IterableDataset or "datapipes" in kind.__module__:
            return
        own = vars(kind)
        if "__init__" in own:
            patch_permanently(kind, "__init__", _without_errors)
        if "__iter__" in own and issubclass(kind, IterableDataset):
            patch_permanently(kind, "__iter__", _or_a_placeholder)
        if "__len__" in own:
            real_length = own["__len__"]
            kind.__len__ = lambda dataset: length
            if "__getitem__" in own:  # a small sample of the data serves for trial steps
                patch_permanently(kind, "__getitem__", lambda get: _wrapping_around(get, real_length, length))

    def sized(init: Function) -> Function:
        def with_length(loader: Any, dataset: Any, *args: Any, **kwargs: Any) -> None:
            is_duck_typed = not isinstance(dataset, Dataset) and hasattr(dataset, "__getitem__")
            init(loader, _Repeated(dataset, length) if is_duck_typed else dataset, *args, **kwargs)

        return with_length

    for kind in get_all_subclasses(Dataset):
        change(kind)

    def on_subclass(kind: Any, /, **options: Any) -> None:
        super(Dataset, kind).__init_subclass__(**options)
        change(kind)

    Dataset.__init_subclass__ = classmethod(on_subclass)  # type: ignore[assignment,method-assign]
    patch_permanently(DataLoader, "__init__", sized)


def ignore_errors_in_prepare_data(trainer: Trainer) -> None:
    patch_permanently(internals.PREPARE_DATA.owner(trainer), internals.PREPARE_DATA.name, _without_errors)


def batches_of_a_stream(trainer: Trainer, length: int) -> int | None:
    """Return one rank's batches an epoch if the training data is a stream without a length, and otherwise None."""
    loader = train_loaders(trainer)[0]
    if not isinstance(getattr(loader, "dataset", None), IterableDataset) or hasattr(loader.dataset, "__len__"):
        return None
    batches = length / replicas(trainer) / (loader.batch_size or 1)
    return math.floor(batches) if loader.drop_last else math.ceil(batches)


class _Repeated:
    """Presents a list or another sequence as repeated or cut to a length."""

    def __init__(self, samples: Any, length: int) -> None:
        self._samples = samples
        self._length = length

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Any:
        return self._samples[index % len(self._samples)]


def _without_errors(function: Function) -> Function:
    def trying(*args: Any, **kwargs: Any) -> None:
        with suppress(Exception):
            function(*args, **kwargs)

    return trying


def _or_a_placeholder(iterate: Function) -> Function:
    """Wrap a stream's ``__iter__`` to ignore errors, and to yield placeholders if it gives no sample."""

    def samples(dataset: Any) -> Iterator[Any]:
        has_any = False
        with suppress(Exception):
            for sample in iterate(dataset):
                has_any = True
                yield sample
        while not has_any:  # endlessly: Lightning reads a stream's first batch before training starts
            yield torch.zeros(1)

    return samples


def _wrapping_around(get: Function, real_length: Function, length: int) -> Function:
    """Wrap ``__getitem__`` so that the samples which exist repeat up to the assumed length."""

    def item(dataset: Any, index: Any) -> Any:
        is_in_assumed_range = isinstance(index, int) and index < length
        return get(dataset, index % real_length(dataset) if is_in_assumed_range else index)

    return item
