"""The hot path: a list of marks, turned into rows later and in bulk."""

import copy
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from threading import get_ident
from typing import Any, Protocol, TypeVar

from lightning_steptime import internals
from lightning_steptime.faults import Guard
from lightning_steptime.measure.rows import COUNT, ENTER, LEAVE, LINES, PAUSE, UNPLACED, Mark, RowBuilder, Span
from lightning_steptime.record.buckets import BUCKETS, HOST, Row

T = TypeVar("T")

TIMING = "step timing"
"""The guarded part without which nothing else of the callback runs."""

_WAIT_FOR_THE_DEVICE_S = 120.0
_SHORTEST_PAUSE_US = 1000
_MAX_PAUSE_EDGES = 1 << 15  # between two marks


class Clock(Protocol):
    """Tells when each boundary was reached, on the host or on a device."""

    name: str
    is_busy: bool
    """It is in the middle of a call, which a mark from a tracer or the collector must not interrupt."""
    fallback: str | None
    """Why it has gone over to the host's times, if it has."""

    def now(self) -> int:
        """The host's monotonic time, in nanoseconds."""

    def stamp(self) -> Any:
        """Notes a boundary. The result means something only to ``read``."""

    def read(self, stamps: Sequence[Any], wait_s: float) -> "Readings":
        """The times of as many leading stamps as are known; of all, after waiting up to ``wait_s``."""

    def read_host(self, stamps: Sequence[Any]) -> list[int | None]:
        """The host's microseconds for all stamps, without a call to the device."""

    def stop_waiting(self) -> None:
        """The run has failed, and the device may never finish."""

    def close(self) -> None:
        """Frees what the clock holds on the device."""


@dataclass
class Readings:
    """Microseconds on the clock's own timeline. A stamp that is ``None`` has none."""

    times: list[int | None]
    host: list[int | None] | None = None
    """On the host's, where that is another one."""
    lags: list[int | None] = field(default_factory=list)
    """How far the device was behind the host."""
    unplaced: dict[int, int] = field(default_factory=dict)
    """From a position to the time just before it whose boundaries the device could not stamp."""


IN_BACKWARD: list["Timeline"] = []
"""Those whose training thread is inside a backward pass, which on a GPU runs in a thread of autograd's."""


class Timeline:
    """One run's marks, from the training thread."""

    def __init__(self, clock: Clock, guard: Guard) -> None:
        self.clock = clock
        self.thread: int | None = get_ident()
        """The training thread, whose time this is; None once stopped, and in a forked child."""
        self.in_step = False
        """Whether the stage's own ``*_step`` is running."""
        self.pause_edges: deque[tuple[str, bool, int]] = deque(maxlen=_MAX_PAUSE_EDGES)
        """A pause's cause, whether it begins or ends, and the host's time. Any thread may append."""
        self._pause: tuple[str, int] | None = None
        self._guard = guard
        self._stamp = clock.stamp
        self._pending: list[Any] = []  # mark, stamp, mark, stamp: flat, so that the collector has nothing to count
        self._collected = 0
        self._builder = RowBuilder()
        self._host_builder = RowBuilder()

    def mark(self, mark: Mark) -> None:
        try:
            if self.pause_edges:
                self._note_pauses()
            self._pending += (mark, self._stamp())
        except Exception as error:  # noqa: BLE001  (Guard.run, inlined)
            self._guard.fail(TIMING, error)
            self.stop()

    @property
    def marks(self) -> int:
        """A number that changes whenever the run moves on. Pauses alone do not change it."""
        return self._collected + len(self._pending)

    def take_lines_from(self, take: Callable[[], Any] | None) -> None:
        """From now on each mark follows one with the lines' times and the tracing's overhead since the last."""

        def stamp_with_lines() -> Any:
            taken, stamp = take() if take else None, self.clock.stamp()
            if taken:
                is_device = self.clock.name == "events"  # whose times the tracing has not lengthened
                self._pending += (
                    (LINES, taken._replace(overhead=0) if is_device else taken),
                    None if is_device else stamp,
                )
            return stamp

        if self.thread is not None:
            self._stamp = stamp_with_lines if take else self.clock.stamp

    def is_in_our_backward(self) -> bool:
        """Whether the calling thread is autograd's, working for the training thread."""
        if self not in IN_BACKWARD or self.thread is None:
            return False
        return bool(self._guard.run("the timing within backward", lambda: internals.GRAPH_TASK_ID.get()() != -1))

    def add(self, mark: Mark, stamp: Any) -> None:
        """A mark whose stamp has been taken already."""
        self._pending += (mark, stamp)

    def count(self, column: str) -> None:
        """Adds 1 to a column of the open row."""
        self._pending += ((COUNT, column), None)

    def open_pause(self) -> str | None:
        """The cause of the pause that the process is in now, if any."""
        cause = self._pause and self._pause[0]
        for other, begins, _ in list(self.pause_edges):
            cause = (cause or other) if begins else None if other == cause else cause
        return cause

    def _note_pauses(self) -> None:
        """Those that have ended since the last mark, as marks that are no boundary."""
        while self.pause_edges:
            cause, begins, now = self.pause_edges.popleft()
            if begins:
                self._pause = self._pause or (cause, now)  # a collection during compilation is part of it
            elif self._pause and self._pause[0] == cause:
                microseconds, self._pause = (now - self._pause[1]) // 1000, None
                if microseconds >= _SHORTEST_PAUSE_US:
                    self._pending += ((PAUSE, (cause, microseconds)), None)

    def spanned(self, span: Span, function: Callable[..., T]) -> Callable[..., T]:
        """``function``, with the training thread's calls to it counted as ``span``."""
        enter, leave = (ENTER, span), (LEAVE, span)

        def timed(*args: Any, **kwargs: Any) -> T:
            if get_ident() != self.thread and not self.is_in_our_backward():
                return function(*args, **kwargs)
            self.mark(enter)
            try:
                return function(*args, **kwargs)
            finally:
                self.mark(leave)

        return timed

    def collect(self, wait: bool = False) -> list[Row]:
        """The rows completed by the marks whose times are known by now."""
        readings = self.clock.read(self._pending[1::2], _WAIT_FOR_THE_DEVICE_S * wait)
        marks = self._pending[: 2 * len(readings.times) : 2]
        del self._pending[: 2 * len(marks)]
        self._collected += 2 * len(marks)
        if readings.host is None:
            return self._builder.feed(marks, readings.times)
        host_rows = self._host_builder.feed(marks, readings.host)
        for position, microseconds in sorted(readings.unplaced.items(), reverse=True):
            marks.insert(position, (UNPLACED, microseconds))
            readings.times.insert(position, None)
            readings.lags.insert(position, None)
        rows = self._builder.feed(marks, readings.times, readings.lags)
        for row, host_row in zip(rows, host_rows, strict=True):
            row.update({HOST + name: host_row[name] for name in BUCKETS if name in host_row})
        return rows

    def preview(self) -> tuple[list[Row], str]:
        """What ``collect`` has yet to give, by the host's clock, and the bucket that the run is in now.

        It changes nothing, so another thread may call it while no ``collect`` runs.
        """
        pending = self._pending[:]
        builder = copy.deepcopy(self._host_builder if self.clock.name == "events" else self._builder)
        return builder.feed(pending[::2], self.clock.read_host(pending[1::2])), builder.bucket

    def stop(self) -> None:
        self.thread = None
        self._stamp = type(None)
