"""Names the collectives of ``torch.distributed``, and keeps what a rank last did with them for the report of a hang."""

from dataclasses import dataclass

import torch.distributed

GRADIENT_EXCHANGE = "the gradient exchange"
BUFFER_BROADCAST = "DDP's broadcast before forward"

# How the names of a process group's methods begin, and the collective as users call it. The first match counts.
_COLLECTIVES = {
    "allreduce": "all_reduce",
    "allgather": "all_gather",
    "all_gather": "all_gather",
    "alltoall": "all_to_all",
    "all_to_all": "all_to_all",
    "reduce_scatter": "reduce_scatter",
    "reduce": "reduce",
    "gather": "gather",
    "scatter": "scatter",
    "broadcast": "broadcast",
    "send": "send",
    "recv": "recv",
    "barrier": "barrier",
    "monitored_barrier": "monitored_barrier",
}


def collective_methods() -> dict[str, str]:
    """Return the methods of ``ProcessGroup`` that communicate in this version of torch, each with its collective."""
    methods: dict[str, str] = {}
    for method in vars(torch.distributed.ProcessGroup):
        for start, collective in _COLLECTIVES.items():
            if method.lstrip("_").startswith(start):
                methods.setdefault(method, collective)
    return methods


@dataclass
class Collectives:
    """The last collective that this rank entered, and the first step in which it left out DDP's gradient exchange."""

    last: str = ""
    first_skipped: int | None = None
