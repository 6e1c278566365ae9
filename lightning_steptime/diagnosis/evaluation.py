"""Finds time lost in evaluating: in a fit's validation, or in the loaders of `validate`, `test` and `predict`.

There are three rules, which run in this order: ``loaders``, ``validation_hooks``, and ``validation`` for the rest.
No time may be reported twice. So a result ``claims`` the seconds that it blames on its cause, and later rules see only
what is left in ``run.unclaimed_seconds``. If the loader claims 6 s of 10 s of validation, the last rule judges 4 s.

Time is recorded in buckets, which are phases such as `data`. Where a loader's time lies depends on the stage:

                                    in a fit                             in another stage
    the bucket                      validation                           data, and loader_start
    loader 0's first batches        validation/loader/0/loader_start     loader/0/loader_start
    its later batches               validation/loader/0/data             loader/0/data
    the count of later batches      validation/loader/0/data_fetches     loader/0/data_fetches

A pass is one read through the loaders. A fit makes a pass in each validation, and another stage makes a single pass.
"""

from lightning_steptime.diagnosis.accounting import Result, Run
from lightning_steptime.diagnosis.advice import in_users_terms, loader_option
from lightning_steptime.diagnosis.line_times import with_lines
from lightning_steptime.diagnosis.loaders import workers_fix
from lightning_steptime.findings import Finding, Severity
from lightning_steptime.formatting import duration, times
from lightning_steptime.record.buckets import HOOK, LOADER, MICROSECONDS, PAUSED, VALIDATION
from lightning_steptime.record.schema import LoaderSettings

_NAMES = {"fit": "validation", "validate": "validation", "test": "test", "predict": "prediction"}
_USUAL_SHARE = 0.32  # a healthy run may validate for this much of its time, so only the rest counts as a cost
_NEARLY_ALL = 0.95  # if less of validation than this is unclaimed, the message says that other findings cover a part


def loaders(run: Run) -> list[Result]:
    """Find the evaluation loaders that are slow to give batches, or slow to start."""
    settings = run.facts.get("evaluation_loaders", [])
    # `rows_with` counts how often a bucket occurred after the first step, so it leaves out the sanity check.
    passes = run.digest.rows_with["validation"] if run.stage == "fit" else 1
    if not (settings and passes):
        return []
    costs = [_start_and_wait(run, index, loader, passes) for index, loader in enumerate(settings)]
    starts = [start for start, _ in costs]
    waits = [wait for _, wait in costs]
    return _slow_batches(run, waits, passes) + _slow_start(run, starts, passes)


def _slow_batches(run: Run, waits: list[float], passes: int) -> list[Result]:
    """Find the waiting for batches, given each loader's seconds of it."""
    if run.stage == "fit":
        bucket = "validation"
        prefix = VALIDATION
        unclaimed = run.unclaimed_seconds["validation"]
    else:
        bucket = "data"
        prefix = ""
        # The waits include the making of the first batches, which is recorded in `loader_start`.
        unclaimed = run.unclaimed_seconds["data"] + run.unclaimed_seconds["loader_start"]
    seconds = min(sum(waits), unclaimed)
    if not (severity := _severity(run, seconds)):
        return []
    index, which_loader = _slowest_loader(waits)
    loader = run.facts["evaluation_loaders"][index]  # None if the loader's settings are unknown
    name = f"{_NAMES[run.stage]} loader"
    workers = [loader["num_workers"]] if loader else []
    later_batches = run.digest.totals.get(f"{prefix}{LOADER}{index}/data_fetches", 0)
    batches = later_batches + passes  # each pass also has a first batch
    finding = Finding(
        "input-bound",
        severity,
        f"Waiting for the {name}'s batches takes {duration(seconds)}, {run.share(seconds)}.{which_loader}",
        workers_fix(run, workers, f"{name}'s", prefix + "data", waits[index] / batches),
        {"stage": _stage(run), "loader": index, "num_workers": workers},
        seconds,
    )
    # `with_lines` adds the user's costliest source line to the message, if that line has a fair share of the time.
    finding = with_lines(finding, run.lines.costliest_in_part(prefix + "data"), "the loading")
    return [Result(finding, claims={bucket: seconds})]


