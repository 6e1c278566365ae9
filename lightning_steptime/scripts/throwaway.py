"""Gives `tune` and `check-lr` a process in which a user's script changes no file, and leaves none behind.

Those commands run a training script only to look at it, so the script must not overwrite a checkpoint, start a run in
a tracker such as W&B, or print over the command's own output. Everything that the process writes goes to a temporary
scratch folder instead, which is deleted afterwards:

    <scratch>/files/    the files that the script has written from Python, and from which it reads them back
    <scratch>/tmp/      its temporary files, and the caches of torch.compile
    <scratch>/output    what it has printed
    <scratch>/result    the pickled result, which is how the parent gets the answer

Writes by native code or other programs cannot be redirected. The kernel refuses them where it has Landlock, a Linux
feature by which a process gives up rights. Elsewhere such writes really happen.
This guards against accidents, and not against a hostile script: the process has the user's rights and the network.

The process, and the programs that it has started, are killed when the work is over or the parent dies.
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

        An ``InputError`` from it is raised here, and ``TimeoutError`` after ``timeout`` seconds. Any other error
        in ``work`` is raised as a ``RuntimeError`` with its traceback. ``work`` and its result must be picklable.
        On Linux the process is a fork, so the caller must not have started CUDA.
        """
        context: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            throwaway = cls(Path(scratch).resolve())
            process = context.Process(target=throwaway._main, args=(work,))
            process.start()
            try:
                _wait_for_exit(process, timeout)
                # A process that has written its result just before the deadline is in time, even if it has not exited.
                if process.exitcode is None and not throwaway._result.exists():
                    raise TimeoutError
            finally:
                _kill_with_descendants(process)
            if not throwaway._result.exists():  # the process died without reaching `finish`
                last_line = throwaway.last_line_of_output()
                if process.exitcode == _KILLED:
                    raise InputError("The script's process was killed, most likely for a lack of memory.")
                raise InputError(f"The script's process ended with status {process.exitcode}. {last_line}".strip())
            result = pickle.loads(throwaway._result.read_bytes())
        if isinstance(result, Exception):
            raise result
        return result

    def finish(self, result: object) -> NoReturn:
        """Exit at once, without the script's clean-up. ``run`` returns ``result``, or raises it if it is an error."""
        self._result.write_bytes(pickle.dumps(result))
        os._exit(0)

    def last_line_of_output(self) -> str:
        """Return the last line that the script has printed, which may say why it ended. Either process may call it."""
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError, ValueError):  # the script may have closed it
                stream.flush()
        lines = self._output.read_text(errors="replace").strip().splitlines() if self._output.exists() else []
        return lines[-1] if lines else ""

    def _main(self, work: Callable[["Throwaway"], Any]) -> None:
        """Do the work in the child, and hand its result or its error to the parent."""
        try:
            self._isolate()
            self.finish(work(self))
        except InputError as error:
            self.finish(error)
        except Exception:  # noqa: BLE001
            self.finish(RuntimeError(f"The throwaway process failed:\n{traceback.format_exc()}"))

    def _isolate(self) -> None:
        """Turn the newly started child into the throwaway process. None of this is ever undone."""
        if sys.platform != "win32":
            # The child now leads a process group, which the programs that it starts join. `killpg` ends them all.
            os.setsid()
            threading.Thread(target=_end_with_parent, daemon=True).start()
        # multiprocessing has fixed the child's start method, so the script's own `set_start_method` would raise.
        multiprocessing.set_start_method(None, force=True)
        self._hide_output()
        # Write no .pyc files beside the user's modules, from this interpreter or from one that the script starts.
        sys.dont_write_bytecode = True
        os.environ["PYTHONDONTWRITEBYTECODE"] = "1"
        _make_temporary_files_in(self.scratch / "tmp")
        _keep_compiled_code_in(self.scratch / "tmp")
        refuse_writes_outside(str(self.scratch))  # by Landlock; without Landlock it does nothing
        # Replace `open` and the functions of `os`. The overlay gives them a copy in <scratch>/files of each file that
        # the script changes, and the user's real file otherwise.
        redirect_files(Overlay(str(self.scratch)))
        disable_trackers(self.scratch)

    def _hide_output(self) -> None:
        """Send all output to a file, by descriptor, so that native code and other programs are covered too."""
        with self._output.open("ab") as file:
            for descriptor in (1, 2):
                os.dup2(file.fileno(), descriptor)
        # The inherited streams may have been replaced by ones that do not write to those descriptors.
        sys.stdout = open(1, "w", buffering=1, errors="replace", closefd=False)  # noqa: SIM115
        sys.stderr = open(2, "w", buffering=1, errors="replace", closefd=False)  # noqa: SIM115


def _make_temporary_files_in(folder: Path) -> None:
    """Have ``tempfile`` make its files in this folder, where native code and other programs can use them too.

    Otherwise a file such as /tmp/abc would be redirected, and a program that is given that path would not find it.
    ``gettempdir`` and ``os.environ`` still name the real folder, since a cluster's data is often staged there.
    """

    def in_folder(original: Function, /, *args: Any, **kwargs: Any) -> Any:
        bound = inspect.signature(original).bind(*args, **kwargs)
        # Respect a folder that the script has chosen. `tempfile` refuses a str folder beside a bytes prefix or suffix.
        if bound.arguments.get("dir") is None and not any(isinstance(a, bytes) for a in bound.arguments.values()):
            bound.arguments["dir"] = str(folder)
        return original(*bound.args, **bound.kwargs)

    folder.mkdir()
    makers: list[Function] = [tempfile.mkdtemp, tempfile.mkstemp, tempfile.NamedTemporaryFile]
    replace_everywhere([Replacement(maker, in_folder) for maker in makers])  # also where it was imported by name
    os.putenv("TMPDIR", str(folder))  # programs that are started inherit this, while `os.environ` stays as it is


def _keep_compiled_code_in(folder: Path) -> None:
    """Move the caches of ``torch.compile``, since the compilers that it starts cannot see redirected files."""
    for cache in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"):
        os.environ[cache] = str(folder / cache.lower())
    # The folders for precompiled C++ headers follow neither variable. Each is a global (`name`) of one of torch's
    # modules (`root`), so it is overwritten as soon as that module has been imported.
    for private in internals.HEADER_FOLDERS:
        when_imported(private.root, partial(_set_folder, name=private.name, folder=folder / private.name.lower()))


def _set_folder(module: ModuleType, name: str, folder: Path) -> None:
    setattr(module, name, str(folder))


def _end_with_parent() -> None:
    """Keep the script from running on unseen after the command has been killed."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os.killpg(0, signal.SIGKILL)  # 0 is this process's own group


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
