"""Writing to the Trainer's loggers, through their public interface."""

from lightning_steptime.faults import Guard
from lightning_steptime.trainer.namespaces import Trainer


def write(trainer: Trainer, guard: Guard, metrics: dict[str, float], step: int) -> None:
    """A logger that fails on our keys gets no more of them; the others go on."""
    for logger in trainer.loggers:
        part = f"its writes to {type(logger).__name__}"
        guard.run(part, logger.log_metrics, dict(metrics), step)
        guard.run(part, logger.save)


def logging_interval(trainer: Trainer) -> int:
    """Steps between points on this rank; 0 for none."""
    return int(trainer.log_every_n_steps) if trainer.loggers else 0  # type: ignore[attr-defined]
