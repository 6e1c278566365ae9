"""Picks the steps that can be compared with each other, from those kept in the digest (a run's bounded summary).

The rules for drift and stalls need like steps: under gradient accumulation, a step with fewer batches is shorter for no
fault. A row is one step's measurements, and a bucket is a phase of the step, such as `forward`.
"""

from dataclasses import dataclass

import numpy as np

from lightning_steptime.record.buckets import IN_METRICS, PAUSED, STEP_BUCKETS
from lightning_steptime.record.digest import KeptRows
from lightning_steptime.record.table import Floats


@dataclass(frozen=True)
class ComparableSteps:
    """Steps that have equally many batches. Each array has one value for each step."""

    numbers: Floats
    seconds: dict[str, Floats]
    """Each bucket's seconds, without garbage collection, compiling and metrics, which have rules of their own."""
    elements: Floats  # the size of the batch's first tensor
    new_shape: Floats  # 1 if that tensor's shape had not been seen before


def usual_batches(rows: KeptRows) -> float:
    """Return the most common number of batches in a step."""
    sizes, counts = np.unique(_batches(rows), return_counts=True)
    return float(sizes[np.argmax(counts)]) if len(rows) else 1.0


def comparable_steps(rows: KeptRows, batches: float) -> ComparableSteps:
    """Return the steps that have this many batches. The run's first step is left out, since it warms up."""
    chosen = (rows["index"] > 0) & (_batches(rows) == batches)
    return ComparableSteps(
        numbers=rows["step"][chosen],
        seconds={bucket: _own_seconds(rows, bucket)[chosen] for bucket in STEP_BUCKETS},
        elements=rows["elements"][chosen],
        new_shape=rows["new_shape"][chosen],
    )


def _batches(rows: KeptRows) -> Floats:
    return np.nan_to_num(rows["batches"], nan=1.0)


def _own_seconds(rows: KeptRows, bucket: str) -> Floats:
    apart = rows.seconds(PAUSED + bucket) + rows.seconds(IN_METRICS + bucket)
    return np.maximum(rows.seconds(bucket) - apart, 0)
