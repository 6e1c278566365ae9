"""Predicts one optimizer's LRs, and compares them with the real ("live") ones at each update.

The prediction is a replay: a copy of the scheduler is run ahead over the plan, which is what is left of the run. A
position is a count of scheduler steps, the cadence is how often they are made, and ``expect`` is the user's intended
schedule. ``is_preflight`` is true under ``check-lr``, which stops the script before it really trains. A finding is
``serious`` if it is more than a note. ``count.is_wrong`` says that the scheduler's steps have left the plan.
"""

import weakref
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from lightning_steptime.base.device import Device
from lightning_steptime.findings import Finding
from lightning_steptime.lightning import run_length
from lightning_steptime.lightning.lr_check import comparison
from lightning_steptime.lightning.lr_check.expect import EXPECT_TOLERANCE, ExpectCheck
from lightning_steptime.lightning.lr_check.hooks import HookEffects
from lightning_steptime.lightning.lr_check.plateau import PlateauCheck
from lightning_steptime.lightning.lr_check.step_count import StepCount, configs_of
from lightning_steptime.lightning.namespaces import Trainer
from lightning_steptime.measure.used_lrs import group_names
from lightning_steptime.record.buckets import LR_EXPECTED
from lightning_steptime.schedule.plan.counts import Cadence, Plan
from lightning_steptime.schedule.predict import length, level
from lightning_steptime.schedule.predict.groups import unscheduled_group
from lightning_steptime.schedule.predict.lr_tables import LRTable, next_steps
from lightning_steptime.schedule.predict.notices import JUDGED_IN_THE_RUN, USE_EXPECT, changed_by_hook, not_checked
from lightning_steptime.schedule.predict.prediction import PlannedRun, Prediction, predict
from lightning_steptime.schedule.replay.errors import NotReplayable, reads_progress
from lightning_steptime.schedule.replay.replayer import Replayer
from lightning_steptime.schedule.replay.schedulers import (
    LRs,
    is_timm,
    lrs_of,
    plateau_in,
    position_of,
    state_of,
    uses_torch_step,
)

_DEVICE_LR_EVERY = 20  # updates between two comparisons of an LR that is on a GPU, since each needs an event
# These findings are about how the schedule is carried out, so they do not make the schedule itself wrong.
_SHOWN_BY_THE_CURVE = ("lr-mismatch", "lr-extra-steps", "lr-plateau")


