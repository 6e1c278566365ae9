"""One timed stage on one rank: puts the probes in place, closes each step, and takes everything out again."""

import os
import socket
import time
from collections.abc import Callable
from functools import partial
from threading import get_native_id
from typing import Any, TypeVar

from lightning_steptime.base.device import Device
from lightning_steptime.base.guard import Guard
from lightning_steptime.base.patches import Patches
from lightning_steptime.lightning.failure import watch_failure
from lightning_steptime.lightning.namespaces import Trainer
from lightning_steptime.measure.clock import clocks, marks
from lightning_steptime.measure.clock.timeline import TIMING, Timeline
from lightning_steptime.measure.collectives import Collectives
from lightning_steptime.measure.memory.meter import MemoryMeter
from lightning_steptime.measure.options import Options
from lightning_steptime.measure.outputs import Outputs
from lightning_steptime.measure.probe import Probe, RunContext
from lightning_steptime.measure.probe_list import make_probes
from lightning_steptime.measure.recorder import Recorder
from lightning_steptime.measure.steps import StepCounter, watch_steps
from lightning_steptime.measure.tracing.workers import WorkerLines
from lightning_steptime.measure.watchdog import Watchdog
from lightning_steptime.record.buckets import Row
from lightning_steptime.record.process import name_process
from lightning_steptime.record.schema import Facts

T = TypeVar("T")