def _slow_start(run: Run, starts: list[float], passes: int) -> list[Result]:
    """Find the waiting for loaders to start, given each loader's seconds of it."""
    seconds = sum(starts)
    if not (severity := _severity(run, seconds)):
        return []
    index, which_loader = _slowest_loader(starts)
    name = f"{_NAMES[run.stage]} loader"
    fix = _start_fix(run, run.facts["evaluation_loaders"][index], name, passes)
    evidence = {"stage": _stage(run), "loader": index}
    if passes == 1:  # a cost that is paid once does not grow with the run, so it is only a note
        message = (
            f"The {name} took {duration(seconds)} to start, {run.share(seconds)}.{which_loader} That was paid once."
        )
        finding = Finding("loader-startup", "note", message, fix, evidence)
    else:
        message = (
            f"Each validation waits {duration(seconds / passes)} for its loader to start and give a first batch. "
            f"Over {passes:,} validations that is {run.share(seconds)}.{which_loader}"
        )
        evidence |= {"seconds_per_epoch": seconds / passes, "epochs": passes}
        finding = Finding("loader-startup", severity, message, fix, evidence, seconds)
    if run.stage == "fit":
        return [Result(finding, claims={"validation": seconds})]
    return [Result(with_lines(finding, run.lines.costliest("loader_start")), claims={"loader_start": seconds})]


def _stage(run: Run) -> str:
    """Return the stage for a finding's evidence, where "validation" means the validation inside a fit."""
    return "validation" if run.stage == "fit" else run.stage


def _severity(run: Run, seconds: float) -> Severity | None:
    """Return the severity of a loader's cost, or None if it is too small to mention.

    In any stage a cost that is a large share of the run is a warning. In a fit, a smaller cost is a note if it is a
    large part of a validation that is costly as a whole.
    """
    if run.stage == "fit":
        return run.severity_in_validation(seconds)
    return "warning" if run.is_costly(seconds) else None


def _slowest_loader(seconds: list[float]) -> tuple[int, str]:
    """Return the index of the slowest loader, and a sentence that names it if there are several."""
    index = max(range(len(seconds)), key=seconds.__getitem__)
    if len(seconds) == 1:
        return index, ""
    return index, f" Of the {len(seconds)} loaders, number {index} (from 0) takes {duration(seconds[index])}."


def _start_and_wait(run: Run, index: int, loader: LoaderSettings | None, passes: int) -> tuple[float, float]:
    """Return the seconds that a loader took to start, and those that its batches were waited for.

    The recorded start lasts until the first batch arrives. Making that batch is ordinary loading, so an estimate of
    its time is moved from the start to the waiting. Say that 4 workers deliver a later batch every 0.1 s. One worker
    then takes 0.4 s for a batch, so of a recorded start of 1 s only 0.6 s is the start itself.
    """
    # In a fit, leave out all up to the end of the first step, since the sanity check is none of the passes.
    seconds_of = run.after_warm_up if run.stage == "fit" else run.seconds
    within = VALIDATION if run.stage == "fit" else ""
    prefix = f"{within}{LOADER}{index}/"
    # PAUSED is the part of a column that went to garbage collection or compiling, which is not the loader's fault.
    start_s = seconds_of(prefix + "loader_start") - seconds_of(PAUSED + prefix + "loader_start")
    wait_s = seconds_of(prefix + "data") - seconds_of(PAUSED + prefix + "data")
    # This column is a count, so undo the conversion from microseconds to seconds.
    later_batches = round(seconds_of(prefix + "data_fetches") * MICROSECONDS)
    workers = loader["num_workers"] if loader else 0
    if later_batches:  # one worker makes the first batch, without the help of the others
        first_batches_s = passes * wait_s / later_batches * max(1, workers)
    elif workers:  # each pass has one batch, so nothing shows a batch's time, and all counts as starting the workers
        first_batches_s = 0
    else:  # each pass has one batch, and no worker to start
        first_batches_s = start_s
    moved_s = min(start_s, first_batches_s)
    return start_s - moved_s, wait_s + moved_s


