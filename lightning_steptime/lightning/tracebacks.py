"""Reads from an error's traceback which phase (bucket) of a step Lightning was in, and the shape of its batch.

The timing code cannot say: by the time the error is caught, it has left the phase.
"""

from collections.abc import Sequence
from types import FrameType

from lightning_steptime.lightning import internals
from lightning_steptime.measure.batches import batch_shape
from lightning_steptime.measure.loop import Shape
from lightning_steptime.record.buckets import STEP_HOOKS

_BUCKETS_BY_FUNCTION = {
    **dict.fromkeys(STEP_HOOKS.values(), "forward"),
    "backward": "backward",
    "optimizer_step": "optimizer",
    "batch_to_device": "transfer",
    "save_checkpoint": "checkpoint",
}


def bucket_of(frames: Sequence[FrameType], stage: str) -> str:
    """Return the bucket in which the error was raised, going from the outermost frame, which comes first, inwards.

    Validation within a fit, fetching data and hooks own everything that they call, so they end the search. Otherwise
    the innermost function in ``_BUCKETS_BY_FUNCTION`` decides: ``optimizer_step``, for one, calls the forward pass.
    """
    bucket = "setup"
    for frame in frames:
        function = frame.f_code.co_name
        module = str(frame.f_globals.get("__name__"))
        if stage == "fit" and module.endswith(".evaluation_loop"):
            return "validation"
        if module.endswith(".fetchers"):
            return "data"
        if function == "advance":  # one iteration of a loop of Lightning's, so the set-up is over
            bucket = "other"
        elif bucket != "setup" and function.startswith("on_") and ".loops." not in module:  # loops have `on_*` too
            return "callbacks"
        bucket = _BUCKETS_BY_FUNCTION.get(function, bucket)
    return bucket


def batch_shape_in(frames: Sequence[FrameType]) -> Shape | None:
    """Return the shape of the batch that Lightning's loop was working on."""
    for frame in reversed(frames):
        if frame.f_code.co_name in internals.BATCH_FUNCTIONS and ".loops." in str(frame.f_globals.get("__name__")):
            variables = frame.f_locals
            batch = variables.get("batch", variables.get("kwargs", {}).get("batch"))
            if type(variables) is dict:  # before Python 3.13 it is a copy, which would outlive ``frame.clear()``
                variables.clear()
            if batch is not None:
                return batch_shape(batch)
    return None
