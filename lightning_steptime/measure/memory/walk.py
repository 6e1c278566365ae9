"""Measures the memory that each attribute and global of the user's holds, so that a leak can be given a name.

``holders.py`` takes two such walks some steps apart, and blames the name that has grown. A name is a path of
attributes, such as ``Model.encoder.outputs``. The path ends at the first container or torchmetrics metric, and all
that lies inside counts under that name.

A walk runs between two training steps, which has two consequences:

- It must be quick, so it visits only a sample of a large container. Of a list of 1,200 tensors it visits 12, each with
  a weight of 100. If those have 4 kB each, the list's name is charged 12 * 100 * 4 kB = 4.8 MB for its items.
- It must not change the training, so it runs none of the user's code. Hence ``list.__len__(thing)`` in place of
  ``len(thing)``, which a subclass could override. Its result has only names and numbers, and keeps no object alive.
"""

import functools
import gc
import sys
import time
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import islice
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch

from lightning_steptime.base import internals
from lightning_steptime.base.guard import ignoring_errors
from lightning_steptime.measure.memory.inspection import (
    attributes,
    bases_of,
    class_name,
    entries,
    module_name,
    namespace_of,
)

MAX_OBJECTS = 30_000
MAX_SECONDS = 0.25
_MAX_DEPTH = 8  # attributes and items followed from a root
_MAX_GRAPH_DEPTH = 5000  # autograd nodes followed from a tensor

# About how many of a container's items are visited. ``_sample_of`` chooses between the two numbers.
_SAMPLED_ITEMS = 12
_SAMPLED_INNER_ITEMS = 100
_TOO_MANY_INNER_ITEMS = 1_000_000

# Types are looked up by id, since hashing or comparing a user's class could run a method of its metaclass.
_PLAIN_TYPE_IDS = {id(kind) for kind in (int, float, complex, str, bytes, bytearray)}
_EMPTIABLE_TYPE_IDS = {id(kind) for kind in (dict, list, set, tuple, str, OrderedDict)}  # `not value` is safe on these
_CACHED_FUNCTION = type(functools.lru_cache(lambda: None))
# An attribute that leads to one of these framework objects, as a module's link to its Trainer does, is not followed.
_ONLY_AS_ROOTS = ("Trainer", "Strategy", "Logger", "InteractiveShell", "Thread")


@dataclass
class Holding:
    """What one attribute or global holds. A large container's figures are estimated from some of its items."""

    sizes: Counter[str] = field(default_factory=Counter)
    """The bytes on the ``host`` and on the ``device``."""
    objects: float = 0
    """The number of plain Python values, which a forked worker copies when it reads them."""
    items: int = 0
    """The number of items in the container, and in the containers inside it."""
    graphs: float = 0
    """The number of tensors that have an autograd graph."""
    graph_depth: int = 0
    """The depth of the first such tensor's graph, or ``sys.maxsize`` if it is too deep to measure."""
    kind: str = "container"
    """One of "container", "tensor", "metric" and "dataset"."""
    bounded_sizes: Counter[str] = field(default_factory=Counter)
    """The part of ``sizes`` in containers that have a maximum length: a ``deque`` or an ``lru_cache``."""
    sizes_to_come: Counter[str] = field(default_factory=Counter)
    """The bytes that those containers will have gained when they are full."""
    first_item: int | None = None
    """The id of a list's or a deque's first item, or of a dict's first key.

    If it differs between two walks, the container may be a full buffer that drops old items, which is no leak.
    """


class _Visit(NamedTuple):
    """An object in the walk's queue, with the name that its memory counts under."""

    thing: object
    name: str
    depth: int = 0
    """How many attributes and items lie between a root and the object. A root has 0."""
    weight: float = 1
    """How many objects this one stands for. The weights of containers within containers multiply."""
    has_final_name: bool = False
    """Whether the path has reached a container or a metric, so that no more attributes are added to the name."""
    is_in_dataset: bool = False
    filled: float | None = None
    """If the object lies in a container with a maximum length, how full that container is, from 0 to 1."""


