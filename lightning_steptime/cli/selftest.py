"""The `selftest` command: trains with known costs on the user's device, and checks our timings of them.

Each check compares our result with an independent one, such as synchronized timing or ``torch.profiler``.
``Costs`` are the milliseconds planted in each step, and a bucket is a phase that time is charged to, such as `data`.
"""

import logging
import platform
import statistics
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from lightning_steptime import __version__
from lightning_steptime.base.device import Device
from lightning_steptime.errors import InputError
from lightning_steptime.findings import Finding
from lightning_steptime.formatting import printable, wrap
from lightning_steptime.lightning.examples.selftest_workload import LIGHTNING_VERSION, PHASES, Costs, Outcome, Workload
from lightning_steptime.measure.clock import clocks
from lightning_steptime.measure.probes import run_queue

_STEPS = 60
_COST_TOLERANCE = 0.1
_OVERHEAD_ROUNDS = 4
_BUSY_SHARE = 0.02  # waiting this share of the time for a core can explain a failed check, since it equals _TOLERANCE
_MISSING = "missing"
_LABELS = {"pass": "ok", "fail": "FAILED", "undecided": "too busy"}
# How far our number may be from the independent one: a share of it, and a fixed part for the clock's resolution.
_TOLERANCE = 0.02
_TOLERANCE_ON_A_GPU_MS = 0.05
_TOLERANCE_ON_A_CPU_MS = 1.0
# The most that we may add to a step. A CPU's timing is too noisy to show less.
_OVERHEAD_ON_A_GPU = 0.005
_OVERHEAD_ON_A_CPU = 0.05


@dataclass(frozen=True)
class Check:
    """One row of the table: our value beside an independent one."""

    name: str
    ours: str
    reference: str
    passed: bool
    core_wait_share: float | None = None
    """The share of the check's time that the thread spent waiting for a CPU core, or None if that is unknown."""

    @property
    def verdict(self) -> str:
        """Pass, fail, or undecided if a busy machine may explain the difference. A missing value always fails."""
        if self.passed:
            return "pass"
        was_busy = (self.core_wait_share or 0) >= _BUSY_SHARE
        return "undecided" if was_busy and _MISSING not in (self.ours, self.reference) else "fail"


_Part = Callable[[Workload], Iterator[Check]]


@dataclass(frozen=True)
class Result:
    """All the checks, and the versions that a bug report needs."""

    versions: dict[str, str]
    checks: list[Check]

    @property
    def verdict(self) -> str:
        verdicts = {check.verdict for check in self.checks}
        if "fail" in verdicts:
            return "fail"
        return "undecided" if "undecided" in verdicts else "pass"

    def to_dict(self) -> dict[str, Any]:
        return {
            "passed": self.verdict == "pass",
            "verdict": self.verdict,
            "versions": self.versions,
            "checks": [{**vars(check), "verdict": check.verdict} for check in self.checks],
        }

    def __str__(self) -> str:
        rows = [("check", "ours", "reference", "")]
        rows += [(check.name, check.ours, check.reference, _LABELS[check.verdict]) for check in self.checks]
        table = [f"{name:<40}{ours:>15}{reference:>15}  {label}".rstrip() for name, ours, reference, label in rows]
        versions = [f"{name}: {printable(value)}" for name, value in self.versions.items()]
        return "\n".join([*versions, "", *table, "", *self._conclusions()])

    def _conclusions(self) -> Iterator[str]:
        count = len(self.checks)
        if failed := [check for check in self.checks if check.verdict == "fail"]:
            yield f"{len(failed)} of {count} checks failed."
        if shares := [check.core_wait_share or 0 for check in self.checks if check.verdict == "undecided"]:
            yield wrap(
                f"This machine is too busy to tell in {len(shares)} of {count} checks: their runs waited for a core "
                f"for up to {max(shares):.0%} of the time. Run the self-test again when it is quiet."
            )
        if self.verdict == "pass":
            yield f"All {count} checks agree."


def run(name: str | None) -> Result:
    """Run all checks on the named device."""
    try:
        device = Device.named(name)
    except RuntimeError as error:
        raise InputError(f"{name!r} is not a device. Allowed: cuda, cuda:N, cpu.") from error
    if device is None:
        raise InputError(f"This machine has no {name or 'cuda'} device that torch can use. Try --device cpu.")
    for package in ("pytorch_lightning", "lightning", "lightning_fabric"):
        logging.getLogger(package).setLevel(logging.ERROR)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        workload = Workload(device)
        checks = [check for part in _parts(device) for check in _with_core_waits(part, workload)]
    faults = [warning for warning in caught if str(warning.message).startswith("lightning-steptime ")]
    checks.append(Check("internal faults", str(len(faults)), "0", passed=not faults))
    versions = {
        "device": device.name,
        "lightning-steptime": __version__,
        "torch": f"{torch.__version__} (CUDA {torch.version.cuda})" if torch.version.cuda else str(torch.__version__),
        "lightning": LIGHTNING_VERSION,
        "python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
    }
    return Result(versions, checks)


def _parts(device: Device) -> list[_Part]:
    on_a_gpu = [_hidden_sync, _side_stream, _host_bound] if device.is_cuda else []
    return [_healthy, _stalled_loader, *on_a_gpu, _overhead, _profiled]


def _with_core_waits(part: _Part, workload: Workload) -> list[Check]:
    """Run one group of checks, and note in each for how much of that time the thread waited for a core."""
    now = clocks.host_time()
    began = now()
    waited_before = run_queue.waited_ns()
    checks = list(part(workload))
    waited = run_queue.waited_ns()
    if waited is None or waited_before is None:
        return checks
    share = (waited - waited_before) / (now() - began)
    return [replace(check, core_wait_share=share) for check in checks]


