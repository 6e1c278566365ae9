"""Records the learning rates (LRs) that each optimizer update really used, for logging and for checking schedules.

What a scheduler reports is not enough, since a hook or the user's own code may change the LR after the scheduler.
So the LRs are read from the optimizer's parameter groups after each update.

A run has one ``LRReader``, which keeps a ``UsedLRs`` for each optimizer, which keeps a curve (the LR by update) for
each parameter group. The curves' names, such as ``Adam/pg1``, are made here too. More than ``MAX_GROUPS`` curves would
be unreadable in a chart, so an optimizer with more groups gets a summary: ``Adam/lowest`` and ``Adam/highest``.

An LR may be a tensor on a GPU. To avoid synchronizing, such an LR is copied to the CPU without blocking, and its value
is read later.
"""

import weakref
from collections import Counter, deque
from collections.abc import Sequence
from itertools import islice, zip_longest
from typing import Any

import numpy as np
import torch

from lightning_steptime.base.device import Device
from lightning_steptime.measure.lr_summary import MAX_GROUPS, SUMMARY_NAMES, lowest_and_highest
from lightning_steptime.record.lr_curve import CurveRecorder, LRCurve

_CHANGES_AT_ONCE = 256  # numpy's cost for each call is then small beside its work

_Change = tuple[int, list[Any]]
"""An update's index, and the LRs that it was the first to use."""


def optimizer_name(optimizer: Any, optimizers: Sequence[Any]) -> str:
    """Return the optimizer's name as LearningRateMonitor gives it: ``Adam``, and ``Adam-1`` for a second one."""
    alike = [other for other in optimizers if type(other).__name__ == type(optimizer).__name__]
    position = next((index for index, other in enumerate(alike) if other is optimizer), 0)
    return type(optimizer).__name__ + (f"-{position}" if position else "")


def group_names(optimizer: Any, optimizers: Sequence[Any]) -> list[str]:
    """Return a name for each parameter group.

    A sole unnamed group is ``Adam``. Otherwise a group is ``Adam/head`` if it has the name "head", or else goes by its
    position, as in ``Adam/pg2``. A second group named "head" is ``Adam/head-1``.
    """
    prefix = optimizer_name(optimizer, optimizers)
    groups = optimizer.param_groups
    if len(groups) == 1 and "name" not in groups[0]:
        return [prefix]
    seen: Counter[str] = Counter()
    names = []
    for position, group in enumerate(groups, start=1):
        name = str(group.get("name", f"pg{position}"))
        names.append(f"{prefix}/{name}" + (f"-{seen[name]}" if seen[name] else ""))
        seen[name] += 1
    return names


def read_lr(lr: Any) -> Any:
    """Return the LR as a float, or None if there is none or it cannot be read during CUDA graph capture.

    For an LR on a GPU, ``float`` would synchronize, so the result is a CPU tensor from a non-blocking copy. It is valid
    only once the GPU has finished that copy.
    """
    if isinstance(lr, torch.Tensor) and lr.is_cuda:
        return None if Device.is_capturing() else lr.detach().to("cpu", non_blocking=True)
    return None if lr is None else float(lr)


