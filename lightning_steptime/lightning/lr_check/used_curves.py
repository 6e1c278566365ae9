"""Finds two kinds of LR mistake that running a scheduler ahead cannot show, since Lightning may have no scheduler.

1. A flaw in the LRs that the updates really used, whoever set them. For example, 0.1, 0.002, 0.004, 0.006 is a
   hand-written warm-up that missed the first update. ``judge_shape`` has the rules, and this file applies them.
2. A "lost" scheduler, which was built but never given to Lightning. That alone is no mistake, since the user's code may
   step the scheduler or set the LR. So ``start`` reports only the sure case, in which the scheduler no longer exists
   and no hook sets an LR. Otherwise ``finish`` reports it, if the LR has in fact never moved.
"""

import gc
import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from lightning_steptime.findings import Finding
from lightning_steptime.lightning import run_length
from lightning_steptime.lightning.lr_check.hooks import HookEffects
from lightning_steptime.lightning.lr_check.optimizer import OptimizerCheck
from lightning_steptime.lightning.namespaces import Trainer
from lightning_steptime.measure.used_lrs import LRReader, UsedLRs
from lightning_steptime.record.lr_curve import distinct
from lightning_steptime.schedule.plan.counts import Plan
from lightning_steptime.schedule.replay.schedulers import state_of
from lightning_steptime.schedule.shape import JUDGED_CURVES, Circumstances, base_lr_of, judge_shape, never_moves

_UPDATES_BEFORE_JUDGING = 6  # a warm-up that starts at its peak shows by then
_MAX_UPDATES_BETWEEN_JUDGEMENTS = 1000
_LEAST_UPDATES = 20  # a shorter run is a trial, whose LR need not move
_RETURN_IT = 'Return it from configure_optimizers under the key "lr_scheduler".'


