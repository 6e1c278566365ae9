"""Builds the findings that both the prediction and the live check give."""

from lightning_steptime.findings import Finding

USE_EXPECT = "LRScheduleCheck(expect=...) holds the first optimizer's LR against a function of the update's index."
JUDGED_IN_THE_RUN = "LRScheduleCheck judges it in the run itself."


def not_checked(what: str, reason: str, fix: str = "", causes: tuple[str, ...] = ()) -> Finding:
    message = f"{what} was not checked: {reason}."
    return Finding("lr-not-checked", "note", message, fix, {"causes": list(causes), "reason": reason})


def detached(scheduler: str, lr: float, is_inner: bool) -> Finding:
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
