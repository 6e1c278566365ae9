"""Keeps our code from swallowing, or being broken by, an exception that the user's signal handler raises.

Python runs a handler between any two bytecodes of the main thread, so a user's time limit can raise in the middle of
our code. We catch our own errors so that training goes on, and ``from_signal_handler`` picks out those that must reach
the user instead. ``atomically`` keeps such an exception from leaving our state half updated.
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
    """Tell whether a signal handler raised the error, by looking for a handler's frame in its traceback.

    A frame is a handler's if it runs the code of a handler that is installed now. A handler may have been replaced
    since it ran, so a frame also counts if it was called with a handler's arguments.
    """
    installed = map(signal.getsignal, range(1, signal.NSIG))
    handler_codes = {_code_of(handler) for handler in installed if callable(handler)}
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    below_the_catch = frames[1:]  # a traceback starts with the frame that caught the error
    return any(frame.f_code in handler_codes or _has_handler_arguments(frame) for frame in below_the_catch)


def _code_of(handler: Any) -> CodeType | None:
    """Return the code that runs when a handler is called, be it a function, a partial or a callable object.

    Lightning installs a callable object for SIGTERM, which calls the user's handler among others.
    """
    if isinstance(handler, partial):
        return _code_of(handler.func)
    return getattr(handler, "__code__", None) or getattr(type(handler).__call__, "__code__", None)


def _has_handler_arguments(frame: FrameType) -> bool:
    """Tell whether the frame looks like a call of ``handler(signal_number, interrupted_frame)``.

    Python runs a handler on top of the frame that it interrupts, so the second argument is also the handler's caller,
    ``f_back``. Ordinary functions are hardly ever given an int followed by their own caller's frame.
    """
    values: list[object] = []
    for value in frame.f_locals.values():  # arguments come first, in their order
        values += value if type(value) is tuple else [value]  # a tuple may be `*args`
    caller = frame.f_back
    return caller is not None and any(type(first) is int and second is caller for first, second in pairwise(values))


def atomically(*calls: Callable[[], object]) -> None:
    """Make all the calls with no signal handler or thread switch between them.

    Handlers run, and threads switch, between bytecodes, so the trick is to execute none. Each call must therefore be
    implemented in C, as ``partial(rows.extend, new_rows)`` is. A Python function among them breaks the guarantee.
    """
    # This is `for call in calls: call()` run wholly in C: `map` makes the calls as a deque of length 0 drains it.
    deque(map(methodcaller("__call__"), calls), maxlen=0)
