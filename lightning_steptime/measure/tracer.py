"""Samples the calling thread at function calls and returns, which is when its own lines are known.

A sampling thread would get the GIL only when torch lets go of it, and so blame the tensor operation after slow Python.
"""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from lightning_steptime import internals
from lightning_steptime.measure.patches import untraced

OnSample = Callable[[FrameType, str, Any, int], bool | None]
"""Gets the frame, the profile event and its argument, and the nanoseconds since the last sample. False postpones it."""

CHANGES_LOCALS = sys.version_info < (3, 13)
"""Each event may then refresh the dictionary that ``locals()`` gave, and so break a loop over it."""


def is_thread_free() -> bool:
    """Whether no debugger, coverage tool or profiler is at work."""
    monitoring = getattr(sys, "monitoring", None)
    is_monitored = monitoring is not None and any(monitoring.get_tool(tool) for tool in range(6))
    return sys.getprofile() is None and sys.gettrace() is None and not is_monitored


class Tracer:
    """Calls ``on_sample`` at the first call or return after each interval."""

    def __init__(self, now: Callable[[], int], interval_ns: int, on_sample: OnSample) -> None:
        last = now()

        @untraced
        def sample(frame: FrameType, event: str, argument: Any, at: int) -> None:
            nonlocal last
            if on_sample(frame, event, argument, at - last):
                last = now()

        def on_event(frame: FrameType, event: str, argument: Any) -> None:
            if CHANGES_LOCALS and event == "call" and "locals" in frame.f_code.co_names:
                sys.setprofile(None)
            elif (at := now()) - last >= interval_ns:
                sample(frame, event, argument, at)

        internals.DYNAMO_SKIP_CODE.get()(on_event.__code__)
        self._on_event = on_event
        sys.setprofile(on_event)

    @property
    def is_running(self) -> bool:
        return sys.getprofile() is self._on_event

    def stop(self) -> None:
        if self.is_running:
            sys.setprofile(None)
