"""Removes from the step times the slowdown that unfreezing parameters explains, so that it is not taken for drift.

A fine-tuning run that unfreezes layers gets slower by design, in one jump. The rule for drift looks for a rise from the
run's start to its end, so the jump is levelled by lifting the steps before it. With these milliseconds of `backward`::

    measured    2 2 2 | 2 6 | 6 6 7 8    the unfreezing happened somewhere between the bars
    returned    6 6 6 | 6 6 | 6 6 7 8    the later rise is left for that rule to judge

Unfreezings are found in the run's ``vitals``. These are occasional samples of the model's state, with the keys:

- "steps": how many steps had been made;
- "trainable" and "trainable_values": the number of parameter tensors that require a gradient, and of values in them;
- "unchanged_until": how many steps had been made when "trainable" was last seen to have the previous sample's value.
"""

import math
from itertools import pairwise

import numpy as np

from lightning_steptime.diagnosis.accounting import Run
from lightning_steptime.record.digest import Floats

_COMPARED_STEPS = 8  # on each side of an unfreezing: enough for a median, and too few to include a slow drift
_PROPORTION_MARGIN = 1.5  # time is not exactly proportional to the number of parameters
_MOST_FORWARD_GROWTH = 2  # the forward pass does the same work as before, and only records more of it for autograd
_MOST_BACKWARD_PER_FORWARD = 4  # a pass through the whole model, with recomputation, and some to spare


def as_if_unfrozen_from_the_start(run: Run) -> dict[str, Floats]:
    """Return each bucket's (phase's) seconds in the steps of ``run.sample``, without the jumps due to unfreezing.

    An unfreezing explains a rise that came at the same time, and is no larger than the new parameters can cause.
    A larger rise is left whole.
    """
    measured = run.sample.seconds
    levelled = {bucket: values.copy() for bucket, values in measured.items()}
    for earlier, later in pairwise(run.facts.get("vitals", [])):
        # With these defaults, a sample that lacks the count shows no unfreezing.
        if later.get("trainable", 0) <= earlier.get("trainable", math.inf):
            continue
        # The sampled steps in [:start] ran before the unfreezing, and those in [end:] after it.
        start = _position_after(run, later.get("unchanged_until", earlier.get("steps", 0)))
        end = _position_after(run, later.get("steps", 0))
        if not 0 < start < len(run.sample.numbers):  # there are no steps on one side to compare with
            continue
        forward_s = _median_from(measured["forward"], end)
        for bucket, values in levelled.items():
            # The jump is taken from the measured times, so that the lifts of several unfreezings add up.
            before_s = float(np.median(measured[bucket][:start][-_COMPARED_STEPS:]))
            after_s = _median_from(measured[bucket], end)
            if before_s < after_s <= _most_seconds(bucket, before_s, forward_s, _growth_of_parameters(earlier, later)):
                values[:start] += after_s - before_s
                values[start:end] = after_s  # these may be on either side of the jump, so lifting could count it twice
    return levelled


def _position_after(run: Run, steps: float) -> int:
    """Return the position in ``run.sample`` of the first step after this many, or the sample's length if it has none.

    ``run.sample`` knows its steps only by their numbers, which in a resumed run do not start at 0. So the count is
    first turned into a number by the digest's own sample, whose "index" counts from 0 and whose "step" is the number.
    """
    columns = run.digest.step_sample
    later_numbers = columns["step"][columns["index"] >= steps]
    return int(np.searchsorted(run.sample.numbers, later_numbers[0] if len(later_numbers) else math.inf))


def _median_from(values: Floats, position: int) -> float:
    """Return the median of the next few values from this position on, or the last value if there are none."""
    return float(np.median(values[min(position, len(values) - 1) :][:_COMPARED_STEPS]))


def _growth_of_parameters(earlier: dict[str, float], later: dict[str, float]) -> float:
    """Return the factor by which the trainable tensors, or the values in them, have grown in number."""
    return max(later[key] / max(1, earlier[key]) for key in ("trainable", "trainable_values") if key in earlier)


def _most_seconds(bucket: str, before_s: float, forward_s: float, parameter_growth: float) -> float:
    """Return the most that a bucket can take in a step after an unfreezing, given what it took before."""
    in_proportion = _PROPORTION_MARGIN * parameter_growth * before_s
    if bucket == "backward":
        # Unfreezing one parameter in the first layer takes the backward pass through the whole model. So the pass can
        # grow far more than the count of parameters, up to a multiple of the forward pass.
        return max(in_proportion, _MOST_BACKWARD_PER_FORWARD * forward_s)
    if bucket == "forward":
        return _MOST_FORWARD_GROWTH * before_s
    if bucket in ("optimizer", "callbacks"):  # a callback may average the weights, or log their gradients
        return in_proportion
    return before_s  # unfreezing explains no rise in any other bucket, such as `data`
