"""Predicts one scheduler's LRs for the rest of a run, and judges whether that schedule suits the run.

A schedule of the wrong length would otherwise show only hours into the training. So a copy of the scheduler is run
ahead ("replayed") at the start. The replay also goes past the run's end: if a cosine over 50,000 steps is used in a run
of 10,000, only the later steps show where the schedule ends, and so what to tell the user.

A ``Curve`` gives the copy's LRs by position, which is a count of scheduler steps. It has two ways to get there.
Stepping calls ``step()`` again and again, which is always right but slow. Jumping computes a position directly, which
works only if the LR depends on the position alone. Jumping is tried first. The attempt spoils the copy, so if it fails,
a second copy is stepped.

A "pure" scheduler has only a library's code, and is replayed in this process. The user's code may have side effects or
hang, so it is replayed in a child process with a time limit. That is why a ``Prediction`` is plain data, and why the
replays are generators: they yield ever better predictions, and the ``Replayer`` returns the last one that arrived.

The rules themselves are in ``length``, ``level``, ``resume`` and ``shape``. This file chooses among their findings, and
refuses to judge a schedule that seems to depend on the state of the training.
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
_STEPS_BEFORE_JUMPING = 2000  # jumps are trusted only if they reproduce the LRs of these steps
_MORE_STEPS_S = 0.03  # seconds for stepping on beyond those, in a child
_STEPS_PAST_THE_RUN_S = 0.5  # seconds for stepping past the run's end


@dataclass(frozen=True)
class PlannedRun:
    """Describes the run that a scheduler is to be judged for."""

    plan: Plan  # the batches and epochs that are left
    cadence: Cadence  # how often the scheduler is stepped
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
    end: ScheduleEnd | None = None  # where the schedule is over; None if it has no end, as a constant has none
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
        with suppress(NotReplayable):  # as when the time is used up; the first prediction then stands
            return replayer.run([scheduler], partial(_by_stepping, planned))
    return prediction


def _steps_in_run(planned: PlannedRun) -> int:
    """Return how often the scheduler will be stepped in the rest of the run."""
    plan = planned.plan
    cadence = planned.cadence
    return max(1, plan.scheduler_steps(cadence)) if plan.is_known(cadence) else _OPEN_ENDED_STEPS


def _steps_to_replay(planned: PlannedRun, scheduler: Any) -> int:
    """Return the run's steps, and one more for a scheduler of the timm library.

    timm's schedulers are told their position, and users pass either the index just finished or the next one. To cover
    both, ``Curve`` starts one step early.
    """
    steps = _steps_in_run(planned)
    return steps + 1 if is_timm(scheduler) else steps


def _by_jumping(planned: PlannedRun, replay: Replay) -> Iterator[Prediction]:
    """Yield ever better predictions, jumping to far positions rather than stepping to them.

    A last prediction with ``needs_stepping`` asks ``predict`` for a second replay, and is the fallback if that fails.
    """
    # Without a child process, the copy shares closures with the user's scheduler, and can be replayed only once.
    # Failed jumps would need a second replay, so none is tried.
    if replay.has_shared_state:
        yield from _by_stepping(planned, replay)
        return

    # 1. Step through the start of the run. `curve.step(n, deadline)` steps until there are n steps in all.
    curve = Curve(replay.schedulers[0], planned.position_if_uncounted)
    needed = _steps_to_replay(planned, curve.scheduler)
    curve.step(min(needed, _STEPS_BEFORE_JUMPING), replay.deadline)
    if not replay.is_pure:  # the more LRs are stored now, the later the fit has to fork again for the next ones
        curve.step(needed, time.monotonic() + _MORE_STEPS_S)
    is_stepped_through = curve.steps >= needed or bool(curve.failure)  # the real run would end at that error too
    run_end = curve.start + needed

    # 2. Cover the rest of the run by jumps. `start_jumping` tests them against the stepped LRs.
    if not is_stepped_through:
        can_jump = curve.has_positions and curve.start_jumping(run_end)
        # `at` gives None if the scheduler raises. The user's code may raise only because the jump skipped steps.
        if not can_jump or (curve.at(run_end) is None and not replay.is_pure):
            yield replace(_out_of_time(curve), needs_stepping=True)
            return

    # 3. The user's code may hang or crash at positions that the run never reaches, so secure a prediction first.
    if not replay.is_pure:
        within_the_run = _judge(curve, planned, replay)
        yield within_the_run

    # 4. Jump far past the run, to find the end of a schedule that is too long.
    if curve.has_positions and curve.start_jumping(curve.furthest_quick_jump(run_end)):
        yield _judge(curve, planned, replay)
    elif replay.is_pure:  # nothing has been judged yet
        yield replace(_out_of_time(curve), needs_stepping=True)
    else:
        # If stepping got through the run, a second copy can be stepped past its end. If only jumps got through the
        # run, the prediction from those jumps is final.
        yield replace(within_the_run, needs_stepping=is_stepped_through)


def _by_stepping(planned: PlannedRun, replay: Replay) -> Iterator[Prediction]:
    """Yield a prediction after stepping through the run, and another after stepping well past its end."""
    curve = Curve(replay.schedulers[0], planned.position_if_uncounted)
    needed = _steps_to_replay(planned, curve.scheduler)
    curve.step(needed, replay.deadline)
    if curve.steps < needed and not curve.failure:
        yield _out_of_time(curve)
        return
    yield _judge(curve, planned, replay)
    well_past_the_run = min(max(4 * needed, 20_000), 200_000)
    deadline = min(replay.deadline, time.monotonic() + _STEPS_PAST_THE_RUN_S)
    with suppress(NotReplayable):  # the run never gets this far, so the steps made up to such an error will do
        curve.step(well_past_the_run, deadline)
    yield _judge(curve, planned, replay)


def _out_of_time(curve: Curve) -> Prediction:
    """Return the prediction for a schedule that could not be stepped through in time."""
    reason = f"it has to be replayed step by step, and there was time for {curve.steps:,} steps"
    return Prediction(LRTable.of(curve), [not_checked("The schedule's length", reason)])


def _judge(curve: Curve, planned: PlannedRun, replay: Replay) -> Prediction:
    """Return the prediction from as much of the curve as has been replayed."""
    plan = planned.plan
    scheduler = curve.scheduler
    prediction = Prediction(LRTable.of(curve), unset_read=frozenset(replay.unset_read))
    # Where the real scheduler stands now. For timm, `curve.start` is a step before that.
    position = planned.position_if_uncounted if is_timm(scheduler) else curve.start
    if not replay.is_pure:
        _refuse_if_it_follows_the_run(curve, position + _steps_in_run(planned), replay.unset_read)
    # A wrapper's inner scheduler may hold another optimizer, as after loading a checkpoint. If several steps have moved
    # only that optimizer's LR, the schedule does not reach the training, and no other rule is applied.
    if curve.steps_elsewhere > 1:
        latest_lr = curve.stepped[-curve.groups]  # the first group's; `stepped` has every group's LR for each step
        return replace(prediction, findings=[detached(type(scheduler).__name__, latest_lr, is_inner=True)])
    if not plan.is_known() or not plan.updates:
        return _judge_open_ended(curve, plan, prediction)
    run = ScheduledRun(curve, plan, planned.cadence, position)
    main, others = _choose_findings(run, planned)
    points_before_swa = _count_points_before_swa(run)
    return replace(
        prediction,
        findings=list(filter(None, [main, *others])),
        is_complete=True,
        # A conditional finding holds only if the run is not stopped early, which only the run itself can show.
        end_to_watch=run.ends[0] if main and main.is_conditional else None,
        end=run.ends[0],
        curves=run.group_curves,
        points=run.points,
        points_before_swa=points_before_swa,
        warmup_updates=run.warmup_updates,
        peak_lr=run.peak_lr,
        resized=ResizedSchedule.of(run, main.schedule_steps) if main and main.serious else None,
    )


def _choose_findings(run: ScheduledRun, planned: PlannedRun) -> tuple[Finding | None, list[Finding | None]]:
    """Return the main finding, and the lesser ones to show beside it. None stands for a rule that found nothing.

    One mistake trips several rules. A schedule that is far too long, for example, also has a long warm-up. So only one
    main finding is reported, and a serious one (a warning or an error) silences the lesser rules.
    """
    wrong_length = length.wrong_length(run)
    main = wrong_length
    zero_lr = level.zero_updates(run, wrong_length)
    # A run whose LR is always 0 learns nothing. That matters more than a wrong length, unless the length crashes it.
    if zero_lr and not any(lr for _, lr in run.points) and not (main and main.severity == "error"):
        main = zero_lr
    misshapen = _judge_shapes(run, planned)
    explodes = misshapen if misshapen and misshapen.code == "lr-explodes" else None
    # `worst` takes the first serious finding, or else the first note, so this list is in order of priority.
    main = length.worst([level.not_finite(run), main, level.decays_by_the_wrong_unit(run), zero_lr, explodes])
    if planned.is_resumed:
        # The curve begins with the LR that the checkpoint restored, except for timm, where that LR is computed.
        restored_lr = None if is_timm(run.curve.scheduler) else run.curve.stepped[0]
        main = resume.after_resume(run, main, restored_lr)  # may blame the resume in place of the finding so far
    if main is None or not main.serious:
        return main, [level.low_peak(run), level.long_warmup(run), misshapen or level.never_drops(run)]
    if misshapen and is_apart_from_length(
        misshapen
    ):  # a wrong length cannot cause this flaw, so it is a second mistake
        return main, [misshapen]
    return main, []


def _count_points_before_swa(run: ScheduledRun) -> int:
    """Return how many of the sampled updates come before stochastic weight averaging (SWA) takes over the LR."""
    if run.plan.swa_epoch is None:
        return len(run.points)
    first_swa_update = run.update_at(run.last_position + 1)  # `last_position` is the last one before SWA
    return len([update for update, _ in run.points if update < first_swa_update])


def _judge_shapes(run: ScheduledRun, planned: PlannedRun) -> Finding | None:
    """Return the worst flaw in the shape of any parameter group's curve, such as a sudden drop after the warm-up."""
    scheduler = run.curve.scheduler
    gamma = state_of(scheduler).get("gamma")
    findings = []
    # Groups with equal curves fall on one key, and so are judged once.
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
    if end is None:  # a constant, a cycle or an endless decay suits a run of any length
        return prediction
    reason = "the run has no set end"
    if plan.batches_per_epoch is None:
        reason = "the loader has no length, and the run's is known only from its second epoch on"
    fix = "Set Trainer(max_steps=..., max_epochs=-1) to have it checked at the start."
    if not plan.has_trainer:
        fix = "Give the whole run's length in updates to have it checked at the start."
    note = not_checked("The schedule's length", reason, fix, ("unknown_length",))
    # An end that is only read off the curve, at an LR well above 0, is not sure enough to warn of outliving it.
    is_sure_end = end.declared or end.is_near_zero
    return replace(prediction, findings=[note], end=end, end_to_watch=end if is_sure_end else None)


