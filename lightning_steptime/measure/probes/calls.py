"""The calls that Lightning does not name to its profiler, and that are timed just as they are."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from threading import get_native_id
from types import ModuleType
from typing import Any

import torch.distributed
from torch.nn.parallel import DistributedDataParallel

from lightning_steptime.base import internals
from lightning_steptime.base.patches import AfterCall, Observer, observed
from lightning_steptime.lightning import loops
from lightning_steptime.lightning.namespaces import is_a
from lightning_steptime.measure.clock.marks import ANYWHERE, ENTER, LEAVE, ON_HOST, Mark, Span
from lightning_steptime.measure.clock.timeline import Timeline
from lightning_steptime.measure.collectives import BUFFER_BROADCAST, collective_methods
from lightning_steptime.measure.probe import Probe, RunContext
from lightning_steptime.record.buckets import STAGES

Target = tuple[object, str]
"""An object, a class or a module, and the name of its function."""


@dataclass(frozen=True)
class Calls:
    """A row of the table: these functions count as this bucket."""

    bucket: str
    targets: Callable[[RunContext], Iterable[Target]]
    stages: tuple[str, ...] = STAGES
    needs_model: bool = False
    """They exist only once the strategy has wrapped the model."""
    queues_work: bool = True


def is_ddp_training(run: RunContext) -> bool:
    return run.world_size > 1 and isinstance(run.trainer.strategy.model, DistributedDataParallel)


def _waits_are_seen(run: RunContext) -> bool:
    """Tell whether this is DDP. Sharded strategies wait all through the step, unseen."""
    strategy = run.trainer.strategy
    is_ddp = is_a(strategy, "DDPStrategy") and not is_a(strategy, "DeepSpeedStrategy")
    return is_ddp_training(run) or (run.world_size > 1 and run.stage != "fit" and is_ddp)


def _validation(run: RunContext) -> list[Target]:
    return [(loops.evaluation_loop(run.trainer, "fit"), internals.RUN_EVALUATION.name)]


def _checkpoints(run: RunContext) -> list[Target]:
    uploads = [(logger, "after_save_checkpoint") for logger in run.trainer.loggers]
    return [(run.trainer, "save_checkpoint"), (run.trainer.strategy, "remove_checkpoint"), *uploads]


def _logger_writes(run: RunContext) -> list[Target]:
    return [(logger, name) for logger in run.trainer.loggers for name in ("log_metrics", "save")]


def _clipping_by_hand(run: RunContext) -> list[Target]:
    return [(torch.nn.utils, "clip_grad_norm_"), (torch.nn.utils, "clip_grad_value_")] if run.is_manual else []


def _sending_of_buffers(run: RunContext) -> list[Target]:
    return [(run.trainer.strategy.model, internals.DDP_PRE_FORWARD.name)] if is_ddp_training(run) else []


def _collectives(run: RunContext) -> list[Target]:
    """Return Lightning's, torchmetrics' and the user's alike. DDP's own are made in C++.

    ``torch.compile`` knows ``torch.distributed.all_reduce`` and its like by identity, so they must stay as they are.
    Each calls a method of its process group, and gloo then blocks in ``Work.wait``.
    """
    if not _waits_are_seen(run):
        return []
    methods = [(torch.distributed.ProcessGroup, name) for name in collective_methods()]
    return [*methods, (torch.distributed.Work, "wait")]


TABLE = (
    Calls("validation", _validation, stages=("fit",)),
    Calls("checkpoint", _checkpoints),
    Calls("logging", _logger_writes, queues_work=False),
    Calls("optimizer", _clipping_by_hand, stages=("fit",), needs_model=True),
    Calls("comm", _sending_of_buffers, needs_model=True),
    Calls("comm", _collectives, needs_model=True),
)


def span_observer(timeline: Timeline, span: Span, queues_work: bool = True) -> Observer:
    """Return an observer that counts the training thread's calls as the span."""
    enter_in_step = Mark(ENTER, span)
    enter_from_loop = enter_in_step if queues_work else Mark(ENTER, span, ON_HOST)
    leave = partial(timeline.mark, Mark(LEAVE, span, ANYWHERE if queues_work else ON_HOST))

    def enter(*args: Any, **kwargs: Any) -> AfterCall:
        if get_native_id() != timeline.thread and not timeline.is_in_our_backward():
            return None
        timeline.mark(enter_in_step if timeline.in_step else enter_from_loop)
        return leave

    return enter


class TimedCalls(Probe):
    """Times the calls in one row of the table."""

    def __init__(self, run: RunContext, calls: Calls) -> None:
        super().__init__(run)
        self.name = f"the `{calls.bucket}` bucket"
        self._calls = calls

    def on_setup(self) -> None:
        if not self._calls.needs_model:
            self._wrap()

    def on_start(self) -> None:
        if self._calls.needs_model:
            self._wrap()

    def _wrap(self) -> None:
        enter = span_observer(self.timeline, Span(self._calls.bucket), self._calls.queues_work)
        for owner, name in self._calls.targets(self.run):
            observer = self._remembering(name, enter) if self._calls.bucket == "comm" else enter
            if isinstance(owner, ModuleType | type):
                self.patches.observe(owner, name, observer)
            else:
                self.patches.wrap(owner, name, partial(observed, observer=observer))

    def _remembering(self, method: str, enter: Observer) -> Observer:
        """Return an observer that also notes which collective this rank entered last."""
        collectives = self.run.collectives
        collective = collective_methods().get(method)

        def enter_collective(*args: Any, **kwargs: Any) -> AfterCall:
            collectives.last = collective or collectives.last
            return enter()

        def enter_buffer_broadcast(*args: Any, **kwargs: Any) -> AfterCall:
            before = collectives.last
            collectives.last = BUFFER_BROADCAST
            leave = enter()

            def after() -> None:
                collectives.last = before  # it may have had nothing to send
                if leave:
                    leave()

            return after

        return enter_buffer_broadcast if method == internals.DDP_PRE_FORWARD.name else enter_collective
