"""Writes our metrics to a Trainer's loggers, to each kind in a way that leaves the user's logs intact.

A point is the metrics logged at one step, and its x is that step on the logger's axis. A user who logs a metric
named "step" replaces that axis. The guard turns an error of ours into a warning and a result of None.
"""

import sys
from functools import cached_property
from pathlib import PurePath
from typing import Any
from urllib.parse import urlparse
from urllib.request import url2pathname

from lightning_steptime.base.guard import Guard
from lightning_steptime.lightning import internals, loops
from lightning_steptime.lightning.logs import csv_rows, step_axis
from lightning_steptime.lightning.logs.mlflow_keys import MLflowKeys, may_use_files
from lightning_steptime.lightning.logs.wandb_rows import WandbRows, syncs_tensorboard
from lightning_steptime.lightning.namespaces import Trainer, is_a, is_users
from lightning_steptime.measure.logs.logged_points import X_AXIS
from lightning_steptime.measure.logs.tensorboard import Board
from lightning_steptime.record.files import FOLDER


class TrainerLogs:
    """A Trainer's loggers and progress bar, behind the ``Logs`` interface that the timing code uses."""

    def __init__(self, trainer: Trainer, guard: Guard) -> None:
        self._trainer = trainer
        self._guard = guard
        self._adapted: dict[int, _AnyLogger] = {}

    def loggers(self) -> list["_AnyLogger"]:
        loggers = self._trainer.loggers
        if syncs_tensorboard() and any(is_a(logger, "TensorBoardLogger") for logger in loggers):
            loggers = [logger for logger in loggers if _is_safe_under_wandb_sync(logger)]
        for logger in loggers:
            if id(logger) not in self._adapted:
                self._adapted[id(logger)] = _adapt(logger)
        return [self._adapted[id(logger)] for logger in loggers]

    def interval(self) -> int:
        return self._trainer.log_every_n_steps if self._trainer.loggers else 0

    def folder(self) -> str | None:
        log_dir = _log_dir(self._trainer)
        return f"{log_dir}/{FOLDER}" if log_dir else None

    def x_of_current_step(self, step: int) -> int:
        """Return the x of the training step that has just ended: the user's own if there is one, or else ``step``."""
        users_x = self._guard.run(X_AXIS, step_axis.current_step, self._trainer)
        return step if users_x is None else users_x

    def x_of_last_epoch(self) -> int | None:
        """Return the ``step`` that the user last logged, if that is done per epoch and not per batch."""
        if step_axis.batch_result(self._trainer) is not None:
            return None
        return step_axis.latest_step(self._trainer)

    def x_of_results(self) -> int:
        users_x = self._guard.run(X_AXIS, step_axis.latest_step, self._trainer)
        return loops.logging_step(self._trainer) if users_x is None else users_x

    def show_step_time(self, milliseconds: float) -> None:
        self._trainer.progress_bar_metrics["step_ms"] = milliseconds


def _is_safe_under_wandb_sync(logger: Any) -> bool:
    """Tell whether we may write to this logger while W&B syncs TensorBoard's event files.

    W&B gets our points from the event file. A closed writer would begin a new file, and W&B would move on to it.
    """
    if is_a(logger, "TensorBoardLogger"):
        return logger.experiment.all_writers is not None  # None once it is closed
    return not is_a(logger, "WandbLogger")


def _log_dir(trainer: Trainer) -> str | None:
    """Return rank 0's ``trainer.log_dir`` without the broadcast in that property, or None without a logger."""
    if not trainer.loggers or is_a(trainer.loggers[0], "DummyLogger"):
        return None
    logger: Any = trainer.loggers[0]
    if is_a(logger, "MLFlowLogger") and logger.save_dir:
        # MLflow would mistake a folder of ours in `save_dir` for an experiment, so we use the run's own folder.
        store = url2pathname(urlparse(f"file:{logger.save_dir}").path)  # `save_dir` is a URI without its "file:"
        return f"{store}/{logger.experiment_id}/{logger.run_id}"
    folder = logger.log_dir if is_a(logger, "TensorBoardLogger", "CSVLogger") else logger.save_dir
    return str(folder if folder and isinstance(folder, str | PurePath) else trainer.default_root_dir)


