"""Times work on a GPU with CUDA events, without synchronizing.

The host only queues work, so its own clock does not show how long the GPU takes. Therefore each mark (a point in the
run, such as the start of ``forward``) gets a ``Stamp``, with the host's time and a CUDA event that is queued at the
mark. The event finishes when the GPU gets there. Its time is read later, and the event is then used again.

CUDA gives only the time between two events. So the device's clock starts at 0 with the first event, and adds up the
times from each event to the next.

A stamp also gets a lag, which is how far the GPU was behind the host. A lag near 0 shows that the GPU had run out of
work. The lag needs the offset between the clocks (the device's minus the host's), which is estimated from two bounds.
Take an event with the device time 500, which the host queued at 100 and saw finished at 130:

- It cannot have finished before 100, so the offset is at most 500 - 100 = 400.
- It had finished by 130, so the offset is at least 500 - 130 = 370.

The estimate starts at the first upper bound, and moves only when a later bound rules it out. If the estimate is 380,
this event finished at the host's time 120, and its lag is 20.

Sections of the user's code that run on a side stream (any other than the training loop's) are timed too. Each gets two
events of its own, which give only its duration.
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
"""The most events that are made for the loop's stream. While all of them are unread, a new stamp gets none."""
# The tracer that times the user's source lines takes stamps too. It must leave a quarter of the pool for the marks.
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
        """The function that stamps each kind of mark, by the indices ``ON_HOST``, ``IN_LOOP`` and ``ANYWHERE``."""
        self.is_busy = False
        """Whether a call is in progress, which a tracer or a signal handler must not interrupt with another."""
        self.fallback: str | None = None
        """Why the clock has fallen back to the host's times, if it has."""
        self._device = device
        self._stream = device.stream()
        self._changed_stream_at_us = -1  # the host's time at the loop's last change of stream, or -1 if none
        self._pid = os.getpid()
        self._free: list[Any] = []  # the pool's events that can be recorded again
        self._created = 0  # the number of the pool's events, which are made as they are needed
        self._in_flight: deque[Stamp] = deque()  # the stamps whose events have not been read, oldest first
        self._on_side_streams: list[Stamp] = []  # the unread ends of sections on side streams
        # The last event that was read, and its device time in ms.
        # The next event is measured from this one, which therefore is not free yet.
        self._last: tuple[Any, float] = (None, 0.0)
        self._offset_us: float | None = None  # the device's clock minus the host's; None until an event is read
        self._longest_wait_s = float("inf")

    def assume_no_capture_in_loop(self) -> None:
        """Stop asking, at the marks in Lightning's own loop, whether a CUDA graph is being captured.

        That saves a call at each of those marks. It is safe if the strategy and the precision plugin are Lightning's.
        """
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
        """Return a stamp with the host's time and, if possible, an event at the end of the stream's queue."""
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
        """Return a new stamp in place of ``stamp``. If ``stamp`` is the latest one, discard it and reuse its event.

        The tracer follows the end of the GPU's queue with this after each call, which would otherwise drain the pool.
        """
        if self._in_flight and self._in_flight[-1] is stamp:
            self._free.append(self._in_flight.pop().event)
        return self.stamp()

    def _record(self, stamp: Stamp, stream: Any) -> None:
        """Queue an event for the stamp: a free one, else a new one, else one that reading the finished events frees."""
        if not self._free and self._created == POOL_SIZE:
            self._poll()
        if not self._free and self._created < POOL_SIZE:
            self._free.append(self._device.new_event())
            self._created += 1
        if not self._free:
            stamp.is_unplaced = True  # waiting for an event would stall the host, so the device time stays unknown
            return
        event = self._free.pop()
        event.record(stream)
        stamp.event = event
        self._in_flight.append(stamp)

    def start_on_side_stream(self) -> tuple[Any, Any] | None:
        """Begin a section on a side stream, and return the arguments for ``end_on_side_stream``.

        Return None on the loop's own stream, or if no event may be recorded. The caller then uses ordinary marks.
        """
        if self.fallback or self._device.is_capturing() or (stream := self._device.stream()) == self._stream:
            return None
        event = self._device.new_event()
        event.record(stream)
        return stream, event

    def end_on_side_stream(self, stream: Any, since: Any) -> Stamp:
        """Return a stamp whose ``device_us`` will be the time from the event ``since`` to this point of the stream."""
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
        """Count the leading stamps that can be handed out.

        A stamp is read (R) if it has a lag, unread (U) if it still has its event, or has had no event at all (-).
        The count ends with the last R before the first U, so for "R - R - U" it is 3. The fourth stamp has to wait,
        since its mark may carry a value, such as an LR, that is being copied from the GPU. Only a later event that has
        finished shows that the copy has. The count also stops at the end of an unread section on a side stream.
        """
        if self.fallback:
            return len(stamps)
        unread_section_us = min((stamp.host_us for stamp in self._on_side_streams), default=float("inf"))
        known = 0
        for count, stamp in enumerate(stamps, 1):
            if isinstance(stamp, Stamp):
                if stamp.event is not None or stamp.host_us >= unread_section_us:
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
        """Read the finished events, and keep polling for up to ``wait_s`` until all have finished.

        With ``wait_s=0`` it polls once. If a real wait runs out, the device counts as hung. It polls because a
        synchronization could hang for ever behind a collective whose peer is gone. It does nothing while a CUDA graph
        is being captured, since querying an event is not allowed then.
        """
        deadline = self.now() + min(wait_s, self._longest_wait_s) * 1e9
        while (self._in_flight or self._on_side_streams) and not self._device.is_capturing():
            self._poll()
            if not ((self._in_flight or self._on_side_streams) and wait_s):
                return
            if self.now() > deadline:
                self._fall_back("The device did not finish its queued work")  # drops the events, which ends the loop
            time.sleep(_POLL_S)

    def _poll(self) -> None:
        """Read the events that have finished, without waiting, and correct the offset by what was seen."""
        stamps = self._in_flight
        asked_at_us = self.now() // 1000
        finished = len(stamps)
        if stamps and not stamps[-1].event.query():
            # Events on one stream finish in order, so a binary search finds the first unfinished one in a few queries.
            finished = bisect_left(stamps, True, hi=finished - 1, key=lambda stamp: not stamp.event.query())
            # That event was still unfinished when we asked, which tightens its upper bound for the offset.
            stamps[finished].unfinished_at_us = asked_at_us
        # A stamp leaves the queue only after it is read, so a signal handler's exception in between does not lose it.
        for _ in range(finished):
            if not self._read_event(stamps[0]):
                break
            stamps.popleft().event = None
        if self._offset_us is not None:  # apply the lower bound: the last event that was read has finished by now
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
            # `elapsed_time` gives a 32-bit float, which would be too coarse for the time since the first event.
            if previous is not None:
                device_ms += previous.elapsed_time(stamp.event)
            # `_last` moves on before its event is freed, so an interruption cannot leave it with a reused event.
            self._last = (stamp.event, device_ms)
            if previous is not None:
                self._free.append(previous)
        stamp.device_us = round(device_ms * 1000)
        # Apply the upper bound. The event finished after `unfinished_at_us`, which is the host's time when the event
        # was queued, or when `_poll` last found it to be the first unfinished one.
        upper_bound_us = stamp.device_us - stamp.unfinished_at_us
        self._offset_us = upper_bound_us if self._offset_us is None else min(self._offset_us, upper_bound_us)
        stamp.lag_us = round(stamp.device_us - self._offset_us - stamp.host_us)
        return True

    def stop_waiting(self) -> None:
        """Wait only briefly from now on. The run has failed, and the device may never finish."""
        self._longest_wait_s = _WAIT_AFTER_A_FAILURE_S

    def _fall_back_if_failed(self, error: RuntimeError) -> None:
        """Fall back if the error is the device's failure. Raise any other error, and one from a signal handler."""
        if not is_device_failure(error) or from_signal_handler(error):
            raise error
        self._fall_back(f"The device failed ({str(error).splitlines()[0]})")

    def _fall_back(self, reason: str) -> None:
        self.fallback = self.fallback or reason
        self.close()

    def close(self) -> None:
        """Free all events now, and not whenever Python's garbage collector gets to them.

        The collector might get to one in a forked loader worker, where freeing a CUDA event aborts the process.
        """
        for stamp in (*self._in_flight, *self._on_side_streams):
            stamp.event = stamp.since = None
        self._in_flight.clear()
        self._on_side_streams = []
        self._free = []
        self._last = (None, self._last[1])
