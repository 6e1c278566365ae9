"""Rules that find a schedule which is over before the run is, or which the run never finishes.

Both come from sizing a schedule by the wrong count. Say a run on 4 GPUs makes 1,000 updates, and its cosine schedule
was given 4,000 steps because the batches were not divided among the GPUs. The run then ends with the LR hardly decayed.
The rules compare the two lengths, and word the harm. ``causes.explain`` names the usual mistakes that give such a
ratio, here "world_size", and supplies the fix.

``wrong_length`` judges a run ahead of time, from a copy of its scheduler. If the run's length is not known ahead,
``outlived`` reports during the run, and ``misfit_at_the_end`` after it.

A misfit can be intended, so the rules weigh whether it deserves a warning or only a note. It is milder if it is small,
if the run may stop early anyway, or if the schedule's end was merely guessed and no usual mistake explains the length.

Lengths are compared in "positions", which count the scheduler's steps. Those need not be updates: ``run.cadence`` says
whether the scheduler is stepped by update (its ``interval`` is "step") or by "epoch", and at what ``frequency``.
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
_NEAR_THE_PEAK = 0.9  # of the peak; a run that ends above this has hardly decayed
_OUTLASTING_CYCLE = 4  # times the run; a shorter cycle may be meant to run only in part

# These three apply only if the schedule's end was guessed from its curve. Each allows a misfit that may be meant.
# The LR climbs again after its end, and more than this share of the run is left: the user may want several swings.
_SHARE_AFTER_ONE_OF_MANY_SWINGS = 2 / 3
# The LR would climb again after its end, and the run leaves out less than this share: it has most of one swing.
_SHARE_LEFT_OF_A_SWING = 0.3
# The LR decays to a floor well above 0, and the run leaves out less than this share of that decay.
_SHARE_LEFT_OF_A_GENTLE_DECAY = 0.75


def wrong_length(run: ScheduledRun) -> Finding | None:
    """Return the one finding, if any, on a schedule that is shorter or longer than the run.

    The run's end has two positions: the run is sure to reach ``last_position``, and reaches ``max_position`` at most.
    They differ if the user's code may or may not step the scheduler for the batches left over at an epoch's end, or if
    stochastic weight averaging takes over the LR. To be safe, a schedule is too short only if it ends before
    ``last_position``, and too long only if it ends after ``max_position``.
    """
    found = [_never_stepped(run), _crash(run)]
    # Each parameter group has its own end. That is None for a schedule without one, such as a constant or a cycle.
    found += [_ends_early(run, end) or _never_finishes(run, end) for end in run.ends if end]
    found.append(_cycle_of_updates(run))
    return worst(found)


def worst(findings: list[Finding | None]) -> Finding | None:
    """Return the first serious finding, or else the first note, since one mistake can show in several ways."""
    return min(filter(None, findings), key=lambda finding: not finding.serious, default=None)


def _never_stepped(run: ScheduledRun) -> Finding | None:
    """Return a finding if the Trainer's settings mean that Lightning never steps the scheduler."""
    plan = run.plan
    cadence = run.cadence
    # A single update needs no scheduler step, and a plain loop has none of the settings that the advice names.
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
    """Return an error if the scheduler will raise before the run ends, as OneCycleLR does past its total_steps."""
    curve = run.curve  # `curve.at(position)` gives the LRs there, or None if the scheduler's copy raised
    positions = range(run.position + 1, run.last_position + 1)  # those still to come
    if not positions or curve.at(run.last_position) is not None:
        return None
    # The search assumes that a scheduler which has failed once fails at every later position too.
    first_failing = positions[bisect_left(positions, True, key=lambda position: curve.at(position) is None)]
    length = first_failing - 1
    curve.recomputed(first_failing)  # sets ``curve.failure`` to the error at this very position
    update = run.update_at(first_failing)
    epochs_until_crash = run.plan.after(update - run.plan.updates_done).epochs  # including the current epoch
    epoch = run.plan.epoch + epochs_until_crash - 1
    # A TypeError, or a failure at the very first step, points to a bad argument. Otherwise the schedule is too short.
    if curve.failure.startswith("TypeError") or not length:
        message = f"Training will crash after update {update:,}: the scheduler raises {curve.failure}."
        fix = "Check its arguments. YAML reads a number such as 1e-6 as text, unless it is written 1.0e-6."
        return Finding("lr-ends-early", "error", message, fix, {"causes": [], "crashes": True})
    message = (
        f"The schedule has {counted(length, 'step')} and the run makes {run.last_position:,}, so training crashes "
        f"after update {_of_the_run(run, update)}, in epoch {max(epoch, 0)} ({curve.failure})."
    )
    finding = _sized_wrong(run, "lr-ends-early", "error", message, length, crashes=True)
    reads_a_list_of_lrs = declared_length(curve.scheduler) is None and curve.failure.startswith("IndexError")
    if reads_a_list_of_lrs:
        finding = _with_advice_for_a_list(run, finding, first_failing)
    return _unless_stopped_first(run, finding)