class OptimizerCheck:
    """Checks one optimizer for as long as it keeps its schedulers and parameter groups."""

    def __init__(
        self,
        trainer: Trainer,
        optimizer: Any,
        updates: int,
        replayer: Replayer,
        report: Callable[[Finding], bool],
        expect: ExpectCheck | None,
        hook_effects: Callable[[], HookEffects],
    ) -> None:
        self._hook_effects = hook_effects
        """Tries the user's hooks in a child process, so call it only where the answer changes a finding."""
        self.takes_turns = False
        """Whether one of the run's optimizers has been left out for a time."""
        self._trainer = trainer
        self._replayer = replayer
        self._add = report
        self.expect = expect
        self.optimizer = optimizer
        self.names = group_names(optimizer, trainer.optimizers)
        self.expected_keys = [LR_EXPECTED + name for name in self.names]
        configs = configs_of(trainer, optimizer)
        self.schedulers = [config.scheduler for config in configs]
        # A reference cycle would keep a replaced optimizer alive until Python's garbage collector runs.
        self.count = StepCount(trainer, configs, updates, partial(OptimizerCheck._report, weakref.proxy(self)))
        self.plateaus = [
            PlateauCheck(trainer, c, report, replayer.is_preflight) for c in configs if plateau_in(c.scheduler)
        ]
        self.live: LRs = ()
        self.expected: LRs = ()
        self.prediction: Prediction | None = None
        self.pending_mismatch: Finding | None = None  # with `expect`; it is held back until the first update
        self.replacement_notice = ""
        """A sentence saying that the scheduler was replaced, which the next serious finding begins with."""
        self._scheduler_state = state_of(self.schedulers[0]) if self.schedulers else {}
        self._quick_table: LRTable | None = None
        """The replayed LRs, for as long as an update that equals its entry needs no other work."""
        self._plan: Plan | None = None
        self._source: comparison.ReplayedLRs | comparison.ReportedLRs | None = None  # of the expected LRs
        self._can_replay = len(configs) == 1 and not self.plateaus
        self._follows_a_metric = any(config.reduce_on_plateau for config in configs)
        self._has_begun = False
        self._has_diverged = False  # whether the live LRs have left the schedule
        self._is_wrong = False  # whether the schedule itself has a serious finding
        self._position = 0
        self._author = ""  # the hook that has last changed an LR
        self._zeros = 0  # updates in a row at LR 0
        self._copy: tuple[int, LRs, list[Any], Any] | None = None
        """LRs on their way from a GPU: the update, the expected LRs, the copies, and the event that follows those."""
        lr = optimizer.param_groups[0].get("lr")
        self._tolerance = 1e-9 if isinstance(lr, float) else 1e-3
        self._read_every = _DEVICE_LR_EVERY if getattr(lr, "is_cuda", False) else 1

    def is_current(self) -> bool:
        """Tell whether the optimizer still has the schedulers and parameter groups that this check was made for."""
        if len(self.optimizer.param_groups) != len(self.names):
            return False
        configs = self._trainer.lr_scheduler_configs
        has_only_scheduler = (
            len(configs) == 1 and len(self.schedulers) == 1 and configs[0].scheduler is self.schedulers[0]
        )
        if has_only_scheduler and self._scheduler_state.get("optimizer") is self.optimizer:
            return True
        in_use = [id(config.scheduler) for config in configs_of(self._trainer, self.optimizer)]
        return in_use == [id(scheduler) for scheduler in self.schedulers]

    def predict(self, plan: Plan, is_resumed: bool = False) -> None:
        """Replay the schedule over the plan and report its problems. Call it first, and whenever the plan changes."""
        self._plan = plan
        self._quick_table = None
        self._is_wrong = False
        if not self.schedulers:
            return
        # SWA's own schedule has no end to get wrong.
        is_judged = not self._trainer.fast_dev_run and not plan.is_in_swa
        try:
            if not self._has_begun:
                self._examine(plan)
            stepped = self.count.as_stepped(plan) if is_judged else None  # a plan and a cadence, if that is known
            if self._can_replay and stepped:
                self._predict(*stepped, is_resumed)
            elif self._can_replay and not self._has_begun:
                self._use(self._replayer.run(self.schedulers, partial(next_steps, self.count.position())))
        except NotReplayable as reason:
            self._give_up(reason)
        if not self._has_begun:
            self._begin(all(self._keeps_count(scheduler) for scheduler in self.schedulers))
        if is_judged and (stepped := self.count.as_stepped(plan)):
            for plateau in self.plateaus:
                plateau.predict(*stepped)

    def _examine(self, plan: Plan) -> None:
        """Report problems of the set-up itself, and raise ``NotReplayable`` where no replay need be tried."""
        if len(self.plateaus) == len(self.schedulers):
            return
        if self.plateaus or self._follows_a_metric:
            raise NotReplayable("the LR also follows a metric, which cannot be known in advance")
        try:
            self.count.try_users_hook(plan)
        except NotReplayable:
            self._begin(has_counter=False)
            raise
        if finding := unscheduled_group(self._replayer, self.schedulers, self.names):
            self._report(finding)
            self._can_replay = False
        elif len(self.schedulers) > 1:
            self._trust_last_lrs()
            if not self._is_covered_by_expect():
                reason = "several schedulers share one optimizer"
                fix = USE_EXPECT if self.optimizer is self._trainer.optimizers[0] else ""
                self._report(not_checked("The schedule's length", reason, fix))

    def _keeps_count(self, scheduler: Any) -> bool:
        """Tell whether the scheduler's ``last_epoch`` counts its steps, as far as can be told without a replay."""
        return position_of(scheduler) is not None and uses_torch_step(scheduler)

    def _begin(self, has_counter: bool) -> None:
        self._has_begun = True
        self.count.begin(has_counter)
        self._position = self.count.position()

    def _use(self, table: LRTable) -> None:
        """Compare the updates with this replayed table from now on, or raise ``NotReplayable``."""
        if not self._has_begun:
            self._begin(table.counts_its_steps)
        if not (self.count.automatic or table.counts_its_steps or is_timm(self.schedulers[0])):
            raise NotReplayable("it does not say how often it has been stepped")
        self._source = comparison.ReplayedLRs(self.schedulers[0], table, self._replayer)

    def _predict(self, plan: Plan, cadence: Cadence, is_resumed: bool) -> None:
        planned = PlannedRun(plan, cadence, self.count.position(), is_resumed)
        prediction = predict(self._replayer, self.schedulers[0], planned)
        # A schedule cannot be predicted if it reads an attribute that is unset now, and that a hook fills in later.
        if prediction.unset_read and (filled := prediction.unset_read & self._hook_effects().filled_attributes):
            raise reads_progress(min(filled))
        self.prediction = prediction
        self._use(prediction.table)
        findings = prediction.findings
        if self.expect and self.count.automatic and all(finding.severity != "error" for finding in findings):
            mismatch = self.expect.compare_predicted(prediction.points[: prediction.points_before_swa], plan)
            if mismatch and self.may_be_set_by_hand():  # only the live LRs can be compared
                self.expect.curve = ()
            elif mismatch and mismatch.serious and self._differs_from_the_start(plan):
                self.pending_mismatch = mismatch
                findings = []
            elif mismatch and (mismatch.serious or not findings):
                findings = [mismatch]
        if any(finding.code == "lr-shape" for finding in findings) and self._is_set_by_hand():
            findings = [finding for finding in findings if finding.code != "lr-shape"]  # hooks change the curve
        ends_early = next((finding for finding in findings if finding.code == "lr-ends-early"), None)
        is_stepped_repeatedly = cadence.times > 1  # several `step()` calls in a row
        if ends_early and not is_stepped_repeatedly:
            others = [finding for finding in findings if finding is not ends_early]
            if self._may_rest(ends_early, plan, cadence):
                findings = others
                prediction.end_to_watch = prediction.end  # `before_batch` reports it if the run does go past it
                if self._replayer.is_preflight:
                    reason = "it is too short unless the scheduler is stepped in some epochs only"
                    findings.append(not_checked("The schedule's length", reason, JUDGED_IN_THE_RUN))
            elif ends_early.serious and self._hook_effects().replaces_schedulers:
                findings = [length.holds_only_if(ends_early, "your hooks do not replace the scheduler before"), *others]
                prediction.end_to_watch = prediction.end
        for finding in findings:
            if is_stepped_repeatedly and finding.code == "lr-ends-early" and finding.serious:
                message = f"The scheduler is stepped {cadence.times} times in a row. {finding.message}"
                finding = replace(finding, code="lr-extra-steps", message=message, fix="Step it once in each place.")
                self._is_wrong = True
            if finding.serious and self.replacement_notice:
                finding = replace(finding, message=f"{self.replacement_notice} {finding.message}")
                self.replacement_notice = ""
            self._report(finding)

    def _differs_from_the_start(self, plan: Plan) -> bool:
        """Tell whether even the first LR is not the expected one. The training step may then still put it right."""
        awaits_first_update = not (self._replayer.is_preflight or self.live)
        return awaits_first_update and not self._has_expected_lr(plan.updates_done)

    def _has_expected_lr(self, update: int) -> bool:
        expected = self.expect.at(update) if self.expect else None
        return expected is not None and comparison.agree(lrs_of(self.optimizer)[:1], (expected,), EXPECT_TOLERANCE)

    def before_first_update(self) -> None:
        """Report the pending mismatch with ``expect``, unless the training step has just set the expected LR."""
        if self.pending_mismatch and not self._has_expected_lr(self.count.updates):
            self._report(self.pending_mismatch)
        self.pending_mismatch = None

    def _is_set_by_hand(self) -> bool:
        return run_length.warms_up_by_hand(self._trainer) or bool(self._hook_effects().lr_setters)

    def may_be_set_by_hand(self) -> bool:
        return run_length.warms_up_by_hand(self._trainer) or self._hook_effects().may_set_lr

    def _is_covered_by_expect(self) -> bool:
        """Tell whether each update will be compared with ``expect``, which ``check-lr`` cannot do."""
        return self.expect is not None and not self._replayer.is_preflight

    def _may_rest(self, ends_early: Finding, plan: Plan, cadence: Cadence) -> bool:
        """Tell whether a short schedule may be stepped in some epochs only, as when two optimizers take turns."""
        if self.count.automatic or self._trainer.max_epochs == 1:
            return False
        if self.takes_turns:
            return True
        if cadence.interval == "epoch":
            return self._hook_effects().reads_epoch
        steps_an_epoch = replace(plan.from_the_start(), max_epochs=1).scheduler_steps(cadence)
        fills_whole_epochs = steps_an_epoch and (ends_early.schedule_steps or 1) % steps_an_epoch == 0
        return bool(fills_whole_epochs and not ends_early.causes)

    def _give_up(self, reason: NotReplayable) -> None:
        """Stop replaying, fall back on the LRs that the schedulers report, and tell the user why."""
        self._can_replay = False
        self._source = None
        if not self._follows_a_metric:
            self._trust_last_lrs()
        if not self._is_covered_by_expect():
            can_use_expect = self.optimizer is self._trainer.optimizers[0] and not self._follows_a_metric
            fix = USE_EXPECT if can_use_expect else ""
            name = type(next(s for s in self.schedulers if not plateau_in(s))).__name__
            self._report(not_checked(f"The curve of {name}", str(reason), fix))

    def _trust_last_lrs(self) -> None:
        if all(map(self._keeps_count, self.schedulers)):
            self._source = comparison.ReportedLRs(self.schedulers)

    def _report(self, finding: Finding) -> None:
        is_kept = self._add(finding)
        if is_kept and finding.serious and finding.code not in _SHOWN_BY_THE_CURVE:
            self._is_wrong = True

    def before_batch(self, plan_now: Callable[[], Plan]) -> None:
        """Check the scheduler's step count, and whether a run without a set end has outlived its schedule."""
        self._notice_reset()
        has_found_cadence = self.count.before_batch()
        if has_found_cadence:
            self.predict(plan_now())
        # `end.then` says what the LR does after the end. A mere warm-up is meant to end before the run does.
        if self.prediction and (end := self.prediction.end_to_watch) and end.then != "has only warmed up":
            position = self.count.position()
            is_far_past_end = position > (1 + length.WASTED_SHARE) * end.position + 1
            if is_far_past_end and self.live:
                self.prediction.end_to_watch = None
                self._report(length.outlived(end, position, self.live[0]))

    def after_change_by_hook(self, author: str, group: int, before: float, after: float) -> None:
        """Note a change that no scheduler has made. It becomes a warning if an update then leaves the schedule."""
        if not self._author:
            self._add(changed_by_hook(self.names[group], self.count.updates, before, after, author))
        self._author = author

    def _notice_reset(self) -> int:
        """Return the scheduler's position, and report it if that has gone backwards."""
        before = self._position
        position = self.count.position()
        self._position = position
        if position < before and self.count.has_counter and not self.count.is_wrong:
            self.count.is_wrong = True
            self._has_diverged = True
            if uses_torch_step(self.schedulers[0]):
                self._report(comparison.was_reset(self.schedulers[0], before, position, self.count.updates))
            else:
                self._report(not_checked(f"The live LR of {self.names[0]}", "its scheduler's count started again"))
            self._source = None
            self.expected = ()
        return position

    def after_update(self, used: list[Any]) -> bool:
        """Count an update and compare the LRs that it used. Return False, uncounted, if this check is out of date."""
        count = self.count
        table = self._quick_table
        position = self._scheduler_state.get("last_epoch")
        if table is None or type(position) is not int:
            return self._check_update_in_full(used)
        if position < self._position or self._is_wrong or count.is_wrong:
            return self._check_update_in_full(used)
        live = tuple(used)
        if live != table.at(position) or not live[0]:  # updates at LR 0 have to be counted
            return self._check_update_in_full(used)
        if live != self.live:
            count.constant_lr = None
        self.live = live
        self.expected = live
        self._position = position
        self._zeros = 0
        count.updates += 1
        return True

    def _check_update_in_full(self, used: list[Any]) -> bool:
        """Do the work of ``after_update`` for an update that may show a problem, or that has no replayed LRs."""
        count = self.count
        if len(used) != len(self.names):
            return False
        is_read = count.updates % self._read_every == 0 and used[0] is not None
        is_on_gpu = self._read_every > 1
        live = tuple(float(lr or 0) for lr in used) if is_read and not is_on_gpu else ()
        if self.expect:
            lr = self.expect.at(count.updates)
            self.expected = () if lr is None else (lr,)
            if live and self._plan and not count.is_wrong:
                self.expect.compare_live(count.updates, live[0], self._plan)
        elif self._source and not self._compare(live):
            return False
        if is_read and is_on_gpu:
            live = self._compare_earlier_copy(used)
        if live:
            if live != self.live:
                count.constant_lr = None if self.live else live[0]
                self.live = live
            self._zeros = 0 if any(live) else self._zeros + self._read_every
            if self._zeros >= level.MIN_ZERO_UPDATES:
                self._check_zeros()
        count.updates += 1
        self._quick_table = self._table_for_quick_checks()
        return True

    def _compare_earlier_copy(self, copies: list[Any]) -> LRs:
        """Keep these LRs, which are still on their way from the GPU. Compare and return the ones kept before."""
        device = Device(self._trainer.strategy.root_device)
        if device.is_capturing():
            return ()
        if self._copy is None:
            self._copy = (self.count.updates, self.expected, copies, device.recorded_event())
            return ()
        earlier_update, earlier_expected, earlier_copies, event = self._copy
        if not event.query():  # the GPU has not finished the earlier copies
            self.live = ()
            return ()
        self._copy = (self.count.updates, self.expected, copies, device.recorded_event())
        live = self._compare_copy(earlier_update, earlier_expected, earlier_copies)
        # The ranks compare their LRs, so one from an older update than usual must not be given out.
        return live if earlier_update == self.count.updates - self._read_every else ()

    def _compare_copy(self, update: int, expected: LRs, copies: list[Any]) -> LRs:
        live = tuple(map(float, copies))
        if self.count.is_wrong:
            return live
        is_comparable = not (self._is_wrong or self._has_diverged or any(map(is_timm, self.schedulers)))
        if self.expect and self._plan:
            self.expect.compare_live(update, live[0], self._plan)
        elif expected and is_comparable and not comparison.agree(live, expected, self._tolerance):
            self._report_difference(live, expected, update)
        return live

    def _table_for_quick_checks(self) -> LRTable | None:
        """Return the replayed table if every update's LRs are simply its entry at the scheduler's ``last_epoch``."""
        source = self._source
        if not isinstance(source, comparison.ReplayedLRs) or source.is_timm or self.expect:
            return None
        is_comparable = self.live and self._read_every == 1 and source.table.groups == len(self.names)
        return source.table if is_comparable and self._can_replay and self.count.has_counter else None

    def _compare(self, live: LRs) -> bool:
        """Compare the live LRs with the scheduler's. Return False if they differ because this check is out of date."""
        count = self.count
        position = self._notice_reset()
        try:
            expected = self._source.expected(position, live, self._tolerance) if self._source else ()
        except NotReplayable as reason:
            self._give_up(reason)
            expected = ()
        if live and expected and live != expected and not comparison.agree(live, expected, self._tolerance):
            if not self.is_current():
                return False
            if not (self._has_diverged or count.is_wrong):
                self._report_difference(live, expected, count.updates)
        # The logged curve is what the LR should be. Where the schedule is wrong, that is not the schedule itself.
        if self._is_wrong:
            resized = self.prediction and self.prediction.resized  # the same schedule, made to fit the run
            expected = resized.at(count.updates, position) if resized else ()
        elif count.is_wrong:
            expected = self.prediction.table.at(count.planned_position()) if self.prediction else ()
        self.expected = expected if self._can_replay or len(self.schedulers) > 1 else ()
        return True

    def _report_difference(self, live: LRs, expected: LRs, update: int) -> None:
        count = self.count
        scheduler = self.schedulers[-1]
        finding = comparison.explain(
            scheduler, self.optimizer, live, expected, update, self.names, count.automatic, self._author
        )
        if is_timm(scheduler) and finding.code == "lr-mismatch":
            if not count.has_moved:  # until its first step, the LR is whatever it was made with
                return
            if live[0] == count.constant_lr:
                finding = comparison.timm_not_stepped(finding)
        is_meant = finding.code == "lr-mismatch" and run_length.warms_up_by_hand(self._trainer)
        self._report(replace(finding, severity="note") if is_meant else finding)
        self._has_diverged = True

    def _check_zeros(self) -> None:
        """Report a long stretch of updates at LR 0 that neither the prediction nor ``expect`` accounts for."""
        prediction = self.prediction
        plan = self._plan
        was_predicted = prediction and (prediction.is_complete or prediction.findings) and not self._has_diverged
        is_intended = self.expect and self.expected and not any(self.expected)
        if plan is None or was_predicted or is_intended:
            return
        limit = min(1000, length.WASTED_SHARE * plan.updates) if plan.is_known() else 100
        has_just_reached_limit = limit <= self._zeros < max(limit, level.MIN_ZERO_UPDATES) + self._read_every
        if has_just_reached_limit:
            message = f"The last {self._zeros:,} updates of {self.names[0]} were at LR 0."
            self._report(level.stuck_at_zero(message, plan))

    @property
    def follows_prediction(self) -> bool:
        """Whether the whole run was replayed and judged, and every LR so far has been the replayed one."""
        return self.prediction is not None and self.prediction.is_complete and not self._has_diverged

    def finish(self, whole_epochs: int) -> None:
        if self.expect and self._plan:
            self.expect.conclude(self._plan)
        self.count.finish(whole_epochs)
        for plateau in self.plateaus:
            plateau.finish()
