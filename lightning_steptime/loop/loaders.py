"""Works out what each DataLoader of a hand-written loop is for, so that the wait for it is charged to the right phase.

Such a loop announces neither its epochs nor its validations. Both are inferred here from its passes, where a pass is
one iteration over a loader, from ``iter(loader)`` on::

    for epoch in range(3):
        for batch in train_loader:           # the main pass; each new one begins an epoch
            extra = next(iter(other))        # an inner pass: it is started within a step
            ...
        with torch.no_grad():
            for batch in val_loader: ...     # a validation

The main pass gives the training batches, and a fetch from it ends the previous step. Its start and its first fetch are
charged to `loader_start`, and its later fetches to `data`. All the time of an inner pass goes to `data`, with a column
of its own, since a loader that is started in every step is a mistake worth reporting.

Three cases are less plain:

- At ``iter(loader)``, a new epoch may look just like a validation that has yet to switch gradients off. The pass is
  then undecided, until the ``StepFinder`` sees how its first batch is used and calls ``_classify``.
- A loop may take its training batches by ``next(iter(loader))`` in each step. Each such pass is both main and inner.
- A script may open a loader only to look at a sample. That pass is taken for the main one until a fetch shows better.
"""

import sys
import weakref
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from lightning_steptime.base.patches import AfterCall, WithResult
from lightning_steptime.loop.steps import StepFinder
from lightning_steptime.measure.clock.marks import COUNT, ENTER, LEAVE, ON_HOST, Mark, Span
from lightning_steptime.measure.probes.loader_starts import INNER_LOADER, settings_of
from lightning_steptime.record.buckets import LOADER

_DATA = Span("data")
_START = Span("loader_start")
# In a hand-written loop, all validation loaders are recorded as loader 0.
_VALIDATION_DATA = Span("data", f"{LOADER}0/data", is_validations=True)
_VALIDATION_START = Span("loader_start", f"{LOADER}0/loader_start", is_validations=True)
_STARTS_IN_A_ROW = 2  # once this many passes in a row were dropped after one step, further passes count as inner


@dataclass
class _Pass:
    """One pass over a loader. It keeps neither the loader nor its iterator alive."""

    loader: "weakref.ref[Any] | None"  # None if the start of the pass was not seen
    first_step: int  # the number of finished steps when it began
    is_validation: bool = False
    is_inner: bool = False
    batches: int = 0  # its fetches so far, without the one that found it exhausted
    is_exhausted: bool = False
    iterator: "weakref.ref[Any] | None" = None
    dataset_id: int | None = None
    main_batches_at_start: int = 0
    """The main pass's count of batches when this pass began."""

    @property
    def is_open(self) -> bool:
        """Whether more batches may come. A loop that leaves by ``break`` drops the iterator, which closes the pass."""
        return not self.is_exhausted and self.iterator is not None and self.iterator() is not None

    def is_of(self, loader: Any) -> bool:
        return self.loader is not None and self.loader() is loader


