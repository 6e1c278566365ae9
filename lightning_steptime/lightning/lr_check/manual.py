"""Infers a scheduler's cadence, or how often it is stepped, by watching a run under manual optimization.

The user's own code steps the scheduler there, so no configuration says. A position is a count of scheduler steps.
"""

from itertools import pairwise
from typing import NamedTuple

from lightning_steptime.schedule.plan.counts import Cadence

_MOVES_TO_TRUST = 4  # evenly spaced moves that establish a cadence by step
_MOVES_TO_GIVE_UP = 16  # without a pattern after this many, the steps count as irregular


class _Move(NamedTuple):
    """Records a batch after which the scheduler had taken ``steps`` more steps."""

    batch: int
    epoch: int
    steps: int
    global_step: int


class ManualSteps:
    """Records after which batches the user's code stepped a scheduler, and finds the pattern in that."""

    def __init__(self, position: int) -> None:
        self.batches = 0
        self._position = position
        self._moves: list[_Move] = []

    def observe(self, position: int, epoch: int, global_step: int) -> bool:
        """Note the scheduler's position between two batches, and tell whether it has moved."""
        self.batches += 1
        steps = position - self._position
        self._position = position
        if steps:
            self._moves.append(_Move(self.batches, epoch, steps, global_step))
        return bool(steps)

    @property
    def never_moved(self) -> bool:
        return not self._moves

    @property
    def is_irregular(self) -> bool:
        return len(self._moves) >= _MOVES_TO_GIVE_UP

    def pattern(self) -> tuple[Cadence, float] | None:
        """Return the cadence and how far ``global_step`` goes in a batch, or None while they are not clear.

        The latest moves must all have the same size. If they are a fixed number of epochs apart, and not in consecutive
        batches, the cadence is by epoch. Otherwise it is by step if they are a fixed number of batches apart.
        """
        moves = self._moves[-2 * _MOVES_TO_TRUST :]
        if len(moves) < 2:
            return None
        first = moves[0]
        last = moves[-1]
        if last.steps < 0 or any(move.steps != last.steps for move in moves[-_MOVES_TO_TRUST:]):
            return None
        global_steps_per_batch = (last.global_step - first.global_step) / (last.batch - first.batch)
        gaps = [(later.batch - earlier.batch, later.epoch - earlier.epoch) for earlier, later in pairwise(moves)]
        gaps_to_trust = _MOVES_TO_TRUST - 1
        batch_gaps = {batches for batches, _ in gaps[-gaps_to_trust:]}
        epoch_gaps = {epochs for _, epochs in gaps[-gaps_to_trust:]}
        if len(epoch_gaps) == 1 and 0 not in epoch_gaps and min(batch_gaps) > 1:
            return Cadence("epoch", epoch_gaps.pop(), last.steps), global_steps_per_batch
        # Over an epoch's end the gap also holds the batches that were left over.
        within_epochs = [batches for batches, epochs in gaps if not epochs or batches == 1][-gaps_to_trust:]
        if len(within_epochs) == gaps_to_trust and len(set(within_epochs)) == 1:
            return Cadence("step", within_epochs[0], last.steps), global_steps_per_batch
        return None
