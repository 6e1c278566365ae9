"""Reads an out-of-memory error for the report: where it arose, for which batch, and what the allocator said.

The result is plain data. Keeping a frame of the traceback would keep its tensors alive.
"""

import re
import traceback
from types import FrameType

from lightning_steptime.measure.loop import Loop
from lightning_steptime.measure.tracing.frames import UserCode
from lightning_steptime.record.schema import OutOfMemory

_ON_HOST = re.compile(r"can't allocate memory|not enough memory|Cannot allocate memory|std::bad_alloc")
_ON_DEVICE = re.compile(r"(?:CUDA|HIP|MPS|XPU)[\w: ]* out of memory|_STATUS_ALLOC_FAILED")
_SIZE = r"([\d.]+) (bytes|[KMGT]iB)"
_FIGURES = {
    "requested": rf"to allocate {_SIZE}",
    "capacity": rf"total capacit?y of {_SIZE}",
    "free": rf"{_SIZE} is free",
    "allocated": rf"{_SIZE} is allocated by PyTorch",
    "unallocated": rf"{_SIZE} is reserved by PyTorch but unallocated",
}
_UNITS = {"bytes": 1, "KiB": 1 << 10, "MiB": 1 << 20, "GiB": 1 << 30, "TiB": 1 << 40}


def read_error(error: BaseException, loop: Loop) -> OutOfMemory | None:
    """Return what is known of the error, if it or its cause is a lack of memory."""
    seen = set()  # `raise error from error` makes an error its own cause
    while not (where := _exhausted_memory(error)):
        seen.add(id(error))
        if error.__cause__ is None or id(error.__cause__) in seen:
            return None
        error = error.__cause__
    stack = list(traceback.walk_tb(error.__traceback__))
    bucket, shape = loop.locate_error([frame for frame, _ in stack])
    found: OutOfMemory = {
        "where": where,
        "bucket": bucket,
        "line": list(_line(stack, UserCode(loop.user_objects()))),
        "sizes": _figures(str(error)),
    }
    if shape:
        found["shape"] = list(shape)
    return found


def _exhausted_memory(error: BaseException) -> str | None:
    """Return "host" or "device" for the memory that ran out, or None for any other error."""
    if isinstance(error, MemoryError):
        return "host"
    if not isinstance(error, RuntimeError | OSError):
        return None
    if _ON_HOST.search(str(error)):
        return "host"
    return "device" if type(error).__name__ == "OutOfMemoryError" or _ON_DEVICE.search(str(error)) else None


def _figures(message: str) -> dict[str, int]:
    """Return the sizes in the allocator's message. A new reading would miss the tensors freed since the error."""
    matches = {name: re.search(pattern, message) for name, pattern in _FIGURES.items()}
    return {name: round(float(match[1]) * _UNITS[match[2]]) for name, match in matches.items() if match}


def _line(stack: list[tuple[FrameType, int]], user_code: UserCode) -> tuple[str, str]:
    """Return the user's innermost line in the traceback and the library function that it called, or empty strings."""
    call = ""
    for frame, number in reversed(stack):
        function = user_code.function_of(frame)
        if function.is_loop:
            break
        if function.is_users:
            return function.place(number), call
        call = function.call or call
    return "", ""
