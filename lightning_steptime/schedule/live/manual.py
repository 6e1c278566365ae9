"""Under manual optimization only the run itself shows how a scheduler is driven."""

from itertools import pairwise

from lightning_steptime.schedule.plan.counts import Cadence

_EVENTS_TO_TRUST = 4
_EVENTS_TO_GIVE_UP = 16


class ManualSteps:
    """After which batches the user's code stepped a scheduler, and how often."""

    def __init__(self, position: int) -> None:
        self.batches = 0
        self._position = position
        self._moves: list[tuple[int, int, int, int]] = []  # batch, epoch, steps, ticks of global_step

    def observe(self, position: int, epoch: int, global_step: int) -> bool:
        """Call it between batches. True if the scheduler has moved."""
        self.batches += 1
        steps, self._position = position - self._position, position
        if steps:
            self._moves.append((self.batches, epoch, steps, global_step))
        return bool(steps)

    @property
    def never_moved(self) -> bool:
        return not self._moves

    @property
    def is_irregular(self) -> bool:
        return len(self._moves) >= _EVENTS_TO_GIVE_UP

    def pattern(self) -> tuple[Cadence, float] | None:
        """Once it is clear: the cadence, with ``frequency`` in batches or epochs, and global_step's ticks a batch."""
        moves = self._moves[-_EVENTS_TO_TRUST:]
        if len(moves) < 2 or len({steps for _, _, steps, _ in moves}) > 1 or moves[0][2] < 0:
            return None
        pairs = list(pairwise(moves))
        batches, epochs = ({later[column] - earlier[column] for earlier, later in pairs} for column in (0, 1))
        ticks = (moves[-1][3] - moves[0][3]) / (moves[-1][0] - moves[0][0])
        if len(epochs) == 1 and 0 not in epochs and min(batches) > 1:
            return Cadence("epoch", epochs.pop(), moves[0][2]), ticks
        if len(moves) == _EVENTS_TO_TRUST and len(batches) == 1:
            return Cadence("step", batches.pop(), moves[0][2]), ticks
        return None
