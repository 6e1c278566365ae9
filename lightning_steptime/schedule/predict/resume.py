"""Finds how resuming from a checkpoint has changed the LR schedule that the script configured.

Loading a checkpoint silently overwrites the optimizer's and the scheduler's settings. If the user lowers the LR from
1e-3 to 1e-4 in the script and resumes, the run goes on at 1e-3. ``replaced`` finds that, by comparing snapshots of the
settings from before and after the loading.

``after_resume`` looks at the LRs that are predicted for the rest of the run. It finds a scheduler that starts again,
a schedule whose length does not fit because of the resume, and a jump in the LR. A scheduler's position is the number
of times that it has been stepped.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

from lightning_steptime.findings import Finding
from lightning_steptime.schedule.predict.length import wrong_length
from lightning_steptime.schedule.predict.scheduled_run import ScheduledRun
from lightning_steptime.schedule.replay.schedulers import declared_length, is_periodic, lrs_of, state_of

# The attributes in which schedulers keep the settings that the script passed to them.
_ARGUMENTS = ("step_size", "gamma", "T_0", "T_mult", "patience", "factor", "power")
_JUMP = 0.05  # a share of the peak LR; one step of a smooth schedule moves the LR by less
_FIX = (
    "To continue with new settings, load only the weights and start a new fit, or change the saved state in "
    "on_load_checkpoint: the scheduler's settings, and each parameter group's lr to what the new schedule has there."
)


@dataclass(frozen=True)
class ScheduleSettings:
    """A snapshot of an optimizer's base LRs and its schedule's settings, before or after a checkpoint is loaded."""

    base_lrs: tuple[float, ...]
    """For each parameter group, the LR that the schedule scales. Unlike the group's ``lr``, a step leaves it alone."""
    length: int | None
    """The number of steps that the scheduler was made for. It is None if unknown, or if the schedule repeats."""
    arguments: dict[str, Any]
    """The scheduler's other settings as text, such as ``{"gamma": "0.1", "milestones": "[30, 60]"}``."""
    constant_lrs: tuple[float, ...]
    """The LRs of an optimizer that has neither a scheduler nor base LRs."""

    @classmethod
    def of(cls, optimizer: Any, schedulers: list[Any]) -> "ScheduleSettings":
        """Take a snapshot. The length and the arguments are read only if the optimizer has exactly one scheduler."""
        keys = ("max_lr", "initial_lr")  # OneCycleLR is given `max_lr`, and derives `initial_lr` from it
        base_lrs = []
        for group in optimizer.param_groups:
            candidates = [group[key] for key in keys if group.get(key) is not None]
            if candidates:
                base_lrs.append(float(candidates[0]))
        attributes = state_of(schedulers[0]) if len(schedulers) == 1 else {}
        arguments = {
            name: str(attributes[name]) for name in _ARGUMENTS if isinstance(attributes.get(name), int | float)
        }
        if isinstance(milestones := attributes.get("milestones"), dict):
            arguments["milestones"] = str(sorted(milestones))
        has_length = len(schedulers) == 1 and not is_periodic(schedulers[0])
        length = declared_length(schedulers[0]) if has_length else None
        constant_lrs = () if schedulers or base_lrs else lrs_of(optimizer)
        return cls(tuple(base_lrs), length, arguments, constant_lrs)

    @property
    def lrs(self) -> tuple[float, ...]:
        return self.base_lrs or self.constant_lrs


def replaced(configured: ScheduleSettings, restored: ScheduleSettings) -> Finding | None:
    """Return a finding if the checkpoint brought other settings than those of the script."""
    changes = []
    for old, new in zip(configured.lrs, restored.lrs, strict=False):
        if not math.isclose(old, new, rel_tol=1e-5):
            changes.append(f"the base LR is {new:.3g} where the script sets {old:.3g}")
            break  # one parameter group is enough to show the problem
    if configured.length and restored.length and configured.length != restored.length:
        changes.append(f"the schedule has {restored.length:,} steps where the script sets {configured.length:,}")
    changes += [
        f"{name} is {restored.arguments[name]} where the script sets {value}"
        for name, value in configured.arguments.items()
        if restored.arguments.get(name, value) != value
    ]
    if not changes:
        return None
    message = f"The checkpoint replaced the configuration: {', and '.join(changes)}."
    evidence = {"causes": ["resume"], "configured": _plain(configured), "restored": _plain(restored)}
    return Finding("lr-resume-changed", "warning", message, _FIX, evidence)


