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


def has_shape_by_epoch(points: LRPoints, schedule: Schedule) -> bool:
    """Tell whether a log that counts epochs is the whole intended curve, if its length was given in updates."""
    first_epoch = min(points.updates[0], 1)  # a log counts its epochs from 0 or from 1
    epochs = points.updates[-1] - first_epoch + 1
    if epochs < _LEAST_EPOCHS or schedule.total_steps < _LEAST_EPOCH_LENGTH * epochs:
        return False
    return points.shift_to(partial(_scaled, schedule, schedule.total_steps / epochs)) is not None


def follows_in_stairs(points: LRPoints, schedule: Schedule) -> bool:
    """Tell whether a log that counts updates is the intended curve in stairs, whichever unit its length has."""
    changes = np.diff(points.lrs)
    if not changes.any():  # a scheduler that is never stepped would fit the first stair
        return False
    every = len(points.lrs) // _COMPARED_POINTS + 1
    few = replace(points, updates=points.updates[::every], lrs=points.lrs[::every])
    for epoch_length, steps_an_epoch in _candidates(points, schedule):
        stairs = partial(_in_stairs, schedule, epoch_length, steps_an_epoch)
        if few.shift_to(stairs) is None or points.shift_to(stairs) is None:
            continue
        # Points that lie several epochs apart may as well be from a smooth schedule that is too long.
        smooth = partial(_scaled, schedule, steps_an_epoch / epoch_length)
        if np.diff(points.updates).min() <= epoch_length or points.shift_to(smooth) is None:
            return True
    return False


def _candidates(points: LRPoints, schedule: Schedule) -> Iterator[tuple[int, int]]:
    """Yield possible epoch lengths in updates, each with how many steps the schedule advances in one epoch.

    If the schedule's length is in epochs, it advances by 1. If it is in updates, it advances by the epoch's length.
    """
    total = schedule.total_steps
    last = int(points.updates[-1])
    if last > _LEAST_EPOCH_LENGTH * total / 2:  # the log is far longer than the schedule, which must count epochs
        changes = np.flatnonzero(np.diff(points.lrs))
        longest = int(points.updates[changes[0] + 1]) + 1 if len(changes) else 0  # an epoch is over when the LR moves
        shortest = max(_LEAST_EPOCH_LENGTH, last // (total + 1))  # the log must fit into the schedule's epochs
        yield from ((length, 1) for length in range(shortest, longest + 1)[:_MOST_CANDIDATES])
    if not schedule.warmup_steps and schedule.name != "one-cycle":  # a warm-up in stairs wastes the first epoch
        for epochs in range(_LEAST_EPOCHS, min(total // _LEAST_EPOCH_LENGTH, _MOST_CANDIDATES) + 1):
            if total % epochs == 0:
                yield total // epochs, total // epochs


def _in_stairs(schedule: Schedule, epoch_length: int, steps_an_epoch: int, updates: Floats) -> Floats:
    return schedule(updates // epoch_length * steps_an_epoch)


def _scaled(schedule: Schedule, factor: float, updates: Floats) -> Floats:
    return schedule(updates * factor)
