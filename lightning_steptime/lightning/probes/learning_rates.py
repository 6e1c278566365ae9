"""Notes each update with its LRs, and what an LRScheduleCheck in the same Trainer expects and has found."""

from functools import partial
from threading import get_native_id
from typing import Any

from lightning_steptime.base.patches import Function, never_compiled, passed_through
from lightning_steptime.lightning import shape
from lightning_steptime.lightning.base_callback import Callback
from lightning_steptime.lightning.logs import step_axis
from lightning_steptime.lightning.probes.trainer_probe import TrainerProbe
from lightning_steptime.lightning.updates import optimizer_name, read_lr, watch_updates
from lightning_steptime.measure.clock.marks import ENTER, LEAVE, UPDATED, Mark, Span
from lightning_steptime.measure.clock.timeline import Timeline
from lightning_steptime.measure.logs.logged_points import X_AXIS
from lightning_steptime.measure.lr_summary import MAX_GROUPS, summarized
from lightning_steptime.measure.used_lrs import UsedLRs
from lightning_steptime.record.buckets import LR, USERS_STEP, Row
from lightning_steptime.record.lr_curve import described
from lightning_steptime.record.schema import Facts

_OPTIMIZER = Span("optimizer")
_CLOSURE = Span("forward")


class _ManualStepTimer:
    """Marks the steps that the user's code makes under manual optimization. A closure is `forward`."""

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
        if not callable(closure) or getattr(closure, "__name__", "") == "do_nothing_closure":
            return closure
        return partial(self._run_closure, closure)

    def _mark(self, what: int, span: Span) -> None:
        if get_native_id() == self._timeline.thread:
            self._timeline.mark(Mark(what, span))


class Updates(TrainerProbe):
    """Adds the LRs and the user's own x to each step's row, and notes whether ``global_step`` follows the updates."""

    name = "the watch on the optimizers"

    def on_setup(self) -> None:
        self._lrs: dict[str, Any] = {}
        self._used: dict[str, UsedLRs] = {}  # by the optimizer's name, which the one that replaces it takes over
        self._earlier: dict[tuple[str, ...], UsedLRs] = {}  # curves that have ended, by their names
        self._has_ended = False
        self._first_global_step = 0
        self._has_updated = False

    def on_start(self) -> None:
        self._first_global_step = self.trainer.global_step
        self._has_lr_finder = shape.has_lr_finder(self.trainer)
        timer = _ManualStepTimer(self.timeline) if self.loop.is_manual else None
        guarded = partial(self.run.guard.run, self.name)
        watch_updates(self.trainer, self.patches, guarded, self._after_update, timer)

    def on_step(self, row: Row) -> None:
        if self._lrs:
            row.update(self._lrs)
            self._lrs = {}
            self._has_updated = True
        self.run.guard.run(X_AXIS, self._add_users_step, row)

    def _add_users_step(self, row: Row) -> None:
        result = step_axis.batch_result(self.trainer)
        # Like an LR, it is a scalar that may be on a GPU.
        if result is not None and not result.has_reset and (step := read_lr(result.value)) is not None:
            row[USERS_STEP] = step

    def facts(self) -> Facts:
        all_used = [*self._earlier.values(), *self._used.values()]
        curves = {name: curve for used in all_used for name, curve in used.curves(self._has_ended).items()}
        is_frozen = self._has_updated and self.trainer.global_step == self._first_global_step
        return {"frozen_global_step": is_frozen, "lr_curves": described(curves)}

    def on_end(self) -> None:
        self._has_ended = True

    def _after_update(self, optimizer: Any) -> None:
        if self._has_lr_finder and self.timeline.position().bucket == "setup":  # one of its trial steps
            return
        optimizers = self.trainer.optimizers
        name = optimizer_name(optimizer, optimizers)
        # Only under manual optimization does Lightning allow several.
        if self.loop.is_manual and len(optimizers) > 1:
            self.timeline.mark(UPDATED, name)
        used = self._curves_of(optimizer, name)
        lrs = used.after_update()
        for group, lr in zip(used.names, lrs):  # noqa: B905  (the keyword would double its cost)
            if lr is not None:
                self._lrs[LR + group] = lr

    def _curves_of(self, optimizer: Any, name: str) -> UsedLRs:
        """Return the optimizer's curves. It continues those of the one that it replaces, if they have its names."""
        is_summary = len(optimizer.param_groups) > MAX_GROUPS
        old = self._used.get(name)
        if old and old.optimizer is optimizer and old.is_summary == is_summary:
            return old
        new = UsedLRs(self.trainer, optimizer, is_summary)
        if old:
            self._earlier[tuple(old.names)] = old
        used = self._used[name] = self._earlier.pop(tuple(new.names), new)
        used.follow(optimizer)
        return used


class ExpectedLearningRates(TrainerProbe):
    """Adds the expected LRs to the step's row, so that one write to a logger holds both, and records the findings."""

    name = "the record of the LR check"

    def on_setup(self) -> None:
        callbacks = {id(each): each for each in self.trainer.callbacks if isinstance(each, Callback)}
        self._checks = [callback for callback in callbacks.values() if callback.is_lr_check]

    def on_start(self) -> None:
        self._expected_at = [check.share_expected_lrs() for check in self._checks]

    def needs_every_step(self) -> bool:
        return bool(self._checks)

    def on_step(self, row: Row) -> None:
        for expected_at in self._expected_at:
            row.update(summarized(expected_at(row["step"])))

    def facts(self) -> Facts:
        return {"lr_findings": [vars(finding) for check in self._checks for finding in check.findings]}
