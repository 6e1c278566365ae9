"""Holds and describes the result of ``check-lr``, the "preflight" check of a script before its job is queued.

The plan is the size of the run: its ranks, batches, epochs and updates.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from lightning_steptime.findings import Finding
from lightning_steptime.formatting import counted, lr_lines
from lightning_steptime.record.lr_curve import by_name
from lightning_steptime.schedule.plan.counts import Plan
from lightning_steptime.schedule.predict.prediction import Prediction

Points = Sequence[tuple[int, float]]
"""Updates, each with its LR."""


@dataclass
class ScheduleSummary:
    """Sums up the LR of one optimizer's first parameter group over the run. None means not known."""

    name: str
    warmup_updates: int | None = None
    peak_lr: float | None = None
    final_lr: float | None = None

    @classmethod
    def predicted(cls, name: str, prediction: Prediction | None) -> "ScheduleSummary":
        if prediction and prediction.points:
            _, final_lr = prediction.points[-1]
            return cls(name, prediction.warmup_updates, prediction.peak_lr, final_lr)
        return cls(name)

    def __str__(self) -> str:
        if self.warmup_updates is None:
            return f"{self.name}: the warm-up, peak LR and final LR are not known."
        warmup = f"warm-up of {counted(self.warmup_updates, 'update')}" if self.warmup_updates else "no warm-up"
        final = "set by a metric" if self.final_lr is None else f"{self.final_lr:.3g}"
        return f"{self.name}: {warmup}, peak LR {self.peak_lr:.3g}, final LR {final}."


@dataclass
class Preflight:
    """Holds the plan, findings and LR curves that ``check-lr`` found for a script."""

    plan: Plan
    findings: list[Finding]
    schedules: list[ScheduleSummary]
    curves: dict[str, Points]  # by name, the predicted LRs of each optimizer's first parameter group
    expected_curve: Points  # from the user's ``expect`` function; empty without one
    lr_curves: list[dict[str, Any]]  # a summary of each distinct curve, from ``record.lr_curve.described``
    checked_any: bool  # whether at least one schedule was judged over the whole run
    checked_all: bool  # whether nothing had to be left unchecked

    @property
    def _updates(self) -> int | None:
        """Return the optimizer's updates in the whole run. Under DeepSpeed, Lightning's own count may be lower."""
        plan = self.plan
        return plan.real_updates(plan.updates_done + plan.updates) if plan.is_known() else None

    @property
    def _accumulation(self) -> int:
        return self.plan.accumulation_in(self.plan.epoch)

    @property
    def _global_batch(self) -> int | None:
        if self.plan.batch_size is None:
            return None
        return self.plan.batch_size * self.plan.replicas * self._accumulation

    def to_dict(self) -> dict[str, Any]:
        plan = self.plan
        return {
            "plan": {
                "world_size": plan.world_size,
                "batches_per_epoch": plan.batches_per_epoch,
                "updates": self._updates,
            },
            "global_batch": self._global_batch,
            "schedules": [vars(schedule) for schedule in self.schedules],
            "learning_rates": by_name(self.lr_curves),
        }

    def describe(self) -> list[str]:
        """Return the lines to print: the plan, the global batch size and each schedule, without the findings."""
        plan = self.plan
        is_manual_optimization = plan.is_manual and plan.has_trainer  # Lightning's, where the user makes the updates
        nodes = f" on {plan.num_nodes:,} nodes" if plan.num_nodes > 1 else ""
        batches = "an unknown number of" if plan.batches_per_epoch is None else f"{plan.batches_per_epoch:,}"
        updates = "an unknown number of updates" if self._updates is None else counted(self._updates, "update")
        global_batch = "not known, since the loader has no batch_size"
        if self._global_batch:
            parts = [f"batch size {plan.batch_size:,}", counted(plan.replicas, "rank")]
            # ``plan.accumulation`` has pairs of an epoch and the batches that make an update from then on.
            if len(plan.accumulation) > 1 or self._accumulation > 1:
                parts.append(f"accumulation {self._accumulation}")
            global_batch = f"{counted(self._global_batch, 'sample')} ({' x '.join(parts)})"
            if is_manual_optimization:
                global_batch += ", if each batch makes an update"
            if len({window for _, window in plan.accumulation}) > 1:
                global_batch += ", at first"
        if is_manual_optimization:
            updates += " if each batch makes one"
        elif self._updates and self._updates != (global_steps := plan.updates_done + plan.updates):
            updates += f", of which Lightning counts {global_steps:,} in global_step and for a scheduler"
        return [
            f"Plan: {counted(plan.world_size, 'rank')}{nodes}, {batches} batches an epoch on each, {updates}.",
            f"Global batch: {global_batch}.",
            *map(str, self.schedules),
            *lr_lines(self.lr_curves),
        ]
