"""Defines stamps, which hold the times at which the host and the GPU passed a mark (a point in the run).

They let GPU work be timed without waiting for it: a CUDA event is queued at the mark, and its time is read later.
The GPU runs queued work later than the host issues it. That delay is the lag. A stretch is the time between two marks.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.int64]

# A lag of up to this latency, plus this share of the stretch, counts as no lag.
_LATENCY_US = 50
_LAG_SHARE = 0.05
_LONG_AGO = -(1 << 50)  # earlier than any real time


class Stamp:
    """One mark's CUDA event and times. ``EventClock`` sets ``device_us`` and ``lag_us`` once the event finishes."""

    __slots__ = ("device_us", "event", "host_us", "is_unplaced", "lag_us", "since", "unfinished_at_us")

    def __init__(self, host_us: int) -> None:
        self.host_us = host_us
        self.unfinished_at_us = host_us
        """The latest time on the host at which the device is known not to have passed it."""
        self.event: Any = None
        self.since: Any = None
        """On a side stream, the event that it is measured from. Then ``device_us`` is that duration."""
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
    """Whether the device time of the stretch that ends at each mark is unknown, because the events ran out."""


def is_caught_up(elapsed_us: Any, lag_us: Any) -> Any:
    """Tell whether the device had finished its queued work at the end of a stretch, or of each in an array."""
    return lag_us <= _LATENCY_US + _LAG_SHARE * elapsed_us


def host_times(stamps: Sequence[Stamp | int]) -> Integers:
    """Return the host's microseconds. A plain number is a stamp without an event, in nanoseconds."""
    return np.array([stamp // 1000 if isinstance(stamp, int) else stamp.host_us for stamp in stamps], np.int64)


def device_readings(stamps: Sequence[Stamp | int], offset_us: int) -> Readings:
    """Return the times of stamps whose events have finished. ``offset_us`` is the device's clock minus the host's.

    There are three kinds of mark:

    - One with an event has that event's time.
    - One that needed no event was passed when the host passed it, but within the times of the events on either side.
    - From one that found no free event up to the next event, the times are unknown. These marks get the time of the
      last known mark, and the stretches on both sides of them are flagged as ``unplaced``.
    """
    host = host_times(stamps)
    offsets = np.empty(len(stamps), np.int64)
    exact = np.full(len(stamps), np.nan)
    is_unknown = np.zeros(len(stamps), bool)
    after_unplaced = False
    for index, stamp in enumerate(stamps):
        if isinstance(stamp, Stamp):
            if stamp.device_us is not None and stamp.lag_us is not None:
                exact[index] = stamp.device_us
                offset_us = stamp.device_us - stamp.lag_us - stamp.host_us
                after_unplaced = False
            after_unplaced |= stamp.is_unplaced
        offsets[index] = offset_us
        if after_unplaced:
            is_unknown[index] = True
    host_on_device = host + offsets
    next_event = np.fmin.accumulate(exact[::-1])[::-1]  # for each mark, the time of the first event from there on
    times = np.where(np.isnan(exact), np.fmin(host_on_device, next_event), exact)
    is_unknown &= ~np.isnan(next_event)
    times[is_unknown] = _LONG_AGO
    device = np.maximum.accumulate(times).astype(np.int64)  # raises each time to at least the one before
    unplaced = is_unknown.copy()
    unplaced[1:] |= is_unknown[:-1]
    return Readings(host, device, device - host_on_device, unplaced)
