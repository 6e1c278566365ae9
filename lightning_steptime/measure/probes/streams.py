"""Chooses which of a GPU's streams the buckets are measured on."""

from lightning_steptime.lightning.namespaces import is_users
from lightning_steptime.measure.clock.event_clock import EventClock
from lightning_steptime.measure.probe import Probe
from lightning_steptime.record.buckets import Row


class LoopStream(Probe):
    """Keeps the events on the training loop's stream, also if the user's code sets another for good."""

    name = "the choice of a stream"

    def on_start(self) -> None:
        self.on_step({})
        strategy = self.run.trainer.strategy
        may_capture = is_users(type(strategy)) or is_users(type(strategy.precision_plugin))
        if isinstance(clock := self.timeline.clock, EventClock) and not may_capture:
            clock.assume_no_capture_in_loop()

    def needs_every_step(self) -> bool:
        return isinstance(self.timeline.clock, EventClock)

    def on_step(self, row: Row) -> None:
        if isinstance(clock := self.timeline.clock, EventClock):
            clock.follow_stream()
