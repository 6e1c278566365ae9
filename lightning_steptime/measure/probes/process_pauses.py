"""Times the pauses that can stop the process in any phase: Python's garbage collector, and ``torch.compile``."""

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
    """Notes each garbage collection."""

    name = "the watch on the garbage collector"

    def on_setup(self) -> None:
        # The callback is made of built-ins alone. A Ctrl-C during a collection is raised in the first Python code that
        # runs after it, and Python drops what a `gc` callback raises, so a Python callback would swallow the Ctrl-C.
        # `gc` calls `on_collection("start" or "stop", info)`, which is `getattr(phases, "start" or "stop", info)`.
        # That reads a property, whose getter is `next` on an iterator from `_edges`, and so notes the time.
        starts, stops = (partial(next, _edges(self.timeline, "gc", begins)) for begins in (True, False))
        on_collection = partial(getattr, type("Phases", (), {"start": property(starts), "stop": property(stops)})())
        gc.callbacks.append(on_collection)
        self.patches.callback(_remove, gc.callbacks.remove, on_collection)


class CompilerPauses(Probe):
    """Notes each compilation by ``torch.compile``, and each recording of a CUDA graph."""

    name = "the watch on the compiler"

    def on_setup(self) -> None:
        def note(begins: bool, arguments: object = None) -> None:
            trigger = getattr(getattr(arguments, "callback_trigger", None), "name", "")
            if begins:
                self._cause = "graph_recording" if trigger == "CUDAGRAPH_RECORDING" else "compile"
            self.timeline.pause_edges.append((self._cause, begins, self.timeline.clock.now()))

        self._cause = "compile"
        handler = internals.DYNAMO_CALLBACKS.get()
        on_start = handler.register_start_callback(lambda *arguments: self.guarded(note, True, *arguments))
        self.patches.callback(_remove, handler.remove_start_callback, on_start)
        on_end = handler.register_end_callback(lambda *arguments: self.guarded(note, False, *arguments))
        self.patches.callback(_remove, handler.remove_end_callback, on_end)


def _edges(timeline: Timeline, cause: str, begins: bool) -> Iterator[None]:
    """Return an iterator whose every ``next`` notes that a pause begins, or ends, now."""
    return map(timeline.pause_edges.append, zip(repeat(cause), repeat(begins), iter(timeline.clock.now, None)))


def _remove(remove: Callable[[Any], None], callback: object) -> None:
    with suppress(ValueError):  # `torch.compiler.reset()`, for one, has cleared it already
        remove(callback)
