"""Computes a running job's progress: its recent step times, LRs, memory and remaining time.

A bucket is a phase of the step, such as `data`. The digest is a bounded summary of all steps so far.
"""

from dataclasses import dataclass

import numpy as np

from lightning_steptime.diagnosis.early import MIN_STEPS, is_premature
from lightning_steptime.findings import Finding
from lightning_steptime.record.buckets import BUCKETS, LR, MICROSECONDS, STEP_BUCKETS
from lightning_steptime.record.digest import Digest
from lightning_steptime.record.memory import MemorySample
from lightning_steptime.record.table import Table
from lightning_steptime.report.model import Report


@dataclass(frozen=True)
class Progress:
    """A running job's report so far, with its latest steps and what is still to come."""

    report: Report
    findings: list[Finding]
    """The serious ones that can be trusted already."""
    whole_run: dict[str, float]
    """Each bucket's mean seconds in a step. The first step is left out, as it is from ``recent``."""
    recent: dict[str, float]
    """The same over the latest ``recent_steps`` steps."""
    recent_steps: int
    epoch: int | None
    lrs: dict[str, float]
    memory: MemorySample
    planned_steps: int | None
    seconds_left: float | None
    stalled_in: str | None
    """The bucket in which the run is stuck, or None while it makes steps."""


def progress_of(report: Report, digest: Digest, latest: Table) -> Progress:
    """Return the progress of a run, given the rows of its latest steps."""
    later_steps = max(0, digest.steps - 1)
    count = min(len(latest), later_steps)
    buckets = [name for name in STEP_BUCKETS if name in digest.in_steps] if count else []
    whole_run = {
        name: (digest.in_steps[name] - digest.first_step.get(name, 0)) / later_steps / MICROSECONDS for name in buckets
    }
    recent = {name: float(np.nansum(latest.get(name)[-count:])) / count / MICROSECONDS for name in buckets}
    planned = digest.facts.get("steps_planned", {}).get("run")
    seconds_left = None
    if planned and count:
        seconds_per_step = sum(recent.values()) + _between_steps(digest) / digest.steps
        seconds_left = max(0, planned - digest.steps) * seconds_per_step
    # Each column's latest value that is not NaN.
    last = {name: known[-1] for name, values in latest.columns().items() if len(known := values[~np.isnan(values)])}
    return Progress(
        report=report,
        findings=[finding for finding in report.findings if _can_be_trusted(finding, report)],
        whole_run=whole_run,
        recent=recent,
        recent_steps=count,
        epoch=int(last["epoch"]) if "epoch" in last and report.stage == "fit" else None,
        lrs={name.removeprefix(LR): float(lr) for name, lr in last.items() if name.startswith(LR)},
        memory=digest.facts.get("memory_now", {}),
        planned_steps=planned,
        seconds_left=seconds_left,
        stalled_in=digest.facts.get("last_seen_in"),
    )


def _between_steps(digest: Digest) -> float:
    """Return the seconds between steps since the first, such as validation, which will come again."""
    totals, in_steps, before = (
        sum(sums.get(name, 0) for name in BUCKETS)
        for sums in (digest.totals, digest.in_steps, digest.before_first_step)
    )
    return (totals - in_steps - before) / MICROSECONDS


def _can_be_trusted(finding: Finding, report: Report) -> bool:
    needs_steps = finding.seconds_lost is not None
    is_early = (needs_steps and report.steps < MIN_STEPS) or is_premature(finding, report.seconds)
    return finding.serious and not is_early
