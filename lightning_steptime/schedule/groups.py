"""Parameter groups that were added after the scheduler was made."""

from collections.abc import Sequence
from typing import Any

from lightning_steptime.findings import Finding
from lightning_steptime.schedule.inspection import may_draw
from lightning_steptime.schedule.isolation import undisturbed
from lightning_steptime.schedule.replay import Shadow, is_timm, position_of


def unscheduled_group(schedulers: Sequence[Any], names: Sequence[str]) -> Finding | None:
    """Tries a step on a copy, since some schedulers take new groups in their stride."""
    for scheduler in schedulers:
        known = _groups_known_to(scheduler)
        if known is None or known >= len(names):
            continue
        outcome = ""
        with undisturbed(may_draw(scheduler)):
            shadow = Shadow([scheduler])
            try:
                if not is_timm(scheduler):
                    shadow.schedulers[0].step()
                    if len(getattr(shadow.schedulers[0], "get_lr", lambda: names)()) == len(names):
                        continue
            except NotImplementedError:  # a composite has no get_lr, and its step went through
                continue
            except (LookupError, ValueError) as error:
                outcome = f" Its next step will crash ({type(error).__name__}: {error})."
        return Finding(
            "lr-unscheduled-group",
            "error" if outcome else "warning",
            f"{type(scheduler).__name__} was made for {known} parameter group{'s' * (known > 1)} and does not know "
            f"{names[known]}.{outcome or ' That group keeps its LR.'}",
            "Give the optimizer all its groups before the scheduler is made; frozen parameters may be among them.",
            {"causes": [], "group": names[known]},
        )
    return None


def _groups_known_to(scheduler: Any) -> int | None:
    if getattr(scheduler, "_schedulers", None):
        return _groups_known_to(scheduler._schedulers[0])
    bases = getattr(scheduler, "base_values" if is_timm(scheduler) else "base_lrs", None)
    return None if bases is None or (position_of(scheduler) is None and not is_timm(scheduler)) else len(bases)