def _refuse_if_it_follows_the_run(curve: Curve, run_end: int, unset_read: list[str]) -> None:
    """Raise ``NotReplayable`` for a schedule that seems to read the state of the training, such as a loss or a counter.

    That state stands still during a replay. Such code then gives a flat curve or fails, though it may be fine in the
    real run, so any finding could be false. ``unset_read`` names the user's attributes that were read while None, empty
    or 0. Each may be a true constant, or a counter that has not started.
    """
    lrs = curve.stepped[:: curve.groups]  # the first group's; `lrs[0]` is from before the first step
    fails_in_the_run = bool(curve.failure) and curve.start + curve.steps < run_end
    is_flat = len(set(lrs[1:])) <= 1
    if unset_read and is_flat:
        raise NotReplayable(f"it reads `{unset_read[0]}`, which has no value yet")
    if fails_in_the_run and not curve.jumps:
        # A schedule that raises because it has run out is a real finding. Such a schedule has decayed by then, or its
        # attributes declare a length. With neither sign, the error may be due to the replay.
        if lrs[-1] >= max(lrs) and declared_length(curve.scheduler) is None:
            raise NotReplayable(f"at step {curve.start + curve.steps + 1:,} its copy raised {curve.failure}")
    elif not any(lrs[1:]) and any(map(_ignores_its_step, state_of(curve.scheduler).get("lr_lambdas", ()))):
        # The LR is 0 throughout, and a LambdaLR's function does not use its step. It may read a counter still at 0.
        raise NotReplayable("its function ignores the step that it is given, and takes its value from elsewhere")


def _ignores_its_step(function: Any) -> bool:
    """Tell whether the function accepts a step that is no number, on which any arithmetic would raise."""
    try:
        function(object())
    except Exception as error:  # noqa: BLE001
        raise_if_interruption(error)
        return False
    return True
