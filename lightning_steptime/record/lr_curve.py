"""A learning rate's curve over the updates, in bounded memory.

It lets a run of any length be drawn, and judged by its shape, without keeping every update's LR.
A curve is stored as levels. A level is a stretch of consecutive optimizer updates with the same LR, so a constant LR is
one level, and a cosine decay has one for each update.
"""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lightning_steptime.record.table import Floats

SPARKLINE_POINTS = 16
_FIRST_LEVELS = 128  # all of these are kept
_SPREAD_LEVELS = 128  # at most this many more are kept at even spacing
# A jump is a large and sudden change of the LR. The levels around it are kept, since the checks of a shape look there.
_AROUND_A_JUMP = 4  # levels on each side
_MAX_JUMPS = 48
_LARGE_CHANGE = 0.05  # of the LR
_SUDDEN_FACTOR = 3  # times the change before it


@dataclass(frozen=True)
class LRCurve:
    """A curve as a series of levels. Each begins at an update, and holds its LR until the next."""

    starts: tuple[int, ...]
    lrs: tuple[float, ...]
    follows: tuple[bool, ...]
    """For each level, whether it directly follows the previous one here, with no level left out between them."""
    end: int
    """The index after the last update."""
    resolution: int = 1
    """The number of updates between two points, for a curve read from a log."""

    @classmethod
    def of(cls, updates: Floats, lrs: Floats, follows: Floats | None = None, end: int | None = None) -> "LRCurve":
        """Return the curve through the points (``updates``, ``lrs``).

        Without ``follows`` the points come from a logger. Their median spacing is then the resolution, and a point
        directly follows the previous one unless the gap is over twice that.
        """
        changes = np.flatnonzero(np.append(True, lrs[1:] != lrs[:-1]))
        resolution = 1
        if follows is None:
            gaps = np.diff(updates, prepend=updates[0])
            resolution = max(1, int(np.median(gaps[1:]))) if len(gaps) > 1 else 1
            follows = gaps <= 2 * resolution  # type: ignore[assignment]
        starts = tuple(updates[changes].astype(int).tolist())
        adjacent = tuple(np.asarray(follows, bool)[changes].tolist())
        return cls(starts, tuple(lrs[changes].tolist()), adjacent, end or int(updates[-1]) + 1, resolution)

    def summary(self) -> dict[str, Any]:
        """Return the first, the highest and the last LR. One that is not finite is None, which JSON can hold."""
        peak = int(np.argmax(np.nan_to_num(self.lrs, nan=-np.inf)))
        first, highest, final = (lr if np.isfinite(lr) else None for lr in (self.lrs[0], self.lrs[peak], self.lrs[-1]))
        return {"first": first, "peak": highest, "peak_update": self.starts[peak], "final": final}

    def outline(self) -> list[float]:
        """Return a few evenly spread LRs for a sparkline, as shares of the peak."""
        lrs = np.nan_to_num(self.lrs, nan=0, posinf=0, neginf=0)
        updates = np.linspace(self.starts[0], self.end - 1, min(SPARKLINE_POINTS, self.end - self.starts[0]))
        levels = np.searchsorted(self.starts, updates, side="right") - 1
        if len(levels) > 2 and (peak := int(lrs.argmax())) not in levels:
            # The points have missed the peak, so it replaces the nearest one, other than the first and the last.
            nearest = 1 + np.abs(updates[1:-1] - self.starts[peak]).argmin()
            levels[nearest] = peak
        return [round(share, 2) for share in (lrs[levels] / (lrs.max() or 1)).tolist()]


def distinct(curves: Mapping[str, LRCurve]) -> dict[LRCurve, list[str]]:
    """Return each different curve, with the names of the parameter groups that share it."""
    names: dict[LRCurve, list[str]] = {}
    for name, curve in curves.items():
        names.setdefault(curve, []).append(name)
    return names


def described(curves: Mapping[str, LRCurve]) -> list[dict[str, Any]]:
    """Return the different curves as plain data, in the form that a record has."""
    return [
        {"names": names, **curve.summary(), "outline": curve.outline()} for curve, names in distinct(curves).items()
    ]


def by_name(curves: Sequence[Mapping[str, Any]]) -> dict[str, dict[str, Any]]:
    """Return a report's ``learning_rates``, from what ``described`` gave."""
    keys = ("first", "peak", "peak_update", "final")
    return {name: {key: curve[key] for key in keys} for curve in curves for name in curve["names"]}


