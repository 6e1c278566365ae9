"""Predicts one scheduler's LRs for the rest of a run, and applies the rules to them.

A copy of the scheduler is run ahead ("replayed"), by stepping it or by jumping straight to a position, which is a count
of steps. The user's code is replayed in a child process, so the result is plain data; "pure" schedulers, which have
only a library's code, are replayed in this one.
"""

import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from lightning_steptime.findings import Finding
from lightning_steptime.record.lr_curve import LRCurve
from lightning_steptime.schedule.plan.counts import Cadence, Plan
from lightning_steptime.schedule.predict import length, level, resume
from lightning_steptime.schedule.predict.ending import ScheduleEnd, find_end
from lightning_steptime.schedule.predict.lr_tables import LRTable, ResizedSchedule
from lightning_steptime.schedule.predict.notices import detached, not_checked
from lightning_steptime.schedule.predict.scheduled_run import ScheduledRun
from lightning_steptime.schedule.replay.curve import Curve
from lightning_steptime.schedule.replay.errors import NotReplayable, raise_if_interruption
from lightning_steptime.schedule.replay.replayer import Replay, Replayer
from lightning_steptime.schedule.replay.schedulers import declared_length, is_timm, state_of
from lightning_steptime.schedule.shape import (
    JUDGED_CURVES,
    Circumstances,
    base_lr_of,
    is_apart_from_length,
    judge_shape,
)

_OPEN_ENDED_STEPS = 5000  # stands in for the length of a run that has no known one
_STEPS_BEFORE_JUMPING = 2000
_MORE_STEPS_S = 0.03  # seconds for stepping on beyond those, in a child
_STEPS_PAST_THE_RUN_S = 0.5  # seconds for stepping past the run's end


@dataclass(frozen=True)
class PlannedRun:
    """Describes the run that a scheduler is to be judged for."""

    plan: Plan
    cadence: Cadence
    position_if_uncounted: int  # the steps made so far, for a scheduler that does not count them itself
    is_resumed: bool = False


@dataclass
class Prediction:
    """Holds the LRs and findings that lie ahead under one scheduler. Single LRs are the first parameter group's."""

    table: LRTable  # the LRs of the next steps, with which the running fit compares its real ones
    findings: list[Finding] = field(default_factory=list)
    is_complete: bool = False
    """Whether the run's length was known, and all of it was replayed."""
    end_to_watch: ScheduleEnd | None = None
    """The schedule's end, if only the run itself can show whether it goes on past it."""
    end: ScheduleEnd | None = None
    curves: list[LRCurve] = field(default_factory=list)
    """The curves of all parameter groups."""
    points: list[tuple[int, float]] = field(default_factory=list)  # sampled updates, each with its LR
    points_before_swa: int = 0  # how many of those come before stochastic weight averaging takes over the LR
    warmup_updates: int = 0
    peak_lr: float = 0.0
    resized: ResizedSchedule | None = None  # for a schedule of the wrong length, the LRs with the right one
    needs_stepping: bool = False
    """Whether jumping did not work, so that a fresh copy should be stepped instead."""
    unset_read: frozenset[str] = frozenset()
    """The user's attributes that the schedule read while they were None, empty or 0."""


def predict(replayer: Replayer, scheduler: Any, planned: PlannedRun) -> Prediction:
    """Replay the scheduler over the planned run and judge it, or raise ``NotReplayable``."""
    prediction = replayer.run([scheduler], partial(_by_jumping, planned))
    if prediction.needs_stepping:  # the jumps have spoilt that copy's state
        with suppress(NotReplayable):
            return replayer.run([scheduler], partial(_by_stepping, planned))
    return prediction


def _steps_in_run(planned: PlannedRun) -> int:
    plan = planned.plan
    cadence = planned.cadence
    return max(1, plan.scheduler_steps(cadence)) if plan.is_known(cadence) else _OPEN_ENDED_STEPS


def _steps_to_replay(planned: PlannedRun, scheduler: Any) -> int:
    """Return the run's steps, and one more for a scheduler of timm's, whose curve starts a step early."""
    steps = _steps_in_run(planned)
    return steps + 1 if is_timm(scheduler) else steps


