"""Lets ``check-lr`` tell whether the LR schedule of a script without a Lightning Trainer fits the run's length.

Only the script's own code knows how often it steps its scheduler, which is the scheduler's cadence. So the script makes
a few updates, until the cadence shows. The scheduler is then put back to its first state, and replayed at that cadence
over the whole run. All this happens in a throwaway process, whose file writes are discarded. Its ``finish`` sends the
result or an error to the parent, and never returns.
"""

import copy
import os
import time
from dataclasses import replace
from typing import Any, NoReturn

from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from lightning_steptime.base import internals
from lightning_steptime.base.patches import Function, Patches
from lightning_steptime.errors import InputError
from lightning_steptime.formatting import counted
from lightning_steptime.loop import stack
from lightning_steptime.loop.plain_loop import RunLength
from lightning_steptime.loop.schedule_check import ScheduleCheck
from lightning_steptime.loop.step_timer import StepTimer
from lightning_steptime.loop.timed_loop import TimedLoop
from lightning_steptime.measure.options import Options
from lightning_steptime.record.lr_curve import described
from lightning_steptime.schedule.plan.counts import Plan
from lightning_steptime.schedule.predict.notices import not_checked
from lightning_steptime.schedule.preflight import Preflight, ScheduleSummary
from lightning_steptime.schedule.replay.schedulers import lrs_of
from lightning_steptime.scripts.throwaway import Throwaway

_NO_LENGTH = (
    "{script} updates weights outside Lightning's Trainer, so it was stopped before its first update: only you know how"
    " long such a run is. Pass --updates N or --epochs N."
)
_NO_EPOCHS = "{script} reads no DataLoader that has a length, so its epochs cannot be counted. Pass --updates N."
_NOT_DISTRIBUTED = (
    "{script} trains as {ranks}, although it was started as rank 0 of {asked}. If it needs an argument to join a"
    " process group, pass that after --. If it really runs in one process, leave out --devices."
)
_IN_THE_RUN = "`lightning-steptime run` and StepTimer judge it in the run itself."

_UNKNOWN_LENGTH = RunLength()
_MIN_STEPS = 4  # by then every optimizer has shown itself, and a scheduler that counts updates has moved twice
_EPOCH_S = 5.0  # a longer epoch is cut short, to see what happens at its end
# The script is stopped at either limit, even if it is still unclear how often a scheduler is stepped.
_MAX_S = 60.0
_MAX_EPOCHS = 10


