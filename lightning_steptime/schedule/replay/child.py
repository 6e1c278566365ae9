"""Runs a generator in a forked, sandboxed child under a deadline, and returns the last thing that it yielded.

The user's schedule code is tried in this way, so that a side effect, crash or hang cannot reach the training.
"""

import ctypes
import os
import sys
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any, NoReturn, TypeVar

from lightning_steptime.schedule.replay import fork, sandbox
from lightning_steptime.schedule.replay.errors import NoIsolation, NotReplayable, describe, raise_if_interruption

T = TypeVar("T")

_RETRIES = 2
_WAIT_FOR_THE_START_S = 0.5
_WAIT_FOR_A_BETTER_RESULT_S = 1.0


class _ChildLost(NotReplayable):
    """The child gave no answer. It may have inherited a lock that is free at the next fork."""


def run_in_child(work: Callable[[], Iterator[T]], seconds: float) -> T:
    """Return the last result that ``work`` yields in a child within ``seconds``.

    Each result improves on the one before, so whatever happens to the child after the first loses little.
    """
    if not fork.is_supported():
        raise NoIsolation("it takes Linux on x86-64 or ARM64, and a Python with a GIL")
    deadline = time.monotonic() + seconds
    for _ in range(_RETRIES):
        try:
            start_deadline = min(deadline, time.monotonic() + _WAIT_FOR_THE_START_S)
            return _run_once(work, start_deadline, deadline)
        except _ChildLost:
            if time.monotonic() >= deadline:
                raise
    return _run_once(work, start_deadline=deadline, deadline=deadline)


def _run_once(work: Callable[[], Iterator[T]], start_deadline: float, deadline: float) -> T:
    with ExitStack() as stack:
        try:
            reader, writer = map(stack.enter_context, Pipe(duplex=False))
            stack.enter_context(fork.forked(partial(_child_main, work, writer)))
        except (OSError, RuntimeError) as error:  # the second, where an audit hook forbids forks
            raise_if_interruption(error)
            raise NoIsolation(f"the fork failed: {error}") from error
        writer.close()
        if not reader.poll(max(0, start_deadline - time.monotonic())):
            raise _ChildLost("its copy did not start in time")
        return _last_result(reader, deadline)  # type: ignore[no-any-return]


def _last_result(reader: Connection, deadline: float) -> Any:
    results = []
    # Not an exception, whose traceback would keep this frame and its callers alive until a garbage collection.
    error_class = NotReplayable
    why_none = "it takes too long, or never returns"
    while reader.poll(max(0, deadline - time.monotonic())):
        try:
            kind, value = reader.recv()
        except (EOFError, OSError) as error:
            raise_if_interruption(error)
            error_class = _ChildLost
            why_none = "its copy crashed, exited, waited for a lock, or used shared memory or the GPU"
            break
        if kind == "fault":
            raise RuntimeError(value)
        if kind == "no sandbox":
            raise NoIsolation(value)
        if kind == "stop":
            why_none = value
            break
        if kind == "result":
            results.append(value)
            deadline = min(deadline, time.monotonic() + _WAIT_FOR_A_BETTER_RESULT_S)
    if not results:
        raise error_class(why_none)
    return results[-1]


def _child_main(work: Callable[[], Iterator[Any]], writer: Connection) -> NoReturn:
    try:
        sys.setprofile(None)
        try:
            sandbox.enter(keep=writer.fileno())
        except OSError as error:
            writer.send(("no sandbox", str(error)))
        else:
            writer.send(("started", None))
            warnings.simplefilter("ignore")
            _use_one_thread()
            for result in work():
                writer.send(("result", result))
            writer.send(("stop", "it gave no result"))
    except NotReplayable as reason:
        writer.send(("stop", str(reason)))
    except MemoryError:
        writer.send(("stop", "it takes too much memory"))
    except Exception as error:  # noqa: BLE001  (a bug of ours, which the parent raises)
        writer.send(("fault", f"{describe(error)} in {traceback.extract_tb(error.__traceback__)[-1].name}"))
    finally:
        os._exit(0)


def _use_one_thread() -> None:
    """Turn off OpenMP's threads, which did not survive the fork. ``torch.set_num_threads`` would wait for some."""
    if set_num_threads := getattr(ctypes.CDLL(None), "omp_set_num_threads", None):
        set_num_threads(1)
