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
    """Return (share of the run, path) for the costliest submodules."""
    times = totals_of(report.modules)
    paths = leading(times, sum(report.seconds.get(name, 0) for name in COMPUTE_BUCKETS))
    shares = [(times[path] / report.wall_seconds, path) for path in paths]
    return [(share, path) for share, path in shares if share >= SHOWN_SHARE]


def costliest_functions(report: "Report") -> list[tuple[float, dict[str, Any]]]:
    """Return (share of the run, entry of ``report.functions``), without those that only repeat a submodule's time."""
    modules = totals_of(report.modules).values()

    def is_a_submodule(row: dict[str, Any]) -> bool:
        """Tell whether it is the `forward` of one of torch's layers, or takes about as long as some submodule."""
        if not modules or not row["function"].endswith("forward"):
            return False
        is_torchs = row["location"].replace("\\", "/").startswith(_TORCHS_LAYERS) and "loss" not in row["location"]
        return is_torchs or any(abs(seconds - row["seconds"]) <= _SAME_TIME * seconds for seconds in modules)

    shares = [(row["seconds"] / report.wall_seconds, row) for row in report.functions if not is_a_submodule(row)]
    return [(share, row) for share, row in shares if share >= SHOWN_SHARE][:_MOST_SHOWN]


def lines_by_share(report: "Report") -> list[tuple[float, str, dict[str, Any]]]:
    """Return (share of the run, bucket, line) for all lines, the costliest first.

    A line that is in both `forward` and `backward` is one entry, with the bucket "forward and backward".
    """
    # Outside the model's compute, lines are timed on the host, so their shares are of the host's seconds.
    seconds = report.seconds | {name: each for name, each in report.host_seconds.items() if name not in COMPUTE_BUCKETS}
    found: dict[tuple[str, str], tuple[float, str, dict[str, Any]]] = {}
    for bucket, lines in report.lines.items():
        for line in lines:
            share = line["share"] * seconds.get(bucket, 0) / report.wall_seconds
            key = ("forward" if bucket in COMPUTE_BUCKETS else bucket, line["location"])
            if key in found:
                earlier_share, _, earlier_line = found[key]
                found[key] = (earlier_share + share, "forward and backward", earlier_line)
            else:
                found[key] = (share, bucket, line)
    return sorted(found.values(), key=lambda each: -each[0])


def costliest_lines(report: "Report") -> list[tuple[float, str, dict[str, Any]]]:
    """Return the top of ``lines_by_share``, without lines that only call the model or that a finding already shows."""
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
