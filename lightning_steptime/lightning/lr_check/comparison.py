"""Compares an optimizer's real ("live") LRs with what its schedulers should give, and says why they differ.

The expected LRs come from a replay, which runs a copy of the scheduler ahead, or else from the scheduler's own last
LRs. A position is a count of scheduler steps.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from lightning_steptime.findings import Finding
from lightning_steptime.schedule.predict.lr_tables import LRTable, next_steps
from lightning_steptime.schedule.predict.notices import changed_by_others, detached, not_checked
from lightning_steptime.schedule.replay.replayer import Replayer
from lightning_steptime.schedule.replay.schedulers import (
    LRs,
    drives,
    is_timm,
    last_lrs,
    position_of,
    state_of,
    uses_torch_step,
    with_inner,
)

_TIMM_OFFSETS = (0, -1, 1)  # users pass timm the index just finished, or the next one


class ReplayedLRs:
    """Looks the LRs up in a replayed table, and has the next one made when the run reaches its end."""

    def __init__(self, scheduler: Any, table: LRTable, replayer: Replayer) -> None:
        self._scheduler = scheduler
        self.table = table
        self._replayer = replayer
        self.is_timm = is_timm(scheduler)
        self._offset = 0  # the one of `_TIMM_OFFSETS` that last matched

    def expected(self, position: int, live: LRs, tolerance: float) -> LRs:
        """Return the LRs at this position, or raise ``NotReplayable``. ``live`` is empty if it was not read."""
        furthest = position + 1 if self.is_timm else position
        if not self.table.at(furthest):  # it is empty beyond the table's end
            self.table = self._replayer.run([self._scheduler], partial(next_steps, position))
        if self.is_timm and live:
            for offset in (self._offset, *_TIMM_OFFSETS):
                if agree(live, self.table.at(max(0, position + offset)), tolerance):
                    self._offset = offset
                    break
        return self.table.at(max(0, position + self._offset))


class ReportedLRs:
    """Takes the expected LRs from each scheduler's own record of what it last set, which needs no replay."""

    def __init__(self, schedulers: Sequence[Any]) -> None:
        self._schedulers = schedulers
        self._positions = list(map(position_of, schedulers))
        self._moved: list[Any] = []  # the schedulers that were stepped most recently

    def expected(self, position: int, live: LRs, tolerance: float) -> LRs:
        """Return the LRs of a scheduler that stepped last, preferring one that agrees with ``live``."""
        positions = list(map(position_of, self._schedulers))
        if positions != self._positions:
            pairs = zip(self._schedulers, positions, self._positions, strict=True)
            self._moved = [scheduler for scheduler, new, old in pairs if new != old]
            self._positions = positions
        if not live:
            return ()
        lrs: LRs = ()
        for scheduler in self._moved:
            lrs = last_lrs(scheduler)
            if agree(live, lrs, tolerance):
                break
        return lrs


def agree(live: LRs, expected: LRs, tolerance: float) -> bool:
    """Tell whether the LRs match within a relative tolerance. An expected NaN matches; empty ``expected`` fails."""
    pairs = zip(live, expected, strict=False)
    return bool(expected) and all(
        math.isclose(a, b, rel_tol=tolerance, abs_tol=1e-15) or math.isnan(b) for a, b in pairs
    )


def explain(
    scheduler: Any,
    optimizer: Any,
    live: LRs,
    expected: LRs,
    update: int,
    names: Sequence[str],
    by_lightning: bool,
    author: str,
) -> Finding:
    """Return the finding for LRs that differ from the scheduler's. ``author`` is the last hook that changed one.

    There are three cases: an inner scheduler drives another optimizer; the scheduler may have set these LRs itself, so
    that the replay is what is wrong ("not checked"); or other code has changed them. ``by_lightning`` says that
    Lightning steps the scheduler.
    """
    name = type(scheduler).__name__
    if not all(drives(inner, optimizer) for inner in with_inner([scheduler])):
        return detached(name, live[0], is_inner=True)
    group = max(range(min(len(live), len(expected))), key=lambda index: abs(live[index] - expected[index]))
    state = state_of(scheduler)
    # A scheduler that was given an epoch, or reads the run, differs from its copy without anyone's interference.
    may_follow_the_run = "lr_lambdas" in state or "T_cur" in state  # LambdaLR, or CosineAnnealingWarmRestarts
    is_plain = type(scheduler).__module__.startswith("torch.") and not may_follow_the_run
    is_predictable = is_plain and by_lightning and uses_torch_step(scheduler)
    may_be_schedulers_own = not is_timm(scheduler) and last_lrs(scheduler) in (live, ())  # () if it does not say
    if may_be_schedulers_own and not (is_predictable or author):
        return not_checked(f"The live LR of {names[group]}", "its scheduler follows more than its step count")
    finding = changed_by_others(names[group], update, live[group], expected[group], author, "warning")
    return replace(finding, fix=f"{finding.fix} If it is, describe the whole schedule in `expect`.")


def timm_not_stepped(mismatch: Finding) -> Finding:
    fix = "Call the scheduler's step(epoch) if it has t_in_epochs=True, and step_update(updates) if not."
    return Finding("lr-not-stepped", "warning", f"{mismatch.message} The LR has not moved.", fix, mismatch.evidence)


def was_reset(scheduler: Any, before: int, after: int, update: int) -> Finding:
    message = (
        f"{type(scheduler).__name__} was reset: before update {update:,} it went from step {before:,} back to step "
        f"{after:,}, so that part of the schedule runs again."
    )
    fix = "Remove the code that reloads its state, sets its last_epoch or passes an index to its step()."
    return Finding("lr-replaced", "warning", message, fix, {"causes": ["reset"], "update": update})