class Walk:
    """One pass over some objects. It is breadth-first, so that an object with several names gets the shortest.

    Call ``run`` once, and then read ``holdings``. ``is_complete`` is False if the time or the count of objects ran out.
    """

    def __init__(self, is_users_module: Callable[[str], bool]) -> None:
        self.holdings: dict[str, Holding] = {}
        self.is_complete = False
        self._is_users_module = is_users_module
        self._queue: deque[_Visit] = deque()
        self._seen: dict[int, object] = {}  # keeps the objects alive, so that no id is used again
        self._storages: dict[int, _Visit] = {}  # by address, the visit that counted each storage
        self._deadline = 0.0

    def run(self, roots: Iterable[tuple[str, object]], modules: Iterable[ModuleType]) -> None:
        """Fill ``holdings`` from the roots, which are (name, object) pairs, and from the globals of the modules."""
        self._deadline = time.monotonic() + MAX_SECONDS
        try:
            self._queue += [_Visit(root, name) for name, root in roots]
            for module in modules:
                self._add_globals(module)
            with internals.WITHOUT_TORCH_FUNCTIONS.get()():  # or a tensor subclass's `__torch_function__` would run
                while self._queue and len(self._seen) < MAX_OBJECTS and time.monotonic() < self._deadline:
                    with ignoring_errors():  # another thread may change a container, and a tensor may have no storage
                        self._visit(self._queue.popleft())
            self.is_complete = not self._queue
        finally:
            self._queue.clear()
            self._seen.clear()
            self._storages.clear()

    def _add_globals(self, module: ModuleType) -> None:
        names = dict(attributes(module))
        prefix = "" if names["__name__"] == "__main__" else f"{names['__name__']}."
        for name, value in names.items():
            if not name.startswith("__"):
                self._queue.append(_Visit(value, prefix + name, depth=1))

    def _is_users_class(self, thing: Any) -> bool:
        return issubclass(type(thing), type) and self._is_users_module(module_name(thing))

    def _visit(self, visit: _Visit) -> None:
        """Count an object's own memory, and queue the objects that it holds."""
        thing = visit.thing
        kind = type(thing)
        if id(thing) in self._seen or visit.depth > _MAX_DEPTH or issubclass(kind, ModuleType):
            return
        self._seen[id(thing)] = thing
        if id(kind) in _PLAIN_TYPE_IDS:
            self._add_bytes(visit, "host", visit.weight * sys.getsizeof(thing))
            self._holding(visit).objects += visit.weight
        elif issubclass(kind, torch.Tensor):
            self._add_tensor(visit)
        elif issubclass(kind, np.ndarray):
            self._add_array(visit)
        elif base := next((base for base in (list, tuple, dict, deque, set) if issubclass(kind, base)), None):
            self._add_container(visit, base)
        elif kind is _CACHED_FUNCTION:
            self._add_cached_function(visit)
        elif kind is FunctionType:
            self._add_closure(visit)
        else:
            self._add_object(visit)

    def _holding(self, visit: _Visit) -> Holding:
        if visit.name not in self.holdings:
            self.holdings[visit.name] = Holding(kind="dataset" if visit.is_in_dataset else "container")
        return self.holdings[visit.name]

    def _add_bytes(self, visit: _Visit, place: str, size: float) -> None:
        holding = self._holding(visit)
        holding.sizes[place] += round(size)
        if visit.filled:  # 1 MB in a buffer that is a quarter full means that 3 MB are still to come
            holding.bounded_sizes[place] += round(size)
            holding.sizes_to_come[place] += round(size / visit.filled - size)

    def _add_cached_function(self, visit: _Visit) -> None:
        """Count what an ``lru_cache`` keeps. It does not expose its entries, so they are found through ``gc``."""
        function: Any = visit.thing
        info = function.cache_info()
        if info.maxsize:
            # The referents begin with at most three for each entry: its key, its result and, in some versions of
            # Python, the type of its link, which is callable. A few parts of the function itself follow.
            referents = gc.get_referents(function)
            cached = [each for each in referents[: 3 * info.currsize] if not callable(each)]
            visit = visit._replace(filled=info.currsize / info.maxsize)
            self._add_items(visit, [cached], weight=1)  # as one list, so that a large cache is sampled
        else:  # a cache without a limit keeps its entries in a plain dict
            self._add_items(visit, [each for each in gc.get_referents(function) if type(each) is dict], weight=1)

    def _add_tensor(self, visit: _Visit) -> None:
        """Count a tensor's whole storage, which even a small view keeps alive, and note its autograd graph."""
        tensor: Any = visit.thing
        holding = self._holding(visit)
        if not visit.has_final_name:
            holding.kind = "tensor"
        if (node := torch.Tensor.grad_fn.__get__(tensor)) is not None:  # type: ignore[union-attr]
            if not holding.graphs:
                holding.graph_depth = _graph_depth(node)
            holding.graphs += visit.weight
        storage = torch.Tensor.untyped_storage(tensor)
        place = "host" if storage.device.type == "cpu" else "device"
        self._add_storage(visit, place, storage.data_ptr(), storage.nbytes())

    def _add_array(self, visit: _Visit) -> None:
        """Count a numpy array's data. A view owns none, so its base is visited instead."""
        base = np.ndarray.base.__get__(visit.thing)
        if base is None:
            self._add_storage(visit, "host", id(visit.thing), np.ndarray.nbytes.__get__(visit.thing))
        else:
            self._add_items(visit, [base], weight=1)

    def _add_storage(self, visit: _Visit, place: str, address: int, size: int) -> None:
        """Count the data behind a tensor or an array once, however many views share it.

        The first view is counted ``weight`` times, as if each item that it stands for had data of its own. A second
        view of the same data shows that to be wrong, so all but one of those copies are taken off again.
        """
        if address in self._storages:
            first = self._storages[address]
            self._add_bytes(first, place, (1 - first.weight) * size)
            self._storages[address] = first._replace(weight=1)  # so that a third view takes off nothing
        else:
            self._add_bytes(visit, place, visit.weight * size)
            self._storages[address] = visit

    def _add_container(self, visit: _Visit, base: Any) -> None:
        """Count a container and queue a sample of its items. ``base`` is its built-in type, such as ``list``."""
        if not (length := base.__len__(visit.thing)):
            return
        # A weight above 1 means that this deque is one of many in a larger container. Its `maxlen` is then no limit on
        # the whole, since the container may keep gaining deques.
        if base is deque and visit.weight == 1 and (maxlen := deque.maxlen.__get__(visit.thing)):
            visit = visit._replace(filled=length / maxlen)
        self._holding(visit).items += round(visit.weight * length)
        if not visit.has_final_name and base in (list, deque, dict):
            self._holding(visit).first_item = id(next(base.__iter__(visit.thing)))
        self._add_bytes(visit, "host", visit.weight * base.__sizeof__(visit.thing))
        items = _sample_of(visit, base, length)
        # An item that is in the sample several times is one shared object, and stands for no others.
        times_seen = Counter(map(id, items))
        self._add_items(visit, [item for item in items if times_seen[id(item)] == 1], length / len(items))
        self._add_items(visit, [item for item in items if times_seen[id(item)] > 1], weight=1)

    def _add_items(self, visit: _Visit, items: Iterable[object], weight: float) -> None:
        """Queue items under their container's name. Each stands for ``weight`` of the container's items."""
        inner = visit._replace(depth=visit.depth + 1, weight=visit.weight * weight, has_final_name=True)
        self._queue += [inner._replace(thing=item) for item in items if item is not None]

    def _add_closure(self, visit: _Visit) -> None:
        """Queue the variables that a function of the user's has captured, each under the variable's own name."""
        function: Any = visit.thing
        if type(function.__module__) is str and self._is_users_module(function.__module__):
            for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
                self._queue.append(_Visit(cell.cell_contents, name, visit.depth + 1, visit.weight))

    def _add_object(self, visit: _Visit) -> None:
        """Queue the attributes of an instance, or of a class of the user's. Our own objects are left out."""
        thing: Any = visit.thing
        if issubclass(type(thing), type):
            if self._is_users_class(thing):
                self._add_attributes(_Visit(thing, class_name(thing), visit.depth), namespace_of(thing).items())
            return
        # Classes are recognised by name, so that their libraries need not be imported.
        bases = {class_name(base) for base in bases_of(type(thing))}
        if module_name(type(thing)).startswith("lightning_steptime") or (visit.depth and bases & {*_ONLY_AS_ROOTS}):
            return
        if "Metric" in bases and not visit.has_final_name:
            self.holdings[visit.name] = Holding(kind="metric")
            visit = visit._replace(has_final_name=True)
        if "Dataset" in bases:
            visit = visit._replace(is_in_dataset=True)
        found = list(attributes(thing))
        if issubclass(type(thing), torch.nn.Module):  # name a parameter "weight", not "_parameters"
            registries = [value for name, value in found if name in internals.MODULE_REGISTRIES]
            found = [entry for entry in found if entry[0] not in internals.MODULE_REGISTRIES]
            found += [entry for registry in registries for entry in entries(registry)]  # type: ignore[arg-type]
        self._add_attributes(visit, found)
        self._queue.append(_Visit(type(thing), "", visit.depth))  # the class gets its own name when it is visited

    def _add_attributes(self, visit: _Visit, found: Iterable[tuple[str, object]]) -> None:
        """Queue (name, value) pairs. Empty values are skipped, so that they do not use up ``MAX_OBJECTS``."""
        for name, value in found:
            is_empty = value is None or type(value) is bool or (id(type(value)) in _EMPTIABLE_TYPE_IDS and not value)
            if not is_empty and not name.startswith("__"):
                path = visit.name if visit.has_final_name else f"{visit.name}.{name}"
                self._queue.append(visit._replace(thing=value, name=path, depth=visit.depth + 1))


