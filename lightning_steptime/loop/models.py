"""Works out which modules are the models of a plain PyTorch loop, which of them it trains, and whether it evaluates.

Without Lightning, nothing names the model. But the report needs the model's device, precision and submodules, and the
timer needs its ``training`` flag to tell validation from training. So the models are learned from the modules that the
loop calls. A loop that calls ``DDP(student)``, ``teacher`` and a loss without weights has two models, ``student`` and
``teacher``. If the optimizer holds only the student's weights, only ``student`` is trained.

All references are weak, so that a model which the script drops is freed as usual.
"""

import weakref
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

_MAX_MODELS = 64  # a loop that calls its layers one by one has many
# The packages whose modules wrap a model, as DDP, `torch.compile`, FSDP and Fabric do.
_WRAPPERS = ("torch.nn.parallel", "torch._dynamo", "torch.distributed", "lightning.fabric", "lightning_fabric")


class Models:
    """The outermost modules with weights that the loop has called, each without wrappers such as DDP.

    It learns of a model when ``model_of`` is first called with it.
    """

    def __init__(self) -> None:
        self._models: list[weakref.ref[torch.nn.Module]] = []
        # The model that a module is, wraps or belongs to, by the module's id.
        self._model_of: weakref.WeakValueDictionary[int, torch.nn.Module] = weakref.WeakValueDictionary()
        # Each module seen so far, by its id. Python reuses the id of a freed module, while its entry in `_model_of`
        # lasts as long as the model. So that entry counts only if the same module is still found here.
        self._modules: weakref.WeakValueDictionary[int, torch.nn.Module] = weakref.WeakValueDictionary()
        self._ddp: weakref.ref[DistributedDataParallel] | None = None
        self._trained: list[weakref.ref[torch.nn.Module]] | None = None  # None until it is told or guessed
        self._trains_in_eval_mode = False

    @property
    def are_known(self) -> bool:
        return bool(self._models)

    def all(self) -> list[torch.nn.Module]:
        return [model for reference in self._models if (model := reference()) is not None]

    def ddp(self) -> DistributedDataParallel | None:
        """Return the DDP wrapper that was last found around a model, if it is still alive."""
        return self._ddp() if self._ddp else None

    def model_of(self, module: torch.nn.Module) -> torch.nn.Module | None:
        """Return the model that a module is, wraps or belongs to. A module without weights has none."""
        if self._modules.get(id(module)) is not module:
            self._add(module)
        return self._model_of.get(id(module))

    def _add(self, module: torch.nn.Module) -> None:
        """Remember a module that is seen for the first time. If it has weights, it is a new model or wraps one."""
        self._modules[id(module)] = module
        self._model_of.pop(id(module), None)  # left by a freed module that had the same id
        if next(module.parameters(), None) is None:
            return
        model = self._unwrap(module)
        for part in module.modules():
            self._modules[id(part)] = part
            self._model_of[id(part)] = model
        # An earlier model that has turned out to be a part of this one is no longer a model.
        others = [other for other in self.all() if self._model_of[id(other)] is other and other is not model]
        # At the limit, the new model takes the place of the latest one before it.
        self._models = [weakref.ref(each) for each in (*others[: _MAX_MODELS - 1], model)]
        self._trained = None  # the new model may be trained too

    def _unwrap(self, module: torch.nn.Module) -> torch.nn.Module:
        """Return the model inside any wrappers, each of which has it as its first child. Remember a DDP among them."""
        model = module
        while type(model).__module__.startswith(_WRAPPERS) and (inner := next(model.children(), None)) is not None:
            if isinstance(model, DistributedDataParallel):
                self._ddp = weakref.ref(model)
            model = inner
        return model

    def as_one(self) -> torch.nn.Module:
        """Return a single module for the code that expects one: the only model, or a new container of all of them.

        In the container, models are named by their class, as in "Encoder", "Linear" and "Linear-1".
        """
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
        """Take the models whose weights these optimizers update for the trained ones. It needs all optimizers."""
        updated = {id(weight) for each in optimizers for group in each.param_groups for weight in group["params"]}
        trained = [model for model in self.all() if any(id(weight) in updated for weight in model.parameters())]
        self._trained = list(map(weakref.ref, trained)) or None  # with no match, `trained` goes back to guessing

    def trained(self) -> list[torch.nn.Module]:
        """Return the trained models.

        Unless ``note_optimizers`` has found them since the last new model, guess: each with a trainable weight is one.
        """
        if self._trained is None:
            models = [model for model in self.all() if any(weight.requires_grad for weight in model.parameters())]
            self._trained = list(map(weakref.ref, models))
        return [model for reference in self._trained if (model := reference()) is not None]

    def is_trained(self, model: torch.nn.Module | None) -> bool:
        return any(model is each for each in self.trained())

    def note_backward(self) -> None:
        """Note the models' mode at a backward pass, which shows the mode in which the script trains.

        A script may train in eval mode, for example to freeze batch norm. That mode is then no sign of a validation.
        """
        self._trains_in_eval_mode = not any(model.training for model in self.trained())

    def are_in_eval_mode(self) -> bool:
        """Tell whether the script has switched its trained models to evaluation. A frozen teacher's mode is ignored."""
        trained = self.trained()
        return bool(trained) and not self._trains_in_eval_mode and not any(model.training for model in trained)
