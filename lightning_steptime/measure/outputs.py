"""Where a run's rows go, and when: the loggers, the record, the other ranks, and the user's attention."""

import os
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from lightning_steptime.base import mailbox
from lightning_steptime.base.guard import write_out
from lightning_steptime.diagnosis import Diagnosis
from lightning_steptime.lightning.logs import loggers
from lightning_steptime.measure import peers
from lightning_steptime.measure.alerts import Alerts
from lightning_steptime.measure.clock.timeline import TIMING
from lightning_steptime.measure.logged_points import LoggedPoints
from lightning_steptime.measure.options import Options
from lightning_steptime.measure.probe import RunContext
from lightning_steptime.measure.recorder import Recorder
from lightning_steptime.record.endings import COMPLETE, RUNNING
from lightning_steptime.record.files import FOLDER
from lightning_steptime.record.schema import Facts
from lightning_steptime.record.writer import name_next_run
from lightning_steptime.record.writer_thread import RECORD
from lightning_steptime.report.building import build_report
from lightning_steptime.report.model import Report
from lightning_steptime.report.render.text import closing_text

_SAVE_NS = 2_500_000_000  # a killed run loses no more than this
_PROGRESS_BAR_NS = 250_000_000
_COLLECT_STEPS = 100  # more at once would lengthen one step too much, and fewer would cost more in all
_SHORT_WAIT_S = 1.0  # for the storage, where other ranks or an interrupted user are waiting for us


