"""Where a schedule means to end: by its attributes where they say, and otherwise by the shape of its curve."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal

import numpy as np
from torch.optim import lr_scheduler

from lightning_steptime.schedule.replay import Curve, is_timm

_Value = Callable[[int], float]


@dataclass(frozen=True)
class Horizon:
    position: int
    then: Literal["stays", "climbs", "goes negative", "has only warmed up"]
    floor: float
    peak: float
    declared: bool = False


def is_periodic(scheduler: Any) -> bool:
    if isinstance(scheduler, lr_scheduler.SequentialLR):
        return is_periodic(scheduler._schedulers[-1])
    if isinstance(scheduler, lr_scheduler.ChainedScheduler):
        return any(map(is_periodic, scheduler._schedulers))
    periodic = isinstance(scheduler, lr_scheduler.CosineAnnealingWarmRestarts | lr_scheduler.CyclicLR)
    return periodic or (is_timm(scheduler) and getattr(scheduler, "cycle_limit", 1) != 1)


def declared_end(scheduler: Any) -> int | None:
    """It is -1 for a schedule that was sized by the estimate for a loader without a length."""
    end: Any = None
    if isinstance(scheduler, lr_scheduler.SequentialLR):
        last = declared_end(scheduler._schedulers[-1])
        end = last and last + [0, *scheduler._milestones][-1]
    elif isinstance(scheduler, lr_scheduler.ChainedScheduler):
        end = next(filter(None, map(declared_end, scheduler._schedulers)), None)
    elif isinstance(scheduler, lr_scheduler.OneCycleLR):
        end = scheduler.total_steps
    elif isinstance(scheduler, lr_scheduler.CosineAnnealingLR):
        end = scheduler.T_max
    elif isinstance(scheduler, lr_scheduler.PolynomialLR):
        end = scheduler.total_iters
    elif isinstance(scheduler, lr_scheduler.LambdaLR):  # transformers
        end = getattr(scheduler.lr_lambdas[0], "keywords", {}).get("num_training_steps")
    elif is_timm(scheduler) and hasattr(scheduler, "get_cycle_length"):
        end = scheduler.get_cycle_length()
    return int(end) if end is not None and abs(end) < 1e15 else None


def find_horizon(curve: Curve, group: int, run_end: int) -> Horizon | None:
    """None for a schedule that has no end: a constant, a step decay, an exponential, a cycle."""
    if is_periodic(curve.scheduler):
        return None

    @cache
    def value(position: int) -> float:
        lrs = curve.at(position)
        return lrs[group] if lrs else np.nan

    positions = [position for position in _grid(curve.first, run_end, curve.last) if np.isfinite(value(position))]
    if positions and curve.failure:  # a table or a formula that gives out: find its very last position
        rest = range(positions[-1], min(2 * positions[-1] + 2, curve.last))
        positions = sorted({*positions, rest.start + bisect_left(rest, True, key=lambda at: np.isnan(value(at))) - 1})
    values = np.array([value(position) for position in positions])
    if len(values) < 2 or not values.max() > 0:
        return None
    end = declared_end(curve.scheduler)
    if end is None or end <= 0:
        return _by_shape(value, positions, values, curve.failure != "")
    floor = value(min(max(end, curve.first), positions[-1]))
    peak = float(values[np.array(positions) <= max(end, curve.first)].max())
    climbs = end < positions[-1] and value(min(end + end // 2 + 1, positions[-1])) > floor + 0.02 * (peak - floor)
    return Horizon(end, "climbs" if climbs else "stays", max(floor, 0.0), peak, declared=True)


def _grid(first: int, run_end: int, last: int) -> list[int]:
    """Every position at first, a thousand over the run, and then ever wider apart."""
    far = min(last, max(run_end, 1) * 10**6)
    parts = [
        np.arange(first, first + 256),
        np.linspace(first, run_end, 1024),
        first + np.geomspace(1, far - first, 1024),
    ]
    return [int(position) for position in np.unique(np.concatenate(parts).astype(np.int64)) if position <= last]


def _by_shape(value: _Value, positions: list[int], values: Any, gives_out: bool) -> Horizon | None:
    falls = np.flatnonzero(np.diff(values) < 0)
    top = int(falls[0]) if len(falls) else len(values) - 1
    decay = _decay(value, positions, values, top, gives_out) if len(falls) else None
    if decay or (np.diff(values[top:]) > 0).any():
        return decay
    reached = _zoom(value, positions, int(np.argmax(values)), sign=-1)
    is_ramp = reached < positions[-2] and _is_gradual(value, positions[0], reached)
    return Horizon(reached, "has only warmed up", value(reached), value(reached)) if is_ramp else None


def _decay(value: _Value, positions: list[int], values: Any, top: int, gives_out: bool) -> Horizon | None:
    changes, peak = np.diff(values), float(values[top])
    rises = np.flatnonzero(changes[top:] > 0)
    descent = np.maximum(values[top : top + int(rises[0]) + 1 if len(rises) else None], 0)
    end = _zoom(lambda position: max(value(position), 0), positions, top + int(np.argmin(descent)), sign=1)
    floor = max(value(end), 0.0)
    decay_start = _zoom(value, positions, top, sign=-1, last=True)
    left_at_halfway = (value((decay_start + end) // 2) - floor) / (peak - floor)
    # An exponential has all but reached its floor long before it touches it; and a high floor is a plateau, not an end.
    is_an_end = left_at_halfway >= (0.25 if floor else 0.001) and floor <= peak / 4
    if (end >= positions[-2] and not gives_out) or not is_an_end or not _is_gradual(value, decay_start, end):
        return None
    if value(end + 1) < 0 or value(end) < 0:
        return Horizon(end, "goes negative", floor, peak)
    if not len(rises):
        return Horizon(end, "stays", floor, peak)
    restarts = value(end + 1) - floor > 2 * (value(end - 2) - floor) or value(end + 1) == floor
    rose_as_long_as_it_fell = decay_start - positions[0] > 0.4 * (end - positions[0])
    return None if restarts or rose_as_long_as_it_fell else Horizon(end, "climbs", floor, peak)


def _zoom(value: _Value, positions: list[int], index: int, sign: int, last: bool = False) -> int:
    """The exact position of the first (or last) minimum of ``sign * value`` around one point of the grid."""
    while True:
        low, high = positions[max(index - 1, 0)], positions[min(index + 1, len(positions) - 1)]
        if high - low <= 2:
            return positions[index]
        positions = sorted({low + (high - low) * part // 32 for part in range(33)} | {positions[index]})
        values = np.array([sign * value(position) for position in positions])
        index = int(np.flatnonzero(values == np.nanmin(values))[-1 if last else 0])


def _is_gradual(value: _Value, start: int, end: int) -> bool:
    """A slope or a fine staircase, rather than the few drops of a step decay."""
    levels = {value(start + (end - start) * part // 32) for part in range(33)}
    if end - start < 8:  # too short for that
        return end - start >= 2 and len(levels) == end - start + 1
    return len(levels) >= 8
