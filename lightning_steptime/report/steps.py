"""A run's steps as plain columns, for pandas, polars or a spreadsheet.

A bucket is a phase of the step, such as `data`, and a record is the files that a timed run has written. They are
read in blocks of rows, each row a step or a stretch between steps, with durations in microseconds.
"""

import csv
import io
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightning_steptime.errors import InputError
from lightning_steptime.formatting import name_ranks, printable
from lightning_steptime.record.buckets import LR, SECTION, STEP_BUCKETS
from lightning_steptime.record.reader import Record
from lightning_steptime.record.search import find_record
from lightning_steptime.report.loading import reading
from lightning_steptime.report.series import joined

Steps = dict[str, NDArray[Any]]

_COUNTS = ("step", "epoch", "samples")
_MAX_VALUES = 250_000_000
_CSV_VALUES_AT_ONCE = 100_000


def load_steps(path: str | os.PathLike[str], stage: str | None = None, rank: int = 0) -> Steps:
    """Return a run's steps as an array for each column. ``pandas.DataFrame`` takes the result as it is.

    The columns are ``step``, ``epoch``, ``step_ms``, ``<bucket>_ms``, ``lr/<name>``, ``section/<name>_ms`` and
    ``samples``. One that was never measured is absent, and NaN stands where a single step lacks it.

    Args:
        path: A folder, in which the newest run is taken, or one file of a record.
        stage: As for ``load_report``.
        rank: The rank whose steps are read.

    Raises:
        InputError: If there is no readable record of that rank.
    """
    return read_steps(find_record(path, stage), rank)


def read_steps(record: Record, rank: int) -> Steps:
    if rank not in record.ranks:
        raise InputError(f"{record.location} has no file of rank {rank!r}, only of {name_ranks(sorted(record.ranks))}.")
    with reading(record):
        columns = joined(list(_blocks_of_steps(record, rank)), "step")
        absent = np.full(len(columns["step"]), np.nan)
        buckets = [name for name in STEP_BUCKETS if name in columns]
        steps: Steps = {name: _whole(columns.get(name, absent)) for name in ("step", "epoch")}
        steps["step_ms"] = sum((np.nan_to_num(columns[name]) for name in buckets), np.zeros(len(absent))) / 1e3
        steps |= {f"{name}_ms": columns.pop(name) / 1e3 for name in buckets}
        steps |= {printable(name): values for name, values in columns.items() if name.startswith(LR)}
        steps |= {f"{printable(name)}_ms": us / 1e3 for name, us in columns.items() if name.startswith(SECTION)}
        if "samples" in columns:
            steps["samples"] = _whole(columns["samples"])
    return steps


def csv_text(steps: Steps) -> Iterator[str]:
    """Yield a CSV file in pieces. A user's name follows a prefix, so no spreadsheet takes it for a formula."""
    yield _csv([list(steps)], csv.QUOTE_ALL)
    count = max(1, _CSV_VALUES_AT_ONCE // len(steps))
    for start in range(0, len(steps["step"]), count):
        columns = [_cells(values[start : start + count]) for values in steps.values()]
        yield _csv(zip(*columns, strict=True), csv.QUOTE_MINIMAL)


def _blocks_of_steps(record: Record, rank: int) -> Iterator[Steps]:
    names: set[str] = set()
    count = 0
    for block in record.ranks[rank].blocks():
        is_step = ~np.isnan(np.array(block.get("step", ()), dtype=float))
        if not is_step.any():
            continue
        wanted = [name for name in block if name in (*_COUNTS, *STEP_BUCKETS) or name.startswith((LR, SECTION))]
        names.update(wanted)
        count += int(is_step.sum())
        if count * len(names) > _MAX_VALUES:
            raise InputError(f"{record.location} has over {_MAX_VALUES:,} values in its steps, which is the limit.")
        yield {name: np.array(block[name], dtype=float)[is_step] for name in wanted}


def _whole(counts: NDArray[Any]) -> NDArray[Any]:
    """Return the counts as integers, unless one is missing: only floats have NaN."""
    return counts if np.isnan(counts).any() else counts.astype(np.int64)


def _cells(values: NDArray[Any]) -> Any:
    cells = values.astype(object)
    cells[np.isnan(values)] = None
    return cells


def _csv(rows: Any, quoting: Any) -> str:
    text = io.StringIO()
    csv.writer(text, quoting=quoting, lineterminator="\n").writerows(rows)
    return text.getvalue()
