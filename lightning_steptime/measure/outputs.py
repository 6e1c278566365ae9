"""Decides when a run's measurements are logged, saved, sent to other ranks and diagnosed, and ends the run's output.

During a step, the timeline only stores timestamps. All other work would be too costly to do for every step, so it is
done between steps, each job at its own pace:

- Collecting turns the stored timestamps into one row of timings for each step. It is done when a job below needs the
  rows, and at least every 100 steps.
- Logging writes a point (one set of averaged metrics) to the user's loggers, at the logging interval.
- Saving, every 2.5 s, adds the rows to the record on disk and to the digest, a summary in memory. It also stores the
  facts, which are values for the whole run, such as its settings.
- Exchanging sends each rank's totals to rank 0 through the mailbox, a key-value store. ``peers.py`` sets the steps.
- Reviewing diagnoses the digest so far, and warns of problems. ``Alerts`` sets the times, at growing intervals.

After each round, ``due_steps`` and ``is_time_due`` say when the next job is due, so most steps do none of this.
This file also chooses the record's folder, closes the record, builds the report and prints the summary.

``guard.run(part, function)`` keeps our errors out of the training. If the function raises, the call returns None, and
later calls with the same ``part`` are skipped.
"""

import os
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from lightning_steptime.base import mailbox
from lightning_steptime.base.guard import write_out
from lightning_steptime.base.mailbox import Mailbox
from lightning_steptime.diagnosis import diagnose
from lightning_steptime.measure import peers
from lightning_steptime.measure.alerts import Alerts
from lightning_steptime.measure.clock.timeline import TIMING
from lightning_steptime.measure.logs.logged_points import LoggedPoints
from lightning_steptime.measure.loop import Logs
from lightning_steptime.measure.probe import RunContext
from lightning_steptime.measure.recorder import Recorder
from lightning_steptime.record.endings import COMPLETE, RUNNING
from lightning_steptime.record.schema import SomeFacts
from lightning_steptime.record.writer import name_next_run
from lightning_steptime.record.writer_thread import RECORD
from lightning_steptime.report.building import build_report
from lightning_steptime.report.model import Report
from lightning_steptime.report.render.text import closing_text

T = TypeVar("T")

_SAVE_INTERVAL_NS = 2_500_000_000  # a killed run loses no more than this
_PROGRESS_BAR_INTERVAL_NS = 250_000_000  # about as often as a bar is redrawn
_STEPS_PER_COLLECTION = 100  # more at once would lengthen one step too much, and fewer would cost more in all
# TensorBoard gets a picture of where the time goes. Drawing takes some 20 ms, so the pauses grow with the run.
_FIRST_PICTURE_NS = 20_000_000_000
_LONGEST_PICTURE_PAUSE_NS = 600_000_000_000
_SHORT_WAIT_S = 1.0  # for the storage, when other ranks or an interrupted user are waiting for us


