"""Coordinates the LR check of one fit on one rank: does each optimizer's LR schedule fit the run, and is it followed?

The judging is done by an ``OptimizerCheck`` for each optimizer. It predicts the LRs by replaying the schedule, which is
to run a copy of the scheduler ahead. It then compares each real update with the prediction. This file does the rest:

- It works out the ``Plan`` (the batches, epochs and updates that are left) for which the LRs are predicted.
- It keeps the checks up to date. During a fit, optimizers, schedulers and the loader's length can all change.
- It passes each batch and each update on to the checks, and collects their findings.
- It looks for what no single check can see: a checkpoint that undoes the script's settings, a scheduler that was
  replaced or that drives the wrong optimizer, a run without updates, and updates that a gradient scaler skips.
- It logs the expected LRs, so that the user can plot them beside the real ones.
"""

import time
import weakref
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from torch.optim.swa_utils import SWALR

from lightning_steptime.base.guard import Guard
from lightning_steptime.base.patches import Patches, followed_by
from lightning_steptime.findings import Finding
from lightning_steptime.lightning import loops, run_length
from lightning_steptime.lightning.logs import loggers
from lightning_steptime.lightning.lr_check import no_updates
from lightning_steptime.lightning.lr_check.authors import Authors, Change
from lightning_steptime.lightning.lr_check.expect import Expect, ExpectCheck
from lightning_steptime.lightning.lr_check.hooks import HookEffects, try_hooks
from lightning_steptime.lightning.lr_check.optimizer import OptimizerCheck
from lightning_steptime.lightning.lr_check.plateau import PlateauCheck, watch_plateau_steps
from lightning_steptime.lightning.lr_check.progress import watch_replay
from lightning_steptime.lightning.lr_check.step_count import configs_of
from lightning_steptime.lightning.lr_check.used_curves import UsedCurves
from lightning_steptime.lightning.namespaces import Trainer
from lightning_steptime.lightning.updates import update_index, watch_updates
from lightning_steptime.measure.logs.writer import PointWriter
from lightning_steptime.measure.lr_summary import summarized
from lightning_steptime.measure.used_lrs import UsedLRs, optimizer_name
from lightning_steptime.schedule.finding_log import FindingLog
from lightning_steptime.schedule.plan.counts import Plan
from lightning_steptime.schedule.predict import resume
from lightning_steptime.schedule.predict.notices import detached
from lightning_steptime.schedule.replay.replayer import Replayer
from lightning_steptime.schedule.replay.schedulers import drives, lrs_of, optimizer_of
from lightning_steptime.schedule.scaler import ScalerCheck

PART = "the LR check"
"""This code's name for the guard. ``Guard.run(PART, ...)`` warns of an error of ours, and then skips this part."""

REPLAY_SECONDS = 4.0
"""The time allowed for replaying all of the user's schedule code."""
_PREFLIGHT_REPLAY_SECONDS = 20.0  # the same under `check-lr`, where no training is held up
_HOOK_SECONDS = 2.0  # for trying the user's hooks, at most once in a fit
_BATCHES_BETWEEN_COUNTS = 8  # a scheduler's count changes slowly, and checking it in every batch would cost more


class _ConfiguredScheduler(NamedTuple):
    """Identifies a scheduler that ``configure_optimizers`` gave, without keeping it or its optimizer alive."""

    optimizer: Callable[[], Any]  # a weak reference, as is the next
    scheduler: Callable[[], Any]
    name: str  # of the scheduler's class


