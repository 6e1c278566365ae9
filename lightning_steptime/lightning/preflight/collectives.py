"""Makes the collectives of a fake process group act as if every rank held the same values as this one.

``check-lr`` uses such a group to run one process as rank 0 of a distributed job.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from lightning_steptime.base.patches import Function, patch_permanently
from lightning_steptime.scripts.patching import Replacement, replace_everywhere

Arguments = dict[str, Any]


def simulate_collectives() -> None:
    """Replace, permanently, the functions that would fail or give a wrong result in a fake group."""
    stand_ins: list[tuple[Function, Callable[[Function, Arguments], Any]]] = [
        (dist.new_group, _new_group),
        (dist.all_reduce, _sum),
        (dist.reduce, _sum),
        (dist.all_gather_object, _all_gather_object),
        (dist.gather_object, _gather_object),
        (dist.scatter_object_list, _scatter_object_list),
        (dist.monitored_barrier, lambda original, arguments: None),
    ]
    replace_everywhere([Replacement(original, _by_name(stand_in)) for original, stand_in in stand_ins])
    # Call the model alone, since DDP's exchange of gradients needs a real group.
    patch_permanently(
        DistributedDataParallel, "forward", lambda _: lambda ddp, *args, **kwargs: ddp.module(*args, **kwargs)
    )
    # Lightning calls this one around prepare_data.
    dist.ProcessGroup.monitored_barrier = lambda *args, **kwargs: None  # type: ignore[attr-defined]


def _by_name(stand_in: Callable[[Function, Arguments], Any]) -> Function:
    """Bind a call to the signature of the installed torch, so that a stand-in takes exactly torch's arguments."""

    def call(original: Function, /, *args: Any, **kwargs: Any) -> Any:
        bound = inspect.signature(original).bind(*args, **kwargs)
        bound.apply_defaults()
        return stand_in(original, bound.arguments)

    return call


def _new_group(original: Function, arguments: Arguments) -> Any:
    """Make a fake group, since one with a real backend would wait for the other ranks."""
    return original(**arguments | {"backend": None, "pg_options": None})


def _sum(original: Function, arguments: Arguments) -> Any:
    if arguments["op"] == dist.ReduceOp.SUM:
        arguments["tensor"].detach().mul_(dist.get_world_size(arguments["group"]))
    return original(**arguments)


def _all_gather_object(original: Function, arguments: Arguments) -> None:
    gathered = arguments["object_list"]
    gathered[:] = [arguments["obj"]] * len(gathered)


def _gather_object(original: Function, arguments: Arguments) -> None:
    if gathered := arguments["object_gather_list"]:
        gathered[:] = [arguments["obj"]] * len(gathered)


def _scatter_object_list(original: Function, arguments: Arguments) -> None:
    if objects := arguments["scatter_object_input_list"]:
        arguments["scatter_object_output_list"][0] = objects[0]
