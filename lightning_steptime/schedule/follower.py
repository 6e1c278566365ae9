"""Recomputes one optimizer's LRs in step with the run, and says where the live ones part from them."""

import math
from array import array
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from lightning_steptime.findings import Finding
from lightning_steptime.schedule.isolation import undisturbed
from lightning_steptime.schedule.replay import LRs, Shadow, is_timm, step_through
from lightning_steptime.schedule.rules import not_checked

_STEPS_AHEAD = 128
_TIMM_OFFSETS = (0, -1, 1)  # users pass timm the index just finished, or the next one


class Follower:
    def __init__(self, schedulers: Sequence[Any], positions: Sequence[int], may_draw: bool) -> None:
        self._live, self._may_draw = schedulers, may_draw
        self._shadow = Shadow(schedulers)
        self._positions = list(positions)
        self._is_timm = is_timm(schedulers[0])
        self._timm_offset = 0
        self._first = self.lrs = self._shadow.lrs()
        self._ahead: dict[int, LRs] = {}

    def check(self, live: LRs, positions: list[int], tolerance: float) -> bool:
        """Advances to ``positions``, and tells whether the LRs there are the live ones."""
        if self._is_timm:
            return self._check_timm(live, positions[0], tolerance)
        if len(positions) == 1:
            if positions[0] not in self._ahead:
                self._step_ahead(positions[0])
            self.lrs = self._ahead.get(positions[0], self.lrs)
        elif positions != self._positions:
            for scheduler, old, new in zip(self._shadow.schedulers, self._positions, positions, strict=True):
                for _ in range(new - old):
                    scheduler.step()
            self._positions, self.lrs = positions, self._shadow.lrs()
        return live == self.lrs or _close(live, self.lrs, tolerance)

    def _step_ahead(self, position: int) -> None:
        """One scheduler is stepped ahead in bulk, which costs a fraction of a step at a time."""
        if position < self._positions[0]:
            return
        lrs = array("d", self._shadow.lrs())
        with undisturbed(self._may_draw), suppress(Exception):  # the schedule may give out past the run's end
            step_through(self._shadow, position - self._positions[0] + _STEPS_AHEAD, lrs)
        self._ahead = dict(enumerate(zip(*[iter(lrs)] * len(self.lrs), strict=False), start=self._positions[0]))
        self._positions[0] = max(self._ahead)

    def _check_timm(self, live: LRs, position: int, tolerance: float) -> bool:
        scheduler = self._shadow.schedulers[0]
        for offset in (self._timm_offset, *_TIMM_OFFSETS, self._timm_offset):
            (scheduler.step if scheduler.t_in_epochs else scheduler.step_update)(max(0, position + offset))
            self.lrs = self._shadow.lrs()
            if _close(live, self.lrs, tolerance):
                self._timm_offset = offset
                return True
        return position == self._positions[0]  # until its first step, the LR is whatever it was made with

    def explain(self, live: LRs, update: int, names: Sequence[str], by_lightning: bool) -> Finding:
        group = max(range(len(self.lrs)), key=lambda index: abs(live[index] - self.lrs[index]))
        used, given = live[group], self.lrs[group]
        fact = f"Update {update:,} of {names[group]} used LR {used:.4g}, where its scheduler gives {given:.4g}."
        evidence = {"causes": [], "update": update, "lr": used, "expected": given}
        if self._is_timm and live == self._first:
            fix = "Call the scheduler's step(epoch) if it has t_in_epochs=True, and step_update(updates) if not."
            return Finding("lr-not-stepped", "warning", f"{fact} The LR has not moved.", fix, evidence)
        scheduler = self._live[-1]
        own = tuple(map(float, getattr(scheduler, "_last_lr", ())))
        is_plain = type(scheduler).__module__.startswith("torch.") and not hasattr(scheduler, "lr_lambdas")
        # A scheduler that was given an epoch, or reads the run, parts from its copy without anyone's interference.
        is_predictable = is_plain and by_lightning and not hasattr(scheduler, "T_cur")
        if not self._is_timm and own in (live, ()) and not is_predictable:
            return not_checked(f"The live LR of {names[group]}", "its scheduler follows more than its step count")
        fix = "Something besides the scheduler sets the LR. Remove it, or describe the whole schedule in `expect`."
        return Finding("lr-mismatch", "warning", fact, fix, evidence)


def _close(live: LRs, expected: LRs, tolerance: float) -> bool:
    return all(math.isclose(a, b, rel_tol=tolerance, abs_tol=1e-15) for a, b in zip(live, expected, strict=False))
