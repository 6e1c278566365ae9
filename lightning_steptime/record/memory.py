"""Finds steady growth in a run's memory, which is how a leak shows, and chooses the few samples to keep for that.

Memory also rises in a healthy run: by a jump when something is first allocated, or until a buffer is full. So:

- ``find_growth`` cuts the steps into four equal windows, and wants a rise from each to the next. Levels of 100, 120,
  140, 160 and finally 180 MB are growth. Levels of 100, 100, 180, 180 and 180 MB are one jump.
- ``Growth.has_levelled_off`` recognizes growth that has since stopped permanently.

Each place where memory is used is judged by itself: the device, the host process, and its loader workers.
The samples are saved with the run, so ``with_sample`` keeps their number small however long the run is.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from lightning_steptime.record.schema import MemoryFacts

MemorySample = dict[str, float]
"""One reading, such as {"steps": 200, "host": 3.1e9, "device": 8e9}, in bytes. docs/record.md has all keys."""

PLACES = ("device", "host", "workers")
KEPT_PREDICTIONS = "Trainer.predict_loop.predictions"  # where Lightning itself piles up results
MAX_SAMPLES = 64
MIN_GROWTH_BYTES = 32e6  # less is not worth a user's time
NOISE_BYTES = 4e6  # allocators make the use of a steady run wander by this much

_WARM_UP_STEPS = 2  # the optimizer's state and the libraries' buffers come in these
_WINDOWS = 4  # memory must rise in each, so that a jump or two are not taken for a leak
_LEAST_RISE = 0.4  # each window must rise by this share of the mean rise
# A large buffer that replaces its items wanders by more than NOISE_BYTES, so this share of the growth is noise too.
_NOISE_SHARE = 0.015
_CLEAR_MARGIN = 2  # growth has ended once it has paused this many times as long as noise or earlier pauses explain
_SAMPLE_SPACING = 1 + 2 / MAX_SAMPLES  # without a new high, a sample is kept when the run is 3% longer than at the last


@dataclass(frozen=True)
class Growth:
    """A stretch of samples, up to the latest, over which one place's memory has risen. It may have just stopped."""

    place: str
    samples: Sequence[MemorySample]

    @property
    def size(self) -> float:
        """The bytes by which the use has risen."""
        return self.change_of(self.place)

    @property
    def bytes_per_step(self) -> float:
        return slope(self.samples, self.place)

    def change_of(self, key: str) -> float:
        return self.samples[-1][key] - self.samples[0][key]

    def has_levelled_off(self) -> bool:
        """Tell whether the growth has stopped permanently, as that of a buffer does once it is full.

        A plateau is a stretch of steps in which the use stays within noise. Being on a plateau proves nothing, since a
        leak has plateaus for two reasons, and the current plateau must be clearly longer than either explains:

        - A slow leak needs time to exceed the noise. At 1 MB a step and 4 MB of noise, any 4 steps look flat.
          The current plateau must last over twice that, which is 8 steps.
        - A leak may pause, for example if it grows only at each validation. If the longest earlier plateau lasted 50
          steps, 46 of them were a real pause. The current plateau must last over 4 + 2 * 46 = 96 steps.

        ``bytes_per_step`` must be positive.
        """
        noise = max(NOISE_BYTES, _NOISE_SHARE * self.size)
        steps = [sample["steps"] for sample in self.samples]
        # For each sample, the index of the sample at which its plateau began.
        starts = [self._plateau_start(index, noise) for index in range(len(self.samples))]
        current_length = steps[-1] - steps[starts[-1]]
        # The rise that ended an earlier plateau came at some step before the next sample, so count up to that sample.
        # A sample that begins its own plateau shows no pause at all.
        earlier_lengths = [
            steps[index + 1] - steps[start] if index > start else 0 for index, start in enumerate(starts[: starts[-1]])
        ]
        steps_hidden_by_noise = noise / self.bytes_per_step
        current_pause = current_length - steps_hidden_by_noise
        longest_earlier_pause = max(earlier_lengths, default=0) - steps_hidden_by_noise  # negative if it never paused
        outlasts_earlier_pauses = current_pause > _CLEAR_MARGIN * longest_earlier_pause
        would_have_grown = current_length * self.bytes_per_step
        return outlasts_earlier_pauses and would_have_grown > _CLEAR_MARGIN * noise

    def _plateau_start(self, index: int, noise: float) -> int:
        """Return the earliest index from which the use stays within ``noise`` of the sample at ``index``."""
        level = self.samples[index][self.place]
        while index and abs(self.samples[index - 1][self.place] - level) <= noise:
            index -= 1
        return index


