"""Estimates each function's seconds in the whole run, with all that it calls, and picks those that explain most.

The times come from the call stacks of a few traced steps. A bucket is a phase such as `data` or `forward`, and a part
is a bucket, a hook, or a bucket within validation. The digest is a bounded summary of a rank's measurements.
A call "is composing" if it only passes its input on to other parts, as `forward`, `__call__` and `__getitem__` do.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from lightning_steptime.diagnosis.line_times import LineTimes, bucket_of, rows_without_stalls, steps_around
from lightning_steptime.findings import Finding
from lightning_steptime.formatting import name_function
from lightning_steptime.record.buckets import BUCKETS, MICROSECONDS, STACK, STEP_BUCKETS, STEP_HOOKS, VALIDATION, under
from lightning_steptime.record.digest import Digest
from lightning_steptime.record.stacks import Call, Stack, parse_stack

_Times = dict[Stack, float]

_LEAST_SHARE_OF_RUN = 0.02  # less is within the error of a few traced steps
_MOST_FUNCTIONS = 12
# These decide whether a function is shown or its callees are: see ``_is_explained_by_calls``.
_MOST_OF_BUCKET = 0.6  # naming a function with more of its bucket says little more than naming the bucket
_EXPLAINED_BY_CALLS = 0.6  # share of a function's time in all its callees
_LEAST_SHARE_OF_CALLER = 0.05  # a smaller callee is not counted
_LEAST_SHARE_IN_MODULES = 0.2  # a function with this much in modules puts parts together, as a `forward` does
_ONLY_A_WRAPPER = 0.75  # share of a function's time in a single callee
_WHOLE_MODEL = 0.75  # a function with this share of forward and backward, mostly in modules, is the whole model
_NAMED_SHARE = 0.15  # a function with less of its bucket does not explain a finding
_NAMED_FUNCTIONS = 2


def costliest_functions(digest: Digest, lines: LineTimes) -> list[dict[str, Any]]:
    """Return the report's ``functions``, the costliest first. A function's backward counts with its `forward`."""
    by_bucket: dict[str, _Times] = defaultdict(lambda: defaultdict(float))
    for part, times in _by_part(digest, lines).items():
        for stack, seconds in times.items():
            by_bucket["forward" if part == "backward" else bucket_of(part)][stack] += seconds
    least = _LEAST_SHARE_OF_RUN * sum(digest.totals.get(name, 0) for name in BUCKETS) / MICROSECONDS
    model = digest.facts.get("settings", {}).get("module", "")
    rows = []
    for bucket, times in sorted(by_bucket.items()):
        for call in dict.fromkeys(_Tree(times, bucket, model).calls_worth_naming(())):
            seconds = sum(each for stack, each in times.items() if call in stack)
            if seconds >= least > 0:
                rows.append({"function": call.name, "location": call.location, "bucket": bucket, "seconds": seconds})
    return sorted(rows, key=lambda row: -row["seconds"])[:_MOST_FUNCTIONS]  # type: ignore[operator]


def with_functions(finding: Finding, functions: list[dict[str, Any]], bucket: str, whole: float) -> Finding:
    """Return the finding with the functions that take most of a bucket's ``whole`` seconds, unless it has a line."""
    named = [row for row in functions if row["bucket"] == bucket and row["seconds"] >= _NAMED_SHARE * whole]
    if finding.lines or not named:
        return finding
    listed = " and ".join(map(name_function, named[:_NAMED_FUNCTIONS]))
    return replace(finding, message=f"{finding.message} The costliest part is {listed}.")


