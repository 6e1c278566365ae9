"""Walks the graph of a backward pass, and lets a tracer follow the pass node by node.

Each node's time is charged to the user's line and the submodule that created the node in the forward pass.
Autograd numbers nodes as it creates them. ``tracer.origins`` gives, by such a number, the origin (the line and the
submodule's id) of the nodes from that one on.
"""

import math
import sys
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from functools import partial
from itertools import islice, pairwise
from operator import itemgetter
from threading import get_ident
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction

from lightning_steptime.base import internals
from lightning_steptime.measure.tracing.frames import CodeLine, UserCode
from lightning_steptime.measure.tracing.tracer import Node, Tracer
from lightning_steptime.record.lines import Line
from lightning_steptime.record.schema import Operations
from lightning_steptime.record.stacks import Stack

_NS_PER_NODE = 8_000  # the cost of finding a node, and of adding and removing its hook
_NS_PER_HOOK = 30_000  # the cost of running a hook, with the sample that it takes
_NODES_OF_A_LOOP = 100  # this many nodes from one line in one submodule count as a long Python loop
_HOOKS_IN_LOOPS = 200  # about this many nodes of all such loops are hooked, at most
_GOLDEN_RATIO = 0.6180339887498949  # sampling by its multiples aliases with no period of a loop
_RUNS_OF_A_LOOP = 8  # a line is in a loop if it runs this often for each batch
_LOOPED_LINES = 8  # how many lines are considered for having the most nodes, and how many for the most runs
_LARGE_TABLE = 500_000  # values in an embedding table
_OPAQUE_NODES = {"CompiledFunction": "compiled", "CheckpointFunction": "checkpointed", "Graphed": "graphed"}


def nodes_of(loss: Any) -> Iterator[Any]:
    """Yield each node that a backward pass from this tensor reaches."""
    root = loss.grad_fn if isinstance(loss, torch.Tensor) else None
    frontier = [] if root is None else [root]
    seen = set(frontier)
    while frontier:
        node = frontier.pop()
        yield node
        for following, _ in node.next_functions:
            if following is not None and following not in seen:
                seen.add(following)
                frontier.append(following)


