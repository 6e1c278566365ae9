"""Notices when the LRs that an optimizer really uses (the "live" LRs) are not its scheduler's, and says why.

That happens if a hook overwrites the LR, for example: the scheduler gives 1e-3, and the update is made at 1e-4.
``OptimizerCheck`` uses this module in three steps:

1. It asks for the expected LRs. ``ReplayedLRs`` has them from a replay, which runs a copy of the scheduler ahead.
   Where there is no replay, ``ReportedLRs`` takes the schedulers' own word for them.
2. It compares them with the live LRs by ``agree``.
3. If they differ, it reports the finding from ``explain`` or ``timm_not_stepped``.

``was_reset`` is the finding for a related fault: a scheduler's position, which is its count of steps, has gone back.

``LRs`` is a tuple with one LR for each parameter group. The empty tuple means "not known". The live LRs are not known
if they are tensors on a GPU, since reading them at once would wait for the GPU.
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

# A scheduler of the timm library does not count its own steps: the user passes it an index. Some users pass the index
# just finished and others the next one, so the LRs may be those of a neighbouring position.
_TIMM_OFFSETS = (0, -1, 1)


class ReplayedLRs:
    """A source of expected LRs that looks them up in a table from a replay, and replays again at the table's end."""

    def __init__(self, scheduler: Any, table: LRTable, replayer: Replayer) -> None:
        self._scheduler = scheduler
        self.table = table
        self._replayer = replayer
        self.is_timm = is_timm(scheduler)
        self._offset = 0  # the one of `_TIMM_OFFSETS` that last matched

    def expected(self, position: int, live: LRs, tolerance: float) -> LRs:
        """Return the LRs at this position. Raise ``NotReplayable`` if a further replay is needed and fails.

        ``live`` and ``tolerance`` serve only to find which offset a timm scheduler is stepped with.
        """
        furthest = position + 1 if self.is_timm else position
        if not self.table.at(furthest):  # beyond the table's end, so make a table that starts at `position`
            self.table = self._replayer.run([self._scheduler], partial(next_steps, position))
        if self.is_timm and live:
            for offset in (self._offset, *_TIMM_OFFSETS):
                if agree(live, self.table.at(max(0, position + offset)), tolerance):
                    self._offset = offset
                    break
        return self.table.at(max(0, position + self._offset))


class ReportedLRs:
    """A source of expected LRs that reads each scheduler's own record of what it last set.

    An optimizer may have several schedulers that take turns. The record of one that is resting is out of date, so only
    those that were stepped most recently are read.
    """

    def __init__(self, schedulers: Sequence[Any]) -> None:
        self._schedulers = schedulers
        self._positions = list(map(position_of, schedulers))
        self._moved: list[Any] = []  # the schedulers that were stepped most recently

    def expected(self, position: int, live: LRs, tolerance: float) -> LRs:
        """Return the LRs of a scheduler that stepped last, preferring one that agrees with ``live``.

        The result is empty until a scheduler has stepped. ``position`` is unused, and only matches ``ReplayedLRs``.
        """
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
    """Return the finding for live LRs that differ from the expected ones at this update.

    ``names`` are the names of the parameter groups. ``by_lightning`` says that Lightning steps the scheduler, and not
    the user's code. ``author`` is the last hook that was seen to change an LR, or "" if there is none.
    """
    # A scheduler such as SequentialLR holds inner ones, and one of those may have been made for another optimizer.
    if not all(drives(inner, optimizer) for inner in with_inner([scheduler])):
        return detached(type(scheduler).__name__, live[0], is_inner=True)
    groups = range(min(len(live), len(expected)))
    worst = max(groups, key=lambda group: abs(live[group] - expected[group]))
    # Either other code has changed the LR, or the scheduler has set it and the replay was wrong. The user is warned
    # only with evidence for the first: the scheduler set other LRs, its replay cannot be wrong, or a hook was seen.
    is_replay_reliable = _follows_only_its_step_count(scheduler, by_lightning)
    if _may_have_set(scheduler, live) and not (is_replay_reliable or author):
        return not_checked(f"The live LR of {names[worst]}", "its scheduler follows more than its step count")
    finding = changed_by_others(names[worst], update, live[worst], expected[worst], author, "warning")
    # That finding's fix is for a change that was not meant. `expect` is the user's own function for the intended LRs.
    return replace(finding, fix=f"{finding.fix} If it is, describe the whole schedule in `expect`.")


def _follows_only_its_step_count(scheduler: Any, by_lightning: bool) -> bool:
    """Tell whether the scheduler is sure to give the same LRs as its copy, which only gets plain ``step()`` calls.

    That is not sure of a class from outside torch, or of a replaced ``step``, since their code may read anything.
    Nor is it sure if the user's code steps the scheduler, since that code may pass an epoch of its own.
    """
    state = state_of(scheduler)
    # Two of torch's own classes are exceptions too. A LambdaLR calls the user's functions, which may read the run.
    # A CosineAnnealingWarmRestarts, which has `T_cur`, is often stepped with a fractional epoch.
    may_follow_the_run = "lr_lambdas" in state or "T_cur" in state
    is_plain_torch = type(scheduler).__module__.startswith("torch.") and not may_follow_the_run
    return is_plain_torch and by_lightning and uses_torch_step(scheduler)


def _may_have_set(scheduler: Any, live: LRs) -> bool:
    """Tell whether the scheduler's record of its last LRs is ``live``, or is missing.

    For timm the answer is always no, so a difference that no offset in ``_TIMM_OFFSETS`` explains is a mismatch.
    """
    no_record = ()
    return not is_timm(scheduler) and last_lrs(scheduler) in (live, no_record)


def timm_not_stepped(mismatch: Finding) -> Finding:
    """Reword a finding of ``explain`` for a timm scheduler whose live LR has stayed the same since the start."""
    fix = "Call the scheduler's step(epoch) if it has t_in_epochs=True, and step_update(updates) if not."
    return Finding("lr-not-stepped", "warning", f"{mismatch.message} The LR has not moved.", fix, mismatch.evidence)


def was_reset(scheduler: Any, before: int, after: int, update: int) -> Finding:
    """Return the finding for a scheduler whose position went back from ``before`` to ``after``."""
    message = (
        f"{type(scheduler).__name__} was reset: before update {update:,} it went from step {before:,} back to step "
        f"{after:,}, so that part of the schedule runs again."
    )
    fix = "Remove the code that reloads its state, sets its last_epoch or passes an index to its step()."
    return Finding("lr-replaced", "warning", message, fix, {"causes": ["reset"], "update": update})
