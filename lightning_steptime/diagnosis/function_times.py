"""Names the few functions that explain most of a run's time, for the report and for the findings' messages.

Call stacks are recorded in only a few traced steps, so their times are first scaled up to the whole run. That gives a
call tree for each bucket, which is a phase such as `data` or `forward`. The top of a tree says nothing new, and its
leaves are too small to act on. So the search descends while a function's callees explain its time, and names the
function at which it stops. Take this tree of `data`, in which each time includes the callees':

    Photos.__getitem__     10 s    passed over, since its callees take 9 of its 10 s
        load_image          6 s    named, since the user's own function says more than the library call in it
            Image.open      5 s
        Compose.__call__    3 s    passed over, since it only runs other transforms
            Blur.forward    3 s    named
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
"""Seconds by call stack. A stack is a tuple of calls, the outermost first."""

# Which functions the report lists.
_LEAST_SHARE_OF_RUN = 0.02  # less is within the error of a few traced steps
_MOST_FUNCTIONS = 12

# Which of those a finding's message names.
_NAMED_SHARE = 0.15  # a function with less of its bucket does not explain a finding
_NAMED_FUNCTIONS = 2

# When the search passes over a function. These two are shares of the bucket's time.
_MOST_OF_BUCKET = 0.6  # naming a function with more says little more than naming the bucket
_WHOLE_MODEL_SHARE = 0.75  # a function with this much, mostly spent in modules, is taken for the whole model
# These four are shares of the function's own time, with its callees.
_LEAST_SHARE_OF_CALLER = 0.05  # a smaller callee is not counted
_LEAST_SHARE_IN_MODULES = 0.2  # a function with this much in modules puts layers together, as a `forward` does
_EXPLAINING_SHARE_OF_ALL_CALLEES = 0.6
_EXPLAINING_SHARE_OF_ONE_CALLEE = 0.75


def costliest_functions(digest: Digest, lines: LineTimes) -> list[dict[str, Any]]:
    """Return the report's ``functions``, the costliest first. A function's backward counts with its `forward`.

    ``digest`` is the summary of one rank's measurements. ``lines`` is used only for the seconds that were measured.
    """
    by_bucket: dict[str, _Times] = defaultdict(lambda: defaultdict(float))
    for part, times in _by_part(digest, lines).items():
        for stack, seconds in times.items():
            by_bucket["forward" if part == "backward" else bucket_of(part)][stack] += seconds
    least_seconds = _LEAST_SHARE_OF_RUN * sum(digest.totals.get(name, 0) for name in BUCKETS) / MICROSECONDS
    model = digest.facts.get("settings", {}).get("module", "")  # the name of the model's class
    rows = []
    for bucket, times in sorted(by_bucket.items()):
        # A function may be reached through several callers. It is listed once, with its time under all of them.
        for call in dict.fromkeys(_Tree(times, bucket, model).calls_worth_naming(())):
            seconds = sum(each for stack, each in times.items() if call in stack)
            if seconds >= least_seconds > 0:
                rows.append({"function": call.name, "location": call.location, "bucket": bucket, "seconds": seconds})
    return sorted(rows, key=lambda row: -row["seconds"])[:_MOST_FUNCTIONS]  # type: ignore[operator]


def with_functions(finding: Finding, functions: list[dict[str, Any]], bucket: str, whole: float) -> Finding:
    """Add to a finding's message the functions that take most of a bucket, which lasted ``whole`` seconds.

    A finding that already names a source line is left as it is.
    """
    named = [row for row in functions if row["bucket"] == bucket and row["seconds"] >= _NAMED_SHARE * whole]
    if finding.lines or not named:
        return finding
    listed = " and ".join(map(name_function, named[:_NAMED_FUNCTIONS]))
    return replace(finding, message=f"{finding.message} The costliest part is {listed}.")


class _Tree:
    """The call tree of one bucket, which picks the functions that are worth naming.

    A node of the tree is a stack, which stands for its last call. The root is the empty stack.
    ``times`` has each stack's seconds without those of its callees, and ``_inclusive`` has them with.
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
        """Yield the functions that ``caller`` calls. One that is passed over gives way to its own callees in turn."""
        for stack in self._callees(caller):
            if self._is_whole_model(stack) or self._is_explained_by_calls(stack):
                yield from self.calls_worth_naming(stack)
            else:
                yield stack[-1]

    def _callees(self, caller: Stack) -> list[Stack]:
        return [stack for stack in self._inclusive if stack and stack[:-1] == caller]

    def _is_whole_model(self, stack: Stack) -> bool:
        """Tell whether a stack ends in a hook like ``training_step`` or in the whole model, which are too general.

        The model is known by its class's name, or else by its time, as when a LightningModule holds the real network.
        """
        call = stack[-1]
        if call.method in STEP_HOOKS.values() or call.name == f"{self._model}.forward":
            return True
        seconds = self._inclusive[stack]
        is_most = seconds >= _WHOLE_MODEL_SHARE * self._bucket_seconds()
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
        seconds = self._inclusive[stack]
        callee_seconds = [self._inclusive[each] for each in self._more_telling_callees(stack)]
        notable = [each for each in callee_seconds if each >= _LEAST_SHARE_OF_CALLER * seconds]
        runs_modules = self._in_modules(stack) >= _LEAST_SHARE_IN_MODULES * seconds
        if stack[-1].is_composing or runs_modules or seconds >= _MOST_OF_BUCKET * self._bucket_seconds():
            return sum(notable) >= _EXPLAINING_SHARE_OF_ALL_CALLEES * seconds
        return max(notable, default=0) >= _EXPLAINING_SHARE_OF_ONE_CALLEE * seconds

    def _more_telling_callees(self, stack: Stack) -> list[Stack]:
        """Return the callees whose names could tell the user more than the function's own.

        A call ``is_composing`` if it is a method like ``forward``, ``__call__`` or ``__getitem__``, which usually just
        passes its input on to layers or transforms. A call ``is_users`` if it is not in a library.
        """
        call = stack[-1]
        callees = self._callees(stack)
        if not call.is_composing:  # a plain function says more than the library calls in it
            return [each for each in callees if each[-1].is_users]
        if call.method == "forward":  # a layer's name says more than the torch function that does its work
            return [each for each in callees if each[-1].is_users or each[-1].is_composing]
        return callees


