"""Finds drift: a bucket (a phase of the step, such as `backward`) that gets slower during the run while others do not.

It then looks for a cause among the `vitals`, quantities sampled during the run, such as the autograd graph's size.
A ``Trend`` has a bucket's seconds a step, ``early`` and ``late`` in the run.

``run.unclaimed_seconds`` is each phase's time in the whole run that no earlier rule has blamed on a cause.
A result's ``claims`` are subtracted from it for the later rules, so that no time is reported twice.
"""

from collections.abc import Iterator
from statistics import median

import numpy as np

from lightning_steptime.diagnosis.accounting import Result, Run
from lightning_steptime.diagnosis.line_times import with_lines
from lightning_steptime.diagnosis.memory_leaks import find_leaks
from lightning_steptime.diagnosis.trend import Trend
from lightning_steptime.diagnosis.unfreezing import as_if_unfrozen_from_the_start
from lightning_steptime.findings import Finding, Severity
from lightning_steptime.formatting import duration
from lightning_steptime.record.buckets import HOOK
from lightning_steptime.record.core_waits import waited_per_step
from lightning_steptime.record.digest import Floats

_MIN_STEPS = 24  # six windows of four steps
_MIN_GROWTH = 1.6  # compared with the other buckets, since a slower machine slows them all
_BEYOND_ANY_MACHINE = 3.0  # a machine that is busy or hot does not slow one bucket by this factor
_MIN_SHARE_OF_STEP = 0.1  # a small bucket may double without anyone noticing
_MIN_SECONDS = 0.25  # less could be one pause of the machine
_MIN_INPUT_GROWTH = 1.2  # batches of random lengths differ by less
_WARNING_SHARE_OF_RUN = 0.07  # lower than for other costs, since this one goes on growing
_NOT_JUDGED = ("logging", "comm")  # `logging` is idle in most steps, and `comm` depends on the other ranks

_FIXES = {
    "subnormals": "Call torch.set_flush_denormal(True) at the top of the script, before torch starts its threads.",
    "graph_growth": "Call .detach() on any tensor that you keep from one step to the next.",
    "hook_growth": "Register hooks once, or remove each through its handle.",
    "memory_growth": "Look for tensors or objects that are kept from every step.",
}
# A possible cause counts once it has grown by this factor and by this much, so that noise on a small value does not.
_CAUSE_GROWTH = {"subnormal": (2, 0.01), "graph_nodes": (2, 20), "hooks": (2, 10), "memory_mb": (1.2, 100)}


def drift(run: Run) -> list[Result]:
    """Find the buckets that grew slower during the run, and what grew with them.

    The slowdown from unfreezing parameters is expected, so it is removed first. If nothing else grew, it gets a note.
    """
    if len(run.sample.numbers) < _MIN_STEPS or run.has_several_loaders:
        return []
    trends = _trends(run, as_if_unfrozen_from_the_start(run))
    if costs := _costs(run, trends):
        return [Result(_finding(run, trends, costs, is_from_unfreezing=False), claims=costs)]
    if _grew(run, "trainable", factor=1, by=1):
        trends = _trends(run, run.sample.seconds)
        if costs := _costs(run, trends):
            return [Result(_finding(run, trends, costs, is_from_unfreezing=True), claims=costs)]
    return []


def _trends(run: Run, seconds: dict[str, Floats]) -> dict[str, Trend]:
    measured = [name for name in seconds if name not in _NOT_JUDGED and name in run.digest.totals]
    trends = {name: Trend(seconds[name]) for name in measured}
    return {name: trend for name, trend in trends.items() if trend.late + trend.early > 0}


