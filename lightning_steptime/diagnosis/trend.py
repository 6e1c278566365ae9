"""Describes how a quantity changes over a run, in a way that noise and single stalls do not disturb.

The rule for a run that gets slower uses it to tell whether a time has grown, by how much, and since when.
"""

from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from lightning_steptime.record.table import Floats

_WINDOWS = 20
_LEAST_STEPS_IN_A_WINDOW = 4
_CAP_QUANTILE = 0.85  # keeps a wait in every fourth step, and cuts off one that is rarer than every seventh


class Trend:
    """The course of one quantity, such as a phase's seconds, over the sampled steps, divided into windows.

    A window's level is its mean, since a median hides every fourth step's wait. The values are capped first, so that
    a stall is not a trend. ``early`` is the mean level of the first two windows. ``late`` is the lower level of the
    last two, so that a rise counts only if both have it.
    """

    def __init__(self, values: Floats) -> None:
        self.values = values
        count = min(_WINDOWS, len(values) // _LEAST_STEPS_IN_A_WINDOW)
        self._size = len(values) // count
        self._starts = np.linspace(0, len(values) - self._size, count).astype(int)
        ends = _capped_means(self._sorted_windows(self._starts[[0, 1, -2, -1]]), 1).tolist()
        self.early: float = (ends[0] + ends[1]) / 2
        self.late: float = min(ends[2:])

    def _sorted_windows(self, starts: NDArray[np.int_]) -> Floats:
        return np.sort([self.values[start : start + self._size] for start in starts.tolist()])

    @cached_property
    def _windows(self) -> Floats:
        return self._sorted_windows(self._starts)

    @cached_property
    def levels(self) -> Floats:
        return _capped_means(self._windows, 1)

    @property
    def growth(self) -> float:
        if self.early:
            return self.late / self.early
        return np.inf if self.late else 1.0

    def mean_excess(self) -> float:
        """Return by how much an average step exceeds the value at which the run started.

        Under a steady rise ``early`` is already above that value. So the start is estimated from the very first steps,
        by following the initial slope back from their mean.
        """
        first = self.values[: max(_LEAST_STEPS_IN_A_WINDOW, len(self.values) // 40)]
        rise_per_step = max(0.0, self.levels[1] - self.levels[0]) * len(self.levels) / len(self.values)
        start = min(self.early, first.mean() - rise_per_step * (len(first) + 1) / 2)
        means = _capped_means(self._windows, 2)  # a looser cap than that of ``levels``, which would understate the cost
        return float(np.maximum(means - max(0.0, start), 0).mean())

    def onset(self) -> int:
        """Return the position at which the rise began.

        That is just after the middle of the last fast stretch before the levels are halfway up. A step is fast if it
        has less than a tenth of the rise, and a stretch is fast if most of its steps are.
        """
        rise = self.late - self.early
        halfway = int(np.argmax(self.levels > self.early + rise / 2)) + 1
        before = self.values[: len(self.values) * halfway // len(self.levels)]
        width = max(3, len(self.values) // 100) | 1  # of a stretch; odd, so that it has a majority
        fast_so_far = np.concatenate([[0], np.cumsum(before <= self.early + rise / 10)])
        fast_in_stretch = fast_so_far[width:] - fast_so_far[:-width]
        fast_starts = np.flatnonzero(fast_in_stretch > width // 2)
        return int(fast_starts[-1]) + width // 2 + 1 if len(fast_starts) else 0


def _capped_means(windows: Floats, factor: float) -> Floats:
    """Return the mean of each sorted window, with its values capped at ``factor`` times a high quantile."""
    position = int(_CAP_QUANTILE * (windows.shape[1] - 1))
    caps = factor * windows[:, position, None]
    return np.minimum(windows, caps).mean(axis=1)  # type: ignore[no-any-return]
