"""Limits the time that tracing the user's lines may add to a run."""

_FIRST_NS = 30_000_000
_SHARE_OF_RUN = 0.001
_EARLY_SHARE = 0.002
_MOST_EARLY_NS = 60_000_000
_MOST_FOR_ONE_NS = 1_000_000_000
LEAST_LOAN_NS = 150_000_000
# What the next trace is expected to cost, as a multiple of the last one.
_AFTER_A_WHOLE_TRACE = 1.25
_AFTER_A_CUT_TRACE = 2


class Budget:
    """The tracing's allowance: a fixed amount, so that a short run is traced too, plus a share of the elapsed time."""

    def __init__(self, now: int, scale: float = 1) -> None:
        self._began = now
        self._first_ns = scale * _FIRST_NS
        self._spent_ns = 0.0
        self._next_ns = 0.0
        self._lent_ns = 0.0
        self._has_lent = False

    def allow(self, now: int, is_needed: bool = False) -> float:
        """Return what a trace may cost now, or 0 if too little is left for a whole one and none is needed."""
        elapsed = now - self._began
        left = self._first_ns + min(_MOST_EARLY_NS, _EARLY_SHARE * elapsed) + _SHARE_OF_RUN * elapsed - self._spent_ns
        if lent_ns := self._lent_ns:
            self._lent_ns = 0.0
            return max(lent_ns, min(left, _MOST_FOR_ONE_NS))
        if left >= max(1, self._next_ns):
            return min(left, _MOST_FOR_ONE_NS)
        return self._first_ns / 2 if is_needed else 0

    def lend_for_a_step(self, now: int, steps: int) -> None:
        """Let the first traced step exceed the budget, so that a large model is seen whole. Later ones get less."""
        if not self._has_lent:
            self._has_lent = True
            self._lent_ns = min(_MOST_FOR_ONE_NS, max(LEAST_LOAN_NS, (now - self._began) / steps / 2))

    def spend(self, nanoseconds: float, was_cut_short: bool) -> None:
        self._spent_ns += nanoseconds
        self._next_ns = min(
            _MOST_FOR_ONE_NS, nanoseconds * (_AFTER_A_CUT_TRACE if was_cut_short else _AFTER_A_WHOLE_TRACE)
        )