def _start_fix(run: Run, loader: LoaderSettings | None, name: str, passes: int) -> str:
    if passes > 1 and run.settings.get("reloads_loaders"):
        return "reload_dataloaders_every_n_epochs rebuilds the loader: raise it, or make val_dataloader() cheaper."
    if loader and loader["num_workers"] and not loader["persistent_workers"]:
        if passes == 1:
            return "For so few batches, fewer workers may be quicker."
        option = loader_option(run.settings, "persistent_workers")
        return f"Pass {option}=True to the {name}, so that its workers start once."
    return (
        "Do less when the loader starts: look at the __iter__ of the data set and the sampler, and at worker_init_fn."
    )


def validation_hooks(run: Run) -> list[Result]:
    """Find the module's slow validation hooks, whose time counts as `validation`.

    The costliest hook is judged first, and together the hooks claim no more than is left of validation's time.
    """
    results = []
    left = run.unclaimed_seconds["validation"]
    for name, total in sorted(run.unclaimed_under(VALIDATION + HOOK).items(), key=lambda item: -item[1]):
        seconds = min(total, left)
        if severity := run.severity_in_validation(seconds):
            left -= seconds
            each = duration(seconds / max(1, run.digest.rows_with["validation"]))
            message = f"{name} takes {each} in each validation: {run.share(seconds)}."
            fix = "Make that work cheaper, do it in fewer validations, or move it out of the training process."
            evidence = {"name": name, "hook": name.rpartition(".")[2], "stage": "validation"}
            finding = Finding("slow-callback", severity, message, fix, evidence, seconds)
            finding = with_lines(finding, run.lines.costliest_in_hook(name, in_validation=True))
            results.append(Result(finding, claims={"validation": seconds}))
    return results


def validation(run: Run) -> list[Result]:
    """Find a validation that takes much of the run, even without what other findings have explained."""
    seconds = run.unclaimed_seconds["validation"]
    count = run.digest.rows_with["validation"]
    if not run.is_costly(seconds):
        return []
    # `recurring` is validation's time before any claims, without the sanity check, garbage collection or compiling.
    is_partly_explained = seconds < _NEARLY_ALL * run.recurring("validation")
    apart = ", apart from what other findings name" if is_partly_explained else ""
    message = f"Validation ran {times(count)}, for {duration(seconds / count)} on average{apart}: {run.share(seconds)}."
    if not is_partly_explained and run.after_warm_up(VALIDATION + "forward") > run.after_warm_up("validation") / 2:
        message += f" Most of that is {in_users_terms(run.settings, lightning='validation_step', plain='the model')}."
    # `in_users_terms` picks the wording for the framework that the user trains with.
    how = in_users_terms(
        run.settings,
        lightning="less often (val_check_interval, check_val_every_n_epoch) or on less data (limit_val_batches)",
        transformers="less often (eval_steps) or on a smaller eval_dataset",
        plain="less often or on less data",
    )
    # A costly validation is always a note, and a warning only if its excess over the usual share is costly too.
    severity = run.severity(seconds - _USUAL_SHARE * run.wall) or "note"
    fix = f"If that is more than you meant, validate {how}."
    if not run.seconds(VALIDATION + "data"):  # without a loader, a plain loop's validation is only a guess
        guess = " Any pass without gradients between steps counts as validation, so this may be a rollout or sampling."
        fix += in_users_terms(run.settings, lightning="", plain=guess)
    finding = Finding("slow-validation", severity, message, fix, {"count": count}, seconds)
    if not is_partly_explained:  # or else the costliest line would be the other finding's
        finding = with_lines(finding, run.lines.costliest("validation"))
    # A mere note claims nothing, so that the later rule for slow lines can still warn of a line in validation.
    return [Result(finding, claims={"validation": seconds} if finding.serious else {})]