class LRReader:
    """The LR curves of all optimizers of a run.

    Call ``read`` after each ``optimizer.step()``, and ``curves`` at any time. If the user replaces an optimizer by one
    whose curves have the same names, the new one continues the old curves.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._current: dict[str, UsedLRs] = {}  # by the optimizer's name
        self._replaced: dict[tuple[str, ...], UsedLRs] = {}  # no longer updated; by the names of their curves

    def read(self, optimizer: Any, optimizers: Sequence[Any], update: int) -> "UsedLRs":
        """Record the LRs of the update that ``optimizer`` has just made, and return that optimizer's ``UsedLRs``.

        Call it before any scheduler is stepped. ``optimizers`` are all of the run's optimizers, which decide the names.
        ``update`` is the update's index from 0. It only sets the counter when an optimizer's curves start or resume.
        """
        # For a sole optimizer both branches give the same name. The first saves a call in every update.
        name = type(optimizer).__name__ if len(optimizers) == 1 else optimizer_name(optimizer, optimizers)
        is_summary = len(optimizer.param_groups) > MAX_GROUPS
        used = self._current.get(name)
        if used is None or used.optimizer is not optimizer or used.is_summary != is_summary:
            # The optimizer is new, or has replaced another, or its number of groups has crossed MAX_GROUPS.
            if used:
                self._replaced[tuple(used.names)] = used
            fresh = UsedLRs(optimizer, optimizers, update, self._device, is_summary)
            # If earlier curves have the same names, they are continued, and `fresh` has served only to give the names.
            used = self._replaced.pop(tuple(fresh.names), fresh)
            self._current[name] = used
            used.follow(optimizer, update)  # continued curves still have their earlier optimizer and count of updates
        used.after_update(optimizers)
        return used

    def curves(self, wait: bool = False) -> dict[str, LRCurve]:
        """Return all curves by name. ``wait`` is for the run's end, and waits for LRs that are on a GPU."""
        curves: dict[str, LRCurve] = {}
        for used in (*self._replaced.values(), *self._current.values()):
            curves |= used.curves(wait)
        return curves


