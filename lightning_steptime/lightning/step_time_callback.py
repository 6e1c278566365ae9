"""``StepTimeCallback``, which a user adds to a Trainer to learn where the time of each step goes.

A stage is one call of ``fit``, ``validate``, ``test`` or ``predict``. The callback only routes Lightning's hooks and
keeps each stage's report. ``setup`` makes a ``TimedStage``, which does the timing; ``on_*_start``, ``on_*_batch_end``
and ``on_*_end`` are passed to it; and ``teardown`` or ``on_exception`` closes it and takes its report.

The base class, ``Callback``, solves four problems that this callback shares with ``LRScheduleCheck``:

- Our errors must not stop training. ``_guard.run(TIMING, f, *args)`` calls ``f``; if that raises, it warns, returns
  None, and skips all later calls for ``TIMING``. ``_begin_run`` makes a new guard for each stage.
- Under ``ddp_spawn`` a copy of the callback does the run. The copy calls ``_send`` with its report, and the user's
  original calls ``_receive``, which passes each report to ``_keep_result``. ``_handoff`` carries them.
- Callbacks get pickled into checkpoints. The base leaves out the attributes in ``_not_pickled``, saves what
  ``_plain_state`` returns, and on loading calls ``_reset`` and then ``_restore``.
- One object may be in ``trainer.callbacks`` several times (``_listings``), and then gets each hook that many times.
  ``_is_repeated`` is true for all but the first of those calls.
"""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from lightning_steptime.base.guard import warn
from lightning_steptime.findings import check_codes
from lightning_steptime.lightning.base_callback import Callback
from lightning_steptime.lightning.namespaces import LightningModule, Trainer
from lightning_steptime.lightning.timed_stage import TimedStage
from lightning_steptime.measure.clock import clocks
from lightning_steptime.measure.clock.timeline import TIMING
from lightning_steptime.measure.options import Options
from lightning_steptime.record.buckets import STAGES
from lightning_steptime.record.migration import keep_pickled_name
from lightning_steptime.report.model import Report


