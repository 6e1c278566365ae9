"""Holds replayed LRs as plain data, for the running fit to look up.

To replay is to run a copy of the scheduler ahead of the training. A position is a count of scheduler steps.
"""

import time
from array import array
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from lightning_steptime.schedule.predict.scheduled_run import ScheduledRun
from lightning_steptime.schedule.replay.curve import Curve
from lightning_steptime.schedule.replay.errors import NotReplayable
from lightning_steptime.schedule.replay.replayer import Replay
from lightning_steptime.schedule.replay.schedulers import LRs

MAX_TABLE_STEPS = 50_000
CHILD_TABLE_S = 0.1  # the time that a child process may spend on filling a table
_PURE_TABLE_STEPS = 256  # about a millisecond


@dataclass(frozen=True)
class LRTable:
    """Holds a scheduler's LRs at consecutive positions."""

    start: int  # the first position
    groups: int
    lrs: "array[float]"  # flat: each group's LR at ``start``, then at the next position, and so on
    counts_its_steps: bool  # whether the scheduler's ``last_epoch`` follows its steps

    @classmethod
    def of(cls, curve: Curve) -> "LRTable":
        return cls(curve.start, curve.groups, curve.stepped[: MAX_TABLE_STEPS * curve.groups], curve.counts_its_steps)

    def at(self, position: int) -> LRs:
        """Return each group's LR at this position, or nothing outside the table."""
        offset = (position - self.start) * self.groups
        return tuple(self.lrs[offset : offset + self.groups]) if offset >= 0 else ()


def next_steps(position_if_uncounted: int, replay: Replay) -> Iterator[LRTable]:
    """Yield tables of growing length that start at the scheduler's current position."""
    curve = Curve(replay.schedulers[0], position_if_uncounted)
    curve.step(3, replay.deadline)
    if curve.failure and not curve.steps and not replay.is_pure:
        raise NotReplayable(f"its copy raised {curve.failure}")
    if replay.is_pure:
        curve.step(_PURE_TABLE_STEPS, replay.deadline)
    elif not replay.has_shared_state:
        deadline = time.monotonic() + CHILD_TABLE_S
        # Yield before each longer stretch, so that a table survives if the user's code hangs or crashes further on.
        for steps in (64, 2048, MAX_TABLE_STEPS):
            yield LRTable.of(curve)
            curve.step(steps, deadline)
    yield LRTable.of(curve)


@dataclass(frozen=True)
class ResizedSchedule:
    """A schedule of the wrong length, stretched or squeezed to fit the run. It is logged as the expected LR."""

    positions: list[int]
    lrs: list[LRs]
    run_length: int
    by_update: bool
    """Whether ``run_length`` counts updates, rather than the scheduler's steps."""

    @classmethod
    def of(cls, run: ScheduledRun, length: int | None) -> "ResizedSchedule | None":
        """Sample a schedule of ``length`` steps, or return None if its LRs are not known from its start to its end."""
        if not length or (run.curve.first > 0 and run.position > 0):
            return None
        spread = [*np.linspace(0, length, 500), *np.geomspace(1, length, 200)]
        positions = np.unique(np.rint(spread)).astype(int).tolist()
        known = {position: lrs for position in positions if (lrs := run.curve.at(position))}
        if length not in known:
            return None
        by_update = run.cadence.interval == "epoch"
        return cls(list(known), list(known.values()), run.updates if by_update else run.max_position, by_update)

    def at(self, update: int, position: int) -> LRs:
        """Return the LRs for this point of the run, interpolated between the sampled positions."""
        progress = update if self.by_update else position
        wanted = progress * self.positions[-1] // max(1, self.run_length)
        index = bisect_right(self.positions, wanted)
        if index == len(self.positions):
            return self.lrs[-1]
        part = (wanted - self.positions[index - 1]) / (self.positions[index] - self.positions[index - 1])
        neighbours = zip(self.lrs[index - 1], self.lrs[index], strict=True)
        return tuple([before + (after - before) * part for before, after in neighbours])
