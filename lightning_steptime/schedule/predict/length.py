"""Rules that find a schedule which is over before the run is, or which the run never finishes.

``wrong_length`` judges a run ahead of time. ``outlived`` and ``misfit_at_the_end`` judge one whose length was unknown.

A position is a count of scheduler steps, and the cadence says whether those are made per update or per epoch. A run
stands at ``position``, is sure to reach ``last_position``, and reaches ``max_position`` at most. A schedule's end is
``declared`` if the scheduler's attributes give it, and its ``then`` says what the LR does from there on.
"""

from bisect import bisect_left
from dataclasses import replace
from typing import Any

from lightning_steptime.findings import Finding, Severity
from lightning_steptime.formatting import counted
from lightning_steptime.schedule.plan import causes
from lightning_steptime.schedule.plan.counts import Cadence, Plan
from lightning_steptime.schedule.predict.ending import ScheduleEnd
from lightning_steptime.schedule.predict.scheduled_run import ScheduledRun
from lightning_steptime.schedule.replay.schedulers import declared_length, first_cycle

WASTED_SHARE = 0.1
"""A warning needs this share of the run past the schedule's end, or at LR 0."""
_UNFINISHED_SHARE = 0.15  # of the schedule; people leave out less than this on purpose
_NOTED_SHARE = 0.02  # a smaller difference is rounding
_NEAR_THE_PEAK = 0.9
_OUTLASTING_CYCLE = 4  # times the run; a shorter cycle may be meant to run only in part
# A hand-written curve that swings up again may be meant so: if the run has several swings, or most of one.
_SHARE_AFTER_ONE_OF_MANY_SWINGS = 2 / 3
_SHARE_LEFT_OF_A_SWING = 0.3
_SHARE_LEFT_OF_A_GENTLE_DECAY = 0.75  # a decay to a high floor may be cut short by this much on purpose


def wrong_length(run: ScheduledRun) -> Finding | None:
    """Return the one finding, if any, on a schedule that is shorter or longer than the run."""
    found = [_never_stepped(run), _crash(run)]
    found += [_ends_early(run, end) or _never_finishes(run, end) for end in run.ends if end]
    found.append(_cycle_of_updates(run))
    return worst(found)


def worst(findings: list[Finding | None]) -> Finding | None:
    """Return the first serious finding, or else the first note, since one mistake can show in several ways."""
    return min(filter(None, findings), key=lambda finding: not finding.serious, default=None)


def _never_stepped(run: ScheduledRun) -> Finding | None:
    plan = run.plan
    cadence = run.cadence
    if run.max_position or plan.updates < 2 or not plan.has_trainer:
        return None
    name = type(run.curve.scheduler).__name__
    batches = plan.batches_per_epoch
    severity: Severity = "warning"
    if cadence.interval == "step" and batches and cadence.frequency > batches:
        why = f"its frequency, {cadence.frequency:,}, is compared with the batch's number in an epoch of {batches:,}"
    elif cadence.interval == "step":
        why = f"no update falls on a batch whose number in its epoch is a multiple of {cadence.frequency:,}"
    elif cadence.frequency > 1:
        why = f"its frequency is {cadence.frequency:,} epochs, and the run has {plan.epochs:,}"
    else:
        why = "it is stepped at an epoch's end, and max_steps ends the run before the first"
        severity = "note"
    fix = 'Set "frequency": 1.' if cadence.frequency > 1 else 'If it counts updates, set "interval": "step".'
    message = f"{name} will never be stepped: {why}. The LR stays at {run.lr_at(plan.updates_done):.3g}."
    return Finding("lr-not-stepped", severity, message, fix, {"causes": ["interval"]})