def after_resume(run: ScheduledRun, finding: Finding | None, restored_lr: float | None) -> Finding | None:
    """Return the finding for a resumed run, which may replace the ``finding`` of the checks that any run gets.

    ``run`` is what is left of the run: its ``plan`` counts the epochs and updates, its ``cadence`` says how often the
    scheduler is stepped, and its ``curve`` gives the LRs at each position. ``restored_lr`` is the first parameter
    group's LR from the checkpoint, or None if the scheduler does not use that. The first case that holds counts:

    1. The scheduler's state was not restored, so it is back at step 0.
    2. ``finding`` says that the schedule has the wrong length, for which the resume may be to blame.
    3. The schedule now gives another LR than ``restored_lr``, so the LR jumps.
    4. Otherwise ``finding`` stands.
    """
    updates_done = run.plan.updates_done
    fresh_plan = run.plan.from_the_start()  # the same run, with nothing done yet
    due_position = fresh_plan.after(updates_done).scheduler_steps(run.cadence)
    # A scheduler that keeps its count somewhere else than in `last_epoch` may only seem to be at step 0.
    is_back_at_step_0 = run.position == 0 and due_position > 0 and run.curve.counts_its_steps
    if is_back_at_step_0 and len({lr for _, lr in run.points}) > 1:  # with a constant LR it does no harm
        return _starts_again(run, finding, due_position)
    # Only a finding about the schedule's length has `schedule_steps`, which is that length.
    if finding and finding.serious and finding.schedule_steps is not None:
        return _with_resume_as_cause(run, finding, finding.schedule_steps)
    lrs = run.curve.recomputed(run.position)  # by the schedule's formula; None if the position alone does not give it
    if restored_lr is not None and lrs and abs(lrs[0] - restored_lr) > _JUMP * max(run.peak_lr, restored_lr):
        message = (
            f"The schedule has changed since the checkpoint: at its step {run.position:,} the LR jumps from "
            f"{restored_lr:.3g} to {lrs[0]:.3g}."
        )
        return Finding("lr-resume-changed", "warning", message, _FIX, {"causes": ["resume"]})
    return finding


def _with_resume_as_cause(run: ScheduledRun, finding: Finding, schedule_steps: int) -> Finding:
    """Rework a finding about the schedule's length, according to how far the resume is to blame.

    ``finding.causes`` has the mistakes that would explain the length, such as "interval" for epochs taken as steps.
    """
    evidence = {**finding.evidence, "causes": [*finding.causes, "resume"]}
    # The schedule was over before the checkpoint and nothing else explains that, as when a finished run is extended.
    if run.position >= schedule_steps and not finding.causes:
        message = f"The checkpoint was saved at scheduler step {run.position:,}, when the schedule was over."
        return Finding("lr-resume-changed", finding.severity, f"{message} {finding.message}", _FIX, evidence)
    # Would the length also be wrong without the resume? To tell, the LRs must be known from position 0 on. If they are
    # known only from the checkpoint on, assume that it would.
    can_judge_a_fresh_run = run.curve.first == 0
    fresh = wrong_length(replace(run, plan=run.plan.from_the_start(), position=0)) if can_judge_a_fresh_run else finding
    if fresh and fresh.serious:
        return replace(finding, evidence=evidence)  # the text stands, and the resume is only one more cause
    message = (
        f"The schedule would fit a fresh run, but not one that resumes in epoch {run.plan.epoch} at scheduler step "
        f"{run.position:,}. {finding.message}"
    )
    fix = f"Size the schedule to {run.max_position:,} steps, or load only the weights and start a new fit."
    return Finding("lr-resume-changed", finding.severity, message, fix, {**evidence, "causes": ["resume"]})


def _starts_again(run: ScheduledRun, finding: Finding | None, due: int) -> Finding:
    """Return the finding for a scheduler that is back at step 0 after a resume, and should be at step ``due``."""
    # A rising LR is a warm-up. Positions 1 and 2 are compared, since at position 0 the curve has the checkpoint's LR.
    first = run.curve.at(1) or (0,)
    second = run.curve.at(2) or (0,)
    again = "its warm-up repeats" if first[0] < second[0] else "it starts again"
    message = (
        f"The run resumes with {run.plan.updates_done:,} updates done, but the scheduler is at step 0, not {due:,}, "
        f"so {again}. The checkpoint did not restore its state."
    )
    fix = (
        "Resume from a checkpoint that holds the scheduler's state under `lr_schedulers`, or step the scheduler "
        f"{due:,} times in on_train_start."
    )
    # If the schedule has an end and no serious finding, it fits the rest of the run even from step 0, and the restart
    # is only a note. A warm-up followed by a constant LR has no end that could fit.
    end = run.ends[0]  # where the first parameter group's schedule is over, or None if it never is
    fits_the_rest = end is not None and not end.is_only_warm_up and not (finding and finding.serious)
    evidence = {"causes": ["resume"], "updates_done": run.plan.updates_done, "position": 0}
    return Finding("lr-resume-changed", "note" if fits_the_rest else "warning", message, fix, evidence)


def _plain(settings: ScheduleSettings) -> dict[str, Any]:
    return {"base_lrs": list(settings.lrs), "length": settings.length}
