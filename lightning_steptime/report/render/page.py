"""The report as one self-contained HTML page."""

import base64
import math
import warnings
from typing import Any

from lightning_steptime.formatting import lr_lines
from lightning_steptime.record.buckets import LR, LR_EXPECTED
from lightning_steptime.report.job import PARTS, Job
from lightning_steptime.report.model import Report
from lightning_steptime.report.render import description, figures, job_text, text
from lightning_steptime.report.render.colours import COLOURS
from lightning_steptime.report.render.costliest import lines_by_share
from lightning_steptime.report.render.templates import render
from lightning_steptime.report.render.verdict import headline, verdict
from lightning_steptime.report.series import Series
from lightning_steptime.report.submodules import by_share

_LEAST_LINE_SHARE = 0.01  # of the run


def render_page(report: Report, series: Series, job: Job | None = None) -> str:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # a glyph of a user's name that matplotlib's font lacks
        charts = {name: _data_url(figure) for name, figure in _charts(report, series).items()}
    return render(
        "page.html",
        report=report,
        headline=headline(report),
        verdict=verdict(report),
        parts_of=text.parts_of,
        description=[
            *description.describe_run(report),
            *description.throughput(report),
            *description.device_use(report),
            *description.thread_use(report),
            *description.tune_hint(report),
        ],
        lines=[each for each in lines_by_share(report) if each[0] >= _LEAST_LINE_SHARE],
        first_chart=_first_chart(report, charts),
        lr_lines=lr_lines(report.lr_curves),
        memory_use=description.memory_use(report),
        modules=by_share(report.modules),
        job=job,
        job_parts=PARTS,
        job_text=job_text,
        clock=description.CLOCKS.get(report.clock, report.clock),
        colours=COLOURS,
        charts=charts,
    )


def _first_chart(report: Report, charts: dict[str, str]) -> str:
    """Return the name of the chart that shows what the verdict begins with."""
    serious = [finding for finding in report.findings if finding.serious]
    # As in the verdict, a problem with no cost in seconds, such as a wrong LR or a leak, comes first.
    finding = max(serious, key=lambda each: each.seconds_lost or math.inf, default=None)
    name = "steps"
    if finding and finding.code.startswith("lr-"):
        name = "lr"
    elif finding and finding.code in ("memory-leak", "out-of-memory"):
        name = "memory"
    elif finding and finding.compares_ranks:
        name = "ranks"
    return name if name in charts else "steps"


def _charts(report: Report, series: Series) -> dict[str, Any]:
    charts: dict[str, Any] = {}
    if series.count:
        charts |= {"steps": figures.over_the_steps(series, report), "distribution": figures.distribution(series)}
    if live := _curves(series, LR):
        charts["lr"] = figures.learning_rates(live, _curves(series, LR_EXPECTED))
    if report.memory and len(series.memory) > 1:
        charts["memory"] = figures.memory(series, report)
    if len(report.ranks) > 1:
        charts["ranks"] = figures.rank_heat_map(report)
    return charts


def _curves(series: Series, prefix: str) -> figures.Curves:
    return {name: (series.steps["step"], lrs) for name, lrs in series.steps.items() if name.startswith(prefix)}


def _data_url(figure: Any) -> str:
    return "data:image/svg+xml;base64," + base64.b64encode(figures.rendered(figure, "svg")).decode()
