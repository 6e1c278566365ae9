"""Describes how a quantity changes over a run, in a way that noise and single stalls do not disturb.

The rule for a run that gets slower (``drift.py``) asks whether a time has grown, what that has cost, and since when.
To answer, the steps are divided into up to 20 windows of equal size, and each window is reduced to one "level".

A median would be the wrong level: a loader with four workers may make only every fourth step wait, and a median hides
that wait. A plain mean would take one long stall for a trend. So a level is the mean after the highest values have
been capped. For a window of 20 steps that usually take 10 ms:

- if five steps take 50 ms, the cap is 50 ms, and the level is 20 ms;
- if one step takes 900 ms, the cap is 10 ms, and the level is 10 ms.
"""

from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from lightning_steptime.record.table import Floats

_MOST_WINDOWS = 20
_LEAST_STEPS_IN_A_WINDOW = 4
# In a long window, this cap keeps a delay that comes in every fourth step, and removes one in under a seventh of them.
_CAP_QUANTILE = 0.85
_CAP_FACTOR_FOR_COSTS = 2  # slow steps do cost time, so the tight cap of the levels would understate a cost


class Trend:
    """The course of one quantity over the steps of a run, such as the seconds of the backward pass.

    ``values`` has one number for each sampled step, in order. It needs at least 8 numbers, which make two windows.
    """

    def __init__(self, values: Floats) -> None:
        self.values = values
        windows = min(_MOST_WINDOWS, len(values) // _LEAST_STEPS_IN_A_WINDOW)
        self._window_size = len(values) // windows
        self._window_starts = np.linspace(0, len(values) - self._window_size, windows).astype(int)
        # Only the outer windows are read here. The others are read on demand, for a quantity that has grown.
        outer_windows = self._sorted_windows(self._window_starts[[0, 1, -2, -1]])
        first, second, second_last, last = _capped_means(outer_windows, cap_factor=1).tolist()
        self.early: float = (first + second) / 2
        self.late: float = min(second_last, last)  # the lower one, so that a rise counts only if both windows have it

    def _sorted_windows(self, starts: NDArray[np.int_]) -> Floats:
        """Return one row for each of these windows, with the window's values in ascending order."""
        return np.sort([self.values[start : start + self._window_size] for start in starts.tolist()])

    @cached_property
    def _windows(self) -> Floats:
        return self._sorted_windows(self._window_starts)

    @cached_property
    def levels(self) -> Floats:
        return _capped_means(self._windows, cap_factor=1)

    @property
    def growth(self) -> float:
        """The factor from ``early`` to ``late``. It is infinite for a rise from 0, and 1 if both levels are 0."""
        if self.early:
            return self.late / self.early
        return np.inf if self.late else 1.0

    def mean_excess(self) -> float:
        """Return by how much an average step exceeds the value at which the run started.

        For a steady rise from 10 ms to 30 ms, that is about 10 ms. A window below the starting value counts as 0.
        """
        start = self._starting_value()
        window_means = _capped_means(self._windows, _CAP_FACTOR_FOR_COSTS)
        return float(np.maximum(window_means - start, 0).mean())

    def _starting_value(self) -> float:
        """Estimate the value just before the first step. The estimate lies between 0 and ``early``.

        ``early`` itself is too high under a steady rise, since the rise goes on during the first two windows. So this
        takes the mean of the very first steps, and follows the initial slope back from there.
        """
        first_steps = self.values[: max(_LEAST_STEPS_IN_A_WINDOW, len(self.values) // 40)]  # 2.5% of a long run
        rise_per_window = max(0.0, self.levels[1] - self.levels[0])
        rise_per_step = rise_per_window * len(self.levels) / len(self.values)
        steps_back = (len(first_steps) + 1) / 2  # from the middle of those steps to one step before the first
        extrapolated = first_steps.mean() - rise_per_step * steps_back
        return float(max(0.0, min(self.early, extrapolated)))

    def onset(self) -> int:
        """Return the index in ``values`` at which the rise began, or 0 if the run was never fast.

        The windows give the rough place: the rise began before the end of the first window that is halfway up.
        Single steps then give the exact place. A step is fast if it has at most a tenth of the rise. One fast step may
        be noise, so the search is for the last stretch of steps in which most are fast. With stretches of three::

            fast fast fast fast slow slow slow fast slow slow
                      [------------]      the last such stretch; the onset is the step after its middle
        """
        rise = self.late - self.early
        windows_until_halfway = int(np.argmax(self.levels > self.early + rise / 2)) + 1
        searched = self.values[: len(self.values) * windows_until_halfway // len(self.levels)]
        is_fast = searched <= self.early + rise / 10
        width = max(3, len(self.values) // 100) | 1  # a stretch's steps, made odd so that there is always a majority
        fast_before_step = np.concatenate([[0], np.cumsum(is_fast)])
        fast_in_stretch = fast_before_step[width:] - fast_before_step[:-width]  # by the stretch's first step
        starts_of_fast_stretches = np.flatnonzero(fast_in_stretch > width // 2)
        if not len(starts_of_fast_stretches):
            return 0
        middle = int(starts_of_fast_stretches[-1]) + width // 2
        return middle + 1


def _capped_means(windows: Floats, cap_factor: float) -> Floats:
    """Return the mean of each sorted window, with its values capped at ``cap_factor`` times its ``_CAP_QUANTILE``."""
    quantile_column = int(_CAP_QUANTILE * (windows.shape[1] - 1))
    caps = cap_factor * windows[:, quantile_column, None]
    return np.minimum(windows, caps).mean(axis=1)  # type: ignore[no-any-return]
