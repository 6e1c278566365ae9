"""Formats the `runs` command's output: a table of many runs, and the causes that cost most over all of them.

A run's record is its stored measurements, and ``report.record`` is a path such as "steptime/fit0-<id>-rank0.jsonl.gz".
"""

import posixpath
import shutil
from collections import Counter
from collections.abc import Sequence

from lightning_steptime.formatting import byte_size, counted, duration, moment, printable, wrap
from lightning_steptime.record.decoder import DAMAGED
from lightning_steptime.record.endings import COMPLETE, RUNNING, UNKNOWN, UNREADABLE_RUN
from lightning_steptime.record.files import FOLDER
from lightning_steptime.record.reader import UNREADABLE
from lightning_steptime.report.model import Report
from lightning_steptime.report.runs import (
    causes_of,
    costliest_finding,
    differing_hparams,
    differing_settings,
    seconds_lost,
)

_SHOWN_HPARAMS = 12
_SHOWN_CAUSES = 5
_VALUE_WIDTH = 32
_NARROWEST = 60  # columns; in a narrower terminal the lines wrap
_NUMBERS = ("ranks", "steps", "step", "samples/s", "host memory", "GPU memory", "lost")


def runs_text(reports: Sequence[Report]) -> str:
    """Return a row for each run, and then the causes."""
    names = _names([report.record or "" for report in reports])
    hparams = differing_hparams(reports)
    wall = sum(report.wall_seconds for report in reports)
    lost = sum(map(seconds_lost, reports))
    head = f"lightning-steptime: {counted(len(reports), 'run')} took {duration(wall)}"
    if lost:
        head += f", of which about {duration(lost)} were lost"
    width = max(_NARROWEST, shutil.get_terminal_size().columns)
    run_names = ["run", *(_cut(names[report.record or ""], width // 3) for report in reports)]
    columns = [*_result_columns(reports), *_difference_columns(reports, hparams[:_SHOWN_HPARAMS])]
    table = _tables(run_names, columns, width)
    for report in reports:
        if report.ending == UNREADABLE_RUN:
            table.append(
                wrap(report.notes[0].replace(report.record or "", f"The record of {names[report.record or '']}"))
            )
    if rest := hparams[_SHOWN_HPARAMS:]:
        table.append(f"{counted(len(rest), 'more hyperparameter')} with differences: see --json.")
    return "\n\n".join([head, "\n".join(table), "\n".join(_causes(reports, names))])


def _names(records: Sequence[str]) -> dict[str, str]:
    """Return a short name for each record's path, such as "version_3" or "version_3 fit1".

    It is the folder below the one that all records share, and also the run unless that is a fit alone in its folder.
    """
    folders = [posixpath.dirname(record).removesuffix(f"/{FOLDER}") for record in records]
    root = posixpath.commonpath(folders)
    files = [posixpath.basename(record) for record in records]
    runs_in = Counter(folders)
    runs_with_number = Counter((folder, file.partition("-")[0]) for folder, file in zip(folders, files, strict=True))
    names = {}
    for record, folder, file in zip(records, folders, files, strict=True):
        place = folder.removeprefix(root).strip("/") or posixpath.basename(folder)
        run = file.partition("-")[0]  # the stage and its number, such as "fit0"
        if runs_with_number[folder, run] > 1:  # records that were gathered in one folder need their id too
            run = file.partition("-rank")[0]
        names[record] = printable(f"{place} {run}" if runs_in[folder] > 1 or not run.startswith("fit") else place)
    return names


def _result_columns(reports: Sequence[Report]) -> list[list[str]]:
    """Return each column with its title first. One in which no run has a value is left out."""
    rows = list(map(_cells, reports))
    return [[title, *(row[title] for row in rows)] for title in rows[0] if any(row[title] for row in rows)]


def _difference_columns(reports: Sequence[Report], hparams: list[str]) -> list[list[str]]:
    columns = [[name, *(report.settings.get(name, "") for report in reports)] for name in differing_settings(reports)]
    columns += [[name, *(report.hparams.get(name, "") for report in reports)] for name in hparams]
    # Drop duplicate columns, since a setting may be a hyperparameter too.
    shown = dict.fromkeys(tuple(map(_value, column)) for column in columns)
    return list(map(list, shown))


def _tables(names: list[str], columns: list[list[str]], width: int) -> list[str]:
    """Return the lines. Columns that do not fit go on in another table below, which has the runs' names again."""
    first = _aligned(names)
    tables = [first]
    for column in map(_aligned, columns):
        has_columns = tables[-1] is not first
        title_line = tables[-1][0]
        if has_columns and len(title_line) + 2 + len(column[0]) > width:
            tables.append(first)
        tables[-1] = [f"{line}  {cell}" for line, cell in zip(tables[-1], column, strict=True)]
    return [line.rstrip() for table in tables for line in ("", *table)][1:]  # a blank line between tables


def _aligned(column: list[str]) -> list[str]:
    align = str.rjust if column[0] in _NUMBERS else str.ljust
    return [align(cell, max(map(len, column))) for cell in column]


def _cells(report: Report) -> dict[str, str]:
    rate = report.samples_per_s.get("whole_run")
    lost = seconds_lost(report)
    is_read = report.ending != UNREADABLE_RUN
    decimals = 1 if rate and rate < 100 else 0
    return {
        "ending": _ending(report),
        "ranks": f"{report.world_size:,}" if report.world_size > 1 else "",
        "steps": f"{report.steps:,}" if is_read else "",
        "step": duration(report.median_ms["step"] / 1e3) if "step" in report.median_ms else "",
        "samples/s": f"{rate:,.{decimals}f}" if rate else "",
        "lost": duration(lost) if lost else "",
        "finding": _finding(report),
        "host memory": _peak(report, "host"),
        "GPU memory": _peak(report, "device"),
        "started (UTC)": moment(report.started).rpartition(":")[0] if report.started else "",  # to the minute
    }


def _ending(report: Report) -> str:
    ending = "no end" if report.ending == UNKNOWN else printable(str(report.ending))
    is_damaged = any(note.endswith((f"{DAMAGED}.", f"{UNREADABLE}.")) for note in report.notes)
    return f"{ending}, damaged" if is_damaged and report.ending != UNREADABLE_RUN else ending


def _peak(report: Report, place: str) -> str:
    peaks = [rank["memory"][place]["peak_bytes"] for rank in report.ranks if place in rank.get("memory", ())]
    return byte_size(max(peaks)) if peaks else ""


def _finding(report: Report) -> str:
    if not (costliest := costliest_finding(report)):
        return ""
    others = {finding.code for finding in report.findings if finding.serious} - {costliest.code}
    text = printable(str(costliest.code)) + ("" if costliest.serious else " (note)")
    return f"{text} +{len(others)}" if others else text


def _value(value: object) -> str:
    if isinstance(value, list):
        value = ",".join(map(str, value))
    return _cut(f"{value:.4g}" if isinstance(value, float) else printable(str(value)), _VALUE_WIDTH)


def _cut(text: str, width: int) -> str:
    """Shorten a text from its start, since paths and names mostly differ at their end."""
    return text if len(text) <= width else "..." + text[-(width - 3) :]


def _causes(reports: Sequence[Report], names: dict[str, str]) -> list[str]:
    """Return the costliest causes, and every serious one that has no cost in seconds, such as a leak or a wrong LR."""
    causes = causes_of(reports)
    shown = [cause for cause in causes if cause.seconds_lost][:_SHOWN_CAUSES]
    shown += [cause for cause in causes if cause.is_serious and not cause.seconds_lost]
    if not shown:
        unfinished = sum(report.ending not in (COMPLETE, RUNNING) for report in reports)
        return [
            f"{counted(unfinished, 'run')} did not finish or cannot be read." if unfinished else "No problem found."
        ]
    lines = ["What to fix first"]
    for cause in shown:
        cost = f" about {duration(cause.seconds_lost)}" if cause.seconds_lost else ""
        text = f"{cause.code}{'' if cause.is_serious else ' (note)'}:{cost} in {counted(cause.runs, 'run')}"
        if cause.rank_seconds_lost and cause.rank_seconds_lost != cause.seconds_lost:
            text += f", or {duration(cause.rank_seconds_lost)} over all their ranks"
        lines.append(wrap(text, "  "))
        if cause.fix:
            lines.append(wrap(f"Fix for {names[cause.record or '']}: {cause.fix}", "    "))
    return lines
