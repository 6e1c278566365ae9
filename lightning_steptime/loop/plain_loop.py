"""Describes a plain training loop (its device, models, loaders and length) from what has been seen of it so far.

The timing code in ``measure/`` asks questions through the ``Loop`` protocol: which device, how many steps are planned,
whether silence means a hang, in which phase an error was raised. Under Lightning, the Trainer has the answers.
A hand-written loop has no such object. So ``StepFinder``, which watches the model and optimizer calls, and ``Loaders``,
which watches the DataLoaders, note here what they see, and ``PlainLoop`` answers from those notes.

A step is one optimizer update, with all the batches that were accumulated for it.
"""

import math
import os
import sys
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from lightning_steptime.base.device import device_in_use
from lightning_steptime.base.guard import ignoring_errors
from lightning_steptime.loop import stack
from lightning_steptime.loop.models import Models
from lightning_steptime.measure.loader_options import LoaderOptions, options_of
from lightning_steptime.measure.loop import Shape
from lightning_steptime.measure.memory.inspection import attributes, named_by_class
from lightning_steptime.measure.tracing.frames import UserCode
from lightning_steptime.record.schema import Settings

_PRECISIONS = {torch.float64: "64", torch.float32: "32", torch.float16: "16", torch.bfloat16: "bf16"}
_RUNNERS = ("pytest", "ipykernel", "lightning_steptime")  # these may be `__main__`, but are not the user's code
# The phase of training (the bucket) that an error belongs to, if it was raised within one of these packages.
_BUCKETS_BY_MODULE = {
    "torch.utils.data": "data",
    "torch.autograd": "backward",
    "torch.optim": "optimizer",
    "torch.serialization": "checkpoint",
}


@dataclass(frozen=True)
class RunLength:
    """How long the run is planned to be. With both limits, it ends at the first."""

    updates: int | None = None
    epochs: int | None = None


