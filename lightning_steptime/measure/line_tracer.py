"""Shares out the calling thread's time among the user's lines.

It samples at calls, returns and the user's own line events, since an operator or a plain loop makes no call. A sampling
thread would get the GIL only when torch lets go of it, and so blame the tensor operation after slow Python.
"""

import gc
import os
import pprint
import sys
from collections import Counter
from collections.abc import Callable
from threading import get_ident
from types import FrameType
from typing import Any, NamedTuple

from lightning_steptime import internals
from lightning_steptime.measure.frames import UserCode
from lightning_steptime.measure.patches import untraced
from lightning_steptime.measure.tracer import CHANGES_LOCALS
from lightning_steptime.record.lines import NO_LINE, Line

INTERVAL_NS = 100_000
MAX_EVENTS, MAX_OVERHEAD_NS = 200_000, 100_000_000
_PLAIN_PYTHON_NS = 15_000  # between two events, at most
_EVENTS_OF_A_LOOP = 1000
_LINES_PER_TAKE = 8


class Traced(NamedTuple):
    """What a tracer has seen in one stretch."""

    microseconds: dict[Line, int]
    collections: Counter[Line]
    """Of the youngest objects, which a line sets off by making many."""
    taken_off: dict[Line, int]
    """What the tracing is estimated to have added to each line, in microseconds."""
    overhead: int
    """All that the tracing took."""


