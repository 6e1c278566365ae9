"""Coordinates the measuring of one run on one rank, in the same way for Lightning and for a plain loop.

An adapter (the Lightning callback, or the timer for a plain loop) tells a ``TimedRun`` what the loop is doing.
The ``TimedRun`` builds the parts that do the work, calls them in the right order, and takes them down again:

- The ``Timeline`` collects marks, which are timestamped events such as "backward begins". They later become a row of
  timings for each step, with the time in each bucket (a phase, such as `data`).
- Each ``Probe`` makes one further kind of measurement, such as memory or garbage collection.
- The ``Recorder`` keeps the rows and the facts (values for the whole run), and saves them in the run's record file.
- ``Outputs`` does the periodic logging, saving and diagnosing, and builds the report.
- The ``Watchdog`` is a thread that notices hangs, and takes the probes' slow readings.

Two rules shape the code. First, measuring must never break the training. So calls go through
``guard.run(name, function, *args)``, which catches an error, switches off the part of that name, and returns None.

Second, an ordinary step must cost almost nothing. So each probe, and ``Outputs``, states in ``due_steps`` the count
of steps at which it next has work, and only the lowest is checked. With a probe due at 64 and the outputs at 50, the
steps up to the 49th skip all of that work, unless the outputs become due by the clock.
"""

import os
import socket
import time
from collections.abc import Callable, Iterable, Sequence
from threading import get_native_id
from typing import Any

from lightning_steptime.base.device import Device
from lightning_steptime.base.guard import Guard, in_one_line, say
from lightning_steptime.base.mailbox import Mailbox
from lightning_steptime.base.patches import Patches
from lightning_steptime.measure.clock import clocks, marks
from lightning_steptime.measure.clock.timeline import TIMING, Timeline
from lightning_steptime.measure.collectives import Collectives
from lightning_steptime.measure.loop import Logs, Loop
from lightning_steptime.measure.memory.meter import MemoryMeter
from lightning_steptime.measure.memory.probe import Memory
from lightning_steptime.measure.options import Options
from lightning_steptime.measure.outputs import Outputs
from lightning_steptime.measure.probe import Probe, RunContext
from lightning_steptime.measure.probes.calls import torch_calls
from lightning_steptime.measure.probes.drift_causes import DriftCauses
from lightning_steptime.measure.probes.first_batches import FirstBatches
from lightning_steptime.measure.probes.flops import Flops
from lightning_steptime.measure.probes.gpu_status import GpuStatus
from lightning_steptime.measure.probes.metric_calls import Metrics
from lightning_steptime.measure.probes.precision import Precision
from lightning_steptime.measure.probes.process_pauses import CompilerPauses, GarbageCollections
from lightning_steptime.measure.probes.run_queue import RunQueue
from lightning_steptime.measure.probes.run_settings import RunSettings
from lightning_steptime.measure.probes.threads import Threads
from lightning_steptime.measure.probes.tokens import Tokens
from lightning_steptime.measure.probes.wall_clock import ClockJumps
from lightning_steptime.measure.recorder import Recorder
from lightning_steptime.measure.sections import Sections
from lightning_steptime.measure.steps import StepCounter
from lightning_steptime.measure.tracing.traced_steps import TracedSteps
from lightning_steptime.measure.tracing.workers import WorkerLines
from lightning_steptime.measure.watchdog import Watchdog
from lightning_steptime.record.buckets import Row
from lightning_steptime.record.process import name_process, startup_seconds
from lightning_steptime.record.schema import RunFacts, SomeFacts
from lightning_steptime.report.model import Report

_REMOVAL = "the removal of its probes"  # what the guard's warning calls that part if it fails

MORE_PROBES: list[Callable[["TimedRun"], Probe]] = []
"""Factories of extra probes for every run. Only the `tune` command adds one, in the process of a trial."""
OPEN_RUNS: list["TimedRun"] = []
"""The runs that are being timed in this process, the innermost last."""


