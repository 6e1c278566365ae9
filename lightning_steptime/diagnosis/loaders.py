"""Finds time lost to loading the training data, and chooses the fix that gains most.

There are three rules, which run in this order:

- ``in_step``: the step itself starts a DataLoader again and again, as with ``next(iter(loader))``.
- ``start_up``: the loader is slow to start an epoch, for example because it starts its workers anew.
- ``input_bound``: the steps wait for their batches. ``workers_fix`` chooses the advice, for validation loaders too.

The waiting is measured in two parts. `loader_start` is the time until an epoch's first batch, and `data` is the wait
for all other batches. `loader_start` mixes two costs with different fixes. If it is 500 ms an epoch and any batch takes
200 ms to load, then ``start_up`` gets 300 ms an epoch, and ``input_bound`` gets the other 200 ms on top of `data`.

``run.seconds(part)`` is a part's total over the whole run. ``run.unclaimed_seconds[part]`` leaves out one-time costs,
and the time that earlier rules have blamed on a cause with their ``claims``, so that no time is reported twice.
``run.is_costly(seconds)`` tells whether a loss is worth a warning, and ``run.is_notable`` whether it is worth a note.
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
    starts = run.facts.get("loader_starts", {})  # by the user's source line, how often it has started a loader
    seconds = _cost_of_restarts(run)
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


def _cost_of_restarts(run: Run) -> float:
    """Return the seconds that the steps lost by starting a loader, beyond what reading from it costs anyway.

    If 10 steps started the loader and spent 5 s in it, while each other step spent 0.1 s, the starts cost 4 s.
    If every step started the loader, starting cannot be told from reading, and all the time counts.
    """
    # `inner_loader` is the part of `data` spent in a loader that the step itself reads.
    # `restarted_loader` is the same, but only in the steps that also started such a loader.
    seconds = min(run.seconds("restarted_loader"), run.seconds("data"))
    steps_with_a_start = run.digest.in_steps.get("loader_restart", 0)
    if 0 < steps_with_a_start < run.steps:
        in_other_steps = run.seconds("inner_loader") - seconds
        seconds -= steps_with_a_start * in_other_steps / (run.steps - steps_with_a_start)
    return seconds


def start_up(run: Run) -> list[Result]:
    """Find a training loader that is slow to start an epoch. Loading the first batch counts as ordinary loading."""
    if run.stage != "fit":
        return []
    epochs = _epochs(run)
    if epochs == 1:  # the cost is not known to recur, so it is only a note
        seconds = run.digest.before_first_step.get("loader_start", 0) / MICROSECONDS - _wait_for_a_first_batch(run)
        message = f"The loader took {duration(seconds)} to start, {run.share(seconds)}. So far that was paid once."
        evidence = {"seconds_per_epoch": seconds, "epochs": 1}
        finding = Finding("loader-startup", "note", message, _start_up_fix(run), evidence)
    else:
        # The unclaimed seconds leave out the first epoch's start, as warm-up. It is taken to cost what the others do.
        in_later_epochs = run.unclaimed_seconds["loader_start"] - _loading_in_starts(run)
        per_epoch = in_later_epochs / (epochs - 1)
        seconds = per_epoch * epochs
        message = (
            f"Each epoch waits {duration(per_epoch)} for its loader to start and give a first batch. "
            f"Over {epochs:,} epochs that is {run.share(seconds)}."
        )
        saved_by_fix = in_later_epochs if _restarts_workers(run) else seconds  # persistent workers still start once
        evidence = {"seconds_per_epoch": per_epoch, "epochs": epochs}
        finding = Finding("loader-startup", "warning", message, _start_up_fix(run), evidence, saved_by_fix)
    return [Result(with_lines(finding, run.lines.costliest("loader_start")))] if run.is_costly(seconds) else []


def input_bound(run: Run) -> list[Result]:
    """Find steps that wait for their batches."""
    seconds = run.unclaimed_seconds["data"] + _loading_in_starts(run)
    if not (severity := run.severity(seconds)):
        return []
    workers = run.settings.get("num_workers", [])
    # If most of the wait is for a loader that the step itself reads, the main loader's workers are beside the point.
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
    # Name the user's costliest source line in the message, or else the costliest functions, if they have a fair share.
    finding = with_lines(finding, run.lines.costliest_in_part("data"), "the loading")
    functions = costliest_functions(run.digest, run.lines)
    return [Result(with_functions(finding, functions, "data", run.lines.seconds("data")))]


def _epochs(run: Run) -> int:
    """Return the number of epochs that have begun: the first, and one for each start of the loader after it."""
    starts_after_first_step = run.digest.rows_with["loader_start"]
    return starts_after_first_step + 1


def _wait_for_a_first_batch(run: Run) -> float:
    """Estimate the seconds that an epoch's first batch takes to load, from the wait for the other batches.

    Four workers that deliver a batch every 50 ms each need 200 ms for one. The first batch takes those whole 200 ms,
    since no worker has had a head start.
    """
    workers = run.settings.get("num_workers", [])  # one count for each training loader
    if run.steps <= _epochs(run) and workers and not any(workers):
        # Every batch is a first one, so there are no others to judge by. There are no workers to start either, so all
        # of the time counts as loading. This is the total of all epochs, at which `_loading_in_starts` caps its result.
        return run.unclaimed_seconds["loader_start"]
    steps_with_a_wait = max(1, run.steps - _epochs(run))  # an epoch's first batch is not in `data`
    return run.unclaimed_seconds["data"] / steps_with_a_wait * max([1, *workers])


def _loading_in_starts(run: Run) -> float:
    """Return the seconds of `loader_start` after the first epoch that are ordinary loading of a first batch.

    If the workers keep up with the steps, the wait in `data` says nothing of how long a batch takes to load. The
    result is then 0, and all of `loader_start` is left to ``start_up``.
    """
    do_workers_keep_up = any(run.settings.get("num_workers", [])) and not run.is_costly(run.unclaimed_seconds["data"])
    if run.stage != "fit" or do_workers_keep_up:
        return 0.0
    return min(run.unclaimed_seconds["loader_start"], _wait_for_a_first_batch(run) * (_epochs(run) - 1))


def _restarts_workers(run: Run) -> bool:
    """Tell whether a training loader has workers that are started anew for each epoch."""
    loaders = zip(run.settings.get("num_workers", []), run.settings.get("persistent_workers", []), strict=True)
    return any(workers and not persistent for workers, persistent in loaders)


def _start_up_fix(run: Run) -> str:
    """Return the advice for a slow start. ``in_users_terms`` picks the wording for the framework that the run uses."""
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
    loading = run.facts.get("worker_seconds", {}).get(part)  # the seconds a worker needs for a batch, if measured
    if loading is not None and loading < _HAND_OVER_SHARE * wait:
        return (
            f"A worker loads a batch in only {duration(loading)}. The wait is for handing it over, so set {option} "
            "to 0, without persistent_workers and prefetch_factor."
        )
    bucket = part.partition("/")[0]
    queues_gpu_kernels = QUEUED + bucket in run.digest.totals  # "queued/data" exists only if loading queued kernels
    if queues_gpu_kernels:
        return f"The loader works on the GPU, so more workers would not help. {CHEAPER_SAMPLES}"
    if not workers:  # no DataLoader is known, so there is no option to name
        return CHEAPER_SAMPLES
    if not any(workers) and wait < _HAND_OVER_S:
        return (
            "Load whole batches, with the data set's __getitems__, or use larger ones. Workers would take as long "
            "to hand a batch over."
        )
    cores = run.settings.get("cores_per_rank", 1)
    mostly_waits = run.seconds(part) > run.training / 2
    most_workers = cores if mostly_waits else cores - 1  # a training thread that mostly computes needs its own core
    if min(workers) >= most_workers or (core_wait_share(run.facts) or 0) >= _BUSY_SHARE:
        return f"{CHEAPER_SAMPLES} This rank has {counted(cores, 'core')}, and none is free for another worker."
    target = most_workers if most_workers == min(workers) + 1 else f"as many as {most_workers}"
    more_workers = f"Raise {option} from {min(workers)} to {target}."
    if _share_saved_by_workers(run, part, min(workers), cores) >= _MOST_OF_THE_WAIT:
        return f"{more_workers} {CHEAPER_SAMPLES}"
    return f"{CHEAPER_SAMPLES} Workers can hide only a part of it on {counted(cores, 'core')}. {more_workers}"


def _share_saved_by_workers(run: Run, part: str, workers: int, cores: int) -> float:
    """Estimate the share of the wait that goes away if loading is spread over all cores.

    The run can be no shorter than the model's own work, nor than all the work divided among the cores.
    Take a run of 100 s without workers that waits for 80 s. On 2 cores it needs at least (80 + 20) / 2 = 50 s, which
    saves 50 of the 80 s. On 8 cores it needs the model's 20 s, which saves all of the wait.
    """
    waiting_s = run.seconds(part)
    if not waiting_s:
        return 1.0
    model_s = run.training - waiting_s  # `run.training` is the run's length without its set-up
    # Workers that are waited for never rest, so each is busy for the whole run. Without workers, the wait is the work.
    loading_core_s = workers * run.training if workers else waiting_s
    # On a CPU the model keeps a core busy for each of torch's threads. On a GPU "threads" is 0, and it uses one core.
    model_cores = min(cores, max(1, run.settings.get("threads", 1)))
    shortest_run_s = max(model_s, (loading_core_s + model_cores * model_s) / cores)
    return (run.training - shortest_run_s) / waiting_s
