"""Finds which of the usual mistakes explain why a schedule's length is not the run's.

A schedule that is 8 times too long on 8 GPUs was probably sized without dividing by the world size. So the ratio of the
two lengths is compared with the run's own numbers, which ``Plan`` holds, and with their products.

``plan.is_manual`` means that the user's own code steps the scheduler. ``Cadence`` says that it is stepped ``times``
times at every ``frequency``-th batch or epoch (its ``interval``). A window is the batches that make one update.
"""

import math
from collections.abc import Iterator
from itertools import combinations
from typing import NamedTuple

from lightning_steptime.formatting import counted
from lightning_steptime.schedule.plan.counts import Cadence, Plan

_WORLD_SIZE_CAUSES = ("world_size", "num_nodes", "devices")
_FIXES_IF_SHORT = {
    "world_size": "The loader's length is already per rank: do not divide it again.",
    "num_nodes": "The loader's length already allows for every node: do not divide it again.",
    "devices": "The loader's length already allows for every device: do not divide it again.",
    "accumulation": "Divide the number of batches by the accumulation only once.",
    "batch_size": "The loader's length already counts batches: do not divide it by the batch size.",
    "interval": 'The schedule counts epochs but is stepped per update: set "interval": "epoch".',
    "optimizers": "Step each scheduler once for each update of its own optimizer.",
    "rounding": "Round each epoch's updates up: a short last batch and a short last accumulation window both count.",
}
_FIXES_IF_LONG = {
    "world_size": "Each rank runs only its share of the batches, and the loader is sharded after train_dataloader() "
    "returns: divide its length by the world size.",
    "num_nodes": "The world size counts the devices of all nodes: divide by it, in place of the devices of one.",
    "devices": "The world size counts the devices of all nodes: divide by it, in place of the number of nodes.",
    "accumulation": "The scheduler steps once for each update: divide the number of batches by the accumulation.",
    "batch_size": "The schedule counts samples: divide by the batch size.",
    "interval": 'The schedule counts updates but is stepped per epoch: return {"scheduler": ..., "interval": "step"}.',
    "optimizers": "global_step, and so max_steps, counts the updates of all optimizers: divide by their number.",
    "rounding": "Count each epoch's updates as the loader does: with drop_last, it would leave out a short batch.",
}
_SHARDED_IN_A_PLAIN_LOOP = "Each rank runs only its share of the batches: count those of the sharded loader."
# How far a length may be off the exact quotient, as a share of it. More is allowed if rounding gives just that length.
_TOLERANCE = 0.01
_TOLERANCE_IF_ROUNDED = 0.15
_SMALLEST_FACTOR = 1.05  # a factor nearer to 1 would explain any small difference


class Explanation(NamedTuple):
    """Every cause whose arithmetic fits, a sentence to append to the message (or an empty one), and one fix."""

    causes: list[str]
    sentence: str
    fix: str


class _Factor(NamedTuple):
    """Names a number of the run, such as the world size, by which a schedule's length may be off."""

    cause: str
    value: float
    name: str
    fix: str


def fix_for(cause: str, too_long: bool) -> str:
    return (_FIXES_IF_LONG if too_long else _FIXES_IF_SHORT)[cause]


def interval_fix(plan: Plan, too_long: bool) -> str:
    """Return the fix for a schedule that is stepped per epoch but counts updates, or the reverse."""
    if not plan.is_manual:
        return fix_for("interval", too_long)
    if too_long:
        where = "in training_step, after each update" if plan.has_trainer else "after each update"
        return f"The schedule counts updates but is stepped per epoch: step it {where}."
    where = "in on_train_epoch_end" if plan.has_trainer else "once after each epoch"
    return f"The schedule counts epochs but is stepped per update: step it {where}."


def explain(length: float, steps: int, plan: Plan, cadence: Cadence) -> Explanation:
    """Return why a schedule may have ``length`` steps when the whole run steps its scheduler ``steps`` times."""
    small, large = sorted((length, steps))
    too_long = length > steps
    resize = f"Size the schedule to {counted(steps, 'step')}."
    options = _products(small, large, plan, cadence, too_long) if small > 0 else []
    if not options:  # no factor fits, but the user may have miscounted by up to one update in each epoch
        by_batches = cadence.interval == "step" and plan.batches_per_epoch is not None
        most_from_rounding = plan.epochs * cadence.times
        if not (by_batches and 0 < large - small <= most_from_rounding):
            return Explanation([], "", resize)
        fix = fix_for("rounding", too_long)
        if too_long and not plan.updates_on_short_window:
            fix = "Under this strategy Lightning does not step the scheduler for an epoch's leftover batches."
        return Explanation(["rounding"], "", f"{fix} {resize}")
    names = dict.fromkeys(" times ".join(factor.name for factor in option) for option in options)
    is_exact = all(abs(math.prod(factor.value for factor in option) - large / small) < 0.05 for option in options)
    about = "" if is_exact else "about "
    sentence = f" The ratio {large / small:.1f} is {about}{', or '.join(names)}."
    causes = list(dict.fromkeys(factor.cause for option in options for factor in option))
    # A wrong interval is preferred to other explanations, and needs a resize only if another factor comes with it.
    chosen = next((option for option in options if "interval" in (f.cause for f in option)), options[0])
    if interval := next((factor for factor in chosen if factor.cause == "interval"), None):
        steps_once_fixed = round(steps * interval.value if too_long else steps / interval.value)
        fix = interval.fix
        if len(chosen) > 1:
            fix += f" Size the schedule to {steps_once_fixed:,} steps."
        return Explanation(causes, sentence, fix)
    # Of several explanations only one is true, so then give only the right length, which fixes any of them.
    fixes = [factor.fix for factor in chosen] if len(names) == 1 else []
    return Explanation(causes, sentence, " ".join([*fixes, resize]))


