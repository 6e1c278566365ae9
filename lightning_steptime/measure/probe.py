"""A probe is one measurement. `probe_list.py` lists them all."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from lightning_steptime.base.device import Device
from lightning_steptime.base.guard import Guard
from lightning_steptime.base.patches import Patches
from lightning_steptime.lightning.namespaces import LightningModule, Trainer
from lightning_steptime.measure.clock.timeline import Timeline
from lightning_steptime.measure.collectives import Collectives
from lightning_steptime.measure.memory.meter import MemoryMeter
from lightning_steptime.record.buckets import STAGES, Row
from lightning_steptime.record.schema import Facts

T = TypeVar("T")


@dataclass(frozen=True)
class RunContext:
    """What a probe may know of the run that it measures."""

    stage: str
    timeline: Timeline
    guard: Guard
    trainer: Trainer
    module: LightningModule
    device: Device
    memory: MemoryMeter
    shapes: dict[tuple[int, ...], int]
    """How many batches have had each shape so far."""
    collectives: Collectives
    rank: int
    world_size: int
    is_manual: bool
    traces_lines: bool
    hang_after: float | None
    steps_done: Callable[[], int]
    """It counts the open step too, once its update has been made."""
    record_now: Callable[[Facts], None]
    """It is for facts that must be on disk even if the process is killed in this step."""
    ask_for_review: Callable[[], None]
    """It has the facts saved and the run reviewed now, for a problem that cannot wait."""


class Probe:
    """Installs itself through ``patches``, marks the timeline, and gives facts for the record.

    Each method runs under the guard. If one fails, the probe's patches are undone and the others go on.
    """

    name: str
    """Its name in the warning that says "switched off ..."."""
    stages: tuple[str, ...] = STAGES
    due_steps: float = math.inf
    """The count of steps after which it next needs ``after_due_step`` and ``before_next_step``."""

    def __init__(self, run: RunContext) -> None:
        self.run = run
        self.timeline = run.timeline
        self.patches = Patches()

    def on_setup(self) -> None:
        """Begin, before the model is set up and before a sanity check."""

    def on_start(self) -> None:
        """Go on as the first epoch begins, when the wrapped model, the loaders and the optimizers exist."""

    def needs_every_step(self) -> bool:
        """Tell whether ``on_step`` has anything to do in this run. It is asked after ``on_start``."""
        return type(self).on_step is not Probe.on_step

    def on_step(self, row: Row) -> None:
        """Add columns that are no durations to a step that is ending. This is the hot path."""

    def after_due_step(self, steps: int, row: Row) -> None:
        """Act after the step that ``due_steps`` named, before our other work there. Columns may still be added."""

    def before_next_step(self, steps: int) -> None:
        """Act after our other work between those two steps."""

    def on_epoch(self) -> None:
        """Act before each validation in a fit, and after each epoch."""

    def on_finding(self) -> None:
        """Act on a problem that a review has seen for the first time, and that the next one may announce."""

    def on_end(self) -> None:
        """Act after the last step, if the run gets that far."""

    def on_failure(self, error: BaseException) -> None:
        """Look at the exception that ends the run. It must not be kept."""

    def on_stop(self) -> None:
        """Act in the training thread, however the run has ended. Another thread then undoes ``patches``."""

    def facts(self) -> Facts:
        """Return what is true of the whole run so far."""
        return {}

    def guarded(self, function: Callable[..., T], *args: Any) -> T | None:
        """Run code of the probe's that the user's code or Lightning calls."""
        return self.run.guard.run(self.name, function, *args)
