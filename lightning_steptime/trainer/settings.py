"""The settings of a run as plain data, so that advice can fit them."""

import platform
import sys

import torch
from torch.utils.data import DataLoader

from lightning_steptime import __version__, internals
from lightning_steptime.measure.cores import cores_per_rank
from lightning_steptime.measure.device import Device
from lightning_steptime.measure.probe import Probe
from lightning_steptime.record.schema import Facts, Settings
from lightning_steptime.trainer.loop import loaders_of, loop_of, replicas
from lightning_steptime.trainer.namespaces import Trainer, is_a, is_users


class RunSettings(Probe):
    """Records versions and settings, and whether anomaly detection has been seen to be on."""

    name = "the record of settings"

    def on_setup(self) -> None:
        self._facts: Facts = {"detect_anomaly": False}

    def on_start(self) -> None:
        self._facts["settings"] = _describe(self.run.trainer, self.run.stage, self.run.device)

    def facts(self) -> Facts:
        self._facts["detect_anomaly"] |= self.run.stage == "fit" and torch.is_anomaly_enabled()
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
        "fused_optimizer": any(group.get("fused") for each in trainer.optimizers for group in each.param_groups),
        "persistent_workers": [bool(loader.persistent_workers) for loader in loaders],
    }
