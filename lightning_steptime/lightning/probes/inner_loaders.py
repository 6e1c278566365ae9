"""Times the loaders that a step reads by itself, for which Lightning has no hook."""

import inspect
import traceback
from threading import get_native_id
from typing import Any

from lightning_utilities.core.inheritance import get_all_subclasses
from torch.utils.data import DataLoader

from lightning_steptime.base import internals
from lightning_steptime.base.patches import AfterCall
from lightning_steptime.measure.probes.calls import span_observer
from lightning_steptime.measure.probes.loader_starts import INNER_LOADER, LoaderStarts


class InnerLoaders(LoaderStarts):
    """Counts their time as `data`. The wraps are process-wide, and act only inside the training thread's step."""

    def on_start(self) -> None:
        self._enter = span_observer(self.timeline, INNER_LOADER)
        for kind in {DataLoader, *get_all_subclasses(DataLoader)}:
            if inspect.isfunction(vars(kind).get("__iter__")):
                self.patches.observe(kind, "__iter__", self._before_start)
        for private in (internals.NEXT_BATCH, internals.SHUT_DOWN_WORKERS):
            self.patches.observe_private(private, self._before_read)

    def _before_read(self, *args: Any, **kwargs: Any) -> AfterCall:
        return self._enter() if self.timeline.in_step else None

    def _before_start(self, *args: Any, **kwargs: Any) -> AfterCall:
        if self.timeline.in_step and get_native_id() == self.timeline.thread:
            self.guarded(self._count_if_users)
        return self._before_read()

    def _count_if_users(self) -> None:
        for frame, line in traceback.walk_stack(None):
            package = str(frame.f_globals.get("__name__")).partition(".")[0]
            if package in ("pytorch_lightning", "lightning"):
                return  # Lightning's own, as when it cycles the shorter of two loaders
            if frame.f_code.co_name == "__iter__" and isinstance(frame.f_locals.get("self"), DataLoader):
                return  # a subclass that calls its parent, and was counted itself
            if package not in ("torch", "lightning_steptime", "tqdm"):
                self.count(frame.f_code.co_filename, line)
                return
