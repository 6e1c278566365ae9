"""Counts the DataLoaders that are started inside a step, by the line that calls ``iter(loader)``.

Such a loader pays for its start, and perhaps for new workers, in every step.
"""

import traceback
from collections import Counter

from torch.utils.data import DataLoader

from lightning_steptime.measure.clock.marks import Span
from lightning_steptime.measure.probe import Probe
from lightning_steptime.record.buckets import Row
from lightning_steptime.record.schema import LoaderFacts, LoaderSettings

INNER_LOADER = Span("data", "inner_loader")
"""The time in a loader that the step itself has started."""

_RECORDED_LINES = 3
_NOT_THE_CALLER = ("torch", "lightning_steptime", "tqdm", "accelerate", "lightning_fabric")


class LoaderStarts(Probe):
    """Records which lines start a loader inside a step, and in which steps. An adapter calls ``count``."""

    name = "the timing of loaders inside the step"

    def on_setup(self) -> None:
        self._starts: Counter[str] = Counter()
        self._has_started_one = False
        self.validation_loader: LoaderSettings | None = None
        """The settings of a plain loop's validation loader, which its adapter sets."""

    def on_step(self, row: Row) -> None:
        if self._has_started_one:
            row["loader_restart"] = 1
            self._has_started_one = False

    def facts(self) -> LoaderFacts:
        facts: LoaderFacts = {"loader_starts": dict(self._starts.most_common(_RECORDED_LINES))}
        return facts | {"evaluation_loaders": [self.validation_loader]} if self.validation_loader else facts

    def count(self) -> None:
        """Count one start, for the nearest caller outside torch and its wrappers. Call it inside ``iter(loader)``."""
        for frame, line in traceback.walk_stack(None):
            package = str(frame.f_globals.get("__name__")).partition(".")[0]
            if package in ("pytorch_lightning", "lightning"):
                if "fabric" not in str(frame.f_globals["__name__"]):
                    return  # Lightning itself has started the loader, as when it cycles the shorter of two
            elif package not in _NOT_THE_CALLER:
                if frame.f_code.co_name == "__iter__" and isinstance(frame.f_locals.get("self"), DataLoader):
                    continue  # a subclass that calls its parent
                self._starts[f"{frame.f_code.co_filename}:{line}"] += 1
                self._has_started_one = True
                return


def settings_of(loader: object) -> LoaderSettings | None:
    if not isinstance(loader, DataLoader):
        return None
    return {"num_workers": int(loader.num_workers), "persistent_workers": bool(loader.persistent_workers)}
