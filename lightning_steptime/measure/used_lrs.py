"""Records the LRs that each update really used."""

import weakref
from collections import deque
from itertools import islice, zip_longest
from typing import Any

import numpy as np

from lightning_steptime.base.device import Device
from lightning_steptime.lightning import loops
from lightning_steptime.lightning.namespaces import Trainer
from lightning_steptime.lightning.updates import group_names, optimizer_name, read_lr
from lightning_steptime.measure.lr_summary import MAX_GROUPS, SUMMARY_NAMES, lowest_and_highest
from lightning_steptime.record.lr_curve import CurveRecorder, LRCurve

_CHANGES_AT_ONCE = 256  # numpy's cost for each call is then small beside its work

_Change = tuple[int, list[Any]]
"""An update's index, and the LRs that it was the first to use."""


class UsedLRs:
    """Holds one optimizer's LR curves, and does not keep that optimizer alive.

    An update only appends its LRs if they are new; the rest is done in bulk. Groups with the same curve share it.
    The curves are those of the first groups, up to ``MAX_GROUPS`` different ones.
    """

    def __init__(self, trainer: Trainer, optimizer: Any, is_summary: bool = False) -> None:
        """With ``is_summary`` there are two curves, the lowest and the highest LR, instead of one for each group."""
        self.is_summary = is_summary
        self.names: list[str] = []
        """The names of the LRs that ``after_update`` returns."""
        self._trainer = trainer
        self._last: list[Any] = []
        self._changes: list[_Change] = []
        self._copying: deque[tuple[Any, list[_Change]]] = deque()  # each with the event that follows its copies
        self._device: Device | None = None
        self._recorders: list[CurveRecorder] = []
        self._max_recorded_groups: int | None = None
        self.follow(optimizer)
        self._end = self.updates

    def follow(self, optimizer: Any) -> None:
        """Continue the curves with this optimizer, from the update that is being made."""
        trainer = self._trainer
        self._optimizer = weakref.ref(optimizer)
        is_alone = len(trainer.optimizers) == 1 and trainer.global_step
        # Under automatic optimization, `global_step` has not yet counted the update that is being made.
        self.updates: int = trainer.global_step if is_alone else loops.logging_step(trainer)
        self._name_curves(optimizer)

    @property
    def optimizer(self) -> Any:
        """The optimizer, or None once it has been freed."""
        return self._optimizer()

    def _name_curves(self, optimizer: Any) -> None:
        optimizers = self._trainer.optimizers
        if self.is_summary:
            self.names = [f"{optimizer_name(optimizer, optimizers)}/{name}" for name in SUMMARY_NAMES]
        else:
            self.names = group_names(optimizer, optimizers)

    def after_update(self) -> list[Any]:
        """Count an update, and return its LRs. One on a GPU is a copy that may not have finished."""
        optimizer = self.optimizer
        lrs = [lr if type(lr := group.get("lr")) is float else self._read(lr) for group in optimizer.param_groups]
        if self.is_summary:
            lrs = lowest_and_highest(lrs)
        elif len(lrs) != len(self.names):
            self._name_curves(optimizer)
        if self._device or lrs != self._last:
            self._last = lrs
            self._changes.append((self.updates, lrs))
        self.updates += 1
        if len(self._changes) >= _CHANGES_AT_ONCE:
            self._take_in()
        return lrs

    def _read(self, lr: Any) -> Any:
        if getattr(lr, "is_cuda", False) and not self._device:
            self._device = Device(self._trainer.strategy.root_device)
        return read_lr(lr)

    def _take_in(self, wait: bool = False) -> None:
        if self._device and self._device.is_capturing():
            return
        if self._changes:
            self._copying.append((self._device.recorded_event() if self._device else None, self._changes))
            self._changes = []
        while self._copying and _has_finished(self._copying[0][0], wait):
            self._record(self._copying.popleft()[1])
        self._end = self._copying[0][1][0][0] if self._copying else self.updates

    def _record(self, changes: list[_Change]) -> None:
        updates = np.array([update for update, _ in changes], dtype=float)
        recorders: list[CurveRecorder] = []
        continued: dict[tuple[CurveRecorder | None, tuple[Any, ...]], CurveRecorder] = {}
        columns = zip_longest(*(lrs for _, lrs in changes))
        for group, column in enumerate(islice(columns, self._max_recorded_groups)):
            before = self._recorders[group] if group < len(self._recorders) else None
            if (before, column) not in continued:
                if len(continued) == MAX_GROUPS:
                    self._max_recorded_groups = group
                    del self._recorders[group:]
                    break
                recorder = continued[before, column] = before.copy() if before else CurveRecorder()
                if known := [index for index, lr in enumerate(column) if lr is not None]:
                    recorder.add(updates[known], np.array([float(column[index]) for index in known]))
            recorders.append(continued[before, column])
        self._recorders[: len(recorders)] = recorders

    def curves(self, wait: bool = False) -> dict[str, LRCurve]:
        """Return the curves by the groups' names. ``wait`` is for the run's end, and waits for LRs on a GPU."""
        self._take_in(wait)
        curves = {recorder: recorder.curve(self._end) for recorder in set(self._recorders) if recorder.has_levels}
        return {name: curves[each] for name, each in zip(self.names, self._recorders, strict=False) if each in curves}


def _has_finished(event: Any, wait: bool) -> bool:
    if event is not None and wait:
        event.synchronize()
    return event is None or bool(event.query())
