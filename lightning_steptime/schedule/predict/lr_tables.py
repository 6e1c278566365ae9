"""Holds a scheduler's future LRs as plain data, so that a running fit can look up what each update's LR should be.

The LRs come from a replay, in which a copy of the scheduler is stepped ahead of the training. A replay of the user's
own code runs in a child process, so its result has to be plain data that can be sent back. There are two kinds:

- ``LRTable`` has the exact LRs for a stretch of scheduler steps. ``next_steps`` makes one for the steps to come.
- ``ResizedSchedule`` has what a schedule of the wrong length would give if its length fitted the run.

A scheduler's position is the count of steps that it has made.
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
_PURE_TABLE_STEPS = 256  # for a replay in the training's own process, which these steps hold up for about a millisecond
_FIRST_TABLE_STEPS = 3  # every replay tries this many steps first


@dataclass(frozen=True)
class LRTable:
    """Holds a scheduler's LRs at consecutive positions.

    With ``start=10``, ``groups=2`` and ``lrs=[0.1, 0.01, 0.09, 0.009]``, ``at(11)`` is ``(0.09, 0.009)``.
    """

    start: int  # the first position
    groups: int  # the number of the optimizer's parameter groups
    lrs: "array[float]"  # flat: each group's LR at ``start``, then at the next position, and so on
    counts_its_steps: bool  # whether the scheduler's ``last_epoch`` follows its steps

    @classmethod
    def of(cls, curve: Curve) -> "LRTable":
        """Return the LRs that a replay's copy has been stepped through so far, up to ``MAX_TABLE_STEPS`` positions."""
        return cls(curve.start, curve.groups, curve.stepped[: MAX_TABLE_STEPS * curve.groups], curve.counts_its_steps)

    def at(self, position: int) -> LRs:
        """Return each group's LR at this position, or an empty tuple outside the table."""
        offset = (position - self.start) * self.groups
        return tuple(self.lrs[offset : offset + self.groups]) if offset >= 0 else ()


def next_steps(position_if_uncounted: int, replay: Replay) -> Iterator[LRTable]:
    """Yield tables of growing length that start at the scheduler's current position.

    ``Replayer.run`` runs this generator on a copy of the scheduler, and returns the last table that was yielded.
    A fit asks for a new table when it reaches the end of the old one, so a short table costs only more replays.
    ``position_if_uncounted`` is the current position of a scheduler that does not count its own steps.
    """
    curve = Curve(replay.schedulers[0], position_if_uncounted)
    # `step` goes on until the copy has made that many steps in all, has raised (`failure`), or is out of time.
    curve.step(_FIRST_TABLE_STEPS, replay.deadline)
    if curve.failure and not curve.steps and not replay.is_pure:  # the user's code has failed in its very first step
        raise NotReplayable(f"its copy raised {curve.failure}")
    if replay.is_pure:  # the scheduler has only a library's code, and is replayed in this process
        curve.step(_PURE_TABLE_STEPS, replay.deadline)
    # Shared state means that no child could be started, and that the copy shares closures with the real scheduler.
    # Each step may then change the real scheduler's state, so such a copy makes no further steps.
    elif not replay.has_shared_state:
        deadline = time.monotonic() + CHILD_TABLE_S
        # Yield before each longer stretch, so that a table survives if the user's code hangs or crashes further on.
        for steps in (64, 2048, MAX_TABLE_STEPS):
            yield LRTable.of(curve)
            curve.step(steps, deadline)
    yield LRTable.of(curve)


@dataclass(frozen=True)
class ResizedSchedule:
    """A schedule of the wrong length, stretched or squeezed to fit the run.

    Its LRs are logged as the expected ones, to show what the user probably meant. If a cosine of 100 steps is used in
    a run of 1,000, then step 500 of the run gets the LRs of the cosine's position 50.
    """

    positions: list[int]
    """A rising sample of the schedule's own positions, from 0 to its length."""
    lrs: list[LRs]
    """Each group's LR at each of those positions."""
    run_length: int
    by_update: bool
    """Whether the run's length and progress are counted in updates, rather than in the scheduler's steps."""

    @classmethod
    def of(cls, run: ScheduledRun, length: int | None) -> "ResizedSchedule | None":
        """Sample a schedule of ``length`` steps, or return None if its LRs are not known from its start to its end."""
        # `curve.first` is the earliest position with known LRs. It is above 0 if the scheduler has made steps already,
        # as in a resumed run, and its LRs can be found only by stepping on from there.
        if not length or (run.curve.first > 0 and run.position > 0):
            return None
        # Even points cover the whole schedule. Geometric points crowd at its start, so a short warm-up is not missed.
        spread = [*np.linspace(0, length, 500), *np.geomspace(1, length, 200)]
        positions = np.unique(np.rint(spread)).astype(int).tolist()
        known = {position: lrs for position in positions if (lrs := run.curve.at(position))}
        if length not in known:
            return None
        # A scheduler that is stepped once an epoch stands still within an epoch, so updates measure progress better.
        by_update = run.cadence.interval == "epoch"
        return cls(list(known), list(known.values()), run.updates if by_update else run.max_position, by_update)

    def at(self, update: int, position: int) -> LRs:
        """Return the LRs for the update with this index, at which the real scheduler stands at ``position``."""
        progress = update if self.by_update else position
        # Go as far into the schedule as the run has got into its own length.
        resized_position = progress * self.positions[-1] // max(1, self.run_length)
        index = bisect_right(self.positions, resized_position)
        if index == len(self.positions):  # at or past the schedule's end
            return self.lrs[-1]
        # Interpolate between the sampled positions on either side.
        part = (resized_position - self.positions[index - 1]) / (self.positions[index] - self.positions[index - 1])
        neighbours = zip(self.lrs[index - 1], self.lrs[index], strict=True)
        return tuple([before + (after - before) * part for before, after in neighbours])
