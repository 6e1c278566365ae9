"""Hooks and wraps torch's own functions, so that the ``StepFinder`` can find the steps of a plain training loop.

The ``Guard`` keeps a failure of our code out of the user's training, and closing the ``Patches`` undoes the wraps.
"""

from functools import partial
from threading import get_native_id
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.data import DataLoader

from lightning_steptime.base import internals
from lightning_steptime.base.guard import Guard
from lightning_steptime.base.patches import AfterCall, Function, Observer, Patches, WithResult, never_compiled
from lightning_steptime.loop.loaders import Loaders
from lightning_steptime.loop.steps import StepFinder
from lightning_steptime.measure.clock.timeline import TIMING


def watch_torch(steps: StepFinder, patches: Patches, guard: Guard) -> None:
    """Tell ``steps`` of the calling thread's fetches, passes, updates and checkpoints, until ``patches`` is closed."""
    thread = get_native_id()

    def guarded(observer: Observer) -> Observer:
        """Run an observer, and the after-call function that it returns, under the guard and in our thread only."""

        def before(*args: Any, **kwargs: Any) -> AfterCall:
            if get_native_id() != thread or steps.stands_aside():
                return None
            after = guard.run(TIMING, partial(observer, **kwargs) if kwargs else observer, *args)
            kind = WithResult if type(after) is WithResult else partial  # a `WithResult` must still get the result
            return after and kind(guard.run, TIMING, after)

        return before

    def as_hook(listener: Function) -> Function:
        """Do the same for an optimizer's step hook."""

        def hook(optimizer: Any, args: Any, kwargs: Any = None) -> None:
            if get_native_id() == thread and not steps.stands_aside():
                guard.run(TIMING, listener, optimizer, args)

        return never_compiled(hook)

    def before_backward(*args: Any, **kwargs: Any) -> AfterCall:
        if get_native_id() == thread:
            return outermost_backward(*args, **kwargs)
        # On a GPU, reentrant checkpointing calls backward from autograd's own thread.
        return guard.run(TIMING, partial(steps.before_nested_backward, *args, **kwargs))

    outermost_backward = guarded(steps.before_backward)
    loaders = Loaders(steps)
    patches.observe(DataLoader, "__iter__", guarded(loaders.before_start))
    patches.observe_private(internals.NEXT_BATCH, guarded(loaders.before_fetch))
    patches.observe_private(internals.SHUT_DOWN_WORKERS, guarded(loaders.before_shutdown))
    patches.observe_private(internals.RUN_BACKWARD, before_backward)
    patches.observe_private(internals.WRITE_CHECKPOINT, guarded(steps.before_save))
    patches.callback(register_optimizer_step_pre_hook(as_hook(steps.before_update)).remove)
    patches.callback(register_optimizer_step_post_hook(as_hook(steps.after_update)).remove)
    patches.observe(torch.amp.GradScaler, "step", guarded(steps.before_scaled_update))
    patches.observe(torch.amp.GradScaler, "unscale_", guarded(steps.before_optimizer_work))
    patches.observe(torch.optim.Optimizer, "zero_grad", guarded(steps.before_optimizer_work))
    for context in (torch.no_grad, torch.inference_mode, torch.set_grad_enabled):
        patches.observe(context, "__exit__", guarded(steps.before_grad_mode_ends))
    patches.enter_context(steps.early_patches).observe(torch.autocast, "__enter__", guarded(steps.before_autocast))
    steps.on_transformers_trainer = lambda kind: patches.observe(
        kind, internals.TRANSFORMERS_SAVE, guarded(steps.before_save)
    )
    steps.module_hook.install(guarded(steps.before_module), guarded(steps.before_compiled_module), patches)
