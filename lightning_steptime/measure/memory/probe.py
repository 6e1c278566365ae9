"""Samples memory over the run and, once it grows, looks for the holder: the attribute or global that keeps it.

A census is one walk over the user's objects, and comparing two shows the holder. A place is ``host``, ``device`` or
``workers``. This is a probe: the run calls its ``on_*`` methods, calls ``after_due_step`` once the count of steps
reaches ``due_steps``, and saves what ``facts`` returns. A bucket is a phase of the step, such as ``backward``.
"""

import math
from itertools import accumulate

import numpy as np

from lightning_steptime.measure.memory import meter
from lightning_steptime.measure.memory.errors import read_error
from lightning_steptime.measure.memory.holders import (
    Census,
    find_copied,
    find_holder,
    has_become_full,
    take_census,
    was_cleared,
)
from lightning_steptime.measure.memory.worker_growth import WorkerGrowth
from lightning_steptime.measure.probe import Probe
from lightning_steptime.record.buckets import Row
from lightning_steptime.record.memory import (
    MIN_GROWTH_BYTES,
    NOISE_BYTES,
    PLACES,
    MemorySample,
    find_growth,
    has_new_high,
    samples_of,
    with_sample,
)
from lightning_steptime.record.schema import Holder, MemoryFacts

# The pause between two samples, usually and while memory grows. It is also at most a share of the steps so far.
_PAUSE_S = 1.0
_PAUSE_IN_GROWTH_S = 0.25
_PAUSE_IN_STEPS_SO_FAR = 0.1  # so that a short run has enough samples too
_PAUSE_IN_STEPS_OF_GROWTH = 0.04  # so that the samples show where the growth ends
_WATCHED_STEPS = 3  # the device's peak is usually set in these
_FIRST_CENSUS_BYTES = MIN_GROWTH_BYTES / 2  # a holder takes two walks, and is wanted when the growth is reported
_LARGE_WORKERS_BYTES = 2 * MIN_GROWTH_BYTES  # from this size on, look for what the workers copy
_RESERVE_BYTES = 8_000_000


