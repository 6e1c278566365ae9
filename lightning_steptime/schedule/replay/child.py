"""Runs a generator in a forked, sandboxed child under a deadline, and returns the last thing that it yielded."""

import os
import signal
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any, NoReturn, TypeVar

import torch

from lightning_steptime.faults import warnings_ignored
from lightning_steptime.schedule.replay import sandbox

T = TypeVar("T")

_WAIT_FOR_A_BETTER_RESULT_S = 1.0


class NotReplayable(Exception):
    """A schedule cannot be run ahead of the training. The message says why, to follow "was not checked:"."""


class NoIsolation(NotReplayable):
    """No sandboxed child can be had here."""

    def __init__(self, cause: object) -> None:
        super().__init__(f"it runs code of yours, and that cannot be isolated here ({cause})")


def run_in_child(work: Callable[[], Iterator[T]], seconds: float) -> T:
    """Each result improves on the one before, so whatever happens to the child after the first loses little."""
    if not sandbox.is_supported():
        raise NoIsolation("it takes Linux, on x86-64 or ARM64")
    deadline = time.monotonic() + seconds
    with ExitStack() as stack:
        try:
            reader, writer = map(stack.enter_context, Pipe(duplex=False))
            stack.enter_context(_sigchld_hidden())
            with _signals_blocked(), warnings_ignored():  # Python 3.12 warns of any fork beside other threads
                if not (pid := os.fork()):
                    _be_the_child(work, writer)
                stack.callback(_kill_and_reap, pid)
        except (OSError, RuntimeError) as error:  # the second, where an audit hook or the interpreter forbids forks
            raise NoIsolation(f"the fork failed: {error}") from error
        writer.close()
        return _last_result(reader, deadline)  # type: ignore[no-any-return]


def _last_result(reader: Connection, deadline: float) -> Any:
    results, why_none = [], "it takes too long, or never returns"
    while reader.poll(max(0, deadline - time.monotonic())):
        try:
            kind, value = reader.recv()
        except (EOFError, OSError):
            kind, value = "stop", "its copy crashed, exited, waited for a lock or wrote to shared memory"
        if kind == "fault":
            raise RuntimeError(value)
        if kind == "no sandbox":
            raise NoIsolation(value)
        if kind == "stop":
            why_none = value
            break
        results.append(value)
        deadline = min(deadline, time.monotonic() + _WAIT_FOR_A_BETTER_RESULT_S)
    if not results:
        raise NotReplayable(why_none)
    return results[-1]


def _be_the_child(work: Callable[[], Iterator[Any]], writer: Connection) -> NoReturn:
    try:
        sys.settrace(None)  # a debugger's breakpoint is not meant for this copy
        sys.setprofile(None)
        warnings.simplefilter("ignore")
        torch.set_num_threads(1)  # OpenMP's threads did not survive the fork
        try:
            sandbox.enter(keep=writer.fileno())
        except OSError as error:
            writer.send(("no sandbox", str(error)))
        else:
            for result in work():
                writer.send(("result", result))
            writer.send(("stop", "it gave no result"))
    except NotReplayable as reason:
        writer.send(("stop", str(reason)))
    except MemoryError:
        writer.send(("stop", "it takes too much memory"))
    except Exception as error:  # noqa: BLE001  (ours, to be raised under the parent's guard)
        writer.send(("fault", f"{error!r} in {traceback.extract_tb(error.__traceback__)[-1].name}"))
    finally:
        os._exit(0)


def _kill_and_reap(pid: int) -> None:
    with suppress(ChildProcessError, ProcessLookupError):  # whoever ignores SIGCHLD has had it reaped
        if os.waitpid(pid, os.WNOHANG) == (0, 0):
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)


@contextmanager
def _signals_blocked() -> Iterator[None]:
    """The child keeps them blocked, so that a Ctrl-C or a scheduler's signal runs no handler of the user's there."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


@contextmanager
def _sigchld_hidden() -> Iterator[None]:
    """The user's handler does not hear of our child. If one of theirs ended meanwhile, it hears of that afterwards."""
    handler = signal.getsignal(signal.SIGCHLD)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    try:
        yield
    finally:
        signal.signal(signal.SIGCHLD, handler)
        try:
            has_ended = os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        except ChildProcessError:
            has_ended = None
        if has_ended:
            signal.raise_signal(signal.SIGCHLD)
