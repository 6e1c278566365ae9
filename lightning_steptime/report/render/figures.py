"""Draws the charts of the HTML page and the LR commands with matplotlib (the ``plot`` extra).

A bucket is a phase that time is charged to, such as `data` or `forward`.
"""

import io
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from lightning_steptime.errors import InputError
from lightning_steptime.formatting import printable
from lightning_steptime.record.buckets import BUCKETS
from lightning_steptime.record.digest import Floats
from lightning_steptime.report.model import Report
from lightning_steptime.report.render.colours import COLOURS
from lightning_steptime.report.series import Series

_LINES = ("#0077BB", "#EE7733", "#009988", "#AA3377")
_BINS = 400
_NEAR_THE_LIMIT = 0.4  # a memory limit is drawn once the peak has this share of it; else it would flatten the curve
_MAX_MARKED_EPOCHS = 40
_MAX_LABELLED_RANKS = 17

Curves = Mapping[str, tuple[Any, Any]]
"""Steps and values, by name."""


def over_the_steps(series: Series, report: Report) -> Any:
    """Draw the buckets stacked over the run's steps, with the epochs and the findings marked."""
    figure, axes = _figure(3.2)
    starts = _bin_starts(series.count)  # neighbouring steps are drawn as one bin, with their mean
    sizes = np.diff([*starts, series.count])
    edges = np.append(series.steps["step"][starts], series.steps["step"][-1] + 1)
    stacked = np.zeros(len(starts))
    for name, seconds in series.buckets().items():
        mean_ms = np.add.reduceat(seconds, starts) / sizes * 1e3
        top = stacked + mean_ms
        axes.stairs(top, edges, baseline=stacked, fill=True, color=COLOURS[name], linewidth=0)
        stacked = top
    lengths = series.lengths() * 1e3
    longest = np.maximum.reduceat(lengths, starts)
    if len(starts) < series.count:  # a mean would hide a single slow step
        axes.stairs(longest, edges, baseline=None, color="#222222", linewidth=0.6)
    # One slow step must show without flattening all the others: it is cut off, and labelled.
    highest_shown = min(longest.max(), 2.5 * np.percentile(stacked, 95))
    ceiling = highest_shown * 1.15 or 1  # with some room above
    if longest.max() > ceiling:
        cut = longest > ceiling
        middles = (edges[:-1] + edges[1:]) / 2
        axes.plot(middles[cut], np.full(cut.sum(), ceiling), "^", color="#222222", clip_on=False)
        axes.set_title(
            f"▲ longest: {lengths.max():,.0f} ms at step {series.steps['step'][lengths.argmax()]:,.0f}",
            loc="right",
            size=10,
        )
    new_epoch = np.flatnonzero(np.diff(series.steps.get("epoch", np.zeros(1)))) + 1
    stride = len(new_epoch) // _MAX_MARKED_EPOCHS + 1
    for index in new_epoch[::stride]:
        axes.axvline(series.steps["step"][index], color="#555555", linewidth=0.6, linestyle=":")
    _mark_findings(axes, report)
    axes.set(xlim=(edges[0], edges[-1]), ylim=(0, ceiling), xlabel="step", ylabel="ms a step")
    return figure


def _mark_findings(axes: Any, report: Report) -> None:
    """Draw a line at the first five steps that each finding names. Each finding's label has a height of its own."""
    for row, finding in enumerate(report.findings):
        at = finding.steps
        for step in at[:5]:
            axes.axvline(step, color="#CC3311", linewidth=1, linestyle="--")
        if at:
            box = {"facecolor": "white", "edgecolor": "#CC3311", "pad": 2}
            axes.text(
                at[0],
                0.92 - 0.12 * row,
                finding.code,
                transform=axes.get_xaxis_transform(),
                ha="center",
                va="top",
                bbox=box,
            )


def distribution(series: Series) -> Any:
    """Draw a histogram of the steps' lengths."""
    figure, axes = _figure(2.4)
    lengths = np.maximum(series.lengths() * 1e3, 1e-3)
    is_wide = lengths.max() > 20 * lengths.min()
    spaced = np.geomspace if is_wide else np.linspace
    edges = spaced(lengths.min() * 0.98, lengths.max() * 1.02, 61)
    axes.hist(lengths, edges, color="#0077BB", log=True)
    axes.set(xlabel="ms a step", ylabel="steps", xscale="log" if is_wide else "linear", ylim=(0.5, None))
    return figure


