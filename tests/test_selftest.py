import json
import os
from pathlib import Path

import pytest
import torch

from lightning_steptime.cli import selftest as checks
from lightning_steptime.measure.clock import event_clock
from lightning_steptime.measure.probes import run_queue

from fake_cuda import Event, host_spends_hand_time
from harness import CLOCK
from launch import ROOT, python


@pytest.fixture
def selftest(cli, cuda):
    def run(*words):
        with host_spends_hand_time():
            return cli("selftest", *words)

    return run


def test_all_agrees_on_the_simulated_device(selftest):
    status, out, err = selftest()
    assert (status, err) == (0, ""), out
    assert (out.startswith("device: Simulated A100\n"), out.endswith("checks agree.\n")) == (True, True)
    assert max(map(len, out.splitlines())) <= 80


def test_it_fails_when_the_devices_clock_is_fast(selftest, monkeypatch):
    elapsed_time = Event.elapsed_time
    monkeypatch.setattr(Event, "elapsed_time", lambda start, end: 1.05 * elapsed_time(start, end))
    status, out, _ = selftest("--json")
    failed = [check["name"] for check in json.loads(out)["checks"] if not check["passed"]]
    assert (status, "forward, against torch.profiler" in failed, "all buckets, against a stopwatch" in failed) == (
        1,
        True,
        True,
    )


def test_it_fails_when_events_are_recorded_on_the_wrong_stream(selftest, monkeypatch):
    record = event_clock.EventClock._record
    monkeypatch.setattr(
        event_clock.EventClock, "_record", lambda clock, stamp, _: record(clock, stamp, torch.cuda.Stream())
    )
    status, out, _ = selftest()
    assert (status, "FAILED" in out) == (1, True)


def test_a_missing_device(refused, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert "Try --device cpu" in refused("selftest")
    assert "not a device" in refused("selftest", "--device", "gpu")


@pytest.mark.parametrize(
    ("share", "checked", "status", "ending"),
    [
        (0.5, 20, 0, "All 2 checks agree."),
        (0.5, 30, 3, "again when it is quiet."),
        (0.01, 30, 1, "1 of 2 checks failed."),
        (0.5, None, 1, "1 of 2 checks failed."),
    ],
    ids=["busy and right", "busy", "quiet", "busy and missing"],
)
def test_a_busy_machine_leaves_a_wrong_number_undecided(cli, monkeypatch, share, checked, status, ending):
    def part(workload):
        CLOCK.spend(100)
        yield checks._ms(workload, "forward", checked, 20)

    monkeypatch.setattr(checks, "_parts", lambda device: [part])
    monkeypatch.setattr(run_queue, "waited_ns", lambda: round(CLOCK.ns * share))
    ended, out, _ = cli("selftest", "--device", "cpu")
    assert ended == status
    assert " ".join(out.split()).endswith(ending)
    assert ("too busy to tell" in out) == (status == 3)
    assert ("FAILED" in out) == (status == 1)
    assert max(map(len, out.splitlines())) <= 80
    result = json.loads(cli("selftest", "--device", "cpu", "--json")[1])
    assert result["passed"] == (status == 0)
    assert result["verdict"] == {0: "pass", 1: "fail", 3: "undecided"}[status]
    assert result["checks"][0]["core_wait_share"] == share


@pytest.mark.real_clock
def test_on_the_cpu_it_runs_what_applies(cli, monkeypatch):
    """Whether the numbers agree depends on the machine's load, so the hand-advanced clock tests that."""
    monkeypatch.setattr(checks, "_STEPS", 6)
    result = json.loads(cli("selftest", "--device", "cpu", "--json")[1])
    assert result["versions"]["device"] == "cpu"
    assert [check["name"] for check in result["checks"] if "missing" in (check["ours"], check["reference"])] == []
    assert [check["name"] for check in result["checks"]] == [
        *(f"{phase}, against synchronized timing" for phase in checks.PHASES),
        "all buckets, against a stopwatch",
        "healthy run: warning",
        "host stall in the loader: warning",
        "host stall in the loader: cost a step",
        "added to a 20 ms step",
        *(f"{phase}, against torch.profiler" for phase in checks.PHASES),
        "internal faults",
    ]
    assert result["checks"][-1]["passed"]


def test_all_agrees_on_a_quiet_cpu(cli, monkeypatch):
    monkeypatch.setattr(checks, "_profiled", lambda workload: iter(()))  # torch.profiler has the real clock
    monkeypatch.setattr(checks, "_OVERHEAD_ROUNDS", 1)
    with host_spends_hand_time():
        status, out, _ = cli("selftest", "--device", "cpu")
    assert status == 0, out


def test_the_one_command_for_a_gpu_runs_against_the_simulated_device():
    status, out, err = python(ROOT / "benchmarks/gpu.py", "results.json", STEPTIME_SIMULATE_GPU="1", PYTHONPATH="")
    result = json.loads(Path("results.json").read_text())
    assert (status, result["passed"], result["simulated"]) == (0, True, True), out + err
    assert [part["name"] for part in result["parts"]] == ["selftest", "hardware tests", "benchmark"]
    assert " passed" in result["parts"][1]["output"]
    assert os.listdir() == ["results.json"]
