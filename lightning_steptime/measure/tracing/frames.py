"""Tells the user's code from libraries, so that a finding names a line that the user can change.

Code is the user's unless it is installed, generated or in the standard library. The line to name is the user's
innermost one on the stack. If line 12 of the user's ``__getitem__`` calls ``PIL.Image.open``, then any frame inside
that call gives the place "data.py:12 Images.__getitem__" and the library call "PIL.open".

This file also shortens paths for reports, and sorts functions into the kinds that the line tracer (tracer.py) acts on.
"""

import os
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from types import CodeType, FrameType
from typing import NamedTuple

from lightning_steptime.base import internals

_NEVER_THE_USERS = ("torch", "lightning_steptime", "pytorch_lightning", "lightning", "lightning_fabric", "torchmetrics")
_LOOPS = (  # the modules with a Trainer's or a loader's own loop
    "pytorch_lightning.loops.",
    "pytorch_lightning.trainer.trainer",
    "lightning.pytorch.loops.",
    "lightning.pytorch.trainer.trainer",
    "torch.utils.data._utils.worker",
    "transformers.trainer",
)
_OUR_EXAMPLES = "lightning_steptime.lightning.examples."  # the demo's model stands in for a user's
_STANDARD_LIBRARY_FOLDER = sysconfig.get_path("stdlib")
_STANDARD_LIBRARY = _STANDARD_LIBRARY_FOLDER.lower() + os.sep  # on Windows it may say "Lib" where files say "lib"
_INSTALLED = "-packages" + os.sep
_FRAMEWORKS = {"lightning", "pytorch_lightning", "lightning_fabric", "lightning_utilities", "lightning_steptime"}
_FRAMEWORKS |= {*sys.stdlib_module_names, "tqdm", "rich", "accelerate"}
_TRACING_CHANGES_LOCALS = sys.version_info < (3, 13)

# The kinds of function, with what the tracer does in each. The order matters: a call below USERS needs no handling.
FRAMEWORK = 0  # in `_FRAMEWORKS`, whose own code queues no GPU kernel that matters: does not watch for launches
LIBRARY = 1  # any other library, such as torch: watches for calls that last long enough to have queued a kernel
USERS = 2  # watches for launches too, and follows each line
COMPILED_AUTOGRAD = 3  # removes its hooks from the autograd nodes, before the backward pass is compiled
NOT_TRACEABLE = 4  # ends the trace

CodeLine = tuple[int, int]
"""The id of a function's code, and a line's number."""


class Function(NamedTuple):
    """A function on the stack, as a report names it."""

    is_users: bool
    is_loop: bool
    """Whether it belongs to a Trainer's or a loader's own loop. The search for the user's line ends there.

    The line further out, such as ``trainer.fit(model)``, is on the stack for the whole run and so explains nothing.
    """
    path: str
    name: str
    call: str
    """Its name as a library function that the user calls. It is empty for a wrapper, and for our own code."""

    def place(self, number: int | None) -> str:
        return f"{self.path}:{number} {self.name}"


