"""Finds the step at which an LR schedule is meant to end, so that other modules can compare it with the run's length.

Some schedulers declare their length, as ``CosineAnnealingLR`` does with ``T_max``. A hand-written function in a
``LambdaLR`` does not. So the LR is sampled at many positions (counts of scheduler steps), also far beyond the run, and
the end is read from the shape: it is where the first decay reaches its lowest LR, which is called the floor.

For example, a ``LambdaLR`` warms up to 0.1 over 100 steps, and then follows a cosine that reaches 0 at step 1,000.
Past that step the formula rises again. The result is ``ScheduleEnd(1000, "climbs", floor=0.0, peak=0.1)``.

``locate_minimum`` narrows a sampled minimum or maximum down to the exact step. Other modules use it too.
"""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Literal

import numpy as np

from lightning_steptime.schedule.replay.curve import Curve
from lightning_steptime.schedule.replay.schedulers import declared_length, is_periodic, with_inner

_LRAt = Callable[[int], float]
"""Gives the LR at a position, or NaN where the scheduler raises or cannot be run that far."""

_NEGLIGIBLE = 0.02  # of the peak; an update at such an LR teaches next to nothing
_HIGHEST_FLOOR = 0.25  # of the peak; a higher floor is a plateau, and no end
# The fall is the peak minus the floor. These are the least shares of the fall that must be left halfway down a decay.
_LEFT_AT_HALFWAY = 0.25
_LEFT_AT_HALFWAY_TO_ZERO = 0.001  # for a floor of exactly 0
_RISE_OF_A_CYCLE = 0.4  # of the steps up to the minimum; a longer rise is half a cycle, and no warm-up
_MIRROR_TOLERANCE = 0.1  # of the fall
_GRADUAL_LEVELS = 8  # a step decay has fewer different LRs


@dataclass(frozen=True)
class ScheduleEnd:
    """Holds the scheduler step at which a schedule is over, and what the LR does from there on.

    ``then`` is one of these:

    - "stays": the LR does not rise again.
    - "climbs": the LR rises again, as a cosine does past its length.
    - "goes negative": the LR falls on through 0, as a linear decay without a lower limit does.
    - "has only warmed up": no decay with an end follows the warm-up, so ``position`` is the end of the warm-up.
    - "is still warming up": the declared length is shorter than the warm-up, so the LR is still rising there.
    """

    position: int
    then: Literal["stays", "climbs", "goes negative", "has only warmed up", "is still warming up"]
    floor: float
    """The LR at ``position``, or 0 if it is negative or unknown. For "is still warming up", the run's last LR."""
    peak: float
    declared: bool = False
    """Whether the scheduler, or one inside it, declares a length. If not, the end rests on the shape alone."""

    @property
    def is_only_warm_up(self) -> bool:
        """Whether this is merely the end of a warm-up, which a run is meant to go past."""
        return self.then == "has only warmed up"

    @property
    def is_near_zero(self) -> bool:
        return self.floor <= _NEGLIGIBLE * self.peak


def find_end(curve: Curve, group: int, run_end: int) -> ScheduleEnd | None:
    """Return the end of one parameter group's schedule, or None for a constant, step decay, exponential or cycle.

    ``curve`` runs a copy of the scheduler to give its LRs. ``run_end`` is the position at which the run stops.
    """
    if is_periodic(curve.scheduler):
        return None

    @cache
    def lr_at(position: int) -> float:
        lrs_of_groups = curve.at(position)
        return lrs_of_groups[group] if lrs_of_groups else np.nan

    positions = _positions_with_an_lr(curve, lr_at, run_end)
    lrs = np.array([lr_at(position) for position in positions])
    if len(lrs) < 2 or not lrs.max() > 0:
        return None
    if _starts_high(lrs):  # leave that LR out, or the drop after it would be taken for the first decay
        positions = positions[1:]
        lrs = lrs[1:]
    length = declared_length(curve.scheduler)
    if length is not None and length > 0:
        return _declared_end(lr_at, positions, lrs, length, first=curve.first, run_end=run_end)
    # A warm-up wrapper declares no length, but the scheduler inside it may. That length need not count from the
    # wrapper's first step, so the position still comes from the shape. But it shows that an end is intended.
    end_is_intended = any(declared_length(inner) for inner in with_inner([curve.scheduler]))
    found = _end_by_shape(lr_at, positions, lrs, fails_later=curve.failure != "", end_is_intended=end_is_intended)
    if found and end_is_intended and not found.is_only_warm_up:
        return replace(found, declared=True)
    return found


