"""Times the backward passes for which no hook of Lightning's is enough: raw ones, and DDP's."""

import sys
from typing import Any

import torch

from lightning_steptime.base import internals
from lightning_steptime.base.internals import Private
from lightning_steptime.base.patches import AfterCall, never_compiled
from lightning_steptime.lightning import loops
from lightning_steptime.measure.clock.marks import ENTER, Mark, Span
from lightning_steptime.measure.clock.timeline import IN_BACKWARD
from lightning_steptime.measure.collectives import GRADIENT_EXCHANGE
from lightning_steptime.measure.probe import Probe
from lightning_steptime.measure.probes.calls import is_ddp_training, span_observer

# `torch.autograd.backward` calls it. The compiler knows that function by identity, so it must stay as it is.
RUN_BACKWARD = Private("torch.autograd", "_engine_run_backward")

_ENTER_COMM = Mark(ENTER, Span("comm"))


class Backward(Probe):
    """Times each backward pass. Under DDP, what follows this rank's own part of the pass is `comm`."""

    name = "the timing of backward passes"

    def on_start(self) -> None:
        self._queue_callback = internals.QUEUE_AFTER_BACKWARD.get() if is_ddp_training(self.run) else None
        self._calls_before: int | None = None
        if self._queue_callback or (self.run.is_manual and self.run.stage == "fit"):
            self._enter = span_observer(self.timeline, Span("backward"))
            self.patches.observe(RUN_BACKWARD.module(), RUN_BACKWARD.name, self._before_pass)

    def _before_pass(self, roots: Any = (), *args: Any, accumulate_grad: bool = False, **kwargs: Any) -> AfterCall:
        timeline = self.timeline
        # `torch.autograd.grad` accumulates nothing, and belongs to the phase that calls it.
        if not accumulate_grad or not (leave := self._enter()):
            return None
        # Reentrant activation checkpointing calls backward within backward, and DDP may wait at the end of that.
        is_outermost = not timeline.is_in_our_backward()
        root = next((root for root in roots if isinstance(root, torch.Tensor) and root.requires_grad), None)
        if is_outermost and self.run.is_manual:
            timeline.show_loss(root)
        # Compiled autograd would compile our hook into its graph. DDP's exchange is then a part of that graph too.
        sees_exchange = self._queue_callback and self.guarded(internals.USES_COMPILED_AUTOGRAD.get) is False
        if is_outermost and sees_exchange:
            self._calls_before = self._count_collectives()
        hook = root.register_hook(self._on_begun) if sees_exchange and root is not None else None
        IN_BACKWARD.append(timeline)

        def after_pass() -> None:
            leave()
            timeline.leave_backward()
            if hook:
                hook.remove()
            if is_outermost and sees_exchange and sys.exc_info()[1] is handled_error:
                self.guarded(self._note_if_skipped)

        handled_error = sys.exc_info()[1]  # another one after the pass is the pass's own
        return after_pass

    @never_compiled
    def _on_begun(self, gradient: torch.Tensor) -> None:
        # The engine runs its callbacks in order, so this one precedes DDP's wait for the all-reduce.
        if self._queue_callback:
            self._queue_callback(self._on_own_part_done)

    @never_compiled
    def _on_own_part_done(self) -> None:
        self.timeline.mark(_ENTER_COMM)
        if self._count_collectives() != self._calls_before:
            self.run.collectives.last = GRADIENT_EXCHANGE

    def _count_collectives(self) -> int | None:
        """DDP's own are made in C++, and show only in the process group's count."""
        return self.run.guard.run("the counting of collectives", self._read_count)

    def _read_count(self) -> int:
        return int(internals.COLLECTIVE_COUNT.get()(self.run.trainer.strategy.model.process_group))

    def _note_if_skipped(self) -> None:
        """A loss that reaches no parameter starts no exchange. A count of 0 is from a backend that does not count."""
        collectives = self.run.collectives
        is_due = self.run.trainer.strategy.model.require_backward_grad_sync and collectives.first_skipped is None
        if is_due and self._calls_before and self._count_collectives() == self._calls_before:
            collectives.first_skipped = loops.logging_step(self.run.trainer)
