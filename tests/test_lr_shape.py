"""The LR that was used: how it is shown, and how its shape is judged."""

import io
import json
import math
import pickle
import random
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.optim import lr_scheduler as torchs

from lightning_steptime import LRScheduleCheck, StepTimeCallback
from lightning_steptime.formatting import sparkline
from lightning_steptime.record.lr_curve import CurveRecorder, LRCurve
from lightning_steptime.schedule.shape import Circumstances, judge_shape

from harness import Model, loader, make_trainer, pl, spend, timed
from schedules import timm_schedulers, transformers_schedulers


def checked(model, batches=100, callbacks=(), ckpt_path=None, **options):
    check = LRScheduleCheck()
    make_trainer(check, *callbacks, **options).fit(model, loader(batches), ckpt_path=ckpt_path)
    return check.findings


def shapes(findings):
    return [(each.severity, each.evidence["causes"][0]) for each in findings if each.code == "lr-shape"]


class TwoGroups(Model):
    def make_optimizer(self):
        return torch.optim.SGD([{"params": [self.layer.weight], "lr": 1e-4}, {"params": [self.layer.bias]}], 1e-3)


def test_groups_that_share_a_curve_are_one_line_with_exact_figures():
    model = TwoGroups(lambda optimizer: torchs.OneCycleLR(optimizer, 1e-3, total_steps=600))
    report = timed(model, loader(600))
    expected = {
        "first": pytest.approx(4e-5, 1e-12),
        "peak": 1e-3,
        "peak_update": 179,
        "final": pytest.approx(4e-9, 1e-9),
    }
    assert report.learning_rates == {"SGD/pg1": expected, "SGD/pg2": expected}
    text = " ".join(str(report).split())
    assert (
        text.count("LR of"),
        "LR of SGD/pg1 and SGD/pg2: from 4e-05, peak 0.001 at update 179, to 4e-09 ▁" in text,
    ) == (1, True)


def test_a_short_fit_and_the_check_alone_show_it_once(capsys):
    for callbacks in ([StepTimeCallback()], [LRScheduleCheck()], [StepTimeCallback(), LRScheduleCheck()]):
        make_trainer(*callbacks).fit(TwoGroups(), loader())
        out = capsys.readouterr().out
        assert (out.count("LR of SGD/pg1: 0.0001 throughout."), out.count("LR of SGD/pg2: 0.001 throughout.")) == (1, 1)


def test_the_sparkline_is_plain_where_blocks_cannot_be_shown(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "cp1252"))
    assert sparkline([0, 0.5, 1]) == "_=#"


def test_a_scheduler_under_the_wrong_key_is_found_before_the_first_update():
    class Misspelt(Model):
        def configure_optimizers(self):
            optimizer = self.make_optimizer()
            return {"optimizer": optimizer, "scheduler": torchs.CosineAnnealingLR(optimizer, 10)}

    class Forgotten(Model):
        def configure_optimizers(self):
            torchs.CosineAnnealingLR(optimizer := self.make_optimizer(), 10)
            return optimizer

    model = Misspelt()
    with pytest.raises(Exception, match="never moves"):
        make_trainer(LRScheduleCheck(on_error="raise")).fit(model, loader())
    assert (model.batches, shapes(checked(Forgotten(), 30))) == (0, [("warning", "never_moves")])


@pytest.mark.parametrize("has_prefix", [False, True])
def test_timms_warm_up_without_its_prefix(has_prefix):
    timm = timm_schedulers()

    class WithTimm(Model):
        def lr_scheduler_step(self, scheduler, metric):
            scheduler.step_update(self.global_step)

    def cosine(optimizer):
        length = 88 if has_prefix else 128
        return timm.CosineLRScheduler(optimizer, length, warmup_t=40, warmup_prefix=has_prefix, t_in_epochs=False)

    findings = checked(WithTimm(cosine), 128)
    assert shapes(findings) == ([] if has_prefix else [("warning", "jump")])
    assert all("update 40" in each.message and "never reaches" in each.message for each in findings)