class _AnyLogger:
    """Writes to a logger just as Lightning does."""

    def __init__(self, logger: Any) -> None:
        self.name = type(logger).__name__
        self._logger = logger

    def write(self, step: int, metrics: dict[str, float]) -> None:
        self._logger.log_metrics(dict(metrics), step=step)

    def flush(self) -> None:
        self._logger.save()

    def board(self) -> Board | None:
        """Return direct access to the logger's TensorBoard event file, if it has one."""
        return None

    @property
    def _prefix(self) -> str:
        """What a logger that was made with ``prefix=`` puts before each key."""
        prefix = internals.LOGGER_PREFIX.of(self._logger)
        return f"{prefix}{self._logger.LOGGER_JOIN_CHAR}" if prefix else ""


class _TensorBoard(_AnyLogger):
    """Writes a point as a single event, which is quicker, unless that would bypass an override of the user's."""

    def write(self, step: int, metrics: dict[str, float]) -> None:
        if self._is_plain():
            self.board().add_scalars(step, metrics)
        else:
            super().write(step, metrics)

    def board(self) -> Board:
        return Board(self._add_summary, self._logger.experiment.flush, self._prefix)

    def _add_summary(self, summary: Any, step: int) -> None:
        writer = self._logger.experiment
        if type(writer).__module__.startswith("tensorboardX"):  # it has its own copies of TensorBoard's classes
            summary = sys.modules["tensorboardX.summary"].Summary.FromString(summary.SerializeToString())
        internals.OPEN_EVENT_FILE.of(writer)().add_summary(summary, step)

    def _is_plain(self) -> bool:
        """Tell whether no code but Lightning's and torch's would see the scalars on their way to the file."""
        if is_users(self._logger.log_metrics) or is_users(self._logger.save):
            return False
        writer = self._logger.experiment
        is_torchs = getattr(writer.add_scalar, "__module__", None) == "torch.utils.tensorboard.writer"
        is_wrapped = hasattr(writer.add_scalar, "__wrapped__")
        return is_torchs and not is_wrapped and writer.file_writer is not None


class _CSV(_AnyLogger):
    """Appends our rows to ``metrics.csv`` itself, since the logger's ``save`` may rewrite the whole file."""

    def write(self, step: int, metrics: dict[str, float]) -> None:
        writer = self._logger.experiment
        prefix = self._prefix
        row = {prefix + key: value for key, value in metrics.items()}
        if not hasattr(writer, "metrics_keys"):
            # Lightning 2.0 rewrites the whole file in every save, so our row is queued for its next save instead.
            writer.log_metrics(row, step)
        elif is_users(self._logger.log_metrics):  # the user's subclass may rename or filter the metrics
            csv_rows.add_columns(writer, [*row, "step"])
            for made in self._rows_made_by_subclass(step, metrics):
                csv_rows.append_row(writer, made)
        else:
            csv_rows.append_row(writer, {**row, "step": step})

    def flush(self) -> None:
        """Do nothing, since the row is in the file already."""

    def _rows_made_by_subclass(self, step: int, metrics: dict[str, float]) -> list[dict[str, float]]:
        """Give a point to the user's subclass, and take out the rows that it has made and not yet saved."""
        writer = self._logger.experiment
        users_rows = writer.metrics
        try:
            writer.metrics = []
            super().write(step, metrics)
            return list(writer.metrics)
        finally:
            writer.metrics = users_rows


class _Wandb(_AnyLogger):
    """Adds our points to the user's rows, so that W&B's step does not move."""

    @cached_property
    def _rows(self) -> WandbRows:
        return WandbRows(self._logger.experiment, self._prefix)

    def write(self, step: int, metrics: dict[str, float]) -> None:
        self._rows.add(step, metrics)


class _MLflow(_AnyLogger):
    """Renames our keys where MLflow would refuse them, or where they would block a key of the user's."""

    @cached_property
    def _keys(self) -> MLflowKeys:
        client = self._logger.experiment
        uses_files = may_use_files(client.tracking_uri)
        existing_keys = client.get_run(self._logger.run_id).data.metrics if uses_files else ()
        return MLflowKeys(self._prefix, uses_files, existing_keys)

    def write(self, step: int, metrics: dict[str, float]) -> None:
        super().write(step, {self._keys.name_of(key): value for key, value in metrics.items()})


_KINDS = {"TensorBoardLogger": _TensorBoard, "CSVLogger": _CSV, "WandbLogger": _Wandb, "MLFlowLogger": _MLflow}


def _adapt(logger: Any) -> _AnyLogger:
    kind = next((kind for name, kind in _KINDS.items() if is_a(logger, name)), _AnyLogger)
    return kind(logger)
