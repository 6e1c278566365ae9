"""Finds parameter groups that were added after the scheduler was made.

A scheduler stores each group's base LR when it is made, so it may skip a later group, or crash on it.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from lightning_steptime.findings import Finding
from lightning_steptime.formatting import counted
from lightning_steptime.schedule.replay.errors import NotReplayable, describe, raise_if_interruption, raise_if_refused
from lightning_steptime.schedule.replay.replayer import Replay, Replayer
from lightning_steptime.schedule.replay.schedulers import groups_known_to, is_timm


def unscheduled_group(replayer: Replayer, schedulers: Sequence[Any], names: Sequence[str]) -> Finding | None:
    """Return a finding for a parameter group that a scheduler does not know, or raise ``NotReplayable``.

    ``names`` has a name for each of the optimizer's groups. A step is tried on a copy, since some schedulers cope.
    """
    for scheduler in schedulers:
        known = groups_known_to(scheduler)
        if known is None or known >= len(names):
            continue
        crash = "" if is_timm(scheduler) else replayer.run([scheduler], partial(_try_a_step, len(names)))
        if crash is not None:  # an error's text, or "" if the group is only skipped
            consequence = f"Its next step will crash ({crash})." if crash else "That group keeps its LR."
            return Finding(
                "lr-unscheduled-group",
                "error" if crash else "warning",
                f"{type(scheduler).__name__} was made for {counted(known, 'parameter group')} and does not know "
                f"{names[known]}. {consequence}",
                "Give the optimizer all its groups before the scheduler is made; frozen parameters may be among them.",
                {"causes": [], "group": names[known]},
            )
    return None


def _try_a_step(groups: int, replay: Replay) -> Iterator[str | None]:
    """Step the copy, and yield the error's text, an empty text if a group was skipped, or None if all is well."""
    scheduler = replay.schedulers[0]
    try:
        scheduler.step()
        skips_a_group = hasattr(scheduler, "get_lr") and len(scheduler.get_lr()) != groups
        outcome = "" if skips_a_group else None
    except Exception as error:
        raise_if_interruption(error)
        raise_if_refused(error)
        if isinstance(error, NotImplementedError):  # a composite has no get_lr, and its step went through
            outcome = None
        elif isinstance(error, LookupError | ValueError):
            outcome = describe(error)
        else:
            raise NotReplayable(f"its copy raised {type(error).__name__}") from error
    yield outcome
