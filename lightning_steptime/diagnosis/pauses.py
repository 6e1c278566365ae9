"""Steps that are far slower than the rest, with a known cause or without."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from lightning_steptime.diagnosis.accounting import Run
from lightning_steptime.diagnosis.line_times import entries, with_lines
from lightning_steptime.findings import Finding
from lightning_steptime.formatting import counted, duration
from lightning_steptime.record.buckets import OWN_TRACING
from lightning_steptime.record.core_waits import waited_in
from lightning_steptime.record.digest import Floats

_MIN_RECOMPILES = 3  # a second shape, the first validation and a short last batch are no habit
_STALL_FACTOR = 5
_MIN_STALL_S = 0.1
_LONGEST_TRACE_S = 1.0  # no trace has a larger budget
_TRACING_ERROR = 3  # on a busy machine, tracing takes up to so many times its estimate
_STALLING = ("data", "transfer", "forward", "backward", "optimizer", "other")  # the others have rules of their own


def collector(run: Run) -> Iterator[Finding]:
    """Find long pauses for Python's garbage collector."""
    seconds = run.after_warm_up("gc")
    count = run.digest.rows_with["gc"]
    if severity := run.severity(seconds):
        finding = Finding(
            "gc-pauses",
            severity,
            f"Python's garbage collector stopped {counted(count, 'step')}, for {duration(seconds / count)} on "
            f"average: {run.share(seconds)}. A full collection visits every live object.",
            "Call gc.freeze() before the fit, once the model and data are loaded. Make fewer Python objects in each "
            "step, and do not call gc.collect() there.",
            {"count": count},
            seconds,
        )

        yield with_lines(finding, entries(run.lines.collections, run.seconds("gc")), "that time")


def recompiles(run: Run) -> Iterator[Finding]:
    fix = (
        "Run with TORCH_LOGS=recompiles to see what changes. If it is a shape, pad to a few fixed sizes or "
        "compile with dynamic=True."
    )
    return _repeated_compiling(run, "compile", "compiled again", fix, {})


def graph_recordings(run: Run) -> Iterator[Finding]:
    fix = (
        "Each new input shape needs its own graph, even with dynamic=True. Pad to a few fixed sizes, or compile "
        'without CUDA graphs: the default mode, or "max-autotune-no-cudagraphs".'
    )
    return _repeated_compiling(run, "graph_recording", "recorded a new CUDA graph", fix, {"cuda_graphs": True})


def _repeated_compiling(run: Run, column: str, did: str, fix: str, evidence: dict[str, bool]) -> Iterator[Finding]:
    """Find one kind of torch.compile's work, the one in ``column``, that goes on after the first step."""
    seconds = run.after_warm_up(column)
    count = run.digest.rows_with[column]
    if count >= _MIN_RECOMPILES and run.is_costly(seconds):
        message = (
            f"torch.compile {did} in {count:,} steps after the first, for {duration(seconds / count)} on "
            f"average: {run.share(seconds)}."
        )
        yield Finding("recompiles", "warning", message, fix, {"count": count, **evidence}, seconds)


