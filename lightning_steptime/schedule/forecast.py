"""A replayed curve laid over a plan: where the scheduler stands, and what LR it gives, at each update."""

from bisect import bisect_left
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from lightning_steptime.schedule.plan import Cadence, Plan
from lightning_steptime.schedule.replay import Curve


@dataclass(frozen=True)
class Forecast:
    """One scheduler, in one run."""

    curve: Curve
    plan: Plan
    cadence: Cadence
    position: int
    """How often the scheduler has been stepped so far."""
    last_window_unsure: bool = False
    """Stepped by hand every few batches: whether an epoch's leftover batches get a step is not known."""

    @cached_property
    def end(self) -> int:
        """The position that the run is sure to reach. SWA takes over from there."""
        plan, cadence = self.plan, self.cadence
        if plan.swa_epoch is not None:
            plan = replace(plan, max_epochs=plan.swa_epoch)
        if self.last_window_unsure:
            plan, cadence = replace(plan, accumulation=((0, 1),)), replace(cadence, frequency=plan.accumulation[0][1])
        return self.position + plan.scheduler_steps(cadence)

    @cached_property
    def furthest(self) -> int:
        return self.position + self.plan.scheduler_steps(self.cadence)

    @property
    def updates(self) -> int:
        return self.plan.updates_done + self.plan.updates

    def position_at(self, update: int) -> int:
        """Where the scheduler stands when the update with this index is made."""
        return self.position + self.plan.after(update - self.plan.updates_done).scheduler_steps(self.cadence)

    def update_at(self, position: int) -> int:
        return bisect_left(range(self.updates), position, lo=self.plan.updates_done, key=self.position_at)

    def sampled_updates(self, count: int) -> list[int]:
        first, last = self.plan.updates_done, self.updates - 1
        spread = np.concatenate(
            [np.linspace(first, last, count), first + np.geomspace(1, max(1, last - first), count // 4)]
        )
        return [int(update) for update in np.unique(np.rint(spread)) if update <= last]

    def lr_at(self, update: int) -> float:
        lrs = self.curve.at(self.position_at(update))
        return lrs[0] if lrs else np.nan
