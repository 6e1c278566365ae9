"""Limits the time that tracing the user's lines may add to a run."""

_FIRST_NS = 30_000_000  # available from the start, so that a short run is traced too
_SHARE_OF_RUN = 0.001  # of the elapsed time
_EARLY_SHARE = 0.002  # a further share of the elapsed time, until it has added `_MOST_EARLY_NS`
_MOST_EARLY_NS = 60_000_000
_MOST_PER_TRACE_NS = 1_000_000_000
LEAST_LOAN_NS = 150_000_000  # a loan is what a trace may cost even if the budget has less left
# What the next trace is expected to cost, as a multiple of the last one.
_AFTER_A_WHOLE_TRACE = 1.25
_AFTER_A_CUT_TRACE = 2


class Budget:
    """An account of the nanoseconds that tracing may cost: a fixed amount, plus a share of the elapsed time.

    Call ``allow`` before each trace, and ``spend`` after it. ``scale`` multiplies the fixed amount.
    """

    def __init__(self, now: int, scale: float = 1) -> None:
        self._began = now
        self._first_ns = scale * _FIRST_NS
        self._spent_ns = 0.0
        self._expected_ns = 0.0
        self._lent_ns = 0.0
        self._has_lent = False

    def allow(self, now: int, is_needed: bool = False) -> float:
        """Return what a trace may cost now, or 0 if less is left than the trace is expected to cost.

        A trace that ``is_needed`` gets half the fixed amount instead of 0.
        """
        elapsed = now - self._began
        earned = self._first_ns + min(_MOST_EARLY_NS, _EARLY_SHARE * elapsed) + _SHARE_OF_RUN * elapsed
        left = earned - self._spent_ns
        if lent_ns := self._lent_ns:
            self._lent_ns = 0.0
            return max(lent_ns, min(left, _MOST_PER_TRACE_NS))
        if left >= max(1, self._expected_ns):
            return min(left, _MOST_PER_TRACE_NS)
        return self._first_ns / 2 if is_needed else 0

    def lend_for_a_step(self, now: int, steps: int) -> None:
        """Let the next trace exceed the budget, so that a large model is seen whole. Only the first call does so."""
        if not self._has_lent:
            self._has_lent = True
            half_a_step_ns = (now - self._began) / steps / 2
            self._lent_ns = min(_MOST_PER_TRACE_NS, max(LEAST_LOAN_NS, half_a_step_ns))

    def spend(self, nanoseconds: float, was_cut_short: bool) -> None:
        self._spent_ns += nanoseconds
        self._expected_ns = min(
            _MOST_PER_TRACE_NS, nanoseconds * (_AFTER_A_CUT_TRACE if was_cut_short else _AFTER_A_WHOLE_TRACE)
        )
