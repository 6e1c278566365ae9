"""The user's own ``expect`` function, held against foreseen or live LRs."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from lightning_steptime.findings import Finding
from lightning_steptime.record.digest import Floats
from lightning_steptime.schedule import causes
from lightning_steptime.schedule.plan import Cadence, Plan
from lightning_steptime.schedule.speed import LRPoints, describe_speed

Expect = Callable[[int], float]

TOLERANCE = 1e-4  # float32, and recursive formulas against closed ones


def mismatch(expect: Expect, updates: Sequence[int], lrs: Sequence[float], plan: Plan, verb: str) -> Finding | None:
    def intended(indices: Floats) -> Floats:
        return np.array([_beyond_the_run(expect, int(index)) for index in indices])

    points = LRPoints(np.array(updates, dtype=float), np.array(lrs), TOLERANCE, TOLERANCE / 100 * max(map(abs, lrs)))
    shift = points.shift_to(intended)
    if shift == 0:
        return None
    update, lr, expected = points.first_difference(intended)
    message = f"Update {update:,} {verb} LR {lr:.4g}, where {expected:.4g} is expected."
    evidence = {"causes": [], "update": update, "lr": lr, "expected": expected if math.isfinite(expected) else None}
    fix = "Compare the scheduler's arguments with the intended schedule, and look for code that sets the LR."
    if shift:
        message += f" It is the expected curve, one update {'ahead' if shift > 0 else 'behind'}."
        return Finding("lr-mismatch", "note", message, "Count updates from 0 in both.", {**evidence, "shift": shift})
    speed = points.speed_of(intended, [plan.replicas, plan.num_nodes, plan.accumulation[0][1]])
    if speed is not None and speed != 1:
        found: list[str] = []
        if plan.is_known():
            steps = plan.from_the_start().updates
            found = causes.explain(steps / speed, steps, plan.from_the_start(), Cadence())
            if speed < 1 and math.isclose(1 / speed, steps / plan.from_the_start().epochs, rel_tol=0.05):
                found.append("interval")
            fix = causes.advise(found, speed < 1, steps)
        message += f" It is the expected curve, run {describe_speed(speed)}."
        message += causes.describe(max(speed, 1 / speed), found)
        evidence |= {"speed": speed, "causes": found}
    return Finding("lr-mismatch", "warning", message, fix, evidence)


def _beyond_the_run(expect: Expect, update: int) -> float:
    """The search for a speed asks about updates for which a table or a formula may have no answer."""
    try:
        return float(expect(update))
    except (ArithmeticError, LookupError, TypeError, ValueError):
        return math.nan