class WarmsUpLate(Model):
    def optimizer_step(self, epoch, batch_idx, optimizer, closure):
        optimizer.step(closure)
        for group in optimizer.param_groups:
            group["lr"] = 0.1 * min(1, (self.global_step + 1) / 50)


def test_a_warm_up_that_is_set_after_the_step():
    [finding] = checked(WarmsUpLate())
    assert (shapes([finding]), finding.evidence["set_by"]) == (
        [("warning", "starts_high")],
        "WarmsUpLate.optimizer_step",
    )


class SetsLR(pl.Callback):
    def __init__(self, lr_at):
        self.lr_at = lr_at

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        trainer.optimizers[0].param_groups[0]["lr"] = self.lr_at(trainer.global_step, batch_idx)


def cosine(update, length):
    return 0.05 * (1 + math.cos(math.pi * update / length))


BY_HAND = {
    ("warning", "repeated_warmup"): lambda update, batch: 0.1 * min(1, (batch + 1) / 20),
    ("warning", "spike"): lambda update, batch: 0.1 if update == 222 else 0.1 * cosine(update, 300),
    ("warning", "negative"): lambda update, batch: 0.01 * (1 - update / 280),
    ("warning", "collapses"): lambda update, batch: 0.1 * 0.8**update,
    ("warning", "climbs_late"): lambda update, batch: 0.001 if update < 200 else 0.05,
    ("note", "instant_warmup"): lambda update, batch: 0.1 * min(1, update / 0.1),
    ("note", "peak_not_reached"): lambda update, batch: 0.1 * (update + 1) / 5000,
}


@pytest.mark.parametrize("flaw", BY_HAND, ids=str)
def test_one_set_of_rules_for_a_callbacks_curve_and_for_its_log(flaw, cli):
    findings = checked(Model(), callbacks=[SetsLR(BY_HAND[flaw])], max_epochs=3)
    assert (shapes(findings), findings[0].evidence["set_by"]) == ([flaw], "SetsLR.on_train_batch_start")
    Path("lr.csv").write_text("step,lr\n" + "".join(f"{n},{BY_HAND[flaw](n, n % 100)}\n" for n in range(300)))
    status, out, _ = cli("audit-lr", "lr.csv", "--json")
    assert (status, json.loads(out)["findings"][0]["evidence"]["causes"]) == (flaw[0] == "warning", [flaw[1]])


def test_audit_lr_names_what_a_schedule_lacks(refused):
    Path("lr.csv").write_text("step,lr\n0,0.1")
    assert "also needs --lr and --total-steps" in refused("audit-lr", "lr.csv", "--schedule", "linear")


class Uncounted:
    """A scheduler without ``last_epoch``, whose state leaves its count out."""

    def __init__(self, optimizer, is_restored):
        self.optimizer, self.is_restored, self.count = optimizer, is_restored, 0
        self.step()

    def step(self):
        self.count += 1
        self.optimizer.param_groups[0]["lr"] = 0.1 * min(self.count / 20, (20 / self.count) ** 0.5)

    def state_dict(self):
        return {"count": self.count} if self.is_restored else {}

    def load_state_dict(self, state):
        vars(self).update(state)


@pytest.mark.parametrize("is_restored", [False, True])
def test_a_schedule_that_starts_again_at_the_resume(is_restored):
    class Stepping(Model):
        def lr_scheduler_step(self, scheduler, metric):
            scheduler.step()

    trainer = make_trainer()
    trainer.fit(Stepping(lambda optimizer: Uncounted(optimizer, is_restored)), loader(50))
    trainer.save_checkpoint("saved.ckpt")
    findings = checked(
        Stepping(lambda optimizer: Uncounted(optimizer, is_restored)), 50, ckpt_path="saved.ckpt", max_epochs=2
    )
    assert [each.evidence["causes"] for each in findings if each.serious] == ([] if is_restored else [["resume_jump"]])


