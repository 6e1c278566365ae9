"""The look ahead for one optimizer: replays its scheduler over the rest of the plan, and judges that."""

from dataclasses import dataclass, field
from typing import Any

from lightning_steptime.findings import Finding
from lightning_steptime.schedule import expectation, resume, rules
from lightning_steptime.schedule.forecast import Forecast
from lightning_steptime.schedule.horizon import Horizon, find_horizon
from lightning_steptime.schedule.plan import Cadence, Plan
from lightning_steptime.schedule.replay import Curve, is_timm

_OPEN_ENDED_STEPS = 5000
_DRAWN_POINTS = 400


@dataclass
class Outlook:
    curve: Curve
    finding: Finding | None = None
    is_complete: bool = True
    horizon_to_watch: Horizon | None = None
    """Where the run's end is open, outliving the schedule can only be seen when it happens."""
    drawn: list[tuple[int, float]] = field(default_factory=list)


def look_ahead(
    scheduler: Any,
    position: int,
    plan: Plan,
    cadence: Cadence,
    *,
    expect: expectation.Expect | None = None,
    restored_lr: float | None = None,
    last_window_unsure: bool = False,
) -> Outlook:
    """``restored_lr`` is the LR that came out of a checkpoint, on a resumed run."""
    if not plan.is_known(cadence):
        return _open_ended(Curve(scheduler, position, _OPEN_ENDED_STEPS), plan)
    curve = Curve(scheduler, position, plan.scheduler_steps(cadence))
    if not plan.is_known() or not plan.updates:  # stepped by epoch, over a stream: its length is for later
        return _open_ended(curve, plan)
    forecast = Forecast(curve, plan, cadence, position, last_window_unsure)
    drawn = [(update, forecast.lr_at(update)) for update in forecast.sampled_updates(_DRAWN_POINTS)]
    finding = rules.foresee(forecast)
    if restored_lr is not None:
        finding = resume.length_changed(forecast, finding, None if is_timm(scheduler) else restored_lr)
    if expect and not (finding and finding.severity == "error") and not last_window_unsure:
        before_swa = [point for point in drawn if forecast.position_at(point[0]) <= forecast.end]
        updates, lrs = zip(*before_swa, strict=True)
        mismatch = expectation.mismatch(expect, updates, lrs, plan, "will use")
        finding = mismatch if mismatch and (mismatch.serious or not finding) else finding
    is_conditional = finding is not None and finding.evidence.get("if_reached")
    return Outlook(curve, finding, True, find_horizon(curve, 0, forecast.end) if is_conditional else None, drawn)


def _open_ended(curve: Curve, plan: Plan) -> Outlook:
    if dead := rules.dead_schedule(curve, plan):
        return Outlook(curve, dead, is_complete=False)
    horizon = find_horizon(curve, 0, curve.start + _OPEN_ENDED_STEPS)
    if horizon is None:
        return Outlook(curve, is_complete=False)
    reason = "the run has no set end"
    if plan.batches_per_epoch is None:
        reason = "the loader has no length, and the run's is known only from its second epoch on"
    watched = horizon if horizon.declared or horizon.floor <= 0.02 * horizon.peak else None
    return Outlook(curve, rules.not_checked("The schedule's length", reason, ("unknown_length",)), False, watched)
