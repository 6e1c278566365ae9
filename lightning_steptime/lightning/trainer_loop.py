"""Answers the timing code's questions about a Lightning Trainer.

The timing code in ``measure/`` also serves plain PyTorch loops, so it knows nothing of Lightning. It sees a run through
the ``Loop`` protocol of measure/loop.py, which is implemented here. The questions are about what is trained and how,
which objects to search for a memory leak, where the run stands, and how many steps are left.

Three things are counted. A batch is one item from the loader. A step is one batch, or with gradient accumulation all
the batches of one window. An update is one call of an optimizer's ``step``, which is what Lightning's ``global_step``
counts. So 8 batches accumulated in fours are 2 steps and 2 updates. In a GAN that steps two optimizers for each batch,
they are 8 steps and 16 updates.
"""

import math
import sys
from collections.abc import Sequence
from types import FrameType
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from lightning_steptime.lightning import internals, loops, run_length, tracebacks
from lightning_steptime.lightning.namespaces import Trainer, is_a, is_users
from lightning_steptime.measure.loader_options import LoaderOptions, options_of
from lightning_steptime.measure.loop import Shape
from lightning_steptime.measure.memory.inspection import attributes, named_by_class
from lightning_steptime.record.memory import KEPT_PREDICTIONS
from lightning_steptime.record.schema import Settings


