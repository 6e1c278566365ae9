"""Finds time spent around the training itself: callbacks, logging and checkpoints.

A column is a recorded time, such as that of the hook "Owner.method", and ``rows_with`` counts its occurrences after the
first step. Points are the timings that this library itself sends to the user's loggers.

``run.unclaimed_seconds`` is each phase's time in the whole run that no earlier rule has blamed on a cause.
A result's ``claims`` are subtracted from it for the later rules, so that no time is reported twice.
"""

from collections import defaultdict

import numpy as np

from lightning_steptime.diagnosis.accounting import MIN_SHARE_OF_RUN, Result, Run
from lightning_steptime.diagnosis.advice import in_users_terms
from lightning_steptime.diagnosis.line_times import with_lines
from lightning_steptime.findings import Finding
from lightning_steptime.formatting import duration, times
from lightning_steptime.record.buckets import HOOK, OWN_LOGGING, OWN_TRACING

_WRITE_FILES = {"CSVLogger", "TensorBoardLogger"}
_MENTIONED_SHARE = 0.01  # of the run; our own part of the logging is mentioned if it is this large
# Writes count as growing if each third of the run is clearly slower than the one before.
_GROWTH_IN_A_THIRD = 1.3
_STEPS_TO_SEE_GROWTH = 30


def callbacks(run: Run) -> list[Result]:
    """Find the slow callbacks, and the module's slow hooks.

    A callback's hooks are judged together, and each of the module's hooks alone. If they are only costly all
    together, the largest gets the warning.
    """
    by_owner: dict[str, dict[str, float]] = defaultdict(dict)
    for column, seconds in run.unclaimed_under(HOOK).items():
        owner = column.rpartition(".")[0]
        is_modules_hook = owner == run.settings.get("module")
        by_owner[column if is_modules_hook else owner][column] = seconds
    together = run.unclaimed_seconds["callbacks"]
    left = together
    results = []
    for position, (name, hooks) in enumerate(sorted(by_owner.items(), key=lambda item: -sum(item[1].values()))):
        seconds = min(sum(hooks.values()), left)
        is_largest_of_many = position == 0 and run.is_costly(together) and seconds >= MIN_SHARE_OF_RUN * run.wall
        severity = "warning" if is_largest_of_many else run.severity(seconds)
        if not severity:
            break
        left -= seconds
        column = max(hooks, key=hooks.__getitem__)
        hook = column.rpartition(".")[2]
        calls = run.digest.rows_with[HOOK + column]
        cost = f"{run.per_step(seconds)} a step"
        fix = "Do that work every N steps, and avoid .item() and .cpu() in it."
        if calls < run.steps / 2:
            cost = duration(run.after_warm_up(HOOK + column) / calls) + (" each time" if calls > 1 else "")
            fix = "Make that work cheaper, or move it out of the training process."
        elif name.endswith("ProgressBar"):
            fix = "Raise the progress bar's refresh_rate, or show fewer metrics in it."
        mostly = "" if name == column else f", mostly in {hook}"
        message = f"{name} takes {cost}{mostly}: {run.share(seconds)}."
        if is_largest_of_many and not run.is_costly(seconds):
            message += f" All callbacks and hooks together take {run.share(together)}."
        finding = Finding("slow-callback", severity, message, fix, {"name": name, "hook": hook}, seconds)
        results.append(Result(with_lines(finding, run.lines.costliest_in_hook(column)), claims={"callbacks": seconds}))
    return results


def logging(run: Run) -> list[Result]:
    """Find slow loggers."""
    # `logging` includes this library's own work. The user can change only the loggers' time for writing our points,
    # so the rest of our work is left out of the cost.
    own_work = run.recurring(OWN_LOGGING)
    own_writes = min(own_work, run.facts.get("own_writes_s", own_work - run.after_warm_up(OWN_TRACING)))
    seconds = run.unclaimed_seconds["logging"] - (own_work - own_writes)
    if not (severity := run.severity(seconds)):
        return []
    names = " and ".join(run.settings.get("loggers", [])) or "the run record"
    ours = min(seconds, own_writes)
    trainer_interval = run.settings.get("log_every_n_steps", 0)
    own_interval = run.facts.get("points_every", 0)
    message = f"Writing to {names} takes {run.per_step(seconds)} a step on average, {run.share(seconds)}."
    if ours >= _MENTIONED_SHARE * run.wall:
        message += f" Of that, {run.per_step(ours)} a step is lightning-steptime's own logging."
    if own_interval and own_interval != trainer_interval and ours > seconds / 2:
        owner = in_users_terms(run.settings, lightning="StepTimeCallback", plain="StepTimer")
        fix = f"Raise {owner}'s log_every_n_steps from {own_interval}"
    elif interval := trainer_interval or own_interval:
        fix = f"Raise log_every_n_steps from {interval}"
    else:
        fix = "Raise log_every_n_steps"
    evidence = {"loggers": run.settings.get("loggers", []), "own_seconds": ours}
    loggers = set(run.settings.get("loggers", []))
    fix += "." if loggers <= _WRITE_FILES else ", or log to a local disk and upload later."
    if grown := _growth_of_writes(run):
        early, late = grown
        message += f" A step's writes grew from {duration(early)} to {duration(late)}."
        if "CSVLogger" in loggers:
            fix = "Log the same keys in every step: CSVLogger writes its whole file again after each new key."
    return [Result(Finding("slow-logging", severity, message, fix, evidence, seconds))]


def _growth_of_writes(run: Run) -> tuple[float, float] | None:
    """Return the mean `logging` time in the run's first and last third, if it clearly grew with each third."""
    seconds = run.sample.seconds["logging"]
    if len(seconds) < _STEPS_TO_SEE_GROWTH:
        return None
    early, middle, late = (float(third.mean()) for third in np.array_split(seconds, 3))
    has_grown = early > 0 and middle > _GROWTH_IN_A_THIRD * early and late > _GROWTH_IN_A_THIRD * middle
    return (early, late) if has_grown else None


def checkpoints(run: Run) -> list[Result]:
    """Find training that often stops to save checkpoints."""
    seconds = run.unclaimed_seconds["checkpoint"]
    count = run.digest.rows_with["checkpoint"]
    if not (severity := run.severity(seconds)):
        return []
    background = "" if run.settings.get("async_checkpoints") else ", with AsyncCheckpointIO if a core is free"
    how = in_users_terms(
        run.settings,
        lightning=f" (ModelCheckpoint's every_n_train_steps or train_time_interval){background}",
        transformers=" (save_steps)",
        plain="",
    )
    message = (
        f"Training stopped {times(count)} to save checkpoints, for {duration(seconds / count)} on average: "
        f"{run.share(seconds)}."
    )
    fix = f"Save less often{how}, or to faster storage."
    finding = Finding("slow-checkpoint", severity, message, fix, {"count": count}, seconds)
    return [Result(with_lines(finding, run.lines.costliest("checkpoint")))]