def samples_of(facts: MemoryFacts) -> list[MemorySample]:
    """Return a record's kept samples, and then its latest reading, which ``with_sample`` may not have kept."""
    kept = facts.get("memory_samples", [])
    latest = facts.get("memory_now")
    return [*(sample for sample in kept if sample["steps"] < latest["steps"]), latest] if latest else kept


def with_sample(kept: list[MemorySample], sample: MemorySample, places: Iterable[str]) -> list[MemorySample]:
    """Return the samples with a new one, if it has a new high in one of the places or if one is due.

    The whole list is saved again whenever it changes, so in a long and healthy run it must change rarely.
    """
    if not kept:
        return [sample]
    last_steps = kept[-1]["steps"]
    is_due = sample["steps"] >= last_steps * _SAMPLE_SPACING
    if sample["steps"] > last_steps and (is_due or has_new_high(kept, sample, places)):
        return _thinned([*kept, sample])
    return kept


def has_new_high(kept: Sequence[MemorySample], sample: MemorySample, places: Iterable[str]) -> bool:
    """Tell whether the use in one of the places exceeds that of every kept sample by at least the noise."""
    return any(
        sample[place] >= max((each.get(place, 0) for each in kept), default=0) + NOISE_BYTES
        for place in places
        if place in sample
    )


def _thinned(samples: list[MemorySample]) -> list[MemorySample]:
    """Return at most ``MAX_SAMPLES``, a little denser towards the present, where a leak may just have begun."""
    if len(samples) <= MAX_SAMPLES:
        return samples
    steps = [sample["steps"] for sample in samples]

    def loss_without(index: int) -> float:
        """Return the gap in steps that dropping this sample would leave, over the square root of the sample's age.

        So a gap of 20 steps that lies 400 steps back is as bad as a gap of 10 that lies 100 steps back.
        """
        return (steps[index + 1] - steps[index - 1]) / math.sqrt(steps[-1] - steps[index])

    dropped = min(range(2, len(samples) - 1), key=loss_without)  # the first two show the start, the last the present
    return samples[:dropped] + samples[dropped + 1 :]


def find_growth(samples: Sequence[MemorySample], place: str, least: float = MIN_GROWTH_BYTES) -> Growth | None:
    """Look for steady growth by ``least`` bytes in the whole run, then in its last half, its last quarter and so on.

    The shorter stretches find a leak that began late. The search ends when a stretch has under two samples a window.
    """
    known = [sample for sample in samples if place in sample and sample["steps"] >= _WARM_UP_STEPS]
    start = 0
    while len(stretch := known[start:]) >= 2 * _WINDOWS:
        # Growth counts only above the highest use before the stretch, so that recovering from a dip is no leak.
        earlier_high = max(sample[place] for sample in known[: start + 1])
        # A shorter stretch has the same end and no lower `earlier_high`, so the search can stop if this fails.
        if stretch[-1][place] - earlier_high < least:
            return None
        if _rises_steadily(stretch, place, least):
            return Growth(place, stretch)
        middle = (stretch[0]["steps"] + stretch[-1]["steps"]) / 2
        start += max(1, sum(sample["steps"] < middle for sample in stretch))
    return None


def _rises_steadily(samples: Sequence[MemorySample], place: str, least: float) -> bool:
    """Tell whether memory rises from each window to the next, and from the last window to the latest sample.

    A window's level is its lowest sample, so that a spike is not growth. A window without samples keeps an infinite
    level, from which nothing rises, so the answer is then False.
    """
    first = samples[0]["steps"]
    length = samples[-1]["steps"] - first
    lowest = [np.inf] * _WINDOWS
    for sample in samples[:-1]:
        window = int(_WINDOWS * (sample["steps"] - first) / length)
        lowest[window] = min(lowest[window], sample[place])
    levels = [*lowest, samples[-1][place]]
    rise = levels[-1] - levels[0]
    return rise >= least and all(b - a >= _LEAST_RISE * rise / _WINDOWS for a, b in pairwise(levels))


def slope(samples: Sequence[MemorySample], key: str) -> float:
    """Return the change per step: the median slope over all pairs of samples at least a third of the range apart.

    The median ignores a spike, and the distance keeps the noise between near samples out. Without a pair it is 0.
    """
    steps, values = np.array([(sample["steps"], sample[key]) for sample in samples if key in sample], float).T
    distances = steps - steps[:, None]  # entry [i, j] is the steps from sample i to sample j
    is_far = distances >= max(1, (steps[-1] - steps[0]) / 3)
    return float(np.median((values - values[:, None])[is_far] / distances[is_far])) if is_far.any() else 0.0
