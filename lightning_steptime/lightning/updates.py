"""Watches a Trainer's optimizer steps, to read the LRs that they used and to time those that the user's code makes.

The LRs are read right after the step, since by the end of the batch a scheduler may have changed them. One reading
serves both ``StepTimeCallback``, which logs them, and ``LRScheduleCheck``, which checks them. A step that changes the
fit's weights is an update. Others, such as DeepSpeed's within an accumulation window, are left out.

The timing is here because it needs the same hooks. Lightning announces the steps that it makes itself, but not those of
manual optimization.
"""

from collections.abc import Callable
from functools import partial
from threading import get_native_id
from types import FunctionType, MethodType
from typing import Any, Protocol

from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from lightning_steptime.base.patches import Function, Patches, never_compiled, passed_through
from lightning_steptime.lightning import loops, run_length
from lightning_steptime.lightning.base_callback import Callback
from lightning_steptime.lightning.namespaces import Trainer, is_users
from lightning_steptime.measure.used_lrs import LRReader, UsedLRs

_Listener = tuple[Function, Callable[[UsedLRs], None]]  # `guarded` and `on_update` of `watch_updates`


class ManualStepTimer(Protocol):
    """Times the optimizer steps that the user's own code makes, and their closures."""

    def enter(self) -> None: ...

    def leave(self) -> None: ...

    def timed_closure(self, closure: Any) -> Any: ...


def watch_updates(
    trainer: Trainer,
    patches: Patches,
    guarded: Function,
    on_update: Callable[[UsedLRs], None],
    timer: ManualStepTimer | None = None,
) -> LRReader:
    """Call ``on_update`` after each update, before any scheduler is stepped, and return the reader of the LRs.

    The call is made as ``guarded(function, *args)``, which catches its errors. Closing ``patches`` ends the calls.
    ``timer`` is entered and left around each step, but only if the user's code may step an optimizer.
    """
    watcher = _WATCHERS.get(id(trainer)) or _StepWatcher(trainer)
    listener = (guarded, on_update)
    patches.callback(watcher.remove, listener, timer)
    watcher.add(listener, timer)
    return watcher.reader


