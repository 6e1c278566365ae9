"""Under manual optimization, finds a run in which no optimizer is ever stepped.

Lightning steps none there, so a forgotten ``optimizer.step()`` gives a run that looks normal and learns nothing.
Three correct kinds of run also go without an optimizer step, and must not be reported:

- A run that accumulates gradients over many batches. So the check waits before it judges.
- A run that is not meant to train. So the check needs a sign of training: a gradient, or a scheduler that has stepped.
- A run that changes the weights itself, as with ``weight.data -= lr * weight.grad``. So the check copies a few weights
  early on, and reports only if they are still the same.
"""

from collections.abc import Callable
from itertools import islice

import torch

from lightning_steptime.findings import Finding
from lightning_steptime.formatting import counted
from lightning_steptime.lightning.namespaces import Trainer
from lightning_steptime.schedule.replay.schedulers import position_of

MIN_BATCHES = 256
"""Callers skip ``judge`` at an epoch's end until this many batches have run, since fewer may be one accumulation."""
BATCHES_WITHIN_AN_EPOCH = 4096
"""More than anyone accumulates, so that a run of one long epoch need not end before it is reported."""
# The copy of the weights has the first 16 values of each of the last 64 trainable parameters.
_SAMPLED_PARAMETERS = 64
_SAMPLED_VALUES = 16


class NoUpdatesCheck:
    """Reports a module that runs training steps while its weights never change.

    The owner, ``CheckedFit``, calls ``before_batch`` for each batch, and ``judge`` when an epoch or the run ends.
    The owner watches the optimizers and drops this object at the first step of any of them. So whenever a method here
    runs, no optimizer has been stepped yet.
    """

    def __init__(self, trainer: Trainer, report: Callable[[Finding], object]) -> None:
        self._trainer = trainer
        self._report = report
        self._first_positions = self._positions()
        self._first_weights: list[torch.Tensor] = []  # empty until the second batch begins
        self.batches = 0
        self.has_reported = False

    def before_batch(self) -> None:
        """Count a batch, copy the weights before the second one, and judge once in a very long run.

        That judgement needs a scheduler that has stepped. Gradients alone count only when the owner calls ``judge``.
        """
        if self.batches == 1:  # most runs have made an update by now, and so never pay for the copy
            self._first_weights = self._sample_of_weights()
        if self.batches == BATCHES_WITHIN_AN_EPOCH and self._has_scheduler_moved():
            self.judge()
        self.batches += 1

    def judge(self) -> None:
        """Report, at most once, if the run shows a sign of training and the copied weights have not changed."""
        has_gradients = any(parameter.grad is not None for parameter in self._parameters())
        if self.has_reported or not self._first_weights or not (has_gradients or self._has_scheduler_moved()):
            return
        if not all(map(torch.equal, self._first_weights, self._sample_of_weights())):
            return  # the user's own code updates the weights
        self.has_reported = True
        message = (
            f"No optimizer has been stepped in {counted(self.batches, 'training step')}, so the weights never change. "
            "Under manual optimization Lightning steps no optimizer."
        )
        fix = "Call the optimizer's step() after manual_backward, and before the scheduler's."
        self._report(Finding("lr-no-updates", "warning", message, fix, {"causes": [], "batches": self.batches}))

    def _positions(self) -> list[int | None]:
        """Return how often each scheduler has been stepped, with None for one that keeps no count."""
        return [position_of(config.scheduler) for config in self._trainer.lr_scheduler_configs]

    def _has_scheduler_moved(self) -> bool:
        return self._positions() != self._first_positions

    def _parameters(self) -> list[torch.nn.Parameter]:
        """Return the optimizers' plain parameters. Reading a sharded one could start a collective."""
        groups = [group for optimizer in self._trainer.optimizers for group in optimizer.param_groups]
        parameters = [parameter for group in groups for parameter in group["params"]]
        return [each for each in parameters if type(each) is torch.nn.Parameter and each.layout is torch.strided]

    def _sample_of_weights(self) -> list[torch.Tensor]:
        trained = (parameter for parameter in reversed(self._parameters()) if parameter.requires_grad)
        return [each.detach().flatten()[:_SAMPLED_VALUES].clone() for each in islice(trained, _SAMPLED_PARAMETERS)]
