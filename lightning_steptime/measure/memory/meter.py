"""Measures the memory that a rank's process, its loader workers and its GPU use, with the peaks and limits.

The readings show leaks, and say how near the run is to running out of memory. All sizes are in bytes.

The system's figure for a process, its resident size, would mislead in two ways, and both are corrected here:

- It includes the pages of mapped files, which the kernel can drop at any time. Reading through a memory-mapped data set
  would look like a leak. So mapped files count only up to their size at the run's start, which is taken to be the
  libraries. With 2 GB allocated, 0.5 GB of libraries and 30 GB of a data set mapped later, the use is 2.5 GB.
- A forked worker shares most of its pages with its parent, so their sizes cannot be summed. Only what the workers add
  to the process is counted.
"""

import os
import time
from threading import Lock

from lightning_steptime.base.device import Device
from lightning_steptime.measure.memory import host
from lightning_steptime.record.schema import MemoryUse

PART = "the measuring of memory"  # what a warning calls this code if it fails

_SHORTEST_PAUSE_S = 0.25  # between two slow readings
_PAUSE_IN_READINGS = 30  # the next slow reading waits for 30 times the last one's duration, to take 1/30 of a core
_NEW_PEAK = 1.01  # the GPU's peak must rise by more than this factor to be credited to another phase


