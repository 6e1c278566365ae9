"""Converts a run's record (its stored measurements) to a Chrome trace, which Perfetto opens.

Each row of the record, which is a step or a stretch between steps, gets a slice for each bucket (phase) in it.
A section is a block of code that the user has named. In the trace format, "ph" is an event's kind ("M" names a track or
a process, "X" is a slice), "pid" is the rank, "tid" the track, and "ts" and "dur" are microseconds.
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

_ORDER_BETWEEN_STEPS = ("setup", "validation", "checkpoint", *STEP_BUCKETS, "loader_start")
_TRACKS_PER_RANK = 1000
_METHOD = {
    "placement": "A step's start and length are measured, as is each bucket's total in it. The buckets are drawn end "
    "to end in their usual order, one slice each. A section is drawn from its first entry, with its total.",
    "alignment": "Each rank has its own clock. They are aligned at the end of the first step, which all ranks leave "
    "together, and may drift apart over a long run.",
}


def trace_text(record: Record, steps: range | None) -> Iterator[str]:
    """Yield the trace file's text in pieces. ``steps`` selects step numbers, and None is the whole run."""
    with reading(record):
        ranks = {rank: file for rank, file in record.ranks.items() if file.flaw != UNREADABLE}
        # Each rank starts at an offset that makes all ranks' first steps end together.
        first_step_ends = {rank: _first_step_end(file) for rank, file in ranks.items()}
        events = chain.from_iterable(
            _rank_events(rank, file, max(first_step_ends.values()) - first_step_ends[rank], steps)
            for rank, file in ranks.items()
        )
        yield '{"traceEvents":['
        count = 0
        separator = "\n"
        for event in events:
            if event.get("cat") == "step":
                count += 1
            if count > MAX_STEPS:
                raise InputError(f"A trace holds {MAX_STEPS:,} steps at most. Choose some with --steps FIRST:LAST.")
            yield separator + json.dumps(event, separators=(",", ":"), allow_nan=False)
            separator = ",\n"
        if steps is not None and not count:
            raise InputError(f"The run has no step from {steps.start} to {steps.stop - 1}.")
        yield f'\n],"displayTimeUnit":"ms","otherData":{json.dumps(_METHOD)}}}\n'


def _rows(file: RankFile) -> Iterator[Row]:
    for block in file.blocks():
        for values in zip(*block.values(), strict=True):
            yield {name: value for name, value in zip(block, values, strict=True) if value is not None}


def _first_step_end(file: RankFile) -> float:
    elapsed = 0.0
    for row in _rows(file):
        elapsed += sum(row.get(name, 0) for name in BUCKETS)
        if "step" in row:
            break
    return elapsed


def _rank_events(rank: int, file: RankFile, now: float, steps: range | None) -> Iterator[dict[str, Any]]:
    """Yield one rank's events. Its first row starts at ``now``, in microseconds."""
    tracks: dict[str, int] = {}

    def piece(
        track: str, category: str, name: str, start: float, length: float, **args: float
    ) -> Iterator[dict[str, Any]]:
        """Yield a slice's event, after the event that names its track if the track is new."""
        if track not in tracks:
            tracks[track] = (rank + 1) * _TRACKS_PER_RANK + len(tracks)
            yield {"ph": "M", "name": "thread_name", "pid": rank, "tid": tracks[track], "args": {"name": track}}
        where = {"pid": rank, "tid": tracks[track], "ts": int(start), "dur": int(length)}
        yield {"ph": "X", "cat": category, "name": name, **where, "args": args}

    yield {"ph": "M", "name": "process_name", "pid": rank, "args": {"name": f"rank {rank}"}}
    shown = steps is None  # a row between steps is shown if the step before it is
    for row in _rows(file):
        start = now
        now += sum(row.get(name, 0) for name in BUCKETS)
        if "step" in row and steps is not None:
            if row["step"] >= steps.stop:
                return
            shown = row["step"] >= steps.start
        if not shown:
            continue
        if "step" in row:
            yield from piece("steps", "step", "step", start, now - start, step=row["step"], epoch=row.get("epoch", 0))
        at = start
        order = STEP_BUCKETS if "step" in row else _ORDER_BETWEEN_STEPS
        for bucket in order:
            if row.get(bucket):
                yield from piece("buckets", "bucket", bucket, at, row[bucket])
                at += row[bucket]
        for name, length in under(SECTION, row).items():
            offset = row.get(SECTION_AT + name)  # its first start within the row
            if offset is not None and length and start + offset + length <= now:  # else it began in an earlier row
                yield from piece(f"section {name}", "section", name, start + offset, length)
