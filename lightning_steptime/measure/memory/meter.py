"""Measures the memory that a rank's process, its loader workers and its device use, with the peaks and limits.

The readings show leaks, and say how near the run is to running out of memory.
"""

import os
import time
from threading import Lock

from lightning_steptime.base.device import Device
from lightning_steptime.measure.memory import host
from lightning_steptime.record.schema import MemoryUse

PART = "the measuring of memory"

_SHORTEST_PAUSE_S = 0.25
_PAUSE_IN_READINGS = 30  # so that the slow readings take a thirtieth of one core at most
_NEW_PEAK = 1.01  # a peak that is hardly higher keeps the phase of the one before


class MemoryMeter:
    """Reads a run's memory without waiting for the device, and remembers the peaks.

    The memory probe calls ``start``, and then ``read`` between steps, which is quick. The slow readings (workers and
    limits) are made by ``refresh`` in the watchdog's thread, and ``read`` uses the latest. On a GPU the probe also asks
    ``has_new_device_peak``, and answers a yes with ``name_device_peak``. tracing/workers.py fills ``worker_pids``.
    """

    def __init__(self, device: Device) -> None:
        self.worker_pids: set[int] = set()
        self._device = device
        self._refreshing = Lock()
        self._next_refresh_at = 0.0
        self._workers: int | None = None  # the bytes that the workers add, or None without a reading
        self._workers_peak = 0
        self._host_limit: int | None = None
        self._host_ceiling: int | None = None  # what we use plus what is free: the most that we could use
        self._host_peak = 0
        self._library_bytes = 0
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
        self._library_bytes = sizes.mapped_files  # files that are mapped later count as page cache
        if self._device.is_cuda:
            self._torch_peak = self._device.memory_counters().peak
        self._read_limits()

    def refresh(self) -> None:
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
            self._host_ceiling = min(limit.free for limit in limits) + self._used(sizes) + (self._workers or 0)

    def _read_workers(self) -> None:
        """Measure the bytes that the workers add: those of this process and its workers, less this process's own."""
        ended = {pid for pid in self.worker_pids.copy() if not host.allocated_by(pid)}
        self.worker_pids -= ended
        workers = [pages for pid in self.worker_pids.copy() if (pages := host.pages_of(pid))]
        before = host.held(host.status())  # this process's bytes that the kernel cannot drop
        if not (workers and (own := host.pages_of(os.getpid()))):
            self._workers = None
            return
        # `proportional` divides each shared page among its users, so the sum counts it once.
        together = own.proportional + sum(pages.proportional for pages in workers)
        added = together - max(before, host.held(host.status()))
        # `added` is too low if this rank was itself forked, and so shares pages with its parent.
        self._workers = max(added, sum(pages.private for pages in workers))
        self._workers_peak = max(self._workers_peak, self._workers)

    def _used(self, sizes: host.Status) -> int:
        """Return the process's bytes, with its libraries but no other mapped files, and update the host's peak."""
        files = sizes.mapped_files
        used = host.held(sizes) + min(files, self._library_bytes)
        highest = used
        if sizes.peak > self._earlier_host_peak:  # the system's peak has risen, perhaps between our readings
            self._earlier_host_peak = sizes.peak
            highest = max(used, sizes.peak - max(0, files - self._library_bytes))
        self._host_peak = max(self._host_peak, highest + (self._workers or 0))
        return used

    def read(self) -> dict[str, int]:
        """Return the bytes in use under "host", "workers" and "device", as far as they are known.

        A key that ends in "_ceiling" has the use at which memory would run out. "retries" and "releases" are running
        counts of torch's GPU allocator.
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
        sample = self.read()
        sizes = {f"{place}_memory": sample.get(place) for place in ("host", "workers", "device")}
        sizes |= {"host_memory_limit": self._host_limit, "device_memory_limit": self._device_limit}
        return {f"steptime/{name}_mb": size / 1e6 for name, size in sizes.items() if size is not None}
