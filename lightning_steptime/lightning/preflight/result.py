"""Builds the result of ``check-lr`` (a ``Preflight``) from the LR check of a fit, and notes what it left unchecked."""

from lightning_steptime.findings import Finding
from lightning_steptime.lightning.lr_check.fit import CheckedFit
from lightning_steptime.lightning.lr_check.hooks import HookEffects
from lightning_steptime.lightning.lr_check.optimizer import OptimizerCheck
from lightning_steptime.record.lr_curve import described
from lightning_steptime.schedule.plan.counts import Plan
from lightning_steptime.schedule.predict.notices import JUDGED_IN_THE_RUN, not_checked
from lightning_steptime.schedule.preflight import Preflight, ScheduleSummary
from lightning_steptime.schedule.replay.schedulers import lrs_of


def preflight_of(fit: CheckedFit, plan: Plan) -> Preflight:
    hooks = fit.hook_effects() if fit.checks else HookEffects()
    if not fit.checks:
        fit.add(not_checked("The LR", "configure_optimizers gives no optimizer"))
    if not any(finding.serious for finding in fit.log.findings) and not fit.trainer.fast_dev_run:
        for check in fit.checks:
            if note := _what_was_not_checked(check, hooks):
                fit.add(note, check.optimizer)
    predictions = [(check.names, check.prediction) for check in fit.checks if check.prediction]
    lr_curves = {name: curve for names, each in predictions for name, curve in zip(names, each.curves, strict=False)}
    return Preflight(
        plan,
        fit.log.findings,
        [_summary_of(check, hooks) for check in fit.checks],
        {names[0]: prediction.points for names, prediction in predictions if prediction.points},
        next((check.expect.curve for check in fit.checks if check.expect), ()),
        [] if hooks.lr_setters else described(lr_curves),
        checked_any=any(map(_was_judged, fit.checks)),
        checked_all=not fit.log.has_gaps,
    )


def _summary_of(check: OptimizerCheck, hooks: HookEffects) -> ScheduleSummary:
    name = check.names[0]
    lr = lrs_of(check.optimizer)[0]
    if not check.schedulers or hooks.lr_setters:
        return ScheduleSummary(name)
    if len(check.plateaus) == len(check.schedulers):
        return ScheduleSummary(name, 0, lr)
    return ScheduleSummary.predicted(name, check.prediction)


def _what_was_not_checked(check: OptimizerCheck, hooks: HookEffects) -> Finding | None:
    """Return a note if this optimizer's real LRs may differ from those that were judged, or if none were."""
    what = f"The LR of {check.names[0]}"
    if hooks.lr_setters:
        return not_checked(what, f"{hooks.lr_setters[0]} sets an LR", JUDGED_IN_THE_RUN)
    if not check.schedulers:
        lr = lrs_of(check.optimizer)[0]
        reason = f"it has no scheduler, so it stays at {lr:.3g} unless your training step sets it"
        return not_checked(what, reason, JUDGED_IN_THE_RUN)
    if not _was_judged(check):
        return not_checked(what, "the run's length is not known", JUDGED_IN_THE_RUN)
    for hook, reason in hooks.untried.items():
        return not_checked(f"Whether {hook} sets an LR", reason, JUDGED_IN_THE_RUN)
    if check.expect and not check.expect.curve:
        return not_checked("The LR against `expect`", "that takes the run's real updates", JUDGED_IN_THE_RUN)
    return None


def _was_judged(check: OptimizerCheck) -> bool:
    """Tell whether the whole run's LRs were predicted, or a plateau scheduler's settings were checked."""
    if check.prediction:
        return check.prediction.is_complete
    return any(plateau.was_judged for plateau in check.plateaus) and len(check.plateaus) == len(check.schedulers)
