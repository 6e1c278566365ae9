"""Uses Linux's Landlock to refuse all writes outside one folder.

``overlay.py`` redirects a script's writes from Python, but cannot see those of native code and of other programs.
"""

import ctypes
import os
import struct
import sys

# From linux/landlock.h and linux/prctl.h. The system calls have the same numbers on x86-64 and ARM64.
_CREATE_RULESET = 444
_ADD_RULE = 445
_RESTRICT_SELF = 446
_ASK_FOR_VERSION = 1
_RULE_PATH_BENEATH = 1
_WRITE_FILE = 1 << 1
_REMOVE_MAKE_AND_MOVE = sum(1 << bit for bit in range(4, 14))
_TRUNCATE = 1 << 14
_PR_SET_NO_NEW_PRIVS = 38

_FIRST_VERSION_WITH_MOVES = 2  # Linux 5.19. The version before refuses every move between two folders.
_FIRST_VERSION_WITH_TRUNCATE = 3
_ALWAYS_WRITABLE = ("/dev", "/proc")  # GPUs, shared memory and the names of threads


def available_version() -> int:
    """Return the version of Landlock that this kernel offers, or 0 if it has none that serves."""
    if sys.platform != "linux":
        return 0
    version = _libc("syscall", _CREATE_RULESET, 0, 0, _ASK_FOR_VERSION)
    return version if version >= _FIRST_VERSION_WITH_MOVES else 0


def refuse_writes_outside(folder: str) -> None:
    """Confine this thread, and each thread and process that it starts later. Without Landlock, do nothing."""
    version = available_version()
    if not version:
        return
    rights = _WRITE_FILE | _REMOVE_MAKE_AND_MOVE | (_TRUNCATE if version >= _FIRST_VERSION_WITH_TRUNCATE else 0)
    handled = struct.pack("=Q", rights)
    ruleset = _checked(_libc("syscall", _CREATE_RULESET, handled, len(handled), 0))
    for writable in (folder, *filter(os.path.isdir, _ALWAYS_WRITABLE)):
        descriptor = os.open(writable, os.O_RDONLY)
        _checked(_libc("syscall", _ADD_RULE, ruleset, _RULE_PATH_BENEATH, struct.pack("=Qi", rights, descriptor), 0))
        os.close(descriptor)
    _checked(_libc("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0))
    _checked(_libc("syscall", _RESTRICT_SELF, ruleset, 0))
    os.close(ruleset)


def _libc(name: str, *arguments: int | bytes) -> int:
    function = getattr(ctypes.CDLL(None, use_errno=True), name)
    return int(function(*(ctypes.c_long(each) if isinstance(each, int) else each for each in arguments)))


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), f"Landlock: {os.strerror(ctypes.get_errno())}")
    return result
