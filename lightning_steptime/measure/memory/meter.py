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
    """Reads memory without waiting for the device. ``refresh`` does the slow readings, in the watchdog's thread."""

    def __init__(self, device: Device) -> None:
        self.worker_pids: set[int] = set()
        self._device = device
        self._refreshing = Lock()
        self._refresh_at = 0.0
        self._workers: int | None = None
        self._workers_peak = 0
        self._host_limit: int | None = None
        self._host_free_and_used: int | None = None  # what we use plus what is free: the most that we could use
        self._host_peak = 0
        self._mapped_files = 0
        self._earlier_host_peak = 0
        self._device_limit: int | None = None
        self._device_peak = 0
        self._named_peak = 0  # the device's peak when its phase was last noted
        self._torch_peak = 0
        self._peak_bucket: str | None = None  # that phase, such as "backward"

    def start(self) -> None:
        """Note the peaks so far, which belong to whatever the process did before this run."""
        sizes = host.status()
        self._earlier_host_peak = sizes.peak
        self._mapped_files = sizes.mapped_files  # the libraries; what is mapped later is page cache
        if self._device.is_cuda:
            self._torch_peak = self._device.memory_counters().peak
        self._read_limits()

    def refresh(self) -> None:
        began = time.monotonic()
        if began < self._refresh_at or not self._refreshing.acquire(blocking=False):
            return
        try:
            self._read_workers()
            self._read_limits()
        finally:
            self._refreshing.release()
        self._refresh_at = began + max(_SHORTEST_PAUSE_S, _PAUSE_IN_READINGS * (time.monotonic() - began))

    def _read_limits(self) -> None:
        sizes = host.status()
        if limits := host.limits(sizes):
            self._host_limit = min(limit.size for limit in limits)
            self._host_free_and_used = min(limit.free for limit in limits) + self._used(sizes) + (self._workers or 0)

    def _read_workers(self) -> None:
        """Measure what the workers add. Pages shared with this process count as its own, and other pages once."""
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
        self._workers = max(added, sum(pages.private for pages in workers))  # a forked rank shares with its parent too
        self._workers_peak = max(self._workers_peak, self._workers)

    def _used(self, sizes: host.Status) -> int:
        """Return the process's bytes, and count them towards the host's peak."""
        files = sizes.mapped_files
        used = host.held(sizes) + min(files, self._mapped_files)
        highest = used
        if sizes.peak > self._earlier_host_peak:  # the system's peak has risen, perhaps between our readings
            self._earlier_host_peak = sizes.peak
            highest = max(used, sizes.peak - max(0, files - self._mapped_files))
        self._host_peak = max(self._host_peak, highest + (self._workers or 0))
        return used

    def read(self) -> dict[str, int]:
        """Return the bytes in use by place. A place's ``_ceiling`` is the use at which it would run out."""
        sample: dict[str, int] = {}
        sizes = host.status()
        if used := self._used(sizes):
            sample |= {"host": used, "address_space": sizes.address_space}
        if (workers := self._workers) is not None:
            sample["workers"] = workers
        if self._host_free_and_used is not None:
            sample["host_ceiling"] = self._host_free_and_used
        if self._device.is_cuda:
            self._device_limit = self._device_limit or self._device.memory_limit()
            counters = self._device.memory_counters()
            sample |= {"device": counters.allocated, "retries": counters.retries, "releases": counters.releases}
            sample["device_ceiling"] = self._device_limit
        return sample

    def has_new_device_peak(self) -> bool:
        """Tell whether the device's use is clearly higher than ever in this run. The user may reset torch's peak."""
        counters = self._device.memory_counters()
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
