"""Remembers which models a plain loop has called, without keeping any of them alive.

Such a loop never names its model, and the report needs the model's device, precision and submodules.
"""

import weakref
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

_MAX_MODELS = 64  # a loop that calls its layers one by one has many
_WRAPPERS = ("torch.nn.parallel", "torch._dynamo", "torch.distributed", "lightning.fabric", "lightning_fabric")


class Models:
    """The outermost modules with weights that the loop has called, each without wrappers such as DDP.

    It learns of a model when ``model_of`` is first called with it.
    """

    def __init__(self) -> None:
        self._models: list[weakref.ref[torch.nn.Module]] = []
        # Both are keyed by a module's id. `_modules` shows whether that id still belongs to the same module.
        self._model_of: weakref.WeakValueDictionary[int, torch.nn.Module] = weakref.WeakValueDictionary()
        self._modules: weakref.WeakValueDictionary[int, torch.nn.Module] = weakref.WeakValueDictionary()
        self._ddp: weakref.ref[DistributedDataParallel] | None = None
        self._trained: list[weakref.ref[torch.nn.Module]] | None = None
        self._trains_in_eval_mode = False

    @property
    def are_known(self) -> bool:
        return bool(self._models)

    def all(self) -> list[torch.nn.Module]:
        return [model for reference in self._models if (model := reference()) is not None]

    def ddp(self) -> DistributedDataParallel | None:
        return self._ddp() if self._ddp else None

    def model_of(self, module: torch.nn.Module) -> torch.nn.Module | None:
        """Return the model that a module is, wraps or belongs to. A module without weights has none."""
        if self._modules.get(id(module)) is not module:
            self._add(module)
        return self._model_of.get(id(module))

    def _add(self, module: torch.nn.Module) -> None:
        self._modules[id(module)] = module
        self._model_of.pop(id(module), None)
        if next(module.parameters(), None) is None:
            return
        model = module
        while type(model).__module__.startswith(_WRAPPERS) and (inner := next(model.children(), None)) is not None:
            if isinstance(model, DistributedDataParallel):
                self._ddp = weakref.ref(model)
            model = inner
        for part in module.modules():
            self._modules[id(part)] = part
            self._model_of[id(part)] = model
        # An earlier model that has turned out to be a part of this one is no longer a model.
        others = [other for other in self.all() if self._model_of[id(other)] is other and other is not model]
        self._models = [weakref.ref(each) for each in (*others[: _MAX_MODELS - 1], model)]
        self._trained = None

    def as_one(self) -> torch.nn.Module:
        """Return the one model, or a new container of all of them, in which each has its class's name."""
        models = self.all()
        if len(models) == 1:
            return models[0]
        container = torch.nn.Module()
        seen: Counter[str] = Counter()
        for model in models:
            name = type(model).__name__
            container.add_module(f"{name}-{seen[name]}" if seen[name] else name, model)
            seen[name] += 1
        return container

    def note_optimizers(self, optimizers: Sequence[Any]) -> None:
        """Learn which models are trained. Until then, each that has a trainable weight is taken to be."""
        updated = {id(weight) for each in optimizers for group in each.param_groups for weight in group["params"]}
        trained = [model for model in self.all() if any(id(weight) in updated for weight in model.parameters())]
        self._trained = list(map(weakref.ref, trained)) or None

    def trained(self) -> list[torch.nn.Module]:
        if self._trained is None:
            models = [model for model in self.all() if any(weight.requires_grad for weight in model.parameters())]
            self._trained = list(map(weakref.ref, models))
        return [model for reference in self._trained if (model := reference()) is not None]

    def is_trained(self, model: torch.nn.Module | None) -> bool:
        return any(model is each for each in self.trained())

    def note_backward(self) -> None:
        """Note whether the script trains in eval mode, in which case that mode does not indicate a validation."""
        self._trains_in_eval_mode = not any(model.training for model in self.trained())

    def are_in_eval_mode(self) -> bool:
        """Tell whether the script has switched its trained models to evaluation."""
        trained = self.trained()
        return bool(trained) and not self._trains_in_eval_mode and not any(model.training for model in trained)
