"""Our real GPU code against the simulated device, whose own log says what is true."""

import gc
import math
import os
import random
import re
from dataclasses import dataclass, replace
from types import SimpleNamespace

import pytest
import torch

from lightning_steptime import StepTimeCallback, load_report, section
from lightning_steptime.base.device import Device
from lightning_steptime.measure.clock import event_clock
from lightning_steptime.measure.clock.clocks import choose_clock
from lightning_steptime.measure.probes import cores

from draws import seeds
from fake_cuda import DeviceScalar, FakeCuda
from harness import CLOCK, Model, Recording, codes, loader, only, spend, timed
from launch import ROOT

PHASES = ("forward", "backward", "optimizer")


@dataclass(frozen=True)
class Step:
    """Milliseconds: the kernels of the three phases, the host's time after launching each, and the rest."""

    kernels: tuple = (10, 20, 5)
    host: tuple = (0.1, 0.1, 0.1)
    data: float = 0
    callback: float = 0
    side_stream: float = 0
    pause: float = 0
    after_sync: float | None = None


class OnDevice(Model):
    def __init__(self, cuda, step=Step(), **options):
        super().__init__(**options)
        self.gpu, self.step, self.side = cuda, step, torch.cuda.Stream()

    def pay(self, name):
        if name in PHASES:
            self.gpu.launch(self.step.kernels[PHASES.index(name)], name)
            spend(self.step.host[PHASES.index(name)])

    def loss(self, batch):
        step = self.step
        if step.side_stream:
            with torch.cuda.stream(self.side), section("side"):
                self.gpu.launch(step.side_stream, "side")
        loss = super().loss(batch)
        if step.pause and self.batches % 5 == 0:
            gc.callbacks.append(lambda phase, info: spend(step.pause * (phase == "start")))
            gc.collect(0)
            gc.callbacks.pop()
            self.gpu.launch(0.01, "forward")
        if step.after_sync is not None:
            self.may_sync(loss)
            spend(step.after_sync)
        return loss

    def may_sync(self, loss):
        loss.item()

    def on_train_batch_end(self, *args):
        spend(self.step.callback)


class WithoutSync(OnDevice):
    def may_sync(self, loss):
        pass


def simulated(step, kind=OnDevice, batches=80, drift=0.0, **options):
    CLOCK.ns = 0
    with FakeCuda(drift).installed() as cuda:
        report = timed(kind(cuda, step), loader(batches, ms=step.data), **options)
    return report, cuda


def drawn(seed):
    """A step with at most one cause, and the same step without it."""
    draw = random.Random(seed)
    kernels = tuple(draw.uniform(3, 20) for _ in PHASES)
    healthy, busy = Step(kernels, side_stream=draw.choice([0, draw.uniform(1, 8)])), sum(kernels)
    cause = ["data", "callback", "pause", "after_sync", "host", None][seed % 6]
    size = draw.choice([0.3, 0.5, 2, 4]) * busy
    if cause == "host":
        return replace(healthy, kernels=(0.01,) * 3, host=tuple(max(ms, 5) for ms in kernels)), healthy, cause
    size = {"pause": 5 * size, "after_sync": min(size, 0.7 * busy)}.get(cause, size)
    return replace(healthy, **({cause: size} if cause else {})), healthy, cause


CODES = {"data": "input-bound", "callback": "slow-callback", "pause": "gc-pauses", "after_sync": "host-sync"}


