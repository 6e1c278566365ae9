"""Makes one CPU process look like rank 0 of a distributed job, so that ``check-lr`` can check that job's LR schedule.

A schedule's length depends on the number of ranks. An epoch of 8,000 batches on one device has 500 on each rank of a
job with 8 devices on each of 2 nodes. So the user's unedited script is run with the job's world size, but with a fake
process group, on the CPU, and with no other rank. It saves no checkpoint, and its Trainer reaches no remote logger.

The script can learn of its world from the environment, from torch's count of GPUs, from ``torch.distributed``,
and from a Trainer or a Fabric. All of these are patched here.
"""

import copy
import os
import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from lightning_steptime.base import internals as torch_internals
from lightning_steptime.base.device import change_gpu_count, count_gpus
from lightning_steptime.base.patches import Function, patch_permanently
from lightning_steptime.errors import InputError
from lightning_steptime.lightning.arguments import FABRICS, change_fabrics, listed_devices
from lightning_steptime.lightning.namespaces import PACKAGES, is_a
from lightning_steptime.lightning.preflight.collectives import simulate_collectives
from lightning_steptime.lightning.preflight.loggers import harmless_loggers, redirect_loggers
from lightning_steptime.lightning.preflight.strategies import (
    allow_strategies_without_gpu,
    refuse_unless_simulable,
    shards_data_by_rank,
    simulated_strategy,
)
from lightning_steptime.scripts.patching import when_imported

_RANK_ZERO = {"RANK": "0", "LOCAL_RANK": "0", "NODE_RANK": "0"}


