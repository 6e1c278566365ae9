"""What can be foreseen from a replayed curve and a plan."""

from bisect import bisect_left
from dataclasses import replace
from typing import Any

import numpy as np

from lightning_steptime.findings import Finding, Severity
from lightning_steptime.schedule import causes
from lightning_steptime.schedule.forecast import Forecast
from lightning_steptime.schedule.horizon import Horizon, declared_end, find_horizon
from lightning_steptime.schedule.plan import Plan
from lightning_steptime.schedule.replay import Curve

WASTED_SHARE = 0.1
"""A warning needs this share of the run past the schedule's end, or at LR 0."""
MIN_ZERO_UPDATES = 10
_UNFINISHED_SHARE = 0.15
_NOTED_SHARE = 0.02
_JUDGED_GROUPS = 8


def foresee(forecast: Forecast) -> Finding | None:
    """The worst thing that lies ahead. One slip can show in several ways, and gets one finding."""
    horizons = [
        find_horizon(forecast.curve, group, forecast.furthest)
        for group in range(forecast.curve.groups)[:_JUDGED_GROUPS]
    ]
    found = [crash(forecast)]
    found += [_ends_early(forecast, horizon) or _never_finishes(forecast, horizon) for horizon in horizons if horizon]
    ends = [horizon.position for horizon in horizons if horizon and horizon.then != "has only warmed up"]
    found.append(_stuck_at_zero(forecast, min(ends, default=forecast.end + 1)))
    found.append(_decays_by_the_wrong_unit(forecast) if not ends else None)
    findings = [finding for finding in found if finding]
    return next((finding for finding in findings if finding.serious), findings[0] if findings else None)


def crash(forecast: Forecast) -> Finding | None:
    curve, positions = forecast.curve, range(forecast.position + 1, forecast.end + 1)
    if not positions or curve.at(forecast.end) is not None:
        return None
    length = positions[bisect_left(positions, True, key=lambda position: curve.at(position) is None)] - 1
    curve.at(length + 1)
    update = forecast.update_at(length + 1)
    epoch = forecast.plan.epoch + forecast.plan.after(update - forecast.plan.updates_done).epochs - 1
    message = (
        f"The schedule has {length:,} steps and the run makes {forecast.end:,}, so training crashes after update "
        f"{update:,} of {forecast.updates:,}, in epoch {max(epoch, 0)} ({curve.failure.rstrip('.')})."
    )
    finding = _sized_wrong(forecast, "lr-ends-early", "error", message, length, crashes=True)
    return _unless_stopped_first(forecast, finding)


def _ends_early(forecast: Forecast, horizon: Horizon) -> Finding | None:
    update = forecast.update_at(horizon.position)
    share = 1 - update / forecast.updates
    if forecast.end - horizon.position <= 1 or share < _NOTED_SHARE or horizon.then == "has only warmed up":
        return None
    part = "half the run" if 0.495 < share < 0.505 else f"{share:.0%} of the run"
    is_spent = horizon.floor <= 0.02 * horizon.peak
    consequence = {
        "stays": f"so {part} is at LR {0 if horizon.floor < 1e-9 * horizon.peak else horizon.floor:.3g}",
        "climbs": f"and in the remaining {part.removesuffix(' the run').removesuffix(' of')} the LR climbs again",
        "goes negative": f"so {part} is at a negative LR",
    }[horizon.then]
    message = f"The schedule ends at update {update:,} of {forecast.updates:,}, {consequence}."
    finding = _sized_wrong(forecast, "lr-ends-early", "warning", message, horizon.position)
    # A hand-written curve that settles well above 0, or swings many times, may be meant so.
    may_be_meant = not horizon.declared and (not is_spent or (horizon.then == "climbs" and share > 2 / 3))
    is_minor = share < WASTED_SHARE and horizon.then != "goes negative"
    if is_minor or (may_be_meant and not _is_explained(finding)):
        return replace(finding, severity="note")
    return _unless_stopped_first(forecast, finding)


def _never_finishes(forecast: Forecast, horizon: Horizon) -> Finding | None:
    share = 1 - forecast.furthest / horizon.position
    if horizon.position - forecast.furthest <= 1 or share < _NOTED_SHARE:
        return None
    last = forecast.curve.at(forecast.position_at(forecast.updates - 1)) or (np.nan,)
    what = "its warm-up" if horizon.then == "has only warmed up" else "the schedule"
    message = (
        f"The run steps the scheduler {forecast.furthest:,} times and {what} has {horizon.position:,} steps, so the "
        f"run ends at LR {last[0]:.3g}, not {horizon.floor:.3g}."
    )
    finding = _sized_wrong(forecast, "lr-never-finishes", "warning", message, horizon.position)
    may_be_meant = not horizon.declared and horizon.then != "has only warmed up" and horizon.floor > 0.02 * horizon.peak
    may_be_meant &= share < 0.75
    may_be_meant |= not horizon.declared and horizon.then == "climbs" and share < 0.3
    is_minor = share < _UNFINISHED_SHARE or (may_be_meant and not _is_explained(finding))
    return replace(finding, severity="note") if is_minor else finding


def _stuck_at_zero(forecast: Forecast, schedule_end: int) -> Finding | None:
    """Before the schedule's end, that is: what comes after has a rule of its own."""
    updates = np.unique(np.linspace(forecast.plan.updates_done, forecast.updates - 1, 500).astype(int)).tolist()
    positions = map(forecast.position_at, updates)
    share = float(np.mean([at < schedule_end and not any(forecast.curve.at(at) or (1,)) for at in positions]))
    count = round(share * forecast.plan.updates)
    if share < WASTED_SHARE or count < min(MIN_ZERO_UPDATES, max(2, forecast.plan.updates)):
        return None
    by_epoch = forecast.cadence.interval == "epoch" and not any(forecast.curve.at(forecast.position) or (1,))
    return stuck_at_zero(
        f"{count:,} of the run's {forecast.plan.updates:,} updates will be at LR 0.",
        forecast.plan,
        ["interval"] if by_epoch and share < 1 else [],
    )