def learning_rates(live: Curves, expected: Curves) -> Any:
    """Draw the LR curves that were used, and the expected ones dashed."""
    figure, axes = _figure(2.8)
    for index, (name, (steps, lrs)) in enumerate(live.items()):
        few = len(steps) < 30
        axes.plot(
            *_thinned(steps, lrs),
            "o" if few else "-",
            color=_LINES[index % len(_LINES)],
            linewidth=2.5,
            label=_label(name),
        )
    for name, (steps, lrs) in expected.items():
        axes.plot(*_thinned(steps, lrs), color="#222222", linewidth=1, linestyle="--", label=_label(name))
    axes.set(xlabel="step", ylabel="learning rate")
    axes.set_ylim(bottom=min(0, axes.get_ylim()[0]))
    for text in axes.legend(fontsize=9).get_texts():
        text.set_parse_math(False)
    return figure


def memory(series: Series, report: Report) -> Any:
    """Draw the memory in use between steps, and a dashed line for each limit that the use comes near."""
    figure, axes = _figure(2.8)
    for place, name, colour in zip(("host", "workers", "device"), ("process", "workers", "GPU"), _LINES, strict=False):
        if known := [sample for sample in series.memory if place in sample]:
            axes.plot(
                [each["steps"] for each in known], [each[place] / 1e9 for each in known], color=colour, label=name
            )
        use = report.memory.get(place, {})
        if (limit := use.get("limit_bytes")) and use["peak_bytes"] >= _NEAR_THE_LIMIT * limit:
            axes.axhline(limit / 1e9, color=colour, linestyle="--", linewidth=1, label=f"limit of the {place}")
    axes.set(xlabel="steps of this run", ylabel="GB", ylim=(0, None))
    axes.legend(fontsize=9)
    return figure


def rank_heat_map(report: Report) -> Any:
    """Draw each rank's seconds in each bucket."""
    buckets = [name for name in BUCKETS if name != "setup" and any(name in rank["seconds"] for rank in report.ranks)]
    seconds = np.array([[rank["seconds"].get(name, np.nan) for name in buckets] for rank in report.ranks])
    figure, axes = _figure(min(6, 1.5 + 0.3 * len(seconds)))
    image = axes.imshow(seconds, aspect="auto", cmap="cividis", interpolation="none", vmin=0)
    figure.colorbar(image, label="seconds")
    rows = range(0, len(seconds), len(seconds) // _MAX_LABELLED_RANKS + 1)
    axes.set_xticks(range(len(buckets)), buckets, rotation=45, ha="right")
    axes.set_yticks(rows, [f"rank {report.ranks[row]['rank']}" for row in rows])
    return figure


def rendered(figure: Any, file_format: str) -> bytes:
    """Return a figure as the bytes of a file."""
    if file_format not in figure.canvas.get_supported_filetypes():
        raise InputError(f"A chart cannot be saved as {file_format!r}. Use .png, .svg or .pdf.")
    buffer = io.BytesIO()
    figure.savefig(buffer, format=file_format, dpi=150)
    return buffer.getvalue()


def require_matplotlib() -> None:
    try:
        import matplotlib  # noqa: F401
    except ImportError as error:
        raise InputError("Charts need matplotlib, the `plot` extra. Install it with: pip install matplotlib") from error


def _figure(height: float) -> tuple[Any, Any]:
    require_matplotlib()
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, height), layout="constrained")
    axes = figure.subplots()
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


def _bin_starts(count: int) -> Any:
    return np.arange(0, count, math.ceil(count / _BINS))


def _thinned(steps: Sequence[float], values: Sequence[float]) -> tuple[Floats, Floats]:
    """Return at most 1,500 evenly spread points of a curve, without its missing values."""
    known = np.flatnonzero(~np.isnan(values))
    chosen = known[np.unique(np.linspace(0, len(known) - 1, min(len(known), 1500)).astype(int))]
    return np.asarray(steps)[chosen], np.asarray(values)[chosen]


def _label(name: str) -> str:
    return printable(name).lstrip("_")[:50]  # a leading underscore hides a legend entry
