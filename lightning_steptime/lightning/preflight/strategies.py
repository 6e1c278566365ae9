"""Lets ``check-lr`` run a distributed Lightning script in a single process, without a GPU.

``check-lr`` runs the user's script to see whether its LR schedule fits the number of updates. That number depends on
how the data is split: 1,000 batches on 4 ranks make 250 for each. DDP, FSDP and DeepSpeed all give each rank an equal
part. So one stand-in strategy replaces all three, and plays rank 0 of a job whose other ranks do not exist. Any
strategy that may split the data in another way is refused.

The script may construct its own strategy before the Trainer, so the constructors of FSDP and DeepSpeed are emptied too.
Only DeepSpeed's configuration is kept, since it may define a scheduler.

Throughout, ``package`` is the Lightning that the script uses: ``pytorch_lightning`` or ``lightning.pytorch``. The
user's strategy is what the script passed as ``strategy=``, either a name such as "ddp_spawn" or an object.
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
    """Return the strategy that replaces the user's.

    ``init_fake_group(world_size)`` must set up a process group of that size whose collectives communicate nothing.
    """

    class Simulated(import_module(f"{package.__name__}.strategies").DDPStrategy):  # type: ignore[misc]
        """Shards the data as DDP does, but starts no processes and does not wrap the model."""

        # DeepSpeed accumulates gradients itself, and makes no update from the batches left over at an epoch's end.
        # The count of updates reads this flag to allow for that.
        handles_gradient_accumulation = _is_deepspeed(users_strategy)
        config = getattr(users_strategy, "config", None)  # from `_keep_config_only`, for `has_deepspeed_scheduler`

        def setup_distributed(self) -> None:
            self.set_world_ranks()
            init_fake_group(self.world_size)

        def configure_ddp(self) -> None:
            self.model = self.lightning_module  # in place of a DistributedDataParallel around it

        def broadcast(self, obj: Any, src: int = 0) -> Any:
            return obj  # this process is rank 0, the sender

    base = import_module(f"{package.__name__}.strategies").Strategy
    # In Lightning 2.0, DDPStrategy runs these through the DistributedDataParallel wrapper, which is missing here.
    # The versions of the base class call the user's module directly.
    for name in ("training_step", "validation_step"):
        setattr(Simulated, name, getattr(base, name))
    # The launcher would start the processes of the other ranks. `internals` has the name of the private method.
    setattr(Simulated, internals.CONFIGURE_LAUNCHER.name, lambda strategy: None)
    return Simulated()


def allow_strategies_without_gpu(package: ModuleType) -> None:
    """Let the script construct the strategies that would ask for a GPU, or for the deepspeed package.

    The objects are left uninitialized. That does no harm, as ``simulated_strategy`` replaces them in the Trainer.
    """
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
    # DDPStrategy must be that very class. A subclass, such as XLAStrategy or one of the user's, does not count.
    # `is_a` does accept subclasses, of the class of that name in either Lightning package.
    is_ddp = name.startswith("ddp") or name == "DDPStrategy"
    is_fsdp = name.startswith("fsdp") or is_a(strategy, "FSDPStrategy")
    return is_ddp or is_fsdp or _is_deepspeed(strategy)


def refuse_unless_simulable(strategy: object, instead: str) -> None:
    """Refuse a strategy that may split the data in another way, since the count of updates would then be wrong.

    ``instead`` tells the user what to use in place of ``check-lr``, such as "LRScheduleCheck in the run".
    """
    name = _name_of(strategy)
    if not shards_data_by_rank(strategy) and name not in ("auto", "single_device", "SingleDeviceStrategy"):
        raise InputError(f"The strategy {name} cannot be simulated; DDP, FSDP and DeepSpeed can. Use {instead}.")


def _keep_config_only(init: Function) -> Function:
    """Return a constructor to use in place of ``init``, which is never called.

    The new constructor only stores DeepSpeed's ``config`` argument, a dictionary or the path of a JSON file.
    """

    def keeping(strategy: Any, *args: Any, config: Any = None, **kwargs: Any) -> None:
        if isinstance(config, str | os.PathLike):
            strategy.config = json.loads(Path(config).read_bytes())
        else:
            strategy.config = config or {}

    return keeping


def has_deepspeed_scheduler(trainer: Any) -> bool:
    """Tell whether DeepSpeed's configuration defines a scheduler. Only DeepSpeed can build it, so it goes unchecked."""
    return "scheduler" in (getattr(trainer.strategy, "config", None) or ())
