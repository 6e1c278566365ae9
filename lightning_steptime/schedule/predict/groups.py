"""Finds a parameter group that was added to an optimizer after its scheduler was made, as when unfreezing layers.

A scheduler stores each group's base LR when it is made. If the optimizer later has more groups than the scheduler has
base LRs, the scheduler's next step may cope, may skip the new group, or may crash. That depends on the scheduler's
code, so one step is tried on a copy of the scheduler.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, Final

from lightning_steptime.findings import Finding
from lightning_steptime.formatting import counted
from lightning_steptime.schedule.replay.errors import NotReplayable, describe, raise_if_interruption, raise_if_refused
from lightning_steptime.schedule.replay.replayer import Replay, Replayer
from lightning_steptime.schedule.replay.schedulers import groups_known_to, is_timm

# A tried step's outcome is one of these two, or else the text of its crash, such as "IndexError: list index ...".
_COPES: Final = None
_SKIPS_THE_GROUP: Final = ""


def unscheduled_group(replayer: Replayer, schedulers: Sequence[Any], names: Sequence[str]) -> Finding | None:
    """Return a finding for the first group that one of an optimizer's schedulers would skip or crash on.

    ``names`` has a name for each of the optimizer's groups. ``NotReplayable`` is raised if a step cannot be tried.
    """
    for scheduler in schedulers:
        known_groups = groups_known_to(scheduler)  # the number of its base LRs, or None if it does not store any
        if known_groups is None or known_groups >= len(names):
            continue
        outcome: str | None
        if is_timm(scheduler):  # timm's schedulers zip their LRs with the groups, which leaves out the later groups
            outcome = _SKIPS_THE_GROUP
        else:
            outcome = replayer.run([scheduler], partial(_try_a_step, len(names)))
        if outcome is not _COPES:
            crashes = outcome != _SKIPS_THE_GROUP
            consequence = f"Its next step will crash ({outcome})." if crashes else "That group keeps its LR."
            first_unknown = names[known_groups]  # groups are added at the end
            return Finding(
                "lr-unscheduled-group",
                "error" if crashes else "warning",
                f"{type(scheduler).__name__} was made for {counted(known_groups, 'parameter group')} and does not know "
                f"{first_unknown}. {consequence}",
                "Give the optimizer all its groups before the scheduler is made; frozen parameters may be among them.",
                {"causes": [], "group": first_unknown},
            )
    return None


def _try_a_step(groups: int, replay: Replay) -> Iterator[str | None]:
    """Step the copy of a scheduler whose optimizer has this many groups, and yield the outcome.

    ``Replayer.run`` takes a generator and returns its last value. It runs the user's own schedulers in a sandboxed
    child process, so the outcome is plain data.
    """
    scheduler = replay.schedulers[0]
    try:
        scheduler.step()
        skips_a_group = hasattr(scheduler, "get_lr") and len(scheduler.get_lr()) != groups
        outcome = _SKIPS_THE_GROUP if skips_a_group else _COPES
    except Exception as error:
        raise_if_interruption(error)  # an exception from a signal handler is not the scheduler's fault
        raise_if_refused(error)  # nor is the sandbox's refusal of a file write or of the GPU, which is `NotReplayable`
        if isinstance(error, NotImplementedError):
            # A composite, such as SequentialLR, inherits a `get_lr` that raises this. Its step went through.
            outcome = _COPES
        elif isinstance(error, LookupError | ValueError):
            # These are how a missing group shows: an index past a list's end, a missing key, or a strict `zip`.
            outcome = describe(error)
        else:  # the error may have nothing to do with the groups, so no crash is predicted
            raise NotReplayable(f"its copy raised {type(error).__name__}") from error
    yield outcome
