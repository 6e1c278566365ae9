"""Gives a scheduler's position (its count of steps) and its LR at each update of a run.

It combines the ``Curve`` (the LR at each position), the ``Plan`` (the batches and epochs that are left) and the
``Cadence`` (how often the scheduler is stepped).
"""

from bisect import bisect_left
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from lightning_steptime.record.lr_curve import LRCurve
from lightning_steptime.schedule.plan.counts import Cadence, Plan
from lightning_steptime.schedule.predict.ending import ScheduleEnd, find_end, locate_minimum
from lightning_steptime.schedule.replay.curve import Curve

_SAMPLED_UPDATES = 300
_JUDGED_GROUPS = 8
_FIRST_POSITIONS = 400


@dataclass(frozen=True)
class ScheduledRun:
    """What is left of a run under one scheduler. Single LRs are those of the first parameter group.

    Updates and positions count from the start of the whole run. Only ``plan.updates`` is a remaining count.
    """

    curve: Curve
    plan: Plan
    cadence: Cadence
    position: int
    """How often the scheduler has been stepped so far."""

    @cached_property
    def last_position(self) -> int:
        """Return the position that the run is sure to reach, before any stochastic weight averaging takes over."""
        plan = self.plan
        cadence = self.cadence
        if plan.swa_epoch is not None:
            plan = replace(plan, max_epochs=plan.swa_epoch)
        _from_epoch, batches_per_update = plan.accumulation[0]
        if plan.is_manual and batches_per_update > 1:  # an epoch's leftover batches may or may not get a step
            # Count only whole windows, as one step at every n-th batch of a run without accumulation.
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
        """Return where the schedule ends for each of the first few parameter groups."""
        return [
            find_end(self.curve, group, self.max_position) for group in range(min(self.curve.groups, _JUDGED_GROUPS))
        ]

    def position_at(self, update: int) -> int:
        """Return where the scheduler stands when the update with this index is made."""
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
        early = first + np.geomspace(1, max(1, last - first), _SAMPLED_UPDATES // 4)
        updates = np.unique(np.rint([*np.linspace(first, last, _SAMPLED_UPDATES), *early])).astype(int).tolist()
        points = ((update, self.lr_at(update)) for update in updates if update <= last)
        return [(update, lr) for update, lr in points if not np.isnan(lr)]

    @cached_property
    def warmup_updates(self) -> int:
        """Return how many updates come before the LR's first peak, which is all of them if it rises to the end."""
        lrs = np.array([lr for _, lr in self.points])
        falls = np.flatnonzero(lrs[1:] < lrs[:-1])
        rising = lrs[: falls[0] + 1] if len(falls) else lrs
        top = int(np.argmax(rising)) if len(rising) else 0
        if not top:
            return 0
        peak_update = locate_minimum(self.lr_at, [update for update, _ in self.points], top, sign=-1)  # the maximum
        return peak_update - self.plan.updates_done

    @cached_property
    def group_curves(self) -> list[LRCurve]:
        """Return each group's curve, sampled at every step near its start and its warm-up's end, and sparsely after."""
        first = self.plan.updates_done
        last = self.position_at(self.updates - 1)
        peak = self.position_at(first + self.warmup_updates)
        spread = np.linspace(self.position, last, _SAMPLED_UPDATES).astype(int).tolist()
        wanted = {*range(self.position, self.position + _FIRST_POSITIONS), *range(peak - 4, peak + 6), *spread}
        found = {at: lrs for at in sorted(wanted) if self.position <= at <= last and (lrs := self.curve.at(at))}
        if not found:
            return []
        positions = np.array(list(found))
        is_one_to_one = last - self.position == self.updates - 1 - first  # one scheduler step for each update
        updates = positions - self.position + first if is_one_to_one else np.array(self._updates_at(list(found)))
        is_used = np.append(updates[1:] != updates[:-1], True)  # a scheduler may step twice between two updates
        steps_at_once = self.cadence.times
        follows = np.diff(positions[is_used], prepend=positions[0]) <= steps_at_once  # no LR was left out before it
        table = np.array(list(found.values()))[is_used].T
        return [LRCurve.of(updates[is_used], lrs, follows, self.updates) for lrs in table]

    def _updates_at(self, positions: list[int]) -> list[int]:
        """Estimate ``update_at`` for each position, by interpolating between a few that are computed exactly."""
        exact = sorted({*positions[:3], *positions[:: len(positions) // 8 + 1], positions[-1]})
        return list(map(round, np.interp(positions, exact, [self.update_at(at) for at in exact]).tolist()))

    @cached_property
    def peak_lr(self) -> float:
        return max([self.lr_at(self.plan.updates_done + self.warmup_updates), *(lr for _, lr in self.points)])
