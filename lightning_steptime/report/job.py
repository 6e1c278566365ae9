"""Reports on a job across restarts: its goodput, how each attempt ended, and how often to checkpoint.

A ``Fit`` is one attempt as read from its record (its stored measurements), with its facts (values for the whole run).
Its ``kept_steps`` are those that no restart lost. A bucket is a phase such as `data`.
"""

import math
import os
from dataclasses import asdict, dataclass
from itertools import pairwise
from typing import Any

from lightning_steptime.errors import InputError
from lightning_steptime.findings import Finding
from lightning_steptime.formatting import duration
from lightning_steptime.record.endings import COMPLETE, KILLED, RUNNING, UNKNOWN, ending_of
from lightning_steptime.record.jobs import Fit, PreviousFits, attempts_of
from lightning_steptime.record.reader import Record
from lightning_steptime.record.search import find_fits
from lightning_steptime.report.loading import read_report, reading

PARTS = {
    "useful": "steps whose work was kept",
    "repeated": "steps lost since a checkpoint",
    "overhead": "set-up, validation, checkpoints",
    "down": "between attempts",
}
_NO_FAILURE = (COMPLETE, "KeyboardInterrupt", UNKNOWN)  # only the last attempt can be UNKNOWN, and it may still run


@dataclass(frozen=True)
class Attempt:
    """One training run of a job, from a start or restart to its end.

    ``seconds["down"]`` is the gap before it, which ``wall_seconds`` leaves out. ``repeated_steps`` are its own steps
    that the job lost at a restart. docs/reference.md describes all the fields.
    """

    record: str
    started: float
    wall_seconds: float
    seconds: dict[str, float]
    ending: str
    host: str | None
    world_size: int
    resumed_from: str | None
    first_step: int | None
    steps: int
    repeated_steps: int
    findings: list[Finding]
    notes: list[str]


@dataclass(frozen=True)
class Job:
    """A training run with its restarts. Its goodput is the share of its wall time spent in kept steps."""

    attempts: list[Attempt]
    wall_seconds: float
    seconds: dict[str, float]
    goodput: float
    checkpoint_interval: dict[str, float] | None

    def to_dict(self) -> dict[str, Any]:
        return {"format": 1, **asdict(self)}


def read_job(path: str | os.PathLike[str], last: Record) -> Job:
    """Return the job that ends with ``last``, from among the fits under ``path``."""
    if last.stage != "fit":
        raise InputError(f"--job joins fits, and {last.location} is a record of {last.stage}.")
    read_report(last)  # raises if the record is unreadable
    with reading(last):
        fits = attempts_of(Fit.read(last), PreviousFits(find_fits(path)))
        down = [0.0, *(later.started - fit.started - fit.seconds for fit, later in pairwise(fits))]
        attempts = [_attempt(fit, gap, is_last=fit is fits[-1]) for fit, gap in zip(fits, down, strict=True)]
        seconds = {name: sum(attempt.seconds[name] for attempt in attempts) for name in PARTS}
        wall = sum(seconds.values())
        return Job(attempts, wall, seconds, seconds["useful"] / (wall or 1), _best_interval(fits, attempts))


def _attempt(fit: Fit, down: float, is_last: bool) -> Attempt:
    """Describe one fit. ``down`` is the seconds since the previous one ended, negative if their clocks disagree."""
    report = read_report(fit.record)
    ending = ending_of(fit.facts)
    if ending in (RUNNING, UNKNOWN):  # the released job format has no "running"
        ending = UNKNOWN if is_last else KILLED
    useful = float(fit.step_seconds[: fit.kept_steps].sum())
    repeated = float(fit.step_seconds[fit.kept_steps :].sum())
    notes = list(dict.fromkeys(fit.notes))
    if down < -1:
        notes.append(f"It began {duration(-down)} before the one before it had ended, by their hosts' clocks.")
    if bucket := fit.facts.get("last_seen_in"):
        notes.append(f"It was last seen in `{bucket}`.")
    if fit.facts.get("has_gap") or fit.facts.get("timing_failed"):
        notes.append("A part of it was not recorded, and counts as overhead.")
    overhead = max(0.0, fit.seconds - useful - repeated)
    return Attempt(
        record=fit.record.location,
        started=fit.started,
        wall_seconds=fit.seconds,
        seconds={"useful": useful, "repeated": repeated, "overhead": overhead, "down": max(0.0, down)},
        ending=ending,
        host=fit.facts.get("host"),
        world_size=report.world_size,
        resumed_from=fit.facts["resumed_from"]["path"] if "resumed_from" in fit.facts else None,
        first_step=fit.first_step,
        steps=fit.steps,
        repeated_steps=fit.steps - fit.kept_steps,
        findings=report.findings,
        notes=notes,
    )


def _best_interval(fits: list[Fit], attempts: list[Attempt]) -> dict[str, float] | None:
    """Return the checkpoint interval that wastes the least time, by Young's formula, which assumes random failures.

    ``loss`` is the seconds that the job spent on checkpoints and lost steps, and ``expected_loss`` is the same at the
    best interval. The result is None unless the job has a failure, a checkpoint and a step.
    """
    failures = len([attempt for attempt in attempts if attempt.ending not in _NO_FAILURE])
    saves = [seconds for fit in fits for seconds in fit.checkpoint_seconds]
    training = sum(float(fit.step_seconds.sum()) for fit in fits)
    if not (failures and saves and training):
        return None
    save_s = sum(saves) / len(saves)
    step_s = training / sum(fit.steps for fit in fits)
    best_interval_s = math.sqrt(2 * save_s * training / failures)  # sqrt(2 * time to save * time between failures)
    steps = max(1, round(best_interval_s / step_s))
    saving = training / (steps * step_s) * save_s
    repeating = failures * steps * step_s / 2  # a failure loses half an interval on average
    return {
        "seconds": steps * step_s,
        "steps": steps,
        "checkpoint_seconds": save_s,
        "seconds_between_failures": training / failures,
        "expected_loss": saving + repeating,
        "loss": sum(saves) + sum(attempt.seconds["repeated"] for attempt in attempts),
    }
