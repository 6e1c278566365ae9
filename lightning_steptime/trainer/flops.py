"""The FLOPs of each step and the card's peak, for the model FLOPs utilization (MFU)."""

import torch

from lightning_steptime import internals
from lightning_steptime.faults import warnings_ignored
from lightning_steptime.measure.probe import Probe
from lightning_steptime.record.buckets import Row
from lightning_steptime.record.schema import Facts

_DTYPES = {"bf16": torch.bfloat16, "16": torch.float16, "32": torch.float32, "64": torch.float64}


class Flops(Probe):
    """Reads the module's ``flops_per_batch``, as Lightning's ThroughputMonitor does."""

    name = "the measuring of MFU"
    stages = ("fit",)

    def on_setup(self) -> None:
        self._peak: int | None = None

    def on_start(self) -> None:
        dtype = _DTYPES.get(str(self.run.trainer.precision).partition("-")[0])
        if not (self.run.device.is_cuda and dtype and hasattr(self.run.module, "flops_per_batch")):
            return
        try:
            peak_of = internals.PEAK_FLOPS.get()
        except ImportError:  # before Lightning 2.2
            return
        with warnings_ignored():  # of a card that it does not know
            self._peak = peak_of(torch.device("cuda", self.run.device.torch_device.index), dtype)

    def needs_steps(self) -> bool:
        return bool(self._peak)

    def on_step(self, row: Row) -> None:
        if self._peak and isinstance(flops := getattr(self.run.module, "flops_per_batch", None), int | float):
            row["at_peak"] = round(row["batches"] * flops / self._peak * 1e6)

    def facts(self) -> Facts:
        return {"peak_flops": self._peak} if self._peak else {}
