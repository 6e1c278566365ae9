"""Runs a script or a module in this process, as ``python`` would."""

import os
import runpy
import sys
import traceback
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Script:
    """A file, or a module as for ``python -m``, with its command-line arguments."""

    name: str
    is_module: bool = False
    arguments: Sequence[str] = ()

    def run(self) -> None:
        """Run it as ``__main__``. Whatever it raises comes through, ``SystemExit`` too."""
        sys.argv = [self.name, *self.arguments]
        if self.is_module:
            sys.path[0] = os.getcwd()
            runpy.run_module(self.name, run_name="__main__", alter_sys=True)
        else:
            sys.path[0] = os.path.dirname(os.path.realpath(self.name))
            runpy.run_path(os.path.abspath(self.name), run_name="__main__")


def failing_line(error: BaseException) -> int | None:
    """Return the innermost line of the script itself that an error from ``Script.run`` has passed through."""
    frames = traceback.walk_tb(error.__traceback__)
    lines = [line for frame, line in frames if frame.f_globals.get("__name__") == "__main__"]
    return lines[-1] if lines else None
