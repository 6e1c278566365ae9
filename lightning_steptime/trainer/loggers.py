"""Writing to the Trainer's loggers."""

from typing import Any

from lightning_steptime.faults import Guard
from lightning_steptime.trainer.namespaces import Trainer, is_a


def write(trainer: Trainer, guard: Guard, metrics: dict[str, float], step: int) -> None:
    """A logger that fails on our keys gets no more of them; the others go on."""
    for logger in trainer.loggers:
        guard.run(f"its writes to {type(logger).__name__}", _write_to, logger, metrics, step)


def _write_to(logger: Any, metrics: dict[str, float], step: int) -> None:
    logger.log_metrics(dict(metrics), step=step)
    logger.save()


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
