"""Defines marks. A mark says what happened at one moment of a run, such as "backward begins".

Most marks enter or leave a span, whose time goes to a bucket (a phase, such as ``data``). The others time a metric, or
are notes that carry a value. ``reducer.py`` turns marks into rows, each with the timings of one step.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from lightning_steptime.record.buckets import OWN_LOGGING

ENTER, LEAVE, METRIC_START, METRIC_END, NOTE = range(5)

ON_HOST, IN_LOOP, ANYWHERE = range(3)
"""How a mark is timed on a GPU, from the cheapest way to the costliest. ``ON_HOST`` follows no queued work, and reads
only the host's time. ``IN_LOOP`` is in Lightning's own loop, and records a CUDA event. ``ANYWHERE`` may be in the
user's code, so it first checks that no CUDA graph is being captured."""


@dataclass(eq=False, frozen=True, slots=True)
class Span:
    """A kind of work that marks enter and leave. Its time also goes to the ``detail`` column, if it has one."""

    bucket: str
    detail: str | None = None
    is_validations: bool = False
    """Whether the span counts only as a part of a fit's validation, and changes nothing anywhere else."""


class Mark(NamedTuple):
    """What happened (a constant above), and to what: a span, a metric's name and part, or the name of a note."""

    what: int
    subject: Any
    stamping: int = ANYWHERE


STEP_LOOP = Span("other")
"""Steps happen only inside this span."""
OUR_WORK = Span("logging", OWN_LOGGING)
ENTER_OUR_WORK = Mark(ENTER, OUR_WORK, ON_HOST)
LEAVE_OUR_WORK = Mark(LEAVE, OUR_WORK, ON_HOST)

# Notes change no bucket. The comments name the value that is passed with each: `timeline.mark(note, value)`.
START = Mark(NOTE, "start")
STEP_END = Mark(NOTE, "step end", IN_LOOP)  # the step's columns that are not durations
ROW_END = Mark(NOTE, "row end")  # the same for the end of an epoch or of the run
COUNT = Mark(NOTE, "count", ON_HOST)  # a column to add 1 to
SECTION_START = Mark(NOTE, "section start")  # its name
SECTION_END = Mark(NOTE, "section end")  # its name
SIDE_SECTION = Mark(NOTE, "side section", ON_HOST)  # its name, and its last stamp on a side stream
SAMPLES = Mark(NOTE, "samples")  # the line tracer's samples since the previous mark
UPDATED = Mark(NOTE, "updated")  # the name of the optimizer that has just stepped
