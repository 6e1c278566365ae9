"""Trains a little for ``check-lr`` under manual optimization, where only the user's code steps the schedulers.

How often it does so, the scheduler's cadence, must be known before the schedule can be judged. The trial also shows
whether any optimizer is stepped at all. A long epoch is cut short, to see what happens at its end. The process ends
after the trial, so only what the verdict reads is put back: the schedulers and the LRs.
"""

import copy
import time

from lightning_steptime.lightning import internals
from lightning_steptime.lightning.lr_check.fit import CheckedFit
from lightning_steptime.lightning.lr_check.no_updates import MIN_BATCHES
from lightning_steptime.lightning.lr_check.optimizer import OptimizerCheck
from lightning_steptime.lightning.namespaces import Trainer, is_a
from lightning_steptime.schedule.plan.counts import Plan
from lightning_steptime.schedule.predict.notices import JUDGED_IN_THE_RUN, not_checked
from lightning_steptime.schedule.replay.schedulers import last_lrs, lrs_of

_EPOCH_S = 5.0  # a longer epoch is cut short
_MIN_BATCHES_BEFORE_CUT = 5
_MAX_S = 60.0
_MAX_EPOCHS = 10


class TrialRun:
    """Trains until each scheduler has shown its cadence, then puts them back and judges the run from its start.

    Call ``before_batch`` until it returns False or the training ends, and then ``conclude``. Each optimizer has a
    check, whose ``count`` is the object that counts its scheduler's steps and infers the cadence from them.
    """

    def __init__(self, fit: CheckedFit, plan: Plan) -> None:
        self._fit = fit
        self._trainer = fit.trainer
        self._plan = plan
        self._checks = [check for check in fit.checks if check.count.is_finding_cadence]
        self._waiting = list(self._checks)  # those whose cadence is still unknown
        self._saved = [(s, copy.deepcopy(s.state_dict())) for check in self._checks for s in check.schedulers]
        self._lrs = [lrs_of(check.optimizer) for check in self._checks]  # before the trial
        self._positions = [check.count.position() for check in self._checks]  # the schedulers' steps as the epoch began
        self._epoch_began = time.monotonic()
        self._began = self._epoch_began
        self._epoch = plan.epoch
        self._batches = 0
        self._epoch_batches = 0
        self._has_cut = False  # whether any epoch has been cut short
        # A checkpoint callback would delete or link files that a real run has written.
        self._trainer.callbacks = [callback for callback in self._trainer.callbacks if not is_a(callback, "Checkpoint")]

    def before_batch(self) -> bool:
        """Observe the schedulers, cut a long epoch short, and tell whether more batches are worth running."""
        is_next_epoch = self._trainer.current_epoch != self._epoch
        if is_next_epoch:
            self._begin_epoch()
        self._observe_schedulers(is_next_epoch)
        self._batches += 1
        self._epoch_batches += 1
        if self._should_cut_epoch():
            _end_epoch_after_this_batch(self._trainer)
            self._has_cut = True
        no_updates = self._fit.no_updates  # the check for a run that never updates; None after the first update
        waits_for_update = no_updates is not None and no_updates.batches < MIN_BATCHES
        is_within_limits = time.monotonic() - self._began < _MAX_S and self._epoch - self._plan.epoch < _MAX_EPOCHS
        goes_on = is_within_limits and (bool(self._waiting) or waits_for_update)
        if goes_on and no_updates:
            no_updates.before_batch()
        return goes_on

    def _begin_epoch(self) -> None:
        self._fit.end_epoch()
        self._epoch = self._trainer.current_epoch
        self._epoch_batches = 0
        self._epoch_began = time.monotonic()
        self._positions = [check.count.position() for check in self._checks]

    def _observe_schedulers(self, is_next_epoch: bool) -> None:
        for check, first_lrs in zip(self._checks, self._lrs, strict=True):
            # The finding on a scheduler that is never stepped quotes the LR that the optimizer has stayed at.
            check.count.constant_lr = first_lrs[0] if lrs_of(check.optimizer) == first_lrs else None
            check.count.before_batch()
            self._notice_lr_set_by_hand(check)
            if is_next_epoch and not self._has_cut:  # only whole epochs prove that a scheduler is never stepped
                check.count.after_epoch(self._plan)
        self._waiting = [check for check in self._checks if check.count.is_finding_cadence and not check.count.is_idle]

    def _should_cut_epoch(self) -> bool:
        """Tell whether to skip to the epoch's end, since a scheduler that has not moved is probably stepped there."""
        positions = zip(self._checks, self._positions, strict=True)
        is_moving = any(check.count.position() != at for check, at in positions if check in self._waiting)
        is_long_epoch = self._has_cut or time.monotonic() - self._epoch_began > _EPOCH_S  # as long as the one before
        return is_long_epoch and self._epoch_batches >= _MIN_BATCHES_BEFORE_CUT and not is_moving

    def _notice_lr_set_by_hand(self, check: OptimizerCheck) -> None:
        """Note if the optimizer has an LR that none of its schedulers gave it. The schedule is then not judged."""
        given = [last_lrs(scheduler) for scheduler in check.schedulers]
        is_from_no_scheduler = all(given) and lrs_of(check.optimizer) not in given
        if is_from_no_scheduler and not self._fit.hook_effects().lr_setters:  # no hook is known to set it
            self._fit.hook_effects().lr_setters.append("your training step")

    def _judge_updates(self, failure: str, has_ended: bool) -> None:
        """Report a trial in which no optimizer was stepped: as a fault if it was long enough to tell."""
        no_updates = self._fit.no_updates
        if no_updates is None or failure:
            return
        has_whole_epoch = (has_ended or self._epoch != self._plan.epoch) and not self._has_cut
        if has_whole_epoch or no_updates.batches >= MIN_BATCHES:
            no_updates.judge()
        if not no_updates.has_reported:
            reason = f"no optimizer was stepped in {self._batches:,} trial batches"
            self._fit.add(not_checked("Whether the weights change", reason, JUDGED_IN_THE_RUN))

    def conclude(self, failure: str = "", has_ended: bool = False) -> None:
        """Put the schedulers and LRs back as they were, and judge the run with the cadences that were found.

        ``failure`` describes the error of a trial step, if one failed. ``has_ended`` means that the whole fit is over.
        """
        self._judge_updates(failure, has_ended)
        if has_ended:
            for check in self._waiting:
                has_found_cadence = check.count.before_batch()  # a last look, for steps made after the last batch
                if not has_found_cadence and not self._has_cut:
                    check.count.check_idle()
        for scheduler, state in self._saved:
            scheduler.load_state_dict(state)
        for check, lrs in zip(self._checks, self._lrs, strict=True):
            count = check.count
            for group, lr in zip(check.optimizer.param_groups, lrs, strict=False):
                group["lr"] = lr
            if count.is_finding_cadence and not count.is_idle:
                reason = failure or f"{self._batches:,} trial batches did not show how often the scheduler is stepped"
                self._fit.add(not_checked("The schedule's length", reason, JUDGED_IN_THE_RUN), check.optimizer)
            if count.cadence:
                check.takes_turns = self._fit.optimizers_take_turns()  # then its schedule may rightly be shorter
                check.predict(self._plan)


def _end_epoch_after_this_batch(trainer: Trainer) -> None:
    """Make the batch that is starting the last of its epoch, and have validation follow it."""
    progress = internals.BATCH_PROGRESS.of(trainer)
    progress.is_last_batch = True
    trainer.val_check_batch = progress.current.ready
