"""Finds the tensors, the shape and the padding of a batch, through Python's built-in types alone.

No method, property or ``__torch_function__`` of the user's runs: it could load data or draw random numbers.
"""

import dataclasses
from collections import UserDict
from collections.abc import Iterable, Iterator
from inspect import getattr_static
from types import MemberDescriptorType
from typing import Any

import torch

from lightning_steptime.base import internals

_MAX_DEPTH = 8  # also ends the search in a batch that contains itself


def batch_shape(batch: Any) -> tuple[int, ...] | None:
    """Return the first tensor's shape, whose first number is the batch size by Lightning's rule."""
    # A tensor, or a sequence that begins with one, is the usual case and needs no search.
    first = batch[0] if type(batch) in (list, tuple) and batch else batch
    tensor = first if type(first) is torch.Tensor else next((tensor for _, tensor in named_tensors(batch)), None)
    if tensor is None:
        return None
    with internals.WITHOUT_TORCH_FUNCTIONS.get()():
        if torch.Tensor.is_nested.__get__(tensor):  # type: ignore[attr-defined]
            return (torch.Tensor.size(tensor, 0),)
        return torch.Tensor.size(tensor) or (1,)  # a scalar counts as one sample


def named_tensors(batch: Any, name: str = "", depth: int = 0) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield a batch's tensors in order, each with its key or field name if it has one."""
    if issubclass(type(batch), torch.Tensor):  # `isinstance` would read `__class__`, which may be a property
        yield name, batch
    elif depth < _MAX_DEPTH and type(batch) not in (str, int, float):
        for key, part in _stored_parts(batch):
            yield from named_tensors(part, key if type(key) is str else "", depth + 1)


def _stored_parts(batch: Any) -> Iterable[tuple[object, object]]:
    """Return the keys and values that a container already holds. Any other kind of object has none."""
    kind = type(batch)
    if issubclass(kind, dict):
        return dict.items(batch)
    if issubclass(kind, list):
        return enumerate(list.__iter__(batch))
    if issubclass(kind, tuple):
        fields = getattr_static(kind, "__match_args__", None) if kind is not tuple else None  # a namedtuple's
        values = tuple.__iter__(batch)
        return zip(fields, values, strict=False) if type(fields) is tuple else enumerate(values)
    if UserDict in kind.__mro__:  # such as transformers' BatchEncoding
        data = _stored_attribute(batch, "data")
        return dict.items(data) if issubclass(type(data), dict) else ()
    if dataclasses.is_dataclass(kind):
        return ((field.name, _stored_attribute(batch, field.name)) for field in dataclasses.fields(kind))
    return ()


def _stored_attribute(owner: object, name: str) -> Any:
    value = getattr_static(owner, name, None)
    if type(value) is not MemberDescriptorType:
        return value
    try:
        return value.__get__(owner)
    except AttributeError:  # a slot without a value
        return None


def is_on_host(tensor: torch.Tensor) -> bool:
    """Tell whether this is an ordinary tensor, whose values can be read without waiting for a GPU."""
    return type(tensor) is torch.Tensor and tensor.is_cpu and tensor.layout == torch.strided and not tensor.is_nested


def where_padded(name: str, mask: torch.Tensor) -> torch.Tensor | None:
    """Return a boolean tensor that is True at padding, or None if this is not clearly a 2D mask of tokens.

    By convention 1 is a token in an ``attention_mask``, and padding in a ``padding_mask``.
    """
    # A `global_attention_mask`, as in Longformer, marks the tokens with global attention and says nothing of padding.
    if not name.endswith(("attention_mask", "padding_mask")) or "global" in name:
        return None
    if mask.dim() != 2 or not mask.numel() or not ((mask == 0) | (mask == 1)).all():
        return None
    marks_padding = name.endswith("padding_mask")
    is_padding = mask == int(marks_padding)
    # A sample without content, or a padding mask that is set for every first token, follows the opposite convention.
    is_opposite = is_padding.all(dim=1).any() or (marks_padding and is_padding[:, 0].all())
    return None if is_opposite else is_padding
