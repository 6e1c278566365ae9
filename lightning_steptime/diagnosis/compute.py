"""What is avoidable inside the step and its set-up: slow lines, a slow optimizer, too many threads."""

from collections.abc import Iterator

from lightning_steptime.diagnosis.accounting import Run
from lightning_steptime.diagnosis.advice import optimizers_to_fuse
from lightning_steptime.diagnosis.line_times import entries
from lightning_steptime.findings import Finding
from lightning_steptime.formatting import counted, duration, name_line
from lightning_steptime.record.buckets import CAUGHT_UP, IDLE, MICROSECONDS, OWN_LOGGING

_WITH_LINES = ("forward", "backward", "optimizer", "transfer", "other", "validation")
_MAX_LINES = 2
_OPTIMIZER_SHARE = 0.1
_SETUP_SHARE = 0.2
_MIN_SETUP_S = 1.0
_BUSY_THREADS = 0.2


def slow_lines(run: Run) -> Iterator[Finding]:
    """Find the user's costliest lines that are not tensor work."""
    found = []
    for bucket in _WITH_LINES:
        times = {line: seconds for line, seconds in run.lines.of(bucket).items() if not line.is_tensor_work}
        times = {line: seconds for line, seconds in times.items() if line.place not in run.looped_places}
        times = {line: seconds for line, seconds in times.items() if _fix_for(line.call)}
        limit = run.unexplained[bucket]
        whole = run.lines.seconds(bucket)
        if run.facts.get("clock") == "events":  # host work costs only while the device has nothing else to do
            limit = min(limit, run.seconds(CAUGHT_UP + bucket) + run.seconds(IDLE + bucket))
        explained = max(0.0, run.seconds(bucket) - run.unexplained[bucket])
        for line in entries(times, whole):
            seconds = min(line["share"] * whole, limit)
            if run.is_notable(min(seconds, line["share"] * whole - explained)):
                found.append((seconds, bucket, line))
    for seconds, bucket, line in sorted(found, key=lambda each: -each[0])[:_MAX_LINES]:
        run.explain(bucket, seconds)
        yield Finding(
            "slow-line",
            "note",
            f"{name_line(line)} takes {run.per_step(seconds)} a step in `{bucket}`, {run.share(seconds)}. "
            "That is not tensor work.",
            _fix_for(line.get("call", "")),
            {"bucket": bucket, "lines": [line]},
            seconds,
        )


def _fix_for(call: str) -> str:
    """Return the advice for a slow call. There is none for Lightning's own work, such as an optimizer's step."""
    if call.partition(".")[0] not in ("lightning", "pytorch_lightning", "lightning_fabric"):
        return "Do that work once and keep the result, use tensor operations, or move it into the loader's workers."
    if call.endswith((".log", ".log_dict")):
        return "Log fewer values, or call self.log only in every so many steps."
    return ""


def slow_setup(run: Run) -> Iterator[Finding]:
    """Find the line that makes set-up slow. Set-up here includes logging the hyperparameters."""
    before = run.digest.before_first_step
    seconds = run.seconds("setup") + (before.get("logging", 0) - before.get(OWN_LOGGING, 0)) / MICROSECONDS
    logged = {line: each for line, each in run.lines.of("logging").items() if "hyperparam" in line.call}
    times = run.lines.of("setup") | logged
    if seconds < max(_MIN_SETUP_S, _SETUP_SHARE * run.wall) or not times:
        return
    costliest = max(times, key=times.__getitem__)
    lines = entries(times, seconds)
    if times[costliest] < _SETUP_SHARE * seconds:
        return
    where = name_line(lines[0]) if costliest.place and lines else costliest.call
    fix = "That is paid once. If it matters, keep its result between runs."
    if "hyperparam" in costliest.call:
        fix = "Keep large objects out of the hyperparameters: save_hyperparameters(ignore=[...])."
    message = (
        f"Set-up took {duration(seconds)}, {run.share(seconds)}. At least {duration(times[costliest])} went to {where}."
    )
    yield Finding("slow-line", "note", message, fix, {"bucket": "setup", "lines": lines})


def slow_optimizer(run: Run) -> Iterator[Finding]:
    """Find a costly optimizer that has a fused form."""
    names = optimizers_to_fuse(run.settings)
    seconds = run.unexplained["optimizer"]
    if names and run.is_notable(seconds) and seconds >= max(_OPTIMIZER_SHARE * run.wall, 0.001 * run.steps):
        fix = f"Pass fused=True to {' and '.join(names)}, which then goes over the weights once."
        yield Finding(
            "slow-optimizer",
            "note",
            f"The update takes {run.per_step(seconds)} a step, {run.share(seconds)}.",
            fix,
            {"optimizers": names, "seconds": seconds},
        )


def oversubscribed(run: Run) -> Iterator[Finding]:
    """Find more busy threads than cores. No step shows how fast fewer would be, so no cost is given."""
    threads = run.settings.get("threads", 0)
    cores = run.settings.get("cores_per_rank", 1)
    compute = sum(run.seconds(name) for name in ("forward", "backward", "optimizer"))
    are_busy = run.facts.get("other_threads_share", 0) >= _BUSY_THREADS
    if threads > cores and are_busy and run.is_notable(compute):
        workers = sum(run.settings.get("num_workers", []))
        beside = f", beside {workers} loader workers," if workers else ""
        fewer = " Use fewer if loader workers or other jobs share those cores." if cores > 1 else ""
        yield Finding(
            "oversubscribed",
            "warning" if threads >= 2 * cores and run.is_costly(compute) else "note",
            f"Torch runs {threads} threads{beside} on this rank's {counted(cores, 'core')}. "
            "Each operation then waits for a thread that is not running.",
            f"Call torch.set_num_threads({cores}), or set OMP_NUM_THREADS={cores}.{fewer}",
            {"threads": threads, "workers": workers, "cores": cores},
        )
