"""Four rules that find avoidable time: a slow Python line, a slow set-up, an unfused optimizer, too many threads.

Each rule reads a run's measurements, in which time is divided into buckets (phases such as `forward`), and returns
findings. Seconds are totals for the whole run.

The rules of all modules run in a fixed order, and must not report the same time twice. So a result claims the seconds
that it explains, and the later rules see only the rest, in ``run.unclaimed_seconds``. The run also judges the size of
a cost: ``is_notable`` means that it is worth a note, ``is_costly`` a warning, and ``severity`` is None if neither.
"""

from typing import Any

from lightning_steptime.diagnosis.accounting import Result, Run
from lightning_steptime.diagnosis.advice import fusing_fix, optimizers_to_fuse
from lightning_steptime.diagnosis.line_times import entries
from lightning_steptime.diagnosis.slow_operations import find_loops
from lightning_steptime.findings import Finding
from lightning_steptime.formatting import counted, duration, name_line
from lightning_steptime.record.buckets import CAUGHT_UP, IDLE, MICROSECONDS, OWN_LOGGING

# The buckets that `slow_lines` searches. The others have rules of their own.
_SEARCHED_BUCKETS = ("forward", "backward", "optimizer", "transfer", "other", "validation")
_MAX_LINES = 2
_SAVED_BY_FUSING = 0.5  # share of the update's time; on a CPU, a half to three quarters was measured
_MIN_UPDATE_S = 0.001  # a shorter update is mostly Python, which fusing does not shorten
# Every run has some set-up. It is mentioned only if it is long, and one line has a fair part of it.
_MIN_SETUP_S = 1.0
_MIN_SETUP_SHARE_OF_RUN = 0.2
_MIN_LINE_SHARE_OF_SETUP = 0.2
_MIN_LINE_SHARE_OF_RUN = 0.1
# If torch's other threads have less of the process's CPU time, the operations are too small to use those threads.
_MIN_OTHER_THREADS_SHARE = 0.2


def slow_lines(run: Run) -> list[Result]:
    """Find the user's costliest lines that are not tensor work, such as one that parses a file in every step."""
    # A loop of small operations has a rule of its own. A place is a source line, as in "train.py:40 training_step".
    looped_places = {place for loop in find_loops(run) for place in loop.places}
    found = [
        (seconds, bucket, entry)
        for bucket in _SEARCHED_BUCKETS
        for seconds, entry in _python_lines(run, bucket, looped_places)
    ]
    results = []
    for seconds, bucket, entry in sorted(found, key=lambda each: -each[0])[:_MAX_LINES]:
        message = (
            f"{name_line(entry)} takes {run.per_step(seconds)} a step in `{bucket}`, {run.share(seconds)}. "
            "That is not tensor work."
        )
        evidence = {"bucket": bucket, "lines": [entry]}
        severity = run.severity(seconds) or "note"
        finding = Finding("slow-line", severity, message, _fix_for(entry.get("call", "")), evidence, seconds)
        results.append(Result(finding, claims={bucket: seconds}))
    return results


def _python_lines(run: Run, bucket: str, looped_places: set[str]) -> list[tuple[float, dict[str, Any]]]:
    """Return (seconds to blame, entry) for each costly line of a bucket that is not tensor work.

    An entry is a line in the report's form: {"location": "train.py:40", "call": "json.load", "share": 0.5, ...}.
    Its "call", if known, is the library function that the line calls. Its "share" is its part of the bucket.

    It is not known at which lines the time lies that earlier rules have claimed, so it may all lie at this line.
    Say that a bucket took 10 s, of which 4 s are claimed. A line of 5 s is then reported only if 5 - 4 = 1 s is
    notable. If so, it is blamed for all 5 s, which fit into the 6 s that are unclaimed.
    """
    seconds_by_line = {
        line: seconds
        for line, seconds in run.lines.of(bucket).items()
        if not line.is_tensor_work and line.place not in looped_places and _fix_for(line.call)
    }
    most_s = _most_to_blame_on_python(run, bucket)
    # This also has the bucket's warm-up and pauses (garbage collection, compiling), which never count as unclaimed.
    claimed_s = max(0.0, run.seconds(bucket) - run.unclaimed_seconds[bucket])
    # The bucket's time by the clock that timed its lines. On a GPU, that may be the host's clock.
    bucket_s = run.lines.seconds(bucket)
    costliest = [(entry["share"] * bucket_s, entry) for entry in entries(seconds_by_line, bucket_s)]
    return [
        (min(seconds, most_s), entry)
        for seconds, entry in costliest
        if run.is_notable(min(most_s, seconds - claimed_s))
    ]


def _most_to_blame_on_python(run: Run, bucket: str) -> float:
    """Return the most seconds of a bucket that the run can have lost to Python code."""
    unclaimed_s = run.unclaimed_seconds[bucket]
    is_timed_on_gpu = run.facts.get("clock") == "events"
    if not is_timed_on_gpu:
        return unclaimed_s
    # Python code costs nothing while the GPU still has queued work. So only the stretches count that ended with the
    # queue empty, whether in code that queues kernels (CAUGHT_UP) or in code that does not (IDLE).
    empty_queue_s = run.seconds(CAUGHT_UP + bucket) + run.seconds(IDLE + bucket)
    return min(unclaimed_s, empty_queue_s)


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
    # Hyperparameters are logged before the first step, but in the bucket `logging`, so that time is added to `setup`.
    before = run.digest.before_first_step
    loggers_us = before.get("logging", 0) - before.get(OWN_LOGGING, 0)  # without this library's own logging
    setup_s = run.seconds("setup") + loggers_us / MICROSECONDS
    logged = {line: each for line, each in run.lines.of("logging").items() if "hyperparam" in line.call}
    in_setup = {line: each for line, each in run.lines.of("setup").items() if not line.call.startswith("importlib")}
    seconds_by_line = in_setup | logged
    if setup_s < max(_MIN_SETUP_S, _MIN_SETUP_SHARE_OF_RUN * run.wall) or not seconds_by_line:
        return []
    costliest = max(seconds_by_line, key=seconds_by_line.__getitem__)
    costliest_s = seconds_by_line[costliest]
    top_entries = entries(seconds_by_line, setup_s)  # the costliest few lines in the report's form, the worst first
    if costliest_s < max(_MIN_LINE_SHARE_OF_SETUP * setup_s, _MIN_LINE_SHARE_OF_RUN * run.wall):
        return []
    # A call that was not made from the user's code has no place and no entry, so only the call can be named.
    where = name_line(top_entries[0]) if costliest.place and top_entries else costliest.call
    fix = "That is paid once. If it matters, keep its result between runs."
    if "hyperparam" in costliest.call:
        fix = "Keep large objects out of the hyperparameters: save_hyperparameters(ignore=[...])."
    message = (
        f"Set-up took {duration(setup_s)}, {run.share(setup_s)}. At least {duration(costliest_s)} went to {where}."
    )
    return [Result(Finding("slow-line", "note", message, fix, {"bucket": "setup", "lines": top_entries}))]


def slow_optimizer(run: Run) -> list[Result]:
    """Find a costly optimizer that could take ``fused=True`` and does not."""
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
    are_busy = run.facts.get("other_threads_share", 0) >= _MIN_OTHER_THREADS_SHARE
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
