"""The LR check judges the user's code by what it does, and keeps nothing of the user's alive."""

import gc
import os
import weakref
from pathlib import Path

import pytest
import torch
from torch.optim import lr_scheduler as schedulers

from lightning_steptime import LRScheduleCheck, LRScheduleError

from harness import Manual, Model, codes, loader, make_trainer, only, pl
from schedules import by, checked, cosine, linear, linear_factor, timm_schedulers


def hundredth(update):
    return 0.001 * linear_factor(128)(update)


class ReadsLR(Model):
    def on_train_batch_start(self, batch, batch_idx):
        seen = {}
        seen["lr"] = self.optimizers().param_groups[0]["lr"]
        self.log("lr", seen["lr"])


def set_lr(optimizer, lr):
    optimizer.param_groups[0].update(lr=lr)


def test_a_hook_that_only_reads_the_lr_does_not_delay_a_mismatch():
    model = ReadsLR(linear(128))
    with pytest.raises(LRScheduleError, match=r"will use LR 0\.1, where 0\.001 is expected"):
        checked(model, check=LRScheduleCheck(expect=hundredth, on_error="raise"))
    assert model.global_step == 0
    assert torch.equal(model.layer.weight, Model().layer.weight)


class SetsInAHelper(Model):
    def on_train_batch_start(self, batch, batch_idx):
        set_lr(self.optimizers(), hundredth(self.global_step))


class SetsInTheStep(Model):
    def training_step(self, batch, batch_idx):
        set_lr(self.optimizers(), hundredth(self.global_step))
        return super().training_step(batch, batch_idx)


class SetsAfterTheLoss(Model):
    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        set_lr(self.optimizers(), hundredth(self.global_step))
        return loss


class SetsFromTheBatch(Model):
    def on_train_batch_start(self, batch, batch_idx):
        set_lr(self.optimizers(), hundredth(self.global_step) * len(batch) / 8)


@pytest.mark.parametrize("kind", [SetsInAHelper, SetsInTheStep, SetsAfterTheLoss, SetsFromTheBatch])
def test_expect_may_describe_an_lr_that_is_set_by_hand(kind):
    assert checked(kind(linear(128)), check=LRScheduleCheck(expect=hundredth)) == []
    assert codes(checked(kind(linear(128)), check=LRScheduleCheck(expect=lambda update: 0.5))) == ["lr-mismatch"]


def test_trying_the_hooks_leaves_no_trace():
    class Writing(Model):
        def on_train_epoch_end(self):
            epochs.append(self.current_epoch)
            with open("epochs", "a") as file:
                file.write(f"{self.current_epoch}")

    epochs = []
    assert codes(checked(Writing(linear(64)))) == ["lr-ends-early"]
    assert (epochs, Path("epochs").read_text()) == ([0, 1, 2, 3], "0123")


@pytest.mark.parametrize(("epoch", "expected"), [(2, []), (99, ["lr-ends-early"])])
def test_a_second_phase_counts_only_if_it_comes(epoch, expected):
    def start_anew(trainer, module):
        if trainer.current_epoch == epoch:
            trainer.strategy.setup_optimizers(trainer)

    class Phases(pl.Callback):
        def on_train_epoch_start(self, trainer, module):
            start_anew(trainer, module)

    findings = checked(cosine(64), callbacks=[Phases()])
    assert [finding.code for finding in findings] == codes(findings) == expected


def test_a_constant_of_zero_is_no_counter():
    model = Model()
    model.floor = 0
    model.make_scheduler = by(lambda step: max(model.floor, 1 - step / 64))
    assert codes(checked(model)) == ["lr-ends-early"]


def test_a_length_that_a_hook_will_set():
    class Late(Model):
        def on_train_start(self):
            self.length = 128

    model = Late()
    model.length = 0
    model.make_scheduler = by(lambda step: linear_factor(model.length, 12)(step))
    assert [finding.code for finding in checked(model)] == ["lr-not-checked"]


def test_a_scheduler_hook_is_judged_by_its_steps():
    class Guarded(Model):
        def lr_scheduler_step(self, scheduler, metric):
            if scheduler.last_epoch < 1000:
                scheduler.step()

    assert codes(checked(Guarded(cosine(64)))) == ["lr-ends-early"]


@pytest.mark.parametrize(
    ("index", "length", "expected"),
    [
        (lambda module: module.current_epoch, 4, []),
        (lambda module: module.current_epoch, 40, ["lr-never-finishes"]),
        (lambda module: module.global_step, 128, []),
        (lambda module: module.global_step / 32, 4, ["lr-not-checked"]),
    ],
)
def test_the_index_that_a_hook_gives_to_timm(index, length, expected):
    class Timm(Model):
        def lr_scheduler_step(self, scheduler, metric):
            scheduler.step(index(self))

    findings = checked(Timm(lambda optimizer: timm_schedulers().CosineLRScheduler(optimizer, length)))
    assert [finding.code for finding in findings] == expected


