"""What a checkpoint did to the schedule that the script configured."""

import math
from dataclasses import dataclass, replace
from typing import Any

from lightning_steptime.findings import Finding
from lightning_steptime.schedule.forecast import Forecast
from lightning_steptime.schedule.horizon import declared_end, is_periodic
from lightning_steptime.schedule.rules import foresee

_ARGUMENTS = ("step_size", "gamma", "T_0", "T_mult", "patience", "factor", "power")
_FIX = (
    "To continue with new settings, load only the weights and start a new fit, or change the optimizer's and the "
    "scheduler's saved state in on_load_checkpoint."
)


@dataclass(frozen=True)
class Configured:
    """An optimizer's base LRs and its schedule's length and arguments, at one moment."""

    base_lrs: tuple[float, ...]
    length: int | None
    arguments: dict[str, Any]

    @classmethod
    def of(cls, optimizer: Any, schedulers: list[Any], lr_is_constant: bool) -> "Configured":
        keys = ("max_lr", "initial_lr", "lr") if lr_is_constant else ("max_lr", "initial_lr")
        lrs = [
            next((group[key] for key in keys if group.get(key) is not None), None) for group in optimizer.param_groups
        ]
        attributes = vars(schedulers[0]) if len(schedulers) == 1 else {}
        arguments = {name: str(attributes[name]) for name in _ARGUMENTS if name in attributes}
        if isinstance(milestones := attributes.get("milestones"), dict):
            arguments["milestones"] = str(sorted(milestones))
        has_length = len(schedulers) == 1 and not is_periodic(schedulers[0])
        return cls(
            tuple(float(lr) for lr in lrs if lr is not None),
            declared_end(schedulers[0]) if has_length else None,
            arguments,
        )


def replaced(configured: Configured, restored: Configured) -> Finding | None:
    changes = [
        f"the base LR is {new:.3g} where the script sets {old:.3g}"
        for old, new in zip(configured.base_lrs, restored.base_lrs, strict=False)
        if not math.isclose(old, new, rel_tol=1e-5)
    ][:1]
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


def length_changed(forecast: Forecast, finding: Finding | None, restored_lr: float | None) -> Finding | None:
    """Blames the resume for ``finding`` where a fresh run would not have it, and looks for a jump in the LR."""
    if finding and finding.serious and "schedule_steps" in finding.evidence:
        fresh = None
        if forecast.curve.first == 0:
            fresh = foresee(replace(forecast, plan=forecast.plan.from_the_start(), position=0))
        evidence = {**finding.evidence, "causes": [*finding.evidence["causes"], "resume"]}
        was_over = forecast.position >= finding.evidence["schedule_steps"] and not finding.evidence["causes"]
        if was_over or (forecast.curve.first == 0 and not (fresh and fresh.serious)):
            message = f"The run's length has changed since the checkpoint, at scheduler step {forecast.position:,}. "
            return Finding("lr-resume-changed", finding.severity, message + finding.message, _FIX, evidence)
        return replace(finding, evidence=evidence)
    lrs, peak = forecast.curve.at(forecast.position), max(forecast.lr_at(u) for u in forecast.sampled_updates(32))
    if restored_lr is not None and lrs and abs(lrs[0] - restored_lr) > 0.05 * max(peak, restored_lr):
        message = (
            f"The schedule has changed since the checkpoint: at its step {forecast.position:,} the LR jumps from "
            f"{restored_lr:.3g} to {lrs[0]:.3g}."
        )
        return Finding("lr-resume-changed", "warning", message, _FIX, {"causes": ["resume"]})
    return finding


def _plain(configured: Configured) -> dict[str, Any]:
    return {"base_lrs": list(configured.base_lrs), "length": configured.length}