def _costs(run: Run, trends: dict[str, Trend]) -> dict[str, float]:
    """Return the seconds that each growing bucket has added to the run, or nothing if that is too little to report."""
    numbers = run.sample.numbers
    # The sample leaves out the first step, and steps with an unusual number of batches.
    comparable_steps = run.steps * len(numbers) / (len(run.digest.step_sample) - 1)
    early_step_s = sum(trend.early for trend in trends.values())
    costs = {}
    for name, trend in trends.items():
        others = [other for other in trends.values() if other is not trend]
        if trend.late - trend.early > _MIN_SHARE_OF_STEP * early_step_s and _outgrows(trend, others):
            costs[name] = min(trend.mean_excess() * comparable_steps, run.unclaimed_seconds[name])
    if "data" in costs:
        steps_before_growth = numbers[trends["data"].onset()] - numbers[0]
        if steps_before_growth < 2 * run.settings.get("prefetched_batches", 0):
            del costs["data"]  # the loader was never fast enough; its prefetched batches only hid that at first
    if sum(costs.values()) < _MIN_SECONDS or _follows_the_core_wait(run, [trends[name] for name in costs]):
        return {}
    return costs


def _finding(run: Run, trends: dict[str, Trend], costs: dict[str, float], is_from_unfreezing: bool) -> Finding:
    seconds = sum(costs.values())
    bucket = max(costs, key=costs.__getitem__)
    trend = trends[bucket]
    since = int(run.sample.numbers[trend.onset()])
    final = float(trend.levels[-1])
    message = f"`{bucket}` went from {duration(trend.early)} to {duration(final)} a step, starting near step {since:,}."
    message += "".join(f" `{name}` grew too." for name in costs if name != bucket)
    evidence = {"bucket": bucket, "from_ms": trend.early * 1e3, "to_ms": final * 1e3, "since_step": since}
    culprit = f"`{bucket}`"
    if bucket == "callbacks" and (hooks := run.unclaimed_under(HOOK)):
        culprit = max(hooks, key=hooks.__getitem__)
        evidence["name"] = culprit
        message += f" The costliest is {culprit}."
    if is_from_unfreezing:
        message += " More parameters were unfrozen then, which makes a step longer."
        finding = Finding("drift", "note", message, "", {**evidence, "causes": []}, seconds)
        return with_lines(finding, run.lines.growth(bucket), "the growth")
    if grown := _follows_the_input(run, trend):
        early_size, late_size = grown
        message += f" The input grew with it, from {early_size:,.0f} to {late_size:,.0f} elements a step."
        return Finding("drift", "note", message, "", {**evidence, "causes": ["input_growth"]})
    causes = dict(_causes(run, set(costs)))
    fix = _FIXES[next(iter(causes))] if causes else f"Look for something in {culprit} that grows, or starts late."
    lines = run.lines.growth(bucket)
    if list(causes) == ["memory_growth"] and (leaks := find_leaks(run)):
        fix = leaks[0].finding.fix
    elif not causes and lines and lines[0]["share"] >= 0.5:
        what = f"what it passes to {lines[0]['call']}" if "call" in lines[0] else "what it works on"
        fix = f"That line has become slower. If {what} grows, keep a running total, or only the latest items."
    severity: Severity = "warning" if seconds >= _WARNING_SHARE_OF_RUN * run.wall else "note"
    message = " ".join([message, *causes.values()])
    finding = Finding("drift", severity, message, fix, {**evidence, "causes": list(causes)}, seconds)
    return with_lines(finding, lines, "the growth")


