"""What only the run itself shows of a schedule."""

import pytest
import torch
from torch.optim import lr_scheduler as schedulers

from lightning_steptime import LRScheduleCheck, LRScheduleError, StepTimeCallback

from harness import Manual, Model, Recording, codes, loader, make_trainer, only, timed
from schedules import checked, cosine, linear, linear_factor


def test_a_scheduler_that_is_also_stepped_by_hand():
    class Twice(Model):
        def training_step(self, batch, batch_idx):
            self.lr_schedulers().step()
            return super().training_step(batch, batch_idx)

    logger = Recording()
    finding = only(checked(Twice(linear(128)), logger=logger, log_every_n_steps=65))
    assert (finding.code, finding.evidence["speed"]) == ("lr-extra-steps", 2)
    assert logger.points["lr_expected/CostlySGD"][0] == (64, pytest.approx(0.05))


@pytest.mark.parametrize(("skipped", "expected"), [(range(5, 8), []), (range(999), ["lr-not-stepped"])])
def test_an_override_that_skips_the_scheduler(skipped, expected):
    class Skipping(Model):
        def lr_scheduler_step(self, scheduler, metric):
            if self.batches not in skipped:
                scheduler.step()

    assert codes(checked(Skipping(linear(128)))) == expected


def test_an_lr_that_something_else_sets():
    class Meddling(Model):
        def on_train_epoch_start(self):
            if self.current_epoch == 2:
                self.optimizers().param_groups[0]["lr"] = 0.5

    finding = only(checked(Meddling(cosine(128))))
    assert (finding.code, finding.evidence["update"], finding.evidence["lr"]) == ("lr-mismatch", 64, 0.5)


@pytest.mark.parametrize("manual", [False, True])
def test_expect(manual):
    def run(schedule):
        model = Manual(scheduler=schedule, step_scheduler=True) if manual else schedule
        check = LRScheduleCheck(expect=lambda update: 0.1 * linear_factor(128, 12)(update), ignore=["lr-ends-early"])
        return checked(model, check=check)

    assert run(linear(128, 12)) == []
    finding = only(run(linear(64, 6)))
    assert (finding.code, finding.evidence["speed"]) == ("lr-mismatch", 2)
    assert "speed" not in only(run(cosine(128))).evidence


def test_expected_lrs_share_the_live_ones_points():
    logger, timer = Recording(), StepTimeCallback(log_every_n_steps=7)
    model = Model(linear(10))
    timed(model, loader(20), None, [LRScheduleCheck()], timer, logger=logger, accumulate_grad_batches=2)
    assert logger.steps("lr_expected/CostlySGD") == [6, 9]
    assert logger.points["lr_expected/CostlySGD"] == logger.points["lr/CostlySGD"]


class ByHand(Manual):
    def __init__(self, scheduler, every=1, times=1, **options):
        super().__init__(scheduler=scheduler, interval="epoch", **options)
        self.every, self.times = every, times

    def training_step(self, batch, batch_idx):
        super().training_step(batch, batch_idx)
        for _ in range(self.times * (self.every != "epoch" and (batch_idx + 1) % self.every == 0)):
            self.lr_schedulers().step()

    def on_train_epoch_end(self):
        if self.every == "epoch":
            self.lr_schedulers().step()


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (ByHand(linear(128)), []),
        (ByHand(linear(128), raw_optimizer=True), []),
        (ByHand(linear(32), every=4), []),
        (ByHand(linear(24), every=5), []),
        (ByHand(linear(8), every=16), []),
        (ByHand(cosine(4), every="epoch"), []),
        (ByHand(linear(128), times=0), ["lr-not-stepped"]),
        (ByHand(linear(128), times=2), ["lr-extra-steps"]),
        (ByHand(linear(64)), ["lr-ends-early"]),
        (ByHand(linear(128), every=4), ["lr-never-finishes"]),
        (ByHand(linear(128), every="epoch"), ["lr-never-finishes"]),
    ],
)
def test_manual_optimization_is_learnt_and_then_judged(model, expected):
    assert [finding.code for finding in checked(model)] == expected


@pytest.mark.parametrize("every", [12, 20, 24])
def test_manual_steps_that_are_counted_across_epochs_raise_no_alarm(every):
    class AcrossEpochs(Manual):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            if self.global_step % every == 0:
                self.lr_schedulers().step()

    findings = checked(AcrossEpochs(scheduler=linear(480 // every), interval="epoch"), max_epochs=15)
    assert [finding.message for finding in findings if finding.serious] == []


def test_max_steps_counts_both_optimizers():
    class Adversarial(Manual):
        def configure_optimizers(self):
            optimizers = [torch.optim.SGD([parameter], 0.1) for parameter in self.parameters()]
            return optimizers, [linear(100)(optimizers[0])]

        def training_step(self, batch, batch_idx):
            for optimizer in self.optimizers():
                optimizer.step()
            self.lr_schedulers().step()

    finding = only(checked(Adversarial(), max_steps=100))
    assert (finding.code, finding.evidence["causes"]) == ("lr-never-finishes", ["optimizers"])


class Growing(Model):
    def make_optimizer(self):
        return torch.optim.SGD([self.layer.weight], 0.1)

    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            self.trainer.optimizers[0].add_param_group({"params": [self.layer.bias]})


def test_a_group_added_later():
    assert checked(Growing(lambda optimizer: schedulers.ExponentialLR(optimizer, 0.99))) == []
    with pytest.raises(LRScheduleError, match="lr-unscheduled-group"):
        checked(Growing(linear(128)), check=LRScheduleCheck(on_error="raise"))


def test_a_fractional_epoch_is_no_warning_and_a_warm_up_after_the_step_starts_high():
    class Fractional(Manual):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.lr_schedulers().step(self.current_epoch + batch_idx / 32)

    class Warming(Model):
        def optimizer_step(self, epoch, batch_idx, optimizer, closure):
            optimizer.step(closure=closure)
            if self.global_step < 10:
                optimizer.param_groups[0]["lr"] = self.global_step / 100 + 0.01

    assert codes(checked(Fractional(scheduler=cosine(4)))) == []
    assert [each.evidence["causes"] for each in checked(Warming(cosine(128))) if each.serious] == [["starts_high"]]


def test_a_manual_run_that_resumes_at_update_1000_is_given_time_to_step_its_scheduler():
    class EveryFourth(Manual):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            if batch_idx % 4 == 3:
                self.lr_schedulers().step()

    trainer = make_trainer()
    trainer.fit(EveryFourth(scheduler=linear(275)), loader(1000))
    trainer.save_checkpoint("saved.ckpt")
    trainer = make_trainer(check := LRScheduleCheck(), max_epochs=2)
    trainer.fit(EveryFourth(scheduler=linear(275)), loader(100), ckpt_path="saved.ckpt")
    assert [finding.message for finding in check.findings if finding.serious] == []


def test_a_scheduler_that_is_never_stepped_is_reported_within_a_long_epoch():
    class Thrice(Manual):
        def training_step(self, batch, batch_idx):
            super().training_step(batch, batch_idx)
            self.optimizers().step()
            self.optimizers().step()

    model = Thrice(scheduler=linear(1000))
    with pytest.raises(RuntimeError, match="lr-not-stepped"):
        make_trainer(LRScheduleCheck(on_error="raise")).fit(model, loader(1000))
    assert model.batches < 400
