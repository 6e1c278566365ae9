"""Records a run's versions and settings as plain data, so that the advice can fit them."""

import os
import platform
import sys
import time
from threading import get_native_id
from typing import Any

import torch

from lightning_steptime import __version__
from lightning_steptime.base.device import Device
from lightning_steptime.measure.loop import Loop
from lightning_steptime.measure.probe import Probe
from lightning_steptime.measure.probes.cores import cores_per_rank, emulates_half_precision, processor_name
from lightning_steptime.measure.tracing.frames import UserCode
from lightning_steptime.record.buckets import Row
from lightning_steptime.record.schema import SettingFacts, Settings


class RunSettings(Probe):
    """Records versions and settings, and whether anomaly detection has been seen to be on."""

    name = "the record of settings"

    def on_setup(self) -> None:
        self._facts: SettingFacts = {"detect_anomaly": False}

    def on_start(self) -> None:
        self._facts["settings"] = _describe(self.loop, self.run.device)
        self._cpu_times = time.process_time(), time.thread_time()
        self.due_steps = 2

    def after_due_step(self, steps: int, row: Row) -> None:
        """Read the precision and the gradient accumulation again. A plain loop's first update may not show them."""
        self.due_steps = Probe.due_steps  # never again
        self._facts["settings"] = self._facts["settings"] | _precision(self.loop, self.run.device)
        if batches := self.loop.settings().get("accumulate_grad_batches"):
            self._facts["settings"] = self._facts["settings"] | {"accumulate_grad_batches": batches}

    def facts(self) -> SettingFacts:
        self._facts["detect_anomaly"] |= self.loop.stage == "fit" and torch.is_anomaly_enabled()
        settings = self._facts.get("settings", {})
        if settings and (shapes := self.run.counter.shapes.copy()):
            shape = list(max(shapes, key=shapes.__getitem__))  # the most frequent
            self._facts["settings"] = settings | {"batch_size": shape[0], "batch_shape": shape}
        has_more_threads_than_cores = settings.get("threads", 0) > settings.get("cores_per_rank", 1)
        if has_more_threads_than_cores and get_native_id() == self.timeline.thread:
            process_at_start, thread_at_start = self._cpu_times
            whole = time.process_time() - process_at_start
            own = time.thread_time() - thread_at_start
            self._facts["other_threads_share"] = round(1 - own / whole, 1) if whole else 0
        return self._facts


def _describe(loop: Loop, device: Device) -> Settings:
    settings = loop.settings()
    loaders = loop.loaders()
    optimizers = loop.optimizers()
    is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    settings |= {
        "lightning_steptime": __version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "device": device.name,
        "cores_per_rank": cores_per_rank(settings.get("local_ranks", 1), loop.world_size),
        "module": type(loop.model()).__name__,
        "backend": str(torch.distributed.get_backend()) if is_distributed else "",
        "replicas": loop.replicas(),
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "num_workers": [loader.num_workers for loader in loaders],
        "persistent_workers": [loader.persistent_workers for loader in loaders],
        "prefetched_batches": max((each.prefetched_batches for each in loaders), default=0),
        "pins_memory": all(loader.pin_memory for loader in loaders),
        "launch_blocking": device.is_cuda and os.environ.get("CUDA_LAUNCH_BLOCKING", "0") not in ("", "0"),
        "fused_optimizer": any(group.get("fused") for each in optimizers for group in each.param_groups),
        "unfused_optimizers": sorted({type(each).__name__ for each in optimizers if _could_be_fused(each, device)}),
        "threads": torch.get_num_threads() if device.torch_device.type == "cpu" else 0,
    }
    if script := _script():
        settings["script"] = script
    if processor := processor_name():
        settings["processor"] = processor
    return settings | _precision(loop, device)


def _precision(loop: Loop, device: Device) -> Settings:
    precision = loop.precision()
    settings: Settings = {"precision": precision}
    if not device.is_cuda and "16" in precision:
        settings["emulates_half_precision"] = emulates_half_precision(precision)
    return settings


def _script() -> str | None:
    """Return the user's script as it follows ``python`` in the command, without arguments: they may hold a secret."""
    main = sys.modules["__main__"]
    path = getattr(main, "__file__", None)
    if not path or not UserCode([]).owns("__main__", path) or not path.endswith(".py"):
        return None
    spec = getattr(main, "__spec__", None)
    return f"-m {spec.name.removesuffix('.__main__')}" if spec else UserCode([]).shortened(path)


def _could_be_fused(optimizer: Any, device: Device) -> bool:
    is_adam = type(optimizer) in (torch.optim.Adam, torch.optim.AdamW)
    if not is_adam or device.torch_device.type not in ("cpu", "cuda"):
        return False
    return all(
        not (group.get("fused") or group.get("foreach") or group.get("differentiable"))
        and all(each.is_floating_point() for each in group["params"])
        for group in optimizer.param_groups
    )
