"""Finds stalls: single steps that took far longer than usual, for no reason that an earlier rule knows.

If a step usually takes 50 ms and step 1,200 spent 3 s in `data`, the finding names that step and that bucket (a phase
of the step). Not every step is at hand: ``run.slowest`` has the slowest ones, and ``run.sample`` an even sample of all.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from lightning_steptime.diagnosis.accounting import Result, Run
from lightning_steptime.diagnosis.line_times import with_lines
from lightning_steptime.findings import Finding
from lightning_steptime.formatting import duration
from lightning_steptime.record.buckets import OWN_TRACING
from lightning_steptime.record.core_waits import waited_in
from lightning_steptime.record.table import Floats

# A stall is longer than all three of these. The second keeps steps of varying length from counting.
_TIMES_THE_MEDIAN = 5
_TIMES_THE_80TH_PERCENTILE = 3
_MIN_STALL_S = 0.1
# One wait for data in 50 steps is a stall, but at least 3 and at most 10. With more, the loader cannot keep up.
_STEPS_PER_DATA_STALL = 50
_FEW_DATA_STALLS = 3
_MOST_DATA_STALLS = 10
_LONGEST_TRACE_S = 1.0  # no trace has a larger budget
_TRACING_ERROR = 3  # on a busy machine, tracing takes up to this many times its estimate
_NEARLY_ALL = 0.9
_MOSTLY = 0.6
_LISTED_STEPS = 5
_STALLING = ("data", "transfer", "forward", "backward", "optimizer", "other")  # the others have rules of their own


class _Stalls(NamedTuple):
    """The stalls in one bucket."""

    number: int
    seconds: float
    excess: Floats
    """For each of the slowest steps, its seconds beyond the bucket's median, or 0 if it did not stall here."""


def stall(run: Run) -> list[Result]:
    """Report the steps that stalled, and the buckets that their time went to."""
    if len(run.sample.numbers) < 2 or run.has_several_loaders:  # several loaders' steps are too unlike to compare
        return []
    step_seconds = np.sum(list(run.sample.seconds.values()), axis=0)
    median_s, high_s = np.percentile(step_seconds, (50, 80)).tolist()
    shortest_stall_s = max(_TIMES_THE_MEDIAN * median_s, _TIMES_THE_80TH_PERCENTILE * high_s, _MIN_STALL_S)
    stalls = _stalls_by_bucket(run, least_excess=shortest_stall_s - median_s)
    # What an earlier rule has blamed on its own cause, such as compiling, is not reported again.
    costs = {bucket: min(each.seconds, run.unclaimed_seconds[bucket]) for bucket, each in stalls.items()}
    seconds = sum(costs.values())
    if not (severity := run.severity(seconds)):  # none, or too little to mention
        return []
    excess = np.sum([each.excess for each in stalls.values()], axis=0)
    steps = run.slowest.numbers[excess > 0].astype(int).tolist()
    if _had_no_core(run, steps, seconds):  # another rule reports a lack of cores
        return []
    count = max(len(steps), *(each.number for each in stalls.values()))  # a step may stall in several buckets
    listed = ", ".join(map(str, steps[:_LISTED_STEPS]))
    if count > _LISTED_STEPS:
        listed += f" and {count - _LISTED_STEPS:,} more"
    buckets = sorted(filter(costs.__getitem__, costs), key=costs.__getitem__, reverse=True)
    bucket = buckets[0]
    named = " and ".join(f"`{name}`" for name in buckets)
    message = (
        f"{'Steps' if len(steps) > 1 else 'Step'} {listed} took up to {duration(excess.max() + median_s)}, "
        f"where {duration(median_s)} is usual. The time went to {named}: {run.share(seconds)}."
    )
    fix = "Look at what those steps share: an unusual batch, periodic work in your code, the storage or other jobs."
    causes = []
    if bucket != "data" and _come_with_new_shapes(run, excess, count):  # a new shape slows the model, not the loader
        causes = ["new_shapes"]
        message += " Those are the steps whose input had a shape not seen before."
        fix = "Pad to a few fixed sizes. If torch.backends.cudnn.benchmark is on, switch it off: it tunes each shape."
    finding = Finding("stall", severity, message, fix, {"bucket": bucket, "steps": steps, "causes": causes}, seconds)
    return [Result(with_lines(finding, run.lines.longest_waits(bucket), "the long waits"), claims=costs)]


