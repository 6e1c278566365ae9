"""Records the learning rates that a run's updates use."""

from collections.abc import Sequence
from typing import Any

from lightning_steptime.measure.clock.marks import UPDATED
from lightning_steptime.measure.probe import Probe, RunContext
from lightning_steptime.measure.used_lrs import LRReader, UsedLRs, optimizer_name
from lightning_steptime.record.buckets import LR, Row
from lightning_steptime.record.lr_curve import described
from lightning_steptime.record.schema import Facts


class LearningRates(Probe):
    """Adds the ``lr/...`` columns to each step's row, and the whole curves to the record.

    An adapter calls ``after_update`` for each update, under ``guarded``.
    """

    name = "the watch on the optimizers"

    def __init__(self, run: RunContext) -> None:
        super().__init__(run)
        self.reader = LRReader(run.loop.device)
        self.has_updated = False
        self._columns: dict[str, Any] = {}
        self._has_ended = False

    def after_update(self, optimizer: Any, optimizers: Sequence[Any], update: int) -> UsedLRs:
        """Read the LRs of the update that one of ``optimizers`` has just made. ``update`` is its index from 0."""
        used = self.reader.read(optimizer, optimizers, update)
        self.note_update(used, optimizers)
        return used

    def note_update(self, used: UsedLRs, optimizers: Sequence[Any]) -> None:
        """Do the rest of ``after_update``, for an update that ``reader`` has read already."""
        self.has_updated = True
        if len(optimizers) > 1:
            self.timeline.mark(UPDATED, optimizer_name(used.optimizer, optimizers))
        for name, lr in zip(used.names, used.latest, strict=False):
            if lr is not None:
                self._columns[LR + name] = lr

    def on_step(self, row: Row) -> None:
        row.update(self._columns)
        self._columns.clear()

    def on_end(self) -> None:
        self._has_ended = True

    def facts(self) -> Facts:
        return {"lr_curves": described(self.reader.curves(wait=self._has_ended))}
