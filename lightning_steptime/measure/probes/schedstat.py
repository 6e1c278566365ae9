"""Reads Linux's counts of how long a thread ran, and how long it was ready to run but had no core.

The second count shows that a run is slow because other work takes its cores.
"""

import time
from pathlib import Path
from threading import get_native_id

from lightning_steptime.base.guard import ignoring_errors


def ran_and_waited_ns(schedstat: Path) -> tuple[int, int] | None:
    """Return the two times from a ``schedstat`` file, or None where they are not counted.

    A thread that its cgroup throttles is still runnable, so that time is in the wait. Adding the cgroup's own
    ``throttled_usec`` would count it twice.
    """
    with ignoring_errors(OSError, ValueError):
        ran, waited, timeslices = map(int, schedstat.read_text().split())
        return (ran, waited) if timeslices else None  # a kernel that does not count gives zeros
    return None


class BusyShare:
    """Lets any thread ask whether the thread that created this object is spinning (busy) or waiting."""

    def __init__(self) -> None:
        self._schedstat = Path(f"/proc/self/task/{get_native_id()}/schedstat")
        self._since = (0.0, 0.0)

    def _read(self) -> tuple[float, float]:
        """Return the time, and the seconds for which the thread was runnable, or else the process's CPU seconds."""
        times = ran_and_waited_ns(self._schedstat)
        return time.monotonic(), sum(times) / 1e9 if times else time.process_time()

    def restart(self) -> None:
        self._since = self._read()

    def is_spinning(self) -> bool:
        """Tell whether the thread has been ready to run for most of the time since ``restart``."""
        now, busy = self._read()
        began, busy_before = self._since
        return busy - busy_before > (now - began) / 2
