"""Finds where a schedule is meant to end: by the scheduler's attributes, or else by the shape of its curve.

The end is compared with the run's length, and a hand-written function such as a ``LambdaLR`` does not state one.

A position is a count of scheduler steps. The floor is the LR at which a decay ends, and its fall is the peak minus the
floor. ``value`` gives the LR at a position, and ``values`` has it at each of ``positions``, the sampling grid.
"""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Literal

import numpy as np

from lightning_steptime.schedule.replay.curve import Curve
from lightning_steptime.schedule.replay.schedulers import declared_length, is_periodic, with_inner

_Value = Callable[[int], float]

_NEGLIGIBLE = 0.02  # of the peak; an update at such an LR teaches next to nothing
# A decay that really ends still has this much of its fall left at halfway. An exponential has next to none.
_LEFT_AT_HALFWAY = 0.25
_LEFT_AT_HALFWAY_TO_ZERO = 0.001
_HIGHEST_FLOOR = 0.25  # of the peak; a higher floor is a plateau, and no end
_RISE_OF_A_CYCLE = 0.4  # of the curve up to its minimum; a longer rise is half a cycle, and no warm-up
_MIRROR_TOLERANCE = 0.1  # of the fall
_GRADUAL_LEVELS = 8  # a step decay has fewer


@dataclass(frozen=True)
class ScheduleEnd:
    """Holds the scheduler step at which a schedule is over, and what the LR does from there on."""

    position: int
    then: Literal["stays", "climbs", "goes negative", "has only warmed up", "is still warming up"]
    floor: float
    peak: float
    declared: bool = False
    """Whether the scheduler's own attributes give the end, rather than the shape of its curve."""

    @property
    def is_near_zero(self) -> bool:
        return self.floor <= _NEGLIGIBLE * self.peak


