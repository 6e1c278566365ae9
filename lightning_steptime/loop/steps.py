"""Infers the steps of a hand-written training loop, which has no hooks to announce them, from its calls into torch.

A step is the batches of one update (an ``optimizer.step()``), or of one update of each of several optimizers. Since
another optimizer may follow, an update alone does not end the step. The first of these does:

- the next fetch from the training loader, or a new pass over that loader;
- a validation, a checkpoint, or the end of the run;
- a second update by the same optimizer, which shows that the step ended at the previous update;
- in a step without a fetch, the update after which all optimizers of the previous step have made one.

Time is measured with marks, which are timestamped events on the run's timeline. Where a step may have ended, a
provisional mark is left, which can be turned into the step's end later.

The same calls answer three more questions:

- Is a module call training or validation? Gradients and eval mode tell (``_begin_call``).
- Where did set-up end? Only the first backward pass or update proves that training has begun. So a fetch or a model
  call before that is noted as a candidate, and ``Phases`` dates the end of set-up back to the candidate.
- Which batches belong to a step? A loop may read ahead, so a fetched batch is "unused" until a backward pass, and then
  "uncounted" until an update. After fetch A, fetch B, backward and update, the step has A, and B waits for the next.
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
_MAX_UNUSED_BATCHES = 1024  # the most batches that a loop is assumed to read ahead for gradient accumulation
_PHASES_BETWEEN_SAVES = 1000  # so that the marks of a script that ends no step do not pile up


class _ReturnHook(partial[None]):
    """A forward hook whose copies do nothing. Ctrl-C in a forward pass leaves it on a model that may then be saved."""

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (nullcontext(), "__exit__")  # takes a hook's three arguments, and loads without this package


class StepFinder:
    """The state machine that marks and counts the steps of a ``TimedRun``, driven by the loop's calls into torch.

    ``hooks.py`` calls each ``before_`` method ahead of a torch function, and runs the function that the method returns,
    if any, afterwards. ``Loaders`` reports the fetches, and ``TimedLoop`` calls ``finish``. An ordinary step is::

        before_training_fetch, add_batch, before_module, before_backward    # once for each accumulated batch
        before_update, after_update                                         # once for each optimizer

    ``run`` is started at the end of the first update, when the model and the optimizer are known. ``module_hook`` is
    the global pre-hook that calls ``before_module``. It would slow every submodule, so it is removed once the model is
    called, and ``expect_call`` puts it back when a new forward pass could begin.
    """

    def __init__(self, loop: PlainLoop, new_run: Callable[[], tuple[TimedRun, Schedules, LoaderStarts]]) -> None:
        self.loop = loop
        self.module_hook = ModuleHook()
        self.early_patches = Patches()
        """Patches that ``hooks.py`` adds, and that are undone after the second step."""
        self.on_transformers_trainer: Callable[[type], None] = lambda kind: None
        """Set by ``hooks.py``, to time checkpoints. It gets the class of Hugging Face's Trainer if that is the loop."""
        self.has_stood_aside = False
        """Whether ``stands_aside`` has ever been true."""
        self.awaits_first_batch = False
        """Set by ``Loaders`` if a new pass may be an epoch or a validation. The use of its first batch will tell."""
        self.on_first_batch: Callable[[bool], None] = lambda is_for_training: None
        """Set by ``Loaders``, and called with True if that pass turns out to be for training."""
        self.reads_validation_loader = False
        """Set by ``Loaders`` during a validation loader's pass. Enabled gradients do not end the validation then."""
        self._new_run = new_run
        self._begin_run()
        self._backward_timer: BackwardTimer | None = None
        self._return_hook: Any = None
        self._unused_batches: deque[Shape | None] = deque(maxlen=_MAX_UNUSED_BATCHES)
        self._uncounted_batches: deque[Shape | None] = deque(maxlen=_MAX_UNUSED_BATCHES)
        self._step_has_fetch = False
        self._has_batch_since_update = False
        self._updated_optimizers: set[int] = set()  # the ids of the optimizers that have updated in the open step
        self._last_steps_optimizers: set[int] = set()  # the same for the previous step
        self._update_depth = 0  # `step()` calls nest: that of a GradScaler, a wrapper or a subclass calls another
        self._has_unread_lrs = False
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
        return bool(self._updated_optimizers)

    def may_begin_training(self, discard_earlier: bool = False) -> None:
        """Offer this moment as the end of set-up. A recent earlier candidate is kept, unless ``discard_earlier``."""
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
        """Await the next forward pass, now that a fetch, backward pass, update, validation or checkpoint has ended."""
        self._phases_in_step += 1
        if self._phases_in_step % _PHASES_BETWEEN_SAVES == 0:
            self.run.save_if_due()
        if not self.phases.is_in_forward:
            self.phases.after_phase()
            self.module_hook.expect_call()

    # Batches

    def before_training_fetch(self) -> None:
        """End whatever is still open, including the step if it has made an update."""
        self.leave_validation()
        self.phases.leave_forward()
        if self._update_depth and not _is_inside_an_update():  # an update has raised, so `after_update` never came
            for _ in range(self._update_depth):
                self.timeline.mark(_LEAVE_OPTIMIZER)
            self._update_depth = 0
        self.end_step()
        self._step_has_fetch = True
        self.loop.is_after_update = False

    def add_batch(self, batch: Any) -> None:
        """Note a batch of the training loader. Some frameworks read ahead, so it counts only once it is used."""
        self._has_batch_since_update = True
        self._unused_batches.append(self.run.context.guard.run("samples per second", batch_shape, batch))
        if self.run.wants_batches:
            self.run.look_at(batch)

    def forget_batches(self) -> None:
        self._unused_batches.clear()
        self._has_batch_since_update = False

    # Forward passes and validation

    def before_module(self, module: torch.nn.Module, args: Any) -> None:
        """Handle a module call, and watch for its return, where the forward pass ends if the model computes the loss.

        A ScriptModule accepts no hooks, so its return is not seen.
        """
        if self._begin_call(module, args) and not isinstance(module, torch.jit.ScriptModule):
            self._remove_return_hook()
            self._return_hook = module.register_forward_hook(_ReturnHook(self._after_module), always_call=True)

    def _remove_return_hook(self) -> None:
        if self._return_hook:
            self._return_hook.remove()
            self._return_hook = None

    def before_compiled_module(self, module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> AfterCall:
        return self._after_call if self.module_hook.is_awaited and self._begin_call(module, args) else None

    def _begin_call(self, module: torch.nn.Module, args: Any) -> bool:
        """Decide whether a module call is training or validation, and enter the forward phase.

        Return True for a training forward pass, whose return the caller must then report to ``_after_call``.
        """
        model = self.loop.models.model_of(module)
        if model is None and not self.phases.is_validating:  # a transform or a loss, which has no weights
            return False
        self.module_hook.remove()
        has_gradients = torch.is_grad_enabled()
        # A new loader whose first batch meets eval mode is a validation, even on the training data with gradients on.
        if self.awaits_first_batch and self.loop.models.are_in_eval_mode():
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
            self.loop.current_shape = self._unused_batches[0] if self._unused_batches else batch_shape(args)
            self._classify_loader(is_for_training=True)
        # During set-up: the first step begins at this call, unless a fetch or another model's call has led up to it.
        self.may_begin_training(discard_earlier=not (self._has_batch_since_update or self.phases.is_in_forward))
        self.phases.enter_forward()
        self.loop.is_after_update = False
        return True

    def _is_evaluation(self, model: torch.nn.Module | None) -> bool:
        """Tell whether a call without gradients is a validation, rather than a teacher's or a GAN generator's pass.

        Eval mode decides it. Without eval mode, the call must come between steps, be of a trained model (a teacher is
        not), and the loop must have a single optimizer (a GAN has two).
        """
        if self.loop.models.are_in_eval_mode():
            return True
        is_within_step = (self._has_batch_since_update and not self.awaits_first_batch) or self._update_depth > 0
        optimizers = self.loop.optimizers()
        return not is_within_step and len(optimizers) == 1 and self.loop.models.is_trained(model)

    @never_compiled
    def _after_module(self, *args: Any) -> None:
        self._remove_return_hook()
        self.run.context.guard.run("the end of the forward pass", self._after_call)

    def _after_call(self) -> None:
        self.phases.after_model()
        if not self.run.has_started:  # watch all of the first step, to learn whether the loop calls further models
            self.module_hook.expect_call(is_optional=True)

    def before_autocast(self, *args: Any) -> AfterCall:
        return self.loop.note_autocast

    def enter_validation(self) -> None:
        """End the open step and begin a validation. With ``awaits_first_batch``, it began at the loader's start."""
        if not self.phases.is_validating:
            since_loader_start = self.awaits_first_batch
            self._classify_loader(is_for_training=False)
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

    def _classify_loader(self, is_for_training: bool) -> None:
        """Tell ``Loaders`` what its newest loader is for, if it is waiting to learn that."""
        if self.awaits_first_batch:
            self.awaits_first_batch = False
            self.on_first_batch(is_for_training)

    def before_grad_mode_ends(self, *args: Any) -> AfterCall:
        return self._after_grad_mode if self.phases.is_validating else None

    def _after_grad_mode(self) -> None:
        """End the validation with its outermost ``no_grad`` block, or only the forward pass if its loader goes on."""
        if torch.is_grad_enabled() and self.reads_validation_loader:
            self.phases.leave_forward()
        elif torch.is_grad_enabled():
            self.leave_validation()
            self.run.save_if_due()

    # Backward passes

    def before_backward(self, roots: Any = (), *args: Any, **kwargs: Any) -> AfterCall:
        """End the forward pass, time the backward pass, and move a batch from unused to uncounted.

        The arguments are those of autograd's engine. It also runs ``torch.autograd.grad`` and the nested passes of
        activation checkpointing, neither of which uses up a batch.
        """
        is_backward_call = kwargs.get("accumulate_grad")  # False for `torch.autograd.grad`
        if not is_backward_call or self.timeline.is_in_our_backward():
            return self.before_nested_backward(roots, *args, **kwargs)
        self.module_hook.remove()
        self.leave_validation()
        self._begin_training()
        self.phases.before_backward(first_root(roots))
        self._classify_loader(is_for_training=True)
        self.loop.models.note_backward()
        self.loop.is_after_update = False
        # A further backward pass with no new batch fetched uses the same batch again, as for a second loss or another
        # call of an optimizer's closure. But a loop without a loader never fetches, so outside a closure each of its
        # backward passes counts as a new batch.
        can_see_reuse = self._step_has_fetch or self._update_depth
        reuses_a_batch = can_see_reuse and self._uncounted_batches and not self._unused_batches
        if not reuses_a_batch:
            shape = self._unused_batches.popleft() if self._unused_batches else self.loop.current_shape
            self._uncounted_batches.append(shape)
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
        self._has_unread_lrs = True

    def after_update(self, optimizer: Any, args: Any) -> None:
        if self._has_unread_lrs:  # of nested `step()` calls, only the innermost is read: it makes the real update
            self._has_unread_lrs = False
            self.schedules.guarded(self.schedules.read_update, optimizer, self.loop.add_optimizer(optimizer))
        self._leave_update(optimizer)

    def before_scaled_update(self, scaler: Any, /, optimizer: Any, *args: Any, **kwargs: Any) -> AfterCall:
        """Count a scaler's step as the optimizer's, since it ends the step even if the scaler skips the update."""
        self._enter_update(optimizer)
        self.schedules.guarded(self.schedules.watch_scaler, scaler)
        return partial(self._leave_update, optimizer)

    def _enter_update(self, optimizer: Any) -> None:
        if not self._update_depth:
            self.leave_validation()
            self._begin_training()
            self.phases.leave_forward()
            if id(optimizer) in self._updated_optimizers:  # its second update, so the step ended at the previous update
                self._end_step(_MAYBE_STEP_ENDS)
        self._update_depth += 1
        self.module_hook.expect_call(is_optional=True)  # a closure may call the model
        self.timeline.mark(_ENTER_OPTIMIZER)

    def _leave_update(self, optimizer: Any) -> None:
        """Leave one ``step()`` call. After the outermost, count the batches, and end the step or mark that it may."""
        if not self._update_depth:  # the timer began within this update
            return
        self.timeline.mark(_LEAVE_OPTIMIZER)
        self.phases.is_in_forward = False
        self._update_depth -= 1
        if self._update_depth:
            return
        if not self.run.has_started:
            self._start_run()
        elif self.loop.steps == 1 and not self._updated_optimizers:  # the first update of the second step
            # A loop with `if i % 4 == 0` makes its first update after one batch, so its accumulation shows only now.
            self.loop.note_second_step(batches=len(self._uncounted_batches))
        self._count_batches()
        self.loop.is_after_update = True
        self._updated_optimizers.add(id(optimizer))
        self._has_batch_since_update = False
        self._updated_ns = self.timeline.clock.now()
        # Without a loader no fetch will end the step, so it ends when the previous step's optimizers have all updated.
        expected = self._last_steps_optimizers
        if not self._step_has_fetch and expected and self._updated_optimizers >= expected:
            self._end_step(None)
        else:
            self.timeline.mark(_MAYBE_STEP_ENDS)
        self.after_phase()

    def _start_run(self) -> None:
        if trainer_class := self.loop.describe_training(batches_in_a_step=max(1, len(self._uncounted_batches))):
            self.on_transformers_trainer(trainer_class)
        self.run.start()

    def _count_batches(self) -> None:
        """Count the batches of a step at its first update. A second optimizer's passes use the same ones."""
        if not self._updated_optimizers:
            unused = self._unused_batches
            # An update without a backward pass still counts as one batch.
            for shape in self._uncounted_batches or [unused.popleft() if unused else self.loop.current_shape]:
                self.run.counter.add_batch(shape)
            # One unused batch may have been read ahead. Any more have shared a backward pass in this step.
            while len(unused) > 1:
                self.run.counter.add_batch(unused.popleft())
        self._uncounted_batches.clear()

    def before_optimizer_work(self, *args: Any, **kwargs: Any) -> AfterCall:
        """Charge ``zero_grad`` or ``unscale_`` to the optimizer's phase, without counting an update."""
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

        The time since the update normally belongs to the step. But if a validation, a checkpoint or the end of an
        epoch or of the run follows, and that time is longer than the step itself was, the step ends back at the update.
        """
        if self._updated_optimizers:
            since_update_ns = self.timeline.clock.now() - self._updated_ns
            is_long_ago = since_update_ns > self._updated_ns - self._step_began_ns
            self._end_step(_MAYBE_STEP_ENDS if is_followed_by_other_work and is_long_ago else None)

    def _end_step(self, at: Mark | None) -> None:
        """End the step back at the latest occurrence of the provisional mark ``at``, or now if that is None."""
        self._last_steps_optimizers = self._updated_optimizers
        self._updated_optimizers = set()
        self._step_has_fetch = False
        self._phases_in_step = 0
        self.run.end_step(at)
        self.loop.steps = self.run.counter.steps
        # The early patches watch autocast to learn the precision. One step is too few for that, since
        # `--set precision` takes effect from a model's second call.
        if self.loop.steps == 2:
            self.early_patches.close()
        self._step_began_ns = self.timeline.clock.now()

    def finish(self, failure: BaseException | None) -> None:
        """End the last step, and the run."""
        self.module_hook.switch_off()
        self._remove_return_hook()
        self.loop.is_in_forward = self.phases.is_in_forward  # for `PlainLoop.locate_error`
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
