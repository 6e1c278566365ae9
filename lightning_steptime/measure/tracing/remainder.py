"""Times the calls that were still running when the line tracer used up its budget, without slowing them.

Tracing slows Python, so the tracer stops once its own cost reaches a budget. A tight Python loop uses that budget up in
milliseconds, and most of the loop's time would then be charged to no line. So ``running_calls`` picks a line for each
call on the stack at that moment, and ``Remainder`` charges the rest of the call's time to that line.

A call's end is seen without tracing. The frame gets a marker as its ``f_trace``, Python frees the marker when the call
ends, and a weak reference's callback notes the time.

Each line is also marked as tensor work or not, since only other lines may be blamed as slow Python.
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

    The tracer calls ``watch`` for each frame as it stops, and ``take`` at the end of each later phase of the step.

    Time goes to the innermost call until that call ends, and then to its caller. Say that a trace stops in ``encode``,
    which ``training_step`` called, and that ``encode`` runs for 50 ms more. Those 50 ms go to the line in ``encode``.
    If ``training_step`` made the call in a loop, it is probably repeating it, so its line gets the time that follows.
    Otherwise it has gone on to unrelated lines, and the time goes to ``NOT_TRACED``, which stands for no line.
    But until ``_LONG_CALL_NS`` has been charged, the slow code has yet to be found, so any caller gets the time.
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
            if node_number != self._node_number:  # autograd numbers its nodes in order, so tensor work has made some
                line = line._replace(is_tensor_work=True)
        elapsed = max(0, until - self._since)
        self._charged_ns += elapsed
        self._since = until
        self._node_number = node_number
        return Sample(line, elapsed, tracing_ns=0, collections=0, stack=stack)


def running_calls(
    frame: FrameType | None, user_code: UserCode, runs: Mapping[CodeLine, int], latest: Sequence[Sample]
) -> Iterator[tuple[FrameType, RunningCall]]:
    """Yield the frames to watch, the innermost first: the user's own, and the library calls that those make directly.

    ``runs`` says how often each line has run in the trace. ``latest`` has the trace's last samples.
    """

    def is_in_loop(frame: FrameType | None) -> bool:
        return frame is not None and runs.get((id(frame.f_code), frame.f_lineno), 0) > 1

    # The rest of the calls is taken to be tensor work if most of the last samples were.
    is_tensor_work = sum(sample.line.is_tensor_work for sample in latest) > len(latest) / 2
    # `is_loop` marks a Trainer's or a loader's own loop. The user's frames beyond that only wait for the framework.
    while frame is not None and not (function := user_code.function_of(frame)).is_loop:
        caller = frame.f_back
        is_tensor_work |= function.call.startswith("torch")  # a call into torch makes its callers tensor work too
        is_generator = frame.f_code.co_flags & inspect.CO_GENERATOR
        if is_generator and is_in_loop(caller):
            pass  # the generator lives as long as its caller's loop, whose body may be what takes the time
        elif function.is_users and frame.f_code.co_name in _EXPRESSIONS:
            # The whole call is one expression, so all the time belongs to this very line.
            yield frame, RunningCall(Line(function.place(frame.f_lineno), "", is_tensor_work), is_in_loop(frame))
        elif function.is_users:
            # The time includes the function's later lines, so the report says "train.py:12 and after".
            # Without gradients, autograd makes no nodes that would reveal tensor work there, so it is assumed.
            line = Line(function.place(frame.f_lineno), AND_AFTER, is_tensor_work or not torch.is_grad_enabled())
            yield frame, RunningCall(line, is_in_loop(frame))
        elif caller is not None and user_code.function_of(caller).is_users:
            # A library's function, such as `copy.deepcopy`, is charged to the user's line that called it.
            place, call = user_code.line_in(frame)
            yield frame, RunningCall(Line(place, call, is_tensor_work), is_in_loop(caller))
        frame = caller
