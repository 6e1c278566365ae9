"""Finds which of the user's hooks changes an LR, so that a finding about an LR off its schedule can name the author.

Lightning runs each hook inside ``trainer.profiler.profile(action_name)``. Wrapping that one method lets us read all
LRs before and after each of the user's hooks. If an LR differs and no scheduler has been stepped, the hook changed it.

For example, ``MyModel.on_train_epoch_start`` halves ``optimizer.param_groups[0]["lr"]`` from 0.1. That is reported as
``Change("MyModel.on_train_epoch_start", optimizer, group=0, before=0.1, after=0.05)``.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from operator import is_
from typing import Any, NamedTuple

from torch.compiler import is_dynamo_compiling

from lightning_steptime.base import internals
from lightning_steptime.base.patches import Function, Patches
from lightning_steptime.lightning.base_callback import Callback as OurCallback
from lightning_steptime.lightning.namespaces import Trainer, is_users
from lightning_steptime.lightning.probes.actions import HOOK_ACTION, MAX_ACTIONS
from lightning_steptime.schedule.replay.schedulers import state_of

_NOT_WATCHED = ""  # in place of a hook's name


class Change(NamedTuple):
    """A change of one parameter group's LR. ``author`` is the hook, as "Class.method"."""

    author: str
    optimizer: Any
    group: int
    before: float
    after: float


class Authors:
    """Watches the user's hooks for LR changes, and passes each to ``on_change``.

    ``guarded(function, *args)`` calls the function. If that raises, it warns and returns None, so training goes on.
    """

    def __init__(self, trainer: Trainer, on_change: Callable[[Change], None], guarded: Callable[..., Any]) -> None:
        self._trainer = trainer
        self._strategy = trainer.strategy
        self._on_change = on_change
        self._guarded = guarded
        self._hooks: dict[str, str] = {}  # caches `_name_hook`, by the action's name
        self._running: list[str] = []  # the watched hooks that are running, the innermost last
        self._lrs: list[Any] = []  # of all optimizers' parameter groups in one flat list, at the last reading
        self._set_by_schedulers: list[Any] = []  # each scheduler's `_last_lr` list, at the last reading

    def watch(self, patches: Patches) -> None:
        patches.wrap(self._trainer.profiler, "profile", self._around_hooks)

    def _around_hooks(self, profile: Function) -> Function:
        """Return a replacement for ``profile``, whose context manager also reads the LRs around a watched hook."""
        hooks = self._hooks

        def watched(action_name: str) -> Any:
            # Stay out of code that torch.compile is tracing, and pass quickly over actions known to be of no interest.
            if is_dynamo_compiling() or hooks.get(action_name) == _NOT_WATCHED:
                return profile(action_name)
            hook = hooks.get(action_name) or self._guarded(self._name_hook, action_name)
            return self._in_hook(hook, profile(action_name)) if hook else profile(action_name)

        return watched

    def _name_hook(self, action: str) -> str:
        """Return "Class.method" if this action runs a hook of the user's module or callbacks, or else ``_NOT_WATCHED``.

        A hook's action reads "[LightningModule]MyModel.on_train_batch_end" or "[Callback]<its state_key>.on_fit_end".
        """
        name = _NOT_WATCHED
        if match := HOOK_ACTION.fullmatch(str(action)):
            kind, state_key, hook = match.groups()
            owners: list[Any]
            if kind == "Callback":
                owners = [each for each in self._trainer.callbacks if each.state_key == state_key]
            elif kind == "LightningDataModule":
                owners = []
            else:  # the module's own action, or one like "[Strategy]DDPStrategy.training_step", which calls the module
                owners = [self._trainer.lightning_module]
            is_watched = hook.startswith("on_") or hook in ("training_step", "validation_step", "optimizer_step")
            for owner in owners if is_watched else ():
                method = getattr(owner, hook, None)
                # `is_users` accepts any method from outside Lightning, so this package's callbacks need their own test.
                if method and is_users(method) and not isinstance(owner, OurCallback):
                    name = f"{type(owner).__name__}.{hook}"
        if len(self._hooks) < MAX_ACTIONS:  # users may profile any number of names of their own
            self._hooks[action] = name
        return name

    @contextmanager
    def _in_hook(self, hook: str, context: Any) -> Iterator[Any]:
        """Enter the profiler's own ``context``, with a reading of the LRs before and after."""
        # Hooks nest, as `training_step` does inside `optimizer_step`. This reading comes before the hook is listed as
        # running, so that an earlier change is blamed on the enclosing hook, or on none.
        self._guarded(self._compare)
        self._running.append(hook)
        try:
            with context as value:
                yield value
            self._guarded(self._compare)
        finally:
            self._running.pop()

    def _compare(self) -> None:
        """Read the LRs, and blame a change since the last reading on the innermost running hook."""
        optimizers = self._strategy.optimizers
        old_lrs = self._lrs
        self._lrs = [group.get("lr") for optimizer in optimizers for group in optimizer.param_groups]
        old_lists = self._set_by_schedulers
        schedulers = [config.scheduler for config in self._strategy.lr_scheduler_configs]
        self._set_by_schedulers = [state_of(each).get(internals.LAST_LRS.name) for each in schedulers]
        # Stop if there is no hook to blame, if the groups no longer pair up, or if every LR is the same object as
        # before. The test is by identity, since comparing an LR that is a tensor would wait for the GPU.
        if not self._running or len(old_lrs) != len(self._lrs) or all(map(is_, old_lrs, self._lrs)):
            return
        # A hook may step a scheduler, and then the change is the scheduler's. Each step makes a new `_last_lr` list, so
        # the same lists as before prove that there was no step. If a scheduler has no such list, no hook is blamed.
        none_has_stepped = all(self._set_by_schedulers) and all(map(is_, old_lists, self._set_by_schedulers))
        if not none_has_stepped:
            return
        groups = [(each, number) for each in optimizers for number in range(len(each.param_groups))]
        changes: dict[int, Change] = {}  # an optimizer's first changed group is enough to name the hook
        for (optimizer, group), old, new in zip(groups, old_lrs, self._lrs, strict=True):
            if isinstance(old, int | float) and isinstance(new, int | float) and old != new:  # tensors are left out
                changes.setdefault(id(optimizer), Change(self._running[-1], optimizer, group, before=old, after=new))
        for change in changes.values():
            self._on_change(change)
