"""Adds our callbacks to every Trainer if ``LIGHTNING_STEPTIME=1``, through Lightning's ``callbacks_factory``.

Lightning calls this entry point for every Trainer, so without that variable it imports nothing more.
"""

import os
import sys
from typing import Any

VARIABLE = "LIGHTNING_STEPTIME"
RUN_VARIABLE = "LIGHTNING_STEPTIME_RUN"
"""The `run` command sets it to its folder for the record."""
_ON = ("1", "true", "yes", "on")
_OFF = ("", "0", "false", "no", "off")


def callbacks() -> list[Any]:
    """Return those of our two callbacks that the Trainer being built lacks, if ``LIGHTNING_STEPTIME=1``."""
    value = os.environ.get(VARIABLE, "")
    if value.strip().lower() in _OFF:
        return []
    from lightning_steptime.base.guard import Guard, warn

    if value.strip().lower() not in _ON:
        warn(f"{VARIABLE}={value!r} is not valid, so no callback is added. Allowed: 1 or 0.")
        return []
    return Guard().run(f"{VARIABLE}=1", _missing_callbacks) or []


def _missing_callbacks() -> list[Any]:
    from lightning_steptime.lightning.lr_check.callback import LRScheduleCheck
    from lightning_steptime.lightning.step_time_callback import StepTimeCallback

    present = _callbacks_so_far()
    added = []
    for kind in (StepTimeCallback, LRScheduleCheck):
        if not any(isinstance(callback, kind) for callback in present):
            callback = kind()
            callback.is_automatic = True
            added.append(callback)
            if isinstance(callback, StepTimeCallback) and (dirpath := os.environ.get(RUN_VARIABLE)):
                callback.adapt_to_run_command(dirpath)
    return added


def _callbacks_so_far() -> list[Any]:
    """Return the callbacks of the Trainer being built. A factory gets no arguments, so it is found on the stack."""
    from lightning_steptime.lightning.namespaces import is_a

    frame: Any = sys._getframe()
    while frame := frame.f_back:
        if frame.f_code.co_name == "__init__" and is_a(trainer := frame.f_locals.get("self"), "Trainer"):
            return list(getattr(trainer, "callbacks", ()))
    return []
