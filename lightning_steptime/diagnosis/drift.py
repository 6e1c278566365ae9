"""A bucket that gets slower as the run goes on, while the others do not."""

from collections.abc import Iterator
from functools import cached_property
from statistics import median

import numpy as np
from numpy.typing import NDArray

from lightning_steptime.diagnosis.accounting import MIN_SHARE_OF_RUN, Run
from lightning_steptime.diagnosis.line_times import with_lines
from lightning_steptime.diagnosis.unfreezing import as_if_unfrozen_from_the_start
from lightning_steptime.findings import Finding, Severity
from lightning_steptime.formatting import duration
from lightning_steptime.record.core_waits import waited_per_step
from lightning_steptime.record.digest import Floats

_MIN_STEPS = 24  # six windows of four steps
_WINDOWS = 20
_MIN_GROWTH = 1.6  # compared with the other buckets, since a slower machine slows them all
_BEYOND_ANY_MACHINE = 3.0  # a machine that is busy or hot does not slow one bucket by this factor
_MIN_SHARE_OF_STEP = 0.1  # a small bucket may double without anyone noticing
_MIN_SECONDS = 0.25
_WARNING_SHARE_OF_RUN = 1.4 * MIN_SHARE_OF_RUN  # lower than for other costs, since this one goes on growing
_PERIODIC = ("logging", "comm")  # one is idle on most steps, and the other follows the other ranks

_FIXES = {
    "subnormals": "Call torch.set_flush_denormal(True) at the top of the script, before torch starts its threads.",
    "graph_growth": "Call .detach() on any tensor that you keep from one step to the next.",
    "hook_growth": "Register hooks once, or remove each through its handle.",
    "memory_growth": "Look for tensors or objects that are kept from every step.",
}


