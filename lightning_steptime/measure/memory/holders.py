"""Finds the holder of growing memory: the attribute or global variable of the user's that keeps the data alive.

``take_census`` measures what each such name holds, by a walk over the user's objects (walk.py). ``find_holder``
compares two censuses. For example, the process grows by 100 MB in 50 steps, and ``Model.outputs`` goes from 20 MB to
110 MB. Then that name is the holder, at 1.8 MB a step. The argument ``place`` says which memory: "host" or "device".

Not every holder is a leak. ``was_cleared`` and ``has_become_full`` tell from later censuses that its growth is bounded.
``find_copied`` explains another kind of growth, that of loader workers which copy the training process's objects.
"""

import sys
from dataclasses import dataclass
from types import ModuleType

from lightning_steptime.measure.loop import Loop
from lightning_steptime.measure.memory.walk import Holding, Walk
from lightning_steptime.measure.tracing.frames import UserCode
from lightning_steptime.record.memory import MemorySample
from lightning_steptime.record.schema import Holder

_LEAST_SHARE = 0.3  # of the growth; a name that gained less does not explain it by its bytes alone
_MANY_OBJECTS = 200_000  # fewer take too little memory for their copies to matter
_MAX_MODULES = 200  # only this many of the user's modules, the latest imported, are searched for globals
_LEFT_AFTER_CLEARING = 0.5  # a container that keeps less than this share of its items has been cleared
_SLOWER_GROWTH = 0.95  # of the earlier rate; it is below 1, since two walks measure the same rate a little differently
_LEAST_NEW_ITEMS = 16  # a smaller gain may be an error, since a walk estimates the items of nested containers
_TOO_DEEP = sys.maxsize  # the `graph_depth` of an autograd graph that the walk gave up following

_Changes = dict[str, tuple[Holding, Holding]]
"""By name, what it held at the earlier walk and at the later one."""


@dataclass(frozen=True)
class Census:
    """A measurement of what the user's objects hold, with the process's memory use at that moment.

    ``walk.holdings`` has a ``Holding`` for each name. A walk has limits, and ``walk.is_complete`` is False if it hit
    one. ``sample`` has the count of "steps" so far, and the bytes in use under "host" and "device".
    """

    walk: Walk
    sample: MemorySample


def take_census(loop: Loop, sample: MemorySample) -> Census:
    """Measure what the training loop's objects, such as the model, and the globals of the user's modules hold."""
    user_code = UserCode(loop.user_objects())
    verdicts: dict[str, bool] = {}

    def is_users(name: str) -> bool:
        if name not in verdicts:
            module = sys.modules.get(name)
            # Read only plain modules, so that no attribute lookup of a lazy or replaced module runs.
            path = vars(module).get("__file__") if type(module) is ModuleType else None
            verdicts[name] = name == "__main__" or (type(path) is str and user_code.owns(name, path))
        return verdicts[name]

    modules = [module for name, module in list(sys.modules.items()) if is_users(name)]
    searched = modules[-_MAX_MODULES:] + modules[:1]  # the first is normally `__main__`
    walk = Walk(is_users)
    walk.run(list(loop.memory_roots()), searched)
    return Census(walk, sample)


def find_holder(before: Census, after: Census, place: str) -> Holder:
    """Return what best explains the growth of memory between two censuses. That is the first of these that exists:

    1. The name that gained the most bytes, if they are ``_LEAST_SHARE`` of the growth or more.
    2. Of the names that keep more and more autograd graph, the one that gained the most bytes. A walk cannot measure
       a graph's memory, so a list of losses that were not detached may cost far more than its own few bytes.
    3. As a hint only, under ``lengthening``, the container that gained the most items, if it gained many.

    If there is none, the result is empty.
    """
    steps = max(1, after.sample["steps"] - before.sample["steps"])
    total_growth = after.sample[place] - before.sample.get(place, 0)
    # A name that the earlier walk lacks held nothing then. But an incomplete walk may just have missed the name.
    changes: _Changes = {
        name: (before.walk.holdings.get(name, Holding()), now)
        for name, now in after.walk.holdings.items()
        if name in before.walk.holdings or before.walk.is_complete
    }
    gained_bytes = {name: now.sizes[place] - then.sizes[place] for name, (then, now) in changes.items()}
    with_graphs = [name for name, (then, now) in changes.items() if _gains_graphs(then, now, steps)]
    name = max(gained_bytes, key=gained_bytes.__getitem__, default="")
    if gained_bytes.get(name, 0) < _LEAST_SHARE * total_growth or gained_bytes.get(name, 0) <= 0:
        name = max(with_graphs, key=gained_bytes.__getitem__, default="")
    if not name:
        return _lengthening_container(changes, steps)

    then, now = changes[name]
    holder: Holder = {"name": name, "kind": now.kind, "keeps_graph": name in with_graphs}
    holder["bytes_per_step"] = max(0, gained_bytes[name]) / steps
    # A deque with a `maxlen`, or an `lru_cache`, stops growing once it is full. If most of the gain is in such
    # containers, the holder is recorded as "trimmed", with a forecast of the memory in use when they are full.
    gained_in_bounded_containers = now.bounded_sizes[place] - then.bounded_sizes[place]
    if gained_in_bounded_containers > gained_bytes[name] / 2:
        holder["bound"] = "trimmed"
        bytes_until_full = now.sizes_to_come[place]
        # The items' graphs are not measured, so the memory may grow by more than a byte for each byte of the items.
        growth_per_held_byte = max(1, total_growth / max(1, gained_bytes[name]))
        holder["full_at_bytes"] = after.sample[place] + growth_per_held_byte * bytes_until_full
    return holder


