"""Hooks into torch's own functions, so that a training loop without Lightning can be timed without any edit.

Such a loop has no callbacks, but every step calls into torch: it fetches a batch, calls the model, runs the backward
pass and steps the optimizer. This module only reports those calls. The ``StepFinder`` infers the steps from them.

Most calls are reported to an "observer". ``patches.observe(owner, name, observer)`` replaces ``owner.name`` by a
wrapper that does this, also if the original raises::

    after = observer(*args, **kwargs)    # for example, notes that a checkpoint begins
    original(*args, **kwargs)
    if after is not None:
        after()                          # notes that the checkpoint has ended

``observe_private`` does the same for a private function of torch, whose name is kept in ``internals``.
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
    """Tell ``steps`` of the calling thread's fetches, passes, updates and checkpoints, until ``patches`` is closed.

    The patches affect the whole process, so two kinds of call are left out. One is a call in another thread. The other
    is any call while ``steps.stands_aside()``, which is when another timer of ours is timing the same training.

    ``guard.run(TIMING, ...)`` keeps our errors out of the training: the first error switches the timing off.
    """
    loop_thread = get_native_id()

    def guarded(observer: Observer) -> Observer:
        """Return an observer that leaves those calls out, and runs ``observer`` and its ``after`` under the guard."""

        def before(*args: Any, **kwargs: Any) -> AfterCall:
            if get_native_id() != loop_thread or steps.stands_aside():
                return None
            # `guard.run` passes on only positional arguments, so keywords have to be bound first.
            after = guard.run(TIMING, partial(observer, **kwargs) if kwargs else observer, *args)
            # An `after` asks for the original's result by being a `WithResult`, which is a subclass of `partial`.
            # The guarded `after` must be of the same class, or it would not get the result to pass on.
            partial_class = WithResult if type(after) is WithResult else partial
            return after and partial_class(guard.run, TIMING, after)

        return before

    def as_step_hook(listener: Function) -> Function:
        """Return an optimizer's step hook that leaves those calls out, and runs ``listener`` under the guard."""

        def hook(optimizer: Any, args: Any, kwargs: Any = None) -> None:
            if get_native_id() == loop_thread and not steps.stands_aside():
                guard.run(TIMING, listener, optimizer, args)

        return never_compiled(hook)  # the user may have compiled `optimizer.step`, which calls the hook

    backward_in_loop_thread = guarded(steps.before_backward)

    def before_backward(*args: Any, **kwargs: Any) -> AfterCall:
        """Observe a backward pass. Only this observer also accepts calls in other threads.

        Reentrant activation checkpointing starts a backward pass inside the loop's own backward pass.
        On a GPU, the inner call comes from autograd's thread. ``steps`` ignores it unless the loop's pass is running.
        """
        if get_native_id() == loop_thread:
            return backward_in_loop_thread(*args, **kwargs)
        return guard.run(TIMING, partial(steps.before_nested_backward, *args, **kwargs))

    # Data loading. `Loaders` tells the training loader from the others, and passes the fetches on to `steps`.
    loaders = Loaders(steps)
    patches.observe(DataLoader, "__iter__", guarded(loaders.before_start))
    patches.observe_private(internals.NEXT_BATCH, guarded(loaders.before_fetch))
    patches.observe_private(internals.SHUT_DOWN_WORKERS, guarded(loaders.before_shutdown))

    # Backward passes, and the checkpoints of `torch.save`.
    patches.observe_private(internals.RUN_BACKWARD, before_backward)
    patches.observe_private(internals.WRITE_CHECKPOINT, guarded(steps.before_save))

    # Updates. torch has global hooks for these, and `patches.callback` removes each hook when `patches` is closed.
    patches.callback(register_optimizer_step_pre_hook(as_step_hook(steps.before_update)).remove)
    patches.callback(register_optimizer_step_post_hook(as_step_hook(steps.after_update)).remove)
    # After an overflow a scaler skips the optimizer's step, so those hooks do not run, and yet the training step ends.
    patches.observe(torch.amp.GradScaler, "step", guarded(steps.before_scaled_update))
    # These two are no updates, but their time counts as the optimizer's.
    patches.observe(torch.amp.GradScaler, "unscale_", guarded(steps.before_optimizer_work))
    patches.observe(torch.optim.Optimizer, "zero_grad", guarded(steps.before_optimizer_work))

    # The end of a block without gradients shows where a validation ends.
    for context in (torch.no_grad, torch.inference_mode, torch.set_grad_enabled):
        patches.observe(context, "__exit__", guarded(steps.before_grad_mode_ends))

    # Autocast is observed only to learn the run's precision, so `steps` closes `early_patches` after the second step.
    # They are entered into `patches` too, for a run that ends sooner.
    patches.enter_context(steps.early_patches)
    steps.early_patches.observe(torch.autocast, "__enter__", guarded(steps.before_autocast))

    # If the loop turns out to be Hugging Face's Trainer, `steps` calls this, so that its checkpoints are timed too.
    steps.on_transformers_trainer = lambda trainer_class: patches.observe(
        trainer_class, internals.TRANSFORMERS_SAVE, guarded(steps.before_save)
    )

    # Forward passes. The module hook reports only the module call that begins a pass, and not those of submodules.
    steps.module_hook.install(guarded(steps.before_module), guarded(steps.before_compiled_module), patches)
