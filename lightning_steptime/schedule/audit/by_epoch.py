"""Recognizes the intended schedule in a log where it is stepped, or logged, only once an epoch.

Such a curve looks like stairs. The epoch's length is not given, so each plausible length is tried.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from lightning_steptime.record.digest import Floats
from lightning_steptime.schedule.audit.intended import Schedule
from lightning_steptime.schedule.plan.speed import LRPoints

_LEAST_EPOCHS = 3  # fewer stairs do not show a curve
_LEAST_EPOCH_LENGTH = 4  # shorter stairs are more likely gradient accumulation
_MOST_CANDIDATES = 5000
_COMPARED_POINTS = 200  # for each candidate; the one that fits is then compared with all


def follows_by_epoch(points: LRPoints, schedule: Schedule, is_logged_by_epoch: bool) -> bool:
    """Tell whether the points are the whole intended curve in stairs, whichever unit its length was given in."""
    if is_logged_by_epoch:
        epochs = points.updates[-1] - min(points.updates[0], 1) + 1
        in_updates = partial(_scaled, schedule, schedule.total_steps / epochs)
        return (
            bool(epochs >= _LEAST_EPOCHS and schedule.total_steps > epochs) and points.shift_to(in_updates) is not None
        )
    every = len(points.lrs) // _COMPARED_POINTS + 1
    few = replace(points, updates=points.updates[::every], lrs=points.lrs[::every])
    stairs = (partial(_in_stairs, schedule, *each) for each in _candidates(points, schedule))
    return any(few.shift_to(each) is not None and points.shift_to(each) is not None for each in stairs)


def _candidates(points: LRPoints, schedule: Schedule) -> Iterator[tuple[int, int]]:
    """Yield possible epoch lengths in updates, each with how far the schedule advances in one epoch."""
    total = schedule.total_steps
    last = int(points.updates[-1])
    if last > _LEAST_EPOCH_LENGTH * total / 2:  # the log is far longer than the schedule, which must count epochs
        changes = np.flatnonzero(np.diff(points.lrs))
        longest = int(points.updates[changes[0] + 1]) + 1 if len(changes) else 0
        shortest = max(_LEAST_EPOCH_LENGTH, last // (total + 1))
        yield from ((length, 1) for length in range(shortest, longest + 1)[:_MOST_CANDIDATES])
    if not schedule.warmup_steps and schedule.name != "one-cycle":  # a warm-up in stairs wastes the first epoch
        for epochs in range(_LEAST_EPOCHS, min(total // _LEAST_EPOCH_LENGTH, _MOST_CANDIDATES) + 1):
            if total % epochs == 0:
                yield total // epochs, total // epochs


def _in_stairs(schedule: Schedule, epoch_length: int, steps_an_epoch: int, updates: Floats) -> Floats:
    return schedule(updates // epoch_length * steps_an_epoch)


def _scaled(schedule: Schedule, factor: float, updates: Floats) -> Floats:
    return schedule(updates * factor)
