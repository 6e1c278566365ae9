"""The clocks: the host's, the host's after waiting for the device, and the device's own."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import torch

from lightning_steptime.measure.timeline import Clock, Readings

POOL_SIZE = 4096


class HostClock:
    """The host's monotonic clock."""

    name = "host"

    def __init__(self, now: Callable[[], int] = time.perf_counter_ns) -> None:
        self.now = now
        self.stamp = now

    def read(self, stamps: Sequence[Any], wait: bool) -> Readings:
        return Readings(self.read_host(stamps))

    def read_host(self, stamps: Sequence[Any]) -> list[int | None]:
        return [None if stamp is None else stamp // 1000 for stamp in stamps]

    def close(self) -> None:
        """It holds nothing."""


class BlockingClock(HostClock):
    """The host's clock, read once the device has caught up."""

    name = "blocking"

    def __init__(self, synchronize: Callable[[], None], now: Callable[[], int] = time.perf_counter_ns) -> None:
        def stamp() -> int:
            synchronize()
            return now()

        super().__init__(now)
        self.stamp = stamp


class _Stamp:
    __slots__ = ("device_ms", "event", "host_ns", "unplaced")

    def __init__(self, host_ns: int) -> None:
        self.host_ns = host_ns
        self.event: Any = None
        self.device_ms: float | None = None
        self.unplaced = False


class EventClock:
    """Records a pooled CUDA event at each boundary, and reads it once the device has passed it."""

    name = "events"

    def __init__(self, cuda: Any, device: torch.device, now: Callable[[], int] = time.perf_counter_ns) -> None:
        self.now = now
        self._cuda, self._device = cuda, device
        self._free: list[Any] = []
        self._created = 0
        self._in_flight: deque[_Stamp] = deque()
        self._previous_event: Any = None
        self._device_ms = 0.0
        self._latest_us = 0
        self._after_unplaced = False

    def stamp(self) -> _Stamp:
        stamp = _Stamp(self.now())
        if self._cuda.is_current_stream_capturing():
            return stamp  # an event would become part of the user's graph, and no device time passes anyway
        if not self._free and self._created == POOL_SIZE:
            self._poll()
        if self._free:
            stamp.event = self._free.pop()
        elif self._created < POOL_SIZE:
            stamp.event = self._cuda.Event(enable_timing=True)
            self._created += 1
        else:
            stamp.unplaced = True
            return stamp
        stamp.event.record(self._cuda.current_stream(self._device))
        self._in_flight.append(stamp)
        return stamp

    def read(self, stamps: Sequence[Any], wait: bool) -> Readings:
        if not self._cuda.is_current_stream_capturing():
            if wait:
                self._cuda.synchronize(self._device)
            self._poll()
        host: list[int | None] = []
        readings = Readings([], host)
        for position, stamp in enumerate(stamps):
            if stamp is not None and stamp.event is not None:
                break
            host.append(None if stamp is None else stamp.host_ns // 1000)
            if stamp is None:
                readings.times.append(None)
                continue
            if stamp.device_ms is not None:
                # An event on a side stream can finish before an earlier one.
                reached_us = max(self._latest_us, round(stamp.device_ms * 1000))
                if self._after_unplaced:
                    readings.unplaced[position] = reached_us - self._latest_us
                self._latest_us, self._after_unplaced = reached_us, False
            self._after_unplaced |= stamp.unplaced
            readings.times.append(self._latest_us)
        return readings

    def read_host(self, stamps: Sequence[Any]) -> list[int | None]:
        return [None if stamp is None else stamp.host_ns // 1000 for stamp in stamps]

    def close(self) -> None:
        """Left to the collector, an event might be destroyed in a loader worker forked later, which aborts it."""
        for stamp in self._in_flight:
            stamp.event = None
        self._in_flight.clear()
        self._free, self._previous_event = [], None

    def _poll(self) -> None:
        while self._in_flight and self._in_flight[0].event.query():
            stamp = self._in_flight.popleft()
            if self._previous_event is not None:
                # Between neighbours, because the result is a 32-bit float.
                self._device_ms += self._previous_event.elapsed_time(stamp.event)
                self._free.append(self._previous_event)
            self._previous_event, stamp.event, stamp.device_ms = stamp.event, None, self._device_ms


def choose_clock(device: torch.device, sync: str) -> Clock:
    if device.type == "cuda":
        if sync == "events":
            return EventClock(torch.cuda, device)
        return BlockingClock(
            lambda: None if torch.cuda.is_current_stream_capturing() else torch.cuda.synchronize(device)
        )
    # MPS events can hang or run backwards, and no other accelerator's have been tried.
    synchronize = getattr(getattr(torch, device.type, None), "synchronize", None)
    return BlockingClock(synchronize) if synchronize and device.type != "cpu" else HostClock()