class MemoryMeter:
    """A reader of one run's memory, which remembers the peaks and never waits for the GPU.

    The memory probe calls ``start``, and then ``read`` between steps, which is quick. The slow readings (workers and
    limits) are made by ``refresh`` in a background thread, and ``read`` uses the latest. On a GPU the probe also asks
    ``has_new_device_peak``, and answers a yes with ``name_device_peak``. tracing/workers.py fills ``worker_pids``.
    """

    def __init__(self, device: Device) -> None:
        self.worker_pids: set[int] = set()
        self._device = device
        self._refreshing = Lock()
        self._next_refresh_at = 0.0
        self._workers: int | None = None  # the bytes that the workers add, or None without a reading
        self._workers_peak = 0
        self._host_limit: int | None = None  # the smallest of the machine's memory, the cgroups' limits and `ulimit`
        self._host_ceiling: int | None = None  # what we use plus what is free: the most that we could use
        self._host_peak = 0  # of the process and its workers together
        self._library_bytes = 0  # the resident pages of mapped files at the run's start
        self._earlier_host_peak = 0  # the system's own figure for the process's peak, when last read
        self._device_limit: int | None = None
        self._device_peak = 0
        self._named_peak = 0  # the device's peak when its phase was last noted
        self._peak_bucket: str | None = None  # that phase, such as "backward"
        self._torch_peak = 0  # torch's own figure for the peak, when last read

    def start(self) -> None:
        """Note the peaks so far, which belong to whatever the process did before this run."""
        sizes = host.status()
        self._earlier_host_peak = sizes.peak
        self._library_bytes = sizes.mapped_files
        if self._device.is_cuda:
            self._torch_peak = self._device.memory_counters().peak
        self._read_limits()

    def refresh(self) -> None:
        """Make the slow readings, unless it is too soon after the last ones or another thread is making them."""
        began = time.monotonic()
        if began < self._next_refresh_at or not self._refreshing.acquire(blocking=False):
            return
        try:
            self._read_workers()
            self._read_limits()
        finally:
            self._refreshing.release()
        self._next_refresh_at = began + max(_SHORTEST_PAUSE_S, _PAUSE_IN_READINGS * (time.monotonic() - began))

    def _read_limits(self) -> None:
        sizes = host.status()
        if limits := host.limits(sizes):
            self._host_limit = min(limit.size for limit in limits)
            # Other processes use up a limit too, so the ceiling goes by what is free, and not by the limit's size.
            self._host_ceiling = min(limit.free for limit in limits) + self._used(sizes) + (self._workers or 0)

    def _read_workers(self) -> None:
        """Measure the bytes that the workers add: those of this process and its workers, less this process's own.

        A process's ``proportional`` size divides each shared page among its users, so a sum counts that page once.
        If this process holds 4 GB, and shares them all with three workers that have 1 GB each of their own, the sum is
        7 GB. The workers then add 3 GB.
        """
        # The set is copied, since the training thread may add to it. Both readers give None for an ended process.
        ended = {pid for pid in self.worker_pids.copy() if not host.allocated_by(pid)}
        self.worker_pids -= ended
        workers = [pages for pid in self.worker_pids.copy() if (pages := host.pages_of(pid))]
        held_before = host.held(host.status())  # this process's bytes that the kernel cannot drop
        if not (workers and (own := host.pages_of(os.getpid()))):
            self._workers = None
            return
        together = own.proportional + sum(pages.proportional for pages in workers)
        # `pages_of` is slow, and training goes on meanwhile. Subtracting the larger of the readings before and after it
        # keeps this process's own change in size from being charged to the workers.
        added = together - max(held_before, host.held(host.status()))
        # If this rank was itself forked, a share of its pages goes to its parent, and `added` is too low.
        # The workers add at least the pages that they share with nobody.
        self._workers = max(added, sum(pages.private for pages in workers))
        self._workers_peak = max(self._workers_peak, self._workers)

    def _used(self, sizes: host.Status) -> int:
        """Return the process's bytes, with its libraries but no other mapped files, and update the host's peak."""
        mapped_files = sizes.mapped_files
        used = host.held(sizes) + min(mapped_files, self._library_bytes)  # `held` is the size without mapped files
        highest = used
        # The system keeps the process's peak resident size, which catches a spike between two of our readings. It may
        # date from before this run, so it counts only when it has risen. It includes mapped files, so those beyond the
        # libraries are subtracted, at their present size.
        if sizes.peak > self._earlier_host_peak:
            self._earlier_host_peak = sizes.peak
            highest = max(used, sizes.peak - max(0, mapped_files - self._library_bytes))
        self._host_peak = max(self._host_peak, highest + (self._workers or 0))
        return used

    def read(self) -> dict[str, int]:
        """Return the bytes in use under "host", "workers" and "device", as far as they are known.

        "host_ceiling" and "device_ceiling" are the use at which memory would run out, and "address_space" is the
        process's virtual size. Two running counts come from torch's GPU allocator: "retries" of an allocation after
        emptying the cache, and "releases" of cached memory to the driver.
        """
        sample: dict[str, int] = {}
        sizes = host.status()
        if used := self._used(sizes):
            sample |= {"host": used, "address_space": sizes.address_space}
        if (workers := self._workers) is not None:
            sample["workers"] = workers
        if self._host_ceiling is not None:
            sample["host_ceiling"] = self._host_ceiling
        if self._device.is_cuda:
            self._device_limit = self._device_limit or self._device.memory_limit()
            counters = self._device.memory_counters()
            sample |= {"device": counters.allocated, "retries": counters.retries, "releases": counters.releases}
            sample["device_ceiling"] = self._device_limit
        return sample

    def has_new_device_peak(self) -> bool:
        """Update the device's peak, and tell whether it is clearly higher than at the last ``name_device_peak``."""
        counters = self._device.memory_counters()
        # Torch's peak counts only when it changes: it may date from before this run, and the user may reset it.
        highest = counters.peak if counters.peak != self._torch_peak else counters.allocated
        self._torch_peak = counters.peak
        self._device_peak = max(self._device_peak, highest)
        return self._device_peak > _NEW_PEAK * self._named_peak

    def name_device_peak(self, bucket: str | None) -> None:
        """Note the phase in which the device's peak was reached, or None if that is unknown."""
        self._peak_bucket = bucket
        self._named_peak = self._device_peak

    def peaks(self) -> dict[str, MemoryUse]:
        """Return the peak and the limit of the host and of the device, as far as they are known."""
        peaks: dict[str, MemoryUse] = {}
        if self._host_peak:
            peaks["host"] = {"peak_bytes": self._host_peak}
            if self._host_limit:
                peaks["host"]["limit_bytes"] = self._host_limit
            if self._workers_peak:
                peaks["host"]["workers_peak_bytes"] = self._workers_peak
        if self._device_limit:
            peaks["device"] = {"peak_bytes": self._device_peak, "limit_bytes": self._device_limit}
            if self._peak_bucket:
                peaks["device"]["peak_bucket"] = self._peak_bucket
        return peaks

    def keys_to_log(self) -> dict[str, float]:
        """Return the present use and the limits for the loggers, such as ``{"steptime/host_memory_mb": 2500.0}``."""
        sample = self.read()
        sizes = {f"{place}_memory": sample.get(place) for place in ("host", "workers", "device")}
        sizes |= {"host_memory_limit": self._host_limit, "device_memory_limit": self._device_limit}
        return {f"steptime/{name}_mb": size / 1e6 for name, size in sizes.items() if size is not None}
