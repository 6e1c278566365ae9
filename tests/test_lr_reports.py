"""Problems as people have reported them. Each message is borne out by its numbers, and each fix is applied."""

import copy
import re
from functools import partial
from importlib import import_module

import numpy as np
import pytest
import torch
from torch.optim import lr_scheduler as schedulers

from lightning_steptime import LRScheduleCheck, StepTimeCallback
from lightning_steptime.base.mailbox import Mailbox
from lightning_steptime.lightning.lr_check.rank_exchange import Ranks
from lightning_steptime.schedule.plan.causes import explain
from lightning_steptime.schedule.plan.counts import Cadence, Plan

from harness import (
    LIGHTNING,
    Manual,
    Model,
    Recording,
    Validated,
    codes,
    lightning,
    loader,
    make_trainer,
    only,
    pl,
    timed,
)
from schedules import by, checked, cosine, linear, linear_factor, one_cycle, warm_cosine


def settings_in(fix):
    """What a fix says to set, as keyword arguments."""
    pairs = re.findall(r'"?\b(interval|frequency|mode|patience)"?(?:: |=| to )"?(\w+)', fix)
    pairs += re.findall(r"(schedule|warm-up) to ([\d,]+) step", fix)
    return {name: int(value.replace(",", "")) if value[0].isdigit() else value for name, value in pairs}


