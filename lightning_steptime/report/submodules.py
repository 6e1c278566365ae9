"""Estimates the time of each of the model's submodules, and picks the few that explain most of it."""

from collections.abc import Mapping
from itertools import accumulate

from lightning_steptime.record.buckets import COMPUTE_BUCKETS, MICROSECONDS, MODULE, under

Modules = dict[str, dict[str, float]]
"""By path, the seconds in `forward` and `backward`. A submodule's include those of its own submodules."""

# These two are shares of the model's time.
_LARGE_FROM = 0.2
_SHOWN_FROM = 0.05
# A submodule is replaced by its children if they explain this much of it. A large one says too little by itself.
_EXPLAINED_IF_LARGE = 0.6
_EXPLAINED_IF_SMALL = 0.9
_MOST_SHOWN = 5


def module_seconds(totals: dict[str, float]) -> Modules:
    """Divide the run's forward and backward seconds among the submodules, in the proportions of the traced steps.

    Parents come before their children.
    """
    modules: Modules = {}
    for bucket in COMPUTE_BUCKETS:
        traced = under(f"{MODULE}{bucket}/", totals)
        scale = totals.get(bucket, 0) / MICROSECONDS / (sum(traced.values()) or 1)
        for path, microseconds in sorted(traced.items()):
            while path:  # a traced time leaves out the children's, so add it to each ancestor too
                seconds = modules.setdefault(path, dict.fromkeys(COMPUTE_BUCKETS, 0.0))
                seconds[bucket] += microseconds * scale
                path = path.rpartition(".")[0]
    if not any(seconds["backward"] for seconds in modules.values()):  # there was none, or it was not seen
        modules = {path: {"forward": seconds["forward"]} for path, seconds in modules.items()}
    return dict(sorted(modules.items(), key=lambda item: item[0].split(".")))


def totals_of(modules: Modules) -> dict[str, float]:
    return {path: sum(seconds.values()) for path, seconds in modules.items()}


def by_share(modules: Modules) -> Modules:
    """Return the submodules with each parent before its children, and the costliest of siblings first."""
    times = totals_of(modules)

    def order(path: str) -> list[tuple[float, str]]:
        return [(-times.get(each, 0), each) for each in accumulate(path.split("."), "{}.{}".format)]

    return {path: modules[path] for path in sorted(modules, key=order)}


def leading(times: Mapping[str, float], whole: float) -> list[str]:
    """Return the paths of the costliest submodules, none of which contains another. ``whole`` is the model's time.

    It walks down from the top level, and replaces a submodule by its notable children if they have most of its time.
    """

    def parts_of(parent: str) -> list[str]:
        return [path for path in times if path.rpartition(".")[0] == parent]

    chosen = []
    waiting = parts_of("")
    for path in waiting:  # the list grows during the loop
        parts = [part for part in parts_of(path) if times[part] >= _SHOWN_FROM * whole]
        covered = sum(times[part] for part in parts)
        enough = _EXPLAINED_IF_LARGE if times[path] >= _LARGE_FROM * whole else _EXPLAINED_IF_SMALL
        if parts and covered >= enough * times[path]:
            waiting += parts
        elif times[path] >= _SHOWN_FROM * whole > 0:
            chosen.append(path)
    return sorted(chosen, key=lambda path: -times[path])[:_MOST_SHOWN]