@pytest.mark.parametrize(("is_stepped", "expected"), [(True, []), (False, ["lr-shape"])])
def test_a_scheduler_that_the_module_keeps_for_itself(is_stepped, expected):
    class Keeping(Model):
        def configure_optimizers(self):
            optimizer = self.make_optimizer()
            self.decay = schedulers.StepLR(optimizer, 1000)
            return optimizer

        def on_train_batch_end(self, *args):
            if is_stepped:
                self.decay.step()

    assert codes(checked(Keeping())) == expected


def test_a_manual_scheduler_that_is_stepped_in_the_first_epochs_only():
    class AtFirst(Manual):
        def training_step(self, batch, batch_idx):
            super().training_step(batch, batch_idx)
            if self.current_epoch < 3:
                self.lr_schedulers().step()

    assert checked(AtFirst(scheduler=cosine(96, eta_min=0.01))) == []


class Forgetful(Manual):
    def __init__(self, update=lambda module: None, **options):
        super().__init__(**options)
        self.update = update

    def training_step(self, batch, batch_idx):
        self.batches += 1
        self.manual_backward(self.loss(batch))
        self.update(self)
        if scheduler := self.lr_schedulers():
            scheduler.step()


@pytest.mark.parametrize("scheduler", [None, linear(128)])
def test_an_optimizer_that_is_never_stepped(scheduler):
    finding = only(checked(Forgetful(scheduler=scheduler)))
    assert (finding.code, finding.evidence["batches"]) == ("lr-no-updates", 128)


def test_a_long_run_without_updates_is_stopped_early():
    model = Forgetful()
    with pytest.raises(LRScheduleError, match="the weights never change"):
        checked(model, check=LRScheduleCheck(on_error="raise"), max_epochs=100)
    assert model.batches == 256


@pytest.mark.parametrize(
    "update",
    [
        lambda module: module.batches % 100 or module.optimizers().step(),
        lambda module: module.optimizers(use_pl_optimizer=False).step(),
        lambda module: module.layer.weight.data.mul_(0.99),
    ],
)
def test_rare_raw_or_home_made_updates_are_updates(update):
    assert checked(Forgetful(update)) == []


class Renewing(Model):
    """Replaces its optimizer before some batches, and notes how many of the earlier ones are alive."""

    def __init__(self, replace, scheduler):
        super().__init__(scheduler)
        self.replace, self.made, self.alive = replace, [], []

    def make_optimizer(self):
        optimizer = torch.optim.Adam(self.parameters(), 0.01)
        self.made.append(weakref.ref(optimizer))
        return optimizer

    def count_alive(self):
        self.alive.append(sum(each() is not None for each in self.made))

    def on_train_epoch_start(self):
        if self.replace == "set up again":
            self.trainer.strategy.setup_optimizers(self.trainer)
            self.count_alive()

    def on_train_batch_start(self, batch, batch_idx):
        if self.replace == "assigned":
            self.count_alive()

    def on_train_batch_end(self, outputs, batch, batch_idx):
        if self.replace == "assigned" and batch_idx == 1:
            self.trainer.optimizers = [self.make_optimizer()]


@pytest.fixture
def no_garbage_collection():
    torch.optim.Adam([torch.zeros(1)])  # the first one imports torch._dynamo, which keeps its caller's frame
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize(
    ("replace", "scheduler", "expect"),
    [
        ("set up again", None, lambda update: 0.01),
        ("set up again", cosine(4), None),
        ("set up again", linear(4), None),
        ("assigned", None, None),
    ],
)
def test_a_dropped_optimizer_is_freed_at_once(replace, scheduler, expect, no_garbage_collection):
    model, check = Renewing(replace, scheduler), LRScheduleCheck(expect=expect)
    assert codes(checked(model, loader(4), check=check, max_epochs=10)) == []
    assert (len(model.made), set(model.alive)) == (11, {1})


@pytest.mark.parametrize("fails", [False, True])
def test_nothing_of_the_users_outlives_the_fit(fails):
    def fit():
        model = Model(linear(4), forward=lambda batches: 0 / (not fails))
        trainer = make_trainer(check)
        try:
            trainer.fit(model, loader())
        except ZeroDivisionError:
            assert fails
        return [weakref.ref(each) for each in (model, trainer.optimizers[0], trainer.lr_scheduler_configs[0].scheduler)]

    check = LRScheduleCheck()
    references = fit()
    gc.collect()
    assert ([each() for each in references], check.findings) == ([None] * 3, [])


def test_without_a_child_a_hook_is_taken_to_set_the_lr(monkeypatch):
    monkeypatch.delattr(os, "fork")
    assert checked(SetsInAHelper(cosine(128)), check=LRScheduleCheck(expect=hundredth)) == []
