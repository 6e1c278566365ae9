"""One timed fit on one rank: puts the probes in place, closes each step, and takes everything out again."""

import time
from collections.abc import Callable
from functools import partial
from threading import get_ident
from typing import Any

import torch

from lightning_steptime.faults import Guard
from lightning_steptime.record.buckets import LR
from lightning_steptime.record.ledger import END, ENTER, EPOCH_END, LEAVE, START, STEP_END, Span
from lightning_steptime.record.timeline import TIMING, Timeline
from lightning_steptime.schedule.callback import LRScheduleCheck
from lightning_steptime.timing import clocks, pauses, vitals
from lightning_steptime.timing.options import Options
from lightning_steptime.timing.outputs import Outputs
from lightning_steptime.timing.recorder import Recorder
from lightning_steptime.timing.sections import sections_go_to
from lightning_steptime.timing.torch_probes import TorchProbes
from lightning_steptime.trainer import loop, mlflow_files, settings
from lightning_steptime.trainer.actions import mark_actions, skip_empty_hooks
from lightning_steptime.trainer.namespaces import Trainer
from lightning_steptime.trainer.patches import Patches
from lightning_steptime.trainer.probes import LoopProbes
from lightning_steptime.trainer.updates import group_names, read_lr, watch_updates

_OUR_WORK = Span("logging")
_BATCH_SIZE, _LRS = "samples per second", "the logging of LRs"


