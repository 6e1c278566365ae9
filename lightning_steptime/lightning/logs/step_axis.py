"""Reads the x axis that a user has chosen with ``self.log("step", n)``. Lightning then logs at ``n``."""

from typing import Any

from lightning_steptime.lightning import internals
from lightning_steptime.lightning.namespaces import Trainer


def batch_result(trainer: Trainer) -> Any:
    """Return Lightning's result for the ``step`` that training batches log, or None. Its ``value`` is the latest."""
    for result in internals.TRAINING_RESULTS.of(trainer).values():
        meta = result.meta
        # With `on_epoch` as well, Lightning renames it to `step_step`, which moves no axis.
        if meta.name == "step" and meta.logger and meta.on_step and not meta.on_epoch:
            return result
    return None


def latest_step(trainer: Trainer) -> int | None:
    """Return the last ``step`` that this stage has logged, for a batch or for an epoch. It may wait for a GPU."""
    step = internals.LOGGED_METRICS.of(trainer).get("step")
    return None if step is None else int(step)


def current_step(trainer: Trainer) -> int | None:
    """Return the x of the latest training batch, if the user chooses it for each batch. It may wait for a GPU."""
    if (result := batch_result(trainer)) is None:
        return None
    # Once Lightning has reset the result, its `value` is no longer the logged one.
    return latest_step(trainer) if result.has_reset else int(result.value)
