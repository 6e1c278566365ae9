"""Finds a plain loop's steps from its fetches, passes and updates.

A step is the batches of one update, or of one update of each optimizer. It ends at the first fetch after an update.
Without a loader, it ends once each optimizer of the step before has made its update.
Phases are timed with marks, which are timestamped events on the run's timeline. A ``before_`` method is called ahead
of a function of torch's, and may return a function to run after it. The module hook reports one call of a module each
time that it is told to expect one.
"""

import traceback
from collections import deque
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch

from lightning_steptime.base.patches import AfterCall, Patches, never_compiled
from lightning_steptime.loop.module_hook import ModuleHook
from lightning_steptime.loop.phases import Phases
from lightning_steptime.loop.plain_loop import PlainLoop
from lightning_steptime.loop.schedules import Schedules
from lightning_steptime.measure.batches import batch_shape
from lightning_steptime.measure.clock.marks import ENTER, LEAVE, NOTE, ON_HOST, Mark, Span
from lightning_steptime.measure.loop import Shape
from lightning_steptime.measure.probes.backward import BackwardTimer, first_root
from lightning_steptime.measure.probes.loader_starts import LoaderStarts
from lightning_steptime.measure.run import OPEN_RUNS, TimedRun

_OPTIMIZER = Span("optimizer")
_ENTER_OPTIMIZER = Mark(ENTER, _OPTIMIZER)
_LEAVE_OPTIMIZER = Mark(LEAVE, _OPTIMIZER)
_CHECKPOINT = Span("checkpoint")
_MAYBE_STEP_ENDS = Mark(NOTE, "the step may end", ON_HOST)
_MAX_UNUSED_BATCHES = 1024  # more are not an accumulation window that was read ahead
_PHASES_BETWEEN_SAVES = 1000  # so that the marks of a script that ends no step do not pile up


class _ReturnHook(partial[None]):
    """A forward hook whose copies do nothing. Ctrl-C in a forward pass leaves it on a model that may then be saved."""

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (nullcontext(), "__exit__")  # takes a hook's three arguments, and loads without this package


