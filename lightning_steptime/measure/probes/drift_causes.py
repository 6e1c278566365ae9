"""Samples what may explain a drift (a step time that changes over the run), without changing the model.

The samples are taken at growing intervals: about 20 in a million steps. This is a probe: the run calls its ``on_*``
methods, calls ``after_due_step`` once the count of steps reaches ``due_steps``, and saves what ``facts`` returns.
"""

from collections.abc import Sequence
from itertools import islice
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from lightning_steptime.base import internals
from lightning_steptime.measure.clock.marks import OUR_WORK
from lightning_steptime.measure.probe import Probe
from lightning_steptime.measure.tracing.autograd_graph import nodes_of
from lightning_steptime.record.buckets import Row
from lightning_steptime.record.schema import DriftFacts

# A sample is taken between two steps, so its work is limited.
_MAX_GRAPH_NODES = 50_000
_MAX_TENSORS = 16
_VALUES_PER_TENSOR = 2048
# The trainable parameters are counted more often, since an unfreezing explains only a rise that came with it.
_COUNT_AFTER_SHARE = 0.1  # of the steps so far
_COUNT_AFTER_STEPS = 4


class DriftCauses(Probe):
    """Samples four things that slow a run as they grow.

    They are the model's hooks, its trainable parameters, its autograd graph, and subnormal floats in the optimizer's
    state. A sample is taken whenever the steps have doubled, or the number of trainable parameters has changed.
    """

    name = "the search for causes of drift"

    def on_setup(self) -> None:
        self._samples: list[dict[str, float]] = []
        self._counted_at = 0
        self._next_sample = 0
        self.due_steps = 2

    def after_due_step(self, steps: int, row: Row) -> None:
        if steps >= self._next_sample or len(_trainable(self.loop.model())) != self._samples[-1]["trainable"]:
            self._sample(steps)
        self._counted_at = steps
        self.due_steps = min(self._next_sample, steps + max(_COUNT_AFTER_STEPS, int(_COUNT_AFTER_SHARE * steps)))

    def on_trace_request(self) -> None:
        """Take a sample at once, since the diagnosis has found a new problem."""
        self._next_sample = 0
        self.due_steps = 0

    def on_end(self) -> None:
        if self._samples:
            self._sample(self.run.counter.steps_done())

    def facts(self) -> DriftFacts:
        return {"vitals": [dict(sample) for sample in self._samples]}

    def _sample(self, steps: int) -> None:
        """Take a sample now, and size the graph of the next backward pass. The timeline calls a listener once."""
        module = self.loop.model()
        trainable = _trainable(module)
        sample = {
            "steps": steps,
            "hooks": _hooks(module),
            "trainable": len(trainable),
            "trainable_values": sum(parameter.numel() for parameter in trainable if not is_lazy(parameter)),
            "unchanged_until": self._counted_at,  # the last step at which `trainable` still had its earlier count
            "subnormal": _subnormal_share(self.loop.optimizers()),
        }
        self._samples.append(sample)
        self._next_sample = 2 * steps

        if self.loop.stage == "fit" and self._size_graph not in self.timeline.loss_listeners:
            self.timeline.loss_listeners.append(self._size_graph)

    def _size_graph(self, loss: Any) -> None:
        count_nodes = self.timeline.spanned(OUR_WORK, _graph_nodes)  # its time counts as our own cost
        if nodes := self.guarded(count_nodes, loss):
            self._samples[-1]["graph_nodes"] = nodes


def _trainable(module: torch.nn.Module) -> list[torch.nn.Parameter]:
    return [parameter for parameter in module.parameters() if parameter.requires_grad]


def _graph_nodes(loss: Any) -> int:
    return sum(1 for _ in islice(nodes_of(loss), _MAX_GRAPH_NODES))


def _hooks(module: torch.nn.Module) -> int:
    on_modules = sum(len(hooks.of(part)) for part in module.modules() for hooks in internals.MODULE_HOOKS)
    return on_modules + sum(len(internals.TENSOR_HOOKS.of(parameter) or ()) for parameter in module.parameters())


def _subnormal_share(optimizers: Sequence[Any]) -> float:
    """Estimate the share of subnormal floats in the optimizers' state on the CPU. They do not slow a GPU."""
    tensors = [
        value
        for optimizer in optimizers
        for state in getattr(optimizer, "state", {}).values()
        if isinstance(state, dict)
        for value in state.values()
        if type(value) is torch.Tensor and value.is_cpu and value.is_floating_point() and value.layout == torch.strided
        if value.numel() > 1 and value.is_contiguous()
    ]
    subnormal = 0.0
    total = 0
    for tensor in islice(sorted(tensors, key=torch.numel, reverse=True), _MAX_TENSORS):
        # An odd stride does not line up with the rows of a matrix.
        values = tensor.detach().view(-1)[:: tensor.numel() // _VALUES_PER_TENSOR | 1].abs()
        share = ((values > 0) & (values < torch.finfo(tensor.dtype).tiny)).sum().item() / len(values)
        subnormal = subnormal + share * tensor.numel()
        total = total + tensor.numel()
    return subnormal / total if total else 0.0
