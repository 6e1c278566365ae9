"""Keeps this package's own errors out of the user's training, and prints its warnings and messages.

The guard runs our code in named parts, such as "the measuring of memory". A part that raises is switched off, and the
other parts and the training go on.
"""

import io
import logging
import sys
import warnings
from collections.abc import Callable
from typing import Any, TextIO, TypeVar

from lightning_steptime.base.signals import from_signal_handler
from lightning_steptime.base.urls import with_public_urls
from lightning_steptime.errors import StepTimeWarning
from lightning_steptime.findings import Finding
from lightning_steptime.formatting import printable

T = TypeVar("T")


class ignoring_errors:
    """Suppresses the given kinds of error (by default all), except one that a signal handler raised.

    A handler's ``TimeoutError``, for example, is an OSError and would otherwise be lost.

    This is a class because, from Python 3.12 on, a ``contextmanager`` that suppresses an error leaves a reference cycle
    through every calling frame, which would keep the user's tensors and loaders until the next garbage collection.
    """

    def __init__(self, *kinds: type[Exception]) -> None:
        self._kinds = kinds or (Exception,)

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        return isinstance(error, self._kinds) and not from_signal_handler(error)


def warn(message: str) -> None:
    """Issue a ``StepTimeWarning``, or log the message if warnings are set to raise."""
    message = with_public_urls(message)
    with ignoring_errors():
        try:
            # No source line is to blame, so the package's name is shown in place of a file name.
            warnings.warn_explicit(message, StepTimeWarning, "lightning-steptime", 0, module="lightning_steptime")
        except StepTimeWarning:  # `-W error` must not turn an observer into the reason that training stopped
            logging.getLogger(__name__).warning(message)


def say(message: str) -> None:
    """Write one line to standard error."""
    write_out(sys.stderr, f"lightning-steptime: {with_public_urls(message)}\n")


def write_out(stream: TextIO, text: str) -> None:
    """Write to a standard stream, which may be full, closed, or taken over by a progress bar."""
    with ignoring_errors():
        if type(stream) is io.TextIOWrapper and isinstance(stream.buffer, io.BufferedWriter):
            stream.flush()
            # Write through a separate file object. After a failed write, text left in the stream's own buffer would
            # fail again when Python flushes it at exit, and that would change the exit status.
            with open(stream.fileno(), "w", encoding=stream.encoding, errors="backslashreplace", closefd=False) as own:
                own.write(text)
        else:
            stream.write(text)  # in one piece: in a notebook, rich's proxy recurses when it flushes a part of a line
            stream.flush()


def is_device_failure(error: BaseException) -> bool:
    """Tell whether this is a CUDA or HIP error. After a user's kernel has failed, our calls raise that error too."""
    return isinstance(error, RuntimeError) and ("CUDA error" in str(error) or "HIP error" in str(error))


def in_one_line(finding: Finding) -> str:
    """Return a finding, which is one problem that we report to the user, as a line of text."""
    fix = f" Fix: {finding.fix}" if finding.fix else ""
    return printable(f"{finding.code}: {finding.message}{fix}")


class Guard:
    """Runs our code in named parts. A part that fails is switched off, with one warning."""

    def __init__(self) -> None:
        self.failed: dict[str, str] = {}  # the parts that are switched off, each with its error as text
        self.on_failure: dict[str, Callable[[], object]] = {}
        """A part may register a clean-up here, which runs as soon as it fails. The line tracer uninstalls itself so."""
        self._told: dict[str, str] = {}  # the first error of each part or write, so that none is warned of twice

    def run(self, part: str, function: Callable[..., T], *args: Any) -> T | None:
        """Return the function's result, or None if it raises or its part has already been switched off."""
        if part in self.failed:
            return None
        try:
            return function(*args)
        except Exception as error:  # noqa: BLE001
            self.fail(part, error)
            return None

    def attempt(self, what: str, function: Callable[..., object], *args: Any) -> bool:
        """Try a write, and tell whether it worked. A failure switches nothing off, and only the first is reported."""
        try:
            function(*args)
        except Exception as error:  # noqa: BLE001
            self._warn_once(what, error, "could not write to {} ({}). It keeps trying, and training goes on.")
            return False
        return True

    def fail(self, part: str, error: Exception) -> None:
        """Switch a part off because of this error, warn the user, and run the part's clean-up."""
        self.failed.setdefault(part, self._warn_once(part, error, "switched off {} ({}). Training goes on."))
        with ignoring_errors():
            self.on_failure.pop(part, lambda: None)()

    def _warn_once(self, part: str, error: Exception, template: str) -> str:
        """Warn of a new failure, and return its description. Raise the error again if a signal handler raised it."""
        if from_signal_handler(error):
            raise error
        cause = printable(with_public_urls(f"{type(error).__name__}: {error}"))
        # One fault may break several parts, so an error that another part has already reported is not new either.
        is_news = part not in self._told and cause not in self._told.values()
        self._told.setdefault(part, cause)
        if is_news and is_device_failure(error):
            warn(f"The device has failed, in work that was queued earlier ({printable(str(error).splitlines()[0])}).")
        elif is_news:
            warn(f"lightning-steptime {template.format(part, cause)}")
        return cause
