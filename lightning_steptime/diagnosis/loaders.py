"""Finds time lost to loading the training data, and chooses the fix that gains most.

A bucket is a phase that time is charged to. `loader_start` is the time until an epoch's first batch, and `data` is the
wait for all other batches. `inner_loader` is the part of `data` spent in a loader that the step itself reads, and
`restarted_loader` is the part of `inner_loader` in those steps that also started such a loader.

``run.unclaimed_seconds`` is each phase's time in the whole run that no earlier rule has blamed on a cause.
A result's ``claims`` are subtracted from it for the later rules, so that no time is reported twice.
"""

from lightning_steptime.diagnosis.accounting import Result, Run
from lightning_steptime.diagnosis.advice import in_users_terms, loader_option
from lightning_steptime.diagnosis.function_times import costliest_functions, with_functions
from lightning_steptime.diagnosis.line_times import with_lines
from lightning_steptime.findings import Finding
from lightning_steptime.formatting import counted, duration
from lightning_steptime.record.buckets import MICROSECONDS, QUEUED, STEP_HOOKS
from lightning_steptime.record.core_waits import core_wait_share

CHEAPER_SAMPLES = "Make a sample cheaper to load: do the slow part once, and keep the result."

_MIN_RESTARTS = 3  # fewer are a loader that is cycled, or made on first use
_BUSY_SHARE = 0.15  # if the training thread waits this much for a core, none is free for another worker
_HAND_OVER_S = 0.001  # what passing a batch from a worker to the training process takes, at least
_HAND_OVER_SHARE = 0.7  # if loading a batch takes less than this share of the wait, passing it over is the slow part
_MOST_OF_THE_WAIT = 0.8  # workers are the easier fix, so they come first if they remove this much


def in_step(run: Run) -> list[Result]:
    """Find a DataLoader that is started again and again during the steps."""
    starts = run.facts.get("loader_starts", {})
    seconds = min(run.seconds("restarted_loader"), run.seconds("data"))
    restarts = run.digest.in_steps.get("loader_restart", 0)
    if 0 < restarts < run.steps:  # the other steps show what reading alone costs
        in_other_steps = run.seconds("inner_loader") - seconds
        seconds -= restarts * in_other_steps / (run.steps - restarts)
    if sum(starts.values()) < _MIN_RESTARTS or not run.is_costly(seconds):
        return []
    location = max(starts, key=starts.__getitem__)
    message = (
        f"{location} started a DataLoader {starts[location]:,} times in {run.steps:,} steps. "
        f"Starting and reading it took {run.per_step(seconds)} a step, {run.share(seconds)}."
    )
    fix = "Build that loader and its iterator once, outside the step, and call next() on it"
    from_hook = "; or return it from the module's dataloader hook, in a CombinedLoader if there is another."
    fix += in_users_terms(run.settings, lightning=from_hook, plain=".")
    evidence = {"location": location, "starts": starts[location]}
    return [Result(Finding("loader-in-step", "warning", message, fix, evidence, seconds), claims={"data": seconds})]


def start_up(run: Run) -> list[Result]:
    """Find a training loader that is slow to start an epoch. Loading the first batch counts as ordinary loading."""
    if run.stage != "fit":
        return []
    epochs = _epochs(run)
    if epochs == 1:
        seconds = run.digest.before_first_step.get("loader_start", 0) / MICROSECONDS - _wait_for_a_first_batch(run)
        message = f"The loader took {duration(seconds)} to start, {run.share(seconds)}. So far that was paid once."
        evidence = {"seconds_per_epoch": seconds, "epochs": 1}
        finding = Finding("loader-startup", "note", message, _start_up_fix(run), evidence)
    else:
        repeated = run.unclaimed_seconds["loader_start"] - _loading_in_starts(run)
        each = repeated / (epochs - 1)
        seconds = each * epochs
        message = (
            f"Each epoch waits {duration(each)} for its loader to start and give a first batch. "
            f"Over {epochs:,} epochs that is {run.share(seconds)}."
        )
        saved = repeated if _restarts_workers(run) else seconds  # persistent workers still start once
        evidence = {"seconds_per_epoch": each, "epochs": epochs}
        finding = Finding("loader-startup", "warning", message, _start_up_fix(run), evidence, saved)
    return [Result(with_lines(finding, run.lines.costliest("loader_start")))] if run.is_costly(seconds) else []


def input_bound(run: Run) -> list[Result]:
    """Find steps that wait for their batches."""
    seconds = run.unclaimed_seconds["data"] + _loading_in_starts(run)
    if not (severity := run.severity(seconds)):
        return []
    workers = run.settings.get("num_workers", [])
    if run.seconds("inner_loader") > run.seconds("data") / 2:
        step = in_users_terms(run.settings, lightning=STEP_HOOKS[run.stage], plain="the step itself")
        fix = f"The loader that {step} reads is the slow one. {CHEAPER_SAMPLES}"
    else:
        batches = run.digest.in_steps.get("batches", run.steps)
        fix = workers_fix(run, workers, whose="DataLoader's", part="data", wait=seconds / batches)
    message = f"Steps wait {run.per_step(seconds)} for data on average, {run.share(seconds)}."
    if run.is_notable(run.seconds("data") - run.unclaimed_seconds["data"]):
        message += " That leaves out the waiting that other findings explain."
    evidence = {"seconds_per_step": seconds / run.steps, "num_workers": workers}
    finding = Finding("input-bound", severity, message, fix, evidence, seconds)
    finding = with_lines(finding, run.lines.costliest_in_part("data"), "the loading")
    functions = costliest_functions(run.digest, run.lines)
    return [Result(with_functions(finding, functions, "data", run.lines.seconds("data")))]