@pytest.mark.parametrize("seed", seeds(18))
def test_buckets_idle_time_and_costs_match_the_devices_log(seed):
    step, healthy, cause = drawn(seed)
    report, cuda = simulated(step, drift=random.Random(seed).uniform(-5e-5, 5e-5))
    log, wall = cuda.seconds_by_label(), CLOCK.ns / 1e9
    idle = wall - sum(log.values())
    assert report.wall_seconds == pytest.approx(wall, rel=0.001)
    assert all(log[name] * 0.999 <= report.seconds[name] <= log[name] * 1.001 + idle for name in PHASES)
    if cause in ("data", "callback", None):  # the device then idles only outside the three phases
        assert {name: report.seconds[name] for name in PHASES} == pytest.approx(log, rel=0.01)
    assert report.sections.get("side", 0) == pytest.approx(80 * step.side_stream / 1e3, rel=0.01)
    assert report.device["idle_seconds"] <= idle + 0.001 * wall
    if cause in ("data", "pause"):
        assert report.device["idle_seconds"] >= 0.9 * idle - 0.01 * wall
    assert [name for name in cuda.waiters if name.startswith("lightning_steptime")] == []
    if cause == "host":
        assert codes(report.findings) == ["host-bound"]
        return
    fixed = simulated(step, WithoutSync) if cause == "after_sync" else simulated(healthy)
    saved = wall - fixed[0].wall_seconds
    assert codes(report.findings) in ([[CODES.get(cause)]] * (saved > 0.15 * wall) + [[]] * (saved < 0.25 * wall))
    assert all(finding.seconds_lost == pytest.approx(saved, rel=0.1) for finding in report.findings)


@pytest.mark.parametrize("threshold", [6, 11, 17, 23])
def test_collections_in_the_middle_of_our_own_calls(threshold):
    usual = gc.get_threshold()
    gc.set_threshold(threshold, threshold % 3, 10**9)
    try:
        report, _ = simulated(Step(side_stream=4, data=70), batches=24)
    finally:
        gc.set_threshold(*usual)
    assert (report.steps, report.sections["side"]) == (24, pytest.approx(0.096, rel=0.01))


def test_a_hidden_wait_costs_nothing_and_one_that_starves_the_device_is_data():
    report, _ = simulated(Step(data=15))
    assert (report.clock, report.findings, report.seconds["data"]) == ("events", [], 0)
    assert report.host_seconds["data"] == pytest.approx(79 * 0.015, rel=0.01)
    logger = Recording()
    report, _ = simulated(Step(data=65), logger=logger, log_every_n_steps=40)
    assert logger.values("steptime/device_idle_ms")[-1] == pytest.approx(30.3, abs=0.2)
    assert max(report.device["idle_by_bucket"], key=report.device["idle_by_bucket"].get) == "data"
    assert "The GPU was idle for at least" in str(report)
    assert max(map(len, str(report).splitlines())) <= 80


SYNC = Step(after_sync=20, kernels=(25, 10, 2))


def test_a_sync_is_named_by_its_line():
    report, _ = simulated(SYNC)
    [line] = only(report.findings).evidence["lines"]
    assert line["location"].endswith(f"test_device.py:{OnDevice.may_sync.__code__.co_firstlineno + 1}")
    assert (line["function"].endswith("may_sync"), line["location"] in only(report.findings).message) == (True, True)


def test_an_explicit_synchronize_is_a_sync_too():
    class Explicit(OnDevice):
        def may_sync(self, loss):
            torch.cuda.synchronize()

    assert only(simulated(SYNC, Explicit)[0].findings).evidence["lines"][0]["function"].endswith("may_sync")


def test_a_sync_that_costs_nothing():
    assert simulated(replace(SYNC, after_sync=0.5))[0].findings == []
    assert codes(simulated(Step((0.01,) * 3, (7,) * 3, after_sync=0))[0].findings) == ["host-bound"]


def test_lightnings_own_sync_is_not_blamed_on_the_user():
    class Showing(OnDevice):
        def loss(self, batch):
            spend(20)
            loss = super().loss(batch)
            self.log("loss", loss, prog_bar=True)
            return loss

    [finding] = simulated(Step(), Showing, enable_progress_bar=True)[0].findings
    assert (finding.code, finding.severity, finding.evidence["lines"]) == ("host-sync", "note", [])


