"""The base class of probes. A probe makes one kind of measurement, and is told of a run's events.

It adds marks (timestamped events) to the timeline, columns to a step's row of numbers, or facts (values that describe
the whole run). The guard catches its errors. A review is a diagnosis of the run so far.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from lightning_steptime.base.device import Device
from lightning_steptime.base.guard import Guard
from lightning_steptime.base.patches import Patches
from lightning_steptime.measure.clock.timeline import Timeline
from lightning_steptime.measure.collectives import Collectives
from lightning_steptime.measure.loop import Loop
from lightning_steptime.measure.memory.meter import MemoryMeter
from lightning_steptime.measure.options import Options
from lightning_steptime.measure.steps import StepCounter
from lightning_steptime.record.buckets import Row
from lightning_steptime.record.schema import SomeFacts

T = TypeVar("T")


@dataclass(frozen=True)
class RunContext:
    """The parts of a timed run that its probes share."""

    loop: Loop
    options: Options
    timeline: Timeline
    guard: Guard
    device: Device
    memory: MemoryMeter
    counter: StepCounter
    collectives: Collectives
    record_now: Callable[[SomeFacts], None]
    """Writes facts at once, for those that must be on disk even if the process is killed in this step."""
    request_review: Callable[[], None]
    """Asks for a review after this step, for a problem that cannot wait for the next review."""


class Probe:
    """One measurement of a run. A subclass overrides the events that it needs, and ``TimedRun`` calls them.

    The order is ``on_setup``, ``on_start``, the step and epoch events, ``on_end`` or ``on_failure``, and ``on_stop``.
    Patch functions only through ``patches``: if a method raises, they are undone, and the other probes go on.
    """

    name: str
    """What the warning calls this probe if it has to be switched off."""
    due_steps: float = math.inf
    """The count of steps after which ``after_due_step`` and ``before_next_step`` are next called. The probe sets it."""

    def __init__(self, run: RunContext) -> None:
        self.run = run
        self.loop = run.loop
        self.timeline = run.timeline
        self.patches = Patches()

    def on_setup(self) -> None:
        """Begin to measure. The model, the loaders and the optimizers may not exist yet."""

    def on_start(self) -> None:
        """Act as the first epoch begins, when the model and the loaders exist."""

    def needs_every_step(self) -> bool:
        """Tell whether ``on_step`` has anything to do in this run. It is asked once, after ``on_start``."""
        return type(self).on_step is not Probe.on_step

    def on_step(self, row: Row) -> None:
        """Add columns other than durations to the step that is ending. It runs in every step, so it must be quick."""

    def after_due_step(self, steps: int, row: Row) -> None:
        """Act after the step that ``due_steps`` named, before the logging and saving. Columns may still be added."""

    def before_next_step(self, steps: int) -> None:
        """Act after that logging and saving, just before the next step."""

    def on_epoch(self) -> None:
        """Act before each validation of a fit, and after each epoch."""

    def on_trace_request(self) -> None:
        """Take a closer look soon, since a review has found a new problem and will want to name its cause."""

    def in_background(self) -> None:
        """Do a slow reading. The watchdog's thread calls it several times a second."""

    def on_end(self) -> None:
        """Act after the last step, if the run gets that far."""

    def on_failure(self, error: BaseException) -> None:
        """Look at the exception that ends the run, without keeping it."""

    def on_stop(self) -> None:
        """Act however the run has ended, before ``patches`` are undone."""

    def keys_to_log(self) -> dict[str, float]:
        """Return metrics that go into the point which is being logged."""
        return {}

    def facts(self) -> SomeFacts:
        """Return what this probe has found out about the whole run so far."""
        return {}

    def guarded(self, function: Callable[..., T], *args: Any) -> T | None:
        """Run code of this probe from inside a wrap or a hook, so that its errors do not reach the caller."""
        return self.run.guard.run(self.name, function, *args)
