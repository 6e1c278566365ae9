"""After a fault or a signal, training goes on or ends as it would have without us."""

import _thread
import gc
import random
import re
import signal
import warnings
from contextlib import suppress
from functools import cache
from zlib import crc32

import pytest

from lightning_steptime import LRScheduleCheck, StepTimeCallback, load_report
from lightning_steptime.lightning.probes import fetches
from lightning_steptime.measure.clock import clocks, timeline

import breaking
from draws import seeds
from harness import (
    CLOCK,
    Manual,
    Model,
    Recording,
    assert_ms,
    loader,
    make_trainer,
    timed,
)
from safety import both, wraps_of
from scenarios import SCENARIOS, fit_unharmed


@cache
def census():
    taken = breaking.Census()
    for scenario in SCENARIOS:
        with taken.taking(scenario):
            fit_unharmed(scenario)
    return taken


@pytest.mark.parametrize("seed", seeds(50))
def test_a_fault_of_ours_never_stops_training(seed, our_warnings, recwarn, faults):
    """Each seed breaks another function, so with as many seeds as functions every one is broken."""
    guarded, draw = census().guarded, random.Random(seed)
    assert faults == []
    functions = sorted(guarded, key=lambda function: crc32(breaking.name_of(function).encode()))
    for function in functions[seed % len(functions) :] + functions:  # what a collection or a thread calls may not recur
        scenario, calls = draw.choice(guarded[function])
        works_for = draw.choice([0, draw.randrange(calls)])
        print(f"{breaking.name_of(function)} fails after {works_for} calls, in scenario {SCENARIOS.index(scenario)}")
        recwarn.clear()
        with census().breaking(function, works_for) as failures:
            callbacks = fit_unharmed(scenario)
        if failures:
            break
    assert failures
    if faults or failures[0] == breaking.GUARDS_FILE:  # else it was a reading that we can do without
        assert [str(fault) for fault in faults][:1] == ["injected"]
        assert 1 <= sum("injected" in warning for warning in our_warnings()) <= callbacks


def test_only_adapters_and_plain_helpers_run_outside_the_guard():
    """The draws break only what is under a guard, so this is what notices a guard that has gone."""
    names = sorted(map(breaking.name_of, census().unguarded))
    assert len(names) < len(census().guarded) / 7, names
    assert [name for name in names if re.search(r"\.(diagnosis|record|schedule)\.", name)] == []


def test_a_clock_that_fails_keeps_the_report_so_far(monkeypatch, our_warnings, faults):
    model = Model(forward=1000)
    clock = clocks.HostClock(CLOCK)
    clock.stampers = (lambda: CLOCK() + 0 // (model.batches < 20),) * 3
    monkeypatch.setattr(clocks, "choose_clock", lambda *_: clock)
    report = timed(model, loader(40))
    assert (model.batches, len(our_warnings()), len(faults)) == (40, 1, 1)
    assert 15 <= report.steps < 20
    assert "stopped early" in report.notes[0]


def test_a_probe_that_does_not_fit_leaves_its_bucket_absent(monkeypatch, our_warnings, faults):
    monkeypatch.setattr(fetches.internals.START_TRAINING_ITERATOR, "name", "renamed")
    report = timed(Model(forward=10), loader(ms=3))
    assert_ms(report, forward=40, other=12)
    assert "data" not in report.seconds
    assert len(our_warnings()) == len(faults) == 1


def test_a_logger_that_refuses_our_keys(our_warnings, faults):
    class Refusing(Recording):
        def log_metrics(self, metrics, step=None):
            raise ValueError("no slashes")

    good = Recording()
    timed(Model(), logger=[Refusing(), good], log_every_n_steps=1)
    assert (len(good.points["steptime/step_ms"]), len(our_warnings()), bool(faults)) == (4, 1, True)


def test_warnings_as_errors_do_not_stop_training():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "input-bound")
        assert timed(Model(forward=10), loader(200, ms=50)).steps == 200


def interrupt(error):
    raise error


@pytest.mark.parametrize("kind", [Model, Manual])
@pytest.mark.parametrize(
    "disturb",
    [
        lambda: interrupt(KeyError("mine")),
        lambda: interrupt(KeyboardInterrupt()),
        lambda: signal.raise_signal(signal.SIGTERM),
    ],
    ids=["exception", "ctrl-c", "sigterm"],
)
def test_a_fit_that_is_cut_short_ends_as_it_would_without_us(kind, disturb, capsys):
    def run(*ours):
        model = kind(forward=lambda batches: disturb() or 10 if batches == 4 else 10)
        trainer = make_trainer(*ours, logger=logger)
        before, outcome = wraps_of(trainer), None
        try:
            trainer.fit(model, loader(9))
        except BaseException as error:  # noqa: BLE001
            outcome = repr(error)
        assert wraps_of(trainer) == before
        return outcome, model.batches

    logger, timer = Recording(), StepTimeCallback(dirpath="record")
    assert run(timer, LRScheduleCheck()) == run()
    assert timer.report().steps in (3, 4)
    assert load_report("record") == timer.report()
    assert "The fit ended with" in capsys.readouterr().out
    assert logger.values("steptime/forward_ms") == [10]


@pytest.mark.real_clock
def test_a_ctrl_c_during_a_collection_is_not_lost():
    class Collecting(Model):
        def loss(self, batch):
            gc.collect()  # other garbage may have finalizers, which lose the signal too
            # The collector calls this built-in, so the signal is pending when the collection ends.
            loop = []
            loop.append(loop)
            loop.append(type("Interrupting", (), {"__del__": staticmethod(_thread.interrupt_main)})())
            del loop
            gc.collect()
            return super().loss(batch)

    model = Collecting()
    with suppress(SystemExit):  # Lightning exits after a Ctrl-C, from 2.4 on
        make_trainer(*both()).fit(model, loader())
    assert model.batches == 1


@pytest.fixture
def on_signal():
    """Sets a handler that raises TimeoutError."""
    before = {number: signal.getsignal(number) for number in (signal.SIGUSR1, signal.SIGTERM)}
    yield lambda number: signal.signal(number, lambda *args: interrupt(TimeoutError()))
    for number, handler in before.items():
        signal.signal(number, handler)


@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGTERM])
def test_the_users_time_limit_strikes_inside_our_code_too(number, on_signal, faults):
    class Alarmed(Recording):
        def log_metrics(self, metrics, step=None):
            signal.raise_signal(number)

    model = Model()
    on_signal(number)
    with pytest.raises(TimeoutError):
        timed(model, logger=Alarmed(), log_every_n_steps=1)
    assert model.batches == 1
    assert {type(fault) for fault in faults} == {TimeoutError}


def test_a_sigterm_while_a_failed_fit_is_saved_loses_nothing(on_signal, monkeypatch, faults):
    def interrupted(*args):
        monkeypatch.setattr(timeline, "reduce", reduce)
        signal.raise_signal(signal.SIGTERM)

    def fail(batches):
        if batches == 4:
            monkeypatch.setattr(timeline, "reduce", interrupted)
            raise KeyError("a rank has died")
        return 10

    reduce, timer = timeline.reduce, StepTimeCallback(dirpath="record")
    on_signal(signal.SIGTERM)
    with pytest.raises(TimeoutError):
        timed(Model(forward=fail), timer=timer)
    assert timer.report().steps == load_report("record").steps == 3