def find_end(curve: Curve, group: int, run_end: int) -> ScheduleEnd | None:
    """Return one group's end, or None for a schedule without one: a constant, step decay, exponential or cycle.

    ``run_end`` is the position at which the run stops. The curve is sampled densely up to it, and sparsely beyond.
    """
    if is_periodic(curve.scheduler):
        return None

    @cache
    def value(position: int) -> float:
        lrs = curve.at(position)
        return lrs[group] if lrs else np.nan

    positions = [position for position in _grid(curve.first, run_end, curve.last) if np.isfinite(value(position))]
    if positions and curve.failure:  # the scheduler raises from some position on: add the last one that works
        beyond = range(positions[-1], min(2 * positions[-1] + 2, curve.last))
        first_missing = beyond.start + bisect_left(beyond, True, key=lambda at: np.isnan(value(at)))
        positions = sorted({*positions, first_missing - 1})
    values = np.array([value(position) for position in positions])
    if len(values) < 2 or not values.max() > 0:
        return None
    if _starts_high(values):  # that is a flaw of its shape, which must not hide its length
        positions = positions[1:]
        values = values[1:]
    end = declared_length(curve.scheduler)
    if end is None or end <= 0:
        has_an_end = any(declared_length(inner) for inner in with_inner([curve.scheduler]))  # as a warm-up wrapper has
        found = _by_shape(value, positions, values, fails_later=curve.failure != "", has_an_end=has_an_end)
        if found and has_an_end and found.then != "has only warmed up":
            return replace(found, declared=True)
        return found
    # The scheduler states its end, so only what the LR does there is left to find. A floor out of reach counts as 0.
    floor = value(max(end, curve.first)) if end <= positions[-1] else min(values[-1], 0.0)
    peak = float(values[np.array(positions) <= max(end, curve.first)].max())
    has_risen_to_the_end = value(curve.first) < floor and floor == peak
    if has_risen_to_the_end and value(min(end + 1, positions[-1])) > peak:
        return ScheduleEnd(end, "is still warming up", value(min(run_end, positions[-1])), peak, declared=True)
    well_past_the_end = min(end + end // 2 + 1, positions[-1])
    climbs = end < positions[-1] and value(well_past_the_end) > floor + _NEGLIGIBLE * (peak - floor)
    return ScheduleEnd(end, "climbs" if climbs else "stays", max(floor, 0.0), peak, declared=True)


def _starts_high(values: Any) -> bool:
    """Tell whether the first LR is the optimizer's own, and the warm-up begins only with the second."""
    return len(values) > 3 and bool(values[0] >= 2 * values[1] and values[1] < values[2] < values[3] <= values[0])


def _grid(first: int, run_end: int, last: int) -> list[int]:
    """Return the positions to sample: each of the first, a thousand over the run, and then at growing intervals."""
    far = min(last, max(run_end, 1) * 10**6)
    parts = [
        np.arange(first, first + 256),
        np.linspace(first, run_end, 1024),
        first + np.geomspace(1, max(2, far - first), 1024),
    ]
    return [int(position) for position in np.unique(np.concatenate(parts).astype(np.int64)) if position <= last]


def _by_shape(
    value: _Value, positions: list[int], values: Any, fails_later: bool, has_an_end: bool
) -> ScheduleEnd | None:
    """Return the end of the curve's first decay, or of its warm-up if it only rises.

    ``fails_later``: the scheduler raises past the grid. ``has_an_end``: a scheduler inside it declares a length.
    """
    falls = np.flatnonzero(np.diff(values) < 0)
    top = int(falls[0]) if len(falls) else len(values) - 1
    decay = _decay(value, positions, values, top, fails_later, has_an_end) if len(falls) else None
    rises_again = (np.diff(values[top:]) > 0).any()
    if decay or rises_again:
        return decay
    reached = locate_minimum(value, positions, int(np.argmax(values)), sign=-1)  # the first maximum
    is_ramp = reached < positions[-2] and _is_gradual(value, positions[0], reached)
    return ScheduleEnd(reached, "has only warmed up", value(reached), value(reached)) if is_ramp else None


def _decay(
    value: _Value, positions: list[int], values: Any, top: int, fails_later: bool, has_an_end: bool
) -> ScheduleEnd | None:
    """Return the end of the decay that starts at the grid's index ``top``, or None if it is no true end.

    The end is the first minimum. It is a true one if the LR gets there gradually, the floor is low, and enough of the
    fall is left at halfway. That rules out a step decay, a high plateau, and an exponential that merely flattens out.
    """
    changes = np.diff(values)
    peak = float(values[top])
    rises = np.flatnonzero(changes[top:] > 0)
    descent_stop = top + int(rises[0]) + 1 if len(rises) else len(values)
    descent = np.maximum(values[top:descent_stop], 0)
    end = locate_minimum(lambda position: max(value(position), 0), positions, top + int(np.argmin(descent)), sign=1)
    floor = max(value(end), 0.0)
    decay_start = locate_minimum(value, positions, top, sign=-1, last=True)
    left_at_halfway = (value((decay_start + end) // 2) - floor) / (peak - floor)
    least_left = _LEFT_AT_HALFWAY if floor else _LEFT_AT_HALFWAY_TO_ZERO
    is_an_end = left_at_halfway >= least_left and floor <= _HIGHEST_FLOOR * peak
    falls_past_the_grid = end >= positions[-2] and not fails_later
    if falls_past_the_grid or not is_an_end or not _is_gradual(value, decay_start, end):
        return None
    if value(end + 1) < 0 or value(end) < 0:
        return ScheduleEnd(end, "goes negative", floor, peak)
    if not len(rises):
        return ScheduleEnd(end, "stays", floor, peak)
    # The LR rises after the end. That is a cosine run past its length, unless it restarts or is a cycle by design.
    # A restart leaves the floor far more steeply than it came down, or waits there first.
    restarts = value(end + 1) - floor > 2 * (value(end - 2) - floor) or value(end + 1) == floor
    rose_as_long_as_it_fell = not has_an_end and decay_start - positions[0] > _RISE_OF_A_CYCLE * (end - positions[0])
    half = max(1, (end - decay_start) // 2)  # a cosine climbs as it fell; noise does not
    is_mirrored = value(end - half + 1) <= value(end + half) <= value(max(positions[0], end - half - 1))
    is_nearly_mirrored = abs(value(end + half) - value(end - half)) <= _MIRROR_TOLERANCE * (peak - floor)
    if (is_mirrored or is_nearly_mirrored) and not (restarts or rose_as_long_as_it_fell):
        return ScheduleEnd(end, "climbs", floor, peak)
    return None


def locate_minimum(value: _Value, positions: list[int], index: int, sign: int, last: bool = False) -> int:
    """Return the exact position of the first (or last) minimum near ``positions[index]``, or maximum if ``sign`` is -1.

    Each round samples a finer grid between the two neighbours of the best point so far.
    """
    while True:
        low = positions[max(index - 1, 0)]
        high = positions[min(index + 1, len(positions) - 1)]
        if high - low <= 2:
            return positions[index]
        positions = sorted({low + (high - low) * part // 32 for part in range(33)} | {positions[index]})
        values = np.array([sign * value(position) for position in positions])
        minima = np.flatnonzero(values == np.nanmin(values))
        index = int(minima[-1] if last else minima[0])


def _is_gradual(value: _Value, start: int, end: int) -> bool:
    """Tell whether the LR moves by a slope or a fine staircase, rather than the few drops of a step decay."""
    levels = {value(start + (end - start) * part // 32) for part in range(33)}
    if end - start < _GRADUAL_LEVELS:  # too short to have that many different LRs, so each step must change the LR
        return end - start >= 2 and len(levels) == end - start + 1
    return len(levels) >= _GRADUAL_LEVELS