def test_a_batch_in_pageable_memory():
    class Copying(OnDevice):
        def transfer_batch_to_device(self, batch, device, dataloader_idx):
            list(self.gpu.waiting(self.gpu.arrival()))
            return batch

    finding = only(simulated(Step((0.01, 30, 0.01), (15, 0.1, 0.1)), Copying)[0].findings)
    assert (finding.code, "pin_memory=True" in finding.fix) == ("host-sync", True)
    assert finding.seconds_lost == pytest.approx(80 * 0.015, rel=0.1)


class WithAdam(OnDevice):
    def make_optimizer(self):
        optimizer = torch.optim.Adam(self.parameters())
        optimizer.register_step_post_hook(lambda *args: self.pay("optimizer"))
        return optimizer


def test_the_fixes_for_a_slow_host_fit():
    fix = only(simulated(Step((0.01,) * 3, (5, 5, 10)), WithAdam)[0].findings).fix
    assert all(word in fix for word in ("larger batches", "torch.compile", "fused=True"))
    assert "fused" not in only(simulated(Step((0.01,) * 3, (10, 10, 0.5)), WithAdam)[0].findings).fix


def test_late_results_are_logged_at_their_own_step(cuda):
    class Watching(OnDevice):
        def on_train_epoch_end(self):
            self.seen = len(logger.points["steptime/step_ms"])

    logger, model = Recording(), Watching(cuda)
    timed(model, loader(30), logger=logger, log_every_n_steps=1)
    assert model.seen < 5
    assert logger.points["steptime/backward_ms"] == [(step, pytest.approx(20, abs=0.01)) for step in range(30)]


def test_events_are_reused_and_none_is_left_for_the_collector_of_a_forked_worker(cuda):
    timed(OnDevice(cuda, Step((0.01,) * 3)), loader(1500))
    assert (0 < cuda.events < 1500, len(cuda.alive)) == (True, 0)


class WithDeviceLR(OnDevice):
    def make_optimizer(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.5)
        optimizer.register_step_pre_hook(lambda *args: optimizer.param_groups[0].update(lr=0.5))
        on_device = torch.tensor(0.5).as_subclass(DeviceScalar)
        optimizer.register_step_post_hook(lambda *args: optimizer.param_groups[0].update(lr=on_device))
        return optimizer


def test_a_full_pool_neither_grows_nor_misplaces_time_nor_reads_an_unfinished_lr(monkeypatch):
    monkeypatch.setattr(event_clock, "POOL_SIZE", 40)
    logger = Recording()
    report, cuda = simulated(Step(host=(1, 1, 1)), WithDeviceLR, logger=logger, log_every_n_steps=1)
    assert (cuda.events, report.wall_seconds) == (40 + 1, pytest.approx(80 * 0.03, rel=0.01))  # one follows the LRs
    assert (report.seconds["forward"] <= 0.8, report.seconds["backward"] <= 1.6) == (True, True)
    assert ("had no events" in report.notes[0], logger.values("lr/SGD")) == (True, [0.5] * 80)


def test_nothing_is_recorded_during_graph_capture(cuda):
    class Capturing(OnDevice):
        def loss(self, batch):
            cuda.capturing = True
            with section("captured"):
                gc.collect(0)
            cuda.capturing = False
            return super().loss(batch)

    assert timed(Capturing(cuda), loader(12)).median_ms["forward"] == pytest.approx(10, abs=0.01)


def test_a_section_in_the_backward_pass_counts_on_autograds_thread(cuda):
    class Sectioned(OnDevice):
        def pay(self, name):
            with section(name):
                super().pay(name)

    assert timed(Sectioned(cuda), loader(10)).sections["backward"] == pytest.approx(0.2, rel=0.01)


def test_a_loop_that_moves_to_another_stream(cuda):
    class Moving(OnDevice):
        def on_train_epoch_start(self):
            torch.cuda.set_stream(self.side)

    assert timed(Moving(cuda), loader(20)).median_ms["backward"] == pytest.approx(20, abs=0.01)


