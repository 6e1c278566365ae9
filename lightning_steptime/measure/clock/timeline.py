"""Collects a run's marks: events such as "backward begins", each with a stamp (a reading of the clock).

This is the hot path, so making a mark only appends to a list. Later, and in bulk, the marks are turned into rows, each
with the timings of one step. A span is a kind of work that marks enter and leave, and the position is the spans that
are open. A stamper is a function that makes a stamp. The guard switches off any part of our code that raises.
"""

import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from threading import get_native_id
from typing import Any, NamedTuple, TypeVar

from lightning_steptime.base import internals
from lightning_steptime.base.guard import Guard
from lightning_steptime.base.signals import atomically
from lightning_steptime.measure.clock import marks
from lightning_steptime.measure.clock.clocks import HostClock
from lightning_steptime.measure.clock.event_clock import EventClock
from lightning_steptime.measure.clock.marks import ENTER, LEAVE, Mark, Span
from lightning_steptime.measure.clock.notes import Pause
from lightning_steptime.measure.clock.positions import Position
from lightning_steptime.measure.clock.reducer import Progress, reduce
from lightning_steptime.record.buckets import Row
from lightning_steptime.record.table import EMPTY, Table

T = TypeVar("T")

TIMING = "step timing"
"""The name under which the guard runs the core timing. If that fails, all measuring of the run stops."""

IN_BACKWARD: list["Timeline"] = []
"""The timelines whose training thread is inside a backward pass, which on a GPU runs in a thread of autograd's."""

_WAIT_FOR_THE_DEVICE_S = 120.0
_SHORTEST_PAUSE_US = 1000
_MAX_PAUSE_EDGES = 1 << 16
_ENTRIES_PER_MARK = 3  # the mark, its stamp and its value
_MARKS_LEFT_PENDING = 16  # at most; see `_count_worth_reading`


class _Collected(NamedTuple):
    """How many entries of the timeline have been turned into rows, and what they have left open."""

    entries: int
    progress: Progress


class Preview(NamedTuple):
    """Provisional rows from the first ``entries`` entries after the ``collected`` ones, by the host's clock."""

    collected: _Collected
    entries: int
    progress: Progress
    rows: tuple[Table, ...]


