"""Times work on a GPU with CUDA events, without synchronizing.

Each mark (a point in the run, such as the start of ``forward``) gets a stamp: the host's time and, usually, an event.
The event's time is read later, once the GPU has passed it. A stamp's lag is how far the GPU was behind the host.

CUDA gives only the time between two events. So the device's time is the sum of those times since the first event, and
its offset from the host's clock, which the lags need, is estimated from when events were seen finished or unfinished.
"""

import os
import time
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from lightning_steptime.base.device import Device
from lightning_steptime.base.guard import is_device_failure
from lightning_steptime.base.signals import from_signal_handler
from lightning_steptime.measure.clock.marks import IN_LOOP
from lightning_steptime.measure.clock.stamps import Readings, Stamp, device_readings, host_times

POOL_SIZE = 4096
_MAX_IN_FLIGHT_FOR_TRACER = POOL_SIZE * 3 // 4
_WAIT_AFTER_A_FAILURE_S = 2.0
_POLL_S = 0.0005


class EventClock:
    """A clock that records pooled events on the training loop's stream, and reads them once they have finished.

    The timeline calls one of ``stampers`` at each mark, and later ``read`` for many stamps at once. ``close`` ends it.
    A mark that follows no queued work needs no event, so its stamp is a plain int, the host's nanoseconds. If the
    device fails or hangs, the clock sets ``fallback`` and gives only the host's times from then on.
    """

    name = "events"

    def __init__(self, device: Device, now: Callable[[], int]) -> None:
        self.now = now
        self.stampers: list[Callable[[], Any]] = [now, self.stamp, self.stamp]
        """The functions that stamp each kind of mark: one without an event, one in Lightning's loop, and any other."""
        self.is_busy = False
        """Whether a call is in progress, which a tracer or a signal handler must not interrupt with another."""
        self.fallback: str | None = None
        """Why the clock has fallen back to the host's times, if it has."""
        self._device = device
        self._stream = device.stream()
        self._changed_stream_at_us = -1
        self._pid = os.getpid()
        self._free: list[Any] = []
        self._created = 0
        self._in_flight: deque[Stamp] = deque()  # the stamps whose events have not been read, oldest first
        self._on_side_streams: list[Stamp] = []
        self._last: tuple[Any, float] = (None, 0.0)  # the last event read, and its ms since the first event
        self._offset_us: float | None = None  # the device's clock minus the host's
        self._longest_wait_s = float("inf")

    def assume_no_capture_in_loop(self) -> None:
        """Stop asking, at the marks in Lightning's own loop, whether a CUDA graph is being captured."""
        self.stampers[IN_LOOP] = partial(self.stamp, False)  # the argument is `may_be_capturing`

    def follow_stream(self) -> None:
        """Record events on the current stream from now on. Call it between steps."""
        if not self.fallback and (stream := self._device.stream()) != self._stream:
            self._stream = stream
            self._changed_stream_at_us = self.now() // 1000

    def is_short_of_events(self) -> bool:
        """Tell whether the line tracer must stop using events, so that the pool has enough left for the marks."""
        if len(self._in_flight) > _MAX_IN_FLIGHT_FOR_TRACER and not self.is_busy:
            with self._calling_device():
                self._catch_up(wait_s=0)
        return len(self._in_flight) > _MAX_IN_FLIGHT_FOR_TRACER

    def stamp(self, may_be_capturing: bool = True) -> Stamp:
        stamp = Stamp(self.now() // 1000)
        if self.fallback or os.getpid() != self._pid:  # a forked child must not touch its parent's device
            return stamp
        try:
            self.is_busy = True
            # In a capture, an event would become part of the user's graph, and no device time passes anyway.
            if not (may_be_capturing and self._device.is_capturing()):
                self._record(stamp, self._stream)
        except RuntimeError as error:
            self._fall_back_if_failed(error)
        finally:
            self.is_busy = False
        return stamp

    def stamp_again(self, stamp: Stamp | None) -> Stamp:
        """Return a new stamp. If ``stamp`` is the latest one, discard it and reuse its event."""
        if self._in_flight and self._in_flight[-1] is stamp:
            self._free.append(self._in_flight.pop().event)
        return self.stamp()

    def _record(self, stamp: Stamp, stream: Any) -> None:
        if not self._free and self._created == POOL_SIZE:
            self._poll()
        if not self._free and self._created < POOL_SIZE:
            self._free.append(self._device.new_event())
            self._created += 1
        if not self._free:
            stamp.is_unplaced = True  # its device time will stay unknown
            return
        event = self._free.pop()
        event.record(stream)
        stamp.event = event
        self._in_flight.append(stamp)

    def start_on_side_stream(self) -> tuple[Any, Any] | None:
        """Return the calling thread's stream and a first event on it, or None if it is the loop's stream."""
        if self.fallback or self._device.is_capturing() or (stream := self._device.stream()) == self._stream:
            return None
        event = self._device.new_event()
        event.record(stream)
        return stream, event

    def end_on_side_stream(self, stream: Any, since: Any) -> Stamp:
        """Return a stamp that will hold the time since ``start_on_side_stream``."""
        stamp = Stamp(self.now() // 1000)
        if not self.fallback:
            event = self._device.new_event()
            event.record(stream)
            stamp.since = since
            stamp.event = event
            self._on_side_streams.append(stamp)
        return stamp

    def has_passed(self, stamp: Stamp | int) -> bool:
        """Tell, with one query at most, whether the device has passed a stamp."""
        with self._calling_device():
            return isinstance(stamp, int) or stamp.event is None or bool(stamp.event.query())
        return True  # the device has failed, so there is nothing to wait for

    def is_unfinished(self, stamp: Stamp | int) -> bool:
        """Tell whether the device has yet to pass a stamp. It changes nothing here, so another thread may call it."""
        event = None if isinstance(stamp, int) else stamp.event
        with self._device.selected():  # a new thread starts on GPU 0, where a query would make a context
            return event is not None and not event.query()

    def read(self, stamps: Sequence[Stamp | int], wait_s: float) -> Readings:
        """Return the times of the leading stamps that the device has passed, after waiting up to ``wait_s`` for all."""
        with self._calling_device():
            self._catch_up(wait_s)
        return device_readings(stamps[: self._count_known(stamps)], round(self._offset_us or 0))

    def _count_known(self, stamps: Sequence[Stamp | int]) -> int:
        """Count the leading stamps whose times are known.

        The count ends at a stamp whose event has been read. Later stamps without an event wait for the next such stamp,
        since their marks may carry values (such as LRs) whose copies from the GPU have not finished. The count also
        stops where a section on a side stream is still unread.
        """
        if self.fallback:
            return len(stamps)
        first_unread = min((stamp.host_us for stamp in self._on_side_streams), default=float("inf"))
        known = 0
        for count, stamp in enumerate(stamps, 1):
            if isinstance(stamp, Stamp):
                if stamp.event is not None or stamp.host_us >= first_unread:
                    break
                if stamp.lag_us is not None:
                    known = count
        return known

    def read_host(self, stamps: Sequence[Stamp | int]) -> Readings:
        """Return the host's times for all stamps, without a call to the device."""
        return Readings(host_times(stamps))

    @contextmanager
    def _calling_device(self) -> Iterator[None]:
        """Set ``is_busy`` during the block, and fall back to the host's times if the device fails in it."""
        try:
            self.is_busy = True
            yield
        except RuntimeError as error:
            self._fall_back_if_failed(error)
        finally:
            self.is_busy = False

    def _catch_up(self, wait_s: float) -> None:
        """Poll the events for up to ``wait_s``. A synchronization could hang behind a collective whose peer is gone."""
        deadline = self.now() + min(wait_s, self._longest_wait_s) * 1e9
        while (self._in_flight or self._on_side_streams) and not self._device.is_capturing():
            self._poll()
            if not ((self._in_flight or self._on_side_streams) and wait_s):
                return
            if self.now() > deadline:
                self._fall_back("The device did not finish its queued work")
            time.sleep(_POLL_S)

    def _poll(self) -> None:
        """Read the events that have finished. On one stream they finish in order, so a binary search finds them."""
        stamps = self._in_flight
        asked_at = self.now() // 1000
        finished = len(stamps)
        if stamps and not stamps[-1].event.query():
            finished = bisect_left(stamps, True, hi=finished - 1, key=lambda stamp: not stamp.event.query())
            stamps[finished].unfinished_at_us = asked_at
        for _ in range(finished):
            if not self._read_event(stamps[0]):
                break
            stamps.popleft().event = None
        if self._offset_us is not None:  # a finished event cannot lie in the future, so the offset is at least this
            _, last_ms = self._last
            self._offset_us = max(self._offset_us, last_ms * 1000 - self.now() // 1000)
        for stamp in self._on_side_streams:
            if stamp.event is not None and stamp.event.query():
                stamp.device_us = round(stamp.since.elapsed_time(stamp.event) * 1000)
                stamp.since = stamp.event = None
        self._on_side_streams = [stamp for stamp in self._on_side_streams if stamp.event is not None]

    def _read_event(self, stamp: Stamp) -> bool:
        """Give a stamp its device time and its lag, and return the event before it to the pool.

        Return False if the event is unfinished after all. That can happen on a stream that the loop has left, since
        events on different streams do not finish in order.
        """
        previous, device_ms = self._last
        if stamp.host_us <= self._changed_stream_at_us and not stamp.event.query():
            return False
        if previous is not stamp.event:  # they are the same if a signal interrupted an earlier call for this stamp
            # Measure from the previous event: `elapsed_time` is a 32-bit float, too coarse for long times.
            if previous is not None:
                device_ms += previous.elapsed_time(stamp.event)
            self._last = (stamp.event, device_ms)
            if previous is not None:
                self._free.append(previous)
        stamp.device_us = round(device_ms * 1000)
        # The event finished after the host's time `unfinished_at_us`, which gives an upper bound for the offset.
        at_most = stamp.device_us - stamp.unfinished_at_us
        self._offset_us = at_most if self._offset_us is None else min(self._offset_us, at_most)
        stamp.lag_us = round(stamp.device_us - self._offset_us - stamp.host_us)
        return True

    def stop_waiting(self) -> None:
        """Wait only briefly from now on. The run has failed, and the device may never finish."""
        self._longest_wait_s = _WAIT_AFTER_A_FAILURE_S

    def _fall_back_if_failed(self, error: RuntimeError) -> None:
        if not is_device_failure(error) or from_signal_handler(error):
            raise error
        self._fall_back(f"The device failed ({str(error).splitlines()[0]})")

    def _fall_back(self, reason: str) -> None:
        self.fallback = self.fallback or reason
        self.close()

    def close(self) -> None:
        """Free all events now. Python's garbage collector might free one in a forked worker, which would abort it."""
        for stamp in (*self._in_flight, *self._on_side_streams):
            stamp.event = stamp.since = None
        self._in_flight.clear()
        self._on_side_streams = []
        self._free = []
        self._last = (None, self._last[1])
