"""Counts the loaders that are started inside a step, by the line that starts them."""

from collections import Counter

from lightning_steptime.measure.clock.marks import Span
from lightning_steptime.measure.probe import Probe
from lightning_steptime.record.buckets import Row
from lightning_steptime.record.schema import LoaderFacts

INNER_LOADER = Span("data", "inner_loader")
"""The time in a loader that the step itself has started."""

_RECORDED_LINES = 3


class LoaderStarts(Probe):
    """Records which lines start a loader inside a step, and in which steps. An adapter calls ``count``."""

    name = "the timing of loaders inside the step"

    def on_setup(self) -> None:
        self._starts: Counter[str] = Counter()
        self._has_started_one = False

    def on_step(self, row: Row) -> None:
        if self._has_started_one:
            row["loader_restart"] = 1
            self._has_started_one = False

    def facts(self) -> LoaderFacts:
        return {"loader_starts": dict(self._starts.most_common(_RECORDED_LINES))}

    def count(self, path: str, line: int) -> None:
        """Count a start by the line of the user's that calls ``iter(loader)``."""
        self._starts[f"{path}:{line}"] += 1
        self._has_started_one = True