def _crash(run: ScheduledRun) -> Finding | None:
    """Return an error if the scheduler will raise before the run ends.

    A TypeError, or a failure at the very first step, points to a bad argument. Otherwise the schedule is too short.
    """
    curve = run.curve
    positions = range(run.position + 1, run.last_position + 1)
    if not positions or curve.at(run.last_position) is not None:
        return None
    first_failing = positions[bisect_left(positions, True, key=lambda position: curve.at(position) is None)]
    length = first_failing - 1
    curve.recomputed(first_failing)  # sets ``curve.failure`` to the error at this very position
    update = run.update_at(first_failing)
    epoch = run.plan.epoch + run.plan.after(update - run.plan.updates_done).epochs - 1
    if curve.failure.startswith("TypeError") or not length:
        message = f"Training will crash after update {update:,}: the scheduler raises {curve.failure}."
        fix = "Check its arguments. YAML reads a number such as 1e-6 as text, unless it is written 1.0e-6."
        return Finding("lr-ends-early", "error", message, fix, {"causes": [], "crashes": True})
    message = (
        f"The schedule has {counted(length, 'step')} and the run makes {run.last_position:,}, so training crashes "
        f"after update {_of_the_run(run, update)}, in epoch {max(epoch, 0)} ({curve.failure})."
    )
    finding = _sized_wrong(run, "lr-ends-early", "error", message, length, crashes=True)
    if declared_length(curve.scheduler) is None and curve.failure.startswith("IndexError"):
        fix = f"The scheduler is also stepped after the last update, so a table needs {run.max_position + 1:,} entries."
        if first_failing == run.max_position:  # only that one entry is missing
            finding = replace(finding, fix=fix).with_evidence(causes=[])
        else:
            finding = replace(finding, fix=f"{finding.fix} {fix}")
    return _unless_stopped_first(run, finding)


def _cycle_of_updates(run: ScheduledRun) -> Finding | None:
    """Return a finding for a cycle that seems to count updates, is stepped by epoch, and far outlasts the run."""
    cycle = first_cycle(run.curve.scheduler)
    if (
        not cycle
        or run.cadence.interval != "epoch"
        or cycle < _OUTLASTING_CYCLE * run.max_position
        or run.max_position < 2
    ):
        return None
    steps = run.max_position
    message = f"The run steps the scheduler {steps:,} times, once an epoch, and its first cycle has {cycle:,} steps."
    is_explained = "interval" in causes.explain(cycle, run.max_position, run.plan.from_the_start(), run.cadence).causes
    found = ["interval"] if is_explained else []
    severity: Severity = "warning" if is_explained else "note"
    evidence = {"causes": found, "scheduler_steps": run.max_position, "updates": run.real_updates}
    return Finding("lr-never-finishes", severity, message, if_it_counts_updates(run), evidence)


def if_it_counts_updates(run: ScheduledRun) -> str:
    """Return the advice for a scheduler that is stepped once an epoch, and may have been sized in updates."""
    return "If it counts updates, " + ("step it after each." if run.plan.is_manual else 'set "interval": "step".')


def _ends_early(run: ScheduledRun, end: ScheduleEnd) -> Finding | None:
    """Return a finding if the schedule is over before the run is."""
    update = run.update_at(end.position)
    share = 1 - update / run.updates  # of the run, after the schedule's end
    if run.last_position - end.position <= 1 or share < _NOTED_SHARE or end.then == "has only warmed up":
        return None
    part = "half the run" if 0.495 < share < 0.505 else f"{share:.0%} of the run"
    consequence = {
        "stays": f"so {part} is at LR {0 if end.floor < 1e-9 * end.peak else end.floor:.3g}",
        "climbs": f"and in the remaining {part.removesuffix(' the run').removesuffix(' of')} the LR climbs again",
        "goes negative": f"so {part} is at a negative LR",
        "is still warming up": f"before its own warm-up does, and the run ends at LR {end.floor:.3g}",
    }[end.then]
    message = f"The schedule ends at update {_of_the_run(run, update)}, {consequence}."
    finding = _sized_wrong(run, "lr-ends-early", "warning", message, end.position)
    if end.then == "is still warming up":  # so the warm-up is in the right unit, and the length is not
        finding = replace(finding, fix=f"Size the schedule to {counted(run.max_position, 'step')}.")
    # A hand-written curve that settles well above 0, or swings many times, may be meant so.
    swings_often = end.then == "climbs" and share > _SHARE_AFTER_ONE_OF_MANY_SWINGS
    may_be_meant = not end.declared and (not end.is_near_zero or swings_often)
    is_minor = share < WASTED_SHARE and end.then != "goes negative"
    if is_minor or (may_be_meant and not _is_explained(finding)):
        return replace(finding, severity="note")
    return _unless_stopped_first(run, finding)


