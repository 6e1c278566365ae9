"""Keeps ``audit-lr`` from calling a right schedule wrong because it is stepped, or logged, only once an epoch.

Take a cosine over 10 epochs of 500 updates. Three kinds of log do not match the intended curve point by point:

1. The log counts epochs (0 to 9), and the user gave the length in updates (5,000). That is ``has_shape_by_epoch``.
2. The log counts updates, and the user gave the length in epochs (10). The LR then moves in stairs 500 updates wide.
3. The log counts updates and so does the length (5,000), but the LR is set only once an epoch: stairs again.

``follows_in_stairs`` covers the last two. Nobody tells us the epoch's length, so it tries each plausible one.
"""

from collections.abc import Callable, Iterator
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
    """Tell whether a log that counts epochs is the whole intended curve, whose length is in updates."""
    logged_epochs = points.updates
    first_epoch = min(logged_epochs[0], 1)  # a log counts its epochs from 0 or from 1
    epochs = logged_epochs[-1] - first_epoch + 1
    if epochs < _LEAST_EPOCHS or schedule.total_steps < _LEAST_EPOCH_LENGTH * epochs:
        return False
    return _match(points, partial(_scaled, schedule, schedule.total_steps / epochs))


def follows_in_stairs(points: LRPoints, schedule: Schedule) -> bool:
    """Tell whether a log that counts updates is the intended curve in stairs, with one stair for each epoch."""
    changes = np.diff(points.lrs)
    if not changes.any():  # a scheduler that is never stepped would fit the first stair
        return False
    every = len(points.lrs) // _COMPARED_POINTS + 1
    few = replace(points, updates=points.updates[::every], lrs=points.lrs[::every])
    for epoch_length, advance_per_epoch in _candidates(points, schedule):
        stairs = partial(_in_stairs, schedule, epoch_length, advance_per_epoch)
        if not (_match(few, stairs) and _match(points, stairs)):
            continue
        # A log with less than one point an epoch cannot show stairs. If a smooth curve fits it too, the scheduler
        # may be stepped at every update and have the wrong length, so that is not accepted.
        shows_stairs = np.diff(points.updates).min() <= epoch_length
        smooth = partial(_scaled, schedule, advance_per_epoch / epoch_length)
        if shows_stairs or not _match(points, smooth):
            return True
    return False


def _match(points: LRPoints, curve: Callable[[Floats], Floats]) -> bool:
    """Tell whether the points lie on the curve, or do so when moved by one update."""
    return points.shift_to(curve) is not None


def _candidates(points: LRPoints, schedule: Schedule) -> Iterator[tuple[int, int]]:
    """Yield possible epoch lengths in updates, each with how many steps the schedule advances in one epoch.

    If the schedule's length is in epochs, it advances by 1. If it is in updates, it advances by the epoch's length.
    """
    total = schedule.total_steps
    last = int(points.updates[-1])
    # Case 2: the log has enough updates for half of `total` epochs, if those are as short as epochs may be.
    if last > _LEAST_EPOCH_LENGTH * total / 2:
        changes = np.flatnonzero(np.diff(points.lrs))
        longest = int(points.updates[changes[0] + 1]) + 1 if len(changes) else 0  # an epoch is over when the LR moves
        shortest = max(_LEAST_EPOCH_LENGTH, last // (total + 1))  # the log must fit into the schedule's epochs
        yield from ((length, 1) for length in range(shortest, longest + 1)[:_MOST_CANDIDATES])
    # Case 3, but not for a curve that starts low: stairs would hold that LR for a whole epoch, which is a real fault.
    if not schedule.warmup_steps and schedule.name != "one-cycle":
        for epochs in range(_LEAST_EPOCHS, min(total // _LEAST_EPOCH_LENGTH, _MOST_CANDIDATES) + 1):
            if total % epochs == 0:
                yield total // epochs, total // epochs


def _in_stairs(schedule: Schedule, epoch_length: int, advance_per_epoch: int, updates: Floats) -> Floats:
    return schedule(updates // epoch_length * advance_per_epoch)


def _scaled(schedule: Schedule, factor: float, updates: Floats) -> Floats:
    return schedule(updates * factor)
