"""Counts the updates that a gradient scaler skips. Lightning steps the scheduler for them all the same."""

from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from lightning_steptime.findings import Finding
from lightning_steptime.measure.patches import Function, Patches, untraced

_FIRST_SKIPS = 24  # the scale starts high on purpose, and is halved at each skip
_MIN_SKIPS, _MIN_SHARE = 10, 0.1
_MAX_UNREAD = 1000


class ScalerCheck:
    """Watches one ``GradScaler``."""

    def __init__(self, scaler: Any, patches: Patches, report: Callable[[Finding], object], guarded: Function) -> None:
        self._report = report
        self._outcome: bool | torch.Tensor = False
        self._unread: list[bool | torch.Tensor] = []
        self._updates = self._skipped = self._skipped_at_first = 0

        def watching(step: Function) -> Function:
            def watched(*args: Any, **kwargs: Any) -> Any:
                self._outcome = True
                result = step(*args, **kwargs)
                guarded(self._count)
                return result

            return untraced(watched)

        patches.wrap(scaler, "step", watching)
        patches.callback(
            register_optimizer_step_post_hook(
                untraced(lambda optimizer, *_: guarded(self._after_step, optimizer))
            ).remove
        )

    def _after_step(self, optimizer: Any) -> None:
        # A fused optimizer is always called, and skips by a flag on the device.
        flag = vars(optimizer).get("found_inf")
        self._outcome = flag if isinstance(flag, torch.Tensor) else False

    def _count(self) -> None:
        self._unread.append(self._outcome)
        if not getattr(self._outcome, "is_cuda", False) or len(self._unread) >= _MAX_UNREAD:  # reading waits for it
            self.judge()

    def judge(self) -> None:
        for skipped in map(bool, self._unread):
            self._skipped_at_first += skipped and self._skipped == self._updates
            self._skipped, self._updates = self._skipped + skipped, self._updates + 1
        self._unread.clear()
        later = self._skipped - min(self._skipped_at_first, _FIRST_SKIPS)
        if later >= max(_MIN_SKIPS, _MIN_SHARE * self._updates):
            self._report(
                Finding(
                    "lr-skipped-updates",
                    "warning",
                    f"The gradient scaler skipped {self._skipped:,} of {self._updates:,} updates, whose gradients "
                    "were not finite. Those batches taught nothing, and still count as steps.",
                    'Use precision="bf16-mixed", which needs no scaler, or find what overflows in float16.',
                    {"causes": ["scaler"], "skipped": self._skipped, "updates": self._updates},
                )
            )