class _StepWatcher:
    """The hooks on one Trainer's optimizer steps, which both callbacks share.

    A step either goes through ``strategy.optimizer_step`` or is raw: the user's code calls the torch optimizer
    directly. Raw steps are seen by torch's global step hooks, which fire for every optimizer in the process.
    """

    def __init__(self, trainer: Trainer) -> None:
        module = trainer.lightning_module
        self.reader = LRReader(trainer.strategy.root_device)
        self._trainer = trainer
        self._has_lr_finder = run_length.has_lr_finder(trainer)
        self._thread = get_native_id()
        self._patches = Patches()
        self._listeners: tuple[_Listener, ...] = ()
        self._timer: ManualStepTimer | None = None
        self._is_in_strategy = False  # while True, torch's global hooks ignore the step, so that it counts once
        self._is_in_raw_step = False
        self._may_step_raw = not module.automatic_optimization or is_users(module.optimizer_step)
        # DeepSpeed is called for each batch, and updates only at the end of an accumulation window.
        self._accumulates = module.automatic_optimization and trainer.strategy.handles_gradient_accumulation

    def add(self, listener: _Listener, timer: ManualStepTimer | None) -> None:
        is_first = not self._listeners
        self._listeners += (listener,)
        self._timer = timer or self._timer
        if not is_first:
            return
        _WATCHERS[id(self._trainer)] = self
        self._patches.wrap(self._trainer.strategy, "optimizer_step", self._watching)
        if self._may_step_raw:
            self._patches.callback(register_optimizer_step_pre_hook(never_compiled(self._before_raw_step)).remove)
            self._patches.callback(register_optimizer_step_post_hook(never_compiled(self._after_raw_step)).remove)

    def remove(self, listener: _Listener, timer: ManualStepTimer | None) -> None:
        self._listeners = tuple(other for other in self._listeners if other is not listener)
        if timer is self._timer:
            self._timer = None
        if not self._listeners:
            _WATCHERS.pop(id(self._trainer), None)
            self._patches.close()

    def _watching(self, optimizer_step: Function) -> Function:
        """Wrap ``strategy.optimizer_step``. ``plain`` is for the usual run, in which each call is one update."""

        def plain(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
            result = optimizer_step(optimizer, *args, **kwargs)
            self._report(optimizer)
            return result

        if not (self._may_step_raw or self._accumulates):
            return plain
        # The user may compile the code that calls this, and our own calls must not end up in that graph.
        begin = never_compiled(self._begin_step)
        end = never_compiled(self._end_step)
        report = never_compiled(self._report)

        def watched(optimizer: Any, closure: Any, *args: Any, **kwargs: Any) -> Any:
            try:
                result = optimizer_step(optimizer, begin(closure), *args, **kwargs)
            finally:
                end()
            report(optimizer)
            return result

        return passed_through(watched)

    def _begin_step(self, closure: Any) -> Any:
        self._is_in_strategy = True
        if self._timer is None:
            return closure
        self._timer.enter()
        return self._timer.timed_closure(closure)

    def _end_step(self) -> None:
        if self._timer:
            self._timer.leave()
        self._is_in_strategy = False

    def _before_raw_step(self, optimizer: Any, args: Any, kwargs: Any) -> Any:
        """Start timing. Return the step's arguments with a timed closure, or None to have torch keep them."""
        if self._is_in_strategy or get_native_id() != self._thread:  # another thread's optimizer is not this fit's
            return None
        self._is_in_raw_step = True
        if self._timer is None:
            return None
        self._timer.enter()
        if "closure" in kwargs:
            return args, {**kwargs, "closure": self._timer.timed_closure(kwargs["closure"])}
        if len(args) > 1 and isinstance(args[1], FunctionType | MethodType | partial):
            stepped_optimizer, closure, *rest = args
            return (stepped_optimizer, self._timer.timed_closure(closure), *rest), kwargs
        return None

    def _after_raw_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if self._is_in_strategy or get_native_id() != self._thread:
            return
        if self._timer:
            self._timer.leave()
        # A subclass that calls its parent's step fires the hooks as pre, pre, post, post, for one update.
        if self._is_in_raw_step:
            self._is_in_raw_step = False
            self._report(optimizer)

    def _report(self, optimizer: Any) -> None:
        used = None  # read once; `guarded` gives None for a listener that an earlier error has switched off
        for guarded, on_update in self._listeners:
            used = used or guarded(self._read_if_update, optimizer)
            if used:
                guarded(on_update, used)

    def _read_if_update(self, optimizer: Any) -> UsedLRs | None:
        """Read the LRs if this step was one of the fit's own updates."""
        trainer = self._trainer
        if self._accumulates and not run_length.closes_step(trainer):
            return None
        # The LR finder takes all callbacks out of the Trainer for its trial steps.
        if self._has_lr_finder and not any(isinstance(callback, Callback) for callback in trainer.callbacks):
            return None
        optimizers = trainer.optimizers
        for known in optimizers:
            if known.param_groups is optimizer.param_groups:  # also true of a wrapper around the one that stepped
                return self.reader.read(known, optimizers, update_index(trainer))
        return None


_WATCHERS: dict[int, _StepWatcher] = {}  # by the Trainer's id


def update_index(trainer: Trainer) -> int:
    """Return the index, from 0, of the update that an optimizer is making or will make next."""
    # `global_step` adds up the updates of all optimizers, and stays at 0 if they are stepped behind Lightning's back.
    # The logging step rises by one for each batch, or accumulation window, whatever the optimizers do.
    if len(trainer.optimizers) == 1 and (global_step := trainer.global_step):
        return global_step
    return loops.logging_step(trainer)
