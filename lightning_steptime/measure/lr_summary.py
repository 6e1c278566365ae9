"""Summarizes the LRs of an optimizer that has too many parameter groups to log each."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

MAX_GROUPS = 16
"""A chart with more curves cannot be read, and each curve costs time in every step and space in every log."""
SUMMARY_NAMES = ("lowest", "highest")


def lowest_and_highest(lrs: list[Any]) -> list[Any]:
    """Return the two extremes, or None twice if no group has an LR. Copies from a GPU are compared only when read."""
    known = [lr for lr in lrs if lr is not None]
    if not known:
        return [None, None]
    if set(map(type, known)) == {float}:
        return [min(known), max(known)]
    return [_Extreme(min, known), _Extreme(max, known)]


class _Extreme:
    """The lowest or the highest of some LRs whose copies from a GPU may not have finished yet."""

    def __init__(self, choose: Callable[..., float], lrs: list[Any]) -> None:
        self._choose = choose
        self._lrs = lrs

    def __float__(self) -> float:
        return self._choose(map(float, self._lrs))


def summarized(lrs: dict[str, float]) -> dict[str, float]:
    """Return the LRs to log. An optimizer with more than ``MAX_GROUPS`` groups gets only its lowest and highest.

    The keys are ``<family>/<optimizer>/<group>``, such as ``lr_expected/Adam/pg1``.
    """
    if len(lrs) <= MAX_GROUPS:
        return lrs
    keys_by_optimizer: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for key in lrs:
        keys_by_optimizer[tuple(key.split("/", 2)[:2])].append(key)
    summary: dict[str, float] = {}
    for (family, optimizer), keys in keys_by_optimizer.items():
        if len(keys) <= MAX_GROUPS:
            summary |= {key: lrs[key] for key in keys}
        else:
            values = [lrs[key] for key in keys]
            for name, lr in zip(SUMMARY_NAMES, (min(values), max(values)), strict=True):
                summary[f"{family}/{optimizer}/{name}"] = lr
    return summary
