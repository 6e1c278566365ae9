"""Applies settings to a script that cannot be edited, by changing what torch is given. It is never undone."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from lightning_steptime.base import internals
from lightning_steptime.base.patches import never_compiled
from lightning_steptime.lightning.arguments import change_trainers
from lightning_steptime.scripts.patching import change_arguments
from lightning_steptime.tuning.results import Settings
from lightning_steptime.tuning.settings import SETTINGS

FUSABLE = (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD)
_WITHOUT_WORKERS = {"persistent_workers": False, "prefetch_factor": None, "timeout": 0, "multiprocessing_context": None}


def apply(settings: Settings) -> None:
    """Apply the settings. Call this before the script has made its loaders, its optimizer and its Trainer."""
    owners = {SETTINGS[name].owner for name in settings}
    if "loader" in owners:
        change_arguments(DataLoader, partial(_loader_arguments, settings))
    if "fused" in settings:
        for kind in FUSABLE:
            change_arguments(kind, lambda given: {"fused": settings["fused"] or None, "foreach": None})
    if owners & {"torch", "model"}:
        _set_switches(settings)
        _ModelChanges(settings)


def _loader_arguments(settings: Settings, given: dict[str, Any]) -> dict[str, Any]:
    if get_worker_info():  # a worker cannot have workers
        return {}
    changes: dict[str, Any] = {name: value for name, value in settings.items() if SETTINGS[name].owner == "loader"}
    if given.get("batch_sampler") is not None or given.get("batch_size") is None:  # it does not make the batches
        changes.pop("batch_size", None)
    if changes.get("num_workers") and isinstance(given.get("dataset"), IterableDataset):
        del changes["num_workers"]  # each new worker could repeat the whole stream
    return changes if (given | changes).get("num_workers") else changes | _WITHOUT_WORKERS


def _set_switches(settings: Settings) -> None:
    if "num_threads" in settings:
        torch.set_num_threads(int(settings["num_threads"]))
    if "matmul_precision" in settings:
        torch.set_float32_matmul_precision(str(settings["matmul_precision"]))
    if "cudnn_benchmark" in settings:
        torch.backends.cudnn.benchmark = bool(settings["cudnn_benchmark"])


class _ModelChanges:
    """Changes each outermost module with weights that is called before the first update."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._precision = settings.get("precision")
        self._models: list[torch.nn.Module] = []
        self._seen: dict[int, torch.nn.Module] = {}
        self._hooks = [
            register_module_forward_pre_hook(never_compiled(self._before_module)),
            register_optimizer_step_post_hook(never_compiled(self._after_first_update)),
        ]
        if self._precision:
            change_trainers(self._leave_precision_to_trainer)
        if self._precision == "32-true":
            change_arguments(torch.autocast, lambda given: {"enabled": False})

    def _leave_precision_to_trainer(self, given: dict[str, Any]) -> dict[str, Any]:
        self._precision = None
        return {"precision": self._settings["precision"]}

    def _before_module(self, module: torch.nn.Module, args: Any) -> None:
        weight = next(module.parameters(), None)
        if id(module) in self._seen or weight is None or not torch.is_grad_enabled() or get_worker_info():
            return
        _set_switches(self._settings)  # again, since the script may have set its own meanwhile
        self._seen |= {id(part): part for part in module.modules()}
        self._models.append(module)
        if "channels_last" in self._settings:
            layout = torch.channels_last if self._settings["channels_last"] else torch.contiguous_format
            for each in module.parameters():
                if each.dim() == 4:
                    each.data = each.data.to(memory_format=layout)
        if self._precision == "bf16-mixed":
            _override_call(module, partial(_under_autocast, weight.device.type))

    def _after_first_update(self, *args: Any) -> None:
        """Remove the global forward hook, and only then compile, since the hook would be compiled too."""
        self._hooks[0].remove()
        if self._settings.get("compile"):
            for model in self._models:
                _override_call(model, torch.compile)
        self._models = []
        self._seen = {}


def _override_call(module: torch.nn.Module, wrap: Callable[[Any], Any]) -> None:
    call = internals.MODULE_CALL_OVERRIDE.of(module) or getattr(module, internals.MODULE_RUN.name)
    vars(module)[internals.MODULE_CALL_OVERRIDE.name] = wrap(call)


def _under_autocast(device_type: str, call: Callable[..., Any]) -> Callable[..., Any]:
    """Run a model in bfloat16, and give its results in float32, which is what the rest of the script expects."""
    map_tensors = internals.MAP_TENSORS.get()

    def mixed(*args: Any, **kwargs: Any) -> Any:
        with torch.autocast(device_type, torch.bfloat16):
            result = call(*args, **kwargs)
        return map_tensors(torch.Tensor, lambda each: each.float() if each.dtype is torch.bfloat16 else each, result)

    return mixed
