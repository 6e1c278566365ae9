"""Picks the few submodules, functions and lines that a summary shows, each paired with its share of the run.

A bucket is the phase that the time was spent in, such as `data` or `forward`.
"""

from typing import TYPE_CHECKING, Any

from lightning_steptime.record.buckets import COMPUTE_BUCKETS
from lightning_steptime.report.submodules import leading, totals_of

if TYPE_CHECKING:
    from lightning_steptime.report.model import Report

SHOWN_SHARE = 0.05
_MOST_SHOWN = 4
_SAME_TIME = 0.15  # two estimates of one thing, such as a submodule and its `forward`, differ by less than this share
_TORCHS_LAYERS = "torch/nn/modules/"


def costliest_modules(report: "Report") -> list[tuple[float, str]]:
    times = totals_of(report.modules)
    paths = leading(times, sum(report.seconds.get(name, 0) for name in COMPUTE_BUCKETS))
    shares = [(times[path] / report.wall_seconds, path) for path in paths]
    return [(share, path) for share, path in shares if share >= SHOWN_SHARE]


def costliest_functions(report: "Report") -> list[tuple[float, dict[str, Any]]]:
    """Return the costliest functions, without the layers, which the submodules show better."""
    modules = totals_of(report.modules).values()

    def is_a_submodule(row: dict[str, Any]) -> bool:
        if not modules or not row["function"].endswith("forward"):
            return False
        is_torchs = row["location"].replace("\\", "/").startswith(_TORCHS_LAYERS) and "loss" not in row["location"]
        return is_torchs or any(abs(seconds - row["seconds"]) <= _SAME_TIME * seconds for seconds in modules)

    shares = [(row["seconds"] / report.wall_seconds, row) for row in report.functions if not is_a_submodule(row)]
    return [(share, row) for share, row in shares if share >= SHOWN_SHARE][:_MOST_SHOWN]


def lines_by_share(report: "Report") -> list[tuple[float, str, dict[str, Any]]]:
    """Return all lines, each with its bucket. A line's backward counts with its forward."""
    seconds = report.seconds | {name: each for name, each in report.host_seconds.items() if name not in COMPUTE_BUCKETS}
    found: dict[tuple[str, str], tuple[float, str, dict[str, Any]]] = {}
    for bucket, lines in report.lines.items():
        for line in lines:
            share = line["share"] * seconds.get(bucket, 0) / report.wall_seconds
            key = ("forward" if bucket in COMPUTE_BUCKETS else bucket, line["location"])
            if key in found:
                found[key] = (found[key][0] + share, "forward and backward", found[key][2])
            else:
                found[key] = (share, bucket, line)
    return sorted(found.values(), key=lambda each: -each[0])


def costliest_lines(report: "Report") -> list[tuple[float, str, dict[str, Any]]]:
    """Return the costliest lines, without one that only calls the model or that a finding has a figure for."""
    left_out = {
        line["location"]
        for line in report.lines.get("forward", ())
        if line.get("call", "").endswith("Module.__call__") and _calls_whole_model(report, line["share"])
    }
    for finding in report.findings:
        if finding.code in ("slow-line", "slow-op"):
            left_out.update(line["location"] for line in finding.lines)
    lines = [each for each in lines_by_share(report) if each[0] >= SHOWN_SHARE and each[2]["location"] not in left_out]
    return lines[:_MOST_SHOWN]


def _calls_whole_model(report: "Report", share: float) -> bool:
    """Tell whether a line has clearly more of `forward` than any of the submodules that are shown."""
    largest = max((report.modules[path]["forward"] for _, path in costliest_modules(report)), default=None)
    return largest is not None and share * report.seconds["forward"] > (1 + _SAME_TIME) * largest
