"""The rules of ``audit-lr``: they compare a logged LR curve with the intended schedule, or judge its shape alone.

A "speed" of 2 means that the log runs through the intended curve in half as many updates. A schedule's
"variants" are the slightly different ways in which libraries write it. The floor is the LR at which a decay ends.
"""

import math
from dataclasses import replace

import numpy as np

from lightning_steptime.errors import InputError
from lightning_steptime.findings import Finding
from lightning_steptime.formatting import counted
from lightning_steptime.record.lr_curve import LRCurve
from lightning_steptime.schedule.audit.by_epoch import follows_in_stairs, has_shape_by_epoch
from lightning_steptime.schedule.audit.csv_logs import LoggedSeries
from lightning_steptime.schedule.audit.intended import Schedule
from lightning_steptime.schedule.plan import causes
from lightning_steptime.schedule.plan.speed import LRPoints, describe_speed
from lightning_steptime.schedule.shape import Circumstances, judge_shape

TOO_FEW_POINTS = "too_few_points"
"""The cause in a note which says that the log decides nothing."""
_MAX_POINTS_FOR_A_SPEED = 100_000
_MIN_POINTS_FOR_A_SHAPE = 5
_REACHED = 0.8  # of the intended peak; a sparse log may miss the very top
_SHOWS_THE_FLOOR = 0.2  # of the decay; a log that ends sooner could as well have another length
_MOST_ROUNDING = 0.03  # of the highest LR
_SAME_SPEED = 0.02  # a smaller difference comes from rounding the warm-up or the length
_WELL_PAST = 1.1  # times the schedule's length
_MOST_RANKS_OF_ANY_NUMBER = 8  # a larger world size is usually a power of two


def points_of(series: LoggedSeries) -> LRPoints:
    """Return the series' finite points, with tolerances for the digits that the log has rounded away."""
    steps = np.array(sorted(step for step, lr in series.points.items() if math.isfinite(lr)), dtype=float)
    if not len(steps):
        raise InputError(f"{series.name} has no finite values.")
    lrs = np.array([series.points[int(step)] for step in steps])
    # Few decimals may be rounding, or just a round number; only a small part of the LR is put down to rounding.
    absolute_error = min(series.last_place / 2, _MOST_ROUNDING * float(np.abs(lrs).max()))
    relative_error = 0.6 * 10.0 ** (1 - series.digits)  # a little over half of the last significant digit
    return LRPoints(steps, lrs, relative_error, absolute_error)


def audit(series: LoggedSeries, schedule: Schedule, world_size: int | None) -> list[Finding]:
    """Return the findings from comparing a logged series with the intended schedule.

    The log passes if it is a variant of that curve, also if it was logged or stepped only once an epoch.
    """
    points = points_of(series)
    variants = schedule.variants()
    findings = _of_the_log(series)
    if any(points.shift_to(variant) is not None for variant in variants):  # the same curve, or one step off
        return _undecided(points, schedule) + _outlived(points, schedule) + findings
    if series.counts_epochs and any(has_shape_by_epoch(points, variant) for variant in variants):
        message = "The log has the intended shape. It counts epochs, so a length in updates could not be checked."
        return [_not_checked(message, "Give --total-steps and --warmup-steps in epochs."), *findings]
    if not series.counts_epochs and any(follows_in_stairs(points, variant) for variant in variants):
        return findings
    return [_other_floor(series, points, schedule) or _mismatch(series, points, variants, world_size), *findings]


def _of_the_log(series: LoggedSeries) -> list[Finding]:
    """Return the findings that need no schedule: an LR that is not finite, and any damage to the log file."""
    findings = [_not_checked(f"{remark}.", "") for remark in series.remarks]
    if steps := [step for step, lr in series.points.items() if not math.isfinite(lr)]:
        first = min(steps)
        message = f"At step {first:,} {series.name} is {series.points[first]}, which destroys the weights."
        fix = "Make the schedule give a number there: keep a divisor above 0, and a power's base too."
        findings.insert(0, Finding("lr-explodes", "error", message, fix, {"causes": []}))
    return findings