def _products(small: float, large: float, plan: Plan, cadence: Cadence, too_long: bool) -> list[tuple[_Factor, ...]]:
    """Return the combinations of the fewest factors, three at most, whose product is about ``large / small``."""

    def fits(factor: float) -> bool:
        exact = large / factor
        parts = (1, max(1, plan.epochs))  # the user may have rounded once for the run, or once for each epoch
        rounded = [count * rounding(exact / count) for count in parts for rounding in (math.floor, math.ceil)]
        return abs(small - exact) <= (_TOLERANCE_IF_ROUNDED if small in rounded else _TOLERANCE) * exact

    def is_possible(option: tuple[_Factor, ...]) -> bool:
        kinds = {"world" if factor.cause in _WORLD_SIZE_CAUSES else factor.cause for factor in option}
        is_each_kind_once = len(kinds) == len(option)
        # The number of epochs depends on none of the other factors, so a per-epoch scheduler must involve the interval.
        return is_each_kind_once and (cadence.interval == "step" or "interval" in kinds)

    factors = [factor for factor in dict.fromkeys(_factors(plan, cadence, too_long)) if factor.value > _SMALLEST_FACTOR]
    for count in (1, 2, 3):
        options = [
            option
            for option in combinations(factors, count)
            if is_possible(option) and fits(math.prod(factor.value for factor in option))
        ]
        if options:
            return options
    return []


def _factors(plan: Plan, cadence: Cadence, too_long: bool) -> Iterator[_Factor]:
    """Yield the numbers of this run by which a mistake could have multiplied or divided the schedule's length."""

    def factor(cause: str, value: float, name: str, fix: str = "") -> _Factor:
        return _Factor(cause, value, name, fix or fix_for(cause, too_long))

    if cadence.interval == "step" or too_long:
        fix = _SHARDED_IN_A_PLAIN_LOOP if too_long and not plan.has_trainer else ""
        yield factor("world_size", plan.world_size, "the world size", fix)
        if plan.replicas != plan.world_size:
            yield factor("world_size", plan.replicas, "the number of data-parallel replicas")
        yield factor("num_nodes", plan.num_nodes, "the number of nodes")
        devices_per_node = plan.world_size / plan.num_nodes
        # Skip it where it equals the world size or the number of nodes, which are yielded above.
        if plan.num_nodes > 1 and devices_per_node != plan.num_nodes:
            yield factor("devices", devices_per_node, "the number of devices on a node")
        average_window = plan.batches / max(1, plan.updates)
        _from_epoch, final_window = plan.accumulation[-1]
        for window in (average_window, final_window):
            if plan.is_manual and plan.has_trainer:
                name = "the number of batches between the scheduler's steps"
                yield factor("accumulation", window, name, "Count the scheduler's steps, not the batches.")
            elif len(plan.accumulation) > 1:  # it changes during the run
                yield factor("accumulation", window, "the average gradient accumulation")
            else:
                yield factor("accumulation", window, "the gradient accumulation")
        yield factor("batch_size", plan.batch_size or 1, "the batch size")
        is_limited_by_global_step = too_long and plan.max_steps
        is_stepped_for_each_optimizer = not too_long and cadence.times == plan.optimizers
        if is_limited_by_global_step or is_stepped_for_each_optimizer:
            yield factor("optimizers", plan.optimizers, "the number of optimizers")
    # A length in updates is too long if stepped per epoch, and a length in epochs is too short if stepped per update.
    may_count_the_other_unit = too_long if cadence.interval == "epoch" else not too_long
    if plan.batches_per_epoch is not None and may_count_the_other_unit:
        updates = plan.updates / max(1, plan.epochs)
        yield factor("interval", updates, "the number of updates in an epoch", interval_fix(plan, too_long))
    if too_long and cadence.frequency > 1:
        fix = "Step the scheduler in every epoch." if plan.is_manual else 'Set "frequency": 1.'
        yield factor("interval", cadence.frequency, "the scheduler's frequency", fix)
