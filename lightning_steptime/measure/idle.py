"""What the lag of the device behind the host says about each stretch between two marks.

A stretch that ends with the device caught up was paced by the host. Where the bucket queues no work, the device was
idle all through it. Elsewhere it may have run short kernels, or been waited for; traced steps tell those two apart.
"""

from collections import defaultdict

from lightning_steptime.record.buckets import CAUGHT_UP, IDLE, SYNC_IDLE, SYNC_WAIT, TRACED, Row

_QUEUE_NO_WORK = ("data", "loader_start", "logging", "checkpoint", "other")
_LATENCY_US = 50
_LAG_SHARE = 0.05


def is_caught_up(elapsed: int, lag: int) -> bool:
    return lag <= _LATENCY_US + _LAG_SHARE * elapsed


class IdleTime:
    """Adds the columns on the device's idle time to rows."""

    def __init__(self) -> None:
        self._lag = 0
        self._last_sync: str | None = None
        self._in_step: Row = defaultdict(int)

    def add(self, row: Row, bucket: str, part: str, elapsed: int, lag: int, sync: tuple[str, int] | None) -> None:
        """``part`` is the bucket, or that within validation. ``sync`` is the line and the wait at the end."""
        self._lag = lag
        has_waited = sync is not None and sync[1] > 0
        if is_caught_up(elapsed, lag) and not has_waited and bucket != "setup":
            row[(IDLE if part in _QUEUE_NO_WORK else CAUGHT_UP) + bucket] += elapsed
            self._in_step[TRACED + bucket] += elapsed
            if self._last_sync is not None:
                self._in_step[f"{SYNC_IDLE}{bucket}/{self._last_sync}"] += elapsed
        if sync:
            self._last_sync = sync[0]
            self._in_step[SYNC_WAIT + sync[0]] += sync[1]

    def felt(self, row: Row, bucket: str, part: str, pause: int) -> int:
        """The part of a pause of the host that outlasted the work which was queued when it began."""
        idle = max(0, pause - self._lag)
        if idle and part not in _QUEUE_NO_WORK and bucket != "setup":
            row[IDLE + bucket] += idle
        return idle

    def end_step(self, row: Row) -> None:
        """Only in a traced step are syncs seen, and stretches short enough to show what follows them."""
        if row.get("traced"):
            row.update(self._in_step)
        elif "traced" not in row:
            self._last_sync = None
        self._in_step.clear()
