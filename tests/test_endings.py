"""The first line says how a run ended, and a short stage with nothing to say has only that line."""

import gc
import os
import signal
import time
from pathlib import Path

import pytest
from test_outages import killed_copy, wait_for

from lightning_steptime import InputError, LRScheduleCheck, StepTimeCallback, load_report
from lightning_steptime.measure import watchdog
from lightning_steptime.measure.recorder import Recorder

from harness import Model, Validated, loader, make_trainer, pl, spend, timed
from launch import forked
from records import findings_of, made_up_rows, write_record


@pytest.mark.parametrize("hook", ["on_validation_end", "on_validation_start", "on_train_batch_end"])
@pytest.mark.parametrize("accumulation", [1, 2])
def test_a_step_counts_once_its_update_is_made(hook, accumulation, capsys):
    def prune(callback, trainer, *args):
        if trainer.global_step == 10:
            raise LookupError

    timer = StepTimeCallback(dirpath="record")
    trainer = make_trainer(
        type("Pruning", (pl.Callback,), {hook: prune})(), timer, accumulate_grad_batches=accumulation
    )
    with pytest.raises(LookupError):
        trainer.fit(Validated(forward=10), loader(10 * accumulation), loader(1))
    first, second = capsys.readouterr().out.strip().splitlines()[:2]
    assert first == f"lightning-steptime: 10 steps in {100 * accumulation} ms; it ended with LookupError"
    assert second.startswith("The run did not finish.")
    assert timer.report() == load_report("record")
    assert timer.report().ending == "LookupError"


def test_a_window_that_fails_before_its_update_is_no_step():
    timer = StepTimeCallback()
    with pytest.raises(ZeroDivisionError):
        timed(Model(forward=lambda batches: 0 / (batches - 4)), timer=timer, accumulate_grad_batches=2)
    assert timer.report().steps == 1


def test_a_running_job_is_told_from_a_killed_one_and_from_one_elsewhere():
    def look_and_die(batches):
        if batches == 20:
            Path("seen").write_text(f"{timer.report().ending} {load_report('record').ending}\n{load_report('record')}")
            os.kill(os.getpid(), signal.SIGKILL)
        return 500

    timer = StepTimeCallback(dirpath="record")
    assert forked(lambda: timed(Model(forward=look_and_die), loader(30), timer=timer))[0] == -signal.SIGKILL
    endings, first, second = Path("seen").read_text().splitlines()[:3]
    assert (endings, first.endswith("; it is still running"), "so far" in second) == ("running running", True, True)
    report = load_report("record")
    assert (report.ending, str(report).splitlines()[0].endswith("; it was killed")) == ("killed", True)
    assert report.notes[0] == "The record of rank 0 has no end."
    assert "No problem" not in str(report)
    [file] = write_record(Path("elsewhere"), made_up_rows(), process="another/1 1 1").iterdir()
    file.write_bytes(file.read_bytes()[:-60])
    assert load_report("elsewhere").ending == "killed or still running"


def test_the_record_says_where_a_run_stands_only_while_it_stands_there(monkeypatch):
    def last_note():
        try:
            return "".join(load_report(killed_copy()).notes[-1:])
        except InputError:
            return ""

    class Saving(Model):
        def on_train_batch_start(self, batch, batch_idx):
            if batch_idx == 2:
                self.trainer.save_checkpoint("saved.ckpt")
                notes.append(last_note())
                wait_for(lambda: "`callbacks`" in last_note())
            elif batch_idx > 2 and "`callbacks`" not in last_note():
                self.trainer.should_stop = True
            time.sleep(0.01)

    notes = []
    monkeypatch.setattr(watchdog, "STALL_S", 0.5)
    assert timed(Saving(), loader(5000), timer=StepTimeCallback(dirpath="record")).steps < 5000
    assert "checkpoint" not in notes[0]


@pytest.mark.parametrize(("ms", "data_ms", "is_one_line"), [(10, 0, True), (100, 0, False), (10, 20, False)])
def test_a_short_stage_with_nothing_to_say_gets_one_line(ms, data_ms, is_one_line, capsys):
    report = timed(Model(forward=ms), loader(40, ms=data_ms), timer=StepTimeCallback())
    record = "No record was kept: give the Trainer a logger, or StepTimeCallback a dirpath."
    line = "lightning-steptime: 40 steps in 400 ms. No problem found. LR of CostlySGD: 0.1 throughout."
    assert capsys.readouterr().out.strip() == (f"{line} {record}" if is_one_line else f"{report}\n{record}")


@pytest.mark.parametrize(("forward", "bound_by"), [(50, "the model's compute"), (1, "garbage collection or compiling")])
def test_a_long_collection_that_falls_in_our_work_is_neither_our_cost_nor_the_loggers(forward, bound_by, monkeypatch):
    class Garbage:
        def __del__(self):
            spend(300)

    def start(fit):
        spend(20)
        garbage = Garbage()
        garbage.cycle = garbage
        del garbage
        gc.collect(0)

    monkeypatch.setattr("lightning_steptime.lightning.lr_check.fit.CheckedFit.start", start)
    report = timed(Model(forward=forward), loader(40), callbacks=[LRScheduleCheck()])
    assert (report.own_seconds, report.seconds["logging"]) == pytest.approx((0.02, 0.32))
    assert report.paused_seconds == pytest.approx({"logging": 0.3})
    assert f"bound by {bound_by}" in " ".join(str(report).split())
    assert "    gc or compiling          300 ms" in str(report)


def test_our_own_cost_is_named_and_is_no_finding(monkeypatch):
    save = Recorder.save
    monkeypatch.setattr(
        "lightning_steptime.measure.recorder.Recorder.save",
        lambda *args, **kwargs: (spend(1000), save(*args, **kwargs)),
    )
    monkeypatch.setattr("lightning_steptime.lightning.lr_check.fit.CheckedFit.start", lambda fit: spend(700))
    report = timed(Model(forward=50), loader(40), callbacks=[LRScheduleCheck()], timer=StepTimeCallback(dirpath="r"))
    assert report.own_seconds == report.seconds["logging"] > report.wall_seconds / 2
    assert (report.findings, "bound by the model's compute" in str(report)) == ([], True)
    assert "    lightning-steptime " in str(report)


@pytest.mark.parametrize(
    ("wait_ms", "workers", "facts", "said"),
    [
        (10, 2, {"worker_seconds": {"data": 0.0005}}, "num_workers to 0"),
        (10, 2, {"worker_seconds": {"data": 0.05}}, "none is free"),
        (10, 0, {}, "from 0 to 1."),
        (60, 0, {}, "from 0 to as many as 2."),
        (0.4, 0, {}, "Load whole batches"),
    ],
)
def test_the_advice_for_a_wait_fits_the_loader(wait_ms, workers, facts, said):
    speed = 1 if wait_ms > 1 else 0.1
    rows = made_up_rows(2000, lambda step: {"data": wait_ms}, speed=lambda step: speed)
    settings = {"num_workers": [workers], "cores_per_rank": 2}
    [finding] = findings_of(rows, settings=settings, **facts)
    assert (finding.code, said in finding.fix) == ("input-bound", True)
