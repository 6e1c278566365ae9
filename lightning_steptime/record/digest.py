"""Sums up one rank's measurements in a digest: all that a report needs, in bounded memory however long the run is.

A run is a sequence of rows. A row is a step, such as ``{"step": 7, "data": 120, "forward": 900}``, or a gap between
steps, such as ``{"validation": 50000}``. Durations are microseconds. A bucket is a phase's column, like `data`.
Rows arrive in chunks, stored by column: ``{"step": [7, None], "data": [120, None], "validation": [None, 50000]}``.

In place of all rows, a digest keeps exact sums, an even sample of the rows, the slowest steps, and the line times of
the first traced steps (those in which the user's source lines were timed). Which rows are kept does not depend on how
the rows were chunked. So a live run and a later reader of its file get the same digest, and the same report.
"""

import copy
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import repeat

import numpy as np
from numpy.typing import NDArray

from lightning_steptime.record.buckets import (
    BUCKETS,
    IN_METRICS,
    LINE,
    LR,
    LR_EXPECTED,
    METRIC,
    MICROSECONDS,
    PAUSE_CAUSES,
    PAUSED,
    SECTION_AT,
    STACK,
    STEP_BUCKETS,
    Row,
    under,
)
from lightning_steptime.record.schema import Columns, Facts, RankTotals
from lightning_steptime.record.table import Floats

__all__ = ["Digest", "Floats", "KeptRows", "to_columns"]

SAMPLED_ROWS = 4096
SLOWEST_STEPS = 256
# The columns that ``KeptRows`` stores.
_KEPT = (
    "index",  # made here: it numbers the steps from 0, and the gaps separately
    "step",  # the step's number on the logging axis; a gap has none
    "batches",
    "elements",  # the size of the batch's first tensor
    "new_shape",  # 1 if that tensor's shape was not seen before
    *BUCKETS,
    *(PAUSED + name for name in BUCKETS),  # the part of a bucket that went to garbage collection or compiling
    *(IN_METRICS + name for name in STEP_BUCKETS),  # the part of a bucket that went to metrics
)
_INDEX = _KEPT.index("index")
_MAX_TRACED = 100
_NOT_SUMMED = ("step", "epoch")
_GOLDEN_RATIO = 0.6180339887498949


def to_columns(rows: Sequence[Row]) -> Columns:
    """Return the rows stored by column, with None where a row lacks a column."""
    return {name: list(map(dict.get, rows, repeat(name))) for name in sorted(set().union(*rows))}


class KeptRows:
    """A fixed-size selection of rows: of all that were offered, those with the lowest scores.

    With pseudo-random scores it is a sample, and with negated durations it is the slowest rows.
    ``kept[column]`` gives the values in the order of the run.
    """

    def __init__(self, size: int) -> None:
        self._size = size
        self._count = 0
        self._scores = np.empty(size)
        self._columns = np.empty((len(_KEPT), size))
        self._order: NDArray[np.int_] | None = None  # the slots in the order of the run; None until it is next needed

    def offer(self, columns: Floats, scores: Floats) -> None:
        """Keep those new rows that score low enough. ``columns`` has the shape (len(_KEPT), rows).

        Say that the kept scores are 1, 4, 6 and 9, and the new ones 5 and 12. Only 5 is below the highest kept score.
        One candidate can displace only the one worst row, so 5 competes with 9 and takes its slot. The other kept rows
        are never copied, which makes a small offer cheap.
        """
        # Fill the free slots first.
        free = min(self._size - self._count, len(scores))
        self._put(np.arange(self._count, self._count + free), columns[:, :free], scores[:free])
        self._count += free
        # If new rows are left over, all slots are now filled.
        highest_kept = self._scores[: self._count].max(initial=-np.inf)
        candidates = free + np.flatnonzero(scores[free:] < highest_kept)
        if count := min(len(candidates), self._size):
            # The slots with the `count` highest scores are contested, and so are any that tie with the lowest of them.
            contested = np.flatnonzero(self._scores >= np.partition(self._scores, -count)[-count])
            columns = np.concatenate([self._columns[:, contested], columns[:, candidates]], axis=1)
            scores = np.concatenate([self._scores[contested], scores[candidates]])
            # Sort by score, and equal scores by index. The earlier row then wins a tie, however the rows were chunked.
            winners = np.lexsort((columns[_INDEX], scores))[: len(contested)]
            self._put(contested, columns[:, winners], scores[winners])

    def _put(self, places: NDArray[np.int_], columns: Floats, scores: Floats) -> None:
        if len(places):
            self._columns[:, places] = columns
            self._scores[places] = scores
            self._order = None

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, column: str) -> Floats:
        """Return one column, with NaN where a row lacks it."""
        if self._order is None:
            self._order = np.argsort(self._columns[_INDEX, : self._count])
        return self._columns[_KEPT.index(column)].take(self._order)  # type: ignore[no-any-return]

    def seconds(self, column: str) -> Floats:
        return np.fmax(self[column], 0) / MICROSECONDS  # 0 for NaN