def _other_floor(series: LoggedSeries, points: LRPoints, schedule: Schedule) -> Finding | None:
    """Return a finding if the points are the intended curve, apart from the LR to which it decays."""
    if schedule.name == "constant":
        return None
    for variant in schedule.variants():
        for shift in (0, 1, -1):
            # Each LR is ``to_zero + floor * slope``, where the slope grows from 0 to 1 over the decay. The curves for
            # two floors give the slope, and least squares the floor. -1 means that the log shows too little decay.
            updates = np.maximum(points.updates + shift, 0)
            to_zero = replace(variant, min_lr=0)(updates)
            slope = (replace(variant, min_lr=variant.lr / 2)(updates) - to_zero) / (variant.lr / 2)
            floor = float(slope @ (points.lrs - to_zero) / (slope @ slope)) if slope.max() > _SHOWS_THE_FLOOR else -1
            if 0 <= floor < variant.lr and not points.differ_from(to_zero + floor * slope).any():
                stated = schedule(np.array([float(schedule.total_steps)]))[0]
                message = f"{series.name} has the intended shape, but it decays to {floor:.3g}, not to {stated:.3g}."
                fix = f"If that floor is meant, pass --min-lr {floor:.6g}."
                return Finding("lr-mismatch", "warning", message, fix, {"causes": ["floor"], "min_lr": floor})
    return None


def audit_shape(series: LoggedSeries, curve: LRCurve, peak_lr: float | None, total_steps: int | None) -> list[Finding]:
    """Judge a log whose intended schedule is not known, apart from its peak and its length where those are given."""
    findings = _of_the_log(series)
    if len(series.points) < _MIN_POINTS_FOR_A_SHAPE:
        message = f"With {counted(len(series.points), 'point')}, the log does not show the curve's shape."
        return [_not_checked(message, "Pass --schedule, --lr and --total-steps.", TOO_FEW_POINTS), *findings]
    finding = judge_shape(curve, Circumstances(total_steps, peak_lr, judges_length=True))
    highest = max(curve.lrs)
    shows_the_start = curve.starts[0] <= curve.resolution  # its first point is within one logging interval of step 0
    if not finding and peak_lr and highest < _REACHED * peak_lr and shows_the_start:
        message = f"The LR never reaches {peak_lr:.3g}: its highest point in the log is {highest:.3g}."
        fix = "Compare the warm-up's length with the run's, and the schedule's factor with the base LR."
        finding = Finding("lr-shape", "note", message, fix, {"causes": ["peak_not_reached"], "peak_lr": highest})
    return [finding, *findings] if finding else findings


