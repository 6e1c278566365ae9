"""Times the phases of a step and the user's hooks, by wrapping the Trainer's profiler.

Lightning runs nearly all its work inside ``with trainer.profiler.profile(name):``, and calls such a name an action.
So one wrapper on ``profile`` sees where each piece of work begins and ends, even every hook of every callback.
For an action of interest, the wrapper puts a mark (a timestamp) on the run's timeline at each end. The time between
the two marks is a span, and counts towards one bucket of the report:

    action                                       bucket
    [Strategy]DDPStrategy.training_step          forward
    [Strategy]DDPStrategy.backward               backward
    [LightningModule]MyModel.optimizer_step      optimizer
    [Callback]MyCallback.on_train_batch_end      callbacks, and the detail "hook/MyCallback.on_train_batch_end"

Spans nest, and time usually goes to the innermost one. For example, `forward` and `backward` run inside `optimizer`.

This runs many times in each step, so each name is examined only once: ``_Actions._span`` chooses its bucket,
``_Actions._stamping`` chooses how its marks are timed on a GPU, and the resulting context manager is cached.
"""

import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from lightning_steptime.base.patches import Function, never_compiled
from lightning_steptime.lightning import internals
from lightning_steptime.lightning.base_callback import Callback
from lightning_steptime.lightning.namespaces import Trainer, is_a, is_users
from lightning_steptime.lightning.probes.trainer_probe import TrainerProbe
from lightning_steptime.measure.clock.event_clock import EventClock
from lightning_steptime.measure.clock.marks import (
    ANYWHERE,
    ENTER,
    IN_LOOP,
    LEAVE,
    ON_HOST,
    OUR_WORK,
    STEP_LOOP,
    Mark,
    Span,
)
from lightning_steptime.measure.clock.timeline import TIMING, Timeline
from lightning_steptime.measure.probe import RunContext
from lightning_steptime.record.buckets import HOOK, STEP_HOOKS

# The kind of owner, its name and the hook, as in "[LightningModule]MyModel.on_train_batch_end".
HOOK_ACTION = re.compile(r"\[(Strategy|LightningModule|LightningDataModule|Callback)\](.*)\.(\w+)", re.DOTALL)
_STRATEGY_BUCKETS = {"backward": "backward", "batch_to_device": "transfer"}
_PART_OF_TRANSFER = ("on_before_batch_transfer", "on_after_batch_transfer")
# Lightning's own callbacks that queue no work on a GPU.
_WITHOUT_KERNELS = ("ProgressBar", "Checkpoint", "Timer", "EarlyStopping", "LearningRateMonitor", "ModelSummary")
MAX_ACTIONS = 4096  # bounds the cache, since users may profile any number of names of their own


class Actions(TrainerProbe):
    """Marks the step, its backward pass and update, and each hook of the user's."""

    name = TIMING  # this probe is part of the core timing, so an error here ends all measuring of the run

    def on_setup(self) -> None:
        actions = _Actions(self.run, self.trainer)
        profiler = self.trainer.profiler

        def beside(profile: Function) -> Function:
            """Wrap ``profile`` so that both the user's profiler and our marks see each action."""

            @contextmanager
            def both(*args: Any, **kwargs: Any) -> Iterator[Any]:
                with profile(*args, **kwargs) as value, (actions[args[0]] if args else None) or nullcontext():
                    yield value

            return both

        def instead(profile: Function) -> Function:
            """Wrap ``profile`` so that it is called only for actions that are not Lightning's."""
            return lambda action_name: actions[action_name] or profile(action_name)

        # The default profiler does nothing, so skipping it saves time. That is safe unless the user has subclassed it
        # or has replaced one of its methods. `is_users` is true of any class or function written outside Lightning.
        is_default = is_a(profiler, "PassThroughProfiler") and not is_users(type(profiler))
        is_patched = any(method in vars(profiler) for method in ("profile", "start", "stop"))
        self.patches.wrap(profiler, "profile", instead if is_default and not is_patched else beside)

    def on_start(self) -> None:
        """Drop a check from the marks in Lightning's own loop, if no CUDA graph can be being captured there.

        Lightning's loop captures no graph, but a user's strategy or precision plugin may capture one around it.
        """
        strategy = self.trainer.strategy
        may_capture_graphs = is_users(type(strategy)) or is_users(type(strategy.precision_plugin))
        if isinstance(clock := self.timeline.clock, EventClock) and not may_capture_graphs:
            clock.assume_no_capture_in_loop()


