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

VALIDATION = "validation/"
LOADER = "loader/"
METRIC = "metric/"
IN_METRICS = "in_metrics/"
USERS_STEP = "logged_step"  # the x that the user has given a step, where it is not the step's own number
OWN_LOGGING = "own_logging"
OWN_TRACING = "own_tracing"
IDLE = "idle/"
CAUGHT_UP = "caught_up/"
QUEUED = "queued/"
TRACED = "traced/"
SYNC_WAIT = "sync_wait/"
SYNC_IDLE = "sync_idle/"
HOST = "host/"
LINE = "line/"
MODULE = "module/"
STACK = "stack/"
ARITHMETIC = "arithmetic/"
COLLECTIONS = "collections/"
TRACING = "tracing/"
BY_OPTIMIZER = "by_optimizer/"
PAUSE_CAUSES = ("gc", "compile", "graph_recording")

HOOK = "hook/"
PAUSED = "paused/"
SECTION = "section/"
SECTION_AT = "section_at/"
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
