"""Every change of the LR has an author, and a schedule's length and shape are judged apart."""

import pytest
import torch

from lightning_steptime import LRScheduleCheck

from harness import Manual, Model, Validated, codes, loader, make_trainer, only, pl
from scenarios import on_plateau


def findings(model, *callbacks, val=None, **options):
    make_trainer(check := LRScheduleCheck(), *callbacks, max_epochs=6, **options).fit(model, loader(20), val)
    return check.findings


def halve(trainer):
    trainer.optimizers[0].param_groups[0]["lr"] /= 2


class Halving(pl.Callback):
    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        if batch.sum() != 0 and trainer.global_step == 50:  # it needs its batch, so it cannot be tried beforehand
            halve(trainer)


class Watching(pl.Callback):
    def on_train_batch_start(self, trainer, *args):
        assert trainer.optimizers[0].param_groups[0]["lr"] > 0


class HalvesAfterItsStep(Model):
    def optimizer_step(self, *args):
        super().optimizer_step(*args)
        if self.batches == 50:
            halve(self.trainer)


def exponential(optimizer):
    return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)


@pytest.mark.parametrize(
    ("kind", "callbacks", "author"),
    [(Model, [Halving()], "Halving.on_train_batch_end"), (HalvesAfterItsStep, [], "HalvesAfterItsStep.optimizer_step")],
)
def test_a_change_has_its_author_and_its_ratio(kind, callbacks, author):
    [finding] = findings(kind(exponential), Watching(), *callbacks)
    assert (finding.code, finding.evidence["set_by"], finding.evidence["update"]) == ("lr-mismatch", author, 50)
    assert (finding.evidence["ratio"], "0.5 times as much" in finding.message) == (pytest.approx(0.5), True)


def test_a_hook_that_also_changes_an_optimizer_without_a_scheduler():
    class Both(Manual):
        def configure_optimizers(self):
            first, second = (torch.optim.SGD([parameter], 0.1) for parameter in self.parameters())
            return [first, second], [exponential(second)]

        def training_step(self, batch, batch_idx):
            for optimizer in self.optimizers():
                optimizer.step()
            self.lr_schedulers().step()

    class HalvingBoth(pl.Callback):
        def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
            if batch.sum() != 0 and trainer.global_step == 50:
                for optimizer in trainer.optimizers:
                    optimizer.param_groups[0]["lr"] /= 2

    authors = [each.evidence.get("set_by") for each in findings(Both(), HalvingBoth()) if each.code == "lr-mismatch"]
    assert authors == ["HalvingBoth.on_train_batch_end"]


def test_a_change_beside_a_scheduler_that_follows_a_metric():
    [finding] = [each for each in findings(on_plateau(Validated), Halving(), val=loader(1)) if "mismatch" in each.code]
    assert (finding.severity, finding.evidence["set_by"]) == ("note", "Halving.on_train_batch_end")


def test_a_scheduler_that_the_user_steps_is_no_other_author():
    assert findings(Manual(scheduler=exponential, step_scheduler=True), Watching()) == []


class WarmUp(torch.optim.lr_scheduler.LRScheduler):
    """It counts updates, and leaves the optimizer's own LR until its first step."""

    def get_lr(self):
        return [lr * min(1, self.last_epoch / 100) if self.last_epoch else lr for lr in self.base_lrs]


def test_a_wrong_shape_does_not_hide_a_wrong_length():
    found = findings(Model(WarmUp, "epoch"))
    assert codes(found) == ["lr-never-finishes", "lr-shape"]
    assert ('"interval": "step"' in found[0].fix, found[1].evidence["causes"]) == (True, ["starts_high"])


def test_one_cycle_by_epoch_never_leaves_its_warm_up():
    def one_cycle(optimizer):
        return torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-3, total_steps=1200)

    finding = only(findings(Model(one_cycle, "epoch")))
    assert "never leaves its warm-up: it ends at LR 4.05e-05, 4% of its peak" in finding.message
