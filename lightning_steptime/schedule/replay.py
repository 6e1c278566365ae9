"""Runs copies of the user's schedulers on an optimizer that has no parameters."""

import copy
import math
from array import array
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch

from lightning_steptime.schedule.inspection import is_shared, reachable

LRs = tuple[float, ...]

MAX_STEPPED = 2_000_000
"""The longest run that is judged when the scheduler can only be advanced one step at a time."""
_PROOF_STEPS = 2000
_FAR = 10**13


class NotReplayable(Exception):
    """The message says why."""


class _Bare(torch.optim.Optimizer):
    def __init__(self, live: Any, groups: list[dict[str, Any]]) -> None:
        plain = (bool, int, float, str, type(None))
        vars(self).update({name: value for name, value in vars(live).items() if isinstance(value, plain)})
        self.param_groups, self.defaults, self.state = groups, dict(getattr(live, "defaults", {})), defaultdict(dict)
        self._opt_called = True  # or a scheduler warns that it was stepped before its optimizer

    def step(self, closure: Any = None) -> Any:
        raise NotReplayable("it steps its optimizer")

    step._wrapped_by_lr_sched = True  # type: ignore[attr-defined]


class Shadow:
    """A copy of one optimizer's schedulers, as they stand now."""

    def __init__(self, schedulers: Sequence[Any]) -> None:
        live = schedulers[0].optimizer
        groups = [{key: value for key, value in group.items() if key != "params"} for group in live.param_groups]
        memo: dict[int, Any] = {}
        for thing in reachable([*schedulers, *groups]):
            if is_shared(thing):
                memo[id(thing)] = thing
            elif isinstance(thing, torch.Tensor):
                memo[id(thing)] = thing.detach().to("cpu", copy=True)
        bare = _Bare(live, [{**group, "params": []} for group in copy.deepcopy(groups, memo)])
        memo[id(live)] = bare
        self.groups = bare.param_groups
        self.schedulers = copy.deepcopy(list(schedulers), memo)

    def lrs(self) -> LRs:
        return tuple([float(group["lr"]) for group in self.groups])


def counts_its_steps(scheduler: Any) -> bool:
    """Tries one step on a copy. A subclass may inherit ``last_epoch`` and keep a counter of its own."""
    twin = Shadow([scheduler]).schedulers[0]
    before = position_of(twin)
    try:
        twin.step()
    except (AttributeError, TypeError) as error:  # it needs something that a copy, or a plain call, lacks
        raise NotReplayable(f"a copy of it cannot be stepped ({type(error).__name__}: {error})") from error
    except (
        ArithmeticError,
        AssertionError,
        LookupError,
        ValueError,
    ):  # at its end, or short of a group
        return before is not None
    return before is not None and position_of(twin) == before + 1


def is_timm(scheduler: object) -> bool:
    """timm's schedulers keep no position: the caller passes it in."""
    return hasattr(scheduler, "step_update") and hasattr(scheduler, "t_in_epochs")


def position_of(scheduler: Any) -> int | None:
    """How often a scheduler has been stepped, if it says."""
    if not hasattr(scheduler, "last_epoch") and getattr(scheduler, "_schedulers", None):
        return position_of(scheduler._schedulers[0])
    position = getattr(scheduler, "last_epoch", None)
    return int(position) if isinstance(position, int | float) else None


