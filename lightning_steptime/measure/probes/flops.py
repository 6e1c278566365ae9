"""Collects what the model FLOPs utilization (MFU) needs: the FLOPs of each step, and the GPU's peak rate.

A step's ``at_peak`` column is the microseconds that its FLOPs would take at that peak. A row holds one step's
columns. This is a probe: the run calls its ``on_*`` methods, and saves what ``facts`` returns.
"""

import math
import os
from collections.abc import Container
from numbers import Real

import torch
from torch import nn

from lightning_steptime.base.patches import AfterCall
from lightning_steptime.measure.probe import Probe, RunContext
from lightning_steptime.measure.probes.peak_flops import PEAK_TFLOPS
from lightning_steptime.record.buckets import Row
from lightning_steptime.record.schema import SettingFacts

_MIXED = {"bf16-mixed": "bf16", "16-mixed": "fp16"}
_FORMATS = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32", torch.float64: "fp64"}
# An `at_peak` longer than any run. It puts the MFU of all steps taken together above 100%, and then none is reported.
_VOIDS_THE_MFU = 10**14
_CUDNN_LAYERS = (
    nn.Conv1d,
    nn.Conv2d,
    nn.Conv3d,
    nn.ConvTranspose1d,
    nn.ConvTranspose2d,
    nn.ConvTranspose3d,
    nn.RNNBase,
)


class Flops(Probe):
    """Reads the module's ``flops_per_batch``, as Lightning's ThroughputMonitor does."""

    name = "the measuring of MFU"

    def on_setup(self) -> None:
        self._peak: int | None = None
        self._is_first_step = True
        self._autocast_formats: set[str | None] = set()
        is_gpu_training = self.run.device.is_cuda and self.loop.stage == "fit"
        self._peaks = PEAK_TFLOPS.get(self.run.device.name, {}) if is_gpu_training else {}
        if self._peaks and self.loop.precision().endswith("-true"):  # any autocast is then the user's own
            self.patches.observe(torch.autocast, "__enter__", self._before_autocast)

    def needs_every_step(self) -> bool:
        return bool(self._peaks)

    def on_step(self, row: Row) -> None:
        if self._is_first_step:  # a count that began later would be compared with the time of all steps
            self._is_first_step = False
            self._note_autocast()  # the user may have entered autocast around the whole fit
            if _flops_per_batch(self.loop.model()):
                self._peak = peak_flops(self.run)
        # Give up if the user's own autocast has used a number format whose peak rate is not the one assumed.
        if self._peak and any(self._peak_of(each) != self._peak for each in tuple(self._autocast_formats)):
            self._peak = None  # nothing tells how much of the step ran in which format
            row["at_peak"] = _VOIDS_THE_MFU
        if self._peak and (flops := _flops_per_batch(self.loop.model())):
            row["at_peak"] = round(row["batches"] * flops / self._peak * 1e6)

    def facts(self) -> SettingFacts:
        return {"peak_flops": self._peak} if self._peak else {}

    def _peak_of(self, number_format: str | None) -> int | None:
        """Return the card's FLOPs a second in that format, if it is known."""
        return round(self._peaks[number_format] * 1e12) if number_format in self._peaks else None

    def _before_autocast(self, *args: object) -> AfterCall:
        return lambda: self.guarded(self._note_autocast)  # it is called after `__enter__`, when autocast is on

    def _note_autocast(self) -> None:
        device_type = self.loop.device.type
        if not self.loop.is_validating() and torch.is_autocast_enabled(device_type):
            self._autocast_formats.add(_FORMATS.get(torch.get_autocast_dtype(device_type)))


def peak_flops(run: RunContext) -> int | None:
    """Return the card's FLOPs a second in the run's number format, if both are known."""
    peaks = PEAK_TFLOPS.get(run.device.name, {}) if run.device.is_cuda else {}
    number_format = _number_format(peaks, run.loop.precision(), run.loop.model())
    return round(peaks[number_format] * 1e12) if number_format in peaks else None


def _flops_per_batch(module: nn.Module) -> float | None:
    """Return ``flops_per_batch`` if it is a positive plain number. Reading a tensor could wait for the device."""
    flops = getattr(module, "flops_per_batch", None)
    return float(flops) if isinstance(flops, Real) and 0 < float(flops) < math.inf else None


def _number_format(peaks: Container[str], precision: str, module: nn.Module) -> str | None:
    """Return the number format that the module computes in, if it is known."""
    number_format = _format_of_weights(module) if precision.endswith("-true") else _MIXED.get(precision)
    return _format_of_float32(module) if number_format == "fp32" and "tf32" in peaks else number_format


def _format_of_weights(module: nn.Module) -> str | None:
    """Return the one format of all weights. Under ``32-true`` Lightning leaves a bfloat16 model as it is."""
    formats = {_FORMATS.get(weight.dtype) for weight in module.parameters()}
    return formats.pop() if len(formats) == 1 else None


def _format_of_float32(module: nn.Module) -> str | None:
    """Return the format in which a card with TF32 multiplies float32 tensors, or None if it may use both."""
    if os.environ.get("NVIDIA_TF32_OVERRIDE") == "0":
        return "fp32"
    if uses_tf32():
        return "tf32"
    # cuDNN has switches of its own, and they are on by default.
    return None if any(isinstance(layer, _CUDNN_LAYERS) for layer in module.modules()) else "fp32"


def uses_tf32() -> bool:
    """Tell whether products of float32 matrices may use TF32."""
    matmul = torch.backends.cuda.matmul
    # From torch 2.9, reading the older switch raises once the newer one has been set.
    return bool(matmul.fp32_precision == "tf32" if hasattr(matmul, "fp32_precision") else matmul.allow_tf32)
