"""Limits the time that tracing the user's lines may add to a run.

A trace follows one step, validation or loaded batch line by line, which slows Python down. The tracer is told what the
trace may cost, and cuts the trace short when that is used up. The budget works like an account that earns with time:

    time since the start    0 s      10 s     30 s      1,000 s
    earned in all           30 ms    60 ms    120 ms    1,090 ms

So a short run gets a few traces, and a long run loses about a thousandth of its time. Some traces may overdraw the
account, such as the first trace of a step. Ordinary traces then wait until the debt has been earned back.
"""

_FIRST_NS = 30_000_000  # available from the start, so that a short run is traced too
_SHARE_OF_RUN = 0.001  # of the elapsed time
_EARLY_SHARE = 0.002  # a further share of the elapsed time, until it has added `_MOST_EARLY_NS`
_MOST_EARLY_NS = 60_000_000
_MOST_PER_TRACE_NS = 1_000_000_000
LEAST_LOAN_NS = 150_000_000  # the first trace of a step, and any trace of a validation, may cost at least this
# What the next trace is expected to cost, as a multiple of the last one's cost.
# A trace that was cut short would have cost more than it did, so more is saved up after it.
_AFTER_A_WHOLE_TRACE = 1.25
_AFTER_A_CUT_TRACE = 2


class Budget:
    """An account of the nanoseconds that tracing may cost: a fixed amount, plus a share of the elapsed time.

    Call ``allow`` before each trace, and ``spend`` after it. ``scale`` multiplies the fixed amount.
    ``now`` is always a time in nanoseconds.
    """

    def __init__(self, now: int, scale: float = 1) -> None:
        self._began = now
        self._first_ns = scale * _FIRST_NS
        self._spent_ns = 0.0
        self._expected_ns = 0.0  # what the next trace is likely to cost
        self._lent_ns = 0.0  # what the next trace may cost whatever is left; 0 unless a loan is waiting to be used
        self._has_lent = False

    def allow(self, now: int, is_needed: bool = False) -> float:
        """Return what a trace may cost now, or 0 if less is left than the trace is expected to cost.

        Answering 0 saves up for a whole trace. Handing out every small remainder would cut each trace short, and the
        end of a step would never be seen.
        A trace ``is_needed`` if it should not wait, as when a new problem's cause is sought. It gets half the fixed
        amount instead of 0.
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
        """Let the next trace exceed the budget, so that a large model is seen whole. Only the first call does so.

        The loan is half of the time per step so far, within 0.15 s and 1 s. ``steps`` is the count of steps done.
        """
        if not self._has_lent:
            self._has_lent = True
            half_a_step_ns = (now - self._began) / steps / 2
            self._lent_ns = min(_MOST_PER_TRACE_NS, max(LEAST_LOAN_NS, half_a_step_ns))

    def spend(self, nanoseconds: float, was_cut_short: bool) -> None:
        """Charge what a trace has cost. ``was_cut_short`` says that the tracer stopped before the traced work ended."""
        self._spent_ns += nanoseconds
        self._expected_ns = min(
            _MOST_PER_TRACE_NS, nanoseconds * (_AFTER_A_CUT_TRACE if was_cut_short else _AFTER_A_WHOLE_TRACE)
        )
