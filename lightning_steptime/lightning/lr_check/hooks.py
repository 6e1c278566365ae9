"""Finds out what the user's hooks do to the LR, by calling them in a sandboxed child at points all over the run.

A prediction from the scheduler alone would raise false alarms if a hook sets the LR or swaps the scheduler.
The child has no data, so each hook is given None for its batch. A hook that fails on that counts as untried. The plan
is the run's batches and epochs, and ``state_of(x)`` is the object's ``__dict__``.
"""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lightning_steptime.lightning.lr_check import progress
from lightning_steptime.lightning.namespaces import Trainer
from lightning_steptime.schedule.plan.counts import Plan
from lightning_steptime.schedule.replay.child import run_in_child
from lightning_steptime.schedule.replay.errors import NotReplayable, describe
from lightning_steptime.schedule.replay.schedulers import state_of

_EPOCH_START_HOOKS = ("on_train_epoch_start",)
_BATCH_HOOKS = (
    "on_train_batch_start",
    "on_before_zero_grad",
    "on_before_backward",
    "on_after_backward",
    "on_before_optimizer_step",
    "optimizer_step",
    "on_train_batch_end",
)
_EPOCH_END_HOOKS = ("on_validation_epoch_end", "on_validation_end", "on_train_epoch_end")
_HOOKS = ("on_train_start", *_EPOCH_START_HOOKS, *_BATCH_HOOKS, *_EPOCH_END_HOOKS)
_SAMPLED_BATCHES = 64  # in the whole run; every epoch also gets its first and its last
_MAX_EPOCHS = 1000  # Lightning's own limit for a run that sets none
_ASSUMED_EPOCH_BATCHES = 100_000  # for a loader without a length
_MARKER_LR = 0.0123456  # set before each hook, so that even a hook which sets the usual LR is noticed


@dataclass
class HookEffects:
    """Holds what the user's hooks did when they were tried. A hook is named as "Class.method"."""

    lr_setters: list[str] = field(default_factory=list)
    untried: dict[str, str] = field(default_factory=dict)
    """The hooks that could not be tried, each with the reason."""
    replaces_schedulers: bool = False
    reads_epoch: bool = False  # whether a hook read `current_epoch`
    filled_attributes: set[str] = field(default_factory=set)
    """The user's attributes that were None, empty or 0, and that a hook gave a value."""

    @property
    def may_set_lr(self) -> bool:
        return bool(self.lr_setters or self.untried)


def try_hooks(trainer: Trainer, plan: Plan, seconds: float) -> HookEffects:
    """Return the effects of the user's hooks over the whole of this run. This process runs none of them."""
    deadline = time.monotonic() + 0.8 * seconds  # the rest is for sending the result
    try:
        return run_in_child(lambda: _HookTrial(trainer, plan, deadline).results(), seconds)
    except NotReplayable as reason:
        return HookEffects(untried={_name(owner, hook): str(reason) for owner, hook in _users_hooks(trainer, _HOOKS)})


def pretend_position(trainer: Trainer, epoch: int, global_step: int) -> None:
    """Make the Trainer report this epoch and step. It changes the Trainer's class, so call it only in a child."""
    kind: Any = type(trainer)
    kind.current_epoch = epoch
    kind.global_step = global_step


def _users_hooks(trainer: Trainer, hooks: tuple[str, ...]) -> list[tuple[Any, str]]:
    owners = [*trainer.callbacks, trainer.lightning_module]
    pairs = [(owner, hook) for hook in hooks for owner in owners if hasattr(type(owner), hook)]
    return [(owner, hook) for owner, hook in pairs if progress.is_users_code(getattr(owner, hook))]


def _name(owner: Any, hook: str) -> str:
    return f"{type(owner).__name__}.{hook}"


def _do_nothing(*args: Any, **kwargs: Any) -> None:
    pass


