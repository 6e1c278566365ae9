"""Charges the time in given functions, such as collectives, to a bucket (a phase of the step, such as ``comm``).

An observer runs before each call. It marks the start of a span (a kind of work) on the timeline, and returns the
function that marks its end. A probe makes one kind of measurement, and its ``patches`` are undone when the run ends.
"""

from collections.abc import Callable, Iterable
from functools import partial
from threading import get_native_id
from types import ModuleType
from typing import Any

import torch.distributed

from lightning_steptime.base import internals
from lightning_steptime.base.patches import AfterCall, Observer, Patches, observed
from lightning_steptime.measure.clock.marks import ANYWHERE, ENTER, LEAVE, ON_HOST, Mark, Span
from lightning_steptime.measure.clock.timeline import Timeline
from lightning_steptime.measure.collectives import BUFFER_BROADCAST, collective_methods
from lightning_steptime.measure.probe import Probe, RunContext

Target = tuple[object, str]
"""An object, a class or a module, and the name of its function."""


def span_observer(timeline: Timeline, span: Span, queues_work: bool = True) -> Observer:
    """Return an observer that counts the training thread's calls as the span.

    Pass ``queues_work=False`` for functions that never use the device.
    """
    enter_in_step = Mark(ENTER, span)
    # On a GPU a mark records a CUDA event. One that is ON_HOST saves that, and reads only the host's clock.
    enter_from_loop = enter_in_step if queues_work else Mark(ENTER, span, ON_HOST)
    leave = partial(timeline.mark, Mark(LEAVE, span, ANYWHERE if queues_work else ON_HOST))

    def enter(*args: Any, **kwargs: Any) -> AfterCall:
        if get_native_id() != timeline.thread and not timeline.is_in_our_backward():
            return None
        timeline.mark(enter_in_step if timeline.in_step else enter_from_loop)
        return leave

    return enter


def _observe(patches: Patches, target: Target, observer: Observer) -> None:
    owner, name = target
    if isinstance(owner, ModuleType | type):
        patches.observe(owner, name, observer)
    else:
        patches.wrap(owner, name, partial(observed, observer=observer))


class TimedCalls(Probe):
    """Counts the calls to some functions as one bucket. ``queues_work`` says whether they may use the device."""

    def __init__(
        self, run: RunContext, bucket: str, targets: Callable[[], Iterable[Target]], queues_work: bool = True
    ) -> None:
        super().__init__(run)
        self.name = f"the `{bucket}` bucket"
        self._targets = targets
        self._observer = span_observer(run.timeline, Span(bucket), queues_work)

    def on_setup(self) -> None:
        for target in self._targets():
            _observe(self.patches, target, self._observer)


class Communication(Probe):
    """Counts the waits in collectives as `comm`, and notes which one this rank entered last, to explain a hang.

    A sharded model is left out. It waits all through the step, in places that cannot be seen.
    """

    name = "the `comm` bucket"

    def on_start(self) -> None:
        if not self.loop.is_data_parallel():
            return
        self._enter = span_observer(self.timeline, Span("comm"))
        if ddp := self.loop.ddp():
            _observe(self.patches, (ddp, internals.DDP_PRE_FORWARD.name), self._before_buffer_broadcast)
        # `torch.compile` knows `torch.distributed.all_reduce` and its like by identity, so they must stay as they are.
        # Each calls a method of its process group, and gloo then blocks in `Work.wait`.
        for method, collective in collective_methods().items():
            self.patches.observe(torch.distributed.ProcessGroup, method, partial(self._before_collective, collective))
        self.patches.observe(torch.distributed.Work, "wait", self._enter)

    def _before_collective(self, collective: str, /, *args: Any, **kwargs: Any) -> AfterCall:
        self.run.collectives.last = collective
        return self._enter()

    def _before_buffer_broadcast(self, *args: Any, **kwargs: Any) -> AfterCall:
        collectives = self.run.collectives
        earlier = collectives.last
        collectives.last = BUFFER_BROADCAST
        leave = self._enter()

        def after() -> None:
            collectives.last = earlier  # DDP may have had no buffers to broadcast
            if leave:
                leave()

        return after


def torch_calls(run: RunContext) -> list[Probe]:
    """Return the probes for the functions of torch's that have a bucket in any loop."""
    probes: list[Probe] = [Communication(run)]
    if run.loop.is_manual and run.loop.stage == "fit":
        clipping = [(torch.nn.utils, "clip_grad_norm_"), (torch.nn.utils, "clip_grad_value_")]
        probes.append(TimedCalls(run, "optimizer", lambda: clipping))
    return probes