def _positions_with_an_lr(curve: Curve, lr_at: _LRAt, run_end: int) -> list[int]:
    """Return the positions of the sampling grid at which the scheduler gives a finite LR, in order."""
    positions = [position for position in _grid(curve.first, run_end, curve.last) if np.isfinite(lr_at(position))]
    if positions and curve.failure:
        # The scheduler raises from some position on, as when a table of LRs runs out. The last position that works may
        # be the end, so find it by bisection. The grid's next point has failed, and is at most about twice as far.
        beyond = range(positions[-1], min(2 * positions[-1] + 2, curve.last))
        first_missing = beyond.start + bisect_left(beyond, True, key=lambda at: np.isnan(lr_at(at)))
        positions = sorted({*positions, first_missing - 1})
    return positions


def _grid(first: int, run_end: int, last: int) -> list[int]:
    """Return the positions to sample. The curve can be asked for those from ``first`` to ``last``."""
    far = min(last, max(run_end, 1) * 10**6)
    parts = [
        np.arange(first, first + 256),  # every early step
        np.linspace(first, run_end, 1024),  # evenly over the run
        first + np.geomspace(1, max(2, far - first), 1024),  # at growing intervals, for an end far beyond the run
    ]
    return [int(position) for position in np.unique(np.concatenate(parts).astype(np.int64)) if position <= last]


def _starts_high(lrs: Any) -> bool:
    """Tell whether the first LR is the optimizer's own and the warm-up begins after it, as in 0.1, 0.01, 0.02, 0.03."""
    return len(lrs) > 3 and bool(lrs[0] >= 2 * lrs[1] and lrs[1] < lrs[2] < lrs[3] <= lrs[0])


