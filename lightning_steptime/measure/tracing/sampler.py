"""Cuts traced time into samples, each charged to one of the user's lines, and accounts for the tracer's own cost.

Tracing slows Python down, so a raw interval would overstate its line. The tracer's longer jobs are timed, and reported
to ``discount``. The cost of its events (calls, returns and lines) is estimated from their count. Both costs are
subtracted from the sample. They are also summed, with a safety margin, in ``spent_ns``: the tracer stops when that sum
nears its budget, which is the time that the trace may add to the run.

Take 1000 us of plain Python, with 50 us discounted and 200 events of 0.5 us each. The line gets 1000 - 50 - 100 = 850
us, and ``spent_ns`` grows by 50 + 3 * 100 = 350 us, plus the time that ``charge`` itself takes.
"""

import gc
from collections.abc import Callable

from lightning_steptime.measure.clock.event_clock import EventClock
from lightning_steptime.measure.clock.samples import Sample
from lightning_steptime.measure.clock.stamps import Stamp
from lightning_steptime.record.lines import Line
from lightning_steptime.record.stacks import Stack

LONG_CALL_NS = 500_000  # a call that lasts this long is checked for having waited for the GPU
# Even untraced, a call into torch costs some microseconds at any tensor size. The call makes several events, so this
# much for each event estimates that fixed cost. The rest of the time is the arithmetic.
_CALLING_COST_PER_EVENT_NS = 1_000
_LONGEST_OWN_WORK_NS = 150_000  # any longer means that the thread was descheduled, which must not use up the budget
_MOST_TRACING_SHARE = 0.97  # of a sample; the tightest loops run some 30 times slower under the tracer
# The budget is charged this multiple of the events' estimated cost, in case that is too low. Plain Python varies most.
_MARGIN_IN_TENSOR_WORK = 1.25
MARGIN_IN_PYTHON = 3


class Sampler:
    """Collects one trace's samples. One is always open, and the tracer calls ``charge`` to end it and begin the next.

    ``event_ns`` is the cost of one event. ``clock`` is given only on a GPU. There each sample has stamps (CUDA events)
    at its start and its end. A sample that ends in a long call has a third stamp, behind the kernels that were queued
    before the call. If the call ended just when the device passed that stamp, the call was waiting for the device.
    """

    def __init__(self, now: Callable[[], int], event_ns: float, clock: EventClock | None) -> None:
        self._now = now
        self._event_ns = event_ns
        self._clock = clock
        self.samples: list[Sample] = []
        self._collections_before = _count_collections()
        self._events_before = 0.0
        self._discounted_ns = 0  # during the open sample
        self._start_stamp = clock.stamp() if clock else None
        self._after_launch: Stamp | None = None  # from the latest `follow_queue` in the open sample
        self.began = now()
        """When the open sample began."""
        self.spent_ns = 0
        """The most that the tracing can have added to all samples so far."""

    def discount(self, since: int, most_ns: int = _LONGEST_OWN_WORK_NS) -> None:
        """Leave the tracer's work since ``since`` out of the open sample. Up to ``most_ns`` of it counts as spent."""
        own_ns = self._now() - since
        self._discounted_ns += own_ns
        self.spent_ns += min(most_ns, own_ns)

    def follow_queue(self) -> None:
        """Stamp the end of the device's queue after a possible kernel launch, in case the next call is a long one.

        Only the latest such stamp is needed, so ``stamp_again`` discards the one before and reuses its CUDA event.
        """
        if self._clock and not self._clock.is_busy:  # busy: the tracer has interrupted one of the clock's own calls
            self._after_launch = self._clock.stamp_again(self._after_launch)

    def charge(
        self, line: Line, module: str, stack: Stack, until: int, events: float, call_ns: int, is_torch_call: bool
    ) -> None:
        """End the open sample at the time ``until``, charge it to ``line``, and begin the next.

        ``events`` is the tracer's count of events so far, each weighted by its cost. ``call_ns`` is the length of the
        call or operator with which the sample ends, or 0 if the tracer cuts the sample at another point.
        """
        called_at = self._now()
        elapsed_ns = max(0, until - self.began - self._discounted_ns)
        new_events = events - self._events_before
        event_cost_ns = new_events * self._event_ns
        subtracted_ns = round(min(_MOST_TRACING_SHARE * elapsed_ns, event_cost_ns))
        collections = _count_collections()
        host_ns = elapsed_ns - subtracted_ns
        tracing_ns = subtracted_ns + self._discounted_ns
        sample = Sample(line, host_ns, tracing_ns, collections - self._collections_before, module=module, stack=stack)
        if line.is_tensor_work:
            sample.arithmetic_ns = max(0, host_ns - round(new_events * _CALLING_COST_PER_EVENT_NS))
        if self._clock and not self._clock.is_busy:
            sample.start = self._start_stamp
            if call_ns >= LONG_CALL_NS:
                sample.before_call = self._after_launch or self._start_stamp
                sample.call_us = call_ns // 1000
                sample.is_torch_call = is_torch_call
                self._after_launch = None  # the sample keeps this stamp, so `stamp_again` must not discard it
            sample.end = self._start_stamp = self._clock.stamp_again(self._after_launch)
            self._after_launch = None
        self.samples.append(sample)
        self._collections_before = collections
        self._events_before = events
        self._discounted_ns = 0
        self.began = self._now()
        # The time for taking this sample lies between two samples, and is booked as this one's tracing cost.
        sample.tracing_ns += self.began - (until if call_ns else called_at)
        margin = _MARGIN_IN_TENSOR_WORK if line.is_tensor_work else MARGIN_IN_PYTHON
        self.spent_ns += round(min(elapsed_ns, margin * event_cost_ns))
        self.spent_ns += min(_LONGEST_OWN_WORK_NS, self.began - called_at)

    def take(self) -> list[Sample]:
        """Return the samples since the last call, and forget them."""
        samples = self.samples
        self.samples = []
        return samples


def _count_collections() -> int:
    """Return the number of garbage collections so far. The difference over a sample shows which line sets them off."""
    young, middle, old = gc.get_stats()
    return int(young["collections"] + middle["collections"] + old["collections"])
