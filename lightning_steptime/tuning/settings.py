"""The settings that `tune` can try: what each one changes, what it is given to, and when it is worth trying.

Each setting has a function that proposes values, given the measurement of a short run of the script.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from lightning_steptime.errors import InputError
from lightning_steptime.tuning.results import Measurement, Settings, Value

SPEED = "nothing but speed"
RANDOM_ORDER = "speed, and the order of random numbers"
ROUNDING = "the rounding"
TRAINING = "the training itself"
EFFECTS = (SPEED, RANDOM_ORDER, ROUNDING, TRAINING)
"""What a setting may change, from the least to the most."""

Proposals = Iterator[tuple[float, Settings]]
"""Changes to try, each paired with a rough guess at the share of time that it could save.

The guesses, such as half of the optimizer's time, only decide what is tried and in which order. Gains are measured.
"""

_MOST_WORKERS_PER_CORE = 4  # more workers than cores help only while they wait for storage or a network
_FIRST_WORKERS = 8
_WORTH_COMPILING_S = 60.0  # a shorter run cannot win back the compiling


@dataclass(frozen=True)
class Setting:
    """One tunable setting, with its allowed values and the function that proposes some."""

    effect: str
    owner: str
    """What it is given to: the ``loader``, the ``optimizer``, the ``model``, or ``torch`` as a whole."""
    values: Sequence[Value] | range
    propose: Callable[[Measurement], Proposals]


def _workers(run: Measurement) -> Proposals:
    if not run.num_workers or run.reads_a_stream:  # each new worker would repeat a stream, or split it in another way
        return
    workers = max(run.num_workers)
    loading = run.share("data", "loader_start")
    # Workers that start anew in each of many short epochs would lose what they gain.
    persistent: Settings = (
        {"persistent_workers": True} if run.has_whole_epochs and not run.has_persistent_workers else {}
    )
    if not workers:
        many = min(max(2, run.cores), _FIRST_WORKERS)
        few = max(1, min(run.cores - 1, _FIRST_WORKERS // 2))
        yield loading, {"num_workers": many, **persistent}
        for share, count in ((loading / 1.5, many), (loading / 2, few)):
            # On a CPU the model's threads would take the workers' cores.
            threads = max(1, run.cores - count)
            fewer_threads: Settings = {"num_threads": threads} if not run.is_on_gpu and threads < run.threads else {}
            yield share, {"num_workers": count, **fewer_threads, **persistent}
        return
    # There are workers already: try more if the step waits for them, and fewer if they take the model's cores.
    if workers < _MOST_WORKERS_PER_CORE * max(2, run.cores):
        yield loading / 2, {"num_workers": 2 * workers}
    competition = run.share("forward", "backward") / 8 if workers + run.threads > run.cores else 0
    yield max(loading / 4, competition), {"num_workers": 0}
    if workers > 1:
        yield competition, {"num_workers": workers // 2}


def _persistent_workers(run: Measurement) -> Proposals:
    if any(run.num_workers) and not run.has_persistent_workers and run.has_whole_epochs:
        yield run.share("loader_start", "validation"), {"persistent_workers": True}


def _pin_memory(run: Measurement) -> Proposals:
    if run.is_on_gpu and run.num_workers and not run.settings.get("pins_memory"):
        yield max(0.05, run.share("transfer", "other") / 2), {"pin_memory": True}


def _prefetch_factor(run: Measurement) -> Proposals:
    if any(run.num_workers):
        yield run.share("data") / 8, {"prefetch_factor": 4}


def _threads(run: Measurement) -> Proposals:
    if run.is_on_gpu:
        return
    compute = run.share("forward", "backward", "optimizer")
    free_cores = max(1, run.cores - sum(run.num_workers))
    for threads in sorted({run.cores, free_cores, max(1, min(run.cores, run.threads // 2))} - {run.threads}):
        yield compute / (1.5 if run.threads > run.cores else 4), {"num_threads": threads}


def _fused(run: Measurement) -> Proposals:
    if run.can_fuse:
        yield run.share("optimizer") / 2, {"fused": True}


def _precision(run: Measurement) -> Proposals:
    compute = run.share("forward", "backward")
    precision = run.settings.get("precision")
    if precision == "32-true" and run.has_fast_bfloat16:
        yield compute / 3, {"precision": "bf16-mixed"}
    is_emulated = run.settings.get("emulates_half_precision") and str(precision).endswith("-mixed")
    if is_emulated or (precision == "64-true" and run.framework == "lightning"):
        yield compute / 2, {"precision": "32-true"}


def _matmul_precision(run: Measurement) -> Proposals:
    if run.could_use_tf32 and run.settings.get("precision") == "32-true":
        yield run.share("forward", "backward") / 2, {"matmul_precision": "high"}


def _cudnn_benchmark(run: Measurement) -> Proposals:
    if run.is_on_gpu and run.has_convolutions and not (run.uses_cudnn_benchmark or run.settings.get("deterministic")):
        yield run.share("forward", "backward") / 8, {"cudnn_benchmark": True}


def _channels_last(run: Measurement) -> Proposals:
    if run.could_use_channels_last:
        yield run.share("forward", "backward") / 5, {"channels_last": True}


def _compile(run: Measurement) -> Proposals:
    is_long = run.planned_steps is None or run.planned_steps * run.step_seconds >= _WORTH_COMPILING_S
    if is_long and not run.is_compiled:
        yield run.share("forward", "backward") / 10, {"compile": True}  # it comes late, since its trial takes longest


_SWITCH = (True, False)
_COUNTS = range(1, 1 << 20)
SETTINGS = {
    "num_workers": Setting(RANDOM_ORDER, "loader", range(1 << 12), _workers),
    "persistent_workers": Setting(RANDOM_ORDER, "loader", _SWITCH, _persistent_workers),
    "pin_memory": Setting(SPEED, "loader", _SWITCH, _pin_memory),
    "prefetch_factor": Setting(SPEED, "loader", _COUNTS, _prefetch_factor),
    "num_threads": Setting(ROUNDING, "torch", range(1, 1 << 12), _threads),
    "fused": Setting(ROUNDING, "optimizer", _SWITCH, _fused),
    "precision": Setting(ROUNDING, "model", ("32-true", "bf16-mixed"), _precision),
    "matmul_precision": Setting(ROUNDING, "torch", ("highest", "high", "medium"), _matmul_precision),
    "cudnn_benchmark": Setting(ROUNDING, "torch", _SWITCH, _cudnn_benchmark),
    "channels_last": Setting(ROUNDING, "model", _SWITCH, _channels_last),
    "compile": Setting(ROUNDING, "model", (True,), _compile),
    "batch_size": Setting(TRAINING, "loader", _COUNTS, lambda run: iter(())),  # it is tried apart from the others
}


def effect_of(settings: Settings) -> str:
    """Return the most that any of these settings changes."""
    return max((SETTINGS[name].effect for name in settings), key=EFFECTS.index, default=SPEED)


def parse(words: Sequence[str]) -> Settings:
    """Read the arguments of ``--set``, each of which is NAME=VALUE."""
    settings: Settings = {}
    for word in words:
        name, _, text = word.partition("=")
        if name not in SETTINGS:
            raise InputError(f"--set {word}: {name!r} is not a setting. Allowed: {', '.join(SETTINGS)}.")
        allowed = SETTINGS[name].values
        if isinstance(allowed, range):
            value: Value | None = int(text) if text.isdecimal() and len(text) < 10 and int(text) in allowed else None
            described = f"a whole number from {allowed.start} to {allowed.stop - 1:,}"
        else:
            text = {"1": "true", "0": "false"}.get(text, text)
            value = next((each for each in allowed if str(each).lower() == text.lower()), None)
            described = " or ".join(map(str, allowed))
        if value is None:
            raise InputError(f"--set {word} is not valid. Allowed for {name}: {described}.")
        settings[name] = value
    return settings


def as_text(settings: Settings) -> str:
    return ", ".join(f"{name}={value}" for name, value in settings.items())
