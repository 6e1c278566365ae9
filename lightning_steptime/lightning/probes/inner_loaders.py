"""Times the loaders that the user's code reads by itself during the steps, for which Lightning has no hook."""

import inspect
from threading import get_native_id
from typing import Any

from lightning_utilities.core.inheritance import get_all_subclasses
from torch.utils.data import DataLoader

from lightning_steptime.base import internals
from lightning_steptime.base.patches import AfterCall
from lightning_steptime.measure.probes.calls import span_observer
from lightning_steptime.measure.probes.loader_starts import INNER_LOADER, LoaderStarts


class InnerLoaders(LoaderStarts):
    """Counts the time in inner loaders as `data`, which would otherwise pass for the model's own time.

    A loader is inner if the step reads it, or if the data set of Lightning's loader does. The ``_before_*`` methods run
    before every DataLoader's start, fetch and shutdown. Each returns a function to call afterwards, or None.
    """

    def on_start(self) -> None:
        self._enter = span_observer(self.timeline, INNER_LOADER)  # starts the timing, and returns what ends it
        self._outermost: object = None  # the iterator that Lightning itself is reading right now
        self._is_starting = False
        for kind in {DataLoader, *get_all_subclasses(DataLoader)}:
            if inspect.isfunction(vars(kind).get("__iter__")):
                self.patches.observe(kind, "__iter__", self._before_start)
        self.patches.observe_private(internals.NEXT_BATCH, self._before_fetch)
        self.patches.observe_private(internals.SHUT_DOWN_WORKERS, self._before_shutdown)

    def _is_inner(self) -> bool:
        return (self.timeline.in_step or self._outermost is not None) and get_native_id() == self.timeline.thread

    def _before_shutdown(self, iterator: object) -> AfterCall:
        return self._enter() if self._is_inner() and iterator is not self._outermost else None

    def _before_fetch(self, iterator: object) -> AfterCall:
        if self._is_inner():
            return self._enter()
        if get_native_id() != self.timeline.thread:
            return None
        self._outermost = iterator
        return self._after_fetch

    def _after_fetch(self) -> None:
        self._outermost = None

    def _before_start(self, *args: Any, **kwargs: Any) -> AfterCall:
        if self._is_starting or not self._is_inner():  # a subclass may call its parent
            return None
        self._is_starting = True
        self.guarded(self.count)  # notes which line of the user's has started the loader
        leave = self._enter()

        def after_start() -> None:
            self._is_starting = False
            if leave:
                leave()

        return after_start
