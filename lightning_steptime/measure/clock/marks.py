"""Defines marks, the events from which all of a run's timings are worked out.

Timing must cost a step next to nothing. So during a step the ``Timeline`` only appends a mark to a list, with a reading
of the clock. Later, and in bulk, ``reducer.py`` turns the marks into rows, each with the timings of one step.

Most marks enter or leave a span, which is a kind of work. The time between two marks normally goes to the bucket (the
phase) of the innermost open span. For example, within ``STEP_LOOP``::

    0 ms  Mark(ENTER, data)       3 ms  Mark(ENTER, forward)
    2 ms  Mark(LEAVE, data)       8 ms  Mark(LEAVE, forward), and then STEP_END

gives a row with 2 ms of `data`, 5 ms of `forward`, and 1 ms of `other`, which is the bucket of ``STEP_LOOP`` itself.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from lightning_steptime.record.buckets import OWN_LOGGING

ENTER, LEAVE, METRIC_START, METRIC_END, NOTE = range(5)
"""The kinds of mark. The ``METRIC_`` pair encloses a call of a torchmetrics metric, and leaves the bucket as it is."""

ON_HOST, IN_LOOP, ANYWHERE = range(3)
"""The ways to read the clock for a mark on a GPU, from the cheapest to the costliest.

The host only queues kernels, so the time at which the GPU reaches a mark has to be taken by a CUDA event.

- ``ON_HOST`` reads only the host's time. It is for a mark with no kernels queued since the previous mark.
- ``IN_LOOP`` records an event. It is for Lightning's own loop, where no CUDA graph is being captured.
- ``ANYWHERE`` may be in the user's code, so it checks that no graph is being captured before it records an event.
"""


@dataclass(eq=False, frozen=True, slots=True)
class Span:
    """A kind of work that marks enter and leave.

    Spans are compared by identity, so a mark must leave the very object that was entered.
    """

    bucket: str
    detail: str | None = None
    """A further column that gets the same time, such as "hook/EMA.on_train_batch_end" beside `callbacks`."""
    is_validations: bool = False
    """Whether the span belongs to a fit's validation, as the fetch of a validation batch does.

    Within a validation its time goes to a column such as "validation/data". Anywhere else the span is ignored.
    """


class Mark(NamedTuple):
    """An event that can be put on a run's timeline, any number of times."""

    what: int  # ENTER, LEAVE, METRIC_START, METRIC_END or NOTE
    subject: Any  # a Span; a metric's name and the part of its work, such as "update"; or the name of a note
    stamping: int = ANYWHERE  # how the clock is read: ON_HOST, IN_LOOP or ANYWHERE


STEP_LOOP = Span("other")
"""The training loop. Steps happen only inside this span, and their time outside any inner span is `other`."""
OUR_WORK = Span("logging", OWN_LOGGING)
"""This package's own work, such as saving the record."""
ENTER_OUR_WORK = Mark(ENTER, OUR_WORK, ON_HOST)
LEAVE_OUR_WORK = Mark(LEAVE, OUR_WORK, ON_HOST)

# A note opens and closes no span. Most carry a value, which is passed as in `timeline.mark(note, value)`.

# The run's first moment. It has no value.
START = Mark(NOTE, "start")
# Ends a step's row. The value has the columns that are not durations, such as {"step": 7, "samples": 32}.
STEP_END = Mark(NOTE, "step end", IN_LOOP)
# Ends a row that holds no step, at the end of an epoch or of the run. The value is such as {"epoch_end": 1}.
ROW_END = Mark(NOTE, "row end")
# Adds 1 to a column. The value is the column's name.
COUNT = Mark(NOTE, "count", ON_HOST)
# These enclose a section, which is a block of code that the user has named. The value is that name.
SECTION_START = Mark(NOTE, "section start")
SECTION_END = Mark(NOTE, "section end")
# A section that ran on another CUDA stream than the step's, and was timed on that stream.
# The value is the section's name, and the clock's reading at its end, which holds its duration.
SIDE_SECTION = Mark(NOTE, "side section", ON_HOST)
# In a step whose source lines are traced, the value is the tracer's samples since the previous mark.
SAMPLES = Mark(NOTE, "samples")
# An optimizer has just made its update. The value is the optimizer's name.
UPDATED = Mark(NOTE, "updated")
