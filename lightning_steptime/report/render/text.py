"""Formats a report as the summary for a terminal, within 80 columns. A bucket is a phase, such as `data`."""

from typing import TYPE_CHECKING

from lightning_steptime.base.urls import public_url
from lightning_steptime.formatting import duration, lr_lines, name_function, name_line, printable, wrap
from lightning_steptime.record.buckets import BETWEEN_BUCKETS, COMPUTE_BUCKETS, STEP_BUCKETS
from lightning_steptime.record.endings import COMPLETE
from lightning_steptime.report.render.costliest import (
    SHOWN_SHARE,
    costliest_functions,
    costliest_lines,
    costliest_modules,
)
from lightning_steptime.report.render.description import footer
from lightning_steptime.report.render.verdict import headline, verdict

if TYPE_CHECKING:
    from lightning_steptime.report.model import Report

_NAME_WIDTH = 24
_SHOWN_METRICS = 5
_PATH_WIDTH = 45
_SHORT_STAGE_S = 2.0


def closing_text(report: "Report", folder: str | None, is_stored: bool) -> str:
    """Return what is printed when a stage ends: the summary, or one line for a short stage with nothing to report.

    ``folder`` is where the record (the run's stored measurements) belongs, and ``is_stored`` whether any got there.
    """
    if folder:
        record = f"The record {'is in' if is_stored else 'could not be written to'} {printable(public_url(folder))}"
    elif "framework" in report.settings:  # only a run without Lightning's Trainer has that setting
        record = "No record was kept, since dirpath is None."
    else:
        record = "No record was kept: give the Trainer a logger, or StepTimeCallback a dirpath."
    is_quiet = report.ending == COMPLETE and not (report.findings or report.notes or report.sections)
    if is_quiet and report.wall_seconds < _SHORT_STAGE_S:
        lrs = "\n".join(map(printable, lr_lines(report.lr_curves)))
        return f"\nlightning-steptime: {headline(report)}. No problem found. {f'{lrs} {record}'.lstrip()}\n"
    return f"\n{summary(report)}\n{record}\n"


def summary(report: "Report") -> str:
    """Return the verdict, the findings, the table, the costliest code, and what the run was."""
    blocks = [f"lightning-steptime: {headline(report)}\n{wrap(verdict(report))}", *map(str, report.findings)]
    if report.wall_seconds:
        blocks.append("\n".join(_table(report)))
    if modules := costliest_modules(report):
        blocks.append("\n".join(_module_table(report, modules)))
    functions = [f"{share:.0%} {row['bucket']}: {name_function(row)}" for share, row in costliest_functions(report)]
    lines = [f"{share:.0%} {bucket}: {name_line(line)}" for share, bucket, line in costliest_lines(report)]
    for title, rows in (
        ("The costliest functions, with all that they call and their backward", functions),
        ("Your costliest lines, as shares of the run", lines),
    ):
        if rows:
            blocks.append("\n".join([title, *(wrap(row, "  ") for row in rows)]))
    return "\n\n".join(filter(None, [*blocks, "\n".join(map(wrap, footer(report)))]))


def _module_table(report: "Report", modules: list[tuple[float, str]]) -> list[str]:
    rows = [["Your costliest submodules", "share", *COMPUTE_BUCKETS]]
    for share, path in modules:
        name = printable(path)
        name = name if len(name) <= _PATH_WIDTH else "..." + name[-(_PATH_WIDTH - 3) :]
        seconds = report.modules[path]
        rows.append(
            [
                f"  {name}",
                f"{share:.1%}",
                *(duration(seconds[each]) if each in seconds else "" for each in COMPUTE_BUCKETS),
            ]
        )
    return [(name.ljust(_PATH_WIDTH + 2) + "".join(cell.rjust(11) for cell in cells)).rstrip() for name, *cells in rows]


def _table(report: "Report") -> list[str]:
    """Return the main table: the buckets in and between steps, then the user's sections, optimizers and metrics."""

    def line(name: str, *cells: str) -> str:
        name = printable(name)
        name = name if len(name) <= _NAME_WIDTH else name[: _NAME_WIDTH - 3] + "..."
        return (name.ljust(_NAME_WIDTH) + "".join(cell.rjust(11) for cell in cells)).rstrip()

    def cells(seconds: float, bucket: str = "") -> list[str]:
        spread = [duration(ms[bucket] / 1e3) if bucket in ms else "" for ms in (report.median_ms, report.p95_ms)]
        host = [duration(report.host_seconds[bucket])] if bucket in report.host_seconds else []
        return [duration(seconds), f"{seconds / report.wall_seconds:.1%}", *spread, *host]

    header = ["total", "share", "median", "p95"]
    if report.host_seconds:
        header.append("on host")
    lines = [line("", *header)]
    for title, buckets in (("step", STEP_BUCKETS), ("between steps", BETWEEN_BUCKETS)):
        if measured := {name: report.seconds[name] for name in buckets if name in report.seconds}:
            lines.append(line(title, *cells(sum(measured.values()), title)))
        for name, seconds in measured.items():
            lines.append(line(f"  {name}", *cells(seconds, name)))
            lines += [line(f"    {part}", *cells(each)) for part, each in parts_of(report, name).items()]
    if report.sections:
        lines.append("sections (within the above)")
        lines += [line(f"  {name}", *cells(seconds)) for name, seconds in report.sections.items()]
    if report.optimizers:
        lines.append("optimizers, each with its forward and backward")
        lines += [line(f"  {name}", *cells(seconds)) for name, seconds in report.optimizers.items()]
    if report.metrics:
        costliest = sorted(report.metrics.items(), key=lambda item: -item[1])
        lines.append("metrics (within the above)")
        lines += [line(f"  {_cut_at_start(name)}", *cells(seconds)) for name, seconds in costliest[:_SHOWN_METRICS]]
        if rest := costliest[_SHOWN_METRICS:]:
            lines.append(line(f"  {len(rest)} more", *cells(sum(seconds for _, seconds in rest))))
    return lines


def parts_of(report: "Report", bucket: str) -> dict[str, float]:
    """Return the indented rows that a table shows under a bucket: seconds by name, all within the bucket's own."""
    if bucket == "validation":
        return report.validation
    parts = {}
    if bucket == "logging" and report.own_seconds:
        parts["lightning-steptime"] = report.own_seconds
    paused = report.paused_seconds.get(bucket, 0)
    if paused > SHOWN_SHARE * report.wall_seconds:
        parts["gc or compiling"] = paused
    return parts


def _cut_at_start(name: str) -> str:
    """Shorten a metric's name from its start, since the metrics of a collection differ at the end."""
    width = _NAME_WIDTH - 2  # after the indent
    return name if len(name) <= width else "..." + name[-(width - 3) :]
