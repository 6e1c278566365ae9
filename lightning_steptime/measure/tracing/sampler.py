"""Turns the line tracer's events into samples: intervals of time, each charged to one of the user's lines.

The estimated cost of the tracing itself is subtracted from each sample.
"""

import gc
from collections.abc import Callable

from lightning_steptime.measure.clock.event_clock import EventClock
from lightning_steptime.measure.clock.samples import Sample
from lightning_steptime.measure.clock.stamps import Stamp
from lightning_steptime.record.lines import Line
from lightning_steptime.record.stacks import Stack

LONG_CALL_NS = 500_000
_OVERHEAD_OF_AN_EVENT_NS = 1_000  # a call into torch makes several events, and costs some microseconds at any size
_LONGEST_OWN_WORK_NS = 150_000  # any longer means that the thread was descheduled, which must not end the trace
_MOST_TRACING_SHARE = 0.97  # of a sample; the tightest loops run some 30 times slower under the tracer
# The budget is charged this multiple of the events' estimated cost, in case that is too low. Plain Python varies most.
_MARGIN_IN_TENSOR_WORK = 1.25
MARGIN_IN_PYTHON = 3


class Sampler:
    """Collects one trace's samples. One is always open, and the tracer calls ``charge`` to end it and begin the next.

    On a GPU, each sample has stamps (CUDA events) at its start and its end, which show what the device did in it. One
    that ends in a long call has a third from before that call, which shows whether the call waited for the device.
    """

    def __init__(self, now: Callable[[], int], event_ns: float, clock: EventClock | None) -> None:
        self._now = now
        self._event_ns = event_ns
        self._clock = clock
        self.samples: list[Sample] = []
        self._collections = _count_collections()
        self._events = 0.0  # the tracer's count when the open sample began
        self._own_ns = 0  # the time given to `discount` during the open sample
        self._start = clock.stamp() if clock else None
        self._after_launch: Stamp | None = None
        self.began = now()
        """When the open sample began."""
        self.spent_ns = 0
        """The most that the tracing can have added to all samples so far."""

    def discount(self, since: int, most_ns: int = _LONGEST_OWN_WORK_NS) -> None:
        """Leave the time from ``since`` until now out of the open sample. Up to ``most_ns`` of it counts as spent."""
        own_ns = self._now() - since
        self._own_ns += own_ns
        self.spent_ns += min(most_ns, own_ns)

    def follow_queue(self) -> None:
        """Stamp the end of the device's queue, after a call that may have added to it. It reuses one event."""
        if self._clock and not self._clock.is_busy:
            self._after_launch = self._clock.stamp_again(self._after_launch)

    def charge(
        self, line: Line, module: str, stack: Stack, until: int, events: float, call_ns: int, is_torch_call: bool
    ) -> None:
        """End the open sample at ``until``, and begin the next.

        ``events`` is the tracer's count of events so far. ``call_ns`` is the time between its last two events.
        """
        called_at = self._now()
        elapsed = max(0, until - self.began - self._own_ns)
        estimate = (events - self._events) * self._event_ns
        added = round(min(_MOST_TRACING_SHARE * elapsed, estimate))
        collections = _count_collections()
        sample = Sample(
            line, elapsed - added, added + self._own_ns, collections - self._collections, module=module, stack=stack
        )
        if line.is_tensor_work:
            sample.arithmetic_ns = max(0, sample.host_ns - round((events - self._events) * _OVERHEAD_OF_AN_EVENT_NS))
        if self._clock and not self._clock.is_busy:
            sample.start = self._start
            if call_ns >= LONG_CALL_NS:
                sample.before_call = self._after_launch or self._start
                sample.call_us = call_ns // 1000
                sample.is_torch_call = is_torch_call
                self._after_launch = None
            sample.end = self._start = self._clock.stamp_again(self._after_launch)
            self._after_launch = None
        self.samples.append(sample)
        self._collections = collections
        self._events = events
        self._own_ns = 0
        self.began = self._now()
        sample.tracing_ns += self.began - (until if call_ns else called_at)  # the cost of taking this sample
        margin = _MARGIN_IN_TENSOR_WORK if line.is_tensor_work else MARGIN_IN_PYTHON
        self.spent_ns += round(min(elapsed, margin * estimate))
        self.spent_ns += min(_LONGEST_OWN_WORK_NS, self.began - called_at)

    def take(self) -> list[Sample]:
        """Return the samples since the last call, and forget them."""
        samples = self.samples
        self.samples = []
        return samples


def _count_collections() -> int:
    young, middle, old = gc.get_stats()
    return int(young["collections"] + middle["collections"] + old["collections"])
