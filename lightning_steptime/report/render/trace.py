"""Converts a run's stored measurements to a Chrome trace, so that its steps can be seen on a time axis in Perfetto.

A run stores durations and no timestamps. Each rank's file has a row for each step and for each stretch between steps,
with the microseconds in each bucket (a phase such as `data`). Every moment of the run is in exactly one bucket of one
row, so laying the rows end to end gives back the time axis. If this row starts at 1000:

    {"step": 7, "data": 200, "forward": 500, "section/loss": 100, "section_at/loss": 550}

it is drawn as these slices, on three tracks:

    steps           step 1000-1700
    buckets         data 1000-1200, forward 1200-1700
    section loss    loss 1550-1650 (a section is a block of code that the user has named)

In the trace format, "ph" is an event's kind: "X" is a slice, and "M" names a track or a process. "pid" is the rank,
"tid" is the track, and "ts" and "dur" are microseconds.
"""

import json
from collections.abc import Iterator
from itertools import chain
from typing import Any

from lightning_steptime.errors import InputError
from lightning_steptime.record.buckets import BUCKETS, SECTION, SECTION_AT, STEP_BUCKETS, Row, under
from lightning_steptime.record.reader import UNREADABLE, RankFile, Record
from lightning_steptime.report.loading import reading

MAX_STEPS = 200_000
"""Over all ranks. More makes a file that a browser cannot load."""

# A row does not say in which order its buckets ran, so they are drawn in a fixed order.
_ORDER_BETWEEN_STEPS = ("setup", "validation", "checkpoint", *STEP_BUCKETS, "loader_start")
_TRACKS_PER_RANK = 1000  # the tracks of rank 0 have the ids from 1000, those of rank 1 from 2000, and so on
# This goes into the file, to tell its reader what was measured and what was only drawn.
_METHOD = {
    "placement": "A step's start and length are measured, as is each bucket's total in it. The buckets are drawn end "
    "to end in their usual order, one slice each. A section is drawn from its first entry, with its total.",
    "alignment": "Each rank has its own clock. They are aligned at the end of the first step, which all ranks leave "
    "together, and may drift apart over a long run.",
}


def trace_text(record: Record, steps: range | None) -> Iterator[str]:
    """Yield the trace file's text in pieces. ``steps`` selects step numbers, and None is the whole run."""
    with reading(record):  # turns the errors that a damaged file causes into InputError
        ranks = {rank: file for rank, file in record.ranks.items() if file.flaw != UNREADABLE}
        # The ranks share no clock, but they leave the first step together. So a rank that took less time to get there
        # is drawn as starting that much later.
        first_step_ends = {rank: _first_step_end(file) for rank, file in ranks.items()}
        events = chain.from_iterable(
            _rank_events(rank, file, max(first_step_ends.values()) - first_step_ends[rank], steps)
            for rank, file in ranks.items()
        )
        yield '{"traceEvents":['
        step_count = 0
        separator = "\n"
        for event in events:
            if event.get("cat") == "step":
                step_count += 1
            if step_count > MAX_STEPS:
                raise InputError(f"A trace holds {MAX_STEPS:,} steps at most. Choose some with --steps FIRST:LAST.")
            yield separator + json.dumps(event, separators=(",", ":"), allow_nan=False)
            separator = ",\n"
        if steps is not None and not step_count:
            raise InputError(f"The run has no step from {steps.start} to {steps.stop - 1}.")
        yield f'\n],"displayTimeUnit":"ms","otherData":{json.dumps(_METHOD)}}}\n'


def _rows(file: RankFile) -> Iterator[Row]:
    """Yield the file's rows one by one. The file gives blocks of columns, with None where a row has no value."""
    for block in file.blocks():
        for values in zip(*block.values(), strict=True):
            yield {name: value for name, value in zip(block, values, strict=True) if value is not None}


def _first_step_end(file: RankFile) -> float:
    """Return the microseconds from the rank's start to the end of its first step."""
    elapsed = 0.0
    for row in _rows(file):
        elapsed += sum(row.get(name, 0) for name in BUCKETS)
        if "step" in row:
            break
    return elapsed


def _rank_events(rank: int, file: RankFile, start_us: float, steps: range | None) -> Iterator[dict[str, Any]]:
    """Yield one rank's events, with its first row starting at ``start_us``."""
    track_ids: dict[str, int] = {}

    def draw(
        track: str, category: str, name: str, start: float, length: float, **args: float
    ) -> Iterator[dict[str, Any]]:
        """Yield a slice's event, after the event that names its track if the track is new."""
        if track not in track_ids:
            track_ids[track] = (rank + 1) * _TRACKS_PER_RANK + len(track_ids)
            yield {"ph": "M", "name": "thread_name", "pid": rank, "tid": track_ids[track], "args": {"name": track}}
        where = {"pid": rank, "tid": track_ids[track], "ts": int(start), "dur": int(length)}
        yield {"ph": "X", "cat": category, "name": name, **where, "args": args}

    yield {"ph": "M", "name": "process_name", "pid": rank, "args": {"name": f"rank {rank}"}}
    for row, start, end in _selected_rows(file, start_us, steps):
        if "step" in row:
            yield from draw("steps", "step", "step", start, end - start, step=row["step"], epoch=row.get("epoch", 0))
        bucket_start = start
        order = STEP_BUCKETS if "step" in row else _ORDER_BETWEEN_STEPS
        for bucket in order:
            if row.get(bucket):
                yield from draw("buckets", "bucket", bucket, bucket_start, row[bucket])
                bucket_start += row[bucket]
        for name, length in under(SECTION, row).items():  # the columns "section/<name>", by name
            offset = row.get(SECTION_AT + name)  # from the row's start to the section's first entry
            # A section that has no entry in this row, or does not fit into it, began in an earlier row. It is left out.
            if offset is not None and length and start + offset + length <= end:
                yield from draw(f"section {name}", "section", name, start + offset, length)


def _selected_rows(file: RankFile, start_us: float, steps: range | None) -> Iterator[tuple[Row, float, float]]:
    """Yield the rows to draw, each with its start and its end. A row between steps goes with the step before it."""
    is_selected = steps is None
    end = start_us
    for row in _rows(file):
        start = end
        end += sum(row.get(name, 0) for name in BUCKETS)
        if "step" in row and steps is not None:
            if row["step"] >= steps.stop:
                return
            is_selected = row["step"] >= steps.start
        if is_selected:
            yield row, start, end