class UserCode:
    """Tells the user's code from libraries, and remembers the answer for each function.

    The user's project may itself be installed. So ``user_objects`` gives objects, such as the LightningModule, or names
    of modules, and the packages that they come from count as the user's.
    """

    def __init__(self, user_objects: Iterable[object]) -> None:
        modules = {each if isinstance(each, str) else type(each).__module__ for each in user_objects}
        self._packages = {module.partition(".")[0] for module in modules} - {*_NEVER_THE_USERS, "builtins"}
        self._examples = {module for module in modules if module.startswith(_OUR_EXAMPLES)}
        self._functions: dict[int, tuple[CodeType, Function]] = {}  # by id, since hashing code is slow
        self.kinds: dict[int, int] = {}
        """The kind of each function that has been classified, by the id of its code."""
        self._classified: list[CodeType] = []  # keeps the code alive, so that no id in `kinds` is used again
        self._folders = [folder for folder in sys.path[:1] if os.path.isabs(folder)]
        with suppress(FileNotFoundError):
            self._folders.insert(0, os.getcwd())

    def owns(self, module: str, path: str) -> bool:
        """Tell whether this module, with this file, is the user's own code."""
        if path == "<string>":  # generated, as for a dataclass, unless it is `python -c`
            return module == "__main__" and sys.argv[:1] == ["-c"]
        package = module.partition(".")[0]
        if module in self._examples or package in self._packages:
            return True
        return not (package in _NEVER_THE_USERS or _is_installed(path))

    def _describe(self, module: str, path: str, name: str) -> Function:
        call = ""
        if not module.startswith(("lightning_steptime", "contextlib")) and "<locals>" not in name:
            call = f"{module.partition('.')[0]}.{name}".replace(internals.MODULE_CALL.name, "__call__")
        # `save_checkpoint` is in the Trainer's module, but a user's line that calls it does explain the time.
        is_loop = module.startswith(_LOOPS) and not name.endswith("save_checkpoint")
        # A DataLoader's iterator is a loop too.
        is_loop |= module == internals.NEXT_BATCH.root and name.endswith("__next__")
        name = name.replace(".<locals>", "").replace(" ", "_")
        return Function(self.owns(module, path), is_loop, self.shortened(path), name, call)

    def classify(self, frame: FrameType) -> None:
        """Store the kind of this frame's function in ``kinds``."""
        code = frame.f_code
        module = str(frame.f_globals.get("__name__"))
        kind = FRAMEWORK if module.partition(".")[0] in _FRAMEWORKS else LIBRARY
        # A tracer's event may refresh the dictionary that `locals()` gave, and so break a loop over it. A few modules
        # are known only to pass that dictionary on. Code of COMPILER_MODULE shows that `torch.compile` is compiling.
        may_loop_over_locals = "locals" in code.co_names and module not in internals.ONLY_PASS_LOCALS_ON
        if (_TRACING_CHANGES_LOCALS and may_loop_over_locals) or module == internals.COMPILER_MODULE:
            kind = NOT_TRACEABLE
        elif module == internals.USES_COMPILED_AUTOGRAD.root:
            kind = COMPILED_AUTOGRAD
        elif self.owns(module, code.co_filename):
            kind = USERS
            self.function_of(frame)  # remembers the function, since `place_of` gets only the id of its code
        self._classified.append(code)
        self.kinds[id(code)] = kind

    def function_of(self, frame: FrameType) -> Function:
        code = frame.f_code
        if known := self._functions.get(id(code)):
            _, function = known
            return function
        name = getattr(code, "co_qualname", code.co_name)
        function = self._describe(str(frame.f_globals.get("__name__")), code.co_filename, name)
        self._functions[id(code)] = (code, function)
        return function

    def place_of(self, line: CodeLine | None) -> str:
        """Return "path:line function" for a line of a function that ``function_of`` has seen."""
        if not line:
            return ""
        code_id, number = line
        _, function = self._functions.get(code_id, (None, None))
        return function.place(number) if function else ""

    def line_in(self, frame: FrameType | None, number: int | None = None) -> tuple[str, str]:
        """Return the user's innermost line in the calling thread's stack, and the library function that it calls.

        The line is "path:line function", or empty if there is none. ``number`` replaces the line number of ``frame``
        itself: at a line event the frame is already on the next line, and the tracer wants the one that has just run.
        """
        return self.line_among(_outwards_from(frame), number)

    def line_among(self, frames: Iterable[FrameType], number: int | None = None) -> tuple[str, str]:
        """Do the same for the frames of any thread, given the innermost first."""
        call = ""
        for frame in frames:
            function = self.function_of(frame)
            if function.is_loop:
                break
            if function.is_users:
                return function.place(number or frame.f_lineno), call
            call = function.call or call  # the outermost wins, since that is the one that the user wrote
            number = None
        return "", call

    def shortened(self, path: str) -> str:
        """Return a path from the working directory, the script's folder or the folder of installed packages."""
        if cell := _notebook_cell(path):
            return cell
        if _INSTALLED in path:
            return path.rpartition(_INSTALLED)[2]
        for folder in (*self._folders, _STANDARD_LIBRARY_FOLDER):
            if path.startswith(folder + os.sep) and folder != os.sep:
                return path[len(folder) + 1 :]
        return path


def _outwards_from(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _notebook_cell(path: str) -> str | None:
    """Return "In[3]" for a cell's code, as IPython's tracebacks do. Its path is that of a file that does not exist."""
    with suppress(KeyError, AttributeError, TypeError):  # no IPython, no shell or an old one, or not a cell
        return str(sys.modules["IPython"].get_ipython().compile.format_code_name(path)[1])
    return None


def _is_installed(path: str) -> bool:
    is_generated = path.startswith("<") and not path.startswith(("<stdin", "<ipython"))
    return is_generated or _INSTALLED in path or path.lower().startswith(_STANDARD_LIBRARY) or "torchinductor" in path
