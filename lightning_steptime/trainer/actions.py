"""Lightning names nearly all that it does to its profiler. This turns those names into marks."""

import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from lightning_steptime.faults import Guard
from lightning_steptime.record.buckets import HOOK
from lightning_steptime.record.ledger import ENTER, LEAVE, Span
from lightning_steptime.record.timeline import Timeline
from lightning_steptime.trainer.namespaces import Trainer, is_a, is_users
from lightning_steptime.trainer.patches import Function, Patches, untraced

_ACTION = re.compile(r"\[(Strategy|LightningModule|LightningDataModule|Callback)\](.*)\.(\w+)", re.DOTALL)
_STRATEGY_BUCKETS = {"training_step": "forward", "backward": "backward", "batch_to_device": "transfer"}
_PART_OF_TRANSFER = ("on_before_batch_transfer", "on_after_batch_transfer")
_BATCH_HOOKS = (
    "on_train_batch_start",
    "on_before_zero_grad",
    "on_before_backward",
    "on_after_backward",
    "on_before_optimizer_step",
)
_MAX_ACTIONS = 4096  # users may profile names of their own making


class _Unmarked:
    """``nullcontext`` without its two Python calls, of which a step would make thirty."""

    __enter__ = __exit__ = "".format  # takes anything, and returns something false


class _Marked:
    def __init__(self, timeline: Timeline, span: Span) -> None:
        self._timeline, self._enter, self._leave = timeline, (ENTER, span), (LEAVE, span)

    def __enter__(self) -> None:
        self._timeline.mark(self._enter)

    def __exit__(self, *exception: object) -> None:
        self._timeline.mark(self._leave)


class _MarkedUntraced(_Marked):
    __enter__ = untraced(_Marked.__enter__)
    __exit__ = untraced(_Marked.__exit__)


class _TrainingStep(_Marked):
    def __enter__(self) -> None:
        self._timeline.in_training_step = True
        self._timeline.mark(self._enter)

    def __exit__(self, *exception: object) -> None:
        self._timeline.mark(self._leave)
        self._timeline.in_training_step = False


class _Actions(dict[str, AbstractContextManager[Any] | None]):
    """Each of Lightning's hooks' context managers, worked out at its first use. None for any other action."""

    def __init__(self, trainer: Trainer, timeline: Timeline, guard: Guard, ours: object) -> None:
        self._trainer, self._timeline, self._guard, self._ours = trainer, timeline, guard, ours

    @untraced
    def __missing__(self, action: str) -> AbstractContextManager[Any] | None:
        span = self._guard.run("the naming of hooks", self._span, action)
        context: AbstractContextManager[Any] | None
        if span is None:
            is_hook = _ACTION.fullmatch(str(action)) or action == "run_training_batch"
            context = None if not is_hook else nullcontext() if self._timeline.in_training_step else _Unmarked()  # type: ignore[assignment]
        elif span.bucket == "forward":
            context = _TrainingStep(self._timeline, span)
        else:  # what runs inside `training_step` may be running inside a compiled function
            context = (_MarkedUntraced if self._timeline.in_training_step else _Marked)(self._timeline, span)
        if len(self) < _MAX_ACTIONS:
            self[action] = context
        return context

    def _span(self, action: str) -> Span | None:
        match = _ACTION.fullmatch(str(action))
        if not match:
            return None
        kind, owner_name, hook = match.groups()
        if kind == "Callback":
            return self._callback_span(owner_name, hook)
        if kind == "Strategy":
            return Span(_STRATEGY_BUCKETS[hook]) if hook in _STRATEGY_BUCKETS else None
        # Without accumulation, zero_grad runs inside optimizer_step and needs no marks of its own.
        accumulates = self._trainer.accumulate_grad_batches > 1 or any(
            is_a(callback, "GradientAccumulationScheduler") for callback in self._trainer.callbacks
        )
        if hook == "optimizer_step" or (hook == "optimizer_zero_grad" and accumulates):
            return Span("optimizer")
        owner = self._trainer.lightning_module if kind == "LightningModule" else self._trainer.datamodule
        if not is_users(getattr(owner, hook, None)):
            return None
        if hook == "train_dataloader":  # building the data set, which is not starting its loader
            return None if self._trainer.reload_dataloaders_every_n_epochs else Span("setup")
        if hook in _PART_OF_TRANSFER:
            return Span("transfer")
        if hook == "lr_scheduler_step" or (hook.startswith("on_") and not hook.startswith("on_validation")):
            return Span("callbacks", f"{HOOK}{owner_name}.{hook}")
        return None

    def _callback_span(self, state_key: str, hook: str) -> Span | None:
        for callback in self._trainer.callbacks:
            if callback.state_key != state_key or callback is self._ours:
                continue
            if is_a(callback, "LearningRateFinder", "BatchSizeFinder"):
                return Span("setup")  # their trial steps are not the run's
            method = getattr(callback, hook)
            if is_users(method) or not method.__qualname__.startswith("Callback."):
                return Span("callbacks", f"{HOOK}{type(callback).__name__}.{hook}")
        return None


def mark_actions(trainer: Trainer, timeline: Timeline, patches: Patches, guard: Guard, ours: object) -> None:
    actions = _Actions(trainer, timeline, guard, ours)
    profiler = trainer.profiler

    def beside(profile: Function) -> Function:
        @contextmanager
        def both(*args: Any, **kwargs: Any) -> Iterator[Any]:
            with profile(*args, **kwargs) as value, (actions[args[0]] if args else None) or nullcontext():
                yield value

        return both

    def instead(profile: Function) -> Function:
        return lambda action_name: actions[action_name] or profile(action_name)

    idle = type(profiler).__name__ == "PassThroughProfiler" and not {"profile", "start", "stop"} & vars(profiler).keys()
    # The default profiler does nothing, at some length. Standing in for it pays for most of our marks.
    patches.wrap(profiler, "profile", instead if idle else beside)


def skip_empty_hooks(callback: object, trainer: Trainer, patches: Patches) -> None:
    """Lightning skips a hook that is not callable. Dispatching our empty ones would cost more than all our marks."""
    if any(callback is other for other in trainer.callbacks):  # else it is the user's code that calls the hooks
        for name in _BATCH_HOOKS:
            if not is_users(getattr(callback, name)):
                setattr(callback, name, None)
                patches.callback(delattr, callback, name)