class CurveRecorder:
    """Collects one LR curve as training goes, and keeps a bounded selection of its levels.

    It keeps the first and the latest levels, the peak, those around jumps, and an even spread of the others.
    Call ``add`` with the updates in order, and ``curve`` at any time once ``has_levels`` is true.
    """

    def __init__(self) -> None:
        self._jumps: set[int] = set()  # the numbers of the levels that begin with a jump
        self._count = 0  # of all levels so far, which are numbered from 0
        # Both map a level's number to (its first update, its LR).
        self._kept: dict[int, tuple[int, float]] = {}  # permanently: the first levels, and those around jumps
        self._spread: dict[int, tuple[int, float]] = {}  # thinned out as the run grows
        self._stride = 1
        self._recent = np.empty((2, 0))  # the latest levels: a row of starts, and a row of LRs
        self._peak = (0, (0, -np.inf))  # an item as in ``_kept``

    def add(self, updates: Floats, lrs: Floats) -> None:
        """Add the next updates' indices and LRs. The caller may leave out an update that did not change the LR."""
        before = np.append(self._recent[1, -1:] if self._count else np.inf, lrs[:-1])
        is_new = (lrs != before) & ~(np.isnan(lrs) & np.isnan(before))
        is_new[0] |= not self._count  # the very first update always begins a level
        if not is_new.any():
            return
        # Put the latest known levels before the new ones, so that a jump near the boundary has both of its sides.
        first = self._count - self._recent.shape[1]  # the number of the level at index 0 of the arrays below
        both = np.concatenate([self._recent, [updates[is_new], lrs[is_new]]], axis=1)
        starts, levels = both
        self._count = first + len(levels)
        self._recent = both[:, -2 * _AROUND_A_JUMP :]

        def numbered(indices: Any) -> dict[int, tuple[int, float]]:
            return {first + index: (int(starts[index]), float(levels[index])) for index in indices}

        self._kept |= numbered(range(min(len(levels), _FIRST_LEVELS - first)))
        for jump in _jumps_in(levels)[:_MAX_JUMPS]:
            # A jump from the previous call can be found again, now with more of the levels after it.
            if len(self._jumps) < _MAX_JUMPS or first + jump in self._jumps:
                self._jumps.add(first + jump)
                self._kept |= numbered(range(max(0, jump - _AROUND_A_JUMP), min(len(levels), jump + _AROUND_A_JUMP)))
        _number, (_start, peak_lr) = self._peak
        if (comparable := np.nan_to_num(levels, nan=-np.inf)).max() > peak_lr:
            [self._peak] = numbered([int(comparable.argmax())]).items()
        # The spread is the levels whose number is a multiple of the stride, a power of two that grows with the count.
        self._stride = max(self._stride, 1 << (self._count // _SPREAD_LEVELS).bit_length())
        self._spread |= numbered(range(-first % self._stride, len(levels), self._stride))
        self._spread = {number: level for number, level in self._spread.items() if number % self._stride == 0}

    def copy(self) -> "CurveRecorder":
        """Return a recorder with the same curve so far, which can go on differently."""
        other = CurveRecorder()
        vars(other).update({name: copy.copy(value) for name, value in vars(self).items()})
        return other

    @property
    def has_levels(self) -> bool:
        return self._count > 0

    def curve(self, end: int) -> LRCurve:
        """Return the curve through all kept levels. ``end`` is the index after the last update."""
        first = self._count - self._recent.shape[1]
        recent = {first + place: (int(start), lr) for place, (start, lr) in enumerate(self._recent.T.tolist())}
        levels = dict([self._peak]) | self._spread | self._kept | recent
        numbers = sorted(levels)
        starts, lrs = zip(*map(levels.__getitem__, numbers), strict=True)
        return LRCurve(starts, lrs, tuple(number - 1 in levels for number in numbers), end)


def _jumps_in(levels: Floats) -> list[int]:
    """Return the indices of the levels that differ much from the one before, and break its trend."""
    with np.errstate(all="ignore"):
        changes = np.diff(levels)
        is_large = np.abs(changes) >= _LARGE_CHANGE * np.maximum(levels[1:], levels[:-1])
        reverses = changes[1:] * changes[:-1] < 0
        is_sudden = reverses | (np.abs(changes[1:]) > _SUDDEN_FACTOR * np.abs(changes[:-1]))
    return list(map(int, np.flatnonzero(is_large[1:] & is_sudden) + 2))  # is_sudden begins at the third level
