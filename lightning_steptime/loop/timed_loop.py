"""Sets up, ends and presents the timing (a ``TimedRun``) of a plain training loop."""

import os
from dataclasses import replace

from lightning_steptime.base import mailbox
from lightning_steptime.base.guard import Guard, say
from lightning_steptime.base.patches import Patches
from lightning_steptime.loop.hooks import watch_torch
from lightning_steptime.loop.logs import LogFunction, PlainLogs
from lightning_steptime.loop.plain_loop import PlainLoop, RunLength
from lightning_steptime.loop.schedules import Schedules
from lightning_steptime.loop.steps import StepFinder
from lightning_steptime.measure.clock import clocks
from lightning_steptime.measure.clock.timeline import TIMING
from lightning_steptime.measure.options import Options
from lightning_steptime.measure.probes.loader_starts import LoaderStarts
from lightning_steptime.measure.run import TimedRun
from lightning_steptime.report.model import Report

NO_UPDATE = "no optimizer made an update in this process, so there was no training step to time."


class TimedLoop:
    """The timing of one ``with StepTimer()`` block, or of one script under the `run` command.

    Its owner calls ``start``, runs the user's code, and then calls ``close`` and ``present``.

    The device and the rank are not known until the script has set them up. Whenever they change before training has
    begun, the ``StepFinder`` calls ``_new_run`` again, and the new run keeps the original start time.
    """

    def __init__(
        self, options: Options, length: RunLength, log: LogFunction | None = None, began_ns: int | None = None
    ) -> None:
        self._began_ns = clocks.host_time()() if began_ns is None else began_ns
        self._pid = os.getpid()
        self._guard = Guard()
        self._options = options
        self._patches = Patches()
        self._mailbox: mailbox.Mailbox | None = None
        self.loop = PlainLoop(length)
        self._logs = PlainLogs(log, self._guard)
        self.steps: StepFinder | None = None
        self.expects_training = True
        """Whether the user is to be told if nothing was trained."""

    def start(self) -> None:
        self._guard.on_failure[TIMING] = self._remove
        self._guard.run(TIMING, self._start)

    def _start(self) -> None:
        if dirpath := self._options.dirpath:  # the script may change its working directory
            folder = os.fspath(dirpath)
            self._logs.dirpath = folder if "://" in folder else os.path.abspath(os.path.expanduser(folder))
            self._options = replace(self._options, dirpath=self._logs.dirpath)
        self.loop.refresh_device_and_rank()
        self.steps = StepFinder(self.loop, self._new_run)
        watch_torch(self.steps, self._patches, self._guard)

    def _new_run(self) -> tuple[TimedRun, Schedules, LoaderStarts]:
        loop = self.loop
        if self._mailbox is None:
            self._mailbox = self._guard.run(
                mailbox.PART, mailbox.Mailbox.open, "loop", loop.rank, loop.world_size, False
            )
        run = TimedRun(loop, self._logs, self._options, self._guard, self._mailbox, self._began_ns)
        schedules = Schedules(run.context, loop)
        loader_starts = LoaderStarts(run.context)
        run.set_up([schedules, loader_starts])
        return run, schedules, loader_starts

    def report_so_far(self) -> Report:
        return self.steps.run.report_so_far() if self.steps else Report()

    def close(self, error: BaseException | None) -> Report:
        """Undo all wraps, end the record, and return the report. ``error`` is what has ended the block, if anything."""
        if self.steps is None or os.getpid() != self._pid:  # a forked child must not end its parent's record
            self.steps = None
            return Report()
        failure = None if isinstance(error, SystemExit) and not error.code else error
        try:
            self._guard.run(TIMING, self.steps.finish, failure)
            self._patches.close()
            return self.steps.run.close(failure)
        finally:
            self._remove()

    def _remove(self) -> None:
        self._patches.close()
        if self.steps:
            self.steps.run.remove_probes()

    def present(self, report: Report) -> None:
        """Raise the remaining warnings, print the summary, and end the logs."""
        if steps := self.steps:
            steps.run.present(report)
            expects_update = self.expects_training and not steps.has_stood_aside and TIMING not in self._guard.failed
            if expects_update and not steps.run.has_started and self.loop.rank == 0 and report.ending == "complete":
                say(NO_UPDATE)
        self._logs.close()
