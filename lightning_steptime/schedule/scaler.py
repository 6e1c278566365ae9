"""Warns if a gradient scaler skips many updates, as it does without a word when float16 gradients overflow.

A skipped update teaches nothing, and the scheduler is usually stepped for it all the same.
"""

from collections.abc import Callable
from typing import Any

import torch

from lightning_steptime.base import internals
from lightning_steptime.base.patches import Function, Patches, never_compiled
from lightning_steptime.findings import Finding

_FIRST_SKIPS = 24  # excused at the start, where the scale is too high on purpose and is halved at each skip
# A scaler skips an update now and then by design, each time that it tries a higher scale.
_MIN_SKIPS = 10
_MIN_SHARE = 0.1
_MAX_UNREAD = 1000  # updates whose flags are kept on a GPU before they are read


class ScalerCheck:
    """Counts the updates that one ``GradScaler`` skips, by wrapping its ``step``.

    Reading a flag on a GPU would stall the training, so the flags pile up until ``judge`` reads them. The owner calls
    it at the run's end, and may do so sooner. ``guarded(function, *args)`` keeps our errors out of the training.
    """

    def __init__(self, scaler: Any, patches: Patches, report: Callable[[Finding], object], guarded: Function) -> None:
        self._report = report
        self._found_inf = getattr(scaler, internals.FOUND_INF.name)
        self._unread: list[list[torch.Tensor]] = []
        self._updates = 0
        self._skipped = 0
        self._skipped_at_first = 0  # before the first update that was made

        def watching(step: Function) -> Function:
            def watched(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
                result = step(optimizer, *args, **kwargs)
                guarded(self._count, optimizer)
                return result

            return never_compiled(watched)

        if scaler.is_enabled():
            patches.wrap(scaler, "step", watching)

    def _count(self, optimizer: Any) -> None:
        """Keep this update's ``found_inf`` flags, one for each device, which say whether it was skipped."""
        flags = list(self._found_inf(optimizer).values())
        self._unread.append(flags)
        if all(flag.is_cpu for flag in flags) or len(self._unread) >= _MAX_UNREAD:
            self.judge()

    def judge(self) -> None:
        """Read the flags kept so far, and report if too many updates were skipped."""
        for skipped in map(any, self._unread):
            if skipped:
                if self._skipped == self._updates:
                    self._skipped_at_first += 1
                self._skipped += 1
            self._updates += 1
        self._unread.clear()
        unexcused = self._skipped - min(self._skipped_at_first, _FIRST_SKIPS)
        if unexcused >= max(_MIN_SKIPS, _MIN_SHARE * self._updates):
            self._report(
                Finding(
                    "lr-skipped-updates",
                    "warning",
                    f"The gradient scaler skipped {self._skipped:,} of {self._updates:,} updates, whose gradients "
                    "were not finite. Those batches taught nothing, and still count as steps.",
                    "Use bfloat16 (bf16-mixed), which needs no scaler, or find what overflows in float16.",
                    {"causes": ["scaler"], "skipped": self._skipped, "updates": self._updates},
                )
            )
