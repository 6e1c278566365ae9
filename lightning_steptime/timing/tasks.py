"""Periodic work in small pieces, so that no single step pays for all of it."""

from collections import deque
from collections.abc import Callable, Iterator

from lightning_steptime.faults import Guard

Task = Iterator[None]
"""It yields after each piece of its work."""

_BUDGET_NS = 300_000  # no new piece begins after so long
_DONE = object()


class Tasks(deque[tuple[str, Task]]):
    """Those that are waiting, each with its guarded part. One ends before the next begins."""

    def __init__(self, guard: Guard, now: Callable[[], int]) -> None:
        self._guard, self._now, self._has_waited = guard, now, False

    def advance(self, since: int) -> None:
        """If other work has used up this step's time they wait, but never twice in a row."""
        until = self._now() + _BUDGET_NS
        self._has_waited = bool(self) and self._now() - since >= _BUDGET_NS and not self._has_waited
        while self and not self._has_waited:
            if self._next_piece() and self._now() >= until:
                return

    def finish(self) -> None:
        while self:
            self._next_piece()

    def _next_piece(self) -> bool:
        part, task = self[0]
        if self._guard.run(part, next, task, _DONE) is _DONE or part in self._guard.failed:
            self.popleft()
            return False
        return True