def _ms(
    workload: Workload, name: str, ours: float | None, reference: float | None, tolerance: float = _TOLERANCE
) -> Check:
    """Check a duration. A CPU gets more room, since its buckets also hold Lightning's code and other processes."""
    fixed_ms = _TOLERANCE_ON_A_GPU_MS if workload.device.is_cuda else _TOLERANCE_ON_A_CPU_MS
    allowed = (reference or 0) * tolerance + fixed_ms
    agree = ours is not None and reference is not None and abs(ours - reference) <= allowed
    our_text, reference_text = (_MISSING if ms is None else f"{ms:,.2f} ms" for ms in (ours, reference))
    return Check(name, our_text, reference_text, passed=agree)


def _warnings(outcome: Outcome) -> list[Finding]:
    return [finding for finding in outcome.report.findings if finding.serious]


def _check_warning(name: str, outcome: Outcome, expected: str) -> Check:
    found = ", ".join(finding.code for finding in _warnings(outcome)) or "none"
    return Check(f"{name}: warning", found, expected, passed=found == expected)


def _check_cost(workload: Workload, name: str, faulty: Outcome, fixed: Outcome) -> Check:
    """Check the warnings' cost against what the same run saves without the cause."""
    cost = sum(finding.seconds_lost or 0 for finding in _warnings(faulty)) * 1000 / max(1, faulty.report.steps)
    saved = statistics.mean(faulty.step_ms) - statistics.mean(fixed.step_ms)
    return _ms(workload, f"{name}: cost a step", cost, saved, _COST_TOLERANCE)


def _healthy(workload: Workload) -> Iterator[Check]:
    costs = Costs(data=5 if workload.device.is_cuda else 0)  # on a GPU, that wait hides behind the kernels
    outcome = workload.fit(costs, _STEPS)
    for phase in PHASES:
        reference = workload.synchronized_ms(getattr(costs, phase))
        yield _ms(workload, f"{phase}, against synchronized timing", outcome.report.median_ms.get(phase), reference)
    yield _ms(
        workload, "all buckets, against a stopwatch", outcome.report.wall_seconds * 1e3, outcome.wall_seconds * 1e3
    )
    yield _check_warning("healthy run", outcome, "none")


def _profiled(workload: Workload) -> Iterator[Check]:
    """Check the phases against torch.profiler. This comes last, since the profiler leaves CUDA calls slower."""
    report, reference = workload.profiled(Costs(), _STEPS // 3)
    for phase in PHASES:
        yield _ms(workload, f"{phase}, against torch.profiler", report.median_ms.get(phase), reference.get(phase))


def _stalled_loader(workload: Workload) -> Iterator[Check]:
    costs = Costs(forward=3, backward=5, optimizer=2, data=40)
    faulty = workload.fit(costs, _STEPS)
    fixed = workload.fit(replace(costs, data=0), _STEPS)
    yield _check_warning("host stall in the loader", faulty, "input-bound")
    yield _check_cost(workload, "host stall in the loader", faulty, fixed)
    if workload.device.is_cuda:
        idle = faulty.report.device.get("idle_seconds", 0) * 1000 / _STEPS
        added_ms = statistics.mean(faulty.step_ms) - statistics.mean(fixed.step_ms)
        yield _ms(workload, "GPU idle a step", idle, added_ms, tolerance=0.1)


def _hidden_sync(workload: Workload) -> Iterator[Check]:
    costs = Costs(forward=25, backward=10, optimizer=2, host=20, syncs=True)
    faulty = workload.fit(costs, _STEPS)
    fixed = workload.fit(replace(costs, syncs=False), _STEPS)
    yield _check_warning("hidden sync", faulty, "host-sync")
    lines = [line for finding in _warnings(faulty) for line in finding.lines]
    function = lines[0]["function"].rpartition(".")[2] if lines else "none"
    yield Check("hidden sync: its place", function, "training_step", passed=function == "training_step")
    yield _check_cost(workload, "hidden sync", faulty, fixed)
    yield _check_warning("sync that costs nothing", workload.fit(replace(costs, host=0), _STEPS), "none")


def _side_stream(workload: Workload) -> Iterator[Check]:
    costs = Costs(side_stream=15)
    report = workload.fit(costs, _STEPS // 2).report
    yield _ms(
        workload,
        "forward, beside a side stream",
        report.median_ms.get("forward"),
        workload.synchronized_ms(costs.forward),
    )
    section_ms = report.sections.get("side stream", 0) * 1000 / max(1, report.steps)
    reference = workload.synchronized_ms(costs.side_stream)
    yield _ms(workload, "section on a side stream", section_ms, reference, tolerance=0.05)


def _host_bound(workload: Workload) -> Iterator[Check]:
    costs = Costs(forward=0.02, backward=0.02, optimizer=0.02, host=20)
    yield _check_warning("slow host", workload.fit(costs, _STEPS), "host-bound")


def _overhead(workload: Workload) -> Iterator[Check]:
    """Check our overhead, in alternating runs with and without timing. On a CPU no kernels hide it."""
    costs = Costs(forward=6, backward=12, optimizer=2)
    limit = _OVERHEAD_ON_A_GPU if workload.device.is_cuda else _OVERHEAD_ON_A_CPU
    middle = statistics.mean if workload.device.is_cuda else statistics.median  # a GPU's host runs ahead in bursts
    ratios = []
    for _ in range(_OVERHEAD_ROUNDS):
        ours = middle(workload.fit(costs, _STEPS, with_us=True).step_ms)
        bare = middle(workload.fit(costs, _STEPS, with_us=False).step_ms)
        ratios.append(ours / bare - 1)
    added = statistics.median(ratios)
    yield Check("added to a 20 ms step", f"{added:+.2%}", f"under {limit:.1%}", passed=added < limit)
