"""Finds the line of the user's code that another thread is running.

Walking its frames from Python can crash the interpreter: a garbage collection may let that thread run on during the
walk. ``faulthandler`` writes all stacks at once, without releasing the GIL, and we read its text. From Python 3.13
on it is the other way round: a collection runs only between bytecodes, and ``faulthandler`` can crash.
"""

import faulthandler
import gc
import linecache
import os
import re
import sys
import tempfile
from functools import partial
from itertools import accumulate, chain, repeat, starmap, takewhile
from operator import methodcaller
from typing import Any

from lightning_steptime.base.signals import atomically
from lightning_steptime.measure.tracing.frames import UserCode

_THREAD = re.compile(r"^(?:Current thread|Thread) 0x([0-9a-f]+).*\n((?:  .*\n)*)", re.MULTILINE)
_FRAME = re.compile(r'File "(.*)", line (\d+) in (.*)')
_ESCAPE = re.compile(r"\\(?:x([0-9a-f]{2})|u([0-9a-f]{4})|U([0-9a-f]{8}))")
_DEFINITION = re.compile(r"\s*(class|def|async def) (\w+)")
_DEBUGGERS = ("bdb", "pdb", "ipdb", "pudb", "pydevd", "debugpy")
_PROMPTS = ("interaction", "do_wait_suspend", "trace_dispatch")


def line_of_thread(thread: int, user_code: UserCode) -> tuple[str, str] | None:
    """Return what ``UserCode.line_in`` would in that thread, or None if it stands at a debugger's prompt."""
    stack = [(_module_of(path), path, number, name) for path, number, name in _stack_of(thread)]
    if any(module.lstrip("_").startswith(_DEBUGGERS) and name in _PROMPTS for module, _, _, name in stack):
        return None
    call = ""
    for module, path, number, name in stack:
        function = user_code.describe(module, path, _qualified(name, path, number))
        if function.is_loop:
            break
        if function.is_users:
            return function.place(number), call
        call = function.call or call
    return "", call


def _stack_of(thread: int) -> list[tuple[str, int, str]]:
    """Return each frame's path, line and function, the innermost first."""
    # From 3.13 on, faulthandler crashes if a thread is freeing the locals of a function that native code has called.
    if sys.version_info >= (3, 13):
        return _walked_stack_of(thread)
    with tempfile.TemporaryFile() as file:
        faulthandler.dump_traceback(file)
        file.seek(0)
        text = file.read().decode(errors="replace")
    stacks = {int(identity, 16): frames for identity, frames in _THREAD.findall(text)}
    if thread not in stacks:  # faulthandler writes only the 100 newest threads
        return _walked_stack_of(thread)
    frames = _FRAME.findall(stacks[thread])
    return [(_unescaped(path), int(number), _unescaped(name)) for path, number, name in frames]


def _walked_stack_of(thread: int) -> list[tuple[str, int, str]]:
    """Walk the thread's frames with the garbage collector off. Only built-ins run meanwhile, so no thread sees that."""
    innermost = map(methodcaller("get", thread), starmap(sys._current_frames, [()]))
    outwards = takewhile(bool, accumulate(chain(innermost, repeat("f_back")), getattr))
    frames: list[Any] = []
    atomically(gc.disable, partial(frames.extend, outwards), gc.enable if gc.isenabled() else gc.disable)
    return [(frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name) for frame in frames]


def _unescaped(text: str) -> str:
    return _ESCAPE.sub(lambda match: chr(int(match[1] or match[2] or match[3], 16)), text)


def _module_of(path: str) -> str:
    """Return the longest ending of the path that names a loaded module."""
    if path.startswith("<frozen "):
        return path[len("<frozen ") : -1]
    parts = os.path.splitext(path)[0].removesuffix(os.sep + "__init__").split(os.sep)
    names = (".".join(parts[first:]) for first in range(len(parts)))
    return next((name for name in names if name in sys.modules), "__main__")


def _qualified(name: str, path: str, number: int) -> str:
    """Add the classes and functions around a function, from the indentation of its source."""
    if sys.version_info < (3, 11):  # the tracer knows no qualified names there either
        return name
    lines = linecache.getlines(path)[:number]
    depth = sys.maxsize
    outer: list[str] = []
    for line in reversed(lines):
        indent = len(line) - len(line.lstrip())
        if indent < depth and (match := _DEFINITION.match(line)):
            if depth < sys.maxsize:
                outer.insert(0, match[2] if match[1] == "class" else f"{match[2]}.<locals>")
                depth = indent
            elif match[2] == name:
                depth = indent
    return ".".join([*outer, name])
