"""Finds the holder of a memory leak: the attribute or global variable that keeps the growing data.

It compares two walks (see walk.py), each of which measures what the user's objects hold. A place is ``host`` or
``device``. A tensor's autograd graph cannot be measured, so a holder of graphs may cost far more than its own bytes.
"""

import sys
from dataclasses import dataclass
from types import ModuleType

from lightning_steptime.measure.loop import Loop
from lightning_steptime.measure.memory.walk import Holding, Walk
from lightning_steptime.measure.tracing.frames import UserCode
from lightning_steptime.record.memory import MemorySample
from lightning_steptime.record.schema import Holder

_LEAST_SHARE = 0.3  # of the growth, which a holder without graphs must have
_MANY_OBJECTS = 200_000  # fewer take too little memory for their copies to matter
_MAX_MODULES = 200  # the latest imports are searched for globals
_LEFT_AFTER_CLEARING = 0.5  # a container that keeps less than this share of its items has been cleared
_SLOWER_GROWTH = 0.95  # of its earlier rate: two walks measure the same rate a little differently
_LEAST_NEW_ITEMS = 16  # two walks count a container's items a little differently


@dataclass(frozen=True)
class Census:
    """A finished walk, and the sample of memory that was taken with it."""

    walk: Walk
    sample: MemorySample


def take_census(loop: Loop, sample: MemorySample) -> Census:
    """Walk the loop's objects and the globals of the user's modules."""
    user_code = UserCode(loop.user_objects())
    verdicts: dict[str, bool] = {}

    def is_users(name: str) -> bool:
        if name not in verdicts:
            module = sys.modules.get(name)
            path = vars(module).get("__file__") if type(module) is ModuleType else None
            verdicts[name] = name == "__main__" or (type(path) is str and user_code.owns(name, path))
        return verdicts[name]

    modules = [module for name, module in list(sys.modules.items()) if is_users(name)]
    searched = modules[-_MAX_MODULES:] + modules[:1]  # the first is normally `__main__`
    walk = Walk(is_users)
    walk.run(list(loop.memory_roots()), searched)
    return Census(walk, sample)


def find_holder(before: Census, after: Census, place: str) -> Holder:
    """Return what best explains a place's growth between two walks. That is the first of these that exists:

    1. the name that gained the most bytes, if they are ``_LEAST_SHARE`` of the growth or more;
    2. of the names that keep more and more autograd graphs, the one that gained the most bytes;
    3. as a hint only, under ``lengthening``, the container that gained the most items, if it gained many.

    If there is none, the result is empty.
    """
    steps = max(1, after.sample["steps"] - before.sample["steps"])
    grown = after.sample[place] - before.sample.get(place, 0)
    pairs = {
        name: (before.walk.holdings.get(name, Holding()), now)
        for name, now in after.walk.holdings.items()
        if name in before.walk.holdings or before.walk.is_complete  # an unfinished walk may just have missed the name
    }
    sizes = {name: now.sizes[place] - then.sizes[place] for name, (then, now) in pairs.items()}
    with_graphs = [name for name, (then, now) in pairs.items() if _gains_graphs(then, now, steps)]
    name = max(sizes, key=sizes.__getitem__, default="")
    if sizes.get(name, 0) < _LEAST_SHARE * grown or sizes.get(name, 0) <= 0:
        name = max(with_graphs, key=sizes.__getitem__, default="")
    if name:
        then, now = pairs[name]
        holder: Holder = {"name": name, "kind": now.kind, "keeps_graph": name in with_graphs}
        holder["bytes_per_step"] = max(0, sizes[name]) / steps
        if now.bounded_sizes[place] - then.bounded_sizes[place] > sizes[name] / 2:
            holder["bound"] = "trimmed"  # most of the gain is in containers that have a maximum length
            # The items' graphs are not measured, so the place may grow by more than the items do.
            scale = max(1, grown / max(1, sizes[name]))
            holder["full_at_bytes"] = after.sample[place] + scale * now.sizes_to_come[place]
        return holder
    items = {name: now.items - then.items for name, (then, now) in pairs.items()}
    longest = max(items, key=items.__getitem__, default="")
    return {"lengthening": longest} if items.get(longest, 0) >= max(_LEAST_NEW_ITEMS, steps / 2) else {}


def was_cleared(before: Census, after: Census, name: str) -> bool:
    """Tell whether a holder has lost most of its items, or of its graph, between two walks."""
    if name not in before.walk.holdings or not (name in after.walk.holdings or after.walk.is_complete):
        return False
    then = before.walk.holdings[name]
    now = after.walk.holdings.get(name, Holding())
    return now.items + now.graph_depth < _LEFT_AFTER_CLEARING * (then.items + then.graph_depth)


def has_become_full(before: Census, after: Census, holder: Holder, place: str) -> bool:
    """Tell whether a holder has begun to drop old items for new ones between two walks, as a full buffer does.

    The process's size can hide that, since the allocator may go on taking new pages for a while.
    """
    name = holder.get("name", "")
    then = before.walk.holdings.get(name, Holding())
    now = after.walk.holdings.get(name, Holding())
    if then.first_item is None or now.first_item in (None, then.first_item):
        return False
    # A leak that is shuffled or sorted gets a new first item too, but it grows as fast as before.
    steps = after.sample["steps"] - before.sample["steps"]
    return now.sizes[place] - then.sizes[place] < _SLOWER_GROWTH * holder["bytes_per_step"] * steps


def _gains_graphs(then: Holding, now: Holding, steps: float) -> bool:
    """Tell whether a holder keeps more tensors with an autograd graph, or one whose graph grows with each step."""
    has_more_graphs = now.graphs >= then.graphs + 2
    is_too_deep_to_measure = now.graph_depth == sys.maxsize
    is_deeper = 0 < then.graph_depth <= now.graph_depth - steps / 2  # by a node in every second step, or more
    return has_more_graphs or is_too_deep_to_measure or is_deeper


def find_copied(census: Census) -> Holder:
    """Return the largest holder of very many Python objects, preferring a data set's attribute.

    Reading an object changes its reference count, so each forked worker ends up with its own copy of them all.
    """
    large = {name: each for name, each in census.walk.holdings.items() if each.objects >= _MANY_OBJECTS}
    of_data = [name for name, each in large.items() if each.kind == "dataset"] or list(large)
    if not of_data:
        return {}
    name = max(of_data, key=lambda name: large[name].sizes["host"])
    return {"name": name, "kind": "python_objects", "size_bytes": large[name].sizes["host"]}
