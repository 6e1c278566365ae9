"""Times backward passes from inside torch, and tells DDP's wait for the other ranks from this rank's own work.

That wait is the bucket ``comm``. If ``loss.backward()`` takes 50 ms and this rank has its gradients after 30, then
30 ms are ``backward`` and 20 are ``comm``.

Seeing each pass also serves two smaller jobs. It notices a pass that exchanges no gradients although it should, which
leaves the other ranks hanging. And where the user's code calls ``backward`` itself, it hands the loss to the probes
that look at its graph.
"""

import sys
from typing import Any

import torch

from lightning_steptime.base import internals
from lightning_steptime.base.patches import AfterCall, never_compiled
from lightning_steptime.measure.clock.marks import ENTER, Mark, Span
from lightning_steptime.measure.collectives import GRADIENT_EXCHANGE
from lightning_steptime.measure.probe import RunContext
from lightning_steptime.measure.probes.calls import span_observer

PART = "the timing of backward passes"

_ENTER_COMM = Mark(ENTER, Span("comm"))


def first_root(roots: Any) -> torch.Tensor | None:
    """Return the loss among the roots of a backward pass."""
    return next((root for root in roots if isinstance(root, torch.Tensor) and root.requires_grad), None)


class BackwardTimer:
    """Marks each backward pass. Under DDP, what follows this rank's own part of the pass is `comm`.

    ``before_pass`` is called before each run of autograd's engine, and the function that it returns after that run.
    DDP waits for its all-reduce in a callback that the engine runs at the end of the pass. A hook on the loss queues
    ``_on_own_part_done`` ahead of that callback, and so finds the time at which the wait begins.
    """

    def __init__(self, run: RunContext) -> None:
        self._run = run
        self._timeline = run.timeline
        self._enter = span_observer(run.timeline, Span("backward"))  # gives None in a thread that is not timed
        self._queue_callback = internals.QUEUE_AFTER_BACKWARD.get() if run.loop.ddp() else None
        self._collectives_before: int | None = None

    def before_pass(self, roots: Any = (), *args: Any, accumulate_grad: bool = False, **kwargs: Any) -> AfterCall:
        """Take the arguments of torch's function that runs the engine. The caller runs the result in a ``finally``."""
        timeline = self._timeline
        # `torch.autograd.grad` accumulates nothing, and belongs to the phase that calls it.
        if not accumulate_grad or not (leave := self._enter()):
            return None
        # Reentrant activation checkpointing calls backward within backward, and DDP may wait at the end of that.
        is_outermost = not timeline.is_in_our_backward()
        loss = first_root(roots)
        if is_outermost and self._run.loop.is_manual:  # otherwise Lightning gives the loss to our callback
            timeline.notify_loss_listeners(loss)
        sees_exchange = self._can_see_exchange()
        if is_outermost and sees_exchange:
            self._collectives_before = self._count_collectives()
        hook = loss.register_hook(self._on_pass_begun) if sees_exchange and loss is not None else None
        timeline.enter_backward()  # lets autograd's own threads make marks, and shows a nested pass that it is one
        error_being_handled = sys.exc_info()[1]  # not None if backward is called inside an `except` block

        def after_pass() -> None:
            leave()
            timeline.leave_backward()
            if hook:
                hook.remove()
            has_failed = sys.exc_info()[1] is not error_being_handled
            if is_outermost and sees_exchange and not has_failed:
                self._run.guard.run(PART, self._note_if_exchange_was_skipped)

        return after_pass

    def _can_see_exchange(self) -> bool:
        """Tell whether DDP's exchange can be timed. Compiled autograd would take it and our hook into its graph."""
        if self._queue_callback is None:
            return False
        return self._run.guard.run(PART, internals.USES_COMPILED_AUTOGRAD.get) is False  # None if that failed

    @never_compiled
    def _on_pass_begun(self, gradient: torch.Tensor) -> None:
        if self._queue_callback:
            self._queue_callback(self._on_own_part_done)

    @never_compiled
    def _on_own_part_done(self) -> None:
        self._timeline.mark(_ENTER_COMM)  # it ends with the span `backward` around it
        if self._count_collectives() != self._collectives_before:
            self._run.collectives.last = GRADIENT_EXCHANGE  # a report of a hang names it

    def _count_collectives(self) -> int | None:
        """Return the process group's count of collectives. DDP's own are made in C++, and show only there."""
        return self._run.guard.run("the counting of collectives", self._read_count)

    def _read_count(self) -> int | None:
        ddp = self._run.loop.ddp()
        return int(internals.COLLECTIVE_COUNT.get()(ddp.process_group)) if ddp else None

    def _note_if_exchange_was_skipped(self) -> None:
        """Note the first step whose loss started no gradient exchange. The other ranks will wait for it forever."""
        collectives = self._run.collectives
        ddp = self._run.loop.ddp()
        was_expected = ddp is not None and ddp.require_backward_grad_sync
        is_counted = bool(self._collectives_before)  # some backends always give 0
        if not (was_expected and is_counted) or collectives.first_skipped is not None:
            return
        if self._count_collectives() == self._collectives_before:
            collectives.first_skipped = self._run.counter.logging_step()
