"""Cuts a forked child off from all that it shares with its parent, so that it can only compute and read files.

The child runs the user's scheduler code ahead of the training, and that code must not log, save or reach other ranks.
Linux enforces this with a seccomp filter, which refuses any system call not listed here, whether Python or C makes it.
"""

import ctypes
import errno
import mmap
import os
import platform
import signal
import struct
import sys
from contextlib import suppress
from pathlib import Path

MEMORY_CAP_BYTES = 1 << 30

_ARCHITECTURES = {"x86_64": (0, 0xC000003E), "aarch64": (1, 0xC00000B7)}  # the column below, and AUDIT_ARCH
# Each system call's number on x86-64, and on ARM64.
_ALLOWED_CALLS = {
    "read": (0, 63),
    "pread64": (17, 67),
    "lseek": (8, 62),
    "close": (3, 57),
    "write": (1, 64),
    "writev": (20, 66),
    "stat": (4, 79),
    "lstat": (6, 79),
    "fstat": (5, 80),
    "newfstatat": (262, 79),
    "statx": (332, 291),
    "getcwd": (79, 17),
    "getdents64": (217, 61),
    "readlink": (89, 78),
    "access": (21, 48),
    "brk": (12, 214),
    "mmap": (9, 222),
    "munmap": (11, 215),
    "mremap": (25, 216),
    "mprotect": (10, 226),
    "clock_gettime": (228, 113),
    "clock_nanosleep": (230, 115),
    "pselect6": (270, 72),
    "sched_yield": (24, 124),
    "getpid": (39, 172),
    "gettid": (186, 178),
    "getrandom": (318, 278),
    "sched_getaffinity": (204, 123),
    "rt_sigreturn": (15, 139),
    "exit_group": (231, 94),
}
_OPENAT = (257, 56)
_FUTEX = (202, 98)
_FUTEX_COMMAND = 0x7F
_FUTEX_WAKE = 1
_PR_SET_PDEATHSIG = 1
_PR_SET_DUMPABLE = 4
_PR_SET_SECCOMP = 22
_PR_SET_NO_NEW_PRIVS = 38
_SECCOMP_MODE_FILTER = 2


def enter(keep: int) -> None:
    """Confine this child process, or raise ``OSError``. ``keep`` is the one descriptor that stays usable."""
    import resource  # Windows has none

    # Point inherited files and sockets at /dev/null. It is write-only, so that a read fails and does not look empty.
    null = os.open(os.devnull, os.O_WRONLY)
    for descriptor in {2, *map(int, os.listdir("/proc/self/fd"))} - {keep, null}:
        os.dup2(null, descriptor)
    sys.stdout = sys.stderr = open(null, "w", errors="replace")  # noqa: SIM115
    with suppress(OSError):  # if memory runs out, the kernel is to choose this process
        Path("/proc/self/oom_score_adj").write_text("1000")
    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * mmap.PAGESIZE
    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    is_already_capped = 0 <= limit <= in_use + MEMORY_CAP_BYTES  # no limit is -1
    if not is_already_capped:
        resource.setrlimit(resource.RLIMIT_AS, (in_use + MEMORY_CAP_BYTES,) * 2)
    # A fork does not copy shared memory, so make that read-only. A write to it then ends the child.
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        addresses, rights = line.split(maxsplit=2)[:2]
        if rights[1::2] == b"ws":  # writable and shared, as in "rw-s"
            start, end = (int(address, 16) for address in addresses.split(b"-"))
            _call("mprotect", start, end - start, mmap.PROT_READ)
    code = _seccomp_program(*_ARCHITECTURES[platform.machine()])
    program = ctypes.create_string_buffer(code)
    # A struct sock_fprog: the number of instructions, which have 8 bytes each, and their address.
    header = ctypes.create_string_buffer(struct.pack("HP", len(code) // 8, ctypes.addressof(program)))
    _call("prctl", _PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)  # die with the parent
    _call("prctl", _PR_SET_DUMPABLE, 0, 0, 0, 0)  # a crash leaves no core file
    _call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)  # seccomp requires it of an unprivileged process
    _call("prctl", _PR_SET_SECCOMP, _SECCOMP_MODE_FILTER, ctypes.addressof(header), 0, 0)


def _call(name: str, *arguments: int) -> None:
    if getattr(ctypes.CDLL(None, use_errno=True), name)(*map(ctypes.c_ulong, arguments)):
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")


def _seccomp_program(column: int, architecture: int) -> bytes:
    """Return the filter as classic BPF.

    An instruction is (operation, instructions to skip if true, to skip if false, operand). A load reads struct
    seccomp_data, which has the call's number at byte 0, the architecture at 4, and 8 bytes for each argument from 16.
    """
    load = 0x20
    bit_and = 0x54
    jump_if_equal = 0x15
    result = 0x06
    allow = (result, 0, 0, 0x7FFF0000)  # SECCOMP_RET_ALLOW
    refuse = (result, 0, 0, 0x50000 | errno.EPERM)  # SECCOMP_RET_ERRNO

    def allow_if(call: tuple[int, int], argument: int, mask: int, value: int) -> list[tuple[int, int, int, int]]:
        """Return instructions that allow this call only if ``arguments[argument] & mask == value``."""
        test = [(load, 0, 0, 16 + 8 * argument), (bit_and, 0, 0, mask), (jump_if_equal, 0, 1, value), allow, refuse]
        return [(jump_if_equal, 0, len(test), call[column]), *test]

    # Refuse the calls of another architecture, whose numbers mean other things. Then load the call's number.
    program = [(load, 0, 0, 4), (jump_if_equal, 1, 0, architecture), refuse, (load, 0, 0, 0)]
    for numbers in _ALLOWED_CALLS.values():
        program += [(jump_if_equal, 0, 1, numbers[column]), allow]
    program += allow_if(_OPENAT, argument=2, mask=os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC, value=os.O_RDONLY)
    # No other thread exists that could release a lock. Refusing the wait ends the child now, not at its deadline.
    program += allow_if(_FUTEX, argument=1, mask=_FUTEX_COMMAND, value=_FUTEX_WAKE)
    return b"".join(struct.pack("HBBI", *instruction) for instruction in [*program, refuse])