def _with_advice_for_a_list(run: ScheduledRun, crash: Finding, first_failing: int) -> Finding:
    """Add the advice for a schedule such as ``lambda step: factors[step]``, which needs one entry more than it uses."""
    fix = f"The scheduler is also stepped after the last update, so a table needs {run.max_position + 1:,} entries."
    if first_failing == run.max_position:  # only that one entry is missing, so no other cause or fix applies
        return replace(crash, fix=fix).with_evidence(causes=[])
    return replace(crash, fix=f"{crash.fix} {fix}")


def _cycle_of_updates(run: ScheduledRun) -> Finding | None:
    """Return a finding for a cycle that seems to count updates, is stepped by epoch, and far outlasts the run.

    A cyclic schedule has no end for the other rules to judge. An example is warm restarts with ``T_0=500``, meant as
    one epoch's updates, in a run that steps the scheduler after each of its 10 epochs.
    """
    cycle = first_cycle(run.curve.scheduler)  # its length in steps, or None if the scheduler is not cyclic
    steps = run.max_position
    if not cycle or run.cadence.interval != "epoch" or cycle < _OUTLASTING_CYCLE * steps or steps < 2:
        return None
    message = f"The run steps the scheduler {steps:,} times, once an epoch, and its first cycle has {cycle:,} steps."
    # The cause "interval" means that the ratio of the two lengths has the updates of one epoch as a factor.
    is_explained = "interval" in causes.explain(cycle, steps, run.plan.from_the_start(), run.cadence).causes
    found = ["interval"] if is_explained else []
    severity: Severity = "warning" if is_explained else "note"
    evidence = {"causes": found, "scheduler_steps": steps, "updates": run.real_updates}
    return Finding("lr-never-finishes", severity, message, if_it_counts_updates(run), evidence)


def if_it_counts_updates(run: ScheduledRun) -> str:
    """Return the advice for a scheduler that is stepped once an epoch, and may have been sized in updates.

    ``is_manual`` means that the user's own code steps the scheduler, so that Lightning's "interval" has no effect.
    """
    return "If it counts updates, " + ("step it after each." if run.plan.is_manual else 'set "interval": "step".')


