"""Finds schedules whose predicted LRs are useless or suspicious, before the run has spent any time on them.

Each rule returns a finding or None, and ``prediction.py`` chooses among them:

- ``zero_updates``: many updates are at LR 0. ``dead_schedule`` stands in for it if the run's length is not known.
- ``decays_by_the_wrong_unit``: a decay that was meant for epochs is stepped at each update, and leaves no LR.
- ``not_finite``: an LR is infinite or NaN.
- ``never_drops``: the run is over before a step schedule's first drop.
- ``low_peak``: a LambdaLR's function returns an LR instead of a factor.
- ``long_warmup``: the warm-up takes most of the run.

The rules count in two units. An update is a step of the optimizer, and a position is a count of the scheduler's steps.
With 100 updates an epoch and a scheduler that is stepped once an epoch, update 250 is made at position 2.
``run.position_at`` and ``run.update_at`` convert between them. Both count from the start of training, so
``run.position``, where the scheduler stands now, is above 0 in a resumed run. ``run.updates`` is the whole run's count,
and ``run.plan.updates`` is what remains of it.

The LRs come from a ``Curve``, which runs a copy of the scheduler ahead of time. ``curve.at(position)`` gives each
parameter group's LR there, or None if the position is out of the copy's reach or the scheduler raises.
"""

import math
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise

import numpy as np

from lightning_steptime.findings import Finding
from lightning_steptime.schedule.plan import causes
from lightning_steptime.schedule.plan.counts import Plan
from lightning_steptime.schedule.predict.ending import find_end
from lightning_steptime.schedule.predict.length import WASTED_SHARE, shorten_the_warmup
from lightning_steptime.schedule.predict.scheduled_run import ScheduledRun
from lightning_steptime.schedule.replay.curve import Curve
from lightning_steptime.schedule.replay.schedulers import declared_length, is_periodic, state_of
from lightning_steptime.schedule.shape import never_moves

MIN_ZERO_UPDATES = 10  # a few updates at LR 0 are normal, as at the start of a warm-up from 0
_SAMPLED_UPDATES = 200  # spread evenly over the run, to estimate the share that is at LR 0
_MOST_EDGES_TO_FIND = 8  # changes between an LR of 0 and another LR; each takes a binary search

_AS_GOOD_AS_ZERO = 1e-9  # of the first LR
_STILL_USEFUL = 1e-6  # of the first LR; a decay that keeps this much over the epochs was meant for them
_EPOCHS_BEFORE_EARLY_STOPPING = 3  # the least that a run with early stopping is taken to last

# An LR that is not finite is sought at each of the next positions, and at a few more that are spread over the run.
_NEXT_POSITIONS = 256
_SPREAD_POSITIONS = 64

# In a run of unknown length, these many steps stand in for the run. A sudden drop to 0 is sought up to 2**14 ahead.
_ASSUMED_STEPS = 1000
_DOUBLINGS_AHEAD = 15

# A shorter run is a trial, which is not meant to reach its first drop.
_LONG_RUN_UPDATES = 200
_LONG_RUN_EPOCHS = 5

_LOW_PEAK_FACTOR = 0.01  # no schedule is meant to stay below this share of its base LR
_LATEST_PEAK = 0.9  # of the run; with a longer warm-up, the peak may not have been reached
_SQUARE_TOLERANCE = 0.1  # a peak within this share of the base LR's square counts as that square
_SMALL_BASE_LR = 0.5  # squaring an LR makes it much lower only if it is below this

_LONG_WARMUP_SHARE = 0.5  # of the run
_RISES_THROUGHOUT = 0.98  # of the run
_LEAST_STEPS_OF_A_WARMUP = 4  # a run with fewer scheduler steps is too short to judge its warm-up


