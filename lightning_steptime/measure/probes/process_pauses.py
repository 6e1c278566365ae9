"""Times the pauses that can stop the process in any phase: Python's garbage collector, and ``torch.compile``.

Without this, a pause would be blamed on the phase that it happened to interrupt. Each probe here registers callbacks
that append the two edges of a pause, its start and its end, to ``timeline.pause_edges``. An edge is (cause, whether the
pause begins, nanoseconds), so a collection of 2 ms gives ("gc", True, 5_000_000) and ("gc", False, 7_000_000).
The timeline later pairs the edges. ``patches.callback`` has each callback removed when the run ends.
"""

import gc
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import repeat
from typing import Any

from lightning_steptime.base import internals
from lightning_steptime.measure.clock.timeline import Timeline
from lightning_steptime.measure.probe import Probe


class GarbageCollections(Probe):
    """The probe that notes each garbage collection.

    Its callback must not run any Python code. A Ctrl-C during a collection is raised in the first Python code that runs
    afterwards, and Python drops whatever a ``gc`` callback raises. So an ordinary callback would swallow the Ctrl-C.
    This one is put together from built-ins, and does the same as::

        def on_collection(phase, info):  # the phase is "start" or "stop"
            timeline.pause_edges.append(("gc", phase == "start", timeline.clock.now()))
    """

    name = "the watch on the garbage collector"

    def on_setup(self) -> None:
        # With `phases` for the one instance of the class "Phases", the start of a collection goes like this:
        # 1. `gc` calls `on_collection("start", info)`, which is `getattr(phases, "start", info)`.
        # 2. That reads the property `start`, and so calls its getter: `starts(phases)`, or `next(edges, phases)`.
        # 3. Advancing the iterator `edges` appends the edge.
        # The arguments `info` and `phases` land in the place of the default of `getattr` and `next`, and are not used.
        starts, stops = (partial(next, _edges(self.timeline, "gc", begins)) for begins in (True, False))
        on_collection = partial(getattr, type("Phases", (), {"start": property(starts), "stop": property(stops)})())
        gc.callbacks.append(on_collection)
        self.patches.callback(_remove, gc.callbacks.remove, on_collection)


class CompilerPauses(Probe):
    """The probe that notes each compilation by ``torch.compile``, and each recording of a CUDA graph."""

    name = "the watch on the compiler"

    def on_setup(self) -> None:
        def note(begins: bool, arguments: object = None) -> None:
            # Some releases of torch pass no argument, and so do not tell the trigger. The cause is then "compile".
            trigger = getattr(getattr(arguments, "callback_trigger", None), "name", "")
            # An end takes the cause of the latest start, since the timeline pairs only edges of the same cause.
            if begins:
                self._cause = "graph_recording" if trigger == "CUDAGRAPH_RECORDING" else "compile"
            self.timeline.pause_edges.append((self._cause, begins, self.timeline.clock.now()))

        self._cause = "compile"
        # This is torch's registry of compilation callbacks. Its `register_` methods return the callback.
        # `guarded` keeps an error of ours from reaching the compiler.
        handler = internals.DYNAMO_CALLBACKS.get()
        on_start = handler.register_start_callback(lambda *arguments: self.guarded(note, True, *arguments))
        self.patches.callback(_remove, handler.remove_start_callback, on_start)
        on_end = handler.register_end_callback(lambda *arguments: self.guarded(note, False, *arguments))
        self.patches.callback(_remove, handler.remove_end_callback, on_end)


def _edges(timeline: Timeline, cause: str, begins: bool) -> Iterator[None]:
    """Return an endless iterator, made of built-ins, whose every ``next`` appends one edge at the present time.

    ``iter(now, None)`` calls ``now`` for each item, ``zip`` makes the edge's tuple, and ``map`` appends the tuple.
    """
    return map(timeline.pause_edges.append, zip(repeat(cause), repeat(begins), iter(timeline.clock.now, None)))


def _remove(remove: Callable[[Any], None], callback: object) -> None:
    """Unregister a callback, unless it is gone already."""
    with suppress(ValueError):  # `torch.compiler.reset()`, for one, has cleared it already
        remove(callback)
