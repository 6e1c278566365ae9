"""Reads from the call stack what a plain loop never passes to us.

That is Hugging Face's Trainer, if it runs the loop, and the user's local variables, for the search for a memory leak.
"""

import inspect
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any

from lightning_steptime.measure.tracing.frames import UserCode

_TRANSFORMERS = "transformers.trainer"


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def transformers_trainer() -> Any:
    """Return Hugging Face's Trainer if it is what runs the loop, and otherwise None."""
    for frame, _ in traceback.walk_stack(None):
        if module_of(frame) == _TRANSFORMERS and hasattr(trainer := _variables(frame).get("self"), "state"):
            return trainer
    return None


def transformers_base_class(trainer: Any) -> type:
    return next(kind for kind in type(trainer).__mro__ if kind.__module__ == _TRANSFORMERS)


def users_variables(user_code: UserCode) -> Iterator[tuple[str, object]]:
    """Yield the local variables of the user's running functions, such as a list of losses in ``train()``."""
    for frame, _ in traceback.walk_stack(None):
        code = frame.f_code
        is_function = code.co_flags & inspect.CO_OPTIMIZED
        # A function that calls `locals()` may keep that dict, which `_variables` would refresh and then clear.
        may_hold_its_locals = {"locals", "vars"} & set(code.co_names)
        if is_function and not may_hold_its_locals and user_code.owns(module_of(frame), code.co_filename):
            yield from _variables(frame).items()


def _variables(frame: FrameType) -> dict[str, Any]:
    snapshot = frame.f_locals
    variables = dict(snapshot)
    if type(snapshot) is dict:  # before Python 3.13 the frame keeps this copy, and with it the step's tensors
        snapshot.clear()
    return variables
