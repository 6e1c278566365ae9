"""`validate`, `test` and `predict` get what `fit` gets, and a fit's validation is split in the same way."""

import json
import sys
from pathlib import Path

import pytest
from torch.utils.data import DataLoader

from lightning_steptime import InputError, LRScheduleCheck, StepTimeCallback, load_report, section

from harness import (
    CLOCK,
    Recording,
    Samples,
    SlowToStart,
    Validated,
    assert_ms,
    codes,
    loader,
    make_trainer,
    only,
    pl,
    spend,
    timed,
)
from safety import wraps_of

STAGES = ["validate", "test", "predict"]


class Evaluated(Validated):
    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        with section("model"):
            self.pay("validation")

    test_step = predict_step = validation_step

    def on_validation_epoch_end(self):
        self.pay("epoch_end")

    on_test_epoch_end = on_predict_epoch_end = on_validation_epoch_end


def evaluated(stage, model, loaders, timer=None, callbacks=(), **options):
    timer = timer or StepTimeCallback(summary=False)
    trainer = make_trainer(timer, *callbacks, **options)
    before = wraps_of(trainer)
    getattr(trainer, stage)(model, loaders)
    assert wraps_of(trainer) == before
    return timer.report()


@pytest.mark.parametrize("sized", [True, False])
@pytest.mark.parametrize("stage", STAGES)
def test_the_buckets_add_up(stage, sized):
    class Slow(pl.Callback):
        def on_test_batch_end(self, *args, **kwargs):
            spend(2)

        on_validation_batch_end = on_predict_batch_end = on_test_batch_end

    model, timer = Evaluated(validation=10, transfer=1, epoch_end=70), StepTimeCallback(dirpath="record")
    report = evaluated(stage, model, loader(5, ms=4, sized=sized), timer, [Slow(), LRScheduleCheck()])
    assert_ms(report, forward=50, transfer=5, data=16, loader_start=4, callbacks=80)
    assert (report.stage, report.steps, report.sections) == (stage, 5, {"model": pytest.approx(0.05)})
    assert report.median_ms["step"] == pytest.approx(17)
    assert load_report("record") == load_report("record", stage) == timer.report(stage) == report
    assert str(report).startswith(f"lightning-steptime: {stage}, 5 steps in 155 ms")


@pytest.mark.parametrize("stage", STAGES)
def test_each_of_several_loaders_has_its_start(stage):
    loaders = [loader(3, ms=4), SlowToStart(Samples(4, ms=10), 2)]
    assert_ms(evaluated(stage, Evaluated(validation=1), loaders), forward=5, data=8 + 20, loader_start=4 + 520)


def test_other_stages_leave_the_fits_curves_report_and_record_alone():
    timer, logger, model = StepTimeCallback(dirpath="record"), Recording(), Evaluated(forward=10, validation=4)
    trainer = make_trainer(timer, logger=logger, log_every_n_steps=2)
    trainer.fit(model, loader(6))
    report, curves = timer.report(), {key: list(points) for key, points in logger.points.items()}
    for stage in STAGES:
        getattr(trainer, stage)(model, loader(20))
        assert logger.points[f"steptime/{stage}/forward_ms"] == [(6, 4)]
        assert logger.points[f"steptime/{stage}/epoch/forward_s"] == [(6, 0.08)]
        assert timer.report(stage).steps == load_report("record", stage).steps == 20
    assert {key: points for key, points in logger.points.items() if key.split("/")[1] not in STAGES} == curves
    assert timer.report() == load_report("record") == report


def test_without_a_fit_it_is_the_last_stage_that_ran(cli, refused):
    timer = StepTimeCallback(dirpath="record")
    for stage in ("test", "validate", "test", "predict", "validate"):
        assert evaluated(stage, Evaluated(), loader(), timer).stage == load_report("record").stage == stage
    assert (timer.report("fit").steps, timer.report("fit").stage) == (0, "fit")
    assert cli("report", "record", "--stage", "test")[1].startswith("Of 2 runs of test there")
    assert "no record of fit, only of" in refused("report", "record", "--stage", "fit")
    with pytest.raises(InputError, match="Allowed: fit, validate"):
        load_report("record", "train")
    with pytest.raises(ValueError, match="Allowed: fit, validate"):
        timer.report("train")


def test_the_page_the_trace_and_compare(cli):
    for name, ms in (("before", 0), ("after", 30)):
        timer = StepTimeCallback(dirpath=name)
        timed(Evaluated(), timer=timer)
        evaluated("test", Evaluated(validation=10), loader(60, ms=ms), timer)
    assert cli("report", "after", "--stage", "test", "--html", "page.html", "--trace", "trace.json")[0] == 0
    assert "test, 60 steps" in Path("page.html").read_text()
    status, out, _ = cli("compare", "before", "after", "--stage", "test", "--json", "--fail-over", 5)
    assert (status, json.loads(out)["findings_new"]) == (1, ["input-bound"])