class TrainerLoop:
    """One call of a Trainer's ``fit``, ``validate``, ``test`` or ``predict``, behind the ``Loop`` interface."""

    def __init__(self, trainer: Trainer, stage: str) -> None:
        self.stage = stage
        self.device = trainer.strategy.root_device
        self.rank = trainer.global_rank
        self.world_size = trainer.world_size
        self.is_manual = not trainer.lightning_module.automatic_optimization
        # These two profilers need Python's tracing hooks, which our own tracing of lines also uses.
        # `is_a` tests by a class's name, since `lightning` and `pytorch_lightning` each have their own classes.
        self.has_profiler = is_a(trainer.profiler, "AdvancedProfiler", "PyTorchProfiler")
        self._trainer = trainer
        self._first_global_step = 0

    def note_start(self) -> None:
        """Remember where the steps begin, which is known only once a checkpoint has been restored."""
        self._first_global_step = self._trainer.global_step

    def model(self) -> torch.nn.Module:
        return self._trainer.lightning_module

    def ddp(self) -> DistributedDataParallel | None:
        """Return the wrapper that exchanges gradients between ranks, if there is one."""
        model = self._trainer.strategy.model
        return model if self.world_size > 1 and isinstance(model, DistributedDataParallel) else None

    def is_data_parallel(self) -> bool:
        """Tell whether there are several ranks, and each holds the whole model."""
        if self.stage == "fit":
            return self.ddp() is not None
        # Lightning wraps the model in DDP only to train it, so in the other stages the strategy's class must tell.
        # DeepSpeed's strategy is a subclass of DDP's, but may split the model among the ranks.
        strategy = self._trainer.strategy
        return self.world_size > 1 and is_a(strategy, "DDPStrategy") and not is_a(strategy, "DeepSpeedStrategy")

    def optimizers(self) -> Sequence[Any]:
        return self._trainer.optimizers

    def loaders(self) -> Sequence[LoaderOptions]:
        """Describe the DataLoaders that the steps read, without those of a fit's validation."""
        return [options_of(loader) for loader in self._iterables() if isinstance(loader, DataLoader)]

    def _iterables(self) -> Sequence[Any]:
        """Return all that the steps read batches from. Lightning accepts any iterable, and not only a DataLoader."""
        return loops.loaders_of(loops.loop_of(self._trainer, self.stage))

    def replicas(self) -> int:
        """Return how many ranks read different data. With tensor parallelism that is less than the world size."""
        return loops.replicas(self._trainer)

    def precision(self) -> str:
        weight = next(self.model().parameters(), None)
        is_double = weight is not None and weight.dtype is torch.float64  # as after `model.double()`
        return "64-true" if is_double else str(self._trainer.precision)

    def settings(self) -> Settings:
        """Return the Trainer's settings, for the report and for the rules that give advice."""
        trainer = self._trainer
        # The Trainer may be a subclass. `is_users` tells whether a class or function was written outside Lightning.
        lightnings_class = next(kind for kind in type(trainer).__mro__ if not is_users(kind))
        package = lightnings_class.__module__.partition(".")[0]  # "lightning" or "pytorch_lightning"
        return {
            "lightning": sys.modules[package].__version__,
            "local_ranks": trainer.num_devices,
            "strategy": type(trainer.strategy).__name__,
            "clips_gradients": self._may_clip_gradients(),
            "automatic_optimization": not self.is_manual,
            "accumulate_grad_batches": int(trainer.accumulate_grad_batches),
            "max_steps": int(trainer.max_steps),
            "log_every_n_steps": int(trainer.log_every_n_steps),
            "loggers": [type(logger).__name__ for logger in trainer.loggers],
            "checkpointing": bool(trainer.checkpoint_callbacks),
            "async_checkpoints": is_a(internals.CHECKPOINT_IO.of(trainer), "AsyncCheckpointIO"),
            "reloads_loaders": bool(trainer.reload_dataloaders_every_n_epochs),
        }

    def _may_clip_gradients(self) -> bool:
        """Tell whether the Trainer clips gradients, or the module has code of its own in which it could.

        Under mixed precision Lightning refuses to clip for a fused optimizer, so fusing is then not advised.
        """
        has_own_code = self.is_manual or is_users(self._trainer.lightning_module.configure_gradient_clipping)
        return bool(self._trainer.gradient_clip_val) or has_own_code

    def user_objects(self) -> Sequence[object]:
        """Return objects whose classes count as the user's own code, even if their package is installed."""
        return [self._trainer.lightning_module, self._trainer.datamodule]

    def memory_roots(self) -> Sequence[tuple[str, object]]:
        """Return (name, object) for each object from which the search for a memory leak starts."""
        trainer = self._trainer
        loaders = [*self._iterables(), *loops.loaders_of(loops.evaluation_loop(trainer, self.stage))]
        # `attributes` gives an object's stored attributes. An iterable without a data set is searched itself.
        datasets = [dict(attributes(loader)).get("dataset", loader) for loader in loaders]
        objects = [trainer.lightning_module, *trainer.callbacks, trainer.datamodule, *datasets]
        roots = named_by_class([*objects, *trainer.optimizers, *trainer.loggers])
        if self.stage == "predict":  # Lightning may keep every batch's predictions, in a list of its own
            roots.append((KEPT_PREDICTIONS, internals.PREDICTIONS.of(trainer)))
        return roots

    def epoch(self) -> int:
        return self._trainer.current_epoch

    def logging_step(self) -> int:
        """Return the step at which ``self.log`` logs now."""
        return loops.logging_step(self._trainer)

    def updates(self) -> int:
        return self._trainer.global_step

    def is_last_batch_of_step(self) -> bool:
        return run_length.closes_step(self._trainer)

    def is_validating(self) -> bool:
        return self.stage == "fit" and (self._trainer.validating or self._trainer.sanity_checking)

    def expects_progress(self) -> bool:
        """Tell whether a long time without progress would be a hang, as it always is inside a Trainer."""
        return True

    def validation_batches(self) -> int | None:
        """Return the batches of one validation over all its loaders, or None if a loader has no length."""
        batches = sum(self._trainer.num_val_batches)
        return int(batches) if math.isfinite(batches) else None

    def planned_steps(self, steps: int) -> dict[str, int]:
        """Given the steps done so far, return the counts of steps at which the epoch and the run will end.

        After 30 steps of three epochs of 100 steps, that is {"epoch": 100, "run": 300}. An unknown count is left out.
        """
        if self.stage == "fit":
            left_in_epoch, left_in_run = self._training_steps_left(steps)
        else:  # an evaluation is one pass, a batch at a step, and `max_batches` has each loader's number of batches
            left_in_epoch = left_in_run = sum(loops.loop_of(self._trainer, self.stage).max_batches) - steps
        left = {"epoch": left_in_epoch, "run": left_in_run}
        return {name: steps + math.ceil(count) for name, count in left.items() if math.isfinite(count)}

    def _training_steps_left(self, steps: int) -> tuple[float, float]:
        """Return the steps until the epoch ends and until the fit ends. Either is infinite if it is not known.

        The fit ends at ``max_epochs`` or at ``max_steps``, whichever comes first. Lightning has -1 for no such limit,
        and an infinite ``num_training_batches`` for a loader without a length.
        """
        trainer = self._trainer
        batches_per_step = trainer.accumulate_grad_batches
        # An epoch's last step may have fewer batches: 10 batches in fours are 3 steps. The caller rounds this one up.
        left_in_epoch = (trainer.num_training_batches - loops.batch_counts(trainer).processed) / batches_per_step
        left_in_run = math.inf
        if trainer.max_epochs is not None and trainer.max_epochs >= 0:
            left_in_run = left_in_epoch
            later_epochs = trainer.max_epochs - trainer.current_epoch - 1
            if later_epochs > 0 and math.isfinite(left_in_epoch):
                left_in_run += later_epochs * math.ceil(trainer.num_training_batches / batches_per_step)
        if trainer.max_steps >= 0:
            # Despite its name, `max_steps` limits the updates. They are turned into steps at the rate seen so far:
            # after 20 updates in 10 steps, max_steps=100 leaves 80 updates, which are 40 steps.
            updates_per_step = max(1, (trainer.global_step - self._first_global_step) / steps) if steps else 1
            left_in_run = min((trainer.max_steps - trainer.global_step) / updates_per_step, left_in_run)
        return min(left_in_epoch, left_in_run), left_in_run  # `max_steps` may cut the epoch short

    def locate_error(self, frames: Sequence[FrameType]) -> tuple[str, Shape | None]:
        """Return the phase, such as `forward`, in which an error with these frames arose, and the batch's shape."""
        return tracebacks.bucket_of(frames, self.stage), tracebacks.batch_shape_in(frames)
