"""Our warning and error classes."""


class StepTimeWarning(UserWarning):
    """A serious finding, or a part of lightning-steptime that had to be switched off."""


class InputError(ValueError):
    """A file, folder or script that cannot be used. The message names the cause."""


class LRScheduleError(RuntimeError):
    """Raised on every rank by ``LRScheduleCheck(on_error="raise")``."""