class Outputs:
    """Does a run's periodic work, between its steps. It needs ``after_step`` from ``due_steps`` or ``due_ns`` on."""

    def __init__(self, run: RunContext, options: Options, recorder: Recorder, facts: Callable[[], Facts]) -> None:
        self._run = run
        self._guard = run.guard
        self._options = options
        self._recorder = recorder
        self._current_facts = facts
        self._now = run.timeline.clock.now
        self.points = LoggedPoints(run, options)
        self.due_steps = 0
        self.due_ns = 0
        self._alerts = Alerts()
        self._shown: set[str] = set()
        self._owed_point: tuple[int, Any] | None = None  # its step, and the stamp that the device must pass
        self._collected_steps = 0
        self._next_save = self._now() + _SAVE_NS
        self._next_review = self._next_save
        self._is_closed = False
        self.mailbox = run.guard.run(mailbox.PART, mailbox.Mailbox.open, run.trainer, "timing")
        self._peers = peers.Peers(self.mailbox) if self.mailbox else None
        self._folder = run.guard.run(RECORD, self._choose_folder) if run.rank == 0 else None
        if self.mailbox and run.rank == 0:
            run.guard.run(mailbox.PART, self.mailbox.post, "record folder", self._folder)

    def _choose_folder(self) -> str | None:
        if self._options.dirpath is not None:
            folder = os.fspath(self._options.dirpath)
        elif log_dir := loggers.log_dir(self._run.trainer):
            folder = f"{log_dir}/{FOLDER}"
        else:
            return None
        # The user's code may change the working directory before the first write.
        return folder if "://" in folder else os.path.abspath(os.path.expanduser(folder))

    def open(self) -> None:
        """Begin the record. That waits for the first epoch, so that a run which does nothing leaves none."""
        if self.mailbox and self._run.rank:
            self._folder = self._guard.run(mailbox.PART, self.mailbox.read, "record folder")
        if self._folder:
            name_run = partial(name_next_run, self._folder, self._run.stage)
            if self._peers:
                name_run = partial(self._peers.agree_on_name, name_run)
            self._guard.run(RECORD, self._recorder.open, self._folder, name_run, self._run.rank)
        self.points.open()
        self._save()
        self._next_review = self._alerts.start(self._now())

    def after_step(self, steps: int, axis: int, stamp: Any) -> bool:
        """Do what is due after the step that has this number on the logging axis. Tell whether a finding is new."""
        is_reviewing = self._now() >= self._next_review
        is_posting = self._peers is not None and peers.posts_at(steps)
        is_saving = is_reviewing or is_posting or self.save_is_due()
        interval = self.points.interval
        if interval and (axis + 1) % interval == 0:
            self._owed_point = (axis, self._owed_point[1] if self._owed_point else stamp)
        has_point = self._owed_point is not None and self._run.timeline.clock.has_passed(self._owed_point[1])
        if has_point or is_saving or self._options.progress_bar or steps >= self._collected_steps + _COLLECT_STEPS:
            self._collected_steps = steps
            self.collect()
        if self._owed_point and has_point:
            self._owed_point = None if self._owed_point[0] <= self.points.last_step else (self._owed_point[0], stamp)
        if is_saving:
            self._save()
        if self._peers:
            self._exchange(self._peers, steps, is_reviewing)
        has_news = False
        if is_reviewing:
            self._next_review = self._alerts.next_review(self._now())
            has_news = bool(self._guard.run("the warnings during the run", self._review))
        self._plan_next_call(steps, axis)
        return has_news

    def _exchange(self, ranks: peers.Peers, steps: int, is_reviewing: bool) -> None:
        if peers.posts_at(steps):
            self._guard.run(mailbox.PART, ranks.post, self._recorder.digest)
        if self._run.rank == 0 and (is_reviewing or peers.reads_at(steps) or ranks.is_reading):
            self._guard.run(mailbox.PART, ranks.read_some)
            if peers.reads_at(steps) or self._run.world_size > peers.RANKS_AT_ONCE:
                self.points.rank_keys = ranks.keys_to_log()

    def _plan_next_call(self, steps: int, axis: int) -> None:
        due = [self._collected_steps + _COLLECT_STEPS]
        if interval := self.points.interval:
            due.append(steps + interval - (axis + 1) % interval)
        if self._peers:
            due.append(peers.next_exchange(steps))
        if self._owed_point or (self._peers and self._peers.is_reading):
            due.append(steps + 1)
        self.due_steps = min(due)
        self.due_ns = min(self._next_save, self._next_review)
        if self._options.progress_bar:
            self.due_ns = min(self.due_ns, self._now() + _PROGRESS_BAR_NS)

    def _gather_facts(self) -> None:
        self._recorder.update_facts(self._current_facts() | self.points.facts())

    def _save(self) -> None:
        self._next_save = self._now() + _SAVE_NS
        self._gather_facts()
        self._recorder.save()

    def _review(self) -> bool:
        """Diagnose this rank's rows, on rank 0 with what the others posted, and tell whether a finding is new."""
        digest = self._recorder.digest
        diagnosis = Diagnosis(digest, self._peers.others if self._peers else [])
        findings = diagnosis.findings()
        has_news = self._alerts.review(findings, digest.rank_totals())
        if self._peers and self._run.rank:
            self._peers.diagnosed = diagnosis.totals()
            self._guard.run(mailbox.PART, self._peers.post, digest)
        elif (announced := self._alerts.announced(findings)).keys() - self._shown:
            self._shown.update(announced)
            self._recorder.record_now({"warned": self._alerts.warned})
            self.points.show_in_tensorboard("\n\n".join(map(str, announced.values())))
        return has_news

    def collect(self, wait: bool = False) -> None:
        """Bring the loggers up to date. ``wait`` is for the run's end, and waits for the device."""
        self.points.add(self._recorder.collect(wait))

    def ask_for_review(self) -> None:
        self._next_review = self.due_ns = self._now()

    def save_is_due(self) -> bool:
        return self._now() >= self._next_save

    def catch_up(self) -> None:
        """Bring the loggers up to date, and the record if that is due. It is for the times between epochs."""
        self.collect()
        self.due_steps = 0
        if self.save_is_due():
            self._save()

    def flush(self, wait: bool = False) -> None:
        """Bring the loggers, the record and the digest up to date."""
        self.collect(wait)
        self._save()

    def report(self) -> Report:
        report = build_report(self._recorder.digest, self._peers.others if self._peers else [])
        return report if self._is_closed else replace(report, ending=RUNNING)

    def close(self, failure: BaseException | None) -> None:
        """End the record, also after a fault of ours, to keep what was measured before it. It may be called again."""
        recorder = self._recorder
        if self._is_closed:
            recorder.close(_SHORT_WAIT_S)
            return
        self._guard.run("the last facts", self._gather_facts)
        ending = COMPLETE if failure is None else type(failure).__name__
        recorder.update_facts({"ending": ending, "timing_failed": TIMING in self._guard.failed})
        self._is_closed = True
        if self._peers:
            self._guard.run(mailbox.PART, self._finish_with_peers, self._peers, failure is not None)
        recorder.close()

    def _finish_with_peers(self, ranks: peers.Peers, has_failed: bool) -> None:
        """Send this rank's totals. Rank 0's record ends with the others', and its rows are saved before it waits."""
        recorder = self._recorder
        is_gathering = self._run.rank == 0
        self._guard.run("the last chunk of the record", recorder.save, not is_gathering)
        file_bytes = 0 if is_gathering else recorder.wait_for_storage(_SHORT_WAIT_S)
        totals = self._guard.run("the report", lambda: Diagnosis(recorder.digest).totals())
        ranks.finish(replace(totals or recorder.digest.rank_totals(), final=True, file_bytes=file_bytes), has_failed)
        recorder.update_facts({"peers": [dict(vars(totals)) for totals in ranks.others]})

    def present(self, report: Report) -> None:
        """Emit pending warnings and print the summary."""
        self._alerts.announce_rest(report.findings)
        self.points.show_in_tensorboard(str(report), "summary")
        if self._options.summary:
            write_out(sys.stdout, closing_text(report))
