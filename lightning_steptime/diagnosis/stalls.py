"""Finds single steps that took far longer than usual, for no reason that an earlier rule knows.

A bucket is a phase of the step, such as `data`. Only the slowest steps and an even sample of all steps are available.
They come from the digest, a bounded summary of the run. In a traced step, timing the user's lines adds to its length.

``run.unclaimed_seconds`` is each phase's time in the whole run that no earlier rule has blamed on a cause.
A result's ``claims`` are subtracted from it for the later rules, so that no time is reported twice.
"""

from itertools import pairwise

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
# With more waits for data than one in this many steps, or than the maximum, the loader just cannot keep up.
_STEPS_PER_DATA_STALL = 50
_FEW_DATA_STALLS = 3
_MOST_DATA_STALLS = 10
_LONGEST_TRACE_S = 1.0  # no trace has a larger budget
_TRACING_ERROR = 3  # on a busy machine, tracing takes up to this many times its estimate
_NEARLY_ALL = 0.9
_MOSTLY = 0.6
_LISTED_STEPS = 5
_STALLING = ("data", "transfer", "forward", "backward", "optimizer", "other")  # the others have rules of their own


def stall(run: Run) -> list[Result]:
    """Find the stalls, and the bucket that most of their time went to.

    A bucket's excess in a step is its time beyond its median. A step stalled in that bucket if the excess alone would
    make a typical step long enough to count. Stalls that come from a lack of CPU cores are not reported here.
    """
    usual = run.sample.seconds
    if len(run.sample.numbers) < 2 or run.has_several_loaders:
        return []
    typical, high = np.percentile(np.sum(list(usual.values()), axis=0), (50, 80)).tolist()
    shortest_stall = max(_TIMES_THE_MEDIAN * typical, _TIMES_THE_80TH_PERCENTILE * high, _MIN_STALL_S)
    limit = shortest_stall - typical  # a larger excess is a stall
    tracing = _tracing_in_slowest(run)
    excess = {}
    costs = {}
    count = 0
    for bucket in _STALLING:
        median = float(np.median(usual[bucket]))
        excess[bucket] = run.slowest.seconds[bucket] - median
        excess[bucket][excess[bucket] - tracing <= limit] = 0
        stalls, seconds = _count_stalls(run, slowest=excess[bucket], sampled=usual[bucket] - median, limit=limit)
        if stalls and _are_exceptions(run, bucket, stalls, median):
            costs[bucket] = min(seconds, run.unclaimed_seconds[bucket])
            count += round(stalls)
    seconds = sum(costs.values())
    if not (severity := run.severity(seconds)):
        return []
    bucket = max(costs, key=costs.__getitem__)
    is_slow = np.any([excess[name] > limit for name in costs], axis=0)
    steps = run.slowest.numbers[is_slow].astype(int).tolist()
    if _had_no_core(run, steps, seconds):
        return []
    listed = ", ".join(map(str, steps[:_LISTED_STEPS]))
    if count > _LISTED_STEPS:
        listed += f" and {count - _LISTED_STEPS:,} more"
    message = (
        f"{'Steps' if len(steps) > 1 else 'Step'} {listed} took up to {duration(excess[bucket].max() + typical)}, "
        f"where {duration(typical)} is usual. The time went to `{bucket}`: {run.share(seconds)}."
    )
    fix = "Look at what those steps share: an unusual batch, periodic work in your code, the storage or other jobs."
    causes = []
    # New input shapes are the cause if nearly every stall had one, and about half or more of the new shapes stalled.
    are_new_shapes = np.mean(run.slowest.new_shape[is_slow] > 0) >= _NEARLY_ALL
    steps_with_a_new_shape = run.digest.totals.get("new_shape", 0)
    are_new_shapes_rare = steps_with_a_new_shape <= 2 * count + 1
    if bucket != "data" and count > 1 and are_new_shapes and are_new_shapes_rare:
        causes = ["new_shapes"]
        message += " Those are the steps whose input had a shape not seen before."
        fix = "Pad to a few fixed sizes. If torch.backends.cudnn.benchmark is on, switch it off: it tunes each shape."
    finding = Finding("stall", severity, message, fix, {"bucket": bucket, "steps": steps, "causes": causes}, seconds)
    return [Result(with_lines(finding, run.lines.longest_waits(bucket), "the long waits"), claims=costs)]


def _are_exceptions(run: Run, bucket: str, stalls: float, median: float) -> bool:
    """Tell whether a bucket's long steps are exceptions, and not the way in which this run works."""
    if bucket == "data":
        return stalls <= max(_FEW_DATA_STALLS, min(_MOST_DATA_STALLS, run.steps // _STEPS_PER_DATA_STALL))
    return bucket != "optimizer" or median > 0  # updates in only a few steps are gradient accumulation by hand


def _tracing_in_slowest(run: Run) -> Floats:
    """Return the most seconds that tracing may have left in each of the slowest steps, as its cost is an estimate."""
    kept = run.digest.slowest
    steps_so_far = kept["index"] + 1  # the digest identifies a traced step by this count, and not by its number
    traced = kept["step"][np.isin(steps_so_far, [count for count, _ in run.digest.traced_steps])]
    most = min(_LONGEST_TRACE_S, _TRACING_ERROR * run.seconds(OWN_TRACING))
    return np.where(np.isin(run.slowest.numbers, traced), most, 0.0)


def _had_no_core(run: Run, steps: list[int], seconds: float) -> bool:
    """Tell whether the thread waited for a core around these steps for most of that time, and more than elsewhere."""
    counts = [step - run.digest.last_step + run.steps for step in steps]  # a resumed run does not number from 0
    samples = run.facts.get("core_waits", [])  # running totals of the steps, and of the seconds waited
    around = [(a, b) for a, b in pairwise(samples) if any(a["steps"] < count <= b["steps"] for count in counts)]
    waited = sum(b["waited"] - a["waited"] for a, b in around)
    steps_around = sum(b["steps"] - a["steps"] for a, b in around)
    elsewhere = (waited_in(run.facts) - waited) / max(1, run.steps - steps_around)
    return waited - elsewhere * steps_around >= _MOSTLY * seconds


def _count_stalls(run: Run, slowest: Floats, sampled: Floats, limit: float) -> tuple[float, float]:
    """Return a bucket's number of stalls and their seconds, from its excess in the slowest and the sampled steps."""
    stalls = slowest[slowest > limit]
    if len(stalls) > _NEARLY_ALL * len(slowest):  # there are more than the digest keeps: estimate from the sample
        weight = run.steps / len(sampled)
        in_sample = sampled[sampled > limit]
        if in_sample.sum() * weight > stalls.sum():
            return len(in_sample) * weight, float(in_sample.sum()) * weight
    return len(stalls), float(stalls.sum())
