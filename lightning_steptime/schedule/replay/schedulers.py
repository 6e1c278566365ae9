"""Answers questions about any LR scheduler (torch's, timm's, transformers' or the user's), such as its length.

The schedulers belong to a live run, so stored attributes are read from ``__dict__``, where no property or
``__getattr__`` of the user's runs. ``state_of`` does that.
"""

import numbers
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from torch.optim import lr_scheduler

from lightning_steptime.base import internals

LRs = tuple[float, ...]

_INNER = internals.INNER_SCHEDULERS.name  # the attribute in which SequentialLR and ChainedScheduler keep their parts


def state_of(thing: object) -> dict[str, Any]:
    """Return an object's ``__dict__``, or an empty one, without running its own attribute lookup."""
    try:
        return object.__getattribute__(thing, "__dict__")  # type: ignore[no-any-return]
    except AttributeError:
        return {}


def lrs_of(optimizer: Any) -> LRs:
    """Return each group's LR, with 0 for None, which an optimizer that works out its own LR may show."""
    lrs = []
    for group in optimizer.param_groups:
        lrs.append(float(group.get("lr") or 0))
    return tuple(lrs)


def optimizer_of(scheduler: Any) -> Any:
    return state_of(scheduler).get("optimizer") or scheduler.optimizer  # as Lightning reads it


def drives(scheduler: Any, optimizer: Any) -> bool:
    """Tell whether the scheduler sets this optimizer's LR, also where one of the two optimizers wraps the other."""
    ours = optimizer_of(scheduler).param_groups
    theirs = optimizer.param_groups
    return bool(ours and theirs) and ours[0] is theirs[0]


def with_inner(schedulers: Sequence[Any]) -> list[Any]:
    """Return the schedulers along with any that they hold, as SequentialLR and warm-up wrappers do."""
    found = {id(scheduler): scheduler for scheduler in schedulers}
    queue = list(schedulers)
    while queue:
        for value in state_of(queue.pop()).values():
            is_short_sequence = type(value) in (list, tuple) and len(value) < 100
            parts = value if is_short_sequence else [value]
            for part in parts:
                is_scheduler = hasattr(type(part), "state_dict") and "optimizer" in state_of(part)
                if is_scheduler and hasattr(type(part), "step") and id(part) not in found:
                    found[id(part)] = part
                    queue.append(part)
    return list(found.values())


def is_timm(scheduler: object) -> bool:
    """Tell whether this is one of timm's schedulers, which keep no position: the caller passes it in."""
    return hasattr(type(scheduler), "step_update") and "t_in_epochs" in state_of(scheduler)


def plateau_in(scheduler: Any) -> Any:
    """Return torch's ReduceLROnPlateau if the scheduler is one or holds one, and otherwise None."""
    plateaus = (part for part in with_inner([scheduler]) if issubclass(type(part), lr_scheduler.ReduceLROnPlateau))
    return next(plateaus, None)


def position_of(scheduler: Any) -> int | None:
    """Return how often a scheduler has been stepped, or None if it does not say."""
    state = state_of(scheduler)
    if "last_epoch" not in state and state.get(_INNER):
        return position_of(state[_INNER][0])
    position = state.get("last_epoch")
    return int(position) if isinstance(position, int | float) else None


def uses_torch_step(scheduler: Any) -> bool:
    """Tell whether the scheduler uses torch's ``step``, which keeps its position and last LRs up to date."""
    step = state_of(scheduler).get("step", type(scheduler).step)
    return getattr(step, "__globals__", None) is vars(lr_scheduler)


def last_lrs(scheduler: Any) -> LRs:
    """Return the LRs that the scheduler last gave, or nothing if it does not say."""
    lrs = state_of(scheduler).get(internals.LAST_LRS.name)
    return tuple([float(lr or 0) for lr in lrs]) if type(lrs) is list else ()


def groups_known_to(scheduler: Any) -> int | None:
    """Return how many parameter groups the scheduler was made for, or None if it does not say."""
    state = state_of(scheduler)
    if state.get(_INNER):
        return groups_known_to(state[_INNER][0])
    bases = None
    if is_timm(scheduler):
        bases = state.get("base_values")
    elif "last_epoch" in state:
        bases = state.get("base_lrs")
    return len(bases) if type(bases) is list else None


def is_periodic(scheduler: Any) -> bool:
    """Tell whether the scheduler repeats in cycles, and so has no end to compare with the run's."""
    kind = type(scheduler)
    state = state_of(scheduler)
    if issubclass(kind, lr_scheduler.SequentialLR):
        return is_periodic(state[_INNER][-1])
    if issubclass(kind, lr_scheduler.ChainedScheduler):
        return any(map(is_periodic, state[_INNER]))
    periodic = issubclass(kind, lr_scheduler.CosineAnnealingWarmRestarts | lr_scheduler.CyclicLR)
    return periodic or (is_timm(scheduler) and state.get("cycle_limit", 1) != 1)


def first_cycle(scheduler: Any) -> int | None:
    """Return the first cycle's steps for warm restarts, CyclicLR or the widely copied CosineAnnealingWarmupRestarts."""
    lengths = (state_of(scheduler).get(name) for name in ("T_0", "total_size", "first_cycle_steps"))
    return next((int(length) for length in lengths if isinstance(length, int | float)), None)


def declared_length(scheduler: Any) -> int | None:
    """Return the number of steps that a scheduler was made for, or None if its attributes do not say.

    It can be -1, which is what Lightning's ``estimated_stepping_batches`` gives for a loader without a length.
    """
    length = next(_lengths(type(scheduler), state_of(scheduler)), None)
    return int(float(length)) if isinstance(length, numbers.Real) and abs(float(length)) < 1e15 else None


def _lengths(kind: type, state: dict[str, Any]) -> Iterator[Any]:
    """Yield the values, of any type, that hold the length in this kind of scheduler. Only the first is used."""
    if issubclass(kind, lr_scheduler.SequentialLR):
        last_stage_length = declared_length(state[_INNER][-1])
        stage_starts = [0, *state[internals.SCHEDULER_MILESTONES.name]]
        yield stage_starts[-1] + last_stage_length if last_stage_length else last_stage_length
    elif issubclass(kind, lr_scheduler.ChainedScheduler):
        yield from filter(None, map(declared_length, state[_INNER]))
    elif issubclass(kind, lr_scheduler.OneCycleLR):
        yield state.get("total_steps")
    elif issubclass(kind, lr_scheduler.CosineAnnealingLR):
        yield state.get("T_max")
    elif issubclass(kind, lr_scheduler.PolynomialLR):
        yield state.get("total_iters")
    elif issubclass(kind, lr_scheduler.LambdaLR):  # transformers gives it a partial
        function = state["lr_lambdas"][0]
        yield function.keywords.get("num_training_steps") if type(function) is partial else None
    elif hasattr(kind, "get_cycle_length") and "t_initial" in state:  # timm
        yield state["t_initial"] + (state["warmup_t"] if state.get("warmup_prefix") else 0)
