"""Lays a scheduler's LRs over the updates of a run, so that the checks can ask what the run will really use.

A scheduler knows only its position, which is how often it has been stepped. The user thinks in optimizer updates, and
the two need not advance together. Take 100 updates an epoch, and a scheduler that is stepped once an epoch:
update 250 is made at position 2, and position 2 is first used by update 200.

``ScheduledRun`` converts in both directions. On top of that it finds where the run leaves the scheduler, where the
schedule and its warm-up end, and the LR curves. A run may have millions of updates, so it works from samples of them.
"""

from bisect import bisect_left
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from lightning_steptime.record.lr_curve import LRCurve
from lightning_steptime.schedule.plan.counts import Cadence, Plan
from lightning_steptime.schedule.predict.ending import ScheduleEnd, find_end, locate_minimum
from lightning_steptime.schedule.replay.curve import Curve

_SAMPLED_UPDATES = 300  # the samples that are spread evenly over the run
_JUDGED_GROUPS = 8  # the schedule's end is sought for only this many parameter groups
_FIRST_POSITIONS = 400  # a group's curve has every one of this many positions at its start


@dataclass(frozen=True)
class ScheduledRun:
    """What is left of a run under one scheduler. Single LRs are those of the first parameter group.

    Updates and positions count from the start of the whole run. Only ``plan.updates`` is a remaining count.
    """

    curve: Curve
    """A copy of the scheduler. ``curve.at(position)`` gives each group's LR, or None where the copy cannot say."""
    plan: Plan
    """The batches and epochs that are left."""
    cadence: Cadence
    """How often the scheduler is stepped: ``times`` times at every ``frequency``-th batch or epoch."""
    position: int
    """How often the scheduler has been stepped so far."""

    @cached_property
    def last_position(self) -> int:
        """Return the position that the run is sure to reach while the scheduler still sets the LR.

        This is less than ``max_position`` in two cases:

        - Stochastic weight averaging takes over the LR from ``swa_epoch`` on.
        - The user's own code steps the scheduler at every n-th batch, and may or may not step it for the batches left
          over at an epoch's end. With 10 batches an epoch and n = 4, only 2 steps an epoch are sure, and 3 possible.
        """
        plan = self.plan
        cadence = self.cadence
        if plan.swa_epoch is not None:
            plan = replace(plan, max_epochs=plan.swa_epoch)
        _from_epoch, batches_per_update = plan.accumulation[0]
        if plan.is_manual and batches_per_update > 1:
            # A plan with accumulation counts a step for the leftover batches. One step at every n-th batch does not.
            cadence = replace(cadence, frequency=batches_per_update)
            plan = replace(plan, accumulation=((0, 1),))
        return self.position + plan.scheduler_steps(cadence)

    @cached_property
    def max_position(self) -> int:
        """Return the position that the run reaches at most."""
        return self.position + self.plan.scheduler_steps(self.cadence)

    @cached_property
    def updates(self) -> int:
        """Return the whole run's updates, done and remaining, as Lightning counts them."""
        return self.plan.updates_done + self.plan.updates

    @property
    def real_updates(self) -> int:
        """Return the whole run's updates as the optimizer makes them, which under DeepSpeed can be more."""
        return self.plan.real_updates(self.updates)

    @cached_property
    def ends(self) -> list[ScheduleEnd | None]:
        """Return where the schedule ends for each of the first few parameter groups. None is no end, as of a cycle."""
        return [
            find_end(self.curve, group, self.max_position) for group in range(min(self.curve.groups, _JUDGED_GROUPS))
        ]

    def position_at(self, update: int) -> int:
        """Return where the scheduler stands when the update with this index is made."""
        # `plan.after(n)` is the same run, stopped after n more updates.
        return self.position + self.plan.after(update - self.plan.updates_done).scheduler_steps(self.cadence)

    def update_at(self, position: int) -> int:
        """Return the first update that is made with the scheduler at or past this position."""
        return bisect_left(range(self.updates), position, lo=self.plan.updates_done, key=self.position_at)

    def lr_at(self, update: int) -> float:
        """Return the LR of this update, or NaN if the curve has none."""
        lrs = self.curve.at(self.position_at(update))
        return lrs[0] if lrs else np.nan

    @cached_property
    def points(self) -> list[tuple[int, float]]:
        """Return sampled updates with their LRs, spread over the run and closer together at its start."""
        first = self.plan.updates_done
        last = self.updates - 1
        # Even spacing alone would step over a short warm-up, so further samples are spaced geometrically.
        early = first + np.geomspace(1, max(1, last - first), _SAMPLED_UPDATES // 4)
        updates = np.unique(np.rint([*np.linspace(first, last, _SAMPLED_UPDATES), *early])).astype(int).tolist()
        points = ((update, self.lr_at(update)) for update in updates if update <= last)
        return [(update, lr) for update, lr in points if not np.isnan(lr)]

    @cached_property
    def warmup_updates(self) -> int:
        """Return how many updates come before the LR's first peak, which is all of them if it rises to the end."""
        lrs = np.array([lr for _, lr in self.points])
        falls = np.flatnonzero(lrs[1:] < lrs[:-1])  # the samples after which the LR is lower
        until_first_fall = lrs[: falls[0] + 1] if len(falls) else lrs
        # Of equal LRs `argmax` takes the first, so a constant stretch after the rise is not part of the warm-up.
        top_sample = int(np.argmax(until_first_fall)) if len(until_first_fall) else 0
        if not top_sample:
            return 0
        # The true peak may lie between the samples. With `sign=-1`, this searches there for the exact maximum.
        peak_update = locate_minimum(self.lr_at, [update for update, _ in self.points], top_sample, sign=-1)
        return peak_update - self.plan.updates_done

    @cached_property
    def group_curves(self) -> list[LRCurve]:
        """Return each parameter group's LR over the updates, for drawing it and judging its shape."""
        first_update = self.plan.updates_done
        final_position = self.position_at(self.updates - 1)
        lrs_by_position = self._sample_positions(final_position)
        if not lrs_by_position:
            return []
        positions = np.array(list(lrs_by_position))
        has_one_step_per_update = final_position - self.position == self.updates - 1 - first_update
        if has_one_step_per_update:
            updates = positions - self.position + first_update
        else:
            updates = np.array(self._updates_at(list(lrs_by_position)))
        # If the scheduler is stepped twice between two updates, two positions map to one update, which uses the later.
        is_used = np.append(updates[1:] != updates[:-1], True)
        # A jump in the LR is real only between true neighbours, and not across positions that were not sampled.
        # So `LRCurve` is told for each point whether the scheduler got there straight from the point before.
        follows_directly = np.diff(positions[is_used], prepend=positions[0]) <= self.cadence.times
        lrs_by_group = np.array(list(lrs_by_position.values()))[is_used].T
        return [LRCurve.of(updates[is_used], lrs, follows_directly, self.updates) for lrs in lrs_by_group]

    def _sample_positions(self, final_position: int) -> dict[int, tuple[float, ...]]:
        """Return all groups' LRs at a selection of the positions that are left, in order.

        It has every position near the start and around the warm-up's end, so that a jump there can be seen, and an even
        spread of the rest. Positions for which the curve has no LR are left out.
        """
        peak = self.position_at(self.plan.updates_done + self.warmup_updates)
        spread = np.linspace(self.position, final_position, _SAMPLED_UPDATES).astype(int).tolist()
        wanted = {*range(self.position, self.position + _FIRST_POSITIONS), *range(peak - 4, peak + 6), *spread}
        return {
            at: lrs for at in sorted(wanted) if self.position <= at <= final_position and (lrs := self.curve.at(at))
        }

    def _updates_at(self, positions: list[int]) -> list[int]:
        """Estimate ``update_at`` for each of these sorted positions, since each exact answer takes a binary search.

        The first three, the last and about eight in between are computed exactly, and the others are interpolated.
        """
        exact = sorted({*positions[:3], *positions[:: len(positions) // 8 + 1], positions[-1]})
        return list(map(round, np.interp(positions, exact, [self.update_at(at) for at in exact]).tolist()))

    @cached_property
    def peak_lr(self) -> float:
        """Return the highest of the sampled LRs and the LR at the warm-up's end, which the samples may have missed."""
        return max([self.lr_at(self.plan.updates_done + self.warmup_updates), *(lr for _, lr in self.points)])
