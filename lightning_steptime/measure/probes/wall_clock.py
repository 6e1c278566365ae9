"""Detects jumps of the wall clock. They affect timestamps only, since our durations come from other clocks."""

import time

from lightning_steptime.measure.probe import Probe
from lightning_steptime.record.buckets import Row
from lightning_steptime.record.schema import MachineFacts

_JUMP_S = 0.5


class ClockJumps(Probe):
    """Notes the largest jump of the wall clock, compared with the monotonic clock."""

    name = "the watch on the wall clock"

    def on_setup(self) -> None:
        self._offset = time.time() - time.monotonic()
        self._largest = 0.0

    def on_step(self, row: Row) -> None:
        # Read twice: being descheduled between the two clocks looks like a jump, but only once.
        if abs(time.time() - time.monotonic() - self._offset) > _JUMP_S:
            jump = time.time() - time.monotonic() - self._offset
            if abs(jump) > _JUMP_S:
                self._offset += jump
                self._largest = max(self._largest, round(jump, 3), key=abs)

    def facts(self) -> MachineFacts:
        self.on_step({})
        return {"clock_jump": self._largest} if self._largest else {}
