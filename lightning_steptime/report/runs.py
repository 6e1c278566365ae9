"""Loads every run under a folder, and finds what sets them apart and the causes that cost most over all of them.

A record is the files that a timed run has written, and a finding is one diagnosed problem.
"""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from lightning_steptime.errors import InputError
from lightning_steptime.findings import Finding
from lightning_steptime.formatting import moment
from lightning_steptime.record.endings import UNREADABLE_RUN
from lightning_steptime.record.reader import Record
from lightning_steptime.record.search import find_records
from lightning_steptime.report.loading import read_report, reading
from lightning_steptime.report.model import FORMAT, Report

_SPEED_SETTINGS = (
    *("device", "precision", "batch_size", "accumulate_grad_batches", "num_workers", "persistent_workers"),
    *("pins_memory", "threads", "fused_optimizer", "strategy", "module", "torch"),
)


@dataclass(frozen=True)
class Cause:
    """One finding's code, summed over the runs that have it."""

    code: str
    runs: int
    seconds_lost: float | None
    rank_seconds_lost: float | None
    """Each run's seconds count once for each of its ranks, as they do in a cluster's bill."""
    is_serious: bool
    record: str | None
    """The run that it cost most. ``fix`` is the advice for that run."""
    fix: str


def load_reports(path: str | os.PathLike[str], stage: str | None = None) -> list[Report]:
    """Return the report of every run under a folder, the oldest first. It needs no torch or Lightning.

    A record that cannot be read gives a report whose ``ending`` is ``"unreadable"``, with the reason in ``notes``.

    Args:
        path: A folder, which is searched to any depth.
        stage: ``"fit"``, ``"validate"``, ``"test"`` or ``"predict"``. ``None`` is all of them.

    Raises:
        InputError: If there is no record at all.
    """
    return sorted(map(_report_or_reason, find_records(path, stage)), key=lambda report: report.started or 0)


def _report_or_reason(record: Record) -> Report:
    try:
        report = read_report(record)
        with reading(record):  # a stored value of the wrong type fails here, and not in the table of all runs
            moment(report.started or 0)
        return report
    except InputError as error:
        return Report(stage=record.stage, ending=UNREADABLE_RUN, notes=[str(error)], record=record.location)


def seconds_lost(report: Report) -> float:
    """Return what a run's findings cost together. They can be added, since no second is charged to two findings."""
    return min(report.wall_seconds, sum(finding.seconds_lost or 0 for finding in report.findings))


def costliest_finding(report: Report) -> Finding | None:
    """Return the serious finding that lost the most time, or the costliest note if none is serious."""
    return max(report.findings, key=_weight, default=None)


def differing_hparams(reports: Sequence[Report]) -> list[str]:
    """Return the names whose values differ among the runs that stored any."""
    stored = [report.hparams for report in reports if report.hparams]
    names = dict.fromkeys(name for hparams in stored for name in hparams)
    return [name for name in names if any(hparams.get(name) != stored[0].get(name) for hparams in stored)]


def differing_settings(reports: Sequence[Report]) -> list[str]:
    """Return the settings that bear on speed, and that differ among the runs that have them."""
    values = {name: {str(each.settings[name]) for each in reports if name in each.settings} for name in _SPEED_SETTINGS}
    return [name for name in _SPEED_SETTINGS if len(values[name]) > 1]


def causes_of(reports: Sequence[Report]) -> list[Cause]:
    """Return the causes, the costliest first, and then those without a cost in seconds by their number of runs."""
    found: dict[str, list[tuple[Report, Finding]]] = {}
    for report in reports:
        for finding in report.findings:
            found.setdefault(finding.code, []).append((report, finding))
    causes = [_cause(code, each) for code, each in found.items()]
    return sorted(causes, key=lambda cause: (-(cause.seconds_lost or 0), not cause.is_serious, -cause.runs))


def runs_dict(reports: Sequence[Report]) -> dict[str, Any]:
    """Return what ``runs --json`` prints."""
    runs = []
    for report in reports:
        costliest = costliest_finding(report)
        extra = {"seconds_lost": seconds_lost(report), "costliest_finding": costliest and costliest.code}
        runs.append({"record": report.record, **extra, **report.to_dict()})
    causes = [vars(cause) for cause in causes_of(reports)]
    differing = {"differing_hparams": differing_hparams(reports), "differing_settings": differing_settings(reports)}
    return {"format": FORMAT, "runs": runs, **differing, "causes": causes}


def _cause(code: str, found: list[tuple[Report, Finding]]) -> Cause:
    costs = [(each.seconds_lost, report.world_size) for report, each in found if each.seconds_lost is not None]
    worst_run, worst = max(found, key=lambda pair: _weight(pair[1]))
    return Cause(
        code=code,
        runs=len({id(report) for report, _ in found}),
        seconds_lost=sum(seconds for seconds, _ in costs) if costs else None,
        rank_seconds_lost=sum(seconds * ranks for seconds, ranks in costs) if costs else None,
        is_serious=worst.serious,
        record=worst_run.record,
        fix=worst.fix,
    )


def _weight(finding: Finding) -> tuple[bool, float]:
    return finding.serious, finding.seconds_lost or 0
