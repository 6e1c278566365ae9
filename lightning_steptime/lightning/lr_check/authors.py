"""Notes which of the user's hooks changes an LR, by reading the LRs before and after each.

A finding about an LR that the scheduler did not set can then name who did.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from operator import is_
from typing import Any, NamedTuple

from torch.compiler import is_dynamo_compiling

from lightning_steptime.base import internals
from lightning_steptime.base.patches import Function, Patches
from lightning_steptime.lightning.base_callback import Callback
from lightning_steptime.lightning.namespaces import Trainer, is_users
from lightning_steptime.lightning.probes.actions import HOOK_ACTION, MAX_ACTIONS
from lightning_steptime.schedule.replay.schedulers import state_of


class Change(NamedTuple):
    """A change of one parameter group's LR. ``author`` is the hook, as "Class.method"."""

    author: str
    optimizer: Any
    group: int
    before: float
    after: float


class Authors:
    """Watches the user's hooks for LR changes, through the profiler that Lightning calls around each hook."""

    def __init__(self, trainer: Trainer, on_change: Callable[[Change], None], guarded: Callable[..., Any]) -> None:
        self._trainer = trainer
        self._strategy = trainer.strategy
        self._on_change = on_change
        self._guarded = guarded
        self._hooks: dict[str, str] = {}  # by Lightning's name for the action; empty if it is no hook of the user's
        self._running: list[str] = []  # the hooks that are running, the innermost last
        self._lrs: list[Any] = []  # of all parameter groups, at the last reading
        self._set_by_schedulers: list[Any] = []  # each scheduler's `_last_lr` list, at the last reading

    def watch(self, patches: Patches) -> None:
        patches.wrap(self._trainer.profiler, "profile", self._around_hooks)

    def _around_hooks(self, profile: Function) -> Function:
        hooks = self._hooks

        def watched(action_name: str) -> Any:
            if is_dynamo_compiling() or hooks.get(action_name) == "":
                return profile(action_name)
            hook = hooks.get(action_name) or self._guarded(self._name_hook, action_name)
            return self._in_hook(hook, profile(action_name)) if hook else profile(action_name)

        return watched

    def _name_hook(self, action: str) -> str:
        """Return "Class.method" if this profiler action is a hook of the user's, and otherwise an empty string."""
        name = ""
        if match := HOOK_ACTION.fullmatch(str(action)):
            kind, state_key, hook = match.groups()
            owners: list[Any] = [self._trainer.lightning_module]
            if kind == "Callback":
                owners = [each for each in self._trainer.callbacks if each.state_key == state_key]
            elif kind == "LightningDataModule":
                owners = []
            is_hook = hook.startswith("on_") or hook in ("training_step", "validation_step", "optimizer_step")
            for owner in owners if is_hook else ():
                method = getattr(owner, hook, None)
                if method and is_users(method) and not isinstance(owner, Callback):
                    name = f"{type(owner).__name__}.{hook}"
        if len(self._hooks) < MAX_ACTIONS:
            self._hooks[action] = name
        return name

    @contextmanager
    def _in_hook(self, hook: str, context: Any) -> Iterator[Any]:
        self._guarded(self._compare)
        self._running.append(hook)
        try:
            with context as value:
                yield value
            self._guarded(self._compare)
        finally:
            self._running.pop()

    def _compare(self) -> None:
        """Report what has changed since the last reading, if a hook was running and no scheduler has been stepped."""
        optimizers = self._strategy.optimizers
        before = self._lrs
        self._lrs = [group.get("lr") for optimizer in optimizers for group in optimizer.param_groups]
        # A scheduler's step makes a new `_last_lr` list. If a scheduler has no such list, no hook is ever blamed.
        earlier = self._set_by_schedulers
        schedulers = [config.scheduler for config in self._strategy.lr_scheduler_configs]
        self._set_by_schedulers = [state_of(each).get(internals.LAST_LRS.name) for each in schedulers]
        # By identity, since comparing an LR that is a tensor would wait for the GPU.
        if not self._running or len(before) != len(self._lrs) or all(map(is_, before, self._lrs)):
            return
        none_has_stepped = all(self._set_by_schedulers) and all(map(is_, earlier, self._set_by_schedulers))
        if not none_has_stepped:
            return
        groups = [(each, number) for each in optimizers for number in range(len(each.param_groups))]
        for (optimizer, group), old, new in zip(groups, before, self._lrs, strict=True):
            if isinstance(old, int | float) and isinstance(new, int | float) and old != new:
                self._on_change(Change(self._running[-1], optimizer, group, before=old, after=new))
                return
