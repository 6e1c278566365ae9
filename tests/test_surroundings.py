"""Among threads, signals, odd streams and notebooks, a run with us ends as the run without us does."""

import bdb
import gc
import os
import random
import re
import signal
import sys
import threading
from functools import partial
from pathlib import Path

import pytest
from test_outages import wait_for
from torch.utils.data import DataLoader
from torchmetrics import SumMetric

from lightning_steptime import LRScheduleCheck, StepTimeCallback, load_report
from lightning_steptime.measure import watchdog
from lightning_steptime.measure.clock import timeline
from lightning_steptime.measure.memory.meter import MemoryMeter
from lightning_steptime.measure.tracing.frames import UserCode
from lightning_steptime.measure.tracing.stacks import line_of_thread
from lightning_steptime.record import process

from draws import seeds
from harness import CLOCK, PACKAGE, Model, Samples, lightning, loader, make_trainer, timed
from launch import ROOT, forked
from safety import both, cosine, wraps_of
from surroundings import SURROUNDINGS, fit_among


@pytest.mark.real_clock
@pytest.mark.parametrize("seed", range(2 * len(SURROUNDINGS)))
def test_weights_output_and_exit_status_are_those_without_us(seed, tmp_path):
    def run(name, *ours):
        result = tmp_path / name
        status, out, err = forked(lambda: fit_among(seed, ours, result))
        assert "Traceback" not in err, err
        assert "switched off" not in err, err
        return status, result.read_text(), re.findall(r"(?m)^step \d+$", out)

    assert run("with", StepTimeCallback(dirpath=tmp_path / "record"), LRScheduleCheck()) == run("without")
    assert load_report(tmp_path / "record").steps in (10, 16)


class SignalAt:
    """Sends a real signal at the nth line of our package that the main thread runs. A debugger's hook finds it."""

    def __init__(self, count):
        self.left = count

    def __call__(self, frame, event, argument):
        if not frame.f_globals.get("__name__", "").startswith("lightning_steptime") or self.left <= 0:
            return None
        self.left -= event == "line"
        if not self.left:
            signal.raise_signal(signal.SIGUSR1)
        return self

    def run(self, handler):
        timer = StepTimeCallback(dirpath="record", summary=False)
        model = Model(cosine, forward=500)
        trainer = make_trainer(timer, LRScheduleCheck())
        before = wraps_of(trainer)
        gc.collect()  # earlier tests' callbacks: Python drops what a handler raises inside a finalizer
        usual = signal.signal(signal.SIGUSR1, lambda *args: handler(trainer, timer))
        sys.settrace(self)
        try:
            trainer.fit(model, loader(12))
        finally:
            sys.settrace(None)
            signal.signal(signal.SIGUSR1, usual)
            self.batches = model.batches
            assert wraps_of(trainer) == before


@pytest.fixture(scope="module")
def our_lines(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("count"))
        patch.setattr("lightning_steptime.measure.clock.clocks.host_time", lambda: CLOCK)
        counter = SignalAt(10**9)
        counter.run(None)
    return 10**9 - counter.left


def over_time(trainer, timer):
    raise TimeoutError


