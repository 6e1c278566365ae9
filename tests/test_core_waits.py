"""The evidence about the machine: the wait for a core, and the processor's name."""

import os
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest

from lightning_steptime import StepTimeCallback
from lightning_steptime.measure.probes import cores, run_queue
from lightning_steptime.record.core_waits import core_wait_share
from lightning_steptime.record.search import find_record

from harness import CLOCK, Model, codes, loader, pl, spend, timed
from launch import forked
from records import findings_of, made_up_rows


def recorded_facts(model, steps):
    timed(model, loader(steps), timer=StepTimeCallback(summary=False, dirpath="record"))
    return find_record("record").ranks[0].digest().facts


@pytest.mark.real_clock
@pytest.mark.parametrize(("text", "waited"), [("900 250 7\n", 250), ("0 0 0\n", None), ("", None), (None, None)])
def test_it_reads_the_threads_schedstat(tmp_path, monkeypatch, text, waited):
    monkeypatch.setattr(run_queue, "SCHEDSTAT", tmp_path / "schedstat")
    if text is not None:
        run_queue.SCHEDSTAT.write_text(text)
    assert run_queue.waited_ns() == waited


def test_a_few_samples_give_the_share_of_the_whole_run_and_of_its_parts(monkeypatch):
    """A step takes a second. From step 100 on, half of that is a wait for a core."""
    monkeypatch.setattr(run_queue, "waited_ns", lambda: 10**12 + max(0, CLOCK.ns - 100 * 10**9) // 2)
    facts = recorded_facts(Model(forward=1000), 200)
    assert len(facts["core_waits"]) == run_queue.MAX_SAMPLES
    assert facts["core_waits"][-1] == {"steps": 200, "seconds": 200, "waited": 50}
    assert core_wait_share(facts) == 0.25
    assert core_wait_share(facts, to_step=85) == 0
    assert core_wait_share(facts, from_step=115) == 0.5


def test_no_step_reads_it(monkeypatch):
    readings = []
    monkeypatch.setattr(run_queue, "waited_ns", lambda: readings.append(CLOCK.ns) or 0)
    assert core_wait_share(recorded_facts(Model(forward=1), 200)) == 0
    assert len(readings) < 10


def test_it_is_absent_where_it_cannot_be_read(tmp_path, monkeypatch):
    monkeypatch.setattr(cores, "CPUINFO", tmp_path / "missing")
    facts = recorded_facts(Model(forward=1), 4)
    assert "core_waits" not in facts
    assert "processor" not in facts["settings"]
    assert core_wait_share(facts) is None


def test_the_settings_name_the_processor(tmp_path, monkeypatch):
    monkeypatch.setattr(cores, "CPUINFO", tmp_path / "cpuinfo")
    cores.CPUINFO.write_text("processor\t: 0\nmodel\t\t: 85\nmodel name\t: Some CPU @ 2.00GHz\n")
    assert timed(Model()).settings["processor"] == "Some CPU @ 2.00GHz"


def contended(monkeypatch, extra_ms, steps=200, **options):
    """A step's 20 ms of forward take ``extra_ms(batches)`` longer, which the kernel counts as a wait for a core."""

    def forward(batches):
        waited.append(extra_ms(batches))
        return 20 + waited[-1]

    waited = []
    monkeypatch.setattr(run_queue, "waited_ns", lambda: round(sum(waited) * 1e6))
    monkeypatch.setattr(run_queue, "time", SimpleNamespace(process_time=lambda: (CLOCK.ns / 1e6 - sum(waited)) / 1e3))
    return timed(Model(forward=forward, backward=2), loader(steps), **options)


@pytest.mark.parametrize(
    "extra_ms", [lambda n: 22, lambda n: 40 * (n > 100), lambda n: 3000 * (n == 90)], ids=["steady", "late", "once"]
)
def test_contention_stands_in_place_of_a_drift_or_a_stall(extra_ms, monkeypatch):
    report = contended(monkeypatch, extra_ms)
    [finding] = report.findings
    lost = sum(map(extra_ms, range(1, 201))) / 1e3
    assert (finding.code, finding.severity, finding.seconds_lost) == ("cpu-contention", "warning", pytest.approx(lost))
    assert finding.evidence["share"] == pytest.approx(lost / report.wall_seconds)


def test_a_little_waiting_is_no_finding_and_hides_no_real_drift(monkeypatch):
    assert contended(monkeypatch, lambda n: 1).findings == []
    slowing = type(
        "Slowing", (pl.Callback,), {"on_train_batch_end": lambda _, trainer, *args: spend(trainer.global_step / 2)}
    )
    assert "drift" in codes(contended(monkeypatch, lambda n: 10, callbacks=[slowing()]).findings)


@pytest.mark.parametrize(("workers_waited", "code"), [(30, "cpu-contention"), (0.3, "input-bound")])
def test_workers_without_a_core_explain_no_more_than_they_waited(workers_waited, code):
    waits = [{"steps": 0, "seconds": 0.0, "waited": 0.0}, {"steps": 400, "seconds": 16.0, "waited": 0.0}]
    use = {"ran": 8, "workers_ran": workers_waited / 2, "workers_waited": workers_waited}
    rows = made_up_rows(extra=lambda step: {"data": 20})
    assert codes(findings_of(rows, core_waits=waits, core_use=use)) == [code]


@pytest.mark.real_clock
@pytest.mark.skipif(run_queue.waited_ns() is None, reason="this kernel does not count the wait")
def test_a_real_neighbour_on_our_core():
    def compute(batches):
        began = time.thread_time()
        while time.thread_time() < began + 0.02:
            pass
        return 0

    def run():
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as neighbour:
            try:
                timer = StepTimeCallback(summary=False, lines=False)  # or the loop above would be a slow line
                print(*codes(timed(Model(forward=compute), loader(60), timer=timer).findings))
            finally:
                neighbour.kill()

    assert forked(run)[:2] == (0, "cpu-contention\n")
