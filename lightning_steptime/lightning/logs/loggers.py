"""Writes our metrics to the Trainer's loggers. A point is a step with its metrics."""

from collections import deque
from collections.abc import Callable
from functools import partial
from pathlib import PurePath
from typing import Any
from urllib.parse import urlparse
from urllib.request import url2pathname

from lightning_steptime.base import internals
from lightning_steptime.base.guard import Guard
from lightning_steptime.lightning.logs import csv_rows, step_axis
from lightning_steptime.lightning.logs.mlflow_keys import MLflowKeys, may_use_files
from lightning_steptime.lightning.logs.wandb_rows import WandbRows, syncs_tensorboard
from lightning_steptime.lightning.namespaces import Trainer, is_a, is_users
from lightning_steptime.measure.lr_summary import summarized

Point = tuple[int, dict[str, float]]
_LogFunction = Callable[[int, dict[str, float]], None]

# These bound the memory and the time that a failing logger costs.
_MAX_WAITING_POINTS = 256
_TRIES_FOR_A_POINT = 8
_MAX_SKIPPED_WRITES = 32
# A write that takes this long goes over a network. Points are then spaced out, to take only this share of the run.
_SLOW_WRITE_NS = 20_000_000
_SHARE_FOR_SLOW_WRITES = 0.02


class PointWriter:
    """Writes our points to every logger, keeps those that a logger refuses for later, and notices a slow one."""

    def __init__(self, trainer: Trainer, guard: Guard, now: Callable[[], int]) -> None:
        self._trainer = trainer
        self._guard = guard
        self._now = now
        self._queues: dict[int, _Queue] = {}
        self._durations: deque[int] = deque(maxlen=3)
        self._not_before = 0
        self.slow_write_s = 0.0
        """What a write takes, once that has been a reason to write less often."""
        self.steady_seconds = 0.0
        """What all writes have taken, without a first one's start-up or a single slow one's excess."""

    def has_time(self) -> bool:
        """Tell whether a point may be written now, with our writes still a small share of the run."""
        if self._now() >= self._not_before:
            return True
        self.slow_write_s = self.slow_write_s or min(self._durations) / 1e9
        return False

    def write(self, point: Point) -> None:
        """Write the LRs of the training step that has just ended, on the user's own axis if there is one."""
        step, lrs = point
        users_step = self._guard.run(step_axis.PART, step_axis.current_step, self._trainer)
        self.write_at(step if users_step is None else users_step, summarized(lrs))

    def write_at(self, step: int, metrics: dict[str, float]) -> None:
        """Write the metrics as they are, at exactly this x."""
        began = self._now()
        for logger in _loggers_to_write_to(self._trainer):
            if id(logger) not in self._queues:
                self._queues[id(logger)] = _Queue(logger, self._guard)
            self._queues[id(logger)].write((step, metrics))
        self._durations.append(self._now() - began)
        if len(self._durations) > 1:
            usual = min(self._durations)
            self.steady_seconds += usual / 1e9
            if usual >= _SLOW_WRITE_NS:
                self._not_before = began + round(usual / _SHARE_FOR_SLOW_WRITES)

    def retry(self) -> None:
        for queue in self._queues.values():
            queue.drain()


