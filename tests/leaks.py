"""Planted leaks, and healthy growth that looks like one. Each is a function that fits, and gives the report."""

import ctypes
import functools
from collections import deque

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset
from torchmetrics import CatMetric, MeanMetric

from harness import Validated, loader, pl, timed

STEPS = 80
MB = 1_000_000
HISTORY = []


def block(megabytes=2):
    return torch.ones(megabytes * MB // 4)


class Keeping(Validated):
    """``keep`` is called in each step with the module and the loss."""

    def __init__(self, keep=lambda model, loss: None, **attributes):
        super().__init__()
        self.keep = keep
        for name, value in attributes.items():
            setattr(self, name, value)

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        self.keep(self, loss)
        return loss


def fit(model, steps=STEPS, **options):
    return timed(model, loader(steps), **options)


def with_graph(model):
    """Its own 4 bytes keep a block alive, which was saved for a backward pass that never comes."""
    return (block() * model.layer.bias).sum()


class Collecting(pl.Callback):
    def __init__(self):
        self.by_step = {}

    def on_train_batch_end(self, trainer, module, *args):
        self.by_step[trainer.global_step] = np.ones(2 * MB // 8)


class Summing(Keeping):
    def on_train_batch_end(self, *args):
        self.total = self.total + with_graph(self)


class Slotted:
    __slots__ = ("items",)

    def __init__(self):
        self.items = []


class KeepsValidations(Keeping):
    def validation_step(self, batch, batch_idx):
        self.predictions.append(block(10))


def in_native_code():
    libc = ctypes.CDLL(None)
    libc.malloc.restype = ctypes.c_void_p
    return fit(Keeping(lambda model, loss: ctypes.memset(libc.malloc(3 * MB), 1, 3 * MB)))


def in_a_closure():
    activations = []
    model = Keeping()
    model.layer.register_forward_hook(lambda *args: activations.append(block()))
    return fit(model)


class Labelled(Dataset):
    """Gives dictionaries. With ``kept_mb`` it keeps that much from each sample, the first time that it is read."""

    def __init__(self, count=2 * STEPS, kept_mb=0, most_kept=None):
        self.count = count
        self.kept_mb = kept_mb
        self.most_kept = most_kept or count
        self.kept = {}

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        if self.kept_mb and index not in self.kept and len(self.kept) < self.most_kept:
            self.kept[index] = np.ones(int(self.kept_mb * MB), np.uint8)
        return {"x": torch.ones(4), "y": index % 2}


class Classifier(Validated):
    """A step as people write them: it pops, takes lengths, compares, slices, deletes and resets, but not `outputs`."""

    def __init__(self):
        super().__init__()
        self.accuracy = MeanMetric()
        self.outputs = []

    def training_step(self, batch, batch_idx):
        y = batch.pop("y")
        logits = self.layer(batch["x"])[:, 0]
        loss = torch.nn.functional.binary_cross_entropy_with_logits(logits, y.float())
        if len(y) > 1:
            self.accuracy(((logits > 0) == y).float().mean())
        del batch["x"]
        self.log("accuracy", self.accuracy, on_epoch=True, batch_size=len(y))
        self.outputs.append({"loss": loss.detach(), "features": block()})
        return loss

    def on_train_epoch_end(self):
        self.log("latest", self.outputs[-1]["loss"])
        self.accuracy.reset()


def classify(model, steps=STEPS, **options):
    return timed(model, DataLoader(Labelled(2 * steps), batch_size=2), **options)


def beside_a_bounded_buffer(model, loss):
    model.state["recent"].append(loss.item())
    model.state["all"].append(block())


LEAKS = {
    "Classifier.outputs": lambda: classify(Classifier()),
    "Keeping.state": lambda: fit(Keeping(beside_a_bounded_buffer, state={"recent": deque(maxlen=9), "all": []})),
    "Keeping.lookup": lambda: with_a_cache(None),
    "Keeping.outputs": lambda: fit(Keeping(lambda m, loss: m.outputs.append({"pred": with_graph(m)}), outputs=[])),
    "Collecting.by_step": lambda: fit(Keeping(), callbacks=[Collecting()]),
    "Keeping.scores": lambda: fit(
        Keeping(lambda m, loss: m.scores.update(block()), scores=CatMetric()), 20, max_epochs=4
    ),
    "Summing.total": lambda: fit(Summing(total=0)),
    "Keeping.log_book.items": lambda: fit(
        Keeping(lambda m, loss: m.log_book.items.append(block()), log_book=Slotted())
    ),
    "KeepsValidations.predictions": lambda: fit(KeepsValidations(predictions=[]), 5, val=loader(1), max_epochs=16),
    "leaks.HISTORY": lambda: fit(Keeping(lambda model, loss: HISTORY.append(block()))),
    "activations": in_a_closure,
}


class ClearedEachEpoch(Classifier):
    def on_train_epoch_end(self):
        self.outputs.clear()


class ReplacedEachEpoch(Classifier):
    def on_train_epoch_start(self):
        self.outputs = []


class Trimmed(Classifier):
    def __init__(self, length):
        super().__init__()
        self.length = length

    def on_train_batch_end(self, *args):
        self.outputs = self.outputs[-self.length :]


class SmallPieces(Keeping):
    """The allocator keeps what this list frees, since a later allocation lies above it."""

    def on_train_batch_end(self, *args):
        self.outputs += [bytearray(50_000) for _ in range(40)]
        self.pins.append(bytearray(50_000))

    def on_train_epoch_end(self):
        self.outputs.clear()


def overwrite_the_oldest(model, loss):
    model.replay[model.batches % 60] = block()


def write_a_row(model, loss):
    model.replay[model.batches] = 1


class Cached(Dataset):
    def __init__(self):
        self.cache = {}

    def __len__(self):
        return STEPS

    def __getitem__(self, index):
        if index not in self.cache:
            self.cache[index] = block()
        return self.cache[index][:4].clone()


class Mapped(Dataset):
    def __init__(self):
        np.ones((STEPS, 2 * MB // 4), np.float32).tofile("data.bin")
        self.rows = np.memmap("data.bin", np.float32, "r").reshape(STEPS, -1)

    def __len__(self):
        return STEPS

    def __getitem__(self, index):
        return torch.full((4,), float(self.rows[index].mean()))


class Lengthening(Dataset):
    def __len__(self):
        return STEPS

    def __getitem__(self, index):
        return torch.ones(40_000 * (index + 1), 4)


def with_a_cache(size):
    model = Keeping(lambda m, loss: m.lookup(m.batches))
    model.lookup = functools.lru_cache(size)(lambda key: block())
    return fit(model)


HEALTHY = {
    "nothing": lambda: fit(Keeping()),
    "warm-up": lambda: fit(Keeping(lambda m, loss: m.batches < 20 and m.kept.append(block(8)), kept=[]), 200),
    "cleared, one epoch": lambda: classify(ClearedEachEpoch()),
    "cleared, three epochs": lambda: classify(ClearedEachEpoch(), 50, max_epochs=3),
    "cleared, and kept by the allocator": lambda: fit(SmallPieces(outputs=[], pins=[])),
    "replaced as each epoch starts": lambda: classify(ReplacedEachEpoch(), 150, max_epochs=2),
    "a metric, one epoch": lambda: fit(Keeping(lambda m, loss: m.scores.update(block()), scores=CatMetric())),
    "deque": lambda: fit(Keeping(lambda m, loss: m.buffer.append(block()), buffer=deque(maxlen=1000))),
    "trimmed, full in the third epoch": lambda: classify(Trimmed(50), 20, max_epochs=4),
    "trimmed, full just before the end": lambda: classify(Trimmed(72)),
    "replay buffer": lambda: fit(Keeping(overwrite_the_oldest, replay={})),
    "replay buffer, allocated whole": lambda: fit(Keeping(write_a_row, replay=np.zeros((200, 3 * MB), np.uint8))),
    "cache, one epoch": lambda: timed(Keeping(), DataLoader(Cached())),
    "cache, two epochs": lambda: timed(Keeping(), DataLoader(Cached()), max_epochs=2),
    "lru_cache": lambda: with_a_cache(1000),
    "page cache": lambda: timed(Keeping(), DataLoader(Mapped())),
    "longer inputs": lambda: timed(Keeping(), DataLoader(Lengthening())),
}
