"""Averages rows (the timings of single steps) into points (the metrics that a logger gets in one write).

A window is the steps between two points. A point's x is its value on the logger's step axis. A bucket is a phase that
time is charged to, such as ``data``. Durations are in microseconds, and a value that a row lacks is NaN.

Columns come in families, by prefix. ``SECTION`` is the time in a block that the user has named, and ``METRIC`` that in
a torchmetrics metric. Only a run timed on a GPU has ``HOST`` (a bucket's time by the CPU's clock), ``IDLE`` (the GPU's
idle time in a bucket) and ``QUEUED`` (kernels were queued in that bucket after all, so it does not count as idle).
"""

from collections import defaultdict
from collections.abc import Callable, Container, Iterator
from functools import lru_cache

import numpy as np

from lightning_steptime.measure.logs.time_left import TimeLeft
from lightning_steptime.measure.logs.writer import Point
from lightning_steptime.record.buckets import (
    BUCKETS,
    HOST,
    IDLE,
    LR,
    LR_EXPECTED,
    METRIC,
    MICROSECONDS,
    QUEUED,
    SECTION,
    STEP_BUCKETS,
    USERS_STEP,
    VALIDATION,
    Row,
    idle_by_bucket,
    metric_totals,
)
from lightning_steptime.record.table import Floats, Table

_PER_EPOCH = frozenset({*BUCKETS, *(VALIDATION + name for name in BUCKETS)})
_US_AT_PEAK_FLOPS = "at_peak"  # the column for how long a step's FLOPs would take at the GPU's peak rate


class _Columns:
    """The columns that points are made from, in a table with these names. Most are lists of (index, name)."""

    def __init__(self, names: tuple[str, ...]) -> None:
        def matching(exactly: Container[str] = (), prefixes: tuple[str, ...] = ()) -> list[tuple[int, str]]:
            return [(column, name) for column, name in enumerate(names) if name in exactly or name.startswith(prefixes)]

        self.step_buckets = [column for column, _ in matching(STEP_BUCKETS)]
        self.buckets = matching(BUCKETS)
        summed = (*STEP_BUCKETS, "samples", "tokens", _US_AT_PEAK_FLOPS)
        self.of_window = matching(summed, prefixes=(SECTION, METRIC, IDLE, HOST))
        self.of_epoch = matching(_PER_EPOCH, prefixes=(METRIC,))
        self.lrs = matching(prefixes=(LR, LR_EXPECTED))
        self.queued = [name for _, name in matching(prefixes=(QUEUED,))]
        self.samples = names.index("samples") if "samples" in names else None
        self.users_step = names.index(USERS_STEP) if USERS_STEP in names else None


_columns = lru_cache(maxsize=32)(_Columns)


