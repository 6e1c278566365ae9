"""Forks without running fork handlers, so that the fork cannot block the process that makes it.

The LR check tries the user's schedule code in such a copy of the training process.
``os.fork`` first runs every library's handlers and takes the allocator's locks, and any of those may wait for ever for
another thread: OpenBLAS's handler does while a matrix product runs. The ``clone`` system call waits for none of them.
The risk moves to the child, which may inherit a lock that is held. So the caller must give it a deadline.
"""

import _imp
import ctypes
import gc
import os
import platform
import signal
import sys
import sysconfig
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import islice
from operator import methodcaller
from typing import NoReturn

_SYS_CLONE = {"x86_64": 56, "aarch64": 220}
_STDERR = 2
_WAIT_FOR_ANY_KIND = 0x40000000  # __WALL, without which a child that sends no signal cannot be waited for


def is_supported() -> bool:
    """Tell whether this system has ``clone``, and a GIL that keeps Python's objects whole while they are copied."""
    has_gil = sys.implementation.name == "cpython" and not sysconfig.get_config_var("Py_GIL_DISABLED")
    return has_gil and sys.platform == "linux" and hasattr(os, "fork") and platform.machine() in _SYS_CLONE


@contextmanager
def forked(main: Callable[[], NoReturn]) -> Iterator[None]:
    """Run ``main`` in a copy of this thread, and kill that child on leaving the block.

    The child sends no SIGCHLD, and the user's ``os.wait`` does not see it. It keeps all signals blocked, so that a
    Ctrl-C or SLURM's signal runs no handler of the user's there.
    """
    sys.audit("os.fork")  # whoever forbids forks means this one too
    pids: list[int] = []
    try:
        _clone(main, pids)
        yield
    finally:
        for pid in pids:
            if pid > 0:
                with suppress(ChildProcessError, ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
                    os.waitpid(pid, _WAIT_FOR_ANY_KIND)


def _clone(main: Callable[[], NoReturn], pids: list[int]) -> None:
    """Fork, and append the child's id to ``pids``. A signal handler's exception could lose a return value."""
    libc = ctypes.PyDLL(None, use_errno=True)  # a PyDLL keeps the GIL during a call
    # This resets the interpreter's locks, and forgets the threads that the child does not have.
    repair_interpreter = ctypes.PYFUNCTYPE(None)(("PyOS_AfterFork_Child", ctypes.pythonapi))
    # With no flags, `clone` copies the process as `fork` does, but the child sends no signal when it ends.
    arguments = map(ctypes.c_long, (_SYS_CLONE[platform.machine()], 0, 0, 0, 0, 0))
    parent = os.getpid()

    def take_over(*event: object) -> None:
        """Run ``main`` in place of Python's fork handlers, which the repair calls last. This is a profile function."""
        if os.getpid() != parent:
            main()

    # Setting a profile or trace function runs any audit hook, which is bytecode, and the child may hang in that. So the
    # parent sets it. Only the user's own profiler or debugger, which must stay in the parent, is replaced in the child.
    is_set_in_parent = sys.getprofile() is None
    replace_users_hooks: list[Callable[[], object]] = []
    if sys.gettrace():
        replace_users_hooks.append(partial(sys.settrace, None))
    if not is_set_in_parent:
        replace_users_hooks.append(partial(sys.setprofile, take_over))
    # Until the interpreter is repaired, the child may run no bytecode: it would hand the GIL to a thread that is gone.
    # So C iterators make these calls. They stop at the first true result, which in the parent is the child's id.
    # The child gets 0 there and goes on, so each later call must return something false too.
    calls = [
        partial(libc.syscall, *arguments),
        partial(ctypes.PYFUNCTYPE(None, ctypes.c_int)(("close", libc)), _STDERR),  # a child that dies says nothing
        gc.freeze,  # the parent's garbage may have finalizers
        _imp.acquire_lock,  # the repair releases it
        *replace_users_hooks,
        repair_interpreter,
        main,  # if there is no such handler
    ]
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, ())  # this only reads the mask
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        if is_set_in_parent:
            sys.setprofile(take_over)
        pids.extend(islice(filter(None, map(methodcaller("__call__"), calls)), 1))
    finally:
        if os.getpid() != parent:
            os._exit(0)
        try:
            if is_set_in_parent:
                sys.setprofile(None)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    if pids[0] < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
