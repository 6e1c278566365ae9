"""Checks one optimizer's LR schedule: in advance, and then against the LRs that each update really uses.

In advance, a copy of the scheduler is run ahead ("replayed") over the plan, which is the batches and epochs that are
left of the run. That shows, for example, that a cosine made for 1,000 steps ends early in a run of 8,000.

A replay cannot see what the user's code does to the LR during training. So each update's real ("live") LRs are compared
with expected ones. If the replay gives 1e-3 and the update is made at 1e-4, something has overwritten the LR.
The expected LRs come from the first of these sources that is available:

1. ``expect``, a function that the user may give for the intended LR of each update. Only the first optimizer has one.
2. The replay's table of LRs by position. A scheduler's position is how often it has been stepped.
3. The LRs that the schedulers themselves say they last set, if no replay is possible.

The expected LRs are also offered for logging, and a long stretch of updates at LR 0 is reported. This file decides what
is checked when. The judging is in ``schedule/predict``, and in the helpers ``StepCount`` (is the scheduler stepped as
often as planned?), ``ExpectCheck`` and ``PlateauCheck`` (for ``ReduceLROnPlateau``).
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

_DEVICE_LR_EVERY = 20  # updates between two comparisons of an LR that is on a GPU, since each needs a CUDA event
_FLOAT_TOLERANCE = 1e-9  # relative, for an LR that is a Python float
_TENSOR_TOLERANCE = 1e-3  # for any other LR, such as a tensor, which may have less precision
# Updates in a row at LR 0 are reported when they reach `WASTED_SHARE` (a tenth) of the run, but no later than this.
_MAX_ZERO_UPDATES = 1000
_ZERO_UPDATES_IN_UNKNOWN_RUN = 100  # the limit if the run's length is unknown
# These findings are about how the schedule is carried out, so they do not make the schedule itself wrong.
_NOT_FAULTS_OF_THE_SCHEDULE = ("lr-mismatch", "lr-extra-steps", "lr-plateau")


class OptimizerCheck:
    """The LR check of one optimizer, for as long as it keeps its schedulers and parameter groups.

    ``CheckedFit`` calls ``predict``, then ``before_batch`` and ``after_update`` during training, and ``finish`` at the
    end. It calls ``predict`` again if the plan changes, and makes a new check once ``is_current`` is False.

    Three things can go wrong. Each has a flag, which decides what is still compared and which LRs are logged:

    - ``_schedule_is_faulty``: the schedule as written has a finding above a note. For example, it ends too early.
    - ``count.is_wrong``: the scheduler was stepped too often or too seldom, or was reset.
    - ``_lrs_left_schedule``: an update used other LRs than the scheduler's, or the scheduler was reset.

    The ``check-lr`` command uses this class too, but stops the script before it really trains. There,
    ``replayer.is_preflight`` is true, and no judgement can be left to the live updates.
    """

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
        """Returns what the user's hooks do to the LR and the schedulers, by trying them in a child process.

        That is slow, so call it only where the answer changes a finding.
        """
        self.takes_turns = False
        """Set by the caller: whether one of the run's optimizers has gone without updates while another had some."""
        self._trainer = trainer
        self._replayer = replayer
        self._add_finding = report  # returns False if the user ignores the finding's code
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
        self.live: LRs = ()  # the LRs of the latest update that was read, by parameter group
        self.expected: LRs = ()  # what the latest update's LRs should have been, for logging; empty if unknown
        self.prediction: Prediction | None = None
        self.pending_mismatch: Finding | None = None  # a mismatch with `expect`, kept for `before_first_update`
        self.replacement_notice = ""
        """Set by the caller: a sentence on the scheduler's replacement, which begins the next serious finding."""
        self._scheduler_state = state_of(self.schedulers[0]) if self.schedulers else {}
        """The first scheduler's own ``__dict__``, which stays up to date and can be read without running its code."""
        self._quick_table: LRTable | None = None
        """The replayed LRs for the fast path of ``after_update``, or None while updates need the full check."""
        self._plan: Plan | None = None
        self._expected_source: comparison.ReplayedLRs | comparison.ReportedLRs | None = None
        """Source 2 or 3 of the expected LRs, or None if there is neither."""
        # A replay needs a single scheduler that follows no metric. This also turns False once a replay has failed.
        self._can_replay = len(configs) == 1 and not self.plateaus
        self._follows_a_metric = any(config.reduce_on_plateau for config in configs)
        self._is_counting = False  # False until the first `predict` has called `count.begin`
        self._lrs_left_schedule = False
        self._schedule_is_faulty = False
        self._position = 0  # the scheduler's position when it was last read
        self._author = ""  # the user's hook that last changed an LR, as "Class.method"
        self._updates_at_zero = 0  # in a row
        self._pending_gpu_read: tuple[int, LRs, list[Any], Any] | None = None
        """An update's index, its expected LRs, its LRs being copied from the GPU, and the event after those copies."""
        lr = optimizer.param_groups[0].get("lr")
        self._tolerance = _FLOAT_TOLERANCE if isinstance(lr, float) else _TENSOR_TOLERANCE
        self._read_every = _DEVICE_LR_EVERY if getattr(lr, "is_cuda", False) else 1

    def is_current(self) -> bool:
        """Tell whether the optimizer still has the schedulers and parameter groups that this check was made for."""
        if len(self.optimizer.param_groups) != len(self.names):
            return False
        configs = self._trainer.lr_scheduler_configs
        has_only_scheduler = (
            len(configs) == 1 and len(self.schedulers) == 1 and configs[0].scheduler is self.schedulers[0]
        )
        # The usual run, with one scheduler in all, is answered without building any list.
        if has_only_scheduler and self._scheduler_state.get("optimizer") is self.optimizer:
            return True
        in_use = [id(config.scheduler) for config in configs_of(self._trainer, self.optimizer)]
        return in_use == [id(scheduler) for scheduler in self.schedulers]

    def predict(self, plan: Plan, is_resumed: bool = False) -> None:
        """Replay the schedule over the plan and report its problems. Call it first, and whenever the plan changes.

        The first call also checks the set-up, and starts the count of scheduler steps.
        ``NotReplayable`` means that a copy of the scheduler cannot show its future LRs, and carries the reason.
        """
        self._plan = plan
        self._quick_table = None
        self._schedule_is_faulty = False
        if not self.schedulers:
            return
        # A `fast_dev_run` is too short for any schedule. Stochastic weight averaging (SWA) has no end to get wrong.
        is_judged = not self._trainer.fast_dev_run and not plan.is_in_swa
        try:
            if not self._is_counting:
                self._check_set_up(plan)
            # `as_stepped` gives the plan and the cadence, which is how often the scheduler is stepped. Under manual
            # optimization it gives None until the user's steps have been observed. `before_batch` then calls us again.
            stepped = self.count.as_stepped(plan) if is_judged else None
            if self._can_replay and stepped:
                self._replay_and_judge(*stepped, is_resumed)
            elif self._can_replay and not self._is_counting:  # nothing to judge yet, but updates can be compared
                # `next_steps` tabulates the LRs of the coming positions, which needs no plan.
                table = self._replayer.run(self.schedulers, partial(next_steps, self.count.position()))
                self._compare_with_table(table)
        except NotReplayable as reason:
            self._give_up_replay(reason)
        if not self._is_counting:  # no replay has shown whether the scheduler counts its steps
            self._start_counting(all(self._keeps_count(scheduler) for scheduler in self.schedulers))
        if is_judged and (stepped := self.count.as_stepped(plan)):
            for plateau in self.plateaus:
                plateau.predict(*stepped)

    def _check_set_up(self, plan: Plan) -> None:
        """Report problems of the set-up itself, and raise ``NotReplayable`` where no replay need be tried."""
        if len(self.plateaus) == len(self.schedulers):  # there is nothing to replay, and `PlateauCheck` covers them all
            return
        if self.plateaus or self._follows_a_metric:
            raise NotReplayable("the LR also follows a metric, which cannot be known in advance")
        try:
            # If the user overrides `lr_scheduler_step`, this tries the override in a child process.
            self.count.try_users_hook(plan)
        except NotReplayable:  # the user's `lr_scheduler_step` does more than step it, so distrust `last_epoch`
            self._start_counting(has_counter=False)
            raise
        # A parameter group that was added after the scheduler was made may be skipped by it, or make it crash.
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

    def _start_counting(self, has_counter: bool) -> None:
        """Start counting scheduler steps from here. ``has_counter`` says whether ``last_epoch`` counts them."""
        self._is_counting = True
        self.count.begin(has_counter)
        self._position = self.count.position()

    def _compare_with_table(self, table: LRTable) -> None:
        """Compare the updates with this replayed table from now on, or raise ``NotReplayable``."""
        if not self._is_counting:
            self._start_counting(table.counts_its_steps)
        # Looking up an LR needs the scheduler's position. Under automatic optimization, Lightning's calls can stand in
        # for a missing count. A scheduler of the timm library is told its position, which is the epoch or the update.
        # Any other scheduler that the user steps must keep the count itself.
        if not (self.count.automatic or table.counts_its_steps or is_timm(self.schedulers[0])):
            raise NotReplayable("it does not say how often it has been stepped")
        self._expected_source = comparison.ReplayedLRs(self.schedulers[0], table, self._replayer)

    def _replay_and_judge(self, plan: Plan, cadence: Cadence, is_resumed: bool) -> None:
        """Replay the only scheduler over the plan, and report the findings that the user's hooks do not overturn."""
        planned = PlannedRun(plan, cadence, self.count.position(), is_resumed)
        prediction = predict(self._replayer, self.schedulers[0], planned)
        # A schedule cannot be predicted if it reads an attribute that is unset now, and that a hook fills in later,
        # such as a `self.total_steps` that is still None. `reads_progress` makes a `NotReplayable` that names one.
        if prediction.unset_read and (filled := prediction.unset_read & self._hook_effects().filled_attributes):
            raise reads_progress(min(filled))
        self.prediction = prediction
        self._compare_with_table(prediction.table)
        findings = self._findings_given_expect(prediction, plan)
        # An odd shape of the scheduler's curve means nothing if other code changes the LR, and with it the shape.
        if any(finding.code == "lr-shape" for finding in findings) and self._is_set_by_hand():
            findings = [finding for finding in findings if finding.code != "lr-shape"]
        # Several `step()` calls in a row explain an early end. The finding then blames them, and is not deferred.
        is_stepped_repeatedly = cadence.times > 1
        if not is_stepped_repeatedly:
            findings = self._defer_early_end(findings, prediction, plan, cadence)
        for finding in findings:
            if is_stepped_repeatedly and finding.code == "lr-ends-early" and finding.serious:
                message = f"The scheduler is stepped {cadence.times} times in a row. {finding.message}"
                finding = replace(finding, code="lr-extra-steps", message=message, fix="Step it once in each place.")
                self._schedule_is_faulty = True  # the schedule does end early, which `_report` cannot tell by this code
            if finding.serious and self.replacement_notice:
                finding = replace(finding, message=f"{self.replacement_notice} {finding.message}")
                self.replacement_notice = ""
            self._report(finding)

    def _findings_given_expect(self, prediction: Prediction, plan: Plan) -> list[Finding]:
        """Return the prediction's findings, or in their place a mismatch between the predicted LRs and ``expect``.

        ``expect`` states what the user wants, so a serious mismatch replaces the findings that can only guess at that.
        A mismatch that is just a note is given only if there is nothing else. Errors are never replaced.
        """
        findings = prediction.findings
        if self.expect and self.count.automatic and all(finding.severity != "error" for finding in findings):
            mismatch = self.expect.compare_predicted(prediction.points[: prediction.points_before_swa], plan)
            if mismatch and self.may_be_set_by_hand():  # the replay lacks the hooks' changes, so it proves nothing
                self.expect.curve = ()  # as if nothing had been compared; the live updates still will be
            elif mismatch and mismatch.serious and self._differs_from_the_start(plan):
                self.pending_mismatch = mismatch  # `before_first_update` reports or drops it
                return []
            elif mismatch and (mismatch.serious or not findings):
                return [mismatch]
        return findings

    def _defer_early_end(
        self, findings: list[Finding], prediction: Prediction, plan: Plan, cadence: Cadence
    ) -> list[Finding]:
        """Return the findings with "lr-ends-early" dropped or made a note, if the run may never reach that end.

        The end is then kept in ``end_to_watch``, and ``before_batch`` reports it if the run does go past it.
        """
        ends_early = next((finding for finding in findings if finding.code == "lr-ends-early"), None)
        if not ends_early:
            return findings
        others = [finding for finding in findings if finding is not ends_early]
        if self._may_skip_epochs(ends_early, plan, cadence):
            prediction.end_to_watch = prediction.end
            if self._replayer.is_preflight:
                reason = "it is too short unless the scheduler is stepped in some epochs only"
                others.append(not_checked("The schedule's length", reason, JUDGED_IN_THE_RUN))
            return others
        if ends_early.serious and self._hook_effects().replaces_schedulers:
            prediction.end_to_watch = prediction.end
            return [length.holds_only_if(ends_early, "your hooks do not replace the scheduler before"), *others]
        return findings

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
        """Tell whether code other than the scheduler, such as a hook of the user's, is taken to set the LR."""
        return run_length.warms_up_by_hand(self._trainer) or bool(self._hook_effects().lr_setters)

    def may_be_set_by_hand(self) -> bool:
        """Like ``_is_set_by_hand``, but also true if one of the user's hooks could not be tried."""
        return run_length.warms_up_by_hand(self._trainer) or self._hook_effects().may_set_lr

    def _is_covered_by_expect(self) -> bool:
        """Tell whether each update will be compared with ``expect``, which ``check-lr`` cannot do."""
        return self.expect is not None and not self._replayer.is_preflight

    def _may_skip_epochs(self, ends_early: Finding, plan: Plan, cadence: Cadence) -> bool:
        """Tell whether the user may step the scheduler in some epochs only, so that a short schedule is long enough.

        For example, one optimizer trains for the first 3 of 10 epochs with a schedule made for those 3, and another
        optimizer takes over. That needs manual optimization, several epochs, and one of these signs:

        - The optimizers have been seen to take turns.
        - The scheduler is stepped by epoch, and the user's hooks read ``current_epoch``.
        - The scheduler is stepped by batch, and lasts a whole number of epochs. No known mistake, such as a forgotten
          number of ranks, explains its length (``causes`` is empty).
        """
        if self.count.automatic or self._trainer.max_epochs == 1:
            return False
        if self.takes_turns:
            return True
        if cadence.interval == "epoch":
            return self._hook_effects().reads_epoch
        steps_an_epoch = replace(plan.from_the_start(), max_epochs=1).scheduler_steps(cadence)
        fills_whole_epochs = steps_an_epoch and (ends_early.schedule_steps or 1) % steps_an_epoch == 0
        return bool(fills_whole_epochs and not ends_early.causes)

    def _give_up_replay(self, reason: NotReplayable) -> None:
        """Stop replaying, fall back on the LRs that the schedulers report, and tell the user why."""
        self._can_replay = False
        self._expected_source = None
        if not self._follows_a_metric:
            self._trust_last_lrs()
        if not self._is_covered_by_expect():
            can_use_expect = self.optimizer is self._trainer.optimizers[0] and not self._follows_a_metric
            fix = USE_EXPECT if can_use_expect else ""
            name = type(next(s for s in self.schedulers if not plateau_in(s))).__name__
            self._report(not_checked(f"The curve of {name}", str(reason), fix))

    def _trust_last_lrs(self) -> None:
        """Compare the updates with the LRs that the schedulers say they last set, if all of them keep that record."""
        if all(map(self._keeps_count, self.schedulers)):
            self._expected_source = comparison.ReportedLRs(self.schedulers)

    def _report(self, finding: Finding) -> None:
        """Pass a finding on, and note whether it shows the schedule to be faulty. An ignored finding does not."""
        is_kept = self._add_finding(finding)
        if is_kept and finding.serious and finding.code not in _NOT_FAULTS_OF_THE_SCHEDULE:
            self._schedule_is_faulty = True

    def before_batch(self, plan_now: Callable[[], Plan]) -> None:
        """Check the scheduler's step count, and whether the run has outlived a schedule whose end is being watched."""
        self._notice_reset()
        has_found_cadence = self.count.before_batch()
        if has_found_cadence:
            self.predict(plan_now())
        if self.prediction and (end := self.prediction.end_to_watch) and not end.is_only_warm_up:
            position = self.count.position()
            # For a schedule that ends at position 100, this holds from position 112 on.
            is_far_past_end = position > (1 + length.WASTED_SHARE) * end.position + 1
            if is_far_past_end and self.live:
                self.prediction.end_to_watch = None
                self._report(length.outlived(end, position, self.live[0]))

    def after_change_by_hook(self, author: str, group: int, before: float, after: float) -> None:
        """Note a change that no scheduler has made. It becomes a warning if an update then leaves the schedule."""
        if not self._author:
            self._add_finding(changed_by_hook(self.names[group], self.count.updates, before, after, author))
        self._author = author

    def _notice_reset(self) -> int:
        """Return the scheduler's position. If the position has gone backwards, report that and stop comparing."""
        before = self._position
        position = self.count.position()
        self._position = position
        if position < before and self.count.has_counter and not self.count.is_wrong:
            self.count.is_wrong = True
            self._lrs_left_schedule = True
            # torch's `step` only counts upwards, so other code has reset it. A custom `step` may do so by design.
            if uses_torch_step(self.schedulers[0]):
                self._report(comparison.was_reset(self.schedulers[0], before, position, self.count.updates))
            else:
                self._report(not_checked(f"The live LR of {self.names[0]}", "its scheduler's count started again"))
            self._expected_source = None
            self.expected = ()
        return position

    def after_update(self, used: list[Any]) -> bool:
        """Count an update and compare ``used``, its LR in each group. The code here is the fast path for a healthy run.

        The fast path handles only an update whose LRs are exactly the replayed ones. ``_check_update_in_full`` takes
        all others, and decides whether the next update may try the fast path.
        Return False, without counting, if this check is out of date. The caller then repeats the call on a new check.
        """
        count = self.count
        table = self._quick_table
        position = self._scheduler_state.get("last_epoch")
        if table is None or type(position) is not int:
            return self._check_update_in_full(used)
        # A reset must be reported. After a fault, the LRs to log as expected are no longer those of the table.
        if position < self._position or self._schedule_is_faulty or count.is_wrong:
            return self._check_update_in_full(used)
        live = tuple(used)
        if live != table.at(position) or not live[0]:  # updates at LR 0 have to be counted
            return self._check_update_in_full(used)
        if live != self.live:
            count.constant_lr = None  # the LR has moved, so the scheduler cannot be reported as never stepped
        self.live = live
        self.expected = live
        self._position = position
        self._updates_at_zero = 0
        count.updates += 1
        return True

    def _check_update_in_full(self, used: list[Any]) -> bool:
        """Do the work of ``after_update`` for an update that may show a problem, or that has no replayed LRs."""
        count = self.count
        if len(used) != len(self.names):  # a parameter group was added or removed
            return False
        # An entry of `used` is a float, or None if the LR is unknown. For an LR on a GPU it is a CPU tensor whose copy
        # may not have arrived yet. `live` is empty unless the LRs can be used at once.
        is_read = count.updates % self._read_every == 0 and used[0] is not None
        is_on_gpu = self._read_every > 1
        live = tuple(float(lr or 0) for lr in used) if is_read and not is_on_gpu else ()
        # Set `self.expected` from whichever source there is, and compare `live` with it unless `live` is empty.
        if self.expect:
            lr = self.expect.at(count.updates)
            self.expected = () if lr is None else (lr,)
            if live and self._plan and not count.is_wrong:
                self.expect.compare_live(count.updates, live[0], self._plan)
        elif self._expected_source and not self._compare(live):
            return False
        if is_read and is_on_gpu:
            live = self._compare_earlier_copy(used)
        if live:
            if live != self.live:  # the first LR that is read counts as constant, until another comes
                count.constant_lr = None if self.live else live[0]
                self.live = live
            self._updates_at_zero = 0 if any(live) else self._updates_at_zero + self._read_every
            if self._updates_at_zero >= level.MIN_ZERO_UPDATES:
                self._check_zeros()
        count.updates += 1
        self._quick_table = self._table_for_quick_checks()
        return True

    def _compare_earlier_copy(self, copies: list[Any]) -> LRs:
        """Keep these LRs, which are still on their way from the GPU. Compare and return the ones kept before.

        Staying one read behind avoids waiting for the GPU. The result is empty if no earlier copy can be used.
        """
        device = Device(self._trainer.strategy.root_device)
        if device.is_capturing():  # while a CUDA graph is being captured, events must not be queried
            return ()
        if self._pending_gpu_read is None:
            self._pending_gpu_read = (self.count.updates, self.expected, copies, device.recorded_event())
            return ()
        earlier_update, earlier_expected, earlier_copies, event = self._pending_gpu_read
        if not event.query():  # the GPU has not finished the earlier copies
            self.live = ()  # the LRs last read are now too old to be given out
            return ()
        self._pending_gpu_read = (self.count.updates, self.expected, copies, device.recorded_event())
        live = self._compare_copy(earlier_update, earlier_expected, earlier_copies)
        # The ranks compare their LRs, so one from an older update than usual must not be given out.
        return live if earlier_update == self.count.updates - self._read_every else ()

    def _compare_copy(self, update: int, expected: LRs, copies: list[Any]) -> LRs:
        """Compare an earlier update's LRs, which have now arrived from the GPU, and return them as floats."""
        live = tuple(map(float, copies))
        if self.count.is_wrong:
            return live
        # For a faulty schedule, `expected` holds corrected LRs and not the scheduler's. A difference is reported only
        # once. A timm scheduler may be one position off, which `ReplayedLRs` can allow for only if it has live LRs.
        is_comparable = not (self._schedule_is_faulty or self._lrs_left_schedule or any(map(is_timm, self.schedulers)))
        if self.expect and self._plan:
            self.expect.compare_live(update, live[0], self._plan)
        elif expected and is_comparable and not comparison.agree(live, expected, self._tolerance):
            self._report_difference(live, expected, update)
        return live

    def _table_for_quick_checks(self) -> LRTable | None:
        """Return the replayed table if every update's LRs are simply its entry at the scheduler's ``last_epoch``."""
        source = self._expected_source
        if not isinstance(source, comparison.ReplayedLRs) or source.is_timm or self.expect:
            return None
        is_comparable = self.live and self._read_every == 1 and source.table.groups == len(self.names)
        return source.table if is_comparable and self._can_replay and self.count.has_counter else None

    def _compare(self, live: LRs) -> bool:
        """Compare the live LRs with the scheduler's, and set ``expected``. With empty ``live``, only set ``expected``.

        Return False if the LRs differ because this check is out of date, as when the user has replaced the scheduler.
        """
        count = self.count
        position = self._notice_reset()
        try:
            expected = self._expected_source.expected(position, live, self._tolerance) if self._expected_source else ()
        except NotReplayable as reason:
            self._give_up_replay(reason)
            expected = ()
        if live and expected and live != expected and not comparison.agree(live, expected, self._tolerance):
            if not self.is_current():
                return False
            if not (self._lrs_left_schedule or count.is_wrong):  # otherwise the cause has been reported already
                self._report_difference(live, expected, count.updates)
        # `self.expected` is logged as what the LR should be, so a faulty schedule or step count is corrected for.
        if self._schedule_is_faulty:
            resized = self.prediction and self.prediction.resized  # the same schedule, made to fit the run
            expected = resized.at(count.updates, position) if resized else ()
        elif count.is_wrong:  # use the position that the scheduler would have if only Lightning had stepped it
            expected = self.prediction.table.at(count.planned_position()) if self.prediction else ()
        # Nothing is logged for a single scheduler that could not be replayed.
        self.expected = expected if self._can_replay or len(self.schedulers) > 1 else ()
        return True

    def _report_difference(self, live: LRs, expected: LRs, update: int) -> None:
        """Report live LRs that are not the scheduler's. It is only a note if the user seems to warm up by hand."""
        count = self.count
        scheduler = self.schedulers[-1]
        finding = comparison.explain(
            scheduler, self.optimizer, live, expected, update, self.names, count.automatic, self._author
        )
        if is_timm(scheduler) and finding.code == "lr-mismatch":
            if not count.has_moved:  # until a timm scheduler's first step, the LR is whatever it was made with
                return
            if live[0] == count.constant_lr:  # the run has moved on and the LR never has, so nobody steps the scheduler
                finding = comparison.timm_not_stepped(finding)
        # `warms_up_by_hand` is true if the user overrides `optimizer_step`, or has a fine-tuning callback.
        is_meant = finding.code == "lr-mismatch" and run_length.warms_up_by_hand(self._trainer)
        self._report(replace(finding, severity="note") if is_meant else finding)
        self._lrs_left_schedule = True

    def _check_zeros(self) -> None:
        """Report a long stretch of updates at LR 0 that neither the prediction nor ``expect`` accounts for."""
        prediction = self.prediction
        plan = self._plan
        # A prediction that covered the whole run, or that found a fault, has already judged the zeros of the schedule.
        was_predicted = prediction and (prediction.is_complete or prediction.findings) and not self._lrs_left_schedule
        is_intended = self.expect and self.expected and not any(self.expected)
        if plan is None or was_predicted or is_intended:
            return
        limit: float = _ZERO_UPDATES_IN_UNKNOWN_RUN
        if plan.is_known():
            limit = min(_MAX_ZERO_UPDATES, length.WASTED_SHARE * plan.updates)
        # Report a stretch once, at the first call that is at or past the limit. The count rises by `_read_every` at a
        # time, and this method is not called below `MIN_ZERO_UPDATES`, which may be more than the limit.
        has_just_reached_limit = limit <= self._updates_at_zero < max(limit, level.MIN_ZERO_UPDATES) + self._read_every
        if has_just_reached_limit:
            message = f"The last {self._updates_at_zero:,} updates of {self.names[0]} were at LR 0."
            self._report(level.stuck_at_zero(message, plan))

    @property
    def follows_prediction(self) -> bool:
        """Whether the whole run was replayed and judged, and every LR so far has been the replayed one."""
        return self.prediction is not None and self.prediction.is_complete and not self._lrs_left_schedule

    def finish(self, whole_epochs: int) -> None:
        """Have the helpers judge what they have collected, at the end of a fit that completed this many epochs."""
        if self.expect and self._plan:
            self.expect.conclude(self._plan)
        self.count.finish(whole_epochs)
        for plateau in self.plateaus:
            plateau.finish()