class Digest:
    """A rank's exact totals, an even sample of its untraced rows, and its slowest steps.

    A reader of a file calls ``add`` with each block of rows, in order, and sets ``facts`` itself. A live run calls
    ``extended`` instead, so that other threads can go on reading the earlier digest.
    """

    def __init__(self) -> None:
        self.facts: Facts = {}  # values that describe the whole run, such as its settings
        self.steps = 0
        # Each column's sum over all rows, and over three subsets of them. Durations are microseconds.
        self.totals: Row = defaultdict(float)
        self.in_steps: Row = defaultdict(float)
        self.before_first_step: Row = defaultdict(float)
        self.first_step: Row = defaultdict(float)
        self.rows_with: Counter[str] = Counter()
        """How many rows after the first step have each column."""
        self.step_sample = KeptRows(SAMPLED_ROWS)
        self.gap_sample = KeptRows(SAMPLED_ROWS)
        self.slowest = KeptRows(SLOWEST_STEPS)
        self.traced_steps: list[tuple[int, Row]] = []
        """For each traced step: the count of steps so far, and the microseconds of each line."""
        self.traced_stacks: list[tuple[int, Row]] = []
        """The same, with the microseconds of each call stack."""
        self.last_step = -1  # the latest step's number on the logging axis, or -1 before the first step
        self._gaps = 0

    def extended(self, columns: Columns, facts: Facts) -> "Digest":
        """Return a digest with more rows and with these facts, and leave this one as it is."""
        if columns:
            # deepcopy takes its memo for a table of the copies that it has made already, by the original's id.
            # So this memo swaps in the new facts, and shares the traced entries, which never change.
            shared = {id(self.facts): facts} | {id(entry): entry for entry in (*self.traced_steps, *self.traced_stacks)}
            digest = copy.deepcopy(self, shared)
            digest.add(columns)
        else:
            digest = copy.copy(self)
            digest.facts = facts
        return digest

    def add(self, columns: Columns) -> None:
        """Add the run's next rows to the sums, the traced steps, the samples and the slowest steps."""
        # LRs and the start times of sections are no amounts, so their sums would mean nothing.
        arrays = {
            name: np.asarray(values, dtype=float)  # None becomes NaN
            for name, values in columns.items()
            if not name.startswith((LR, LR_EXPECTED, SECTION_AT))
        }
        row_count = len(next(iter(arrays.values()), ()))
        if not row_count:
            return
        absent = np.full(row_count, np.nan)  # stands in for a column that none of these rows has
        _limit_pauses(arrays, absent)
        _add_restarted_loader(arrays, absent)
        is_step = ~np.isnan(arrays.get("step", absent))
        steps_so_far = self.steps + np.cumsum(is_step)  # for each row, the run's steps up to and including that row
        gaps_so_far = self._gaps + np.cumsum(~is_step)
        arrays["index"] = np.where(is_step, steps_so_far, gaps_so_far) - 1.0
        self._sum(arrays, is_step, steps_so_far)
        is_traced = is_step & (arrays.get("lines_traced", absent) > 0)
        self._keep_line_times(arrays, is_traced, steps_so_far)
        if is_step.any():
            self.last_step = int(arrays["step"][is_step][-1])
        self._offer_rows(arrays, absent, is_step, is_traced)
        self.steps = int(steps_so_far[-1])
        self._gaps = int(gaps_so_far[-1])

    def _keep_line_times(
        self, arrays: dict[str, Floats], is_traced: NDArray[np.bool_], steps_so_far: NDArray[np.int_]
    ) -> None:
        """Keep the times of each traced step's lines and call stacks, until ``_MAX_TRACED`` steps are kept."""
        for row in np.flatnonzero(is_traced)[: _MAX_TRACED - len(self.traced_steps)]:
            for prefix, kept in ((LINE, self.traced_steps), (STACK, self.traced_stacks)):
                times = {name: values[row] for name, values in arrays.items() if name.startswith(prefix)}
                without_prefix = under(prefix, {name: float(us) for name, us in times.items() if us > 0})
                kept.append((int(steps_so_far[row]), without_prefix))

    def _offer_rows(
        self, arrays: dict[str, Floats], absent: Floats, is_step: NDArray[np.bool_], is_traced: NDArray[np.bool_]
    ) -> None:
        """Offer the rows to the two samples and to the slowest steps. A traced step is no typical one to sample."""
        table = np.array([arrays.get(name, absent) for name in _KEPT])
        # The scores for index 0, 1, 2, 3, 4 are 0, 0.62, 0.24, 0.85, 0.47. The rows with the lowest such scores are
        # spread evenly over the run. Unlike every n-th row, they align with no periodic work, such as logging.
        scores = (arrays["index"] * _GOLDEN_RATIO) % 1
        self.step_sample.offer(table[:, is_step & ~is_traced], scores[is_step & ~is_traced])
        self.gap_sample.offer(table[:, ~is_step], scores[~is_step])
        lengths = np.nansum([arrays.get(name, absent) for name in BUCKETS], axis=0)
        self.slowest.offer(table[:, is_step], -lengths[is_step])  # negated, since the lowest scores are kept

    def _sum(self, arrays: dict[str, Floats], is_step: NDArray[np.bool_], steps_so_far: NDArray[np.int_]) -> None:
        """Update the four sums and ``rows_with``. A sum gets a key only for a column that one of its rows has."""
        names = [name for name in arrays if name not in (*_NOT_SUMMED, "index")]
        table = np.array([arrays[name] for name in names]).reshape(len(names), len(is_step))
        present = ~np.isnan(table)
        values = np.where(present, table, 0.0)
        first_step = is_step & (steps_so_far == 1)
        for sums, chosen in (
            (self.totals, np.ones_like(is_step)),
            (self.in_steps, is_step),
            (self.before_first_step, steps_so_far == 0),
            (self.first_step, first_step),
        ):
            if chosen.any():
                found = zip(names, values[:, chosen].sum(axis=1), present[:, chosen].any(axis=1), strict=True)
                for name, total, is_present in found:
                    if is_present:
                        sums[name] += float(total)
        rows_after_first_step = present[:, (steps_so_far > 0) & ~first_step].sum(axis=1).tolist()
        self.rows_with.update(dict(zip(names, rows_after_first_step, strict=True)))

    def rank_totals(self, final: bool = False, file_bytes: int = 0) -> RankTotals:
        """Return the totals that this rank sends to rank 0. Their warm-up is all up to the end of the first step."""
        seconds = {name: self.totals[name] / MICROSECONDS for name in BUCKETS if name in self.totals}
        warm_up = {
            name: (self.before_first_step.get(name, 0) + self.first_step.get(name, 0)) / MICROSECONDS
            for name in seconds
        }
        # A metric's `sync` is the gathering of its state from the other ranks.
        sync = sum(total for name, total in under(METRIC, self.totals).items() if name.endswith("/sync"))
        return RankTotals(
            rank=self.facts["rank"],
            steps=self.steps,
            seconds=seconds,
            warm_up=warm_up,
            final=final,
            file_bytes=file_bytes,
            metric_sync=sync / MICROSECONDS,
            host=self.facts.get("host", ""),
            memory=self.facts.get("memory", {}),
            batch_checksums=self.facts.get("batch_checksums", []),
        )


