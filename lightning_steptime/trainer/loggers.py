"""Writing to the Trainer's loggers."""

from collections.abc import Mapping
from typing import Any

from lightning_steptime.faults import Guard
from lightning_steptime.trainer import mlflow_files
from lightning_steptime.trainer.namespaces import Trainer, is_a
from lightning_steptime.trainer.patches import Function, Patches, untraced


class Loggers:
    """A logger that fails on our keys gets no more of them; the others go on."""

    def __init__(self, trainer: Trainer, patches: Patches, guard: Guard) -> None:
        self._trainer, self._patches, self._guard = trainer, patches, guard
        self._file_keys: dict[int, mlflow_files.FileKeys | None] = {}

    def write(self, metrics: dict[str, float], step: int) -> None:
        for logger in self._trainer.loggers:
            self._guard.run(_part(logger), self._write_to, logger, metrics, step)

    def _write_to(self, logger: Any, metrics: dict[str, float], step: int) -> None:
        if id(logger) not in self._file_keys:
            self._file_keys[id(logger)] = self._share_files(logger)
        keys = self._file_keys[id(logger)]
        logger.log_metrics(keys.renamed(metrics) if keys else dict(metrics), step)
        logger.save()

    def _share_files(self, logger: Any) -> mlflow_files.FileKeys | None:
        folder = mlflow_files.metrics_folder(logger) if is_a(logger, "MLFlowLogger") else None
        if folder is None:
            return None
        keys = mlflow_files.FileKeys(folder, key_prefix(logger))

        def making_way(original: Function) -> Function:
            def log_metrics(metrics: Mapping[str, float], *args: Any, **kwargs: Any) -> Any:
                self._guard.run("the moving of its MLflow keys", keys.make_way, metrics)
                return original(metrics, *args, **kwargs)

            return untraced(log_metrics)

        self._patches.wrap(logger, "log_metrics", making_way)
        return keys


def logging_interval(trainer: Trainer) -> int:
    """Steps between points; 0 for none."""
    return trainer.log_every_n_steps if trainer.loggers else 0


def log_dir(trainer: Trainer) -> str | None:
    """Rank 0's ``trainer.log_dir``, without the broadcast in that property. None without a logger."""
    if not trainer.loggers or is_a(trainer.loggers[0], "DummyLogger"):
        return None
    logger = trainer.loggers[0]
    if is_a(logger, "MLFlowLogger") and logger.save_dir:  # MLflow takes any folder in there for an experiment
        return f"{logger.save_dir}/{logger.experiment_id}/{logger.run_id}"
    folder = logger.log_dir if is_a(logger, "TensorBoardLogger", "CSVLogger") else logger.save_dir
    return str(folder or trainer.default_root_dir)


def key_prefix(logger: Any) -> str:
    """What a logger that was made with ``prefix=`` puts before each key."""
    return f"{logger._prefix}{logger.LOGGER_JOIN_CHAR}" if logger._prefix else ""


def _part(logger: Any) -> str:
    return f"its writes to {type(logger).__name__}"
