"""Finds time lost in evaluating: in a fit's validation, or in the loaders of `validate`, `test` and `predict`.

A bucket is a phase such as `data`, and a pass is one read through the loaders. In a fit, all of validation is one
bucket, whose parts are stored with the prefix ``VALIDATION``. In the other stages, loading is in `data` and
`loader_start`, as it is for training.

``run.unclaimed_seconds`` is each phase's time in the whole run that no earlier rule has blamed on a cause.
A result's ``claims`` are subtracted from it for the later rules, so that no time is reported twice.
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
        within = VALIDATION
        unclaimed = run.unclaimed_seconds["validation"]
    else:
        bucket = "data"
        within = ""
        unclaimed = run.unclaimed_seconds["data"] + run.unclaimed_seconds["loader_start"]
    seconds = min(sum(waits), unclaimed)
    if not (severity := _severity(run, seconds)):
        return []
    index, which = _slowest_loader(waits)
    loader = run.facts["evaluation_loaders"][index]
    name = f"{_NAMES[run.stage]} loader"
    workers = [loader["num_workers"]] if loader else []
    later_batches = run.digest.totals.get(f"{within}{LOADER}{index}/data_fetches", 0)
    batches = later_batches + passes  # each pass also has a first batch
    finding = Finding(
        "input-bound",
        severity,
        f"Waiting for the {name}'s batches takes {duration(seconds)}, {run.share(seconds)}.{which}",
        workers_fix(run, workers, f"{name}'s", within + "data", waits[index] / batches),
        {"stage": _stage(run), "loader": index, "num_workers": workers},
        seconds,
    )
    return [
        Result(
            with_lines(finding, run.lines.costliest_in_part(within + "data"), "the loading"), claims={bucket: seconds}
        )
    ]


def _slow_start(run: Run, starts: list[float], passes: int) -> list[Result]:
    """Find the waiting for loaders to start, given each loader's seconds of it."""
    seconds = sum(starts)
    if not (severity := _severity(run, seconds)):
        return []
    index, which = _slowest_loader(starts)
    name = f"{_NAMES[run.stage]} loader"
    fix = _start_fix(run, run.facts["evaluation_loaders"][index], name, passes)
    evidence = {"stage": _stage(run), "loader": index}
    if passes == 1:
        message = f"The {name} took {duration(seconds)} to start, {run.share(seconds)}.{which} That was paid once."
        finding = Finding("loader-startup", "note", message, fix, evidence)
    else:
        message = (
            f"Each validation waits {duration(seconds / passes)} for its loader to start and give a first batch. "
            f"Over {passes:,} validations that is {run.share(seconds)}.{which}"
        )
        evidence |= {"seconds_per_epoch": seconds / passes, "epochs": passes}
        finding = Finding("loader-startup", severity, message, fix, evidence, seconds)
    if run.stage == "fit":
        return [Result(finding, claims={"validation": seconds})]
    return [Result(with_lines(finding, run.lines.costliest("loader_start")), claims={"loader_start": seconds})]


def _stage(run: Run) -> str:
    return "validation" if run.stage == "fit" else run.stage


def _severity(run: Run, seconds: float) -> Severity | None:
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
    its time is moved from the start to the waiting.
    """
    total = run.after_warm_up if run.stage == "fit" else run.seconds  # a fit's warm-up holds the sanity check
    within = VALIDATION if run.stage == "fit" else ""
    prefix = f"{within}{LOADER}{index}/"
    start = total(prefix + "loader_start") - total(PAUSED + prefix + "loader_start")
    wait = total(prefix + "data") - total(PAUSED + prefix + "data")
    fetches = round(total(prefix + "data_fetches") * MICROSECONDS)  # a count, which ``total`` took for a duration
    workers = loader["num_workers"] if loader else 0
    if fetches:  # one worker makes the first batch, without the help of the others
        first_batches = passes * wait / fetches * max(1, workers)
    elif workers:
        first_batches = 0
    else:  # each pass has one batch, and no worker to start
        first_batches = start
    moved = min(start, first_batches)
    return start - moved, wait + moved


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
    """Find the module's slow validation hooks, whose time counts as `validation`."""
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
    is_partly_explained = seconds < _NEARLY_ALL * run.recurring("validation")
    apart = ", apart from what other findings name" if is_partly_explained else ""
    message = f"Validation ran {times(count)}, for {duration(seconds / count)} on average{apart}: {run.share(seconds)}."
    if not is_partly_explained and run.after_warm_up(VALIDATION + "forward") > run.after_warm_up("validation") / 2:
        message += f" Most of that is {in_users_terms(run.settings, lightning='validation_step', plain='the model')}."
    how = in_users_terms(
        run.settings,
        lightning="less often (val_check_interval, check_val_every_n_epoch) or on less data (limit_val_batches)",
        transformers="less often (eval_steps) or on a smaller eval_dataset",
        plain="less often or on less data",
    )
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
