"""Decides which columns the time between two marks is charged to, when one kind of work runs inside another.

A mark is a timestamped event, and most marks enter or leave a span, which is one kind of work. Each span names a
bucket: a phase such as `data`. Every moment must go to exactly one bucket, and may also go to columns that break that
bucket down. The stack of open spans, called the position, decides which:

    open spans, the outermost first       columns
    step loop, forward                    forward
    step loop, forward, backward          backward                       (the innermost span usually wins)
    step loop, a hook, optimizer          callbacks, hook/<its name>     (but a hook keeps the work that it does)
    step loop, validation, data           validation, validation/data    (and so does validation, in parts of its own)

The position also tracks calls of torchmetrics metrics, which add columns such as "metric/accuracy/update".

The rules are too slow to apply to every mark, but a run passes through the same few positions in every step. So the
positions form a state machine that is built as it is used: ``position[mark]`` applies the rules the first time, and is
one lookup in a dictionary from then on.
"""

from typing import NamedTuple

from lightning_steptime.measure.clock.marks import ENTER, LEAVE, METRIC_END, METRIC_START, STEP_LOOP, Mark, Span
from lightning_steptime.record.buckets import BETWEEN_BUCKETS, BUCKETS, IN_METRICS, METRIC, VALIDATION

BEFORE, STEP, AFTER = range(3)
"""The three rows of timings that belong to a step, in the order in which their time passes.

Work that is no part of a step must not lengthen it. So starting a loader goes to the row before the step, and a
validation or a checkpoint goes to the row after it.
"""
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

    span: Span | None  # None in the bottom entry, which is never left and gets the time outside all spans
    row: int  # BEFORE, STEP or AFTER
    bucket: str
    details: tuple[str, ...] = ()  # further columns that get the same time
    absorbs: frozenset[str] = frozenset()  # the inner buckets whose time stays in this one


_Spans = tuple[_Open, ...]
_Metrics = tuple[tuple[str, str], ...]  # for each open metric call, the name and the part of its work to charge


class Position(dict[Mark, "Position"]):
    """The spans and metric calls that are open at one moment.

    Time spent here goes to ``columns`` in the row ``row``. As a dictionary, a position gives the one after a mark.
    """

    # A dict has no hash, and compares by its items. Here the items are only a cache, so positions go by identity.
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
            # For example, ("forward",) gains "metric/accuracy/update" and "in_metrics/forward".
            self.columns += (f"{METRIC}{name}/{part}", *(IN_METRICS + column for column in self.columns))
        self.work = self.bucket
        """The kind of work, from which ``idle.py`` tells whether it can keep a GPU busy.

        It is the bucket, except that it is "metric" in a metric, and the part (such as "data") in a validation.
        """
        if metrics:
            self.work = "metric"
        elif self.bucket == "validation":
            self.work = self.details[0].removeprefix(VALIDATION)

    @classmethod
    def first(cls) -> "Position":
        """Return the position at a run's start, where time is `setup`, and so is waiting for other ranks."""
        return cls(spans=(_Open(None, BEFORE, "setup", absorbs=frozenset({"comm"})),), metrics=(), known={})

    def __missing__(self, mark: Mark) -> "Position":
        """Work out the position after a mark, and cache it. A mark of any other kind leads back to this position."""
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
        """Return the metric and the part of its work to charge for a call that begins at this position.

        The parts are `forward`, `update`, `compute` and `sync`. A call inside another is charged to the outer metric,
        which is the one that the user called. The part is chosen like this:

        - Whatever runs inside an `update` or a `sync` stays in that part.
        - A `compute` inside another call stays in the outer part, as when `forward` computes the batch's value.
        - Any other inner call gets its own part: the `update` inside `forward`, or the `sync` inside `compute`.

        An outermost `compute` in the step or in a batch-end hook is `compute_per_batch`, which has advice of its own.
        """
        if self._metrics:
            name, outer = self._metrics[-1]
            return name, outer if part == "compute" or outer in ("update", "sync") else part
        is_per_batch = any(column.endswith(("forward", "_batch_end")) for column in self.columns)
        return name, "compute_per_batch" if part == "compute" and is_per_batch else part


def _entered(spans: _Spans, span: Span) -> _Spans:
    """Return the open spans after entering this one. The last entry says where time goes from now on."""
    outer = spans[-1]
    # An absorbed span's time stays in the outer bucket. A span that `is_validations`, such as `validation_step` in a
    # fit, is always absorbed: it counts as a part of a validation, and changes nothing anywhere else.
    is_absorbed = span.is_validations or span.bucket in outer.absorbs
    details = (span.detail,) if span.detail else ()
    if span is STEP_LOOP and not is_absorbed:
        # Steps happen only inside this span, so it opens the STEP row. It also ends the set-up: the bottom entry is
        # replaced, so that time outside all spans is `other` from now on.
        return (_Open(None, BEFORE, "other"), *spans[1:], _Open(span, STEP, "other"))
    if outer.bucket == "validation" and is_absorbed:
        # The bucket stays `validation`, whose first detail is always its current part, such as `validation/data`.
        # The span becomes the new part, unless the current part absorbs it by the same table as for buckets.
        if span.bucket not in _ABSORBS.get(outer.details[0].removeprefix(VALIDATION), ()):
            outer = outer._replace(details=tuple(VALIDATION + column for column in (span.bucket, *details)))
        return (*spans, outer._replace(span=span))
    # Our own work is `logging` with the detail `own_logging`. A logger's call inside it is plain `logging`, and keeps
    # that detail, so that what we write to the loggers counts as our cost.
    if is_absorbed or (span.bucket == outer.bucket == "logging" and not details):
        return (*spans, outer._replace(span=span))  # the columns stay; the entry is only there to be left again
    row = outer.row
    if row == STEP and span.bucket in BETWEEN_BUCKETS:  # `setup`, `loader_start`, `validation` or `checkpoint`
        row = BEFORE if span.bucket == "loader_start" else AFTER
    if span.bucket == "validation":
        details = (VALIDATION + "other",)  # its part until an inner span names another
    return (*spans, _Open(span, row, span.bucket, details, outer.absorbs.union(_ABSORBS.get(span.bucket, ()))))


def _left(spans: _Spans, span: Span) -> _Spans:
    """Leave the span and whatever is still open inside it, such as an optimizer step that raised.

    If the span is open several times, the innermost is left. If it is not open, nothing changes.
    """
    depths = [depth for depth, entered in enumerate(spans) if entered.span is span]
    return spans[: depths[-1]] if depths else spans
