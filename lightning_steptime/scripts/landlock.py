"""Uses Linux's Landlock to refuse all writes outside one folder, apart from /dev and /proc.

A trial run of the user's script must not change the user's files. ``overlay.py`` redirects the script's writes from
Python, but cannot see those of native code and of other programs. This module has the kernel refuse those writes.

With Landlock a process gives up rights permanently, and needs no privileges to do so. It takes three system calls:

1. Create a ruleset, which names the rights to give up. Other rights, such as reading, are not affected.
2. Add a rule for each folder beneath which those rights are kept.
3. Restrict the calling thread by the ruleset. From then on, a write anywhere else fails with an error.
"""

import ctypes
import os
import struct
import sys

# From linux/landlock.h and linux/prctl.h. The system calls have the same numbers on x86-64 and ARM64.
_CREATE_RULESET = 444
_ADD_RULE = 445
_RESTRICT_SELF = 446
_ASK_FOR_VERSION = 1  # a flag with which _CREATE_RULESET creates nothing, and returns Landlock's version
_RULE_PATH_BENEATH = 1  # the kind of rule that covers a folder and everything in it
_PR_SET_NO_NEW_PRIVS = 38

# The rights, as the bits of LANDLOCK_ACCESS_FS_*.
_WRITE_FILE = 1 << 1
# Bits 4 and 5 remove a folder or a file, 6 to 12 make each kind of file, and 13 moves or links between folders.
_REMOVE_MAKE_AND_MOVE = sum(1 << bit for bit in range(4, 14))
_TRUNCATE = 1 << 14

_FIRST_VERSION_WITH_MOVES = 2  # Linux 5.19. The version before refuses every move between two folders.
_FIRST_VERSION_WITH_TRUNCATE = 3  # an earlier version rejects a ruleset that names this right
_ALWAYS_WRITABLE = ("/dev", "/proc")  # a script writes there to use GPUs and shared memory, and to name its threads


def available_version() -> int:
    """Return the version of Landlock that this kernel offers, or 0 if it has none or one that is too old."""
    if sys.platform != "linux":
        return 0
    version = _libc("syscall", _CREATE_RULESET, 0, 0, _ASK_FOR_VERSION)  # -1 without Landlock
    return version if version >= _FIRST_VERSION_WITH_MOVES else 0


def refuse_writes_outside(folder: str) -> None:
    """Confine this thread, and each thread and process that it starts later. Without Landlock, do nothing."""
    version = available_version()
    if not version:
        return
    rights = _WRITE_FILE | _REMOVE_MAKE_AND_MOVE | (_TRUNCATE if version >= _FIRST_VERSION_WITH_TRUNCATE else 0)

    ruleset_attr = struct.pack("=Q", rights)  # struct landlock_ruleset_attr { u64 handled_access_fs; }
    ruleset = _checked(_libc("syscall", _CREATE_RULESET, ruleset_attr, len(ruleset_attr), 0))  # a file descriptor

    for writable in (folder, *filter(os.path.isdir, _ALWAYS_WRITABLE)):
        descriptor = os.open(writable, os.O_RDONLY)
        # struct landlock_path_beneath_attr { u64 allowed_access; s32 parent_fd; }, without padding
        rule = struct.pack("=Qi", rights, descriptor)
        _checked(_libc("syscall", _ADD_RULE, ruleset, _RULE_PATH_BENEATH, rule, 0))
        os.close(descriptor)

    # The kernel lets an unprivileged thread restrict itself only once it has given up gaining privileges, as by setuid.
    _checked(_libc("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0))
    _checked(_libc("syscall", _RESTRICT_SELF, ruleset, 0))
    os.close(ruleset)


def _libc(name: str, *arguments: int | bytes) -> int:
    """Call a function of the C library, which returns -1 and sets errno if it fails.

    Bytes are passed as a pointer. Integers are passed as the longs that ``syscall`` and ``prctl`` read, since ctypes
    would otherwise pass them as 32-bit ints.
    """
    function = getattr(ctypes.CDLL(None, use_errno=True), name)
    return int(function(*(ctypes.c_long(each) if isinstance(each, int) else each for each in arguments)))


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), f"Landlock: {os.strerror(ctypes.get_errno())}")
    return result
