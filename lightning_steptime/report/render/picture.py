"""Draws where a run's time goes as one PNG, for TensorBoard, whose own charts give all curves of a run one colour.

It uses Pillow, since matplotlib would hold the training up for a second. A bucket is a phase such as `data`, and the
digest is a bounded summary of the run's steps.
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

_NAMED_BUCKETS = 6
_LEAST_NAMED_SHARE = 0.005
_MOST_BARS = 110
_HEADROOM = 2.5  # times the usual step; a slower bar is cut off, so that it does not flatten the others


def picture(digest: Digest) -> bytes:
    """Return a bar with the buckets' shares of the whole run, above a chart of the buckets over the steps."""
    image = Image.new("RGB", _SIZE, "white")
    draw = ImageDraw.Draw(image)
    draw.font = ImageFont.load_default(_FONT_SIZE)
    _draw_shares(draw, {name: digest.totals[name] / MICROSECONDS for name in BUCKETS if digest.totals.get(name)})
    _draw_steps(draw, digest)
    buffer = io.BytesIO()
    image.save(buffer, "PNG", compress_level=3)
    return buffer.getvalue()


def _draw_shares(draw: Any, seconds: dict[str, float]) -> None:
    whole = sum(seconds.values())
    draw.text((_LEFT, 14), f"The whole run: {duration(whole)}", _INK)
    left = float(_LEFT)
    for place, name in enumerate(sorted(seconds, key=seconds.__getitem__, reverse=True)):
        share = seconds[name] / whole
        right = left + share * (_RIGHT - _LEFT)
        draw.rectangle((left, _BAR[0], right, _BAR[1]), COLOURS[name])
        left = right
        if place < _NAMED_BUCKETS and share >= _LEAST_NAMED_SHARE:
            row, column = divmod(place, _LEGEND_COLUMNS)
            x = _LEFT + column * (_RIGHT - _LEFT) // _LEGEND_COLUMNS
            y = _LEGEND_TOP + row * _ROW_HEIGHT
            draw.rectangle((x, y + 3, x + _FONT_SIZE, y + 3 + _FONT_SIZE), COLOURS[name])
            draw.text((x + _ROW_HEIGHT, y), f"{name} {share:.0%}", _INK)


def _draw_steps(draw: Any, digest: Digest) -> None:
    """Draw stacked bars over the run. Each bar has the buckets' mean seconds in some neighbouring sampled steps."""
    rows = digest.step_sample
    later = np.flatnonzero(rows["index"] > 0)  # the first step warms up
    if not len(later):
        return
    bounds = np.linspace(0, len(later), min(len(later), _MOST_BARS) + 1).astype(int)  # of each bar's steps
    starts = bounds[:-1]
    sizes = np.diff(bounds)
    means = np.array([np.add.reduceat(rows.seconds(name)[later], starts) / sizes for name in STEP_BUCKETS])
    tops = means.cumsum(axis=0)  # (buckets, bars), so tops[-1] is the whole step
    ceiling = min(tops[-1].max(), _HEADROOM * np.percentile(tops[-1], 90)) or 1.0
    top, bottom = _CHART
    heights = bottom - np.minimum(tops / ceiling, 1) * (bottom - top)
    edges = _LEFT + bounds / len(later) * (_RIGHT - _LEFT)
    # Each bucket is one staircase polygon down to the axis. The tallest goes first, and the lower ones paint over it.
    for name, ys in reversed(list(zip(STEP_BUCKETS, heights, strict=True))):
        outline = np.column_stack([np.repeat(edges, 2)[1:-1], np.repeat(ys, 2)]).ravel().tolist()
        draw.polygon([_LEFT, bottom, *outline, _RIGHT, bottom], COLOURS[name])
    draw.text((_LEFT, top - 40), "The time of a step", _INK)
    for share in (0, 0.5, 1):
        y = bottom - share * (bottom - top)
        draw.text((_LEFT - 8, y), duration(share * ceiling) if share else "0", _INK, anchor="rm")
    steps = rows["step"][later]
    for share, anchor in ((0, "la"), (0.25, "ma"), (0.5, "ma"), (0.75, "ma"), (1, "ra")):
        label = f"{'' if share else 'step '}{steps[round(share * (len(steps) - 1))]:,.0f}"
        draw.text((_LEFT + share * (_RIGHT - _LEFT), bottom + 8), label, _INK, anchor=anchor)
