"""Compares predicted and live LRs with the user's ``expect`` function, which runs in a child process.

``expect`` maps an update's index to its intended LR. "Live" LRs are those that the updates really use. A speed of 2
means that they run through the expected curve in half as many updates. Points are pairs of an update and an LR, and the
plan is the run's batches and epochs. ``Replayer.run`` runs a generator in the child, and returns the last value that
it has yielded in time. It passes the generator a ``Replay``, which those in this file do not need.
"""

import math
import time
from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np

from lightning_steptime.findings import Finding
from lightning_steptime.record.digest import Floats
from lightning_steptime.schedule.plan import causes
from lightning_steptime.schedule.plan.counts import Cadence, Plan
from lightning_steptime.schedule.plan.speed import LRPoints, describe_speed
from lightning_steptime.schedule.predict.lr_tables import CHILD_TABLE_S, MAX_TABLE_STEPS
from lightning_steptime.schedule.predict.notices import not_checked
from lightning_steptime.schedule.replay.errors import (
    NoIsolation,
    NotReplayable,
    describe,
    raise_if_interruption,
    raise_if_refused,
)
from lightning_steptime.schedule.replay.replayer import Replay, Replayer

T = TypeVar("T")

Expect = Callable[[int], float]
Points = Sequence[tuple[int, float]]

EXPECT_TOLERANCE = 1e-4  # float32, and recursive formulas against closed ones
_POINTS_FOR_A_SPEED = 24
_TABLE_SIZES = (64, 2048, MAX_TABLE_STEPS)  # growing, so that a slow function still gives some values in time
_RATIO_TOLERANCE = 0.05  # within this, a schedule's speed is put down to its being stepped by epoch


class _Comparison(NamedTuple):
    """The expected LRs at some updates, and how the real ones differ."""

    curve: Points
    finding: Finding | None = None
    shift: int = 0
    """The updates by which the real curve is ahead, if that is the only difference."""


class ExpectCheck:
    """Compares the first parameter group's LR with ``expect``.

    ``OptimizerCheck`` calls ``compare_predicted`` before training, ``compare_live`` for each update, and ``conclude``
    at the end, for differing updates that have not been judged yet.
    """

    def __init__(self, expect: Expect, replayer: Replayer, report: Callable[[Finding], object]) -> None:
        self._expect = expect
        self._replayer = replayer
        self._report = report
        self._start = 0
        self._lrs = array("d")  # the values of `expect` from update `_start` on
        self._differing: list[tuple[int, float]] = []  # the live points since the first that differed
        self._is_off = False  # whether `expect` has failed, and is no longer called
        self._has_diverged = False  # whether a mismatch other than a shift was reported, which ends the comparing
        self._is_isolated = True  # whether `expect` runs in a child process; False if none can be started
        self._shift = 0  # the updates by which the live curve is known to be ahead
        self.curve: Points = ()
        """The expected LRs at the updates of the last prediction. It is empty if none was compared."""

    def at(self, update: int) -> float | None:
        """Return the expected LR of this update, or None if ``expect`` cannot be run."""
        if not 0 <= update - self._start < len(self._lrs) and not self._is_off:
            try:
                self._lrs = self._run(partial(_next_values, self._expect, update))
                self._start = update
            except NotReplayable as reason:
                self._is_off = True
                self._lrs = array("d")
                self._report(not_checked("The LR against `expect`", str(reason)))
        return self._lrs[update - self._start] if self._lrs else None

    def compare_predicted(self, points: Points, plan: Plan) -> Finding | None:
        """Return a finding if the predicted LRs differ from ``expect``."""
        if not points:
            return None
        first_update, _ = points[0]
        if self.at(first_update) is None or not self._is_isolated:
            return None
        try:
            self.curve, finding, _ = self._run(partial(_mismatches, self._expect, points, plan, "will use"))
        except NotReplayable:  # each update is still compared as it is made
            return None
        return finding

    def compare_live(self, update: int, lr: float, plan: Plan) -> None:
        """Compare one update's LR. After a difference, collect enough points to tell the speed before reporting."""
        expected = self.at(max(0, update + self._shift))
        if expected is None or self._has_diverged:
            return
        if self._differing or not math.isclose(lr, expected, rel_tol=EXPECT_TOLERANCE, abs_tol=1e-12):
            self._differing.append((update, lr))
            if len(self._differing) >= _POINTS_FOR_A_SPEED:
                self.conclude(plan)

    def conclude(self, plan: Plan) -> None:
        """Judge the updates since the first that differed."""
        points = self._differing
        self._differing = []
        if not points:
            return
        try:
            _, finding, shift = self._run(partial(_mismatches, self._expect, points, plan, "used"))
        except NotReplayable as reason:
            finding = not_checked("The LR against `expect`", str(reason))
            shift = 0
        if finding:
            self._report(finding)
            self._has_diverged = not shift
            self._shift = shift

    def _run(self, work: Callable[[Replay | None], Iterator[T]]) -> T:
        if self._is_isolated:
            try:
                return self._replayer.run([], work)
            except NoIsolation:
                self._is_isolated = False
        # The user gave us the function to call. Without a child, that is done only for the updates that are made.
        return next(work(None))


