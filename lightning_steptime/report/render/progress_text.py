"""Formats a running job's progress for `report --follow`: as a screen for a terminal, or as one line for a log."""

from lightning_steptime.formatting import byte_size, counted, duration, printable, wrap
from lightning_steptime.report.progress import Progress

_SHOWN_LRS = 3
_PLACES = {"host": "on the host", "device": "on the GPU"}


def screen_text(progress: Progress) -> str:
    """Return what is redrawn in a terminal."""
    blocks = [wrap(f"lightning-steptime: {_position(progress)}")]
    if progress.recent:
        blocks.append("\n".join(_table(progress)))
    if state := [*_stall(progress), *_lrs(progress), *_memory(progress)]:
        blocks.append("\n".join(wrap(f"{text}.") for text in state))
    return "\n\n".join([*blocks, *(map(str, progress.findings) if progress.findings else ["No problem found so far."])])


def update_line(progress: Progress) -> str:
    """Return the progress in one line, without the table of phases and the findings."""
    parts = [_position(progress)]
    if progress.recent:
        recent = duration(sum(progress.recent.values()))
        parts.append(f"Recent steps: {recent}, against {duration(sum(progress.whole_run.values()))} over the run")
    return printable(". ".join([*parts, *_stall(progress), *_lrs(progress), *_memory(progress)]) + ".")


def _position(progress: Progress) -> str:
    report = progress.report
    text = counted(report.steps, "step")
    if progress.planned_steps:
        text = f"{report.steps:,} of {counted(progress.planned_steps, 'step')}"
    if report.stage != "fit":
        text = f"{report.stage}, {text}"
    text += f" in {duration(report.wall_seconds)}"
    if report.world_size > 1:
        text += f" on {report.world_size:,} ranks"
    if progress.epoch is not None:
        text += f", epoch {progress.epoch:,}"
    if progress.seconds_left and not progress.stalled_in:
        text += f"; about {duration(progress.seconds_left)} left"
    return text


def _table(progress: Progress) -> list[str]:
    rows = [("step", sum(progress.recent.values()), sum(progress.whole_run.values()))]
    rows += [(f"  {name}", seconds, progress.whole_run[name]) for name, seconds in progress.recent.items()]
    lines = [f"{'mean of':<14}{'last ' + counted(progress.recent_steps, 'step'):>14}{'whole run':>14}"]
    return lines + [f"{name:<14}{duration(recent):>14}{duration(whole):>14}" for name, recent, whole in rows]


def _stall(progress: Progress) -> list[str]:
    return [f"The run has been in `{progress.stalled_in}` for a while"] if progress.stalled_in else []


def _lrs(progress: Progress) -> list[str]:
    named = [f"{lr:.3g} ({name})" for name, lr in list(progress.lrs.items())[:_SHOWN_LRS]]
    if len(progress.lrs) > _SHOWN_LRS:
        named.append(f"and {len(progress.lrs) - _SHOWN_LRS} more")
    return [f"LR: {', '.join(named)}"] if named else []


def _memory(progress: Progress) -> list[str]:
    parts = []
    for place, name in _PLACES.items():
        if place in progress.memory:
            size = progress.memory[place] + (progress.memory.get("workers", 0) if place == "host" else 0)
            limit = progress.report.memory.get(place, {}).get("limit_bytes")
            parts.append(f"{byte_size(size)} of {byte_size(limit)} {name}" if limit else f"{byte_size(size)} {name}")
    return [f"Memory: {', '.join(parts)}"] if parts else []