class TimedRun:
    """The timing of one call of ``fit``, ``validate``, ``test`` or ``predict``.

    The callback calls ``set_up``, ``start``, ``finish`` if all went well, and in any case ``close_timeline``, ``undo``
    and ``outputs.close``.
    """

    def __init__(self, trainer: Trainer, stage: str, options: Options, guard: Guard, began_ns: int | None) -> None:
        """``began_ns`` is when the stage began, if that was before any hook of ours was called."""
        self.trainer = trainer
        self.stage = stage
        self.has_started = False
        self._guard = guard
        device = Device(trainer.strategy.root_device)
        self.timeline = Timeline(clocks.choose_clock(device, options.sync), guard)
        self.timeline.start(began_ns)
        self.timeline.mark(marks.ENTER_OUR_WORK)
        self.counter = StepCounter(trainer, stage, guard)
        recorder = Recorder(self.timeline, guard)
        self._context = RunContext(
            stage=stage,
            timeline=self.timeline,
            guard=guard,
            trainer=trainer,
            module=trainer.lightning_module,
            device=device,
            memory=MemoryMeter(device),
            shapes=self.counter.shapes,
            collectives=Collectives(),
            rank=trainer.global_rank,
            world_size=trainer.world_size,
            is_manual=not trainer.lightning_module.automatic_optimization,
            traces_lines=options.lines,
            hang_after=options.hang_after,
            steps_done=self.counter.steps_done,
            record_now=recorder.record_now,
            ask_for_review=lambda: self.outputs.ask_for_review(),
        )
        recorder.update_facts(_first_facts(self._context, options, began_ns))
        self.outputs = Outputs(self._context, options, recorder, self._facts_of_probes)
        self._watchdog = Watchdog(self._context, recorder, options.ignore, self._stuck_workers, self.counter)
        self._patches = Patches()
        self._patches.callback(self._watchdog.stop)
        self._probes: list[Probe] = []
        self._step_probes: list[Probe] = []
        self._now = self.timeline.clock.now
        self._due_steps: float = 0
        self._is_busy = False

    def set_up(self, on_failure: Callable[[BaseException], None]) -> None:
        watch_failure(self.trainer, self._patches, on_failure)
        watch_steps(self.trainer, self.stage, self.timeline, self._patches, self._after_batch, self._after_epoch)
        for probe in make_probes(self._context):
            self._patches.enter_context(probe.patches)
            self._tell_probes("on_setup", probes=[probe])
            self._probes.append(probe)  # only now, since an interruption may leave it half set up
        self._guard.run("the watch for hangs", self._watchdog.start)
        self.timeline.mark(marks.LEAVE_OUR_WORK)

    def start(self) -> None:
        self.has_started = True
        with self.timeline.our_work():
            self._tell_probes("on_start")
            self._step_probes = [each for each in self._probes if self._guard.run(each.name, each.needs_every_step)]
            self._unless_reentered(self.outputs.open)
            self._watchdog.mailbox = self.outputs.mailbox
            self._watchdog.on_hang = self.outputs.points.show_in_tensorboard

    def before_validation(self) -> None:
        with self.timeline.our_work():
            self._tell_probes("on_epoch")
        self._due_steps = 0

    def _tell_probes(self, event: str, *args: Any, probes: list[Probe] | None = None) -> None:
        for probe in self._probes if probes is None else probes:
            self._guard.run(probe.name, getattr(probe, event), *args)
            if probe.name in self._guard.failed:  # all or nothing: a part of a bucket would be a wrong number
                probe.due_steps = Probe.due_steps
                probe.patches.close()

    def _after_batch(self) -> None:
        """Close the step if this batch ends one. It is the hot path."""
        try:  # Guard.run, inlined
            counter = self.counter
            counter.has_counted_batch = False
            if row := counter.finished_row():
                self._close_step(row)
                if counter.steps >= self._due_steps or self._now() >= self.outputs.due_ns:
                    self._between_steps(row)
        except Exception as error:  # noqa: BLE001
            self._guard.fail(TIMING, error)
        if TIMING in self._guard.failed:  # nothing would collect further marks
            self._guard.run("the removal of its probes", self.undo)

    def _close_step(self, row: Row) -> None:
        failed = self._guard.failed
        for probe in self._step_probes:
            try:  # Guard.run, inlined
                if not (failed and probe.name in failed):
                    probe.on_step(row)
            except Exception as error:  # noqa: BLE001
                self._guard.fail(probe.name, error)
        self.timeline.mark(marks.STEP_END, row)
        self.counter.row = None
        self.counter.steps += 1

    def _between_steps(self, row: Row) -> None:
        steps = self.counter.steps
        stamp = self.timeline.last_stamp
        self.timeline.mark(marks.ENTER_OUR_WORK)
        due = [probe for probe in self._probes if steps >= probe.due_steps]
        self._tell_probes("after_due_step", steps, row, probes=due)
        is_due = steps >= self.outputs.due_steps or self._now() >= self.outputs.due_ns
        if is_due and self._unless_reentered(self.outputs.after_step, steps, int(row["step"]), stamp):
            self._tell_probes("on_finding")
            due += [probe for probe in self._probes if steps >= probe.due_steps and probe not in due]
        self._tell_probes("before_next_step", steps, probes=due)
        self._due_steps = min(self.outputs.due_steps, *[probe.due_steps for probe in self._probes])
        self.timeline.mark(marks.LEAVE_OUR_WORK)

    def _unless_reentered(self, work: Callable[..., T], *args: Any) -> T | None:
        """Do the work, unless a signal handler asks for it in the middle of other such work."""
        if self._is_busy or self.timeline.clock.is_busy:
            return None
        try:
            self._is_busy = True
            return work(*args)
        finally:
            self._is_busy = False

    def _after_epoch(self) -> None:
        self._guard.run(TIMING, self._close_epoch)

    def _close_epoch(self) -> None:
        self.counter.row = None  # a window that was cut short is no step
        self._due_steps = 0
        self.timeline.mark(marks.ROW_END, {"epoch_end": 1})
        with self.timeline.our_work():
            self._tell_probes("on_epoch")
            self._unless_reentered(self.outputs.catch_up)

    def save_if_due(self) -> None:
        """Save during a validation, which may last longer than the job is given to stop."""
        if self.outputs.save_is_due():
            with self.timeline.our_work():
                self._unless_reentered(self.outputs.catch_up)

    def flush(self) -> None:
        """Bring the report up to date, if this is the training thread. Any other may ask for the report too."""
        if get_native_id() == self.timeline.thread:
            with self.timeline.our_work():
                self._unless_reentered(self.outputs.flush)

    def finish(self) -> None:
        """Log the last point now: by the time of ``teardown``, the user may have closed the logger."""
        with self.timeline.our_work():
            self._tell_probes("on_end")
        if self.stage != "fit":
            self.timeline.mark(marks.ROW_END, {"epoch_end": 1})
        with self.timeline.our_work():
            self._unless_reentered(partial(self.outputs.flush, wait=True))
            self._unless_reentered(self.outputs.points.write_last_point)

    def close_timeline(self, failure: BaseException | None) -> None:
        """Collect the last rows. After an interruption it may be called again."""
        if self.timeline.thread is None:
            return
        self._is_busy = True
        has_failed = failure is not None
        if has_failed:
            self._tell_probes("on_failure", failure)
            self.timeline.clock.stop_waiting()
        if row := self.counter.row_after_failure() if has_failed and self.has_started else self.counter.finished_row():
            self._close_step(row)
        self.outputs.collect(wait=True)  # frees the device's events, so that the last mark is sure to get one
        self.timeline.mark(marks.ROW_END, {})
        self.outputs.collect(wait=True)

    def undo(self) -> None:
        """Take out all that was put in place."""
        self._is_busy = True
        self._tell_probes("on_stop")
        self.timeline.stop()
        self.timeline.clock.close()
        self._patches.close()

    def _facts_of_probes(self) -> Facts:
        facts: Facts = {}
        for probe in self._probes:
            facts.update(self._guard.run(probe.name, probe.facts) or {})
        return facts

    def _stuck_workers(self) -> dict[int, list[str]]:
        return next((probe.stuck() for probe in self._probes if isinstance(probe, WorkerLines)), {})


def _first_facts(run: RunContext, options: Options, began_ns: int | None) -> Facts:
    elapsed_ns = 0 if began_ns is None else run.timeline.clock.now() - began_ns
    facts: Facts = {
        "stage": run.stage,
        "rank": run.rank,
        "world_size": run.world_size,
        "started": time.time() - elapsed_ns / 1e9,
        "clock": run.timeline.clock.name,
        "ignore": list(options.ignore),
        "host": socket.gethostname(),
    }
    if process := name_process(os.getpid()):
        facts["process"] = process
    return facts