@pytest.mark.parametrize("groups", [16, 17])
@pytest.mark.parametrize("is_restored", [True, False])
def test_a_resume_with_many_groups_whose_first_has_the_lowest_lr(groups, is_restored):
    class Layered(Model):
        def __init__(self):
            super().__init__()
            self.extra = torch.nn.ParameterList(torch.ones(1) for _ in range(groups))

        def make_optimizer(self):
            return torch.optim.SGD([{"params": [each]} for each in self.extra], 0.1)

        def on_train_batch_start(self, batch, batch_idx):
            step = self.global_step if is_restored else batch_idx
            for number, group in enumerate(self.trainer.optimizers[0].param_groups, start=1):
                group["lr"] = 1e-3 * number * 0.97**step

    trainer = make_trainer()
    trainer.fit(Layered(), loader(50))
    trainer.save_checkpoint("saved.ckpt")
    findings = checked(Layered(), 50, ckpt_path="saved.ckpt", max_epochs=2)
    assert [each.evidence["causes"] for each in findings if each.serious] == ([] if is_restored else [["resume_jump"]])


@pytest.mark.parametrize(("length", "expected"), [(40, []), (20, ["lr-ends-early"])])
def test_optimizers_that_take_turns_by_epoch(length, expected):
    class Taking(Model):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False

        def configure_optimizers(self):
            optimizers = [torch.optim.SGD([each], 0.1) for each in self.parameters()]
            return optimizers, [torchs.LinearLR(each, 1, 0, length) for each in optimizers]

        def training_step(self, batch, batch_idx):
            turn = self.current_epoch // 2
            self.manual_backward(self.loss(batch))
            self.optimizers()[turn].step()
            self.lr_schedulers()[turn].step()

    assert sorted({each.code for each in checked(Taking(), 20, max_epochs=4)}) == expected


@pytest.mark.parametrize(("swa_lr", "expected"), [(0.05, []), (0.2, []), (2.0, [("warning", "climbs_late")])])
def test_swa(swa_lr, expected):
    swa = pl.callbacks.StochasticWeightAveraging(swa_lr, 6, annealing_epochs=2)
    assert (
        shapes(
            checked(Model(lambda optimizer: torchs.CosineAnnealingLR(optimizer, 10), "epoch"), 10, [swa], max_epochs=10)
        )
        == expected
    )