def _gains_graphs(then: Holding, now: Holding, steps: float) -> bool:
    """Tell whether a name keeps more and more autograd graph, in either of two ways.

    ``losses.append(loss)`` raises ``graphs``, the count of tensors that have a graph. A gain of one does not count,
    since ``self.last_loss = loss`` gives that once. ``total += loss`` keeps a single tensor, but adds a node to its
    graph each time, which raises ``graph_depth``.
    """
    has_more_graphs = now.graphs >= then.graphs + 2
    is_too_deep_to_measure = now.graph_depth == _TOO_DEEP
    is_deeper = 0 < then.graph_depth <= now.graph_depth - steps / 2  # by a node in every second step, or more
    return has_more_graphs or is_too_deep_to_measure or is_deeper


def _lengthening_container(changes: _Changes, steps: float) -> Holder:
    """Name the container that gained the most items, if it gained at least one in every second step."""
    gained_items = {name: now.items - then.items for name, (then, now) in changes.items()}
    name = max(gained_items, key=gained_items.__getitem__, default="")
    return {"lengthening": name} if gained_items.get(name, 0) >= max(_LEAST_NEW_ITEMS, steps / 2) else {}


def was_cleared(before: Census, after: Census, name: str) -> bool:
    """Tell whether a holder has lost most of its contents between two censuses, as a list emptied each epoch does."""
    # A walk does not list an empty container, so a missing name counts as empty, provided that the walk was complete.
    if name not in before.walk.holdings or not (name in after.walk.holdings or after.walk.is_complete):
        return False
    then = before.walk.holdings[name]
    now = after.walk.holdings.get(name, Holding())
    # A list grows in items, and a running sum in the depth of its graph. Adding the two covers both kinds of holder.
    return now.items + now.graph_depth < _LEFT_AFTER_CLEARING * (then.items + then.graph_depth)


def has_become_full(before: Census, after: Census, holder: Holder, place: str) -> bool:
    """Tell whether an earlier result of ``find_holder`` now drops old items for new ones, as a full buffer does.

    The process's size can hide that, since the allocator may go on taking new pages for a while. So the signs are that
    the container's first item is another one, and that the holder grows more slowly than it did.
    """
    name = holder.get("name", "")
    then = before.walk.holdings.get(name, Holding())
    now = after.walk.holdings.get(name, Holding())
    # `first_item` is the id of the first item of a list, deque or dict, and None for any other holder.
    if then.first_item is None or now.first_item in (None, then.first_item):
        return False
    # A leak that is shuffled or sorted gets a new first item too, but it grows as fast as before.
    steps = after.sample["steps"] - before.sample["steps"]
    return now.sizes[place] - then.sizes[place] < _SLOWER_GROWTH * holder["bytes_per_step"] * steps


def find_copied(census: Census) -> Holder:
    """Return the largest holder of very many Python objects, preferring a data set's attribute.

    A forked worker shares the training process's pages until it writes to them. But reading an object changes its
    reference count, so each worker ends up with its own copy of all the objects that it reads.
    """
    large = {name: each for name, each in census.walk.holdings.items() if each.objects >= _MANY_OBJECTS}
    candidates = [name for name, each in large.items() if each.kind == "dataset"] or list(large)
    if not candidates:
        return {}
    name = max(candidates, key=lambda name: large[name].sizes["host"])
    return {"name": name, "kind": "python_objects", "size_bytes": large[name].sizes["host"]}
