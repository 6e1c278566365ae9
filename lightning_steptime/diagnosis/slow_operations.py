"""Finds tensor work that has a known cheaper form. There are two rules, each of which turns a run into findings.

``many_small_operations`` finds Python loops such as ``for x in batch: total += (x * w).sum()``. A tiny operation costs
mostly the overhead of its call, so one operation on the whole batch would be far quicker.

``dense_gradient`` finds a large embedding whose backward fills a gradient for all its rows, although a step uses few.

Both rest on a few steps that were traced line by line. Those give the counts in ``run.facts``, and ``run.lines``, which
estimates each source line's seconds in the whole run. A line is named by its place, as in "model.py:42 Net.forward".
"""

from collections import defaultdict
from typing import NamedTuple

from lightning_steptime.diagnosis.accounting import Result, Run
from lightning_steptime.diagnosis.advice import dense_gradient_fix
from lightning_steptime.diagnosis.line_times import Entries, Times, entries
from lightning_steptime.findings import Finding
from lightning_steptime.formatting import duration, name_line
from lightning_steptime.record.buckets import COMPUTE_BUCKETS
from lightning_steptime.record.lines import AND_AFTER

_LOOP_SHARE = 0.1  # of the run; rewriting a loop is real work, and not worth it for less
_MANY_OPERATIONS = 48  # in a step; fewer may be a loop over a few heads or scales
_SMALL_OPERATION_S = 100e-6  # a longer operation is mostly arithmetic, which batching would not shorten
# A line still counts as run once for each sample if it ran up to this many times more. A line that has the `for` in it
# runs again to find that the loop is over.
_EXTRA_RUNS = 2
_FEW_ROWS = 0.05  # of an embedding; with more in use, a sparse gradient is no cheaper


class Loop(NamedTuple):
    """A Python loop of tiny tensor operations in one function."""

    places: list[str]
    lines: Entries  # the costliest of those places, in the form that a report has
    operations: int  # in one step
    seconds: dict[str, float]  # in the whole run, for `forward` and `backward`


def many_small_operations(run: Run) -> list[Result]:
    """Report each Python loop over samples or elements whose tensor operations are tiny."""
    results = []
    # If no step could be traced to its end, the count lacks the operations after the point where tracing stopped.
    at_least = "at least " if "cut_short" in run.facts.get("unseen", ()) else ""
    for loop in find_loops(run):
        # No time may be reported twice. So each rule claims the seconds that it explains, by bucket (a phase such as
        # `forward`), and later rules get only what is left in `run.unclaimed_seconds`.
        unclaimed = {bucket: min(seconds, run.unclaimed_seconds[bucket]) for bucket, seconds in loop.seconds.items()}
        seconds = sum(unclaimed.values())
        if seconds < sum(loop.seconds.values()) / 2:
            # An earlier rule has explained most of this time. For example, a loop over a list that grows in each step
            # has been reported as the cause of steps that get slower and slower.
            continue
        message = (
            f"A Python loop at {name_line(loop.lines[0])} makes {at_least}{loop.operations:,} small tensor operations "
            f"a step. They take {run.per_step(loop.seconds['forward'])} a step, and their backward "
            f"{run.per_step(loop.seconds['backward'])}: {run.share(seconds)}."
        )
        fix = "Do the operations on the whole batch at once, with broadcasting, a mask or torch.vmap."
        evidence = {"lines": loop.lines, "causes": ["many_small_operations"], "operations": loop.operations}
        finding = Finding("slow-op", run.severity(seconds) or "note", message, fix, evidence, seconds)
        results.append(Result(finding, claims=unclaimed))
    return results