def _add_restarted_loader(arrays: dict[str, Floats], absent: Floats) -> None:
    """Add a column for the wait on a loader inside ``training_step``, in only those steps that started such a loader.

    "inner_loader" is that wait in any step, and "loader_restart" is 1 where a loader was started. Their product has to
    be taken row by row, since it cannot be had from their sums.
    """
    if "loader_restart" in arrays:
        arrays["restarted_loader"] = arrays.get("inner_loader", absent) * arrays["loader_restart"]


def _limit_pauses(arrays: dict[str, Floats], absent: Floats) -> None:
    """Cap the time that is recorded as paused, for garbage collection or compiling, at the time that really passed.

    A file of version 0.1 has the whole of a pause even where queued GPU work hid it. So a column like "paused/forward"
    is capped at "forward", and then each cause, like "gc", at the sum of the buckets' paused time.
    """
    paused = [name for name in arrays if name.startswith(PAUSED)]
    for name in paused:
        arrays[name] = np.minimum(arrays[name], arrays.get(name.removeprefix(PAUSED), absent))
    for cause in PAUSE_CAUSES:
        if cause in arrays:
            in_buckets = np.nansum([arrays.get(PAUSED + name, absent) for name in BUCKETS], axis=0)
            arrays[cause] = np.minimum(arrays[cause], in_buckets)