def _ends_early(run: ScheduledRun, end: ScheduleEnd) -> Finding | None:
    """Return a finding if the schedule is over before the run is.

    ``end.floor`` is the LR at the schedule's end, and ``end.then`` says what the LR does from there on.
    """
    update = run.update_at(end.position)
    share_after_end = 1 - update / run.updates
    is_rounding = run.last_position - end.position <= 1 or share_after_end < _NOTED_SHARE
    if is_rounding or end.is_only_warm_up:  # a schedule that is only a warm-up is meant to end early
        return None
    part = "half the run" if 0.495 < share_after_end < 0.505 else f"{share_after_end:.0%} of the run"
    short_part = part.removesuffix(" the run").removesuffix(" of")  # "half", or "30%"
    consequence = {
        "stays": f"so {part} is at LR {0 if end.floor < 1e-9 * end.peak else end.floor:.3g}",
        "climbs": f"and in the remaining {short_part} the LR climbs again",
        "goes negative": f"so {part} is at a negative LR",
        "is still warming up": f"before its own warm-up does, and the run ends at LR {end.floor:.3g}",
    }[end.then]
    message = f"The schedule ends at update {_of_the_run(run, update)}, {consequence}."
    finding = _sized_wrong(run, "lr-ends-early", "warning", message, end.position)
    # If the schedule's declared end lies within its own warm-up, the warm-up is taken to be in the right unit and the
    # length in the wrong one. So the only advice is to change the length.
    if end.then == "is still warming up":
        finding = replace(finding, fix=f"Size the schedule to {counted(run.max_position, 'step')}.")
    # An end is `declared` if an attribute such as T_max gives it. Otherwise it was guessed from the curve, and a curve
    # that settles well above 0, or swings many times, may be meant so.
    swings_often = end.then == "climbs" and share_after_end > _SHARE_AFTER_ONE_OF_MANY_SWINGS
    may_be_meant = not end.declared and (not end.is_near_zero or swings_often)
    is_minor = share_after_end < WASTED_SHARE and end.then != "goes negative"  # a negative LR does harm at once
    if is_minor or (may_be_meant and not _is_explained(finding)):
        return replace(finding, severity="note")
    return _unless_stopped_first(run, finding)


def _never_finishes(run: ScheduledRun, end: ScheduleEnd) -> Finding | None:
    """Return a finding if the run is over before the schedule is."""
    share_unreached = 1 - run.max_position / max(1, end.position)
    if end.position - run.max_position <= 1 or share_unreached < _NOTED_SHARE:
        return None
    is_warmup = end.is_only_warm_up
    last_lr = run.lr_at(run.updates - 1)
    message = (
        f"The run steps the scheduler {counted(run.max_position, 'time')} and "
        f"{'its warm-up' if is_warmup else 'the schedule'} has {end.position:,} steps"
    )
    if last_lr > 0 and end is run.ends[0]:  # last_lr is the first parameter group's, so the end must be too
        message += _harm_of_stopping_short(run, end, last_lr)
    finding = _sized_wrong(run, "lr-never-finishes", "warning", f"{message}.", end.position)
    # The usual fix would make the schedule as long as the run, which is wrong for a warm-up. A wrong interval stands.
    if is_warmup and "interval" not in finding.causes:
        finding = replace(finding, fix=shorten_the_warmup(run, end.position))
    settles_high = not is_warmup and not end.is_near_zero and share_unreached < _SHARE_LEFT_OF_A_GENTLE_DECAY
    is_most_of_a_swing = end.then == "climbs" and share_unreached < _SHARE_LEFT_OF_A_SWING
    may_be_meant = not end.declared and (settles_high or is_most_of_a_swing)
    is_minor = share_unreached < _UNFINISHED_SHARE or (may_be_meant and not _is_explained(finding))
    return replace(finding, severity="note") if is_minor else finding


def _harm_of_stopping_short(run: ScheduledRun, end: ScheduleEnd, last_lr: float) -> str:
    """Return the clause that says what an unfinished schedule does to the training, which ends at ``last_lr``."""
    knows_peak_and_floor = end.position <= run.curve.last  # whether the LRs were worked out as far as the end
    next_lrs = run.curve.at(run.position_at(run.updates - 1) + 1)
    share_of_peak = last_lr / end.peak
    is_still_rising = next_lrs and next_lrs[0] > last_lr
    if is_still_rising and share_of_peak < _NEAR_THE_PEAK:
        percent = f"{100 * share_of_peak:.2g}% of its peak" if knows_peak_and_floor else "and still rising"
        return f", so the run never leaves its warm-up: it ends at LR {last_lr:.3g}, {percent}"
    hardly_decays = knows_peak_and_floor and share_of_peak >= _NEAR_THE_PEAK and end.floor < last_lr
    opening = ", so the LR hardly decays:" if hardly_decays else ", so"
    floor_reads_differently = knows_peak_and_floor and f"{end.floor:.3g}" != f"{last_lr:.3g}"
    not_the_floor = f", not {end.floor:.3g}" if floor_reads_differently else ""
    return f"{opening} the run ends at LR {last_lr:.3g}{not_the_floor}"


