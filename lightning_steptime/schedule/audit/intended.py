"""Computes the schedules that ``audit-lr`` knows by name.

A logged LR curve is compared with the one that the user says was intended.
"""

from dataclasses import dataclass, replace

import numpy as np

from lightning_steptime.errors import InputError
from lightning_steptime.record.digest import Floats

# The defaults of torch's OneCycleLR. Both divisors are of the peak LR.
_RISING_SHARE = 0.3
_FIRST_DIVISOR = 25
_FINAL_DIVISOR = _FIRST_DIVISOR * 1e4


@dataclass(frozen=True)
class Schedule:
    """Computes one of transformers' three schedules with a linear warm-up from 0, or torch's default OneCycleLR."""

    name: str  # "constant", "linear", "cosine" or "one-cycle"
    lr: float  # the peak
    total_steps: int
    warmup_steps: int | None = None
    min_lr: float | None = None  # the floor, at which the decay ends
    holds_floor: bool = False
    """Whether a cosine stays at its floor past its end, rather than climbing again."""
    starts_above_zero: bool = False
    """Whether the warm-up counts its updates from 1, as nanoGPT's does."""

    def __post_init__(self) -> None:
        if self.name != "constant" and (self.warmup_steps or 0) >= self.total_steps:
            raise InputError(f"--warmup-steps {self.warmup_steps} must be less than --total-steps {self.total_steps}.")
        if (self.min_lr or 0) >= self.lr:
            raise InputError(f"--min-lr {self.min_lr:g} must be less than --lr {self.lr:g}.")
        if self.min_lr is not None and self.name == "constant":
            raise InputError("--min-lr is where a decay ends, and a constant schedule has none.")

    def variants(self) -> list["Schedule"]:
        """Return the ways in which libraries write this schedule."""
        variants = [self, replace(self, holds_floor=True)] if self.name == "cosine" else [self]
        if self.warmup_steps and self.name != "one-cycle":
            variants += [replace(each, starts_above_zero=True) for each in variants]
        return variants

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
        offset = int(self.starts_above_zero)
        floor = self.min_lr or 0
        rising = self.lr * (updates + offset) / max(1, warmup + offset)
        return np.where(updates < warmup, rising, floor + (self.lr - floor) * factor)

    def _one_cycle(self, updates: Floats) -> Floats:
        rising_steps = _RISING_SHARE * self.total_steps if self.warmup_steps is None else self.warmup_steps
        top = rising_steps - 1  # the index of the update at the peak
        rising = _half_cosine(self.lr / _FIRST_DIVISOR, self.lr, updates / max(top, 1e-9))
        decay_progress = np.minimum((updates - top) / max(self.total_steps - 1 - top, 1e-9), 1)
        falling = _half_cosine(
            self.lr, self.lr / _FINAL_DIVISOR if self.min_lr is None else self.min_lr, decay_progress
        )
        return np.where(updates <= top, rising, falling)


def _half_cosine(start: float, end: float, progress: Floats) -> Floats:
    return np.asarray(end + (start - end) * (1 + np.cos(np.pi * progress)) / 2)
