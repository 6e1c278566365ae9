"""Keeps a script's Lightning loggers from leaving a run behind while the command ``check-lr`` runs the script.

``check-lr`` runs a training script only to see its LR schedule, and stops it before it really trains. That must not
create a run in a service such as Weights & Biases, or a new version in the user's log folder. So loggers that write
files are pointed at the temporary folder ``scratch``, and all others are replaced by an inert one, which does nothing.

This is done at two moments. ``redirect_loggers`` patches Lightning's own classes before the script starts, since a
script may use a logger before it has a Trainer. ``harmless_loggers`` catches any other class as the Trainer is built.
``package`` is ``lightning.pytorch`` or ``pytorch_lightning``, each of which has its own classes.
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
    """Patch the package's logger classes permanently, so that each logger is harmless from the moment it is built.

    ``check-lr`` already diverts writes to local files. That is not enough even for ``_LOCAL_LOGGERS``, whose folder may
    be a remote one such as "s3://bucket/logs". So their folder is replaced, whether it is given by position or by name.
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
        if hasattr(loggers, name):  # not every release of Lightning has each of them
            # `WandbLogger(...)` now returns an inert logger. Python calls `__init__` only if `__new__` has returned an
            # instance of the class, so the tracker's `__init__`, which may contact its service, never runs.
            getattr(loggers, name).__new__ = staticmethod(lambda *_, **__: _inert_logger(package, scratch))


def harmless_loggers(package: ModuleType, scratch: str, argument: Any) -> Any:
    """Return the Trainer's ``logger`` argument, with an inert logger in place of each that may be remote.

    Only classes with the names in ``_LOCAL_LOGGERS`` are kept, since a subclass may send its metrics anywhere.
    """
    if argument in (None, True, False):  # no logger, or Lightning's default, which is one of the local loggers
        return argument
    given = argument if isinstance(argument, Sequence) else [argument]
    return [each if type(each).__name__ in _LOCAL_LOGGERS else _inert_logger(package, scratch) for each in given]


def _inert_logger(package: ModuleType, scratch: str) -> Any:
    """Return a logger that accepts any call, also on its ``experiment``, and stores nothing."""
    dummy = import_module(f"{package.__name__}.loggers.logger").DummyLogger
    # A subclass is needed because `save_dir`, `log_dir` and `experiment` are read-only properties of Lightning's class.
    # A script may build paths from the two folders. The mock allows chains such as `experiment.config.update(...)`.
    return type("InertLogger", (dummy,), {"save_dir": scratch, "log_dir": scratch, "experiment": MagicMock()})()
