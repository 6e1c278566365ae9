"""Replaces a script's distributed strategy for ``check-lr``, which runs one process as rank 0 of the job.

A schedule's length depends on how the data is split. DDP, FSDP and DeepSpeed all give each rank an equal part, so one
stand-in serves for all three, and it needs no GPU and no other process. ``package`` is ``pytorch_lightning`` or
``lightning.pytorch``.
"""

import json
import os
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from lightning_steptime.base.patches import Function, patch_permanently
from lightning_steptime.errors import InputError
from lightning_steptime.lightning import internals
from lightning_steptime.lightning.namespaces import is_a


def simulated_strategy(package: ModuleType, users_strategy: object, init_fake_group: Callable[[int], None]) -> Any:
    """Return the strategy that replaces the user's. ``init_fake_group`` gets the world size."""

    class Simulated(import_module(f"{package.__name__}.strategies").DDPStrategy):  # type: ignore[misc]
        """Shards the data as DDP does, but starts no processes and does not wrap the model."""

        handles_gradient_accumulation = _is_deepspeed(users_strategy)
        config = getattr(users_strategy, "config", None)  # DeepSpeed's

        def setup_distributed(self) -> None:
            self.set_world_ranks()
            init_fake_group(self.world_size)

        def configure_ddp(self) -> None:
            self.model = self.lightning_module

        def broadcast(self, obj: Any, src: int = 0) -> Any:
            return obj

    base = import_module(f"{package.__name__}.strategies").Strategy
    for name in ("training_step", "validation_step"):  # Lightning 2.0's own would call the missing wrapper
        setattr(Simulated, name, getattr(base, name))
    setattr(Simulated, internals.CONFIGURE_LAUNCHER.name, lambda strategy: None)
    return Simulated()


def allow_strategies_without_gpu(package: ModuleType) -> None:
    """Let the script construct the strategies that would ask for a GPU, or for the deepspeed package."""
    strategies = import_module(f"{package.__name__}.strategies")
    for name in ("FSDPStrategy", "DeepSpeedStrategy"):
        patch_permanently(getattr(strategies, name), "__init__", _keep_config_only)


def _name_of(strategy: object) -> str:
    return strategy if isinstance(strategy, str) else type(strategy).__name__


def _is_deepspeed(strategy: object) -> bool:
    return _name_of(strategy).startswith("deepspeed") or is_a(strategy, "DeepSpeedStrategy")


def shards_data_by_rank(strategy: object) -> bool:
    """Tell whether a strategy gives each device a process of its own, with an equal part of the data."""
    name = _name_of(strategy)
    is_ddp = name.startswith("ddp") or name == "DDPStrategy"
    is_fsdp = name.startswith("fsdp") or is_a(strategy, "FSDPStrategy")
    return is_ddp or is_fsdp or _is_deepspeed(strategy)


def refuse_unless_simulable(strategy: object, instead: str) -> None:
    """Refuse a strategy that may split the data in another way, since its plan would be wrong."""
    name = _name_of(strategy)
    if not shards_data_by_rank(strategy) and name not in ("auto", "single_device", "SingleDeviceStrategy"):
        raise InputError(f"The strategy {name} cannot be simulated; DDP, FSDP and DeepSpeed can. Use {instead}.")


def _keep_config_only(init: Function) -> Function:
    """Replace a strategy's constructor with one that only stores its DeepSpeed configuration."""

    def keeping(strategy: Any, *args: Any, config: Any = None, **kwargs: Any) -> None:
        if isinstance(config, str | os.PathLike):
            strategy.config = json.loads(Path(config).read_bytes())
        else:
            strategy.config = config or {}

    return keeping


def has_deepspeed_scheduler(trainer: Any) -> bool:
    return "scheduler" in (getattr(trainer.strategy, "config", None) or ())
