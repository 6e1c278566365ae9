"""Chooses the clock that times the phases of a step on a device, and defines the two simple clocks.

An accelerator runs work later than Python queues it, so the host's time alone would charge it to the wrong phase.
Python may queue a forward pass in 2 ms that takes the GPU 20 ms, and the other 18 ms then show up wherever it waits.

- ``EventClock``, in event_clock.py, queues CUDA events and reads their times later, so it need not wait.
- ``BlockingClock`` waits for the device before each reading, which slows the training.
- ``HostClock`` is for the CPU, which has no queue.

All three are used alike. At each boundary between phases, the timeline (timeline.py) takes a stamp, which is a raw
reading, by calling one of the clock's ``stampers``. Later it passes many stamps to ``read``, which gives their times.
"""

import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lightning_steptime.base.device import Device
from lightning_steptime.measure.clock.event_clock import EventClock
from lightning_steptime.measure.clock.stamps import Readings


class HostClock:
    """The host's monotonic clock.

    A stamp is the time in nanoseconds, and so is complete at once. The members that ask about a device or act on it
    exist for the sake of ``EventClock``'s interface, and are trivial here.
    """

    name = "host"
    is_busy = False
    """Whether a call to the device is in progress, which a tracer or a signal handler must not interrupt."""
    fallback: str | None = None
    """Why the clock has given up the device's time for the host's, as ``EventClock`` does if the GPU fails."""

    def __init__(self, now: Callable[[], int]) -> None:
        self.now = now
        self.stampers: tuple[Callable[[], Any], ...] = (now, now, now)
        """A function for each kind of boundary: after no queued work, in Lightning's own loop, and anywhere else.

        The indices are ``ON_HOST``, ``IN_LOOP`` and ``ANYWHERE`` of marks.py. They let ``EventClock`` save calls to
        CUDA at the first two kinds. The clocks in this file treat all three alike.
        """

    def has_passed(self, stamp: Any) -> bool:
        """Tell whether the device has finished the work that was queued before this stamp."""
        return True

    def is_unfinished(self, stamp: Any) -> bool:
        """Tell the opposite of ``has_passed``, from any thread. In ``EventClock``, only this one changes no state."""
        return False

    def read(self, stamps: Sequence[Any], wait_s: float) -> Readings:
        """Return the stamps' times. Only ``EventClock`` uses ``wait_s``, as its longest wait for unfinished events."""
        return self.read_host(stamps)

    def read_host(self, stamps: Sequence[Any]) -> Readings:
        """Return the stamps' times on the host, in microseconds."""
        return Readings(np.fromiter(stamps, np.int64, len(stamps)) // 1000)

    def follow_stream(self) -> None:
        """Do nothing. ``EventClock`` moves here to the CUDA stream that the training now uses."""

    def stop_waiting(self) -> None:
        """Do nothing. The other two clocks cut short their waits for the device here."""

    def close(self) -> None:
        """Do nothing. ``EventClock`` frees its CUDA events here."""


class BlockingClock(HostClock):
    """The host's clock, read only after ``wait`` has blocked until the device finished its queued work."""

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
    # Other accelerators always get the blocking clock. MPS events can hang or run backwards, and the rest are untried.
    wait = device.waiter()  # None for a device without a queue, such as the CPU
    return BlockingClock(wait, host_time()) if wait else HostClock(host_time())
