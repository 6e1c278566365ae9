"""The results of `tune` as plain data. A trial is some settings, timed in one or more short runs of the script.

The search fills these in, and the output is written from them. A bucket is a phase of a step, such as `data`. A limit
is a trial that shows the most that could be gained, such as with free data. A change is taken if it is recommended.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

Value = bool | int | str
Settings = dict[str, Value]


class Place(NamedTuple):
    """The user's line that makes a loader, an optimizer or a Trainer."""

    location: str
    through: str
    """The library that makes it for that line, or an empty string if the line does so itself."""


@dataclass
class Measurement:
    """What one short run of the script has shown."""

    step_seconds: float
    """The mean after the warm-up, with the time between steps."""
    one_off_seconds: float
    """How much longer the warm-up took than the same number of later steps."""
    planned_steps: int | None
    samples_per_step: float | None
    has_whole_epochs: bool
    """Whether whole epochs were timed, and so their validation and the starts of their loaders."""
    shares: dict[str, float]
    settings: dict[str, Any]
    """The run's settings, as its report has them."""
    losses: list[float]
    startup_seconds: float = 0.0
    """From the start of the script to that of its training."""
    peak_memory_bytes: int | None = None
    flops_per_step: float | None = None
    peak_flops: int | None = None
    batch_size: int | None = None
    is_on_gpu: bool = False
    reads_a_stream: bool = False
    can_fuse: bool = False
    has_fast_bfloat16: bool = False
    could_use_tf32: bool = False
    has_convolutions: bool = False
    uses_cudnn_benchmark: bool = False
    could_use_channels_last: bool = False
    is_compiled: bool = False
    has_several_devices: bool = False
    model: str = ""
    places: dict[str, list[Place]] = field(default_factory=dict)
    variables: dict[str, str] = field(default_factory=dict)
    """The environment variables that the script had set when it imported torch."""
    libraries: list[str] = field(default_factory=list)
    """The large libraries that it imports."""

    def share(self, *buckets: str) -> float:
        return sum(self.shares.get(bucket, 0) for bucket in buckets)

    @property
    def framework(self) -> str:
        return str(self.settings.get("framework", "lightning"))

    @property
    def cores(self) -> int:
        return int(self.settings["cores_per_rank"])

    @property
    def threads(self) -> int:
        return int(self.settings["threads"])

    @property
    def num_workers(self) -> list[int]:
        return list(self.settings["num_workers"])

    @property
    def has_persistent_workers(self) -> bool:
        return any(self.settings["persistent_workers"])


class Gain(NamedTuple):
    """How many times as fast something is, with its 95% confidence interval."""

    speedup: float
    low: float
    high: float


@dataclass
class Trial:
    """One row of the result: some settings, and what they gained over the script as it is."""

    settings: Settings
    added: Settings
    """The part of ``settings`` that this trial has added to those which had helped before."""
    runs: list[Measurement] = field(default_factory=list)
    gain: Gain | None = None
    reason: str = ""
    """Why it was not taken, or has no result. It is empty for a trial that was taken."""
    break_even_steps: int | None = None


@dataclass
class Tuning:
    """All that `tune` knows so far."""

    baseline: Trial = field(default_factory=lambda: Trial({}, {}))
    trials: list[Trial] = field(default_factory=list)
    batch_sizes: list[Trial] = field(default_factory=list)
    limits: dict[str, Trial] = field(default_factory=dict)
    best: Trial | None = None
    """The combination, once fresh runs have confirmed it."""
    planned_steps: int | None = None
    startup_seconds: float = 0.0
    """The start-up time of the first run, the only one that imported everything itself."""
    flops_per_step: float | None = None
    notes: list[str] = field(default_factory=list)