class StepTimeCallback(Callback):
    """Logs the true duration of each step's phases and the live LR, and says why training is slow.

    It times ``fit``, ``validate``, ``test`` and ``predict``, and prints a summary after each::

        timer = StepTimeCallback()
        Trainer(callbacks=[timer]).fit(model, loader)
        timer.report().seconds["data"]

    It never changes the training. A fault of its own gives one ``StepTimeWarning``, and training goes on.

    Args:
        log_every_n_steps: Steps between logged points. ``None`` follows the Trainer, and logs less often to a logger
            that is slow.
        sync: ``"events"`` reads durations from device events and never waits for the device in a step.
            ``"blocking"`` synchronizes at every boundary. On a CPU they are the same.
        dirpath: The run record's folder. ``None`` means ``steptime/`` under the log directory, and no file
            without a logger.
        summary: Whether rank 0 prints the report when a stage ends.
        ignore: Codes of findings to leave out.
        progress_bar: Whether to show ``step_ms`` in the training progress bar.
        charts: Whether to add overlay charts and the summary to a TensorBoard logger.
        lines: Whether to trace a few steps, to name the costliest lines of your code.
        hang_after: Seconds without progress after which each rank says where it is. ``None`` switches that off.
    """

    _not_pickled = ("_stage", "_nested", "_leader", "_began_ns")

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
        lines: bool = True,
        hang_after: float | None = 300.0,
    ) -> None:
        self._options = Options(
            log_every_n_steps=log_every_n_steps,
            sync=sync,
            dirpath=dirpath,
            summary=summary,
            ignore=check_codes(ignore),
            progress_bar=progress_bar,
            charts=charts,
            lines=lines,
            hang_after=hang_after,
        )
        self._options.check("StepTimeCallback")
        self._reset()

    def adapt_to_run_command(self, dirpath: str) -> None:
        """Write the record to the folder that the `run` command chose, and leave standard output to the script."""
        self._options = replace(self._options, dirpath=dirpath, uses_stderr=True)

    def _reset(self) -> None:
        super()._reset()
        self._stage: TimedStage | None = None
        self._nested = 0  # stages that the user's code has started inside the one being timed
        # Of several StepTimeCallbacks in a Trainer only one times the run. The others refer to it as their leader.
        self._leader: StepTimeCallback | None = None
        self._reports: dict[str, Report] = {}
        self._began_ns: int | None = None  # when Lightning began the coming stage; see `__setattr__`

    def __setattr__(self, name: str, value: object) -> None:
        # Lightning sets `log` on each callback as a stage begins, so that is where start-up is timed from. The first
        # hook would be too late: it follows connecting the ranks, `prepare_data` and the DataModule's `setup`.
        if name == "log":
            self._began_ns = clocks.host_time()()
        super().__setattr__(name, value)

    def report(self, stage: str | None = None) -> Report:
        """Return the report of a stage's last run, or of its running one so far. Rank 0's covers all ranks.

        Args:
            stage: ``"fit"``, ``"validate"``, ``"test"`` or ``"predict"``. ``None`` is the last fit, or else the last
                stage that ran. A stage that has not run has an empty report.
        """
        if stage not in (None, *STAGES):
            raise ValueError(f"report(stage={stage!r}) is not valid. Allowed: {', '.join(STAGES)}, or None.")
        if self._leader:
            return self._leader.report(stage)
        self._receive()  # the reports of copies of this callback, as under `ddp_spawn`
        self._handoff.warn_if_unused(self)
        ran = list(self._reports)
        if self._stage:
            ran.append(self._stage.stage)
        stage = stage or ("fit" if "fit" in ran or not ran else ran[-1])
        if (timed := self._stage) and timed.stage == stage:
            return timed.run.report_so_far()
        return self._reports.get(stage) or Report(stage=stage)

    def _keep_result(self, stage: str, result: Any) -> None:
        """Keep a report that a copy of this callback has sent. The base class's ``_receive`` calls it."""
        self._keep(stage, Report.from_dict(result))

    def _keep(self, stage: str, report: Report) -> None:
        self._reports.pop(stage, None)  # the latest comes last
        self._reports[stage] = report

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self._is_repeated_setup(trainer):
            return
        stage = getattr(stage, "value", stage)  # Lightning passes an enum
        began_ns = self._began_ns
        self._began_ns = None
        if self._stage and stage != "fit":  # such as a `trainer.validate()` in one of the user's hooks
            self._nested += 1
            return
        self._end(failure=None)  # in case the last run never reached its teardown
        self._nested = 0
        self._begin_run(trainer)
        self._reports.pop(stage, None)
        leader = self._first_of(StepTimeCallback, trainer)
        self._leader = None if leader is self else leader
        if self._leader:
            if leader._options != self._options and not self.is_automatic:  # not added by LIGHTNING_STEPTIME=1
                warn("This Trainer has two StepTimeCallbacks. The first one times the run, with its own options.")
            return
        self._stage = self._guard.run(TIMING, TimedStage, trainer, stage, self._options, self._guard, began_ns)
        if self._stage:
            self._guard.run(TIMING, self._stage.set_up, self._end)

    def _start(self, stage: str) -> None:
        if (timed := self._stage) and not self._nested:
            if timed.stage == stage and not timed.run.has_started:
                self._guard.run(TIMING, timed.start)
            elif timed.stage == "fit" and stage == "validate":
                self._guard.run(TIMING, timed.run.before_validation)

    def _after_batch(self, stage: str, batch: object) -> None:
        if (timed := self._stage) and not (self._listings > 1 and self._is_repeated(stage)):
            if timed.stage == stage and not self._nested:
                self._guard.run(TIMING, timed.add_batch, batch)
            else:  # a batch of a fit's validation, or of a nested stage, is no step
                self._guard.run(TIMING, timed.run.save_if_due)

    def _finish(self, stage: str) -> None:
        if (timed := self._stage) and timed.stage == stage and not self._nested:
            self._guard.run(TIMING, timed.run.finish)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._start("fit")

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._start("validate")

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._start("test")

    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._start("predict")

    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: Any) -> None:
        # Show the loss to the measurements that asked for it. Under manual optimization this hook may run inside
        # `torch.compile`, so there our wrapper of `backward` does that instead.
        if pl_module.automatic_optimization and (timed := self._stage) and timed.run.timeline.loss_listeners:
            timed.run.timeline.notify_loss_listeners(loss)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._after_batch("fit", batch)

    def on_validation_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, *index: int, **more: int
    ) -> None:
        self._after_batch("validate", batch)

    def on_test_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, *index: int, **more: int
    ) -> None:
        self._after_batch("test", batch)

    def on_predict_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, *index: int, **more: int
    ) -> None:
        self._after_batch("predict", batch)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._finish("fit")

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._finish("validate")

    def on_test_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._finish("test")

    def on_predict_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._finish("predict")

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """End the run. ``stage`` is ignored: after a ``trainer.validate()`` inside a fit, it no longer says "fit"."""
        if self._is_repeated("teardown"):
            return
        if self._nested:
            self._nested -= 1
        else:
            self._end(failure=None)
            self._forget_module()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._end(exception)
        self._forget_module()

    def _end(self, failure: BaseException | None) -> None:
        """Close the stage being timed, if any, even if a signal handler raises in the middle of that."""
        if timed := self._stage:
            try:
                self._close(timed, failure)
            except BaseException:  # from a signal handler, as when the launcher terminates the ranks
                self._close(timed, failure)
                raise
            finally:
                if self._stage:  # both attempts were interrupted; at least undo our patches of the Trainer and torch
                    timed.run.remove_probes()

    def _close(self, timed: TimedStage, failure: BaseException | None) -> None:
        """Keep, send and print the stage's report. All but the printing is safe to repeat after an interruption."""
        if self._stage is None:
            return
        report = timed.close(failure)
        self._keep(timed.stage, report)
        self._send(timed.trainer, timed.stage, report.to_dict())
        self._stage = None
        timed.run.present(report)  # the warnings and the summary

    def _plain_state(self) -> dict[str, Any]:
        reports = {stage: report.to_dict() for stage, report in (self._leader or self)._reports.items()}
        return {"_options": dict(vars(self._options)), "_reports": reports}

    def _restore(self, state: dict[str, Any]) -> bool:
        """Load what ``_plain_state`` saved, and tell whether it held any report."""
        self._options = Options(**state["_options"])
        self._reports = {stage: Report.from_dict(report) for stage, report in state["_reports"].items()}
        return bool(self._reports)


keep_pickled_name(StepTimeCallback)  # checkpoints name it by its former module, which users' allow-lists rely on
