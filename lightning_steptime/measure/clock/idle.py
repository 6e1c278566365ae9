"""Works out when the GPU was idle, from how far it lagged behind the host.

A stretch is the time between two marks (timestamped events), and belongs to one bucket (a phase, such as ``data``). If
it ends with the GPU caught up, the host set its pace. In a bucket that queues no work, the GPU was then idle
throughout. Elsewhere it may have run short kernels, or been waited for; steps traced line by line tell those apart.
"""

from collections import defaultdict
from typing import NamedTuple

from lightning_steptime.measure.clock.positions import Position
from lightning_steptime.measure.clock.samples import DeviceUse, Sample
from lightning_steptime.record.buckets import CAUGHT_UP, IDLE, QUEUED, SYNC_IDLE, SYNC_WAIT, TRACED, Row

QUEUE_NO_WORK = frozenset({"data", "loader_start", "logging", "checkpoint", "other"})
# Queued work is reported only if it exceeds both this time and this share of its stretch.
_MIN_QUEUED_US = 500
_MIN_QUEUED_SHARE = 0.05


class TracedStretch(NamedTuple):
    """A tracer's samples between two marks, with the bucket and the kind of work."""

    bucket: str
    work: str
    samples: list[Sample]

    def uses(self) -> list[DeviceUse]:
        return [sample.device_use(is_loading=self.work in ("data", "loader_start")) for sample in self.samples]


def idle_column(position: Position) -> str | None:
    """Return the column for a stretch that ends with the GPU caught up: ``IDLE`` if its kind queues no work."""
    if position.bucket == "setup":
        return None
    return (IDLE if position.work in QUEUE_NO_WORK else CAUGHT_UP) + position.bucket


def queued_columns(stretch: TracedStretch) -> Row:
    """Return a column for GPU work that was queued where none is expected, as by a loader that uses the GPU."""
    if stretch.work not in QUEUE_NO_WORK:
        return {}
    queued = sum(use.queued for use in stretch.uses())
    length = sum(sample.host_ns for sample in stretch.samples) // 1000
    return {QUEUED + stretch.bucket: queued} if queued > max(_MIN_QUEUED_US, _MIN_QUEUED_SHARE * length) else {}


def traced_step_columns(stretches: list[TracedStretch]) -> Row:
    """Return what each synchronizing line (such as ``loss.item()``) cost, in a step that was traced whole.

    A synchronization costs twice. The host waits for the GPU (``SYNC_WAIT``). The GPU's queue is then empty, so it
    goes at the host's pace for a while (``SYNC_IDLE``), which is blamed on the latest line that waited. ``TRACED`` has
    all such host-paced time by bucket. Waits in ``comm`` are for other ranks, and blame no line.
    """
    seen = [(each.bucket, *pair) for each in stretches for pair in zip(each.samples, each.uses(), strict=True)]
    waits = [sample.line.place for bucket, sample, use in seen if use.waited and bucket != "comm"]
    last_wait = waits[-1] if waits else None  # steps repeat, so this one began after the same line's wait
    columns: Row = defaultdict(int)
    for bucket, sample, use in seen:
        paced = max(0, use.paced - sample.tracing_ns // 1000)
        columns["traced_length"] += paced + use.queued
        if paced:
            columns[TRACED + bucket] += paced
        if paced and last_wait is not None:
            columns[f"{SYNC_IDLE}{bucket}/{last_wait}"] += paced
        if use.waited and bucket != "comm":
            last_wait = sample.line.place
            columns[SYNC_WAIT + last_wait] += use.waited
    return columns
