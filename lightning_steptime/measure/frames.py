"""Finds the user's own line in a stack of frames."""

import gc
import os
import sys
import sysconfig
from collections.abc import Iterable
from functools import lru_cache
from types import FrameType

from lightning_steptime import internals

_NEVER_THE_USERS = ("torch", "lightning_steptime", "pytorch_lightning", "lightning", "lightning_fabric", "torchmetrics")
_LOOPS = (
    *(
        f"{package}.{module}"
        for package in ("pytorch_lightning", "lightning.pytorch")
        for module in ("loops.", "trainer.trainer")
    ),
    "torch.utils.data._utils.worker",
)
_DEBUGGERS = ("bdb", "pdb", "ipdb", "pudb", "pydevd", "debugpy")
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep


class UserCode:
    """Tells the user's code from libraries. Installed code is theirs if it is the package of one of ``things``."""

    def __init__(self, things: Iterable[object]) -> None:
        modules = {type(thing).__module__ for thing in things}
        self._packages = {module.partition(".")[0] for module in modules} - {*_NEVER_THE_USERS, "builtins"}
        self._examples = {module for module in modules if module.startswith("lightning_steptime.cli.")}

    def owns(self, frame: FrameType) -> bool:
        module = str(frame.f_globals.get("__name__"))
        if frame.f_code.co_filename == "<string>":  # generated, as for a dataclass, unless it is `python -c`
            return module == "__main__" and sys.argv[:1] == ["-c"]
        package = module.partition(".")[0]
        if module in self._examples or package in self._packages:
            return True
        return not (package in _NEVER_THE_USERS or _is_installed(frame.f_code.co_filename))

    def line_in(self, frame: FrameType | None, number: int | None = None) -> tuple[str, str]:
        """The innermost line of theirs, as "path:line function", and the library function that it calls.

        ``number`` replaces the line of ``frame`` itself. The search ends at the Trainer and its loops: the line that
        called ``fit`` explains nothing.
        """
        callee = ""
        while frame is not None:
            module, code = str(frame.f_globals.get("__name__")), frame.f_code
            name = getattr(code, "co_qualname", code.co_name)
            if module.startswith(_LOOPS) and not name.endswith("save_checkpoint"):
                break
            if self.owns(frame):
                function = name.replace(".<locals>", "").replace(" ", "_")
                return f"{_shown(code.co_filename)}:{number or frame.f_lineno} {function}", callee
            if not module.startswith(("lightning_steptime", "contextlib")) and "<locals>" not in name:
                callee = f"{module.partition('.')[0]}.{name}".replace(internals.MODULE_CALL.name, "__call__")
            frame, number = frame.f_back, None
        return "", callee

    def line_of_thread(self, thread: int) -> tuple[str, str] | None:
        """Where another thread is. None at a debugger's prompt. Such a walk has risks, so it is for stalls."""
        if sysconfig.get_config_var("Py_GIL_DISABLED"):
            return "", ""
        may_deadlock = sys.version_info < (3, 12) and gc.isenabled()  # by a collection inside: CPython issue 106883
        try:
            if may_deadlock:
                gc.disable()
            innermost = frame = sys._current_frames().get(thread)
        finally:
            if may_deadlock:
                gc.enable()
        while frame is not None:
            if str(frame.f_globals.get("__name__")).lstrip("_").startswith(_DEBUGGERS) and _is_prompt(frame):
                return None
            frame = frame.f_back
        return self.line_in(innermost)


def _is_prompt(frame: FrameType) -> bool:
    """A debugger that has only started the script is no prompt."""
    return frame.f_code.co_name in ("interaction", "do_wait_suspend", "trace_dispatch")


@lru_cache(maxsize=4096)
def _is_installed(path: str) -> bool:
    is_generated = path.startswith("<") and not path.startswith(("<stdin", "<ipython"))
    return is_generated or "-packages" + os.sep in path or path.startswith(_STANDARD_LIBRARY) or "torchinductor" in path


@lru_cache(maxsize=4096)
def _shown(path: str) -> str:
    if (installed := "-packages" + os.sep) in path:
        return path.rpartition(installed)[2]
    for folder in (os.getcwd(), *filter(os.path.isabs, sys.path[:1])):
        if path.startswith(folder + os.sep) and folder != os.sep:
            return path[len(folder) + 1 :]
    return path
