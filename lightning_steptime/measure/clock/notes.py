"""Adds rare events to the rows of timings, one at a time, while ``reduce`` sums all ordinary time in bulk.

Training leaves marks, which are timestamped events. The time between two marks is a stretch. Each stretch is charged to
one bucket (a phase, such as ``data``) in one row (the timings of a step, or of the time before or after a step).
Some marks, the notes, also carry a value. This file turns the notes, and the process's pauses, into further columns:

    a block that the user has named "loss" takes 300 us     section/loss += 300
    a loader gives a batch                                  loader/0/data_fetches += 1
    Adam steps, after 900 us of compute                     by_optimizer/Adam += 900
    a garbage collection takes 50 us in forward             gc += 50, and paused/forward += 50
    the line tracer hands in its samples                    line/... columns, and the tracer's cost moves to logging

Marks are reduced in batches, and a batch can end in the middle of a step. ``OpenNotes`` bridges two batches.
All times are microseconds. On a GPU they are by the device's clock, unless they are said to be the host's.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from lightning_steptime.measure.clock import idle, marks
from lightning_steptime.measure.clock.positions import ROWS_PER_STEP, STEP, Position
from lightning_steptime.measure.clock.samples import Sample, line_columns, tracing_us
from lightning_steptime.measure.clock.stamps import Integers, Readings
from lightning_steptime.record.buckets import (
    BUCKETS,
    BY_OPTIMIZER,
    IDLE,
    OWN_LOGGING,
    OWN_TRACING,
    PAUSED,
    SECTION,
    SECTION_AT,
    VALIDATION,
    Row,
    under,
)

_COMPUTE = ("forward", "backward", "optimizer")


class Pause(NamedTuple):
    """A garbage collection, compilation or the like that held up the process, in the host's microseconds."""

    cause: str
    length: int
    end: int


@dataclass(frozen=True)
class OpenNotes:
    """The state that is carried over from one batch of marks to the next."""

    sections: dict[str, tuple[int, ...]] = field(default_factory=dict)
    """By name, when each open section was entered. There are several times if it is nested in itself."""
    traced: tuple[idle.TracedStretch, ...] = ()
    """On a GPU, the stretches with a tracer's samples in the step that has not ended yet."""
    lag: int = 0
    """How far the GPU was behind the host at the last mark."""
    earlier: tuple[list[Position], Integers] | None = None
    """On a GPU, the positions and lengths of the last batch's stretches, which show how long each usually takes."""


