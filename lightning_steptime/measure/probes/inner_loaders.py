"""Loaders that the step itself reads. The wraps are process-wide, and act only inside the training thread's step."""

import inspect
import traceback
from collections import Counter
from threading import get_native_id
from typing import Any

from lightning_utilities.core.inheritance import get_all_subclasses
from torch.utils.data import DataLoader

from lightning_steptime.base import internals
from lightning_steptime.base.patches import AfterCall
from lightning_steptime.measure.clock.marks import Span
from lightning_steptime.measure.probe import Probe
from lightning_steptime.measure.probes.calls import span_observer
from lightning_steptime.record.buckets import Row
from lightning_steptime.record.schema import Facts

_INNER_LOADER = Span("data", "inner_loader")


class InnerLoaders(Probe):
    """Counts their time as `data`, and how often each line of the user's starts one."""

    name = "the timing of loaders inside the step"

    def on_setup(self) -> None:
        self._starts: Counter[str] = Counter()
        self._has_started = False

    def on_start(self) -> None:
        timeline = self.timeline
        enter = span_observer(timeline, _INNER_LOADER)

        def before_read(*args: Any, **kwargs: Any) -> AfterCall:
            return enter() if timeline.in_step else None

        def before_start(*args: Any, **kwargs: Any) -> AfterCall:
            if timeline.in_step and get_native_id() == timeline.thread:
                self.guarded(self._count_start)
            return before_read()

        for kind in {DataLoader, *get_all_subclasses(DataLoader)}:
            if inspect.isfunction(vars(kind).get("__iter__")):
                self.patches.observe(kind, "__iter__", before_start)
        for private in (internals.NEXT_BATCH, internals.SHUT_DOWN_WORKERS):
            self.patches.observe(private.owner(private.module()), private.name, before_read)

    def on_step(self, row: Row) -> None:
        if self._has_started:
            row["loader_restart"] = 1
            self._has_started = False

    def facts(self) -> Facts:
        return {"loader_starts": dict(self._starts.most_common(3))}

    def _count_start(self) -> None:
        for frame, line in traceback.walk_stack(None):
            package = str(frame.f_globals.get("__name__")).partition(".")[0]
            if package in ("pytorch_lightning", "lightning"):
                return  # Lightning's own, as when it cycles the shorter of two loaders
            if frame.f_code.co_name == "__iter__" and isinstance(frame.f_locals.get("self"), DataLoader):
                return  # a subclass that calls its parent, and was counted itself
            if package not in ("torch", "lightning_steptime", "tqdm"):
                self._starts[f"{frame.f_code.co_filename}:{line}"] += 1
                self._has_started = True
                return
