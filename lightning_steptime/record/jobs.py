"""Finds the attempts of one job: the fits that resumed from each other's checkpoints.

Together they show what restarts have cost, which no single fit's record can.
A fit is one training run, and its record is the files that it wrote, with facts (values for the whole run) and rows.
A row holds the times of one step, or of a stretch between steps, by bucket (a phase such as `data`).
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from lightning_steptime.base.urls import public_url
from lightning_steptime.record.buckets import BUCKETS, MICROSECONDS
from lightning_steptime.record.decoder import row_count
from lightning_steptime.record.digest import Floats
from lightning_steptime.record.reader import Record
from lightning_steptime.record.schema import Checkpoint, Facts

_CLOCK_SKEW_S = 60.0


@dataclass(eq=False)
class Fit:
    """What the joining of attempts needs from a fit's record, read from its lowest rank."""

    record: Record
    facts: Facts
    saved: list[Checkpoint]
    first_step: int | None
    step_seconds: Floats
    measured: float  # the seconds in all of its rows
    checkpoint_seconds: list[float]  # of each save
    checkpoints_after: list[int]
    """The number of this fit's steps that came before each save."""
    kept_steps: int = 0
    """The number of its steps that no later attempt has had to repeat. ``attempts_of`` sets it."""
    notes: list[str] = field(default_factory=list)

    @classmethod
    def read(cls, record: Record) -> "Fit":
        file = record.lead
        fit = cls(
            record,
            facts={},
            saved=[],
            first_step=None,
            step_seconds=np.empty(0),
            measured=0.0,
            checkpoint_seconds=[],
            checkpoints_after=[],
        )
        parts = [fit.step_seconds]
        count = 0
        for block in file.blocks():
            absent = [None] * row_count(block)
            table = np.array([block.get(name, absent) for name in ("step", *BUCKETS)], dtype=float)
            step_numbers, bucket_times = table[0], table[1:]
            is_step = ~np.isnan(step_numbers)
            seconds = np.nansum(bucket_times, axis=0) / MICROSECONDS
            if fit.first_step is None and is_step.any():
                fit.first_step = int(step_numbers[is_step][0])
            saving = bucket_times[BUCKETS.index("checkpoint")] / MICROSECONDS
            fit.checkpoint_seconds += saving[~np.isnan(saving)].tolist()
            fit.checkpoints_after += (count + np.cumsum(is_step))[~np.isnan(saving)].tolist()
            parts.append(seconds[is_step])
            fit.measured += float(seconds.sum())
            count += len(parts[-1])
        fit.facts = file.facts
        fit.saved = file.saved
        fit.step_seconds = np.concatenate(parts)
        return fit

    @property
    def steps(self) -> int:
        return len(self.step_seconds)

    @property
    def started(self) -> float:
        return float(self.facts["started"])

    @property
    def seconds(self) -> float:
        """The fit's length up to the record's last write, which after a hang is later than its last timed step."""
        has_jumped = "clock_jump" in self.facts  # then the wall clock's times cannot be compared
        return max(self.measured, 0 if has_jumped else self.facts.get("written", 0) - self.started)

    @property
    def names_checkpoints(self) -> bool:
        """Tell whether the record names its checkpoints. Only rank 0's does, and none of version 0.1."""
        return "written" in self.facts and self.facts["rank"] == 0  # version 0.1 has no "written"

    @property
    def has_resumed(self) -> bool:
        return "resumed_from" in self.facts if self.names_checkpoints else bool(self.first_step)


