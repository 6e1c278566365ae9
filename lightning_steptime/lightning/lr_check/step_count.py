"""Finds out how often one optimizer's scheduler is stepped, and reports it if that is too often or too seldom.

To predict a run's LRs, the LR check needs the scheduler's cadence, such as "at every 4th batch" or "once an epoch".
Both the cadence and the possible mistakes depend on who steps the scheduler:

- Under automatic optimization Lightning does, and its configuration gives the cadence. The scheduler's position (its
  count of steps) should keep pace with Lightning's count of its own calls. A position of 20 after 10 calls means that
  the user steps the scheduler too. A position of 0 means that a hook such as ``lr_scheduler_step`` drops the calls.
- Under manual optimization the user does, so ``ManualSteps`` watches the position until a cadence shows. The mistake
  to report is a scheduler that is never stepped.

Both checks need a scheduler that counts its steps in ``last_epoch``, which those of the timm library do not.
"""

import math
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from lightning_steptime.findings import Finding
from lightning_steptime.formatting import counted
from lightning_steptime.lightning import run_length
from lightning_steptime.lightning.lr_check.manual import ManualSteps
from lightning_steptime.lightning.lr_check.scheduler_hook import index_passed_by_hook
from lightning_steptime.lightning.namespaces import Trainer, is_users
from lightning_steptime.schedule.plan.counts import Cadence, Plan
from lightning_steptime.schedule.predict.notices import not_checked
from lightning_steptime.schedule.replay.schedulers import drives, is_timm, position_of, state_of

_IDLE_UPDATES = 1000  # a scheduler that has never moved is reported after this many updates, even within an epoch
_LAST_STEPS = 2  # many hooks leave out the run's last steps, which no update uses
_HOOK_SECONDS = 2.0  # the time limit for trying lr_scheduler_step twice in a child process; it needs far less
_ASSUMED_EPOCHS = 20  # for a run without max_epochs
_MISSING_STEPS_WITH_SCALER = 25  # users skip the scheduler when a gradient scaler skips an update, as it does at first


def configs_of(trainer: Trainer, optimizer: Any) -> list[Any]:
    """Return the configurations of this optimizer's schedulers, in the order in which Lightning steps them."""
    configs = [config for config in trainer.lr_scheduler_configs if drives(config.scheduler, optimizer)]
    return sorted(configs, key=lambda config: config.interval == "epoch")


