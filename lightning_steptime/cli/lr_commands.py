"""The commands `check-lr`, which checks a script's LR schedule before training, and `audit-lr`, for a logged one."""

import io
import json
import os
import re
import sys
from argparse import Namespace
from contextlib import redirect_stderr
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lightning_steptime.cli.files import write_whole
from lightning_steptime.errors import InputError
from lightning_steptime.findings import Finding
from lightning_steptime.formatting import lr_lines, wrap
from lightning_steptime.record.lr_curve import LRCurve, described
from lightning_steptime.report.render import figures
from lightning_steptime.scripts.running import Script

_UNDECIDED = 3  # an exit status
_INTENDED_CURVE_POINTS = 1000  # in the plot


class _Outcome(NamedTuple):
    """Holds the findings of an LR check, and how much it was able to check."""

    findings: list[Finding]
    checked_any: bool
    checked_all: bool


def check_lr(arguments: Namespace) -> int:
    script = Script(arguments.script, arguments.is_module, arguments.script_args)
    script.check_exists()
    if arguments.plot:
        figures.require_matplotlib()
    plot = arguments.plot and os.path.abspath(arguments.plot)  # the script may change the directory
    with redirect_stderr(io.StringIO()):  # what libraries say as they load is hidden like the script's own output
        from lightning_steptime.lightning.preflight.script import check_script
        from lightning_steptime.loop.plain_loop import RunLength
        from lightning_steptime.loop.preflight import LoopPreflight

    plain = LoopPreflight(script.name, RunLength(arguments.updates, arguments.epochs))  # for a loop without a Trainer
    result = check_script(script, plain, arguments.devices, arguments.num_nodes, arguments.dataset_length)
    if plot and not result.curves:
        print("lightning-steptime: no curve could be replayed, so none was drawn.", file=sys.stderr)
    elif plot:
        curves: dict[str, Any] = {name: np.array(points).T for name, points in result.curves.items()}
        expected: dict[str, Any] = {"expected": np.array(result.expected_curve).T} if result.expected_curve else {}
        _plot(plot, curves, expected)
    outcome = _Outcome(result.findings, checked_any=result.checked_any, checked_all=result.checked_all)
    if_fine = "No problem found: the schedule fits the run."
    if not result.curves:
        if_fine = "No problem found in the scheduler's settings. Its LRs follow a metric, which only the run can show."
    return _conclude(arguments, result.to_dict(), result.describe(), outcome, if_fine)


def audit_lr(arguments: Namespace) -> int:
    from lightning_steptime.schedule.audit.intended import Schedule
    from lightning_steptime.schedule.audit.logs import read_lrs
    from lightning_steptime.schedule.audit.rules import TOO_FEW_POINTS, audit, audit_shape, points_of

    for flag, value in (("--warmup-steps", arguments.warmup_steps), ("--min-lr", arguments.min_lr)):
        if value is not None and not arguments.schedule:
            raise InputError(f"{flag} describes the intended schedule, and needs --schedule.")
    series = read_lrs(arguments.path, arguments.tag)
    total_steps = arguments.total_steps or series.total_steps
    schedule = None
    if arguments.schedule:
        if missing := [flag for flag, value in (("--lr", arguments.lr), ("--total-steps", total_steps)) if not value]:
            raise InputError(f"--schedule also needs {' and '.join(missing)}.")
        schedule = Schedule(
            arguments.schedule, arguments.lr, total_steps or 0, arguments.warmup_steps, arguments.min_lr
        )
    points = points_of(series)
    curve = LRCurve.of(points.updates, points.lrs)
    head = [f"Read {series.name}: {points}."]
    intended: figures.Curves = {}
    if schedule:
        findings = audit(series, schedule, arguments.world_size)
        last_update = max(schedule.total_steps, points.updates[-1])
        updates = np.unique(np.rint(np.linspace(0, last_update, _INTENDED_CURVE_POINTS)))
        intended = {"intended": (updates, schedule(updates))}
    else:
        findings = audit_shape(series, curve, arguments.lr, total_steps)
        head += lr_lines(described({series.name: curve}))
    if series.counts_epochs:
        head = list(map(_in_epochs, head))
        findings = [replace(finding, message=_in_epochs(finding.message)) for finding in findings]
    if arguments.plot:
        _plot(arguments.plot, {series.name: (points.updates, points.lrs)}, intended)
    if_fine = (
        "It is the intended curve."
        if schedule
        else "Nothing is wrong with its shape. --schedule checks its length too."
    )
    gaps = [finding for finding in findings if finding.code == "lr-not-checked"]
    has_too_few_points = any(TOO_FEW_POINTS in gap.causes for gap in gaps)
    outcome = _Outcome(findings, checked_any=not has_too_few_points, checked_all=not gaps)
    return _conclude(arguments, {"learning_rates": {series.name: curve.summary()}}, head, outcome, if_fine)


def _in_epochs(text: str) -> str:
    """Reword a position in the log, such as "update 3", for a log that counts epochs."""
    return re.sub(r"\b(?:update|step)(s? \d)", r"epoch\1", text).replace("Update ", "Epoch ")


def _conclude(arguments: Namespace, data: dict[str, Any], head: list[str], outcome: _Outcome, if_fine: str) -> int:
    """Print the result of an LR check, and return its exit status.

    The JSON output begins with ``data``. The text begins with ``head``, and says ``if_fine`` if there is no finding.
    """
    findings = outcome.findings
    body = [str(finding) for finding in findings]
    if any(finding.serious for finding in findings):
        verdict, status = "fail", 1
    elif not outcome.checked_any:
        verdict, status = "undecided", _UNDECIDED
        body.append("Undecided: nothing could be checked.")
    elif not outcome.checked_all:
        verdict, status = "undecided", _UNDECIDED if arguments.strict else 0
        body.append("Undecided: only a part could be checked.")
    else:
        verdict, status = "pass", 0
    if arguments.json:
        print(json.dumps({**data, "findings": [vars(finding) for finding in findings], "verdict": verdict}))
    else:
        print("\n\n".join(["\n".join(map(wrap, head)), *(body or [wrap(if_fine)])]))
    return status


def _plot(path: str, live: figures.Curves, expected: figures.Curves) -> None:
    file_format = Path(path).suffix[1:].lower() or "png"
    figure = figures.learning_rates(live, expected)
    write_whole(path, [figures.rendered(figure, file_format)])
