"""Keeps a script's Lightning loggers from leaving a run behind while ``check-lr`` runs it.

Local loggers write to the temporary folder ``scratch``, and all others are replaced by one that does nothing.
"""

from collections.abc import Sequence
from importlib import import_module
from types import ModuleType
from typing import Any
from unittest.mock import MagicMock

from lightning_steptime.base.patches import Function, patch_permanently

_TRACKERS = ("WandbLogger", "MLFlowLogger", "CometLogger", "NeptuneLogger", "LitLogger")
_LOCAL_LOGGERS = ("TensorBoardLogger", "CSVLogger")


def redirect_loggers(package: ModuleType, scratch: str) -> None:
    """Redirect or disable loggers as they are built, since a script may use one before there is a Trainer.

    A logger's folder may be a remote one, and ``check-lr`` diverts only the writes to local files.
    """

    def into_scratch(init: Function) -> Function:
        def redirected(logger: Any, *args: Any, **kwargs: Any) -> None:
            kwargs.pop("save_dir", None)
            init(logger, scratch, *args[1:], **kwargs)  # `save_dir` is the first argument

        return redirected

    loggers = import_module(f"{package.__name__}.loggers")
    for name in _LOCAL_LOGGERS:
        patch_permanently(getattr(loggers, name), "__init__", into_scratch)
    for name in _TRACKERS:
        if hasattr(loggers, name):
            getattr(loggers, name).__new__ = staticmethod(lambda *_, **__: _inert_logger(package, scratch))


def harmless_loggers(package: ModuleType, scratch: str, argument: Any) -> Any:
    """Return the Trainer's ``logger`` argument with only local loggers, since one of another class may be remote."""
    if argument in (None, True, False):
        return argument
    given = argument if isinstance(argument, Sequence) else [argument]
    return [each if type(each).__name__ in _LOCAL_LOGGERS else _inert_logger(package, scratch) for each in given]


def _inert_logger(package: ModuleType, scratch: str) -> Any:
    """Return a logger that accepts any call, also on its ``experiment``, and stores nothing."""
    dummy = import_module(f"{package.__name__}.loggers.logger").DummyLogger
    return type("InertLogger", (dummy,), {"save_dir": scratch, "log_dir": scratch, "experiment": MagicMock()})()