class UsedLRs:
    """One optimizer's latest LRs and LR curves. It does not keep the optimizer alive.

    ``LRReader`` calls ``after_update``. Its callers then read ``names``, ``latest``, ``by_group`` and ``updates``.
    To keep an update cheap, its LRs reach the curves in three stages:

    1. ``after_update`` appends them to ``_changes``, unless they are known to equal those of the update before.
    2. When that list is full or ``curves`` is called, it moves to ``_copying`` until its copies from a GPU finish.
    3. ``_record`` then adds the whole list to ``_recorders``, which build the curves.
    """

    def __init__(
        self, optimizer: Any, optimizers: Sequence[Any], update: int, device: torch.device, is_summary: bool = False
    ) -> None:
        """With ``is_summary`` there are two curves, the lowest and the highest LR, instead of one for each group."""
        self.is_summary = is_summary
        self.names: list[str] = []
        """The names of the curves, such as ``Adam/pg1``."""
        self.by_group: list[Any] = []
        """The last update's LR in each parameter group, as ``read_lr`` gives it."""
        self.latest: list[Any] = []
        """The last update's LR for each of ``names``. It differs from ``by_group`` only with ``is_summary``."""
        self._torch_device = device
        self._changes: list[_Change] = []
        self._copying: deque[tuple[Any, list[_Change]]] = deque()  # (a CUDA event after the copies, the changes)
        self._gpu: Device | None = None  # set once an LR is found on a GPU
        # A recorder builds one curve in bounded memory. There is one for each of `names`, but groups may share one.
        self._recorders: list[CurveRecorder] = []
        self._max_recorded_groups: int | None = None  # None for all groups; see `_record`
        self.follow(optimizer, update)
        self._name_curves(optimizer, optimizers)
        self._known_until = self.updates  # the index of the first update that the curves do not cover

    def follow(self, optimizer: Any, update: int) -> None:
        """Continue the curves with this optimizer, whose next update has this index."""
        self._optimizer = weakref.ref(optimizer)
        self.updates = update
        """The index of the optimizer's next update."""

    @property
    def optimizer(self) -> Any:
        """The optimizer, or None once it has been freed."""
        return self._optimizer()

    def _name_curves(self, optimizer: Any, optimizers: Sequence[Any]) -> None:
        if self.is_summary:
            self.names = [f"{optimizer_name(optimizer, optimizers)}/{name}" for name in SUMMARY_NAMES]
        else:
            self.names = group_names(optimizer, optimizers)

    def after_update(self, optimizers: Sequence[Any]) -> None:
        """Count an update, and read its LRs."""
        optimizer = self.optimizer
        # A plain float is the usual case, and needs no call.
        lrs = [lr if type(lr := group.get("lr")) is float else self._read(lr) for group in optimizer.param_groups]
        self.by_group = lrs
        if self.is_summary:
            lrs = lowest_and_highest(lrs)
        elif len(lrs) != len(self.names):  # a parameter group was added or removed
            self._name_curves(optimizer, optimizers)
        # Copies from a GPU may be unfinished and cannot be compared, so with those every update counts as a change.
        if self._gpu or lrs != self.latest:
            self.latest = lrs
            self._changes.append((self.updates, lrs))
        self.updates += 1
        if len(self._changes) >= _CHANGES_AT_ONCE:
            self._extend_curves()

    def _read(self, lr: Any) -> Any:
        """Return what ``read_lr`` gives, and note whether the LR is on a GPU."""
        if getattr(lr, "is_cuda", False) and not self._gpu:
            self._gpu = Device(self._torch_device)
        return read_lr(lr)

    def _extend_curves(self, wait: bool = False) -> None:
        """Add the buffered LR changes to the curves, as far as their copies from a GPU have finished."""
        if self._gpu and self._gpu.is_capturing():  # our event would become part of the user's CUDA graph
            return
        if self._changes:
            self._copying.append((self._gpu.recorded_event() if self._gpu else None, self._changes))
            self._changes = []
        while self._copying:
            event, changes = self._copying[0]
            if not _has_finished(event, wait):
                first_unread_update, _ = changes[0]
                self._known_until = first_unread_update
                return
            _, changes = self._copying.popleft()
            self._record(changes)
        self._known_until = self.updates

    def _record(self, changes: list[_Change]) -> None:
        """Add these changes to each group's curve.

        Groups often have equal LRs, so they share a recorder for as long as they do, and the work is done once.
        Say that three groups have shared the recorder R, and the changes are (7, [.1, .1, .5]) and (8, [.2, .2, .5]):

            group   recorder so far   LRs at updates 7 and 8   recorder from now on
            0       R                 (.1, .2)                 A, a copy of R with these LRs added
            1       R                 (.1, .2)                 A again, since the first two columns match group 0's
            2       R                 (.5, .5)                 B, another copy of R

        There are at most ``MAX_GROUPS`` different recorders. The first group that would need one more loses its curve
        permanently, and so do the groups after it.
        """
        updates = np.array([update for update, _ in changes], dtype=float)
        new_recorders: list[CurveRecorder] = []
        # Maps (recorder so far, LRs) to the recorder from now on, as in the table above.
        successors: dict[tuple[CurveRecorder | None, tuple[Any, ...]], CurveRecorder] = {}
        # Transpose the changes. A group's LR is None in a change from before the group was added.
        lrs_by_group = zip_longest(*(lrs for _, lrs in changes))
        for group, group_lrs in enumerate(islice(lrs_by_group, self._max_recorded_groups)):
            so_far = self._recorders[group] if group < len(self._recorders) else None  # None for a new group
            if (so_far, group_lrs) not in successors:
                if len(successors) == MAX_GROUPS:
                    self._max_recorded_groups = group
                    del self._recorders[group:]
                    break
                # Work on a copy, since a later group may share `so_far` and go on with other LRs.
                recorder = successors[so_far, group_lrs] = so_far.copy() if so_far else CurveRecorder()
                if with_lr := [index for index, lr in enumerate(group_lrs) if lr is not None]:
                    recorder.add(updates[with_lr], np.array([float(group_lrs[index]) for index in with_lr]))
            new_recorders.append(successors[so_far, group_lrs])
        self._recorders[: len(new_recorders)] = new_recorders  # any further recorders are those of removed groups

    def curves(self, wait: bool = False) -> dict[str, LRCurve]:
        """Return the curves by the groups' names. ``wait`` is for the run's end, and waits for LRs on a GPU."""
        self._extend_curves(wait)
        # Build a shared recorder's curve only once. A recorder that has never been given an LR has no levels or curve.
        with_lrs = [recorder for recorder in set(self._recorders) if recorder.has_levels]
        curves = {recorder: recorder.curve(self._known_until) for recorder in with_lrs}
        return {name: curves[each] for name, each in zip(self.names, self._recorders, strict=False) if each in curves}


def _has_finished(event: Any, wait: bool) -> bool:
    """Tell whether the GPU has finished the copies before this CUDA event. None means that there were no copies."""
    if event is not None and wait:
        event.synchronize()
    return event is None or bool(event.query())