@pytest.mark.parametrize("seed", seeds(12))
def test_a_signal_handler_may_raise_at_any_point(seed, our_lines, faults, our_warnings):
    striking = SignalAt(random.Random(seed).randrange(1, our_lines * 9 // 10))
    with pytest.raises(TimeoutError):
        striking.run(over_time)
    assert our_warnings() == []
    if striking.batches:
        report = load_report("record")
        assert (report.ending, striking.batches - report.steps in (0, 1)) == ("TimeoutError", True)
        assert report.seconds["forward"] == pytest.approx(striking.batches / 2)


def test_a_signal_during_a_probes_set_up_gives_no_warning(monkeypatch, faults, our_warnings):
    monkeypatch.setattr(MemoryMeter, "start", lambda meter: signal.raise_signal(signal.SIGUSR1))
    with pytest.raises(TimeoutError):
        SignalAt(0).run(over_time)
    assert our_warnings() == []


def test_a_time_limit_is_not_taken_for_a_file_that_cannot_be_read(monkeypatch):
    own = process.name_process(os.getpid())
    monkeypatch.setattr(Path, "read_text", lambda path: signal.raise_signal(signal.SIGUSR1))
    usual = signal.signal(signal.SIGUSR1, over_time)
    try:
        for ask in (partial(process.name_process, os.getpid()), partial(process.is_alive, own)):
            with pytest.raises(TimeoutError):
                ask()
    finally:
        signal.signal(signal.SIGUSR1, usual)


def save_and_report(trainer, timer):
    if trainer.optimizers:
        trainer.save_checkpoint("saved.ckpt")
    assert timer.report().steps <= 12


@pytest.mark.parametrize("seed", seeds(12))
def test_a_signal_handler_may_save_and_ask_for_the_report_at_any_point(seed, our_lines):
    striking = SignalAt(random.Random(seed).randrange(1, our_lines * 9 // 10))
    striking.run(save_and_report)
    report = load_report("record")
    assert (striking.left, report.steps, report.seconds["forward"]) == (0, 12, 6)
    assert [note for note in report.notes if "tracing hooks" not in note] == []  # this test has those hooks


def test_a_handler_that_has_removed_itself_is_still_recognised(faults):
    def once(number, frame):
        signal.signal(number, signal.SIG_DFL)
        raise TimeoutError

    with pytest.MonkeyPatch.context() as patch, pytest.raises(TimeoutError):
        patch.setattr(
            "lightning_steptime.lightning.timed_stage.batch_shape", lambda batch: signal.raise_signal(signal.SIGUSR1)
        )
        signal.signal(signal.SIGUSR1, once)
        timed(Model())


@pytest.mark.real_clock
def test_a_breakpoint_in_a_traced_loop_is_hit():
    class Debugger(bdb.Bdb):
        def user_line(self, frame):
            hits.append(frame.f_locals.get("number"))
            self.set_continue()

    class Looping(Model):
        def loss(self, batch):
            for number in range(5000):
                if number == 4000 and self.batches == 4:
                    Debugger().set_trace()
                    number += 0
            return super().loss(batch)

    hits = []
    timed(Looping(), loader(6))
    assert hits == [4000]


def test_the_watchdog_reads_each_mark_once(monkeypatch):
    class Updating(Model):
        def __init__(self):
            super().__init__()
            self.total = SumMetric()

        def on_train_epoch_end(self):
            for round_ in range(5):
                for _ in range(200):
                    self.total.update(1.0)
                wait_for(lambda round_=round_: sum(fed) > 400 * (round_ + 1))

    def counting(builder, marks, *args):
        fed.extend([len(marks)] * (threading.current_thread().name == "lightning-steptime"))
        return feed(builder, marks, *args)

    fed, feed = [], timeline.reduce
    monkeypatch.setattr(timeline, "reduce", counting)
    monkeypatch.setattr(watchdog, "STALL_S", 0.01)
    timed(Updating(), timer=StepTimeCallback(dirpath="record"))
    assert sum(fed) < 2500


def test_another_threads_line_is_read_while_no_garbage_collection_can_start(monkeypatch):
    class Waiting:
        def für_immer(self):
            has_begun.set()
            release.wait()

    has_begun, release = threading.Event(), threading.Event()
    collecting, current_frames = set(), sys._current_frames
    monkeypatch.setattr(sys, "_current_frames", lambda: collecting.add(gc.isenabled()) or current_frames())
    thread = threading.Thread(target=Waiting().für_immer)
    thread.start()
    try:
        wait_for(lambda: line_of_thread(thread.ident, UserCode([]))[1].endswith("wait"))
        place, call = line_of_thread(thread.ident, UserCode([]))
    finally:
        release.set()
    named = "Waiting.für_immer" if sys.version_info >= (3, 11) else "für_immer"
    assert (place.endswith(named), call.startswith("threading.")) == (True, True)
    assert f"test_surroundings.py:{Waiting.für_immer.__code__.co_firstlineno + 2} " in place
    assert collecting == {False}


def test_nothing_stays_after_a_tuner_that_fails():
    class Failing(Model):
        lr = 0.1

        def train_dataloader(self):
            return DataLoader(Samples(64), 2)

    trainer = make_trainer(*both())
    before = wraps_of(trainer)
    with pytest.raises(ZeroDivisionError):
        lightning("tuner").Tuner(trainer).lr_find(Failing(forward=lambda batches: 0 / (batches - 3)))
    assert wraps_of(trainer) == before


HIDE_RICH = """
import sys
from importlib.metadata import Distribution
sys.modules["rich"], from_name = None, Distribution.from_name
Distribution.from_name = lambda name: from_name("not-installed" if name == "rich" else name)
"""
CELL = """\
import time, torch, {package} as pl
from lightning_steptime import LRScheduleCheck, StepTimeCallback, section
from harness import Model, loader

class Sectioned(Model):
    def loss(self, batch):
        with section("loss"):
            time.sleep(0.05)
            return super().loss(batch)

for bar in (pl.callbacks.RichProgressBar, pl.callbacks.RichProgressBar, pl.callbacks.TQDMProgressBar):
    if {has_rich} or bar is pl.callbacks.TQDMProgressBar:
        callbacks = [StepTimeCallback(), LRScheduleCheck(), bar()]
        pl.Trainer(callbacks=callbacks, max_epochs=2, accelerator="cpu").fit(Sectioned(), loader(5))
"""


@pytest.mark.parametrize("has_rich", [True, False])
def test_in_a_real_notebook_kernel(has_rich, monkeypatch):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    if not has_rich and "lightning.app" in sys.modules:
        pytest.skip("this lightning cannot be imported without rich")
    monkeypatch.setenv("PYTHONPATH", f"{ROOT}:{ROOT / 'tests'}")
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    cells = ["" if has_rich else HIDE_RICH, CELL.format(package=PACKAGE, has_rich=has_rich)]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    nbclient.NotebookClient(notebook, kernel_name="python3", timeout=300, startup_timeout=300).execute()
    outputs = notebook.cells[1].outputs
    text = "".join(each.get("text") or each.get("data", {}).get("text/plain", "") for each in outputs)
    fits = 3 if has_rich else 1
    assert (text.count("lightning-steptime: 10 steps"), text.count("Peak memory"), "StepTimeWarning" in text) == (
        fits,
        fits,
        False,
    )
    assert f"In[{notebook.cells[1].execution_count}]:8 (" in text
