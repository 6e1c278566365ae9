"""Errors that say why a schedule could not be replayed, and helpers that sort what its code raised.

To replay a schedule is to run a copy of it ahead of the training.
"""

from lightning_steptime.base.signals import from_signal_handler

_MAX_ERROR_CHARACTERS = 200

IS_RANDOM = "it draws random numbers"


class NotReplayable(Exception):
    """A schedule cannot be run ahead of the training. The message says why, to follow "was not checked:"."""


class NoIsolation(NotReplayable):
    """A sandboxed child process cannot be started here."""

    def __init__(self, cause: object) -> None:
        super().__init__(f"it runs code of yours, and that cannot be isolated here ({cause})")


def reads_progress(name: str) -> NotReplayable:
    return NotReplayable(f"it reads `{name}`, which changes as the run goes on")


def raise_if_interruption(error: BaseException) -> None:
    """Re-raise a Ctrl-C or a signal handler's exception, which is not a failure of the schedule."""
    if isinstance(error, KeyboardInterrupt) or from_signal_handler(error):
        raise error


def raise_if_refused(error: BaseException) -> None:
    """Raise ``NotReplayable`` if the error comes from something that a replay may not do."""
    if isinstance(error, PermissionError):
        raise NotReplayable("it writes a file, or uses another process or the network") from error
    if isinstance(error, RuntimeError) and any(name in describe(error) for name in ("CUDA", "HIP error")):
        raise NotReplayable("it uses the GPU") from error


def describe(error: BaseException) -> str:
    """Return the error's class and the first line of its message, without a full stop."""
    try:
        message = str(error).strip().partition("\n")[0][:_MAX_ERROR_CHARACTERS].rstrip(". ")
    except Exception as failure:  # noqa: BLE001  (the user's own `__str__`)
        raise_if_interruption(failure)
        message = ""
    return f"{type(error).__name__}: {message}" if message else type(error).__name__