def zero_updates(run: ScheduledRun, length: Finding | None) -> Finding | None:
    """Return a finding if many updates before the schedule's end, or all updates, will be at LR 0.

    An even sample of the updates decides whether to warn, and they are then counted exactly for the message. Zeros
    after the schedule's end are left to the rules on its length, whose finding, if any, is ``length``.
    """
    plan = run.plan
    updates = np.unique(np.linspace(plan.updates_done, run.updates - 1, _SAMPLED_UPDATES).astype(int)).tolist()
    # `run.ends` has the schedule's end for each parameter group, or None where it has none, as for a constant LR.
    schedule_end = min((end.position for end in run.ends if end and not end.is_only_warm_up), default=np.inf)

    def is_wasted(update: int) -> bool:
        position = run.position_at(update)
        return position < schedule_end and _is_zero(run.curve, position)

    share = sum(map(is_wasted, updates)) / len(updates)
    estimated_count = round(share * plan.updates)
    # A run with fewer updates than the minimum is reported if all are at LR 0. A single update never is.
    least_count = min(MIN_ZERO_UPDATES, max(2, plan.updates))
    if share < WASTED_SHARE or estimated_count < least_count:
        return None
    # A warm-up from 0 that is stepped once an epoch keeps the whole first epoch at LR 0.
    rises_from_zero = _is_zero(run.curve, run.position) and any(run.curve.at(run.position + 1) or ())
    by_epoch = run.cadence.interval == "epoch" and rises_from_zero
    # Updates 1, 2, 4 and so on: the even sample could miss a short stretch near the start.
    early = [plan.updates_done + 2**power for power in range((plan.updates - 1).bit_length())]
    exact_count = _count_where(is_wasted, sorted({*updates, *early}))
    if exact_count != plan.updates:
        how_many = f"About {share:.0%}" if exact_count is None else f"{exact_count:,}"
        whole = "the remaining" if plan.updates_done else "the run's"
        message = f"{how_many} of {whole} {plan.updates:,} updates will be at LR 0."
        return stuck_at_zero(message, plan, by_epoch, run.curve)
    message = f"Nothing will be learned: all {plan.updates:,} updates will be at LR 0."
    if length and length.serious:  # the wrong length is taken for the cause, and its fix is given
        return Finding("lr-stuck-at-zero", "warning", f"{message} {length.message}", length.fix, length.evidence)
    return stuck_at_zero(message, plan, by_epoch, run.curve)


def _count_where(holds: Callable[[int], bool], sampled: list[int]) -> int | None:
    """Count the updates in the sample's range for which ``holds`` is true, or return None if it flips too often.

    It is assumed to flip at most once between two sampled updates, and a binary search finds where.
    """
    spans = [range(start, stop) for start, stop in pairwise(sampled)]
    if sum(holds(span.start) != holds(span.stop) for span in spans) > _MOST_EDGES_TO_FIND:
        return None
    count = int(holds(sampled[-1]))
    for span in spans:
        at_start = holds(span.start)
        alike = len(span)  # how many of the span's updates, from its start on, have the same answer as the first
        if holds(span.stop) != at_start:
            alike = bisect_left(span, True, key=lambda update: holds(update) != at_start)
        count += alike if at_start else len(span) - alike
    return count


def stuck_at_zero(message: str, plan: Plan, by_epoch: bool = False, curve: Curve | None = None) -> Finding:
    """Return the finding for an LR of 0, with its likely cause added to the message.

    ``by_epoch`` says that a warm-up from 0 is stepped once an epoch. ``curve`` is None if the LRs were not predicted.
    """
    found = []
    fix = "Check the schedule's warm-up and length, and the optimizer's base LR."
    if by_epoch:
        found = ["interval"]
        message += " The warm-up starts from 0 and is stepped once an epoch."
        fix = "Start the warm-up above 0. If the schedule counts updates, "
        fix += "step it after each." if plan.is_manual else 'set "interval": "step" instead.'
    elif not plan.has_trainer:
        pass  # the other causes come from Lightning's estimate of the run's length
    elif curve and plan.batches_per_epoch is None and plan.max_steps is None and base_lr(curve):
        # The base LR is not 0, so the zeros come from the schedule.
        found = ["unknown_length"]
        message += " The loader has no length, so estimated_stepping_batches is max_steps, which is -1 unless set."
        fix = "Set Trainer(max_steps=...), or give the data set a __len__."
    elif curve and declared_length(curve.scheduler) == -1:
        message += " The schedule was made for -1 steps, which is what max_steps is unless it is set."
        fix = "Size the schedule by trainer.estimated_stepping_batches."
    return Finding("lr-stuck-at-zero", "warning", message, fix, {"causes": found})


