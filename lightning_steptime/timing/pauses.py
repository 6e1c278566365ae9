"""Things that stop the whole process, whichever bucket it is in: the collector and the compiler."""

import gc
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from typing import Any

from lightning_steptime.faults import Guard
from lightning_steptime.record.ledger import PAUSE
from lightning_steptime.record.timeline import Timeline
from lightning_steptime.trainer.patches import Patches
from lightning_steptime.trainer.updates import untraced

PART = "the watch on the collector and the compiler"

_SHORTEST_PAUSE_US = 1000


class Pauses:
    def __init__(self, timeline: Timeline, patches: Patches, guard: Guard) -> None:
        self._timeline, self._patches, self._guard = timeline, patches, guard
        self._running: tuple[str, int] | None = None

    def collector(self) -> None:
        @untraced  # a collection can strike inside a compiled function
        def on_collection(phase: str, info: dict[str, int]) -> None:
            self._guard.run(PART, self._start if phase == "start" else self._stop, "gc")

        gc.callbacks.append(on_collection)
        self._patches.callback(_remove, gc.callbacks.remove, on_collection)

    def compiler(self) -> None:
        def on_start(*details: object) -> None:
            self._guard.run(PART, self._start, "compile")

        def on_end(*details: object) -> None:
            self._guard.run(PART, self._stop, "compile")

        handler = import_module("torch._dynamo.callback").callback_handler
        self._patches.callback(_remove, handler.remove_start_callback, handler.register_start_callback(on_start))
        self._patches.callback(_remove, handler.remove_end_callback, handler.register_end_callback(on_end))

    def _start(self, cause: str) -> None:
        if self._running is None:  # a collection during compilation is part of it
            self._running = (cause, self._timeline.clock.now())

    def _stop(self, cause: str) -> None:
        if self._running and self._running[0] == cause:
            microseconds = (self._timeline.clock.now() - self._running[1]) // 1000
            self._running = None
            if microseconds >= _SHORTEST_PAUSE_US and self._timeline.thread is not None:
                self._timeline.note((PAUSE, (cause, microseconds)))


def _remove(remove: Callable[[Any], None], callback: object) -> None:
    with suppress(ValueError):  # `torch.compiler.reset()`, for one, has cleared it already
        remove(callback)