def test_blocking_waits_for_this_ranks_own_work_alone(cuda):
    with torch.cuda.stream(torch.cuda.Stream()):
        cuda.collective(last_arrival=math.inf)
    report = timed(OnDevice(cuda), timer=StepTimeCallback(sync="blocking"))
    assert [report.median_ms[name] for name in PHASES] == pytest.approx([10, 20, 5], abs=0.05)
    assert (report.clock, report.device) == ("blocking", {})


def test_a_failed_run_is_saved_although_the_device_never_finishes(cuda):
    class Deserted(OnDevice):
        def loss(self, batch):
            if self.batches == 20:
                cuda.collective(last_arrival=math.inf)
            return super().loss(batch) if self.batches < 23 else 1 / 0

    with pytest.raises(ZeroDivisionError):
        timed(Deserted(cuda), loader(40), timer=StepTimeCallback(dirpath="record"))
    report = load_report("record")
    assert (report.steps, CLOCK.ns < 3e9, report.median_ms["backward"]) == (22, True, pytest.approx(20, abs=0.01))
    assert "The device did not finish" in report.notes[-1]


def test_a_kernel_that_fails_is_said_to_be_the_devices_failure(cuda, our_warnings):
    class Asserting(OnDevice):
        def loss(self, batch):
            if self.batches == 20:
                cuda.fail_soon()
            return super().loss(batch)

    model, timer = Asserting(cuda, Step(data=30)), StepTimeCallback()
    with pytest.raises(RuntimeError, match="device-side assert"):
        timed(model, loader(40, ms=30), timer=timer)
    assert timer.report().steps == model.batches - 1 >= 19
    assert "The device failed (CUDA error: device-side assert triggered)." in timer.report().notes[-1]
    assert our_warnings() == []


def test_recording_cuda_graphs_has_its_own_advice():
    class Graphed(Model):
        def loss(self, batch):
            arguments = SimpleNamespace(callback_trigger=SimpleNamespace(name="CUDAGRAPH_RECORDING"))
            handler = torch._dynamo.callback.callback_handler
            for callbacks in (handler.start_callbacks, handler.end_callbacks) * (self.batches % 10 == 0):
                callbacks[-1](arguments)
                spend(500 * (callbacks is handler.start_callbacks))
            return super().loss(batch)

    finding = only(timed(Graphed(forward=10), loader(45)).findings)
    assert (finding.code, "CUDA graph" in finding.message, "TORCH_LOGS" in finding.fix) == ("recompiles", True, False)


@pytest.mark.parametrize(
    ("allowed", "environment", "quota", "expected"),
    [
        (64, {}, "max 100000", 8),
        (8, {"SLURM_NTASKS": "16", "SLURM_CPUS_ON_NODE": "64"}, "max 100000", 8),
        (64, {"SLURM_NTASKS": "16", "SLURM_CPUS_ON_NODE": "64"}, "max 100000", 8),
        (16, {"SLURM_NTASKS": "2", "SLURM_CPUS_ON_NODE": "128"}, "max 100000", 2),
        (64, {}, "1600000 100000", 2),
    ],
)
def test_the_cores_of_a_rank(allowed, environment, quota, expected, monkeypatch, tmp_path):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(allowed))
    monkeypatch.setattr(os, "environ", environment)
    monkeypatch.setattr(cores, "CGROUP", tmp_path)
    (tmp_path / "cpu.max").write_text(quota)
    assert cores.cores_per_rank(local_ranks=8, world_size=16) == expected


def test_which_clock():
    assert [choose_clock(Device(torch.device(kind)), "events").name for kind in ("cpu", "mps")] == ["host", "blocking"]


def test_one_file_calls_torch_cuda():
    calling = [
        path.name
        for path in (ROOT / "lightning_steptime").rglob("*.py")
        if re.search(r"torch\.cuda\b(?!\")", path.read_text())
    ]
    assert calling == ["device.py"]