@pytest.mark.parametrize("stage", STAGES)
def test_a_stage_that_fails_keeps_its_report(stage):
    timer = StepTimeCallback(dirpath="record")
    model = Evaluated(validation=lambda _: next(costs))
    costs = map(int, ["10", "10", "wrong"])
    with pytest.raises(ValueError, match="wrong"):
        evaluated(stage, model, loader(), timer)
    assert (timer.report().steps, load_report("record").notes) == (2, ["The run ended with ValueError."])


def test_a_stage_inside_a_fit_is_the_callers_time():
    class Testing(pl.Callback):
        def on_train_end(self, trainer, module):
            trainer.validate(module, loader(3, ms=1), verbose=False)

    timer = StepTimeCallback()
    report = timed(Evaluated(forward=10, validation=5), callbacks=[Testing()], timer=timer)
    assert_ms(report, forward=40, callbacks=18)
    assert timer.report("validate").steps == 0


def test_loaders_of_unequal_cost_are_no_drift_and_the_slow_one_is_named():
    class Unequal(Evaluated):
        def test_step(self, batch, batch_idx, dataloader_idx=0):
            spend(10 + 200 * dataloader_idx)

    assert codes(evaluated("test", Unequal(), [loader(100), loader(20)]).findings) == []
    finding = only(evaluated("test", Evaluated(validation=10), [loader(40), loader(40, ms=50)]).findings)
    assert (finding.code, finding.evidence["loader"], finding.seconds_lost) == ("input-bound", 1, pytest.approx(2))


def validated(model, val, **options):
    return timed(model, loader(20), val, **{"max_epochs": 4, "num_sanity_val_steps": 1, **options})


@pytest.mark.parametrize("sized", [True, False])
def test_a_fits_validation_is_split(sized):
    logger = Recording()
    loaders = [loader(3, ms=4, sized=sized), SlowToStart(Samples(4, ms=10), 2)]
    report = validated(
        Evaluated(validation=7, transfer=1, epoch_end=30), loaders, num_sanity_val_steps=0, logger=logger
    )
    each = {"data": 8 + 20, "transfer": 5, "forward": 35, "callbacks": 30, "other": 0, "loader_start": 4 + 520}
    assert report.validation == pytest.approx({name: 4 * ms / 1000 for name, ms in each.items()})
    assert_ms(report, transfer=80, validation=4 * sum(each.values()))
    assert logger.values("steptime/epoch/validation/forward_s") == [0.035] * 4
    assert "    loader_start" in str(report)


def test_validation_ran_as_often_as_there_were_epochs():
    finding = only(validated(Evaluated(forward=1, validation=500), loader(2)).findings)
    assert finding.message.startswith("Validation ran 4 times, for 1.00 s on average: 87% of the run. Most of that is")


@pytest.mark.parametrize("which", [0, 1])
def test_a_slow_validation_loader(which):
    loaders = [loader(10, ms=100 * (index == which)) for index in (0, 1)]
    [finding] = validated(Evaluated(forward=10, validation=1), loaders).findings
    assert (finding.code, finding.evidence["stage"], finding.evidence["loader"]) == ("input-bound", "validation", which)
    assert (finding.seconds_lost, "validation loader's num_workers" in finding.fix) == (pytest.approx(4), True)


def test_what_is_left_of_a_validation_does_not_name_the_loaders_line():
    findings = validated(Evaluated(forward=10, validation=100), loader(10, ms=150)).findings
    assert {each.code: "lines" in each.evidence for each in findings} == {"input-bound": True, "slow-validation": False}


def test_a_slow_line_in_validation_is_counted_once():
    class Waiting(Evaluated):
        def validation_step(self, *args):
            CLOCK.ns += 300_000_000

    [finding] = validated(Waiting(forward=10), loader(10)).findings
    name = "Waiting.validation_step)" if sys.version_info >= (3, 11) else "(validation_step)"  # no qualified names
    assert (finding.code, name in finding.message) == ("slow-validation", True)


def test_validation_workers_that_start_each_time():
    class Starting(DataLoader):
        def __iter__(self):
            spend(1000 * (self._iterator is None))
            return super().__iter__()

    def findings(**options):
        return validated(Evaluated(forward=10), Starting(Samples(8), 2, num_workers=1, **options)).findings

    [finding] = findings()
    assert (finding.code, finding.evidence["seconds_per_epoch"]) == ("loader-startup", pytest.approx(1))
    assert "persistent_workers=True to the validation loader" in finding.fix
    assert findings(persistent_workers=True) == []


def test_a_slow_validation_hook_is_named():
    [finding] = validated(Evaluated(forward=10, validation=1, epoch_end=900), loader(2)).findings
    assert (finding.code, finding.evidence["name"]) == ("slow-callback", "Evaluated.on_validation_epoch_end")


def test_the_larger_part_of_a_costly_validation_gets_the_note():
    [finding] = validated(Evaluated(forward=200, validation=40), loader(10, ms=60)).findings
    assert (finding.code, finding.severity) == ("input-bound", "note")
