"""Read-only samples of what may explain a drift. They are taken ever more rarely: about 35 times in a million steps."""

import mmap
import os
from contextlib import suppress
from itertools import islice
from threading import get_ident
from typing import Any

import torch

from lightning_steptime.faults import Guard
from lightning_steptime.trainer.namespaces import Trainer
from lightning_steptime.trainer.patches import Function, Patches, untraced

PART = "the search for causes of drift"

_MAX_GRAPH_NODES = 50_000
_MAX_TENSORS = 64
_VALUES_PER_TENSOR = 2048


class Vitals:
    def __init__(self, trainer: Trainer, patches: Patches, guard: Guard) -> None:
        self._trainer, self._guard = trainer, guard
        self._graph_watch = patches.enter_context(Patches())
        self.samples: list[dict[str, float]] = []
        self.next_sample = 2

    def sample(self, steps: int) -> None:
        """Samples now, and sizes the graph of the next backward pass."""
        module = self._trainer.lightning_module
        sample = {
            "steps": steps,
            "hooks": _hooks(module),
            "trainable": sum(parameter.requires_grad for parameter in module.parameters()),
            "subnormal": _subnormal_share(self._trainer.optimizers),
            **memory(self._trainer.strategy.root_device),
        }
        self.samples.append(sample)
        self.next_sample = steps + max(2, steps // 2)

        thread = get_ident()

        def sizing(original: Function) -> Function:
            def backward(tensors: Any, *args: Any, **kwargs: Any) -> Any:
                if get_ident() != thread:
                    return original(tensors, *args, **kwargs)
                self._graph_watch.close()
                if nodes := self._guard.run(PART, _graph_nodes, tensors):
                    sample["graph_nodes"] = nodes
                return original(tensors, *args, **kwargs)

            return untraced(backward)

        self._graph_watch.close()
        self._graph_watch.wrap(torch.autograd, "backward", sizing)


def memory(device: torch.device) -> dict[str, float]:
    """Megabytes in use, where that can be read cheaply."""
    used = {}
    with suppress(OSError):
        descriptor = os.open("/proc/self/statm", os.O_RDONLY)  # at half the price of `open`
        try:
            used["host_memory_mb"] = int(os.read(descriptor, 256).split()[1]) * mmap.PAGESIZE / 1e6
        finally:
            os.close(descriptor)
    if device.type == "cuda":
        used["device_memory_mb"] = torch.cuda.memory_allocated(device) / 1e6
    return used


def _graph_nodes(loss: Any) -> int:
    frontier = [loss.grad_fn] if getattr(loss, "grad_fn", None) else []
    seen = set(frontier)
    while frontier and len(seen) < _MAX_GRAPH_NODES:
        for node, _ in frontier.pop().next_functions:
            if node is not None and node not in seen:
                seen.add(node)
                frontier.append(node)
    return len(seen)


def _hooks(module: torch.nn.Module) -> int:
    kinds = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
    on_modules = sum(len(getattr(part, kind, ())) for part in module.modules() for kind in kinds)
    return on_modules + sum(len(parameter._backward_hooks or ()) for parameter in module.parameters())


def _subnormal_share(optimizers: list[Any]) -> float:
    """Of the optimizers' state on the CPU. A GPU takes subnormals at full speed, and reading it would wait."""
    tensors = [
        value
        for optimizer in optimizers
        for state in getattr(optimizer, "state", {}).values()
        if isinstance(state, dict)
        for value in state.values()
        if type(value) is torch.Tensor and value.is_cpu and value.is_floating_point() and value.layout == torch.strided
        if value.numel() > 1 and value.is_contiguous()
    ]
    subnormal = total = 0.0
    for tensor in islice(sorted(tensors, key=torch.numel, reverse=True), _MAX_TENSORS):
        # An odd stride does not fall in with the rows of a matrix.
        values = tensor.detach().view(-1)[:: tensor.numel() // _VALUES_PER_TENSOR | 1].abs()
        share = ((values > 0) & (values < torch.finfo(tensor.dtype).tiny)).sum().item() / len(values)
        subnormal, total = subnormal + share * tensor.numel(), total + tensor.numel()
    return subnormal / total if total else 0.0