def _follows_the_core_wait(run: Run, trends: list[Trend]) -> bool:
    """Tell whether at least half of the growth is only a longer wait for a CPU core, late in the run than early."""
    tenth_of_run = max(2, run.steps // 10)
    early = waited_per_step(run.facts, 0, tenth_of_run)
    late = waited_per_step(run.facts, run.steps - tenth_of_run, run.steps)
    return late - early >= 0.5 * sum(trend.late - trend.early for trend in trends)


def _follows_the_input(run: Run, trend: Trend) -> tuple[float, float] | None:
    """Return the input's early and late size, if its growth explains the trend.

    If three or more input sizes occur in both halves of the run, the input explains it if steps of equal size did not
    get much slower. Otherwise it does if time grew by at most about the square of the size, as attention's does.
    """
    sizes = run.sample.elements
    if np.isnan(sizes).any():
        return None
    size = Trend(sizes)
    if size.growth < _MIN_INPUT_GROWTH:
        return None
    half = len(sizes) // 2
    early_sizes, early = _medians_by_size(sizes[:half], trend.values[:half])
    late_sizes, late = _medians_by_size(sizes[half:], trend.values[half:])
    _, in_early, in_late = np.intersect1d(early_sizes, late_sizes, assume_unique=True, return_indices=True)
    ratios = late[in_late] / np.maximum(1e-9, early[in_early])
    if len(ratios) > 2:
        follows = bool(np.median(ratios) < _MIN_GROWTH)
    else:
        follows = trend.growth <= _MIN_INPUT_GROWTH * size.growth**2
    return (size.early, size.late) if follows else None


def _medians_by_size(sizes: Floats, seconds: Floats) -> tuple[Floats, Floats]:
    """Return the distinct sizes, and the median seconds of the steps of each size."""
    ordered = seconds[np.lexsort((seconds, sizes))]  # by size, and then by seconds
    distinct, counts = np.unique(sizes, return_counts=True)
    starts = np.cumsum(counts) - counts
    lower_middle = ordered[starts + (counts - 1) // 2]
    upper_middle = ordered[starts + counts // 2]
    return distinct, (lower_middle + upper_middle) / 2


def _outgrows(trend: Trend, others: list[Trend]) -> bool:
    """Tell whether a bucket grew by more than a slowing machine explains.

    Such a machine slows every bucket, and the long ones most, since they are the ones preempted. So the bucket must
    clearly outgrow both the median of the others and their sum, or else outgrow the median by a very large factor.
    """
    others = [other for other in others if other.early]
    if not others:
        return trend.growth >= _BEYOND_ANY_MACHINE
    typical = max(1.0, median(other.growth for other in others))
    of_their_sum = sum(other.late for other in others) / sum(other.early for other in others)
    return trend.growth >= min(_MIN_GROWTH * max(typical, of_their_sum), _BEYOND_ANY_MACHINE * typical)


def _causes(run: Run, buckets: set[str]) -> Iterator[tuple[str, str]]:
    """Yield the name and description of each thing that was seen to grow, and can slow one of these buckets."""
    if "optimizer" in buckets and (grown := _grew(run, "subnormal", *_CAUSE_GROWTH["subnormal"])):
        yield "subnormals", f"{grown[1]:.0%} of the optimizer's state is now subnormal, which a CPU handles slowly."
    if "backward" in buckets and (grown := _grew(run, "graph_nodes", *_CAUSE_GROWTH["graph_nodes"])):
        yield "graph_growth", f"The autograd graph grew from {grown[0]:,.0f} to {grown[1]:,.0f} nodes."
    if buckets & {"forward", "backward"} and (grown := _grew(run, "hooks", *_CAUSE_GROWTH["hooks"])):
        yield "hook_growth", f"The model's hooks went from {grown[0]:,.0f} to {grown[1]:,.0f}."
    if leaks := find_leaks(run):
        holder = leaks[0].finding.holder
        where = f" in `{holder}`" if holder else ""
        yield "memory_growth", f"Memory leaks meanwhile{where}: see memory-leak."
        return
    for place in ("device", "host"):  # a record of version 0.1 has its memory among these samples
        if grown := _grew(run, f"{place}_memory_mb", *_CAUSE_GROWTH["memory_mb"]):
            yield "memory_growth", f"The {place} memory in use grew from {grown[0]:,.0f} to {grown[1]:,.0f} MB."
            return


def _grew(run: Run, quantity: str, factor: float, by: float) -> tuple[float, float] | None:
    """Return a sampled quantity's first and last value, if it grew both by that factor and by that amount."""
    values = [sample[quantity] for sample in run.facts.get("vitals", []) if quantity in sample]
    if values and values[-1] >= max(factor * values[0], values[0] + by):
        return values[0], values[-1]
    return None
