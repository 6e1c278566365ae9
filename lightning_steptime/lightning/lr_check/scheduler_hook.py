"""Finds out how the user's ``lr_scheduler_step`` steps a scheduler, by calling it in a sandboxed child.

The LR check predicts a schedule by stepping a copy of the scheduler, and must do so in the same way.
"""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from lightning_steptime.lightning.lr_check import progress
from lightning_steptime.lightning.lr_check.hooks import pretend_position
from lightning_steptime.lightning.namespaces import Trainer
from lightning_steptime.schedule.replay.child import run_in_child
from lightning_steptime.schedule.replay.errors import NoIsolation, NotReplayable
from lightning_steptime.schedule.replay.schedulers import is_timm, state_of

_DRIVEN_OTHERWISE = "lr_scheduler_step drives it in a way of its own"
# Far enough apart that the index which the hook passes on shows which of the two it took.
_EPOCH = 7
_GLOBAL_STEP = 1009


def index_passed_by_hook(trainer: Trainer, scheduler: Any, last_position: int, seconds: float) -> str | None:
    """Return "epoch" or "step" if the hook passes that index to a scheduler of timm's, and otherwise None.

    Raise ``NotReplayable`` if it does more than step the scheduler in the same way up to ``last_position``.
    Where no child process can be started, the hook is assumed to step the scheduler plainly.
    """
    with suppress(NoIsolation):
        return run_in_child(partial(_try_hook, trainer, scheduler, last_position), seconds)
    return None


def _try_hook(trainer: Trainer, scheduler: Any, last_position: int) -> Iterator[str | None]:
    """Yield the result of ``index_passed_by_hook``. This runs in the child.

    A scheduler of the timm library is told its index, so the question is which one it gets. For any other scheduler,
    the hook must read no progress counter, pass no argument, and step equally often at the run's start and at its end.
    """
    if is_timm(scheduler):
        pretend_position(trainer, _EPOCH, _GLOBAL_STEP)
        yield _unit_of([call[0] for call in _steps_made(trainer, scheduler) if call])
        return
    progress_read: list[str] = []
    progress.report_reads_of_progress(trainer, progress_read.append)
    at_first = _steps_made(trainer, scheduler)
    state_of(scheduler)["last_epoch"] = last_position
    at_last = _steps_made(trainer, scheduler)
    if progress_read or len(at_first) != len(at_last) or any(at_first):
        raise NotReplayable(_DRIVEN_OTHERWISE)
    yield None


def _steps_made(trainer: Trainer, scheduler: Any) -> list[list[Any]]:
    """Call the hook, and return the arguments, other than None, of each step that it asks of the scheduler."""
    calls = []

    def record(*args: Any, **kwargs: Any) -> None:
        calls.append([value for value in (*args, *kwargs.values()) if value is not None])

    state_of(scheduler).update(step=record, step_update=record)
    with suppress(Exception):  # if it fails in the run too, the user will hear of it
        trainer.lightning_module.lr_scheduler_step(scheduler, None)
    return calls


def _unit_of(indices: list[Any]) -> str | None:
    """Return what the first index counts. Users pass the index just finished, or the next one."""
    if not indices or indices[0] in (0, 1):  # a counter of the user's, which has not moved yet
        return None
    for unit, position in (("epoch", _EPOCH), ("step", _GLOBAL_STEP)):
        if type(indices[0]) is int and abs(indices[0] - position) <= 1:
            return unit
    raise NotReplayable(_DRIVEN_OTHERWISE)
