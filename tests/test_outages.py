"""A passing failure of the disk or a logger costs at most the data of that while."""

import errno
import os
import shutil
import signal
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import fsspec
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lightning_steptime import LRScheduleCheck, StepTimeCallback, load_report
from lightning_steptime.measure import recorder, watchdog
from lightning_steptime.measure.clock.timeline import Timeline
from lightning_steptime.record import writer, writer_thread
from lightning_steptime.record.digest import to_columns

from harness import (
    LIGHTNING,
    Model,
    Recording,
    codes,
    let_the_record_catch_up,
    lightning,
    loader,
    make_trainer,
    only,
    pl,
    timed,
)
from records import RecordWriter, made_up_facts, made_up_rows
from schedules import linear


def recorded(events, dirpath="record", batches=100, **options):
    """``events`` has what happens in which batch. The record's thread keeps up with the hand-advanced clock."""
    model = Model(forward=lambda batch: (let_the_record_catch_up(), events.get(batch, int)(), 500)[-1])
    return timed(model, loader(batches), timer=StepTimeCallback(dirpath=dirpath, summary=False), **options)


def killed_copy():
    return shutil.copytree("record", "killed", dirs_exist_ok=True)


@pytest.mark.parametrize(
    "removal",
    [
        lambda: shutil.rmtree("record") or Path("record").mkdir(),
        lambda: next(Path("record").iterdir()).unlink(),
        lambda: next(Path("record").iterdir()).write_bytes(b""),
    ],
)
def test_a_record_that_is_removed_starts_again(removal):
    report = recorded({40: removal, 90: killed_copy})
    loaded = load_report("record")
    assert 60 <= loaded.steps < 70
    assert load_report("killed").steps > 40
    assert (loaded.settings, "A part of the run is missing" in loaded.notes[0]) == (report.settings, True)


def test_a_folder_that_is_gone_for_good_is_made_again_at_the_end(our_warnings, faults):
    recorded({40: lambda: shutil.rmtree("record")})
    assert (load_report("record").steps >= 60, len(our_warnings())) == (True, 1)


def test_a_folder_that_is_away_for_a_while(our_warnings, faults):
    events = {20: lambda: Path("record").rename("away"), 60: lambda: Path("away").rename("record"), 90: killed_copy}
    assert recorded(events) == load_report("record")
    assert load_report("killed").steps > 80
    assert ["could not write to the run record" in warning for warning in our_warnings()] == [True]


@pytest.mark.parametrize("full", [range(30), range(20, 60)])
def test_a_disk_that_is_full_for_a_while(full, monkeypatch, our_warnings, faults):
    def filling(path, mode="r", *args, **kwargs):
        if mode == "ab" and model.batches in full:
            with real_open(path, mode) as file:
                file.write(b"the start of a write")
            raise OSError(errno.ENOSPC, "No space left on device")
        return real_open(path, mode, *args, **kwargs)

    model, logger, real_open = Model(forward=lambda batch: let_the_record_catch_up() or 500), Recording(), Path.open
    monkeypatch.setattr(Path, "open", filling)
    report = timed(model, loader(100), timer=StepTimeCallback(dirpath="record"), logger=logger, log_every_n_steps=1)
    assert (load_report("record"), len(logger.points["steptime/step_ms"]), len(our_warnings())) == (report, 100, 1)


def test_a_folder_that_can_never_be_written(our_warnings, faults):
    Path("record").touch()
    assert (recorded({}).steps, len(our_warnings())) == (100, 1)


def test_what_waits_for_the_disk_is_bounded(monkeypatch):
    monkeypatch.setattr(writer, "MAX_BACKLOG_BYTES", 5000)
    Path("record").touch()
    record, rows = RecordWriter("record", "fit0-ab", 0), made_up_rows(200)
    for start in range(0, 200, 10):
        with pytest.raises(OSError, match="record"):
            record.write({} if start else made_up_facts(), to_columns(rows[start : start + 10]))
    Path("record").unlink()
    record.write({}, {}, last=True)
    report = load_report("record")
    assert (20 < report.steps < 100, "A part of the run is missing" in report.notes[0]) == (True, True)


