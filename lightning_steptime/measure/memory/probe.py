"""Watches a run's memory, to explain a leak or an out-of-memory error. It has four jobs.

1. It samples the bytes in use in each place: the ``host`` process, the ``device`` and the loader's ``workers``.
2. Once memory grows, it looks for the holder, which is the attribute or global that keeps the memory. For that it takes
   a census: a walk over the user's objects that notes each one's size. The holder is what grew between two censuses.
3. On a GPU it finds the bucket (the phase of the step, such as ``backward``) in which memory peaks.
4. If the run fails for lack of memory, it records the circumstances.

A census is slow, so censuses are spaced by growth and not by time. If a list leaks steadily, the first census comes
when memory has grown by about 16 MB, and the second at 32 MB, which names the list. More follow at 64 MB, 128 MB, and
so on. The rules in ``diagnosis`` judge what ``facts`` returns.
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

# The pause between two samples, usually and while memory grows.
_PAUSE_S = 1.0
_PAUSE_IN_GROWTH_S = 0.25
# The pause is also at most a share of the steps so far.
_PAUSE_SHARE = 0.1  # so that a short run has enough samples too
_PAUSE_SHARE_IN_GROWTH = 0.04  # so that the samples show where the growth ends
_WATCHED_STEPS = 3  # the device's peak is usually set in these first steps
# A leak is reported at MIN_GROWTH_BYTES. Naming its holder by then takes two censuses, so the first is at half of that.
_FIRST_CENSUS_BYTES = MIN_GROWTH_BYTES / 2
_LARGE_WORKERS_BYTES = 2 * MIN_GROWTH_BYTES  # from this size on, look for what the workers copy
_RESERVE_BYTES = 8_000_000


class Memory(Probe):
    """Samples memory after each of the first steps, and later once a second, or more often while memory grows.

    The run calls the ``on_*`` methods at its events, and ``after_due_step`` once ``due_steps`` steps are done.
    The meter makes the readings and keeps the peaks. Its ``has_new_device_peak`` stays true after a clear rise of the
    GPU's peak, until ``name_device_peak`` is given the bucket of that rise, or None for an unknown bucket.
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
        # Keeps the workers' own samples, since workers that restart in each epoch show no steady growth in the run's.
        self._worker_growth = WorkerGrowth()
        self._cleared: set[str] = set()  # the names of holders that have been seen to lose most of their items
        self._seen_in_two_epochs: set[str] = set()  # the names that `_look_for_clearing` has checked
        self._census: Census | None = None  # the latest
        self._next_census: dict[str, float] = {}  # by place, the bytes at which the next census is due
        self._holders: dict[str, Holder] = {}  # by place
        self._rose_at = -math.inf  # the second of the run in which memory last reached a new high
        self._is_validating = False  # whether a validation has begun since the GPU's peak was last looked at
        self.due_steps = 1
        self._watch_phases(is_on=True)

    def on_start(self) -> None:
        self._began = self.timeline.clock.now()
        self._sample(steps=0)

    def after_due_step(self, steps: int, row: Row) -> None:
        """Take a sample, and choose the step of the next one.

        For example, after 1,000 steps in 50 s with flat memory, a pause of 1 s is 20 steps. That is less than a tenth
        of the steps so far, so the next sample comes after step 1,020.
        """
        has_unexplained_peak = self._note_device_peak()
        # After a rise in an unknown bucket, watch one more step, to catch the bucket if the peak rises again.
        is_watching = steps < _WATCHED_STEPS or has_unexplained_peak
        self._watch_phases(is_watching)
        sample = self._sample(steps)
        is_growing = sample["seconds"] < self._rose_at + _PAUSE_S
        pause_s = _PAUSE_IN_GROWTH_S if is_growing else _PAUSE_S
        steps_in_a_pause = pause_s * steps / sample["seconds"] if sample["seconds"] else math.inf
        # A census exists only once growth has been steady, so a mere new high does not get the smaller share.
        most_steps = steps * (_PAUSE_SHARE_IN_GROWTH if is_growing and self._census else _PAUSE_SHARE)
        self.due_steps = steps + (1 if is_watching else max(1, int(min(most_steps, steps_in_a_pause))))

    def on_epoch(self) -> None:
        """Tell a GPU peak in validation from one in training. It is called before validations and after epochs."""
        self._note_device_peak()
        self._is_validating = self.loop.is_validating()
        if self._is_validating and self.run.device.is_cuda:
            self.due_steps = 0  # look again after the very next step, so that few later rises count as validation's

    def in_background(self) -> None:
        self._meter.refresh()

    def on_end(self) -> None:
        self._note_device_peak()
        self._sample(self.run.counter.steps_done(), is_last=True)

    def on_failure(self, error: BaseException) -> None:
        """Record the circumstances if the error is a lack of memory: the step, the batch shapes and any holder."""
        self._reserve.clear()
        run = self.run
        out_of_memory = read_error(error, run.loop)  # None for any other error
        if self.run.device.is_cuda and self._meter.has_new_device_peak():
            self._meter.name_device_peak(out_of_memory["bucket"] if out_of_memory else None)
        if not out_of_memory:
            return
        out_of_memory["step"] = run.counter.logging_step()
        # `shapes` counts the steps' batches by shape, which says nothing of a batch in a fit's validation.
        if run.counter.shapes and out_of_memory["bucket"] != "validation":
            out_of_memory["usual_shape"] = list(_median_shape(run.counter.shapes))
            out_of_memory["largest_shape"] = list(max(run.counter.shapes, key=math.prod))
        self._facts["out_of_memory"] = out_of_memory
        self._meter.read()  # it updates the host's peak
        # If the run has died between the first census and the second, take the second now.
        if (latest := self._facts.get("memory_now")) and self._census and not self._holders:
            self._look_for_holders(latest, is_last=True)

    def facts(self) -> MemoryFacts:
        return {**self._facts, "memory": self._meter.peaks(), "memory_holders": dict(self._holders)}

    def _watch_phases(self, is_on: bool) -> None:
        """Turn on or off the reading of the GPU's peak at each change of bucket, which shows the bucket that set it.

        The timeline makes a mark at each such change, so a rise seen just before a mark is the ending bucket's.
        """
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
        """Read the memory, update the facts with the reading, and take a census if one is due."""
        run = self.run
        sample: MemorySample = {**self._meter.read(), "steps": steps, "epoch": run.loop.epoch()}
        sample["seconds"] = round((self.timeline.clock.now() - self._began) / 1e9, 2)
        sample["shapes"] = len(run.counter.shapes)  # how many different batch shapes have been seen
        self._facts["memory_now"] = sample
        if not is_last:
            self._facts["steps_planned"] = run.loop.planned_steps(steps)
        is_higher = has_new_high(self._facts["memory_samples"], sample, PLACES)
        # `with_sample` keeps only some samples, so that the list stays short however long the run is.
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
        """Take one more census in the epoch after a holder was found, to see whether the holder was cleared in between.

        A list that the user empties after each epoch looks like a leak within the first epoch. Once emptied it sets no
        new high, so ``_look_for_holders`` would never look at it again.
        """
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
        # `find_growth` returns the stretch of samples over which a place has grown steadily by that much, or None.
        growths = [
            growth
            for place in ("host", "device")
            if is_last or sample.get(place, -1) >= self._next_census.get(place, 0)  # -1: the place has no reading
            if (growth := find_growth(samples, place, _FIRST_CENSUS_BYTES))
        ]
        before = self._census
        # `_look_for_clearing` may have just taken a census for this very sample, and a second would show no change.
        if not growths or (before and before.sample is sample):
            return
        self._census = take_census(self.loop, sample)
        for growth in growths:
            place = growth.place
            self._next_census[place] = sample[place] + (growth.size if before else _FIRST_CENSUS_BYTES)
            if before:
                self._update_holder(place, before, self._census)
        if before:
            self.run.request_review()  # diagnose the run now, so that the warning can name the holder

    def _update_holder(self, place: str, before: Census, after: Census) -> None:
        """Revise a place's holder from two censuses, and note under "bound" if the holder's growth has a limit.

        The bound is "cleared" if the holder has ever lost most of its items. It is "trimmed" if the holder now drops
        old items for new ones, as a full buffer does.
        """
        known = self._holders.get(place)
        found: Holder | None = None
        # Any growth above the noise may name a first holder, but only much further growth replaces a known one.
        least_growth_bytes = NOISE_BYTES if known is None else _FIRST_CENSUS_BYTES
        if after.sample[place] - before.sample[place] >= least_growth_bytes:
            found = find_holder(before, after, place)  # it has no "name" if no object explains the growth
        if known and was_cleared(before, after, known.get("name", "")):
            self._cleared.add(known["name"])
            # The allocator may keep what the holder has freed, so growth without a name is still put down to it.
            if not found or "name" not in found:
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