class Simulation:
    """A set of patches that make this one process act as rank 0 of a distributed job.

    The patches to torch, Lightning and the environment are never undone. ``devices`` and ``num_nodes`` override the
    script's own. Local loggers write to the folder ``scratch``. ``on_fit(trainer)`` is called before each fit; the
    simulation itself does not stop the fit.
    """

    def __init__(self, devices: int | None, num_nodes: int | None, scratch: str, on_fit: Callable[[Any], None]) -> None:
        self._asked_devices = devices  # from `--devices`
        self._devices = devices  # per node: as asked for, or else as the latest Trainer or Fabric has them
        self._num_nodes = num_nodes
        self._scratch = scratch
        self._on_fit = on_fit
        self._world_size = (devices or 1) * (num_nodes or 1)
        self._gpus_seen_by_script: int | None = None  # the real count, if the script has read it
        self._init_process_group = dist.init_process_group  # the real one, which `install` replaces

    def install(self) -> None:
        """Put all patches in place. ``patch_permanently(owner, name, make)`` sets the name to ``make(original)``."""
        self._set_environment()
        self._patch_fabric()
        self._patch_torch()
        self._patch_trainers()

    def _set_environment(self) -> None:
        if self._devices:  # for scripts that read the rank and the world size from the environment
            self._set_rank_variables()
            # Without a GPU, Accelerate and Hugging Face's Trainer join a process group only if told to use the CPU.
            os.environ["ACCELERATE_USE_CPU"] = "true"
            os.environ.setdefault("MASTER_ADDR", "127.0.0.1")  # they ask for one, though nothing connects to it

    def _patch_fabric(self) -> None:
        change_fabrics(self._rewrite_fabric)  # its result overrides the arguments of each new Fabric
        for name in FABRICS:
            when_imported(name, lambda module: patch_permanently(module.Fabric, "__init__", _launching))

    def _patch_torch(self) -> None:
        change_gpu_count(self._device_count)
        patch_permanently(
            dist, "init_process_group", lambda _: lambda *args, **kwargs: self._init_fake_group(self._world_size)
        )
        patch_permanently(DataLoader, torch_internals.MAKE_LOADER_ITERATOR.name, _without_workers)
        simulate_collectives()  # stand-ins for the calls that would need an answer from other ranks
        if hasattr(torch.compiler, "set_stance"):  # since torch 2.6
            torch.compiler.set_stance("force_eager")  # compiling can take minutes, and changes no LR

    def _patch_trainers(self) -> None:
        for package in PACKAGES:  # `pytorch_lightning` and `lightning.pytorch`, where installed
            patch_permanently(package.Trainer, "__init__", self._trainer_in(package))
            patch_permanently(package.Trainer, "fit", self._fit)
            patch_permanently(package.Trainer, "save_checkpoint", lambda _: lambda *args, **kwargs: None)
            redirect_loggers(package, self._scratch)
            allow_strategies_without_gpu(package)

    def _set_rank_variables(self) -> None:
        os.environ.update(_RANK_ZERO, WORLD_SIZE=str(self._world_size), LOCAL_WORLD_SIZE=str(self._devices))

    def _device_count(self, real: Function) -> Function:
        """Return the replacement for torch's ``device_count``, whose answer depends on the package that calls it.

        torch and Lightning get the real count, since the simulated devices do not exist. The script gets the simulated
        count, since it may size its schedule by it. While that is still unknown, the script gets the real count too,
        and ``_refuse_if_script_counted_other_gpus`` later checks that this did not mislead it.
        """

        def count() -> int:
            caller = str(sys._getframe(1).f_globals.get("__name__")).partition(".")[0]
            if caller in ("torch", "lightning", "lightning_fabric", "pytorch_lightning"):
                return int(real())
            if self._devices is None and caller != "lightning_steptime":
                self._gpus_seen_by_script = real()
            return self._devices or int(real())

        return count

    def _init_fake_group(self, world_size: int) -> None:
        """Make the default process group a fake one of this size, whose collectives communicate nothing."""
        if dist.is_initialized() and dist.get_world_size() != world_size:
            dist.destroy_process_group()
        if not dist.is_initialized():
            store = torch_internals.FAKE_STORE.get()()
            self._init_process_group("fake", rank=0, world_size=world_size, store=store)
        os.environ["WORLD_SIZE"] = str(world_size)

    def _fit(self, fit: Function) -> Function:
        """Wrap ``Trainer.fit`` so that it calls ``on_fit`` first, and refuses the Tuner's searches."""

        def simulated(trainer: Any, *args: Any, **kwargs: Any) -> Any:
            if any(is_a(callback, "LearningRateFinder", "BatchSizeFinder") for callback in trainer.callbacks):
                raise InputError("The script runs the Tuner, which trains. Check it with the Tuner's result filled in.")
            self._on_fit(trainer)
            return fit(trainer, *args, **kwargs)

        return simulated

    def _trainer_in(self, package: ModuleType) -> Callable[[Function], Function]:
        """Return what wraps this package's ``Trainer.__init__``, so that it gets the rewritten arguments."""

        def rewriting(init: Function) -> Function:
            return lambda trainer, **options: init(trainer, **self._rewrite_trainer(package, options))

        return rewriting

    def _rewrite_fabric(self, options: dict[str, Any]) -> dict[str, Any]:
        """Return Fabric's arguments for rank 0 of a job that torchrun has started, so that it starts no other rank."""
        refuse_unless_simulable(options.get("strategy", "auto"), instead="`lightning-steptime run` for the real job")
        self._devices = self._asked_devices or _count_devices(options)
        nodes = self._num_nodes or options.get("num_nodes", 1)
        self._world_size = self._devices * nodes
        self._set_rank_variables()
        return {
            "accelerator": "cpu",
            "devices": self._devices,
            "num_nodes": nodes,
            "strategy": "ddp" if self._world_size > 1 else "auto",
            "precision": "32-true",
            "plugins": None,
        }

    def _rewrite_trainer(self, package: ModuleType, options: dict[str, Any]) -> dict[str, Any]:
        """Return the Trainer's arguments as they have to be for rank 0 of the simulated world."""
        strategy = options.get("strategy", "auto")
        refuse_unless_simulable(strategy, instead="LRScheduleCheck in the run")
        devices = self._asked_devices or _count_devices(options)
        nodes = self._num_nodes or options.get("num_nodes", 1)
        self._refuse_if_script_counted_other_gpus(devices)
        self._devices = devices
        plugins = options.get("plugins") or []
        if not isinstance(plugins, Sequence):  # Hydra has its own lists
            plugins = [plugins]
        # Other plugins describe the real cluster or hardware. A CheckpointIO stays, as a resumed run loads through it.
        plugins = [plugin for plugin in plugins if is_a(plugin, "CheckpointIO")]
        precision = options.get("precision")
        if not precision or "engine" in str(precision):  # Transformer Engine needs a GPU
            precision = "32-true"
        # A script that names DDP, FSDP or DeepSpeed has a process group even on one device.
        is_distributed = devices * nodes > 1 or shards_data_by_rank(strategy)
        return options | {
            "accelerator": "cpu",
            "devices": devices,
            "num_nodes": nodes,
            "strategy": simulated_strategy(package, strategy, self._init_fake_group) if is_distributed else "auto",
            # Naming the plain environment keeps Lightning from taking ranks from a cluster such as SLURM.
            "plugins": [*plugins, import_module(f"{package.__name__}.plugins.environments").LightningEnvironment()],
            "precision": precision,
            # A validate() or test() before the fit is cut to one batch. Validation that is switched off stays off.
            "limit_val_batches": 0 if options.get("limit_val_batches") == 0 else 1,
            "limit_test_batches": 1,
            "logger": harmless_loggers(package, self._scratch, options.get("logger")),
            "profiler": None,
            "sync_batchnorm": False,  # it needs a GPU
            "num_sanity_val_steps": 0,
        }

    def _refuse_if_script_counted_other_gpus(self, devices: int) -> None:
        """Refuse a script that may have sized its schedule for this machine's GPUs, but trains on another number.

        With ``--devices``, the script is told the simulated count from its first line. No GPU counts as one device.
        """
        if self._gpus_seen_by_script is not None and max(self._gpus_seen_by_script, 1) != devices:
            raise InputError(
                f"The script counts this machine's GPUs, but trains on {devices}. Pass --devices {devices}."
            )