def _declared_end(lr_at: _LRAt, positions: list[int], lrs: Any, end: int, first: int, run_end: int) -> ScheduleEnd:
    """Find what the LR does at the ``end`` that the scheduler declares. ``lrs`` has the LR at each of ``positions``."""
    last_sampled = positions[-1]
    end_or_first = max(end, first)  # a resumed scheduler may be past its end, and the curve starts only at `first`
    floor = lr_at(end_or_first) if end <= last_sampled else min(lrs[-1], 0.0)  # a floor out of reach counts as 0
    peak = float(lrs[np.array(positions) <= end_or_first].max())
    has_risen_to_the_end = lr_at(first) < floor and floor == peak
    if has_risen_to_the_end and lr_at(min(end + 1, last_sampled)) > peak:
        return ScheduleEnd(end, "is still warming up", lr_at(min(run_end, last_sampled)), peak, declared=True)
    # A cosine is flat just after its end. Half its length later, it is halfway back up.
    well_past_the_end = min(end + end // 2 + 1, last_sampled)
    climbs = end < last_sampled and lr_at(well_past_the_end) > floor + _NEGLIGIBLE * (peak - floor)
    return ScheduleEnd(end, "climbs" if climbs else "stays", max(floor, 0.0), peak, declared=True)


def _end_by_shape(
    lr_at: _LRAt, positions: list[int], lrs: Any, fails_later: bool, end_is_intended: bool
) -> ScheduleEnd | None:
    """Return the end of the curve's first decay. If there is no such end, return that of its warm-up, if any.

    ``lrs`` has the LR at each of ``positions``. ``fails_later`` says that the scheduler raises after the last of them.
    """
    falls = np.flatnonzero(np.diff(lrs) < 0)
    peak_index = int(falls[0]) if len(falls) else len(lrs) - 1
    decay_end = _end_of_decay(lr_at, positions, lrs, peak_index, fails_later, end_is_intended) if len(falls) else None
    if decay_end:
        return decay_end
    if (np.diff(lrs[peak_index:]) > 0).any():
        return None  # the LR falls and rises again, so the first rise may be part of a cycle
    warmup_end = locate_minimum(lr_at, positions, int(np.argmax(lrs)), sign=-1)  # the first maximum
    stops_rising = warmup_end < positions[-2]  # a maximum among the last two samples may be only where sampling stopped
    if stops_rising and _is_gradual(lr_at, positions[0], warmup_end):
        return ScheduleEnd(warmup_end, "has only warmed up", lr_at(warmup_end), lr_at(warmup_end))
    return None


def _end_of_decay(
    lr_at: _LRAt, positions: list[int], lrs: Any, peak_index: int, fails_later: bool, end_is_intended: bool
) -> ScheduleEnd | None:
    """Return the end of the decay that starts at ``positions[peak_index]``, or None if its minimum is no true end."""
    peak = float(lrs[peak_index])
    rises = np.flatnonzero(np.diff(lrs)[peak_index:] > 0)
    descent_stop = peak_index + int(rises[0]) + 1 if len(rises) else len(lrs)
    # Negative LRs count as 0, so that a decay which falls on through 0 has its first minimum where it gets there.
    descent = np.maximum(lrs[peak_index:descent_stop], 0)
    lowest_index = peak_index + int(np.argmin(descent))
    end = locate_minimum(lambda position: max(lr_at(position), 0), positions, lowest_index, sign=1)
    floor = max(lr_at(end), 0.0)
    start = locate_minimum(lr_at, positions, peak_index, sign=-1, last=True)  # the last step at the peak

    is_aimed_at_a_low_floor = _is_aimed_at_a_low_floor(lr_at((start + end) // 2), peak, floor)
    # A minimum among the last two samples may be only where sampling stopped, unless the scheduler stops there too.
    may_fall_further = end >= positions[-2] and not fails_later
    if may_fall_further or not is_aimed_at_a_low_floor or not _is_gradual(lr_at, start, end):
        return None
    if lr_at(end + 1) < 0 or lr_at(end) < 0:
        return ScheduleEnd(end, "goes negative", floor, peak)
    if not len(rises):
        return ScheduleEnd(end, "stays", floor, peak)

    # The LR rises again. Either a cosine has run past its length, or the schedule repeats by design and has no end.
    first = positions[0]
    restarts = _restarts(lr_at, end, floor)
    is_a_cycle = not end_is_intended and start - first > _RISE_OF_A_CYCLE * (end - first)
    if _climbs_as_it_fell(lr_at, first, start, end, fall=peak - floor) and not (restarts or is_a_cycle):
        return ScheduleEnd(end, "climbs", floor, peak)
    return None


def _is_aimed_at_a_low_floor(halfway_lr: float, peak: float, floor: float) -> bool:
    """Tell a decay that was sized to end at its minimum from a high plateau, or an exponential that flattens out.

    An exponential has all but reached its floor long before it touches it, so little of its fall is left at halfway.
    One that is cut off at 1% of its peak has 9% left, while a straight line or a cosine has 50%.
    An exponential gets to exactly 0 only by underflow, with next to nothing left at halfway. So a far lower limit rules
    it out there, and lets a steep polynomial pass: a cubic has 12.5% left.
    """
    left_at_halfway = (halfway_lr - floor) / (peak - floor)
    least_left = _LEFT_AT_HALFWAY if floor else _LEFT_AT_HALFWAY_TO_ZERO
    return left_at_halfway >= least_left and floor <= _HIGHEST_FLOOR * peak


def _restarts(lr_at: _LRAt, end: int, floor: float) -> bool:
    """Tell whether the LR leaves the floor far more steeply than it came down, or waits at the floor first.

    A cosine does neither: one step after its minimum it is above the floor, but lower than two steps before.
    """
    return lr_at(end + 1) - floor > 2 * (lr_at(end - 2) - floor) or lr_at(end + 1) == floor


def _climbs_as_it_fell(lr_at: _LRAt, first: int, start: int, end: int, fall: float) -> bool:
    """Tell whether the rise after ``end`` mirrors the decay from ``start``, as a cosine's does and noise does not.

    It compares the LRs at half the decay's length before and after ``end``. ``first`` is the earliest position.
    """
    half = max(1, (end - start) // 2)
    # In a short decay, one step changes the LR by more than the tolerance, so a match to within a step counts too.
    matches_within_a_step = lr_at(end - half + 1) <= lr_at(end + half) <= lr_at(max(first, end - half - 1))
    matches_within_tolerance = abs(lr_at(end + half) - lr_at(end - half)) <= _MIRROR_TOLERANCE * fall
    return matches_within_a_step or matches_within_tolerance


def locate_minimum(lr_at: _LRAt, positions: list[int], index: int, sign: int, last: bool = False) -> int:
    """Return the exact position of the minimum near ``positions[index]``, or of the maximum if ``sign`` is -1.

    Of several positions with that same LR it returns the first, or with ``last`` the last.
    Each round samples a finer grid between the two neighbours of the best point so far.
    """
    while True:
        low = positions[max(index - 1, 0)]
        high = positions[min(index + 1, len(positions) - 1)]
        if high - low <= 2:
            return positions[index]
        positions = sorted({low + (high - low) * part // 32 for part in range(33)} | {positions[index]})
        signed_lrs = np.array([sign * lr_at(position) for position in positions])
        minima = np.flatnonzero(signed_lrs == np.nanmin(signed_lrs))
        index = int(minima[-1] if last else minima[0])


def _is_gradual(lr_at: _LRAt, start: int, end: int) -> bool:
    """Tell whether the LR moves by a slope or a fine staircase, rather than the few drops of a step decay."""
    levels = {lr_at(start + (end - start) * part // 32) for part in range(33)}
    if end - start < _GRADUAL_LEVELS:  # too short to have that many different LRs, so each step must change the LR
        return end - start >= 2 and len(levels) == end - start + 1
    return len(levels) >= _GRADUAL_LEVELS