def _next_values(expect: Expect, start: int, replay: Replay | None) -> Iterator["array[float]"]:
    """Yield tables of growing length with the expected LRs from update ``start`` on."""
    try:
        lrs = array("d", [expect(start)])
    except Exception as error:
        raise_if_interruption(error)
        raise_if_refused(error)
        raise NotReplayable(f"at update {start:,} it raised {describe(error)}") from error
    deadline = time.monotonic() + CHILD_TABLE_S
    for count in _TABLE_SIZES:
        yield lrs
        while len(lrs) < count and time.monotonic() < deadline:
            if math.isnan(lr := _or_nan(expect, start + len(lrs))):
                break
            lrs.append(lr)
    yield lrs


def _mismatches(expect: Expect, given: Points, plan: Plan, verb: str, replay: Replay | None) -> Iterator[_Comparison]:
    """Yield the expected curve and how the points differ; then, after a longer search, by what speed."""

    def intended(indices: Floats) -> Floats:
        return np.array([_or_nan(expect, int(index)) for index in indices])

    updates, lrs = np.array(given, dtype=float).T
    absolute_error = EXPECT_TOLERANCE / 100 * float(np.abs(lrs).max())
    points = LRPoints(updates, lrs, relative_error=EXPECT_TOLERANCE, absolute_error=absolute_error)
    curve = list(zip(updates.astype(int).tolist(), intended(updates).tolist(), strict=True))
    shift = points.shift_to(intended)  # 0 for the same curve, 1 or -1 if it is one update off, and None for another
    if shift == 0:
        yield _Comparison(curve)
        return
    update, lr, expected = points.first_difference(intended)
    message = f"Update {update:,} {verb} LR {lr:.4g}, where {expected:.4g} is expected."
    evidence = {"causes": [], "update": update, "lr": lr, "expected": expected if math.isfinite(expected) else None}
    if shift:
        message += f" It is the expected curve, one update {'ahead' if shift > 0 else 'behind'}."
        fix = "Count updates from 0 in both."
        yield _Comparison(curve, Finding("lr-mismatch", "note", message, fix, {**evidence, "shift": shift}), shift)
        return
    fix = "Compare the scheduler's arguments with the intended schedule, and look for code that sets the LR."
    finding = Finding("lr-mismatch", "warning", message, fix, evidence)
    yield _Comparison(curve, finding)
    _, first_accumulation = plan.accumulation[0]
    speed = points.speed_of(intended, likely=[plan.replicas, plan.num_nodes, first_accumulation])
    if speed is not None and speed != 1:
        yield _Comparison(curve, _at_speed(finding, speed, plan.from_the_start()))


def _at_speed(finding: Finding, speed: float, plan: Plan) -> Finding:
    """Return the finding with the speed at which the expected curve is run, and the likely cause of that."""
    explanation = causes.Explanation(causes=[], sentence="", fix=finding.fix)
    if plan.is_known() and plan.updates:
        moves_by_epoch = speed < 1 and math.isclose(1 / speed, plan.updates / plan.epochs, rel_tol=_RATIO_TOLERANCE)
        if moves_by_epoch:
            explanation = causes.explain(plan.updates, plan.epochs, plan, Cadence("epoch"))
        else:
            explanation = causes.explain(plan.updates / speed, plan.updates, plan, Cadence())
    message = f"{finding.message} It is the expected curve, run {describe_speed(speed)}.{explanation.sentence}"
    return replace(finding, message=message, fix=explanation.fix).with_evidence(speed=speed, causes=explanation.causes)


def _or_nan(expect: Expect, update: int) -> float:
    """Return the expected LR, or NaN where ``expect`` has none, as when it indexes a list past the run's end."""
    try:
        return float(expect(update))
    except Exception as error:  # noqa: BLE001
        raise_if_interruption(error)
        return math.nan
