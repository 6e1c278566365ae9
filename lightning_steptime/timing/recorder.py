"""Keeps one rank's rows and facts: in a digest for the live report, and in the record on disk."""

import time
from collections.abc import Callable
from threading import RLock
from typing import Any, cast

from lightning_steptime.faults import Guard
from lightning_steptime.measure.timeline import Timeline
from lightning_steptime.record.buckets import LR, Row
from lightning_steptime.record.digest import Digest, to_columns
from lightning_steptime.record.schema import Columns, Facts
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
        """Those that have not been saved yet."""
        self._undigested: list[Columns] = []
        self.place: tuple[str, str] | None = None
        """The record's folder and the run's name in it. Rank 0 chooses for all."""
        self._timeline, self._guard, self._current_facts = timeline, guard, current_facts
        self._saved_at = time.monotonic()
        self._writer: RecordWriter | None = None
        self._new_facts: dict[str, Any] = {}
        self._last_preview: tuple[int, str] | None = None

    @property
    def bytes_written(self) -> int:
        return self._writer.bytes_written if self._writer else 0

    def choose_place(self, folder: str, stage: str) -> None:
        self.place = folder, name_next_run(folder, stage)

    def open(self, rank: int) -> None:
        if self.place:
            self._writer = RecordWriter(*self.place, rank)

    def learn(self, facts: Facts) -> None:
        with self.lock:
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
            columns, self.rows, self._saved_at = to_columns(self.rows), [], time.monotonic()
            self._undigested += [columns] * bool(columns)
            if self._writer and (columns or self._new_facts or last):
                self.learn({"written": time.time()})
                facts, self._new_facts, self._last_preview = cast(Facts, self._new_facts), {}, None
                self._guard.attempt(RECORD, self._writer.write, facts, columns, last)

    def flush(self, last: bool = False) -> None:
        self.save(last)
        self.digest_saved_rows()

    def digest_saved_rows(self) -> None:
        with self.lock:
            while self._undigested:
                self.digest.add(self._undigested.pop(0))

    def record_now(self, facts: Facts) -> None:
        self.learn(facts)
        self.save_if_stalled(now=True)

    def save_if_stalled(self, now: bool = False) -> None:
        """Any thread may call it, at any point of a step."""
        if self._writer and (now or time.monotonic() - self._saved_at > STALL_S):
            self._save_preview(now)

    def _save_preview(self, has_news: bool) -> None:
        """The training thread saves only between steps, and a stalled job is usually killed before it gets there."""
        with self.lock:
            rows, bucket = self._timeline.preview()
            rows = self.rows + rows
            if self._writer and self._timeline.thread and (has_news or (len(rows), bucket) != self._last_preview):
                self._last_preview, self._saved_at = (len(rows), bucket), time.monotonic()
                facts = cast(Facts, self._new_facts | {"last_seen_in": bucket, "written": time.time()})
                self._new_facts["last_seen_in"] = None  # for the next chunk
                rows = [{name: value for name, value in row.items() if isinstance(value, int | float)} for row in rows]
                self._guard.attempt(RECORD, self._writer.write, facts, {}, False, to_columns(rows))