class UsedCurves:
    """Judges each optimizer's curves at growing intervals, and once more at the end.

    ``CheckedFit`` calls ``note_configuration``, ``start``, ``after_update`` for each update, and ``finish``. After
    ``start`` it replaces ``reader`` with the one that records the run's LRs.

    ``hook_effects()`` tries the user's hooks in a child process, which is slow. Its ``lr_setters`` are the hooks that
    set an LR there, and its ``untried`` are those that could not be run, and so might set one.
    """

    def __init__(
        self, trainer: Trainer, report: Callable[[Finding, Any], object], hook_effects: Callable[[], HookEffects]
    ) -> None:
        self._trainer = trainer
        self.reader = LRReader(trainer.strategy.root_device)
        self._report = report
        self._hook_effects = hook_effects
        # These three are keyed by the optimizer's id.
        self._used: dict[int, UsedLRs] = {}
        self._judgement_times: dict[int, tuple[int, int]] = {}  # the first update, and the next one to judge at
        self._restored: dict[int, list[Any]] = {}  # the LRs from the checkpoint, by parameter group
        self._with_lost_scheduler: weakref.WeakSet[Any] = weakref.WeakSet()

    def note_configuration(self) -> None:
        """Find optimizers whose scheduler was never given to Lightning. Call it before a checkpoint is restored."""
        trainer = self._trainer
        if not trainer.lr_scheduler_configs and not trainer.fast_dev_run:
            self._with_lost_scheduler.update(  # building a scheduler adds "initial_lr" to each group
                each for each in trainer.optimizers if any("initial_lr" in group for group in each.param_groups)
            )

    def start(self, is_resumed: bool) -> None:
        """Note the LRs that a checkpoint restored, and report a lost scheduler that is sure never to be stepped."""
        trainer = self._trainer
        if is_resumed:
            self._restored = {id(each): [group.get("lr") for group in each.param_groups] for each in trainer.optimizers}
        for optimizer in list(self._with_lost_scheduler):
            had_torch_scheduler = "step" in state_of(optimizer)  # torch's schedulers wrap that method
            if self._hook_effects().lr_setters:  # the user's own code takes care of the LR
                self._with_lost_scheduler.discard(optimizer)
            elif had_torch_scheduler and not _live_schedulers(optimizer) and not self._hook_effects().untried:
                self._report_lost_scheduler(optimizer)

    def forget(self, optimizer: Any) -> None:
        """Stop judging an optimizer that the Trainer has dropped."""
        self._used.pop(id(optimizer), None)
        self._judgement_times.pop(id(optimizer), None)
        self._restored.pop(id(optimizer), None)

    def _report_lost_scheduler(self, optimizer: Any) -> None:
        reason = "a scheduler was built for this optimizer, but Lightning was not given it, and nothing steps it"
        self._report(never_moves(float(optimizer.param_groups[0]["lr"]), reason, _RETURN_IT, "warning"), optimizer)

    def after_update(self, used: UsedLRs, check: OptimizerCheck, plan: Plan | None) -> None:
        key = id(check.optimizer)
        self._used[key] = used
        if key not in self._judgement_times:
            this_update = used.updates - 1
            self._judgement_times[key] = (this_update, this_update + _UPDATES_BEFORE_JUDGING)
        first, due = self._judgement_times[key]
        if used.updates >= due:
            gap = min(_MAX_UPDATES_BETWEEN_JUDGEMENTS, due - first)  # so judge after 6, 12, 24, 48... updates
            self._judgement_times[key] = (first, due + gap)
            self._judge(check, plan, has_ended=False)

    def finish(self, checks: list[OptimizerCheck], plan: Plan | None) -> None:
        """Judge the whole curves, and report a lost scheduler if the LR has in fact never moved."""
        for check in checks:
            if used := self._used.get(id(check.optimizer)):
                curves = used.curves(wait=True).values()
                self._judge(check, plan, has_ended=True)
                # A curve stores an LR only when the LR changes, so a constant curve has one entry.
                is_flat = all(len(curve.lrs) == 1 and curve.end - curve.starts[0] >= _LEAST_UPDATES for curve in curves)
                if curves and is_flat and self._has_idle_scheduler(check.optimizer):
                    self._report_lost_scheduler(check.optimizer)

    def _has_idle_scheduler(self, optimizer: Any) -> bool:
        """Tell whether the optimizer has a lost scheduler that is gone, or is still at step 0 (its ``last_epoch``)."""
        if not any(each is optimizer for each in self._with_lost_scheduler):
            return False
        return not any(state.get("last_epoch") for state in _live_schedulers(optimizer))

    def _judge(self, check: OptimizerCheck, plan: Plan | None, has_ended: bool) -> None:
        """Report a flaw in each different curve of one optimizer, leaving out what ``check`` judges itself."""
        trainer = self._trainer
        if trainer.fast_dev_run or run_length.has_lr_finder(trainer):  # the finder sets the LR anew, by design
            return
        key = id(check.optimizer)
        curves = self._used[key].curves()
        restored_lrs = self._restored.get(key, [])
        base_lrs = [base_lr_of(group) for group in check.optimizer.param_groups]
        if self._used[key].is_summary:  # of many groups only the lowest and the highest LR are kept; judge the highest
            curves = dict(list(curves.items())[-1:])
            restored_lrs = restored_lrs and [_highest(restored_lrs)]
            base_lrs = [_highest(base_lrs)]
        for curve, group_names in list(distinct(curves).items())[:JUDGED_CURVES]:  # groups may share a curve
            group = list(curves).index(group_names[0])
            # The checkpoint's LR lets `judge_shape` find a schedule that starts again at a resume. If the scheduler's
            # `last_epoch` counts its steps (`has_counter`), `check` judges the resume itself.
            judges_resume = (
                not check.count.has_counter and group < len(restored_lrs) and type(restored_lrs[group]) is float
            )
            # A curve misfits the run's length if it falls to 0 early, or still rises at the end. `check` covers that
            # if it predicted all the LRs, if they follow a metric (ReduceLROnPlateau), or if the user gave `expect`.
            is_length_checked_elsewhere = check.follows_prediction or check.plateaus or check.expect
            known = Circumstances(
                updates=plan.updates_done + plan.updates if plan and plan.is_known() else None,  # done and to come
                base_lr=base_lrs[group],
                is_resumed=bool(restored_lrs),
                restored_lr=restored_lrs[group] if judges_resume else None,
                judges_length=has_ended and not is_length_checked_elsewhere and group == 0,
            )
            # `expect` is the user's function for the intended LRs, so with it no rule need guess at the intent.
            has_flaw = not check.expect and judge_shape(curve, known)
            # A flawed curve is judged a second time, to name what sets its LR, which is costly to find.
            if has_flaw and (finding := judge_shape(curve, self._with_author(known, check))):
                message = f"{group_names[0]}: {finding.message}" if len(distinct(curves)) > 1 else finding.message
                self._report(replace(finding, message=message), check.optimizer)

    def _with_author(self, known: Circumstances, check: OptimizerCheck) -> Circumstances:
        """Add the hook or scheduler that sets the LR. It may take a child process, so it is only for flawed curves."""
        if not check.follows_prediction and (methods := self._hook_effects().lr_setters):
            return replace(known, author=" or ".join(methods[:3]), by_hand=True)
        return replace(known, author=" and ".join(type(each).__name__ for each in check.schedulers))


def _live_schedulers(optimizer: Any) -> list[dict[str, Any]]:
    """Return the attributes of each scheduler of this optimizer that still exists, whoever holds it."""
    # What refers to the optimizer is a scheduler's `__dict__` or, in newer Pythons, the scheduler itself.
    states = [holder if type(holder) is dict else state_of(holder) for holder in gc.get_referrers(optimizer)]
    return [state for state in states if state.get("optimizer") is optimizer and "last_epoch" in state]


def _highest(lrs: list[Any]) -> float | None:
    """Return the highest LR, or None if one is missing or is a tensor, which may be on a GPU."""
    return max(lrs) if all(type(lr) is float for lr in lrs) else None
