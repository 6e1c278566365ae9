"""Chooses the clock that gives true durations on a device, and defines the two that read the host's time.

An accelerator runs work later than Python queues it, so the host's time alone would charge it to the wrong phase.
``EventClock`` solves that on CUDA without waiting. ``BlockingClock`` waits for the device, which slows the training.
``HostClock`` is for the CPU. All three have the same interface, so some methods here have nothing to do.

A stamp is one reading of a clock. A clock's ``stampers`` are three functions that make one, indexed by ``ON_HOST``,
``IN_LOOP`` and ``ANYWHERE`` of ``marks.py``. Only in ``EventClock`` do the three differ.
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
    is_busy = False  # whether the clock is in the middle of a call, and must not be entered again
    fallback: str | None = None  # why a clock has had to give up the device's time for the host's

    def __init__(self, now: Callable[[], int]) -> None:
        self.now = now
        self.stampers: tuple[Callable[[], Any], ...] = (now, now, now)

    def has_passed(self, stamp: Any) -> bool:
        """Tell whether the device has got as far as this stamp."""
        return True

    def is_unfinished(self, stamp: Any) -> bool:
        """Tell whether the device has yet to pass this stamp. Another thread may ask this."""
        return False

    def read(self, stamps: Sequence[Any], wait_s: float) -> Readings:
        """Return the stamps' times. A device's clock may wait ``wait_s`` for them."""
        return self.read_host(stamps)

    def read_host(self, stamps: Sequence[Any]) -> Readings:
        """Return the stamps' times on the host, in microseconds."""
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
        """Wait no more, since the run is ending and its device may hang."""
        self._waits = False


def host_time() -> Callable[[], int]:
    """Return the function that gives monotonic nanoseconds. Tests replace it here."""
    return time.perf_counter_ns


def choose_clock(device: Device, sync: str) -> HostClock | EventClock:
    """Return the device's clock. ``sync`` is the user's choice on CUDA: "events" or "blocking"."""
    if device.is_cuda and sync == "events":
        return EventClock(device, host_time())
    # MPS events can hang or run backwards, and no other accelerator's have been tried.
    wait = device.waiter()
    return BlockingClock(wait, host_time()) if wait else HostClock(host_time())
