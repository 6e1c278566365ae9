"""Time spent around the training itself: callbacks, logging, checkpoints and validation."""

from collections import defaultdict
from collections.abc import Iterator

from lightning_steptime.diagnosis.run import Run
from lightning_steptime.findings import Finding, duration
from lightning_steptime.record.buckets import HOOK, under


def callbacks(run: Run) -> Iterator[Finding]:
    by_owner: dict[str, dict[str, float]] = defaultdict(dict)
    for name in under(HOOK, run.digest.totals):
        owner, _, hook = name.rpartition(".")
        by_owner[name if owner == run.settings.get("module") else owner][hook] = run.recurring(HOOK + name)
    for name, hooks in sorted(by_owner.items(), key=lambda item: (-sum(item[1].values()), item[0])):
        seconds = min(sum(hooks.values()), run.unexplained["callbacks"])
        if not run.is_costly(seconds):
            return
        run.explain("callbacks", seconds)
        hook = max(sorted(hooks), key=hooks.__getitem__)
        where = "" if name.endswith(f".{hook}") else f", most of it in {hook}"
        fix = "Do that work every N steps or in the background, and look for .item() and .cpu() calls in it."
        if name.endswith("ProgressBar"):
            fix = "Raise the progress bar's refresh_rate, or show fewer metrics in it."
        yield Finding(
            "slow-callback",
            "warning",
            f"{name} takes {run.per_step(seconds)} a step on average{where}: {run.share(seconds)}.",
            fix,
            {"name": name, "hook": hook},
            seconds,
        )


def logging(run: Run) -> Iterator[Finding]:
    seconds = run.unexplained["logging"]
    if run.is_costly(seconds):
        names = " and ".join(run.settings.get("loggers", [])) or "the run record"
        every = run.settings.get("log_every_n_steps")
        yield Finding(
            "slow-logging",
            "warning",
            f"Writing to {names} takes {run.per_step(seconds)} a step on average, {run.share(seconds)}.",
            f"Raise log_every_n_steps{f' from {every}' if every else ''}, or log to a local disk and upload later.",
            {"loggers": run.settings.get("loggers", [])},
            seconds,
        )


def checkpoints(run: Run) -> Iterator[Finding]:
    seconds, count = run.unexplained["checkpoint"], run.digest.rows_with["checkpoint"]
    if run.is_costly(seconds):
        background = "" if run.settings.get("async_checkpoints") else ", in the background with AsyncCheckpointIO"
        yield Finding(
            "slow-checkpoint",
            "warning",
            f"Training stopped {_times(count)} to save checkpoints, for {duration(seconds / count)} on average: "
            f"{run.share(seconds)}.",
            f"Save less often (ModelCheckpoint's every_n_train_steps or train_time_interval){background}, "
            "or to faster storage.",
            {"count": count},
            seconds,
        )


def validation(run: Run) -> Iterator[Finding]:
    seconds, count = run.unexplained["validation"], run.digest.rows_with["validation"]
    if run.is_costly(seconds):
        yield Finding(
            "slow-validation",
            "warning" if seconds > run.wall / 2 else "note",
            f"Validation ran {_times(count)}, for {duration(seconds / count)} on average: {run.share(seconds)}.",
            "If that is more than you meant, validate less often (val_check_interval, check_val_every_n_epoch) "
            "or on less data (limit_val_batches).",
            {"count": count},
            seconds,
        )


def _times(count: int) -> str:
    return "once" if count == 1 else f"{count:,} times"
