"""Holds the times at which the host and the GPU passed each mark, and estimates the GPU times that were not measured.

A mark is a point in the run, such as the start of ``forward``. The host only queues GPU work, so the GPU passes a mark
later than the host does. That delay is the lag. To learn the lag without waiting, ``EventClock`` queues a CUDA event at
the mark, keeps the event in a ``Stamp``, and reads its time later.

The device's times are on a clock of its own, which is an offset away from the host's clock:

    device time = host time + offset + lag

Events cost time, and come from a pool of limited size, so not every mark has one. ``device_readings`` gives every mark
a device time all the same. ``is_caught_up`` tells from a lag whether the GPU had run out of work.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.int64]

# A lag of up to this latency, plus this share of the time that is being judged, counts as no lag.
_LATENCY_US = 50
_LAG_SHARE = 0.05
_LONG_AGO = -(1 << 50)  # earlier than any real time


class Stamp:
    """One mark's CUDA event and times.

    Once the event has finished, ``EventClock`` sets ``device_us`` and ``lag_us``, and sets ``event`` back to None.
    """

    __slots__ = ("device_us", "event", "host_us", "is_unplaced", "lag_us", "since", "unfinished_at_us")

    def __init__(self, host_us: int) -> None:
        self.host_us = host_us
        self.unfinished_at_us = host_us
        """The latest time on the host at which the device is known not to have passed the mark."""
        self.event: Any = None
        self.since: Any = None
        """The event that began a timed section of the user's code on another CUDA stream than the training loop's.

        Only the stamp that ends such a section has one. Its ``device_us`` is then the section's duration.
        """
        self.device_us: int | None = None
        self.lag_us: int | None = None
        self.is_unplaced = False
        """Whether the stamp has no event because all events of the pool were in use."""


class Readings(NamedTuple):
    """The times of some marks in microseconds, one entry for each. Without CUDA events, only ``host`` is set."""

    host: Integers
    device: Integers | None = None
    lags: Integers | None = None
    """How far the device was behind the host."""
    unplaced: Any = None
    """For each mark, whether the device's time since the mark before is unknown, because the events ran out."""


def is_caught_up(elapsed_us: Any, lag_us: Any) -> Any:
    """Tell whether the device had finished its queued work at the end of a stretch of time. It takes arrays too.

    After a stretch of 1,000 microseconds, for example, a lag of up to 100 counts as finished.
    """
    return lag_us <= _LATENCY_US + _LAG_SHARE * elapsed_us


def host_times(stamps: Sequence[Stamp | int]) -> Integers:
    """Return the host's microseconds. A plain number is a stamp without an event, in nanoseconds."""
    return np.array([stamp // 1000 if isinstance(stamp, int) else stamp.host_us for stamp in stamps], np.int64)


def device_readings(stamps: Sequence[Stamp | int], offset_us: int) -> Readings:
    """Return the times of these stamps, none of which may still be waiting for its event.

    ``offset_us`` is the device's clock minus the host's, and is used for the marks before the first event.
    With an offset of 1000, the kinds of mark get these times:

        mark                          host   device   unplaced
        has an event                  100    1150     no         the event's own time
        follows no queued work        120    1150     no         1120, but not before the event that precedes it
        found the pool empty          200    1150     yes        unknown, so the last known time stands in
        has an event                  300    1400     yes        exact, but the time since the mark before is not

    A mark that follows no queued work is given no event, since the GPU has nothing new to finish there.
    """
    host = host_times(stamps)
    offsets = np.empty(len(stamps), np.int64)
    event_times = np.full(len(stamps), np.nan)  # NaN for a mark without an event
    is_unknown = np.zeros(len(stamps), bool)  # true from a mark that found the pool empty until the next event
    after_unplaced = False
    for index, stamp in enumerate(stamps):
        if isinstance(stamp, Stamp):
            if stamp.device_us is not None and stamp.lag_us is not None:
                event_times[index] = stamp.device_us
                # `EventClock` keeps correcting the offset. Recover the one that it had when it read this event.
                offset_us = stamp.device_us - stamp.lag_us - stamp.host_us
                after_unplaced = False
            after_unplaced |= stamp.is_unplaced
        offsets[index] = offset_us
        if after_unplaced:
            is_unknown[index] = True

    # A mark without an event is taken to have no lag, but the device cannot have passed it after the next event.
    # Event times rise and `fmin` skips NaN, so a running minimum from the end finds each mark's next event.
    host_on_device = host + offsets
    next_event = np.fmin.accumulate(event_times[::-1])[::-1]
    times = np.where(np.isnan(event_times), np.fmin(host_on_device, next_event), event_times)

    # Marks after the last event come here only once the clock has given up on the device. They keep the host's times.
    is_unknown &= ~np.isnan(next_event)
    # The running maximum raises each time to at least the one before, so an unknown mark gets the last known time.
    # Unknown marks at the very start stay at `_LONG_AGO`, and `reducer.py` raises them to the last time it has seen.
    times[is_unknown] = _LONG_AGO
    device = np.maximum.accumulate(times).astype(np.int64)

    unplaced = is_unknown.copy()
    unplaced[1:] |= is_unknown[:-1]  # the time between two marks is unknown if either end is
    return Readings(host, device, device - host_on_device, unplaced)
