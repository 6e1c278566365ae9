"""Turns marks into rows. Each mark ends one bucket and starts the next, so no time is lost or counted twice."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from lightning_steptime.record.buckets import BETWEEN_BUCKETS, BUCKETS, PAUSED, SECTION, SECTION_AT, Row

ENTER, LEAVE, START, STEP_END, EPOCH_END, END, SECTION_START, SECTION_END, PAUSE, UNPLACED = range(10)

Mark = tuple[int, Any]
"""What happened (a constant above), and its subject."""

# What a bucket swallows: validation's fetches are not `data`, and a callback's own update is not `optimizer`.
_TRAINING = frozenset({"data", "transfer", "forward", "backward", "comm", "optimizer"})
_SWALLOWS = {
    "setup": frozenset(BUCKETS),
    "checkpoint": frozenset(BUCKETS),
    "validation": _TRAINING,
    "loader_start": _TRAINING,
    "callbacks": _TRAINING - {"comm"},
}


@dataclass(frozen=True, eq=False)
class Span:
    """A kind of stretch that probes enter and leave. Its time also goes to the ``detail`` column, if it has one."""

    bucket: str
    detail: str | None = None


EPOCH_LOOP = Span("other")
"""Steps happen only inside this span."""

_Frame = tuple[Span | None, Row, str, str | None, frozenset[str]]  # span, row, bucket, detail, swallowed buckets


class Ledger:
    """Follows the marks of one clock, in order."""

    def __init__(self) -> None:
        # The open rows, in the order in which their time passes around one step.
        self._before: Row = defaultdict(int)
        self._step: Row = defaultdict(int)
        self._after: Row = defaultdict(int)
        self._stack: list[_Frame] = [(None, self._before, "setup", None, frozenset({"comm"}))]
        self._sections: dict[str, list[int]] = {}
        self._last: int | None = None

    def feed(self, marks: Iterable[Mark], times: Iterable[int | None]) -> list[Row]:
        """The rows that these marks complete. ``times`` are microseconds; a mark without one is no boundary."""
        done: list[Row] = []
        stack = self._stack
        for (what, subject), now in zip(marks, times, strict=False):
            _, row, bucket, detail, swallowed = stack[-1]
            if now is not None:
                if self._last is not None:
                    row[bucket] += now - self._last
                    if detail:
                        row[detail] += now - self._last
                self._last = now
            if what == ENTER:
                if subject.bucket in swallowed:
                    stack.append((subject, row, bucket, detail, swallowed))
                elif subject.bucket in _SWALLOWS or subject is EPOCH_LOOP:
                    self._enter_outer(subject, row, swallowed)
                else:
                    stack.append((subject, row, subject.bucket, subject.detail, swallowed))
            elif what == LEAVE:
                if stack[-1][0] is subject:
                    stack.pop()
                else:
                    self._unwind(subject)
            else:
                self._follow(what, subject, done)
        return done

    def _enter_outer(self, span: Span, row: Row, swallowed: frozenset[str]) -> None:
        if span is EPOCH_LOOP:
            self._stack[0] = (None, self._before, "other", None, frozenset())  # `setup` ends at the first step
            row, swallowed = self._step, frozenset()
        elif row is self._step and span.bucket in BETWEEN_BUCKETS:
            row = self._before if span.bucket == "loader_start" else self._after
        self._stack.append((span, row, span.bucket, span.detail, swallowed.union(_SWALLOWS.get(span.bucket, ()))))

    def _unwind(self, span: Span) -> None:
        """Leaves ``span`` and whatever is still open inside it, such as an optimizer step that raised."""
        for depth in range(len(self._stack) - 1, 0, -1):
            if self._stack[depth][0] is span:
                del self._stack[depth:]
                return

    def _follow(self, what: int, subject: Any, done: list[Row]) -> None:
        _, row, bucket, detail, _ = self._stack[-1]
        if what == STEP_END:
            self._step.update(subject)
            self._close_rows(done)
        elif what in (EPOCH_END, END):
            # What the loop did after its last step ticked no axis, and so is time between steps.
            for leftover in (self._step, self._after):
                for column, value in leftover.items():
                    self._before[column] += value
                leftover.clear()
            self._before.update(subject)
            self._close_rows(done)
        elif what == SECTION_START:
            row.setdefault(SECTION_AT + subject, sum(row.get(name, 0) for name in BUCKETS))
            self._sections.setdefault(subject, []).append(self._last or 0)
        elif what == SECTION_END and self._sections.get(subject):
            started = self._sections[subject].pop()
            if not self._sections[subject]:  # a section inside itself counts once
                row[SECTION + subject] += (self._last or 0) - started
        elif what == PAUSE:
            cause, microseconds = subject
            for column in (cause, PAUSED + bucket, *([PAUSED + detail] if detail else [])):
                row[column] += microseconds
        elif what == UNPLACED:
            row["other"] += subject
            row["unplaced"] += subject
            self._last = (self._last or 0) + subject

    def _close_rows(self, done: list[Row]) -> None:
        for row in (self._before, self._step, self._after):
            if row:
                done.append(dict(row))
                row.clear()