class LoopPreflight:
    """Watches a plain loop in the throwaway process, and ends that process with the verdict.

    ``check_script`` calls ``start`` before the script, ``stop`` if a Lightning Trainer turns out to do the training,
    and ``after_script`` if the script ends by itself. Usually ``_after_update`` has ended the process before that.
    """

    def __init__(self, script: str, length: RunLength) -> None:
        self._script = script
        self._length = length

    def start(self, process: Throwaway) -> None:
        self._process = process
        self._patches = Patches()
        # Each scheduler's state and its optimizer's LRs at the first update, which `_judge` restores.
        self._first_states: dict[ScheduleCheck, tuple[dict[str, Any], tuple[float, ...]]] = {}
        self._began: float | None = None
        self._cuts_epochs_short = False
        self._patches.wrap_private(internals.NEXT_BATCH, internals.NEXT_BATCH.module(), self._with_short_epochs)
        self._patches.wrap(StepTimer, "__enter__", lambda enter: self._in_place_of_timer)
        self._patches.callback(register_optimizer_step_pre_hook(self._before_update).remove)
        # The timer finds the steps and the schedulers. It is not told the run's length, or it would judge each schedule
        # from the middle of the run, where `_conclude` judges the whole of it.
        self._timed = TimedLoop(Options(summary=False, lines=False, hang_after=None), _UNKNOWN_LENGTH)
        self._timed.start()
        self._patches.callback(self._timed.close, None)
        # This hook comes after the timer's own, so that the timer has seen each update first.
        self._patches.callback(register_optimizer_step_post_hook(self._after_update).remove)

    def _in_place_of_timer(self, timer: StepTimer) -> StepTimer:
        """Keep a ``StepTimer`` in the script from starting, since it would displace ours. Use its length if needed."""
        if self._length == _UNKNOWN_LENGTH:
            self._length = timer.length
        return timer

    def stop(self) -> None:
        self._patches.close()

    def after_script(self) -> None:
        if self._began is not None:
            self._conclude()

    def _before_update(self, *args: Any) -> None:
        """Refuse a run of unknown length at its first update. Hugging Face's Trainer knows its own."""
        if self._began is None and self._length == _UNKNOWN_LENGTH and stack.transformers_trainer() is None:
            self._process.finish(InputError(_NO_LENGTH.format(script=self._script)))
        self._began = self._began or time.monotonic()

    def _checks(self) -> list[ScheduleCheck]:
        return self._timed.steps.schedules.checks if self._timed.steps else []

    def _after_update(self, *args: Any) -> None:
        """Conclude once each scheduler's cadence (how often it is stepped) is known, or a limit is reached."""
        loop = self._timed.loop
        for check in self._checks():
            if check not in self._first_states and (scheduler := check.scheduler()):
                self._first_states[check] = (copy.deepcopy(scheduler.state_dict()), lrs_of(check.optimizer()))
        if loop.steps < _MIN_STEPS:
            return
        waiting = [check for check in self._checks() if check.scheduler() and check.cadence is None]
        elapsed = time.monotonic() - (self._began or 0)
        if not waiting or elapsed > _MAX_S or loop.epoch() >= _MAX_EPOCHS:
            self._conclude()
        # A scheduler that has not moved yet is probably stepped at the end of an epoch, which may be hours away.
        if elapsed > _EPOCH_S and not any(check.has_moved for check in waiting):
            self._cuts_epochs_short = True

    def _with_short_epochs(self, fetch: Function) -> Function:
        """Wrap the loaders' ``__next__``, so that a scheduler that is stepped by epoch shows that without a wait."""

        def fetch_or_end(iterator: Any) -> Any:
            count = vars(iterator)["steptime_fetches"] = vars(iterator).get("steptime_fetches", 0) + 1
            if self._cuts_epochs_short and count > _MIN_STEPS * self._timed.loop.batches_in_a_step:
                raise StopIteration
            return fetch(iterator)

        return fetch_or_end

    def _conclude(self) -> NoReturn:
        steps = self._timed.steps
        checks = self._checks()
        if not (steps and checks):
            self._process.finish(InputError(f"The check itself failed on {self._script}."))
        plan = checks[0].plan().from_the_start()  # the loop's size, which is the same for all optimizers
        if self._length != _UNKNOWN_LENGTH:
            plan = replace(plan, max_epochs=self._length.epochs, max_steps=self._length.updates)
        # `check-lr --devices` has set this variable.
        if plan.world_size != (asked := int(os.environ.get("WORLD_SIZE", plan.world_size))):
            ranks = counted(plan.world_size, "rank")
            self._process.finish(InputError(_NOT_DISTRIBUTED.format(script=self._script, ranks=ranks, asked=asked)))
        if not plan.is_known():
            self._process.finish(InputError(_NO_EPOCHS.format(script=self._script)))
        log = steps.schedules.log
        log.withdraw_lengths()  # any verdict from the middle of the run makes way for that on the whole run
        for check in checks:
            self._judge(check, plan)
        predictions = {check.name: check.prediction for check in checks if check.prediction}
        self._process.finish(
            Preflight(
                plan,
                log.findings,
                [ScheduleSummary.predicted(check.name, check.prediction) for check in checks],
                curves={name: each.points for name, each in predictions.items() if each.points},
                expected_curve=(),
                lr_curves=described({name: each.curves[0] for name, each in predictions.items() if each.curves}),
                checked_any=any(each.is_complete for each in predictions.values()),
                checked_all=not log.has_gaps,
            )
        )

    def _judge(self, check: ScheduleCheck, plan: Plan) -> None:
        """Put the scheduler back as it was at the first update, and judge the whole run."""
        scheduler = check.scheduler()
        what = f"The LR of {check.name}"
        if scheduler is None:
            check.report(not_checked(what, "it has no scheduler that can be replayed", _IN_THE_RUN))
        elif check.is_set_by_others:
            check.report(not_checked(what, "your own code sets it besides the scheduler", _IN_THE_RUN))
        elif check.starts_late:
            check.report(not_checked(what, "its scheduler is not stepped from the start", _IN_THE_RUN))
        elif check.cadence:
            state, lrs = self._first_states[check]
            scheduler.load_state_dict(state)
            for group, lr in zip(scheduler.optimizer.param_groups, lrs, strict=False):
                group["lr"] = lr
            check.judge(plan, check.cadence)
        else:
            # Short epochs prove nothing: the script may step it every 1,000 batches, which they never reach.
            if not (check.has_moved or self._cuts_epochs_short):
                check.report_idle_scheduler()
            reason = f"{counted(self._timed.loop.steps, 'update')} did not show how often its scheduler is stepped"
            check.report(not_checked(what, reason, _IN_THE_RUN))
