"""Keeps one rank's rows and facts: in a digest for the live report, and in the record on disk."""

import time
from typing import Any

from lightning_steptime.faults import Guard
from lightning_steptime.record.buckets import Row
from lightning_steptime.record.digest import Digest, to_columns
from lightning_steptime.record.writer import RecordWriter

PART = "the run record"

_CLOCK_JUMP_S = 0.5


class Recorder:
    def __init__(self, guard: Guard) -> None:
        self.digest = Digest()
        self.rows: list[Row] = []
        self.writer: RecordWriter | None = None
        self._guard = guard
        self._new_facts: dict[str, Any] = {}
        self._wall_offset = time.time() - time.monotonic()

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

    def flush(self, last: bool = False) -> None:
        columns, self.rows = to_columns(self.rows), []
        self.digest.add(columns)
        if self.writer and (columns or self._new_facts or last):
            facts, self._new_facts = self._new_facts, {}
            self._guard.run(PART, self.writer.write, facts, columns, last)