def _decays_by_the_wrong_unit(forecast: Forecast) -> Finding | None:
    """A decay that would be sensible over the epochs, and leaves nothing of the LR when it runs over the updates."""
    curve, epochs = forecast.curve, forecast.plan.epoch + forecast.plan.epochs
    if forecast.cadence.interval != "step" or curve.first or forecast.plan.may_stop_early:
        return None
    first, by_epoch, halfway = (max(curve.at(at) or (np.nan,)) for at in (0, epochs, forecast.end // 2))
    if not (halfway < 1e-12 * first and 1e-6 * first < by_epoch < first):
        return None
    message = f"The LR falls from {first:.3g} to {halfway:.1g} by the middle of the run, which is as good as 0."
    fix = 'The decay suits epochs but is stepped per update: set "interval": "epoch".'
    return Finding("lr-stuck-at-zero", "warning", message, fix, {"causes": ["interval"]})


def dead_schedule(curve: Curve, plan: Plan) -> Finding | None:
    """What can be said without knowing the run's length: that the LR drops to 0 at once, or after warm-up, for good."""
    length = declared_end(curve.scheduler)
    if length is not None and length <= 0:
        zeros = np.mean([not any(curve.at(curve.start + step) or (1,)) for step in range(1000)])
        what = f"{zeros:.0%} of the updates will be at LR 0" if zeros else "the LR never decays"
        finding = stuck_at_zero(f"The schedule was made for {length} steps, so {what}.", plan, [])
        return finding if zeros else replace(finding, code="lr-never-finishes")
    horizon = find_horizon(curve, 0, curve.start + 1000)
    if horizon and horizon.then != "has only warmed up":
        return None
    ahead = [curve.start + 2**power for power in range(15)]
    if any(curve.at(ahead[-1]) or (1,)):
        return None
    first = bisect_left(range(ahead[-1]), True, lo=curve.start + 1, key=lambda at: not any(curve.at(at) or (1,)))
    before = max(curve.at(first - 1) or (0,))
    if before < max(max(curve.at(position) or (0,)) for position in ahead):
        return None  # it decays until it underflows
    when = f"from the scheduler's step {first:,} on" if before else "at every update"
    return stuck_at_zero(f"The LR is 0 {when}.", plan, [])


def stuck_at_zero(message: str, plan: Plan, found: list[str]) -> Finding:
    fix = "Check the schedule's warm-up and length, and the optimizer's base LR."
    if "interval" in found:
        fix = 'A warm-up from 0 that is stepped once an epoch wastes the first one: set "interval": "step".'
    elif plan.batches_per_epoch is None:
        found = ["unknown_length"]
        message += " The loader has no length, so estimated_stepping_batches is max_steps, which is -1 unless set."
        fix = "Set Trainer(max_steps=...), or give the data set a __len__."
    return Finding("lr-stuck-at-zero", "warning", message, fix, {"causes": found})


def not_checked(what: str, reason: str, found: tuple[str, ...] = ()) -> Finding:
    fix = "LRScheduleCheck(expect=...) checks any schedule against a function of your own."
    return Finding(
        "lr-not-checked", "note", f"{what} was not checked: {reason}.", fix, {"causes": list(found), "reason": reason}
    )


def _sized_wrong(forecast: Forecast, code: str, severity: Severity, message: str, length: int, **more: Any) -> Finding:
    steps = forecast.furthest
    found = causes.explain(length, steps, forecast.plan.from_the_start(), forecast.cadence) if length and steps else []
    ratio = max(length, steps) / max(1, min(length, steps))
    evidence = {
        "causes": found,
        "schedule_steps": length,
        "scheduler_steps": steps,
        "updates": forecast.updates,
        **more,
    }
    return Finding(
        code, severity, message + causes.describe(ratio, found), causes.advise(found, length > steps, steps), evidence
    )


def _is_explained(finding: Finding) -> bool:
    return bool(set(finding.evidence["causes"]) - {"rounding"})


def _unless_stopped_first(forecast: Forecast, finding: Finding) -> Finding:
    """Under early stopping or a time limit, max_epochs is often just a large number."""
    is_close = finding.evidence["scheduler_steps"] < 1.1 * finding.evidence["schedule_steps"]
    may_stop = forecast.plan.may_stop_early and len(finding.evidence["causes"]) != 1
    if is_close or not (may_stop or forecast.plan.length_is_a_limit):
        return finding
    condition = "nothing stops the run before" if may_stop else "the stream is as long as limit_train_batches"
    message = f"{finding.message} That holds only if {condition}."
    return replace(finding, severity="note", message=message, evidence={**finding.evidence, "if_reached": True})


def overrun(curve: Curve, position: int, horizon: Horizon) -> Finding:
    """For a run whose end is open, once it has in fact outlived its schedule."""
    lrs = curve.at(position) or (np.nan,)
    return Finding(
        "lr-ends-early",
        "warning",
        f"The schedule ended at its step {horizon.position:,}, and the run is still going at step {position:,}, "
        f"at LR {lrs[0]:.3g}.",
        "Make the schedule as long as the run may be, or stop the run when it ends.",
        {"causes": [], "schedule_steps": horizon.position, "scheduler_steps": position},
    )
