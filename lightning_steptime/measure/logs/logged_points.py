"""Sends a run's timings to its loggers and its progress bar.

Rows (the timings of single steps) are averaged into points. A point is one write of metrics to a logger, and its x is
its place on the logger's step axis. ``guard.run(part, ...)`` catches an error and switches off the part with that name.
"""

from collections.abc import Callable, Iterable

import numpy as np

from lightning_steptime.measure.logs import tensorboard
from lightning_steptime.measure.logs.points import Points, with_stage_in_keys
from lightning_steptime.measure.logs.writer import Point, PointWriter
from lightning_steptime.measure.loop import Logs
from lightning_steptime.measure.memory import meter
from lightning_steptime.measure.probe import RunContext
from lightning_steptime.record.buckets import STEP_BUCKETS
from lightning_steptime.record.schema import LogFacts
from lightning_steptime.record.table import Table

X_AXIS = "the x axis of your logs"
_STEPS_BETWEEN_PLANS = 200


class LoggedPoints:
    """Writes a run's points to its loggers, and its picture and text to TensorBoard. Only rank 0 writes anything.

    ``Outputs`` calls ``open`` once and ``add`` with each batch of new rows. ``write_last_point`` ends the run's logs.
    """

    def __init__(self, run: RunContext, logs: Logs) -> None:
        self.interval = 0
        """The steps between two points. It is 0 if there are none before the end."""
        self.last_step = -1
        """The last step that has been added."""
        self.rank_keys: dict[str, float] = {}
        """Metrics that compare the ranks, to go into the next point. ``Outputs`` sets them."""
        self.more_keys: Callable[[], dict[str, float]] = dict
        """Returns the further metrics of each point, such as the GPU's status. ``TimedRun`` sets it."""
        self._run = run
        self._logs = logs
        self._is_fit = run.loop.stage == "fit"
        self._writer = PointWriter(logs.loggers, run.guard, run.timeline.clock.now)
        self._points: Points | None = None  # stays None if this rank logs nothing
        self._epoch = 0
        self._plan_again_at = 1

    def open(self) -> None:
        run = self._run
        chosen = run.options.log_every_n_steps
        interval = chosen or self._logs.interval()
        if run.loop.rank != 0 or not interval or not self._logs.loggers():
            return
        # Validate, test and predict get one point, at their end: a curve over their batches would need its own axis.
        self.interval = interval if self._is_fit else 0
        may_skip_points = self._is_fit and chosen is None  # for a slow logger, unless the user chose the interval
        may_log_now = self._writer.has_time if may_skip_points else None
        self._points = Points(self.interval, run.loop.replicas(), may_log_now)
        self._epoch = run.loop.epoch()

    def facts(self) -> LogFacts:
        facts: LogFacts = {"own_writes_s": self._writer.steady_seconds}
        if self.interval:
            facts["points_every"] = self.interval
        if self._writer.slow_write_s:
            facts["slow_write_s"] = self._writer.slow_write_s
        return facts

    def add(self, rows: Table) -> None:
        steps = rows.get("step")
        is_step = ~np.isnan(steps)
        if is_step.any():
            self.last_step = int(steps[is_step][-1])
        if self._points and self._epoch != self._run.loop.epoch():
            self._epoch = self._run.loop.epoch()
            self._run.guard.run(X_AXIS, self._keep_x_of_last_epoch, self._points)
        if self._points and len(rows):
            if self._is_fit and self._run.counter.steps >= self._plan_again_at:
                self._run.guard.run("the estimate of the time left", self._plan, self._points)
            self._write(self._points.add(rows))
        if self._run.options.progress_bar and self._is_fit and is_step.any():
            step_us = np.nansum([rows.get(name)[is_step] for name in STEP_BUCKETS], axis=0)
            self._logs.show_step_time(float(step_us.mean()) / 1000)

    def _plan(self, points: Points) -> None:
        """Read the run's planned length. It seldom changes, so that is not done for every point."""
        steps = self._run.counter.steps_done()
        points.planned_steps = self._run.loop.planned_steps(steps).get("run")
        self._plan_again_at = steps + min(steps, _STEPS_BETWEEN_PLANS)

    def _keep_x_of_last_epoch(self, points: Points) -> None:
        """Remember the x of the last epoch's results. On a GPU its last rows come later, when x may have changed."""
        if (x := self._logs.x_of_last_epoch()) is not None:
            points.users_epoch_steps[self._run.loop.logging_step() - 1] = x

    def write_last_point(self) -> None:
        if self._points:
            self._write(self._points.close_window())
        self._writer.retry()

    def _write(self, points: Iterable[Point]) -> None:
        run = self._run
        for step, metrics in list(points):
            if "steptime/step_ms" in metrics:  # not for a point that has only an epoch's totals
                metrics |= run.guard.run(meter.PART, run.memory.keys_to_log) or {}
                metrics |= self.more_keys()
                metrics |= self.rank_keys
                self.rank_keys = {}
            if self._is_fit:
                self._writer.write(step, metrics)
            else:
                self._writer.write(self._latest_x(), with_stage_in_keys(run.loop.stage, metrics))

    def show_text(self, text: str, name: str = "findings") -> None:
        """Show the text in TensorBoard."""
        if self._run.options.charts and self._points:
            tag = f"steptime/{name}" if self._is_fit else f"steptime/{self._run.loop.stage}/{name}"
            self._run.guard.run(tensorboard.PART, self._add_text, tag, text)

    def show_picture(self, draw: Callable[[], bytes]) -> None:
        """Show a PNG in TensorBoard. It is drawn only if there is a TensorBoard to show it in."""
        if self._run.options.charts and self._points and self._is_fit:
            self._run.guard.run(tensorboard.PART, self._add_picture, draw)

    def _add_picture(self, draw: Callable[[], bytes]) -> None:
        if boards := self._boards():
            picture = draw()
            for board in boards:
                board.add_image("steptime/where_the_time_goes", picture, self._latest_x())

    def _add_text(self, tag: str, text: str) -> None:
        for board in self._boards():
            board.add_text(tag, text, self._latest_x())

    def _boards(self) -> list[tensorboard.Board]:
        return [board for logger in self._logs.loggers() if (board := logger.board())]

    def _latest_x(self) -> int:
        if self._is_fit:
            return max(0, self._points.x if self._points else 0)
        return self._logs.x_of_results()
