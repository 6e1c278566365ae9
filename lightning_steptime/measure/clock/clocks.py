"""The clocks that read the host's time, and the choice between them and the clock that uses CUDA events.

A stamp is one reading of a clock. A clock has three ``stampers``, one for each way of stamping in ``marks.py``.
"""

import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lightning_steptime.base.device import Device
from lightning_steptime.measure.clock.event_clock import EventClock
from lightning_steptime.measure.clock.stamps import Readings


class HostClock:
    """The host's monotonic clock. A stamp is its nanoseconds."""

    name = "host"
    is_busy = False
    fallback: str | None = None

    def __init__(self, now: Callable[[], int]) -> None:
        self.now = now
        self.stampers: tuple[Callable[[], Any], ...] = (now, now, now)

    def has_passed(self, stamp: Any) -> bool:
        return True

    def is_unfinished(self, stamp: Any) -> bool:
        return False

    def read(self, stamps: Sequence[Any], wait_s: float) -> Readings:
        return self.read_host(stamps)

    def read_host(self, stamps: Sequence[Any]) -> Readings:
        return Readings(np.fromiter(stamps, np.int64, len(stamps)) // 1000)

    def follow_stream(self) -> None:
        """Do nothing, since this clock has no stream."""

    def stop_waiting(self) -> None:
        """Do nothing, since this clock never waits."""

    def close(self) -> None:
        """Do nothing, since this clock holds nothing."""


class BlockingClock(HostClock):
    """The host's clock, read once the device has caught up."""

    name = "blocking"

    def __init__(self, wait: Callable[[], None], now: Callable[[], int]) -> None:
        def stamp() -> int:
            if self._waits:
                wait()
            return now()

        super().__init__(now)
        self.stampers = (stamp, stamp, stamp)
        self._waits = True

    def stop_waiting(self) -> None:
        self._waits = False


def host_time() -> Callable[[], int]:
    """Return the function that gives monotonic nanoseconds."""
    return time.perf_counter_ns


def choose_clock(device: Device, sync: str) -> HostClock | EventClock:
    if device.is_cuda and sync == "events":
        return EventClock(device, host_time())
    # MPS events can hang or run backwards, and no other accelerator's have been tried.
    wait = device.waiter()
    return BlockingClock(wait, host_time()) if wait else HostClock(host_time())
