"""A hand-advanced clock, and a model, data and logger that spend set amounts of it."""

import os
import sys
import threading
import time
from collections import defaultdict
from importlib import import_module

import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from lightning_steptime import StepTimeCallback

PACKAGE = os.environ.get("STEPTIME_TEST_PACKAGE", "pytorch_lightning")
pl = import_module(PACKAGE)
LIGHTNING = tuple(int(part) for part in pl.__version__.split(".")[:2])


def lightning(name):
    return import_module(f"{PACKAGE}.{name}")


class HandClock:
    def __init__(self):
        self.ns = 0

    def __call__(self):
        return self.ns

    def spend(self, ms):
        self.ns += round(ms * 1e6)


CLOCK = HandClock()


def spend(ms):
    CLOCK.spend(ms)


def let_the_record_catch_up():
    """Waits until each record's thread has written what it was given, and so waits for more."""
    deadline = time.monotonic() + 120  # only against a hang
    for thread in threading.enumerate():
        while thread.name == "lightning-steptime record" and thread.is_alive():
            frame = sys._current_frames().get(thread.ident)
            is_idle = frame and frame.f_code.co_name == "_take_all"
            if is_idle and not thread._target.__self__._queued_bytes and sys._current_frames()[thread.ident] is frame:
                break
            assert time.monotonic() < deadline
            time.sleep(0.0005)


class Samples(Dataset):
    def __init__(self, count, ms=0):
        self.values = torch.randn(count, 4, generator=torch.Generator().manual_seed(0))
        self.ms = ms

    def __len__(self):
        return len(self.values)

    def __getitem__(self, index):
        spend(self.ms)
        return self.values[index]


class Stream(IterableDataset):
    def __init__(self, count, ms=0):
        self.samples = Samples(count, ms)

    def __iter__(self):
        return (self.samples[index] for index in range(len(self.samples)))


def loader(batches=4, ms=0, size=2, sized=True, **options):
    """``ms`` is the cost of a batch."""
    return DataLoader((Samples if sized else Stream)(batches * size, ms / size), batch_size=size, **options)


class SlowToStart(DataLoader):
    start_ms = 500

    def __iter__(self):
        spend(self.start_ms)
        return super().__iter__()


class CostlyBackward(torch.autograd.Function):
    @staticmethod
    def forward(context, value, cost):
        context.cost = cost
        return value.clone()

    @staticmethod
    def backward(context, gradient):
        context.cost()
        return gradient, None


class CostlySGD(torch.optim.SGD):
    """It calls its parent's step, so torch fires each step hook twice."""

    def __init__(self, parameters, cost=lambda: None, **options):
        torch.optim.SGD([torch.nn.Parameter(torch.zeros(1))], lr=1)
        super().__init__(parameters, **{"lr": 0.1, **options})
        self.cost = cost

    def step(self, closure=None):
        loss = super().step(closure)
        self.cost()
        return loss


class Model(pl.LightningModule):
    """Each cost is milliseconds, or a function from the number of batches so far to them."""

    def __init__(self, scheduler=None, interval="step", frequency=1, **costs):
        super().__init__()
        torch.manual_seed(0)
        self.layer = torch.nn.Linear(4, 1)
        self.costs, self.batches = costs, 0
        self.make_scheduler, self.cadence = scheduler, {"interval": interval, "frequency": frequency}

    def pay(self, name):
        cost = self.costs.get(name, 0)
        spend(cost(self.batches) if callable(cost) else cost)

    def loss(self, batch):
        self.pay("forward")
        return CostlyBackward.apply(self.layer(batch).square().mean(), lambda: self.pay("backward"))

    def training_step(self, batch, batch_idx):
        self.batches += 1
        return self.loss(batch)

    def transfer_batch_to_device(self, batch, device, dataloader_idx):
        self.pay("transfer")
        return batch

    def make_optimizer(self):
        return CostlySGD(self.parameters(), lambda: self.pay("optimizer"))

    def configure_optimizers(self):
        self.pay("setup")
        optimizer = self.make_optimizer()
        if self.make_scheduler is None:
            return optimizer
        scheduler = self.make_scheduler(optimizer)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, **self.cadence}}


class Validated(Model):
    def validation_step(self, batch, batch_idx):
        self.pay("validation")
        self.log("val", 1.0)


class Manual(Model):
    def __init__(self, raw_optimizer=False, raw_backward=False, step_scheduler=False, **options):
        super().__init__(**options)
        self.automatic_optimization = False
        self.raw_optimizer, self.raw_backward, self.step_scheduler = raw_optimizer, raw_backward, step_scheduler

    def training_step(self, batch, batch_idx):
        self.batches += 1
        optimizer = self.optimizers(use_pl_optimizer=not self.raw_optimizer)
        optimizer.zero_grad()
        loss = self.loss(batch)
        loss.backward() if self.raw_backward else self.manual_backward(loss)
        optimizer.step()
        if self.step_scheduler:
            self.lr_schedulers().step()


class Recording(pl.loggers.Logger):
    name, version = "recording", 0

    def __init__(self, ms=0):
        super().__init__()
        self.points, self.ms, self.calls = defaultdict(list), ms, 0

    def log_metrics(self, metrics, step=None):
        spend(self.ms)
        self.calls += 1
        for key, value in metrics.items():
            self.points[key].append((step, value))

    def log_hyperparams(self, *args, **kwargs):
        pass

    def steps(self, key):
        return [step for step, _ in self.points[key]]

    def values(self, key):
        return [value for _, value in self.points[key]]


def make_trainer(*callbacks, **options):
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False}
    plain = {"accelerator": "cpu", "logger": False, "max_epochs": 1, "num_sanity_val_steps": 0}
    return pl.Trainer(callbacks=list(callbacks), **{**quiet, **plain, **options})


def timed(model, train=None, val=None, callbacks=(), timer=None, ckpt_path=None, **options):
    """Fits, and gives the report."""
    timer = timer or StepTimeCallback(summary=False)
    make_trainer(timer, *callbacks, **options).fit(
        model, loader() if train is None else train, val, ckpt_path=ckpt_path
    )
    return timer.report()


def assert_ms(report, **expected):
    """These buckets hold just so much, the others nothing, and together all the time that passed."""
    assert {name: seconds * 1e3 for name, seconds in report.seconds.items() if seconds} == pytest.approx(expected)
    assert report.wall_seconds * 1e3 == pytest.approx(sum(expected.values()))


def codes(findings):
    """Of the warnings and errors."""
    return [finding.code for finding in findings if finding.serious]


def only(findings):
    serious = [finding for finding in findings if finding.serious]
    assert len(serious) == 1, findings
    return serious[0]