def shorten_the_warmup(run: ScheduledRun, steps: int) -> str:
    """Return the fix for a warm-up of ``steps`` scheduler steps that is too long for the run.

    The advice is a tenth of the run. But a warm-up that is stepped by epoch and fills over half of the epochs was
    likely counted in updates. The advice is then to step it by update, and to shorten it only if it is still too long.
    """
    if run.cadence.interval == "step" or steps <= run.max_position // 2:
        return f"Shorten the warm-up to {counted(max(1, run.max_position // 10), 'step')} or so."
    fix = f"The scheduler is stepped once an epoch. {if_it_counts_updates(run)}"
    if steps > run.updates / 2:
        fix += f" Then shorten the warm-up to {counted(max(1, run.updates // 10), 'step')} or so."
    return fix


def _sized_wrong(run: ScheduledRun, code: str, severity: Severity, message: str, length: int, **more: Any) -> Finding:
    """Return a finding on a schedule of ``length`` steps, with the causes that would explain that length.

    ``more`` is added to the finding's evidence.
    """
    # For example: ["world_size"], " The ratio 4.0 is the world size.", and how to count correctly.
    found, sentence, fix = causes.explain(length, run.max_position, run.plan.from_the_start(), run.cadence)
    # If max_steps ends the run within its first epoch, a scheduler that is stepped by epoch makes 0 steps.
    # There is then no ratio to explain, and the interval is the cause.
    if not run.max_position and run.cadence.interval == "epoch":
        found = ["interval"]
        fix = causes.interval_fix(run.plan, too_long=True)
        if length != run.updates:
            fix += f" Size the schedule to {run.updates:,} steps."
    # User code that steps the scheduler may or may not do so for an epoch's leftover batches, so give both lengths.
    # Under weight averaging (`swa_epoch`) the two positions differ for another reason, and this advice would be wrong.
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
    """Return text such as "250 of 1,000", in real updates. Under DeepSpeed, Lightning's own count may be lower."""
    return f"{run.plan.real_updates(update):,} of {run.real_updates:,}"


def _is_explained(finding: Finding) -> bool:
    """Tell whether a usual mistake, such as a forgotten world size, gives just this length, so it is hardly meant."""
    return bool(set(finding.causes) - {"rounding"})


def _unless_stopped_first(run: ScheduledRun, finding: Finding) -> Finding:
    """Turn the finding into a note if the run may end before the schedule does.

    The planned length can be a mere upper bound in two ways. Under early stopping, max_epochs is often just a large
    number. And a stream without a length may run out before limit_train_batches.
    """
    # A schedule that nearly fits was sized for the planned length, so the user expects the run to get that far.
    is_close = run.max_position < (1 + WASTED_SHARE) * (finding.schedule_steps or 0)
    # If exactly one usual mistake gives this length, that mistake is a likelier reason than a plan to stop early.
    has_one_clear_cause = len(finding.causes) == 1
    may_stop = run.plan.may_stop_early and not has_one_clear_cause
    if is_close or not (may_stop or run.plan.length_is_a_limit):
        return finding
    if may_stop:
        return holds_only_if(finding, "nothing stops the run before")
    return holds_only_if(finding, "the stream is as long as limit_train_batches")


def holds_only_if(finding: Finding, condition: str) -> Finding:
    """Return the finding as a note that states a condition.

    ``if_reached`` marks it as conditional. If the run really outlives its schedule, ``outlived`` gives the warning.
    """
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

    ``position`` is where the scheduler stopped. Both limits allow one more step for rounding.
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
