"""Finds the training runs that belong to one job, and how much of each run's work survived the restarts.

Each training run (a fit) writes a record of its own, so no single record shows what restarts have cost. But a record
names the checkpoints that its fit saved and resumed from, and those link the fits into a job. An example:

    fit A  makes 150 steps, saves a checkpoint after 100, and is killed     100 steps are kept
    fit B  resumes from that checkpoint, and crashes before it saves        none is kept
    fit C  resumes from the same checkpoint, and completes                  all are kept

All three are the job's attempts. A is the parent of B and C, and B is a dead end. Where a record names no checkpoints,
the parent is guessed from the step numbers. ``report/job.py`` turns the attempts into a report.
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

_CLOCK_SKEW_S = 60.0  # how far the clocks of two hosts are allowed to differ


@dataclass(eq=False)
class Fit:
    """What the joining of attempts needs from a fit's record, read from its lowest rank."""

    record: Record
    facts: Facts  # the record's values for the whole run, such as "started" and "resumed_from"
    saved: list[Checkpoint]  # the checkpoints that the record names
    first_step: int | None  # the number of its first step, which in a resumed fit goes on from the checkpoint
    step_seconds: Floats  # the length of each step
    measured: float  # all the seconds that were timed, in steps and between them
    checkpoint_seconds: list[float]  # of each save
    checkpoints_after: list[int]
    """The number of this fit's steps that came before each save. Unlike ``saved``, it is known from timings alone."""
    kept_steps: int = 0
    """The number of its steps that no later attempt has had to repeat. ``attempts_of`` sets it."""
    notes: list[str] = field(default_factory=list)  # sentences for the user on how the fit was joined

    @classmethod
    def read(cls, record: Record) -> "Fit":
        """Read a fit from its record's rows, each of which covers one step or a stretch between steps.

        The rows come in blocks, by column. There is a column of microseconds for each bucket, which is a phase such as
        `data`. Two steps with a save between them are:

            {"step": [7, None, 8], "data": [900, None, 850], "checkpoint": [None, 2000000, None], ...}
        """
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
        step_seconds_by_block = [fit.step_seconds]
        steps_before_block = 0
        for block in file.blocks():
            absent = [None] * row_count(block)
            table = np.array([block.get(name, absent) for name in ("step", *BUCKETS)], dtype=float)  # None becomes NaN
            step_numbers, bucket_us = table[0], table[1:]
            is_step = ~np.isnan(step_numbers)
            row_seconds = np.nansum(bucket_us, axis=0) / MICROSECONDS
            if fit.first_step is None and is_step.any():
                fit.first_step = int(step_numbers[is_step][0])
            save_seconds = bucket_us[BUCKETS.index("checkpoint")] / MICROSECONDS
            has_save = ~np.isnan(save_seconds)
            fit.checkpoint_seconds += save_seconds[has_save].tolist()
            fit.checkpoints_after += (steps_before_block + np.cumsum(is_step))[has_save].tolist()
            step_seconds_by_block.append(row_seconds[is_step])
            fit.measured += float(row_seconds.sum())
            steps_before_block += len(step_seconds_by_block[-1])
        # Reading the blocks is what fills in these two attributes of the file.
        fit.facts = file.facts
        fit.saved = file.saved
        fit.step_seconds = np.concatenate(step_seconds_by_block)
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
        has_jumped = "clock_jump" in self.facts  # the wall clock jumped, so "written" less "started" is no length
        return max(self.measured, 0 if has_jumped else self.facts.get("written", 0) - self.started)

    @property
    def names_checkpoints(self) -> bool:
        """Tell whether the record names its checkpoints. Only rank 0's does, and none of version 0.1."""
        return "written" in self.facts and self.facts["rank"] == 0  # version 0.1 has no "written"

    @property
    def has_resumed(self) -> bool:
        """Tell whether the fit began from a checkpoint. Without names, a first step above 0 shows that."""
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
    return sorted(_with_dead_ends(chain, previous), key=lambda fit: fit.started)


def _with_dead_ends(chain: list[Fit], previous: "PreviousFits") -> list[Fit]:
    """Return the chain of parents, followed by the dead ends, whose ``kept_steps`` stay 0."""
    attempts = list(chain)
    # Go from the oldest to the newest, since the parent of a dead end may be an earlier dead end.
    for fit in reversed(list(previous.between(chain[0], chain[-1]))):
        # A fit that completed, or that ran at the same time as an attempt, is another job from the same checkpoint.
        overlaps = any(_overlap(fit, other) for other in attempts)
        if fit not in chain and fit.has_resumed and fit.facts.get("ending") != "complete" and not overlaps:
            found = _parent(fit, previous)
            if found and found[0] in attempts:
                attempts.append(fit)
    return attempts


class PreviousFits:
    """The fits under a path, the newest first. Each is read only when it is needed."""

    def __init__(self, records: list[tuple[float, Record]]) -> None:
        """Each record comes with the time at which its fit started."""
        self._records = sorted(records, key=lambda each: -each[0])
        self._fits: dict[str, Fit | None] = {}  # a cache by location; None for an unreadable record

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
    """Return the fit whose checkpoint this one resumed from, and how many of that fit's steps the checkpoint holds.

    A path alone proves nothing, since a file such as last.ckpt is overwritten again and again. So a save matches only
    if it has the same global step, and if its hash of the weights does not differ. A hash may be empty, if unknown.
    The newest match with the same path wins. Next comes the newest with the same hash, whose file must have been moved.
    Last comes a guess by step numbers.
    """
    if source := fit.facts.get("resumed_from"):
        moved = None
        for other in previous.before(fit):
            for saved in reversed(other.saved):
                has_both_hashes = bool(saved["hash"] and source["hash"])
                has_other_weights = has_both_hashes and saved["hash"] != source["hash"]
                if saved["global_step"] == source["global_step"] and not has_other_weights:
                    # `public_url` drops a URL's login and query, which older records still hold.
                    if public_url(saved["path"]) == public_url(source["path"]):
                        return other, saved["steps"]
                    if has_both_hashes:
                        moved = moved or (other, saved["steps"])
        if moved:
            return moved
    return _parent_by_steps(fit, previous)


def _parent_by_steps(fit: Fit, previous: PreviousFits) -> tuple[Fit, int] | None:
    """Guess ``_parent``'s result where one of the two records names no checkpoints.

    If an earlier fit began at step 100 and this fit begins at step 250, the checkpoint holds 150 of the earlier fit's
    steps. So the earlier fit must have saved after 150 steps, give or take one. It must also have trained the same
    module, and not at the same time. If several fits qualify, none is chosen.
    """
    found = []
    for other in previous.before(fit):
        if fit.first_step is None or other.first_step is None or (other.names_checkpoints and fit.names_checkpoints):
            continue
        kept = fit.first_step - other.first_step
        has_saved = any(abs(kept - steps) <= 1 for steps in other.checkpoints_after)
        has_same_module = other.facts.get("settings", {}).get("module") == fit.facts.get("settings", {}).get("module")
        if kept > 0 and has_saved and has_same_module and not _overlap(fit, other):
            found.append((other, kept))
    if len(found) != 1:
        return None
    fit.notes.append("It was joined by its step numbers, since the records do not name their checkpoints.")
    return found[0]


def _overlap(one: Fit, other: Fit) -> bool:
    """Tell whether two fits ran at the same time: for longer than clocks may differ, or for over half of either."""
    shared = min(fit.started + fit.seconds for fit in (one, other)) - max(one.started, other.started)
    return shared > min(_CLOCK_SKEW_S, one.seconds / 2, other.seconds / 2)
