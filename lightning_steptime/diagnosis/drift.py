"""Finds drift: a bucket (a phase of the step, such as `backward`) that gets slower during the run, and why it does.

A hot or busy machine slows all buckets, so a bucket counts only if it grew clearly more than the others. If `backward`
goes from 10 ms to 25 ms a step while the rest stay as they were, that is drift. If all grow 2.5 times, it is not.

The rule has three parts:

1. ``_trends`` describes each bucket's course by a ``Trend``, which divides the sampled steps into up to 20 windows.
   Its ``levels`` are the windows' seconds a step, without stalls. ``early`` and ``late`` are the levels at the run's
   two ends, ``growth`` is their ratio, and ``onset()`` is the position in the sample at which the rise began.
2. ``_costs`` picks the buckets that drifted, and works out the seconds that this has added to the run.
3. ``_finding`` looks for a cause. Unfrozen parameters and a growing input are expected ones, and get only a note.
   Faults, such as a growing autograd graph, are sought in the ``vitals``: occasional samples of the model's state.
"""

from collections.abc import Iterator
from statistics import median

import numpy as np

from lightning_steptime.diagnosis.accounting import Result, Run
from lightning_steptime.diagnosis.line_times import Entries, with_lines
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
_MIN_SHARE_OF_STEP = 0.1  # for the rise, since a small bucket may double without anyone noticing
_MIN_SECONDS = 0.25  # lost in the whole run; less could be one pause of the machine
_MIN_INPUT_GROWTH = 1.2  # batches of random lengths differ by less
_WARNING_SHARE_OF_RUN = 0.07  # lower than for other costs, since this one goes on growing
_MAIN_LINE_SHARE = 0.5  # a source line with this share of the growth is blamed for it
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
    # `run.sample` is an even sample of comparable steps, and `numbers` are their step numbers.
    # An evaluation over several loaders has steps that are too unlike to be compared.
    if len(run.sample.numbers) < _MIN_STEPS or run.has_several_loaders:
        return []
    trends = _trends(run, as_if_unfrozen_from_the_start(run))
    if costs := _costs(run, trends):
        return [Result(_finding(run, trends, costs, is_from_unfreezing=False), claims=costs)]
    if _grew(run, "trainable", factor=1, by=1):  # at least one parameter was unfrozen
        trends = _trends(run, run.sample.seconds)  # as measured, with the slowdown from unfreezing
        if costs := _costs(run, trends):
            return [Result(_finding(run, trends, costs, is_from_unfreezing=True), claims=costs)]
    return []


def _trends(run: Run, seconds: dict[str, Floats]) -> dict[str, Trend]:
    """Return the trend of each bucket that is judged and took any time."""
    measured = [name for name in seconds if name not in _NOT_JUDGED and name in run.digest.totals]
    trends = {name: Trend(seconds[name]) for name in measured}
    return {name: trend for name, trend in trends.items() if trend.late + trend.early > 0}


def _costs(run: Run, trends: dict[str, Trend]) -> dict[str, float]:
    """Return the seconds that each growing bucket has added to the run, or nothing if that is too little to report.

    Rules run in order, and no time may be reported twice. So a cost is at most the bucket's ``unclaimed_seconds``,
    which no earlier rule has blamed on a cause. ``drift`` then claims the costs, which hides them from later rules.
    """
    numbers = run.sample.numbers
    # `run.sample` is the digest's `step_sample` without the first step (the 1 here), and without steps that have an
    # unusual number of batches. The share that it keeps is taken to hold for the whole run.
    comparable_steps = run.steps * len(numbers) / (len(run.digest.step_sample) - 1)
    early_step_s = sum(trend.early for trend in trends.values())
    costs = {}
    for name, trend in trends.items():
        others = [other for other in trends.values() if other is not trend]
        if trend.late - trend.early > _MIN_SHARE_OF_STEP * early_step_s and _outgrows(trend, others):
            # `mean_excess` is the seconds by which an average step exceeds the level at which the run started.
            costs[name] = min(trend.mean_excess() * comparable_steps, run.unclaimed_seconds[name])
    if "data" in costs:
        # A loader that was never fast enough also shows a rise, once the batches that its workers prefetched are used
        # up. That is slow loading and no drift. A rise within twice that many steps is put down to it.
        steps_before_growth = numbers[trends["data"].onset()] - numbers[0]
        if steps_before_growth < 2 * run.settings.get("prefetched_batches", 0):
            del costs["data"]
    if sum(costs.values()) < _MIN_SECONDS or _follows_the_core_wait(run, [trends[name] for name in costs]):
        return {}
    return costs


