"""Finds a GPU that runs below its speed, or that other processes use too.

The fact `gpu_use` has the means of what NVIDIA's driver reported during the run, each as a share from 0 to 1.

``run.unclaimed_seconds`` is each phase's time in the whole run that no earlier rule has blamed on a cause.
A result's ``claims`` are subtracted from it for the later rules, so that no time is reported twice.
"""

from lightning_steptime.diagnosis.accounting import Result, Run
from lightning_steptime.findings import Finding

_ON_THE_GPU = ("forward", "backward", "optimizer")
_MOST_OF_THE_RUN = 0.5


def throttled(run: Run) -> list[Result]:
    """Find a card that has lowered its clock. The cost assumes that kernels take longer in proportion."""
    use = run.facts.get("gpu_use")
    seconds = min(use["lost_to_throttling"] * run.training, _gpu_seconds(run)) if use else 0
    if not use or not (severity := run.severity(seconds)):
        return []
    reasons = use["throttle_reasons"]
    message = f"The GPU lowered its clock because of {' and '.join(reasons)}. That cost up to {run.share(seconds)}."
    fix = "Check the card's cooling and its power limit with nvidia-smi -q -d PERFORMANCE,POWER, or use another card."
    finding = Finding("gpu-throttled", severity, message, fix, {"reasons": reasons}, seconds)
    return [Result(finding, claims=run.spread_over(seconds, _ON_THE_GPU))]


def shared(run: Run) -> list[Result]:
    """Find other processes on the card. Where the driver does not say what they do, it is only a note."""
    use = run.facts.get("gpu_use")
    if not use:
        return []
    fix = "Find them with nvidia-smi, and give this job a card of its own."
    if use["used_by_others"] is None:
        # The other ranks of a job often open a context on the first card, and then leave it idle.
        is_shared = use["with_other_processes"] >= _MOST_OF_THE_RUN and run.settings.get("local_ranks", 1) == 1
        message = "Other processes are on this GPU too. If they compute, this run's times include their turns."
        return [Result(Finding("gpu-shared", "note", message, fix))] if is_shared else []
    seconds = use["used_by_others"] * _gpu_seconds(run)
    if not (severity := run.severity(seconds)):
        return []
    message = f"Other processes used this GPU for {use['used_by_others']:.0%} of the time: about {run.share(seconds)}."
    finding = Finding("gpu-shared", severity, message, fix, {"share": use["used_by_others"]}, seconds)
    return [Result(finding, claims=run.spread_over(seconds, _ON_THE_GPU))]


def _gpu_seconds(run: Run) -> float:
    return sum(run.unclaimed_seconds[name] for name in _ON_THE_GPU)
