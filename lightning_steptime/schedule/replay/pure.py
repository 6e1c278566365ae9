"""Recognizes and copies "pure" schedulers: those made only of a known library's code and plain values.

A copy of one has no side effects, so it can be run ahead ("replayed") in the training process. Anything that is not
recognized here counts as the user's code.
"""

import copy
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from types import FunctionType, MethodType, SimpleNamespace
from typing import Any

import numpy as np
import torch

from lightning_steptime.schedule.replay.schedulers import optimizer_of, state_of, with_inner

_LIBRARIES = ("torch.optim.lr_scheduler", "torch.optim.swa_utils", "timm.scheduler.", "transformers.optimization")
_PLAIN = (bool, int, float, str, type(None), np.float64, np.float32, np.int64, torch.Tensor)
_NO_WARNINGS = SimpleNamespace(warn=lambda *args, **kwargs: None)


def is_pure(schedulers: Sequence[Any]) -> bool:
    """Tell whether the schedulers consist only of a known library's code and plain values."""
    optimizer = optimizer_of(schedulers[0])
    known = with_inner(schedulers)
    accepted = {id(optimizer), *map(id, known)}

    def is_plain(value: Any) -> bool:
        kind = type(value)
        if kind in (list, tuple):
            return all(map(is_plain, value))
        if kind in (dict, Counter):
            return is_plain([*value, *value.values()])
        if kind is partial:
            return is_plain([value.func, value.args, value.keywords])
        if kind is MethodType:
            return is_plain([value.__func__, value.__self__])
        if kind is FunctionType:
            return _is_library_function(value) and not value.__closure__
        return kind in _PLAIN or id(value) in accepted

    states = [state_of(scheduler) for scheduler in known]
    return (
        all(_is_library_class(type(scheduler)) for scheduler in known)
        and not any(state.get("verbose") for state in states)  # torch before 2.7 would print
        and is_plain([*states, *_settings(optimizer), state_of(optimizer).get("defaults")])
    )


def _is_library_function(function: Any) -> bool:
    """Tell whether a function is a known library's by its globals, since ``functools.wraps`` fakes the module."""
    return type(function) is FunctionType and function.__globals__.get("__name__", "").startswith(_LIBRARIES)


def _is_library_class(kind: type) -> bool:
    bases = [base for base in kind.__mro__ if base.__module__ not in ("builtins", "abc")]
    if not all(base.__module__.startswith(_LIBRARIES) for base in bases):
        return False
    members = (_underlying_function(member) for base in bases for member in vars(base).values())
    return all(_is_library_function(member) for member in members if callable(member))


def _underlying_function(member: Any) -> Any:
    if type(member) is staticmethod:
        return member.__func__
    return member.fget if type(member) is property else member


class _EmptyOptimizer(torch.optim.Optimizer):
    """Holds another optimizer's settings, and no parameters."""

    def __init__(self, groups: list[dict[str, Any]], defaults: dict[str, Any]) -> None:
        self.param_groups = groups
        self.defaults = defaults
        self.state = defaultdict(dict)


def copy_of(schedulers: Sequence[Any], shared: Sequence[object] = ()) -> list[Any]:
    """Return copies of the schedulers on an optimizer of their own. Functions and ``shared`` are not copied."""
    optimizer = optimizer_of(schedulers[0])
    # deepcopy uses what its memo has under an object's id, in place of copying that object.
    memo: dict[int, Any] = {id(tensor): private for _, _, tensor, private in private_tensors(schedulers)}
    memo |= {id(thing): thing for thing in shared}
    groups = [{**group, "params": []} for group in copy.deepcopy(_settings(optimizer), memo)]
    memo[id(optimizer)] = _EmptyOptimizer(groups, dict(state_of(optimizer).get("defaults", {})))
    copies = copy.deepcopy(list(schedulers), memo)
    for scheduler in with_inner(copies):  # silence the library's warnings, for these copies only
        for name in ("step", "get_lr"):
            method = getattr(type(scheduler), name, None)
            if _is_library_function(method) and name not in state_of(scheduler):
                state_of(scheduler)[name] = MethodType(_without_warnings(method), scheduler)
    return copies


def _without_warnings(function: Any) -> FunctionType:
    """Return the same code over a copy of its module's globals, in which ``warnings.warn`` does nothing.

    torch warns of a step before the optimizer's, and of a jump. A warnings filter would act on the whole process.
    """
    namespace = {**function.__globals__, "warnings": _NO_WARNINGS}

    def rebound(original: FunctionType) -> FunctionType:
        copied = FunctionType(original.__code__, namespace, None, original.__defaults__, original.__closure__)
        copied.__kwdefaults__ = original.__kwdefaults__
        return copied

    for name in function.__code__.co_names:  # the helpers that it calls
        helper = namespace.get(name)
        if isinstance(helper, FunctionType) and helper.__globals__ is function.__globals__:
            namespace[name] = rebound(helper)
    return rebound(function)


def private_tensors(schedulers: Sequence[Any]) -> Iterator[tuple[Any, Any, torch.Tensor, torch.Tensor]]:
    """Yield each LR tensor's container and key, the tensor, and a copy on the CPU: a replay may not use the GPU."""
    copies: dict[int, torch.Tensor] = {}
    containers: list[Any] = [*optimizer_of(schedulers[0]).param_groups, *map(state_of, with_inner(schedulers))]
    # Their lists, such as base_lrs, may hold tensors too.
    containers += [
        value for each in containers for key, value in each.items() if type(value) is list and key != "params"
    ]
    for container in containers:
        entries = enumerate(container) if type(container) is list else container.items()
        for key, value in list(entries):
            if type(value) is torch.Tensor:
                if id(value) not in copies:
                    copies[id(value)] = value.detach().to("cpu", copy=True)
                yield container, key, value, copies[id(value)]


def _settings(optimizer: Any) -> list[dict[str, Any]]:
    return [
        {key: value for key, value in group.items() if key not in ("params", "param_names")}
        for group in optimizer.param_groups
    ]
