"""Charges the time of a backward pass to the user's lines and submodules, and finds slow patterns in its graph.

To a line tracer, the whole pass is one line: ``loss.backward()``. So each autograd node's time is charged instead to
the node's origin: the user's line and the submodule that created it in the forward pass. Autograd numbers nodes as it
creates them, and during forward the tracer notes the next number whenever the line or the submodule changes:

    tracer.origins == {100: (line 12, encoder), 103: (line 13, head)}

Here nodes 100 to 102 come from line 12, and those from 103 on come from line 13. ``BackwardPass`` looks up each node's
origin, and its ``hook`` makes the nodes tell the tracer when they begin to run.

The same data shows three more things: code that hides its lines (``unseen``), large embedding tables with a needlessly
dense gradient (``dense_gradients``), and Python loops that make many nodes (``looped_lines``).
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
_GOLDEN_RATIO = 0.6180339887498949  # the fractional parts of its multiples spread evenly over [0, 1), and never repeat
_RUNS_OF_A_LOOP = 8  # a line is in a loop if it runs this often for each batch
_LOOPED_LINES = 8  # how many lines are considered for having the most nodes, and how many for the most runs
_LARGE_TABLE = 500_000  # values in an embedding table
# By the start of a node's name, the kind of code that runs as that one node.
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
        # One node more than the budget allows is enough to show that the graph is too large.
        nodes = list(islice(nodes_of(loss), most_nodes + 1))
        self.is_visible = len(nodes) <= most_nodes and not internals.USES_COMPILED_AUTOGRAD.get()
        numbered = [(internals.NODE_NUMBER.of(node)(), node) for node in nodes] if self.is_visible else []
        # Leave out the parameters' AccumulateGrad nodes, which may outlive the step. Autograd gives them all the
        # highest possible number, so they have no origin either.
        numbered = [(number, node) for number, node in numbered if number < sys.maxsize]
        numbered.sort(key=itemgetter(0), reverse=True)  # autograd runs the newest node first
        self._origins = sorted(tracer.origins.items())
        self._stack_origins = sorted(tracer.stack_origins.items(), key=itemgetter(0))
        self._nodes = [(node, self._origin(number)) for number, node in numbered]

    def _origin(self, number: int) -> tuple[CodeLine | None, int]:
        """Return the line and the submodule's id that made the node with this number, or (None, 0) if unknown."""
        position = bisect_right(self._origins, number, key=itemgetter(0))
        if not position:  # the node is older than the trace
            return None, 0
        _, origin = self._origins[position - 1]
        return origin

    def _stack(self, node: Any) -> Stack:
        """Return the call stack that made the node. ``tracer.stack_origins`` is keyed like ``tracer.origins``."""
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

        Such a gradient has a row for each row of the table, however few were looked up, and ``sparse=True`` avoids it.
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
        """Count the indices looked up. The node's input is the gradient of the result, of shape (*indices, width)."""
        return math.prod(internals.NODE_INPUTS.of(node)[0].shape[:-1])

    def hook(self) -> None:
        """Have nodes tell the tracer that they begin. An unhooked node's time goes to the last hooked one before it.

        On a GPU the pass runs in a thread of autograd's. Python's trace functions are set for each thread, so the hooks
        start the tracer in that thread, and take it out again when the pass is over.
        """
        tracer = self._tracer
        training_thread = get_ident()
        queue_after_backward = internals.QUEUE_AFTER_BACKWARD.get()
        has_begun = False

        def before_node(node: Node, gradients: object) -> None:
            nonlocal has_begun
            if not has_begun:
                has_begun = True
                # Autograd calls this back when the pass ends, but accepts the request only from inside the pass.
                queue_after_backward(after_last_node)
            if get_ident() != training_thread:
                tracer.start()
            tracer.enter_node(node)

        def after_last_node() -> None:
            tracer.start()  # in case this thread is not traced yet
            tracer.enter_node(None)  # ends the last node's time
            if get_ident() != training_thread:
                tracer.leave_thread()

        for node, (line, module) in self._nodes_to_hook():
            named = Line(self._user_code.place_of(line), node.name(), is_tensor_work=True)
            path = tracer.module_paths.get(module, "")
            described = Node(named, path, self._stack(node), is_in_python=isinstance(node, BackwardCFunction))
            # The tracer removes the hooks in `node_hooks` when it stops.
            tracer.node_hooks.callback(node.register_prehook(partial(before_node, described)).remove)

    def _nodes_to_hook(self) -> Iterator[tuple[Any, tuple[CodeLine | None, int]]]:
        """Yield every node outside long loops, but only a sample of the nodes inside them.

        A Python loop can make thousands of tiny nodes, and a hook on each would use up the budget. With 10,000 such
        nodes and enough budget, 200 of them are hooked, or 2%. Each stands for the unhooked nodes after it.

        Taking every n-th node could hit the same operation of the loop's body each time, so the golden ratio picks
        them. The first node of a loop is always hooked, so that the loop's time does not go to the line before it.
        """
        nodes_by_origin = Counter(origin for _, origin in self._nodes)
        nodes_in_loops = sum(count for count in nodes_by_origin.values() if count >= _NODES_OF_A_LOOP)
        hooked_share = min(_HOOKS_IN_LOOPS, self._most_hooks / 2) / max(1, nodes_in_loops)
        was_in_loop = False
        for index, (node, origin) in enumerate(self._nodes):
            is_in_loop = nodes_by_origin[origin] >= _NODES_OF_A_LOOP
            if not (is_in_loop and was_in_loop) or index * _GOLDEN_RATIO % 1 < hooked_share:
                yield node, origin
            was_in_loop = is_in_loop


def looped_lines(tracer: Tracer, user_code: UserCode, batches: float) -> dict[str, Operations]:
    """Return the user's lines that ran in a loop in the traced step, with their counts of runs and autograd nodes.

    An entry looks like ``"model.py:30 forward": {"runs": 512, "nodes": 2048}``.
    ``tracer.runs`` counts a line's runs separately for each submodule. So a line that runs once in each of 24 layers
    has 24 counts of 1, and is in no loop. Nor is a line that runs once for each of the step's ``batches``.
    """
    in_loops = {line for (line, _), count in tracer.runs.items() if count >= _RUNS_OF_A_LOOP * batches}
    runs: Counter[CodeLine | None] = Counter(tracer.runs_by_line())
    nodes: Counter[CodeLine | None] = Counter()
    # An origin has made all the nodes from its number up to the next origin's number.
    for (number, (line, _)), (following, _) in pairwise(sorted(tracer.origins.items())):
        nodes[line] += following - number
    candidates = [line for line, _ in nodes.most_common(_LOOPED_LINES) + runs.most_common(_LOOPED_LINES)]
    looped: dict[str, Operations] = {}
    for line in filter(None, candidates):  # None stands for code outside the user's lines
        if line in in_loops:
            looped[user_code.place_of(line)] = {"runs": runs[line], "nodes": nodes[line]}
    return looped
