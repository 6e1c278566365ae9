"""Words the LR findings that several checkers give, so that each has the same code, text and evidence everywhere.

The checkers are the prediction before training and the checks during it, under Lightning and in a plain loop.
They decide when a finding applies. This file only builds it, as ``Finding(code, severity, message, fix, evidence)``:

- `lr-not-checked`: something could not be checked, so the lack of a warning does not mean that it is right.
- `lr-detached`: a scheduler drives another optimizer than the one that trains.
- `lr-mismatch`: code other than the scheduler has set the LR.

The evidence has the finding's data for programs to read. Its "causes" are short codes for the reasons that are known,
such as "unknown_length". An update is one step of the optimizer.
"""

from lightning_steptime.findings import Finding, Severity

# Two texts for the `fix` of `not_checked`. The first is for a schedule that cannot be predicted, but that the user can
# describe. The second is for the `check-lr` command, which stops before the real training.
USE_EXPECT = "LRScheduleCheck(expect=...) compares the first optimizer's LR with a function of the update's index."
JUDGED_IN_THE_RUN = "LRScheduleCheck judges it in the run itself."


def not_checked(what: str, reason: str, fix: str = "", causes: tuple[str, ...] = ()) -> Finding:
    """Return a note such as "The schedule was not checked: fast_dev_run cuts the run short."

    ``what`` begins the sentence, and ``reason`` ends it, without a full stop.
    """
    message = f"{what} was not checked: {reason}."
    return Finding("lr-not-checked", "note", message, fix, {"causes": list(causes), "reason": reason})


def detached(scheduler: str, lr: float, is_inner: bool) -> Finding:
    """Return the warning for a scheduler that sets the LR of another optimizer than the one that trains.

    ``scheduler`` is the name of its class, and ``lr`` is the LR at which the real optimizer is stuck. ``is_inner``
    means that the named scheduler is a wrapper, and that the fault is in a scheduler which it holds.
    """
    if is_inner:
        fact = f"The scheduler inside {scheduler} no longer drives this optimizer"
        fix = (
            "Give the inner scheduler this optimizer. If a checkpoint brought the other one, make the wrapper's "
            "state_dict hold the inner scheduler's state_dict(), not the scheduler itself."
        )
    else:
        fact = f"{scheduler} no longer drives this optimizer"
        fix = (
            "Set scheduler.optimizer to the one in trainer.optimizers, or make a new scheduler for each new optimizer."
        )
    message = f"{fact}: it sets the LR of another one, such as a copy, and the real LR stays at {lr:.3g}."
    return Finding("lr-detached", "warning", message, fix, {"causes": ["detached"], "lr": lr})


def changed_by_others(group: str, update: int, lr: float, given: float, author: str, severity: Severity) -> Finding:
    """Return the finding for an update that has used ``lr``, where its scheduler's value is ``given``.

    ``group`` names the parameter group. ``author`` names the code that changed the LR, and is "" if that is unknown.
    An example: "Update 1,200 of AdamW used LR 0.0005, where its scheduler gives 0.001: 0.5 times as much."
    """
    ratio = lr / given if given else None
    message = f"Update {update:,} of {group} used LR {lr:.4g}, where its scheduler gives {given:.4g}"
    message += "." if ratio is None else f": {ratio:.3g} times as much."
    if author:
        message += f" It was changed in {author}."
    fix = "Something besides the scheduler sets the LR. Unless that is meant, remove it."
    evidence = {"causes": [], "update": update, "lr": lr, "expected": given, "ratio": ratio, "set_by": author or None}
    return Finding("lr-mismatch", severity, message, fix, evidence)


def changed_by_hook(group: str, update: int, before: float, after: float, author: str) -> Finding:
    """Return the note for a hook, named by ``author``, that was seen to change the LR between two updates.

    It is only a note, since no update has used the new LR yet, and the scheduler may still overwrite it. If an update
    does leave the schedule, ``changed_by_others`` reports that.
    """
    ratio = after / before if before else None
    message = f"Before update {update:,}, {author} changed the LR of {group} from {before:.4g} to {after:.4g}"
    message += "." if ratio is None else f": {ratio:.3g} times as much."
    fix = "Its scheduler did not make that change, and may undo it at its next step. Unless it is meant, remove it."
    evidence = {"causes": [], "update": update, "lr": after, "expected": before, "ratio": ratio, "set_by": author}
    return Finding("lr-mismatch", "note", message, fix, evidence)
