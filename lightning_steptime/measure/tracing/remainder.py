"""Times the calls that were still running when the line tracer used up its budget, without slowing them.

Each such frame gets a marker as its ``f_trace``. Python frees the marker when the call ends, and a weak reference
notes the time. That is enough to name a long loop, though not to tell it from the later lines of its function.
Autograd numbers its nodes in order, so a change of that number shows that tensor work was done.
"""

import inspect
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import repeat
from types import FrameType
from typing import NamedTuple

import torch

from lightning_steptime.base import internals
from lightning_steptime.measure.clock.samples import Sample
from lightning_steptime.measure.tracing.frames import CodeLine, UserCode
from lightning_steptime.record.lines import AND_AFTER, NOT_TRACED, Line
from lightning_steptime.record.stacks import Stack

_LONG_CALL_NS = 1_000_000  # if the calls end sooner, as a sort's key function does, the slow loop is in their caller
_EXPRESSIONS = ("<genexpr>", "<listcomp>", "<dictcomp>", "<setcomp>", "<lambda>")


class RunningCall(NamedTuple):
    """A call that was running when the trace ended, and the line that the rest of its time is charged to."""

    line: Line
    is_in_loop: bool
    """Whether that line had run before in this trace."""
    stack: Stack = ()


class Remainder:
    """Divides the time after the end of a trace among the calls that were running then.

    The tracer calls ``watch`` for each frame as it stops, and ``take`` at the end of each later phase. The time goes to
    the innermost call until that ends, and then to its caller. Once ``_LONG_CALL_NS`` has been charged, a caller gets
    time only if it was in a loop, since it has otherwise gone on to other lines. All other time is ``NOT_TRACED``.
    """

    def __init__(self, now: Callable[[], int], since: int) -> None:
        self._now = now
        self._since = since
        self._next_node_number = internals.NEXT_NODE_NUMBER.get()
        self._node_number = self._next_node_number()
        self._calls: list[RunningCall] = []  # the innermost first
        self._references: list[weakref.ref[Callable[..., None]]] = []
        self._endings: deque[tuple[int, int, int]] = deque()  # a call's index, the time, and autograd's node number
        self._innermost = 0  # the index of the innermost call that is still running
        self._charged_ns = 0

    def watch(self, frame: FrameType, call: RunningCall) -> None:
        """Note when this frame's call ends. Give the innermost frame first."""

        def marker(*event: object) -> None:
            """Do nothing. Python calls it if a debugger starts tracing later."""

        # The callback is made of built-ins, since Python would drop an exception that a signal handler raised in it.
        # Each `next` reads the time and the node number, and appends them with the call's index to `_endings`.
        ending = zip(repeat(len(self._calls)), iter(self._now, None), iter(self._next_node_number, None))
        self._references.append(weakref.ref(marker, partial(next, map(self._endings.append, ending))))
        self._calls.append(call)
        frame.f_trace = marker

    def take(self) -> list[Sample]:
        """Return the samples since the last call."""
        samples = []
        while self._endings:
            index, ended_at, node_number = self._endings.popleft()
            if index >= self._innermost:  # a generator, or a frame in a traceback, may outlive its caller
                samples.append(self._charge(index, ended_at, node_number))
                self._innermost = index + 1
                if self._charged_ns >= _LONG_CALL_NS and not self._is_in_loop(self._innermost):
                    self._innermost = len(self._calls)  # charge no more calls
        samples.append(self._charge(self._innermost, self._now(), self._next_node_number()))
        return samples

    def _is_in_loop(self, index: int) -> bool:
        return index < len(self._calls) and self._calls[index].is_in_loop

    def _charge(self, index: int, until: int, node_number: int) -> Sample:
        line = NOT_TRACED
        stack: Stack = ()
        if index < len(self._calls):
            line = self._calls[index].line
            stack = self._calls[index].stack
            if node_number != self._node_number:
                line = line._replace(is_tensor_work=True)
        elapsed = max(0, until - self._since)
        self._charged_ns += elapsed
        self._since = until
        self._node_number = node_number
        return Sample(line, elapsed, tracing_ns=0, collections=0, stack=stack)


def running_calls(
    frame: FrameType | None, user_code: UserCode, runs: Mapping[CodeLine, int], latest: Sequence[Sample]
) -> Iterator[tuple[FrameType, RunningCall]]:
    """Yield the user's frames in a stack and the library calls that they make, the innermost first.

    ``runs`` says how often each line has run, and ``latest`` has the trace's last samples.
    """

    def is_in_loop(frame: FrameType | None) -> bool:
        return frame is not None and runs.get((id(frame.f_code), frame.f_lineno), 0) > 1

    is_tensor_work = sum(sample.line.is_tensor_work for sample in latest) > len(latest) / 2
    while frame is not None and not (function := user_code.function_of(frame)).is_loop:
        caller = frame.f_back
        is_tensor_work |= function.call.startswith("torch")
        is_generator = frame.f_code.co_flags & inspect.CO_GENERATOR
        if is_generator and is_in_loop(caller):
            pass  # the generator lives as long as its caller's loop, whose body may be what takes the time
        elif function.is_users and frame.f_code.co_name in _EXPRESSIONS:
            yield frame, RunningCall(Line(function.place(frame.f_lineno), "", is_tensor_work), is_in_loop(frame))
        elif function.is_users:
            # Without gradients, nothing would show that the later lines are tensor work.
            line = Line(function.place(frame.f_lineno), AND_AFTER, is_tensor_work or not torch.is_grad_enabled())
            yield frame, RunningCall(line, is_in_loop(frame))
        elif caller is not None and user_code.function_of(caller).is_users:
            place, call = user_code.line_in(frame)
            yield frame, RunningCall(Line(place, call, is_tensor_work), is_in_loop(caller))
        frame = caller
