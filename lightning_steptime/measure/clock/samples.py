"""Defines the line tracer's samples, and sums them into the times of the costliest lines, submodules and call stacks.

A sample is a short stretch of time that is charged to one of the user's lines. On a CPU its length is that line's cost.
On a GPU it is not: a line that queues a slow kernel returns at once, and a later ``loss.item()`` does the waiting.

So on a GPU a sample also has stamps. A stamp is a CUDA event, put in the device's queue at a known time on the host.
Its ``device_us`` is when the device reached it, and its ``lag_us`` is how long after the host that was. A lag near zero
means that the queue was empty, which ``is_caught_up(length, lag)`` tests with a tolerance that grows with the length.
``Sample.device_use`` works out from the stamps whether the host waited for the device, or the device for the host.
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
# A submodule or stack with less than this share of the time is added to its parent or caller.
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
    start: Stamp | None = None  # the stamps are None without a GPU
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
        """Return the sample's time by the device's clock, or None without stamps.

        Tracing slows the host, and so delays the device only while it goes at the host's pace. That much is subtracted.
        """
        if not (self.start and self.end) or self.start.device_us is None or self.end.device_us is None:
            return None
        elapsed = 1000 * (self.end.device_us - self.start.device_us)
        return max(0, elapsed - min(self.tracing_ns, 1000 * self.device_use().paced))

    def device_use(self, is_loading: bool = False) -> DeviceUse:
        """Work out from the stamps, which the device must have passed, what it was doing. Without stamps, all is 0.

        A sample has up to two parts: from ``start`` to ``before_call``, and then one long call up to ``end``.
        For example, a line queues 5 ms of kernels and then calls ``item()``, with these times in microseconds:

            stamp         host   device    lag
            start            0        0      0
            before_call    100     5000   4900    the device is behind, so 4900 were ``queued``
            end           5030     5030      0    the call ended just after that work, so it ``waited`` for 4930

        If the call had been a sleep of 20 ms, the device would have passed ``end`` 15 ms after ``before_call``. The
        call then did not wait, and those 15 ms were ``paced``. ``is_loading`` says that this is a data loader's code.
        """
        start = self.start
        before = self.before_call or self.end  # without a long call, the first part is the whole sample
        end = self.end
        if not (start and before and end) or start.device_us is None or before.device_us is None:
            return DeviceUse()
        if end.device_us is None or end.lag_us is None or before.lag_us is None:
            return DeviceUse()
        first_part_us = before.device_us - start.device_us
        # The lag is the work left in the queue. What exceeds this part's time on the device is from earlier samples.
        queued = 0 if is_caught_up(0, before.lag_us) else min(first_part_us, before.lag_us)
        paced = first_part_us if is_caught_up(first_part_us, before.lag_us) else 0
        # A call that returned while the device was still behind has not waited for it to finish.
        if self.before_call and is_caught_up(self.call_us, end.lag_us):
            after_earlier_work_us = end.device_us - before.device_us
            # A call outside torch may end by chance just when the device does. So its margin is narrower, and in a data
            # loader it never counts as a wait.
            margin = _WAKE_UP_US + self.call_us * (_WAKE_UP_SHARE_IN_TORCH if self.is_torch_call else _WAKE_UP_SHARE)
            if after_earlier_work_us < margin and (self.is_torch_call or not is_loading):
                return DeviceUse(waited=self.call_us, paced=paced, queued=queued)
            # The call outlasted the earlier work, so the device stood idle. That is not known of a torch call, which
            # may have queued a long kernel itself and waited for that.
            if not self.is_torch_call:
                paced += after_earlier_work_us
        return DeviceUse(waited=0, paced=paced, queued=queued)


def line_columns(samples: list[Sample], part: str) -> Row:
    """Sum the samples of one phase into named columns, which are added to the step's row in the record.

    ``part`` names the phase: a bucket such as "forward", a hook, or a part of validation. Times are in microseconds,
    and those under 1 are left out. The columns begin with these prefixes:

        line/          the time of each of the costliest lines
        tracing/       what tracing added at such a line, which is not included in the line's time
        module/        the time of a submodule, as in "module/forward/encoder.layers.0"
        stack/         the time of a call stack
        arithmetic/    the phase's time in tensor work itself, without the cost of calling it
        collections/   the number of garbage collections at a line
    """
    times: Counter[Line] = Counter()
    tracing: Counter[Line] = Counter()
    collections: Counter[Line] = Counter()
    modules: Counter[str] = Counter()
    stacks: Counter[Stack] = Counter()
    arithmetic = 0
    for sample in samples:
        line = sample.line
        nanoseconds = sample.host_ns
        if sample.end and part in COMPUTE_BUCKETS:
            # Forward or backward on a GPU: a line costs what its kernels take, so the device's clock counts.
            nanoseconds = sample.device_ns() or 0
            if sample.device_use().queued > _WAKE_UP_US:  # it has queued kernels, even if no torch call was seen
                line = line._replace(is_tensor_work=True)
        elif sample.end and (line.is_tensor_work or sample.device_use(is_loading=part == "data").waited):
            # Any other phase on a GPU goes by the host's clock. There a call into torch, or a wait for the device, may
            # last as long as the kernels that other lines have queued. This line is not to blame, so it is left out.
            continue
        else:  # plain time on the host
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
    # NOT_TRACED has the time after the tracer stopped early. Stacks are kept only if that is less than half.
    is_mostly_traced = 2 * times[NOT_TRACED] < times.total()
    if is_mostly_traced:
        kept = without_small(stacks, _SMALLEST_STACK_SHARE)
        columns |= {STACK + stack_key(part, stack): ns // 1000 for stack, ns in kept.items() if ns >= 1000}
    if arithmetic and part in (*COMPUTE_BUCKETS, "optimizer"):
        columns[ARITHMETIC + part] = arithmetic // 1000
    return columns | {COLLECTIONS + line.key(part): count for line, count in collections.items() if count}


def _without_small(modules: Counter[str]) -> Counter[str]:
    """Give each small submodule's time to its parent, in place, so that a row has few columns.

    The deepest go first, so "encoder.0.norm" joins "encoder.0" before that is judged. The whole model's path is "".
    """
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
