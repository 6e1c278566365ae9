"""Finds how resuming from a checkpoint has changed the LR schedule that the script configured.

A checkpoint silently overwrites a new LR or length in the script, which ``replaced`` finds. ``after_resume`` finds a
restored schedule that does not fit the rest of the run. A position is a count of scheduler steps.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

from lightning_steptime.findings import Finding
from lightning_steptime.schedule.predict.length import wrong_length
from lightning_steptime.schedule.predict.scheduled_run import ScheduledRun
from lightning_steptime.schedule.replay.schedulers import declared_length, is_periodic, lrs_of, state_of

_ARGUMENTS = ("step_size", "gamma", "T_0", "T_mult", "patience", "factor", "power")
_JUMP = 0.05  # of the peak; one step of a schedule moves the LR by less
_FIX = (
    "To continue with new settings, load only the weights and start a new fit, or change the saved state in "
    "on_load_checkpoint: the scheduler's settings, and each parameter group's lr to what the new schedule has there."
)


@dataclass(frozen=True)
class ScheduleSettings:
    """A snapshot of an optimizer's base LRs and its schedule's settings, before or after a checkpoint is loaded."""

    base_lrs: tuple[float, ...]
    length: int | None
    arguments: dict[str, Any]
    constant_lrs: tuple[float, ...]
    """The LRs of an optimizer that has neither a scheduler nor base LRs."""

    @classmethod
    def of(cls, optimizer: Any, schedulers: list[Any]) -> "ScheduleSettings":
        keys = ("max_lr", "initial_lr")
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
            break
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
    """Return the finding for a resumed run, given the ``finding`` of the other rules. The first case that holds counts:

    1. The scheduler's state was not restored, so it is back at step 0.
    2. The schedule has the wrong length. The resume is blamed if the checkpoint was saved after the schedule's end, or
       if a fresh run would have fitted.
    3. The schedule now gives another LR than the checkpoint's ``restored_lr``, so the LR jumps.
    4. Otherwise ``finding`` stands.
    """
    done = run.plan.updates_done
    fresh_plan = run.plan.from_the_start()
    due = fresh_plan.after(done).scheduler_steps(run.cadence)
    is_back_at_step_0 = run.position == 0 and due > 0 and run.curve.counts_its_steps
    if is_back_at_step_0 and len({lr for _, lr in run.points}) > 1:  # with a constant LR it does no harm
        return _starts_again(run, finding, due)
    if finding and finding.serious and finding.schedule_steps is not None:
        evidence = {**finding.evidence, "causes": [*finding.causes, "resume"]}
        if run.position >= finding.schedule_steps and not finding.causes:
            message = f"The checkpoint was saved at scheduler step {run.position:,}, when the schedule was over."
            return Finding("lr-resume-changed", finding.severity, f"{message} {finding.message}", _FIX, evidence)
        can_judge_a_fresh_run = run.curve.first == 0  # the LRs before the checkpoint are known too
        fresh = wrong_length(replace(run, plan=fresh_plan, position=0)) if can_judge_a_fresh_run else finding
        if fresh and fresh.serious:
            return replace(finding, evidence=evidence)
        message = (
            f"The schedule would fit a fresh run, but not one that resumes in epoch {run.plan.epoch} at scheduler step "
            f"{run.position:,}. {finding.message}"
        )
        fix = f"Size the schedule to {run.max_position:,} steps, or load only the weights and start a new fit."
        return Finding("lr-resume-changed", finding.severity, message, fix, {**evidence, "causes": ["resume"]})
    lrs = run.curve.recomputed(run.position)  # by the schedule's formula, whatever LR the optimizer has
    if restored_lr is not None and lrs and abs(lrs[0] - restored_lr) > _JUMP * max(run.peak_lr, restored_lr):
        message = (
            f"The schedule has changed since the checkpoint: at its step {run.position:,} the LR jumps from "
            f"{restored_lr:.3g} to {lrs[0]:.3g}."
        )
        return Finding("lr-resume-changed", "warning", message, _FIX, {"causes": ["resume"]})
    return finding


def _starts_again(run: ScheduledRun, finding: Finding | None, due: int) -> Finding:
    """Return the finding for a scheduler that is back at step 0 after a resume, and should be at step ``due``."""
    first = run.curve.at(1) or (0,)  # at position 0 the curve has the checkpoint's LR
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
    end = run.ends[0]
    fits_the_rest = end is not None and end.then != "has only warmed up" and not (finding and finding.serious)
    evidence = {"causes": ["resume"], "updates_done": run.plan.updates_done, "position": 0}
    return Finding("lr-resume-changed", "note" if fits_the_rest else "warning", message, fix, evidence)


def _plain(configured: ScheduleSettings) -> dict[str, Any]:
    return {"base_lrs": list(configured.lrs), "length": configured.length}
