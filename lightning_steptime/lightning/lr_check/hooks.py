"""Finds out before training what the user's Lightning hooks will do to the LR, by trying them in a forked child.

A prediction from the scheduler alone would raise false alarms if a hook sets the LR or swaps the scheduler. Such a hook
often acts only at some point, as in ``if self.current_epoch == 30: group["lr"] *= 0.1``. So the child pretends to be at
points all over the run, calls the hooks that are due at each, and watches what changes. A run of 10 epochs is tried at
the start and the end of each epoch, and at 8 evenly spaced batches in each.

The child is sandboxed, and nothing that a hook does there reaches the real run. It has no data, so each hook is given
None for its batch. A hook that fails, on that or otherwise, counts as untried: it may or may not set the LR.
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
_SAMPLED_BATCHES = 64  # shared among all epochs; every epoch also gets its first and its last batch
_MAX_EPOCHS = 1000  # Lightning's own limit for a run that sets none
_ASSUMED_EPOCH_BATCHES = 100_000  # for a loader without a length
# Every group gets this LR before each hook. If a group then holds any other object, the hook has set the LR. That also
# catches a hook which sets the LR that the group had anyway, or which multiplies it by 1.
_MARKER_LR = 0.0123456


@dataclass
class HookEffects:
    """Holds what the user's hooks did when they were tried. A hook is named as "Class.method"."""

    lr_setters: list[str] = field(default_factory=list)
    """The hooks that were seen to set an LR."""
    untried: dict[str, str] = field(default_factory=dict)
    """The hooks that could not be tried, each with the reason."""
    replaces_schedulers: bool = False
    """Whether a hook put other schedulers in place. A schedule that seems to end too early may then be intended."""
    reads_epoch: bool = False
    """Whether a hook read ``current_epoch``, which is a sign that it may step a scheduler in some epochs only."""
    filled_attributes: set[str] = field(default_factory=set)
    """The user's attributes that were None, empty or 0, and that a hook gave a value.

    A schedule that reads one of these cannot be predicted, since the prediction would see only the unset value.
    """

    @property
    def may_set_lr(self) -> bool:
        return bool(self.lr_setters or self.untried)


def try_hooks(trainer: Trainer, plan: Plan, seconds: float) -> HookEffects:
    """Return the effects of the user's hooks over the whole run, within ``seconds``. This process runs none of them.

    ``plan`` has the run's numbers of batches and epochs.
    """
    deadline = time.monotonic() + 0.8 * seconds  # the rest is for sending the result
    try:
        return run_in_child(lambda: _HookTrial(trainer, plan, deadline).results(), seconds)
    except NotReplayable as reason:  # the child could not be started, or gave no result
        return HookEffects(untried={_name(owner, hook): str(reason) for owner, hook in _users_hooks(trainer, _HOOKS)})


def pretend_position(trainer: Trainer, epoch: int, global_step: int) -> None:
    """Make the Trainer report this epoch and step. It changes the Trainer's class, so call it only in a child."""
    # Both are read-only properties, so they are replaced on the class by plain numbers.
    kind: Any = type(trainer)
    kind.current_epoch = epoch
    kind.global_step = global_step


