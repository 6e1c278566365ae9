"""The buckets, and the names of a row's other columns. docs/record.md describes each."""

STEP_BUCKETS = ("data", "transfer", "forward", "backward", "comm", "optimizer", "callbacks", "logging", "other")
BETWEEN_BUCKETS = ("setup", "loader_start", "validation", "checkpoint")
BUCKETS = STEP_BUCKETS + BETWEEN_BUCKETS

HOST = "host/"
HOOK = "hook/"
PAUSED = "paused/"
SECTION = "section/"
SECTION_AT = "section_at/"
LR = "lr/"
LR_EXPECTED = "lr_expected/"

MICROSECONDS = 1e6  # in a second; every duration in a row is whole microseconds, so that sums are exact

Row = dict[str, float]
"""One step (it has a ``step`` column), or one stretch of time between steps."""


def under(prefix: str, columns: dict[str, float]) -> dict[str, float]:
    """The columns of one family, without their prefix."""
    return {name.removeprefix(prefix): value for name, value in columns.items() if name.startswith(prefix)}
