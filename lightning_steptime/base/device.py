"""Wraps the device that a rank trains on.

No other file of the package calls ``torch.cuda``, so all that depends on the kind of device is here.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch

from lightning_steptime.base import internals
from lightning_steptime.base.patches import Function, patch_permanently


def is_cuda(device: torch.device) -> bool:
    return device.type == "cuda"


class MemoryCounters(NamedTuple):
    """The bytes that tensors hold on a GPU, and how often torch's cache has given memory back."""

    allocated: int
    peak: int
    retries: int  # allocations that failed, and were tried again after emptying the cache
    releases: int  # calls of `cudaFree`


class Device:
    """The device that a rank trains on. Methods from ``stream`` on are for a GPU only."""

    def __init__(self, device: torch.device) -> None:
        self.torch_device = device
        self.is_cuda = is_cuda(device)

    @classmethod
    def named(cls, name: str | None) -> "Device | None":
        """Return the device, or None if this machine does not have it. Without a name, it is the first GPU."""
        device = torch.device(name or "cuda")
        if device.type == "cuda" and torch.cuda.is_available() and (device.index or 0) < torch.cuda.device_count():
            return cls(torch.device("cuda", device.index or 0))
        return cls(device) if device.type == "cpu" else None

    @property
    def name(self) -> str:
        return torch.cuda.get_device_name(self.torch_device) if self.is_cuda else self.torch_device.type

    def waiter(self) -> Callable[[], None] | None:
        """Return a function that waits for the queued work, or None if the device has no queue, like a CPU."""
        if self.is_cuda:  # wait for the current stream only, since other streams may be waiting for other ranks
            return lambda: None if self.is_capturing() else self.stream().synchronize()
        kind = self.torch_device.type
        return getattr(getattr(torch, kind, None), "synchronize", None) if kind != "cpu" else None

    def stream(self) -> Any:
        """Return the calling thread's current stream."""
        return torch.cuda.current_stream(self.torch_device)

    def memory_counters(self) -> MemoryCounters:
        """Read the counters of torch's allocator, in about 20 microseconds and without a call to the device."""
        stats = torch.cuda.memory_stats_as_nested_dict(self.torch_device)
        if not stats:  # CUDA has not been started yet
            return MemoryCounters(allocated=0, peak=0, retries=0, releases=0)
        allocated = stats["allocated_bytes"]["all"]
        return MemoryCounters(
            allocated["current"], allocated["peak"], stats["num_alloc_retries"], stats["num_device_free"]
        )

    def memory_limit(self) -> int:
        """Return the device's bytes, or the part of them that the user has allowed this process."""
        read_fraction = getattr(torch.cuda, "get_per_process_memory_fraction", lambda device: 1.0)  # from torch 2.6
        return int(torch.cuda.get_device_properties(self.torch_device).total_memory * read_fraction(self.torch_device))

    def generation(self) -> int:
        """Return the major number of the GPU's compute capability."""
        return int(torch.cuda.get_device_capability(self.torch_device)[0])

    def uuid(self) -> str | None:
        """Return the name by which NVIDIA's driver knows the card. Older releases of torch do not give it."""
        uuid = getattr(torch.cuda.get_device_properties(self.torch_device), "uuid", None)
        return f"GPU-{uuid}" if uuid else None

    def new_event(self) -> Any:
        return torch.cuda.Event(enable_timing=True)

    def recorded_event(self) -> Any:
        """Return an event that finishes with the work that has been queued so far."""
        event = self.new_event()
        event.record(self.stream())
        return event

    @staticmethod
    def is_capturing() -> bool:
        return bool(torch.cuda.is_current_stream_capturing())

    def selected(self) -> AbstractContextManager[Any]:
        """Make this the calling thread's current device, for the length of a block."""
        return torch.cuda.device(self.torch_device)

    def spin(self, cycles: int) -> None:
        """Queue a kernel that takes this many cycles."""
        with self.selected():
            internals.CUDA_SPIN.get()(cycles)

    def on_side_stream(self) -> AbstractContextManager[Any]:
        return torch.cuda.stream(torch.cuda.Stream(self.torch_device))

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.torch_device)


def device_in_use() -> torch.device:
    """Return the current GPU if this process has already started CUDA, and otherwise the CPU."""
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_initialized() else torch.device("cpu")


def count_gpus() -> int:
    return torch.cuda.device_count()


def change_gpu_count(make_wrapper: Callable[[Function], Function]) -> None:
    """Wrap ``torch.cuda.device_count`` permanently, in a process that only simulates a run and never trains."""
    patch_permanently(torch.cuda, "device_count", make_wrapper)