def _stalls_by_bucket(run: Run, least_excess: float) -> dict[str, _Stalls]:
    """Return each bucket's stalls: the steps that spent over ``least_excess`` seconds more in it than is usual."""
    tracing = _tracing_in_slowest(run)
    stalls = {}
    for bucket in _STALLING:
        sampled = run.sample.seconds[bucket]
        median = float(np.median(sampled))
        excess = run.slowest.seconds[bucket] - median
        is_stall = excess - tracing > least_excess  # our own tracing must never make a step count
        excess = np.where(is_stall, excess, 0.0)
        number, seconds = _count_stalls(run, slowest=excess, sampled=sampled - median, limit=least_excess)
        if number and _are_exceptions(run, bucket, number, median):
            stalls[bucket] = _Stalls(round(number), seconds, excess)
    return stalls


def _come_with_new_shapes(run: Run, excess: Floats, count: int) -> bool:
    """Tell whether nearly every stall had an input of a new shape, and about half or more of the new shapes stalled."""
    share_with_new_shape = np.mean(run.slowest.new_shape[excess > 0] > 0)
    steps_with_new_shape = run.digest.totals.get("new_shape", 0)
    return bool(count > 1 and share_with_new_shape >= _NEARLY_ALL and steps_with_new_shape <= 2 * count + 1)


def _are_exceptions(run: Run, bucket: str, stalls: float, median: float) -> bool:
    """Tell whether a bucket's long steps are exceptions, and not the way in which this run works."""
    if bucket == "data":
        return stalls <= max(_FEW_DATA_STALLS, min(_MOST_DATA_STALLS, run.steps // _STEPS_PER_DATA_STALL))
    # Under gradient accumulation by hand, most steps make no update, so each real update would look like a stall.
    return bucket != "optimizer" or median > 0


def _tracing_in_slowest(run: Run) -> Floats:
    """Return, for each of the slowest steps, the most seconds of it that may be our own line tracer's.

    The tracer's cost has been subtracted from the few steps that it ran in, but only as an estimate.
    """
    kept = run.digest.slowest
    steps_so_far = kept["index"] + 1  # the digest identifies a traced step by this count, and not by its number
    traced = kept["step"][np.isin(steps_so_far, [count for count, _ in run.digest.traced_steps])]
    most = min(_LONGEST_TRACE_S, _TRACING_ERROR * run.seconds(OWN_TRACING))
    return np.where(np.isin(run.slowest.numbers, traced), most, 0.0)


def _had_no_core(run: Run, steps: list[int], seconds: float) -> bool:
    """Tell whether most of the stalls' ``seconds`` were an unusual wait of the training thread for a CPU core."""
    steps_done = [step - run.digest.last_step + run.steps for step in steps]  # a resumed run does not number from 0
    samples = run.facts.get("core_waits", [])  # running totals of the steps, and of the seconds waited
    around = [(a, b) for a, b in pairwise(samples) if any(a["steps"] < done <= b["steps"] for done in steps_done)]
    waited_around = sum(b["waited"] - a["waited"] for a, b in around)
    steps_around = sum(b["steps"] - a["steps"] for a, b in around)
    usual_wait_per_step = (waited_in(run.facts) - waited_around) / max(1, run.steps - steps_around)
    return waited_around - usual_wait_per_step * steps_around >= _MOSTLY * seconds


def _count_stalls(run: Run, slowest: Floats, sampled: Floats, limit: float) -> tuple[float, float]:
    """Return a bucket's number of stalls and their seconds, from its excess in the slowest and the sampled steps."""
    stalls = slowest[slowest > limit]
    if len(stalls) > _NEARLY_ALL * len(slowest):  # there are more than the digest keeps: estimate from the sample
        weight = run.steps / len(sampled)
        in_sample = sampled[sampled > limit]
        if in_sample.sum() * weight > stalls.sum():
            return len(in_sample) * weight, float(in_sample.sum()) * weight
    return len(stalls), float(stalls.sum())