class Loaders:
    """An observer of all loaders, which times them and tells the ``StepFinder`` of those that are for training.

    ``hooks.py`` calls ``before_start``, ``before_fetch`` and ``before_shutdown`` ahead of a loader's ``__iter__``, its
    iterator's ``__next__`` and the shutdown of its workers. Each may return a function to run after that call. One that
    is a ``WithResult`` is also given the call's result, or None if the call has raised.

    ``steps.phases.is_training`` means that set-up is over, which it is from the first backward pass or update on.
    It stays true during a validation. The ``StepFinder``'s ``enter_`` and ``leave_`` methods do nothing if the run is
    already in that state, and its ``end_step`` does nothing unless the open step has made an update.
    """

    def __init__(self, steps: StepFinder) -> None:
        self._steps = steps
        self._loop = steps.loop
        self._passes: weakref.WeakKeyDictionary[Any, _Pass] = weakref.WeakKeyDictionary()  # by iterator
        self._main: _Pass | None = None
        self._undecided: _Pass | None = None
        self._one_step_passes = 0  # how many main passes in a row were dropped after a single step
        self._depth = 0  # how many starts and fetches are under way; they nest if a data set reads another loader
        steps.on_first_batch = self._classify

    def before_start(self, loader: Any) -> AfterCall:
        current = self._begin_pass(loader)
        span = _VALIDATION_START if current.is_validation else _START
        if current.is_inner:
            span = INNER_LOADER
            self._steps.loader_starts.count()  # notes the user's line, for the report on loaders started in a step
        self._enter(span)
        return WithResult(self._after_start, current, span)

    def _begin_pass(self, loader: Any) -> _Pass:
        """Decide what a new pass is for, as far as that can be told before its first batch is used."""
        steps = self._steps
        main = self._main
        current = _Pass(weakref.ref(loader) if loader is not None else None, self._loop.steps)
        is_main_loader = main is not None and main.is_of(loader)
        current.dataset_id = None if loader is None else id(loader.dataset)
        current.main_batches_at_start = main.batches if main else 0
        if self._depth:  # a data set has started this loader, within another loader's start or fetch
            current.is_inner = True
        elif self._is_validation(current):
            self._begin_validation(current)
        elif main and main.is_open and not is_main_loader:
            # A second loader, opened while the main pass goes on. If the main pass has given no batch yet, the two are
            # read together, as by `zip`, and this pass is neither main nor inner.
            current.is_inner = main.batches > 0
            # Outside a forward pass, it may yet turn out to be a validation in the middle of the epoch.
            if current.is_inner and steps.phases.is_training and not steps.phases.is_in_forward:
                self._await_first_batch(current)
        else:
            self._begin_training_pass(current)
        return current

    def _is_validation(self, current: _Pass) -> bool:
        """Tell whether a pass is plainly a validation at its start: gradients are off, or the model is in eval mode."""
        if not torch.is_grad_enabled():
            # Before any model call or update, a pass without gradients only prepares the data, as to find its mean.
            return self._loop.models.are_known or self._steps.phases.is_training
        # Many loops return to train mode only inside the epoch, so a new epoch may start in eval mode too.
        # Eval mode therefore counts only for a pass over another data set than the training's.
        reads_other_data = self._main is not None and self._main.dataset_id != current.dataset_id
        return reads_other_data and self._steps.phases.is_training and self._loop.models.are_in_eval_mode()

    def _begin_validation(self, current: _Pass) -> None:
        current.is_validation = True
        current.is_inner = False
        self._steps.enter_validation()
        self._steps.phases.leave_forward()
        self._steps.reads_validation_loader = True  # the validation then goes on even where gradients are enabled
        loader = current.loader and current.loader()
        self._loop.note_validation_loader(loader)
        self._steps.loader_starts.validation_loader = settings_of(loader)

    def _begin_training_pass(self, current: _Pass) -> None:
        """Handle a pass that replaces the main one: the first, a restart within each step, or perhaps a new epoch."""
        steps = self._steps
        main = self._main
        steps.leave_validation()
        steps.phases.leave_forward()
        # After a whole epoch, a long time since the last update is work between epochs, and no part of the last step.
        steps.end_step(is_followed_by_other_work=main is None or main.is_exhausted)
        current.first_step = self._loop.steps  # read again, since a step may just have ended

        # A loop with `next(iter(loader))` in each step drops every pass after one step. Once that has happened a few
        # times in a row, the passes are no longer taken for epochs. Nor is a further pass within such a step.
        was_dropped_at_once = main is not None and not main.is_exhausted and self._loop.steps == main.first_step + 1
        self._one_step_passes = self._one_step_passes + 1 if was_dropped_at_once else 0
        follows_inner_in_same_step = main is not None and main.is_inner and self._loop.steps == main.first_step
        current.is_inner = self._one_step_passes >= _STARTS_IN_A_ROW or follows_inner_in_same_step

        if not steps.phases.is_training:
            # Nothing has been trained yet, so any earlier pass was a part of set-up. Training may begin with this one.
            self._make_main(current)
            steps.may_begin_training(discard_earlier=True)
            steps.run.forget_batches()  # the run's checks of its first batches start anew
        elif current.is_inner:
            self._main = current  # it gives the step's batch, but begins no epoch
        else:
            self._await_first_batch(current)

    def _await_first_batch(self, current: _Pass) -> None:
        """Leave the pass undecided, and mark this moment, to which the epoch's end or the validation is later dated."""
        self._undecided = current
        self._steps.awaits_first_batch = True
        self._steps.phases.before_loader_start()

    def _classify(self, is_for_training: bool) -> None:
        """Make the undecided pass a validation, or else the main pass of a new epoch unless it is an inner pass."""
        current = self._undecided
        self._undecided = None
        if current is None:
            return
        if not is_for_training:
            current.is_validation = True
            current.is_inner = False
            self._steps.reads_validation_loader = True
            self._steps.forget_batches()
        elif not current.is_inner:
            self._main = current
            self._loop.begin_epoch(current.loader and current.loader())
            self._steps.phases.end_epoch()  # the previous epoch, back at this pass's start
            self._steps.run.after_epoch()

    def _make_main(self, current: _Pass) -> None:
        """Make this the main pass without beginning an epoch, and drop the batches that were fetched but not used."""
        self._main = current
        self._steps.forget_batches()
        self._loop.note_training_loader(current.loader and current.loader())

    def _after_start(self, current: _Pass, span: Span, iterator: Any) -> None:
        if iterator is not None:
            current.iterator = weakref.ref(iterator)
            self._passes[iterator] = current
        self._leave(span)

    def before_fetch(self, iterator: Any) -> AfterCall:
        current = self._passes.get(iterator)
        if current is None:  # it was started before the timer, or by a subclass with an `__iter__` of its own
            current = self._passes[iterator] = self._begin_pass(None)
            current.iterator = weakref.ref(iterator)
        steps = self._steps
        if self._depth:
            span = INNER_LOADER
        elif current.is_validation or (steps.phases.is_validating and not torch.is_grad_enabled()):
            # In the second case a validation reads an iterator that was not opened for it.
            span = self._before_validation_fetch(current)
        else:
            span = self._before_training_fetch(current)
        self._enter(span)
        return WithResult(self._after_fetch, current, span)

    def _before_validation_fetch(self, current: _Pass) -> Span:
        """Return the span that the fetch is charged to. The first fetch of a pass counts as the loader's start."""
        self._steps.enter_validation()
        self._steps.phases.leave_forward()
        self._steps.reads_validation_loader = current.is_validation
        self._steps.run.save_if_due()  # the record is usually saved between steps, and a validation may be long
        if current.batches:
            self._steps.timeline.mark(COUNT, f"{_VALIDATION_DATA.detail}_fetches")
        return _VALIDATION_DATA if current.batches else _VALIDATION_START

    def _before_training_fetch(self, current: _Pass) -> Span:
        """Correct which pass is the main one if this fetch shows that, and return the span that it is charged to."""
        steps = self._steps
        main = self._main
        if current is not self._undecided and main is not None and not main.is_open and current.batches:
            self._main = current  # the main pass is over, and this one is still being read
        elif main and self._is_trained_on_instead(current, main):
            current.is_inner = False
            self._make_main(current)
        # An undecided pass that is not inner is treated as the next epoch's main pass until it is classified.
        if current is self._main or (current is self._undecided and not current.is_inner):
            steps.before_training_fetch()  # ends the previous step, if that has made its update
            steps.may_begin_training()  # during set-up: the first step may begin with this fetch
        if current.is_inner:
            return INNER_LOADER
        return _DATA if current.batches else _START

    def _is_trained_on_instead(self, current: _Pass, main: _Pass) -> bool:
        """Tell whether this pass gives the training batches, and the main one was only opened to look at a sample.

        That shows at this pass's second fetch: there has been an update, and the main pass has given no batch since.
        """
        is_beside_main = current is not main and current is not self._undecided
        has_updated_since = self._steps.has_update or self._loop.steps > current.first_step
        is_main_idle = main.batches == current.main_batches_at_start
        return is_beside_main and current.batches == 1 and has_updated_since and is_main_idle

    def _after_fetch(self, current: _Pass, span: Span, batch: Any) -> None:
        steps = self._steps
        is_main = current is self._main or (current is self._undecided and not current.is_inner)
        # This runs in a `finally` clause around the fetch, so the fetch's exception is still the current one.
        current.is_exhausted = batch is None and isinstance(sys.exc_info()[1], StopIteration)
        self._leave(span)
        if is_main and not self._depth:
            # By these two, the watch for hangs tells whether the loop is within an epoch.
            self._loop.is_between_epochs = current.is_exhausted
            self._loop.training_iterator = current.iterator
        if not current.is_exhausted:
            current.batches += 1
            # A fetch that failed gives no batch, and nor does a collate function that drops a bad one.
            if is_main and batch is not None and span not in (_VALIDATION_DATA, _VALIDATION_START):
                steps.add_batch(batch)
        elif current.is_validation:
            # With gradients off, the validation lasts until its `no_grad` block ends. Otherwise it ends here.
            steps.reads_validation_loader = False
            if torch.is_grad_enabled():
                steps.leave_validation()

    def before_shutdown(self, iterator: Any) -> AfterCall:
        """Charge the stopping of an inner pass's workers to that pass, since it is a part of the restart's cost."""
        current = self._passes.get(iterator)
        if current is None or not current.is_inner:
            return None
        self._steps.timeline.mark(Mark(ENTER, INNER_LOADER))
        return partial(self._steps.timeline.mark, Mark(LEAVE, INNER_LOADER))

    def _enter(self, span: Span) -> None:
        self._depth += 1
        self._steps.module_hook.remove()  # a data set's transforms may be modules, and do not begin a forward pass
        # A forward pass may have queued kernels, whose end needs a GPU event. Elsewhere the host's time is cheaper.
        self._steps.timeline.mark(Mark(ENTER, span) if self._steps.phases.is_in_forward else Mark(ENTER, span, ON_HOST))

    def _leave(self, span: Span) -> None:
        self._depth -= 1
        self._steps.timeline.mark(Mark(LEAVE, span))
        if not self._depth:
            self._steps.after_phase()  # watches again for the module call that begins a forward pass
