"""Tracks a run's position: the spans (kinds of work) that are open, and so the columns that time is charged to.

Marks (timestamped events) enter and leave spans. Each span has a bucket, which is a phase such as ``data``. A run
passes through the same few positions in every step. Each caches where a mark leads from it, so following a mark is one
lookup in a dictionary. A row holds the timings of a step, or of the time before or after it.
"""

from typing import NamedTuple

from lightning_steptime.measure.clock.marks import ENTER, LEAVE, METRIC_END, METRIC_START, STEP_LOOP, Mark, Span
from lightning_steptime.record.buckets import BETWEEN_BUCKETS, BUCKETS, IN_METRICS, METRIC, VALIDATION

BEFORE, STEP, AFTER = range(3)
"""The rows around one step, in the order in which their time passes."""
ROWS_PER_STEP = 3

_TRAINING = frozenset({"data", "transfer", "forward", "backward", "comm", "optimizer"})
# Time usually goes to the innermost span. But a bucket absorbs (keeps the time of) the inner buckets listed here: an
# optimizer step inside a callback stays in `callbacks`, and fetching a validation batch stays in `validation`.
_ABSORBS = {
    "setup": frozenset(BUCKETS),
    "checkpoint": frozenset(BUCKETS),
    "validation": _TRAINING | {"loader_start"},
    "loader_start": _TRAINING,
    "callbacks": _TRAINING - {"comm"},
}


class _Open(NamedTuple):
    """A span that has been entered, and where its time goes."""

    span: Span | None
    row: int
    bucket: str
    details: tuple[str, ...] = ()  # further columns that get the same time
    absorbs: frozenset[str] = frozenset()  # the inner buckets whose time stays in this one


_Spans = tuple[_Open, ...]
_Metrics = tuple[tuple[str, str], ...]  # the outermost metric's name, and the part of its work


class Position(dict[Mark, "Position"]):
    """The spans and metrics that are open. As a dictionary, it gives the position that follows a mark."""

    __hash__ = object.__hash__  # type: ignore[assignment]
    __eq__ = object.__eq__

    def __init__(self, spans: _Spans, metrics: _Metrics, known: dict[tuple[_Spans, _Metrics], "Position"]) -> None:
        self._spans = spans
        self._metrics = metrics
        self._known = known  # all positions of the run, so that equal positions are one object
        _, self.row, self.bucket, self.details, _ = spans[-1]
        self.columns = (self.bucket, *self.details)
        if metrics and self.bucket != "setup":  # metrics in `setup`, as in the Tuner's trial steps, are not counted
            name, part = metrics[-1]
            self.columns += (f"{METRIC}{name}/{part}", *(IN_METRICS + column for column in self.columns))
        self.work = self.bucket
        """What kind of work is going on, which in a fit's validation is not its bucket."""
        if metrics:
            self.work = "metric"
        elif self.bucket == "validation":
            self.work = self.details[0].removeprefix(VALIDATION)

    @classmethod
    def first(cls) -> "Position":
        return cls(spans=(_Open(None, BEFORE, "setup", absorbs=frozenset({"comm"})),), metrics=(), known={})

    def __missing__(self, mark: Mark) -> "Position":
        spans = self._spans
        metrics = self._metrics
        if mark.what == ENTER:
            spans = _entered(spans, mark.subject)
        elif mark.what == LEAVE:
            spans = _left(spans, mark.subject)
        elif mark.what == METRIC_START:
            metrics += (self._as_metric(*mark.subject),)
        elif mark.what == METRIC_END:
            metrics = metrics[:-1]
        following = self._known.setdefault((spans, metrics), Position(spans, metrics, self._known))
        self[mark] = following
        return following

    def _as_metric(self, name: str, part: str) -> tuple[str, str]:
        """Return the torchmetrics metric and the part of its work (``update``, ``compute``, ...) to charge.

        When one metric call is inside another, the outer metric is charged. The outer part stays too, if it is
        ``update`` or ``sync`` or the inner part is ``compute``. A ``compute`` in each batch gets its own name.
        """
        if self._metrics:
            name, outer = self._metrics[-1]
            return name, outer if part == "compute" or outer in ("update", "sync") else part
        is_per_batch = any(column.endswith(("forward", "_batch_end")) for column in self.columns)
        return name, "compute_per_batch" if part == "compute" and is_per_batch else part


def _entered(spans: _Spans, span: Span) -> _Spans:
    """Return the open spans after entering this one."""
    outer = spans[-1]
    is_absorbed = span.is_validations or span.bucket in outer.absorbs  # its time stays in the outer bucket
    details = (span.detail,) if span.detail else ()
    if span is STEP_LOOP and not is_absorbed:
        # The outermost entry begins as `setup`. From the first step on, time outside all spans is `other` instead.
        return (_Open(None, BEFORE, "other"), *spans[1:], _Open(span, STEP, "other"))
    if outer.bucket == "validation" and is_absorbed:
        # Validation has parts of its own, such as `validation/data`, and they absorb each other as buckets do.
        if span.bucket not in _ABSORBS.get(outer.details[0].removeprefix(VALIDATION), ()):
            outer = outer._replace(details=tuple(VALIDATION + column for column in (span.bucket, *details)))
        return (*spans, outer._replace(span=span))
    if is_absorbed or (span.bucket == outer.bucket == "logging" and not details):
        return (*spans, outer._replace(span=span))  # the columns stay; the entry is only there to be left again
    row = outer.row
    if row == STEP and span.bucket in BETWEEN_BUCKETS:  # such work, a checkpoint for one, must not lengthen the step
        row = BEFORE if span.bucket == "loader_start" else AFTER
    if span.bucket == "validation":
        details = (VALIDATION + "other",)
    return (*spans, _Open(span, row, span.bucket, details, outer.absorbs.union(_ABSORBS.get(span.bucket, ()))))


def _left(spans: _Spans, span: Span) -> _Spans:
    """Leave the span and whatever is still open inside it, such as an optimizer step that raised."""
    depths = [depth for depth, entered in enumerate(spans) if entered.span is span]
    return spans[: depths[-1]] if depths else spans
