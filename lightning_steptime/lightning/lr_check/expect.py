"""Checks a run's LRs against ``expect``, the user's function that gives the intended LR of each update.

With ``expect=lambda update: 1e-3 * min(1, update / 1000)``, update 100 should use 1e-4. Both the LRs that are predicted
before training and the live ones, which the updates really use, are compared. A mismatch is explained where possible:

- by a shift: the LRs are the expected ones, but one update early or late. That gets only a note.
- by a speed: if update 100 uses 8e-4, and so on, the curve is run 8 times too fast. The run's ``Plan`` (its ranks,
  batches and epochs) may then show the cause, such as a schedule whose length was wrongly divided by 8 ranks.

``expect`` is the user's code, and may be slow, hang or have side effects. So it is called in a child process with a
time limit, and for many updates at once. The work for the child is written as a generator that yields ever better
results, of which ``Replayer.run`` returns the last that came in time. ``Replayer.run`` passes the generator a
``Replay`` with copies of schedulers, which the generators here do not need.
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
"""Updates, each with its LR."""

EXPECT_TOLERANCE = 1e-4  # relative; it allows for float32, and for a recursive formula against a closed one
_POINTS_FOR_A_SPEED = 24  # the live updates that are collected from a first difference on, before they are judged
_TABLE_SIZES = (64, 2048, MAX_TABLE_STEPS)  # growing, so that a slow function still gives some values in time
_RATIO_TOLERANCE = 0.05  # how closely a slowdown must match the updates in an epoch to be put down to them


class _Comparison(NamedTuple):
    """The expected LRs at some updates, and how the real ones differ."""

    curve: Points
    finding: Finding | None = None
    shift: int = 0
    """The updates by which the real curve is ahead, if that is the only difference."""


class ExpectCheck:
    """The comparison of the first parameter group's LR with ``expect``, over one fit.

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
        """Return the expected LR of this update, or None if ``expect`` cannot be run.

        The answer comes from a table of values, which is computed anew from this update on if it lacks the update.
        """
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
        # `at` also finds out whether a child can be started. Without one, `expect` would have to run in the training
        # process for updates that are yet to come, so the comparison is left to `compare_live`.
        if self.at(first_update) is None or not self._is_isolated:
            return None
        try:
            self.curve, finding, _ = self._run(partial(_mismatches, self._expect, points, plan, "will use"))
        except NotReplayable:  # each update is still compared as it is made
            return None
        return finding

    def compare_live(self, update: int, lr: float, plan: Plan) -> None:
        """Compare one update's LR.

        A single wrong LR shows neither a shift nor a speed. So from the first difference on, the updates are collected,
        whether they differ or not, and judged together.
        """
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
            # After a shift the comparing goes on, with that shift allowed for. Any other mismatch ends it.
            self._has_diverged = not shift
            self._shift = shift

    def _run(self, work: Callable[[Replay | None], Iterator[T]]) -> T:
        """Return the result of ``work`` from a child, or from this process if no child can be started.

        Raise ``NotReplayable`` if ``expect`` fails, does something that the child forbids, or gives nothing in time.
        """
        if self._is_isolated:
            try:
                return self._replayer.run([], work)
            except NoIsolation:
                self._is_isolated = False
        # The user gave us `expect` to call, so it may run here. Only the first result is taken, for which `expect` is
        # asked about the updates that were made and their neighbours: it fills no table, and no speed is sought.
        return next(work(None))


def _next_values(expect: Expect, start: int, replay: Replay | None) -> Iterator["array[float]"]:
    """Yield tables of growing length with the expected LRs from update ``start`` on. The first has a single LR.

    A failure at ``start`` is an error. A later failure only ends the table, since the run may never get that far.
    """
    try:
        lrs = array("d", [expect(start)])
    except Exception as error:
        raise_if_interruption(error)  # a signal handler's exception is no failure of `expect`
        raise_if_refused(error)  # gives a clearer reason if `expect` tried what the child forbids, such as writing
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
    """Yield the expected curve, with a finding if the given LRs differ from it.

    The search for a speed is slow, so the finding is first yielded without one, and again if a speed is found.
    ``verb`` goes into the message: "will use" for predicted LRs, and "used" for live ones.
    """

    def intended(indices: Floats) -> Floats:
        return np.array([_or_nan(expect, int(index)) for index in indices])

    updates, lrs = np.array(given, dtype=float).T
    # Near an LR of 0 a relative tolerance allows nothing, so a millionth of the highest LR is allowed too.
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
    _from_epoch, batches_per_update = plan.accumulation[0]
    # The usual mistakes miscount the updates by one of these factors, so they are preferred if they fit.
    speed = points.speed_of(intended, likely=[plan.replicas, plan.num_nodes, batches_per_update])
    if speed is not None and speed != 1:
        yield _Comparison(curve, _at_speed(finding, speed, plan.from_the_start()))


def _at_speed(finding: Finding, speed: float, plan: Plan) -> Finding:
    """Return the finding with the speed at which the expected curve is run, and the likely cause of that.

    A wrong speed is treated as a schedule of the wrong length. ``causes.explain(length, steps, ...)`` says why a
    schedule may have been made for ``length`` steps when the run steps it ``steps`` times.
    """
    explanation = causes.Explanation(causes=[], sentence="", fix=finding.fix)
    if plan.is_known() and plan.updates:
        moves_by_epoch = speed < 1 and math.isclose(1 / speed, plan.updates / plan.epochs, rel_tol=_RATIO_TOLERANCE)
        if moves_by_epoch:
            # The curve is too slow by the updates in an epoch: it was made for updates, and is stepped once an epoch.
            explanation = causes.explain(plan.updates, plan.epochs, plan, Cadence("epoch"))
        else:
            # At speed 8, a curve that was meant for the run's 8,000 updates is over after 1,000.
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
