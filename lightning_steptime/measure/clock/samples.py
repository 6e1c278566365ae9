"""Defines the line tracer's samples, and sums them into columns for the costliest lines, submodules and stacks.

On a GPU, a sample has stamps (CUDA events with the host's time) that show whether the host waited for the device. A
stamp's lag is how far the device was behind the host. A ``part`` is a phase of the step (a bucket) or a hook in one.
"""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from lightning_steptime.measure.clock.stamps import Stamp, is_caught_up
from lightning_steptime.record.buckets import (
    ARITHMETIC,
    COLLECTIONS,
    COMPUTE_BUCKETS,
    LINE,
    MODULE,
    STACK,
    TRACING,
    Row,
)
from lightning_steptime.record.lines import NO_LINE, NOT_TRACED, Line
from lightning_steptime.record.stacks import Stack, stack_key, without_small

INTERVAL_NS = 100_000  # the tracer's sampling interval
_LINES_PER_BUCKET = 12
_SMALLEST_MODULE_SHARE = 0.004
_SMALLEST_STACK_SHARE = 0.03
# A call that waits for the device returns a little after the queue empties: within this time plus a share of the call.
_WAKE_UP_US = 100
_WAKE_UP_SHARE = 0.04
_WAKE_UP_SHARE_IN_TORCH = 0.3


class DeviceUse(NamedTuple):
    """What the device did during one sample, in microseconds."""

    waited: int = 0
    """The time that the host waited for the device to finish all its work."""
    paced: int = 0
    """The time in which the device had caught up, and so went at the host's pace."""
    queued: int = 0
    """The work that the sample is sure to have queued."""


@dataclass(slots=True)
class Sample:
    """A stretch of the traced thread's time, and the line that it is charged to."""

    line: Line
    host_ns: int
    """The host's time without ``tracing_ns``, which is what the tracing is estimated to have added."""
    tracing_ns: int
    collections: int  # garbage collections
    start: Stamp | None = None
    end: Stamp | None = None
    before_call: Stamp | None = None
    """If the stretch ended in one long call or operator, this stamp follows all the work queued before that."""
    call_us: int = 0  # that call's length on the host
    is_torch_call: bool = False
    module: str | None = None
    """The path of the submodule whose work it is. It is None if the trace did not cover the whole stretch."""
    stack: Stack = ()
    arithmetic_ns: int = 0
    """The part of ``host_ns`` that is tensor work itself, and not the cost of calling it."""

    def device_ns(self) -> int | None:
        """Return the sample's time by the device's clock, without the tracing that the device had to wait for."""
        if not (self.start and self.end) or self.start.device_us is None or self.end.device_us is None:
            return None
        elapsed = 1000 * (self.end.device_us - self.start.device_us)
        return max(0, elapsed - min(self.tracing_ns, 1000 * self.device_use().paced))

    def device_use(self, is_loading: bool = False) -> DeviceUse:
        """Work out from the stamps, which the device must have passed, what it was doing. Without stamps, all is 0.

        Up to the long call (or the end), the device either kept up (``paced``) or was left with a backlog (``queued``).
        The call itself ``waited`` if it returned just as that backlog was finished. Other work may end then by chance,
        so the margin is narrow outside torch, and with ``is_loading`` (in a data loader) only torch's calls count.
        """
        start = self.start
        before = self.before_call or self.end
        end = self.end
        if not (start and before and end) or start.device_us is None or before.device_us is None:
            return DeviceUse()
        if end.device_us is None or end.lag_us is None or before.lag_us is None:
            return DeviceUse()
        elapsed = before.device_us - start.device_us
        queued = 0 if is_caught_up(0, before.lag_us) else min(elapsed, before.lag_us)
        paced = elapsed if is_caught_up(elapsed, before.lag_us) else 0
        if self.before_call and is_caught_up(self.call_us, end.lag_us):
            in_call = end.device_us - before.device_us
            margin = _WAKE_UP_US + self.call_us * (_WAKE_UP_SHARE_IN_TORCH if self.is_torch_call else _WAKE_UP_SHARE)
            if in_call < margin and (self.is_torch_call or not is_loading):
                return DeviceUse(waited=self.call_us, paced=paced, queued=queued)
            if not self.is_torch_call:  # a torch call may instead have queued a long kernel and waited for it
                paced += in_call
        return DeviceUse(waited=0, paced=paced, queued=queued)


def line_columns(samples: list[Sample], part: str) -> Row:
    """Return the columns for the costliest lines, submodules and stacks of one stretch in ``part``."""
    times: Counter[Line] = Counter()
    tracing: Counter[Line] = Counter()
    collections: Counter[Line] = Counter()
    modules: Counter[str] = Counter()
    stacks: Counter[Stack] = Counter()
    arithmetic = 0
    for sample in samples:
        line = sample.line
        nanoseconds = sample.host_ns
        # Only on a GPU has a sample an `end`. Forward and backward then go by the device's clock.
        if sample.end and part in COMPUTE_BUCKETS:
            nanoseconds = sample.device_ns() or 0
            if sample.device_use().queued > _WAKE_UP_US:
                line = line._replace(is_tensor_work=True)
        elif sample.end and (line.is_tensor_work or sample.device_use(is_loading=part == "data").waited):
            continue  # on the host, a call into torch takes as long as the kernels queued before it
        else:
            tracing[line] += sample.tracing_ns
        times[line] += nanoseconds
        stacks[sample.stack] += nanoseconds
        arithmetic += sample.arithmetic_ns
        collections[line] += sample.collections
        if sample.module is not None and part in COMPUTE_BUCKETS:
            modules[sample.module] += nanoseconds
    costliest = Counter(dict(times.most_common(_LINES_PER_BUCKET)))
    costliest[NO_LINE] += times.total() - costliest.total()  # all other lines together
    columns: Row = {LINE + line.key(part): ns // 1000 for line, ns in costliest.items() if ns >= 1000}
    columns |= {TRACING + line.key(part): tracing[line] // 1000 for line in costliest if tracing[line] >= INTERVAL_NS}
    columns |= {f"{MODULE}{part}/{path}": ns // 1000 for path, ns in _without_small(modules).items() if ns >= 1000}
    is_mostly_traced = 2 * times[NOT_TRACED] < times.total()
    if is_mostly_traced:
        kept = without_small(stacks, _SMALLEST_STACK_SHARE)
        columns |= {STACK + stack_key(part, stack): ns // 1000 for stack, ns in kept.items() if ns >= 1000}
    if arithmetic and part in (*COMPUTE_BUCKETS, "optimizer"):
        columns[ARITHMETIC + part] = arithmetic // 1000
    return columns | {COLLECTIONS + line.key(part): count for line, count in collections.items() if count}


def _without_small(modules: Counter[str]) -> Counter[str]:
    """Give each small submodule's time to its parent, so that a row has few columns."""
    least = _SMALLEST_MODULE_SHARE * modules.total()
    for depth in range(max((path.count(".") for path in modules), default=0), -1, -1):
        for path in [path for path, ns in modules.items() if path and path.count(".") == depth and ns < least]:
            modules[path.rpartition(".")[0]] += modules.pop(path)
    return modules


def tracing_us(samples: list[Sample], is_device_clock: bool) -> int:
    """Return what the tracing added to the samples. A device with work in its queue is not held up by it."""
    if is_device_clock:
        return sum(min(sample.tracing_ns // 1000, sample.device_use().paced) for sample in samples)
    return sum(sample.tracing_ns for sample in samples) // 1000
