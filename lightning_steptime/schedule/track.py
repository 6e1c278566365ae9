"""One optimizer's LRs through a live fit: foreseen, and then held against each update."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from lightning_steptime.findings import Finding
from lightning_steptime.schedule import expectation, rules
from lightning_steptime.schedule.expectation import Expect
from lightning_steptime.schedule.follower import Follower
from lightning_steptime.schedule.groups import unscheduled_group
from lightning_steptime.schedule.isolation import undisturbed
from lightning_steptime.schedule.outlook import Outlook, look_ahead
from lightning_steptime.schedule.pace import Pace, configs_of
from lightning_steptime.schedule.plan import Plan
from lightning_steptime.schedule.replay import LRs, NotReplayable
from lightning_steptime.trainer import shape
from lightning_steptime.trainer.namespaces import Trainer
from lightning_steptime.trainer.updates import group_names

_DEVICE_LR_EVERY = 20  # reading an LR that lives on a GPU waits for it
_POINTS_FOR_A_SPEED = 24


class Track:
    def __init__(
        self, trainer: Trainer, optimizer: Any, updates: int, report: Callable[[Finding], None], expect: Expect | None
    ) -> None:
        self._trainer, self._report, self._expect = trainer, report, expect
        self.optimizer, self.names = optimizer, group_names(optimizer, trainer.optimizers)
        self.pace = Pace(trainer, optimizer, updates, report)
        self.live: LRs = ()
        self.expected: LRs = ()
        self.outlook: Outlook | None = None
        self._plan: Plan | None = None
        self._follower: Follower | None = None
        self._has_parted = False
        self._zeros = 0
        self._points: list[tuple[int, float]] = []
        lr = optimizer.param_groups[0].get("lr")
        self._tolerance = 1e-9 if isinstance(lr, float) else 1e-3
        self._read_every = _DEVICE_LR_EVERY if getattr(lr, "is_cuda", False) else 1
        try:
            if self.pace.schedulers:
                self._prepare(self.pace.schedulers)
        except NotReplayable as reason:
            self._give_up(reason)

    def _prepare(self, schedulers: list[Any]) -> None:
        self.pace.examine()
        if finding := unscheduled_group(schedulers, self.names):
            self._report(finding)
            return
        self._follower = Follower(schedulers, self.pace.positions(), self.pace.may_draw)
        if len(schedulers) > 1:
            self._report(rules.not_checked("The schedule's length", "several schedulers share one optimizer"))

    def _give_up(self, reason: NotReplayable) -> None:
        self._follower, self.expected = None, ()
        if not self._expect:
            self._report(rules.not_checked(f"The curve of {type(self.pace.schedulers[0]).__name__}", str(reason)))

    def is_current(self) -> bool:
        """False once a callback has swapped the scheduler or added a parameter group."""
        schedulers = [config.scheduler for config in configs_of(self._trainer, self.optimizer)]
        return schedulers == self.pace.schedulers and len(self.optimizer.param_groups) == len(self.names)

    def foresee(self, plan: Plan, restored_lr: float | None = None) -> None:
        self._plan, pace, cadence = plan, self.pace, self.pace.cadence
        if not self._follower or len(pace.schedulers) > 1 or cadence is None or self._trainer.fast_dev_run:
            return
        if not pace.automatic:
            plan, cadence = pace.by_hand(plan, cadence)
        try:
            with undisturbed(self.pace.may_draw):
                self.outlook = look_ahead(
                    pace.schedulers[0],
                    pace.positions()[0],
                    plan,
                    cadence,
                    expect=self._expect if pace.automatic else None,
                    restored_lr=restored_lr,
                    last_window_unsure=not pace.automatic and plan.accumulation[0][1] > 1,
                )
        except NotReplayable as reason:
            self._give_up(reason)
            return
        if finding := self.outlook.finding:
            if cadence.times > 1 and finding.code == "lr-ends-early" and finding.serious:
                message = f"The scheduler is stepped {cadence.times} times in a row. {finding.message}"
                finding = replace(finding, code="lr-extra-steps", message=message)
            self._report(finding)

    def before_batch(self, plan_now: Callable[[], Plan]) -> None:
        if self.pace.before_batch():
            self.foresee(plan_now())
        if self.outlook and (horizon := self.outlook.horizon_to_watch):
            position = self.pace.positions()[0]
            if position > (1 + rules.WASTED_SHARE) * horizon.position + 1 and horizon.then != "has only warmed up":
                self.outlook.horizon_to_watch = None
                with undisturbed(self.pace.may_draw):
                    self._report(rules.overrun(self.outlook.curve, position, horizon))

    def after_update(self) -> None:
        pace, groups = self.pace, self.optimizer.param_groups
        # An optimizer such as Adafactor may work out its own LR, and show None.
        if not pace.updates % self._read_every and groups[0].get("lr") is not None:
            live = tuple([float(group.get("lr") or 0) for group in groups])
            if live != self.live:
                pace.constant_lr, self.live = None if self.live else live[0], live
            if self._expect:
                self._hold_against_expect(self._expect, live[0])
            elif self._follower:
                try:
                    self._follow(self._follower, live)
                except NotReplayable as reason:
                    self._give_up(reason)
            self._zeros = 0 if any(live) else self._zeros + self._read_every
            if self._zeros >= rules.MIN_ZERO_UPDATES:
                self._check_zeros()
        else:
            self.expected = ()
        pace.updates += 1

    def finish(self, whole_epochs: int) -> None:
        self._judge_points()
        self.pace.finish(whole_epochs)

    def _follow(self, follower: Follower, live: LRs) -> None:
        pace = self.pace
        if not follower.check(live, pace.positions(), self._tolerance) and not (self._has_parted or pace.is_off):
            finding = follower.explain(live, pace.updates, self.names, pace.automatic)
            is_meant = finding.code == "lr-mismatch" and shape.warms_up_by_hand(self._trainer)
            self._report(replace(finding, severity="note") if is_meant else finding)
            self._has_parted = True
        self.expected = follower.lrs
        if pace.is_off and self.outlook and (position := pace.planned_position()) is not None:
            with undisturbed(self.pace.may_draw):
                self.expected = self.outlook.curve.at(position) or ()

    def _hold_against_expect(self, expect: Expect, lr: float) -> None:
        self.expected = (float(expect(self.pace.updates)),)
        agrees = math.isclose(lr, self.expected[0], rel_tol=expectation.TOLERANCE, abs_tol=1e-12)
        if not (self._has_parted or self.pace.is_off) and (self._points or not agrees):
            self._points.append((self.pace.updates, lr))
            if len(self._points) >= _POINTS_FOR_A_SPEED:
                self._judge_points()

    def _judge_points(self) -> None:
        if self._points and self._expect and self._plan:
            updates, lrs = zip(*self._points, strict=True)
            self._points = []
            if finding := expectation.mismatch(self._expect, updates, lrs, self._plan, "used"):
                self._has_parted = finding.serious
                self._report(finding)

    def _check_zeros(self) -> None:
        foreseen = self.outlook and (self.outlook.is_complete or self.outlook.finding) and not self._has_parted
        if self._plan and not foreseen and self.expected != self.live:
            limit = min(1000, rules.WASTED_SHARE * self._plan.updates) if self._plan.is_known() else 100
            if limit <= self._zeros < max(limit, rules.MIN_ZERO_UPDATES) + self._read_every:
                message = f"The last {self._zeros:,} updates of {self.names[0]} were at LR 0."
                self._report(rules.stuck_at_zero(message, self._plan, []))
