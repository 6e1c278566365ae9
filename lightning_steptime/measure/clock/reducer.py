"""Turns marks (timestamped events) into rows (the timings of a step, or of the time between steps), in bulk.

Each mark ends one stretch of time and starts the next, so no time is lost or counted twice. The run's position during a
stretch says which columns it is added to. Notes are marks that carry a value.

Each step has ``ROWS_PER_STEP`` rows: the time before it, its own (number ``STEP``), and the time after it. Rows that no
mark has ended yet are open. On a GPU, a lag is how far the device was behind the host.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import accumulate, chain, compress, repeat
from operator import getitem, is_not
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lightning_steptime.measure.clock.idle import idle_column
from lightning_steptime.measure.clock.marks import ROW_END, STEP_END, Mark
from lightning_steptime.measure.clock.notes import Notes, OpenNotes, Pause
from lightning_steptime.measure.clock.positions import ROWS_PER_STEP, STEP, Position
from lightning_steptime.measure.clock.stamps import Integers, Readings, is_caught_up
from lightning_steptime.record.buckets import HOST, Row
from lightning_steptime.record.table import Floats, Table


@dataclass(frozen=True)
class Progress:
    """The state between two calls of ``reduce``. It is never changed, so an interruption can do no harm."""

    position: Position = field(default_factory=Position.first)
    host_us: int | None = None
    device_us: int | None = None
    last_step: float = -1  # the number of the last step that has ended
    open_rows: tuple[Row, ...] = ()
    notes: OpenNotes = field(default_factory=OpenNotes)


class _Layout(NamedTuple):
    """Where in the table each position's time goes. Each array has an entry for each position."""

    names: tuple[str, ...]
    rows: Integers  # BEFORE, STEP or AFTER
    columns: Integers
    """Indices into ``names``, several for each position. They are padded with a spare index that ``_sums`` drops."""
    host_columns: Integers
    idle_columns: Integers


def reduce(
    progress: Progress, marks: Sequence[Mark], values: Sequence[Any], readings: Readings, pauses: Sequence[Pause] = ()
) -> tuple[Progress, Table]:
    """Return the progress after these marks, and the rows that they complete. A mark without a value has None.

    Stretch ``i`` is the one that mark ``i`` ends. The work is done on a table with ``ROWS_PER_STEP`` rows for each mark
    that ends a step or an epoch, and as many again for the step that is still open.
    """
    # 1. Find the position during each stretch. `position[mark]` is the position after that mark.
    positions: list[Position] = list(accumulate(marks, getitem, initial=progress.position))
    last_position = positions.pop()
    numbers = {position: number for number, position in enumerate(dict.fromkeys(positions))}
    kinds = np.fromiter(map(numbers.__getitem__, positions), np.intp, len(positions))  # indices into `layout`
    layout = _layout(tuple(numbers), has_device=readings.device is not None)

    # 2. Find each stretch's row and length. On a GPU the length is by the device's clock.
    ends, noted, last_step = _sort_notes(marks, values, progress.last_step)
    first_rows = np.searchsorted(ends, np.arange(len(marks))) * ROWS_PER_STEP  # of each stretch's step
    rows = first_rows + layout.rows[kinds]
    host, host_elapsed = _elapsed(readings.host, progress.host_us)
    times, elapsed = (host, host_elapsed) if readings.device is None else _elapsed(readings.device, progress.device_us)

    if readings.lags is not None and readings.device is not None:
        # `_elapsed` may have moved the first marks later, behind work from the previous call. Their lags grow as much.
        readings = readings._replace(lags=readings.lags + times - readings.device)

    # 3. Apply the notes and the pauses, one by one.
    notes = Notes(progress.notes, progress.open_rows, positions, rows, times, elapsed, readings)
    notes.add_pauses(pauses, host, progress.host_us)
    # The end of a step that was traced line by line is a note too.
    for index in sorted(noted + [index for index in ends if values[index].get("traced")]):
        notes.add(index, marks[index], values[index])

    # 4. Sum the stretches into the table. The rows that a ROW_END ends (the time after an epoch's last step) hold no
    # step, so they are merged into one. `target` maps each row to the row that gets its time.
    merged = [ROWS_PER_STEP * number for number, index in enumerate(ends) if marks[index] is ROW_END]
    target = np.arange(ROWS_PER_STEP * (len(ends) + 1))
    for first in merged:
        target[first : first + ROWS_PER_STEP] = first
    cells = _sums(layout, kinds, target[rows], len(target), notes.elapsed, host_elapsed, elapsed, readings)
    end_rows = [target[ROWS_PER_STEP * number + STEP] for number in range(len(ends))]
    table = _with_columns(Table(layout.names, cells), end_rows, [values[index] for index in ends])
    table = _with_additions(table, target, notes.additions)

    # 5. Drop the empty rows and columns, and hold back the open rows. `table.values` is indexed [column, row].
    is_present = ~np.isnan(table.values)
    is_used: Any = is_present.any(axis=0)
    open_rows: tuple[Row, ...] = ()
    if is_used[-ROWS_PER_STEP:].any():  # the last step's rows are still open, and wait for the next call
        open_rows = tuple(table.row(row) for row in range(len(table) - ROWS_PER_STEP, len(table)))
        is_used[-ROWS_PER_STEP:] = False
    has_values: Any = is_present[:, is_used].any(axis=1)
    done = Table(tuple(compress(table.names, has_values)), table.values[has_values][:, is_used])
    device_us = progress.device_us if readings.device is None else int(times[-1])
    return Progress(last_position, int(host[-1]), device_us, last_step, open_rows, notes.left_open(ends)), done


