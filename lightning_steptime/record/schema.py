"""The types of what a record (a run's stored measurements) holds. docs/record.md describes the file.

Rows hold the times of steps by bucket (a phase such as `data`). Facts are values for the whole run, mostly written by
probes, each of which measures one thing. A reader ignores what it does not know, so later versions can add facts,
columns and fields to this format.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, TypedDict, cast

from lightning_steptime import __version__
from lightning_steptime.record import buckets
from lightning_steptime.record.table import Floats

MAGIC = "lightning-steptime record"
FORMAT = 1
HEADER = {"record": MAGIC, "format": FORMAT, "version": __version__}

Columns = Mapping[str, Sequence[float | None] | Floats]
"""Several rows, stored by column. None or NaN stands where a row lacks the column."""

# The columns that this version reads: by exact name, and by prefix. buckets.py explains the prefixes.
_COLUMNS = {
    *("step", "epoch", "batches", "samples", "tokens", "epoch_end", *buckets.BUCKETS),
    *(*buckets.PAUSE_CAUSES, "traced", "traced_length", "at_peak", "lines_traced", "elements", "new_shape"),
    *("inner_loader", "loader_restart", "unplaced", buckets.OWN_LOGGING, buckets.OWN_TRACING),
}
_COLUMN_FAMILIES = (
    *(buckets.HOST, buckets.HOOK, buckets.PAUSED, buckets.SECTION, buckets.SECTION_AT, buckets.LR, buckets.LR_EXPECTED),
    *(buckets.VALIDATION, buckets.LOADER, buckets.METRIC, buckets.IN_METRICS, buckets.LINE, buckets.BY_OPTIMIZER),
    *(
        buckets.IDLE,
        buckets.CAUGHT_UP,
        buckets.QUEUED,
        buckets.TRACED,
        buckets.SYNC_WAIT,
        buckets.SYNC_IDLE,
        buckets.COLLECTIONS,
        buckets.TRACING,
        buckets.MODULE,
        buckets.STACK,
        buckets.ARITHMETIC,
    ),
)


class LoaderSettings(TypedDict):
    """The settings of one evaluation loader."""

    num_workers: int
    persistent_workers: bool


class Settings(TypedDict, total=False):
    """Versions, and the settings that fixes depend on. The loaders are those of the stage itself."""

    lightning_steptime: str
    python: str
    torch: str
    lightning: str
    framework: str
    script: str
    batch_size: int
    batch_shape: list[int]
    device: str
    processor: str
    emulates_half_precision: bool
    cores_per_rank: int
    local_ranks: int
    module: str
    strategy: str
    backend: str
    clips_gradients: bool
    replicas: int
    precision: str
    deterministic: bool
    automatic_optimization: bool
    accumulate_grad_batches: int
    max_steps: int
    log_every_n_steps: int
    loggers: list[str]
    checkpointing: bool
    async_checkpoints: bool
    reloads_loaders: bool
    num_workers: list[int]
    prefetched_batches: int
    pins_memory: bool
    launch_blocking: bool
    fused_optimizer: bool
    unfused_optimizers: list[str]
    threads: int
    persistent_workers: list[bool]


class Hang(TypedDict):
    """Where a rank stood still. A line is the user's "path:line function", and the library function that it calls."""

    rank: int
    step: int
    bucket: str
    line: list[str]
    workers: dict[str, list[str]]
    ranks: list[dict[str, Any]]
    seconds: float
    has_ended: bool


class DescribedHang(Hang, total=False):
    """A hang with what later versions add. ``skipped`` has each rank's first step without its gradient exchange."""

    is_spinning: bool
    spinning_workers: list[str]
    collective: str
    skipped: dict[str, int]


class Checkpoint(TypedDict, total=False):
    """A checkpoint that a fit has saved or loaded.

    ``hash`` is of a few weights, and identifies a moved file. ``steps`` is how many steps the saving fit had made.
    """

    path: str
    global_step: int
    hash: str
    steps: int


class CoreWait(TypedDict):
    """Running totals since the first epoch began. The training thread had no core for ``waited`` seconds."""

    steps: int
    seconds: float
    waited: float


class CoreUse(TypedDict):
    """The seconds for which the process and its loader workers have run, and for which the workers had no core."""

    ran: float
    workers_ran: float
    workers_waited: float


class ThreadUse(TypedDict):
    """The CPU seconds of the process's threads, measured over ``seconds`` of the run.

    ``others`` has the busiest Python threads by name, and ``lines`` the line and the call at which each mostly was.
    """

    seconds: float
    training: float
    native: float
    others: dict[str, float]
    lines: dict[str, list[str]]


class GpuUse(TypedDict):
    """What NVIDIA's driver has said of the card, as means over all readings. Each is a share from 0 to 1."""

    utilization: float
    lost_to_throttling: float
    throttle_reasons: list[str]
    with_other_processes: float
    used_by_others: float | None


class Operations(TypedDict):
    """How often a line ran in one traced step, and how many operations autograd recorded there."""

    runs: int
    nodes: int


class MemoryUse(TypedDict, total=False):
    """The memory of the host, with the loader workers', or of the device."""

    peak_bytes: int
    limit_bytes: int
    workers_peak_bytes: int
    peak_bucket: str
    growth_bytes_per_step: float