class Points:
    """Turns rows into a point with the means of each window, and a point with the totals of each epoch.

    ``LoggedPoints`` calls ``add`` with the rows in order, and ``close_window`` at the end. Both are generators, and
    work only when iterated. ``LoggedPoints`` also sets ``planned_steps`` and ``users_epoch_steps``.
    """

    def __init__(self, every_n_steps: int, replicas: int, may_log_now: Callable[[], bool] | None) -> None:
        """With ``every_n_steps=0`` the window is the whole epoch.

        ``may_log_now`` is false while a slow logger needs a pause, and the window then stays open. ``replicas`` is the
        number of ranks that read different data.
        """
        self._every = every_n_steps
        self._replicas = replicas
        self._may_log_now = may_log_now or (lambda: True)
        self._sums: Row = defaultdict(int)  # of the open window
        self._epoch: Row = defaultdict(int)  # the sums of the open epoch
        self._lrs: Row = {}
        self._queued: Row = {}  # the QUEUED columns seen so far in the run; only their names matter
        self._longest = 0.0  # the window's longest step
        self._buckets_seen: set[str] = set()  # a bucket seen once is in every later point, if only as 0
        self._time_left = TimeLeft()
        self.planned_steps: int | None = None
        """The count of steps at which a fit will end, if that is known."""
        self._last_step = -1
        self._last_epoch_step = -1
        self._users_step: int | None = None  # the last step's x, if the user set one with `self.log("step", x)`
        self.users_epoch_steps: dict[int, int] = {}
        """The x that the user gave an epoch's results, by the epoch's last step."""

    def add(self, rows: Table) -> Iterator[Point]:
        """Yield the points that these rows complete."""
        columns = _columns(rows.names)
        steps = rows.get("step")
        ends_epoch = rows.get("epoch_end") == 1
        ends = ends_epoch
        if self._every:
            ends_window = (steps + 1) % self._every == 0
            ends = ends_epoch | ends_window
        start = 0
        for end in np.flatnonzero(ends).tolist():
            self._add_up(columns, rows.values[:, start : end + 1], steps[start : end + 1])
            start = end + 1
            if not ends_epoch[end]:
                if self._may_log_now():
                    yield from self.close_window()
            elif self._last_step > self._last_epoch_step:  # an epoch without steps gets no point
                yield from self._close_epoch()
        if start < len(rows):
            self._add_up(columns, rows.values[:, start:], steps[start:])

    def _add_up(self, columns: _Columns, values: Floats, steps: Floats) -> None:
        """Add ``values[column, row]`` to the sums of the window and the epoch, and to the estimate of the time left."""
        is_present = ~np.isnan(values)
        filled = np.where(is_present, values, 0)
        totals = filled.sum(axis=1).tolist()
        counts = is_present.sum(axis=1).tolist()
        for column, name in columns.of_epoch:
            if counts[column]:
                self._epoch[name] += totals[column]
        self._queued |= dict.fromkeys(columns.queued, 1)
        is_step = ~np.isnan(steps)  # a row for time between steps has no step number
        for row in np.flatnonzero(~is_step).tolist():
            for column, name in columns.buckets:
                if filled[column, row]:
                    steps_before = int(is_step[:row].sum())
                    self._time_left.add_between(name, float(filled[column, row]), pending_steps=steps_before)
        if not (step_count := np.count_nonzero(is_step)):
            return
        if step_count < len(steps):  # the window's sums are of steps only
            steps = steps[is_step]
            filled = filled[:, is_step]
            is_present = is_present[:, is_step]
            totals = filled.sum(axis=1).tolist()
            counts = is_present.sum(axis=1).tolist()
        for column, name in columns.of_window:
            if counts[column]:
                self._sums[name] += totals[column]
        for column, name in columns.lrs:
            if counts[column]:
                self._lrs[name] = float(filled[column][is_present[column]][-1])  # the latest
        self._sums["steps"] += step_count
        steps_of_known_size = 0 if columns.samples is None else counts[columns.samples]
        self._sums["steps_of_unknown_size"] += step_count - steps_of_known_size
        lengths = filled[columns.step_buckets].sum(axis=0)
        self._longest = max(self._longest, float(lengths.max()))
        self._time_left.add_steps(int(step_count), float(lengths.sum()), first_microseconds=float(lengths[0]))
        self._last_step = int(steps[-1])
        has_users_step = columns.users_step is not None and is_present[columns.users_step, -1]
        self._users_step = int(filled[columns.users_step, -1]) if has_users_step else None

    @property
    def x(self) -> int:
        """The x at which Lightning logs the last step that was added."""
        return self._last_step if self._users_step is None else self._users_step

    def _close_epoch(self) -> Iterator[Point]:
        totals = {name: us for name, us in self._epoch.items() if name in _PER_EPOCH}
        totals |= {METRIC + name: us for name, us in metric_totals(self._epoch).items()}
        point = {f"steptime/epoch/{name}_s": us / MICROSECONDS for name, us in totals.items()}
        self._epoch.clear()
        self._last_epoch_step = self._last_step
        if not self._every:
            for _, means in self.close_window():
                point |= means
        x = self.users_epoch_steps.pop(self._last_step, self.x)
        if self._may_log_now():
            yield x, point

    def close_window(self) -> Iterator[Point]:
        """Yield the point for the steps since the last one, if there are any."""
        sums = self._sums
        steps = int(sums["steps"])
        if not steps:
            return
        self._buckets_seen.update(sums.keys() & STEP_BUCKETS)
        total = sum(sums[name] for name in self._buckets_seen)
        point = {"steptime/step_ms": total / steps / 1000, "steptime/step_max_ms": self._longest / 1000}
        totals = {name: sums[name] for name in STEP_BUCKETS if name in self._buckets_seen}
        totals |= {name: us for name, us in sums.items() if name.startswith(SECTION)}
        totals |= {METRIC + name: us for name, us in metric_totals(sums).items()}
        is_timed_on_gpu = HOST + "other" in sums  # every step has some time in the bucket `other`
        if is_timed_on_gpu:
            totals["device_idle"] = sum(idle_by_bucket(sums | self._queued).values())
        if 0 < sums.get(_US_AT_PEAK_FLOPS, 0) <= total:  # a model FLOPs utilization above 1 cannot be right
            point["steptime/mfu"] = sums[_US_AT_PEAK_FLOPS] / total
        point |= {f"steptime/{name}_ms": us / steps / 1000 for name, us in totals.items()}
        if total and not sums["steps_of_unknown_size"]:
            point["steptime/samples_per_s"] = sums["samples"] * self._replicas * MICROSECONDS / total
        if total and sums.get("tokens"):
            point["steptime/tokens_per_s"] = sums["tokens"] * self._replicas * MICROSECONDS / total
        if self.planned_steps:
            point["steptime/seconds_left"] = self._time_left.seconds(self.planned_steps)
        point |= self._lrs
        self._sums = defaultdict(int)
        self._lrs = {}
        self._longest = 0.0
        yield self.x, point


def with_stage_in_keys(stage: str, metrics: dict[str, float]) -> dict[str, float]:
    """Return the metrics under keys of their own, apart from the training curves."""
    return {f"steptime/{stage}/{key.removeprefix('steptime/')}": value for key, value in metrics.items()}