def decays_by_the_wrong_unit(run: ScheduledRun) -> Finding | None:
    """Return a finding for a decay that would suit the epochs, but leaves no LR when stepped at each update.

    Over 30 epochs, ``ExponentialLR(gamma=0.9)`` keeps 4% of the LR. Stepped at each update, it is below a billionth
    after 200 updates. Such a decay has no end, so the rules on a schedule's length cannot find the mistake.
    """
    curve = run.curve
    epochs = run.plan.epoch + run.plan.epochs
    has_end = any(end and not end.is_only_warm_up for end in run.ends)
    reaches_back_to_step_0 = curve.first == 0  # in a resumed run, the curve may not give earlier positions
    if has_end or run.cadence.interval != "step" or not reaches_back_to_step_0:
        return None
    # The LR must be gone by half of the run. `last_position` is the position that the run is sure to reach.
    position = run.last_position // 2
    if run.plan.may_stop_early:
        # max_epochs is then often just a large number. So the run is judged as a short one, whose first half is the
        # few epochs that it is taken to last at least.
        position = min(position, _EPOCHS_BEFORE_EARLY_STOPPING * run.last_position // epochs)
        epochs = min(epochs, 2 * _EPOCHS_BEFORE_EARLY_STOPPING)
    # Stepped once an epoch, the scheduler would finish at the position `epochs`. Each LR is the highest of the groups'.
    # A missing LR is NaN, which fails both tests.
    first, final_if_stepped_by_epoch, later = (max(curve.at(at) or (np.nan,)) for at in (0, epochs, position))
    would_suit_the_epochs = _STILL_USEFUL * first < final_if_stepped_by_epoch < first
    if not (later < _AS_GOOD_AS_ZERO * first and would_suit_the_epochs):
        return None
    message = (
        f"The LR falls from {first:.3g} to {later:.1g} by update {run.update_at(position):,}, which is as good as 0."
    )
    fix = causes.interval_fix(run.plan, too_long=False)
    return Finding("lr-stuck-at-zero", "warning", message, fix, {"causes": ["interval"]})


def not_finite(run: ScheduledRun) -> Finding | None:
    """Return an error if an update will be at an LR that is infinite or NaN.

    A sample of positions is tried. A binary search between the first bad one and the good one before it then finds the
    position at which the LR goes bad.
    """

    def is_bad(position: int) -> bool:
        return not all(map(math.isfinite, run.curve.at(position) or ()))

    last = run.position_at(run.updates - 1)
    early = range(run.position, min(last, run.position + _NEXT_POSITIONS))
    spread = np.linspace(run.position, last, _SPREAD_POSITIONS).astype(int).tolist()
    sampled = sorted({*early, *spread})
    index = next((index for index, position in enumerate(sampled) if is_bad(position)), None)
    if index is None:
        return None
    position = bisect_left(range(sampled[index]), True, lo=sampled[max(0, index - 1)], key=is_bad)
    lr = next(lr for lr in run.curve.at(position) or () if not math.isfinite(lr))
    message = f"Update {run.update_at(position):,} will be at LR {lr}, which destroys the weights."
    fix = f"Make the schedule give a number for its step {position:,}: keep a divisor above 0, and a power's base too."
    return Finding("lr-explodes", "error", message, fix, {"causes": []})


def dead_schedule(curve: Curve, plan: Plan) -> Finding | None:
    """For a run of unknown length, return a finding if the LR stays at 0 or the schedule's length is 0 or less.

    Either can happen if a schedule is sized by Lightning's ``estimated_stepping_batches``, which is -1 for such a run.
    ``curve.start`` is the scheduler's present position, and ``curve.last`` is the furthest that the curve can give.
    """
    length = declared_length(curve.scheduler)  # by its attributes, such as `T_max`; None if they do not say
    if length is not None and length <= 0:
        zero_share = np.mean([_is_zero(curve, curve.start + step) for step in range(_ASSUMED_STEPS)])
        what = f"{zero_share:.0%} of the updates will be at LR 0" if zero_share else "the LR does not decay"
        finding = stuck_at_zero(f"The schedule was made for {length} steps, so {what}.", plan, curve=curve)
        return finding if zero_share else replace(finding, code="lr-never-finishes")
    end = find_end(curve, group=0, run_end=curve.start + _ASSUMED_STEPS)
    if end and not end.is_only_warm_up:  # whether the run will go past that end is left to the caller
        return None
    # The schedule has no proper end. Look 1, 2, 4 and more steps ahead for an LR that drops from its top straight to 0.
    ahead = [min(curve.start + 2**power, curve.last) for power in range(_DOUBLINGS_AHEAD)]
    if not _is_zero(curve, ahead[-1]):
        return None
    first_zero = bisect_left(range(ahead[-1]), True, lo=curve.start + 1, key=lambda at: _is_zero(curve, at))
    lr_before_zero = max(curve.at(first_zero - 1) or (0,))
    if lr_before_zero < max(max(curve.at(position) or (0,)) for position in ahead):
        return None  # the LR was already below its top, so it is a decay that goes on until it underflows
    when = f"from the scheduler's step {first_zero:,} on" if lr_before_zero else "at every update"
    return stuck_at_zero(f"The LR is 0 {when}.", plan, curve=curve)


def never_drops(run: ScheduledRun) -> Finding | None:
    """Return a note if a long run is over before the first drop of a step schedule.

    An example is ``StepLR(step_size=1000)``, stepped once an epoch for 20 epochs. A resumed run is not judged.
    """
    state = state_of(run.curve.scheduler)  # its attributes
    drops = state.get("step_size") or state.get("milestones")
    if isinstance(drops, dict | list | tuple):  # MultiStepLR keeps its milestones as the keys of a Counter
        drops = min(drops, default=None)
    first_drop = drops if isinstance(drops, int) else 0  # a scheduler of the user's may mean anything by those names
    is_long = run.updates >= _LONG_RUN_UPDATES and run.plan.epochs >= _LONG_RUN_EPOCHS and not run.position
    # `max_position` is the furthest that the run can get, and `points` are sampled updates with their LRs.
    if not is_long or first_drop <= run.max_position or len({lr for _, lr in run.points}) > 1:
        return None
    reason = f"its first drop is at the scheduler's step {first_drop:,}, and the run makes {run.max_position:,}"
    fix = "Move the drops into the run."
    if run.cadence.interval == "epoch":
        fix += " " + causes.interval_fix(run.plan, too_long=True)
    return never_moves(run.peak_lr, reason, fix, "note")


def low_peak(run: ScheduledRun) -> Finding | None:
    """Return a note if a function seems to return an LR, where LambdaLR wants a factor.

    With ``lr=1e-3`` and a function that peaks at 1e-3, the real peak is their product, 1e-6. The note is given if the
    peak is the base LR squared, or is a tiny share of the base LR.
    """
    base = base_lr(run.curve)
    peak = run.peak_lr
    # The true peak is among the predicted LRs only if the run starts afresh and goes on past its warm-up.
    has_peaked = run.position == 0 and run.warmup_updates < _LATEST_PEAK * run.updates and run.max_position > 1
    has_function = "lr_lambdas" in state_of(run.curve.scheduler)
    if not (has_function and has_peaked and 0 < base < _SMALL_BASE_LR and peak > 0):
        return None
    is_squared = abs(peak / base**2 - 1) < _SQUARE_TOLERANCE
    if not is_squared and peak > _LOW_PEAK_FACTOR * base:
        return None
    which = "squared" if is_squared else f"times {peak / base:.3g}"
    message = f"The peak LR is {peak:.3g}, which is the base LR, {base:.3g}, {which}."
    fix = "LambdaLR multiplies the base LR by what the function returns. If that is an LR, set the optimizer's lr to 1."
    return Finding("lr-low-peak", "note", message, fix, {"causes": [], "peak_lr": peak, "base_lr": base})


def long_warmup(run: ScheduledRun) -> Finding | None:
    """Return a note if the warm-up takes more than half of the run."""
    warmup = run.warmup_updates  # the updates before the LR's first peak
    if warmup <= _LONG_WARMUP_SHARE * run.updates:
        return None
    # A resumed run shows only a part of its warm-up, and the rise of a cyclic schedule is no warm-up.
    if run.position or run.max_position < _LEAST_STEPS_OF_A_WARMUP or is_periodic(run.curve.scheduler):
        return None
    if warmup >= _RISES_THROUGHOUT * run.updates - 1 and declared_length(run.curve.scheduler):
        # A schedule with a set length rises all the way if its floor, such as `eta_min`, is above this group's base LR.
        # That is an inverted decay, and no warm-up.
        return None
    message = f"The warm-up takes {warmup:,} of the run's {run.updates:,} updates, or {warmup / run.updates:.0%}."
    fix = shorten_the_warmup(run, run.position_at(warmup))
    return Finding("lr-long-warmup", "note", message, fix, {"causes": [], "warmup_updates": warmup})


def _is_zero(curve: Curve, position: int) -> bool:
    """Tell whether every group's LR is known to be 0 at this position."""
    lrs = curve.at(position)
    return not any(lrs) if lrs else False


def base_lr(curve: Curve) -> float:
    """Return the first group's LR before any scheduling, or its present LR if no scheduler has stored that."""
    return float(curve.scheduler.optimizer.param_groups[0].get("initial_lr", curve.stepped[0]))
