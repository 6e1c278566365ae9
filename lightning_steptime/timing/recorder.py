"""Keeps one rank's rows and facts: in a digest for the live report, and in the record on disk."""

import time
from collections.abc import Callable
from threading import RLock
from typing import Any

from lightning_steptime.faults import Guard
from lightning_steptime.record.buckets import Row
from lightning_steptime.record.digest import Digest, to_columns
from lightning_steptime.record.writer import RecordWriter, name_next_fit

RECORD = "the run record"

_CLOCK_JUMP_S = 0.5


class Recorder:
    def __init__(self, guard: Guard, current_facts: Callable[[], dict[str, Any]]) -> None:
        self.digest = Digest()
        self.lock = RLock()
        """Held while the digest changes, for a thread that reads it."""
        self.rows: list[Row] = []
        self.place: tuple[str, str] | None = None
        """The record's folder and the fit's name in it. Rank 0 chooses for all."""
        self._saved_rows = 0
        self._writer: RecordWriter | None = None
        self._guard, self._current_facts = guard, current_facts
        self._new_facts: dict[str, Any] = {}
        self._wall_offset = time.time() - time.monotonic()

    @property
    def bytes_written(self) -> int:
        return self._writer.bytes_written if self._writer else 0

    def choose_place(self, folder: str) -> None:
        self.place = folder, name_next_fit(folder)

    def open(self, rank: int) -> None:
        if self.place:
            self._writer = self._guard.run(RECORD, RecordWriter, *self.place, rank)

    def learn(self, **facts: Any) -> None:
        changed = {name: value for name, value in facts.items() if self.digest.facts.get(name) != value}
        self.digest.facts.update(changed)
        self._new_facts.update(changed)

    def watch_wall_clock(self) -> None:
        # Read twice: being descheduled between the two clocks looks like a jump, but only once.
        if abs(time.time() - time.monotonic() - self._wall_offset) > _CLOCK_JUMP_S:
            jump = time.time() - time.monotonic() - self._wall_offset
            if abs(jump) > _CLOCK_JUMP_S:
                self._wall_offset += jump
                if abs(jump) > abs(self.digest.facts.get("clock_jump", 0)):
                    self.learn(clock_jump=round(jump, 3))

    def save(self, last: bool = False) -> None:
        """Brings the record up to date."""
        self.learn(**self._guard.run("the gathering of facts", self._current_facts) or {})
        unsaved, self._saved_rows = self.rows[self._saved_rows :], len(self.rows)
        if self._writer and (unsaved or self._new_facts or last):
            facts, self._new_facts = self._new_facts, {}
            self._guard.run(RECORD, self._writer.write, facts, to_columns(unsaved), last)

    def flush(self, last: bool = False) -> None:
        """The digest too. Its array work has a price per call, so it waits until it is needed."""
        self.save(last)
        columns, self.rows, self._saved_rows = to_columns(self.rows), [], 0
        with self.lock:
            self.digest.add(columns)
