"""Finds avoidable time inside the step and its set-up: slow lines, a slow optimizer, and too many threads.

A bucket is a phase that time is charged to, such as `forward`. A place is a source line, as "path:line function".
A line's `call` is the library function that it calls.

``run.unclaimed_seconds`` is each phase's time in the whole run that no earlier rule has blamed on a cause.
A result's ``claims`` are subtracted from it for the later rules, so that no time is reported twice.
"""

from typing import Any

from lightning_steptime.diagnosis.accounting import Result, Run
from lightning_steptime.diagnosis.advice import fusing_fix, optimizers_to_fuse
from lightning_steptime.diagnosis.line_times import entries
from lightning_steptime.diagnosis.slow_operations import find_loops
from lightning_steptime.findings import Finding
from lightning_steptime.formatting import counted, duration, name_line
from lightning_steptime.record.buckets import CAUGHT_UP, IDLE, MICROSECONDS, OWN_LOGGING

_WITH_LINES = ("forward", "backward", "optimizer", "transfer", "other", "validation")  # the rest have their own rules
_MAX_LINES = 2
_SAVED_BY_FUSING = 0.5  # share of the update's time; on a CPU, a half to three quarters was measured
_MIN_UPDATE_S = 0.001  # a shorter update is mostly Python, which fusing does not shorten
# Every run has some set-up. It is mentioned only if it is long, and one line has a fair part of it.
_SETUP_SHARE = 0.2
_SETUP_LINE_SHARE = 0.1
_MIN_SETUP_S = 1.0
_BUSY_THREADS = 0.2  # with less of the CPU time in other threads, the operations are too small to use them


def slow_lines(run: Run) -> list[Result]:
    """Find the user's costliest lines that are not tensor work."""
    looped = {place for loop in find_loops(run) for place in loop.places}
    found = [(seconds, bucket, line) for bucket in _WITH_LINES for seconds, line in _python_lines(run, bucket, looped)]
    results = []
    for seconds, bucket, line in sorted(found, key=lambda each: -each[0])[:_MAX_LINES]:
        message = (
            f"{name_line(line)} takes {run.per_step(seconds)} a step in `{bucket}`, {run.share(seconds)}. "
            "That is not tensor work."
        )
        evidence = {"bucket": bucket, "lines": [line]}
        severity = run.severity(seconds) or "note"
        finding = Finding("slow-line", severity, message, _fix_for(line.get("call", "")), evidence, seconds)
        results.append(Result(finding, claims={bucket: seconds}))
    return results


def _python_lines(run: Run, bucket: str, looped: set[str]) -> list[tuple[float, dict[str, Any]]]:
    """Return (seconds, line) for each costly line of a bucket that is not tensor work.

    The ``looped`` places are left to the rule for loops of small operations. It is not known at which lines the time
    lies that earlier rules have claimed, so a line must still be notable with all of that time subtracted.
    """
    times = {
        line: seconds
        for line, seconds in run.lines.of(bucket).items()
        if not line.is_tensor_work and line.place not in looped and _fix_for(line.call)
    }
    limit = run.unclaimed_seconds[bucket]
    whole = run.lines.seconds(bucket)
    is_timed_on_gpu = run.facts.get("clock") == "events"
    if is_timed_on_gpu:  # host work costs only while the device has nothing else to do
        gpu_had_nothing_queued = run.seconds(CAUGHT_UP + bucket) + run.seconds(IDLE + bucket)
        limit = min(limit, gpu_had_nothing_queued)
    claimed = max(0.0, run.seconds(bucket) - run.unclaimed_seconds[bucket])
    lines = [(line["share"] * whole, line) for line in entries(times, whole)]
    return [(min(seconds, limit), line) for seconds, line in lines if run.is_notable(min(limit, seconds - claimed))]


def _fix_for(call: str) -> str:
    """Return the advice for a slow call, or "" for a framework's own work, which the user cannot change."""
    if call.partition(".")[0] not in ("lightning", "pytorch_lightning", "lightning_fabric", "accelerate"):
        return (
            "Do that work once and keep the result, or do it in fewer steps. Otherwise use tensor operations, or "
            "move it into the loader's workers."
        )
    if call.endswith((".log", ".log_dict")):
        return "Log fewer values, or log them in fewer steps."
    return ""


def slow_setup(run: Run) -> list[Result]:
    """Find the line that makes set-up slow. That includes logging the hyperparameters, and leaves out imports."""
    before = run.digest.before_first_step
    loggers_us = before.get("logging", 0) - before.get(OWN_LOGGING, 0)  # without this library's own logging
    seconds = run.seconds("setup") + loggers_us / MICROSECONDS
    logged = {line: each for line, each in run.lines.of("logging").items() if "hyperparam" in line.call}
    in_setup = {line: each for line, each in run.lines.of("setup").items() if not line.call.startswith("importlib")}
    times = in_setup | logged
    if seconds < max(_MIN_SETUP_S, _SETUP_SHARE * run.wall) or not times:
        return []
    costliest = max(times, key=times.__getitem__)
    lines = entries(times, seconds)
    if times[costliest] < max(_SETUP_SHARE * seconds, _SETUP_LINE_SHARE * run.wall):
        return []
    where = name_line(lines[0]) if costliest.place and lines else costliest.call
    fix = "That is paid once. If it matters, keep its result between runs."
    if "hyperparam" in costliest.call:
        fix = "Keep large objects out of the hyperparameters: save_hyperparameters(ignore=[...])."
    message = (
        f"Set-up took {duration(seconds)}, {run.share(seconds)}. At least {duration(times[costliest])} went to {where}."
    )
    return [Result(Finding("slow-line", "note", message, fix, {"bucket": "setup", "lines": lines}))]


def slow_optimizer(run: Run) -> list[Result]:
    """Find a costly optimizer that has a fused form."""
    names = optimizers_to_fuse(run.settings)
    seconds = run.unclaimed_seconds["optimizer"]
    saved = _SAVED_BY_FUSING * seconds
    severity = run.severity(saved)
    if not (names and severity) or seconds < _MIN_UPDATE_S * run.steps:
        return []
    message = f"The update takes {run.per_step(seconds)} a step, {run.share(seconds)}."
    fix = f"{fusing_fix(run.settings)}, which then goes over the weights once. That usually halves the update."
    evidence = {"optimizers": names, "seconds": seconds}
    return [Result(Finding("slow-optimizer", severity, message, fix, evidence, saved), claims={"optimizer": saved})]


def oversubscribed(run: Run) -> list[Result]:
    """Find more busy threads than cores. No cost is given, since the run does not show how fast fewer would be."""
    threads = run.settings.get("threads", 0)
    cores = run.settings.get("cores_per_rank", 1)
    compute = sum(run.seconds(name) for name in ("forward", "backward", "optimizer"))
    are_busy = run.facts.get("other_threads_share", 0) >= _BUSY_THREADS
    if threads <= cores or not are_busy or not run.is_notable(compute):
        return []
    workers = sum(run.settings.get("num_workers", []))
    beside = f", beside {workers} loader workers," if workers else ""
    fewer = " Use fewer if loader workers or other jobs share those cores." if cores > 1 else ""
    finding = Finding(
        "oversubscribed",
        "warning" if threads >= 2 * cores and run.is_costly(compute) else "note",
        f"Torch runs {threads} threads{beside} on this rank's {counted(cores, 'core')}. "
        "Each operation then waits for a thread that is not running.",
        f"Call torch.set_num_threads({cores}), or set OMP_NUM_THREADS={cores}.{fewer}",
        {"threads": threads, "workers": workers, "cores": cores},
    )
    return [Result(finding)]
