"""Names the submodules of a model, with repeated layers folded into one.

A report then has one row for the attention of all of a transformer's layers, and not one for each layer.
"""

from collections import Counter

import torch

from lightning_steptime.base import internals


def module_paths(root: torch.nn.Module) -> dict[int, str]:
    """Return each submodule's path by its id, such as ``bert.encoder.layer.*.attention``."""
    paths = {id(root): ""}
    parents = [root]
    for parent in parents:
        children = dict(parent.named_children())
        repeated = _repeated(children)
        for name, child in children.items():
            if id(child) not in paths:
                part = "*" if name in repeated else name
                if name in internals.WRAPPED_MODULES:  # such as the `_orig_mod` that torch.compile inserts
                    part = ""
                paths[id(child)] = ".".join(filter(None, (paths[id(parent)], part)))
                parents.append(child)
    return paths


def _repeated(children: dict[str, torch.nn.Module]) -> set[str]:
    """Return the numbered children that are alike, if most are. A plain stack of different layers keeps its numbers."""
    kinds = {name: _kind(child) for name, child in children.items() if name.isdigit()}
    for kind, count in Counter(kinds.values()).most_common(1):
        if count > max(1, len(kinds) / 2):
            return {name for name in kinds if kinds[name] == kind}
    return set()


def _kind(module: torch.nn.Module) -> object:
    """Return a key that is equal for repeated layers: a custom block's class, or else the classes and shapes inside."""
    is_block = next(module.children(), None) is not None and not type(module).__module__.startswith("torch.nn")
    if is_block:
        return type(module)
    weights = [each for each in module.parameters() if not isinstance(each, torch.nn.UninitializedParameter)]
    return tuple(type(part) for part in module.modules()), tuple(tuple(each.shape) for each in weights)
