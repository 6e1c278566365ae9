"""Writes points to loggers that may fail or be slow. A point is a step number with its metrics."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Protocol

from lightning_steptime.base.guard import Guard
from lightning_steptime.measure.logs.tensorboard import Board

Point = tuple[int, dict[str, float]]

# These bound the memory and the time that a failing logger costs.
_MAX_WAITING_POINTS = 256
_TRIES_FOR_A_POINT = 8
_FAILURES_BEFORE_SKIPPING = 3
_MAX_SKIPPED_WRITES = 32

# A write that takes this long goes over a network. Points are then spaced out, to take only this share of the run.
_SLOW_WRITE_NS = 20_000_000
_SHARE_FOR_SLOW_WRITES = 0.02
_REMEMBERED_WRITES = 3  # the quickest of these counts, so that one slow write changes nothing


class Logger(Protocol):
    """One destination for points."""

    name: str

    def write(self, step: int, metrics: dict[str, float]) -> None:
        """Take a point."""

    def flush(self) -> None:
        """Store the points that have been taken."""

    def board(self) -> Board | None:
        """Return the TensorBoard run that it writes to, if there is one."""


class PointWriter:
    """Writes points to every logger, keeps those that a logger refuses for later, and notices a slow one."""

    def __init__(self, loggers: Callable[[], Sequence[Logger]], guard: Guard, now: Callable[[], int]) -> None:
        self.slow_write_s = 0.0
        """The seconds of one write, set when a point is first put off because writes are slow. Until then it is 0."""
        self.steady_seconds = 0.0
        """The total time of the writes after the first, each counted as the quickest of the last few."""
        self._loggers = loggers
        self._guard = guard
        self._now = now
        self._queues: dict[Logger, _Queue] = {}
        self._durations: deque[int] = deque(maxlen=_REMEMBERED_WRITES)
        self._not_before = 0

    def has_time(self) -> bool:
        """Tell whether a point may be written now, with our writes still a small share of the run."""
        if self._now() >= self._not_before:
            return True
        self.slow_write_s = self.slow_write_s or min(self._durations) / 1e9
        return False

    def write(self, step: int, metrics: dict[str, float]) -> None:
        began = self._now()
        for logger in self._loggers():
            if logger not in self._queues:
                self._queues[logger] = _Queue(logger, self._guard)
            self._queues[logger].write((step, metrics))
        self._durations.append(self._now() - began)
        if len(self._durations) > 1:  # the first write includes the logger's start-up
            usual = min(self._durations)
            self.steady_seconds += usual / 1e9
            if usual >= _SLOW_WRITE_NS:
                self._not_before = began + round(usual / _SHARE_FOR_SLOW_WRITES)

    def retry(self) -> None:
        """Offer each logger the points that it has refused so far."""
        for queue in self._queues.values():
            queue.drain()


class _Queue:
    """Holds the points that one logger has yet to take."""

    def __init__(self, logger: Logger, guard: Guard) -> None:
        self._logger = logger
        self._guard = guard
        self._points: deque[Point] = deque(maxlen=_MAX_WAITING_POINTS)
        self._failures = 0
        self._writes_to_skip = 0

    def write(self, point: Point) -> None:
        self._points.append(point)
        if self._writes_to_skip:
            self._writes_to_skip -= 1
        else:
            self.drain()

    def drain(self) -> None:
        while self._points:
            if not self._guard.attempt(self._logger.name, self._write_first):  # it warns once of an error
                self._back_off()
                return
            self._failures = 0

    def _write_first(self) -> None:
        self._logger.write(*self._points[0])
        self._points.popleft()
        self._logger.flush()

    def _back_off(self) -> None:
        """Try less often after each failure, since a failure may take as long as a timeout."""
        self._failures += 1
        if self._failures >= _FAILURES_BEFORE_SKIPPING:
            self._writes_to_skip = min(_MAX_SKIPPED_WRITES, 2 ** (self._failures - _FAILURES_BEFORE_SKIPPING))
        if self._points and self._failures % _TRIES_FOR_A_POINT == 0:  # the point itself may be the trouble
            self._points.popleft()
