"""Draws where a run's time goes as one PNG, for TensorBoard, whose own charts give all curves of a run one colour.

The time is divided into buckets, which are phases such as `data`. Each bucket has a colour. From the top down:

    The whole run: 42.0 s
    [########======-----..]     one bar, divided by the buckets' shares of the run
    # data 40%  = forward 30%   a legend of the largest buckets
    The time of a step
    |  __--_                    a chart of stacked bars, from the run's early steps to its latest
    |__#####____

It uses Pillow, since matplotlib would hold the training up for a second. Pillow's y grows downwards. A text's anchor is
the point of the text that is placed: left, middle or right ("l", "m", "r"), and then top or middle ("a", "m").
"""

import io
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from lightning_steptime.formatting import duration
from lightning_steptime.record.buckets import BUCKETS, MICROSECONDS, STEP_BUCKETS
from lightning_steptime.record.digest import Digest
from lightning_steptime.report.render.colours import COLOURS

# All in pixels. TensorBoard shrinks the picture to about a third at first, so the text is large.
_SIZE = (960, 600)
_FONT_SIZE = 24
_LEFT = 110
_RIGHT = 935
_BAR = (50, 90)  # top and bottom
_LEGEND_TOP = 102
_LEGEND_COLUMNS = 3
_ROW_HEIGHT = 32
_CHART = (225, 555)  # top and bottom
_INK = "#222222"

_MAX_LEGEND_ENTRIES = 6
_MIN_SHARE_IN_LEGEND = 0.005
_MOST_BARS = 110
# The time axis ends at no more than this many times the bars' 90th percentile.
# A taller bar is cut off, so that one stall does not flatten all other bars.
_HEADROOM = 2.5


def picture(digest: Digest) -> bytes:
    """Return the PNG for a run's digest, which has each bucket's total microseconds and a sample of the steps."""
    image = Image.new("RGB", _SIZE, "white")
    draw = ImageDraw.Draw(image)
    draw.font = ImageFont.load_default(_FONT_SIZE)
    _draw_shares(draw, {name: digest.totals[name] / MICROSECONDS for name in BUCKETS if digest.totals.get(name)})
    _draw_steps(draw, digest)
    buffer = io.BytesIO()
    image.save(buffer, "PNG", compress_level=3)
    return buffer.getvalue()


def _draw_shares(draw: Any, seconds: dict[str, float]) -> None:
    """Draw the bar of the whole run and its legend, from each bucket's seconds. The largest bucket comes first."""
    whole = sum(seconds.values())
    draw.text((_LEFT, 14), f"The whole run: {duration(whole)}", _INK)
    left = float(_LEFT)
    for place, name in enumerate(sorted(seconds, key=seconds.__getitem__, reverse=True)):
        share = seconds[name] / whole
        right = left + share * (_RIGHT - _LEFT)
        draw.rectangle((left, _BAR[0], right, _BAR[1]), COLOURS[name])
        left = right
        if place < _MAX_LEGEND_ENTRIES and share >= _MIN_SHARE_IN_LEGEND:
            row, column = divmod(place, _LEGEND_COLUMNS)
            x = _LEFT + column * (_RIGHT - _LEFT) // _LEGEND_COLUMNS
            y = _LEGEND_TOP + row * _ROW_HEIGHT
            draw.rectangle((x, y + 3, x + _FONT_SIZE, y + 3 + _FONT_SIZE), COLOURS[name])
            draw.text((x + _ROW_HEIGHT, y), f"{name} {share:.0%}", _INK)


def _draw_steps(draw: Any, digest: Digest) -> None:
    """Draw the chart, in which each bar has the buckets' mean seconds over some neighbouring steps of the sample.

    The chart has only ``STEP_BUCKETS``, and so leaves out the time between steps, such as validation.
    """
    rows = digest.step_sample
    # "index" counts the run's steps from 0, and the first step is left out because it warms up.
    shown = np.flatnonzero(rows["index"] > 0)
    if not len(shown):
        return
    # Bar i has the shown steps from bounds[i] up to bounds[i + 1]. For 220 steps, the bounds are 0, 2, 4, ..., 220.
    bounds = np.linspace(0, len(shown), min(len(shown), _MOST_BARS) + 1).astype(int)
    steps_per_bar = np.diff(bounds)
    # `np.add.reduceat` sums each bar's steps. Both arrays have a row for each bucket, and a column for each bar.
    mean_s = np.array(
        [np.add.reduceat(rows.seconds(name)[shown], bounds[:-1]) / steps_per_bar for name in STEP_BUCKETS]
    )
    stacked_s = mean_s.cumsum(axis=0)  # buckets of 2, 5 and 1 s reach up to 2, 7 and 8 s
    whole_step_s = stacked_s[-1]
    axis_end_s = min(whole_step_s.max(), _HEADROOM * np.percentile(whole_step_s, 90)) or 1.0  # a divisor, so not 0
    _draw_bars(draw, bounds / len(shown), np.minimum(stacked_s / axis_end_s, 1))
    _label_axes(draw, axis_end_s, rows["step"][shown])


def _draw_bars(draw: Any, edges: Any, heights: Any) -> None:
    """Draw the stacked bars. Both arrays hold shares of the chart's size, from 0 to 1.

    Bar i lies between ``edges[i]`` and ``edges[i + 1]``, and a bucket's part of it ends at ``heights[bucket, i]``.
    """
    top, bottom = _CHART
    ys_by_bucket = bottom - heights * (bottom - top)
    xs = _LEFT + edges * (_RIGHT - _LEFT)
    # Each bucket is one staircase polygon down to the axis. The tallest goes first, and the lower ones paint over it.
    for name, ys in reversed(list(zip(STEP_BUCKETS, ys_by_bucket, strict=True))):
        # The staircase has both top corners of each bar. For two bars it is x0, y0, x1, y0, x1, y1, x2, y1.
        staircase = np.column_stack([np.repeat(xs, 2)[1:-1], np.repeat(ys, 2)]).ravel().tolist()
        draw.polygon([_LEFT, bottom, *staircase, _RIGHT, bottom], COLOURS[name])


def _label_axes(draw: Any, axis_end_s: float, steps: Any) -> None:
    """Write the chart's title, three times on its left, and five of the shown steps' numbers below it."""
    top, bottom = _CHART
    draw.text((_LEFT, top - 40), "The time of a step", _INK)
    for share in (0, 0.5, 1):
        y = bottom - share * (bottom - top)
        draw.text((_LEFT - 8, y), duration(share * axis_end_s) if share else "0", _INK, anchor="rm")
    for share, anchor in ((0, "la"), (0.25, "ma"), (0.5, "ma"), (0.75, "ma"), (1, "ra")):
        label = f"{'' if share else 'step '}{steps[round(share * (len(steps) - 1))]:,.0f}"
        draw.text((_LEFT + share * (_RIGHT - _LEFT), bottom + 8), label, _INK, anchor=anchor)