def _epochs(run: Run) -> int:
    starts_after_first_step = run.digest.rows_with["loader_start"]
    return starts_after_first_step + 1


def _wait_for_a_first_batch(run: Run) -> float:
    """Return what an epoch's first batch takes to load. One worker makes it, without the help of the others."""
    workers = run.settings.get("num_workers", [])
    if run.steps <= _epochs(run) and workers and not any(workers):  # every batch is a first one
        return run.unclaimed_seconds["loader_start"]
    return run.unclaimed_seconds["data"] / max(1, run.steps - _epochs(run)) * max([1, *workers])


def _loading_in_starts(run: Run) -> float:
    """Return the part of `loader_start` that is ordinary loading, which cheaper samples would shorten too."""
    do_workers_keep_up = any(run.settings.get("num_workers", [])) and not run.is_costly(run.unclaimed_seconds["data"])
    if run.stage != "fit" or do_workers_keep_up:
        return 0.0
    return min(run.unclaimed_seconds["loader_start"], _wait_for_a_first_batch(run) * (_epochs(run) - 1))


def _restarts_workers(run: Run) -> bool:
    loaders = zip(run.settings.get("num_workers", []), run.settings.get("persistent_workers", []), strict=True)
    return any(workers and not persistent for workers, persistent in loaders)


def _start_up_fix(run: Run) -> str:
    if run.settings.get("reloads_loaders"):
        return "reload_dataloaders_every_n_epochs rebuilds the loader: raise it, or make train_dataloader() cheaper."
    if _restarts_workers(run):
        # A loader without workers refuses the option.
        which = "the DataLoader" if all(run.settings["num_workers"]) else "each DataLoader that has workers"
        which = in_users_terms(run.settings, lightning=which, plain=which, transformers="TrainingArguments")
        option = loader_option(run.settings, "persistent_workers")
        return f"Pass {option}=True to {which}, so that its workers start once."
    if any(run.settings.get("num_workers", [])):
        return "No worker can fetch an epoch's first batch ahead. Make the epochs longer, or a batch cheaper to load."
    return "Do less when an epoch begins: look at the __iter__ of the data set and the sampler, and at shuffle buffers."


def workers_fix(run: Run, workers: list[int], whose: str, part: str, wait: float) -> str:
    """Return the advice for a slow loader. More workers are advised only after ruling out the cases where they fail.

    ``workers`` has each loader's num_workers, and ``whose`` names the loader in the text. ``part`` is where the waiting
    is recorded, "data" or "validation/data", and ``wait`` is its seconds for each batch.
    """
    option = f"the {whose} num_workers"
    option = in_users_terms(run.settings, lightning=option, plain=option, transformers="dataloader_num_workers")
    loading = run.facts.get("worker_seconds", {}).get(part)
    if loading is not None and loading < _HAND_OVER_SHARE * wait:
        return (
            f"A worker loads a batch in only {duration(loading)}. The wait is for handing it over, so set {option} "
            "to 0, without persistent_workers and prefetch_factor."
        )
    bucket = part.partition("/")[0]
    queues_gpu_kernels = QUEUED + bucket in run.digest.totals
    if queues_gpu_kernels:
        return f"The loader works on the GPU, so more workers would not help. {CHEAPER_SAMPLES}"
    if not workers:
        return CHEAPER_SAMPLES
    if not any(workers) and wait < _HAND_OVER_S:
        return (
            "Load whole batches, with the data set's __getitems__, or use larger ones. Workers would take as long "
            "to hand a batch over."
        )
    cores = run.settings.get("cores_per_rank", 1)
    mostly_waits = run.seconds(part) > run.training / 2
    most = cores if mostly_waits else cores - 1  # a training thread that mostly computes needs a core of its own
    if min(workers) >= most or (core_wait_share(run.facts) or 0) >= _BUSY_SHARE:
        return f"{CHEAPER_SAMPLES} This rank has {counted(cores, 'core')}, and none is free for another worker."
    target = most if most == min(workers) + 1 else f"as many as {most}"
    more_workers = f"Raise {option} from {min(workers)} to {target}."
    if _share_saved_by_workers(run, part, min(workers), cores) >= _MOST_OF_THE_WAIT:
        return f"{more_workers} {CHEAPER_SAMPLES}"
    return f"{CHEAPER_SAMPLES} Workers can hide only a part of it on {counted(cores, 'core')}. {more_workers}"


def _share_saved_by_workers(run: Run, part: str, workers: int, cores: int) -> float:
    """Estimate the share of the wait that goes away if loading is spread over all cores."""
    waiting = run.seconds(part)
    if not waiting:
        return 1.0
    working = run.training - waiting
    loading = workers * run.training if workers else waiting  # core seconds; workers that are waited for never rest
    # On a CPU the model's own threads need the cores too.
    busy_cores = min(cores, max(1, run.settings.get("threads", 1)))
    shortest = max(working, (loading + busy_cores * working) / cores)
    return (run.training - shortest) / waiting
