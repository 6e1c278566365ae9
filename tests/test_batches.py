"""Batches are read without running any code of the user's."""

from collections import OrderedDict, UserDict, namedtuple
from collections.abc import Mapping
from dataclasses import dataclass, make_dataclass

import pytest
import torch

from lightning_steptime import StepTimeCallback
from lightning_steptime.record.search import find_record

from harness import Model, loader, make_trainer

CALLS = []
MASK = torch.tensor([[1, 1, 1, 0], [1, 0, 0, 0], [1, 1, 0, 0]])


def spying(kind, *names):
    def spy(name):
        return lambda self, *args: CALLS.append(name) or getattr(kind, name)(self, *args)

    return type(f"Spying{kind.__name__}", (kind,), {name: spy(name) for name in names})


class Lazy(Mapping):
    def __getitem__(self, key):
        CALLS.append("__getitem__")
        return torch.rand(3, 4)

    def __iter__(self):
        CALLS.append("__iter__")
        return iter(["attention_mask"])

    def __len__(self):
        return 1


@dataclass(init=False)
class Computed:
    attention_mask: torch.Tensor = property(lambda self: CALLS.append("property") or MASK)  # noqa: RUF009


class Traced(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        CALLS.append("__torch_function__")
        return super().__torch_function__(function, types, args, kwargs)

    @property
    def shape(self):
        CALLS.append("shape")
        return super().shape


def encoding():
    return pytest.importorskip("transformers").BatchEncoding({"attention_mask": MASK})


READS = ("__getitem__", "__iter__", "__len__", "__getattribute__")
STORED = {
    "dict": lambda: {"attention_mask": MASK},
    "ordered": lambda: OrderedDict(attention_mask=MASK),
    "dict subclass": lambda: spying(dict, *READS, "items", "values")(attention_mask=MASK),
    "list subclass": lambda: spying(list, *READS)([{"attention_mask": MASK}]),
    "namedtuple": lambda: spying(namedtuple("Batch", "attention_mask"), *READS)(MASK),
    "dataclass": lambda: spying(make_dataclass("Batch", ["attention_mask"]), "__getattribute__")(MASK),
    "slots": lambda: make_dataclass("Batch", ["attention_mask"], slots=True)(MASK),
    "UserDict": lambda: spying(UserDict, *READS, "items", "values")(attention_mask=MASK),
    "BatchEncoding": encoding,
}


class Ignoring(Model):
    def training_step(self, batch, batch_idx):
        return super().training_step(torch.ones(2, 4), batch_idx)


def samples_and_padding(batch):
    """Fits, and asserts that we add no call to those of Lightning."""
    calls = []
    for timer in (None, StepTimeCallback(dirpath="record", summary=False)):
        CALLS.clear()
        make_trainer(*filter(None, [timer])).fit(Ignoring(), loader(4, collate_fn=lambda samples: batch))
        calls.append(list(CALLS))
    assert calls[1] == calls[0]
    record = find_record("record").lead
    samples = [count for block in record.blocks() for count in block.get("samples", ()) if count]
    return samples, record.facts.get("padding", {}).get("share")


@pytest.mark.parametrize("kind", STORED)
def test_stored_tensors_give_samples_and_padding(kind):
    assert samples_and_padding(STORED[kind]()) == ([3] * 4, 0.5)


@pytest.mark.parametrize("kind", [Lazy, Computed])
def test_what_would_have_to_be_computed_is_not_read(kind):
    assert samples_and_padding(kind()) == ([], None)


def test_a_tensor_subclass_gives_its_size_without_its_own_code():
    assert samples_and_padding({"attention_mask": MASK.as_subclass(Traced)}) == ([3] * 4, None)