class Outputs:
    """Does a run's periodic work between its steps: logging, saving, posting to other ranks, and diagnosing.

    ``TimedRun`` calls ``open`` at the first epoch. It calls ``after_step`` once ``due_steps`` is reached or
    ``is_time_due``, and ``catch_up`` outside steps. At the end it calls ``close``, ``report`` and ``present``.
    """

    def __init__(
        self, run: RunContext, logs: Logs, recorder: Recorder, box: Mailbox | None, facts: Callable[[], SomeFacts]
    ) -> None:
        self.points = LoggedPoints(run, logs)
        self.due_steps = 0
        """The count of steps after which ``after_step`` next has work, unless ``is_time_due`` is true earlier."""
        self._due_ns = 0  # like all the times below, a reading of `_now`, in nanoseconds
        self._run = run
        self._rank = run.loop.rank
        self._guard = run.guard
        self._logs = logs
        self._recorder = recorder
        self._current_facts = facts
        self._now = run.timeline.clock.now
        self._alerts = Alerts()
        self._shown_findings: set[str] = set()
        # A point that is due stays pending until the GPU has finished its step. See `_collect_if_due`.
        self._pending_step: int | None = None
        self._pending_stamp: Any = None
        self._collected_steps = 0  # the count of steps at the last collection by `_collect_if_due`
        self._next_save = self._now() + _SAVE_INTERVAL_NS
        self._next_review = self._next_save
        self._began = self._now()
        self._next_picture = self._began + _FIRST_PICTURE_NS
        self._is_busy = False
        self._is_closed = False
        self._peers = peers.Peers(box) if box else None
        # All ranks write into one folder. Rank 0 chooses the folder here, and the other ranks read it in `_open`.
        self._folder = run.guard.run(RECORD, self._choose_folder) if self._rank == 0 else None
        if box and self._rank == 0:
            run.guard.run(mailbox.PART, box.post, "record folder", self._folder)

    def _choose_folder(self) -> str | None:
        """Return the record's folder or URL: the ``dirpath`` option, or else the loggers' folder, if there is one."""
        dirpath = self._run.options.dirpath
        folder = self._logs.folder() if dirpath is None else os.fspath(dirpath)
        if folder is None or "://" in folder:
            return folder
        # The user's code may change the working directory before the first write.
        return os.path.abspath(os.path.expanduser(folder))

    def _exclusively(self, work: Callable[..., T], *args: Any) -> T | None:
        """Do the work, or skip it and return None if such work, or a call of the clock, is already under way.

        That happens when the user's signal handler interrupts us and calls back in, for example to get a report.
        """
        if self._is_busy or self._run.timeline.clock.is_busy:
            return None
        try:
            self._is_busy = True
            return work(*args)
        finally:
            self._is_busy = False

    def stop_periodic_work(self) -> None:
        """Make ``_exclusively`` skip all later work. The run's end then calls ``collect`` and ``close`` directly."""
        self._is_busy = True

    def open(self) -> None:
        """Begin the record and the logs. Call it at the first epoch, so that a run without one leaves no file."""
        self._exclusively(self._open)

    def _open(self) -> None:
        if self._peers and self._rank != 0:
            self._folder = self._guard.run(mailbox.PART, self._peers.mailbox.read, "record folder")
            if self._folder is None and self._run.options.dirpath:  # in a plain loop, rank 0 may not be here yet
                self._folder = self._guard.run(RECORD, self._choose_folder)
        if self._folder:
            # Naming may wait for the storage or for rank 0, so the record's writer thread makes this call later.
            name_run = partial(name_next_run, self._folder, self._run.loop.stage)
            if self._peers:
                name_run = partial(self._peers.agree_on_name, name_run)
            self._guard.run(RECORD, self._recorder.open, self._folder, name_run, self._rank)
        self.points.open()
        self._save()
        self._next_review = self._alerts.start(self._now())

    def is_time_due(self) -> bool:
        return self._now() >= self._due_ns

    def is_save_due(self) -> bool:
        return self._now() >= self._next_save

    def request_review(self) -> None:
        self._next_review = self._now()
        self._due_ns = self._next_review

    def after_step(self, steps: int, logging_step: int, last_stamp: Any) -> bool:
        """Do what is due after a step. Return True if a review found a new problem, so that the caller traces a step.

        ``steps`` counts the steps of this run. ``logging_step`` is the step's number on the loggers' axis, which starts
        at 0 and is higher in a resumed run. ``last_stamp`` is the timestamp of the step's end. On a GPU it holds a CUDA
        event, so the clock can tell whether the GPU has finished that step.
        """
        if steps < self.due_steps and not self.is_time_due():
            return False
        return bool(self._exclusively(self._do_due_work, steps, logging_step, last_stamp))

    def _do_due_work(self, steps: int, logging_step: int, last_stamp: Any) -> bool:
        is_reviewing = self._now() >= self._next_review
        is_posting = self._peers is not None and peers.posts_at(steps)
        # Reviews and posts read the digest, and only a save brings the digest up to date.
        is_saving = is_reviewing or is_posting or self.is_save_due()
        self._collect_if_due(steps, logging_step, last_stamp, is_saving)
        if is_saving:
            self._save()
        if self._peers:
            self._exchange(self._peers, steps, is_reviewing)
        has_new_finding = False
        if is_reviewing:
            self._next_review = self._alerts.next_review(self._now())
            has_new_finding = bool(self._guard.run("the warnings during the run", self._review))
        self._plan_next_work(steps, logging_step)
        return has_new_finding

    def _collect_if_due(self, steps: int, logging_step: int, last_stamp: Any, is_saving: bool) -> None:
        """Collect the rows if a point, a save or the progress bar needs them, or if many steps have piled up.

        Collecting also writes each point whose steps are all complete. But the GPU runs behind the host, and we never
        wait for it here. So a point that is due is noted in ``_pending_step``, and ``_pending_stamp`` is polled after
        each step. With an interval of 50, the point of step 49 may thus be written after step 51.

        If the GPU is a whole interval behind, step 99 falls due while step 49 is pending. ``_pending_step`` becomes 99,
        but the stamp of step 49 is kept, so that the earlier point is still written as soon as possible.
        """
        interval = self.points.interval
        if interval and (logging_step + 1) % interval == 0:
            if self._pending_step is None:
                self._pending_stamp = last_stamp
            self._pending_step = logging_step
        is_point_ready = self._pending_step is not None and self._run.timeline.clock.has_passed(self._pending_stamp)
        has_many_steps = steps >= self._collected_steps + _STEPS_PER_COLLECTION
        if is_point_ready or has_many_steps or is_saving or self._run.options.progress_bar:
            self._collected_steps = steps
            self.collect()
        if self._pending_step is not None and is_point_ready:
            is_written = self._pending_step <= self.points.last_step
            # If the latest point is not written, the stamp was an earlier point's. Poll the current step's stamp next.
            self._pending_step, self._pending_stamp = (None, None) if is_written else (self._pending_step, last_stamp)

    def _exchange(self, ranks: peers.Peers, steps: int, is_reviewing: bool) -> None:
        """Post this rank's totals to the other ranks, and on rank 0 read theirs, if either is due."""
        if peers.posts_at(steps):
            self._guard.run(mailbox.PART, ranks.post, self._recorder.digest)
        # `read_some` reads at most RANKS_AT_ONCE ranks. `is_reading` stays true until all ranks have had their turn.
        if self._rank == 0 and (is_reviewing or peers.reads_at(steps) or ranks.is_reading):
            self._guard.run(mailbox.PART, ranks.read_some)
            # The metrics that compare the ranks go into the next point. They are set at each scheduled read.
            # In a larger world that read covers only the first ranks, so they are set again after every read.
            if peers.reads_at(steps) or self._run.loop.world_size > peers.RANKS_AT_ONCE:
                self.points.rank_keys = ranks.keys_to_log()

    def _plan_next_work(self, steps: int, logging_step: int) -> None:
        """Set the count of steps and the time at which ``after_step`` next has work, whichever comes first."""
        due = [self._collected_steps + _STEPS_PER_COLLECTION]
        if interval := self.points.interval:
            due.append(steps + interval - (logging_step + 1) % interval)  # the next point
        if self._peers:
            due.append(peers.next_exchange(steps))
        if self._pending_step is not None or (self._peers and self._peers.is_reading):
            due.append(steps + 1)  # poll the GPU again, or read the next ranks
        self.due_steps = min(due)
        self._due_ns = min(self._next_save, self._next_review)
        if self._run.options.progress_bar:
            self._due_ns = min(self._due_ns, self._now() + _PROGRESS_BAR_INTERVAL_NS)

    def _gather_facts(self) -> None:
        self._recorder.update_facts({**self._current_facts(), **self.points.facts()})

    def _save(self) -> None:
        self._next_save = self._now() + _SAVE_INTERVAL_NS
        self._gather_facts()
        self._recorder.save()

    def _review(self) -> bool:
        """Diagnose this rank's rows, on rank 0 with what the others posted, and tell whether a finding is new."""
        digest = self._recorder.digest
        diagnosis = diagnose(digest, RUNNING, self._peers.others if self._peers else [])
        findings = diagnosis.findings
        has_new_finding = self._alerts.review(findings, digest.rank_totals())
        if self._peers and self._rank != 0:  # only rank 0 shows findings
            self._guard.run(mailbox.PART, self._peers.post_diagnosis, digest, diagnosis.totals)
            return has_new_finding
        if self._now() >= self._next_picture:
            self._next_picture = self._now() + min(_LONGEST_PICTURE_PAUSE_NS, self._now() - self._began)
            self.points.show_picture(self._draw)
        # These are the findings that the user has been warned of. A new one is recorded and shown in TensorBoard.
        announced = self._alerts.announced(findings)
        if announced.keys() - self._shown_findings:
            self._shown_findings.update(announced)
            self._recorder.record_now({"warned": self._alerts.warned})
            self.points.show_text("\n\n".join(map(str, announced.values())))
        return has_new_finding

    def _draw(self) -> bytes:
        from lightning_steptime.report.render.picture import picture  # only a run with TensorBoard needs Pillow

        return picture(self._recorder.digest)

    def collect(self, wait: bool = False) -> None:
        """Turn the finished steps into rows, and log the points that they complete.

        ``wait`` is for the run's end. It first waits for the device to finish its steps.
        """
        self.points.add(self._recorder.collect(wait))

    def catch_up(self) -> None:
        """Bring the loggers up to date, and the record if that is due. Call it outside steps."""
        self.due_steps = 0  # so that the next `after_step` plans afresh
        self._exclusively(self.collect)
        if self.is_save_due():
            self._exclusively(self._save)

    def flush(self, wait: bool = False) -> None:
        """Bring the loggers, the record and the digest up to date."""
        self._exclusively(self.collect, wait)
        self._exclusively(self._save)

    def seconds(self) -> dict[str, float]:
        """Return the seconds in each phase, such as ``data``, up to the last save."""
        return self._recorder.digest.rank_totals().seconds

    def report(self) -> Report:
        report = build_report(self._recorder.digest, self._peers.others if self._peers else [])
        return report if self._is_closed else replace(report, ending=RUNNING)

    def close(self, failure: BaseException | None) -> None:
        """End the record, also after a fault of ours, to keep what was measured before the fault.

        ``failure`` is the exception that ended the training, if any. The wait for the storage may be interrupted, as by
        Ctrl-C, and the caller may then call again. A second call only finishes the record, and waits briefly.
        """
        recorder = self._recorder
        if self._is_closed:
            recorder.close(_SHORT_WAIT_S)
            return
        self._guard.run("the last facts", self._gather_facts)
        ending = COMPLETE if failure is None else type(failure).__name__
        recorder.update_facts({"ending": ending, "timing_failed": TIMING in self._guard.failed})
        self._is_closed = True
        if self._peers:
            self._guard.run(mailbox.PART, self._finish_with_peers, self._peers, ending)
        recorder.close()

    def _finish_with_peers(self, ranks: peers.Peers, ending: str) -> None:
        """Send this rank's final totals to rank 0, which adds the totals of all other ranks to its record.

        Rank 0 saves its rows before it waits for the others, and keeps its record open for their totals. Any other
        rank ends its record first, so that it can tell rank 0 the size of its file.
        """
        recorder = self._recorder
        is_gathering = self._rank == 0
        is_last_save = not is_gathering
        has_failed = ending != COMPLETE
        self._guard.run("the last chunk of the record", recorder.save, is_last_save)
        file_bytes = 0 if is_gathering else recorder.wait_for_storage(_SHORT_WAIT_S)
        totals = self._guard.run("the report", lambda: diagnose(recorder.digest, ending).totals)
        ranks.finish(replace(totals or recorder.digest.rank_totals(), final=True, file_bytes=file_bytes), has_failed)
        recorder.update_facts({"peers": [dict(vars(totals)) for totals in ranks.others]})

    def present(self, report: Report) -> None:
        """Raise the warnings that have not been raised yet, and print the summary."""
        self._alerts.announce_rest(report.findings)
        if report.steps > 1:
            self.points.show_picture(self._draw)
        self.points.show_text(str(report), "summary")
        if self._run.options.summary:
            write_out(
                sys.stderr if self._run.options.uses_stderr else sys.stdout,
                closing_text(report, self._folder, self._recorder.is_stored()),
            )