def test_uploads_that_fail_for_a_while(monkeypatch, our_warnings, faults):
    def failing(filesystem, *args, **kwargs):
        if next(uploads) in (1, 2):
            raise ConnectionError("no route")
        return upload(filesystem, *args, **kwargs)

    kind, uploads = type(fsspec.filesystem("memory")), iter(range(1000))
    upload = kind.pipe_file
    monkeypatch.setattr(kind, "pipe_file", failing)
    report = recorded({}, "memory://bucket/outage")
    assert (load_report("memory://bucket/outage"), len(our_warnings())) == (report, 1)


@pytest.fixture
def dead_disk(monkeypatch):
    """Nothing in the record's folder answers until the event is set. It notes the threads that have asked."""
    answers = threading.Event()
    answers.threads = set()

    def blocking(function):
        def blocked(*args, **kwargs):
            if any(str(each).startswith(str(Path("record").absolute())) for each in args):
                answers.threads.add(threading.current_thread())
                answers.wait(120)
            return function(*args, **kwargs)

        return blocked

    for owner, name in ((Path, "open"), (os, "stat"), (os, "scandir"), (os, "mkdir")):
        monkeypatch.setattr(owner, name, blocking(getattr(owner, name)))
    yield answers
    answers.set()
    let_the_record_catch_up()


def test_a_dead_disk_costs_the_steps_nothing_and_the_end_one_warning(dead_disk, monkeypatch, our_warnings, faults):
    monkeypatch.setattr(writer_thread, "END_WAIT_S", 0.05)
    report = timed(Model(forward=500), loader(100), timer=StepTimeCallback(dirpath="record"))
    assert (report.steps, report.wall_seconds, report.findings) == (100, 50, [])
    assert ["has not answered" in warning for warning in our_warnings()] == [True]
    assert dead_disk.threads and threading.main_thread() not in dead_disk.threads
    dead_disk.set()
    let_the_record_catch_up()
    assert load_report("record") == report


def test_what_waits_behind_a_dead_disk_is_bounded(dead_disk, monkeypatch):
    monkeypatch.setattr(writer_thread, "MAX_QUEUED_BYTES", 200_000)

    def forward(batch):
        if batch == 80:
            dead_disk.set()
            let_the_record_catch_up()
        return 500

    timed(Model(forward=forward), loader(100), timer=StepTimeCallback(dirpath="record"))
    report = load_report("record")
    assert (30 < report.steps < 80, report.ending) == (True, "complete")
    assert "A part of the run is missing" in report.notes[0]


def test_ctrl_c_ends_the_wait_for_a_dead_disk(dead_disk, monkeypatch, faults):
    def interrupting(thread, seconds):
        if seconds > 1:
            threading.Timer(0.05, signal.pthread_kill, (threading.main_thread().ident, signal.SIGINT)).start()
        return wait(thread, 120 if seconds > 1 else 0)

    wait = writer_thread.WriterThread.wait
    monkeypatch.setattr(writer_thread, "END_WAIT_S", 120)
    monkeypatch.setattr(writer_thread.WriterThread, "wait", interrupting)
    trainer = make_trainer(timer := StepTimeCallback(dirpath="record"))
    with suppress(SystemExit):  # Lightning exits after a Ctrl-C, from 2.4 on
        trainer.fit(Model(), loader())
    assert (trainer.interrupted, timer.report().steps, dead_disk.is_set()) == (True, 4, False)


@pytest.mark.parametrize("saves_checkpoints", [False, True])
def test_a_remote_record_has_some_hundreds_of_objects_a_day(saves_checkpoints):
    """A quarter of a day, in steps of half a minute."""
    folder = f"memory://bucket/day-{saves_checkpoints}"
    filesystem = fsspec.filesystem("memory")
    behind = []

    def forward(batch):
        let_the_record_catch_up()
        if saves_checkpoints:
            model.trainer.save_checkpoint("last.ckpt", weights_only=True)
        if batch in (10, 700):
            behind.append(batch - load_report(folder).steps)
        return 30_000

    model = Model(forward=forward)
    report = timed(model, loader(720), timer=StepTimeCallback(dirpath=folder, summary=False))
    assert load_report(folder) == report
    assert 60 < len(filesystem.ls(folder)) < (170 if saves_checkpoints else 90)
    assert max(behind) <= 11  # what a kill would have lost


