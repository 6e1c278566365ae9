"""Keeps one rank's rows and facts: in a digest for the live report, and in the record on disk."""

import time
from collections.abc import Callable
from threading import Event, RLock, Thread
from typing import Any, cast

from lightning_steptime.faults import Guard
from lightning_steptime.measure.timeline import Timeline
from lightning_steptime.record.buckets import LR, Row
from lightning_steptime.record.digest import Digest, to_columns
from lightning_steptime.record.schema import Facts
from lightning_steptime.record.writer import RecordWriter, name_next_run

RECORD = "the run record"

STALL_S = 3.0
"""After so long without a save, another thread writes what the training thread has measured since."""


class Recorder:
    """Takes rows from the timeline, and saves them."""

    def __init__(self, timeline: Timeline, guard: Guard, current_facts: Callable[[], Facts]) -> None:
        self.digest = Digest()
        self.lock = RLock()
        """Held while rows move or the digest changes, for another thread that reads them."""
        self.rows: list[Row] = []
        self.place: tuple[str, str] | None = None
        """The record's folder and the run's name in it. Rank 0 chooses for all."""
        self._timeline, self._guard, self._current_facts = timeline, guard, current_facts
        self._saved_rows, self._saved_at = 0, time.monotonic()
        self._writer: RecordWriter | None = None
        self._new_facts: dict[str, Any] = {}
        self._last_preview: tuple[int, str] | None = None
        self._has_ended, self._watcher = Event(), Thread(target=self._watch, name="lightning-steptime", daemon=True)

    @property
    def bytes_written(self) -> int:
        return self._writer.bytes_written if self._writer else 0

    def choose_place(self, folder: str, stage: str) -> None:
        self.place = folder, name_next_run(folder, stage)

    def open(self, rank: int) -> None:
        if self.place:
            self._writer = RecordWriter(*self.place, rank)
            self._watcher.start()

    def learn(self, facts: Facts) -> None:
        changed = {name: value for name, value in facts.items() if self.digest.facts.get(name) != value}
        self.digest.facts.update(cast(Facts, changed))
        self._new_facts.update(changed)

    def collect(self, wait: bool) -> list[Row]:
        """The rows that have been completed since the last call."""
        with self.lock:
            rows = self._timeline.collect(wait)
            clock = self._timeline.clock
            for row in rows if clock.name != "host" else ():
                for name in [name for name, lr in row.items() if name.startswith(LR) and not isinstance(lr, float)]:
                    lr = row.pop(name)
                    if not clock.fallback:  # the step's last event has finished, and so has the copy to the host
                        row[name] = float(lr)
            if clock.fallback:
                self.learn({"device_fallback": clock.fallback})
            self.rows += rows
        return rows

    def save(self, last: bool = False) -> None:
        """Brings the record up to date."""
        self.learn(self._current_facts())
        with self.lock:
            unsaved, self._saved_rows, self._saved_at = self.rows[self._saved_rows :], len(self.rows), time.monotonic()
            if self._writer and (unsaved or self._new_facts or last):
                facts, self._new_facts, self._last_preview = cast(Facts, self._new_facts), {}, None
                self._guard.attempt(RECORD, self._writer.write, facts, to_columns(unsaved), last)

    def flush(self, last: bool = False) -> None:
        """The digest too. Its array work has a price per call, so it waits until it is needed."""
        self.save(last)
        with self.lock:
            columns, self.rows, self._saved_rows = to_columns(self.rows), [], 0
            self.digest.add(columns)

    def stop_watching(self) -> None:
        self._has_ended.set()
        if self._watcher.is_alive():
            self._watcher.join(STALL_S)

    def _watch(self) -> None:
        while not self._has_ended.wait(STALL_S / 4):
            if time.monotonic() - self._saved_at > STALL_S:
                self._guard.run("the saving of a stalled run", self._save_preview)

    def _save_preview(self) -> None:
        """The training thread saves only between steps, and a stalled job is usually killed before it gets there."""
        with self.lock:
            rows, bucket = self._timeline.preview()
            rows = self.rows[self._saved_rows :] + rows
            if self._writer and not self._has_ended.is_set() and (len(rows), bucket) != self._last_preview:
                self._last_preview, self._saved_at = (len(rows), bucket), time.monotonic()
                self._new_facts["last_seen_in"] = None  # for the next chunk
                rows = [{name: value for name, value in row.items() if isinstance(value, int | float)} for row in rows]
                self._guard.attempt(RECORD, self._writer.write, {"last_seen_in": bucket}, {}, False, to_columns(rows))
