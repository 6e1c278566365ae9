"""Connects one stage of a Trainer to ``TimedRun``, the timing code that does not depend on Lightning.

It says where steps and epochs end, and chooses the probes, each of which patches the Trainer or torch to take one kind
of measurement. The guard turns an error of ours into a warning, and switches off the named part, such as ``TIMING``.
``followed_by(f, *args)`` makes a wrapper that calls ``f(*args)`` after the original.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from lightning_steptime.base.guard import Guard
from lightning_steptime.base.patches import followed_by, preceded_by
from lightning_steptime.lightning import internals, loops, run_length
from lightning_steptime.lightning.failure import watch_failure
from lightning_steptime.lightning.logs.loggers import TrainerLogs
from lightning_steptime.lightning.namespaces import Trainer
from lightning_steptime.lightning.probes.actions import Actions
from lightning_steptime.lightning.probes.backward import Backward
from lightning_steptime.lightning.probes.checkpoints import Checkpoints
from lightning_steptime.lightning.probes.fetches import Fetches
from lightning_steptime.lightning.probes.hyperparameters import Hyperparameters
from lightning_steptime.lightning.probes.inner_loaders import InnerLoaders
from lightning_steptime.lightning.probes.learning_rates import ExpectedLearningRates, Updates
from lightning_steptime.lightning.trainer_loop import TrainerLoop
from lightning_steptime.measure.batches import batch_shape
from lightning_steptime.measure.clock.marks import STEP_LOOP
from lightning_steptime.measure.clock.timeline import TIMING
from lightning_steptime.measure.options import Options
from lightning_steptime.measure.probe import Probe
from lightning_steptime.measure.probes.calls import Target, TimedCalls
from lightning_steptime.measure.run import TimedRun
from lightning_steptime.report.model import Report


class TimedStage:
    """The timing of one call of ``fit``, ``validate``, ``test`` or ``predict``.

    A step is one batch. In a fit with gradient accumulation, it is all the batches of one update.
    ``StepTimeCallback`` calls ``set_up`` in its ``setup`` hook, ``start`` as the loop begins, ``add_batch`` for each
    batch, and ``close`` at the end. The ends of steps and epochs come from the wrappers that ``set_up`` installs.
    """

    def __init__(self, trainer: Trainer, stage: str, options: Options, guard: Guard, began_ns: int | None) -> None:
        self.trainer = trainer
        self.stage = stage
        self._guard = guard
        self._loop = TrainerLoop(trainer, stage)
        mailbox = loops.open_mailbox(trainer, "timing", guard)
        self.run = TimedRun(self._loop, TrainerLogs(trainer, guard), options, guard, mailbox, began_ns)
        self._has_counted_batch = False  # whether `add_batch` has been called for the current batch

    def set_up(self, on_failure: Callable[[BaseException], None]) -> None:
        watch_failure(self.trainer, self.run.patches, on_failure)
        if self.stage == "fit":
            self._watch_training_loop()
        else:
            self._watch_evaluation_loop()
        self.run.set_up(self._probes())

    def _watch_training_loop(self) -> None:
        """Wrap the loop's own methods to see where batches and epochs end.

        Hooks come too early: a batch's logging and validation, and an epoch's checkpoint, follow them.
        """
        run = self.run
        after_epoch = followed_by(self._guard.run, TIMING, run.end_epoch)
        before_validation_batch = preceded_by(run.traced_steps.before_validation_batch)
        validation_loop = loops.evaluation_loop(self.trainer, "fit")
        run.patches.wrap_private(internals.END_TRAINING_BATCH, self.trainer, followed_by(self._after_batch))
        run.patches.wrap_private(internals.END_TRAINING_EPOCH, self.trainer, after_epoch)
        run.patches.wrap_private(internals.EVALUATE_BATCH, validation_loop, before_validation_batch)

    def _watch_evaluation_loop(self) -> None:
        run = self.run
        loop = loops.loop_of(self.trainer, self.stage)
        one_batch = internals.PREDICT_BATCH if self.stage == "predict" else internals.EVALUATE_BATCH
        marked_as_step_loop = partial(run.timeline.spanned, STEP_LOOP)  # steps count only inside this stretch of time
        run.patches.wrap_private(internals.RUN_EVALUATION, loop, marked_as_step_loop)
        run.patches.wrap_private(one_batch, loop, followed_by(self._after_batch))

    def _probes(self) -> list[Probe]:
        run = self.run.context
        trainer = self.trainer
        probes = [
            Actions(run, trainer),
            Fetches(run, trainer),
            InnerLoaders(run),
            Backward(run),
            Hyperparameters(run, trainer),
            TimedCalls(run, "checkpoint", self._checkpoint_calls),
            TimedCalls(run, "logging", self._logger_calls, queues_work=False),
        ]
        if self.stage == "fit":
            probes += [
                Checkpoints(run, trainer),
                Updates(run, trainer),
                ExpectedLearningRates(run, trainer),
                TimedCalls(run, "validation", self._validation_calls),
            ]
        return probes

    def _checkpoint_calls(self) -> list[Target]:
        uploads = [(logger, "after_save_checkpoint") for logger in self.trainer.loggers]
        return [(self.trainer, "save_checkpoint"), (self.trainer.strategy, "remove_checkpoint"), *uploads]

    def _logger_calls(self) -> list[Target]:
        return [(logger, name) for logger in self.trainer.loggers for name in ("log_metrics", "save")]

    def _validation_calls(self) -> list[Target]:
        return [(loops.evaluation_loop(self.trainer, "fit"), internals.RUN_EVALUATION.name)]

    def start(self) -> None:
        self._loop.note_start()
        self.run.patches.wrap(self.trainer.strategy, "batch_to_device", self._showing_batches)
        self.run.start()

    def _showing_batches(self, transfer: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap the transfer to the device, so that the probes see each step's batch while it is on the host."""

        def show_and_transfer(batch: Any, *args: Any, **kwargs: Any) -> Any:
            if self.run.wants_batches and not self.run.timeline.in_step and not self._loop.is_validating():
                self.run.look_at(batch)
            return transfer(batch, *args, **kwargs)

        return show_and_transfer

    def add_batch(self, batch: object) -> None:
        self._has_counted_batch = True
        self.run.counter.add_batch(self._guard.run("samples per second", batch_shape, batch))

    def _after_batch(self) -> None:
        self._has_counted_batch = False
        self._guard.run(TIMING, self._end_step_if_over)
        if TIMING in self._guard.failed:  # nothing would collect the probes' further timestamps
            self.run.remove_probes()

    def _end_step_if_over(self) -> None:
        if self._is_step_over():
            self.run.end_step()

    def _is_step_over(self) -> bool:
        """Tell whether a step is open and has had its last batch. In a fit, the logging step has then moved on."""
        row = self.run.counter.row  # the open step's numbers; None until it has a batch
        return row is not None and (self.stage != "fit" or self._loop.logging_step() != row["step"])

    def close(self, failure: BaseException | None) -> Report:
        """End the run, and return its report. After an interruption it may be called again."""
        if failure is not None:
            self._guard.run(TIMING, self.run.fail, failure)
        self._guard.run(TIMING, self._settle_last_step, failure is not None)
        return self.run.close(failure)

    def _settle_last_step(self, has_failed: bool) -> None:
        """Drop the open step unless it has made its update. A fit can fail after that, in a hook or in validation."""
        is_over = self._is_step_over()
        has_failed_in_training = has_failed and self.run.has_started and self.stage == "fit"
        if has_failed_in_training and not loops.is_within_batch(self.trainer):
            if loops.has_finished_batch(self.trainer) and not self._has_counted_batch:
                self.add_batch(None)  # the failure came before our `on_train_batch_end`
            is_over = is_over or run_length.closes_step(self.trainer)
        if not is_over:
            self.run.counter.row = None