class LineTracer:
    """Runs from its creation until ``stop``, or up to its limits. ``cost_ns`` is what one event adds."""

    def __init__(
        self, now: Callable[[], int], user_code: UserCode, cost_ns: float, on_fault: Callable[[Exception], None]
    ) -> None:
        self._now, self._user_code, self._cost_ns, self._thread = now, user_code, cost_ns, get_ident()
        self._times: Counter[Line] = Counter()
        self._collections: Counter[Line] = Counter()
        self._taken_off: Counter[Line] = Counter()
        self._collected = _count_collections()
        self._overhead_ns = 0
        self._is_users: dict[str, bool] = {}
        self._lines: dict[int, int] = {}  # from a frame's id to the line that it has been running
        self._furthest: dict[int, int] = {}  # and to the last one so far, where a loop ends
        self._pid = os.getpid()
        self._loop: FrameType | None = None
        self._loop_line, self._loop_end = NO_LINE, 0
        self.events = self._line_events = self._taken_ns = 0
        self._sampled_events = 0.0
        self._last = self._loop_began = self._event_before = self._event_at = now()
        self._loop_events = 0
        self.is_stopped = False

        def guarded(method: Callable[..., None], *arguments: Any) -> None:
            try:
                method(self, *arguments)
            except Exception as error:  # noqa: BLE001  (it would surface in the user's code)
                self.stop()
                on_fault(error)

        # The three handlers call no Python but this, or the compiler would take that up.
        self._slowly = guarded
        if "torch._dynamo" in sys.modules:  # a spawned loader worker need not import it
            self._slowly = untraced(guarded)
            for handler in (self._on_call, self._on_line, self._on_new_frame):
                internals.DYNAMO_SKIP_CODE.get()(handler.__code__)
        self._profile, self._trace, self._local_trace = self._on_call, self._on_new_frame, self._on_line
        sys.settrace(self._trace)
        sys.setprofile(self._profile)

    def stop(self) -> None:
        """Whatever has taken our place meanwhile, such as a debugger, stays."""
        if self._loop is not None:
            self._loop.f_trace_lines = True
        self.is_stopped, self._loop = True, None
        if sys.getprofile() is self._profile:
            sys.setprofile(None)
        if sys.gettrace() is self._trace:
            sys.settrace(None)

    def take(self) -> Traced:
        """Since the last call."""
        if get_ident() == self._thread and not self.is_stopped:
            self._leave_loop() if self._loop else self._charge(NO_LINE)
        times, overhead, self._times, self._overhead_ns = self._times, self._overhead_ns, Counter(), 0
        self._taken_ns += overhead
        costliest = Counter(dict(times.most_common(_LINES_PER_TAKE)))
        costliest[NO_LINE] += times.total() - costliest.total()
        kept = {line: ns // 1000 for line, ns in costliest.items() if ns >= 1000}
        taken_off = {line: self._taken_off[line] // 1000 for line in kept if self._taken_off[line] >= INTERVAL_NS}
        collections, self._collections, self._taken_off = self._collections, Counter(), Counter()
        return Traced(kept, collections, taken_off, overhead // 1000)

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> None:
        self.events += 1
        self._event_before, self._event_at = self._event_at, self._now()
        if self._event_at - self._last >= INTERVAL_NS:
            self._slowly(LineTracer._sample, frame, event, argument)
        if event == "call":
            code = frame.f_code
            if code.co_filename not in self._is_users:
                self._slowly(LineTracer._classify, frame)
            if CHANGES_LOCALS and "locals" in code.co_names:
                self._slowly(LineTracer.stop)
            elif self._is_users.get(code.co_filename) and sys.gettrace() is self._trace:
                frame.f_trace = self._local_trace

    def _on_line(self, frame: FrameType, event: str, argument: Any) -> None:
        self.events += 1
        self._line_events += 1
        if event == "line":  # a return is timed by the other handler, which comes just after
            self._event_before, self._event_at = self._event_at, self._now()
        if self._loop is not None:
            self._slowly(LineTracer._leave_loop)
        elif event == "line" and self._event_at - self._last >= INTERVAL_NS:
            self._slowly(LineTracer._sample, frame, event, argument)
        key, number = id(frame), frame.f_lineno or 0  # some instructions have no line
        self._lines[key], self._furthest[key] = number, max(number, self._furthest.get(key, 0))
        if event == "return":
            del self._lines[key], self._furthest[key]

    def _on_new_frame(self, frame: FrameType, event: str, argument: Any) -> None:
        if self._loop is not None:
            self._sampled_events -= 0.4  # it costs that much of an event
            if frame.f_back is self._loop and (self._loop.f_lineno or 0) > self._loop_end:
                self._slowly(LineTracer._leave_loop)

    def _classify(self, frame: FrameType) -> None:
        began = self._now()
        self._is_users[frame.f_code.co_filename] = self._user_code.owns(frame)
        self._overhead_ns += (spent := self._now() - began)
        self._last += spent

    def _sample(self, frame: FrameType, event: str, argument: Any) -> None:
        began = self._now()
        is_spent = self.events > MAX_EVENTS or self._taken_ns + self._overhead_ns > MAX_OVERHEAD_NS
        if self.is_stopped or is_spent or os.getpid() != self._pid or sys.gettrace() is not self._trace:
            return self.stop()
        busy = frame.f_back or frame if event == "call" else frame
        place, call = self._user_code.line_in(busy, self._lines.get(id(frame)) if event == "line" else None)
        is_dense = self._event_at - self._event_before <= _PLAIN_PYTHON_NS
        if event in ("c_return", "c_exception"):
            package = _package_of(argument)
            call, is_torch = call or f"{package.lstrip('_')}.{argument.__name__}", package == "torch"
        else:  # a long stretch without a call is an operator, which may be a tensor's
            is_torch = not is_dense and (not call or "torch" in busy.f_globals)
        is_torch |= call.startswith("torch") or str(busy.f_globals.get("__name__")).startswith("torch")
        line = Line(place, call, is_torch) if place else NO_LINE
        self._charge(line, began)
        if event == "line" and self.events - self._loop_events >= _EVENTS_OF_A_LOOP:
            self._skip_if_in_a_loop(frame, line)
        return None

    def _charge(self, line: Line, until: int | None = None) -> None:
        until = self._now() if until is None else until
        elapsed = until - self._last
        added = round(min(0.95 * elapsed, (self.events - self._sampled_events) * self._cost_ns))
        self._times[line] += elapsed - added
        self._taken_off[line] += added
        if (collected := _count_collections()) > self._collected:
            self._collections[line] += collected - self._collected
            self._collected = collected
        self._last, self._sampled_events = self._now(), self.events
        self._overhead_ns += added + self._last - until

    def _skip_if_in_a_loop(self, frame: FrameType, line: Line) -> None:
        """Tracing would make a tight loop of the user's ten times as slow, so that runs on unseen."""
        events = self.events - self._loop_events
        is_tight = self._line_events > events / 8 and self._last - self._loop_began < 4 * events * self._cost_ns
        self._loop_events, self._line_events, self._loop_began = self.events, 0, self._last
        if is_tight and sys.getprofile() is self._profile:
            self._loop, self._loop_line, self._loop_end = frame, line, self._furthest.get(id(frame), 0)
            frame.f_trace_lines = False
            if frame.f_code.co_name == "<genexpr>":  # which returns for each item
                frame.f_trace = None
            sys.setprofile(None)

    def _leave_loop(self) -> None:
        frame, self._loop = self._loop, None
        if frame is not None:
            frame.f_trace_lines = True
            self._lines[id(frame)] = frame.f_lineno
            self._charge(self._loop_line)
            if sys.getprofile() is None and sys.gettrace() is self._trace:
                sys.setprofile(self._profile)


def _count_collections() -> int:
    return sum(generation["collections"] for generation in gc.get_stats())


def _package_of(function: Any) -> str:
    """Of a built-in function, or of the class that has the built-in method."""
    owner = getattr(function, "__self__", None)
    kinds = (owner if isinstance(owner, type) else type(owner)).__mro__
    kind = next((kind for kind in reversed(kinds) if function.__name__ in vars(kind)), kinds[0])
    return str(function.__module__ or kind.__module__).partition(".")[0]


def cost_of_an_event(now: Callable[[], int]) -> float:
    """Nanoseconds, by running ordinary library code with a tracer and without. A bare call would cost too little."""

    def calls() -> int:
        began = now()
        pprint.saferepr([{"numbers": [1, 2, 3]}] * 3)
        return now() - began

    plain = min(calls() for _ in range(12))
    tracer = LineTracer(now, UserCode([]), 0, lambda error: None)
    try:
        traced = sorted(calls() - tracer.take().overhead * 1000 for _ in range(5))[2]
    finally:
        tracer.stop()
    return max(0, traced - plain) / max(1, tracer.events / 5)