class _Trend:
    """The course of one bucket's seconds over the sampled steps, which it divides into windows.

    A window's level is its mean, since a median hides every fourth step's wait. The values are capped first, so that
    a stall is not a trend.
    """

    def __init__(self, values: Floats) -> None:
        self.values = values
        count = min(_WINDOWS, len(values) // 4)
        self._size = len(values) // count
        self._starts = np.linspace(0, len(values) - self._size, count).astype(int)
        ends = _capped_means(self._sorted_windows(self._starts[[0, 1, -2, -1]]), 1).tolist()
        self.early: float = (ends[0] + ends[1]) / 2
        self.late: float = min(ends[2:])

    def _sorted_windows(self, starts: NDArray[np.int_]) -> Floats:
        return np.sort([self.values[start : start + self._size] for start in starts.tolist()])

    @cached_property
    def _windows(self) -> Floats:
        return self._sorted_windows(self._starts)

    @cached_property
    def levels(self) -> Floats:
        return _capped_means(self._windows, 1)

    @property
    def growth(self) -> float:
        if self.early:
            return self.late / self.early
        return np.inf if self.late else 1.0

    def mean_excess(self) -> float:
        """Return a step's mean extra seconds over the very first steps. A steady rise has already lifted ``early``."""
        first = self.values[: max(4, len(self.values) // 40)]
        rise_per_step = max(0.0, self.levels[1] - self.levels[0]) * len(self.levels) / len(self.values)
        start = min(self.early, first.mean() - rise_per_step * (len(first) + 1) / 2)
        means = _capped_means(self._windows, 2)  # a level is steadier, but lower
        return float(np.maximum(means - max(0.0, start), 0).mean())

    def onset(self) -> int:
        """Return the last position at which the bucket was still as fast as in the beginning."""
        rise = self.late - self.early
        halfway = int(np.argmax(self.levels > self.early + rise / 2)) + 1
        before = self.values[: len(self.values) * halfway // len(self.levels)]
        width = max(3, len(self.values) // 100) | 1
        # A stretch of that odd width is fast if its median is, which is so if most of its steps are.
        fast_so_far = np.concatenate([[0], np.cumsum(before <= self.early + rise / 10)])
        fast = np.flatnonzero(fast_so_far[width:] - fast_so_far[:-width] > width // 2)
        return int(fast[-1]) + width // 2 + 1 if len(fast) else 0


def _capped_means(windows: Floats, factor: float) -> Floats:
    """Return the mean of each sorted window, with its values capped at ``factor`` times its 85th percentile."""
    position = int(0.85 * (windows.shape[1] - 1))
    caps = factor * windows[:, position, None]
    return np.minimum(windows, caps).mean(axis=1)  # type: ignore[no-any-return]


def drift(run: Run) -> Iterator[Finding | None]:
    """Find the buckets that grew slower during the run, and what grew with them."""
    if len(run.sample.numbers) < _MIN_STEPS or run.has_several_loaders:
        return
    trends = _trends(run, as_if_unfrozen_from_the_start(run))
    yield None
    if costs := _costs(run, trends):
        yield _finding(run, trends, costs, is_from_unfreezing=False)
    elif _grew(run, "trainable", factor=1, by=1):
        trends = _trends(run, run.sample.seconds)
        if costs := _costs(run, trends):
            yield _finding(run, trends, costs, is_from_unfreezing=True)


def _trends(run: Run, seconds: dict[str, Floats]) -> dict[str, _Trend]:
    measured = [name for name in seconds if name not in _PERIODIC and name in run.all_sampled.columns]
    trends = {name: _Trend(seconds[name]) for name in measured}
    return {name: trend for name, trend in trends.items() if trend.late + trend.early > 0}


def _costs(run: Run, trends: dict[str, _Trend]) -> dict[str, float]:
    """Return the seconds that each growing bucket has added to the run, or nothing if that is too little to report."""
    numbers = run.sample.numbers
    steps = run.steps * len(numbers) / (run.all_sampled.count - 1)
    step = sum(trend.early for trend in trends.values())
    costs = {}
    for name, trend in trends.items():
        others = [other for other in trends.values() if other is not trend]
        if trend.late - trend.early > _MIN_SHARE_OF_STEP * step and _outgrows(trend, others):
            costs[name] = min(trend.mean_excess() * steps, run.unexplained[name])
    if "data" in costs and numbers[trends["data"].onset()] - numbers[0] < 2 * run.settings.get("prefetched_batches", 0):
        del costs["data"]  # the loader was never fast enough; its queue has run dry
    if sum(costs.values()) < _MIN_SECONDS or _follows_the_core_wait(run, [trends[name] for name in costs]):
        return {}
    return costs


def _finding(run: Run, trends: dict[str, _Trend], costs: dict[str, float], is_from_unfreezing: bool) -> Finding:
    seconds = sum(costs.values())
    for name, cost in costs.items():
        run.explain(name, cost)
    bucket = max(costs, key=costs.__getitem__)
    trend = trends[bucket]
    since = int(run.sample.numbers[trend.onset()])
    final = float(trend.levels[-1])
    message = f"`{bucket}` went from {duration(trend.early)} to {duration(final)} a step, starting near step {since:,}."
    message += "".join(f" `{name}` grew too." for name in costs if name != bucket)
    evidence = {"bucket": bucket, "from_ms": trend.early * 1e3, "to_ms": final * 1e3, "since_step": since}
    culprit = f"`{bucket}`"
    if bucket == "callbacks" and run.hooks:
        culprit = max(run.hooks, key=run.hooks.__getitem__)
        evidence["name"] = culprit
        message += f" The costliest is {culprit}."
    if is_from_unfreezing:
        message += " More parameters were unfrozen then, which makes a step longer."
        finding = Finding("drift", "note", message, "", {**evidence, "causes": []}, seconds)
        return with_lines(finding, run.lines.growth(bucket), "the growth")
    if grown := _follows_the_input(run, trend):
        message += f" The input grew with it, from {grown[0]:,.0f} to {grown[1]:,.0f} elements a step."
        return Finding("drift", "note", message, "", {**evidence, "causes": ["input_growth"]})
    causes = dict(_causes(run, set(costs)))
    fix = _FIXES[next(iter(causes))] if causes else f"Look for something in {culprit} that grows, or starts late."
    lines = run.lines.growth(bucket)
    if list(causes) == ["memory_growth"] and run.leaks:
        fix = next(iter(run.leaks.values())).fix
    elif not causes and lines and lines[0]["share"] >= 0.5:
        what = f"what it passes to {lines[0]['call']}" if "call" in lines[0] else "what it works on"
        fix = f"That line has ever more to do. Keep {what} from growing: use a running total, or only the latest items."
    severity: Severity = "warning" if seconds >= _WARNING_SHARE_OF_RUN * run.wall else "note"
    message = " ".join([message, *causes.values()])
    finding = Finding("drift", severity, message, fix, {**evidence, "causes": list(causes)}, seconds)
    return with_lines(finding, lines, "the growth")


def _follows_the_core_wait(run: Run, trends: list[_Trend]) -> bool:
    """Tell whether the late steps' extra time is mostly their extra wait for a core."""
    part = max(2, run.steps // 10)
    early = waited_per_step(run.facts, 0, part)
    late = waited_per_step(run.facts, run.steps - part, run.steps)
    return late - early >= 0.5 * sum(trend.late - trend.early for trend in trends)


def _follows_the_input(run: Run, trend: _Trend) -> tuple[float, float] | None:
    """Return the input's early and late size, if its growth explains the trend.

    Where equal inputs came early and late, their times decide. Otherwise time may grow as attention's does.
    """
    sizes = run.sample.elements
    if np.isnan(sizes).any():
        return None
    size = _Trend(sizes)
    if size.growth < 1.2:
        return None
    half = len(sizes) // 2
    early_sizes, early = _medians_by_size(sizes[:half], trend.values[:half])
    late_sizes, late = _medians_by_size(sizes[half:], trend.values[half:])
    _, in_early, in_late = np.intersect1d(early_sizes, late_sizes, assume_unique=True, return_indices=True)
    ratios = late[in_late] / np.maximum(1e-9, early[in_early])
    follows = np.median(ratios) < _MIN_GROWTH if len(ratios) > 2 else trend.growth <= 1.2 * size.growth**2
    return (size.early, size.late) if follows else None


def _medians_by_size(sizes: Floats, seconds: Floats) -> tuple[Floats, Floats]:
    """Return the distinct sizes, and the median seconds of the steps of each size."""
    ordered = seconds[np.lexsort((seconds, sizes))]
    distinct, counts = np.unique(sizes, return_counts=True)
    starts = np.cumsum(counts) - counts
    return distinct, (ordered[starts + (counts - 1) // 2] + ordered[starts + counts // 2]) / 2


def _outgrows(trend: _Trend, others: list[_Trend]) -> bool:
    """Tell whether a bucket grew by more than a slowing machine explains.

    Such a machine slows every bucket, and the long ones most, since they are the ones preempted.
    """
    others = [other for other in others if other.early]
    if not others:
        return trend.growth >= _BEYOND_ANY_MACHINE
    typical = max(1.0, median(other.growth for other in others))
    by_weight = sum(other.late for other in others) / sum(other.early for other in others)
    return trend.growth >= min(_MIN_GROWTH * max(typical, by_weight), _BEYOND_ANY_MACHINE * typical)


def _causes(run: Run, buckets: set[str]) -> Iterator[tuple[str, str]]:
    """Yield the name and description of each thing that was seen to grow, and can slow one of these buckets."""
    if "optimizer" in buckets and (grown := _grew(run, "subnormal", factor=2, by=0.01)):
        yield "subnormals", f"{grown[1]:.0%} of the optimizer's state is now subnormal, which a CPU handles slowly."
    if "backward" in buckets and (grown := _grew(run, "graph_nodes", factor=2, by=20)):
        yield "graph_growth", f"The autograd graph grew from {grown[0]:,.0f} to {grown[1]:,.0f} nodes."
    if buckets & {"forward", "backward"} and (grown := _grew(run, "hooks", factor=2, by=10)):
        yield "hook_growth", f"The model's hooks went from {grown[0]:,.0f} to {grown[1]:,.0f}."
    if leak := next(iter(run.leaks.values()), None):
        holder = f" in `{leak.evidence['holder']}`" if leak.evidence["holder"] else ""
        yield "memory_growth", f"Memory leaks meanwhile{holder}: see memory-leak."
        return
    for place in ("device", "host"):  # earlier releases kept memory among these samples
        if grown := _grew(run, f"{place}_memory_mb", factor=1.2, by=100):
            yield "memory_growth", f"The {place} memory in use grew from {grown[0]:,.0f} to {grown[1]:,.0f} MB."
            return


def _grew(run: Run, quantity: str, factor: float, by: float) -> tuple[float, float] | None:
    """Return a sampled quantity's first and last value, if it grew both by that factor and by that amount."""
    values = [sample[quantity] for sample in run.facts.get("vitals", []) if quantity in sample]
    if values and values[-1] >= max(factor * values[0], values[0] + by):
        return values[0], values[-1]
    return None
