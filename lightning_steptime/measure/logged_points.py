"""Sends a run's rows to its loggers and its progress bar."""

import numpy as np

from lightning_steptime.lightning import loops
from lightning_steptime.lightning.logs import board, loggers, step_axis
from lightning_steptime.lightning.logs.loggers import Point, PointWriter
from lightning_steptime.measure.memory import meter
from lightning_steptime.measure.options import Options
from lightning_steptime.measure.points import Points, of_stage
from lightning_steptime.measure.probe import RunContext
from lightning_steptime.record.buckets import STEP_BUCKETS
from lightning_steptime.record.schema import Facts
from lightning_steptime.record.table import Table


class LoggedPoints:
    """Writes points, and TensorBoard's charts and text. Only rank 0 writes anything."""

    def __init__(self, run: RunContext, options: Options) -> None:
        self._run = run
        self._options = options
        self._writer = PointWriter(run.trainer, run.guard, run.timeline.clock.now)
        self._points: Points | None = None
        self._epoch = 0
        self.interval = 0
        """The steps between two points. It is 0 if there are none before the end."""
        self.last_step = -1
        """The last step that has been seen."""
        self.rank_keys: dict[str, float] = {}
        """These go into the next point."""

    def open(self) -> None:
        trainer = self._run.trainer
        chosen = self._options.log_every_n_steps
        if trainer.is_global_zero and trainer.loggers and (interval := chosen or loggers.logging_interval(trainer)):
            # Another stage gets one point, at its end: a curve over its batches would need an axis of its own.
            self.interval = interval if self._run.stage == "fit" else 0
            has_time = self._writer.has_time if chosen is None and self.interval else lambda: True
            self._points = Points(self.interval, loops.replicas(trainer), has_time)
            self._epoch = trainer.current_epoch
        if self.interval and self._options.charts:
            self._run.guard.run(board.PART, board.add_charts, trainer)

    def facts(self) -> Facts:
        facts: Facts = {"own_writes_s": self._writer.steady_seconds}
        if self.interval:
            facts["points_every"] = self.interval
        if self._writer.slow_write_s:
            facts["slow_write_s"] = self._writer.slow_write_s
        return facts

    def add(self, rows: Table) -> None:
        steps = rows.get("step")
        is_step = steps == steps
        if has_steps := is_step.any():
            self.last_step = int(steps[is_step][-1])
        if self._points and self._epoch != self._run.trainer.current_epoch:
            self._epoch = self._run.trainer.current_epoch
            self._run.guard.run(step_axis.PART, self._note_epochs_step, self._points)
        if self._points and len(rows):
            self._write(list(self._points.add(rows)))
        if has_steps and self._options.progress_bar and self._run.stage == "fit":
            lengths = np.nansum([rows.get(name)[is_step] for name in STEP_BUCKETS], axis=0)
            self._run.trainer.progress_bar_metrics["step_ms"] = float(lengths.mean()) / 1000

    def _note_epochs_step(self, points: Points) -> None:
        """Keep the x that the user gave the epoch which has just ended. On a GPU its last rows are yet to come."""
        trainer = self._run.trainer
        if step_axis.batch_result(trainer) is None and (step := step_axis.latest_step(trainer)) is not None:
            points.users_epoch_steps[loops.logging_step(trainer) - 1] = step

    def write_last_point(self) -> None:
        if self._points:
            self._write(list(self._points.close_window()))
        self._writer.retry()

    def show_in_tensorboard(self, text: str, name: str = "findings") -> None:
        run = self._run
        if self._options.charts and self._points:
            tag = f"steptime/{name}" if run.stage == "fit" else f"steptime/{run.stage}/{name}"
            run.guard.run(board.PART, board.add_text, run.trainer, tag, text, self._results_step())

    def _write(self, points: list[Point]) -> None:
        run = self._run
        for step, metrics in points:
            if "steptime/step_ms" in metrics:
                metrics |= (run.guard.run(meter.PART, run.memory.keys_to_log) or {}) | self.rank_keys
                self.rank_keys = {}
            if run.stage == "fit":
                self._writer.write_at(step, metrics)
            else:
                self._writer.write_at(self._results_step(), of_stage(run.stage, metrics))

    def _results_step(self) -> int:
        """Return the x at which Lightning logs the results of this stage."""
        run = self._run
        if run.stage == "fit":
            return max(0, self._points.x if self._points else 0)
        users_step = run.guard.run(step_axis.PART, step_axis.latest_step, run.trainer)
        return loops.logging_step(run.trainer) if users_step is None else users_step