class TimedFit:
    def __init__(self, trainer: Trainer, options: Options, guard: Guard) -> None:
        self.trainer, self._guard = trainer, guard
        self._patches = Patches()
        self._timeline = Timeline(clocks.choose_clock(trainer.strategy.root_device, options.sync), guard)
        self._patches.callback(self._timeline.clock.close)
        self._timeline.mark((START, None))
        self._loop = LoopProbes(trainer, self._timeline, self._patches)
        self._torch = TorchProbes(self._timeline, self._patches)
        self._vitals = vitals.Vitals(trainer, self._patches, guard)
        self._checks = [callback for callback in trainer.callbacks if isinstance(callback, LRScheduleCheck)]
        self._recorder = Recorder(guard, self._current_facts)
        self.outputs = Outputs(trainer, options, self._timeline, self._recorder, guard)
        self._recorder.learn(
            rank=trainer.global_rank,
            world_size=trainer.world_size,
            started=time.time(),
            clock=self._timeline.clock.name,
            ignore=list(options.ignore),
        )
        self.trained = False
        self._step: dict[str, Any] = {}  # the open step's columns that are no durations
        self._batches = self._steps = self._updates = self._fetches = 0
        self._samples: int | None = 0
        self._axis = self._first_global_step = 0
        self._fetches_inside_step = False
        self._lr_columns: dict[tuple[int, int], list[str]] = {}

    def begin(self, callback: object, on_failure: Callable[[BaseException], None]) -> None:
        """The probes that are needed before the first step."""
        self._patches.enter_context(sections_go_to(self._timeline))
        self._loop.failure(on_failure)
        self._loop.steps(self._guarded(self._after_batch), self._guarded(self._after_epoch))
        mark_actions(self.trainer, self._timeline, self._patches, self._guard, callback)
        skip_empty_hooks(callback, self.trainer, self._patches)
        self._guard.run(mlflow_files.PART, mlflow_files.give_way, self.trainer, self._patches, self._guard)
        for bucket in ("loader_start", "validation", "checkpoint", "logging"):
            self._guard.run(f"the `{bucket}` bucket", getattr(self._loop, bucket))
        for watch in (pauses.watch_collector, pauses.watch_compiler):
            self._guard.run(pauses.PART, watch, self._timeline, self._patches)

    def share_interval(self, steps: int) -> None:
        for check in self._checks:
            check._log_every(steps)

    def begin_training(self) -> None:
        """The probes that depend on the wrapped model, the loaders and the optimizers."""
        trainer, run = self.trainer, self._guard.run
        self.trained = True
        self._first_global_step = trainer.global_step
        self._fetches_inside_step = loop.fetches_inside_step(trainer)
        manual = not trainer.lightning_module.automatic_optimization
        run("the `data` bucket", self._loop.data)
        run("the timing of loaders inside the step", self._torch.inner_loaders)
        with_comm = run("the `comm` bucket", self._time_comm)
        if manual and not with_comm:
            run("the `backward` bucket", self._torch.backward, False)
        if manual:
            run("the `optimizer` bucket", self._torch.manual_optimizers, trainer.strategy)
            run("the timing of clipping", self._torch.manual_clipping)
        run(_LRS, watch_updates, trainer, self._patches, partial(run, _LRS, self._after_update))
        self._recorder.learn(settings=run("the record of settings", settings.describe, trainer) or {})
        self.outputs.open()

    def _time_comm(self) -> bool:
        if not self._loop.measures_comm():
            return False
        with Patches() as patches:  # all or nothing: a part of the waiting would be a wrong number
            LoopProbes(self.trainer, self._timeline, patches).comm()
            probes = TorchProbes(self._timeline, patches)
            probes.backward(with_comm=True)
            probes.collectives()
            self._patches.enter_context(patches.pop_all())
        return True

    def count_batch(self, batch: object) -> None:
        if not self._batches:
            self._axis = loop.logging_step(self.trainer)
        self._batches += 1
        size = self._guard.run(_BATCH_SIZE, loop.batch_size, batch)
        if self._fetches_inside_step:  # we are shown only the last batch that the step took
            size, self._fetches = (size if self._loop.fetches - self._fetches == 1 else None), self._loop.fetches
        self._samples = None if size is None or self._samples is None else self._samples + size

    def _after_update(self, optimizer: Any) -> None:
        self._updates += 1
        groups = optimizer.param_groups
        names = self._lr_columns.get((id(optimizer), len(groups)))
        if names is None:
            names = [LR + name for name in group_names(optimizer, self.trainer.optimizers)]
            self._lr_columns[id(optimizer), len(groups)] = names
        for name, group in zip(names, groups, strict=True):
            lr = group.get("lr")
            if type(lr) is float:
                self._step[name] = lr
            elif (lr := read_lr(lr)) is not None:
                self._step[name] = lr
                self.outputs.has_late_lrs |= not isinstance(lr, float)

    def _after_batch(self) -> None:
        if not self._close_step():
            return
        if self._steps == self._vitals.next_sample and self.trainer.is_global_zero:
            self._timeline.spanned(_OUR_WORK, self._guard.run)(vitals.PART, self._vitals.sample, self._steps)
        if self.outputs.is_due(self._steps, self._axis):
            self._timeline.mark((ENTER, _OUR_WORK))
            self.outputs.after_step(self._steps)
            self._timeline.mark((LEAVE, _OUR_WORK))

    def _close_step(self) -> bool:
        if not self._batches or loop.logging_step(self.trainer) == self._axis:
            return False
        step, self._step = self._step, {}
        step["step"], step["epoch"], step["batches"] = self._axis, self.trainer.current_epoch, self._batches
        if self._samples is not None:
            step["samples"] = self._samples
        if self._torch.loader_started:
            step["loader_restart"], self._torch.loader_started = 1, False
        for check in self._checks:
            step.update(check._expected_at(self._axis))
        self._timeline.mark((STEP_END, step))
        self._steps, self._batches, self._samples = self._steps + 1, 0, 0
        self._recorder.watch_wall_clock()
        return True

    def _after_epoch(self) -> None:
        self._batches, self._samples = 0, 0  # a window that was cut short is no step
        self._timeline.mark((EPOCH_END, {"epoch_end": 1}))
        self.keep_up()

    def keep_up(self, flush: bool = False, wait: bool = False) -> None:
        """Brings the loggers up to date; the record if that is due; the record and the report on ``flush``."""
        if get_ident() == self._timeline.thread:  # any thread may ask for the report
            self._timeline.spanned(_OUR_WORK, self.outputs.keep_up)(flush, wait)

    def end_training(self) -> None:
        """The last point is logged now: by the time of ``teardown``, the user may have closed the logger."""
        if self._steps and self.trainer.is_global_zero:
            self._guard.run(vitals.PART, self._vitals.sample, self._steps)
        self.keep_up(flush=True, wait=True)
        self._timeline.spanned(_OUR_WORK, self.outputs.log_last_point)()

    def undo(self) -> None:
        self._timeline.stop()
        self._patches.close()

    def close_timeline(self) -> None:
        self._close_step()
        self._recorder.watch_wall_clock()
        self.outputs.keep_up(wait=True)  # frees the device's events, so that the last mark is sure to get one
        self._timeline.mark((END, {}))
        self.outputs.keep_up(wait=True)

    def _current_facts(self) -> dict[str, Any]:
        has_updated = self._updates > 0 and self._steps > 0
        return {
            "vitals": [dict(sample) for sample in self._vitals.samples],
            "loader_starts": dict(self._torch.loader_starts.most_common(3)),
            "frozen_global_step": has_updated and self.trainer.global_step == self._first_global_step,
            "detect_anomaly": torch.is_anomaly_enabled() or self._recorder.digest.facts.get("detect_anomaly", False),
            "lr_findings": [vars(finding) for check in self._checks for finding in check.findings],
        }

    def _guarded(self, function: Callable[[], None]) -> Callable[[], None]:
        def guarded() -> None:
            self._guard.run(TIMING, function)
            if TIMING in self._guard.failed:  # nothing would collect further marks
                self.undo()

        return guarded
