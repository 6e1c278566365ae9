"""Decides ``compare --fail-over PERCENT``, with which a CI job fails a change that slows training down.

Timings are noisy, so the gate fails or passes only what is clear. Anything else is "undecided", as is an incomplete
run. There are two kinds of noise: the standard error of the measured slowdown, and the 3% (``BETWEEN_RUNS``) by which
even two steady runs of the same code differ.

- It fails if the slowdown is still over the limit after taking off three standard errors and those 3%.
- It passes if the slowdown is within the limit, and with two standard errors added is at most 3% over it.

With a limit of 5%, that gives:

    standard error    passes up to    fails above
    1%                5%              11%
    3%                2%              17%

``--allow-slower-machine`` excuses a further share of the slowdown (``excused_percent``), which moves both bounds up.
"""

from dataclasses import dataclass
from typing import Literal

from lightning_steptime.report.compare import BETWEEN_RUNS, Comparison, Slowdown

Verdict = Literal["pass", "fail", "undecided"]

# A pass must hold with about 97% confidence. A failure asks for more, since a false alarm blocks someone's work.
_STANDARD_ERRORS_OF_A_PASS = 2


@dataclass(frozen=True)
class Gate:
    """A gate's verdict, and the sentence that gives its reason."""

    verdict: Verdict
    reason: str


def judge(comparison: Comparison, limit_percent: float) -> Gate:
    """Tell whether the later run is slower by more than the limit, is not, or cannot be judged.

    A few stalls (rare, very long steps) make a run's mean so uncertain that they could hide a slowdown or prevent a
    pass. So where there are stalls, the comparison without them can also decide.
    """
    if comparison.incomplete:
        return undecided(comparison.incomplete)
    overall = comparison.slowdown
    without_stalls = comparison.without_stalls  # None unless stalls take a notable part of either run
    over = f"slower by over {limit_percent:g}% beyond noise"
    if overall.exceeds(limit_percent):  # `exceeds` is the rule for a failure, and `is_faster` too allows for noise
        return Gate("fail", f"Gate failed: {over}{_blame(comparison)}")
    # Slower ordinary steps are no failure if the run as a whole is faster, because the change has removed stalls.
    if without_stalls and without_stalls.exceeds(limit_percent) and not overall.is_faster():
        return Gate("fail", f"Gate failed: apart from a few stalls, the steps are {over}.")
    passes = _is_within(overall, limit_percent)
    # Stalls may widen the error so much that no pass is possible. It is then enough that the ordinary steps surely
    # pass. But the stalls may be the slowdown, so the whole run must also be within the limit as measured.
    if without_stalls and not passes:
        passes = _is_within(without_stalls, limit_percent) and _unexcused_percent(overall) <= limit_percent
    if passes:
        return Gate("pass", f"Gate passed: not slower by over {limit_percent:g}%.")
    return Gate(
        "undecided",
        f"Gate undecided: the runs are too noisy to tell whether the second is slower by over {limit_percent:g}%. "
        "Train for longer, or on a quieter machine.",
    )


def undecided(incomplete: list[str]) -> Gate:
    """Return the verdict on runs that did not complete. ``incomplete`` has a sentence about each."""
    return Gate("undecided", f"Gate undecided: {' '.join(incomplete)}")


def _unexcused_percent(slowdown: Slowdown) -> float:
    return slowdown.percent - slowdown.excused_percent


def _is_within(slowdown: Slowdown, limit_percent: float) -> bool:
    """Tell whether a slowdown is confidently within the limit.

    The upper bound may be over the limit by the usual difference between two runs. Otherwise unchanged code could
    hardly pass a limit that is below that difference. The measured slowdown itself gets no such allowance.
    """
    measured = _unexcused_percent(slowdown)
    highest = measured + _STANDARD_ERRORS_OF_A_PASS * slowdown.error_percent - 100 * BETWEEN_RUNS
    return max(measured, highest) <= limit_percent


def _blame(comparison: Comparison) -> str:
    """Return the end of a failure's sentence, which names the machine or the phase (bucket) that grew most."""
    if comparison.machine_causes:  # evidence that the machine accounts for most of the change
        return ", mostly because of the machine. Repeat both runs on one quiet machine."
    # `per_sample` is set if the runs' steps hold different numbers of samples, so that steps cannot be compared.
    buckets = (comparison.per_sample or comparison).buckets
    worst = max(buckets, key=lambda name: buckets[name].change)
    return f", most of all in `{worst}`." if buckets[worst].verdict == "slower" else "."
