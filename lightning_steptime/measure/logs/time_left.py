"""Estimates how long a run will still take."""

from collections import deque

from lightning_steptime.record.buckets import MICROSECONDS

_RECENT_WINDOWS = 20  # of logged points; enough to smooth the estimate, and few enough to follow a drift


class TimeLeft:
    """Extrapolates from the recent step time, and from the rate so far of work between steps, such as validation."""

    def __init__(self) -> None:
        self._steps = 0
        self._recent: deque[tuple[int, float]] = deque(maxlen=_RECENT_WINDOWS)  # (steps, their microseconds)
        # By kind of work between steps: its microseconds so far, and the count of steps when it last happened.
        self._between: dict[str, tuple[float, int]] = {}

    def add_steps(self, count: int, microseconds: float, first_microseconds: float) -> None:
        """Add ``count`` steps that took ``microseconds`` in all, and ``first_microseconds`` for the first of them.

        The run's very first step is slow from warming up, so it is left out as soon as there is another.
        """
        if self._steps == 1:
            self._recent.clear()
        if not self._steps and count > 1:
            self._recent.append((count - 1, microseconds - first_microseconds))
        else:
            self._recent.append((count, microseconds))
        self._steps += count

    def add_between(self, bucket: str, microseconds: float, pending_steps: int) -> None:
        """Add time between steps, such as a validation. ``pending_steps`` came before it, and are added later."""
        if (steps := self._steps + pending_steps) and bucket != "setup":
            total, _ = self._between.get(bucket, (0.0, 0))
            self._between[bucket] = (total + microseconds, steps)

    def seconds(self, planned_steps: int) -> float:
        """Return the seconds until the run has made ``planned_steps`` steps. ``add_steps`` must have been called."""
        step = sum(us for _, us in self._recent) / sum(count for count, _ in self._recent)
        between = sum(total / steps * max(0, planned_steps - steps) for total, steps in self._between.values())
        return (max(0, planned_steps - self._steps) * step + between) / MICROSECONDS