def _undecided(points: LRPoints, schedule: Schedule) -> list[Finding]:
    """Return a note if the points also fit twice the length or, for a constant schedule, half the warm-up."""
    warmup = schedule.warmup_steps
    total = schedule.total_steps
    if schedule.name == "constant":
        rivals = [replace(schedule, warmup_steps=warmup // 2)] if warmup and warmup > 2 else []
    else:
        rivals = [replace(schedule, total_steps=2 * total)]
    if len(points.lrs) > 1 and all(points.shift_to(rival) is None for rival in rivals):
        return []
    part = "warm-up" if schedule.name == "constant" else "length"
    return [
        _not_checked(
            f"The log cannot decide the question: with {points}, it fits a schedule of another {part} as well.",
            "Audit a log with points from the warm-up and from the decay.",
            TOO_FEW_POINTS,
        )
    ]


def _outlived(points: LRPoints, schedule: Schedule) -> list[Finding]:
    """Return a note if the log goes on well past the schedule's end."""
    if schedule.name == "constant" or points.updates[-1] <= _WELL_PAST * schedule.total_steps:
        return []
    message = f"It is the intended curve, but the log goes on to step {points.updates[-1]:,.0f}, well past its end."
    return [Finding("lr-ends-early", "note", message, "Make the schedule as long as the run.", {"causes": []})]


def _mismatch(series: LoggedSeries, points: LRPoints, variants: list[Schedule], world_size: int | None) -> Finding:
    """Return the finding for a log that is off the intended curve, and say which change would make the two agree.

    Three are tried: a ``speed`` (the whole curve is stretched in time), a ``scale`` (all LRs are multiplied), and,
    if neither fits, a ``length`` (only the decay is stretched). Each is None if it does not fit.
    """
    update, lr, expected = points.first_difference(variants[0])
    # Show the fewest digits that tell the two LRs apart.
    digits = next(count for count in range(4, 18) if f"{lr:.{count}g}" != f"{expected:.{count}g}" or count == 17)
    message = f"At step {update:,} {series.name} is {lr:.{digits}g}, where the intended schedule has "
    message += f"{expected:.{digits}g}."
    evidence = {"causes": [], "update": update, "lr": lr, "expected": expected}
    fix = "Compare the scheduler's kind, base LR, warm-up and length with the intended ones."
    every = len(points.lrs) // _MAX_POINTS_FOR_A_SPEED + 1
    thinned = replace(points, updates=points.updates[::every], lrs=points.lrs[::every])
    speed = next(filter(None, (thinned.speed_of(variant, [world_size or 1]) for variant in variants)), None)
    scale = points.scale_of(variants[0])
    if speed and abs(speed - 1) < _SAME_SPEED and not scale:
        message += " Over the whole log it stays within a step or 2% of the length of the intended curve."
        return Finding("lr-mismatch", "note", message, "", {**evidence, "speed": speed})
    length = None
    if not (speed or scale):
        length = next(filter(None, (_length_of(thinned, variant) for variant in variants)), None)
    if speed and abs(speed - 1) >= _SAME_SPEED:
        message += f" It is the intended curve, run {describe_speed(speed)}."
        evidence["speed"] = speed
    elif length:
        message += f" It has the intended warm-up, and a length of about {length:,} steps."
        evidence["total_steps"] = length
        speed = variants[0].total_steps / length
    if speed and (cause := _cause(points, speed, world_size)):
        evidence["causes"] = cause.causes
        fix = cause.fix
        message += cause.sentence
    if speed and series.counts_rows:
        message += " W&B's Step counts logging calls; export against trainer/global_step to be sure."
    if scale:
        message += f" {'These points also fit' if speed else 'It is'} the intended shape at {scale:.3g} times the LR."
        evidence["scale"] = scale
    elif not speed:
        message += " It is not the intended curve at any speed."
    return Finding("lr-mismatch", "warning", message, fix, evidence)


def _length_of(points: LRPoints, schedule: Schedule) -> int | None:
    """Return the total length that fits the points if the warm-up keeps its intended number of steps."""
    warmup = schedule.warmup_steps or 0
    decaying = points.updates > warmup
    if not warmup or schedule.name == "constant" or not decaying.any():
        return None
    decay = replace(points, updates=points.updates[decaying] - warmup, lrs=points.lrs[decaying])
    warming = replace(points, updates=points.updates[~decaying], lrs=points.lrs[~decaying])
    speed = decay.speed_of(lambda updates: schedule(updates + warmup))
    if not speed or (len(warming.lrs) and warming.shift_to(schedule) is None):
        return None
    return round(warmup + (schedule.total_steps - warmup) / speed)


def _cause(points: LRPoints, speed: float, world_size: int | None) -> causes.Explanation | None:
    """Return the usual mistake that would make the schedule run at this speed, if there is one."""
    ratio = max(speed, 1 / speed)
    is_precise = points.relative_error < 1e-4  # otherwise the log's rounding could make the stairs
    if speed < 1 and is_precise and np.mean(np.diff(points.lrs) == 0) > 0.5:  # most points repeat the LR before
        sentence = " It moves in stairs, as when it is stepped once an epoch."
        return causes.Explanation(["interval"], sentence, 'Set "interval": "step".')
    ranks = world_size or round(ratio)
    is_power_of_two = ranks.bit_count() == 1
    is_usual = world_size is not None or ranks <= _MOST_RANKS_OF_ANY_NUMBER or is_power_of_two
    if ranks < 2 or not is_usual or not math.isclose(ratio, ranks, rel_tol=0.01):
        return None
    sentence = " That is the world size."
    if world_size is None:
        sentence = f" A world size of {ranks} would explain it, as would that much gradient accumulation."
    return causes.Explanation(["world_size"], sentence, causes.fix_for("world_size", too_long=speed < 1))


def _not_checked(message: str, fix: str, *found_causes: str) -> Finding:
    return Finding("lr-not-checked", "note", message, fix, {"causes": list(found_causes)})