@pytest.mark.parametrize("kind", [lambda steps: linear(steps, steps // 10), cosine, one_cycle, warm_cosine])
@pytest.mark.parametrize(
    ("settings", "options"),
    [
        ({"schedule": 75}, {}),
        ({"schedule": 1024}, {}),
        ({"schedule": 128}, {"accumulate_grad_batches": 4}),
        ({"schedule": 128, "interval": "epoch"}, {}),
        ({"schedule": 1024, "interval": "epoch"}, {}),
        ({"schedule": 20, "interval": "epoch"}, {"max_steps": 20}),
        ({"schedule": 128, "frequency": 2}, {}),
        ({"schedule": 128, "frequency": 50}, {}),
        ({"schedule": 12}, {"max_epochs": 12}),
    ],
)
def test_the_fix_for_a_wrong_length_works(kind, settings, options):
    def findings(schedule, **cadence):
        check = LRScheduleCheck(on_error="raise")
        try:
            return checked(Model(kind(schedule), **cadence), check=check, **options)
        except RuntimeError:
            return check.findings

    fix = only(findings(**settings)).fix
    assert codes(findings(**settings | settings_in(fix))) in ([], ["lr-stuck-at-zero"] * ('"epoch"' in fix)), fix


class Plateau(Model):
    def __init__(self, metric, values, interval="epoch", frequency=1, **options):
        super().__init__(lambda optimizer: schedulers.ReduceLROnPlateau(optimizer, **options), interval, frequency)
        self.metric, self.values, self.validations = metric, values, 0
        self.cadence |= {"monitor": metric, "strict": False}

    def validation_step(self, batch, batch_idx):
        self.log(self.metric, float(self.values(self.validations)))
        self.validations += 1


def rising(index):
    return 0.5 + index / 100


def falling(index):
    return 1 / (1 + index)


def plateau_findings(metric, values, settings, **options):
    return checked(Plateau(metric, values, **settings), loader(16), loader(1), **{"max_epochs": 8, **options})


@pytest.mark.parametrize(
    ("metric", "values", "settings", "options", "cause", "said"),
    [
        ("val_acc", rising, {"patience": 1}, {}, "mode", "val_acc has risen"),
        ("val/mIoU", lambda i: rising(i) - 0.015 * (i == 3), {"patience": 1}, {}, "mode", "has risen"),
        ("val_BinaryF1Score", lambda i: rising(i) - 0.015 * (i == 3), {"patience": 1}, {}, "mode", "has risen"),
        ("val_loss", falling, {"patience": 1}, {"max_epochs": 2, "val_check_interval": 2}, "patience", "2 times"),
        ("val_loss", falling, {"patience": 10}, {"max_epochs": 2, "val_check_interval": 4}, "patience", "2 times"),
        ("val_loss", falling, {"patience": 1, "interval": "step", "frequency": 20}, {}, "patience", "0 times"),
        ("val_loss", falling, {"patience": 1, "mode": "max"}, {}, "mode", "val_loss has fallen"),
        ("quality", rising, {"patience": 1}, {}, "mode", "If it is improving"),
        ("val_loss", falling, {"patience": 5, "interval": "step"}, {}, "stale_metric", "16 times for each new value"),
        (
            "val_loss",
            falling,
            {"patience": 1},
            {"check_val_every_n_epoch": 4, "max_epochs": 16},
            "stale_metric",
            "4 times",
        ),
        ("val_loss", falling, {"patience": 10}, {}, "patience", "patience is 10, and the whole run steps it 8 times"),
    ],
)
def test_a_plateau_scheduler_that_cannot_do_its_job(metric, values, settings, options, cause, said, our_warnings):
    [finding] = plateau_findings(metric, values, settings, **options)
    assert (finding.code, finding.evidence["causes"], len(our_warnings())) == ("lr-plateau", [cause], 1)
    assert said in finding.message
    assert plateau_findings(metric, values, settings | settings_in(finding.fix), **options) == []


@pytest.mark.parametrize(
    ("metric", "values", "settings", "options"),
    [
        ("val_loss", falling, {}, {}),
        ("val_loss", rising, {}, {}),
        ("dice_loss", lambda index: abs(index - 2), {}, {}),
        ("val", lambda index: abs(index - 2), {}, {}),
        ("val_acc", rising, {"mode": "max"}, {}),
        ("val_acc", lambda index: -rising(index), {}, {}),
        ("val_acc", lambda index: 0.5, {"mode": "max"}, {}),
        ("val_acc", lambda index: rising(index // 4), {"mode": "max"}, {"max_epochs": 16}),
        ("val_loss", falling, {"interval": "step", "frequency": 4}, {"val_check_interval": 4}),
        ("val_loss", falling, {"patience": 10}, {"fast_dev_run": 2}),
        ("val_loss", falling, {"patience": 10}, {"max_epochs": 2}),
        ("val_loss", falling, {"patience": 10}, {"max_epochs": 3}),
        ("val_loss", falling, {"patience": 10}, {"max_epochs": 5}),
        ("val_loss", falling, {"patience": 10}, {"max_epochs": 2, "val_check_interval": 8}),
    ],
)
def test_a_healthy_plateau_scheduler_is_silent(metric, values, settings, options):
    assert plateau_findings(metric, values, {"patience": 1, **settings}, **options) == []


def test_a_plateau_scheduler_that_lightning_steps_is_not_wrapped():
    def values(index):
        steps.add(vars(schedulers.ReduceLROnPlateau)["step"])
        return rising(index)

    steps = {vars(schedulers.ReduceLROnPlateau)["step"]}
    assert codes(plateau_findings("val_acc", values, {"patience": 1})) == ["lr-plateau"]
    assert len(steps) == 1


def test_a_patience_that_means_off_is_a_note():
    findings = plateau_findings(
        "val_loss", falling, {"patience": 1000}, callbacks=[pl.callbacks.EarlyStopping("val_loss")]
    )
    assert [(finding.code, finding.severity) for finding in findings] == [("lr-plateau", "note")]


def test_a_plateau_scheduler_against_other_callbacks():
    stopping = pl.callbacks.EarlyStopping("val_loss", patience=2)
    finding = only(plateau_findings("val_loss", falling, {"patience": 2}, callbacks=[stopping]))
    stopping.patience = settings_in(finding.fix)["patience"]
    assert plateau_findings("val_loss", falling, {"patience": 2}, callbacks=[stopping]) == []
    model, witness = Plateau("val_f1", rising, patience=1), pl.callbacks.EarlyStopping("val_f1", mode="max", patience=9)
    with pytest.raises(RuntimeError, match='Set mode="max"'):
        checked(model, val=loader(1), callbacks=[witness], check=LRScheduleCheck(on_error="raise"))
    assert model.batches == 0


def test_a_plateau_scheduler_that_is_stepped_by_hand_on_a_stale_metric():
    class ByHand(Manual):
        def training_step(self, batch, batch_idx):
            super().training_step(batch, batch_idx)
            self.lr_schedulers().step(falling(self.current_epoch))

    model = ByHand(scheduler=lambda optimizer: schedulers.ReduceLROnPlateau(optimizer, patience=5))
    assert "32 times for each new value" in only(checked(model)).message


def test_a_frequency_that_is_never_reached():
    model = Model(lambda optimizer: schedulers.StepLR(optimizer, 1), frequency=50)
    with pytest.raises(RuntimeError, match="lr-not-stepped: StepLR will never be stepped"):
        checked(model, check=LRScheduleCheck(on_error="raise"))
    assert model.batches == 0


class At(pl.Callback):
    """Does something to the scheduler's configuration before a batch."""

    def __init__(self, batches, action):
        self.batches, self.action = batches, action

    def on_train_batch_end(self, trainer, module, *args):
        if module.batches == self.batches:
            self.action(trainer.lr_scheduler_configs[0])

    def on_train_start(self, trainer, module):
        self.on_train_batch_end(trainer, module)


@pytest.mark.parametrize("batches", [0, 32, 45])
@pytest.mark.parametrize("scheduler", [cosine(128), linear(128)])
def test_a_scheduler_that_drives_a_copy(scheduler, batches):
    def detach(config):
        config.scheduler.optimizer = torch.optim.SGD([torch.ones(1)], 0.1)
        config.scheduler.optimizer.param_groups[0]["initial_lr"] = 0.1

    finding = only(checked(scheduler, callbacks=[At(batches, detach)]))
    assert (finding.code, "no longer drives this optimizer" in finding.message) == ("lr-detached", True)


class WarmUp(schedulers.LRScheduler):
    def __init__(self, optimizer):
        self.after = schedulers.CosineAnnealingLR(optimizer, 248)
        super().__init__(optimizer)

    def step(self):
        self.last_epoch += 1
        if self.last_epoch > 8:
            self.after.step()
        else:
            self.optimizer.param_groups[0]["lr"] = 0.1 * self.last_epoch / 8


def resumed(first, second, edit=lambda checkpoint: None, **options):
    class Resumed(pl.plugins.io.TorchCheckpointIO):
        def save_checkpoint(self, checkpoint, *args, **kwargs):
            saved.update(copy.deepcopy(checkpoint))
            edit(saved)
            open("saved.ckpt", "w").close()

        def load_checkpoint(self, *args, **kwargs):
            return copy.deepcopy(saved)

    saved = {}
    trainer = make_trainer(max_epochs=2, plugins=[Resumed()])
    trainer.fit(first, loader(32))
    trainer.save_checkpoint("saved.ckpt")
    return checked(second, loader(32), ckpt_path="saved.ckpt", plugins=[Resumed()], **options)


def test_a_wrapper_whose_state_holds_its_inner_scheduler():
    class Fixed(WarmUp):
        def state_dict(self):
            return {**super().state_dict(), "after": self.after.state_dict()}

        def load_state_dict(self, state):
            self.after.load_state_dict(state.pop("after"))
            super().load_state_dict(state)

    assert codes(resumed(Model(WarmUp), Model(WarmUp), max_epochs=8)) == ["lr-detached"]
    assert resumed(Model(Fixed), Model(Fixed), max_epochs=8) == checked(WarmUp, max_epochs=8) == []


def test_a_checkpoint_without_the_schedulers_state():
    class CatchingUp(Model):
        def on_train_start(self):
            for _ in range(64):
                self.lr_schedulers().step()

    def findings(kind):
        return resumed(Model(linear(128, 12)), kind(linear(128, 12)), lambda saved: saved["lr_schedulers"].clear())

    finding = only(findings(Model))
    assert finding.message.startswith(
        "The run resumes with 64 updates done, but the scheduler is at step 0, not 64, so its warm-up repeats."
    )
    assert "step the scheduler 64 times in on_train_start" in finding.fix
    assert findings(CatchingUp) == []


def test_expect_describes_an_lr_that_a_hook_sets():
    class Meddling(Model):
        def on_train_batch_start(self, batch, batch_idx):
            if self.batches >= 40:
                self.optimizers().param_groups[0]["lr"] = 0.01

    def findings(late_lr):
        check = LRScheduleCheck(expect=lambda update: 0.1 * (1 - update / 128) if update < 40 else late_lr)
        return checked(Meddling(linear(128)), check=check)

    assert "describe the whole schedule in `expect`" in only(checked(Meddling(linear(128)))).fix
    assert findings(0.01) == []
    assert only(findings(0.02)).evidence["lr"] == 0.01


def test_expect_stands_in_for_the_replay_of_several_schedulers():
    class Twice(Model):
        def configure_optimizers(self):
            optimizer = self.make_optimizer()
            decays = [schedulers.ExponentialLR(optimizer, 0.99) for _ in range(2)]
            return [optimizer], [{"scheduler": decay, "interval": "step"} for decay in decays]

    [note] = checked(Twice())
    assert "expect=" in note.fix
    assert checked(Twice(), check=LRScheduleCheck(expect=lambda update: 0.1 * 0.99 ** (2 * update))) == []


def swap_for(gamma):
    return lambda config: setattr(config, "scheduler", schedulers.ExponentialLR(config.scheduler.optimizer, gamma))


@pytest.mark.parametrize("batches", [0, 45])
def test_a_swapped_scheduler(batches):
    [finding] = checked(cosine(128), callbacks=[At(batches, swap_for(1.2))])
    assert (finding.code, finding.severity) == ("lr-explodes", "warning")
    assert "ExponentialLR, is not the CosineAnnealingLR that configure_optimizers gave" in finding.message
    assert "set it below 1" in finding.fix
    [finding] = checked(cosine(128), callbacks=[At(batches, swap_for(0.99))])
    assert (finding.code, finding.severity) == ("lr-replaced", "note")


@pytest.mark.parametrize("scheduler", [one_cycle(128), linear(128, 12)])
def test_a_scheduler_that_is_reset(scheduler):
    finding = only(checked(scheduler, callbacks=[At(64, lambda config: setattr(config.scheduler, "last_epoch", 0))]))
    assert (finding.code, finding.evidence["causes"], finding.evidence["update"]) == ("lr-replaced", ["reset"], 64)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(
    ("overflows", "skipped"), [(range(2, 129, 2), 64), (range(1, 17), None), ((20, 70, 120), None), (range(129), 128)]
)
def test_updates_that_the_scaler_skips(overflows, skipped, fused, our_warnings):
    class Overflowing(Model):
        def loss(self, batch):
            assert not import_module("torch.optim.optimizer")._global_optimizer_post_hooks
            return super().loss(batch) * (float("inf") if self.batches in overflows else 1)

        def make_optimizer(self):
            return torch.optim.Adam(self.parameters(), 0.01, fused=fused)

    kind = getattr(lightning("plugins"), "MixedPrecision", None) or lightning("plugins").MixedPrecisionPlugin
    plugin = kind("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=2.0**10, backoff_factor=0.99))
    findings = checked(Overflowing(linear(128)), plugins=[plugin])
    assert [(f.code, f.evidence["skipped"], f.evidence["updates"]) for f in findings] == (
        [("lr-skipped-updates", skipped, 128)] if skipped else []
    )
    assert len(our_warnings()) == len(findings)


@pytest.mark.parametrize("scheduler", [None, linear(128, 12), cosine(128)])
def test_the_lr_finder_is_no_resume(scheduler):
    model = Model(scheduler)
    model.lr = 0.1
    model.make_optimizer = lambda: torch.optim.SGD(model.parameters(), model.lr)
    findings = checked(model, callbacks=[pl.callbacks.LearningRateFinder(num_training_steps=30)])
    # Lightning 2.2 and 2.4 take the finder's 30 batches out of the first epoch, so the schedule really is cut short.
    is_cut_short = (2, 2) <= LIGHTNING <= (2, 4)
    assert model.global_step == (98 if is_cut_short else 128)
    expected = [("lr-never-finishes", 98)] if scheduler and is_cut_short else []
    assert [(finding.code, finding.evidence.get("updates")) for finding in findings] == expected


def test_a_function_that_returns_an_lr():
    def findings(base):
        model = Model(by(lambda step: 1e-3 * linear_factor(128, 12)(step)))
        model.make_optimizer = lambda: torch.optim.SGD(model.parameters(), base)
        return checked(model)

    [note] = findings(1e-3)
    assert (note.severity, note.message) == ("note", "The peak LR is 1e-06, which is the base LR, 0.001, squared.")
    assert ("set the optimizer's lr to 1" in note.fix, findings(1)) == (True, [])


def test_a_long_warm_up():
    [note] = checked(linear(128, 91))
    assert (note.severity, note.message) == ("note", "The warm-up takes 91 of the run's 128 updates, or 71%.")
    assert "warm-up to 12 steps" in note.fix
    assert checked(linear(128, 12)) == []


@pytest.mark.parametrize(
    ("factor", "interval", "zeros"),
    [(lambda epoch: min(1, epoch / 2), "epoch", "1,000"), (lambda step: step >= 1234, "step", "1,234")],
)
def test_the_updates_at_lr_0_are_counted_exactly(factor, interval, zeros):
    model = Model(lambda optimizer: schedulers.LambdaLR(optimizer, factor), interval)
    with pytest.raises(RuntimeError, match=f"{zeros} of the run's 7,000 updates will be at LR 0"):
        make_trainer(LRScheduleCheck(on_error="raise"), max_epochs=7).fit(model, loader(1000))


@pytest.mark.parametrize("milestones", [np.array([30, 60]), 30, "half-way", []])
def test_a_scheduler_of_the_users_may_mean_anything_by_milestones(milestones):
    class Own(schedulers.LRScheduler):
        def get_lr(self):
            return [lr * 0.5 ** (self.last_epoch // 50) for lr in self.base_lrs]

    def build(optimizer):
        scheduler = Own(optimizer)
        scheduler.milestones = milestones
        return scheduler

    assert checked(build) == []


def test_a_run_that_learns_nothing_is_told_so_first():
    finding = only(checked(Model(linear(32, 4), "epoch"), max_epochs=1))
    assert finding.message == (
        "Nothing will be learned: all 32 updates will be at LR 0. The run steps the scheduler 1 time and the schedule "
        "has 32 steps. The ratio 32.0 is the number of updates in an epoch."
    )
    assert checked(Model(linear(32, 4), **settings_in(finding.fix)), max_epochs=1) == []


@pytest.mark.parametrize(
    ("nodes", "ratio", "causes", "sentence"),
    [
        (8, 8, ["num_nodes"], "the number of nodes"),
        (4, 16, ["devices"], "the number of devices on a node"),
        (8, 64, ["world_size"], "the world size"),
        (8, 128, ["world_size", "accumulation"], "the world size times the gradient accumulation"),
    ],
)
def test_only_causes_that_give_the_ratio(nodes, ratio, causes, sentence):
    plan = Plan(100, 10, accumulation=((0, 2),), world_size=64, replicas=64, num_nodes=nodes, batch_size=5)
    found = explain(500 * ratio, 500, plan, Cadence())
    assert (found.causes, found.sentence) == (causes, f" The ratio {ratio}.0 is {sentence}.")
    assert (found.fix.count("ivide"), settings_in(found.fix)) == (len(causes), {"schedule": 500})


class Gan(Manual):
    def __init__(self, *statements):
        super().__init__()
        self.statements = statements

    def configure_optimizers(self):
        optimizers = [torch.optim.SGD([parameter], 0.1) for parameter in self.parameters()]
        return optimizers, [cosine(128)(optimizer) for optimizer in optimizers]

    def training_step(self, batch, batch_idx):
        for optimizer in self.optimizers():
            optimizer.step()
        for statement in self.statements:
            eval(statement)


def test_the_fix_for_one_of_two_schedulers_runs():
    first = "self.lr_schedulers()[0].step()"
    statement = re.search(r"self\S+", only(checked(Gan(first))).fix)[0]
    assert checked(Gan(first, statement)) == []


class Accumulating(pl.strategies.SingleDeviceStrategy):
    """As DeepSpeed's: it is called for each batch, and decides for itself when to update."""

    handles_gradient_accumulation = True


def test_a_strategy_that_accumulates_for_itself():
    def findings(length, check=None):
        options = {"strategy": Accumulating(), "accumulate_grad_batches": 4, "max_epochs": 20}
        return checked(linear(length), loader(10), check=check, **options)

    assert findings(40, LRScheduleCheck(expect=lambda update: 0.1 * (1 - update / 40))) == []
    assert settings_in(only(findings(60)).fix) == {"schedule": 40}


class OnDevice(torch.Tensor):
    is_cuda = True

    def to(self, device, non_blocking):
        return self.as_subclass(torch.Tensor).clone()


def test_an_lr_on_a_device_has_an_expected_point_beside_every_live_one(cuda):
    class WithTensor(Model):
        def make_optimizer(self):
            optimizer = torch.optim.SGD(self.parameters(), torch.tensor(0.1).as_subclass(OnDevice))
            optimizer.step = lambda closure: closure()
            optimizer.step.__func__ = optimizer.step._wrapped_by_lr_sched = optimizer.step._with_counter = True
            return optimizer

    logger = Recording()
    assert checked(WithTensor(linear(128)), logger=logger, log_every_n_steps=50) == []
    assert logger.points["lr_expected/SGD"] == [(step, pytest.approx(0.1 - step / 1280)) for step in (49, 99, 127)]


@pytest.mark.parametrize("model", [Model(linear(64, 6)), Model(linear(256, 24)), Model(linear(128, 12), "epoch")])
def test_the_expected_curve_of_a_wrong_schedule_is_the_right_one(model):
    logger, timer = Recording(), StepTimeCallback(log_every_n_steps=1, summary=False)
    timed(model, loader(32), None, [LRScheduleCheck()], timer, logger=logger, max_epochs=4)
    right = [0.1 * linear_factor(128, 12)(step) for step in range(128)]
    assert logger.values("lr_expected/CostlySGD") == pytest.approx(right, abs=0.009)
    assert logger.values("lr/CostlySGD") != pytest.approx(right, abs=0.04)


@pytest.mark.parametrize("lead", [0, 1, 5])
def test_all_ranks_stop_at_the_same_check_however_far_one_is_ahead(lead):
    store = torch.distributed.HashStore()
    finder, ahead = (Ranks(Mailbox(store, "", rank, 2)) for rank in (0, 1))
    passed = [ahead.pass_check() for _ in range(lead)]
    finder.ask_to_stop("wrong")
    passed += [ahead.pass_check() for _ in range(8 - lead)]
    assert passed.index("wrong") == [finder.pass_check() for _ in range(8)].index("wrong") == lead


def test_no_optimizer():
    class Without(Model):
        def configure_optimizers(self):
            return None

    assert timed(Without(), callbacks=[LRScheduleCheck(expect=float)]).findings == []


def test_a_length_that_ends_inside_the_warm_up():
    def factor(step, num_training_steps):
        return linear_factor(num_training_steps, 16)(step)

    finding = only(checked(by(partial(factor, num_training_steps=4))))
    assert "before its own warm-up does, and the run ends at LR 0." in finding.message
    assert checked(by(partial(factor, num_training_steps=settings_in(finding.fix)["schedule"]))) == []


@pytest.mark.parametrize(
    ("factor", "said"),
    [
        (lambda step: np.float64(1 - step / 80) ** 0.9, "81 will be at LR nan"),
        (lambda step: np.float64(step) ** -0.5, "0 will be at LR inf"),
    ],
)
def test_an_lr_that_is_no_number(factor, said):
    finding = only(checked(by(factor)))
    assert (finding.code, finding.severity, said in finding.message) == ("lr-explodes", "error", True)


@pytest.mark.parametrize(
    "scheduler",
    [
        by(lambda step: min(1, (step + 1) / 50)),
        by(lambda step: min(1, (step + 1) / 4000)),
        lambda optimizer: schedulers.CosineAnnealingWarmRestarts(optimizer, 128),
    ],
)
def test_a_warm_up_or_a_cycle_of_updates_that_is_stepped_by_epoch(scheduler):
    fix = settings_in(only(checked(Model(scheduler, "epoch"))).fix)
    assert fix["interval"] == "step"
    scheduler = by(lambda step: min(1, (step + 1) / fix["warm-up"])) if "warm-up" in fix else scheduler
    assert checked(scheduler) == []


@pytest.mark.parametrize(
    ("scheduler", "said"),
    [
        (cosine(128, eta_min="1e-6"), "YAML reads a number"),
        (by(np.linspace(1, 0, 128).__getitem__), "needs 129 entries"),
    ],
)
def test_a_crash_that_is_not_about_the_runs_length(scheduler, said):
    with pytest.raises(RuntimeError, match=said):
        checked(scheduler, check=LRScheduleCheck(on_error="raise"))


@pytest.mark.parametrize("length", [20, 56])
def test_a_wrapper_has_the_end_of_its_inner_scheduler(length):
    def wrapped(optimizer):
        scheduler = WarmUp(optimizer)
        scheduler.after.T_max = length
        return scheduler

    assert codes(checked(wrapped)) == ["lr-ends-early"]


def test_a_decay_for_epochs_under_early_stopping():
    options = {"callbacks": [pl.callbacks.EarlyStopping("val", patience=1)], "max_epochs": 1000}
    model = Validated(lambda optimizer: schedulers.StepLR(optimizer, 3, 0.1))
    assert only(checked(model, val=loader(1), **options)).evidence["causes"] == ["interval"]


def test_code_that_stops_or_restarts_the_schedule_gets_no_warning():
    class Stopping(Model):
        def lr_scheduler_step(self, scheduler, metric):
            if scheduler.last_epoch < 64:
                scheduler.step()

    class TwoPhases(Model):
        def on_train_epoch_start(self):
            if self.current_epoch == 2:
                self.trainer.strategy.setup_optimizers(self.trainer)

    assert codes(checked(Stopping(cosine(64, eta_min=0.001)))) == codes(checked(TwoPhases(cosine(64)))) == []


def test_accumulation_by_hand_with_batches_left_over():
    class EveryThird(Manual):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            if batch_idx % 3 == 2:
                self.lr_schedulers().step()

    fix = only(checked(EveryThird(scheduler=cosine(100)), loader(10), max_epochs=10)).fix
    assert checked(EveryThird(scheduler=cosine(settings_in(fix)["schedule"])), loader(10), max_epochs=10) == []
    assert settings_in(fix) == {"schedule": 30}
