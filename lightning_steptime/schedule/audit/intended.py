"""Computes the schedules that ``audit-lr`` knows by name."""

from dataclasses import dataclass

import numpy as np

from lightning_steptime.errors import InputError
from lightning_steptime.record.digest import Floats


@dataclass(frozen=True)
class Schedule:
    """Computes one of transformers' three schedules with a linear warm-up from 0, or torch's default OneCycleLR."""

    name: str
    lr: float
    total_steps: int
    warmup_steps: int | None = None
    holds_floor: bool = False
    """Whether a cosine stays at its floor past its end, rather than climbing again."""

    def __post_init__(self) -> None:
        if self.name != "constant" and (self.warmup_steps or 0) >= self.total_steps:
            raise InputError(f"--warmup-steps {self.warmup_steps} must be less than --total-steps {self.total_steps}.")

    def __call__(self, updates: Floats) -> Floats:
        if self.name == "one-cycle":
            return self._one_cycle(updates)
        warmup = self.warmup_steps or 0
        progress = (updates - warmup) / max(1, self.total_steps - warmup)
        factor = {
            "constant": np.ones_like(progress),
            "linear": np.maximum(0, 1 - progress),
            "cosine": _half_cosine(1, 0, np.minimum(progress, 1) if self.holds_floor else progress),
        }[self.name]
        return self.lr * np.where(updates < warmup, updates / max(1, warmup), factor)

    def _one_cycle(self, updates: Floats) -> Floats:
        top = (0.3 * self.total_steps if self.warmup_steps is None else self.warmup_steps) - 1
        rising = _half_cosine(self.lr / 25, self.lr, updates / max(top, 1e-9))
        decay_progress = np.minimum((updates - top) / max(self.total_steps - 1 - top, 1e-9), 1)
        falling = _half_cosine(self.lr, self.lr / 25e4, decay_progress)
        return np.where(updates <= top, rising, falling)


def _half_cosine(start: float, end: float, progress: Floats) -> Floats:
    return np.asarray(end + (start - end) * (1 + np.cos(np.pi * progress)) / 2)
