"""Applies settings such as ``{"num_workers": 4, "compile": True}`` to an unedited script, for `tune` and `run --set`.

The script makes its own objects, so we have none to change. For loaders, optimizers and Trainers, ``change_arguments``
patches the constructor to override the arguments that the script passes. The model may be of any class, so a global
hook finds it when it is first called. Settings of torch as a whole are simply set. All these changes are permanent.
"""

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
# A DataLoader without workers refuses other values for these arguments.
_WITHOUT_WORKERS = {"persistent_workers": False, "prefetch_factor": None, "timeout": 0, "multiprocessing_context": None}


def apply(settings: Settings) -> None:
    """Apply the settings. Call this before the script has made its loaders, its optimizer and its Trainer."""
    owners = {SETTINGS[name].owner for name in settings}  # what each is given to: loader, optimizer, model or torch
    if "loader" in owners:
        change_arguments(DataLoader, partial(_loader_arguments, settings))
    if "fused" in settings:
        # Torch refuses `fused` together with `foreach`. And fused=False, unlike None, would turn off `foreach` as well.
        for kind in FUSABLE:
            change_arguments(kind, lambda given: {"fused": settings["fused"] or None, "foreach": None})
    if owners & {"torch", "model"}:
        _set_switches(settings)
        _ModelChanges(settings)


def _loader_arguments(settings: Settings, given: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments to override in a DataLoader, to which the script has passed those in ``given``."""
    if get_worker_info():  # a worker cannot have workers
        return {}
    changes: dict[str, Any] = {name: value for name, value in settings.items() if SETTINGS[name].owner == "loader"}
    if given.get("batch_sampler") is not None or given.get("batch_size", 1) is None:  # it does not make the batches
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
    """Finds the script's models as they are called, and changes their memory layout, precision and compilation.

    A model is any outermost module with weights that is called with gradients on, before the first update.
    A parent is called before its children, so a module is outermost unless it is part of a model that was found before.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._precision_to_apply = settings.get("precision")  # None once a Trainer has taken the precision over
        self._models: list[torch.nn.Module] = []
        self._model_parts: dict[int, torch.nn.Module] = {}
        self._forward_hook = register_module_forward_pre_hook(never_compiled(self._before_module))
        # This hook stays registered. It has nothing left to do after the first update.
        register_optimizer_step_post_hook(never_compiled(self._after_first_update))
        if self._precision_to_apply:
            change_trainers(self._leave_precision_to_trainer)
        if self._precision_to_apply == "32-true":  # switch off the script's own autocast blocks
            change_arguments(torch.autocast, lambda given: {"enabled": False})

    def _leave_precision_to_trainer(self, given: dict[str, Any]) -> dict[str, Any]:
        """Override a new Trainer's precision. The Trainer then does the autocast, so we must not wrap the model too."""
        self._precision_to_apply = None
        return {"precision": self._settings["precision"]}

    def _before_module(self, module: torch.nn.Module, args: Any) -> None:
        weight = next(module.parameters(), None)
        if id(module) in self._model_parts or weight is None or not torch.is_grad_enabled() or get_worker_info():
            return
        _set_switches(self._settings)  # again, since the script may have set its own meanwhile
        self._model_parts |= {id(part): part for part in module.modules()}
        self._models.append(module)
        if "channels_last" in self._settings:
            layout = torch.channels_last if self._settings["channels_last"] else torch.contiguous_format
            for each in module.parameters():
                if each.dim() == 4:
                    each.data = each.data.to(memory_format=layout)
        if self._precision_to_apply == "bf16-mixed":
            _override_call(module, partial(_under_autocast, weight.device.type))

    def _after_first_update(self, *args: Any) -> None:
        """Remove the global forward hook, and only then compile, since the hook would be compiled too."""
        self._forward_hook.remove()
        if self._settings.get("compile"):
            for model in self._models:
                _override_call(model, torch.compile)
        self._models = []
        self._model_parts = {}


def _override_call(module: torch.nn.Module, wrap: Callable[[Any], Any]) -> None:
    """Wrap what ``module(...)`` runs, in place, since the script holds the module and cannot be given another.

    Like ``Module.compile()``, this sets ``_compiled_call_impl``, which torch then calls in place of ``_call_impl``.
    An earlier override is wrapped in turn, so that autocast and compilation can be combined.
    """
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
