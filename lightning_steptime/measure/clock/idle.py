"""Works out when the GPU was idle, and which source lines made it so, without a profiler.

The host queues kernels, and the GPU runs them later. While the GPU lags behind the host, it has work. Once it has
"caught up", its queue is empty and it can go only at the host's pace. This module turns that into columns of a step's
row, all in microseconds. A column is named after a bucket, which is a phase of the step such as ``data``.

Every step is timed in stretches, from one timestamp to the next. For a stretch that ends with the GPU caught up:

- ``idle/data`` gets the time, if such code queues no kernels. The GPU then had nothing to do.
- ``caught_up/forward`` gets it otherwise. The GPU may have run short kernels, or the host may have waited for it.

A few steps are also traced line by line, and these settle what the timestamps leave open. ``queued_columns`` checks
that the code really queued no kernels. ``traced_step_columns`` tells the host's waits from the GPU's idle time.
"""

from collections import defaultdict
from typing import NamedTuple

from lightning_steptime.measure.clock.positions import Position
from lightning_steptime.measure.clock.samples import DeviceUse, Sample
from lightning_steptime.record.buckets import CAUGHT_UP, IDLE, QUEUED, SYNC_IDLE, SYNC_WAIT, TRACED, Row

QUEUE_NO_WORK = frozenset({"data", "loader_start", "logging", "checkpoint", "other"})
"""The kinds of work that are assumed to queue no kernels."""
# Queued work is reported only if it exceeds both this time and this share of its stretch.
_MIN_QUEUED_US = 500
_MIN_QUEUED_SHARE = 0.05


class TracedStretch(NamedTuple):
    """One stretch of a traced step, divided into samples that each belong to one source line."""

    bucket: str
    work: str
    """Usually the bucket's name. But fetching a validation batch, for one, is ``data`` in the bucket ``validation``."""
    samples: list[Sample]

    def uses(self) -> list[DeviceUse]:
        """Return three times in microseconds for each sample.

        The host ``waited`` for the GPU, the GPU was ``paced`` by the host, and the sample ``queued`` work for the GPU.
        """
        return [sample.device_use(is_loading=self.work in ("data", "loader_start")) for sample in self.samples]


def idle_column(position: Position) -> str | None:
    """Return the column that gets a stretch's time if it ends with the GPU caught up. Set-up has no such column.

    ``position`` says where in the step the stretch lies, by the same ``bucket`` and ``work`` as a ``TracedStretch``.
    """
    if position.bucket == "setup":
        return None
    return (IDLE if position.work in QUEUE_NO_WORK else CAUGHT_UP) + position.bucket


def queued_columns(stretch: TracedStretch) -> Row:
    """Return a column such as ``queued/data`` if kernels were queued where none are expected, as by a GPU loader.

    The report then does not count that bucket's ``idle/`` time as idle.
    """
    if stretch.work not in QUEUE_NO_WORK:
        return {}
    queued_us = sum(use.queued for use in stretch.uses())
    stretch_us = sum(sample.host_ns for sample in stretch.samples) // 1000
    is_notable = queued_us > max(_MIN_QUEUED_US, _MIN_QUEUED_SHARE * stretch_us)
    return {QUEUED + stretch.bucket: queued_us} if is_notable else {}


def traced_step_columns(stretches: list[TracedStretch]) -> Row:
    """Return what each synchronizing line, such as ``loss.item()``, cost in a step that was traced whole.

    Such a line costs twice. First the host waits until the GPU has emptied its queue. Then the GPU goes at the host's
    pace until the host is ahead again, and that time is blamed on the latest line that waited. If a line waits for
    8 ms, and the GPU then stands still through 3 ms of data loading, the columns are::

        "sync_wait/train.py:40 main": 8000
        "sync_idle/data/train.py:40 main": 3000
        "traced/data": 3000    # all time at the host's pace, whether or not a line is to blame

    ``traced_length`` is the traced step's length on the GPU, which shows how much longer it was than a usual step.
    """
    samples = [(each.bucket, *pair) for each in stretches for pair in zip(each.samples, each.uses(), strict=True)]
    # A wait in the bucket `comm` is a wait for other ranks, so no line is blamed for it, here or below.
    lines_that_waited = [sample.line.place for bucket, sample, use in samples if use.waited and bucket != "comm"]
    # The step's first samples follow the previous step's last wait. Steps repeat, so this step's last wait stands in.
    blamed_line = lines_that_waited[-1] if lines_that_waited else None
    columns: Row = defaultdict(int)
    for bucket, sample, use in samples:
        paced_us = max(0, use.paced - sample.tracing_ns // 1000)  # without the time that the tracer itself added
        columns["traced_length"] += paced_us + use.queued
        if paced_us:
            columns[TRACED + bucket] += paced_us
        if paced_us and blamed_line is not None:
            columns[f"{SYNC_IDLE}{bucket}/{blamed_line}"] += paced_us
        if use.waited and bucket != "comm":
            blamed_line = sample.line.place
            columns[SYNC_WAIT + blamed_line] += use.waited
    return columns
