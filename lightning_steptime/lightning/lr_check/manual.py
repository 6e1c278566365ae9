"""Works out how often a scheduler is stepped under manual optimization, by watching the start of the run.

To predict a run's LRs, the LR check needs the scheduler's cadence. Under manual optimization the user's own code calls
``scheduler.step()``, so no configuration gives the cadence. Instead the scheduler's position, which is its count of
steps, is read before each batch. Each change of the position is a "move", and the moves soon show a pattern.

A ``Cadence(interval, frequency, times)`` means ``times`` calls of ``step()`` at every ``frequency``-th batch or epoch.
The interval for batches is "step", as in Lightning. With 100 batches in an epoch:

    a move by 1 after batches 4, 8, 12 and 16    gives Cadence("step", 4, 1)
    a move by 1 after batches 100 and 200        gives Cadence("epoch", 1, 1)
"""

from itertools import pairwise
from typing import NamedTuple

from lightning_steptime.schedule.plan.counts import Cadence

_MOVES_TO_TRUST = 4  # evenly spaced moves that establish a cadence by batch
_GAPS_TO_TRUST = _MOVES_TO_TRUST - 1
_RECENT_MOVES = 2 * _MOVES_TO_TRUST  # more than are needed, since gaps over an epoch's end may have to be left out
_MOVES_TO_GIVE_UP = 16  # without a pattern after this many, the steps count as irregular


class _Move(NamedTuple):
    """A change of the scheduler's position, with the run's progress at the time when the change was seen."""

    batch: int  # counted over all epochs, from the first observation
    epoch: int
    batch_in_epoch: int  # 0 for a move at an epoch's end, since that is seen as the next epoch begins
    steps: int  # by how much the position changed
    global_step: int


class ManualSteps:
    """Records after which batches the user's code stepped a scheduler, and finds the pattern in that."""

    def __init__(self, position: int) -> None:
        self.batches = 0
        self._position = position
        self._moves: list[_Move] = []
        self._epoch: int | None = None
        self._epoch_began_at = 0  # in `batches`

    def observe(self, position: int, epoch: int, global_step: int) -> bool:
        """Note the scheduler's position between two batches, and tell whether it has moved."""
        self.batches += 1
        if epoch != self._epoch:
            self._epoch = epoch
            self._epoch_began_at = self.batches
        steps = position - self._position
        self._position = position
        if steps:
            self._moves.append(_Move(self.batches, epoch, self.batches - self._epoch_began_at, steps, global_step))
        return bool(steps)

    @property
    def never_moved(self) -> bool:
        return not self._moves

    @property
    def is_irregular(self) -> bool:
        """Tell whether it is time to give up. The caller asks only after ``pattern`` has returned None."""
        return len(self._moves) >= _MOVES_TO_GIVE_UP

    def pattern(self) -> tuple[Cadence, float] | None:
        """Return the cadence and the mean rise of ``global_step`` in a batch, or None while they are not clear.

        The caller needs the rise to convert ``max_steps`` to batches. ``global_step`` counts the steps of all
        optimizers, so the rise is 2 for a GAN with two, and 0.25 for one that is stepped at every fourth batch.
        """
        moves = self._moves[-_RECENT_MOVES:]
        if len(moves) < 2:
            return None
        first = moves[0]
        last = moves[-1]
        # No cadence describes a scheduler that was set back, or whose latest moves differ in size.
        if last.steps < 0 or any(move.steps != last.steps for move in moves[-_MOVES_TO_TRUST:]):
            return None
        global_steps_per_batch = (last.global_step - first.global_step) / (last.batch - first.batch)
        # Each gap is the (batches, epochs) from one move to the next.
        gaps = [(later.batch - earlier.batch, later.epoch - earlier.epoch) for earlier, later in pairwise(moves)]

        # By epoch: the latest moves are a fixed number of epochs apart, at the same batch. A single gap is enough here.
        # Moves in consecutive batches do not count, since a scheduler that is stepped at every batch makes those too.
        batch_gaps = {batches for batches, _ in gaps[-_GAPS_TO_TRUST:]}
        epoch_gaps = {epochs for _, epochs in gaps[-_GAPS_TO_TRUST:]}
        is_at_same_batch = last.batch_in_epoch == moves[-2].batch_in_epoch
        if len(epoch_gaps) == 1 and 0 not in epoch_gaps and min(batch_gaps) > 1 and is_at_same_batch:
            return Cadence("epoch", epoch_gaps.pop(), last.steps), global_steps_per_batch

        # By batch: the latest moves are a fixed number of batches apart. A gap over an epoch's end is left out, since
        # leftover batches distort it: a move at every 4th of 10 batches makes a gap of 6 there.
        # A gap of 1 is always kept. Otherwise a run with one batch in each epoch would have no gap to go by.
        usable_gaps = [batches for batches, epochs in gaps if not epochs or batches == 1][-_GAPS_TO_TRUST:]
        if len(usable_gaps) < _GAPS_TO_TRUST or len(set(usable_gaps)) > 1:
            return None
        # A cadence counts anew in each epoch. Moves at batch 20 of one and 8 of the next are counted across epochs.
        frequency = usable_gaps[0]
        offsets = {move.batch_in_epoch % frequency for move in moves if move.batch_in_epoch}
        return (Cadence("step", frequency, last.steps), global_steps_per_batch) if len(offsets) <= 1 else None