class _Tree:
    """The call tree of one bucket, which picks the functions that are worth naming.

    A stack lists its calls from the outermost. ``times`` has each stack's seconds without those of its callees.
    """

    def __init__(self, times: _Times, bucket: str, model: str) -> None:
        self._times = times
        self._bucket = bucket
        self._model = model
        self._inclusive: _Times = defaultdict(float)
        for stack, seconds in sorted(times.items()):
            for depth in range(len(stack) + 1):
                self._inclusive[stack[:depth]] += seconds

    def calls_worth_naming(self, caller: Stack) -> Iterator[Call]:
        """Yield the functions that a stack calls, with each wrapper replaced by what it calls in turn."""
        for stack in self._callees(caller):
            if self._is_whole_model(stack) or self._is_explained_by_calls(stack):
                yield from self.calls_worth_naming(stack)
            else:
                yield stack[-1]

    def _callees(self, caller: Stack) -> list[Stack]:
        return [stack for stack in self._inclusive if stack and stack[:-1] == caller]

    def _is_whole_model(self, stack: Stack) -> bool:
        """Tell whether a stack ends in the step's hook or the whole model, which is too general to be worth naming."""
        call = stack[-1]
        if call.method in STEP_HOOKS.values() or call.name == f"{self._model}.forward":
            return True
        seconds = self._inclusive[stack]
        is_most = seconds >= _WHOLE_MODEL * self._bucket_seconds()
        return self._bucket in ("forward", "validation") and is_most and self._in_modules(stack) >= seconds / 2

    def _bucket_seconds(self) -> float:
        return self._inclusive[()]  # every stack begins with the empty one

    def _in_modules(self, stack: Stack) -> float:
        """Return the seconds that a function spends in the ``forward`` of modules that it calls."""
        return sum(
            seconds
            for other, seconds in self._times.items()
            if other[: len(stack)] == stack and any(each.method == "forward" for each in other[len(stack) :])
        )

    def _is_explained_by_calls(self, stack: Stack) -> bool:
        """Tell whether a function's callees take so much of its time that they should be shown instead.

        A function that only puts parts together, or that is most of its bucket, gives way if its callees together take
        most of its time. Any other function gives way only if it is a mere wrapper around one callee.
        """
        call = stack[-1]
        seconds = self._inclusive[stack]
        callees = self._callees(stack)
        if not call.is_composing:  # a plain function of the user's says more than the library calls in it
            callees = [each for each in callees if each[-1].is_users]
        elif call.method == "forward":  # a layer's name says more than the torch function that does its work
            callees = [each for each in callees if each[-1].is_users or each[-1].is_composing]
        parts = [self._inclusive[each] for each in callees if self._inclusive[each] >= _LEAST_SHARE_OF_CALLER * seconds]
        runs_modules = self._in_modules(stack) >= _LEAST_SHARE_IN_MODULES * seconds
        if call.is_composing or runs_modules or seconds >= _MOST_OF_BUCKET * self._bucket_seconds():
            return sum(parts) >= _EXPLAINED_BY_CALLS * seconds
        return max(parts, default=0) >= _ONLY_A_WRAPPER * seconds


def _by_part(digest: Digest, lines: LineTimes) -> dict[str, _Times]:
    """Return each part's stacks with their own seconds, which leave out their callees'."""
    traced: dict[str, list[tuple[int, _Times]]] = defaultdict(list)
    for step, columns in digest.traced_stacks:
        for part, times in _parsed(columns).items():
            if bucket_of(part) in STEP_BUCKETS:
                traced[part].append((step, times))
    parts = {}
    for part, steps in traced.items():  # an estimate must not exceed the part's measured seconds
        times = _over_all_steps(steps, digest.steps)
        parts[part] = _scaled(times, min(lines.seconds(part), sum(times.values())))
    is_timed_on_gpu = digest.facts.get("clock") == "events"
    if not is_timed_on_gpu:
        for part, times in _parsed(under(STACK, digest.totals)).items():
            if part.startswith(VALIDATION):
                parts[part] = _scaled(times, lines.seconds(part))
    for part, times in _parsed(digest.facts.get("worker_stacks", {})).items():  # a wait for data goes to these
        parts[part] = _scaled(times, lines.seconds(part))
    return parts


def _over_all_steps(traced: list[tuple[int, _Times]], steps: int) -> _Times:
    """Estimate the stacks' seconds in the run. Each traced step stands for those around it, unless it stalled."""
    usual = [traced[row] for row in rows_without_stalls([sum(times.values()) for _, times in traced])]
    total: _Times = defaultdict(float)
    for (_, times), count in zip(usual, steps_around([step for step, _ in usual], steps), strict=True):
        for stack, seconds in times.items():
            total[stack] += count * seconds
    return total


def _parsed(columns: Mapping[str, float]) -> dict[str, _Times]:
    parts: dict[str, _Times] = defaultdict(dict)
    for key, microseconds in sorted(columns.items()):
        part, stack = parse_stack(key)
        parts[part][stack] = microseconds / MICROSECONDS
    return parts


def _scaled(times: _Times, to: float) -> _Times:
    total = sum(times.values())
    return {stack: seconds * to / total for stack, seconds in times.items()} if total else {}