class Curve:
    """The LRs at each position of one scheduler, ahead of the run. Use it inside ``undisturbed``."""

    def __init__(self, scheduler: Any, start: int, steps: int) -> None:
        self.start = start
        self.failure = ""
        """What the scheduler raised, where ``at`` gave None."""
        self._stepped, self._jumper = Shadow([scheduler]), Shadow([scheduler])
        self.scheduler = self._jumper.schedulers[0]
        self.groups = len(self._stepped.groups)
        self._known = array("d", self._stepped.lrs())
        self._jumps = is_timm(scheduler) or self._jumping_agrees(min(steps, _PROOF_STEPS))
        if not self._jumps and steps > MAX_STEPPED:
            raise NotReplayable(f"it can only be replayed step by step, and the run has over {MAX_STEPPED:,} steps")
        self.first = 0 if self._jumps else start
        self.last = _FAR if self._jumps else start + max(steps + 1, min(max(4 * steps, 20_000), 200_000))

    def at(self, position: int) -> LRs | None:
        return self._jump(position) if self._jumps else self._step_to(position)

    def _step_to(self, position: int) -> LRs | None:
        offset = (position - self.start) * self.groups
        try:
            if len(self._known) <= offset and not self.failure:
                step_through(self._stepped, (offset - len(self._known)) // self.groups + 1, self._known)
        except Exception as error:  # noqa: BLE001  (the user's scheduler failing is a result)
            self.failure = f"{type(error).__name__}: {error}"
        return tuple(self._known[offset : offset + self.groups]) or None

    def _jump(self, position: int) -> LRs | None:
        try:
            return _lrs_at(self._jumper, self.scheduler, position)
        except Exception as error:  # noqa: BLE001
            self.failure = f"{type(error).__name__}: {error}"
            return None

    def _jumping_agrees(self, steps: int) -> bool:
        """Whether the scheduler is a pure function of its position, so that a long run need not be stepped through."""
        near = range(self.start + 1, self.start + max(steps, 8) + 1)
        stepped = [self._step_to(position) for position in near]
        failure, far = self.failure, [self.start + 3**power for power in range(6, 16)]
        jumped = [self._jump(position) for position in (*far, *reversed(near), *far)]
        self.failure = failure
        peak = max(map(abs, self._known))
        pairs = zip(
            [*jumped[: len(far)], *reversed(stepped)], [*jumped[-len(far) :], *jumped[len(far) :]], strict=False
        )
        return all(
            ours == theirs
            or (ours and theirs and all(abs(a - b) <= 1e-4 * peak for a, b in zip(ours, theirs, strict=True)))
            for ours, theirs in pairs
        ) and not any(math.isnan(lr) for lrs in jumped for lr in lrs or ())


def step_through(shadow: Shadow, steps: int, lrs: "array[float]") -> None:
    """Appends the LRs of each of the next steps of the shadow's one scheduler."""
    scheduler, groups = shadow.schedulers[0], shadow.groups
    is_plain = type(scheduler).step is torch.optim.lr_scheduler.LRScheduler.step
    if not is_plain or any(isinstance(group["lr"], torch.Tensor) for group in groups):
        for _ in range(steps):
            scheduler.step()
            lrs.extend(shadow.lrs())
        return
    scheduler._get_lr_called_within_step = True
    for _ in range(steps):  # what torch's own `step` comes to, at a third of the price
        scheduler._step_count += 1
        scheduler.last_epoch += 1
        scheduler._last_lr = values = scheduler.get_lr()
        for index, group in enumerate(groups):
            group["lr"] = values[index]
        lrs.extend(values)


def _lrs_at(shadow: Shadow, scheduler: Any, position: int) -> LRs:
    if is_timm(scheduler):
        (scheduler.step if scheduler.t_in_epochs else scheduler.step_update)(position)
    elif isinstance(scheduler, torch.optim.lr_scheduler.SequentialLR):
        stage = bisect_right(scheduler._milestones, position)
        return _lrs_at(shadow, scheduler._schedulers[stage], position - [0, *scheduler._milestones][stage])
    elif isinstance(scheduler, torch.optim.lr_scheduler.ChainedScheduler):
        bases = [float(group["initial_lr"]) for group in shadow.groups]
        links = zip(*(_lrs_at(shadow, link, position) for link in scheduler._schedulers), strict=True)
        return tuple(base and base * math.prod(lr / base for lr in lrs) for base, lrs in zip(bases, links, strict=True))
    else:
        for group in shadow.groups:  # a scheduler that builds on the last LR gives itself away
            group["lr"] = group["lr"].fill_(math.nan) if isinstance(group["lr"], torch.Tensor) else math.nan
        scheduler.step(position)
    return shadow.lrs()
