"""Keeps our code safe from the user's signal handlers.

A handler may run between any two of our statements, and may raise or call us again. Its exception must reach the user,
and must not leave our state half updated.
"""

import signal
import traceback
from collections import deque
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from operator import methodcaller
from types import CodeType, FrameType
from typing import Any


def from_signal_handler(error: BaseException) -> bool:
    """Tell whether a handler raised the error, such as a time limit that only happened to strike in our code."""
    handlers = {_code_of(handler) for handler in map(signal.getsignal, range(1, signal.NSIG)) if callable(handler)}
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return any(frame.f_code in handlers or _was_given_its_caller(frame) for frame in frames[1:])


def _code_of(handler: Any) -> CodeType | None:
    """Return a handler's code. Lightning puts SIGTERM's handlers, the user's among them, into a callable object."""
    if isinstance(handler, partial):
        return _code_of(handler.func)
    return getattr(handler, "__code__", None) or getattr(type(handler).__call__, "__code__", None)


def _was_given_its_caller(frame: FrameType) -> bool:
    """Tell whether the frame has a handler's arguments: a number and the interrupted frame.

    This recognizes a handler that has been replaced since it ran.
    """
    arguments: list[object] = []
    for value in frame.f_locals.values():
        arguments += value if type(value) is tuple else [value]
    pairs = pairwise(arguments)
    return any(type(number) is int and caller is frame.f_back is not None for number, caller in pairs)


def atomically(*calls: Callable[[], object]) -> None:
    """Call built-in functions with no Python code between them, so that no handler or thread sees only some done."""
    deque(map(methodcaller("__call__"), calls), maxlen=0)