class _Marked:
    """Marks a span around an action."""

    def __init__(self, timeline: Timeline, span: Span, action: str, stamping: tuple[int, int]) -> None:
        self._timeline = timeline
        enter_stamping, leave_stamping = stamping
        self._enter = Mark(ENTER, span, enter_stamping)
        self._leave = Mark(LEAVE, span, leave_stamping)
        self._action = action

    def __enter__(self) -> str:
        self._timeline.mark(self._enter)
        return self._action

    def __exit__(self, *exception: object) -> None:
        self._timeline.mark(self._leave)


class _MarkedInStep(_Marked):
    """Marks a span that begins inside the user's step. The step may be compiled, and our code must stay out of it."""

    __enter__ = never_compiled(_Marked.__enter__)
    __exit__ = never_compiled(_Marked.__exit__)


class _MarkedStep(_Marked):
    """Marks ``training_step``, or its counterpart in a validate, test or predict run, and sets ``in_step``."""

    def __enter__(self) -> str:
        self._timeline.in_step = True
        self._timeline.mark(self._enter)
        return self._action

    def __exit__(self, *exception: object) -> None:
        self._timeline.mark(self._leave)
        self._timeline.in_step = False


class _MarkedBackward(_Marked):
    """Marks the backward pass.

    On a GPU the pass runs in a thread of autograd's. ``enter_backward`` lets calls in that thread be timed as well.
    """

    def __enter__(self) -> str:
        self._timeline.enter_backward()
        self._timeline.mark(self._enter)
        return self._action

    def __exit__(self, *exception: object) -> None:
        self._timeline.mark(self._leave)
        self._timeline.leave_backward()


_KINDS: dict[str, type[_Marked]] = {"forward": _MarkedStep, "backward": _MarkedBackward}


