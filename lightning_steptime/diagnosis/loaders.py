"""Time lost to loading data."""

from collections.abc import Iterator

from lightning_steptime.diagnosis.accounting import Run
from lightning_steptime.diagnosis.line_times import with_lines
from lightning_steptime.findings import Finding
from lightning_steptime.formatting import counted, duration
from lightning_steptime.record.buckets import MICROSECONDS, QUEUED, STEP_HOOKS
from lightning_steptime.record.core_waits import core_wait_share

_MIN_RESTARTS = 3
_CHEAPER = "Make a sample cheaper to load: do the slow part once, and keep the result."
_BUSY_SHARE = 0.15
_HAND_OVER_S = 0.001
_HAND_OVER_SHARE = 0.7


def in_step(run: Run) -> Iterator[Finding]:
    """Find a DataLoader that is started again and again inside the step."""
    starts = run.facts.get("loader_starts", {})
    seconds = min(run.seconds("restarted_loader"), run.seconds("data"))
    restarts = run.digest.in_steps.get("loader_restart", 0)
    if 0 < restarts < run.steps:  # the other steps show what reading alone costs
        seconds -= restarts * (run.seconds("inner_loader") - seconds) / (run.steps - restarts)
    if sum(starts.values()) < _MIN_RESTARTS or not run.is_costly(seconds):
        return
    location = max(starts, key=starts.__getitem__)
    run.explain("data", seconds)
    yield Finding(
        "loader-in-step",
        "warning",
        f"{location} started a DataLoader {starts[location]:,} times inside {STEP_HOOKS[run.stage]}, in "
        f"{run.steps:,} steps. Starting and reading it took {run.per_step(seconds)} a step, {run.share(seconds)}.",
        "Build that loader and its iterator once, outside the step, and call next() on it; or return it from "
        "the module's dataloader hook, in a CombinedLoader if there is another.",
        {"location": location, "starts": starts[location]},
        seconds,
    )


def start_up(run: Run) -> Iterator[Finding]:
    """Find a training loader that is slow to start an epoch."""
    if run.stage != "fit":
        return
    epochs = run.digest.rows_with["loader_start"] + 1
    # The first batch of an epoch has to be made like any other, and without the help of the other workers.
    usual_wait = run.unexplained["data"] / max(1, run.steps - epochs) * max([1, *run.settings.get("num_workers", [])])
    if run.steps <= epochs and not any(run.settings.get("num_workers", [1])):  # every batch is a first one
        usual_wait = run.unexplained["loader_start"]
    if not any(run.settings.get("num_workers", [])) or run.is_costly(run.unexplained["data"]):
        waiting = min(run.unexplained["loader_start"], usual_wait * (epochs - 1))
        run.explain("loader_start", waiting)
        run.unexplained["data"] += waiting
    repeated = run.unexplained["loader_start"]
    if epochs == 1:
        first = run.digest.before_first_step.get("loader_start", 0) / MICROSECONDS - usual_wait
        if run.is_costly(first):
            message = f"The loader took {duration(first)} to start, {run.share(first)}. So far that was paid once."
            evidence = {"seconds_per_epoch": first, "epochs": 1}
            finding = Finding("loader-startup", "note", message, _start_up_fix(run), evidence)
            yield with_lines(finding, run.lines.costliest("loader_start"))
        return
    each = repeated / (epochs - 1)
    if run.is_costly(each * epochs):
        finding = Finding(
            "loader-startup",
            "warning",
            f"Each epoch waits {duration(each)} for its loader to start and give a first batch. "
            f"Over {epochs:,} epochs that is {run.share(each * epochs)}.",
            _start_up_fix(run),
            {"seconds_per_epoch": each, "epochs": epochs},
            repeated if _restarts_workers(run) else each * epochs,  # persistent workers still start once
        )
        yield with_lines(finding, run.lines.costliest("loader_start"))


def input_bound(run: Run) -> Iterator[Finding]:
    """Find steps that wait for their batches."""
    seconds = run.unexplained["data"]
    if severity := run.severity(seconds):
        finding = Finding(
            "input-bound",
            severity,
            f"Steps wait {run.per_step(seconds)} for data on average, {run.share(seconds)}.",
            _input_fix(run),
            {"seconds_per_step": seconds / run.steps, "num_workers": run.settings.get("num_workers", [])},
            seconds,
        )
        yield with_lines(finding, run.lines.costliest_in_part("data"), "the loading")


def _restarts_workers(run: Run) -> bool:
    loaders = zip(run.settings.get("num_workers", []), run.settings.get("persistent_workers", []), strict=True)
    return any(workers and not persistent for workers, persistent in loaders)


def _start_up_fix(run: Run) -> str:
    if run.settings.get("reloads_loaders"):
        return "reload_dataloaders_every_n_epochs rebuilds the loader: raise it, or make train_dataloader() cheaper."
    if _restarts_workers(run):
        # A loader without workers refuses the option.
        which = "the DataLoader" if all(run.settings["num_workers"]) else "each DataLoader that has workers"
        return f"Pass persistent_workers=True to {which}, so that its workers start once."
    if any(run.settings.get("num_workers", [])):
        return "No worker can fetch an epoch's first batch ahead. Make the epochs longer, or a batch cheaper to load."
    return "Do less when an epoch begins: look at the __iter__ of the data set and the sampler, and at shuffle buffers."


def _input_fix(run: Run) -> str:
    if run.seconds("inner_loader") > run.seconds("data") / 2:
        return f"The loader that {STEP_HOOKS[run.stage]} reads is the slow one. {_CHEAPER}"
    wait = run.unexplained["data"] / run.digest.in_steps.get("batches", run.steps)
    return workers_fix(run, run.settings.get("num_workers", []), "DataLoader's", "data", wait)


def workers_fix(run: Run, workers: list[int], whose: str, part: str, wait: float) -> str:
    """Return the advice for a loader in that ``part`` of the run, which keeps it waiting ``wait`` seconds a batch."""
    loading = run.facts.get("worker_seconds", {}).get(part)
    if loading is not None and loading < _HAND_OVER_SHARE * wait:
        return (
            f"A worker loads a batch in only {duration(loading)}. The wait is for handing it over, so set the {whose} "
            "num_workers to 0, without persistent_workers and prefetch_factor."
        )
    if QUEUED + part.partition("/")[0] in run.digest.totals:
        return f"The loader works on the GPU, so more workers would not help. {_CHEAPER}"
    if not workers:
        return _CHEAPER
    if not any(workers) and wait < _HAND_OVER_S:
        return (
            "Load whole batches, with the data set's __getitems__, or use larger ones. Workers would take as long "
            "to hand a batch over."
        )
    cores = run.settings.get("cores_per_rank", 1)
    most = cores if run.seconds(part) > run.training / 2 else cores - 1  # unless it mostly waits, training needs one
    if min(workers) < most and (core_wait_share(run.facts) or 0) < _BUSY_SHARE:
        return f"Raise the {whose} num_workers from {min(workers)} to as many as {most}. {_CHEAPER}"
    return f"This rank has {counted(cores, 'core')}, and none is free for another worker. {_CHEAPER}"
