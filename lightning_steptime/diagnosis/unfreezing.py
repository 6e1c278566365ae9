"""Removes from the step times the slowdown that unfreezing parameters explains, so that it is not taken for drift.

A bucket is a phase of the step, such as `backward`. The ``vitals`` samples count the trainable parameters over the run.
"""

import math
from itertools import pairwise

import numpy as np

from lightning_steptime.diagnosis.accounting import Run
from lightning_steptime.record.digest import Floats

_COMPARED_STEPS = 8  # on each side of an unfreezing: enough for a median, and too few to include a slow drift
_MARGIN = 1.5  # time is not exactly proportional to the number of parameters
_MOST_FORWARD_GROWTH = 2  # the forward pass does the same work as before, and only records more of it
_MOST_BACKWARD_PER_FORWARD = 4  # a pass through the whole model, with recomputation, and some to spare


def as_if_unfrozen_from_the_start(run: Run) -> dict[str, Floats]:
    """Return each bucket's seconds in the sampled steps, without the rises that an unfreezing explains.

    An unfreezing explains a rise that came at the same time, and is no larger than the new parameters can cause.
    The steps before it are then lifted by that rise, so that the series has no jump there.
    """
    seconds = {bucket: values.copy() for bucket, values in run.sample.seconds.items()}
    for earlier, later in pairwise(run.facts.get("vitals", [])):
        if later.get("trainable", 0) <= earlier.get("trainable", math.inf):
            continue
        # The unfreezing happened somewhere between these two positions in the sampled steps.
        start = _position_after(run, later.get("unchanged_until", earlier.get("steps", 0)))
        end = _position_after(run, later.get("steps", 0))
        if not 0 < start < len(run.sample.numbers):
            continue
        forward = _median_from(run.sample.seconds["forward"], end)
        for bucket, values in seconds.items():
            before = float(np.median(run.sample.seconds[bucket][:start][-_COMPARED_STEPS:]))
            after = _median_from(run.sample.seconds[bucket], end)
            if before < after <= _most_seconds(bucket, before, forward, _growth_of_parameters(earlier, later)):
                values[:start] += after - before
                values[start:end] = after
    return seconds


def _position_after(run: Run, steps: float) -> int:
    """Return the position in the sample of the first step after this many. A resumed run does not number from 0."""
    columns = run.digest.step_sample
    numbers = columns["step"][columns["index"] >= steps]
    return int(np.searchsorted(run.sample.numbers, numbers[0] if len(numbers) else math.inf))


def _median_from(values: Floats, position: int) -> float:
    return float(np.median(values[min(position, len(values) - 1) :][:_COMPARED_STEPS]))


def _growth_of_parameters(earlier: dict[str, float], later: dict[str, float]) -> float:
    """Return the factor by which the trainable tensors, or the values in them, have grown in number."""
    return max(later[key] / max(1, earlier[key]) for key in ("trainable", "trainable_values") if key in earlier)


def _most_seconds(bucket: str, before: float, forward: float, growth: float) -> float:
    """Return the most that a bucket can take after an unfreezing."""
    in_proportion = _MARGIN * growth * before
    if bucket == "backward":  # one parameter in the first layer takes it through the whole model
        return max(in_proportion, _MOST_BACKWARD_PER_FORWARD * forward)
    if bucket == "forward":
        return _MOST_FORWARD_GROWTH * before
    if bucket in ("optimizer", "callbacks"):  # a callback may average the weights, or log their gradients
        return in_proportion
    return before
