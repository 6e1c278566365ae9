"""Builds the result of the ``check-lr`` command, which judges a script's LR schedule without training.

By now the script has called ``Trainer.fit``, and a ``CheckedFit`` has predicted and judged the LRs, with one
``OptimizerCheck`` for each optimizer. This module gathers their findings and curves into a ``Preflight``.

A result without findings must not pass for a clean one if the prediction may be wrong or incomplete. So this module
also adds notes such as "The LR of Adam was not checked: the run's length is not known."
"""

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
    """Return the result for a fit. ``plan`` is the size of its run: the ranks, batches, epochs and updates."""
    # `hook_effects` tries the user's hooks in a child process. If one sets an LR, as a hand-written warm-up in
    # `optimizer_step` does, the real LRs are not those that were predicted from the scheduler.
    hooks = fit.hook_effects() if fit.checks else HookEffects()
    if not fit.checks:
        fit.add(not_checked("The LR", "configure_optimizers gives no optimizer"))
    # With a warning or an error the result is not a clean one anyway. For fast_dev_run the caller has added a note.
    if not any(finding.serious for finding in fit.log.findings) and not fit.trainer.fast_dev_run:
        for check in fit.checks:
            if note := _what_was_not_checked(check, hooks):
                fit.add(note, check.optimizer)
    # `names` has a name for each of the optimizer's parameter groups. The first also stands for the optimizer.
    predictions = [(check.names, check.prediction) for check in fit.checks if check.prediction]
    curve_by_group = {
        name: curve for names, prediction in predictions for name, curve in zip(names, prediction.curves, strict=False)
    }
    return Preflight(
        plan=plan,
        findings=fit.log.findings,
        schedules=[_summary_of(check, hooks) for check in fit.checks],
        curves={names[0]: prediction.points for names, prediction in predictions if prediction.points},
        # `expect` is the user's optional function that gives the intended LR of each update.
        expected_curve=next((check.expect.curve for check in fit.checks if check.expect), ()),
        lr_curves=[] if hooks.lr_setters else described(curve_by_group),
        checked_any=any(map(_was_judged, fit.checks)),
        checked_all=not fit.log.has_gaps,  # any "not checked" note is a gap, even one that the user ignores
    )


def _summary_of(check: OptimizerCheck, hooks: HookEffects) -> ScheduleSummary:
    """Return an optimizer's warm-up, peak LR and final LR. A summary with only a name says that they are not known."""
    name = check.names[0]
    lr = lrs_of(check.optimizer)[0]
    if not check.schedulers or hooks.lr_setters:
        return ScheduleSummary(name)
    if len(check.plateaus) == len(check.schedulers):
        # Every scheduler is a ReduceLROnPlateau. That only lowers the LR, and a metric decides how far.
        return ScheduleSummary(name, warmup_updates=0, peak_lr=lr)
    return ScheduleSummary.predicted(name, check.prediction)


def _what_was_not_checked(check: OptimizerCheck, hooks: HookEffects) -> Finding | None:
    """Return a note with the first reason why this optimizer's LRs are not fully checked, or None if they are."""
    what = f"The LR of {check.names[0]}"
    if hooks.lr_setters:
        return not_checked(what, f"{hooks.lr_setters[0]} sets an LR", JUDGED_IN_THE_RUN)
    if not check.schedulers:
        lr = lrs_of(check.optimizer)[0]
        reason = f"it has no scheduler, so it stays at {lr:.3g} unless your training step sets it"
        return not_checked(what, reason, JUDGED_IN_THE_RUN)
    if not _was_judged(check):
        return not_checked(what, "the run's length is not known", JUDGED_IN_THE_RUN)
    # A hook is untried if it could not be run to its end, as when it needs a real batch. Only the first is named.
    for hook, reason in hooks.untried.items():
        return not_checked(f"Whether {hook} sets an LR", reason, JUDGED_IN_THE_RUN)
    if check.expect and not check.expect.curve:  # no predicted LRs were compared with `expect`
        return not_checked("The LR against `expect`", "that takes the run's real updates", JUDGED_IN_THE_RUN)
    return None


def _was_judged(check: OptimizerCheck) -> bool:
    """Tell whether the schedule was judged for the whole run.

    The LRs under ReduceLROnPlateau cannot be predicted. An optimizer with only such schedulers counts as judged once
    the patience of one of them has been compared with the run's length.
    """
    if check.prediction:
        return check.prediction.is_complete
    return any(plateau.was_judged for plateau in check.plateaus) and len(check.plateaus) == len(check.schedulers)