def _sort_notes(marks: Sequence[Mark], values: Sequence[Any], last_step: float) -> tuple[list[int], list[int], float]:
    """Return the indices of the marks that end rows, those of the other notes, and the last step's number."""
    ends = []
    others = []
    # The indices of the marks that have a value, found without a loop in Python.
    for index in compress(range(len(marks)), map(is_not, values, repeat(None))):
        if marks[index] is ROW_END:
            ends.append(index)
        elif marks[index] is not STEP_END:
            others.append(index)
        elif values[index]["step"] != last_step:  # the end of a step is marked again if it was interrupted
            last_step = values[index]["step"]
            ends.append(index)
    return ends, others, last_step


def _elapsed(times: Integers, before: int | None) -> tuple[Integers, Integers]:
    """Return the times, made non-decreasing, and the length of the stretch that ends at each.

    ``before`` is the time of the mark before the first. A signal handler's marks may have come out of order.
    """
    rising = np.empty(len(times) + 1, np.int64)
    rising[0] = times[0] if before is None else before
    rising[1:] = times
    np.maximum.accumulate(rising, out=rising)
    return rising[1:], rising[1:] - rising[:-1]


@lru_cache(maxsize=32)
def _layout(positions: tuple[Position, ...], has_device: bool) -> _Layout:
    columns = [list(position.columns) for position in positions]
    hosts = [HOST + position.bucket if has_device else None for position in positions]
    idles = [idle_column(position) if has_device else None for position in positions]
    names = tuple(sorted({name for name in chain(*columns, hosts, idles) if name}))
    places: dict[str | None, int] = defaultdict(lambda: len(names), {name: place for place, name in enumerate(names)})
    width = max(map(len, columns))
    return _Layout(
        names,
        np.array([position.row for position in positions]),
        np.array([[places[name] for name in [*each, *[None] * (width - len(each))]] for each in columns]),
        np.array([places[name] for name in hosts]),
        np.array([places[name] for name in idles]),
    )


def _sums(
    layout: _Layout,
    kinds: NDArray[np.intp],
    rows: Integers,
    row_count: int,
    charged: Integers,
    host_elapsed: Integers,
    elapsed: Integers,
    readings: Readings,
) -> Floats:
    """Return the table's values as [column, row]: the sum of the stretches in each cell, or NaN if there are none.

    ``charged`` is what the notes have left of ``elapsed``, and goes to each position's own columns. On a GPU a stretch
    also adds to its bucket's host column, and to its idle column if it ended with the GPU caught up.
    """
    cells = (layout.columns[kinds] * row_count + rows[:, None]).ravel()  # indices into the flattened table
    weights = charged.repeat(layout.columns.shape[1])
    if readings.lags is not None:
        is_idle = is_caught_up(elapsed, readings.lags) & ~readings.unplaced
        host_cells = layout.host_columns[kinds] * row_count + rows
        idle_cells = layout.idle_columns[kinds] * row_count + rows
        cells = np.concatenate([cells, host_cells, idle_cells[is_idle]])
        weights = np.concatenate([weights, host_elapsed, elapsed[is_idle]])
    size = (len(layout.names) + 1) * row_count
    sums = np.bincount(cells, weights, size).astype(float, copy=False)
    sums[np.bincount(cells, minlength=size) == 0] = np.nan
    return sums.reshape(-1, row_count)[:-1]  # without the spare column


def _with_columns(table: Table, rows: list[int], columns: list[Row]) -> Table:
    """Return the table with new columns, of which these rows have values."""
    names = tuple(dict.fromkeys(name for each in columns for name in each))
    values = np.full((len(table.names) + len(names), len(table)), np.nan)
    values[: len(table.names)] = table.values
    if names:
        values[len(table.names) :, rows] = [[each.get(name, np.nan) for each in columns] for name in names]
    return Table(table.names + names, values)


def _with_additions(table: Table, target: Integers, additions: dict[int, Row]) -> Table:
    """Return the table with the notes' values added. ``target`` maps each row to the one it is merged into."""
    if not additions:
        return table
    names = tuple(dict.fromkeys([*table.names, *(name for row in additions.values() for name in row)]))
    places = {name: place for place, name in enumerate(names)}
    values = np.full((len(names), len(table)), np.nan)
    values[: len(table.names)] = table.values
    for row, addition in additions.items():
        cells = ([places[name] for name in addition], target[row])
        before = values[cells]
        values[cells] = np.where(np.isnan(before), 0, before) + list(addition.values())
    return Table(names, values)