def _never_finishes(run: ScheduledRun, end: ScheduleEnd) -> Finding | None:
    """Return a finding if the run is over before the schedule is."""
    share = 1 - run.max_position / max(1, end.position)  # of the schedule, never reached
    if end.position - run.max_position <= 1 or share < _NOTED_SHARE:
        return None
    is_warmup = end.then == "has only warmed up"
    last_lr = run.lr_at(run.updates - 1)
    message = (
        f"The run steps the scheduler {counted(run.max_position, 'time')} and "
        f"{'its warm-up' if is_warmup else 'the schedule'} has {end.position:,} steps"
    )
    if last_lr > 0 and end is run.ends[0]:  # last_lr is the first parameter group's, so the end must be too
        message += _harm_of_stopping_short(run, end, last_lr)
    finding = _sized_wrong(run, "lr-never-finishes", "warning", f"{message}.", end.position)
    if is_warmup and "interval" not in finding.causes:
        finding = replace(finding, fix=shorten_the_warmup(run, end.position))
    settles_high = not is_warmup and not end.is_near_zero and share < _SHARE_LEFT_OF_A_GENTLE_DECAY
    is_most_of_a_swing = end.then == "climbs" and share < _SHARE_LEFT_OF_A_SWING
    may_be_meant = not end.declared and (settles_high or is_most_of_a_swing)
    is_minor = share < _UNFINISHED_SHARE or (may_be_meant and not _is_explained(finding))
    return replace(finding, severity="note") if is_minor else finding


def _harm_of_stopping_short(run: ScheduledRun, end: ScheduleEnd, last_lr: float) -> str:
    """Return the clause that says what an unfinished schedule does to the training."""
    is_known = end.position <= run.curve.last  # the LRs were worked out that far, so the peak and floor are real
    next_lrs = run.curve.at(run.position_at(run.updates - 1) + 1)
    of_peak = last_lr / end.peak
    if next_lrs and next_lrs[0] > last_lr and of_peak < _NEAR_THE_PEAK:
        percent = f"{100 * of_peak:.2g}% of its peak" if is_known else "and still rising"
        return f", so the run never leaves its warm-up: it ends at LR {last_lr:.3g}, {percent}"
    harm = ", so the LR hardly decays:" if is_known and of_peak >= _NEAR_THE_PEAK and end.floor < last_lr else ", so"
    floor = f", not {end.floor:.3g}" if is_known and f"{end.floor:.3g}" != f"{last_lr:.3g}" else ""
    return f"{harm} the run ends at LR {last_lr:.3g}{floor}"


def shorten_the_warmup(run: ScheduledRun, steps: int) -> str:
    """Return the fix for a warm-up of ``steps`` scheduler steps that is too long for the run."""
    if run.cadence.interval == "step" or steps <= run.max_position // 2:
        return f"Shorten the warm-up to {counted(max(1, run.max_position // 10), 'step')} or so."
    fix = f"The scheduler is stepped once an epoch. {if_it_counts_updates(run)}"
    if steps > run.updates / 2:
        fix += f" Then shorten the warm-up to {counted(max(1, run.updates // 10), 'step')} or so."
    return fix


