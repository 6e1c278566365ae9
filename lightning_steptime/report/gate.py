"""Decides ``compare --fail-over PERCENT``, with which a CI job fails a change that slows training down.

It fails or passes only what is clear despite the noise. Noisy or incomplete runs are "undecided".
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
    whole = comparison.slowdown
    steady = comparison.without_stalls
    over = f"slower by over {limit_percent:g}% beyond noise"
    if whole.exceeds(limit_percent):
        return Gate("fail", f"Gate failed: {over}{_blame(comparison)}")
    # Slower ordinary steps are no failure if the run as a whole is faster, because the change has removed stalls.
    if steady and steady.exceeds(limit_percent) and not whole.is_faster():
        return Gate("fail", f"Gate failed: apart from a few stalls, the steps are {over}.")
    is_fine = _is_within(whole, limit_percent)
    if steady and not is_fine:  # also pass if the ordinary steps surely do, and the whole run does as measured
        is_fine = _is_within(steady, limit_percent) and whole.percent - whole.excused_percent <= limit_percent
    if is_fine:
        return Gate("pass", f"Gate passed: not slower by over {limit_percent:g}%.")
    return Gate(
        "undecided",
        f"Gate undecided: the runs are too noisy to tell whether the second is slower by over {limit_percent:g}%. "
        "Train for longer, or on a quieter machine.",
    )


def undecided(incomplete: list[str]) -> Gate:
    return Gate("undecided", f"Gate undecided: {' '.join(incomplete)}")


def _is_within(slowdown: Slowdown, limit_percent: float) -> bool:
    """Tell whether a slowdown is confidently within the limit.

    The usual difference between two runs is allowed for, or no limit below it could ever be passed.
    """
    measured = slowdown.percent - slowdown.excused_percent
    highest = measured + _STANDARD_ERRORS_OF_A_PASS * slowdown.error_percent - 100 * BETWEEN_RUNS
    return max(measured, highest) <= limit_percent


def _blame(comparison: Comparison) -> str:
    """Return the end of the sentence for a failure."""
    if comparison.machine_causes:
        return ", mostly because of the machine. Repeat both runs on one quiet machine."
    buckets = (comparison.per_sample or comparison).buckets
    worst = max(buckets, key=lambda name: buckets[name].change)
    return f", most of all in `{worst}`." if buckets[worst].verdict == "slower" else "."
