"""Counts a run's steps, and the batches and samples in each.

A step is one batch. With gradient accumulation, it is all the batches of one update.
"""

import math

from lightning_steptime.measure.loop import Loop, Shape
from lightning_steptime.record.buckets import Row

_MAX_SHAPES = 4096  # bounds the memory if every batch has a shape of its own


class StepCounter:
    """The counts of the finished steps and of the step in progress (the open step).

    The training loop's adapter calls ``add_batch``. At a step's end, ``TimedRun`` takes ``row`` and raises ``steps``.
    """

    def __init__(self, loop: Loop) -> None:
        self.steps = 0
        self.row: Row | None = None
        """The open step's columns, once it has a batch."""
        self.shapes: dict[Shape, int] = {}
        """How many batches have had each shape."""
        self._loop = loop

    def logging_step(self) -> int:
        """Return the number at which the current step is logged. A stage other than a fit counts its batches from 0."""
        return self._loop.logging_step() if self._loop.stage == "fit" else self.steps

    def add_batch(self, shape: Shape | None) -> None:
        """Count a batch towards the open step. One without a known shape leaves the step's samples unknown."""
        row = self.row
        if row is None:
            row = {"step": self.logging_step(), "epoch": self._loop.epoch(), "batches": 0, "samples": 0, "elements": 0}
            self.row = row
        row["batches"] += 1
        if shape is None or "samples" not in row:  # this batch, or an earlier one of the step, has no known shape
            row.pop("samples", None)
            row.pop("elements", None)
            return
        if shape in self.shapes:
            self.shapes[shape] += 1
        elif len(self.shapes) < _MAX_SHAPES:
            self.shapes[shape] = 1
            row["new_shape"] = 1
        row["samples"] += shape[0]
        row["elements"] += math.prod(shape)

    def steps_done(self) -> int:
        """Return the count of steps, with the open one if it has had its last batch."""
        if self.row and self._loop.is_last_batch_of_step():
            return self.steps + 1
        return self.steps
