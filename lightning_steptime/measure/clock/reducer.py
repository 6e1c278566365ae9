"""Turns a run's marks (timestamped events, such as "backward begins") into a table with the timings of each step.

The training loop only appends marks to a list, which is cheap. ``reduce`` later adds up many steps at once with numpy.

The time between two marks is a stretch. The ``Position`` during a stretch is the nest of work that is then open, and it
names the columns that get the stretch's time. One of those is always a bucket, which is a phase such as `data`. Every
stretch has exactly one bucket, so no time is lost or counted twice. Inside the loop of steps, for example:

    time in us   mark                   the stretch that this mark ends goes to
        0        enter data
      300        leave data             data
      310        enter forward          other
      900        leave forward          forward
      920        STEP_END {"step": 7}   other

    gives the row {"step": 7, "data": 300, "forward": 590, "other": 30}.

Work between steps, such as a checkpoint, must not lengthen a step. So each step has a group of ``ROWS_PER_STEP`` rows:
the time before the step, the step's own, and the time after it. The position also says which of these gets a stretch.
A STEP_END mark closes a group. So does a ROW_END mark, at the end of an epoch or of the run. Empty rows are dropped.

On a GPU, each mark also has the time at which the device passed it, and the buckets go by that time. A mark's lag is
how far the device was behind the host. Further columns then hold the host's time, and the time without a lag.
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
    """What one call of ``reduce`` hands to the next. It is never changed, so an interruption can do no harm."""

    position: Position = field(default_factory=Position.first)  # after the last mark
    host_us: int | None = None  # the time of the last mark, where the next stretch begins
    device_us: int | None = None  # the same by the GPU's clock
    last_step: float = -1  # the number of the last step that has ended
    open_rows: tuple[Row, ...] = ()  # the sums so far of the group that no mark has closed yet
    notes: OpenNotes = field(default_factory=OpenNotes)


class _Layout(NamedTuple):
    """Where in the table each position's time goes. Each array has an entry for each position."""

    names: tuple[str, ...]
    """The table's columns. The arrays of columns below hold indices into it. The index ``len(names)`` stands for
    "no column": it is a spare column, which ``_sums`` fills and then drops."""
    rows: Integers  # the row within the group: BEFORE, STEP or AFTER
    columns: Integers  # two-dimensional: the bucket and any finer columns, padded with the spare column
    host_columns: Integers  # on a GPU, such as "host/forward"
    idle_columns: Integers  # on a GPU, such as "idle/data" or "caught_up/forward"


def reduce(
    progress: Progress, marks: Sequence[Mark], values: Sequence[Any], readings: Readings, pauses: Sequence[Pause] = ()
) -> tuple[Progress, Table]:
    """Return the progress after these marks, and the rows of the groups that they close.

    ``values`` and the arrays of ``readings`` (the times) have an entry for each mark. A mark that has a value is called
    a note, and the others have None. ``pauses`` are garbage collections and the like. Stretch ``i`` is the one that
    mark ``i`` ends. This can run after every step, so ordinary marks never pass through a loop in Python.
    """
    # 1. Find the position during each stretch. `position[mark]` is the position after that mark.
    # A run repeats the same few positions, so they are numbered, and their columns are worked out only once.
    positions: list[Position] = list(accumulate(marks, getitem, initial=progress.position))
    last_position = positions.pop()
    id_of_position = {position: number for number, position in enumerate(dict.fromkeys(positions))}
    position_ids = np.fromiter(map(id_of_position.__getitem__, positions), np.intp, len(positions))
    layout = _layout(tuple(id_of_position), has_device=readings.device is not None)

    # 2. Find each stretch's row and length. The table has a group for each closing mark, and a last, open group.
    # A stretch's group is the count of closing marks before it: with closing marks [4, 9], stretches 5 to 9 are in 1.
    closing_marks, other_notes, last_step = _sort_notes(marks, values, progress.last_step)
    group_starts = np.searchsorted(closing_marks, np.arange(len(marks))) * ROWS_PER_STEP
    stretch_rows = group_starts + layout.rows[position_ids]
    host_times, host_elapsed = _elapsed(readings.host, progress.host_us)
    if readings.device is None:
        times, elapsed = host_times, host_elapsed
    else:
        times, elapsed = _elapsed(readings.device, progress.device_us)

    if readings.lags is not None and readings.device is not None:
        # A mark without a CUDA event has only an estimated device time, which may lie before the previous call's last
        # mark. `_elapsed` has moved such a mark later. The device was then further behind the host by the same amount.
        readings = readings._replace(lags=readings.lags + times - readings.device)

    # 3. Apply the rare things one by one: pauses, and notes such as the user's sections or the line tracer's samples.
    # This leaves amounts to add to rows in `notes.additions`, which begins with the open rows of the previous call.
    # `notes.elapsed` is `elapsed` less the time that was moved into those additions, such as the tracer's own cost.
    notes = Notes(progress.notes, progress.open_rows, positions, stretch_rows, times, elapsed, readings)
    notes.add_pauses(pauses, host_times, progress.host_us)
    # The end of a step that was traced line by line is applied too, to sum up that step's samples.
    for index in sorted(other_notes + [index for index in closing_marks if values[index].get("traced")]):
        notes.add(index, marks[index], values[index])

    # 4. A group that a ROW_END closes holds no step, so its rows are merged into its first row.
    # `final_row` maps each row to the row that gets its time: [0, 1, 2, 3, 3, 3, 6, 7, 8] if group 1 is merged.
    merged_starts = [ROWS_PER_STEP * group for group, index in enumerate(closing_marks) if marks[index] is ROW_END]
    final_row = np.arange(ROWS_PER_STEP * (len(closing_marks) + 1))
    for start in merged_starts:
        final_row[start : start + ROWS_PER_STEP] = start

    # 5. Fill the table with the stretches' sums, the closing marks' values (such as "step"), and the notes' additions.
    sums = _sums(
        layout, position_ids, final_row[stretch_rows], len(final_row), notes.elapsed, host_elapsed, elapsed, readings
    )
    step_rows = [final_row[ROWS_PER_STEP * group + STEP] for group in range(len(closing_marks))]
    table = _with_columns(Table(layout.names, sums), step_rows, [values[index] for index in closing_marks])
    table = _with_additions(table, final_row, notes.additions)

    # 6. Hold back the open group for the next call, and drop the empty rows and columns.
    is_present = ~np.isnan(table.values)  # indexed [column, row]
    keeps_row: Any = is_present.any(axis=0)
    open_rows: tuple[Row, ...] = ()
    if keeps_row[-ROWS_PER_STEP:].any():
        open_rows = tuple(table.row(row) for row in range(len(table) - ROWS_PER_STEP, len(table)))
        keeps_row[-ROWS_PER_STEP:] = False
    keeps_column: Any = is_present[:, keeps_row].any(axis=1)
    closed = Table(tuple(compress(table.names, keeps_column)), table.values[keeps_column][:, keeps_row])
    device_us = progress.device_us if readings.device is None else int(times[-1])
    progress = Progress(
        last_position, int(host_times[-1]), device_us, last_step, open_rows, notes.left_open(closing_marks)
    )
    return progress, closed


