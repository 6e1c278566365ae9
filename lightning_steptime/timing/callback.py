"""The callback: it adapts Lightning's hooks to a ``TimedFit``, and keeps the report when that is over."""

import os
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import asdict
from typing import Any

from lightning_steptime.faults import Guard, sigterm_deferred, warn
from lightning_steptime.findings import check_codes
from lightning_steptime.record.timeline import TIMING
from lightning_steptime.report.model import Report
from lightning_steptime.timing.fit import TimedFit
from lightning_steptime.timing.options import Options
from lightning_steptime.trainer.handoff import Handoff
from lightning_steptime.trainer.namespaces import Callback, LightningModule, Trainer, state_without

_OF_ONE_FIT = ("_guard", "_handoff", "_fit", "_fit_is_ending", "_leader")


class StepTimeCallback(Callback):
    """Logs the true duration of each step's phases and the live LR, and says why training is slow.

    Args:
        log_every_n_steps: Steps between logged points. ``None`` follows the Trainer.
        sync: ``"events"`` reads durations from device events and never waits for the device in a step.
            ``"blocking"`` synchronizes at every boundary. On a CPU they are the same.
        dirpath: The run record's folder. ``None`` means ``steptime/`` under the log directory, and no file
            without a logger.
        summary: Whether rank 0 prints the report when fit ends.
        ignore: Codes of findings to leave out.
        progress_bar: Whether to show ``step_ms`` in the progress bar.
        charts: Whether to add overlay charts and the summary to a TensorBoard logger.
    """

    def __init__(
        self,
        *,
        log_every_n_steps: int | None = None,
        sync: str = "events",
        dirpath: str | os.PathLike[str] | None = None,
        summary: bool = True,
        ignore: Sequence[str] = (),
        progress_bar: bool = False,
        charts: bool = True,
    ) -> None:
        self._options = Options(log_every_n_steps, sync, dirpath, summary, check_codes(ignore), progress_bar, charts)
        self._forget_results()

    def _forget_results(self) -> None:
        self._guard = Guard()
        self._handoff = Handoff()
        self._fit: TimedFit | None = None
        self._fit_is_ending = False
        self._leader: StepTimeCallback | None = None
        self._report = Report()

    def report(self) -> Report:
        """The report of the running fit up to its last whole step, or of the last fit. Rank 0's covers all ranks."""
        if self._leader:
            return self._leader.report()
        if self._fit:
            self._guard.run(TIMING, self._fit.keep_up, True)
            return self._guard.run("the report", self._fit.outputs.report) or Report()
        if sent := self._handoff.receive():
            self._report = Report.from_dict(sent)
        return self._report

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        self._end(None)
        self._handoff.begin(trainer)
        self._guard, self._report, self._fit_is_ending = Guard(), Report(), False
        leader = next((callback for callback in trainer.callbacks if isinstance(callback, StepTimeCallback)), self)
        self._leader = None if leader is self else leader
        if self._leader:
            if leader._options != self._options:
                warn("This Trainer has two StepTimeCallbacks. The first one times the run, with its own options.")
            return
        self._fit = self._guard.run(TIMING, TimedFit, trainer, self._options, self._guard)
        if self._fit:
            self._guard.run(TIMING, self._fit.begin, self, self._end)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._fit and self._options.log_every_n_steps:
            self._guard.run(TIMING, self._fit.share_interval, self._options.log_every_n_steps)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._fit:
            self._guard.run(TIMING, self._fit.begin_training)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._fit:
            self._guard.run(TIMING, self._fit.count_batch, batch)

    def on_validation_batch_end(self, *args: Any, **kwargs: Any) -> None:
        if self._fit and self._guard.run(TIMING, self._fit.outputs.save_is_due):
            self._guard.run(TIMING, self._fit.keep_up)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._fit:
            self._guard.run(TIMING, self._fit.end_training)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._fit_is_ending = True

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        # A `trainer.validate()` inside the fit tears down too, and leaves its own stage behind.
        if stage == "fit" or self._fit_is_ending:
            self._end(None)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._end(exception)

    def _end(self, failure: BaseException | None) -> None:
        if fit := self._fit:
            with sigterm_deferred() if failure else nullcontext():
                self._fit = None
                self._close(fit, failure)

    def _close(self, fit: TimedFit, failure: BaseException | None) -> None:
        try:
            self._guard.run(TIMING, fit.close_timeline)
            self._guard.run("the last logged point", fit.outputs.log_last_point)
        finally:
            self._guard.run("the removal of its probes", fit.undo)
        self._guard.run("the end of the record", fit.outputs.close, failure)
        self._report = self._guard.run("the report", fit.outputs.report) or Report()
        self._guard.run("the report's return to the launcher", self._handoff.send, fit.trainer, self._report.to_dict())
        if fit.trained and fit.trainer.is_global_zero:
            self._guard.run("the summary", fit.outputs.present, self._report)

    def __getstate__(self) -> dict[str, Any]:
        """Options and results as plain data, since ``save_hyperparameters`` puts callbacks into checkpoints."""
        report = self._report if self._fit else self.report()
        plain = {"_options": vars(self._options), "_report": report.to_dict()}
        return state_without(self, _OF_ONE_FIT) | plain | self._handoff.state()

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._forget_results()
        self.__dict__.update({name: value for name, value in state.items() if name not in _OF_ONE_FIT})
        self._handoff.restore(state)
        # The first release pickled the objects themselves.
        options, report = (v if isinstance(v, dict) else asdict(v) for v in (state["_options"], state["_report"]))
        self._options, self._report = Options(**options), Report.from_dict(report)
