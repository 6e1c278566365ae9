"""Lets ``check-lr --dataset-length N`` count the steps of a run whose data is not on this machine.

``check-lr`` runs the user's script up to the start of training, to compare the LR schedule with the number of updates.
That number depends on the length of the data, and not on its content. So every data set is made to claim N samples,
and the errors that the missing files cause on the way are ignored. The real loaders then count the batches.
With N = 50,000 and a batch size of 100, an epoch has 500 batches, even if the data's folder is empty.

Under manual optimization, ``check-lr`` also trains for a few steps. If some of the data is here, such as 200 samples,
then these are repeated up to N.
"""

import math
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from lightning_utilities.core.inheritance import get_all_subclasses
from torch.utils.data import ChainDataset, ConcatDataset, DataLoader, Dataset, IterableDataset, Subset

from lightning_steptime.base.patches import Function, patch_permanently
from lightning_steptime.lightning import internals
from lightning_steptime.lightning.loops import replicas, train_loaders
from lightning_steptime.lightning.namespaces import Trainer

# These take their length from their indices or their parts. They are left alone, so that a split is still shorter.
_COMPUTED_FROM_PARTS = (Subset, ConcatDataset, ChainDataset)


def assume_length(length: int) -> None:
    """Give every data set this length. Call it before the script runs, in a process that is thrown away afterwards."""
    for kind in get_all_subclasses(Dataset):
        _patch_dataset_class(kind, length)
    _patch_future_dataset_classes(length)
    _patch_loaders_of_sequences(length)


def _patch_dataset_class(kind: Any, length: int) -> None:
    """Make one subclass of ``Dataset`` work without its files, and claim the length if it has a ``__len__``."""
    # torch's base class for streams and its DataPipes are left alone too.
    if issubclass(kind, _COMPUTED_FROM_PARTS) or kind is IterableDataset or "datapipes" in kind.__module__:
        return
    own_methods = vars(kind)  # an inherited method is patched in the class that defines it
    if "__init__" in own_methods:  # a constructor often opens the files
        patch_permanently(kind, "__init__", _without_errors)
    if "__iter__" in own_methods and issubclass(kind, IterableDataset):
        patch_permanently(kind, "__iter__", _or_a_placeholder)
    if "__len__" in own_methods:
        real_length = own_methods["__len__"]
        kind.__len__ = lambda dataset: length
        if "__getitem__" in own_methods:
            patch_permanently(kind, "__getitem__", lambda get: _wrapping_around(get, real_length, length))


def _patch_future_dataset_classes(length: int) -> None:
    """Patch each subclass of ``Dataset`` that the script defines or imports later, as soon as it is created."""

    def on_subclass(kind: Any, /, **options: Any) -> None:
        super(Dataset, kind).__init_subclass__(**options)
        _patch_dataset_class(kind, length)

    Dataset.__init_subclass__ = classmethod(on_subclass)  # type: ignore[assignment,method-assign]


def _patch_loaders_of_sequences(length: int) -> None:
    """Cover data that is no ``Dataset``, such as a list, by wrapping it when a ``DataLoader`` is given it."""

    def sized(init: Function) -> Function:
        def with_length(loader: Any, dataset: Any, *args: Any, **kwargs: Any) -> None:
            is_duck_typed = not isinstance(dataset, Dataset) and hasattr(dataset, "__getitem__")
            init(loader, _Repeated(dataset, length) if is_duck_typed else dataset, *args, **kwargs)

        return with_length

    patch_permanently(DataLoader, "__init__", sized)


def ignore_errors_in_prepare_data(trainer: Trainer) -> None:
    """Let the fit go on if a ``prepare_data`` hook fails, as it may if it downloads or reads the missing data."""
    patch_permanently(internals.PREPARE_DATA.owner(trainer), internals.PREPARE_DATA.name, _without_errors)


def batches_of_a_stream(trainer: Trainer, length: int) -> int | None:
    """Return one rank's batches an epoch if the training data is a stream without a length, and otherwise None.

    A stream is an ``IterableDataset``. Without a ``__len__`` to patch, its loader cannot count the batches.
    Its samples are taken to be shared out among the replicas, which are the ranks that read different data.
    """
    loader = train_loaders(trainer)[0]
    if not isinstance(getattr(loader, "dataset", None), IterableDataset) or hasattr(loader.dataset, "__len__"):
        return None
    batches = length / replicas(trainer) / (loader.batch_size or 1)
    return math.floor(batches) if loader.drop_last else math.ceil(batches)


class _Repeated:
    """A view of a list or another sequence that is repeated or cut to a given length."""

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
    """Wrap ``__getitem__`` so that the samples which exist repeat up to the assumed length.

    A higher index is passed on as it is, since ``for sample in dataset`` ends only at an ``IndexError``.
    """

    def item(dataset: Any, index: Any) -> Any:
        is_in_assumed_range = isinstance(index, int) and index < length
        return get(dataset, index % real_length(dataset) if is_in_assumed_range else index)

    return item