def _users_hooks(trainer: Trainer, hooks: tuple[str, ...]) -> list[tuple[Any, str]]:
    """Return (callback or module, hook's name) for each of these hooks that the user's own code defines."""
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
        # Never read. An LR may be a GPU tensor, and freeing one is not safe in a forked child. This list keeps the LRs
        # alive when the marker replaces them.
        self._real_lrs = [group.get("lr") for group in self._groups]
        # The module and the user's callbacks, each with the names of its attributes that are now None, empty or 0.
        self._unset = [(owner, progress.unset_attributes(owner)) for owner in progress.users_objects(trainer)]
        self._counters: list[tuple[Any, str]] = []  # the user's attributes that are made to follow `global_step`
        self._disable_training()

    def _disable_training(self) -> None:
        """Make logging and the usual steps do nothing, so that any change of the LR is a hook's own.

        ``state_of(x)`` is the object's ``__dict__``, where an entry hides the method of that name. ``step_update`` is
        how timm's schedulers step. A hook that calls ``setup_optimizers`` would get new schedulers, so that is noted.
        """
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
        """Yield the effects so far after each of up to three passes over the run.

        The parent takes the last result that arrives, so a pass that crashes the child does not lose the earlier ones.
        """
        counters = [(owner, name) for owner, names in self._unset for name in names if _is_zero(owner, name)]
        progress.report_reads_of_progress(self._trainer, self._note_read)
        # First, the hooks alone. Only in this pass does a failure make a hook count as untried.
        self._run_through(_HOOKS, notes_failures=True)
        self._note_filled_attributes()
        yield self._effects
        # Second, `training_step`. It is expected to fail at its first use of the batch, but may set the LR before that.
        self._run_through(("training_step",))
        self._note_filled_attributes()
        yield self._effects
        # Third, a hook may wait for a counter of the user's, as in `if self.seen > 500`, which only real batches would
        # advance. So every attribute that began as the integer 0 is now made to follow `global_step`.
        if counters:
            self._counters = counters
            self._run_through((*_HOOKS, "training_step"))
            yield self._effects

    def _note_filled_attributes(self) -> None:
        for owner, names in self._unset:
            self._effects.filled_attributes |= set(names) - set(progress.unset_attributes(owner))

    def _run_through(self, hooks: tuple[str, ...], notes_failures: bool = False) -> None:
        """Make one pass over the run, and at each sampled point call those of these hooks that are due."""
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
        batches_per_update = plan.accumulation_in(0)  # the first epoch's gradient accumulation stands for all epochs
        epochs, epoch_batches = _size_of_run(plan, batches_per_update)
        epoch_updates = (epoch_batches + batches_per_update - 1) // batches_per_update  # rounded up
        batches = np.unique(np.linspace(0, epoch_batches - 1, 2 + _SAMPLED_BATCHES // epochs).astype(int)).tolist()
        yield ("on_train_start",), 0, 0, 0
        for epoch in range(epochs):
            first_step = epoch * epoch_updates
            yield _EPOCH_START_HOOKS, epoch, 0, first_step
            for batch in batches:
                yield (*_BATCH_HOOKS, "training_step"), epoch, batch, first_step + batch // batches_per_update
            yield _EPOCH_END_HOOKS, epoch, epoch_batches - 1, first_step + epoch_updates

    def _call(self, owner: Any, hook: str, epoch: int, batch: int) -> str:
        """Call one hook and note its effects. Return why it did not run to its end, or "" if it did."""
        if time.monotonic() > self._deadline:
            return "it takes too long"
        arguments = self._arguments(hook, epoch, batch)
        if owner is not self._module:  # a callback's hooks take these two first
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
        """Return the arguments of a module's hook, with None in place of a batch, a loss or a step's outputs."""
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


def _size_of_run(plan: Plan, batches_per_update: int) -> tuple[int, int]:
    """Return the number of epochs to try, and the batches in each. What the plan does not know is assumed."""
    # A loader without a length is taken to last for all of `max_steps`, if that is set.
    epoch_batches = plan.batches_per_epoch or (plan.max_steps or 0) * batches_per_update or _ASSUMED_EPOCH_BATCHES
    epochs = plan.epochs if plan.is_known() else plan.max_epochs or _MAX_EPOCHS
    epochs = max(1, min(epochs, _MAX_EPOCHS))
    if plan.max_steps:  # the run may stop within its first epoch
        epoch_batches = min(epoch_batches, plan.max_steps * batches_per_update)
    return epochs, epoch_batches


def _is_zero(owner: Any, name: str) -> bool:
    """Tell whether an attribute that is known to be None, empty or 0 is the integer 0."""
    return type(state_of(owner).get(name)) is int


def _failure_of(hook: Callable[..., Any], arguments: tuple[Any, ...]) -> str:
    try:
        hook(*arguments)
    except (Exception, SystemExit) as error:  # noqa: BLE001
        return f"without real batches it raises {describe(error)}"
    return ""
