"""The settings of a fit as plain data, so that advice can fit them."""

import os
import platform
import sys
from typing import Any

import torch
from torch.utils.data import DataLoader

from lightning_steptime.trainer.loop import replicas, train_loaders
from lightning_steptime.trainer.namespaces import Trainer, is_a


def describe(trainer: Trainer) -> dict[str, Any]:
    device = trainer.strategy.root_device
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    loaders = [loader for loader in train_loaders(trainer) if isinstance(loader, DataLoader)]
    return {
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "lightning": sys.modules[type(trainer.fit_loop).__module__.partition(".")[0]].__version__,
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        "cores_per_rank": max(1, cores // trainer.num_devices),
        "module": type(trainer.lightning_module).__name__,
        "strategy": type(trainer.strategy).__name__,
        "replicas": replicas(trainer),
        "precision": str(trainer.precision),
        "automatic_optimization": bool(trainer.lightning_module.automatic_optimization),
        "accumulate_grad_batches": int(trainer.accumulate_grad_batches),
        "max_steps": int(trainer.max_steps),
        "log_every_n_steps": int(trainer.log_every_n_steps),
        "loggers": [type(logger).__name__ for logger in trainer.loggers],
        "checkpointing": bool(trainer.checkpoint_callbacks),
        "async_checkpoints": is_a(getattr(trainer.strategy, "_checkpoint_io", None), "AsyncCheckpointIO"),
        "reloads_loaders": bool(trainer.reload_dataloaders_every_n_epochs),
        "num_workers": [int(loader.num_workers) for loader in loaders],
        "prefetched_batches": max(
            (loader.num_workers * (loader.prefetch_factor or 0) for loader in loaders), default=0
        ),
        "persistent_workers": [bool(loader.persistent_workers) for loader in loaders],
    }