class StepFinder:
    """Receives the training thread's calls into torch, and marks and counts the steps of a ``TimedRun``."""

    def __init__(self, loop: PlainLoop, new_run: Callable[[], tuple[TimedRun, Schedules, LoaderStarts]]) -> None:
        self.loop = loop
        self.module_hook = ModuleHook()
        self.early_patches = Patches()
        """The patches that are needed in the first two steps only."""
        self.on_transformers_trainer: Callable[[type], None] = lambda kind: None
        """Gets the class of Hugging Face's Trainer if that turns out to run the loop, to time its checkpoints."""
        self.has_stood_aside = False
        self.awaits_first_batch = False
        """Whether a loader has been started that may be for training or for validation."""
        self.on_first_batch: Callable[[bool], None] = lambda is_for_training: None
        self.reads_validation_loader = False
        self._new_run = new_run
        self._begin_run()
        self._backward_timer: BackwardTimer | None = None
        self._return_hook: Any = None
        self._fetched: deque[Shape | None] = deque(maxlen=_MAX_UNUSED_BATCHES)  # not used in a backward pass yet
        self._used: deque[Shape | None] = deque(maxlen=_MAX_UNUSED_BATCHES)  # not counted in a step yet
        self._step_has_fetch = False
        self._has_fresh_batch = False
        self._stepped: set[int] = set()  # the ids of the optimizers that have stepped in the open step
        self._usually_stepped: set[int] = set()
        self._open_updates = 0  # a scaler's, a wrapper's and a subclass's step each call another
        self._is_update_unread = False
        self._phases_in_step = 0
        self._step_began_ns = 0
        self._updated_ns = 0

    def _begin_run(self) -> None:
        self.run, self.schedules, self.loader_starts = self._new_run()
        self.timeline = self.run.timeline
        self.phases = Phases(self.timeline)

    def stands_aside(self) -> bool:
        """Tell whether a callback or another ``StepTimer`` is timing this training, so that it is not timed twice."""
        if not OPEN_RUNS or OPEN_RUNS[-1] is self.run:
            return False
        self.has_stood_aside = True
        self.loop.is_between_epochs = True  # so that our own lack of steps is not taken for a hang
        self.module_hook.remove()
        return True

    @property
    def has_update(self) -> bool:
        """Whether the open step has made an update."""
        return bool(self._stepped)

    def may_begin_training(self, discard_earlier: bool = False) -> None:
        """Note that training may begin here, perhaps in place of an earlier such moment."""
        if not self.phases.is_training:
            self._follow_device()
            self.phases.may_begin_training(discard_earlier)

    def _follow_device(self) -> None:
        """Start the timing anew if the script's device or rank has changed."""
        if self.loop.refresh_device_and_rank():
            self.run.remove_probes()
            self._begin_run()

    def _begin_training(self) -> None:
        if not self.phases.is_training:
            self._follow_device()
            self.leave_validation()
            self.phases.begin_training()
            self._step_began_ns = self.timeline.clock.now()

    def after_phase(self) -> None:
        """Await the next forward pass."""
        self._phases_in_step += 1
        if self._phases_in_step % _PHASES_BETWEEN_SAVES == 0:
            self.run.save_if_due()
        if not self.phases.is_in_forward:
            self.phases.after_phase()
            self.module_hook.expect_call()

    # Batches

    def before_training_fetch(self) -> None:
        self.leave_validation()
        self.phases.leave_forward()
        if self._open_updates and not _is_inside_an_update():  # it has raised, and the loop has caught that
            for _ in range(self._open_updates):
                self.timeline.mark(_LEAVE_OPTIMIZER)
            self._open_updates = 0
        self.end_step()
        self._step_has_fetch = True
        self.loop.is_after_update = False

    def add_batch(self, batch: Any) -> None:
        """Note a batch of the training loader. Some frameworks read ahead, so it counts only once it is used."""
        self._has_fresh_batch = True
        self._fetched.append(self.run.context.guard.run("samples per second", batch_shape, batch))
        if self.run.wants_batches:
            self.run.look_at(batch)

    def forget_batches(self) -> None:
        self._fetched.clear()
        self._has_fresh_batch = False

    # Forward passes and validation

    def before_module(self, module: torch.nn.Module, args: Any) -> None:
        if self._begin_call(module, args) and not isinstance(module, torch.jit.ScriptModule):  # that takes no hook
            self._remove_return_hook()
            self._return_hook = module.register_forward_hook(_ReturnHook(self._after_module), always_call=True)

    def _remove_return_hook(self) -> None:
        if self._return_hook:
            self._return_hook.remove()
            self._return_hook = None

    def before_compiled_module(self, module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> AfterCall:
        return self._after_call if self.module_hook.is_awaited and self._begin_call(module, args) else None

    def _begin_call(self, module: torch.nn.Module, args: Any) -> bool:
        """Decide what a call of a module begins, and tell whether its return matters."""
        model = self.loop.models.model_of(module)
        if model is None and not self.phases.is_validating:  # a transform or a loss, which has no weights
            return False
        self.module_hook.remove()
        has_gradients = torch.is_grad_enabled()
        if self.awaits_first_batch and self.loop.models.are_in_eval_mode():  # also on the training's own data
            self.enter_validation()
        elif has_gradients and not self.reads_validation_loader:
            self.leave_validation()
        elif not has_gradients and not self.phases.is_validating and self._is_evaluation(model):
            self.enter_validation()
        if self.phases.is_validating:
            self.run.traced_steps.before_validation_batch()
            self.phases.enter_forward()
            return False
        if not self.phases.is_in_forward:
            self.loop.current_shape = self._fetched[0] if self._fetched else batch_shape(args)
            self._settle_loader(is_for_training=True)
        self.may_begin_training(discard_earlier=not (self._has_fresh_batch or self.phases.is_in_forward))
        self.phases.enter_forward()
        self.loop.is_after_update = False
        return True

    def _is_evaluation(self, model: torch.nn.Module | None) -> bool:
        """Tell a validation from a teacher's or a generator's pass, which also runs without gradients."""
        if self.loop.models.are_in_eval_mode():
            return True
        is_within_step = (self._has_fresh_batch and not self.awaits_first_batch) or self._open_updates > 0
        optimizers = self.loop.optimizers()
        return not is_within_step and len(optimizers) == 1 and self.loop.models.is_trained(model)

    @never_compiled
    def _after_module(self, *args: Any) -> None:
        self._remove_return_hook()
        self.run.context.guard.run("the end of the forward pass", self._after_call)

    def _after_call(self) -> None:
        self.phases.after_model()
        if not self.run.has_started:  # the first step shows which models there are
            self.module_hook.expect_call(is_optional=True)

    def before_autocast(self, *args: Any) -> AfterCall:
        return self.loop.note_autocast

    def enter_validation(self) -> None:
        if not self.phases.is_validating:
            since_loader_start = self.awaits_first_batch
            self._settle_loader(is_for_training=False)
            self.end_step(is_followed_by_other_work=True)
            self.phases.enter_validation(since_loader_start)
            self.loop.validating = True
            if self.run.has_started:
                self.run.before_validation()

    def leave_validation(self) -> None:
        if self.phases.is_validating:
            self.phases.leave_validation()
            self.loop.validating = False
            self.reads_validation_loader = False
            self.after_phase()

    def _settle_loader(self, is_for_training: bool) -> None:
        if self.awaits_first_batch:
            self.awaits_first_batch = False
            self.on_first_batch(is_for_training)

    def before_grad_mode_ends(self, *args: Any) -> AfterCall:
        return self._after_grad_mode if self.phases.is_validating else None

    def _after_grad_mode(self) -> None:
        if torch.is_grad_enabled() and self.reads_validation_loader:
            self.phases.leave_forward()
        elif torch.is_grad_enabled():
            self.leave_validation()
            self.run.save_if_due()

    # Backward passes

    def before_backward(self, roots: Any = (), *args: Any, **kwargs: Any) -> AfterCall:
        """Take the arguments of autograd's engine, which runs both ``backward()`` and ``torch.autograd.grad``."""
        is_backward_call = kwargs.get("accumulate_grad")
        if not is_backward_call or self.timeline.is_in_our_backward():  # inside a pass that is being timed
            return self.before_nested_backward(roots, *args, **kwargs)
        self.module_hook.remove()
        self.leave_validation()
        self._begin_training()
        self.phases.before_backward(first_root(roots))
        self._settle_loader(is_for_training=True)
        self.loop.models.note_backward()
        self.loop.is_after_update = False
        # A second loss uses the same batch again, and so does each call of an optimizer's closure.
        reuses_a_batch = (self._step_has_fetch or self._open_updates) and self._used and not self._fetched
        if not reuses_a_batch:
            self._used.append(self._fetched.popleft() if self._fetched else self.loop.current_shape)
        self._backward_timer = self._backward_timer or BackwardTimer(self.run.context)
        return partial(self._after_backward, self._backward_timer.before_pass(roots, *args, **kwargs))

    def before_nested_backward(self, *args: Any, **kwargs: Any) -> AfterCall:
        if self._backward_timer and self.timeline.is_in_our_backward():
            return self._backward_timer.before_pass(*args, **kwargs)
        return None

    def _after_backward(self, after_pass: AfterCall) -> None:
        if after_pass:
            after_pass()
        self.module_hook.remove()
        self.after_phase()

    # Updates

    def before_update(self, optimizer: Any, args: Any) -> None:
        self._enter_update(optimizer)
        self._is_update_unread = True

    def after_update(self, optimizer: Any, args: Any) -> None:
        if self._is_update_unread:  # the innermost step is the update
            self._is_update_unread = False
            self.schedules.guarded(self.schedules.read_update, optimizer, self.loop.add_optimizer(optimizer))
        self._leave_update(optimizer)

    def before_scaled_update(self, scaler: Any, /, optimizer: Any, *args: Any, **kwargs: Any) -> AfterCall:
        """Count a scaler's step as the optimizer's, since it ends the step even if the scaler skips the update."""
        self._enter_update(optimizer)
        self.schedules.guarded(self.schedules.watch_scaler, scaler)
        return partial(self._leave_update, optimizer)

    def _enter_update(self, optimizer: Any) -> None:
        if not self._open_updates:
            self.leave_validation()
            self._begin_training()
            self.phases.leave_forward()
            if id(optimizer) in self._stepped:  # then the step ended at the update before
                self._end_step(_MAYBE_STEP_ENDS)
        self._open_updates += 1
        self.module_hook.expect_call(is_optional=True)  # a closure may call the model
        self.timeline.mark(_ENTER_OPTIMIZER)

    def _leave_update(self, optimizer: Any) -> None:
        if not self._open_updates:  # the timer began within this update
            return
        self.timeline.mark(_LEAVE_OPTIMIZER)
        self.phases.is_in_forward = False
        self._open_updates -= 1
        if self._open_updates:
            return
        if not self.run.has_started:
            self._start_run()
        elif self.loop.steps == 1 and not self._stepped:
            self.loop.note_second_step(batches=len(self._used))
        self._count_batches()
        self.loop.is_after_update = True
        self._stepped.add(id(optimizer))
        self._has_fresh_batch = False
        self._updated_ns = self.timeline.clock.now()
        if not self._step_has_fetch and self._usually_stepped and self._stepped >= self._usually_stepped:
            self._end_step(None)
        else:
            self.timeline.mark(_MAYBE_STEP_ENDS)
        self.after_phase()

    def _start_run(self) -> None:
        if trainer_class := self.loop.describe_training(batches_in_a_step=max(1, len(self._used))):
            self.on_transformers_trainer(trainer_class)
        self.run.start()

    def _count_batches(self) -> None:
        """Count the batches of a step at its first update. A second optimizer's passes use the same ones."""
        if not self._stepped:
            for shape in self._used or [self._fetched.popleft() if self._fetched else self.loop.current_shape]:
                self.run.counter.add_batch(shape)
            while len(self._fetched) > 1:  # the step has taken several batches for one backward pass
                self.run.counter.add_batch(self._fetched.popleft())
        self._used.clear()

    def before_optimizer_work(self, *args: Any, **kwargs: Any) -> AfterCall:
        self.timeline.mark(_ENTER_OPTIMIZER)
        return partial(self.timeline.mark, _LEAVE_OPTIMIZER)

    def before_save(self, *args: Any, **kwargs: Any) -> AfterCall:
        self.phases.leave_forward()
        self.end_step(is_followed_by_other_work=True)
        self.timeline.mark(Mark(ENTER, _CHECKPOINT))
        return self._after_save

    def _after_save(self) -> None:
        self.timeline.mark(Mark(LEAVE, _CHECKPOINT))
        self.after_phase()

    # The ends of steps and of the run

    def end_step(self, is_followed_by_other_work: bool = False) -> None:
        """End the open step if it has made an update.

        Before other work, such as a validation, a pause that is longer than the step was is no part of that step.
        """
        if self._stepped:
            is_long_ago = self.timeline.clock.now() - self._updated_ns > self._updated_ns - self._step_began_ns
            self._end_step(_MAYBE_STEP_ENDS if is_followed_by_other_work and is_long_ago else None)

    def _end_step(self, at: Mark | None) -> None:
        """End the step now, or back at the latest mark ``at``."""
        self._usually_stepped = self._stepped
        self._stepped = set()
        self._step_has_fetch = False
        self._phases_in_step = 0
        self.run.end_step(at)
        self.loop.steps = self.run.counter.steps
        if self.loop.steps == 2:  # not sooner, since `--set precision` takes effect from a model's second call
            self.early_patches.close()
        self._step_began_ns = self.timeline.clock.now()

    def finish(self, failure: BaseException | None) -> None:
        """End the last step, and the run."""
        self.module_hook.switch_off()
        self._remove_return_hook()
        self.loop.is_in_forward = self.phases.is_in_forward
        if failure is not None:
            self.run.fail(failure)
        self.phases.leave_forward()
        self.phases.leave_validation()
        self.end_step(is_followed_by_other_work=True)
        if failure is None and self.run.has_started:
            self.run.end_epoch()
            self.run.finish()


def _is_inside_an_update() -> bool:
    """Tell whether an optimizer's step is on the stack, as it is when a closure fetches its own batch."""
    return any(
        frame.f_globals.get("__name__") == torch.optim.Optimizer.__module__ for frame, _ in traceback.walk_stack(None)
    )
