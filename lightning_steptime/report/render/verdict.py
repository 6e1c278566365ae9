"""Writes the opening of a summary: the headline, and a verdict on the run's problems and its largest gain."""

from typing import TYPE_CHECKING

from lightning_steptime.formatting import counted, duration, printable
from lightning_steptime.record.buckets import COMPUTE_BUCKETS
from lightning_steptime.record.endings import COMPLETE, RUNNING, UNKNOWN, describe_ending
from lightning_steptime.report.render.costliest import costliest_functions, costliest_lines, costliest_modules

if TYPE_CHECKING:
    from lightning_steptime.report.model import Report

_WHOLE_MODEL = 0.75  # code with this share of the compute is nearly the whole model, so naming it says little
_LINE_OVER_MODULE = 1.5  # a line must cost this many times a submodule to be named instead, as it may only call it
# Between these shares of the run, a gain is also given as a speed-up. Above, a small error would change that greatly.
_LEAST_SHARE_FOR_SPEED_UP = 0.15
_MOST_SHARE_FOR_SPEED_UP = 0.95


def headline(report: "Report") -> str:
    text = f"{counted(report.steps, 'step')} in {duration(report.wall_seconds)}"
    if report.stage != "fit":
        text = f"{report.stage}, {text}"
    if report.world_size > 1:
        text += f" on {report.world_size:,} ranks"
    if report.ending not in (None, COMPLETE):
        text += f"; it {describe_ending(printable(str(report.ending)))}"
    return text


def verdict(report: "Report") -> str:
    """Return a sentence or two: the serious problems and the largest gain, or else what the run is bound by.

    Findings that are not serious are called notes. Only a complete or running run can get "No problem found".
    """
    gain = _largest_gain(report)
    if serious := [finding for finding in report.findings if finding.serious]:
        codes = ", ".join(dict.fromkeys(finding.code for finding in serious))
        problems = f"{counted(len(serious), 'problem')} found: {codes}."
        # A wrong LR, a leak or a hang has no cost in seconds, and matters more than any.
        is_worse_than_slow = any(finding.seconds_lost is None for finding in serious)
        return " ".join(filter(None, (problems, gain) if is_worse_than_slow else (gain, problems)))
    if not report.steps or not report.wall_seconds:
        return "No step was timed."
    noted = dict.fromkeys(each.code for each in report.findings if each.traits.is_timing and each.traits.in_verdict)
    notes = f"See the {'notes' if len(noted) > 1 else 'note'} on {', '.join(noted)}."
    if report.ending not in (None, COMPLETE, RUNNING):
        opening = "The record has no end." if report.ending == UNKNOWN else "The run did not finish."
        return f"{opening} {gain or notes}" if noted else f"{opening} Up to there it was {_bound_by(report)}."
    if noted:
        return f"{gain or f'The run is {_bound_by(report)}.'} {notes}"
    so_far = " so far" if report.ending == RUNNING else ""
    return f"No problem found{so_far}. The run is {_bound_by(report)}."


def _largest_gain(report: "Report") -> str:
    finding = max(report.findings, key=lambda finding: finding.seconds_lost or 0, default=None)
    if finding is None or not finding.seconds_lost or not report.wall_seconds:
        return ""
    share = min(1.0, finding.seconds_lost / report.wall_seconds)
    sentence = f"Most time can be won {finding.gain}: about {duration(finding.seconds_lost)}, {share:.0%} of the run"
    if _LEAST_SHARE_FOR_SPEED_UP <= share <= _MOST_SHARE_FOR_SPEED_UP:
        sentence += f", which could be up to {1 / (1 - share):.1f} times as fast"
    return f"{sentence}."


def _bound_by(report: "Report") -> str:
    """Return a phrase, "bound by ...", that names what takes most of the run's time.

    Pauses and this package's own logging are not held against the buckets (phases such as `data`) that they fell in.
    If the model's compute is the largest part, the phrase also names its costliest function, submodule or line.
    """
    seconds = {name: each - report.paused_seconds.get(name, 0) for name, each in report.seconds.items()}
    seconds["logging"] = seconds.get("logging", 0) - report.own_seconds
    parts = {f"`{name}`": each for name, each in seconds.items() if name not in COMPUTE_BUCKETS}
    parts["the model's compute"] = sum(seconds.get(name, 0) for name in COMPUTE_BUCKETS)
    parts["garbage collection or compiling"] = sum(report.paused_seconds.values())
    largest = max(parts, key=parts.__getitem__)
    text = f"bound by {largest}: {parts[largest] / report.wall_seconds:.0%} of its time"
    if largest != "the model's compute":
        return text
    whole = _WHOLE_MODEL * parts[largest] / report.wall_seconds
    candidates = [  # each is (share of the run, words)
        (share, f"in {row['function']}")
        for share, row in costliest_functions(report)
        if row["bucket"] == "forward" and share < whole
    ]
    for share, path in costliest_modules(report)[:1]:
        if share < whole or not candidates:
            candidates.append((share, f"in `{path}`"))
    for share, bucket, line in costliest_lines(report):
        # An "and_after" line's time includes all the later lines of its function.
        if bucket.startswith(COMPUTE_BUCKETS) and not line.get("and_after"):
            candidates.append((share / _LINE_OVER_MODULE, f"at {line['location']}"))
    return f"{text}, most of all {max(candidates)[1]}" if candidates else text