def _by_jumping(planned: PlannedRun, replay: Replay) -> Iterator[Prediction]:
    """Yield ever better predictions, jumping to far positions rather than stepping to them.

    1. Step through the start of the run.
    2. If that does not cover the run, switch to jumps. If they fail, ask for a new replay with ``needs_stepping``.
    3. For the user's code, yield a verdict now, since it may hang or crash at positions that the run never reaches.
    4. Jump far past the run, to find the end of a schedule that is too long, and judge again.
    """
    if replay.has_shared_state:  # it can be replayed only once, and failed jumps would need a second replay
        yield from _by_stepping(planned, replay)
        return
    curve = Curve(replay.schedulers[0], planned.position_if_uncounted)
    needed = _steps_to_replay(planned, curve.scheduler)
    curve.step(min(needed, _STEPS_BEFORE_JUMPING), replay.deadline)
    if not replay.is_pure:  # the more LRs are stored now, the later the fit has to fork again for the next ones
        curve.step(needed, time.monotonic() + _MORE_STEPS_S)
    is_stepped_through = curve.steps >= needed or bool(curve.failure)
    run_end = curve.start + needed
    if not is_stepped_through:
        can_jump = curve.has_positions and curve.start_jumping(run_end)
        if not can_jump or (curve.at(run_end) is None and not replay.is_pure):  # a skipped step may be the cause
            yield replace(_too_long(curve), needs_stepping=True)
            return
    if not replay.is_pure:
        prediction = _judge(curve, planned, replay)
        yield prediction
    if curve.has_positions and curve.start_jumping(curve.furthest_quick_jump(run_end)):
        yield _judge(curve, planned, replay)
    elif replay.is_pure:
        yield replace(_too_long(curve), needs_stepping=True)
    else:
        yield replace(prediction, needs_stepping=is_stepped_through)


def _by_stepping(planned: PlannedRun, replay: Replay) -> Iterator[Prediction]:
    """Yield a prediction after stepping through the run, and another after stepping well past its end."""
    curve = Curve(replay.schedulers[0], planned.position_if_uncounted)
    needed = _steps_to_replay(planned, curve.scheduler)
    curve.step(needed, replay.deadline)
    if curve.steps < needed and not curve.failure:
        yield _too_long(curve)
        return
    yield _judge(curve, planned, replay)
    well_past_the_run = min(max(4 * needed, 20_000), 200_000)
    deadline = min(replay.deadline, time.monotonic() + _STEPS_PAST_THE_RUN_S)
    with suppress(NotReplayable):
        curve.step(well_past_the_run, deadline)
    yield _judge(curve, planned, replay)


def _too_long(curve: Curve) -> Prediction:
    """Return the prediction for a schedule that could not be stepped through in time."""
    reason = f"it has to be replayed step by step, and there was time for {curve.steps:,} steps"
    return Prediction(LRTable.of(curve), [not_checked("The schedule's length", reason)])


def _judge(curve: Curve, planned: PlannedRun, replay: Replay) -> Prediction:
    """Apply the rules to as much of the curve as has been replayed.

    One mistake trips several rules, so one main finding is chosen. The lesser rules are added only if that is no
    warning or error. The exception is a flaw of shape that a wrong length cannot cause, which is always added.
    """
    plan = planned.plan
    scheduler = curve.scheduler
    prediction = Prediction(LRTable.of(curve), unset_read=frozenset(replay.unset_read))
    position = planned.position_if_uncounted if is_timm(scheduler) else curve.start
    if not replay.is_pure:
        _refuse_if_it_follows_the_run(curve, position + _steps_in_run(planned), replay.unset_read)
    if curve.steps_elsewhere > 1:  # its steps move only the LR of some other optimizer
        latest_lr = curve.stepped[-curve.groups]  # a flat array, with each group's LR for each step
        return replace(prediction, findings=[detached(type(scheduler).__name__, latest_lr, is_inner=True)])
    if not plan.is_known() or not plan.updates:
        return _judge_open_ended(curve, plan, prediction)
    run = ScheduledRun(curve, plan, planned.cadence, position)
    wrong_length = length.wrong_length(run)
    finding = wrong_length
    zeros = level.zero_updates(run, wrong_length)
    # A run that learns nothing matters more than a wrong length, unless that crashes it.
    if zeros and not any(lr for _, lr in run.points) and not (finding and finding.severity == "error"):
        finding = zeros
    misshapen = _judge_shapes(run, planned)
    explodes = misshapen if misshapen and misshapen.code == "lr-explodes" else None
    finding = length.worst([level.not_finite(run), finding, level.decays_by_the_wrong_unit(run), zeros, explodes])
    if planned.is_resumed:
        restored_lr = None if is_timm(scheduler) else curve.stepped[0]  # for timm that LR is computed, not restored
        finding = resume.after_resume(run, finding, restored_lr)
    is_serious = finding is not None and finding.serious
    others = [] if is_serious else [level.low_peak(run), level.long_warmup(run), misshapen or level.never_drops(run)]
    if is_serious and misshapen and is_apart_from_length(misshapen):
        others = [misshapen]
    points_before_swa = len(run.points)
    if plan.swa_epoch is not None:
        first_swa_update = run.update_at(run.last_position + 1)
        points_before_swa = len([update for update, _ in run.points if update < first_swa_update])
    return replace(
        prediction,
        findings=list(filter(None, [finding, *others])),
        is_complete=True,
        end_to_watch=run.ends[0] if finding and finding.is_conditional else None,
        end=run.ends[0],
        curves=run.group_curves,
        points=run.points,
        points_before_swa=points_before_swa,
        warmup_updates=run.warmup_updates,
        peak_lr=run.peak_lr,
        resized=ResizedSchedule.of(run, finding.schedule_steps) if finding and is_serious else None,
    )


