"""Where one optimizer's schedulers stand, and whether they are stepped as often as they should be."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from lightning_steptime.findings import Finding
from lightning_steptime.schedule.inspection import (
    LIVE_STATE,
    divides,
    may_draw,
    names_in,
    names_in_hooks,
    why_not_replayable,
)
from lightning_steptime.schedule.isolation import undisturbed
from lightning_steptime.schedule.manual import Habit
from lightning_steptime.schedule.plan import Cadence, Plan
from lightning_steptime.schedule.replay import NotReplayable, counts_its_steps, is_timm, position_of
from lightning_steptime.schedule.rules import not_checked
from lightning_steptime.trainer import shape
from lightning_steptime.trainer.namespaces import Trainer, is_users

_IDLE_BATCHES = 50


def configs_of(trainer: Trainer, optimizer: Any) -> list[Any]:
    """In the order in which Lightning steps them."""
    configs = [c for c in trainer.lr_scheduler_configs if c.scheduler.optimizer.param_groups is optimizer.param_groups]
    return sorted(configs, key=lambda config: config.interval == "epoch")


class Pace:
    def __init__(self, trainer: Trainer, optimizer: Any, updates: int, report: Callable[[Finding], None]) -> None:
        self._trainer, self._report = trainer, report
        self._configs = configs_of(trainer, optimizer)
        self.schedulers = [config.scheduler for config in self._configs]
        self.updates = updates
        self.automatic = trainer.lightning_module.automatic_optimization
        self.cadence = self._configured_cadence() if self.schedulers and self.automatic else None
        """Under manual optimization, None until it has been learnt."""
        self.is_off = False
        self.may_draw = True
        self.constant_lr: float | None = None
        """The optimizer's LR, for as long as it has had no other."""
        self._has_counter = self._is_lightnings = False
        self._first_position, self._first_calls = 0, shape.scheduler_calls(trainer)
        self._habit: Habit | None = None
        self._ticks_per_batch = 0.0

    def _configured_cadence(self) -> Cadence:
        config, scheduler = self._configs[0], self.schedulers[0]
        if not is_timm(scheduler):
            return Cadence(config.interval, config.frequency)
        names = names_in(self._trainer.lightning_module.lr_scheduler_step)
        by_epoch = scheduler.t_in_epochs and (config.interval == "epoch" or "current_epoch" in names)
        return Cadence("epoch" if by_epoch else "step")

    def examine(self) -> None:
        """Switches on what needs only a step count, and raises ``NotReplayable`` if no more than that can be done."""
        first, hook = self.schedulers[0], self._trainer.lightning_module.lr_scheduler_step
        if self.automatic and is_users(hook) and (divides(hook) if is_timm(first) else names_in(hook) & LIVE_STATE):
            raise NotReplayable("lr_scheduler_step drives it in a way of its own")
        reason = next(filter(None, map(why_not_replayable, self.schedulers)), None)
        self._has_counter = None not in map(position_of, self.schedulers)
        self.may_draw = any(map(may_draw, self.schedulers))
        if not reason and not is_timm(first):
            with undisturbed(self.may_draw):
                self._has_counter = all(map(counts_its_steps, self.schedulers))
        self._first_position = self.positions()[0]
        self._is_lightnings = self._has_counter and self.automatic and len(self.schedulers) == 1
        if not self.automatic and (self._has_counter or is_timm(first)):
            self._habit = Habit(self._first_position)
        elif not self._has_counter and (not self.automatic or len(self.schedulers) > 1):
            reason = reason or "it does not say how often it has been stepped"
        if reason:
            raise NotReplayable(reason)

    def positions(self) -> list[int]:
        if self._is_lightnings and type(position := getattr(self.schedulers[0], "last_epoch", None)) is int:
            return [position]  # the usual case, and asked at every update
        return list(map(self._position, self.schedulers))

    def _position(self, scheduler: Any) -> int:
        if self._has_counter:
            return position_of(scheduler) or 0
        if is_timm(scheduler):
            by_epoch = self.cadence.interval == "epoch" if self.cadence and self.automatic else scheduler.t_in_epochs
            return self._trainer.current_epoch if by_epoch else self.updates
        return shape.scheduler_calls(self._trainer)

    def planned_position(self) -> int | None:
        """Where Lightning's own calls alone would have brought the scheduler."""
        return (
            self._first_position + shape.scheduler_calls(self._trainer) - self._first_calls
            if self._is_lightnings
            else None
        )

    def by_hand(self, plan: Plan, cadence: Cadence) -> tuple[Plan, Cadence]:
        """The same run with an update for each scheduler step, and max_steps counted in those."""
        window = cadence.frequency if cadence.interval == "step" else 1
        done = self.positions()[0] if window > 1 and cadence.times == 1 else self.updates
        ticks = self._ticks_per_batch * window
        limit = done + math.ceil((plan.max_steps - plan.updates_done) / ticks) if plan.max_steps and ticks else None
        plan = replace(plan, accumulation=((0, window),), updates_done=done, max_steps=limit)
        return plan, replace(cadence, frequency=cadence.frequency // window)

    def before_batch(self) -> bool:
        """True once, when the cadence has been learnt."""
        if self._is_lightnings:
            self._check_count(final=False)
        elif habit := self._habit:
            if self._observe(habit):
                return self._learn(habit)
            if habit.batches == _IDLE_BATCHES and not any("sched" in n.lower() for n in names_in_hooks(self._trainer)):
                self._check_idle(habit)
        return False

    def after_epoch(self, plan: Plan) -> None:
        """Call it once the next epoch has begun. Some users step a scheduler only every few epochs."""
        half_the_run = max(2, ((plan.max_epochs or 20) - plan.epoch) / 2)
        is_overdue = self._trainer.current_epoch - plan.epoch >= half_the_run
        if self._habit and (is_overdue or self._configs[0].interval == "step"):
            self._check_idle(self._habit)

    def finish(self, whole_epochs: int) -> None:
        if self._is_lightnings:
            self._check_count(final=True)
        elif (habit := self._habit) and not self._trainer.fast_dev_run:
            self._observe(habit)
            if habit.never_moved and (whole_epochs or self._configs[0].interval == "step"):
                self._check_idle(habit)
            else:
                self._report(
                    not_checked("The schedule's length", "the run ended before it showed the scheduler's pace")
                )

    def _observe(self, habit: Habit) -> bool:
        return habit.observe(self.positions()[0], self._trainer.current_epoch, self._trainer.global_step)

    def _learn(self, habit: Habit) -> bool:
        if pattern := habit.pattern():
            self._habit, (self.cadence, self._ticks_per_batch) = None, pattern
        elif habit.is_irregular:
            self._habit = None
            self._report(not_checked("The schedule's length", "the scheduler is stepped at no regular pace"))
        return pattern is not None

    def _check_count(self, final: bool) -> None:
        made = self._position(self.schedulers[0]) - self._first_position
        planned = shape.scheduler_calls(self._trainer) - self._first_calls
        if made == planned or self.is_off:
            return
        by_epoch = self._configs[0].interval == "epoch"
        # Users skip the scheduler when the gradient scaler skips an update, as it does at first.
        allowed = 25 if getattr(self._trainer.precision_plugin, "scaler", None) and not final else 1 if by_epoch else 4
        if made - planned > (not by_epoch) and planned:
            code, fix = "lr-extra-steps", "Lightning steps the scheduler itself: remove your own call to its step()."
        elif planned - made > max(allowed, planned / 4):
            code, fix = "lr-not-stepped", "Call scheduler.step() in lr_scheduler_step, or remove that override."
        else:
            return
        self.is_off, name = True, type(self.schedulers[0]).__name__
        message = f"{name} has been stepped {made:,} times where the plan says {planned:,}."
        self._report(Finding(code, "warning", message, fix, {"causes": [], "speed": made / planned}))

    def _check_idle(self, habit: Habit) -> None:
        if habit.never_moved and self.constant_lr is not None:
            message = (
                f"{type(self.schedulers[0]).__name__} has not been stepped in {habit.batches - 1:,} batches, so the "
                f"LR has stayed at {self.constant_lr:.3g}. Under manual optimization Lightning steps no scheduler."
            )
            fix = "Call self.lr_schedulers().step() after the optimizer's step, or at the end of each epoch."
            self._report(Finding("lr-not-stepped", "warning", message, fix, {"causes": []}))
