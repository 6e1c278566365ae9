"""Runs a user's script or module in this process, as ``python`` would, and helps to report the script's errors.

Commands such as `run` and `check-lr` patch torch or Lightning to watch a script that they do not edit, so the script
has to run in the patched process. It should notice no difference, and so gets the ``__main__``, ``sys.argv`` and
``sys.path[0]`` that ``python`` would give it. If the script raises, ``without_our_frames`` gives the traceback that
``python`` would print, and ``failing_line`` gives the line for a short message.

This file must not import torch or numpy, since the script may set their environment variables before it imports them.
"""

import builtins
import os
import pkgutil
import runpy
import sys
import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.machinery import SourceFileLoader
from types import ModuleType, TracebackType

from lightning_steptime.errors import InputError

_OUR_MAIN = sys.modules["__main__"]  # kept alive, since it is still running when the script's module replaces it
_OUR_FOLDER = os.path.dirname(os.path.dirname(os.path.abspath(__file__))) + os.sep


@dataclass(frozen=True)
class Script:
    """A file, or a module as for ``python -m``, with its command-line arguments."""

    name: str
    is_module: bool = False
    arguments: Sequence[str] = ()

    def check_exists(self) -> None:
        """Raise InputError unless the name is a file or a folder with a ``__main__.py``. A module is not looked up."""
        if self.is_module or os.path.isfile(self.name) or os.path.isfile(os.path.join(self.name, "__main__.py")):
            return
        is_dotted_name = all(part.isidentifier() for part in self.name.split("."))
        hint = " For a module, pass -m." if is_dotted_name and not self.name.endswith(".py") else ""
        raise InputError(f"{self.name} is not a file.{hint}")

    def run(self) -> None:
        """Run the script as ``__main__``. Whatever it raises comes through, even ``SystemExit``.

        Unlike ``runpy.run_path``, this leaves the script's module as ``__main__`` afterwards, as ``python`` does.
        """
        main = ModuleType("__main__")
        vars(main).update(__builtins__=builtins, __annotations__={})
        sys.modules["__main__"] = main
        run_module = runpy._run_module_as_main  # type: ignore[attr-defined]  # what `python -m` calls
        path = os.path.abspath(self.name)
        # Under `python -m`, argv[0] is "-m" until `run_module` has found the module's file and puts that path there.
        sys.argv = ["-m" if self.is_module else self.name, *self.arguments]
        if self.is_module:
            _search_first(os.getcwd())
            run_module(self.name)
        elif pkgutil.get_importer(path):  # a folder or a zip file, whose `__main__.py` is run
            _search_first(path)
            run_module("__main__", alter_argv=False)
        else:
            _search_first(os.path.dirname(os.path.realpath(path)))
            loader = SourceFileLoader("__main__", path)
            vars(main).update(__file__=path, __cached__=None, __loader__=loader)
            # `dont_inherit` keeps any `__future__` imports of this file from applying to the script.
            exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), vars(main))


def _search_first(folder: str) -> None:
    """Replace our command's folder in ``sys.path`` by the script's. Under ``python -P`` there is no such entry."""
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = folder


def without_our_frames(error: BaseException) -> BaseException:
    """Take our own frames out of an error's traceback, which is then the one that the script would have had alone."""
    entries = []
    entry = error.__traceback__
    while entry:
        if not entry.tb_frame.f_code.co_filename.startswith(_OUR_FOLDER):
            entries.append(entry)
        entry = entry.tb_next
    # A traceback is a linked list from the outermost frame inwards, so it is built from the innermost frame.
    rebuilt = None
    for entry in reversed(entries):
        rebuilt = TracebackType(rebuilt, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return error.with_traceback(rebuilt)


def failing_line(error: BaseException) -> int | None:
    """Return the innermost line of the script itself that an error from ``Script.run`` has passed through."""
    frames = traceback.walk_tb(error.__traceback__)
    lines = [line for frame, line in frames if frame.f_globals.get("__name__") == "__main__"]
    return lines[-1] if lines else None
