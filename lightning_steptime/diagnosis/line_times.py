"""Estimates the seconds that each of the user's source lines takes in the whole run, so that findings can name a line.

Tracing is too slow for every step, so the times are scaled up from a few traced steps. If steps 4, 16 and 64 of 100
were traced, they stand for the 10, 30 and 60 steps that are nearest to each. The loader's workers send traces of their
own. Rare, long waits fall into no trace; the watchdog notes their lines, in any step.

Times are kept for each part of the run, which is a bucket ("forward"), a hook ("hook/MyCallback.on_train_batch_end") or
a bucket within validation ("validation/data"). A line's place reads "train.py:12 training_step", and is empty for time
outside the user's code.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import pairwise
from statistics import median
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightning_steptime.findings import Finding
from lightning_steptime.formatting import line_entry, name_line
from lightning_steptime.record.buckets import (
    COLLECTIONS,
    COMPUTE_BUCKETS,
    HOOK,
    HOST,
    LINE,
    MICROSECONDS,
    PAUSED,
    STEP_BUCKETS,
    TRACING,
    VALIDATION,
    under,
)
from lightning_steptime.record.digest import Digest
from lightning_steptime.record.lines import AND_AFTER, NOT_TRACED, Line

Times = dict[Line, float]
Entries = list[dict[str, Any]]
"""Lines in the form that a report has, the costliest first."""

_SHOWN = 5
_MIN_SHARE = 0.02  # of a bucket; less is within the error of a few traced steps
_STALL_FACTOR = 5  # a traced step that is this many times longer than its neighbours does not stand for them
_TRACING_ERROR = 0.4  # the tracer's estimate of its own cost may be too low by this share
_MANY_COLLECTIONS = 5  # in each traced step; fewer do not show which lines set them off
_NAMED_SHARE = 0.2  # a line with less does not explain a finding
# A line marked AND_AFTER has the time of its function's later lines too. That is said if it is over this share.
_AND_AFTER_SHARE = 0.1


def bucket_of(part: str) -> str:
    """Return the bucket that a part of the run counts in."""
    return "callbacks" if part.startswith(HOOK) else part.partition("/")[0]


class LineTimes:
    """The seconds of the user's lines in each part of a run: a bucket, a hook, or a bucket of validation."""

    def __init__(self, digest: Digest) -> None:
        self._digest = digest
        # A trace is empty if it used up the time that it was allowed before its step began.
        self._traced_steps = [(step, microseconds) for step, microseconds in digest.traced_steps if microseconds]
        self._traced_count = len(self._traced_steps)
        keys = sorted({key for _, microseconds in self._traced_steps for key in microseconds})
        cells = [[microseconds.get(key, 0.0) for key in keys] for _, microseconds in self._traced_steps]
        self._table = np.array(cells).reshape(len(cells), len(keys)) / MICROSECONDS
        """The seconds of each traced step (a row) at each line (a column)."""
        self._columns: dict[str, dict[Line, int]] = defaultdict(dict)
        """The columns of each part's lines in ``_table``."""
        for column, (part, line) in enumerate(map(Line.parse, keys)):
            self._columns[part][line] = column
        self._collection_counts = _by_part(under(COLLECTIONS, digest.totals))
        self._tracer_costs = _by_part(under(TRACING, digest.totals))  # already subtracted from the lines
        self.long_waits = _by_part(digest.facts.get("long_waits", {}))
        self.collections: Times = {}
        """The seconds of long garbage collections, by the lines that make the objects."""
        self.parts = self._estimate_parts()

    def _estimate_parts(self) -> dict[str, Times]:
        facts = self._digest.facts
        parts = {part: self._over_all_steps(part) for part in sorted(self._columns) if bucket_of(part) in STEP_BUCKETS}
        is_timed_on_gpu = facts.get("clock") == "events"  # CUDA events
        if not is_timed_on_gpu:
            for part, times in _by_part(under(LINE, self._digest.totals)).items():
                if part.startswith(VALIDATION):
                    parts[part] = _scaled(times, self.seconds(part))
        # The time that the training thread spends waiting for workers goes to the workers' lines.
        for part, in_workers in _by_part(facts.get("worker_lines", {})).items():
            own = {line: seconds for line, seconds in parts.get(part, {}).items() if line.place}
            waiting = max(0, self.seconds(part) - sum(own.values()))
            parts[part] = _summed([own, _scaled(in_workers, waiting)])
        return parts

    def seconds(self, part: str) -> float:
        """Return a part's seconds by the clock that timed its lines, so that the two can be compared.

        On a GPU, that is the device's clock for `forward` and `backward`, and the host's for every other part.
        """
        totals = self._digest.totals
        if part in COMPUTE_BUCKETS and self._digest.facts.get("lines_by_device"):
            return totals.get(part, 0) / MICROSECONDS
        return totals.get(HOST + part, totals.get(part, 0)) / MICROSECONDS

    def _over_all_steps(self, part: str) -> Times:
        """Estimate the seconds of a part's lines over the run.

        Each traced step stands for the steps around it, unless it was a stall. If the estimates add up to more than
        the part's measured time, they are reduced to fit. Long garbage collections are estimated apart, and added.
        """
        columns = {line: column for line, column in self._columns[part].items() if line != NOT_TRACED}
        table = self._table[:, list(columns.values())]
        reached = self._rows_that_saw(part)
        if not len(reached):
            return {}
        rows = reached[rows_without_stalls(table[reached].sum(axis=1).tolist())]
        step_numbers = [step for step, _ in self._traced_steps]
        weights = steps_around([step_numbers[row] for row in rows], self._digest.steps)
        estimates = (table[rows] * np.array(weights)[:, None]).sum(axis=0).tolist()
        estimated = {line: seconds for line, seconds in zip(columns, estimates, strict=True) if seconds}

        pauses = self._long_collections(part)
        self.collections = _summed([self.collections, pauses])  # the finding on garbage collection names these lines
        measured_s = self.seconds(part) - sum(pauses.values())
        estimated = self._less_tracing(estimated, part, excess=sum(estimated.values()) - measured_s)
        fitted = _scaled(estimated, min(measured_s, sum(estimated.values())))
        return _summed([fitted, pauses])

    def _rows_that_saw(self, part: str) -> NDArray[np.intp]:
        """Return the traced steps that saw most of a part, or if there are none, those that saw any of it.

        A trace that runs out of time ends within its step, and the rest of the step goes to the line ``NOT_TRACED``.
        """
        columns = dict(self._columns[part])
        missed = self._table[:, columns.pop(NOT_TRACED)] if NOT_TRACED in columns else 0
        seen = self._table[:, list(columns.values())].sum(axis=1)
        saw_most = seen > missed
        return np.flatnonzero(saw_most if saw_most.any() else seen)

    def _less_tracing(self, times: Times, part: str, excess: float) -> Times:
        """Take ``excess`` seconds out of the times, as far as the tracer can be the cause of them.

        The tracer subtracts an estimate of its own cost. If the lines still add up to more than was measured, that
        estimate was probably too low, and most so at the lines where the tracer cost most.
        """
        tracer_costs = self._tracer_costs.get(part, {})
        largest_error_s = _TRACING_ERROR * sum(tracer_costs.values()) * self._digest.steps / self._traced_count
        corrections = _scaled(tracer_costs, max(0.0, min(excess, largest_error_s)))
        return {line: max(0.0, seconds - corrections.get(line, 0)) for line, seconds in times.items()}

    def _long_collections(self, part: str) -> Times:
        """Return the seconds of a part's long garbage collections, by line.

        Long ones are too rare to occur in a traced step. But the lines that allocate many objects set off both kinds,
        so the time is divided among the lines by their counts of short collections.
        """
        totals = self._digest.totals
        counts = self._collection_counts.get(part, {})
        collections = sum(counts.values()) * MICROSECONDS  # a count, which ``_by_part`` took for a duration
        if collections < _MANY_COLLECTIONS * self._traced_count:
            return {}
        # Paused time is garbage collection, compiling or recording a CUDA graph. The last two are known only for the
        # whole run, so this is a lower bound.
        microseconds = totals.get(PAUSED + part, 0) - totals.get("compile", 0) - totals.get("graph_recording", 0)
        return _scaled(counts, max(0, microseconds) / MICROSECONDS)

    def of(self, bucket: str) -> Times:
        """Return a bucket's lines. One that was both traced and seen in long waits counts with the larger time."""
        traced = _summed(times for part, times in self.parts.items() if bucket_of(part) == bucket)
        return _with_long_waits(traced, self.long_waits.get(bucket, {}))

    def costliest(self, bucket: str) -> Entries:
        """Return a bucket's costliest lines, with their shares of it."""
        return entries(self.of(bucket), self.seconds(bucket))

    def costliest_in_part(self, part: str) -> Entries:
        """Return a part's costliest lines, with their shares of it. Long waits are left out."""
        return entries(self.parts.get(part, {}), self.seconds(part))

    def costliest_in_hook(self, hook: str, in_validation: bool = False) -> Entries:
        """Return the costliest lines of a hook, named "Owner.method": the traced ones, or else its long waits."""
        part = VALIDATION + HOOK + hook if in_validation else HOOK + hook
        if self.parts.get(part):
            return self.costliest_in_part(part)
        waits = self.long_waits.get("validation" if in_validation else "callbacks", {})
        own = {line: seconds for line, seconds in waits.items() if line.place.endswith(hook)}
        return entries(own, self.seconds(part))

    def longest_waits(self, bucket: str) -> Entries:
        """Return the lines at which a bucket's long waits were seen, with their shares of those waits."""
        return entries(self.long_waits.get(bucket, {}), whole=0)

    def growth(self, bucket: str) -> Entries:
        """Return the lines' shares of the time by which the last traced steps were longer than the first."""
        parts = [part for part in self._columns if bucket_of(part) == bucket]
        table = self._table[sorted({row for part in parts for row in self._rows_that_saw(part)})]
        if not any(NOT_TRACED in self._columns[part] for part in parts):
            table = self._table  # no trace was cut short here, so a step without lines really took no time in it
        count = min(2, len(table) // 2)  # up to two steps at each end, and none at both
        early = table[:count].sum(axis=0)
        late = table[len(table) - count :].sum(axis=0)
        change = (late - early).tolist()
        by_line = _summed({line: change[column] for line, column in self._columns[part].items()} for part in parts)
        return entries({line: seconds for line, seconds in by_line.items() if seconds > 0}, whole=0)


def with_lines(finding: Finding, lines: Entries, what: str = "it") -> Finding:
    """Return the finding with the user's lines added, if the costliest has a fair share. ``what`` names the whole."""
    if not lines or lines[0]["share"] < _NAMED_SHARE:
        return finding
    message = f"{finding.message} {lines[0]['share']:.0%} of {what} is at {name_line(lines[0])}."
    return replace(finding, message=message).with_evidence(lines=lines)


def entries(times: Times, whole: float) -> Entries:
    """Return the costliest lines in the report's form, with their shares of ``whole`` or, if larger, of their sum."""
    whole = max(whole, sum(times.values()))
    places = sorted(_by_place(times).items(), key=lambda item: -item[1])
    shown = [(place, seconds) for place, seconds in places if place and whole and seconds >= _MIN_SHARE * whole]
    lines = []
    for place, seconds in shown[:_SHOWN]:
        entry = line_entry(place, min(1.0, seconds / whole))
        costliest = max((line for line in times if line.place == place), key=times.__getitem__)
        if costliest.call not in ("", AND_AFTER):
            entry["call"] = costliest.call
        after = sum(each for line, each in times.items() if line.place == place and line.call == AND_AFTER)
        if after > _AND_AFTER_SHARE * seconds:
            entry["and_after"] = True
        lines.append(entry)
    return lines


def steps_around(traced: list[int], steps: int) -> list[float]:
    """Return for how many of the run's steps each traced step is the nearest one."""
    edges = [0, *((earlier + later) / 2 for earlier, later in pairwise(traced)), steps]
    return [later - earlier for earlier, later in pairwise(edges)]


def rows_without_stalls(lengths: list[float]) -> list[int]:
    """Return the positions of the traced steps that were not far longer than their neighbours."""
    if max(lengths) <= _STALL_FACTOR * min(lengths):
        return list(range(len(lengths)))
    rows = []
    for row, length in enumerate(lengths):
        around = lengths[max(0, row - 2) : row + 3]  # the step itself, and two on each side
        if length <= _STALL_FACTOR * median(around):
            rows.append(row)
    return rows


def _with_long_waits(traced: Times, waits: Times) -> Times:
    """Return the traced times, with a place's long waits instead wherever those are longer."""
    if not waits:
        return traced
    places = _by_place(traced)
    longer = {line: seconds for line, seconds in waits.items() if seconds > places.get(line.place, 0) or not line.place}
    replaced = {line.place for line in longer}
    kept = {line: seconds for line, seconds in traced.items() if line.place not in replaced}
    return kept | longer


def _by_place(times: Times) -> dict[str, float]:
    places: dict[str, float] = defaultdict(float)
    for line, seconds in times.items():
        places[line.place] += seconds
    return places


def _by_part(columns: Mapping[str, float]) -> dict[str, Times]:
    parts: dict[str, Times] = defaultdict(dict)
    for key, microseconds in sorted(columns.items()):
        part, line = Line.parse(key)
        parts[part][line] = microseconds / MICROSECONDS
    return parts


def _summed(several: Iterable[Times]) -> Times:
    total: Times = defaultdict(float)
    for times in several:
        for line, seconds in times.items():
            total[line] += seconds
    return dict(total)


def _scaled(times: Times, to: float) -> Times:
    total = sum(times.values())
    return {line: seconds * to / total for line, seconds in times.items()} if total else {}