class _Actions(dict[str, AbstractContextManager[Any] | None]):
    """A cache of the context manager for each action's name, filled at the name's first use.

    A timed action gets a ``_Marked``. An action of Lightning's that is not timed gets a ``nullcontext``. Any other
    name, such as one that the user profiles, gets None, which leaves it to the real profiler.
    """

    def __init__(self, run: RunContext, trainer: Trainer) -> None:
        self._run = run
        self._trainer = trainer
        self._timeline = run.timeline
        self._without_kernels: set[str] = set()  # the actions that queue no work on a GPU

    @never_compiled
    def __missing__(self, action: str) -> AbstractContextManager[Any] | None:
        # If the function raises, `guard.run` warns and returns None, so training goes on without this span.
        span = self._run.guard.run("the naming of hooks", self._span, action)
        context: AbstractContextManager[Any] | None
        if span is None:
            is_lightnings = HOOK_ACTION.fullmatch(str(action)) or action == internals.BATCH_ACTION
            context = nullcontext(action) if is_lightnings else None
        elif self._timeline.in_step and (span.bucket != "forward" or span.is_validations):
            # The user's step has called this action, as `manual_backward` does. The user's code may have queued GPU
            # work or be capturing a graph, so both marks take the safest stamping. The test of the bucket excludes
            # the step's own action, which always needs `_MarkedStep`.
            context = _MarkedInStep(self._timeline, span, action, (ANYWHERE, ANYWHERE))
        else:
            # `validation_step` within a fit is not the run's step, so it must not set `in_step`.
            kind = _Marked if span.is_validations else _KINDS.get(span.bucket, _Marked)
            stamping = self._run.guard.run("the naming of hooks", self._stamping, action, span)
            context = kind(self._timeline, span, action, stamping or (ANYWHERE, ANYWHERE))
        if len(self) < MAX_ACTIONS:
            self[action] = context
        return context

    def _stamping(self, action: str, span: Span) -> tuple[int, int]:
        """Return how the span's first and last mark are timed on a GPU, choosing the cheapest way that is right.

        - ``ON_HOST`` reads only the host's clock. That will do if no GPU work was queued since the previous mark.
        - ``IN_LOOP`` records a CUDA event, which tells when the GPU has finished the work queued so far.
        - ``ANYWHERE`` records an event too, but first checks that no CUDA graph is being captured.

        Most spans may queue work, so their last mark needs an event. Between spans, Lightning queues work before only
        two of them: ``training_step`` under automatic optimization, which runs inside the optimizer's step, and
        ``on_before_optimizer_step``, after a gradient scaler has unscaled the gradients.
        """
        trainer = self._trainer
        if span is OUR_WORK or action in self._without_kernels:
            return ON_HOST, ON_HOST
        # The user may replace `optimizer_step`, on the instance or in the class. That method surrounds most other
        # actions, and may queue work between them or capture them all in a graph.
        if span is STEP_LOOP or "optimizer_step" in vars(trainer.lightning_module):
            return ANYWHERE, ANYWHERE
        if is_users(trainer.lightning_module.optimizer_step):
            return ANYWHERE, ANYWHERE
        is_in_update = action.endswith(".training_step") and not self._run.loop.is_manual
        is_after_unscaling = action.endswith("optimizer_step") and span.bucket == "callbacks"
        has_scaler = getattr(trainer.precision_plugin, "scaler", None) is not None
        follows_queued_work = is_in_update or (is_after_unscaling and has_scaler)
        enter_stamping = IN_LOOP if follows_queued_work else ON_HOST
        return enter_stamping, IN_LOOP

    def _span(self, action: str) -> Span | None:
        """Return the span that an action counts as, or None if its time stays with the span around it.

        A span with ``is_validations`` does not take time for its bucket. Inside a fit's validation it names a part of
        that validation, such as `validation/forward`, and anywhere else it has no effect.
        """
        if action == internals.EPOCH_ACTION:
            return STEP_LOOP  # the span around an epoch's steps
        if not (match := HOOK_ACTION.fullmatch(str(action))):
            return None
        kind, owner_name, hook = match.groups()
        if kind == "Callback":
            return self._callback_span(action, owner_name, hook)
        if kind != "Strategy":
            return self._module_span(kind, owner_name, hook)
        if hook in STEP_HOOKS.values():  # by stage: `training_step`, `validation_step` and so on
            return Span("forward", is_validations=hook != STEP_HOOKS[self._run.loop.stage])
        return Span(_STRATEGY_BUCKETS[hook]) if hook in _STRATEGY_BUCKETS else None

    def _module_span(self, kind: str, owner_name: str, hook: str) -> Span | None:
        """Return the span for a hook of the module or DataModule. Most are timed only if the user overrides them."""
        trainer = self._trainer
        in_fit = self._run.loop.stage == "fit"
        # Lightning zeroes the gradients in the first batch of an update. Without accumulation, that batch runs inside
        # `optimizer_step`, so the zeroing counts as `optimizer` already. With accumulation it needs marks of its own.
        accumulates = trainer.accumulate_grad_batches > 1 or any(
            is_a(callback, "GradientAccumulationScheduler") for callback in trainer.callbacks
        )
        if hook == "optimizer_step" or (hook == "optimizer_zero_grad" and accumulates):
            return Span("optimizer")
        owner = trainer.lightning_module if kind == "LightningModule" else trainer.datamodule
        if not is_users(getattr(owner, hook, None)):
            return None
        if hook == "val_dataloader" and in_fit:
            return Span("loader_start", is_validations=True)
        if hook.endswith("_dataloader"):
            # Building the data set once is set-up. But a fit that rebuilds its loaders every few epochs pays each time.
            # The cost then stays in `loader_start`, the span that fetches.py puts around the fit's call of this hook.
            return None if in_fit and trainer.reload_dataloaders_every_n_epochs else Span("setup")
        if hook in _PART_OF_TRANSFER:
            return Span("transfer")
        if hook == "lr_scheduler_step" or hook.startswith("on_"):
            is_validations = in_fit and hook.startswith("on_validation")
            return Span("callbacks", detail=f"{HOOK}{owner_name}.{hook}", is_validations=is_validations)
        return None

    def _callback_span(self, action: str, state_key: str, hook: str) -> Span | None:
        """Return the span for a callback's hook, or None if it is the base class's empty one or is not to be timed.

        Lightning names a callback by its ``state_key``. This also fills ``_without_kernels``, for ``_stamping``.
        """
        for callback in self._trainer.callbacks:
            if callback.state_key != state_key:
                continue
            if is_a(callback, "LearningRateFinder", "BatchSizeFinder"):
                return Span("setup")  # their trial steps are not the run's
            method = getattr(callback, hook)
            if isinstance(callback, Callback) and method.__module__.startswith("lightning_steptime"):
                # A hook of one of our two callbacks. StepTimeCallback marks its own work. The LR check's hooks count as
                # OUR_WORK, this package's overhead, except `on_train_end`, where the check waits for the other ranks.
                return OUR_WORK if callback.is_lr_check and hook != "on_train_end" else None
            if is_a(callback, *_WITHOUT_KERNELS) and not is_users(method):
                self._without_kernels.add(action)
            is_overridden = is_users(method) or not method.__qualname__.startswith("Callback.")
            if is_overridden:
                return Span("callbacks", detail=f"{HOOK}{type(callback).__name__}.{hook}")
        return None
