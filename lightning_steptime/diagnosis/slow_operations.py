"""Tensor work that has a known cheaper form."""

from collections import defaultdict
from collections.abc import Iterator

from lightning_steptime.diagnosis.accounting import Run
from lightning_steptime.diagnosis.line_times import Times, entries
from lightning_steptime.findings import Finding
from lightning_steptime.formatting import duration, name_line
from lightning_steptime.record.buckets import COMPUTE_BUCKETS
from lightning_steptime.record.untraced import AND_AFTER

_LOOP_SHARE = 0.1
_MANY_OPERATIONS = 48
_SMALL_OPERATION_S = 100e-6
_FEW_ROWS = 0.05
_COMPUTE_BOUND = 0.5


def many_small_operations(run: Run) -> Iterator[Finding]:
    """Find a Python loop over the samples or elements whose tensor operations are tiny."""
    by_function = defaultdict(list)
    for place in run.facts.get("looped_lines", {}):
        location, _, function = place.rpartition(" ")
        by_function[location.rpartition(":")[0], function.partition(".<")[0]].append(place)
    for places in by_function.values():
        forward, backward = (
            {line: each for line, each in run.lines.of(name).items() if line.place in places and line.call != AND_AFTER}
            for name in COMPUTE_BUCKETS
        )
        operations = sum(_operations(run, place, forward) for place in places)
        in_forward = sum(forward.values())
        in_backward = sum(backward.values())
        seconds = in_forward + in_backward
        is_small = in_forward <= _SMALL_OPERATION_S * operations * run.steps
        if (
            operations < _MANY_OPERATIONS
            or not is_small
            or seconds < _LOOP_SHARE * run.training
            or not run.is_notable(seconds)
        ):
            continue
        if not (
            lines := entries(forward, run.lines.seconds("forward")) or entries(backward, run.lines.seconds("backward"))
        ):
            continue
        run.explain("forward", in_forward)
        run.explain("backward", in_backward)
        run.looped_places.update(places)
        at_least = "at least " if "cut_short" in run.facts.get("unseen", ()) else ""
        message = (
            f"A Python loop at {name_line(lines[0])} makes {at_least}{operations:,} small tensor operations a step. "
            f"They take {run.per_step(in_forward)} a step, and their backward {run.per_step(in_backward)}: "
            f"{run.share(seconds)}."
        )
        fix = "Do the operations on the whole batch at once, with broadcasting, a mask or torch.vmap."
        evidence = {"lines": lines, "causes": ["many_small_operations"], "operations": operations}
        yield Finding("slow-op", "note", message, fix, evidence, seconds)


def _operations(run: Run, place: str, forward: Times) -> int:
    """Return a line's operations in a step. A loop over layers or time steps has no batched form, so it has none."""
    counts = run.facts["looped_lines"][place]
    calls = {line.call for line in forward if line.place == place}
    samples = round(run.digest.in_steps.get("samples", 0) / run.steps)
    if any(call.endswith("Module.__call__") for call in calls) and not samples <= counts["runs"] <= samples + 2:
        return 0
    return max(counts["nodes"], counts["runs"] if any(call.startswith("torch") for call in calls) else 0)


def dense_gradient(run: Run) -> Iterator[Finding]:
    """Find a large embedding table of which a step uses few rows."""
    for place, (rows, used) in run.facts.get("dense_gradients", {}).items():
        times = {
            line: each
            for line, each in run.lines.of("backward").items()
            if line.place == place and line.call == "EmbeddingBackward0"
        }
        seconds = sum(times.values())
        if (
            used <= _FEW_ROWS * rows
            and run.is_notable(seconds)
            and (lines := entries(times, run.lines.seconds("backward")))
        ):
            message = (
                f"{name_line(lines[0])} looks up {used:,} of an embedding's {rows:,} rows, and its backward fills a "
                f"gradient for all of them: {duration(seconds / run.steps)} a step, {run.share(seconds)}. The "
                "optimizer then updates them all."
            )
            fix = "Pass sparse=True to the Embedding, and update its weight with SparseAdam, Adagrad or plain SGD."
            evidence = {"lines": lines, "causes": ["dense_gradient"], "rows": rows, "rows_used": used}
            yield Finding("slow-op", "note", message, fix, evidence, seconds)


def emulated_precision(run: Run) -> Iterator[Finding]:
    """Find 16-bit numbers on a processor that has no instructions for them."""
    seconds = sum(map(run.seconds, COMPUTE_BUCKETS))
    is_emulated = run.settings.get("emulates_half_precision") and run.settings.get("device") == "cpu"
    if is_emulated and run.is_notable(seconds) and seconds >= _COMPUTE_BOUND * run.training:
        message = (
            f"The precision is {run.settings['precision']}, and this processor has no instructions for it. The "
            f"model's compute takes {run.share(seconds)}."
        )
        evidence = {"lines": run.lines.costliest("forward")[:1], "causes": ["emulated_precision"]}
        yield Finding("slow-op", "note", message, 'Use precision="32-true" on this processor.', evidence)