def _sized_wrong(run: ScheduledRun, code: str, severity: Severity, message: str, length: int, **more: Any) -> Finding:
    """Return a finding on a schedule of ``length`` steps, with the causes that would explain that length."""
    found, sentence, fix = causes.explain(length, run.max_position, run.plan.from_the_start(), run.cadence)
    if not run.max_position and run.cadence.interval == "epoch":  # max_steps ends the run within its first epoch
        found = ["interval"]
        fix = causes.interval_fix(run.plan, too_long=True)
        if length != run.updates:
            fix += f" Size the schedule to {run.updates:,} steps."
    # User code that steps the scheduler may or may not do so for an epoch's leftover batches.
    if run.plan.is_manual and run.last_position < run.max_position and run.plan.swa_epoch is None:
        message = message.replace(
            f"scheduler {run.max_position:,} times", f"scheduler at most {run.max_position:,} times"
        )
        fix = (
            f"Size the schedule to {run.last_position:,} steps, or to {run.max_position:,} if you also step it for the "
            "batches left over at an epoch's end."
        )
    counts = {"schedule_steps": length, "scheduler_steps": run.max_position, "updates": run.real_updates}
    return Finding(code, severity, message + sentence, fix, {"causes": found, **counts, **more})


def _of_the_run(run: ScheduledRun, update: int) -> str:
    return f"{run.plan.real_updates(update):,} of {run.real_updates:,}"


def _is_explained(finding: Finding) -> bool:
    """Tell whether a usual mistake, such as a forgotten world size, gives just this length, so it is hardly meant."""
    return bool(set(finding.causes) - {"rounding"})


def _unless_stopped_first(run: ScheduledRun, finding: Finding) -> Finding:
    """Turn the finding into a note if the run may end before the schedule does.

    Under early stopping max_epochs is often just a large number, and a stream may be shorter than its limit. The
    finding stands if the two lengths are close, and under early stopping also if exactly one mistake explains it.
    """
    is_close = run.max_position < (1 + WASTED_SHARE) * (finding.schedule_steps or 0)
    has_one_clear_cause = len(finding.causes) == 1
    may_stop = run.plan.may_stop_early and not has_one_clear_cause
    if is_close or not (may_stop or run.plan.length_is_a_limit):
        return finding
    if may_stop:
        return holds_only_if(finding, "nothing stops the run before")
    return holds_only_if(finding, "the stream is as long as limit_train_batches")


def holds_only_if(finding: Finding, condition: str) -> Finding:
    """Return the finding as a note, which becomes a warning again if the run really outlives its schedule."""
    message = f"{finding.message} That holds only if {condition}."
    return replace(finding, severity="note", message=message).with_evidence(if_reached=True)


def outlived(end: ScheduleEnd, position: int, lr: float) -> Finding:
    """Return the finding for a run without a set end that has in fact outlived its schedule."""
    return Finding(
        "lr-ends-early",
        "warning",
        f"The schedule ended at its step {end.position:,}, and the run is still going at step {position:,}, "
        f"at LR {lr:.3g}.",
        "Make the schedule as long as the run may be, or stop the run when it ends.",
        {"causes": [], "schedule_steps": end.position, "scheduler_steps": position},
    )


def misfit_at_the_end(end: ScheduleEnd, position: int, plan: Plan, cadence: Cadence) -> Finding | None:
    """Return the finding for a finished run whose length was not known before. ``plan`` is what it turned out to be.

    A run that stops before its schedule does may have been stopped early, so that needs a cause to be a warning.
    """
    found, sentence, fix = causes.explain(end.position, position, plan, cadence)
    evidence = {"causes": found, "schedule_steps": end.position, "scheduler_steps": position, "updates": plan.updates}
    if position > (1 + WASTED_SHARE) * end.position + 1:
        message = (
            f"The schedule ended at its step {end.position:,} of the {position:,} that the run made, so "
            f"{1 - end.position / position:.0%} of the run came after it.{sentence}"
        )
        return Finding("lr-ends-early", "warning", message, fix, evidence)
    if position < (1 - _UNFINISHED_SHARE) * end.position - 1:
        message = (
            f"The run stepped the scheduler {counted(position, 'time')}, and the schedule has {end.position:,} steps."
        )
        finding = Finding("lr-never-finishes", "warning", message + sentence, fix, evidence)
        return finding if _is_explained(finding) else replace(finding, severity="note")
    return None