class _Queue:
    """Holds the points that one logger has yet to take."""

    def __init__(self, logger: Any, guard: Guard) -> None:
        self._logger = logger
        self._guard = guard
        self._points: deque[Point] = deque(maxlen=_MAX_WAITING_POINTS)
        self._failures = 0
        self._writes_to_skip = 0
        self._log: _LogFunction | None = None

    def write(self, point: Point) -> None:
        self._points.append(point)
        if self._writes_to_skip:  # a failure may take as long as a timeout
            self._writes_to_skip -= 1
        else:
            self.drain()

    def drain(self) -> None:
        while self._points:
            if not self._guard.attempt(type(self._logger).__name__, self._write_first):
                self._failures += 1
                self._writes_to_skip = min(_MAX_SKIPPED_WRITES, 2 ** min(self._failures, 16) // 8)
                if self._points and self._failures % _TRIES_FOR_A_POINT == 0:  # the point itself may be the trouble
                    self._points.popleft()
                return
            self._failures = 0

    def _write_first(self) -> None:
        self._log = self._log or _log_function(self._logger)
        self._log(*self._points[0])
        self._points.popleft()
        if not is_a(self._logger, "CSVLogger"):  # its `save` may rewrite the file, and our row is there already
            self._logger.save()


def _loggers_to_write_to(trainer: Trainer) -> list[Any]:
    if syncs_tensorboard() and any(is_a(logger, "TensorBoardLogger") for logger in trainer.loggers):
        # W&B gets our points from the event file.
        return [logger for logger in trainer.loggers if may_write_to(logger) and not is_a(logger, "WandbLogger")]
    return list(trainer.loggers)


def may_write_to(logger: Any) -> bool:
    """Tell whether a write is harmless. A closed TensorBoard writer would begin a new file, and W&B move on to it."""
    return not (syncs_tensorboard() and is_a(logger, "TensorBoardLogger") and logger.experiment.all_writers is None)


def _log_function(logger: Any) -> _LogFunction:
    """Return the function that gives this logger a point."""
    if is_a(logger, "TensorBoardLogger"):
        return partial(_log_to_tensorboard, logger)
    if is_a(logger, "CSVLogger"):
        return partial(_log_to_csv, logger)
    if is_a(logger, "WandbLogger"):
        return WandbRows(logger.experiment, key_prefix(logger)).add
    if is_a(logger, "MLFlowLogger"):
        client = logger.experiment
        uses_files = may_use_files(client.tracking_uri)
        existing_keys = client.get_run(logger.run_id).data.metrics if uses_files else ()
        return partial(_log_to_mlflow, logger, MLflowKeys(key_prefix(logger), uses_files, existing_keys))
    return partial(_log_as_lightning_does, logger)


def _log_as_lightning_does(logger: Any, step: int, metrics: dict[str, float]) -> None:
    logger.log_metrics(dict(metrics), step=step)


def _log_to_mlflow(logger: Any, keys: MLflowKeys, step: int, metrics: dict[str, float]) -> None:
    logger.log_metrics({keys.name_of(key): value for key, value in metrics.items()}, step=step)


def _log_to_csv(logger: Any, step: int, metrics: dict[str, float]) -> None:
    writer = logger.experiment
    prefix = key_prefix(logger)
    row = {prefix + key: value for key, value in metrics.items()}
    if not hasattr(writer, "metrics_keys"):  # Lightning 2.0 rewrites the file in every save, so ours wait for its next
        writer.log_metrics(row, step)
    elif is_users(logger.log_metrics):
        csv_rows.add_columns(writer, [*row, "step"])
        for made in _rows_made_by(logger, step, metrics):
            csv_rows.append_row(writer, made)
    else:
        csv_rows.append_row(writer, {**row, "step": step})


def _rows_made_by(logger: Any, step: int, metrics: dict[str, float]) -> list[dict[str, float]]:
    """Give a point to the user's subclass of CSVLogger, and take out the rows that it has made and not yet saved."""
    writer = logger.experiment
    users_rows = writer.metrics
    try:
        writer.metrics = []
        _log_as_lightning_does(logger, step, metrics)
        return list(writer.metrics)
    finally:
        writer.metrics = users_rows


def _log_to_tensorboard(logger: Any, step: int, metrics: dict[str, float]) -> None:
    log = _add_as_one_event if _is_plain_tensorboard(logger) else _log_as_lightning_does
    log(logger, step, metrics)


def _is_plain_tensorboard(logger: Any) -> bool:
    """Tell whether no code but Lightning's and torch's would see the scalars on their way to the file."""
    if is_users(logger.log_metrics) or is_users(logger.save):
        return False
    writer = logger.experiment
    is_torchs = getattr(writer.add_scalar, "__module__", None) == "torch.utils.tensorboard.writer"
    return is_torchs and not hasattr(writer.add_scalar, "__wrapped__") and writer.file_writer is not None


def _add_as_one_event(logger: Any, step: int, metrics: dict[str, float]) -> None:
    """Write all metrics as one TensorBoard event, which costs far less than the logger's event for each."""
    from tensorboard.compat.proto.summary_pb2 import Summary

    summary = Summary()
    prefix = key_prefix(logger)
    for key, value in metrics.items():
        summary.value.add(tag=prefix + key, simple_value=value)
    logger.experiment.file_writer.add_summary(summary, step)


def logging_interval(trainer: Trainer) -> int:
    """Return the number of steps between points, or 0 if nothing is logged."""
    return trainer.log_every_n_steps if trainer.loggers else 0


def log_dir(trainer: Trainer) -> str | None:
    """Return rank 0's ``trainer.log_dir`` without the broadcast in that property, or None without a logger."""
    if not trainer.loggers or is_a(trainer.loggers[0], "DummyLogger"):
        return None
    logger = trainer.loggers[0]
    if is_a(logger, "MLFlowLogger") and logger.save_dir:  # MLflow takes any folder in there for an experiment
        store = url2pathname(urlparse(f"file:{logger.save_dir}").path)  # `save_dir` is the rest of a URI
        return f"{store}/{logger.experiment_id}/{logger.run_id}"
    folder = logger.log_dir if is_a(logger, "TensorBoardLogger", "CSVLogger") else logger.save_dir
    return str(folder if folder and isinstance(folder, str | PurePath) else trainer.default_root_dir)


def key_prefix(logger: Any) -> str:
    """Return what a logger that was made with ``prefix=`` puts before each key."""
    prefix = internals.LOGGER_PREFIX.of(logger)
    return f"{prefix}{logger.LOGGER_JOIN_CHAR}" if prefix else ""