class Holder(TypedDict, total=False):
    """What holds a growth of memory. Where none was found, ``lengthening`` may name a container that gains items.

    ``bound`` is "cleared" if the holder has been seen to shrink, and "trimmed" if its type has a maximum length or it
    drops old items for new ones. Then ``full_at_bytes`` is the memory that is in use when it is full.
    """

    name: str
    kind: str
    keeps_graph: bool
    bytes_per_step: float
    size_bytes: int
    bound: str | None
    full_at_bytes: float
    lengthening: str


class OutOfMemory(TypedDict, total=False):
    """An out-of-memory error. ``sizes`` has the bytes that the allocator's message names."""

    where: str
    step: int
    bucket: str
    line: list[str]
    sizes: dict[str, int]
    shape: list[int]
    usual_shape: list[int]
    largest_shape: list[int]


class RunFacts(TypedDict, total=False):
    """What the run itself records as it starts, saves and ends."""

    stage: str
    rank: int
    world_size: int
    clock: str
    host: str
    process: str
    started: float
    startup_seconds: float | None
    ignore: list[str]
    written: float
    last_seen_in: str | None
    has_gap: bool
    device_fallback: str
    warned: list[dict[str, Any]]
    peers: list[dict[str, Any]]
    ending: str
    timing_failed: bool


class LogFacts(TypedDict, total=False):
    """What writing to the loggers has cost."""

    points_every: int
    slow_write_s: float
    own_writes_s: float


class SettingFacts(TypedDict, total=False):
    """The run's settings, from the probes for settings, hyperparameters, metrics and FLOPs."""

    settings: Settings
    detect_anomaly: bool
    other_threads_share: float
    hparams: dict[str, bool | int | float | str]
    metric_traits: dict[str, list[str]]
    peak_flops: int
    precision_slowdown: float


class CheckpointFacts(TypedDict, total=False):
    """The checkpoint that a fit resumed from, and the latest one that it saved."""

    resumed_from: Checkpoint
    saved: Checkpoint


class LoaderFacts(TypedDict, total=False):
    """What the probes for loaders and for the first batches have seen."""

    evaluation_loaders: list[LoaderSettings | None]
    loader_starts: dict[str, int]
    batch_is_pinned: bool
    padding: dict[str, float]
    repeats_among_workers: int
    batch_checksums: list[int]


class UpdateFacts(TypedDict, total=False):
    """What the probes for updates and learning rates have seen."""

    lr_curves: list[dict[str, Any]]
    lr_findings: list[dict[str, Any]]
    frozen_global_step: bool


class DriftFacts(TypedDict, total=False):
    """Samples of what may explain a drift, such as the number of hooks."""

    vitals: list[dict[str, float]]


class TracingFacts(TypedDict, total=False):
    """What the tracer has seen in the training process and in loader workers."""

    lines_by_device: bool
    looped_lines: dict[str, Operations]
    dense_gradients: dict[str, list[int]]
    unseen: list[str]
    worker_lines: dict[str, int]
    worker_stacks: dict[str, int]
    worker_seconds: dict[str, float]


class WatchdogFacts(TypedDict, total=False):
    """Where the run has stood still."""

    long_waits: dict[str, int]
    hangs: list[DescribedHang]


class MachineFacts(TypedDict, total=False):
    """How the machine has affected the run: waits for a core, other threads, the GPU's state and clock changes."""

    core_waits: list[CoreWait]
    core_use: CoreUse
    thread_use: ThreadUse
    gpu_use: GpuUse
    clock_jump: float


class MemoryFacts(TypedDict, total=False):
    """What the memory probe has sampled and found."""

    memory: dict[str, MemoryUse]
    memory_samples: list[dict[str, float]]
    worker_samples: list[dict[str, float]]
    memory_now: dict[str, float]
    memory_holders: dict[str, Holder]
    out_of_memory: OutOfMemory
    steps_planned: dict[str, int]


class Facts(
    RunFacts,
    LogFacts,
    SettingFacts,
    CheckpointFacts,
    LoaderFacts,
    UpdateFacts,
    DriftFacts,
    TracingFacts,
    WatchdogFacts,
    MachineFacts,
    MemoryFacts,
):
    """All that is true of a run as a whole. A later chunk's fact replaces an earlier one's."""


SomeFacts = Mapping[str, object]
"""Any one of the groups of facts above, as a probe hands it to the recorder."""


@dataclass(frozen=True)
class RankTotals:
    """What one rank tells rank 0. Its size does not grow with the run."""

    rank: int
    steps: int
    seconds: dict[str, float]
    warm_up: dict[str, float]
    """The part of ``seconds`` up to the end of the first step."""
    final: bool = False
    file_bytes: int = 0
    metric_sync: float = 0.0
    """Seconds in which metrics gathered their state."""
    host: str = ""
    findings: list[dict[str, Any]] | None = None
    """The rank's own findings, or None if it has not been diagnosed."""
    lines: dict[str, list[dict[str, Any]]] = field(default_factory=dict)
    memory: dict[str, MemoryUse] = field(default_factory=dict)
    batch_checksums: list[int] = field(default_factory=list)

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> "RankTotals":
        return cls(**{entry.name: data[entry.name] for entry in fields(cls) if entry.name in data})


def known_facts(data: Mapping[str, Any]) -> Facts:
    return cast(Facts, {name: value for name, value in data.items() if name in Facts.__annotations__})


def known_columns(data: Mapping[str, Any]) -> Columns:
    return {name: values for name, values in data.items() if name in _COLUMNS or name.startswith(_COLUMN_FAMILIES)}
