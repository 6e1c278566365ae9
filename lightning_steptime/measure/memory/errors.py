"""Reads an out-of-memory error: where it struck, for which batch, and what the allocator said. It keeps no frame."""

import re
import traceback
from types import FrameType

from lightning_steptime.base import internals
from lightning_steptime.lightning import loops
from lightning_steptime.measure.tracing.frames import UserCode
from lightning_steptime.record.buckets import STEP_HOOKS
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
_BUCKETS = {
    **dict.fromkeys(STEP_HOOKS.values(), "forward"),
    "backward": "backward",
    "optimizer_step": "optimizer",
    "batch_to_device": "transfer",
    "save_checkpoint": "checkpoint",
}


def read_error(error: BaseException, user_code: UserCode, stage: str) -> OutOfMemory | None:
    """Return what is known of the error, if it or its cause is a lack of memory."""
    if not (where := _place_of(error)):
        return read_error(error.__cause__, user_code, stage) if error.__cause__ else None
    stack = list(traceback.walk_tb(error.__traceback__))
    found: OutOfMemory = {
        "where": where,
        "bucket": _bucket([frame for frame, _ in stack], stage),
        "line": list(_line(stack, user_code)),
        "sizes": _figures(str(error)),
    }
    if shape := _batch_shape([frame for frame, _ in stack]):
        found["shape"] = list(shape)
    return found


def _place_of(error: BaseException) -> str | None:
    if isinstance(error, MemoryError):
        return "host"
    if not isinstance(error, RuntimeError | OSError):
        return None
    if _ON_HOST.search(str(error)):
        return "host"
    return "device" if type(error).__name__ == "OutOfMemoryError" or _ON_DEVICE.search(str(error)) else None


def _figures(message: str) -> dict[str, int]:
    """The message has the figures of the very moment. By now, some tensors have been freed."""
    matches = {name: re.search(pattern, message) for name, pattern in _FIGURES.items()}
    return {name: round(float(match[1]) * _UNITS[match[2]]) for name, match in matches.items() if match}


def _line(stack: list[tuple[FrameType, int]], user_code: UserCode) -> tuple[str, str]:
    call = ""
    for frame, number in reversed(stack):
        function = user_code.function_of(frame)
        if function.is_loop:
            break
        if function.is_users:
            return function.place(number), call
        call = function.call or call
    return "", ""


def _bucket(frames: list[FrameType], stage: str) -> str:
    """The spans have been left on the way out, so the functions in the traceback tell the phase."""
    bucket = "setup"
    for frame in frames:
        name = frame.f_code.co_name
        module = str(frame.f_globals.get("__name__"))
        if stage == "fit" and module.endswith(".evaluation_loop"):
            return "validation"
        if module.endswith(".fetchers"):
            return "data"
        if name == "advance":
            bucket = "other"
        elif bucket != "setup" and name.startswith("on_") and ".loops." not in module:
            return "callbacks"
        bucket = _BUCKETS.get(name, bucket)
    return bucket


def _batch_shape(frames: list[FrameType]) -> tuple[int, ...] | None:
    for frame in reversed(frames):
        if frame.f_code.co_name in internals.BATCH_FUNCTIONS and ".loops." in str(frame.f_globals.get("__name__")):
            variables = frame.f_locals
            batch = variables.get("batch", variables.get("kwargs", {}).get("batch"))
            if type(variables) is dict:  # before Python 3.13 it is a copy, which would outlive ``frame.clear()``
                variables.clear()
            if batch is not None:
                return loops.batch_shape(batch)
    return None
