"""Reads every step of a recorded run into arrays, for charts and comparisons, which need more than totals.

A row is one step, or a gap between steps. A bucket is a phase that time is charged to, such as `data`.
"""

from dataclasses import dataclass, field

import numpy as np

from lightning_steptime.record.buckets import BUCKETS, LR, LR_EXPECTED, MICROSECONDS, STEP_BUCKETS
from lightning_steptime.record.decoder import row_count
from lightning_steptime.record.digest import Floats
from lightning_steptime.record.memory import MemorySample, samples_of
from lightning_steptime.record.reader import Record
from lightning_steptime.report.loading import reading

MAX_LR_GROUPS = 4


@dataclass(frozen=True)
class Series:
    """All of one rank's rows, as an array for each column."""

    steps: dict[str, Floats]
    """A value for each step, NaN where it has none. Durations are seconds."""
    gaps: dict[str, Floats]
    """The same for the stretches between steps. The column ``steps_before`` counts the steps before each."""
    memory: list[MemorySample] = field(default_factory=list)

    @property
    def count(self) -> int:
        return len(self.steps["step"])

    def buckets(self) -> dict[str, Floats]:
        """Return each step bucket's seconds in every step."""
        return {name: np.nan_to_num(self.steps[name]) for name in STEP_BUCKETS if name in self.steps}

    def lengths(self) -> Floats:
        """Return every step's seconds."""
        return sum(self.buckets().values(), np.zeros(self.count))


def read_series(record: Record) -> Series:
    """Read the rows of a record's lowest rank."""
    names = ["step", "epoch", "samples", *BUCKETS]
    groups: list[str] = []
    steps: list[dict[str, Floats]] = []
    gaps: list[dict[str, Floats]] = []
    count = 0
    with reading(record):
        for block in record.lead.blocks():
            groups += sorted({name.removeprefix(LR) for name in block if name.startswith(LR)} - set(groups))
            lrs = [prefix + group for group in groups[:MAX_LR_GROUPS] for prefix in (LR, LR_EXPECTED)]
            arrays = {name: np.array(block[name], dtype=float) for name in (*names, *lrs) if name in block}
            arrays |= {name: arrays[name] / MICROSECONDS for name in BUCKETS if name in arrays}
            if "step" not in arrays:
                arrays["step"] = np.full(row_count(block), np.nan)
            is_step = ~np.isnan(arrays["step"])
            steps.append({name: values[is_step] for name, values in arrays.items()})
            gaps.append({name: values[~is_step] for name, values in arrays.items() if name in BUCKETS})
            gaps[-1]["steps_before"] = (count + np.cumsum(is_step, dtype=float))[~is_step]
            count += int(is_step.sum())
    return Series(joined(steps, "step"), joined(gaps, "steps_before"), samples_of(record.lead.facts))


def joined(blocks: list[dict[str, Floats]], key: str) -> dict[str, Floats]:
    """Join the blocks' columns, with NaN where a block lacks one, and drop a column that is all NaN.

    Every block must have the column ``key``, which gives its length. All others are removed from the blocks.
    """
    columns = {key: np.concatenate([np.empty(0), *(block[key] for block in blocks)])}
    for name in sorted(set().union(*blocks) - {key}):
        values = np.concatenate([block.pop(name, np.full(len(block[key]), np.nan)) for block in blocks])
        if not np.isnan(values).all():
            columns[name] = values
    return columns
