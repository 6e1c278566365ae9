"""Which of the usual slips explain why two step counts differ."""

import math
from itertools import combinations

from lightning_steptime.schedule.plan import Cadence, Plan

_NAMES = {
    "world_size": "the world size",
    "num_nodes": "the number of nodes",
    "accumulation": "the gradient accumulation",
    "batch_size": "the batch size",
    "interval": "the number of updates in an epoch",
    "optimizers": "the number of optimizers",
}
_FIXES_IF_SHORT = {
    "world_size": "The loader's length is already per rank: do not divide it again.",
    "num_nodes": "The loader's length already allows for every node: do not divide it again.",
    "accumulation": "Divide the number of batches by the accumulation only once.",
    "batch_size": "The loader's length already counts batches: do not divide it by the batch size.",
    "interval": 'The schedule counts epochs but is stepped per update: set "interval": "epoch", or count updates.',
    "optimizers": "Step each scheduler once for each update of its own optimizer.",
    "rounding": "Round each epoch's updates up: a short last batch and a short last accumulation window both count.",
}
_FIXES_IF_LONG = {
    "world_size": "Each rank runs only its share of the batches, and the loader is sharded after train_dataloader() "
    "returns: divide its length by the world size.",
    "num_nodes": "Divide the number of batches by the world size, which counts the devices of all nodes.",
    "accumulation": "The scheduler steps once for each update: divide the number of batches by the accumulation.",
    "batch_size": "The schedule counts samples: divide by the batch size.",
    "interval": 'The schedule counts updates but is stepped per epoch: return {"scheduler": ..., "interval": "step"}.',
    "optimizers": "global_step, and so max_steps, counts the updates of all optimizers: divide by their number.",
    "rounding": "Count each epoch's updates as the loader does: drop_last leaves out the short batch.",
}


def explain(schedule: float, run: float, plan: Plan, cadence: Cadence) -> list[str]:
    """The causes whose arithmetic turns the run's scheduler steps into the schedule's length."""
    small, large = sorted((schedule, run))
    epochs = max(1, plan.epochs)

    def fits(factor: float) -> bool:
        exact = large / factor
        rounded = [parts * rounding(exact / parts) for parts in (1, epochs) for rounding in (math.floor, math.ceil)]
        return abs(small - exact) <= 0.01 * exact or (small in rounded and abs(small - exact) <= 0.15 * exact)

    factors = [(cause, factor) for cause, factor in _factors(plan, cadence, schedule > run) if factor > 1.05]
    for count in (1, 2, 3):
        found = [
            cause
            for chosen in combinations(factors, count)
            if len({"world_size" if cause == "num_nodes" else cause for cause, _ in chosen}) == count
            and (cadence.interval == "step" or "interval" in dict(chosen))  # nothing else changes the number of epochs
            and fits(math.prod(factor for _, factor in chosen))
            for cause, _ in chosen
        ]
        if found:
            return list(dict.fromkeys(found))
    by_batches = cadence.interval == "step" and plan.batches_per_epoch is not None
    return ["rounding"] if by_batches and 0 < large - small <= plan.epochs * cadence.times else []


def _factors(plan: Plan, cadence: Cadence, too_long: bool) -> list[tuple[str, float]]:
    factors: list[tuple[str, float]] = []
    if cadence.interval == "step" or too_long:
        factors += [("world_size", size) for size in {plan.replicas, plan.world_size}]
        if plan.num_nodes > 1:  # with the size of one node, for a script that divides by the nodes alone
            factors += [("num_nodes", plan.num_nodes), ("world_size", plan.world_size / plan.num_nodes)]
        factors += [("accumulation", plan.batches / max(1, plan.updates)), ("accumulation", plan.accumulation[-1][1])]
        factors += [("batch_size", plan.batch_size or 1), ("optimizers", plan.optimizers)]
    if plan.batches_per_epoch is not None and too_long == (cadence.interval == "epoch"):
        factors.append(("interval", plan.updates / max(1, plan.epochs)))
    if too_long and cadence.frequency > 1:
        factors.append(("interval", cadence.frequency))
    return factors


def describe(ratio: float, causes: list[str]) -> str:
    names = [_NAMES[cause] for cause in causes if cause in _NAMES]
    if len(names) > 1:
        return f" The ratio {ratio:.1f} fits {', '.join(names[:-1])} and {names[-1]}, alone or together."
    return f" The ratio {ratio:.1f} is {names[0]}." if names else ""


def fix_for(cause: str, too_long: bool) -> str:
    return (_FIXES_IF_LONG if too_long else _FIXES_IF_SHORT)[cause]


def advise(causes: list[str], too_long: bool, steps: int) -> str:
    sizing = [] if "interval" in causes else [f"Size the schedule to {steps:,} steps."]
    return " ".join([*(fix_for(cause, too_long) for cause in causes), *sizing])