def _by_part(digest: Digest, lines: LineTimes) -> dict[str, _Times]:
    """Return the stacks of each part of the run, with their seconds in the whole run, not counting their callees'.

    A part is a bucket ("data"), a hook ("hook/MyCallback.on_train_batch_end"), or a bucket within validation
    ("validation/data"). ``lines.seconds(part)`` is the part's time as measured over the whole run.
    """
    parts = _from_traced_steps(digest, lines)
    # Only some batches of some validations are traced, so their stacks just divide up the measured time.
    # As in ``LineTimes``, those traces are not used if the run was timed by GPU events.
    is_timed_on_gpu = digest.facts.get("clock") == "events"
    if not is_timed_on_gpu:
        for part, times in _parsed(under(STACK, digest.totals)).items():
            if part.startswith(VALIDATION):
                parts[part] = _scaled(times, lines.seconds(part))
    # With loader workers, the training thread only waits for data. So the workers' stacks replace its own, and the
    # wait is divided among them.
    for part, times in _parsed(digest.facts.get("worker_stacks", {})).items():
        parts[part] = _scaled(times, lines.seconds(part))
    return parts


def _from_traced_steps(digest: Digest, lines: LineTimes) -> dict[str, _Times]:
    """Return the stacks of each part of a training step, scaled up from the traced steps to all steps."""
    traced: dict[str, list[tuple[int, _Times]]] = defaultdict(list)
    for step, columns in digest.traced_stacks:
        for part, times in _parsed(columns).items():
            if bucket_of(part) in STEP_BUCKETS:
                traced[part].append((step, times))
    parts = {}
    for part, steps in traced.items():  # an estimate must not exceed the part's measured seconds
        times = _over_all_steps(steps, digest.steps)
        parts[part] = _scaled(times, min(lines.seconds(part), sum(times.values())))
    return parts


def _over_all_steps(traced: list[tuple[int, _Times]], steps: int) -> _Times:
    """Estimate the stacks' seconds in a run of ``steps`` steps, from (step number, times) of the traced ones.

    A traced step stands for the steps that are nearest to it: of 100 steps, traced steps 10 and 50 count 30 and 70
    times. One that took far longer than its traced neighbours was a stall, and is left out.
    """
    usual = [traced[row] for row in rows_without_stalls([sum(times.values()) for _, times in traced])]
    total: _Times = defaultdict(float)
    for (_, times), count in zip(usual, steps_around([step for step, _ in usual], steps), strict=True):
        for stack, seconds in times.items():
            total[stack] += count * seconds
    return total


def _parsed(columns: Mapping[str, float]) -> dict[str, _Times]:
    """Turn stored microseconds into seconds by part and stack.

    A key is a part and its calls with tabs between them, as in "data<tab>user data.py:12 Photos.__getitem__".
    """
    parts: dict[str, _Times] = defaultdict(dict)
    for key, microseconds in sorted(columns.items()):
        part, stack = parse_stack(key)
        parts[part][stack] = microseconds / MICROSECONDS
    return parts


def _scaled(times: _Times, to: float) -> _Times:
    """Return the times in the same proportions, but adding up to ``to``."""
    total = sum(times.values())
    return {stack: seconds * to / total for stack, seconds in times.items()} if total else {}