class PlainLoop:
    """What is known so far of a training loop without a Lightning Trainer.

    It observes nothing itself: ``StepFinder`` and ``Loaders`` set its public attributes and call its first group of
    methods. It holds the user's objects only weakly, so that timing a run keeps no model or loader alive.
    """

    stage = "fit"
    is_manual = True  # the user's own code calls `backward` and steps the optimizers
    has_profiler = False

    def __init__(self, length: RunLength) -> None:
        self.length = length
        self.device = torch.device("cpu")
        self.rank = 0
        self.world_size = 1
        self.models = Models()
        self.steps = 0
        self.batches_in_a_step = 1
        self.batches_per_epoch: int | None = None
        self.batch_size: int | None = None
        self.epoch_began_at = 0
        """The count of steps at the start of this epoch."""
        self.current_shape: Shape | None = None
        """The shape of the batch that the model was last given."""
        self.validating = False
        self.is_in_forward = False
        """Whether the run ended within a forward pass. It is set only at the end."""
        self.is_between_epochs = False
        """Whether the training loader has run out, and has not given a batch since."""
        self.is_after_update = False
        """Whether no fetch or pass of training has begun since the last update."""
        self.training_iterator: weakref.ref[Any] | None = None
        """The iterator of the training loader's latest pass. A `for` loop frees it on being left."""
        self._epoch = 0  # the index of the current epoch, and so the count of epochs before it
        self._framework = ""  # "pytorch" or "transformers"; empty until the first update
        self._autocast: torch.dtype | None = None
        self._loader: weakref.ref[Any] | None = None
        self._loader_options: list[LoaderOptions] = []
        self._validation_batches: int | None = None
        self._optimizers: list[weakref.ref[Any]] = []

    def refresh_device_and_rank(self) -> bool:
        """Find the device and the rank as they are now, and tell whether either has changed."""
        before = (self.device, self.rank, self.world_size)
        # The device is that of the first real weight, starting from the last model. A meta weight has no data anywhere.
        weights = (weight for model in reversed(self.models.trained()) for weight in model.parameters())
        self.device = next((weight.device for weight in weights if not weight.is_meta), None) or device_in_use()
        if dist.is_available() and dist.is_initialized():
            self.rank = dist.get_rank()
            self.world_size = dist.get_world_size()
        return before != (self.device, self.rank, self.world_size)

    def describe_training(self, batches_in_a_step: int) -> type | None:
        """Note what the first update shows. Return the class of Hugging Face's Trainer if that runs the loop."""
        self.batches_in_a_step = batches_in_a_step
        self._framework = "pytorch"
        if (trainer := stack.transformers_trainer()) is None:
            return None
        self._framework = "transformers"
        self.batches_in_a_step = int(trainer.args.gradient_accumulation_steps)
        if self.length == RunLength():  # the user has given no length, so take what is left of the Trainer's
            self.length = RunLength(updates=int(trainer.state.max_steps - trainer.state.global_step))
        return stack.transformers_base_class(trainer)

    def note_second_step(self, batches: int) -> None:
        """Correct the accumulation, given the second step's number of batches.

        A loop that updates ``if i % 4 == 0`` has one batch in its first step, and four in each later one.
        Hugging Face's Trainer has stated its accumulation, which needs no correction.
        """
        if self._framework != "transformers":
            self.batches_in_a_step = max(self.batches_in_a_step, batches)

    def note_autocast(self) -> None:
        """Note the number format of an autocast block just entered. A block without gradients is not training."""
        if torch.is_grad_enabled() and torch.is_autocast_enabled(self.device.type):
            self._autocast = torch.get_autocast_dtype(self.device.type)

    def note_training_loader(self, loader: Any) -> None:
        if loader is not None:
            self._loader = weakref.ref(loader)
            self._loader_options = [options_of(loader)]
            self.batches_per_epoch = _length_of(loader)
            # A loader that was given a `batch_sampler` has no `batch_size` of its own.
            size = loader.batch_size or getattr(loader.batch_sampler, "batch_size", None)
            self.batch_size = size if isinstance(size, int) else None

    def note_validation_loader(self, loader: Any) -> None:
        if loader is not None:
            self._validation_batches = _length_of(loader)

    def begin_epoch(self, loader: Any) -> None:
        """Note the start of an epoch other than the first. ``loader`` is None if it is not known."""
        self._epoch += 1
        self.epoch_began_at = self.steps
        self.note_training_loader(loader)

    def add_optimizer(self, optimizer: Any) -> list[Any]:
        """Note an optimizer that has made an update, and return all that have."""
        optimizers = self.optimizers()
        if not any(optimizer is known for known in optimizers):
            optimizers.append(optimizer)
            self._optimizers = list(map(weakref.ref, optimizers))
            self.models.note_optimizers(optimizers)
        return optimizers

    # What follows is the ``Loop`` protocol, whose methods are documented in measure/loop.py.

    def model(self) -> torch.nn.Module:
        return self.models.as_one()

    def ddp(self) -> DistributedDataParallel | None:
        return self.models.ddp() if self.world_size > 1 else None

    def is_data_parallel(self) -> bool:
        return self.ddp() is not None

    def optimizers(self) -> list[Any]:
        return [optimizer for reference in self._optimizers if (optimizer := reference()) is not None]

    def loaders(self) -> Sequence[LoaderOptions]:
        return self._loader_options

    def replicas(self) -> int:
        return self.world_size

    def precision(self) -> str:
        if self._autocast in _PRECISIONS:
            return f"{_PRECISIONS[self._autocast]}-mixed"
        formats = (weight.dtype for model in self.models.trained() for weight in model.parameters())
        return f"{_PRECISIONS.get(next(formats, torch.float32), '32')}-true"

    def settings(self) -> Settings:
        strategy = "DistributedDataParallel" if self.ddp() else "other"
        return {
            "framework": self._framework,
            "local_ranks": int(os.environ.get("LOCAL_WORLD_SIZE") or self.world_size),
            "strategy": strategy if self.world_size > 1 else "single device",
            "accumulate_grad_batches": self.batches_in_a_step,
        }

    def user_objects(self) -> Sequence[object]:
        """Return the names of modules that are the user's own code, although they may be installed.

        Installed code normally counts as a library. After ``python -m mypackage.train`` the result is
        ``["__main__", "mypackage.train"]``. A script that is run by its path has no ``__spec__``, and needs no entry.
        """
        name = getattr(getattr(sys.modules["__main__"], "__spec__", None), "name", "")
        return ["__main__", name] if name and not name.startswith(_RUNNERS) else []

    def memory_roots(self) -> Sequence[tuple[str, object]]:
        """Return where to look for a leak: the user's local variables, the models, the data set and the optimizers."""
        loader = self._loader() if self._loader else None
        datasets = [] if loader is None else [dict(attributes(loader)).get("dataset")]
        variables = stack.users_variables(UserCode(self.user_objects()))
        return [*variables, *named_by_class([*self.models.all(), *datasets, *self.optimizers()])]

    def epoch(self) -> int:
        return self._epoch

    def logging_step(self) -> int:
        return self.steps

    def updates(self) -> int:
        return self.steps

    def is_last_batch_of_step(self) -> bool:
        return True  # a step's batches are counted at its update

    def is_validating(self) -> bool:
        return self.validating

    def expects_progress(self) -> bool:
        """Tell whether the training is known to go on. After its end a script may do anything, for any time."""
        if not self._framework:  # still in set-up
            return False
        if self.validating:
            return True
        if self.is_between_epochs:
            return False
        if not self.is_after_update:  # in the middle of a step
            return True
        # The latest update may have been the last, unless more are planned or the loader's iterator is still alive.
        if self.length.updates:
            return self.steps + 1 < self.length.updates  # the last step may not have been counted yet
        return self.training_iterator is not None and self.training_iterator() is not None

    def validation_batches(self) -> int | None:
        return self._validation_batches

    def planned_steps(self, steps: int) -> dict[str, int]:
        """Return the counts of steps at which this epoch and the run will end, each where it is known.

        Take 10 batches an epoch, 4 in a step and 5 epochs. An epoch has 3 steps, since the leftover batches count as
        one. In the epoch with index 2, which began after 6 steps, the result is ``{"epoch": 9, "run": 15}``.
        """
        planned = {}
        if self.length.updates:
            planned["run"] = self.length.updates
        if self.batches_per_epoch:
            per_epoch = math.ceil(self.batches_per_epoch / self.batches_in_a_step)
            planned["epoch"] = self.epoch_began_at + per_epoch
            if self.length.epochs:
                epochs_left = self.length.epochs - self._epoch  # including the current one
                by_epochs = self.epoch_began_at + epochs_left * per_epoch
                planned["run"] = min(by_epochs, planned.get("run", by_epochs))
        return planned

    def locate_error(self, frames: Sequence[FrameType]) -> tuple[str, Shape | None]:
        """Return the bucket in which an error was raised, and the batch's shape if a training batch was in use.

        ``frames`` is the traceback, outermost first. The innermost frame in one of ``_BUCKETS_BY_MODULE`` decides.
        """
        if self.validating:
            return "validation", None
        for module in map(stack.module_of, reversed(frames)):
            for prefix, bucket in _BUCKETS_BY_MODULE.items():
                # A custom autograd Function passes through `torch.autograd.function` in the forward pass too.
                if module.startswith(prefix) and not module.startswith("torch.autograd.function"):
                    return bucket, self.current_shape
        if self.is_in_forward:
            return "forward", self.current_shape
        return "other" if self._framework else "setup", None


def _length_of(loader: Any) -> int | None:
    """Return a loader's number of batches, or None.

    With an ``IterableDataset``, calling ``len`` would make the loader warn if more batches come, so it is not called.
    """
    if not isinstance(loader.dataset, torch.utils.data.IterableDataset):
        with ignoring_errors(TypeError, NotImplementedError):
            return len(loader)
    return None
