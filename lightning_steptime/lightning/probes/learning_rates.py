"""Notes each update with its LRs, and what an LRScheduleCheck in the same Trainer expects and has found.

The LRs go into the step's row, which holds its measurements. Facts are what is recorded about the whole run. A span is
a stretch of time that counts towards one phase, such as `optimizer`, and marks are the timestamps at its ends.
"""

from functools import partial
from threading import get_native_id
from typing import Any

from lightning_steptime.base.patches import Function, never_compiled, passed_through
from lightning_steptime.lightning.base_callback import Callback
from lightning_steptime.lightning.logs import step_axis
from lightning_steptime.lightning.namespaces import Trainer
from lightning_steptime.lightning.probes.trainer_probe import TrainerProbe
from lightning_steptime.lightning.updates import watch_updates
from lightning_steptime.measure.clock.marks import ENTER, LEAVE, Mark, Span
from lightning_steptime.measure.clock.timeline import Timeline
from lightning_steptime.measure.logs.logged_points import X_AXIS
from lightning_steptime.measure.lr_summary import summarized
from lightning_steptime.measure.probe import RunContext
from lightning_steptime.measure.probes.learning_rates import LearningRates
from lightning_steptime.measure.used_lrs import UsedLRs, read_lr
from lightning_steptime.record.buckets import USERS_STEP, Row
from lightning_steptime.record.schema import UpdateFacts

_OPTIMIZER = Span("optimizer")
_CLOSURE = Span("forward")


class _ManualStepTimer:
    """Times the user's optimizer steps under manual optimization. A closure's time counts as `forward`.

    ``watch_updates`` calls ``enter`` and ``leave`` around each step, and passes its closure through ``timed_closure``.
    """

    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        mark = never_compiled(self._mark)

        def run_closure(closure: Function, *args: Any, **kwargs: Any) -> Any:
            mark(ENTER, _CLOSURE)
            try:
                return closure(*args, **kwargs)
            finally:
                mark(LEAVE, _CLOSURE)

        self._run_closure = passed_through(run_closure)

    def enter(self) -> None:
        self._mark(ENTER, _OPTIMIZER)

    def leave(self) -> None:
        self._mark(LEAVE, _OPTIMIZER)

    def timed_closure(self, closure: Any) -> Any:
        # Lightning passes `do_nothing_closure` where the user has given none.
        if not callable(closure) or getattr(closure, "__name__", "") == "do_nothing_closure":
            return closure
        return partial(self._run_closure, closure)

    def _mark(self, what: int, span: Span) -> None:
        if get_native_id() == self._timeline.thread:
            self._timeline.mark(Mark(what, span))


class Updates(LearningRates):
    """Records the Trainer's updates, whether ``global_step`` follows them, and any ``step`` that the user logs."""

    def __init__(self, run: RunContext, trainer: Trainer) -> None:
        super().__init__(run)
        self._trainer = trainer
        self._first_global_step = 0

    def on_start(self) -> None:
        self._first_global_step = self._trainer.global_step
        timer = _ManualStepTimer(self.timeline) if self.loop.is_manual else None
        self.reader = watch_updates(self._trainer, self.patches, self.guarded, self._on_update, timer)

    def _on_update(self, used: UsedLRs) -> None:
        self.after_update(used, self._trainer.optimizers)

    def on_step(self, row: Row) -> None:
        super().on_step(row)
        self.run.guard.run(X_AXIS, self._add_users_step, row)

    def _add_users_step(self, row: Row) -> None:
        """Copy the value of the user's ``self.log("step", ...)``, which replaces the loggers' x axis, to the row."""
        result = step_axis.batch_result(self._trainer)
        if result is None or result.has_reset:  # nothing has been logged since Lightning last cleared the value
            return
        step = read_lr(result.value)  # like an LR, it is a scalar that may be on a GPU
        if step is not None:
            row[USERS_STEP] = step

    def facts(self) -> UpdateFacts:
        is_frozen = self.has_updated and self._trainer.global_step == self._first_global_step
        return {**super().facts(), "frozen_global_step": is_frozen}


class ExpectedLearningRates(TrainerProbe):
    """Copies an LRScheduleCheck's expected LRs into each step's row, and its findings into the run's record.

    The row also has the real LRs, so one write to a logger holds both.
    """

    name = "the record of the LR check"

    def on_setup(self) -> None:
        callbacks = {id(each): each for each in self.trainer.callbacks if isinstance(each, Callback)}  # no repeats
        self._checks = [callback for callback in callbacks.values() if callback.is_lr_check]

    def on_start(self) -> None:
        self._expected_at = [check.share_expected_lrs() for check in self._checks]

    def needs_every_step(self) -> bool:
        return bool(self._checks)

    def on_step(self, row: Row) -> None:
        for expected_at in self._expected_at:
            row.update(summarized(expected_at(row["step"])))  # of very many groups, only the extremes

    def facts(self) -> UpdateFacts:
        return {"lr_findings": [vars(finding) for check in self._checks for finding in check.findings]}