@pytest.mark.parametrize("failing", [{1}, {3, 4, 5, 6}])
def test_a_logger_that_fails_for_a_while(failing, our_warnings, faults):
    class Flaky(Recording):
        tries = 0

        def log_metrics(self, metrics, step=None):
            self.tries += 1
            if self.tries in failing:
                raise ConnectionError("no route")
            super().log_metrics(metrics, step)

    logger = Flaky()
    timed(Model(), loader(40), logger=logger, log_every_n_steps=2)
    assert (logger.steps("steptime/step_ms"), len(our_warnings())) == (list(range(1, 40, 2)), 1)


@pytest.mark.skipif(LIGHTNING < (2, 6), reason="its CSVLogger fails without us too")
def test_a_csv_loggers_folder_is_removed_and_the_user_logs_nothing(our_warnings, faults):
    logger = pl.loggers.CSVLogger("logs")
    assert recorded({30: lambda: shutil.rmtree("logs")}, logger=logger, log_every_n_steps=10).steps == 100
    assert ["could not write to CSVLogger" in warning for warning in our_warnings()] == [True]


class Logging(Model):
    def loss(self, batch):
        self.log("loss", 1.0)
        return super().loss(batch)


def test_our_share_of_a_slow_logger_is_small_and_said_to_be_ours():
    logger = Recording(ms=100)
    report = timed(
        Logging(linear(400), forward=50),
        loader(40),
        None,
        [LRScheduleCheck()],
        logger=logger,
        log_every_n_steps=1,
        max_epochs=10,
    )
    finding = only(report.findings)
    assert (finding.code, finding.evidence["own_seconds"]) == (
        "slow-logging",
        pytest.approx(0.02 * report.wall_seconds, rel=0.3),
    )
    assert "is lightning-steptime's own logging" in finding.message
    assert "logged fewer points" in report.notes[0]
    assert logger.points["lr_expected/CostlySGD"] == logger.points["lr/CostlySGD"]
    assert set(logger.values("steptime/forward_ms")) == {50}


def test_an_interval_that_was_asked_for_is_kept_and_its_cost_owned():
    logger, timer = Recording(ms=100), StepTimeCallback(log_every_n_steps=1)
    assert (
        "StepTimeCallback's log_every_n_steps"
        in only(timed(Model(forward=50), loader(40), timer=timer, logger=logger).findings).fix
    )
    assert len(logger.points["steptime/step_ms"]) == 40
    assert codes(timed(Model(forward=50), loader(400), logger=Recording(ms=100), log_every_n_steps=1).findings) == []


def wait_for(condition):
    deadline = time.monotonic() + 120  # only against a hang
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_the_steps_before_a_stall_outlive_a_kill(monkeypatch):
    def stall():
        wait_for(lambda: load_report(killed_copy()).steps == 28 and "`forward`" in str(load_report("killed").notes))

    monkeypatch.setattr(watchdog, "STALL_S", 0.05)
    assert recorded({29: stall}, batches=40) == load_report("record")
    assert load_report("killed").seconds["forward"] == pytest.approx(14)


@pytest.mark.parametrize(("owner", "name"), [(Timeline, "preview"), (recorder.Recorder, "save_preview")])
def test_a_fault_in_the_saving_of_a_stalled_run(owner, name, monkeypatch, faults):
    monkeypatch.setattr(watchdog, "STALL_S", 0.05)
    monkeypatch.setattr(owner, name, lambda *args: 1 / 0)
    assert recorded({5: lambda: wait_for(lambda: faults)}, batches=9) == load_report("record")


def test_tensorboardx_without_tensorboard(monkeypatch):
    pytest.importorskip("tensorboardX")
    fabric_logger = pl.loggers.TensorBoardLogger.log_metrics.__module__
    monkeypatch.setattr(sys.modules[fabric_logger], "_TENSORBOARD_AVAILABLE", False)
    logger = lightning("loggers").TensorBoardLogger("logs")
    timed(Model(), logger=logger)
    assert type(logger.experiment).__module__.startswith("tensorboardX")
    logger.experiment.close()
    assert EventAccumulator(logger.log_dir).Reload().Tags()["images"] == ["steptime/where_the_time_goes"]
    assert "steptime/summary/text_summary" in EventAccumulator(logger.log_dir).Reload().Tags()["tensors"]
