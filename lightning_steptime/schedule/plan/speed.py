"""Compares LR points with an intended curve: they are the same, the same at another speed, or something else.

A speed of 2 means that the points run through the intended curve in half as many updates.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from lightning_steptime.record.digest import Floats

Intended = Callable[[Floats], Floats]
"""A function from whole update indices to LRs."""

_SEARCH_POINTS = 48
_FASTEST = 50_000
_PLAIN_DIFFERENCE = 0.02  # a message should show LRs that a reader can tell apart
_NEAR_THE_BEST = 0.25  # a round speed this near to the best fit is tried first
_RIVAL_FACTOR = 1.9  # if a speed this far off fits too, the points do not show the speed
_FIT_TOLERANCE = 0.002  # of the highest LR
# The search tries a coarse grid of speeds, and then finer ones around the best.
_COARSE_SPEEDS = 401
_FINE_SPEEDS = 21
_SEARCH_ROUNDS = 4


@dataclass(frozen=True)
class LRPoints:
    """Holds the LRs at some updates, and how exactly they are known."""

    updates: Floats
    lrs: Floats
    relative_error: float = 1e-6
    absolute_error: float = 0.0

    def __str__(self) -> str:
        if len(self.lrs) == 1:
            return f"one point, at step {self.updates[0]:,.0f}"
        return f"{len(self.lrs):,} points, at steps {self.updates[0]:,.0f} to {self.updates[-1]:,.0f}"

    def differ_from(self, expected: Floats) -> "np.typing.NDArray[np.bool_]":
        tolerance = self.relative_error * np.abs(expected) + self.absolute_error + 1e-9 * np.abs(self.lrs).max()
        return np.asarray(~(np.abs(self.lrs - expected) <= tolerance))

    def shift_to(self, intended: Intended) -> int | None:
        """Return 0 for the same curve, 1 or -1 for an axis that is off by one, and None for another curve."""
        for shift in (0, 1, -1):
            expected = intended(np.maximum(self.updates + shift, 0))
            if not self.differ_from(expected).any():
                return shift
        return None

    def first_difference(self, intended: Intended) -> tuple[int, float, float]:
        """Return the first update that differs, its LR and the intended one, preferring a gap of 2% or more."""
        expected = intended(self.updates)
        differs = self.differ_from(expected)
        plain = differs & ~np.isclose(self.lrs, expected, rtol=_PLAIN_DIFFERENCE, atol=0)
        index = int(np.argmax(plain if plain.any() else differs))
        return int(self.updates[index]), float(self.lrs[index]), float(expected[index])

    def scale_of(self, intended: Intended) -> float | None:
        """Return the factor by which the points are the intended curve made higher or lower, if they are."""
        for shift in (0, 1, -1):
            expected = intended(np.maximum(self.updates + shift, 0))
            scale = float(self.lrs @ expected / (expected @ expected)) if expected.any() else 0.0  # least squares
            tolerance = max(1e-3, 2 * self.relative_error)
            if scale > 0 and np.allclose(self.lrs, scale * expected, rtol=tolerance, atol=self.absolute_error):
                return scale
        return None

    def speed_of(self, intended: Intended, likely: Sequence[float] = ()) -> float | None:
        """Return how many times faster the points run through the intended curve, if one such speed stands out.

        The ``likely`` speeds, such as the world size, and their inverses are preferred.
        """
        if len(self.updates) < 2:
            return None
        best = self._closest_speed(intended)
        whole = max(1, round(max(best, 1 / best)))
        round_speeds = [*likely, *(1 / speed for speed in likely), whole if best > 1 else 1 / whole]
        close_to_best = [speed for speed in round_speeds if abs(speed / best - 1) < _NEAR_THE_BEST]
        for speed in [*close_to_best, float(f"{best:.3g}"), best]:
            if self._fits(intended, speed):
                ambiguous = self._fits(intended, speed * _RIVAL_FACTOR) or self._fits(intended, speed / _RIVAL_FACTOR)
                return None if ambiguous else float(speed)
        return None

    def _closest_speed(self, intended: Intended) -> float:
        last = len(self.updates) - 1
        spread = np.concatenate([np.linspace(0, last, _SEARCH_POINTS), np.geomspace(1, last, _SEARCH_POINTS // 2)])
        chosen = np.unique(spread.astype(int))
        speeds = np.geomspace(1 / _FASTEST, _FASTEST, _COARSE_SPEEDS)
        for _ in range(_SEARCH_ROUNDS):
            expected = intended(np.rint(np.outer(speeds, self.updates[chosen])).ravel()).reshape(len(speeds), -1)
            errors = np.nan_to_num(np.abs(expected - self.lrs[chosen]), nan=self.lrs.max())
            best = int(np.argmin(errors.sum(axis=1)))
            result = float(speeds[best])
            speeds = np.geomspace(speeds[max(best - 1, 0)], speeds[min(best + 1, len(speeds) - 1)], _FINE_SPEEDS)
        return result

    def _fits(self, intended: Intended, speed: float) -> bool:
        """Tell whether the points follow the curve at this speed, each with a step of leeway for rounded warm-ups."""
        leeway = 1.0 if abs(speed - 1) < 0.1 else max(speed, 1) + 1
        nearby = np.array(
            [intended(np.maximum(np.rint(speed * self.updates + leeway * part), 0)) for part in np.linspace(-1, 1, 7)]
        )
        margin = (_FIT_TOLERANCE + self.relative_error) * np.abs(self.lrs).max() + self.absolute_error
        inside = (self.lrs >= np.fmin.reduce(nearby) - margin) & (self.lrs <= np.fmax.reduce(nearby) + margin)
        return bool(inside.all())


def describe_speed(speed: float) -> str:
    return f"{speed:.3g} times as fast" if speed >= 1 else f"{1 / speed:.3g} times slower"