def _sort_notes(marks: Sequence[Mark], values: Sequence[Any], last_step: float) -> tuple[list[int], list[int], float]:
    """Return the indices of the marks that close a group, those of the other notes, and the last step's number."""
    closing_marks = []
    other_notes = []
    # The indices of the marks that have a value, found without a loop in Python.
    for index in compress(range(len(marks)), map(is_not, values, repeat(None))):
        if marks[index] is ROW_END:
            closing_marks.append(index)
        elif marks[index] is not STEP_END:
            other_notes.append(index)
        # If an exception comes just after a step's end was marked, the run's end marks it again. Ignore the repeat.
        elif values[index]["step"] != last_step:
            last_step = values[index]["step"]
            closing_marks.append(index)
    return closing_marks, other_notes, last_step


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
    """Return the layout for these distinct positions. Most calls of ``reduce`` see the same ones, hence the cache."""
    columns = [list(position.columns) for position in positions]
    hosts = [HOST + position.bucket if has_device else None for position in positions]
    idles = [idle_column(position) if has_device else None for position in positions]
    names = tuple(sorted({name for name in chain(*columns, hosts, idles) if name}))
    # Looking up None gives the spare column.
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
    position_ids: NDArray[np.intp],
    rows: Integers,
    row_count: int,
    charged: Integers,
    host_elapsed: Integers,
    elapsed: Integers,
    readings: Readings,
) -> Floats:
    """Return the table's values as [column, row]: the sum of the stretches in each cell, or NaN if there are none.

    Each array has an entry for each stretch. ``charged`` is what the notes have left of ``elapsed``, and goes to all of
    the position's own columns. The cells are numbered ``column * row_count + row``, so one ``bincount`` sums them all.
    """
    cells = (layout.columns[position_ids] * row_count + rows[:, None]).ravel()
    weights = charged.repeat(layout.columns.shape[1])
    if readings.lags is not None:
        # On a GPU, every stretch adds to its host column. A stretch that ends with next to no lag left the GPU with
        # nothing queued, and adds to its idle column too. For an "unplaced" stretch that is unknown, since the CUDA
        # events had run out.
        is_idle = is_caught_up(elapsed, readings.lags) & ~readings.unplaced
        host_cells = layout.host_columns[position_ids] * row_count + rows
        idle_cells = layout.idle_columns[position_ids] * row_count + rows
        cells = np.concatenate([cells, host_cells, idle_cells[is_idle]])
        weights = np.concatenate([weights, host_elapsed, elapsed[is_idle]])
    size = (len(layout.names) + 1) * row_count
    sums = np.bincount(cells, weights, size).astype(float, copy=False)
    sums[np.bincount(cells, minlength=size) == 0] = np.nan
    return sums.reshape(-1, row_count)[:-1]  # without the spare column


def _with_columns(table: Table, rows: list[int], contents: list[Row]) -> Table:
    """Return the table with new columns. Row ``rows[i]`` gets the values in ``contents[i]``, and other rows get NaN."""
    names = tuple(dict.fromkeys(name for each in contents for name in each))
    values = np.full((len(table.names) + len(names), len(table)), np.nan)
    values[: len(table.names)] = table.values
    if names:
        values[len(table.names) :, rows] = [[each.get(name, np.nan) for each in contents] for name in names]
    return Table(table.names + names, values)


def _with_additions(table: Table, final_row: Integers, additions: dict[int, Row]) -> Table:
    """Return the table with amounts added, by row and column name. An empty or new cell counts as 0."""
    if not additions:
        return table
    names = tuple(dict.fromkeys([*table.names, *(name for row in additions.values() for name in row)]))
    places = {name: place for place, name in enumerate(names)}
    values = np.full((len(names), len(table)), np.nan)
    values[: len(table.names)] = table.values
    for row, addition in additions.items():
        cells = ([places[name] for name in addition], final_row[row])
        before = values[cells]
        values[cells] = np.where(np.isnan(before), 0, before) + list(addition.values())
    return Table(names, values)
