"""Things that stop the whole process, whichever bucket it is in: the collector and the compiler."""

import gc
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from importlib import import_module
from itertools import repeat
from typing import Any

from lightning_steptime.record.timeline import Timeline
from lightning_steptime.trainer.patches import Patches

PART = "the watch on the collector and the compiler"


def watch_collector(timeline: Timeline, patches: Patches) -> None:
    """The callback is made of built-ins alone.

    A Ctrl-C during a collection is raised in the first Python code that runs after it, and the collector drops what
    its callbacks raise. ``getattr(phases, phase, info)`` runs none.
    """
    starts, stops = (property(partial(next, _edges(timeline, "gc", begins))) for begins in (True, False))
    on_collection = partial(getattr, type("Phases", (), {"start": starts, "stop": stops})())
    gc.callbacks.append(on_collection)
    patches.callback(_remove, gc.callbacks.remove, on_collection)


def watch_compiler(timeline: Timeline, patches: Patches) -> None:
    starts, stops = _edges(timeline, "compile", True), _edges(timeline, "compile", False)
    handler = import_module("torch._dynamo.callback").callback_handler
    patches.callback(_remove, handler.remove_start_callback, handler.register_start_callback(lambda *_: next(starts)))
    patches.callback(_remove, handler.remove_end_callback, handler.register_end_callback(lambda *_: next(stops)))


def _edges(timeline: Timeline, cause: str, begins: bool) -> Iterator[None]:
    """Each ``next`` notes that a pause begins, or ends, now."""
    return map(timeline.pause_edges.append, zip(repeat(cause), repeat(begins), iter(timeline.clock.now, None)))


def _remove(remove: Callable[[Any], None], callback: object) -> None:
    with suppress(ValueError):  # `torch.compiler.reset()`, for one, has cleared it already
        remove(callback)