class _HookTrial:
    """Calls the user's hooks as a run would, without training. It changes the Trainer, so it is only for a child."""

    def __init__(self, trainer: Trainer, plan: Plan, deadline: float) -> None:
        self._trainer = trainer
        self._module = trainer.lightning_module
        self._plan = plan
        self._deadline = deadline
        self._effects = HookEffects()
        self._optimizers = list(trainer.optimizers)
        self._schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
        self._groups = [group for optimizer in self._optimizers for group in optimizer.param_groups]
        self._real_lrs = [group.get("lr") for group in self._groups]  # freeing a GPU tensor is not safe in a child
        self._unset = [(owner, progress.unset_attributes(owner)) for owner in progress.users_objects(trainer)]
        self._counters: list[tuple[Any, str]] = []  # the user's attributes that are made to follow `global_step`
        self._disable_training()

    def _disable_training(self) -> None:
        """Make logging and the usual steps do nothing, so that any change of the LR is a hook's own."""
        strategy = self._trainer.strategy
        for owner in (self._module, *self._trainer.callbacks):
            state_of(owner).update(log=_do_nothing, log_dict=_do_nothing)
        for stepped in (*self._optimizers, *self._schedulers):
            state_of(stepped).update(step=_do_nothing, step_update=_do_nothing)
        state_of(strategy).update(optimizer_step=_do_nothing, setup_optimizers=self._note_replacement)

    def _note_replacement(self, *args: Any, **kwargs: Any) -> None:
        self._effects.replaces_schedulers = True

    def _note_read(self, name: str) -> None:
        if name == "current_epoch":
            self._effects.reads_epoch = True

    def results(self) -> Iterator[HookEffects]:
        """Yield the effects after each of three passes over the run, since a later pass may crash the child."""
        counters = [(owner, name) for owner, names in self._unset for name in names if _is_zero(owner, name)]
        progress.report_reads_of_progress(self._trainer, self._note_read)
        self._run_through(_HOOKS, notes_failures=True)
        self._note_filled_attributes()
        yield self._effects
        self._run_through(("training_step",))  # it gets as far as its first use of the batch
        self._note_filled_attributes()
        yield self._effects
        if counters:  # a hook may wait for a counter of the user's, which only real batches would advance
            self._counters = counters
            self._run_through((*_HOOKS, "training_step"))
            yield self._effects

    def _note_filled_attributes(self) -> None:
        for owner, names in self._unset:
            self._effects.filled_attributes |= set(names) - set(progress.unset_attributes(owner))

    def _run_through(self, hooks: tuple[str, ...], notes_failures: bool = False) -> None:
        users_hooks = _users_hooks(self._trainer, hooks)
        for due, epoch, batch, global_step in self._sampled_points():
            pretend_position(self._trainer, epoch, global_step)
            for owner, name in self._counters:
                state_of(owner)[name] = global_step
            for owner, hook in users_hooks:
                failure = self._call(owner, hook, epoch, batch) if hook in due else ""
                if failure and notes_failures:
                    self._effects.untried.setdefault(_name(owner, hook), failure)

    def _sampled_points(self) -> Iterator[tuple[tuple[str, ...], int, int, int]]:
        """Yield the hooks that are due, with the epoch, the batch and the global step, in the order of a run."""
        plan = self._plan.from_the_start()
        window = plan.accumulation_in(0)  # batches for each update
        length = plan.batches_per_epoch or (plan.max_steps or 0) * window or _ASSUMED_EPOCH_BATCHES
        epochs = plan.epochs if plan.is_known() else plan.max_epochs or _MAX_EPOCHS
        epochs = max(1, min(epochs, _MAX_EPOCHS))
        if plan.max_steps:
            length = min(length, plan.max_steps * window)
        steps_an_epoch = (length + window - 1) // window  # rounded up
        batches = np.unique(np.linspace(0, length - 1, 2 + _SAMPLED_BATCHES // epochs).astype(int)).tolist()
        yield ("on_train_start",), 0, 0, 0
        for epoch in range(epochs):
            first_step = epoch * steps_an_epoch
            yield _EPOCH_START_HOOKS, epoch, 0, first_step
            for batch in batches:
                yield (*_BATCH_HOOKS, "training_step"), epoch, batch, first_step + batch // window
            yield _EPOCH_END_HOOKS, epoch, length - 1, first_step + steps_an_epoch

    def _call(self, owner: Any, hook: str, epoch: int, batch: int) -> str:
        """Call one hook and note its effects. Return why it did not run to its end, or nothing if it did."""
        if time.monotonic() > self._deadline:
            return "it takes too long"
        arguments = self._arguments(hook, epoch, batch)
        if owner is not self._module:
            arguments = (self._trainer, self._module, *arguments)
        for group in self._groups:
            group["lr"] = _MARKER_LR
        failure = _failure_of(getattr(owner, hook), arguments)
        has_set_lr = any(group.get("lr") is not _MARKER_LR for group in self._groups)
        if has_set_lr and _name(owner, hook) not in self._effects.lr_setters:
            self._effects.lr_setters.append(_name(owner, hook))
        in_use = [id(config.scheduler) for config in self._trainer.lr_scheduler_configs]
        if in_use != [id(scheduler) for scheduler in self._schedulers]:
            self._note_replacement()
        return failure

    def _arguments(self, hook: str, epoch: int, batch: int) -> tuple[Any, ...]:
        optimizer = self._optimizers[0]
        arguments: dict[str, tuple[Any, ...]] = {
            "on_train_batch_start": (None, batch),
            "training_step": (None, batch),
            "on_before_zero_grad": (optimizer,),
            "on_before_backward": (None,),
            "on_before_optimizer_step": (optimizer,),
            "optimizer_step": (epoch, batch, optimizer, _do_nothing),
            "on_train_batch_end": (None, None, batch),
        }
        return arguments.get(hook, ())


def _is_zero(owner: Any, name: str) -> bool:
    """Tell whether an attribute that is known to be None, empty or 0 is the integer 0."""
    return type(state_of(owner).get(name)) is int


def _failure_of(hook: Callable[..., Any], arguments: tuple[Any, ...]) -> str:
    try:
        hook(*arguments)
    except (Exception, SystemExit) as error:  # noqa: BLE001
        return f"without real batches it raises {describe(error)}"
    return ""
