"""Names the columns in which a run's measurements are stored, and has helpers that read groups of them.

The code that measures and the code that reports share these names. docs/record.md describes the stored format.

A row holds the measurements of one step, or of a stretch between steps. Its durations are in microseconds::

    {"step": 7, "data": 900, "forward": 5200, "callbacks": 300, "hook/EMA.on_train_batch_end": 280}

A bucket is a phase that time is charged to, such as `data`. Every moment of a run is in exactly one bucket, so this
step took 900 + 5200 + 300 microseconds. The other durations look at the same time in more detail, and add nothing to
the step: the hook's 280 are a part of the 300. A constant that ends in "/" is the prefix of a family of such columns.
"""

STEP_BUCKETS = ("data", "transfer", "forward", "backward", "comm", "optimizer", "callbacks", "logging", "other")
BETWEEN_BUCKETS = ("setup", "loader_start", "validation", "checkpoint")
BUCKETS = STEP_BUCKETS + BETWEEN_BUCKETS
COMPUTE_BUCKETS = ("forward", "backward")

# By the stage of a Lightning run, the method of the user's module that makes a step.
STEP_HOOKS = {"fit": "training_step", "validate": "validation_step", "test": "test_step", "predict": "predict_step"}
STAGES = tuple(STEP_HOOKS)

# Parts of the buckets' time.
VALIDATION = "validation/"  # "validation/data": any other column, measured inside a fit's validation
LOADER = "loader/"  # "loader/0/data": one evaluation loader's part of `data` or `loader_start`
HOOK = "hook/"  # "hook/<Class>.<hook>": one callback hook's part of `callbacks`
METRIC = "metric/"  # "metric/<name>/<part>": a torchmetrics metric's time in a part of its work, such as "sync"
IN_METRICS = "in_metrics/"  # "in_metrics/forward": the part of that column which went to metrics
OWN_LOGGING = "own_logging"  # this package's part of `logging`
OWN_TRACING = "own_tracing"  # the part of "own_logging" that went to tracing source lines
BY_OPTIMIZER = "by_optimizer/"  # "by_optimizer/<name>": the compute that led up to this optimizer's update
PAUSE_CAUSES = ("gc", "compile", "graph_recording")  # columns for what held up the process; the last is of CUDA graphs
PAUSED = "paused/"  # "paused/forward": the part of that column which went to any of these causes
SECTION = "section/"  # "section/<name>": the time in a block of code that the user has named
SECTION_AT = "section_at/"  # "section_at/<name>": how far into the row that block first began

# On a GPU the host only queues kernels, and the buckets are timed by the GPU's clock. The GPU has "caught up" when its
# queue is empty. If a stretch of code ends with the GPU caught up, the host set its pace. These are followed by a
# bucket, as in "idle/data", and exist only on a GPU.
HOST = "host/"  # the bucket's time by the host's clock
IDLE = "idle/"  # such stretches in code that should queue no kernels, so that the GPU was idle throughout
CAUGHT_UP = "caught_up/"  # such stretches in code that does queue kernels, so that the GPU may have been partly busy

# In a few steps a tracer times the user's source lines too. These columns exist only in those traced steps.
LINE = "line/"  # "line/<column>\t<tensor or python>\t<function called>\t<path:line function>": one line's time
MODULE = "module/"  # "module/forward/encoder.0": a submodule's time, without that of submodules with their own column
STACK = "stack/"  # "stack/<column>\t<call>\t<call>...": the time in the last call, without that of longer stacks
ARITHMETIC = "arithmetic/"  # "arithmetic/forward": the time in tensor work, without the cost of calling it
COLLECTIONS = "collections/"  # keyed like LINE: the number of long garbage collections that the line set off
TRACING = "tracing/"  # keyed like LINE: the tracer's cost at the line, already subtracted from the line's time

# These exist only in traced steps on a GPU. A line such as `loss.item()` costs twice. First the host waits for the GPU.
# Then the GPU's queue is empty, so for a while the GPU goes at the host's pace.
SYNC_WAIT = "sync_wait/"  # "sync_wait/<line>": the host's wait at that line
TRACED = "traced/"  # "traced/forward": all of the bucket's time in which the GPU went at the host's pace
SYNC_IDLE = "sync_idle/"  # "sync_idle/forward/<line>": the part of "traced/forward" that followed that line's wait
QUEUED = "queued/"  # "queued/data": the time of kernels that were queued in a bucket which should queue none

# Columns that are not durations.
USERS_STEP = "logged_step"  # the value of the user's `self.log("step", ...)`, which replaces the loggers' x axis
LR = "lr/"  # "lr/<name>": the LR that a parameter group used in this step
LR_EXPECTED = "lr_expected/"  # "lr_expected/<name>": the LR that the LR check expected of that group

MICROSECONDS = 1e6  # in a second; every duration in a row is whole microseconds, so that sums are exact

Row = dict[str, float]
"""One step (it has a ``step`` column), or one stretch of time between steps."""


def metric_totals(columns: dict[str, float]) -> dict[str, float]:
    """Return each metric's time by its name, over all parts of its work."""
    totals: dict[str, float] = {}
    for column, value in under(METRIC, columns).items():
        name = column.rpartition("/")[0]
        totals[name] = totals.get(name, 0) + value
    return totals


def validation_buckets(columns: dict[str, float]) -> dict[str, float]:
    """Return the parts of `validation`, which add up to it."""
    return {name: columns[VALIDATION + name] for name in BUCKETS if VALIDATION + name in columns}


def idle_by_bucket(columns: dict[str, float]) -> dict[str, float]:
    """Return a lower bound on the time that the GPU was idle in each bucket.

    ``IDLE`` assumes that the bucket queues no kernels. If a traced step saw it queue some, as a loader that works on
    the GPU does, the GPU may have been busy all that time. The bound is then 0.
    """
    with_kernels = set(under(QUEUED, columns))
    if "data" in with_kernels:  # the start of that loader includes the fetch of its first batch
        with_kernels.add("loader_start")
    return {name: 0 if name in with_kernels else total for name, total in under(IDLE, columns).items()}


def under(prefix: str, columns: dict[str, float]) -> dict[str, float]:
    """Return one family's columns without their prefix: under "idle/", {"idle/data": 5} gives {"data": 5}."""
    return {name.removeprefix(prefix): value for name, value in columns.items() if name.startswith(prefix)}
