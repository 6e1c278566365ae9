"""Counts a run's batches into steps."""

import math
from collections.abc import Callable

from lightning_steptime.base import internals
from lightning_steptime.base.guard import Guard
from lightning_steptime.base.patches import Patches, followed_by
from lightning_steptime.lightning import loops, shape
from lightning_steptime.lightning.namespaces import Trainer
from lightning_steptime.measure.clock.marks import STEP_LOOP
from lightning_steptime.measure.clock.timeline import Timeline
from lightning_steptime.record.buckets import Row

_MAX_SHAPES = 4096


def watch_steps(
    trainer: Trainer,
    stage: str,
    timeline: Timeline,
    patches: Patches,
    after_batch: Callable[[], None],
    after_epoch: Callable[[], None],
) -> None:
    """Call ``after_batch`` after a batch's hooks, logging and validation, and ``after_epoch`` after its checkpoint."""
    if stage == "fit":
        patches.wrap_private(internals.END_TRAINING_BATCH, trainer, followed_by(after_batch))
        patches.wrap_private(internals.END_TRAINING_EPOCH, trainer, followed_by(after_epoch))
        return
    evaluation = loops.loop_of(trainer, stage)
    patches.wrap_private(internals.RUN_EVALUATION, evaluation, lambda run: timeline.spanned(STEP_LOOP, run))
    one_batch = internals.PREDICT_BATCH if stage == "predict" else internals.EVALUATE_BATCH
    patches.wrap_private(one_batch, evaluation, followed_by(after_batch))


class StepCounter:
    """Keeps the counts of the open step. In a fit a step is one tick of the logging axis, and otherwise one batch."""

    def __init__(self, trainer: Trainer, stage: str, guard: Guard) -> None:
        self.steps = 0
        self.row: Row | None = None
        """The open step's columns, once it has a batch."""
        self.has_counted_batch = False
        self.shapes: dict[tuple[int, ...], int] = {}
        """How many batches have had each shape."""
        self._trainer = trainer
        self._is_fit = stage == "fit"
        self._guard = guard

    def add_batch(self, batch: object) -> None:
        row = self.row
        if row is None:
            axis = internals.LOGGING_STEP.of(self._trainer) if self._is_fit else self.steps
            epoch = self._trainer.current_epoch
            row = self.row = {"step": axis, "epoch": epoch, "batches": 0, "samples": 0, "elements": 0}
        row["batches"] += 1
        self.has_counted_batch = True
        size = self._guard.run("samples per second", loops.batch_shape, batch)
        if size is None or "samples" not in row:
            row.pop("samples", None)
            row.pop("elements", None)
            return
        if size in self.shapes:
            self.shapes[size] += 1
        elif len(self.shapes) < _MAX_SHAPES:
            self.shapes[size] = 1
            row["new_shape"] = 1
        row["samples"] += size[0]
        row["elements"] += math.prod(size)

    def finished_row(self) -> Row | None:
        """Return the open step's columns, if the step is over."""
        row = self.row
        if row is None or (self._is_fit and internals.LOGGING_STEP.of(self._trainer) == row["step"]):
            return None
        return row

    def row_after_failure(self) -> Row | None:
        """Return the same, and also if a fit has failed after the step's update: in a hook, or in validation."""
        if not self._is_fit or loops.is_within_batch(self._trainer):
            return self.finished_row()
        if loops.has_finished_batch(self._trainer) and not self.has_counted_batch:
            self.add_batch(None)
        return self.row if shape.closes_step(self._trainer) else self.finished_row()

    def steps_done(self) -> int:
        """Return the count of steps, with the open one if its update has been made."""
        return self.steps + 1 if self.row and shape.closes_step(self._trainer) else self.steps