def _finding(run: Run, trends: dict[str, Trend], costs: dict[str, float], is_from_unfreezing: bool) -> Finding:
    """Return one finding for all the buckets in ``costs``, which is mainly about the costliest.

    ``run.lines.growth`` gives the user's source lines that grew, the largest share of the growth first.
    ``with_lines`` adds the first of them to the message, if its share is large enough.
    """
    seconds = sum(costs.values())
    bucket = max(costs, key=costs.__getitem__)
    trend = trends[bucket]
    since_step = int(run.sample.numbers[trend.onset()])
    final_s = float(trend.levels[-1])
    message = f"`{bucket}` went from {duration(trend.early)} to {duration(final_s)} a step, "
    message += f"starting near step {since_step:,}."
    message += "".join(f" `{name}` grew too." for name in costs if name != bucket)
    evidence = {"bucket": bucket, "from_ms": trend.early * 1e3, "to_ms": final_s * 1e3, "since_step": since_step}
    culprit = f"`{bucket}`"
    if bucket == "callbacks" and (hooks := run.unclaimed_under(HOOK)):  # the seconds of each callback's hook
        culprit = max(hooks, key=hooks.__getitem__)
        evidence["name"] = culprit
        message += f" The costliest is {culprit}."

    # The two expected causes get a note with an empty fix.
    if is_from_unfreezing:
        message += " More parameters were unfrozen then, which makes a step longer."
        finding = Finding("drift", "note", message, "", {**evidence, "causes": []}, seconds)
        return with_lines(finding, run.lines.growth(bucket), "the growth")
    if grown := _follows_the_input(run, trend):
        early_size, late_size = grown
        message += f" The input grew with it, from {early_size:,.0f} to {late_size:,.0f} elements a step."
        return Finding("drift", "note", message, "", {**evidence, "causes": ["input_growth"]})

    causes = dict(_causes(run, set(costs)))
    lines = run.lines.growth(bucket)
    fix = _fix(run, list(causes), lines, culprit)
    severity: Severity = "warning" if seconds >= _WARNING_SHARE_OF_RUN * run.wall else "note"
    message = " ".join([message, *causes.values()])
    finding = Finding("drift", severity, message, fix, {**evidence, "causes": list(causes)}, seconds)
    return with_lines(finding, lines, "the growth")


def _fix(run: Run, causes: list[str], grown_lines: Entries, culprit: str) -> str:
    """Return the most specific advice: for a known cause, or else for the line that grew, or else for the culprit."""
    if causes == ["memory_growth"] and (leaks := find_leaks(run)):
        return leaks[0].finding.fix
    if causes:
        return _FIXES[causes[0]]
    if grown_lines and grown_lines[0]["share"] >= _MAIN_LINE_SHARE:
        what = f"what it passes to {grown_lines[0]['call']}" if "call" in grown_lines[0] else "what it works on"
        return f"That line has become slower. If {what} grows, keep a running total, or only the latest items."
    return f"Look for something in {culprit} that grows, or starts late."


def _follows_the_core_wait(run: Run, trends: list[Trend]) -> bool:
    """Tell whether at least half of the growth is a longer wait for a CPU core, due to other work on the machine."""
    tenth_of_run = max(2, run.steps // 10)
    early = waited_per_step(run.facts, 0, tenth_of_run)
    late = waited_per_step(run.facts, run.steps - tenth_of_run, run.steps)
    return late - early >= 0.5 * sum(trend.late - trend.early for trend in trends)


def _follows_the_input(run: Run, trend: Trend) -> tuple[float, float] | None:
    """Return the input's early and late size, if its growth explains the trend.

    If three or more input sizes occur in both halves of the run, the input explains it if steps of equal size did not
    get much slower. Otherwise it does if time grew by at most about the square of the size, as attention's does.
    """
    sizes = run.sample.elements  # of the batch's first tensor in each step, or NaN if that is not known
    if np.isnan(sizes).any():
        return None
    size = Trend(sizes)
    if size.growth < _MIN_INPUT_GROWTH:
        return None
    # For each size that occurs in both halves, compare the median time in the second half with that in the first.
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
    If their median grew 1.2 times and their sum 1.5 times, the bucket must grow min(1.6 * 1.5, 3 * 1.2) = 2.4 times.
    """
    others = [other for other in others if other.early]  # a bucket that began at 0 has no finite growth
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
