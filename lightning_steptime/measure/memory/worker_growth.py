"""Tracks how much memory the DataLoader workers allocate while they live, to find a leak inside them."""

from collections.abc import Iterable

from lightning_steptime.measure.memory import host
from lightning_steptime.record.memory import MIN_GROWTH_BYTES, MemorySample, with_sample


class WorkerGrowth:
    """Keeps the samples of the set of workers that grew most.

    Most loaders start new workers in each epoch, so the run's own samples rise and fall, and show no steady growth.
    In these samples, ``workers`` and ``address_space`` are what the workers have added since they were first seen.
    """

    def __init__(self) -> None:
        self._first_readings: dict[int, host.Allocated] = {}
        self._current: list[MemorySample] = []  # of the workers that are alive
        self._earlier: list[MemorySample] = []  # of the earlier set of workers that grew most

    def add(self, sample: MemorySample, pids: Iterable[int]) -> None:
        readings = {pid: reading for pid in pids if (reading := host.allocated_by(pid))}
        if self._first_readings.keys() - readings.keys():  # a worker has exited
            self._earlier = max(self._earlier, self._current, key=_added_bytes)
            self._current = []
            self._first_readings = {}
        if not readings:
            return
        self._first_readings = readings | self._first_readings
        pairs = [(self._first_readings[pid], now) for pid, now in readings.items()]
        added = {
            "workers": sum(now.written - first.written for first, now in pairs),
            "address_space": sum(now.address_space - first.address_space for first, now in pairs),
        }
        self._current = with_sample(self._current, sample | added, ["workers"])

    def samples(self) -> list[MemorySample]:
        """Return the samples, or none while the workers have added too little to matter."""
        largest = max(self._earlier, self._current, key=_added_bytes)
        return largest if _added_bytes(largest) >= MIN_GROWTH_BYTES else []


def _added_bytes(samples: list[MemorySample]) -> float:
    return max((sample["workers"] for sample in samples), default=0)
