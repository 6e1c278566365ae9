"""Records the learning rates that a run's optimizer updates really use, so that its schedule can be checked."""

from collections.abc import Sequence
from typing import Any

from lightning_steptime.measure.clock.marks import UPDATED
from lightning_steptime.measure.probe import Probe, RunContext
from lightning_steptime.measure.used_lrs import LRReader, UsedLRs, optimizer_name
from lightning_steptime.record.buckets import LR, Row
from lightning_steptime.record.lr_curve import described
from lightning_steptime.record.schema import UpdateFacts


class LearningRates(Probe):
    """Adds the ``lr/...`` columns to each step's row, and the whole curves to the record.

    At each optimizer update, the code that adapts us to the loop (Lightning's, or a plain one) reads the LRs with
    ``reader`` and passes the result to ``after_update``. It does both under ``guarded``.
    """

    name = "the watch on the optimizers"
    may_gain_optimizers = False
    """Whether more optimizers may turn up later. Then updates are timed by optimizer even while there is only one."""

    def __init__(self, run: RunContext) -> None:
        super().__init__(run)
        self.reader = LRReader(run.loop.device)
        self.has_updated = False
        self._columns: dict[str, Any] = {}
        self._has_ended = False

    def after_update(self, used: UsedLRs, optimizers: Sequence[Any]) -> None:
        """Note the update that ``reader`` has just read."""
        self.has_updated = True
        if len(optimizers) > 1 or self.may_gain_optimizers:
            self.timeline.mark(UPDATED, optimizer_name(used.optimizer, optimizers))
        for name, lr in zip(used.names, used.latest, strict=False):
            if lr is not None:
                self._columns[LR + name] = lr

    def on_step(self, row: Row) -> None:
        row.update(self._columns)
        self._columns.clear()

    def on_end(self) -> None:
        self._has_ended = True

    def facts(self) -> UpdateFacts:
        return {"lr_curves": described(self.reader.curves(wait=self._has_ended))}
