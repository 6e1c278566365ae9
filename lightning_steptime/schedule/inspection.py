"""Looks a scheduler over before it is copied: what a copy must share, and what would make a replay wrong or unsafe."""

import dis
import inspect
import math
import random
from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from lightning_steptime.trainer.namespaces import Trainer, is_a, is_users

LIVE_STATE = frozenset({"global_step", "current_epoch", "batch_idx", "total_batch_idx", "callback_metrics"})
_LIVE_IN_SHARED_CODE = LIVE_STATE | {"param_groups", "last_epoch", "get_last_lr"}
_SIDE_EFFECTS = {
    *("append", "extend", "pop", "popleft", "update", "next"),
    *("print", "write", "log_metrics", "debug", "info", "warning", "error"),
}
_STORES = ("STORE_ATTR", "STORE_GLOBAL", "STORE_SUBSCR")
_STATEFUL = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator, Iterator)
_TRUSTED = (
    "torch",
    "numpy",
    "pytorch_lightning",
    "lightning",
    "timm",
    "argparse",
    "collections",
    "omegaconf",
    "typing",
)
_NEVER_DRAWS = ("torch.optim", "torch.nn.modules.module", "timm.scheduler", "pytorch_lightning", "lightning")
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
    is_leaf = isinstance(thing, type | FunctionType | torch.Tensor)
    return [] if is_leaf else list(getattr(thing, "__dict__", {}).values())


def why_not_replayable(scheduler: Any) -> str | None:
    search = _Search()
    for thing in reachable(scheduler):
        if is_shared(thing):
            continue
        if hasattr(thing, "optimizer") and hasattr(thing, "step"):
            if "step" in vars(thing):
                return "its step method has been wrapped, and a copy would call the original"
            if next(iter(inspect.signature(thing.step).parameters), "").startswith("metric"):
                return "it follows a metric, which cannot be known in advance"
        if isinstance(thing, FunctionType) and _ignores_its_step(thing.__code__):
            return f"{thing.__name__} ignores the step that it is given, and takes its value from elsewhere"
        if reason := search.visit(thing, {"step", "get_lr"}, shared=False):
            return reason
    return None


def may_draw(scheduler: Any) -> bool:
    """False if all the code that a replay can run has been seen, and none of it has a way to a random generator."""
    search = _Search()
    reasons = [search.visit(thing, {"step", "get_lr"}, False) for thing in reachable(scheduler) if not is_shared(thing)]
    return search.met_unseen_code or any(reasons)


def _is_unseen_code(thing: Any) -> bool:
    if isinstance(thing, ModuleType):
        return thing is not math
    if isinstance(thing, BuiltinFunctionType):
        return thing.__module__ != "math"
    return isinstance(thing, type | torch.Tensor)


class _Search:
    """Follows the names in the user's code to all that a replay may run.

    An object is ``shared`` if the copy would act on the run's own: all that a closure or a global holds, and the model.
    """

    def __init__(self) -> None:
        self._seen: dict[tuple[int, bool, frozenset[str]], object] = {}
        self.met_unseen_code = False

    def visit(self, thing: Any, names: set[str], shared: bool) -> str | None:
        """``names`` are the attributes of ``thing`` that may be used."""
        shared = shared or is_shared(thing)
        self.met_unseen_code |= _is_unseen_code(thing)
        key = (id(thing), shared, frozenset(() if isinstance(thing, FunctionType) else names))
        if key in self._seen or isinstance(thing, ModuleType | type | torch.Tensor | torch.optim.Optimizer):
            return None
        self._seen[key] = thing
        if shared and isinstance(thing, _STATEFUL):
            return f"it draws from a {type(thing).__name__}, which a replay would advance"
        if isinstance(thing, FunctionType):
            return self._function(thing, None, shared=True)
        if isinstance(thing, MethodType):
            self.met_unseen_code |= not isinstance(thing.__func__, FunctionType)  # numpy's, compiled
            return self.visit(thing.__self__, {thing.__name__}, shared)
        if isinstance(thing, partial | list | tuple | dict):
            return next(filter(None, (self.visit(part, names, shared) for part in _parts(thing))), None)
        for name in sorted({*names, "__call__", "__getitem__"}):
            if name in getattr(thing, "__dict__", ()):
                reason = self.visit(vars(thing)[name], names, shared)
            else:
                method = inspect.getattr_static(type(thing), name, None)
                method = method.fget if isinstance(method, property) else getattr(method, "__func__", method)
                reason = self._function(method, thing, shared) if isinstance(method, FunctionType) else None
            if reason:
                return reason
        return None

    def _function(self, function: FunctionType, owner: object, shared: bool) -> str | None:
        if (function.__module__ or "").partition(".")[0] in _TRUSTED:
            self.met_unseen_code |= not function.__module__.startswith(_NEVER_DRAWS)
            return None
        self.met_unseen_code |= any(step.opname == "IMPORT_NAME" for step in dis.get_instructions(function))
        names = names_in(function)
        if live := names & (_LIVE_IN_SHARED_CODE if shared else LIVE_STATE):
            return f"{function.__name__} reads `{min(live)}` from the live run"
        holds_shared = any(is_shared(part) and not isinstance(part, torch.optim.Optimizer) for part in _parts(owner))
        if (shared and names & _SIDE_EFFECTS) or ((shared or holds_shared) and _stores(function.__code__, shared)):
            return f"{function.__name__} has side effects, which a replay would repeat"
        held = [*inspect.getclosurevars(function).nonlocals.values(), *(function.__defaults__ or ())]
        held += [function.__globals__[name] for name in sorted(names) if name in function.__globals__]
        reasons = (self.visit(value, names, shared=True) for value in held)
        return next(filter(None, reasons), None) or self.visit(owner, names, shared)


def _stores(code: CodeType, own_attributes_too: bool) -> bool:
    for before, step in pairwise(dis.get_instructions(code)):
        on_self = "self" in _operands(before)[-1:]
        if step.opname in _STORES and (own_attributes_too or (step.opname != "STORE_SUBSCR" and not on_self)):
            return True
        if step.opname == "STORE_DEREF" and step.argval in code.co_freevars:
            return True
    return False


def _ignores_its_step(code: CodeType) -> bool:
    loaded = {name for step in dis.get_instructions(code) if "LOAD_" in step.opname for name in _operands(step)}
    arguments = set(code.co_varnames[: code.co_argcount])
    return bool(arguments and not arguments & loaded and (code.co_names or code.co_freevars))


def _operands(step: dis.Instruction) -> tuple[Any, ...]:
    return step.argval if isinstance(step.argval, tuple) else (step.argval,)


def names_in(function: Any) -> set[str]:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return {name for part in _nested(code) for name in part.co_names} if isinstance(code, CodeType) else set()


def divides(function: Any) -> bool:
    steps = dis.get_instructions(inspect.unwrap(function))
    return any("DIVIDE" in step.opname or step.argrepr in ("/", "//") for step in steps)


def names_in_hooks(trainer: Trainer) -> set[str]:
    """The names that the user's module and callbacks use while training, as a hint of what they may do."""
    owners = [trainer.lightning_module, *trainer.callbacks]
    classes = [cls for owner in owners for cls in type(owner).__mro__ if is_users(cls)]
    return {
        name
        for cls in classes
        if not cls.__module__.startswith(("torch.", "lightning_steptime."))
        for method_name, method in vars(cls).items()
        if isinstance(method, FunctionType) and method_name not in ("__init__", "configure_optimizers")
        for name in names_in(method)
    }


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)
