"""check-lr passes only what it has checked."""

import json
from pathlib import Path

import pytest

from lightning_steptime.cli import main

from launch import forked

HEAD = """
import torch
from lightning_steptime import LRScheduleCheck
from harness import *
from schedules import *

class Reads(Model):
    def on_train_batch_start(self, batch, batch_idx):
        self.seen = {}
        self.seen["lr"] = self.optimizers().param_groups[0]["lr"]

class Zeroes(Model):
    def on_train_epoch_start(self):
        if self.current_epoch == 3:
            self.optimizers().param_groups[0].update(lr=0.0)

class NeedsData(Model):
    def on_train_batch_start(self, batch, batch_idx):
        self.size = len(batch)

class Forgets(Manual):
    def training_step(self, batch, batch_idx):
        self.manual_backward(self.loss(batch))
        self.lr_schedulers().step()

class ZeroesInTheStep(Manual):
    def training_step(self, batch, batch_idx):
        super().training_step(batch, batch_idx)
        self.optimizers().param_groups[0]["lr"] = 0.0

def fit(model, batches=32, expect=None, ignore=(), max_epochs=4, **options):
    check = LRScheduleCheck(expect=expect, ignore=ignore)
    make_trainer(check, max_epochs=max_epochs, **options).fit(model, loader(batches))

def right(update):
    return 0.1 * linear_factor(128)(update)

random = by(lambda step: torch.rand(()).item())
"""


def check_lr(source, *arguments):
    Path("script.py").write_text(HEAD + source)
    status, out, err = forked(lambda: main(["check-lr", "script.py", *arguments]))
    assert status != 2, err
    return status, out


@pytest.mark.parametrize(
    ("source", "code", "status"),
    [
        ("fit(Reads(linear(128)), expect=right)", None, 0),
        ("fit(Reads(linear(128)), expect=lambda update: right(update) / 100)", "lr-mismatch", 1),
        ("fit(Forgets(scheduler=linear(128)))", "lr-no-updates", 1),
        ("fit(Zeroes(linear(128)))", "lr-not-checked", 3),
        ("fit(NeedsData(linear(128)))", "lr-not-checked", 3),
        ("fit(ZeroesInTheStep(scheduler=linear(128), step_scheduler=True))", "lr-not-checked", 3),
        ("fit(Manual(scheduler=linear(128), step_scheduler=True), expect=lambda update: 1.0)", "lr-not-checked", 3),
    ],
)
def test_strict_passes_only_what_was_checked(source, code, status):
    result = check_lr(source, "--strict", "--json")
    assert (result[0], [finding["code"] for finding in json.loads(result[1])["findings"]]) == (
        status,
        [code] * bool(code),
    )


@pytest.mark.parametrize(
    "source",
    [
        "fit(Model(), expect=lambda update: 0.001)",
        "fit(Zeroes())",
        "fit(Model(random), expect=right)",
        "fit(Model(random), ignore=['lr-not-checked'])",
        "fit(Model(lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 9)), max_epochs=-1)",
    ],
)
def test_where_nothing_could_be_checked(source):
    status, out = check_lr(source)
    assert (status, out.splitlines()[-1]) == (3, "Undecided: nothing could be checked.")
    assert "final LR 0.1" not in out


def test_where_a_part_could_be_checked():
    status, out = check_lr("fit(Zeroes(linear(128)))")
    assert (status, out.splitlines()[-1]) == (0, "Undecided: only a part could be checked.")
    assert "final LR are not known" in out
    assert "Zeroes.on_train_epoch_start sets an LR" in " ".join(out.split())


def test_deepspeed_carries_leftover_batches_over():
    source = "fit(Model(linear(28)), 14, max_epochs=8, accumulate_grad_batches=4, strategy='deepspeed')"
    result = json.loads(check_lr(source, "--json")[1])
    [evidence] = [finding["evidence"] for finding in result["findings"]]
    assert (result["plan"]["updates"], evidence["updates"], evidence["scheduler_steps"]) == (28, 28, 24)