def _launching(init: Function) -> Function:
    """Launch each Fabric as soon as it is made, as ``fabric run`` does for a script that does not do so itself."""

    def init_and_launch(fabric: Any, *args: Any, **kwargs: Any) -> None:
        init(fabric, *args, **kwargs)
        fabric.launch()

    return init_and_launch


def _without_workers(get_iterator: Function) -> Function:
    """Make a loader read in this process, since a few batches are not worth starting its workers for."""

    def in_this_process(loader: Any) -> Any:
        alone = copy.copy(loader)  # the script's own loader keeps its settings
        vars(alone).update(num_workers=0, timeout=0, pin_memory=False)
        return get_iterator(alone)

    return in_this_process


def _count_devices(options: dict[str, Any]) -> int:
    """Return the number of devices per node that the arguments of a Trainer or a Fabric ask for."""
    devices = options.get("devices", "auto")
    if (listed := listed_devices(devices)) is not None:  # as in [0, 2] or "0,2"
        return len(listed)
    if str(devices).isdigit():
        return int(devices)
    # What is left is "auto" or -1, which mean all the devices that the machine has.
    accelerator = options.get("accelerator", "auto")
    if accelerator == "cpu" or is_a(accelerator, "CPUAccelerator"):
        return 1
    # Without a GPU here, a script with only defaults would really train on one CPU. Any other script is meant for
    # another machine, whose number of GPUs only the user knows.
    takes_any_machine = accelerator == "auto" and devices == "auto" and options.get("num_nodes", 1) == 1
    if count_gpus() or takes_any_machine:
        return max(1, count_gpus())
    raise InputError(f"The script has devices={devices!r}, and this machine has no GPU to count. Pass --devices N.")