def library_schedules(length):
    """Each is a function from an optimizer to a function that steps it to a position."""
    warm = max(2, length // 20)
    made = [
        lambda o: torchs.StepLR(o, length // 3),
        lambda o: torchs.MultiStepLR(o, [length // 2, 3 * length // 4]),
        lambda o: torchs.ConstantLR(o, 0.01, warm),
        lambda o: torchs.LinearLR(o, 0.01, 1, warm),
        lambda o: torchs.ExponentialLR(o, 0.001 ** (1 / length)),
        lambda o: torchs.MultiplicativeLR(o, lambda step: 0.01 ** (1 / length)),
        lambda o: torchs.PolynomialLR(o, length, 2),
        lambda o: torchs.CosineAnnealingLR(o, length),
        lambda o: torchs.CosineAnnealingLR(o, length // 5),
        *(
            lambda o, t=t, m=m: torchs.CosineAnnealingWarmRestarts(o, t, m)
            for t in (1, 2, 3, 10, length // 4)
            for m in (1, 2)
        ),
        *(
            lambda o, s=s: torchs.OneCycleLR(o, 0.1, length + 1, anneal_strategy=s, three_phase=s == "linear")
            for s in ("cos", "linear")
        ),
        *(
            lambda o, m=m, up=up: torchs.CyclicLR(o, 1e-3, 0.1, up, mode=m, gamma=0.999)
            for m in ("triangular", "triangular2", "exp_range")
            for up in (2, warm, length // 4)
        ),
        lambda o: torchs.SequentialLR(
            o, [torchs.LinearLR(o, 0.01, 1, warm), torchs.CosineAnnealingLR(o, length - warm)], [warm]
        ),
        lambda o: torchs.SequentialLR(
            o, [torchs.LinearLR(o, 0.01, 1, warm), torchs.ExponentialLR(o, 0.01 ** (1 / length))], [warm]
        ),
        lambda o: torchs.ChainedScheduler([torchs.LinearLR(o, 0.01, 1, warm), torchs.StepLR(o, length // 3)]),
        lambda o: torch.optim.swa_utils.SWALR(o, 0.05),
    ]
    transformers = transformers_schedulers()
    extra = {"cosine_with_min_lr": {"min_lr_rate": 0.1}, "cosine_warmup_with_min_lr": {"min_lr_rate": 0.1}}
    extra |= {"warmup_stable_decay": {"num_decay_steps": length // 5}, "cosine_with_restarts": {"num_cycles": 3}}
    for kind in transformers.SchedulerType:
        if kind.value not in ("reduce_lr_on_plateau", "greedy"):
            made.append(lambda o, k=kind: transformers.get_scheduler(k, o, warm, length, extra.get(k.value)))
    timm = timm_schedulers()
    for name in ("cosine", "tanh", "step", "multistep", "poly"):
        for options in ({}, {"warmup_prefix": True}, {"cycle_limit": 3, "cycle_decay": 0.5, "num_epochs": length // 3}):
            given = {
                "num_epochs": length,
                "warmup_epochs": warm,
                "decay_epochs": length // 3,
                "decay_milestones": [length // 2],
            }
            made.append(lambda o, n=name, all=given | options: timm.create_scheduler_v2(o, n, **all)[0])
    return made


@pytest.mark.parametrize(("length", "stair"), [(30, 50), (100, 10), (1000, 1)])
def test_no_scheduler_of_torch_transformers_or_timm_gets_a_finding(length, stair):
    for index, make in enumerate(library_schedules(length)):
        optimizer = torch.optim.SGD([torch.zeros(1)], 0.1, momentum=0.9)
        scheduler = make(optimizer)
        lrs = []
        for step in range(length):
            lrs += [optimizer.param_groups[0]["lr"]] * stair
            scheduler.step(*[step + 1] * type(scheduler).__module__.startswith("timm"))
        updates, lrs = np.arange(len(lrs), dtype=float), np.array(lrs)
        recorder = CurveRecorder()
        for start in range(0, len(lrs), 77):
            recorder.add(updates[start : start + 77], lrs[start : start + 77])
            assert judge_shape(recorder.curve(min(len(lrs), start + 77)), Circumstances(len(lrs), 0.1)) is None, index
        for every in (1, 7, 50):
            finding = judge_shape(LRCurve.of(updates[::every], lrs[::every]), Circumstances(judges_length=True))
            assert finding is None or (every > 1 and not finding.serious), (index, every)


@pytest.mark.parametrize("seed", range(5))
def test_a_long_curve_keeps_its_exact_figures_in_flat_memory(seed):
    draw = random.Random(seed)
    lrs = np.abs(np.cumsum(np.random.default_rng(seed).normal(size=200_000)))
    recorder = CurveRecorder()
    start = 0
    while start < len(lrs):
        end = start + draw.randrange(1, 3000)
        recorder.add(np.arange(len(lrs))[start:end], lrs[start:end])
        start = end
    expected = {"first": lrs[0], "peak": lrs.max(), "peak_update": lrs.argmax(), "final": lrs[-1]}
    assert (recorder.curve(len(lrs)).summary(), len(pickle.dumps(recorder)) < 20_000) == (expected, True)


def test_an_lr_on_a_gpu_is_shown_and_checked_without_a_wait(cuda):
    from fake_cuda import DeviceScalar

    class OnDevice(Model):
        def make_optimizer(self):
            optimizer = super().make_optimizer()
            optimizer.param_groups[0]["lr"] = torch.tensor(0.125).as_subclass(DeviceScalar)
            return optimizer

        def on_train_batch_end(self, *args):
            cuda.launch(5)
            spend(4.9)
            waits.append(len(cuda.waiters))

    waits = []
    check = LRScheduleCheck(expect=lambda update: 0.125 if update < 40 else 0.5)
    report = timed(OnDevice(), loader(300), callbacks=[check])
    assert report.learning_rates["CostlySGD"] == {"first": 0.125, "peak": 0.125, "peak_update": 0, "final": 0.125}
    assert (waits[-1], [each.code for each in check.findings]) == (waits[0], ["lr-mismatch"])
