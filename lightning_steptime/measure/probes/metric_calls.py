"""Times a model's torchmetrics metrics. Their time also stays in the enclosing phase, such as ``forward``.

``patches.observe`` runs a function before each call, and what that returns after the call. Here both add a mark (a
timestamped event) to the run's timeline. Facts are values that describe the whole run.
"""

import sys
from collections.abc import Iterator
from functools import partial
from threading import get_native_id
from typing import TYPE_CHECKING, Any

import torch

from lightning_steptime.base import internals
from lightning_steptime.base.patches import AfterCall, Patches
from lightning_steptime.measure.clock.marks import METRIC_END, METRIC_START, Mark
from lightning_steptime.measure.probe import Probe
from lightning_steptime.record.schema import SettingFacts

if TYPE_CHECKING:
    from torchmetrics import Metric

MAX_METRICS = 256
_MAX_ITEMS = 256  # of a plain list or dict that may hold metrics


class Metrics(Probe):
    """Finds the model's metrics, and times their ``update``, ``compute``, ``forward`` and ``sync``.

    The first two are wrapped on each instance, which is safe since torchmetrics omits them from pickles and copies.
    """

    name = "the timing of metrics"

    def on_setup(self) -> None:
        self._known: dict[int, tuple[str, Metric]] = {}
        self._on_instances = self.patches.enter_context(Patches())
        self._has_wrapped_class = False
        self.patches.callback(self._known.clear)

    def on_start(self) -> None:
        self.on_epoch()

    def on_epoch(self) -> None:
        """Look for metrics again, since modules also make them in their hooks."""
        if "torchmetrics" not in sys.modules:  # it is slow to import, and without it the model has no metrics
            return
        # Reversed twice, so that a metric with several names keeps its first.
        found = {id(metric): (name, metric) for name, metric in reversed([*_metrics_in(self.loop.model(), "", set())])}
        found = dict([*reversed(found.items())][:MAX_METRICS])
        if found.keys() == self._known.keys():
            return
        if not self._has_wrapped_class:
            self._has_wrapped_class = True
            self._wrap_class()
        self._on_instances.close()
        self._known.clear()
        self._known.update(found)
        for name, metric in found.values():
            for part in ("update", "compute"):
                if callable(vars(metric).get(part)):
                    self._on_instances.observe(metric, part, partial(self._before_call, name, part))

    def facts(self) -> SettingFacts:
        traits = {name: _traits(metric) for name, metric in self._known.values()}
        return {"metric_traits": traits} if traits else {}

    def _wrap_class(self) -> None:
        """Wrap forward and sync on the ``Metric`` class, since a wrapper on an instance would go into its copies."""
        parts = {private.name: "forward" for private in internals.METRIC_FORWARDS}
        for method, part in (parts | {"sync": "sync"} if self.loop.world_size > 1 else parts).items():
            self.patches.observe(_metric_class(), method, partial(self._before_method, part))

    def _before_method(self, part: str, metric: "Metric", /, *args: Any, **kwargs: Any) -> AfterCall:
        known = self._known.get(id(metric))
        return self._before_call(known[0], part) if known else None

    def _before_call(self, name: str, part: str, /, *args: Any, **kwargs: Any) -> AfterCall:
        if get_native_id() != self.timeline.thread:  # only the training thread is timed
            return None
        self.timeline.mark(Mark(METRIC_START, (name, part)))
        return partial(self.timeline.mark, Mark(METRIC_END, None))


def _metric_class() -> type["Metric"]:
    return sys.modules["torchmetrics"].Metric  # type: ignore[no-any-return]


def _traits(metric: "Metric") -> list[str]:
    """Return the metric's class names and the speed-ups that it already uses, so that advice can leave those out."""
    base = _metric_class()
    classes = [kind.__name__ for kind in type(metric).__mro__ if issubclass(kind, base) and kind is not base]
    is_binned = getattr(metric, "thresholds", None) is not None
    if is_binned:
        classes.append("binned")
    if getattr(metric, "backend", "") == "faster_coco_eval":
        classes.append("faster_coco_eval")
    return classes


def _metrics_in(thing: object, name: str, seen: set[int]) -> Iterator[tuple[str, "Metric"]]:
    """Yield the outermost metrics, by their path of attributes and keys."""
    if isinstance(thing, _metric_class()):
        yield name, thing
        return
    parts: list[tuple[object, object]] = []
    if isinstance(thing, torch.nn.Module) and id(thing) not in seen:
        seen.add(id(thing))
        # Plain attributes are searched only on the model itself, whose name is empty.
        plain = [(key, value) for key, value in vars(thing).items() if not name and not key.startswith("_")]
        parts = [*torch.nn.Module.named_children(thing), *plain]
    elif type(thing) in (dict, list, tuple) and id(thing) not in seen and len(thing) <= _MAX_ITEMS:  # type: ignore[arg-type]
        seen.add(id(thing))
        parts = list(thing.items() if isinstance(thing, dict) else enumerate(thing))  # type: ignore[arg-type]
    for key, part in parts:
        yield from _metrics_in(part, f"{name}.{key}" if name else str(key), seen)
