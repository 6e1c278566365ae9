"""One optimizer and its schedulers, through a live fit."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from lightning_steptime.findings import Finding
from lightning_steptime.schedule import expectation, rules
from lightning_steptime.schedule.follower import Follower, unscheduled_group
from lightning_steptime.schedule.inspection import LIVE_STATE, divides, names_in, names_in_hooks, why_not_replayable
from lightning_steptime.schedule.manual import Habit
from lightning_steptime.schedule.outlook import Outlook, look_ahead
from lightning_steptime.schedule.plan import Cadence, Plan
from lightning_steptime.schedule.replay import LRs, NotReplayable, counts_its_steps, is_timm, position_of, undisturbed
from lightning_steptime.trainer import shape
from lightning_steptime.trainer.namespaces import Trainer, is_users
from lightning_steptime.trainer.updates import group_names

_DEVICE_LR_EVERY = 20  # reading an LR that lives on a GPU waits for it
_POINTS_FOR_A_SPEED = 24
_IDLE_BATCHES = 50


def configs_of(trainer: Trainer, optimizer: Any) -> list[Any]:
    """In the order in which Lightning steps them."""
    configs = [c for c in trainer.lr_scheduler_configs if c.scheduler.optimizer.param_groups is optimizer.param_groups]
    return sorted(configs, key=lambda config: config.interval == "epoch")


class Track:
    def __init__(
        self,
        trainer: Trainer,
        optimizer: Any,
        updates: int,
        report: Callable[[Finding], None],
        expect: expectation.Expect | None,
    ) -> None:
        self._trainer, self._report, self._expect = trainer, report, expect
        self.optimizer, self.updates = optimizer, updates
        self._configs = configs_of(trainer, optimizer)
        self.schedulers = [config.scheduler for config in self._configs]
        self.names = group_names(optimizer, trainer.optimizers)
        self.live: LRs = ()
        self.expected: LRs = ()
        self.outlook: Outlook | None = None
        self._plan: Plan | None = None
        self._automatic = trainer.lightning_module.automatic_optimization
        self._first_calls = shape.scheduler_calls(trainer)
        self._cadence = self._configured_cadence()
        self._first_position, self._has_counter = 0, False
        self._ticks_per_batch = 0.0
        self._habit: Habit | None = None
        self._follower: Follower | None = None
        self._replayable = self._counts_steps = self._off_plan = False
        self._lrs_seen: set[LRs] = set()
        self._zeros = 0
        self._points: list[tuple[int, float]] = []
        lr = optimizer.param_groups[0].get("lr")
        self._tolerance = 1e-9 if isinstance(lr, float) else 1e-3
        self._read_every = _DEVICE_LR_EVERY if getattr(lr, "is_cuda", False) else 1
        if self.schedulers:
            self._prepare()

    def _prepare(self) -> None:
        try:
            self._check_replayable()
            if finding := unscheduled_group(self.schedulers, self.names):
                self._report(finding)
                return
        except NotReplayable as reason:
            self._give_up(str(reason))
            return
        self._replayable, self._follower = True, Follower(self.schedulers, self._positions())
        if len(self.schedulers) > 1:
            self._report(rules.not_checked("The schedule's length", "several schedulers share one optimizer"))

    def _check_replayable(self) -> None:
        """Also switches on the checks that need only the scheduler's own count."""
        first, hook = self.schedulers[0], self._trainer.lightning_module.lr_scheduler_step
        if self._automatic and is_users(hook) and (divides(hook) if is_timm(first) else names_in(hook) & LIVE_STATE):
            raise NotReplayable("lr_scheduler_step drives it in a way of its own")
        reason = next(filter(None, map(why_not_replayable, self.schedulers)), None)
        self._has_counter = all(position_of(scheduler) is not None for scheduler in self.schedulers)
        if not reason and not is_timm(first):
            with undisturbed():
                self._has_counter = all([counts_its_steps(scheduler) for scheduler in self.schedulers])  # noqa: C419
        self._first_position = self._positions()[0]
        self._counts_steps = self._has_counter and self._automatic and len(self.schedulers) == 1
        if not self._automatic and (self._has_counter or is_timm(first)):
            self._habit = Habit(self._first_position)
        elif not self._has_counter and (not self._automatic or len(self.schedulers) > 1):
            reason = reason or "it does not say how often it has been stepped"
        if reason:
            raise NotReplayable(reason)

    def _give_up(self, reason: str) -> None:
        self._replayable, self._follower = False, None
        if not self._expect:
            self._report(rules.not_checked(f"The curve of {type(self.schedulers[0]).__name__}", reason))

    def _configured_cadence(self) -> Cadence | None:
        if not self.schedulers or not self._automatic:
            return None
        if is_timm(self.schedulers[0]):
            return Cadence("epoch" if self._timm_counts_epochs() else "step")
        return Cadence(self._configs[0].interval, self._configs[0].frequency)

    def _timm_counts_epochs(self) -> bool:
        by_step = self._configs[0].interval == "step"
        hook = self._trainer.lightning_module.lr_scheduler_step
        return self.schedulers[0].t_in_epochs and not (by_step and "current_epoch" not in names_in(hook))

    def _positions(self) -> list[int]:
        positions = []
        for scheduler in self.schedulers:
            position = getattr(scheduler, "last_epoch", None)
            if type(position) is not int or not self._has_counter:
                position = self._position_without_counter(scheduler)
            positions.append(position)
        return positions

    def _position_without_counter(self, scheduler: Any) -> int:
        if is_timm(scheduler):
            by_epoch = self._cadence.interval == "epoch" if self._cadence and self._automatic else scheduler.t_in_epochs
            return self._trainer.current_epoch if by_epoch else self.updates
        position = position_of(scheduler) if self._has_counter else None
        return shape.scheduler_calls(self._trainer) if position is None else position

    def is_current(self) -> bool:
        """False once a callback has swapped the scheduler or added a parameter group."""
        schedulers = [config.scheduler for config in configs_of(self._trainer, self.optimizer)]
        return schedulers == self.schedulers and len(self.optimizer.param_groups) == len(self.names)

    def foresee(self, plan: Plan, restored_lr: float | None = None) -> None:
        self._plan = plan
        if not self._replayable or len(self.schedulers) > 1 or self._cadence is None or self._trainer.fast_dev_run:  # type: ignore[attr-defined]
            return
        cadence, unsure = self._cadence, False
        if not self._automatic:
            window = cadence.frequency if cadence.interval == "step" else 1
            plan, unsure = self._manual_plan(plan, window), window > 1
            cadence = replace(cadence, frequency=cadence.frequency // window)
        try:
            with undisturbed():
                position = self._positions()[0]
                expect = self._expect if self._automatic else None
                self.outlook = look_ahead(
                    self.schedulers[0],
                    position,
                    plan,
                    cadence,
                    expect=expect,
                    restored_lr=restored_lr,
                    last_window_unsure=unsure,
                )
        except NotReplayable as reason:
            self._give_up(str(reason))
            return
        if finding := self.outlook.finding:
            if cadence.times > 1 and finding.code == "lr-ends-early" and finding.serious:
                message = f"The scheduler is stepped {cadence.times} times in a row. {finding.message}"
                finding = replace(finding, code="lr-extra-steps", message=message)
            self._report(finding)

    def _manual_plan(self, plan: Plan, window: int) -> Plan:
        """Counts one update for each scheduler step, and turns max_steps from ticks of global_step into those."""
        done, ticks = (
            self._positions()[0] if self._cadence and self._cadence.times == 1 and window > 1 else self.updates,
            self._ticks_per_batch * window,
        )
        limit = done + math.ceil((plan.max_steps - plan.updates_done) / ticks) if plan.max_steps and ticks else None
        return replace(plan, accumulation=((0, window),), updates_done=done, max_steps=limit)

    def after_update(self) -> None:
        update, groups = self.updates, self.optimizer.param_groups
        # An optimizer such as Adafactor may work out its own LR, and show None.
        if not update % self._read_every and groups[0].get("lr") is not None:
            self.live = live = tuple([float(group.get("lr") or 0) for group in groups])
            self.expected = ()
            if self._expect:
                self._hold_against_expect(self._expect, update, live[0])
            elif self._follower:
                self._follow(self._follower, update, live)
            self._zeros = 0 if any(live) else self._zeros + self._read_every
            if self._zeros >= rules.MIN_ZERO_UPDATES:
                self._check_zeros()
            if self._habit and len(self._lrs_seen) < 2:
                self._lrs_seen.add(live)
        self.updates += 1

    def _follow(self, follower: Follower, update: int, live: LRs) -> None:
        if not follower.check(live, self._positions(), self._tolerance) and not self._off_plan:
            finding = follower.explain(live, update, self.names, self._automatic)
            is_meant = finding.code == "lr-mismatch" and shape.warms_up_by_hand(self._trainer)
            self._report(replace(finding, severity="note") if is_meant else finding)
            self._off_plan = True
        self.expected = follower.lrs
        if self._off_plan and self._counts_steps and self.outlook:
            with undisturbed():
                self.expected = self.outlook.curve.at(self._first_position + self._planned_steps()) or ()

    def _hold_against_expect(self, expect: expectation.Expect, update: int, lr: float) -> None:
        self.expected = (float(expect(update)),)
        if not self._off_plan and (
            self._points or not math.isclose(lr, self.expected[0], rel_tol=expectation.TOLERANCE, abs_tol=1e-12)
        ):
            self._points.append((update, lr))
            if len(self._points) >= _POINTS_FOR_A_SPEED:
                self._judge_points()

    def _judge_points(self) -> None:
        if self._points and self._expect and self._plan:
            updates, lrs = zip(*self._points, strict=True)
            self._points = []
            if finding := expectation.mismatch(self._expect, updates, lrs, self._plan, "used"):
                self._off_plan = finding.serious
                self._report(finding)

    def _check_zeros(self) -> None:
        foreseen = self.outlook and (self.outlook.is_complete or self.outlook.finding) and not self._off_plan
        if self._plan and not foreseen and self.expected != self.live:
            limit = min(1000, rules.WASTED_SHARE * self._plan.updates) if self._plan.is_known() else 100
            if limit <= self._zeros < max(limit, rules.MIN_ZERO_UPDATES) + self._read_every:
                self._report(
                    rules.stuck_at_zero(
                        f"The last {self._zeros:,} updates of {self.names[0]} were at LR 0.", self._plan, []
                    )
                )

    def before_batch(self, plan_now: Callable[[], Plan]) -> None:
        if self._counts_steps:
            self._check_step_count(final=False)
        elif self._habit and self._habit.observe(
            self._positions()[0], self._trainer.current_epoch, self._trainer.global_step
        ):
            self._learn(self._habit, plan_now)
        elif self._habit and self._habit.batches == _IDLE_BATCHES and self._is_never_mentioned():
            self._check_idle()
        if self.outlook and (horizon := self.outlook.horizon_to_watch):
            position = self._positions()[0]
            if position > (1 + rules.WASTED_SHARE) * horizon.position + 1 and horizon.then != "has only warmed up":
                self.outlook.horizon_to_watch = None
                with undisturbed():
                    self._report(rules.overrun(self.outlook.curve, position, horizon))

    def _learn(self, habit: Habit, plan_now: Callable[[], Plan]) -> None:
        if pattern := habit.pattern():
            self._habit, (self._cadence, self._ticks_per_batch) = None, pattern
            self.foresee(plan_now())
        elif habit.is_irregular:
            self._habit = None
            self._report(rules.not_checked("The schedule's length", "the scheduler is stepped at no regular pace"))

    def _planned_steps(self) -> int:
        return shape.scheduler_calls(self._trainer) - self._first_calls

    def _check_step_count(self, final: bool) -> None:
        made, planned = self._positions()[0] - self._first_position, self._planned_steps()
        if made == planned or self._off_plan:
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
        self._off_plan = True
        message = (
            f"{type(self.schedulers[0]).__name__} has been stepped {made:,} times where the plan says {planned:,}."
        )
        self._report(Finding(code, "warning", message, fix, {"causes": [], "speed": made / planned}))

    def after_epoch(self) -> None:
        """Call it once the next epoch has begun. Some users step a scheduler only every few epochs."""
        if self._habit and self._plan:
            epochs = self._trainer.current_epoch - self._plan.epoch
            half_the_run = max(2, ((self._plan.max_epochs or 20) - self._plan.epoch) / 2)
            if epochs >= half_the_run or self._configs[0].interval == "step":
                self._check_idle()

    def _is_never_mentioned(self) -> bool:
        return not any("sched" in name.lower() for name in names_in_hooks(self._trainer))

    def _check_idle(self) -> None:
        if self._habit and self._habit.never_moved and len(self._lrs_seen) == 1:
            message = (
                f"{type(self.schedulers[0]).__name__} has not been stepped in {self._habit.batches:,} batches, so the "
                f"LR has stayed at {self.live[0]:.3g}. Under manual optimization Lightning steps no scheduler."
            )
            fix = "Call self.lr_schedulers().step() after the optimizer's step, or at the end of each epoch."
            self._report(Finding("lr-not-stepped", "warning", message, fix, {"causes": []}))

    def finish(self, whole_epochs: int) -> None:
        self._judge_points()
        if self._counts_steps:
            self._check_step_count(final=True)
        elif self._habit and not self._trainer.fast_dev_run:  # type: ignore[attr-defined]
            self._habit.observe(self._positions()[0], self._trainer.current_epoch, self._trainer.global_step)
            self._habit.batches -= 1
            if self._habit.never_moved and (whole_epochs or self._configs[0].interval == "step"):
                self._check_idle()
            else:
                self._report(
                    rules.not_checked("The schedule's length", "the run ended before it showed the scheduler's pace")
                )