def find_loops(run: Run) -> list[Loop]:
    """Return the costly loops of many small operations. All looping lines of one function count as one loop."""
    loops = []
    for places in _looping_places_by_function(run):
        # A line's time in `backward` is that of the autograd nodes which the line made.
        forward, backward = (_times_at(run, bucket, places) for bucket in COMPUTE_BUCKETS)
        operations_per_step = sum(_batchable_operations(run, place, forward) for place in places)
        seconds = {"forward": sum(forward.values()), "backward": sum(backward.values())}
        total_seconds = sum(seconds.values())
        are_many = operations_per_step >= _MANY_OPERATIONS
        are_small = seconds["forward"] <= _SMALL_OPERATION_S * operations_per_step * run.steps
        is_costly = total_seconds >= _LOOP_SHARE * run.training and run.is_notable(total_seconds)
        # `entries` lists the costliest lines with their shares of a phase, and drops those with a tiny share. If that
        # leaves none in `forward`, the loop is named by its lines in `backward`.
        lines = entries(forward, run.lines.seconds("forward")) or entries(backward, run.lines.seconds("backward"))
        if are_many and are_small and is_costly and lines:
            loops.append(Loop(places, lines, operations_per_step, seconds))
    return loops


def _looping_places_by_function(run: Run) -> list[list[str]]:
    """Group the lines that ran many times for one batch by their function, with nested functions in the outer one.

    So "model.py:42 Net.forward" and "model.py:43 Net.forward.<locals>.<listcomp>" are in the same group.
    """
    by_function = defaultdict(list)
    for place in run.facts.get("looped_lines", {}):
        location, _, function = place.rpartition(" ")
        path = location.rpartition(":")[0]
        outer_function = function.partition(".<")[0]
        by_function[path, outer_function].append(place)
    return list(by_function.values())


def _times_at(run: Run, bucket: str, places: list[str]) -> Times:
    """Return the whole run's seconds at these places in one phase.

    Each key has a ``place``, and as ``call`` the library function or autograd node in which the time was spent.
    The ``call`` ``AND_AFTER`` marks a time that covers the rest of the function too. Such a time is left out, since it
    may belong to other lines.
    """
    times = run.lines.of(bucket)
    return {line: seconds for line, seconds in times.items() if line.place in places and line.call != AND_AFTER}


def _batchable_operations(run: Run, place: str, forward: Times) -> int:
    """Estimate how many tensor operations a looping line makes in a step, or return 0 if they cannot be batched.

    A loop that calls a module usually goes over layers or time steps, where each round needs the result of the one
    before. It counts only if it runs once for each sample, since the module could then be given the whole batch.
    """
    counts = run.facts["looped_lines"][place]  # in one traced step
    runs_per_step = counts["runs"]
    calls = {line.call for line in forward if line.place == place}
    samples_per_step = round(run.digest.in_steps.get("samples", 0) / run.steps)
    calls_a_module = any(call.endswith("Module.__call__") for call in calls)
    runs_once_per_sample = samples_per_step <= runs_per_step <= samples_per_step + _EXTRA_RUNS
    if calls_a_module and not runs_once_per_sample:
        return 0
    # Operations are not counted directly, so take the larger of two lower bounds. Autograd makes a node for each one
    # that needs a gradient, and a line that calls torch makes at least one each time it runs.
    autograd_nodes = counts["nodes"]
    torch_calls = runs_per_step if any(call.startswith("torch") for call in calls) else 0
    return max(autograd_nodes, torch_calls)


def dense_gradient(run: Run) -> list[Result]:
    """Find a large embedding table of which a step uses few rows, while backward fills a gradient for all of them."""
    results = []
    # By the line of each such lookup, the tracer has recorded the table's rows and how many of them one step used.
    for place, (rows, used) in run.facts.get("dense_gradients", {}).items():
        at_place = _times_at(run, "backward", [place])
        # Only the embedding's own autograd node counts, since the same line may do other work too.
        times = {line: each for line, each in at_place.items() if line.call == "EmbeddingBackward0"}
        seconds = sum(times.values())
        lines = entries(times, run.lines.seconds("backward"))
        # `severity` is None for a cost that is too small to mention.
        if used <= _FEW_ROWS * rows and lines and (severity := run.severity(seconds)):
            message = (
                f"{name_line(lines[0])} looks up {used:,} of an embedding's {rows:,} rows, and its backward fills a "
                f"gradient for all of them: {duration(seconds / run.steps)} a step, {run.share(seconds)}. The "
                "optimizer then updates them all."
            )
            evidence = {"lines": lines, "causes": ["dense_gradient"], "rows": rows, "rows_used": used}
            finding = Finding("slow-op", severity, message, dense_gradient_fix(run.settings), evidence, seconds)
            results.append(Result(finding, claims={"backward": seconds}))
    return results
