"""Compares a run's LRs with the curve that the user intended, and finds in what way they differ.

Each way points to another mistake:

- ``shift_to``: the same curve, one update off. One side counts updates from 1, or reads the LR after the step.
- ``scale_of``: the same shape, higher or lower. The base LR is not the intended one.
- ``speed_of``: the same shape, squeezed or stretched in time, so the schedule has the wrong length. At speed 2, update
  100 has the LR that was meant for update 200, as when the length is divided by a world size of 2 once too often.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from lightning_steptime.record.digest import Floats

Intended = Callable[[Floats], Floats]
"""A function from whole update indices to LRs. It may give NaN where it has no LR."""

_FLOAT_NOISE = 1e-9  # of the highest LR; it lets an LR of almost 0 match an intended 0
_LEAST_SCALE_TOLERANCE = 1e-3  # relative to each LR
_VISIBLE_DIFFERENCE = 0.02  # a message should show two LRs that a reader can tell apart
_NEAR_THE_BEST = 0.25  # a round speed within 25% of the best fit is tried before the best fit itself
_RIVAL_FACTOR = 1.9  # if a speed this many times higher or lower fits too, the points do not show the speed
_FIT_TOLERANCE = 0.002  # of the highest LR
_NEAR_SPEED_1 = 0.1
_LEEWAY_SAMPLES = 7
_SEARCH_POINTS = 48
_FASTEST = 50_000  # the search covers the speeds from 1 / _FASTEST to _FASTEST
_COARSE_SPEEDS = 401
_FINE_SPEEDS = 21
_SEARCH_ROUNDS = 4


@dataclass(frozen=True)
class LRPoints:
    """The LRs that a run has at some updates, in ascending order of update.

    The two errors say how far each LR may be off its true value, for example because a log has rounded it.
    """

    updates: Floats
    lrs: Floats
    relative_error: float = 1e-6
    absolute_error: float = 0.0

    def __str__(self) -> str:
        if len(self.lrs) == 1:
            return f"one point, at step {self.updates[0]:,.0f}"
        return f"{len(self.lrs):,} points, at steps {self.updates[0]:,.0f} to {self.updates[-1]:,.0f}"

    def differ_from(self, expected: Floats) -> "np.typing.NDArray[np.bool_]":
        """Tell for each point whether it is off ``expected`` by more than the errors allow. NaN always differs."""
        noise = _FLOAT_NOISE * np.abs(self.lrs).max()
        tolerance = self.relative_error * np.abs(expected) + self.absolute_error + noise
        return np.asarray(~(np.abs(self.lrs - expected) <= tolerance))

    def shift_to(self, intended: Intended) -> int | None:
        """Return 0 for the same curve, 1 if the points are one update ahead of it, -1 if behind, and otherwise None."""
        for shift in (0, 1, -1):
            expected = intended(np.maximum(self.updates + shift, 0))
            if not self.differ_from(expected).any():
                return shift
        return None

    def first_difference(self, intended: Intended) -> tuple[int, float, float]:
        """Return the first update that differs, its LR and the intended one, preferring a gap of 2% or more."""
        expected = intended(self.updates)
        differs = self.differ_from(expected)
        differs_visibly = differs & ~np.isclose(self.lrs, expected, rtol=_VISIBLE_DIFFERENCE, atol=0)
        index = int(np.argmax(differs_visibly if differs_visibly.any() else differs))
        return int(self.updates[index]), float(self.lrs[index]), float(expected[index])

    def scale_of(self, intended: Intended) -> float | None:
        """Return the factor that turns the intended LRs into these, or None if no single factor does."""
        for shift in (0, 1, -1):
            expected = intended(np.maximum(self.updates + shift, 0))
            scale = float(self.lrs @ expected / (expected @ expected)) if expected.any() else 0.0  # least squares
            tolerance = max(_LEAST_SCALE_TOLERANCE, 2 * self.relative_error)
            if scale > 0 and np.allclose(self.lrs, scale * expected, rtol=tolerance, atol=self.absolute_error):
                return scale
        return None

    def speed_of(self, intended: Intended, likely: Sequence[float] = ()) -> float | None:
        """Return how many times faster the points run through the intended curve, or None if no one speed fits.

        A mistake gives a round speed, such as 8 or 1/8, where a numeric fit gives 7.96. So the first of these that fits
        is returned: a ``likely`` speed (such as the world size) or its inverse, the nearest whole number or its
        inverse, the best fit to three digits, and the best fit itself.
        """
        if len(self.updates) < 2:
            return None
        best = self._closest_speed(intended)
        whole = max(1, round(max(best, 1 / best)))
        round_speeds = [*likely, *(1 / speed for speed in likely), whole if best > 1 else 1 / whole]
        close_to_best = [speed for speed in round_speeds if abs(speed / best - 1) < _NEAR_THE_BEST]
        for speed in [*close_to_best, float(f"{best:.3g}"), best]:
            if self._fits(intended, speed):
                # A flat stretch of the curve, for one, fits at very different speeds.
                ambiguous = self._fits(intended, speed * _RIVAL_FACTOR) or self._fits(intended, speed / _RIVAL_FACTOR)
                return None if ambiguous else float(speed)
        return None

    def _closest_speed(self, intended: Intended) -> float:
        """Return the speed with the least sum of absolute errors on a sample of the points, however bad that fit is.

        The first round tries a coarse grid of speeds. Each later one tries a finer grid between the best's neighbours.
        """
        last = len(self.updates) - 1
        evenly_spread = np.linspace(0, last, _SEARCH_POINTS)
        near_the_start = np.geomspace(1, last, _SEARCH_POINTS // 2)  # where a warm-up is
        sample = np.unique(np.concatenate([evenly_spread, near_the_start]).astype(int))
        speeds = np.geomspace(1 / _FASTEST, _FASTEST, _COARSE_SPEEDS)
        for _ in range(_SEARCH_ROUNDS):
            intended_updates = np.rint(np.outer(speeds, self.updates[sample]))  # a row for each speed
            expected = intended(intended_updates.ravel()).reshape(len(speeds), -1)
            errors = np.nan_to_num(np.abs(expected - self.lrs[sample]), nan=self.lrs.max())  # no LR is a large error
            best = int(np.argmin(errors.sum(axis=1)))
            result = float(speeds[best])
            speeds = np.geomspace(speeds[max(best - 1, 0)], speeds[min(best + 1, len(speeds) - 1)], _FINE_SPEEDS)
        return result

    def _fits(self, intended: Intended, speed: float) -> bool:
        """Tell whether each point's LR lies within the range of the intended LRs around update ``speed * update``.

        An exact match would be too strict: a schedule of another length rounds its warm-up to whole steps, which can
        move the curve by a step. The leeway for that is counted in updates of the intended curve.
        """
        # One step of the points covers ``speed`` intended updates. Allow the longer of the two steps, and one update
        # more. Near speed 1 the two steps are alike, and a single update is allowed.
        longer_step = max(speed, 1)
        leeway = 1.0 if abs(speed - 1) < _NEAR_SPEED_1 else longer_step + 1
        offsets = leeway * np.linspace(-1, 1, _LEEWAY_SAMPLES)
        nearby = np.array([intended(np.maximum(np.rint(speed * self.updates + offset), 0)) for offset in offsets])
        lowest = np.fmin.reduce(nearby)  # for each point; fmin and fmax ignore NaN
        highest = np.fmax.reduce(nearby)
        margin = (_FIT_TOLERANCE + self.relative_error) * np.abs(self.lrs).max() + self.absolute_error
        inside = (self.lrs >= lowest - margin) & (self.lrs <= highest + margin)
        return bool(inside.all())


def describe_speed(speed: float) -> str:
    return f"{speed:.3g} times as fast" if speed >= 1 else f"{1 / speed:.3g} times slower"