class TimedRun:
    """The measuring of one fit or evaluation, from its set-up to its report.

    An adapter calls ``set_up`` and ``start``. For each step it marks ``timeline``, gives the batches to ``counter``,
    and calls ``end_step``. It ends with ``finish`` or ``fail``, and in either case with ``close`` and ``present``.
    The adapter wraps all calls before ``close`` in ``guard.run(TIMING, ...)``, so an error here stops only the timing.
    """

    def __init__(
        self, loop: Loop, logs: Logs, options: Options, guard: Guard, mailbox: Mailbox | None, began_ns: int | None
    ) -> None:
        """Build the run's parts. Nothing is patched until ``set_up``.

        ``loop`` and ``logs`` are the adapter's views of the training loop and of the user's loggers. ``mailbox``
        carries messages between ranks, if there is one. ``began_ns`` is when the run began, if that was before the
        adapter could make this object.
        """
        self.loop = loop
        self.has_started = False
        self._guard = guard
        device = Device(loop.device)
        self.timeline = Timeline(clocks.choose_clock(device, options.sync), guard)
        self.timeline.start(began_ns)
        self.timeline.mark(marks.ENTER_OUR_WORK)  # the time from here to the end of `set_up` is our own cost
        self.counter = StepCounter(loop)
        recorder = self._recorder = Recorder(self.timeline, guard)
        self.context = RunContext(
            loop=loop,
            options=options,
            timeline=self.timeline,
            guard=guard,
            device=device,
            memory=MemoryMeter(device),
            counter=self.counter,
            collectives=Collectives(),
            record_now=recorder.record_now,
            request_review=lambda: self._outputs.request_review(),  # a lambda, since `_outputs` is made below
        )
        facts = _first_facts(self.context, began_ns)
        recorder.update_facts(facts)
        self._started = facts["started"]
        self._outputs = Outputs(self.context, logs, recorder, mailbox, self._facts_of_probes)
        self._outputs.points.more_keys = self._keys_of_probes  # a point is one write of metrics to the loggers
        self._first_batches = FirstBatches(self.context)
        self._tokens = Tokens(self.context)
        self.wants_batches = True
        """Whether the adapter should still pass each batch to ``look_at``."""
        self.traced_steps = TracedSteps(self.context)
        self._workers = WorkerLines(self.context)
        self._watchdog = Watchdog(self.context, recorder, self._workers, self._read_in_background)
        self._mailbox = mailbox
        self.patches = Patches()
        """Everything that is undone when the run ends. An adapter adds its own wraps."""
        self._probes: list[Probe] = []
        self._step_probes: list[Probe] = []  # those that are called in every step
        self._logging_probes: list[Probe] = []  # those that add metrics to each point
        self._due_steps: float = 0  # the lowest `due_steps` of all probes and the outputs; 0 has them asked anew

    def set_up(self, adapters_probes: Iterable[Probe]) -> None:
        """Put all probes in place."""
        OPEN_RUNS.append(self)
        self.patches.callback(OPEN_RUNS.remove, self)
        self.patches.callback(self._watchdog.stop)
        for probe in (*adapters_probes, *self._common_probes()):
            self.patches.enter_context(probe.patches)
            self._tell([probe], "on_setup")
            # Listed only now, so that a probe whose set-up was interrupted gets no later event.
            self._probes.append(probe)
        self._guard.run(Watchdog.name, self._watchdog.start)
        self.timeline.mark(marks.LEAVE_OUR_WORK)

    def _common_probes(self) -> list[Probe]:
        """Return the probes that every run has, whatever its adapter. Events reach them in this order."""
        run = self.context
        return [
            Sections(run),
            self.traced_steps,
            self._workers,
            Flops(run),
            Metrics(run),
            GarbageCollections(run),
            CompilerPauses(run),
            DriftCauses(run),
            Memory(run),
            ClockJumps(run),
            RunQueue(run),
            RunSettings(run),
            Precision(run),
            Threads(run),
            GpuStatus(run),
            self._first_batches,
            self._tokens,
            *torch_calls(run),
            *(make(self) for make in MORE_PROBES),
        ]

    def start(self) -> None:
        """Begin the steps, the logs and the record. The model and the loaders must exist by now."""
        self.has_started = True
        with self.timeline.our_work():
            self.timeline.clock.follow_stream()  # on a GPU, record the timing events on the current CUDA stream
            self._tell(self._probes, "on_start")
            self._step_probes = [each for each in self._probes if self._guard.run(each.name, each.needs_every_step)]
            self._logging_probes = [each for each in self._probes if type(each).keys_to_log is not Probe.keys_to_log]
            self._recorder.update_facts({"startup_seconds": startup_seconds(self._started)})
            self._outputs.open()
            # From now on, the report of a hang can draw on the other ranks, and also goes to the loggers.
            self._watchdog.hangs.mailbox = self._mailbox
            self._watchdog.hangs.on_hang = self._outputs.points.show_text

    def look_at(self, batch: Any) -> None:
        """Show the probes a batch of the steps, while it is still on the host."""
        self._first_batches.look_at(batch)
        self._tokens.look_at(batch)
        self.wants_batches = self._first_batches.wants_more or self._tokens.wants_more
        # Tokens are counted from attention masks. That probe stops wanting batches if they have none, and then it
        # need not be called in each step either.
        if not self.wants_batches:
            self._step_probes = [probe for probe in self._step_probes if probe is not self._tokens]

    def forget_batches(self) -> None:
        """Discard what ``look_at`` has seen. A plain loop may learn only later that those batches were not training."""
        self._first_batches.restart()
        self._tokens.restart()
        self.wants_batches = True

    def end_step(self, at: marks.Mark | None = None) -> None:
        """Close the open step, which must have a batch, and do the work that is due between steps.

        The step ends now, unless ``at`` is given. An adapter for a plain loop may learn only later that an earlier mark
        was the step's end. It passes that mark as ``at``, and the mark's latest occurrence becomes the end.
        """
        row = self._close_step(at)
        if row and (self.counter.steps >= self._due_steps or self._outputs.is_time_due()):
            self._between_steps(row)

    def _close_step(self, at: marks.Mark | None = None) -> Row | None:
        """Mark the open step's end, and return its row, which has no durations yet. Return None if no step is open."""
        if row := self.counter.row:
            for probe in self._step_probes:
                self._guard.run(probe.name, probe.on_step, row)
            self.timeline.clock.follow_stream()  # the user's code may have changed the CUDA stream
            # `replace_last` is false if the mark has already been turned into a row. The step then ends now.
            if not (at and self.timeline.replace_last(at, marks.STEP_END, row)):
                self.timeline.mark(marks.STEP_END, row)
            self.counter.row = None
            self.counter.steps += 1
        return row

    def _between_steps(self, row: Row) -> None:
        """Run the probes that are due, around the logging, saving and diagnosing. All of it is timed as our cost."""
        steps = self.counter.steps
        last_stamp = self.timeline.last_stamp  # a GPU must have reached this mark before the step can be logged
        self.timeline.mark(marks.ENTER_OUR_WORK)
        due = [probe for probe in self._probes if steps >= probe.due_steps]
        self._tell(due, "after_due_step", steps, row)
        has_new_finding = self._outputs.after_step(steps, int(row["step"]), last_stamp)
        if has_new_finding:  # the diagnosis has found a new problem, so ask for a trace that can name its cause
            self._tell(self._probes, "on_trace_request")
            # That request may have made more probes due.
            due += [probe for probe in self._probes if steps >= probe.due_steps and probe not in due]
        self._tell(due, "before_next_step", steps)
        self._due_steps = min(self._outputs.due_steps, *[probe.due_steps for probe in self._probes])
        self.timeline.mark(marks.LEAVE_OUR_WORK)

    def before_validation(self) -> None:
        """Give the probes their ``on_epoch`` event, which comes before each validation as well as after each epoch."""
        with self.timeline.our_work():
            self._tell(self._probes, "on_epoch")
        self._due_steps = 0  # the probes may have changed their `due_steps`, so ask them after the next step

    def save_if_due(self) -> None:
        """Save during a validation, which may last longer than the job is given to stop."""
        if self._outputs.is_save_due():
            with self.timeline.our_work():
                self._outputs.catch_up()

    def end_epoch(self) -> None:
        """Mark an epoch's end, which closes the row of the time since its last step, and do the work that is due."""
        self.counter.row = None  # an accumulation window that was cut short is no step
        self.timeline.mark(marks.ROW_END, {"epoch_end": 1})
        self.after_epoch()

    def after_epoch(self) -> None:
        """Do the work that is due between epochs, once the epoch's end has been marked."""
        self._due_steps = 0
        with self.timeline.our_work():
            self._tell(self._probes, "on_epoch")
            self._outputs.catch_up()

    def report_so_far(self) -> Report:
        """Return the report of the running run. Only the training thread can bring it up to date first."""
        if get_native_id() == self.timeline.thread:
            self._guard.run(TIMING, self._flush)
        return self._report()

    def seconds_so_far(self) -> dict[str, float]:
        """Return each bucket's seconds up to the last step's end. Only the training thread may call it."""
        self._flush()
        return self._outputs.seconds()

    def _flush(self) -> None:
        with self.timeline.our_work():
            self._outputs.flush()

    def _report(self) -> Report:
        return self._guard.run("the report", self._outputs.report) or Report(stage=self.loop.stage)

    def finish(self) -> None:
        """End a run that went well. The last point is logged now, since the user may close the logger next."""
        with self.timeline.our_work():
            self._tell(self._probes, "on_end")
        if self.loop.stage != "fit":  # an evaluation is a single epoch, which ends here
            self.timeline.mark(marks.ROW_END, {"epoch_end": 1})
        with self.timeline.our_work():
            self._outputs.flush(wait=True)
            self._outputs.points.write_last_point()

    def fail(self, error: BaseException) -> None:
        """Show the probes the exception that ends the run, and stop waiting for a device that may never finish."""
        if self.timeline.thread is not None:  # it is None once timing has stopped
            self._tell(self._probes, "on_failure", error)
            self.timeline.clock.stop_waiting()

    def close(self, failure: BaseException | None) -> Report:
        """Undo all wraps, end the record, and return the report. After an interruption it may be called again.

        If ``counter`` still has an open step, that counts as finished.
        """
        self._guard.run(TIMING, self._collect_last_rows)
        self._guard.run("the last logged point", self._outputs.points.write_last_point)
        self.remove_probes()
        self._guard.run("the end of the record", self._outputs.close, failure)
        return self._report()

    def _collect_last_rows(self) -> None:
        if self.timeline.thread is None:  # timing has stopped
            return
        self._outputs.stop_periodic_work()
        self._close_step()
        # `collect` turns marks into rows. On a GPU, a mark needs an event from a limited pool, and collecting frees
        # those. So collect once before the last mark, which is then sure to get an event, and once after it.
        self._outputs.collect(wait=True)
        self.timeline.mark(marks.ROW_END, {})  # closes the row of the time after the last step
        self._outputs.collect(wait=True)

    def remove_probes(self) -> None:
        """Stop measuring, and undo all wraps. What has been measured is kept."""
        self._guard.run(_REMOVAL, self._undo)

    def _undo(self) -> None:
        self._outputs.stop_periodic_work()
        self._tell(self._probes, "on_stop")
        self.timeline.stop()
        self.timeline.clock.close()
        self.patches.close()

    def present(self, report: Report) -> None:
        """Raise the remaining warnings and print the summary, on rank 0.

        A run that ended before ``start`` has nothing to say, unless it ran out of memory.
        """
        out_of_memory = [finding for finding in report.findings if finding.code == "out-of-memory"]
        if self.loop.rank == 0 and (self.has_started or out_of_memory):
            self._guard.run("the summary", self._outputs.present, report)
        elif out_of_memory:  # this rank's crash will get rank 0 terminated, perhaps before it can report this
            say(f"rank {self.loop.rank}: {in_one_line(out_of_memory[0])}")

    def _tell(self, probes: Sequence[Probe], event: str, *args: Any) -> None:
        """Call the method named ``event`` on each probe, and undo the patches of any probe that has failed."""
        for probe in probes:
            self._guard.run(probe.name, getattr(probe, event), *args)
            # A failed probe's patches would go on measuring a part of what they should, which gives a wrong number.
            if probe.name in self._guard.failed:
                probe.due_steps = Probe.due_steps  # infinity, so it is never due again
                probe.patches.close()

    def _read_in_background(self) -> None:
        """Take the probes' slow readings. This runs in the watchdog's thread, hence the copy of the list."""
        for probe in self._probes.copy():
            self._guard.run(probe.name, probe.in_background)

    def _keys_of_probes(self) -> dict[str, float]:
        keys: dict[str, float] = {}
        for probe in self._logging_probes:
            keys |= self._guard.run(probe.name, probe.keys_to_log) or {}
        return keys

    def _facts_of_probes(self) -> SomeFacts:
        facts: dict[str, object] = {}
        for probe in self._probes:
            facts.update(self._guard.run(probe.name, probe.facts) or {})
        return facts


def _first_facts(run: RunContext, began_ns: int | None) -> RunFacts:
    """Return the facts that identify the run. ``started`` is a Unix time, moved back to ``began_ns`` if given."""
    elapsed_ns = 0 if began_ns is None else run.timeline.clock.now() - began_ns
    facts: RunFacts = {
        "stage": run.loop.stage,
        "rank": run.loop.rank,
        "world_size": run.loop.world_size,
        "started": time.time() - elapsed_ns / 1e9,
        "clock": run.timeline.clock.name,
        "ignore": list(run.options.ignore),
        "host": socket.gethostname(),
    }
    if process := name_process(os.getpid()):
        facts["process"] = process
    return facts