class Timeline:
    """The list of one run's marks, which the training thread adds to.

    After ``start``, adapters and probes add marks with ``mark``, ``spanned`` and ``our_work``. The recorder calls
    ``collect`` from time to time, which turns marks into rows and drops them. The watchdog's thread reads without
    dropping anything, through ``entries``, ``preview`` and ``device_position``. After ``stop``, marks read no clock.
    """

    def __init__(self, clock: HostClock | EventClock, guard: Guard) -> None:
        self.clock = clock
        self.thread: int | None = get_native_id()
        """The training thread's native id, which no thread of a forked child has. It is None once stopped."""
        self.in_step = False
        """Whether the user's ``training_step`` (or ``test_step``, and so on) is running. The adapter sets it."""
        self.pause_edges: deque[tuple[str, bool, int]] = deque(maxlen=_MAX_PAUSE_EDGES)
        """Starts and ends of pauses, such as garbage collection: (cause, is a start, host ns). Any thread appends."""
        self.loss_listeners: list[Callable[[Any], object]] = []
        """Probes append functions here. Each is called once, with the loss of the next backward pass."""
        self._guard = guard
        self._pid = os.getpid()
        self._stampers: Sequence[Callable[[], Any]] = clock.stampers
        self._take_samples: Callable[[], Any] | None = None
        self._before_mark: Callable[[], None] | None = None
        self._open_pause: tuple[str, int] | None = None
        self._pauses: list[Pause] = []
        # [_Collected, mark, stamp, value, mark, stamp, value, ...]. A tuple for each mark would give the garbage
        # collector work. With the summary in the same list, one read or write covers both.
        self._pending: list[Any] = [_Collected(entries=0, progress=Progress())]
        self._preview: Preview | None = None

    def start(self, began_ns: int | None) -> None:
        """Make the first mark, now or at an earlier time on the host's clock."""
        if began_ns is not None:
            self._pending += (marks.START, began_ns, None)
        self.mark(marks.START)

    def mark(self, mark: Mark, value: Any = None) -> None:
        try:
            self._pending += (mark, self._stampers[mark.stamping](), value)
        except Exception as error:  # noqa: BLE001  (Guard.run, inlined)
            self._guard.fail(TIMING, error)
            self.stop()

    def spanned(self, span: Span, function: Callable[..., T], queues_work: bool = True) -> Callable[..., T]:
        """Return the function with the training thread's calls to it counted as the span.

        With ``queues_work=False`` the marks record no GPU event, except on entry from inside the user's step, where
        earlier work may be queued.
        """
        enter = Mark(ENTER, span)
        enter_from_loop = enter if queues_work else Mark(ENTER, span, marks.ON_HOST)
        leave = Mark(LEAVE, span, marks.ANYWHERE if queues_work else marks.ON_HOST)

        def timed(*args: Any, **kwargs: Any) -> T:
            if get_native_id() != self.thread and not self.is_in_our_backward():
                return function(*args, **kwargs)
            self.mark(enter if self.in_step else enter_from_loop)
            try:
                return function(*args, **kwargs)
            finally:
                self.mark(leave)

        return timed

    @contextmanager
    def our_work(self) -> Iterator[None]:
        """Count the block as our own cost."""
        self.mark(Mark(ENTER, marks.OUR_WORK) if self.in_step else marks.ENTER_OUR_WORK)
        try:
            yield
        finally:
            self.mark(marks.LEAVE_OUR_WORK)

    def replace_last(self, old: Mark, new: Mark, value: Any = None) -> bool:
        """Replace the latest ``old`` mark by ``new``, keeping its time. Return False if none is left uncollected."""
        for index in range(len(self._pending) - _ENTRIES_PER_MARK, 0, -_ENTRIES_PER_MARK):
            if self._pending[index] is old:
                self._pending[index : index + _ENTRIES_PER_MARK : 2] = (new, value)  # the stamp between them stays
                return True
        return False

    @property
    def entries(self) -> int:
        """A number that grows whenever the run moves on. Pauses alone do not change it."""
        return self.collected + len(self._pending)

    @property
    def collected(self) -> int:
        return int(self._pending[0].entries)

    @property
    def last_stamp(self) -> Any:
        return self._pending[-2] if len(self._pending) > 1 else 0

    def position(self) -> Position:
        """Return where the run stands now."""
        collected, *entries = self._pending
        position: Position = collected.progress.position
        for mark in entries[::_ENTRIES_PER_MARK]:
            position = position[mark]  # the position that follows this mark
        return position

    def device_position(self) -> tuple[Position, int | None] | None:
        """Return where the device stands and in which step, if it is behind the host. Any thread may call this.

        The step is None if it is the one that the host is in.
        """
        collected, *entries = self._pending
        position: Position = collected.progress.position
        for index in range(0, len(entries), _ENTRIES_PER_MARK):
            if self.clock.is_unfinished(entries[index + 1]):
                later = zip(entries[index::_ENTRIES_PER_MARK], entries[index + 2 :: _ENTRIES_PER_MARK], strict=True)
                return position, next((int(row["step"]) for mark, row in later if mark is marks.STEP_END), None)
            position = position[entries[index]]
        return None

    def take_samples_from(self, take: Callable[[], Any] | None) -> None:
        """From now on, put a tracer's samples before each mark. None ends that."""
        self._take_samples = take
        self._choose_stampers()

    def call_before_marks(self, function: Callable[[], None] | None) -> None:
        """From now on, call the function before each mark. None ends that."""
        self._before_mark = function
        self._choose_stampers()

    def _choose_stampers(self) -> None:
        if self.thread is None:
            return
        self._stampers = self.clock.stampers
        if self._take_samples:
            self._stampers = [self._stamp_with_samples] * len(self._stampers)
        if self._before_mark:
            self._stampers = [partial(_after, self._before_mark, stamper) for stamper in self._stampers]

    def _stamp_with_samples(self) -> Any:
        samples = self._take_samples() if self._take_samples else None
        stamp = self.clock.stampers[marks.ANYWHERE]()
        if samples:
            self._pending += (marks.SAMPLES, stamp, samples)
        return stamp

    def notify_loss_listeners(self, loss: Any) -> None:
        if self.loss_listeners and get_native_id() == self.thread:
            readers = self.loss_listeners
            self.loss_listeners = []
            for reader in readers:
                reader(loss)

    def is_in_our_backward(self) -> bool:
        """Tell whether the calling thread is autograd's, working for the training thread."""
        if self not in IN_BACKWARD or self.thread is None or os.getpid() != self._pid:
            return False
        # Autograd's task id is -1 in a thread that is running no backward pass.
        return bool(self._guard.run("the timing within backward", lambda: internals.GRAPH_TASK_ID.get()() != -1))

    def enter_backward(self) -> None:
        IN_BACKWARD.append(self)

    def leave_backward(self) -> None:
        if self in IN_BACKWARD:
            IN_BACKWARD.remove(self)

    def collect(self, wait: bool, deliver: Callable[[Table], object]) -> Table:
        """Return the rows completed by the marks whose times are known by now.

        With ``wait``, wait for the GPU first. ``deliver`` must be a built-in, such as a list's ``append``. It gets the
        rows atomically with the dropping of their marks, so a signal handler's exception loses nothing.
        """
        collected, *entries = self._pending
        stamps = entries[1::_ENTRIES_PER_MARK]
        readings = self.clock.read(stamps[: _count_worth_reading(entries)], _WAIT_FOR_THE_DEVICE_S if wait else 0)
        count = _ENTRIES_PER_MARK * len(readings.host)
        if not count:
            return EMPTY
        values = entries[2:count:_ENTRIES_PER_MARK]
        if readings.device is not None:
            values = _with_floats(values, has_finished=not self.clock.fallback)
        self._note_pauses(collected.progress.host_us or 0)
        progress, rows = reduce(collected.progress, entries[:count:_ENTRIES_PER_MARK], values, readings, self._pauses)
        # Replace the marks that were read by their summary. `atomically` takes only built-in calls.
        drop = partial(self._pending.__setitem__, slice(count + 1), [_Collected(collected.entries + count, progress)])
        atomically(drop, partial(deliver, rows))
        return rows

    def _note_pauses(self, since_us: int) -> None:
        """Pair the starts and ends in ``pause_edges`` into pauses, and drop those that ended by ``since_us``."""
        self._pauses = [pause for pause in self._pauses if pause.end > since_us]
        while self.pause_edges:
            cause, begins, now = self.pause_edges.popleft()
            if begins:
                self._open_pause = self._open_pause or (cause, now)  # a collection during compilation is part of it
            elif self._open_pause and self._open_pause[0] == cause:
                _, began = self._open_pause
                length = (now - began) // 1000
                self._open_pause = None
                if length >= _SHORTEST_PAUSE_US:
                    self._pauses.append(Pause(cause, length, now // 1000))

    def preview(self) -> Preview:
        """Return what has not been collected yet. Any thread may call it, one at a time. It reads each mark once."""
        collected, *entries = self._pending
        preview = self._preview
        if preview is None or preview.collected is not collected:
            preview = Preview(collected, entries=0, progress=collected.progress, rows=())
        if new := entries[preview.entries :]:
            values = _with_floats(new[2::_ENTRIES_PER_MARK], has_finished=False)
            readings = self.clock.read_host(new[1::_ENTRIES_PER_MARK])
            progress, rows = reduce(preview.progress, new[::_ENTRIES_PER_MARK], values, readings)
            preview = Preview(collected, len(entries), progress, (*preview.rows, rows) if len(rows) else preview.rows)
        self._preview = preview
        return preview

    def stop(self) -> None:
        self.thread = None
        self._stampers = (int,) * len(self._stampers)  # `int()` is 0, so later marks read no clock
        IN_BACKWARD[:] = [timeline for timeline in IN_BACKWARD if timeline is not self]


def _after(first: Callable[[], None], stamper: Callable[[], T]) -> T:
    first()
    return stamper()


def _count_worth_reading(entries: list[Any]) -> int:
    """Count the marks to read now: up to the last end of a row if only a few marks follow it, or else all."""
    count = len(entries) // _ENTRIES_PER_MARK
    for index in range(count - 1, max(-1, count - 1 - _MARKS_LEFT_PENDING), -1):
        if entries[_ENTRIES_PER_MARK * index] in (marks.STEP_END, marks.ROW_END):
            return index + 1
    return count


def _with_floats(values: list[Any], has_finished: bool) -> list[Any]:
    """Turn the tensors in the steps' rows (LRs being copied from a GPU) into floats, or drop them if unfinished.

    The copies have finished once the step's last event has.
    """

    def read(row: Row) -> Row:
        return {name: float(value) for name, value in row.items() if has_finished or isinstance(value, int | float)}

    return [read(value) if type(value) is dict else value for value in values]