def stall(run: Run) -> Iterator[Finding | None]:
    """Find single steps that took far longer than usual, for no reason that an earlier rule knows."""
    usual = run.sample.seconds
    slowest = run.slowest.seconds
    if len(run.sample.numbers) < 2 or run.has_several_loaders:
        return
    longest = {bucket: slowest[bucket].max(initial=0) for bucket in _STALLING}
    if max(longest.values()) < _MIN_STALL_S / 2:  # below any limit, and far cheaper to tell
        return
    lengths = np.sum(list(usual.values()), axis=0)
    typical, high = np.percentile(lengths, (50, 80)).tolist()
    limit = max(_STALL_FACTOR * typical, 3 * high, _MIN_STALL_S) - typical
    tracing = _tracing_in_slowest(run)
    excess = {}
    costs = {}
    count = 0
    for bucket in _STALLING:
        if longest[bucket] <= limit:
            continue
        yield None
        median = np.median(usual[bucket])
        excess[bucket] = slowest[bucket] - median
        excess[bucket][excess[bucket] - tracing <= limit] = 0
        stalls, seconds = _count_stalls(run, excess[bucket], usual[bucket] - median, limit)
        # More waits for data than this are a loader that cannot keep up; rare updates are accumulation by hand.
        few = max(3, min(10, run.steps // 50)) if bucket == "data" else run.steps
        if 0 < stalls <= few and (bucket != "optimizer" or median):
            costs[bucket] = min(seconds, run.unexplained[bucket])
            count += round(stalls)
    seconds = sum(costs.values())
    if not (severity := run.severity(seconds)):
        return
    bucket = max(costs, key=costs.__getitem__)
    is_slow = np.any([excess[name] > limit for name in costs], axis=0)
    steps = run.slowest.numbers[is_slow].astype(int).tolist()
    if _had_no_core(run, steps, seconds):
        return
    for name, cost in costs.items():
        run.explain(name, cost)
    listed = ", ".join(map(str, steps[:5]))
    if count > 5:
        listed += f" and {count - 5:,} more"
    message = (
        f"{'Steps' if len(steps) > 1 else 'Step'} {listed} took up to {duration(excess[bucket].max() + typical)}, "
        f"where {duration(typical)} is usual. The time went to `{bucket}`: {run.share(seconds)}."
    )
    fix = "Look at what those steps share: an unusual batch, periodic work in your code, the storage or other jobs."
    causes = []
    are_new_shapes = np.mean(run.slowest.new_shape[is_slow] > 0) >= 0.9
    are_new_shapes_rare = run.digest.totals.get("new_shape", 0) <= 2 * count + 1
    if bucket != "data" and count > 1 and are_new_shapes and are_new_shapes_rare:
        causes = ["new_shapes"]
        message += " Those are the steps whose input had a shape not seen before."
        fix = "Pad to a few fixed sizes. If torch.backends.cudnn.benchmark is on, switch it off: it tunes each shape."
    finding = Finding("stall", severity, message, fix, {"bucket": bucket, "steps": steps, "causes": causes}, seconds)
    yield with_lines(finding, run.lines.longest_waits(bucket), "the long waits")


def _tracing_in_slowest(run: Run) -> Floats:
    """Return the most seconds that tracing may have left in each of the slowest steps, as its cost is an estimate."""
    kept = run.all_slowest.columns
    traced = kept["step"][np.isin(kept["index"] + 1, [count for count, _ in run.digest.traced_steps])]
    most = min(_LONGEST_TRACE_S, _TRACING_ERROR * run.seconds(OWN_TRACING))
    return np.where(np.isin(run.slowest.numbers, traced), most, 0.0)


def _had_no_core(run: Run, steps: list[int], seconds: float) -> bool:
    """Tell whether the thread waited for a core around these steps for most of that time, and more than elsewhere."""
    counts = [step - run.digest.last_step + run.steps for step in steps]
    samples = run.facts.get("core_waits", [])
    around = [(a, b) for a, b in pairwise(samples) if any(a["steps"] < count <= b["steps"] for count in counts)]
    waited = sum(b["waited"] - a["waited"] for a, b in around)
    steps_around = sum(b["steps"] - a["steps"] for a, b in around)
    elsewhere = (waited_in(run.facts) - waited) / max(1, run.steps - steps_around)
    return waited - elsewhere * steps_around >= 0.6 * seconds


def _count_stalls(run: Run, slowest: Floats, sampled: Floats, limit: float) -> tuple[float, float]:
    """Return a bucket's number of stalls and their seconds, from its excess in the slowest and the sampled steps."""
    stalls = slowest[slowest > limit]
    if len(stalls) > len(slowest) * 0.9:  # there are more than the digest keeps: estimate from the sample
        weight = run.steps / len(sampled)
        in_sample = sampled[sampled > limit]
        if in_sample.sum() * weight > stalls.sum():
            return len(in_sample) * weight, float(in_sample.sum()) * weight
    return len(stalls), float(stalls.sum())
