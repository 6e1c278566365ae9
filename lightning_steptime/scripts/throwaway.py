"""Gives `tune` and `check-lr` a process in which a user's script changes no file, and leaves none behind.

The process sees its own changes, which are kept in a temporary folder. Its output is hidden, and it starts no run in a
tracker. This guards against accidents, and not against a hostile script: the process has the user's rights and the
network. Writes by native code or other programs are refused where Linux has Landlock, and really happen elsewhere.
"""

import inspect
import math
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from multiprocessing.process import BaseProcess
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

from lightning_steptime.base import internals
from lightning_steptime.errors import InputError
from lightning_steptime.scripts.landlock import refuse_writes_outside
from lightning_steptime.scripts.overlay import Overlay
from lightning_steptime.scripts.patching import Function, Replacement, replace_everywhere, when_imported
from lightning_steptime.scripts.redirection import redirect_files
from lightning_steptime.scripts.trackers import disable_trackers

_POLL_S = 0.05
_KILLED = -9  # the exit code after SIGKILL, which the kernel sends when memory runs out


class Throwaway:
    """A handle on the throwaway process, whose temporary folder is ``scratch``.

    The parent calls ``Throwaway.run(work)``. In the child, ``work`` gets the handle, and may end early with ``finish``.
    """

    def __init__(self, scratch: Path) -> None:
        self.scratch = scratch
        self._output = scratch / "output"
        self._result = scratch / "result"

    @classmethod
    def run(cls, work: Callable[["Throwaway"], Any], timeout: float | None = None) -> Any:
        """Call ``work(process)`` in a new process, and return what it returns or passes to ``finish``.

        An ``InputError`` from it is raised here, and ``TimeoutError`` after ``timeout`` seconds. ``work`` and its
        result must be picklable. On Linux the process is a fork, so the caller must not have started CUDA.
        """
        context: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            throwaway = cls(Path(scratch).resolve())
            process = context.Process(target=throwaway._main, args=(work,))
            process.start()
            try:
                _wait_for_exit(process, timeout)
                if process.exitcode is None and not throwaway._result.exists():
                    raise TimeoutError
            finally:
                _kill_with_descendants(process)
            if not throwaway._result.exists():
                said = throwaway.last_line_of_output()
                if process.exitcode == _KILLED:
                    raise InputError("The script's process was killed, most likely for a lack of memory.")
                raise InputError(f"The script's process ended with status {process.exitcode}. {said}".strip())
            result = pickle.loads(throwaway._result.read_bytes())
        if isinstance(result, Exception):
            raise result
        return result

    def finish(self, result: object) -> NoReturn:
        """Exit at once, without the script's clean-up. ``run`` returns ``result``, or raises it if it is an error."""
        self._result.write_bytes(pickle.dumps(result))
        os._exit(0)

    def last_line_of_output(self) -> str:
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError, ValueError):  # the script may have closed it
                stream.flush()
        lines = self._output.read_text(errors="replace").strip().splitlines() if self._output.exists() else []
        return lines[-1] if lines else ""

    def _main(self, work: Callable[["Throwaway"], Any]) -> None:
        try:
            self._isolate()
            self.finish(work(self))
        except InputError as error:
            self.finish(error)
        except Exception:  # noqa: BLE001
            self.finish(RuntimeError(f"The throwaway process failed:\n{traceback.format_exc()}"))

    def _isolate(self) -> None:
        if sys.platform != "win32":
            os.setsid()  # so that the programs that the script starts can be ended with it
            threading.Thread(target=_end_with_parent, daemon=True).start()
        multiprocessing.set_start_method(None, force=True)  # the script may choose its own
        self._hide_output()
        sys.dont_write_bytecode = True
        os.environ["PYTHONDONTWRITEBYTECODE"] = "1"
        _make_temporary_files_in(self.scratch / "tmp")
        _keep_compiled_code_in(self.scratch / "tmp")
        refuse_writes_outside(str(self.scratch))
        redirect_files(Overlay(str(self.scratch)))
        disable_trackers(self.scratch)

    def _hide_output(self) -> None:
        """Send all output to a file, by descriptor, so that native code and other programs are covered too."""
        with self._output.open("ab") as file:
            for descriptor in (1, 2):
                os.dup2(file.fileno(), descriptor)
        sys.stdout = open(1, "w", buffering=1, errors="replace", closefd=False)  # noqa: SIM115
        sys.stderr = open(2, "w", buffering=1, errors="replace", closefd=False)  # noqa: SIM115


def _make_temporary_files_in(folder: Path) -> None:
    """Put new temporary files where native code and other programs can use them too.

    ``gettempdir`` and ``os.environ`` still name the real folder, since a cluster's data is often staged there.
    """

    def in_folder(original: Function, /, *args: Any, **kwargs: Any) -> Any:
        bound = inspect.signature(original).bind(*args, **kwargs)
        if bound.arguments.get("dir") is None and not any(isinstance(a, bytes) for a in bound.arguments.values()):
            bound.arguments["dir"] = str(folder)
        return original(*bound.args, **bound.kwargs)

    folder.mkdir()
    makers: list[Function] = [tempfile.mkdtemp, tempfile.mkstemp, tempfile.NamedTemporaryFile]
    replace_everywhere([Replacement(maker, in_folder) for maker in makers])
    os.putenv("TMPDIR", str(folder))


def _keep_compiled_code_in(folder: Path) -> None:
    """Move the caches of ``torch.compile``, since the compilers that it starts cannot see the overlay's files."""
    for cache in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"):
        os.environ[cache] = str(folder / cache.lower())
    for private in internals.HEADER_FOLDERS:  # the precompiled C++ headers follow neither variable
        when_imported(private.root, partial(_set_folder, name=private.name, folder=folder / private.name.lower()))


def _set_folder(module: ModuleType, name: str, folder: Path) -> None:
    setattr(module, name, str(folder))


def _end_with_parent() -> None:
    """Keep the script from running on unseen after the command has been killed."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os.killpg(0, signal.SIGKILL)


def _wait_for_exit(process: BaseProcess, timeout: float | None) -> None:
    """Wait for the process alone. ``join`` would also wait for its forked children, such as a loader's workers."""
    deadline = math.inf if timeout is None else time.monotonic() + timeout
    while process.exitcode is None and time.monotonic() < deadline:
        process.join(_POLL_S)


def _kill_with_descendants(process: BaseProcess) -> None:
    if sys.platform != "win32" and process.pid:
        with suppress(ProcessLookupError, PermissionError):  # none is left
            os.killpg(process.pid, signal.SIGKILL)
    process.kill()
    process.join()
