"""LIGHTNING_STEPTIME=1, and libraries that copy the callbacks that they are given."""

import copy
import pickle

import pytest

from lightning_steptime import LRScheduleCheck, StepTimeCallback

from harness import PACKAGE, Model, codes, loader, make_trainer, pl
from launch import python
from schedules import linear


def ours(trainer):
    return [type(each) for each in trainer.callbacks if isinstance(each, StepTimeCallback | LRScheduleCheck)]


@pytest.mark.parametrize("package", ["pytorch_lightning", "lightning.pytorch"])
@pytest.mark.parametrize("barebones", [False, True])
def test_both_callbacks_are_added(package, barebones, monkeypatch, capsys):
    monkeypatch.setenv("LIGHTNING_STEPTIME", "1")
    other = pytest.importorskip(package)
    members = {"training_step": lambda self, batch, index: self.model.loss(batch)}
    module = type("Module", (other.LightningModule,), members)()
    module.model = Model(forward=5)
    type(module).configure_optimizers = lambda self: self.model.make_optimizer()
    trainer = other.Trainer(accelerator="cpu", max_epochs=1, barebones=barebones)
    trainer.fit(module, loader())
    assert ours(trainer) == [StepTimeCallback, LRScheduleCheck]
    assert capsys.readouterr().out.count("lightning-steptime: 4 steps in 20.0 ms") == 1


def test_only_what_a_trainer_lacks_is_added(monkeypatch):
    monkeypatch.setenv("LIGHTNING_STEPTIME", "true")
    assert ours(make_trainer(LRScheduleCheck())) == [LRScheduleCheck, StepTimeCallback]
    assert ours(make_trainer(*make_trainer().callbacks)) == [StepTimeCallback, LRScheduleCheck]


@pytest.mark.parametrize("by_the_module", [False, True])
def test_the_users_own_take_over_when_they_come_later(by_the_module, monkeypatch, our_warnings, capsys):
    monkeypatch.setenv("LIGHTNING_STEPTIME", "1")
    trainer, model = make_trainer(), Model(linear(20))
    timer, check = own = StepTimeCallback(summary=False), LRScheduleCheck()
    if by_the_module:
        model.configure_callbacks = lambda: list(own)
    else:
        trainer.callbacks += own
    trainer.fit(model, loader(40))
    assert (timer.report().steps, codes(check.findings), len(our_warnings())) == (40, ["lr-ends-early"], 1)
    assert "lightning-steptime" not in capsys.readouterr().out


@pytest.mark.parametrize(("value", "warnings"), [("0", 0), ("", 0), ("Off", 0), ("2", 1)])
def test_other_values_add_nothing(value, warnings, monkeypatch, our_warnings):
    monkeypatch.setenv("LIGHTNING_STEPTIME", value)
    assert (ours(make_trainer()), len(our_warnings())) == ([], warnings)


def test_unset_it_prints_nothing_and_imports_nothing():
    code = f"""import sys, {PACKAGE} as pl; pl.Trainer(accelerator='cpu', logger=False)
print(*(name for name, module in list(sys.modules.items()) if "steptime" in name and "__file__" in vars(module)))"""
    status, out, err = python("-c", code)
    assert (status, "steptime" in err) == (0, False)
    assert {name.removeprefix("lightning_steptime") for name in out.split() if "editable" not in name} == {
        *("", ".lightning", ".lightning.factory", ".record", ".record.migration")
    }


def test_the_results_of_a_deep_copy_reach_the_original(our_warnings):
    timer, check = given = StepTimeCallback(summary=False), LRScheduleCheck()
    make_trainer(*copy.deepcopy(copy.deepcopy(given))).fit(Model(linear(20)), loader(40))
    assert (timer.report().steps, codes(check.findings), len(our_warnings())) == (40, ["lr-ends-early"], 1)


def test_an_original_that_has_run_keeps_its_own_results():
    timer = StepTimeCallback(summary=False)
    early = copy.deepcopy(timer)
    make_trainer(timer).fit(Model(), loader(3))
    for other in (early, copy.deepcopy(timer)):
        make_trainer(other).fit(Model(), loader(7))
        assert (timer.report().steps, other.report().steps) == (3, 7)


def test_after_pickling_no_results_do_not_pass_for_good_ones(our_warnings):
    check = LRScheduleCheck()
    assert (check.findings, our_warnings()) == ([], [])
    pl.Trainer(callbacks=pickle.loads(pickle.dumps([check])), accelerator="cpu", max_epochs=1).fit(Model(), loader())
    assert check.findings == []
    [warning] = our_warnings()
    assert "has never run" in warning