def attempts_of(last: Fit, previous: "PreviousFits") -> list[Fit]:
    """Return the attempts of the job that ends with ``last``, in order, and set their ``kept_steps``.

    A fit's parent is the fit that saved the checkpoint it resumed from. The attempts are ``last``, its chain of
    parents, and the dead ends: fits that resumed from an attempt and failed, and that the job did not go on from.
    """
    last.kept_steps = last.steps
    chain = [last]
    while chain[0].has_resumed and (found := _parent(chain[0], previous)):
        parent, saved_steps = found
        parent.kept_steps = min(saved_steps, parent.steps)
        chain.insert(0, parent)
    if chain[0].has_resumed:
        source = public_url(chain[0].facts["resumed_from"]["path"]) if chain[0].names_checkpoints else "a checkpoint"
        chain[0].notes.append(f"It resumed from {source}, and no one fit here is known to have saved that.")
    # Add the dead ends, whose ``kept_steps`` stay 0. A fit that ran at the same time as an attempt is another job.
    attempts = list(chain)
    for fit in reversed(list(previous.between(chain[0], last))):
        overlaps = any(_overlap(fit, other) for other in attempts)
        if fit not in chain and fit.has_resumed and fit.facts.get("ending") != "complete" and not overlaps:
            found = _parent(fit, previous)
            if found and found[0] in attempts:
                attempts.append(fit)
    return sorted(attempts, key=lambda fit: fit.started)


class PreviousFits:
    """The fits under a path, the newest first. Each is read only when it is needed."""

    def __init__(self, records: list[tuple[float, Record]]) -> None:
        """Each record comes with the time at which its fit started."""
        self._records = sorted(records, key=lambda each: -each[0])
        self._fits: dict[str, Fit | None] = {}

    def before(self, fit: Fit) -> Iterator[Fit]:
        return self._read(0.0, fit.started)

    def between(self, first: Fit, last: Fit) -> Iterator[Fit]:
        return self._read(first.started, last.started)

    def _read(self, after: float, before: float) -> Iterator[Fit]:
        for started, record in self._records:
            if after < started < before:
                if record.location not in self._fits:
                    self._fits[record.location] = _read_if_possible(record)
                if fit := self._fits[record.location]:
                    yield fit


def _read_if_possible(record: Record) -> Fit | None:
    """Read a fit, or return None: another job's damaged record must not stop this one's report."""
    try:
        return Fit.read(record)
    except (OSError, ArithmeticError, LookupError, TypeError, ValueError):
        return None


def _parent(fit: Fit, previous: PreviousFits) -> tuple[Fit, int] | None:
    """Return the fit whose checkpoint this one resumed from, and how many of its steps the checkpoint holds.

    A save matches if it has the same global step and its hash of the weights does not differ. The newest match with
    the same path wins, then the newest with the same hash (the file was moved), and last a guess by step numbers.
    """
    if source := fit.facts.get("resumed_from"):
        moved = None
        for other in previous.before(fit):
            for saved in reversed(other.saved):
                has_both_hashes = bool(saved["hash"] and source["hash"])
                has_other_weights = has_both_hashes and saved["hash"] != source["hash"]
                if saved["global_step"] == source["global_step"] and not has_other_weights:
                    if public_url(saved["path"]) == public_url(source["path"]):  # older records hold whole URLs
                        return other, saved["steps"]
                    if has_both_hashes:
                        moved = moved or (other, saved["steps"])
        if moved:
            return moved
    return _parent_by_steps(fit, previous)


def _parent_by_steps(fit: Fit, previous: PreviousFits) -> tuple[Fit, int] | None:
    """Guess ``_parent``'s result where a record names no checkpoints.

    Exactly one earlier fit of the same module must have saved within one step of where this fit begins.
    """
    found = []
    for other in previous.before(fit):
        if fit.first_step is None or other.first_step is None or (other.names_checkpoints and fit.names_checkpoints):
            continue
        kept = fit.first_step - other.first_step
        has_saved = any(abs(kept - steps) <= 1 for steps in other.checkpoints_after)
        is_alike = other.facts.get("settings", {}).get("module") == fit.facts.get("settings", {}).get("module")
        if kept > 0 and has_saved and is_alike and not _overlap(fit, other):
            found.append((other, kept))
    if len(found) != 1:
        return None
    fit.notes.append("It was joined by its step numbers, since the records do not name their checkpoints.")
    return found[0]


def _overlap(one: Fit, other: Fit) -> bool:
    """Tell whether two fits ran at the same time: for longer than clocks may differ, or for over half of either."""
    shared = min(fit.started + fit.seconds for fit in (one, other)) - max(one.started, other.started)
    return shared > min(_CLOCK_SKEW_S, one.seconds / 2, other.seconds / 2)
