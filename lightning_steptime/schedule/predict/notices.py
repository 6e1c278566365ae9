"""Builds the LR findings that are given both by the prediction before training and by the check of each update."""

from lightning_steptime.findings import Finding, Severity

USE_EXPECT = "LRScheduleCheck(expect=...) compares the first optimizer's LR with a function of the update's index."
JUDGED_IN_THE_RUN = "LRScheduleCheck judges it in the run itself."


def not_checked(what: str, reason: str, fix: str = "", causes: tuple[str, ...] = ()) -> Finding:
    message = f"{what} was not checked: {reason}."
    return Finding("lr-not-checked", "note", message, fix, {"causes": list(causes), "reason": reason})


def detached(scheduler: str, lr: float, is_inner: bool) -> Finding:
    """Return the finding for a scheduler that sets the LR of another optimizer than the one that trains."""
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
    """Return the finding for an update whose LR is not the one that its scheduler has set."""
    ratio = lr / given if given else None
    message = f"Update {update:,} of {group} used LR {lr:.4g}, where its scheduler gives {given:.4g}"
    message += "." if ratio is None else f": {ratio:.3g} times as much."
    if author:
        message += f" It was changed in {author}."
    fix = "Something besides the scheduler sets the LR. Unless that is meant, remove it."
    evidence = {"causes": [], "update": update, "lr": lr, "expected": given, "ratio": ratio, "set_by": author or None}
    return Finding("lr-mismatch", severity, message, fix, evidence)


def changed_by_hook(group: str, update: int, before: float, after: float, author: str) -> Finding:
    """Return the note for a change of the LR that the configured scheduler did not make."""
    ratio = after / before if before else None
    message = f"Before update {update:,}, {author} changed the LR of {group} from {before:.4g} to {after:.4g}"
    message += "." if ratio is None else f": {ratio:.3g} times as much."
    fix = "Its scheduler did not make that change, and may undo it at its next step. Unless it is meant, remove it."
    evidence = {"causes": [], "update": update, "lr": after, "expected": before, "ratio": ratio, "set_by": author}
    return Finding("lr-mismatch", "note", message, fix, evidence)
