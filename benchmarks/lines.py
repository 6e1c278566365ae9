"""Real runs with one planted line each: does it come first in its bucket, and with the right share?

The true share is a stopwatch's around the planted function, in a run without tracing.
`python benchmarks/lines.py cost` measures the tracing.
"""

import copy
import json
import re
import sys
import time
import zlib
from pathlib import Path

import numpy as np
import pytorch_lightning as pl
import torch
from PIL import Image, ImageFilter
from torch import nn
from torch.utils.data import DataLoader, Dataset

from workloads import make_trainer, steptime

from lightning_steptime.measure.run import TimedRun  # isort: skip  (workloads has put it on the path)

NOISE = np.random.default_rng(0).integers(0, 255, (128, 128, 3), dtype=np.uint8)
MATRIX, NESTED = torch.randn(512, 512), [{"a": list(range(20))} for _ in range(500)]


def sleeps():
    time.sleep(0.008)  # planted


def loops():
    total = 0
    for number in range(150_000): total += number * number  # planted  # noqa: E701  # fmt: skip


def generates():
    sum(number * number for number in range(120_000))  # planted


def filters():
    Image.fromarray(NOISE).filter(ImageFilter.MedianFilter(5))  # planted


def copies():
    copy.deepcopy(NESTED)  # planted


def compresses():
    zlib.compress(json.dumps(NOISE.tolist()).encode(), 1)  # planted


def multiplies():
    return MATRIX @ MATRIX @ MATRIX @ MATRIX  # planted


def matches():
    re.findall(r"(\w+)\s+\1", "lorem ipsum dolor " * 6000)  # planted


KINDS = [sleeps, loops, generates, filters, copies, compresses, multiplies, matches]
PLACES = {
    "forward": "forward",
    "sample": "data",
    "worker": "data",
    "collate": "data",
    "hook": "callbacks",
    "validation": "validation",
}


class Case:
    """Runs the planted function at one place, after a smaller cost on another line."""

    def __init__(self, kind, place):
        self.kind, self.place = kind, place
        self.seconds = torch.zeros(2, dtype=torch.float64).share_memory_()

    def at(self, place):
        if place == self.place:
            began = time.perf_counter()
            time.sleep(0.002)
            middle = time.perf_counter()
            self.kind()
            self.seconds += torch.tensor([time.perf_counter() - middle, time.perf_counter() - began])


class Samples(Dataset):
    def __init__(self, case, count):
        self.case, self.count = case, count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        self.case.at("sample")
        self.case.at("worker")
        return torch.ones(32, 64)

    def collate(self, sample):
        self.case.at("collate")
        return sample


class Net(pl.LightningModule):
    def __init__(self, case, layers=None):
        super().__init__()
        self.case, self.layers = case, layers or nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 1))

    def training_step(self, batch, batch_idx):
        self.case.at("forward")
        return self.layers(batch).square().mean()

    def validation_step(self, batch, batch_idx):
        self.case.at("validation")

    def on_train_batch_end(self, *args):
        self.case.at("hook")

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1e-3)


def fit(kind, place, lines):
    case, timer = Case(kind, place), steptime.StepTimeCallback(summary=False, lines=lines)
    data = Samples(case, 40)
    train = DataLoader(data, None, collate_fn=data.collate, num_workers=int(place == "worker"))
    make_trainer([timer], logger=False, max_epochs=2).fit(Net(case), train, [0] * 15)
    return case, timer.report()


def judge(kind, place):
    (_, report), (case, untraced), bucket = fit(kind, place, True), fit(kind, place, False), PLACES[place]
    first = (report.lines.get(bucket) or [{"location": ":1", "function": "", "share": 0}])[0]
    source = Path(__file__).read_text().splitlines()[int(first["location"].rpartition(":")[2]) - 1]
    is_first = "# planted" in source and first["function"].startswith(kind.__name__)
    true = float(case.seconds[0] / (case.seconds[1] if place == "worker" else untraced.seconds[bucket]))
    print(
        f"{'ok   ' if is_first else 'WRONG'} {kind.__name__} in {place}: {first['share']:.0%}, truly {true:.0%}",
        flush=True,
    )
    return is_first, is_first and abs(first["share"] - true) <= 0.1


def cost(name, layers, seconds):
    """How much longer the traced steps were than the steps before them, as a share of the run."""
    ends, rows, close_step = [], [], TimedRun._close_step

    def watched(run, at=None):
        if row := close_step(run, at):
            ends.append(time.perf_counter())
            rows.append(row)
        return row

    TimedRun._close_step = watched
    timer = steptime.StepTimeCallback(summary=False)
    trainer = make_trainer([timer], logger=False, max_time={"seconds": seconds})
    trainer.fit(Net(Case(None, None), layers), DataLoader(Samples(Case(None, None), 10**7), None))
    TimedRun._close_step, lengths = close_step, np.diff(ends, prepend=ends[0])
    traced = ["lines_traced" in row for row in rows]
    extra = sum(lengths[step] - np.median(lengths[max(1, step - 5) : step]) for step in np.flatnonzero(traced))
    print(f"{name}, {seconds} s: {sum(traced)} of {len(ends):,} steps traced, {extra / seconds:+.2%}")


if __name__ == "__main__":
    if sys.argv[1:2] == ["cost"]:
        cost("small MLP", None, int(sys.argv[2]))
        cost(
            "transformer",
            nn.TransformerEncoder(nn.TransformerEncoderLayer(64, 4), 12, enable_nested_tensor=False),
            int(sys.argv[2]),
        )
    else:
        results = np.array([judge(kind, place) for kind in KINDS for place in PLACES])
        print(f"of {len(results)} cases, {results[:, 0].sum()} first, {results[:, 1].sum()} within 10 points")