class StepCount:
    """Counts one optimizer's updates and its first scheduler's steps.

    ``OptimizerCheck`` calls ``try_users_hook`` and ``begin`` once, ``before_batch`` during training, and ``finish``. It
    also advances ``updates``, maintains ``constant_lr``, and sets ``is_wrong`` if the scheduler is reset.
    A ``Plan`` holds the run's limits and its progress so far.
    """

    def __init__(self, trainer: Trainer, configs: list[Any], updates: int, report: Callable[[Finding], object]) -> None:
        self._trainer = trainer
        self._configs = configs
        self._report = report
        self._scheduler = configs[0].scheduler if configs else None
        self._state = state_of(self._scheduler)
        self.updates = updates
        self._overdue_at = updates + _IDLE_UPDATES  # a resumed run does not begin at 0
        self.automatic = trainer.lightning_module.automatic_optimization
        self.cadence = self._configured_cadence() if configs else None
        """How often the scheduler is stepped. Under manual optimization it is None until it has been observed."""
        self.is_wrong = False  # whether the scheduler was stepped too often or too seldom, or was reset
        self.is_idle = False  # whether the scheduler has been reported as never stepped by the user
        self.constant_lr: float | None = None
        """The optimizer's LR, for as long as it has had no other."""
        self.has_counter = False  # whether the scheduler's `last_epoch` counts its steps
        self._is_stepped_by_lightning = False  # whether the position can be compared with Lightning's calls
        self._first_position = 0
        self._first_calls = run_length.scheduler_calls(trainer)
        self._manual: ManualSteps | None = None  # set only while the user's steps are being watched
        self._global_steps_per_batch = float(len(trainer.optimizers))  # a guess, until it has been observed

    def _configured_cadence(self) -> Cadence | None:
        config = self._configs[0]
        if not is_timm(self._scheduler):
            return Cadence(config.interval, config.frequency) if self.automatic else None
        # A scheduler of the timm library says itself whether it counts epochs or updates.
        by_epoch = self._state["t_in_epochs"] and (config.interval == "epoch" or not self.automatic)
        return Cadence("epoch" if by_epoch else "step")

    def try_users_hook(self, plan: Plan) -> None:
        """Try the user's ``lr_scheduler_step`` in a child process, as at the run's start and near its end.

        The prediction steps a copy of the scheduler plainly, so ``NotReplayable`` is raised if the hook does otherwise.
        A timm scheduler is told an index at each step. If the hook passes the epoch, the cadence is by epoch.
        """
        cadence = self.cadence
        if not (cadence and self.automatic and is_users(self._trainer.lightning_module.lr_scheduler_step)):
            return
        steps = plan.scheduler_steps(cadence) if plan.is_known(cadence) else sys.maxsize
        last_position = (position_of(self._scheduler) or 0) + max(0, steps - _LAST_STEPS)
        index_unit = index_passed_by_hook(self._trainer, self._scheduler, last_position, _HOOK_SECONDS)
        if index_unit == "epoch" and self._state["t_in_epochs"]:
            self.cadence = Cadence("epoch")

    def begin(self, has_counter: bool) -> None:
        """Start counting. ``has_counter`` says whether the scheduler's ``last_epoch`` counts its steps."""
        self.has_counter = has_counter
        self._first_position = self.position()
        # Lightning has one count for its calls to all schedulers, so that count fits only a fit's sole scheduler.
        self._is_stepped_by_lightning = has_counter and self.automatic and len(self._trainer.lr_scheduler_configs) == 1
        if not self.automatic and has_counter:
            self._manual = ManualSteps(self._first_position)

    @property
    def is_finding_cadence(self) -> bool:
        """Tell whether the user's own calls are still being observed to find the cadence."""
        return self._manual is not None

    def position(self) -> int:
        """Return how often the scheduler has been stepped. If it keeps no count, the run's progress stands in."""
        if self.has_counter:
            position = self._state.get("last_epoch")
            return position if type(position) is int else position_of(self._scheduler) or 0
        if is_timm(self._scheduler):
            return self._trainer.current_epoch if self.cadence == Cadence("epoch") else self.updates
        return run_length.scheduler_calls(self._trainer)

    @property
    def has_moved(self) -> bool:
        return self.position() != self._first_position

    def planned_position(self) -> int:
        """Return where Lightning's own calls alone would have brought the scheduler."""
        return self._first_position + run_length.scheduler_calls(self._trainer) - self._first_calls

    def as_stepped(self, plan: Plan) -> tuple[Plan, Cadence] | None:
        """Return the plan and cadence to predict with, or None while the cadence is unknown.

        Under manual optimization the Trainer knows nothing of the user's accumulation, and ``max_steps`` counts every
        optimizer's steps. So the plan is restated as an automatic run: the batches between two scheduler steps become
        one accumulation window, and ``max_steps`` is converted to such windows.

        Take a GAN that steps both optimizers and this scheduler at every 4th batch. A window has 4 batches and 2 global
        steps, so ``max_steps=1000`` becomes 500 windows, and the cadence becomes one step in each window.
        """
        cadence = self.cadence
        if cadence is None:
            return None
        if self.automatic:
            return plan, cadence
        window = cadence.frequency if cadence.interval == "step" else 1  # the batches that count as one update
        steps_once_a_window = window > 1 and cadence.times == 1  # `times` counts the `step()` calls in a row
        windows_done = self.position() if steps_once_a_window else self.updates
        global_steps_per_window = self._global_steps_per_batch * window
        max_windows = None
        if plan.max_steps and global_steps_per_window:
            max_windows = windows_done + math.ceil((plan.max_steps - plan.updates_done) / global_steps_per_window)
        accumulation = ((0, window),)  # from epoch 0 on
        plan = replace(plan, accumulation=accumulation, updates_done=windows_done, max_steps=max_windows)
        return plan, replace(cadence, frequency=cadence.frequency // window)

    def before_batch(self) -> bool:
        """Check the count. Return True once, when the cadence of manual steps has become clear."""
        if self._is_stepped_by_lightning:
            self.check_count()
        elif manual := self._manual:
            was_stepped = self._observe(manual)
            if was_stepped:
                return self._adopt_cadence(manual)
            if self.updates >= self._overdue_at and not self.is_idle and self._configs[0].interval == "step":
                self.check_idle()
        return False

    def after_epoch(self, plan: Plan) -> None:
        """Report a scheduler that is overdue for its first step. Call it once the next epoch has begun.

        Some users step a scheduler only every few epochs, so one that counts epochs is given half the run.
        """
        half_the_run = max(2, ((plan.max_epochs or _ASSUMED_EPOCHS) - plan.epoch) / 2)
        is_overdue = self._trainer.current_epoch - plan.epoch >= half_the_run
        if self._manual and (is_overdue or self._configs[0].interval == "step"):
            self.check_idle()

    def finish(self, whole_epochs: int) -> None:
        if self._is_stepped_by_lightning:
            self.check_count(final=True)
        elif (manual := self._manual) and not self._trainer.fast_dev_run:
            self._observe(manual)
            if manual.never_moved and (whole_epochs or self._configs[0].interval == "step"):
                self.check_idle()
            else:
                reason = "the run ended before it showed how often the scheduler is stepped"
                self._report(not_checked("The schedule's length", reason))

    def _observe(self, manual: ManualSteps) -> bool:
        return manual.observe(self.position(), self._trainer.current_epoch, self._trainer.global_step)

    def _adopt_cadence(self, manual: ManualSteps) -> bool:
        """Stop observing once the manual steps prove regular or irregular, and tell whether a cadence was found."""
        if pattern := manual.pattern():
            self._manual = None
            self.cadence, self._global_steps_per_batch = pattern
        elif manual.is_irregular:
            self._manual = None
            self._report(not_checked("The schedule's length", "the scheduler is stepped at irregular intervals"))
        return pattern is not None

    def check_count(self, final: bool = False) -> None:
        """Report a scheduler that has made more or fewer steps than Lightning asked of it.

        A few steps either way are tolerated, and missing steps must also exceed a quarter of the planned ones.
        """
        made = self.position() - self._first_position
        planned = self.planned_position() - self._first_position
        if made == planned or self.is_wrong:
            return
        by_epoch = self._configs[0].interval == "epoch"
        allowed_extra = 0 if by_epoch else 1
        allowed_missing = 1 if by_epoch else 4
        if getattr(self._trainer.precision_plugin, "scaler", None) and not final:
            allowed_missing = _MISSING_STEPS_WITH_SCALER
        if made - planned > allowed_extra and planned:
            code = "lr-extra-steps"
            fix = "Lightning steps the scheduler itself: remove your own call to its step()."
        elif planned - made > max(allowed_missing, planned / 4):
            code = "lr-not-stepped"
            fix = "Look for code that replaces the scheduler's step(), or sets its last_epoch."
            if is_users(self._trainer.lightning_module.lr_scheduler_step):
                fix = "Call scheduler.step() in lr_scheduler_step, or remove that override."
        else:
            return
        self.is_wrong = True
        message = f"{self._name} has been stepped {counted(made, 'time')} where the plan says {planned:,}."
        self._report(Finding(code, "warning", message, fix, {"causes": [], "speed": made / planned}))

    def check_idle(self) -> None:
        """Report a scheduler that is the user's to step and has never moved, unless the LR has changed anyway."""
        if not (self._manual and self._manual.never_moved and self.constant_lr is not None):
            return
        message = (
            f"{self._name} has not been stepped in {self._manual.batches - 1:,} batches, so the LR has stayed at "
            f"{self.constant_lr:.3g}. Under manual optimization Lightning steps no scheduler."
        )
        configs = self._trainer.lr_scheduler_configs
        config = self._configs[0]
        index = next(index for index, other in enumerate(configs) if other.scheduler is self._scheduler)
        subscript = f"[{index}]" if len(configs) > 1 else ""
        argument = "metric" if config.reduce_on_plateau else ""
        call = f"self.lr_schedulers(){subscript}.step({argument})"
        fix = f"Call {call} after the optimizer's step if it counts updates, or in on_train_epoch_end if epochs."
        self._report(Finding("lr-not-stepped", "warning", message, fix, {"causes": []}))
        self.is_idle = True

    @property
    def _name(self) -> str:
        return type(self._scheduler).__name__
