"""Judges the trial runs of `tune`, the command that tries settings to make a training script faster.

A trial is a few short runs with some setting changed, and the baseline is the script as it is. Both the time and the
loss vary by chance. ``gain`` tells a speed-up from timing noise, and ``why_loss_is_wrong`` tells a setting that has
changed the training from the random variation of the loss.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from statistics import fmean

from lightning_steptime.tuning.results import Gain

# Student's t for an interval of 95%, by the degrees of freedom from 1. Beyond the table it is close to its last entry.
_T = (12.71, 4.30, 3.18, 2.78, 2.57, 2.45, 2.36, 2.31, 2.26, 2.23, 2.20, 2.18, 2.16, 2.14, 2.13, 2.12, 2.11, 2.10)
# Noise is the standard deviation of the logarithm of a run's time, so 0.015 is about 1.5% of the time.
_LEAST_NOISE = 0.015  # two runs differ by this much on any machine, even if a few happen to agree better
_ASSUMED_NOISE = 0.1  # until some setting has been run twice

# A mean loss has strayed if it is off by more than this share of the baseline's, plus this many standard errors.
_LOSS_TOLERANCE = 0.1
_LOSS_STANDARD_ERRORS = 4
_LEAST_LOSS_SCALE = 0.1  # of the baseline's mean loss over all the steps that both runs made


def gain(before: Sequence[float], after: Sequence[float], repeats: Sequence[Sequence[float]]) -> Gain:
    """Return how many times as fast the runs ``after`` a change are as those ``before``, with a 95% interval.

    Each number is one run's time for a step. Each item of ``repeats`` has the times of runs with the same settings,
    which therefore differ only by noise.

    This is a two-sample t interval on the logarithms of the times, where a ratio of times becomes a difference.
    For example, one run at 0.2 s and one at 0.1 s, with no repeats, give a speed-up of 2, between 1.49 and 2.69.
    """
    noise, t_value = _noise_and_t_value(repeats)
    margin = t_value * noise * math.sqrt(1 / len(before) + 1 / len(after))
    log_speedup = fmean(map(math.log, before)) - fmean(map(math.log, after))
    return Gain(math.exp(log_speedup), low=math.exp(log_speedup - margin), high=math.exp(log_speedup + margin))


def _noise_and_t_value(repeats: Sequence[Sequence[float]]) -> tuple[float, float]:
    """Return the noise of one run, pooled over all settings that were repeated, and Student's t for that estimate."""
    log_times = [list(map(math.log, times)) for times in repeats if len(times) > 1]
    degrees_of_freedom = sum(len(alike) - 1 for alike in log_times)
    if not degrees_of_freedom:
        return _ASSUMED_NOISE, _T[-1]  # the noise is not estimated from a few runs, so the smallest t applies
    squared_deviations = sum((value - fmean(alike)) ** 2 for alike in log_times for value in alike)
    noise = max(_LEAST_NOISE, math.sqrt(squared_deviations / degrees_of_freedom))
    return noise, _T[min(degrees_of_freedom, len(_T)) - 1]


def why_loss_is_wrong(losses: Sequence[float], baseline: Sequence[float], may_differ: bool) -> str:
    """Compare a trial's losses with the baseline's, and return what is wrong with them, or an empty string.

    Both are in the order of the steps. With ``may_differ``, as for another batch size, they only have to be finite.
    """
    if not all(map(math.isfinite, baseline)):
        return ""  # the script gives such losses without the trial's settings too, so there is nothing to judge by
    if not all(map(math.isfinite, losses)):
        return "its loss is not finite"
    count = min(len(losses), len(baseline))
    if may_differ or count < 2:
        return ""
    # A real difference grows with the steps, so compare the later half. One more step makes that at least two losses.
    late_steps = slice(count // 2 - 1, count)
    late_trial = losses[late_steps]
    late_baseline = baseline[late_steps]
    # A loss that has fallen close to 0 is judged by its earlier size, or any rounding would be too much.
    scale = max(fmean(map(abs, late_baseline)), _LEAST_LOSS_SCALE * fmean(map(abs, baseline[:count])))
    allowed = _LOSS_TOLERANCE * scale + _LOSS_STANDARD_ERRORS * _standard_error_between_runs(late_baseline)
    if abs(fmean(late_trial) - fmean(late_baseline)) <= allowed:
        return ""
    return f"its loss strays: {fmean(late_trial):.3g}, against {fmean(late_baseline):.3g}"


def _standard_error_between_runs(losses: Sequence[float]) -> float:
    """Estimate, from one run, by how much the mean losses of two runs differ by chance.

    Neighbouring losses differ by the luck of their batches, and hardly by the downward trend. Their mean squared
    difference is twice the variance of one loss. It is not halved, since the means of both runs vary.
    """
    twice_the_variance = fmean((later - earlier) ** 2 for earlier, later in pairwise(losses))
    return math.sqrt(twice_the_variance / len(losses))
