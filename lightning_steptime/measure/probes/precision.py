"""Measures how much slower than float32 the run's 16-bit number format is on its CPU.

A CPU that lacks instructions for the format emulates it, so that a setting meant for speed costs time.
"""

import torch

from lightning_steptime.measure.probe import Probe
from lightning_steptime.record.buckets import Row
from lightning_steptime.record.schema import SettingFacts

_FORMATS = {"bf16": torch.bfloat16, "16": torch.float16}
_AFTER_STEPS = 2  # by then torch has started its threads
_SIZE = 256  # large enough to be arithmetic alone, and only milliseconds even where the format is emulated
_TRIES = 6
_SLOW_NS = 5_000_000  # a product this slow is tried only twice


class Precision(Probe):
    """Times one small matrix product in both formats, once. It leaves the random generator's state alone."""

    name = "the timing of the number format"

    def on_setup(self) -> None:
        self._facts: SettingFacts = {}

    def on_start(self) -> None:
        self._format = _FORMATS.get(self.loop.precision().partition("-")[0])
        if self._format and self.loop.device.type == "cpu":
            self.due_steps = _AFTER_STEPS

    def after_due_step(self, steps: int, row: Row) -> None:
        self.due_steps = Probe.due_steps  # never again
        with torch.autocast("cpu", enabled=False):
            usual = self._time_product(torch.float32)
            if usual and self._format:
                self._facts["precision_slowdown"] = round(self._time_product(self._format) / usual, 2)

    def _time_product(self, number_format: torch.dtype) -> int:
        now = self.timeline.clock.now
        matrix = torch.ones(_SIZE, _SIZE, dtype=number_format, device="cpu")
        times = []
        for _ in range(_TRIES):
            began = now()
            torch.nn.functional.linear(matrix, matrix)
            times.append(now() - began)
            if len(times) > 1 and min(times) > _SLOW_NS:
                break
        return min(times)

    def facts(self) -> SettingFacts:
        return self._facts
