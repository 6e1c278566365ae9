"""The settings of a run as plain data, so that advice can fit them."""

import os
import platform
import sys
import time
from threading import get_native_id
from typing import Any

import torch
from torch.utils.data import DataLoader

from lightning_steptime import __version__
from lightning_steptime.base import internals
from lightning_steptime.base.device import Device
from lightning_steptime.lightning.loops import loaders_of, loop_of, replicas
from lightning_steptime.lightning.namespaces import Trainer, is_a, is_users
from lightning_steptime.measure.probe import Probe
from lightning_steptime.measure.probes.cores import cores_per_rank, emulates_half_precision, processor_name
from lightning_steptime.record.schema import Facts, Settings


class RunSettings(Probe):
    """Records versions and settings, and whether anomaly detection has been seen to be on."""

    name = "the record of settings"

    def on_setup(self) -> None:
        self._facts: Facts = {"detect_anomaly": False}

    def on_start(self) -> None:
        self._facts["settings"] = _describe(self.run.trainer, self.run.stage, self.run.device)
        if processor := processor_name():
            self._facts["settings"]["processor"] = processor
        if not self.run.device.is_cuda and "16" in str(self.run.trainer.precision):
            self._facts["settings"]["emulates_half_precision"] = emulates_half_precision(
                str(self.run.trainer.precision)
            )
        self._cpu_times = time.process_time(), time.thread_time()

    def facts(self) -> Facts:
        self._facts["detect_anomaly"] |= self.run.stage == "fit" and torch.is_anomaly_enabled()
        settings = self._facts.get("settings", {})
        if settings.get("threads", 0) > settings.get("cores_per_rank", 1) and get_native_id() == self.timeline.thread:
            whole = time.process_time() - self._cpu_times[0]
            own = time.thread_time() - self._cpu_times[1]
            self._facts["other_threads_share"] = round(1 - own / whole, 1) if whole else 0
        return self._facts


def _describe(trainer: Trainer, stage: str, device: Device) -> Settings:
    package = next(kind.__module__ for kind in type(trainer).__mro__ if not is_users(kind)).partition(".")[0]
    loaders = [loader for loader in loaders_of(loop_of(trainer, stage)) if isinstance(loader, DataLoader)]
    return {
        "lightning_steptime": __version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "lightning": sys.modules[package].__version__,
        "device": device.name,
        "cores_per_rank": cores_per_rank(trainer.num_devices, trainer.world_size),
        "module": type(trainer.lightning_module).__name__,
        "strategy": type(trainer.strategy).__name__,
        "backend": _backend(trainer),
        "clips_gradients": _may_clip_gradients(trainer),
        "replicas": replicas(trainer),
        "precision": str(trainer.precision),
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "automatic_optimization": bool(trainer.lightning_module.automatic_optimization),
        "accumulate_grad_batches": int(trainer.accumulate_grad_batches),
        "max_steps": int(trainer.max_steps),
        "log_every_n_steps": int(trainer.log_every_n_steps),
        "loggers": [type(logger).__name__ for logger in trainer.loggers],
        "checkpointing": bool(trainer.checkpoint_callbacks),
        "async_checkpoints": is_a(internals.CHECKPOINT_IO.of(trainer), "AsyncCheckpointIO"),
        "reloads_loaders": bool(trainer.reload_dataloaders_every_n_epochs),
        "num_workers": [int(loader.num_workers) for loader in loaders],
        "prefetched_batches": max(
            (loader.num_workers * (loader.prefetch_factor or 0) for loader in loaders), default=0
        ),
        "pins_memory": all(loader.pin_memory for loader in loaders),
        "launch_blocking": device.is_cuda and os.environ.get("CUDA_LAUNCH_BLOCKING", "0") not in ("", "0"),
        "fused_optimizer": any(group.get("fused") for each in trainer.optimizers for group in each.param_groups),
        "unfused_optimizers": sorted(
            {type(each).__name__ for each in trainer.optimizers if _could_be_fused(each, device)}
        ),
        "threads": torch.get_num_threads() if device.torch_device.type == "cpu" else 0,
        "persistent_workers": [bool(loader.persistent_workers) for loader in loaders],
    }


def _backend(trainer: Trainer) -> str:
    """Return the backend through which the ranks exchange gradients, or nothing for a single process."""
    is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    return str(torch.distributed.get_backend()) if is_distributed else ""


def _may_clip_gradients(trainer: Trainer) -> bool:
    """Tell whether the Trainer clips gradients, or the module has code of its own in which it could."""
    module = trainer.lightning_module
    has_own_code = not module.automatic_optimization or is_users(module.configure_gradient_clipping)
    return bool(trainer.gradient_clip_val) or has_own_code


def _could_be_fused(optimizer: Any, device: Device) -> bool:
    is_adam = type(optimizer) in (torch.optim.Adam, torch.optim.AdamW)
    if not is_adam or device.torch_device.type not in ("cpu", "cuda"):
        return False
    return all(
        not (group.get("fused") or group.get("foreach") or group.get("differentiable"))
        and all(each.is_floating_point() for each in group["params"])
        for group in optimizer.param_groups
    )
