"""The digest: all that a report needs from one rank's rows, in bounded memory, however the rows were chunked.

A row holds the times of one step, or of a gap between steps, with a column for each bucket (a phase such as `data`).
Facts are values for the whole run. In a traced step, the user's source lines were timed too. A pause is time within a
bucket that went to garbage collection, compiling or recording a graph.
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
# The columns that ``KeptRows`` stores. "index" numbers the steps from 0, and the gaps separately.
_KEPT = (
    "index",
    "step",
    "batches",
    "elements",
    "new_shape",
    *BUCKETS,
    *(PAUSED + name for name in BUCKETS),
    *(IN_METRICS + name for name in STEP_BUCKETS),
)
_INDEX = _KEPT.index("index")
_MAX_TRACED = 100
_NOT_SUMMED = ("step", "epoch")
_GOLDEN_RATIO = 0.6180339887498949


def to_columns(rows: Sequence[Row]) -> Columns:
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
        self._order: NDArray[np.int_] | None = None

    def offer(self, columns: Floats, scores: Floats) -> None:
        """Keep those new rows that score low enough. ``columns`` has the shape (len(_KEPT), rows)."""
        # Fill the free slots first.
        free = min(self._size - self._count, len(scores))
        self._put(np.arange(self._count, self._count + free), columns[:, :free], scores[:free])
        self._count += free
        # N candidates can displace at most the N worst kept rows. Only those compete, so the others are never copied.
        highest_kept = self._scores[: self._count].max(initial=-np.inf)
        candidates = free + np.flatnonzero(scores[free:] < highest_kept)
        if count := min(len(candidates), self._size):
            worst = np.flatnonzero(self._scores >= np.partition(self._scores, -count)[-count])
            columns = np.concatenate([self._columns[:, worst], columns[:, candidates]], axis=1)
            scores = np.concatenate([self._scores[worst], scores[candidates]])
            best = np.lexsort((columns[_INDEX], scores))[: len(worst)]  # with equal scores, the earlier row wins
            self._put(worst, columns[:, best], scores[best])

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
        self.facts: Facts = {}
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
            # As deepcopy's memo, this swaps in the new facts and leaves the traced entries uncopied.
            shared = {id(self.facts): facts} | {id(entry): entry for entry in (*self.traced_steps, *self.traced_stacks)}
            digest = copy.deepcopy(self, shared)
            digest.add(columns)
        else:
            digest = copy.copy(self)
            digest.facts = facts
        return digest

    def add(self, columns: Columns) -> None:
        """Add the run's next rows to the sums, the traced steps, the samples and the slowest steps."""
        arrays = {
            name: np.asarray(values, dtype=float)
            for name, values in columns.items()
            if not name.startswith((LR, LR_EXPECTED, SECTION_AT))
        }
        row_count = len(next(iter(arrays.values()), ()))
        if not row_count:
            return
        absent = np.full(row_count, np.nan)
        _limit_pauses(arrays, absent)
        if "loader_restart" in arrays:  # 1 where training_step started a loader; inner_loader is its wait for data
            arrays["restarted_loader"] = arrays.get("inner_loader", absent) * arrays["loader_restart"]
        is_step = ~np.isnan(arrays.get("step", absent))
        step_index = self.steps + np.cumsum(is_step)  # the steps up to and including each row
        gap_index = self._gaps + np.cumsum(~is_step)
        arrays["index"] = np.where(is_step, step_index, gap_index) - 1.0
        self._sum(arrays, is_step, step_index)
        is_traced = is_step & (arrays.get("lines_traced", absent) > 0)
        for row in np.flatnonzero(is_traced)[: _MAX_TRACED - len(self.traced_steps)]:
            for prefix, kept in ((LINE, self.traced_steps), (STACK, self.traced_stacks)):
                times = {name: values[row] for name, values in arrays.items() if name.startswith(prefix)}
                without_prefix = under(prefix, {name: float(us) for name, us in times.items() if us > 0})
                kept.append((int(step_index[row]), without_prefix))
        if is_step.any():
            self.last_step = int(arrays["step"][is_step][-1])

        table = np.array([arrays.get(name, absent) for name in _KEPT])
        # The rows with the lowest of these scores are spread evenly over the run, and align with no periodic work.
        scores = (arrays["index"] * _GOLDEN_RATIO) % 1
        self.step_sample.offer(table[:, is_step & ~is_traced], scores[is_step & ~is_traced])
        self.gap_sample.offer(table[:, ~is_step], scores[~is_step])
        lengths = np.nansum([arrays.get(name, absent) for name in BUCKETS], axis=0)
        self.slowest.offer(table[:, is_step], -lengths[is_step])  # negated, since the lowest scores are kept
        self.steps = int(step_index[-1])
        self._gaps = int(gap_index[-1])

    def _sum(self, arrays: dict[str, Floats], is_step: NDArray[np.bool_], step_index: NDArray[np.int_]) -> None:
        """Update the four sums and ``rows_with``. A sum gets a key only for a column that one of its rows has."""
        names = [name for name in arrays if name not in (*_NOT_SUMMED, "index")]
        table = np.array([arrays[name] for name in names]).reshape(len(names), len(is_step))
        present = ~np.isnan(table)
        values = np.where(present, table, 0.0)
        first_step = is_step & (step_index == 1)
        for sums, chosen in (
            (self.totals, np.ones_like(is_step)),
            (self.in_steps, is_step),
            (self.before_first_step, step_index == 0),
            (self.first_step, first_step),
        ):
            if chosen.any():
                found = zip(names, values[:, chosen].sum(axis=1), present[:, chosen].any(axis=1), strict=True)
                for name, total, is_present in found:
                    if is_present:
                        sums[name] += float(total)
        later = present[:, (step_index > 0) & ~first_step].sum(axis=1).tolist()
        self.rows_with.update(dict(zip(names, later, strict=True)))

    def rank_totals(self, final: bool = False, file_bytes: int = 0) -> RankTotals:
        """Return the totals that this rank sends to rank 0."""
        seconds = {name: self.totals[name] / MICROSECONDS for name in BUCKETS if name in self.totals}
        warm_up = {
            name: (self.before_first_step.get(name, 0) + self.first_step.get(name, 0)) / MICROSECONDS
            for name in seconds
        }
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


def _limit_pauses(arrays: dict[str, Floats], absent: Floats) -> None:
    """Cap each pause at its bucket's time. Version 0.1 recorded a whole pause even where queued GPU work hid it."""
    paused = [name for name in arrays if name.startswith(PAUSED)]
    for name in paused:
        arrays[name] = np.minimum(arrays[name], arrays.get(name.removeprefix(PAUSED), absent))
    for cause in PAUSE_CAUSES:
        if cause in arrays:
            in_buckets = np.nansum([arrays.get(PAUSED + name, absent) for name in BUCKETS], axis=0)
            arrays[cause] = np.minimum(arrays[cause], in_buckets)