class Memory(Probe):
    """Takes a sample after each of the first steps, and later once a second, or more often while memory grows.

    The samples serve to find leaks. On a GPU it also finds the phase that sets the peak, by reading the peak at each
    change of phase: in the first steps, and for one more step whenever the peak has risen unwatched. If the run fails
    for lack of memory, it records the circumstances.
    """

    name = meter.PART

    def on_setup(self) -> None:
        self._meter = self.run.memory
        self._meter.start()
        # Address space that is freed after a failure, to leave room for the report. Unwritten, it takes no RAM.
        self._reserve = [np.empty(_RESERVE_BYTES, np.uint8)]
        self.patches.callback(self._reserve.clear)
        self._began = self.timeline.clock.now()
        self._facts: MemoryFacts = {"memory_samples": []}
        self._worker_growth = WorkerGrowth()
        self._cleared: set[str] = set()  # the names of holders that have been seen to lose most of their items
        self._seen_in_two_epochs: set[str] = set()  # the names that `_look_for_clearing` has checked
        self._census: Census | None = None  # the latest
        self._next_census: dict[str, float] = {}  # by place, the bytes at which the next census is due
        self._holders: dict[str, Holder] = {}  # by place
        self._rose_at = -math.inf  # the second of the run in which memory last reached a new high
        self._is_validating = False
        self.due_steps = 1
        self._watch_phases(is_on=True)

    def on_start(self) -> None:
        self._began = self.timeline.clock.now()
        self._sample(steps=0)

    def after_due_step(self, steps: int, row: Row) -> None:
        has_risen = self._note_device_peak()
        is_watching = steps < _WATCHED_STEPS or has_risen  # to catch the phase if the peak rises again
        self._watch_phases(is_watching)
        sample = self._sample(steps)
        is_growing = sample["seconds"] < self._rose_at + _PAUSE_S
        pause = _PAUSE_IN_GROWTH_S if is_growing else _PAUSE_S
        steps_in_a_pause = pause * steps / sample["seconds"] if sample["seconds"] else math.inf
        most_steps = steps * (_PAUSE_IN_STEPS_OF_GROWTH if is_growing and self._census else _PAUSE_IN_STEPS_SO_FAR)
        self.due_steps = steps + (1 if is_watching else max(1, int(min(most_steps, steps_in_a_pause))))

    def on_epoch(self) -> None:
        self._note_device_peak()
        self._is_validating = self.loop.is_validating()
        if self._is_validating and self.run.device.is_cuda:
            self.due_steps = 0

    def in_background(self) -> None:
        self._meter.refresh()

    def on_end(self) -> None:
        self._note_device_peak()
        self._sample(self.run.counter.steps_done(), is_last=True)

    def on_failure(self, error: BaseException) -> None:
        self._reserve.clear()
        run = self.run
        found = read_error(error, run.loop)  # None unless it is a lack of memory
        if self.run.device.is_cuda and self._meter.has_new_device_peak():
            self._meter.name_device_peak(found["bucket"] if found else None)
        if not found:
            return
        found["step"] = run.counter.logging_step()
        if run.counter.shapes and found["bucket"] != "validation":
            found["usual_shape"] = list(_median_shape(run.counter.shapes))
            found["largest_shape"] = list(max(run.counter.shapes, key=math.prod))
        self._facts["out_of_memory"] = found
        self._meter.read()  # it updates the host's peak
        if (latest := self._facts.get("memory_now")) and self._census and not self._holders:
            self._look_for_holders(latest, is_last=True)

    def facts(self) -> MemoryFacts:
        return {**self._facts, "memory": self._meter.peaks(), "memory_holders": dict(self._holders)}

    def _watch_phases(self, is_on: bool) -> None:
        """Turn on or off the reading of the GPU's peak at each change of phase, which shows the phase that set it."""
        if self.run.device.is_cuda:
            self.timeline.call_before_marks(self._before_mark if is_on else None)

    def _before_mark(self) -> None:
        if self.guarded(self._meter.has_new_device_peak):
            self._meter.name_device_peak(self.timeline.position().bucket)

    def _note_device_peak(self) -> bool:
        """Record any rise of the GPU's peak, and tell whether there was one in training whose phase is unknown."""
        was_validating = self._is_validating
        self._is_validating = False
        if not (self.run.device.is_cuda and self._meter.has_new_device_peak()):
            return False
        self._meter.name_device_peak("validation" if was_validating else None)
        return not was_validating

    def _sample(self, steps: int, is_last: bool = False) -> MemorySample:
        run = self.run
        sample: MemorySample = {**self._meter.read(), "steps": steps, "epoch": run.loop.epoch()}
        sample["seconds"] = round((self.timeline.clock.now() - self._began) / 1e9, 2)
        sample["shapes"] = len(run.counter.shapes)
        self._facts["memory_now"] = sample
        if not is_last:
            self._facts["steps_planned"] = run.loop.planned_steps(steps)
        is_higher = has_new_high(self._facts["memory_samples"], sample, PLACES)
        self._facts["memory_samples"] = with_sample(self._facts["memory_samples"], sample, PLACES)
        self._worker_growth.add(sample, self._meter.worker_pids.copy())
        if worker_samples := self._worker_growth.samples():
            self._facts["worker_samples"] = worker_samples
        if is_higher:
            self._rose_at = sample["seconds"]
        self._look_for_clearing(sample)
        if is_higher or is_last:
            self._look_for_holders(sample, is_last)
        return sample

    def _look_for_clearing(self, sample: MemorySample) -> None:
        """Look at each holder once more in the next epoch, to see whether it was cleared in between."""
        before = self._census
        if not before or sample["epoch"] == before.sample["epoch"]:
            return
        names = {holder["name"] for place, holder in self._holders.items() if place != "workers" and "name" in holder}
        if names - self._seen_in_two_epochs:
            self._seen_in_two_epochs |= names
            self._census = take_census(self.loop, sample)
            for place in self._holders.keys() - {"workers"}:
                self._update_holder(place, before, self._census)

    def _look_for_holders(self, sample: MemorySample, is_last: bool) -> None:
        """Take a census once growth is seen, again a little later, and then each time that the growth has doubled."""
        if "workers" not in self._holders and sample.get("workers", 0) >= _LARGE_WORKERS_BYTES:
            # A forked worker copies the Python objects that it reads, so look for what holds many.
            self._holders["workers"] = find_copied(take_census(self.loop, sample))
        samples = samples_of(self._facts)
        due = [
            growth
            for place in ("host", "device")
            if is_last or sample.get(place, -1) >= self._next_census.get(place, 0)
            if (growth := find_growth(samples, place, _FIRST_CENSUS_BYTES))
        ]
        before = self._census
        if not due or (before and before.sample is sample):
            return
        self._census = take_census(self.loop, sample)
        for growth in due:
            place = growth.place
            self._next_census[place] = sample[place] + (growth.size if before else _FIRST_CENSUS_BYTES)
            if before:
                self._update_holder(place, before, self._census)
        if before:
            self.run.request_review()  # diagnose the run now, so that the warning can name the holder

    def _update_holder(self, place: str, before: Census, after: Census) -> None:
        """Revise a place's holder from two censuses, and note whether its growth has a bound.

        A known holder is replaced only after much further growth. It is marked "cleared" if it has lost most of its
        items, and "trimmed" if it now drops old items for new ones.
        """
        known = self._holders.get(place)
        found: Holder | None = None
        if after.sample[place] - before.sample[place] >= (NOISE_BYTES if known is None else _FIRST_CENSUS_BYTES):
            found = find_holder(before, after, place)
        if known and was_cleared(before, after, known.get("name", "")):
            self._cleared.add(known["name"])
            if not found or "name" not in found:  # the allocator may keep what the holder has freed
                found = known
        elif known and has_become_full(before, after, known, place):
            found = found or known
            if found.get("name") == known["name"]:
                found = {**found, "bound": "trimmed", "full_at_bytes": after.sample[place]}
        if found is not None:
            self._holders[place] = {**found, "bound": "cleared"} if found.get("name") in self._cleared else found


def _median_shape(shapes: dict[tuple[int, ...], int]) -> tuple[int, ...]:
    """Return the shape of the batch of median size, from the count of each shape."""
    ordered = sorted(shapes, key=math.prod)
    half = sum(shapes.values()) / 2
    return next(
        shape
        for shape, count in zip(ordered, accumulate(shapes[shape] for shape in ordered), strict=True)
        if count > half
    )
