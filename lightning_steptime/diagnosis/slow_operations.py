"""Finds tensor work that has a known cheaper form: loops of tiny operations, and dense embedding gradients.

Both are seen in a few steps that were traced line by line. A place is one of the user's source lines, as "path:line
function", and a line's `call` is the library function that it calls. A bucket is a phase such as `forward`.

``run.unclaimed_seconds`` is each phase's time in the whole run that no earlier rule has blamed on a cause.
A result's ``claims`` are subtracted from it for the later rules, so that no time is reported twice.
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
_EXTRA_RUNS = 2  # a line still counts as run once for each sample if it ran up to this many times more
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
    at_least = "at least " if "cut_short" in run.facts.get("unseen", ()) else ""
    for loop in find_loops(run):
        unclaimed = {bucket: min(seconds, run.unclaimed_seconds[bucket]) for bucket, seconds in loop.seconds.items()}
        seconds = sum(unclaimed.values())
        if seconds < sum(loop.seconds.values()) / 2:
            continue  # an earlier rule has claimed most of it, as drift does for a loop over hooks that pile up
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
    by_function = defaultdict(list)
    for place in run.facts.get("looped_lines", {}):
        location, _, function = place.rpartition(" ")
        path = location.rpartition(":")[0]
        outer_function = function.partition(".<")[0]  # without ".<locals>" and what is nested there
        by_function[path, outer_function].append(place)
    loops = []
    for places in by_function.values():
        forward, backward = (_times_at(run, bucket, places) for bucket in COMPUTE_BUCKETS)
        operations = sum(_batchable_operations(run, place, forward) for place in places)
        seconds = {"forward": sum(forward.values()), "backward": sum(backward.values())}
        total = sum(seconds.values())
        are_many = operations >= _MANY_OPERATIONS
        are_small = seconds["forward"] <= _SMALL_OPERATION_S * operations * run.steps
        is_costly = total >= _LOOP_SHARE * run.training and run.is_notable(total)
        lines = entries(forward, run.lines.seconds("forward")) or entries(backward, run.lines.seconds("backward"))
        if are_many and are_small and is_costly and lines:
            loops.append(Loop(places, lines, operations, seconds))
    return loops


def _times_at(run: Run, bucket: str, places: list[str]) -> Times:
    """Return the seconds at these places, without the ``AND_AFTER`` times, which include a function's later lines."""
    return {
        line: each for line, each in run.lines.of(bucket).items() if line.place in places and line.call != AND_AFTER
    }


def _batchable_operations(run: Run, place: str, forward: Times) -> int:
    """Estimate how many tensor operations a looping line makes in a step, or return 0 if they cannot be batched.

    A loop that calls a module usually goes over layers or time steps, where each round needs the result of the one
    before. It counts only if it runs once for each sample, since the module could then be given the whole batch.
    """
    counts = run.facts["looped_lines"][place]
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
    for place, (rows, used) in run.facts.get("dense_gradients", {}).items():
        at_place = _times_at(run, "backward", [place])
        times = {line: each for line, each in at_place.items() if line.call == "EmbeddingBackward0"}
        seconds = sum(times.values())
        lines = entries(times, run.lines.seconds("backward"))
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
