"""Finds the user's own line in a stack of frames."""

import os
import sys
import sysconfig
from collections.abc import Iterable
from functools import lru_cache
from types import FrameType

_NEVER_THE_USERS = ("torch", "lightning_steptime", "pytorch_lightning", "lightning", "lightning_fabric", "torchmetrics")
_LOOPS = ("pytorch_lightning.loops.", "lightning.pytorch.loops.", "torch.utils.data._utils.worker")
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep


class UserCode:
    """Tells the user's code from libraries. Installed code is theirs if it is the package of one of ``things``."""

    def __init__(self, things: Iterable[object]) -> None:
        modules = {type(thing).__module__ for thing in things}
        self._packages = {module.partition(".")[0] for module in modules} - {*_NEVER_THE_USERS, "builtins"}
        self._modules = {
            module for module in modules if module.startswith("lightning_steptime.cli.")
        }  # our own examples

    def line_in(self, frame: FrameType | None) -> tuple[str, str]:
        """The innermost line of theirs, as "path:line function", and the library function that it calls.

        The search ends at the training loop: the line that called ``fit`` explains nothing.
        """
        callee = ""
        while frame is not None:
            module, code = str(frame.f_globals.get("__name__")), frame.f_code
            if module.startswith(_LOOPS):
                break
            name, package = getattr(code, "co_qualname", code.co_name), module.partition(".")[0]
            if (
                module in self._modules
                or package in self._packages
                or not (package in _NEVER_THE_USERS or _is_installed(code.co_filename))
            ):
                return f"{_shown(code.co_filename)}:{frame.f_lineno} {name.rpartition('<locals>.')[2]}", callee
            if package != "lightning_steptime":
                callee = f"{package}.{name}"
            frame = frame.f_back
        return "", callee


@lru_cache(maxsize=4096)
def _is_installed(path: str) -> bool:
    is_generated = path.startswith("<") and not path.startswith(("<stdin", "<ipython", "<string"))
    return is_generated or "-packages" + os.sep in path or path.startswith(_STANDARD_LIBRARY) or "torchinductor" in path


@lru_cache(maxsize=4096)
def _shown(path: str) -> str:
    for folder in (os.getcwd(), *filter(os.path.isabs, sys.path[:1])):
        if path.startswith(folder + os.sep) and folder != os.sep:
            return path[len(folder) + 1 :]
    return path