class CheckedFit:
    """The LR check's state for one call of ``fit``, which passes each event on to the optimizers' checks.

    ``LRScheduleCheck`` calls ``note_configuration`` before a checkpoint is restored, ``start`` as training begins,
    ``before_batch`` and ``after_batch`` around each batch, ``finish`` if training ends normally, and always ``close``.
    Updates arrive through the wrappers that ``start`` installs. The callback announces the findings in ``log``.
    """

    def __init__(
        self, trainer: Trainer, expect: Expect | None, ignore: tuple[str, ...], guard: Guard, is_preflight: bool = False
    ) -> None:
        """``expect`` is the user's function from an update's index to its intended LR, if they gave one.

        ``is_preflight`` is true under the ``check-lr`` command, which stops the script before it really trains.
        """
        self.trainer = trainer
        self._expect = expect
        self._guard = guard
        self._is_preflight = is_preflight
        self.patches = Patches()
        self.log = FindingLog(ignore, expect is not None)
        self.checks: list[OptimizerCheck] = []
        self.used = UsedCurves(trainer, self.add, self.hook_effects)
        """Judges the shape of the LR curves that were really used, which covers LRs that no scheduler predicts."""
        self.plan: Plan | None = None
        """The plan of the run as it stood when training began."""
        self.timer_logs = False
        """Set by the callback: whether a StepTimeCallback logs the expected LRs along with its own metrics."""
        self._log_every = 0  # steps between logged points; 0 if this rank logs none
        self._logs = loggers.TrainerLogs(trainer, guard)
        self._writer = PointWriter(self._logs.loggers, guard, time.perf_counter_ns)
        self.updated_at = -1
        """The logging step (the x at which ``self.log`` logs) of the latest update, or -1 before the first."""
        self.batches_seen: int | None = None
        """The batches of the last whole epoch, which give the plan a length if the loader states no reliable one."""
        self._count_every = 1  # batches between two checks of the schedulers' step counts
        self.no_updates: no_updates.NoUpdatesCheck | None = None
        """The check for a run that never updates. It exists only under manual optimization, until the first update."""
        self._hook_effects: HookEffects | None = None
        self._settings_before_resume: list[resume.ScheduleSettings] = []  # empty unless the fit is resumed
        self._configured_schedulers: list[_ConfiguredScheduler] = []
        self._checked_optimizers: list[int] = []  # the ids of the Trainer's optimizers when the checks were made
        self._updated_in_epoch: set[int] = set()  # the ids of the optimizers that have made an update in this epoch
        self._had_epoch_with_idle_optimizer = False  # idle: without an update, while another optimizer had one
        self._replayers: dict[int | str, Replayer] = defaultdict(self._make_replayer)  # by optimizer index, or "expect"
        self._expect_check: ExpectCheck | None = None
        self._scaler_check: ScalerCheck | None = None
        self._detached: list[Any] = []  # schedulers that drive none of the Trainer's optimizers
        self._in_batch = False
        self._logged = False  # whether the latest update's expected LRs have been logged
        self._watches_plateaus = False  # whether `ReduceLROnPlateau.step` has been wrapped
        self._epoch = 0
        self._epoch_batches = 0  # the batches that are done in this epoch
        self._whole_epochs = 0  # the epochs that have ended during this fit
        self._whole_plan: Plan | None = None  # the latest plan, counted from the run's start, to notice a change
        # Every step reads these, and the Trainer's properties are slow by comparison.
        self._plateaus: list[PlateauCheck] = []  # the checks of all ReduceLROnPlateau schedulers
        self._strategy = trainer.strategy
        self._batch_counts = loops.batch_counts(trainer)
        self._epoch_counts = loops.epoch_counts(trainer)
        self._logging_step = loops.logging_step_reader(trainer)

    def note_configuration(self) -> None:
        """Remember the schedulers and settings that the script made. Call it before a checkpoint is restored."""
        self._configured_schedulers = [
            _ConfiguredScheduler(_weakly(optimizer), _weakly(scheduler), type(scheduler).__name__)
            for optimizer in self._optimizers()
            for scheduler in self._schedulers_of(optimizer)
        ]
        self.used.note_configuration()
        if run_length.is_resumed(self.trainer):
            self._settings_before_resume = self._configurations()

    def _optimizers(self) -> list[Any]:
        """Return the real optimizers: where ``configure_optimizers`` gives None, Lightning makes one without groups."""
        return [optimizer for optimizer in self.trainer.optimizers if optimizer.param_groups]

    def _schedulers_of(self, optimizer: Any) -> list[Any]:
        return [config.scheduler for config in configs_of(self.trainer, optimizer)]

    def _configurations(self) -> list[resume.ScheduleSettings]:
        return [resume.ScheduleSettings.of(each, self._schedulers_of(each)) for each in self._optimizers()]

    def hook_effects(self) -> HookEffects:
        """Return what the user's hooks do to the LR. The first call tries them in a child process."""
        if self._hook_effects is None:
            seconds = _PREFLIGHT_REPLAY_SECONDS if self._is_preflight else _HOOK_SECONDS
            self._hook_effects = try_hooks(self.trainer, self.plan or self.plan_now(), seconds)
        return self._hook_effects

    def start(self) -> None:
        """Predict each optimizer's LRs, and start watching its updates."""
        trainer = self.trainer
        self._epoch = trainer.current_epoch
        # Lightning steps a scheduler by a known rule, so its count of steps can be checked at any time.
        # Under manual optimization the user's code steps it, and only a look in every batch shows by which rule.
        self._count_every = _BATCHES_BETWEEN_COUNTS if trainer.lightning_module.automatic_optimization else 1
        self._log_every = self._logs.interval() if trainer.is_global_zero else 0
        self._report_settings_undone_by_checkpoint()
        if self._expect and self._optimizers():
            self._expect_check = ExpectCheck(self._expect, self._replayers["expect"], self._add_for_first_optimizer)
        if self._optimizers() and not (trainer.lightning_module.automatic_optimization or trainer.fast_dev_run):
            self.no_updates = no_updates.NoUpdatesCheck(trainer, self.add)
        self._renew_checks(is_resumed=bool(self._settings_before_resume))
        self.used.start(is_resumed=bool(self._settings_before_resume))
        self._install_watchers()

    def _report_settings_undone_by_checkpoint(self) -> None:
        """Report each setting that the user has changed in the script, and that the checkpoint has overwritten."""
        restored = self._configurations() if self._settings_before_resume else []
        for optimizer, old, new in zip(self._optimizers(), self._settings_before_resume, restored, strict=False):
            if old.constant_lrs != new.constant_lrs and self.hook_effects().may_set_lr:
                old = replace(old, constant_lrs=())  # a hook may have set the checkpoint's LR, so do not compare it
            if finding := resume.replaced(old, new):
                self.add(finding, optimizer)

    def _install_watchers(self) -> None:
        """Wrap the calls that show updates, new optimizers, hooks that change an LR, and skipped updates."""
        trainer = self.trainer
        guarded = partial(self._guard.run, PART)
        self.used.reader = watch_updates(trainer, self.patches, guarded, self._after_update)
        self.patches.wrap(trainer.strategy, "setup_optimizers", followed_by(guarded, self._forget_dropped_optimizers))
        # `Authors` reads the LRs around each of the user's hooks, to name the hook that overrides a scheduler.
        # With `expect`, the updates are compared with that function and not with the scheduler, whoever sets the LR.
        if trainer.lr_scheduler_configs and not self._expect:
            Authors(trainer, self._after_change, guarded).watch(self.patches)
        if scaler := getattr(trainer.precision_plugin, "scaler", None):
            self._scaler_check = ScalerCheck(scaler, self.patches, self.add, guarded)

    def _after_change(self, change: Change) -> None:
        """Tell an optimizer's check that one of the user's hooks has changed that optimizer's LR."""
        for check in self.checks:
            if check.optimizer is change.optimizer and check.schedulers and check.is_current():
                check.after_change_by_hook(change.author, change.group, change.before, change.after)

    def _add_for_first_optimizer(self, finding: Finding) -> None:
        self.add(finding, next(iter(self._optimizers()), None))

    def _forget_dropped_optimizers(self) -> None:
        """Let go of each optimizer that the Trainer no longer has, since its state may take gigabytes."""
        in_use = [id(optimizer) for optimizer in self.trainer.optimizers]
        for check in self.checks:
            if id(check.optimizer) not in in_use:
                self.used.forget(check.optimizer)
        self.checks = [check for check in self.checks if id(check.optimizer) in in_use]
        self._plateaus = [plateau for check in self.checks for plateau in check.plateaus]
        self._detached = []
        self._checked_optimizers = []  # so that `before_batch` renews the checks

    def close(self) -> None:
        """Let go of the optimizers and schedulers at once. Reference cycles delay freeing this object."""
        for check in self.checks:
            self.used.forget(check.optimizer)
        self.checks = []
        self._plateaus = []
        self._detached = []

    def _make_replayer(self) -> Replayer:
        """Return a replayer with an equal share of the time, so that a schedule that hangs cannot use it all up."""
        shares = len(self._optimizers())
        if self._expect:
            shares += 1
        seconds = _PREFLIGHT_REPLAY_SECONDS if self._is_preflight else REPLAY_SECONDS
        watch = partial(watch_replay, self.trainer)  # notices a schedule that reads the run's progress, as global_step
        return Replayer(seconds / shares, self._is_preflight, watch, [self.trainer, self.trainer.lightning_module])

    def plan_now(self) -> Plan:
        """Return the plan of what is left of the run."""
        # The first plan of a fit that is not resumed begins at batch 0. Any other may begin within an epoch.
        batch = run_length.batches_done_in_epoch(self.trainer) if self.plan or self._settings_before_resume else 0
        return Plan(**run_length.plan_fields(self.trainer, batch, self.batches_seen))

    def _renew_checks(self, is_resumed: bool = False, replace_all: bool = False) -> None:
        """Bring ``checks`` up to date with the Trainer's optimizers, and predict again where needed.

        An optimizer gets a new check if it is new itself, or if its schedulers or parameter groups have changed. A
        check that is kept predicts again only if the plan has changed, as when the loader's length has.
        With ``replace_all``, every optimizer gets a new check.
        """
        self._forget_dropped_optimizers()
        self._checked_optimizers = [id(optimizer) for optimizer in self.trainer.optimizers]
        plan = self.plan_now()
        optimizers = self._optimizers()
        # What is left of the run shrinks with every batch, so plans are compared as counted from the run's start.
        has_plan_changed = self._whole_plan != plan.from_the_start()
        self._whole_plan = plan.from_the_start()
        self.plan = self.plan or plan
        known = {id(check.optimizer): check for check in self.checks}
        self.checks = []
        for index, optimizer in enumerate(optimizers):
            old = known.get(id(optimizer))
            if old is None:
                check = self._make_check(index, optimizer, plan, update_index(self.trainer))
            elif replace_all or not old.is_current():  # not current: its schedulers or parameter groups have changed
                check = self._make_check(index, optimizer, plan, old.count.updates)
            else:
                check = old
            self.checks.append(check)
            if check is not old or has_plan_changed:
                self._predict(check, optimizer, plan, is_resumed)
        self._plateaus = [plateau for check in self.checks for plateau in check.plateaus]
        for config in self.trainer.lr_scheduler_configs:
            if optimizers and not any(drives(config.scheduler, optimizer) for optimizer in optimizers):
                self._detached.append(config.scheduler)

    def _predict(self, check: OptimizerCheck, optimizer: Any, plan: Plan, is_resumed: bool) -> None:
        """Have a check replay its schedule over the plan, and report what that shows."""
        if plan.is_known():  # notes that were made while the run's length was unknown are now out of date
            self.log.withdraw_guesses(optimizer_name(optimizer, self.trainer.optimizers))
        check.predict(plan, is_resumed)
        # A warning or an error from `predict` begins with the notice that the scheduler was replaced, and clears it.
        # So a notice that is still there has not been told yet, and becomes a note of its own.
        if check.replacement_notice:
            self.add(Finding("lr-replaced", "note", check.replacement_notice, "", {"causes": ["swapped"]}), optimizer)
            check.replacement_notice = ""

    def _make_check(self, index: int, optimizer: Any, plan: Plan, updates: int) -> OptimizerCheck:
        """Return a new check for an optimizer that has made this many updates, and notice a replaced scheduler."""
        # `expect` describes the first optimizer, until stochastic weight averaging (SWA) takes over its LR.
        expect = self._expect_check if index == 0 and not plan.is_in_swa else None
        report = partial(self.add, optimizer=optimizer)
        replayer = self._replayers[index]
        check = OptimizerCheck(self.trainer, optimizer, updates, replayer, report, expect, self.hook_effects)
        configured = [each for each in self._configured_schedulers if each.optimizer() is optimizer]
        # SWA puts in its own scheduler, SWALR, on purpose, so that is no replacement to report.
        new = [
            scheduler
            for scheduler in check.schedulers
            if type(scheduler) is not SWALR and not any(scheduler is each.scheduler() for each in configured)
        ]
        if configured and new:
            check.replacement_notice = (
                f"From update {updates:,} on, the scheduler in use, {type(new[0]).__name__}, is not the "
                f"{configured[0].name} that configure_optimizers gave: something replaced it."
            )
        # A plateau scheduler does not keep the metric that it is given, so the user's calls of `step` are wrapped.
        if any(plateau.is_stepped_by_user for plateau in check.plateaus) and not self._watches_plateaus:
            self._watches_plateaus = True
            watch_plateau_steps(self.patches, partial(self._guard.run, PART, self._after_plateau_step))
        return check

    def add(self, finding: Finding, optimizer: Any = None) -> bool:
        """Record a finding, about one optimizer if given. Return False if its code is ignored."""
        optimizers = self.trainer.optimizers
        name = "" if optimizer is None else optimizer_name(optimizer, optimizers)
        return self.log.add(finding, name, len(optimizers) > 1)

    def before_batch(self) -> None:
        """Notice a new epoch or new optimizers. At every ``_count_every``-th batch, also check the schedulers.

        Each scheduler must still be the same object, and must have made the steps that are due.
        """
        self._in_batch = True
        for plateau in self._plateaus:
            plateau.notice_step()  # judges the step that Lightning has made since the last batch, if any
        if self._epoch_counts.completed != self._epoch or not self._epoch_batches:  # an epoch's first batch
            self._begin_epoch()
        elif self._checked_optimizers != list(map(id, self._strategy.optimizers)):
            self._renew_checks()
        if self.no_updates:
            self.no_updates.before_batch()
        if self._epoch_batches % self._count_every == 0:
            for check in self.checks:
                if not check.is_current():
                    self._renew_checks()
                    break
            if self._detached:
                self._check_detached()
            for check in self.checks:
                if check.count.is_finding_cadence:  # it is not yet known how often the user steps this scheduler
                    check.takes_turns = self.optimizers_take_turns()
                check.before_batch(self.plan_now)

    def optimizers_take_turns(self) -> bool:
        """Tell whether one optimizer has had no update in an epoch, or so far, while another has.

        A scheduler may then be stepped in some epochs only, so a schedule that looks too short may be long enough.
        """
        return self._had_epoch_with_idle_optimizer or (not self._whole_epochs and self._is_one_optimizer_idle())

    def _is_one_optimizer_idle(self) -> bool:
        """Tell whether some optimizers, but not all, have made an update in this epoch."""
        return 0 < len(self._updated_in_epoch) < len(self.checks)

    def end_epoch(self) -> None:
        """Note which optimizers were stepped in the epoch that has just ended."""
        self._whole_epochs += 1
        self._had_epoch_with_idle_optimizer = self._had_epoch_with_idle_optimizer or self._is_one_optimizer_idle()
        self._updated_in_epoch.clear()
        if self.no_updates and self.no_updates.batches >= no_updates.MIN_BATCHES:
            self.no_updates.judge()

    def _begin_epoch(self) -> None:
        """Prepare for an epoch's first batch. If an earlier epoch of this fit has just ended, judge that epoch too."""
        follows_an_epoch = self.trainer.current_epoch != self._epoch
        if follows_an_epoch:
            self.end_epoch()
            self.batches_seen = self._epoch_batches
            self._epoch = self.trainer.current_epoch
            self._epoch_batches = 0
        # An LR finder may set the LR anew at the start of any epoch.
        self._renew_checks(replace_all=follows_an_epoch and run_length.has_lr_finder(self.trainer))
        if follows_an_epoch and self.plan:
            for check in self.checks:
                check.count.after_epoch(self.plan)  # reports a scheduler that is overdue for its first step
            if self._scaler_check:
                self._scaler_check.judge()

    def _check_detached(self) -> None:
        """Report a scheduler that drives an optimizer which is not the Trainer's, so that its LRs are never used.

        A wrapper may copy the LRs over to the real optimizer. So the report waits until the real LRs differ.
        """
        for scheduler in self._detached:
            real = [lrs_of(check.optimizer) for check in self.checks]
            if lrs_of(optimizer_of(scheduler)) not in real:
                # The scheduler was probably meant for an optimizer that has none.
                check = next((check for check in self.checks if not check.schedulers), self.checks[0])
                finding = detached(type(scheduler).__name__, lrs_of(check.optimizer)[0], is_inner=False)
                self.add(finding, check.optimizer)
                self._detached = []

    def _after_update(self, used: UsedLRs) -> None:
        """Pass the LRs that an optimizer has just used on to its check. ``watch_updates`` calls this method."""
        optimizer = used.optimizer
        self.no_updates = None
        self._updated_in_epoch.add(id(optimizer))
        if not self._in_batch:  # an update that a hook makes between batches belongs to no step
            return
        for check in self.checks:
            if check.optimizer is optimizer:
                was_current = check.after_update(used.by_group)
                if not was_current:  # an outdated check has not counted the update, so repeat it with a new check
                    self._renew_checks()
                    self._after_update(used)
                    return
                self.used.after_update(used, check, self.plan)
                self.updated_at = self._logging_step()
                self._logged = False
                return

    def _after_plateau_step(self, scheduler: Any, metric: Any) -> None:
        for plateau in self._plateaus:
            if plateau.scheduler is scheduler and plateau.is_stepped_by_user:
                plateau.after_step(metric)

    def after_batch(self) -> None:
        """Log the expected LRs if a logging step has ended."""
        self._in_batch = False
        self._epoch_batches = self._batch_counts.processed
        if self.timer_logs or not self._log_every:
            return
        step = self._logging_step()
        # Under gradient accumulation a step has several batches, and `closes_step` is true only for the last.
        is_due = (step + 1) % self._log_every == 0 and run_length.closes_step(self.trainer)
        if is_due and self._writer.has_time():  # a slow logger gets fewer points
            self._log(step)

    def finish(self) -> None:
        """Report what can be judged only at the end of training, and log the last expected LRs."""
        whole_epochs = self._whole_epochs
        # An epoch is counted only as the next one begins, so the last epoch is added here if it ran to its end.
        if self.plan is not None and self._epoch_batches == self.plan.batches_per_epoch:
            whole_epochs += 1
        if self.no_updates:
            self.no_updates.judge()
        self._check_detached()
        for check in self.checks:
            check.finish(whole_epochs)
        self.used.finish(self.checks, self.plan)
        if self._scaler_check:
            self._scaler_check.judge()
        if self._log_every:
            # At the end, Lightning's logging step has usually moved past the last step.
            self._log(max(self.updated_at, loops.logging_step(self.trainer) - 1))
            self._writer.retry()  # offers the loggers any points that they have refused

    def live_lrs(self) -> dict[str, float]:
        """Return the LRs that each optimizer's last update used, by parameter group."""
        return {name: lr for check in self.checks for name, lr in zip(check.names, check.live, strict=False)}

    def expected_lrs(self) -> dict[str, float]:
        """Return the LRs that each optimizer's last update should have used, by logged key."""
        lrs: dict[str, float] = {}
        for check in self.checks:
            lrs.update(zip(check.expected_keys, check.expected))  # noqa: B905  (the keyword would double its cost)
        return lrs

    def _log(self, step: int) -> None:
        """Log the latest update's expected LRs, unless they have been logged or a StepTimeCallback logs them."""
        if not (self._logged or self.timer_logs) and (expected := self.expected_lrs()):
            self._logged = True
            self._writer.write(self._logs.x_of_current_step(step), summarized(expected))


def _weakly(thing: Any) -> Callable[[], Any]:
    """Return a weak reference. A class with ``__slots__`` allows none, and is then never found again."""
    return weakref.ref(thing) if hasattr(type(thing), "__weakref__") else lambda: None
