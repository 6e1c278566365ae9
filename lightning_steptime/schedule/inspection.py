"""Looks a scheduler over before it is copied: what a copy must share, and what would make a replay wrong or unsafe."""

import dis
import inspect
from collections.abc import Iterator
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from lightning_steptime.trainer.namespaces import is_a

LIVE_STATE = frozenset({"global_step", "current_epoch", "batch_idx", "total_batch_idx", "callback_metrics"})
_LIVE_IN_SHARED_CODE = LIVE_STATE | {"param_groups", "last_epoch", "get_last_lr"}
_SIDE_EFFECTS = frozenset({"append", "extend", "pop", "popleft", "update", "next", "print", "write"})
_STORES = ("STORE_ATTR", "STORE_GLOBAL", "STORE_SUBSCR")
_MAX_DEPTH = 6
_MAX_ITEMS = 256


def is_shared(thing: object) -> bool:
    """Too large, or too alive, to copy."""
    heavy = (torch.nn.Module, torch.nn.Parameter, torch.optim.Optimizer, DataLoader, Dataset, ModuleType)
    return isinstance(thing, heavy) or is_a(thing, "Trainer", "LightningDataModule", "Callback", "Logger")


def reachable(root: object) -> list[Any]:
    """What ``root`` holds, and what ``deepcopy`` would meet; shared objects are listed but not entered."""
    found, frontier = {id(root): root}, [root]
    for _ in range(_MAX_DEPTH):
        parts = [part for thing in frontier if not is_shared(thing) for part in _parts(thing)]
        frontier = [part for part in parts if id(part) not in found and found.setdefault(id(part), part) is part]
    return list(found.values())


def _parts(thing: Any) -> list[Any]:
    if isinstance(thing, dict):
        thing = list(thing.values())
    if isinstance(thing, list | tuple):
        return list(thing[:_MAX_ITEMS])
    if isinstance(thing, partial):
        return [thing.func, *thing.args, *thing.keywords.values()]
    if isinstance(thing, MethodType):
        return [thing.__self__]
    return (
        [] if isinstance(thing, type | FunctionType | torch.Tensor) else list(getattr(thing, "__dict__", {}).values())
    )


def why_not_replayable(scheduler: Any) -> str | None:
    for thing in reachable(scheduler):
        if is_shared(thing) and not callable(thing):
            continue
        if hasattr(thing, "optimizer") and hasattr(thing, "step") and not is_shared(thing):
            if "step" in vars(thing):
                return "its step method has been wrapped, and a copy would call the original"
            if next(iter(inspect.signature(thing.step).parameters), "").startswith("metric"):
                return "it follows a metric, which cannot be known in advance"
        for code, shared in _code_of(thing):
            if reason := _unsafe(code, shared):
                return reason
    return None


def names_in(function: Any) -> set[str]:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return {name for part in _nested(code) for name in part.co_names} if code else set()


def _code_of(thing: Any) -> Iterator[tuple[CodeType, bool]]:
    """The code that a replay may run, and whether it would act on objects that the copy shares with the run."""
    if isinstance(thing, FunctionType):
        yield from ((code, True) for code in _called_from(thing, None, set()))
    elif isinstance(thing, MethodType) and isinstance(thing.__func__, FunctionType):
        shared = is_shared(thing.__self__)
        yield from ((code, shared) for code in _called_from(thing.__func__, thing.__self__, set()))
    elif not is_shared(thing) and not isinstance(thing, type):
        for name in ("__call__", "step", "get_lr"):
            if isinstance(method := getattr(type(thing), name, None), FunctionType):
                yield from ((code, False) for code in _called_from(method, thing, set()))


def _called_from(function: FunctionType, owner: object, seen: set[int]) -> Iterator[CodeType]:
    """A function's code, and that of the user's functions and methods that it names."""
    package = (function.__module__ or "").partition(".")[0]
    if id(function) in seen or len(seen) > 32 or package in ("torch", "numpy", "pytorch_lightning", "lightning"):
        return
    seen.add(id(function))
    yield function.__code__
    names = names_in(function)
    held = list(inspect.getclosurevars(function).nonlocals.values())
    held += [function.__globals__.get(name) for name in names]
    for holder in (owner, *(value for value in held if isinstance(value, torch.nn.Module))):
        for name in names:
            method = inspect.getattr_static(type(holder), name, None)
            method = method.fget if isinstance(method, property) else method
            if isinstance(method, FunctionType):
                yield from _called_from(method, holder, seen)
    for value in held:
        if isinstance(value, FunctionType):
            yield from _called_from(value, None, seen)


def _unsafe(code: CodeType, shared: bool) -> str | None:
    names = {name for part in _nested(code) for name in part.co_names}
    if live := names & (_LIVE_IN_SHARED_CODE if shared else LIVE_STATE):
        return f"{code.co_name} reads `{min(live)}` from the live run"
    if not shared:
        return None
    instructions = list(dis.get_instructions(code))
    stores = any(
        step.opname in _STORES or (step.opname == "STORE_DEREF" and step.argval in code.co_freevars)
        for step in instructions
    )
    if stores or names & _SIDE_EFFECTS:
        return f"{code.co_name} has side effects, which a replay would repeat"
    arguments = set(code.co_varnames[: code.co_argcount]) - {"self"}
    loaded = {
        name
        for step in instructions
        if "LOAD_" in step.opname
        for name in (step.argval if isinstance(step.argval, tuple) else (step.argval,))
    }
    if arguments and not arguments & loaded and (names or code.co_freevars):
        return f"{code.co_name} ignores the step that it is given, and takes its value from elsewhere"
    return None


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)