def _judge_shapes(run: ScheduledRun, planned: PlannedRun) -> Finding | None:
    scheduler = run.curve.scheduler
    gamma = state_of(scheduler).get("gamma")
    findings = []
    group_by_distinct_curve = dict(zip(run.group_curves, scheduler.optimizer.param_groups, strict=False))
    for curve, group in list(group_by_distinct_curve.items())[:JUDGED_CURVES]:
        known = Circumstances(
            updates=run.updates,
            base_lr=base_lr_of(group),
            author=type(scheduler).__name__,
            is_resumed=planned.is_resumed,
            gamma=gamma if isinstance(gamma, int | float) else None,
        )
        findings.append(judge_shape(curve, known))
    return length.worst(findings)


def _judge_open_ended(curve: Curve, plan: Plan, prediction: Prediction) -> Prediction:
    """Judge a schedule whose run has no known length, and note its end for the running fit to watch."""
    if dead := level.dead_schedule(curve, plan):
        return replace(prediction, findings=[dead])
    end = find_end(curve, group=0, run_end=curve.start + _OPEN_ENDED_STEPS)
    if end is None:
        return prediction
    reason = "the run has no set end"
    if plan.batches_per_epoch is None:
        reason = "the loader has no length, and the run's is known only from its second epoch on"
    fix = "Set Trainer(max_steps=..., max_epochs=-1) to have it checked at the start."
    if not plan.has_trainer:
        fix = "Give the whole run's length in updates to have it checked at the start."
    note = not_checked("The schedule's length", reason, fix, ("unknown_length",))
    is_sure_end = end.declared or end.is_near_zero
    return replace(prediction, findings=[note], end=end, end_to_watch=end if is_sure_end else None)


def _refuse_if_it_follows_the_run(curve: Curve, run_end: int, unset_read: list[str]) -> None:
    """Raise ``NotReplayable`` for a schedule that seems to read a loss or a counter.

    The copy sees the run as it is now, so such code gives a flat curve, or fails.
    """
    lrs = curve.stepped[:: curve.groups]  # the first group's
    fails_in_the_run = bool(curve.failure) and curve.start + curve.steps < run_end
    is_flat = len(set(lrs[1:])) <= 1
    if unset_read and is_flat:
        raise NotReplayable(f"it reads `{unset_read[0]}`, which has no value yet")
    if fails_in_the_run and not curve.jumps:
        if lrs[-1] >= max(lrs) and declared_length(curve.scheduler) is None:  # a schedule that is over has decayed
            raise NotReplayable(f"at step {curve.start + curve.steps + 1:,} its copy raised {curve.failure}")
    elif not any(lrs[1:]) and any(map(_ignores_its_step, state_of(curve.scheduler).get("lr_lambdas", ()))):
        raise NotReplayable("its function ignores the step that it is given, and takes its value from elsewhere")


def _ignores_its_step(function: Any) -> bool:
    """Tell whether the function accepts a step that is no number, on which any arithmetic would raise."""
    try:
        function(object())
    except Exception as error:  # noqa: BLE001
        raise_if_interruption(error)
        return False
    return True
