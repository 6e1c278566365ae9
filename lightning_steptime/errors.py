"""Our warning and error classes."""

from importlib import import_module


class StepTimeWarning(UserWarning):
    """A serious finding, or a part of lightning-steptime that had to be switched off."""


class InputError(ValueError):
    """A file, folder or script that cannot be used. The message names the cause."""


class LRScheduleError(RuntimeError):
    """Raised on every rank by ``LRScheduleCheck(on_error="raise")``."""


def __getattr__(name: str) -> object:
    """Find the guard, which the first release's pickles name in this module."""
    if name != "Guard":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return import_module("lightning_steptime.base.guard").Guard
