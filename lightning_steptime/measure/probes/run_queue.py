"""Measures how long the training thread and the loader workers were ready to run but had no CPU core, on Linux.

That tells a run that is slowed by other programs from one whose own code is slow.
This is a probe: the run calls its ``on_*`` methods, calls ``after_due_step`` once the count of steps reaches
``due_steps``, and saves what ``facts`` returns.
"""

import time
from pathlib import Path
from threading import get_ident

from lightning_steptime.measure.clock import clocks
from lightning_steptime.measure.probe import Probe
from lightning_steptime.measure.probes.schedstat import ran_and_waited_ns
from lightning_steptime.record.buckets import Row
from lightning_steptime.record.schema import CoreWait, MachineFacts

SCHEDSTAT = Path("/proc/thread-self/schedstat")
MAX_SAMPLES = 32
_PAUSE_S = 0.5


def waited_ns() -> int | None:
    """Return the calling thread's time in Linux's run queue so far, or None where it is not counted."""
    times = ran_and_waited_ns(SCHEDSTAT)
    if not times:
        return None
    _, waited = times
    return waited


class RunQueue(Probe):
    """Samples the wait for a core twice a second, and keeps a few samples, spread over the run."""

    name = "the measuring of waits for a core"

    def on_setup(self) -> None:
        self._thread = get_ident()
        self._now = clocks.host_time()
        self._samples: list[CoreWait] = []
        self._workers: dict[int, tuple[int, int]] = {}  # by pid, the nanoseconds that each has run and waited
        self._ended_workers_ran_s = 0.0
        self._ended_workers_waited_s = 0.0

    def on_start(self) -> None:
        if (waited := waited_ns()) is not None:
            self._started_ns = self._now()
            self._waited_before_ns = waited
            self._ran_before = time.process_time()
            self._samples = [{"steps": 0, "seconds": 0.0, "waited": 0.0}]
            self.due_steps = 2

    def after_due_step(self, steps: int, row: Row) -> None:
        self._sample()
        seconds = self._samples[-1]["seconds"]
        steps_in_a_pause = _PAUSE_S * steps / seconds if seconds else steps
        self.due_steps = steps + max(1, steps_in_a_pause)

    def facts(self) -> MachineFacts:
        if not self._samples or get_ident() != self._thread:  # another thread would read its own wait
            return {}
        self._sample()
        ran = round(self._ended_workers_ran_s + sum(ran_ns for ran_ns, _ in self._workers.values()) / 1e9, 3)
        waited = round(self._ended_workers_waited_s + sum(wait_ns for _, wait_ns in self._workers.values()) / 1e9, 3)
        own = round(time.process_time() - self._ran_before, 3)
        return {"core_waits": self._samples, "core_use": {"ran": own, "workers_ran": ran, "workers_waited": waited}}

    def _sample(self) -> None:
        if (waited := waited_ns()) is None:
            return
        sample: CoreWait = {
            "steps": self.run.counter.steps_done(),
            "seconds": round((self._now() - self._started_ns) / 1e9, 3),
            "waited": round((waited - self._waited_before_ns) / 1e9, 3),
        }
        self._samples = _thinned([*self._samples, sample])  # a new list, so that the recorder sees the change
        before = self._workers
        readings = {
            pid: ran_and_waited_ns(Path(f"/proc/{pid}/schedstat")) for pid in self.run.memory.worker_pids.copy()
        }
        self._workers = {pid: times for pid, times in readings.items() if times}
        for pid in before.keys() - self._workers.keys():
            ran_ns, wait_ns = before[pid]  # the last reading of a worker that has ended
            self._ended_workers_ran_s += ran_ns / 1e9
            self._ended_workers_waited_s += wait_ns / 1e9


def _thinned(samples: list[CoreWait]) -> list[CoreWait]:
    """Return at most ``MAX_SAMPLES``. They are running totals, so dropping one only joins two intervals."""
    if len(samples) <= MAX_SAMPLES:
        return samples
    inner = range(1, len(samples) - 1)
    dropped = min(inner, key=lambda index: samples[index + 1]["seconds"] - samples[index - 1]["seconds"])
    return samples[:dropped] + samples[dropped + 1 :]