class BackwardPass:
    """The nodes of one backward pass, each with the line and the submodule that made it, in the order of the pass.

    Create it and call ``hook`` just before the pass. Half of ``budget_ns`` is for walking the graph, and half for the
    hooks. If the graph is too large for that, or compiled autograd is on, ``is_visible`` is False and it has no nodes.
    """

    def __init__(self, loss: Any, tracer: Tracer, user_code: UserCode, budget_ns: float) -> None:
        self._tracer = tracer
        self._user_code = user_code
        self._most_hooks = budget_ns / 2 / _NS_PER_HOOK
        most_nodes = max(0, int(budget_ns / 2 / _NS_PER_NODE))
        nodes = list(islice(nodes_of(loss), most_nodes + 1))
        self.is_visible = len(nodes) <= most_nodes and not internals.USES_COMPILED_AUTOGRAD.get()
        numbered = [(internals.NODE_NUMBER.of(node)(), node) for node in nodes] if self.is_visible else []
        # Leave out the parameters' AccumulateGrad nodes, which may outlive the step. They have the highest number.
        numbered = [(number, node) for number, node in numbered if number < sys.maxsize]
        numbered.sort(key=itemgetter(0), reverse=True)
        self._origins = sorted(tracer.origins.items())
        self._stack_origins = sorted(tracer.stack_origins.items(), key=itemgetter(0))
        self._nodes = [(node, self._origin(number)) for number, node in numbered]

    def _origin(self, number: int) -> tuple[CodeLine | None, int]:
        position = bisect_right(self._origins, number, key=itemgetter(0))
        if not position:  # the node is older than the trace
            return None, 0
        _, origin = self._origins[position - 1]
        return origin

    def _stack(self, node: Any) -> Stack:
        position = bisect_right(self._stack_origins, internals.NODE_NUMBER.of(node)(), key=itemgetter(0))
        if not position:
            return ()
        _, call_tree = self._stack_origins[position - 1]
        return call_tree.stack

    def unseen(self) -> set[str]:
        """Return the kinds of code in this pass, such as "compiled", that run as one node and so hide their lines."""
        names = {node.name() for node, _ in self._nodes}
        return {what for start, what in _OPAQUE_NODES.items() if any(name.startswith(start) for name in names)}

    def dense_gradients(self) -> dict[str, list[int]]:
        """Find the large embedding tables that get a dense gradient although only lookups use them.

        Return, by the line of the lookup, ``[rows in the table, rows looked up]``. Where one line looks up several
        tables, the largest takes most of the time, so only that table counts.
        """
        if torch.__version__ < "2.5":  # its nodes do not tell the shape of their gradient
            return {}
        lookups = []
        for node, (line, _) in self._nodes:
            if node.name() == "EmbeddingBackward0" and not internals.IS_SPARSE_LOOKUP.of(node):
                table, _ = node.next_functions[0]  # if the weight is a parameter, this node has it as `variable`
                if hasattr(table, "variable") and table.variable.numel() >= _LARGE_TABLE:
                    lookups.append((self._user_code.place_of(line), node, table))
        lookups.sort(key=lambda lookup: lookup[2].variable.numel())  # by size, so that a line's largest comes last
        largest = {place: (node, table) for place, node, table in lookups}
        return {
            place: [len(table.variable), self._rows_used(node)]
            for place, (node, table) in largest.items()
            if self._has_only_lookups(table)
        }

    def _has_only_lookups(self, table: Any) -> bool:
        """Tell whether only lookups use the table. One that is tied to an output layer gets a dense gradient anyway."""
        users = (node for node, _ in self._nodes if any(each is table for each, _ in node.next_functions))
        return all(node.name() == "EmbeddingBackward0" for node in users)

    @staticmethod
    def _rows_used(node: Any) -> int:
        return math.prod(internals.NODE_INPUTS.of(node)[0].shape[:-1])

    def hook(self) -> None:
        """Have nodes tell the tracer that they begin. An unhooked node's time goes to the last hooked one before it."""
        tracer = self._tracer
        training_thread = get_ident()
        queue_after_backward = internals.QUEUE_AFTER_BACKWARD.get()
        has_begun = False

        def before_node(node: Node, gradients: object) -> None:
            nonlocal has_begun
            if not has_begun:
                has_begun = True
                queue_after_backward(after_last_node)
            if get_ident() != training_thread:  # on a GPU the pass runs in a thread of autograd's
                tracer.start()
            tracer.enter_node(node)

        def after_last_node() -> None:
            tracer.start()  # in case this thread is not traced yet
            tracer.enter_node(None)
            if get_ident() != training_thread:
                tracer.leave_thread()

        for node, (line, module) in self._nodes_to_hook():
            named = Line(self._user_code.place_of(line), node.name(), is_tensor_work=True)
            path = tracer.module_paths.get(module, "")
            described = Node(named, path, self._stack(node), is_in_python=isinstance(node, BackwardCFunction))
            tracer.node_hooks.callback(node.register_prehook(partial(before_node, described)).remove)

    def _nodes_to_hook(self) -> Iterator[tuple[Any, tuple[CodeLine | None, int]]]:
        """Yield all nodes outside long loops, and of each stretch inside, the first and an evenly spread share."""
        counts = Counter(origin for _, origin in self._nodes)
        looped = sum(count for count in counts.values() if count >= _NODES_OF_A_LOOP)
        share = min(_HOOKS_IN_LOOPS, self._most_hooks / 2) / max(1, looped)
        was_in_loop = False
        for index, (node, origin) in enumerate(self._nodes):
            is_in_loop = counts[origin] >= _NODES_OF_A_LOOP
            if not (is_in_loop and was_in_loop) or index * _GOLDEN_RATIO % 1 < share:
                yield node, origin
            was_in_loop = is_in_loop


def looped_lines(tracer: Tracer, user_code: UserCode, batches: float) -> dict[str, Operations]:
    """Return the user's lines that ran in a loop, with the autograd nodes that they made.

    A line that runs once for each layer of a stack, or for each of a step's ``batches``, is in no such loop.
    """
    in_loops = {line for (line, _), count in tracer.runs.items() if count >= _RUNS_OF_A_LOOP * batches}
    runs: Counter[CodeLine | None] = Counter(tracer.runs_by_line())
    nodes: Counter[CodeLine | None] = Counter()
    for (number, (line, _)), (following, _) in pairwise(sorted(tracer.origins.items())):
        nodes[line] += following - number
    most = [line for line, _ in nodes.most_common(_LOOPED_LINES) + runs.most_common(_LOOPED_LINES)]
    looped: dict[str, Operations] = {}
    for line in filter(None, most):
        if line in in_loops:
            looped[user_code.place_of(line)] = {"runs": runs[line], "nodes": nodes[line]}
    return looped
