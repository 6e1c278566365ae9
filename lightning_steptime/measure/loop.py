"""The protocols through which the measuring code sees a training loop.

An adapter (the Lightning callback, or the timer for a plain loop) provides a ``Loop`` and its ``Logs``. A bucket is a
phase that time is charged to, such as ``data``. A point is one write of metrics to a logger, and x is its step axis.
"""

from collections.abc import Sequence
from types import FrameType
from typing import Any, Protocol

import torch
from torch.nn.parallel import DistributedDataParallel

from lightning_steptime.measure.loader_options import LoaderOptions
from lightning_steptime.measure.logs.writer import Logger
from lightning_steptime.record.schema import Settings

Shape = tuple[int, ...]


class Loop(Protocol):
    """A read-only view of one training or evaluation loop on one rank."""

    stage: str
    """One of ``fit``, ``validate``, ``test`` and ``predict``."""
    device: torch.device
    rank: int
    world_size: int
    is_manual: bool
    """Whether the user's own code calls ``backward`` and steps the optimizers."""
    has_profiler: bool
    """Whether a profiler of the user's will need Python's tracing hooks."""

    def model(self) -> torch.nn.Module:
        """Return a module that contains everything that is trained."""

    def ddp(self) -> DistributedDataParallel | None:
        """Return the wrapper that exchanges gradients, if there is one."""

    def is_data_parallel(self) -> bool:
        """Tell whether there are several ranks, and each holds the whole model."""

    def optimizers(self) -> Sequence[Any]:
        """Return the optimizers that update the model."""

    def loaders(self) -> Sequence[LoaderOptions]:
        """Describe the DataLoaders that the steps read, without those of a fit's validation."""

    def replicas(self) -> int:
        """Return how many ranks read different data. With tensor parallelism that is less than the world size."""

    def precision(self) -> str:
        """Return the precision by a name such as ``32-true`` or ``bf16-mixed``."""

    def settings(self) -> Settings:
        """Return the settings that only the adapter knows."""

    def user_objects(self) -> Sequence[object]:
        """Return objects whose classes are the user's own code, even if their package is installed."""

    def memory_roots(self) -> Sequence[tuple[str, object]]:
        """Return the named objects from which the search for a leak starts."""

    def epoch(self) -> int:
        """Return the number of the current epoch, from 0."""

    def logging_step(self) -> int:
        """Return the x at which the current step of a fit is logged."""

    def updates(self) -> int:
        """Return a number that rises with each optimizer update."""

    def is_last_batch_of_step(self) -> bool:
        """Tell whether the latest batch ends a step, as the last one of an accumulation window does."""

    def is_validating(self) -> bool:
        """Tell whether a fit is evaluating its model right now."""

    def expects_progress(self) -> bool:
        """Tell whether a long time without progress would be a hang. A script may do anything around its training."""

    def validation_batches(self) -> int | None:
        """Return the length of the validation that is starting, if it is known."""

    def planned_steps(self, steps: int) -> dict[str, int]:
        """Return the counts of steps at which the ``epoch`` and the ``run`` will end, each where it is known."""

    def locate_error(self, frames: Sequence[FrameType]) -> tuple[str, Shape | None]:
        """Return the bucket in which an error with this traceback was raised, and the shape of the batch."""


class Logs(Protocol):
    """The place where a loop's metrics go."""

    def loggers(self) -> Sequence[Logger]:
        """Return the loggers that may be written to now."""

    def interval(self) -> int:
        """Return the steps between two of the user's own points, or 0 if nothing is logged."""

    def folder(self) -> str | None:
        """Return the record's default folder, or None if no record is to be kept."""

    def x_of_last_epoch(self) -> int | None:
        """Return the x at which the user has logged the results of the last epoch, if it is not the step."""

    def x_of_results(self) -> int:
        """Return the x at which the results of a stage other than ``fit`` are logged."""

    def show_step_time(self, milliseconds: float) -> None:
        """Show the mean step time in the progress bar."""
