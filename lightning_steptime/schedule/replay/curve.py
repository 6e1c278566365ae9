"""Works out the LRs at each position of one scheduler, ahead of the run. A position is a count of steps taken."""

import dis
import math
import time
from array import array
from bisect import bisect_right
from contextlib import suppress
from typing import Any

import torch
from torch.optim import lr_scheduler

from lightning_steptime.base import internals
from lightning_steptime.schedule.replay.errors import NotReplayable, describe, raise_if_interruption, raise_if_refused
from lightning_steptime.schedule.replay.schedulers import LRs, drives, is_timm, lrs_of, position_of, with_inner

_FURTHEST = 10**13  # a position
_JUMPS_TO_PROVE = 256  # the most stepped positions at which a jump is compared with stepping
_QUICK_JUMP_S = 0.0002


class Curve:
    """Gives a scheduler's LRs at any position, by running a copy of it.

    Call ``step`` first, which is right for any scheduler but slow for a long run. Then ``start_jumping`` tests whether
    the LR depends on the position alone. If so, ``at`` can jump: it computes any position directly. That test and
    ``furthest_quick_jump`` spoil the copy's state whatever their result, so ``step`` must not be called after them.
    """

    def __init__(self, scheduler: Any, position_if_uncounted: int) -> None:
        """``position_if_uncounted`` is the steps made so far, for a scheduler that does not count them itself."""
        self.scheduler = scheduler
        self.groups = len(scheduler.optimizer.param_groups)
        self.stepped = array("d", lrs_of(scheduler.optimizer))
        """A flat array with each group's LR at ``start``, then each group's LR after the first step, and so on."""
        self.failure = ""
        """What the scheduler raised, where ``at`` gave None."""
        self.jumps = False  # whether ``start_jumping`` has succeeded
        self.steps_elsewhere = 0
        """How many steps moved only the LR of some other optimizer."""
        self._uncounted = position_if_uncounted
        self._counter = position_of(scheduler)  # its ``last_epoch`` at the start; None once that has missed a step
        self._others = [s.optimizer for s in with_inner([scheduler]) if not drives(s, scheduler.optimizer)]
        self._jumped: dict[int, LRs | None] = {}
        self._reach = 0  # the furthest position for a jump
        if is_timm(scheduler):  # start a step early: users pass timm the index just finished, or else the next one
            self._uncounted = max(0, position_if_uncounted - 1)
            self.stepped = array("d", self._compute(self._uncounted) or self.stepped)

    @property
    def counts_its_steps(self) -> bool:
        """Tell whether ``last_epoch`` has followed every step: a subclass may keep a counter of its own instead."""
        return self._counter is not None

    @property
    def has_positions(self) -> bool:
        """Tell whether the scheduler can be given a position, which a jump needs."""
        return self.counts_its_steps or is_timm(self.scheduler)

    @property
    def start(self) -> int:
        """Return the position at which the copy began."""
        return self._uncounted if self._counter is None else self._counter

    @property
    def steps(self) -> int:
        """Return how often the copy has been stepped since ``start``."""
        return len(self.stepped) // self.groups - 1

    @property
    def first(self) -> int:
        """Return the earliest position that may be asked for."""
        return 0 if self.jumps else self.start

    @property
    def last(self) -> int:
        """Return the furthest position that may be asked for."""
        attempted_steps = self.steps + 1 if self.failure else self.steps
        return max(self._reach, self.start + attempted_steps)

    def at(self, position: int) -> LRs | None:
        """Return each group's LR at this position, or None if it is out of reach or the scheduler fails there."""
        offset = (position - self.start) * self.groups
        if 0 <= offset < len(self.stepped):
            return tuple(self.stepped[offset : offset + self.groups])
        return self._jump(position) if self.jumps and position <= self.last else None

    def recomputed(self, position: int) -> LRs | None:
        """Return the LRs by a jump, even at ``start``, where ``at`` gives whatever LRs the optimizer had."""
        return self._jump(position) if self.jumps else None

    def step(self, total: int, deadline: float) -> None:
        """Step the copy until it has been stepped ``total`` times, fails, or runs out of time."""
        scheduler = self.scheduler
        optimizer = self.scheduler.optimizer
        by_position = is_timm(self.scheduler)
        if self.failure:
            return
        for done in range(self.steps + 1, total + 1):
            others_before = list(map(lrs_of, self._others))
            try:
                if by_position:
                    _step_timm(scheduler, self.start + done)
                else:
                    scheduler.step()
                lrs = lrs_of(optimizer)
            except BaseException as error:  # noqa: BLE001
                self._fail(error)
                return
            have_others_moved = others_before and others_before != list(map(lrs_of, self._others))
            if have_others_moved and lrs == self.at(self.start + done - 1):
                self.steps_elsewhere += 1
            self.stepped.extend(lrs[: self.groups])
            if self._counter is not None and position_of(scheduler) != self._counter + done:
                self._counter = None
            if time.monotonic() > deadline:
                return

    def start_jumping(self, reach: int) -> bool:
        """Allow jumps as far as ``reach`` if they give the same LRs as stepping did, and tell whether they do.

        The test jumps out to ``reach``, back over the stepped positions, and out again. A scheduler that keeps state
        then disagrees with its stepped LRs, or with its own first answers.
        """
        failure = self.failure
        every = self.steps // _JUMPS_TO_PROVE + 1
        far = [self.start + (reach - self.start) * part // 8 for part in range(1, 9)]
        near = range(self.start + self.steps, self.start, -every)
        first_far_lrs = [self._compute(position) for position in far]
        expected = [*map(self.at, near), *first_far_lrs]
        again = [self._compute(position) for position in (*near, *far)]
        tolerance = 1e-4 * max(map(abs, self.stepped))
        pairs = zip(expected, again, strict=True)
        self.jumps = len(near) > 0 and all(_are_close(first, second, tolerance) for first, second in pairs)
        if self.jumps:
            self._reach = reach
        else:
            self._reach = 0
            self.failure = failure
        return self.jumps

    def furthest_quick_jump(self, known: int) -> int:
        """Return the position ``known``, doubled while a jump there stays quick. Some schedules loop over all steps."""

        def seconds(position: int) -> float:
            began = time.perf_counter()
            try:
                _jump_to(self.scheduler, position)
            except BaseException as error:  # noqa: BLE001
                ended = time.perf_counter()  # examining the error is no part of the function's time
                self._fail(error)
                return ended - began
            return time.perf_counter() - began

        failure = self.failure
        with suppress(NotReplayable):
            slow = max(_QUICK_JUMP_S, 5 * min(seconds(known) for _ in range(3)))
            # Each jump gets three tries, since another process may slow down any one of them.
            while known < _FURTHEST and any(seconds(2 * known + 1) < slow for _ in range(3)):
                known = 2 * known + 1
        self.failure = failure
        return known

    def _jump(self, position: int) -> LRs | None:
        if position not in self._jumped:
            self._jumped[position] = self._compute(position)
        return self._jumped[position]

    def _compute(self, position: int) -> LRs | None:
        try:
            return _jump_to(self.scheduler, position)
        except BaseException as error:  # noqa: BLE001
            self._fail(error)
            return None

    def _fail(self, error: BaseException) -> None:
        """Keep the error in ``failure`` if the real run would meet it too, and otherwise raise."""
        raise_if_interruption(error)
        raise_if_refused(error)
        described = describe(error)
        if not _would_be_raised_in_the_run(error):
            raise NotReplayable(f"its copy raised {described}")
        self.failure = described


def _are_close(first: LRs | None, second: LRs | None, tolerance: float) -> bool:
    if first == second:
        return True
    if not first or not second:
        return False
    return all(abs(a - b) <= tolerance for a, b in zip(first, second, strict=True))


def _would_be_raised_in_the_run(error: BaseException) -> bool:
    """Tell whether the error is the schedule's own, not due to the sandbox, a GPU or a value yet to be set.

    That is assumed of the usual errors of a formula or a table, and of a ``raise`` statement outside torch.
    """
    if isinstance(error, ArithmeticError | AssertionError | LookupError | StopIteration | TypeError | ValueError):
        return True
    innermost = error.__traceback__
    while innermost and innermost.tb_next:
        innermost = innermost.tb_next
    if innermost is None or not isinstance(error, Exception) or isinstance(error, OSError):
        return False
    frame = innermost.tb_frame
    is_on_purpose = dis.opname[frame.f_code.co_code[innermost.tb_lasti]] == "RAISE_VARARGS"
    return is_on_purpose and not str(frame.f_globals.get("__name__")).startswith("torch")


def _step_timm(scheduler: Any, position: int) -> None:
    if scheduler.t_in_epochs:
        scheduler.step(position)
    else:
        scheduler.step_update(position)


def _jump_to(scheduler: Any, position: int) -> LRs:
    """Put the scheduler at this position without the steps before it, and return its LRs."""
    groups = scheduler.optimizer.param_groups
    if is_timm(scheduler):
        _step_timm(scheduler, position)
    elif isinstance(scheduler, lr_scheduler.SequentialLR):
        milestones = internals.SCHEDULER_MILESTONES.of(scheduler)
        stage = bisect_right(milestones, position)
        return _jump_to(internals.INNER_SCHEDULERS.of(scheduler)[stage], position - [0, *milestones][stage])
    elif isinstance(scheduler, lr_scheduler.ChainedScheduler):
        bases = [float(group["initial_lr"]) for group in groups]
        links = zip(*(_jump_to(link, position) for link in internals.INNER_SCHEDULERS.of(scheduler)), strict=True)
        # Each link multiplies the base LR by its own factor. A base of 0 stays 0.
        return tuple(base and base * math.prod(lr / base for lr in lrs) for base, lrs in zip(bases, links, strict=True))
    else:
        for group in groups:  # NaN exposes a scheduler that builds on the last LR
            if isinstance(group["lr"], torch.Tensor):
                group["lr"].fill_(math.nan)
            else:
                group["lr"] = math.nan
        scheduler.step(position)
    return lrs_of(scheduler.optimizer)
