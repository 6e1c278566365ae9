"""Random sequences of marks, held against a plain walk over them."""

import random
from collections import Counter

import numpy as np
import pytest

from lightning_steptime.measure.clock import marks
from lightning_steptime.measure.clock.marks import ENTER, LEAVE, METRIC_END, METRIC_START, Mark, Span
from lightning_steptime.measure.clock.positions import Position
from lightning_steptime.measure.clock.reducer import Progress, reduce
from lightning_steptime.measure.clock.stamps import Readings
from lightning_steptime.record.buckets import BUCKETS

SPANS = [*map(Span, BUCKETS), Span("callbacks", "hook/A.b"), Span("forward", is_validations=True), marks.OUR_WORK]


def drawn(draw):
    entries, opened, now = [(marks.START, None, 0)], [], 0
    for step in range(200):
        now += draw.choice([0, draw.randint(1, 5000)])
        span, name = draw.choice([*SPANS, marks.STEP_LOOP, marks.STEP_LOOP]), draw.choice("ab")
        if draw.random() < 0.3 and len(opened) < 6:
            opened.append(span)
            entries.append((Mark(ENTER, span), None, now))
        elif draw.random() < 0.4 and opened:
            entries.append((Mark(LEAVE, opened.pop(draw.choice([-1, -1, -1, 0]))), None, now))
        else:
            notes = [(mark, name) for mark in (marks.SECTION_START, marks.SECTION_END, marks.UPDATED)]
            notes += [(Mark(METRIC_START, (name, "update")), None), *[(Mark(METRIC_END, None), None)] * 2]
            notes += [(marks.STEP_END, {"step": step})] * 2 + [(marks.ROW_END, {"epoch_end": 1})]
            entries.append((*draw.choice(notes), now))
    return [*entries, (marks.ROW_END, {}, now)]


def rows_of(entries, sizes):
    progress, rows = Progress(), []
    while entries:
        size = sizes()
        some, values, times = zip(*entries[:size], strict=True)
        progress, table = reduce(progress, some, values, Readings(np.array(times)))
        rows += map(table.row, range(len(table)))
        entries = entries[size:]
    return rows


@pytest.mark.parametrize("seed", range(20))
def test_rows_hold_all_the_time_however_the_marks_are_batched(seed):
    draw = random.Random(seed)
    entries = drawn(draw)
    rows = rows_of(entries, lambda: 10**6)
    assert rows_of(entries, lambda: draw.choice([1, 3, 20])) == rows
    walked, position, before = Counter(), Position.first(), 0
    for mark, _, now in entries:
        walked.update(dict.fromkeys(position.columns, now - before))
        position, before = position[mark], now
    assert {name: sum(row.get(name, 0) for row in rows) for name in walked} == walked
    assert sum(row.get(name, 0) for row in rows for name in BUCKETS) == before
    assert [row["step"] for row in rows if "step" in row] == [v["step"] for m, v, _ in entries if m is marks.STEP_END]
