"""Finds the line of the user's code that another thread is running, to say where a run hangs or a thread is busy.

The obvious ways can crash the interpreter. A plain walk over the thread's frames may start a garbage collection, which
can release the GIL, so that the thread frees the frames that are being read. ``faulthandler`` crashes from Python 3.13
on if the thread is freeing the locals of a function that native code has called.
"""

import gc
import sys
from functools import partial
from itertools import accumulate, chain, repeat, starmap, takewhile
from operator import methodcaller
from types import FrameType
from typing import Any

from lightning_steptime.base.signals import atomically
from lightning_steptime.measure.tracing.frames import UserCode

_DEBUGGERS = ("bdb", "pdb", "ipdb", "pudb", "pydevd", "debugpy")
_PROMPTS = ("interaction", "do_wait_suspend", "trace_dispatch")  # the functions in which those wait for the user


def line_of_thread(thread: int, user_code: UserCode) -> tuple[str, str] | None:
    """Return the user's innermost line in that thread, as "path:line function", and the library function it calls.

    Return None if the thread stands at a debugger's prompt, which is no hang.
    """
    frames = _frames_of(thread)
    if any(map(_is_debuggers_prompt, frames)):
        return None
    return user_code.line_among(frames)


def _frames_of(thread: int) -> list[FrameType]:
    """Return the thread's frames, the innermost first.

    The lazy iterators amount to ``frame = sys._current_frames().get(thread)``, and then ``frame = frame.f_back`` until
    there is none. They run with the garbage collector off, and without any bytecode, so the GIL is held throughout.
    """
    innermost = map(methodcaller("get", thread), starmap(sys._current_frames, [()]))
    outwards = takewhile(bool, accumulate(chain(innermost, repeat("f_back")), getattr))
    frames: list[Any] = []
    restore_collector = gc.enable if gc.isenabled() else gc.disable
    atomically(gc.disable, partial(frames.extend, outwards), restore_collector)
    return frames


def _is_debuggers_prompt(frame: FrameType) -> bool:
    module = str(frame.f_globals.get("__name__"))
    return module.lstrip("_").startswith(_DEBUGGERS) and frame.f_code.co_name in _PROMPTS