def _sample_of(visit: _Visit, base: Any, length: int) -> Sequence[object]:
    """Return the items that stand for a container: evenly spaced ones of a list or a tuple, and else the first ones."""
    # The items of an outer container, such as one entry for each step, are alike. Those of an inner one, such as one
    # step's gradients, differ far more in size, so more of them are visited, unless there are very many in all.
    wants_more = visit.has_final_name and visit.weight * length < _TOO_MANY_INNER_ITEMS
    count = _SAMPLED_INNER_ITEMS if wants_more else _SAMPLED_ITEMS
    if base in (list, tuple):
        odd_stride = length // count | 1  # of [input, label, input, label, ...] an even stride would see only inputs
        spaced: Sequence[object] = base.__getitem__(visit.thing, slice(None, None, odd_stride))
        return spaced
    # These cannot be sliced. As with a list, a container of less than twice the count is visited whole.
    return list(islice(dict.values(visit.thing) if base is dict else base.__iter__(visit.thing), 2 * count))  # type: ignore[arg-type]


def _graph_depth(node: Any) -> int:
    """Return the length of one path back through an autograd graph, or ``sys.maxsize`` if it is too long to follow.

    The aim is to notice ``total += loss``, which chains the graphs of all steps together. Each addition has two inputs:
    this step's loss, and the older total. So the path always takes the oldest input, and grows by a node in each step.
    """
    for depth in range(1, _MAX_GRAPH_DEPTH):
        earlier = [following for following, _ in node.next_functions if following is not None]
        if not earlier:
            return depth
        node = min(earlier, key=lambda each: internals.NODE_NUMBER.of(each)())  # torch numbers nodes as it makes them
    return sys.maxsize