class Notes:
    """Works out what the notes in one batch of marks add to their rows.

    ``reduce`` makes one, calls ``add_pauses``, and calls ``add`` for each note in order. It then reads ``additions``
    and ``elapsed``, and keeps ``left_open`` for the next batch.

    Four arguments have an entry for each mark, about the stretch which that mark ends. ``positions`` has the stretch's
    bucket, ``rows`` its row's number, ``times`` its end and ``elapsed`` its length. An ``index`` is a place in these.

    Rows are numbered anew in each batch, three to a step. Rows 0, 1 and 2 are the time before, in and after the batch's
    first step, and rows 3, 4 and 5 are the same for the second. The first step may have begun in an earlier batch, and
    ``open_rows`` then has the columns that rows 0 to 2 have so far.
    """

    def __init__(
        self,
        before: OpenNotes,
        open_rows: tuple[Row, ...],
        positions: list[Position],
        rows: Integers,
        times: Integers,
        elapsed: Integers,
        readings: Readings,
    ) -> None:
        self._before = before
        self._positions = positions
        self._rows = rows
        self._times = times
        self._measured = elapsed  # unlike `self.elapsed`, it is never changed
        self._lags = readings.lags  # how far the GPU was behind the host at each mark; None on the host's clock
        self._sections = dict(before.sections)
        # Each traced stretch with its row's number. Those carried over belong to the first step, and so get row 0.
        self._traced = [(0, stretch) for stretch in before.traced]
        # The cache of `_so_far`. By row and buckets: the next stretch to add, and the total before that stretch.
        self._sums: dict[tuple[int, tuple[str, ...]], tuple[int, int]] = {}
        self.elapsed = elapsed.copy()
        """Each stretch's length, less the time that ``_move`` has charged to other columns."""
        self.additions: dict[int, Row] = defaultdict(lambda: defaultdict(int))
        """By row number, the amounts that ``reduce`` adds to its own sums of ``elapsed``."""
        for row, columns in enumerate(open_rows):
            if columns:
                self.additions[row].update(columns)
        if readings.lags is not None:
            for index in np.flatnonzero(readings.unplaced).tolist():  # the GPU ran out of events to time these
                self._move(index, int(elapsed[index]), ("other", "unplaced"))

    def add(self, index: int, mark: marks.Mark, value: Any) -> None:
        """Add the note at this index to its row. ``value`` is a name, except where a branch says otherwise."""
        position = self._positions[index]
        row = self.additions[int(self._rows[index])]
        if mark is marks.SECTION_START:
            if SECTION_AT + value not in row:  # note how far into the row the section first began
                row[SECTION_AT + value] = self._so_far(index, BUCKETS)
            self._sections[value] = (*self._sections.get(value, ()), int(self._times[index]))
        elif mark is marks.SECTION_END and (starts := self._sections.get(value)):
            self._sections[value] = starts[:-1]
            if len(starts) == 1:  # a section that is nested in itself counts only once, as its outermost entry
                row[SECTION + value] += int(self._times[index]) - starts[0]
        elif mark is marks.SIDE_SECTION:  # a section on another CUDA stream: its name, and a stamp with its duration
            name, stamp = value
            if stamp.device_us is not None:
                row[SECTION + name] += stamp.device_us
        elif mark is marks.COUNT and position.bucket != "setup":
            row[VALIDATION + value if position.bucket == "validation" else value] += 1
        elif mark is marks.UPDATED:
            # The optimizer gets the row's compute so far, less what the row's earlier updates have been given.
            row[BY_OPTIMIZER + value] += self._so_far(index, _COMPUTE) - sum(under(BY_OPTIMIZER, row).values())
        elif mark is marks.SAMPLES:  # the value is the tracer's samples
            self._add_samples(index, value)
        elif mark is marks.STEP_END:
            # `reduce` passes this mark only for a step that was traced line by line. The step's stretches together
            # show what each wait for the GPU has cost.
            first_row = int(self._rows[index]) - position.row  # `position.row` is 0, 1 or 2: the row within its step
            stretches = [stretch for at, stretch in self._traced if at >= first_row]
            self.additions[first_row + STEP].update(idle.traced_step_columns(stretches))

    def add_pauses(self, pauses: Sequence[Pause], host: Integers, since: int | None) -> None:
        """Charge each pause to the stretch in which it ended.

        ``host`` has the host's time at each mark, and ``since`` its time at the previous batch's last mark.

        A GPU keeps working through its queue while the host pauses. So there a pause counts only for what outlasted
        the lag before it, and for no more than its stretch took longer than usual. A pause of 50 ms with 30 ms of work
        queued counts as 20 ms, or as 15 ms if its stretch took only 15 ms longer than usual.
        """
        indices = np.searchsorted(host, [pause.end for pause in pauses]).tolist() if pauses else []
        for index, pause in zip(indices, pauses, strict=True):
            if index == len(host) or (since is not None and pause.end <= since):  # it ends in another batch
                continue
            position = self._positions[index]
            row = self.additions[int(self._rows[index])]
            length = pause.length
            if self._lags is not None:
                usual = self._usual(index, set(indices))
                lag = int(self._lags[index - 1]) if index else self._before.lag
                length = max(0, min(length - lag, int(self._measured[index]) - (usual or 0)))
                # The GPU stood idle for that time. Where a stretch queues no work, `usual` is None, and `reduce` has
                # counted the idle time already.
                if length and usual is not None and position.bucket != "setup":
                    row[IDLE + position.bucket] += length
            if length:
                # `details` are the finer columns that get the stretch's time too, such as that of a hook.
                for column in (pause.cause, PAUSED + position.bucket, *(PAUSED + name for name in position.details)):
                    row[column] += length

    def left_open(self, ends: list[int]) -> OpenNotes:
        """Return the state for the next batch. ``ends`` are the indices of the marks that ended a step or an epoch."""
        first_open_row = ROWS_PER_STEP * len(ends)
        traced = tuple(stretch for row, stretch in self._traced if row >= first_open_row)
        if self._lags is None:
            return OpenNotes(self._sections, traced)
        return OpenNotes(self._sections, traced, int(self._lags[-1]), (self._positions, self._measured))

    def _usual(self, index: int, paused: set[int]) -> int | None:
        """Return the usual device time (the 90th percentile) of the stretches that have the same position as this one.

        The stretches at the indices in ``paused`` are left out. If no others remain, the previous batch's are used.
        Return None if there are still none, or if such a stretch queues no work on the GPU.
        """
        position = self._positions[index]
        if position.work in idle.QUEUE_NO_WORK:
            return None
        lengths = [us for at, us in enumerate(self._measured) if self._positions[at] is position and at not in paused]
        if not lengths and self._before.earlier:
            lengths = [us for other, us in zip(*self._before.earlier, strict=True) if other is position]
        return int(np.percentile(lengths, 90, method="higher")) if lengths else None

    def _add_samples(self, index: int, samples: list[Sample]) -> None:
        """Add a tracer's samples. The tracing's own cost moves to ``logging``, so the other buckets stay as usual."""
        position = self._positions[index]
        row = self.additions[int(self._rows[index])]
        # These two buckets mix different work, so lines are listed under the hook or the part of validation.
        has_parts = position.details and position.bucket in ("callbacks", "validation")
        columns = line_columns(samples, position.details[0] if has_parts else position.bucket)
        if self._lags is not None:
            stretch = idle.TracedStretch(position.bucket, position.work, samples)
            self._traced.append((int(self._rows[index]), stretch))
            columns |= idle.queued_columns(stretch)  # GPU work where none is expected, as in a loader
        for column, value in columns.items():
            row[column] += value
        tracing = min(tracing_us(samples, self._lags is not None), int(self.elapsed[index]))
        self._move(index, tracing, ("logging", OWN_LOGGING, OWN_TRACING))

    def _move(self, index: int, microseconds: int, columns: tuple[str, ...]) -> None:
        """Take time out of a stretch, and charge it to these columns instead."""
        if microseconds:
            self.elapsed[index] -= microseconds
            for column in columns:
                self.additions[int(self._rows[index])][column] += microseconds

    def _so_far(self, index: int, buckets: tuple[str, ...]) -> int:
        """Return the time that the row of this stretch has in these buckets, up to the stretch's end.

        Calls come in the order of the marks, so each goes on from the sum at which the row's last call stopped.
        """
        row = int(self._rows[index])
        start, total = self._sums.get((row, buckets), (index + 1, 0))
        if (row, buckets) not in self._sums:
            # Go back to the first stretch of this step, since the stretches of a step's three rows can alternate.
            while start and self._rows[start - 1] // ROWS_PER_STEP == row // ROWS_PER_STEP:
                start -= 1
        for at in range(start, index + 1):
            if self._rows[at] == row and self._positions[at].bucket in buckets:
                total += int(self.elapsed[at])
        self._sums[row, buckets] = (index + 1, total)
        # `additions` has the rest of these buckets' time: that of earlier batches, and what `_move` has put there.
        return total + round(sum(self.additions[row].get(bucket, 0) for bucket in buckets))
