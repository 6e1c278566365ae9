"""Marks for what user code asks of torch directly, where no Lightning hook fires.

These wraps are process-wide while a fit lasts. They act only in the training thread.
"""

import traceback
from collections import Counter
from functools import partial
from threading import get_ident
from types import FunctionType, MethodType
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.data import dataloader

from lightning_steptime.record.ledger import ENTER, LEAVE, Span
from lightning_steptime.record.timeline import Timeline
from lightning_steptime.trainer.patches import Function, Patches, passed_through, untraced
from lightning_steptime.trainer.probes import COMM

_BACKWARD, _OPTIMIZER, _CLOSURE = Span("backward"), Span("optimizer"), Span("forward")
_INNER_LOADER = Span("data", "inner_loader")
_COLLECTIVES = (
    *("all_reduce", "all_gather", "all_gather_into_tensor", "all_gather_object", "barrier"),
    *("broadcast", "broadcast_object_list", "gather", "gather_object", "reduce"),
)


class TorchProbes:
    def __init__(self, timeline: Timeline, patches: Patches) -> None:
        self._timeline, self._patches = timeline, patches
        self.loader_starts: Counter[str] = Counter()
        """How often each line of the user's code started a loader inside the step."""
        self.loader_started = False

    def backward(self, with_comm: bool) -> None:
        timeline = self._timeline
        queue_callback = torch.autograd.Variable._execution_engine.queue_callback if with_comm else None

        def own_work_done() -> None:
            timeline.mark((ENTER, COMM))

        def backward_began(gradient: torch.Tensor) -> None:
            # The engine runs its callbacks in order, so this one precedes DDP's wait for the all-reduce.
            queue_callback(own_work_done)  # type: ignore[misc]

        def timing(original: Function) -> Function:
            timed = timeline.spanned(_BACKWARD, original)
            running = False  # reentrant activation checkpointing calls backward within backward

            def backward(tensors: Any, *args: Any, **kwargs: Any) -> Any:
                nonlocal running
                if running or get_ident() != timeline.thread:
                    return original(tensors, *args, **kwargs)
                hookable = with_comm and isinstance(tensors, torch.Tensor) and tensors.requires_grad
                hook = tensors.register_hook(backward_began) if hookable else None
                running = True
                try:
                    return timed(tensors, *args, **kwargs)
                finally:
                    running = False
                    if hook:
                        hook.remove()

            return untraced(backward)

        self._patches.wrap(torch.autograd, "backward", timing)

    def manual_optimizers(self, strategy: object) -> None:
        timeline = self._timeline
        wrapped = False  # while a step goes through the strategy, torch's hooks have nothing to add

        @untraced
        def mark(what: int, span: Span) -> None:
            if get_ident() == timeline.thread:
                timeline.mark((what, span))

        @passed_through
        def run_closure(closure: Function, *args: Any, **kwargs: Any) -> Any:
            mark(ENTER, _CLOSURE)
            try:
                return closure(*args, **kwargs)
            finally:
                mark(LEAVE, _CLOSURE)

        @untraced
        def as_forward(closure: Any) -> Any:
            if not callable(closure) or getattr(closure, "__name__", "") == "do_nothing_closure":
                return closure
            return partial(run_closure, closure)

        def through_strategy(original: Function) -> Function:
            @passed_through
            def optimizer_step(optimizer: Any, closure: Any, *args: Any, **kwargs: Any) -> Any:
                nonlocal wrapped
                wrapped = True
                mark(ENTER, _OPTIMIZER)
                try:
                    return original(optimizer, as_forward(closure), *args, **kwargs)
                finally:
                    mark(LEAVE, _OPTIMIZER)
                    wrapped = False

            return optimizer_step

        @untraced
        def before(optimizer: Any, args: Any, kwargs: Any) -> Any:
            if wrapped:
                return None
            mark(ENTER, _OPTIMIZER)
            if "closure" in kwargs:
                return args, {**kwargs, "closure": as_forward(kwargs["closure"])}
            if len(args) > 1 and isinstance(args[1], FunctionType | MethodType | partial):
                return (args[0], as_forward(args[1]), *args[2:]), kwargs
            return None

        @untraced
        def after(optimizer: Any, args: Any, kwargs: Any) -> None:
            if not wrapped:
                mark(LEAVE, _OPTIMIZER)

        self._patches.wrap(strategy, "optimizer_step", through_strategy)
        self._patches.callback(register_optimizer_step_pre_hook(before).remove)
        self._patches.callback(register_optimizer_step_post_hook(after).remove)

    def manual_clipping(self) -> None:
        self._span_functions(torch.nn.utils, ("clip_grad_norm_", "clip_grad_value_"), _OPTIMIZER)

    def collectives(self) -> None:
        """Lightning's, torchmetrics' and the user's alike. DDP's own are made in C++, and are not among them."""
        self._span_functions(torch.distributed, _COLLECTIVES, COMM)

    def _span_functions(self, module: object, names: tuple[str, ...], span: Span) -> None:
        for name in names:
            self._patches.wrap_function(module, name, self._timeline.spanned(span, getattr(module, name)))

    def inner_loaders(self) -> None:
        timeline = self._timeline

        def timing(original: Function, starts: bool = False) -> Function:
            timed = timeline.spanned(_INNER_LOADER, original)

            @untraced
            def in_step(*args: Any) -> Any:
                if starts and get_ident() == timeline.thread:
                    self._count_start()
                return timed(*args)

            return lambda *args: in_step(*args) if timeline.in_training_step else original(*args)

        for kind in _with_subclasses(dataloader.DataLoader):
            if "__iter__" in vars(kind):
                self._patches.wrap(kind, "__iter__", partial(timing, starts=True))
        self._patches.wrap(dataloader._BaseDataLoaderIter, "__next__", timing)
        self._patches.wrap(dataloader._MultiProcessingDataLoaderIter, "_shutdown_workers", timing)

    def _count_start(self) -> None:
        for frame, line in traceback.walk_stack(None):
            package = str(frame.f_globals.get("__name__")).partition(".")[0]
            if package in ("pytorch_lightning", "lightning"):
                return  # Lightning's own, as when it cycles the shorter of two loaders
            if frame.f_code.co_name == "__iter__" and isinstance(frame.f_locals.get("self"), dataloader.DataLoader):
                return  # a subclass that calls its parent, and was counted itself
            if package not in ("torch", "lightning_steptime", "tqdm"):
                self.loader_starts[f"{frame.f_code.co_filename}:{line}"] += 1
                self.loader_started = True
                return


def _with_subclasses(kind: type) -> set[type]:
    return {kind}.union(*map(_with_subclasses, kind.__subclasses__()))
