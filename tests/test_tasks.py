"""Periodic work is shared out among the steps."""

from lightning_steptime import StepTimeCallback, load_report
from lightning_steptime.faults import Guard
from lightning_steptime.timing.recorder import Recorder
from lightning_steptime.timing.tasks import Tasks

from harness import CLOCK, Model, codes, loader, spend, timed


def test_a_step_gets_one_long_piece_or_several_short_ones():
    def pieces(*costs):
        for ms in costs:
            yield spend(ms)

    tasks, spent = Tasks(Guard(), CLOCK), []
    tasks += [("one", pieces(1, 0.1, 0.1)), ("another", pieces(0.3, 1))]
    while tasks:
        tasks.advance(began := CLOCK.ns)
        spent.append((CLOCK.ns - began) / 1e6)
    assert spent == [1, 0.5, 1, 0]


def test_a_task_does_not_begin_in_a_step_that_has_logged_a_point():
    tasks, done = Tasks(Guard(), CLOCK), []

    def log_and_advance():
        began = CLOCK.ns
        spend(1)
        tasks.advance(began)

    log_and_advance()
    tasks.append(("saving", (done.append(piece) for piece in ["saved"])))
    log_and_advance()
    assert done == []
    log_and_advance()
    assert done == ["saved"]


def test_work_that_spans_steps_loses_no_row_and_still_warns_in_time(monkeypatch, our_warnings):
    for name in ("save", "digest_saved_rows", "collect"):
        method = getattr(Recorder, name)
        monkeypatch.setattr(Recorder, name, lambda *args, method=method: spend(1) or method(*args))
    warned = []
    model = Model(forward=lambda batches: warned.append(bool(our_warnings())) or 10)
    report = timed(model, loader(700, ms=30), timer=StepTimeCallback(dirpath="record"))
    assert (report.steps, codes(report.findings), warned[200]) == (700, ["input-bound"], True)
    assert load_report("record") == report
