"""The names of the buckets and of a row's other columns. docs/record.md describes each.

A bucket is a phase that time is charged to; every moment of a run is in exactly one. A row holds the measurements of
one step, or of a stretch between steps. A name that ends in "/" is the prefix of a family of columns.
"""

STEP_BUCKETS = ("data", "transfer", "forward", "backward", "comm", "optimizer", "callbacks", "logging", "other")
BETWEEN_BUCKETS = ("setup", "loader_start", "validation", "checkpoint")
BUCKETS = STEP_BUCKETS + BETWEEN_BUCKETS
COMPUTE_BUCKETS = ("forward", "backward")

STEP_HOOKS = {"fit": "training_step", "validate": "validation_step", "test": "test_step", "predict": "predict_step"}
STAGES = tuple(STEP_HOOKS)

# Parts of the buckets' time.
VALIDATION = "validation/"  # any other column, inside a fit's validation
LOADER = "loader/"  # one evaluation loader's part of `data` and `loader_start`
HOOK = "hook/"  # one callback hook's part of `callbacks`
METRIC = "metric/"  # "metric/<name>/<part>": one metric's time in a part of its work, such as "sync"
IN_METRICS = "in_metrics/"  # the part of a bucket that went to metrics
OWN_LOGGING = "own_logging"  # this package's part of `logging`
OWN_TRACING = "own_tracing"  # the part of "own_logging" that traced lines
BY_OPTIMIZER = "by_optimizer/"  # the compute up to each optimizer's update
PAUSE_CAUSES = ("gc", "compile", "graph_recording")
PAUSED = "paused/"  # the part of a bucket that went to any of these causes
SECTION = "section/"  # a block of code that the user has named
SECTION_AT = "section_at/"  # its first start within the row

# Only when the buckets are timed by the GPU's clock. The GPU has "caught up" when its queue is empty.
HOST = "host/"  # a bucket's time by the host's clock
IDLE = "idle/"  # time that ended with the GPU caught up, in code that queues no kernels
CAUGHT_UP = "caught_up/"  # the same in code that does queue kernels

# Only in the few traced steps, in which the user's source lines are timed too.
LINE = "line/"
MODULE = "module/"
STACK = "stack/"
ARITHMETIC = "arithmetic/"  # the time in tensor work, without the cost of calling it
COLLECTIONS = "collections/"  # the number of long garbage collections that a line set off
TRACING = "tracing/"  # the tracer's cost at a line, already subtracted from the line's time
QUEUED = "queued/"  # kernels queued in a bucket that usually has none, such as `data`
TRACED = "traced/"  # the time in which the GPU had caught up with the host
SYNC_WAIT = "sync_wait/"  # the host's wait for the GPU at a line
SYNC_IDLE = "sync_idle/"  # the part of "traced/" that followed the wait at a line

USERS_STEP = "logged_step"  # the x that the user has logged a step under, where it is not the step's own number
LR = "lr/"
LR_EXPECTED = "lr_expected/"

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
    """Return the least time that the GPU was idle in each bucket. It is 0 where a traced step saw kernels queued."""
    with_kernels = set(under(QUEUED, columns))
    if "data" in with_kernels:
        with_kernels.add("loader_start")
    return {name: 0 if name in with_kernels else total for name, total in under(IDLE, columns).items()}


def under(prefix: str, columns: dict[str, float]) -> dict[str, float]:
    """Return the columns of one family, without their prefix."""
    return {name.removeprefix(prefix): value for name, value in columns.items() if name.startswith(prefix)}
