"""Passes one rank's measurements on to the two places that keep them.

The digest is a summary in bounded memory, from which the live report is made. The record is the run's file, which a
writer thread stores. Both get the same rows (the timings of one step, or of the time between two) and the same facts
(values that describe the whole run, such as a setting).
"""

import time
from collections.abc import Callable
from functools import partial
from typing import cast

from lightning_steptime.base.guard import Guard
from lightning_steptime.base.signals import atomically
from lightning_steptime.measure.clock.timeline import Timeline
from lightning_steptime.record.digest import Digest
from lightning_steptime.record.schema import Facts, SomeFacts
from lightning_steptime.record.table import EMPTY, Table
from lightning_steptime.record.writer_thread import END_WAIT_S, RECORD, Chunk, WriterThread


class Recorder:
    """The buffer between one rank's timeline and its record and digest.

    Rows move in two stages. ``collect`` takes them from the timeline, as often as the loggers need a point. ``save``
    costs more and is called less often: it passes them on to the digest and, after ``open``, to the record.
    Only the training thread may call ``collect``, ``save`` and ``close``. The watchdog's thread calls ``save_preview``
    while the training thread is stuck. No lock is used, so that training never waits for another thread.
    """

    def __init__(self, timeline: Timeline, guard: Guard) -> None:
        self.digest = Digest()
        """Replaced at each save and never changed, so any thread can read it without a lock."""
        self.saved_at = time.monotonic()
        """When a save or a preview was last tried. The watchdog asks for a preview if that is long ago."""
        self._timeline = timeline
        self._guard = guard
        self._writer: WriterThread | None = None
        self._is_closed = False
        self._facts: Facts = {}
        self._collected: list[Table] = []  # the rows collected since the last save

    def open(self, folder: str, name_run: Callable[[], str], rank: int) -> None:
        """Start the record. The writer thread calls ``name_run``, since choosing a name reads the storage."""
        self._writer = WriterThread(folder, name_run, rank, self._guard, self._timeline.clock.now)

    def update_facts(self, facts: SomeFacts) -> None:
        self._facts.update(cast(Facts, facts))

    def collect(self, wait: bool) -> Table:
        """Keep the newly completed rows for the next save, and return them. With ``wait``, wait for the GPU first."""
        rows = self._timeline.collect(wait, self._collected.append)
        if reason := self._timeline.clock.fallback:  # the GPU's clock had to be replaced by the host's
            self.update_facts({"device_fallback": reason})
        return rows

    def save(self, is_last: bool = False) -> None:
        """Add the collected rows and the current facts to the digest, and queue them for the record."""
        if self._is_closed:
            return
        rows = Table.joined(self._collected)
        facts = self._facts_to_write(last_seen_in=None)
        digest = self.digest.extended(rows.columns(), facts)
        # A signal handler runs between two bytecodes, and may raise. So that this neither loses rows nor saves them
        # twice, the changes are built-in calls, which `atomically` makes with no bytecode between them.
        keep_digest = partial(vars(self).update, digest=digest, _is_closed=is_last)
        changes: list[Callable[[], object]] = [keep_digest, self._collected.clear]
        if self._writer:
            changes += self._writer.calls_to_put(Chunk(facts, rows=rows, unsaved=EMPTY, is_last=is_last))
        atomically(*changes)

    def record_now(self, facts: SomeFacts) -> None:
        """Have facts written at once, in the middle of a step, since the process may not live to see its end."""
        self.update_facts(facts)
        self.save_preview(is_stalled=False, is_urgent=True)

    def save_preview(self, is_stalled: bool, is_urgent: bool = False) -> None:
        """Have the steps since the last save written provisionally, in case the process is killed before the next.

        Readers of the record use these rows only if nothing was written after them. With ``is_stalled``, the record
        also names the bucket that the run is stuck in.
        """
        has_timing_stopped = not self._timeline.thread  # the timeline clears the training thread's id then
        if self._is_closed or not self._writer or has_timing_stopped:
            return
        digest = self.digest
        preview = self._timeline.preview()  # the rows that have not been collected yet
        rows = Table.joined([*self._collected, *preview.rows])
        facts = self._facts_to_write(last_seen_in=preview.progress.position.bucket if is_stalled else None)
        calls = self._writer.calls_to_put(Chunk(facts, rows=EMPTY, unsaved=rows, is_urgent=is_urgent))
        # If the training thread has collected or saved meanwhile, some of these rows would count twice. It is then
        # running again and will save them itself, so the preview is dropped.
        entries_collected_before = preview.collected.entries
        has_collected_since = self._timeline.collected != entries_collected_before
        has_saved_since = self.digest is not digest
        if not (has_collected_since or has_saved_since):
            atomically(*calls)

    def wait_for_storage(self, seconds: float) -> int:
        """Wait for the last save to be stored. Return the record's bytes, or 0 if it is not complete by then."""
        return self._writer.bytes_written if self._writer and self._writer.wait(seconds) else 0

    def is_stored(self) -> bool:
        """Tell whether any of the record has reached its storage."""
        return self._writer is not None and self._writer.bytes_written > 0

    def close(self, seconds: float = END_WAIT_S) -> None:
        """End the record, and warn if the storage does not take it in time. It may be called again."""
        self.save(is_last=True)
        if self._writer and not self._writer.wait(seconds):
            self._guard.attempt(RECORD, _time_out)  # the guard turns the error into its warning of a failed write

    def _facts_to_write(self, last_seen_in: str | None) -> Facts:
        self.saved_at = time.monotonic()
        facts = self._facts.copy()
        facts["last_seen_in"] = last_seen_in
        if self._writer:
            facts["written"] = time.time()
        return facts


def _time_out() -> None:
    raise TimeoutError("its storage has not answered, so its end may be missing")
