"""The statistics of `tune`: tells a speed-up from timing noise, and a changed loss from its random variation."""

import math
from collections.abc import Sequence
from itertools import pairwise
from statistics import fmean

from lightning_steptime.tuning.results import Gain

# Student's t for an interval of 95%, by the degrees of freedom from 1. Beyond the table it is close to its last entry.
_T = (12.71, 4.30, 3.18, 2.78, 2.57, 2.45, 2.36, 2.31, 2.26, 2.23, 2.20, 2.18, 2.16, 2.14, 2.13, 2.12, 2.11, 2.10)
_LEAST_NOISE = 0.015  # two runs differ by this much on any machine, even if a few happen to agree better
_NOISE_OF_ONE_RUN = 0.1  # assumed until there are repeats
# A mean loss has strayed if it is off by this share of itself, plus this many standard errors.
_LOSS_TOLERANCE = 0.1
_LOSS_ERRORS = 4


def gain(before: Sequence[float], after: Sequence[float], repeats: Sequence[Sequence[float]]) -> Gain:
    """Compare the times of two sets of runs. ``repeats`` has sets of runs that were alike, which show the noise.

    This is a two-sample t interval on the logarithms of the times, with the variance pooled over ``repeats``.
    """
    logs = [list(map(math.log, times)) for times in repeats if len(times) > 1]
    freedom = sum(len(each) - 1 for each in logs)
    squares = sum((value - fmean(each)) ** 2 for each in logs for value in each)
    noise = max(_LEAST_NOISE, math.sqrt(squares / freedom)) if freedom else _NOISE_OF_ONE_RUN
    factor = _T[min(freedom or len(_T), len(_T)) - 1]
    margin = factor * noise * math.sqrt(1 / len(before) + 1 / len(after))
    difference = fmean(map(math.log, before)) - fmean(map(math.log, after))
    return Gain(math.exp(difference), math.exp(difference - margin), math.exp(difference + margin))


def why_loss_is_wrong(losses: Sequence[float], baseline: Sequence[float], may_differ: bool) -> str:
    """Return what is wrong with a trial's losses, or nothing. A baseline that is not finite itself shows nothing.

    With ``may_differ``, as for another batch size, the losses only have to be finite.
    """
    if not all(map(math.isfinite, baseline)):
        return ""
    if not all(map(math.isfinite, losses)):
        return "its loss is not finite"
    count = min(len(losses), len(baseline))
    if may_differ or count < 2:
        return ""
    ours = losses[count // 2 - 1 : count]  # a difference grows with the steps
    theirs = baseline[count // 2 - 1 : count]
    # Neighbouring losses differ by the luck of their batches, which other random numbers would change.
    variance = fmean((later - earlier) ** 2 for earlier, later in pairwise(theirs))
    # A loss that has fallen close to 0 is judged by its earlier size, or any rounding would be too much.
    size = max(fmean(map(abs, theirs)), _LOSS_TOLERANCE * fmean(map(abs, baseline[:count])))
    allowed = _LOSS_TOLERANCE * size + _LOSS_ERRORS * math.sqrt(variance / len(theirs))
    if abs(fmean(ours) - fmean(theirs)) <= allowed:
        return ""
    return f"its loss strays: {fmean(ours):.3g}, against {fmean(theirs):.3g}"
