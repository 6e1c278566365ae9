"""Writes the opening of a summary, so that a user who reads no further still learns what matters most.

The headline says what ran, as in "200 steps in 8.00 s on 2 ranks". The verdict says what to do about it. Examples:

    Most time can be won in loading the data: about 6.00 s, 75% of the run, which could be up to 4.0 times as fast.
    1 problem found: input-bound.

    No problem found. The run is bound by the model's compute: 91% of its time, most of all in `encoder.attention`.

The verdict is made from the report's findings. A warning or an error is a "problem", and any other finding is a note.
"""

from typing import TYPE_CHECKING

from lightning_steptime.formatting import counted, duration, printable
from lightning_steptime.record.buckets import COMPUTE_BUCKETS
from lightning_steptime.record.endings import COMPLETE, RUNNING, UNKNOWN, describe_ending
from lightning_steptime.report.render.costliest import costliest_functions, costliest_lines, costliest_modules

if TYPE_CHECKING:
    from lightning_steptime.report.model import Report

_WHOLE_MODEL = 0.75  # code with this share of the compute is nearly the whole model, so naming it says little
# A line may do no more than call a function or submodule. So it is named only if it costs this many times as much.
_LINE_OVER_MODULE = 1.5
_COMPUTE = "the model's compute"  # `forward` and `backward` together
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
    """Return a sentence or two: the problems and the largest gain, or else what the run is bound by."""
    gain = _largest_gain(report)
    if serious := [finding for finding in report.findings if finding.serious]:
        codes = ", ".join(dict.fromkeys(finding.code for finding in serious))
        problems = f"{counted(len(serious), 'problem')} found: {codes}."
        # A wrong LR, a leak or a hang has no cost in seconds, and matters more than any.
        is_worse_than_slow = any(finding.seconds_lost is None for finding in serious)
        return " ".join(filter(None, (problems, gain) if is_worse_than_slow else (gain, problems)))
    if not report.steps or not report.wall_seconds:
        return "No step was timed."
    return _verdict_without_problems(report, gain)


def _verdict_without_problems(report: "Report", gain: str) -> str:
    """Return the verdict on a run whose findings, if any, are all notes. ``gain`` is from ``_largest_gain``."""
    # The traits leave out the notes on the LR schedule and on a jump of the wall clock, which are not about speed.
    note_codes = dict.fromkeys(
        each.code for each in report.findings if each.traits.is_timing and each.traits.in_verdict
    )
    see_notes = f"See the {'notes' if len(note_codes) > 1 else 'note'} on {', '.join(note_codes)}."
    if report.ending not in (None, COMPLETE, RUNNING):  # a run that crashed or was killed never gets "No problem found"
        # UNKNOWN means that the record cannot tell whether the run was killed or is still running.
        opening = "The record has no end." if report.ending == UNKNOWN else "The run did not finish."
        return f"{opening} {gain or see_notes}" if note_codes else f"{opening} Up to there it was {_bound_by(report)}."
    if note_codes:
        return f"{gain or f'The run is {_bound_by(report)}.'} {see_notes}"
    so_far = " so far" if report.ending == RUNNING else ""
    return f"No problem found{so_far}. The run is {_bound_by(report)}."


def _largest_gain(report: "Report") -> str:
    """Return the sentence on the finding that costs the most seconds, or an empty string if none has a cost."""
    finding = max(report.findings, key=lambda finding: finding.seconds_lost or 0, default=None)
    if finding is None or not finding.seconds_lost or not report.wall_seconds:
        return ""
    share = min(1.0, finding.seconds_lost / report.wall_seconds)
    # `finding.gain` is a phrase that says where, such as "in loading the data".
    sentence = f"Most time can be won {finding.gain}: about {duration(finding.seconds_lost)}, {share:.0%} of the run"
    if _LEAST_SHARE_FOR_SPEED_UP <= share <= _MOST_SHARE_FOR_SPEED_UP:
        sentence += f", which could be up to {1 / (1 - share):.1f} times as fast"
    return f"{sentence}."


def _bound_by(report: "Report") -> str:
    """Return a phrase that names what takes most of the run's time, such as "bound by `data`: 62% of its time"."""
    # A bucket is a phase, such as `data`. A pause for garbage collection or compiling is not the fault of the bucket
    # that it fell in, so pauses are a part of their own. This package's own time is taken out of `logging`.
    seconds = {bucket: total - report.paused_seconds.get(bucket, 0) for bucket, total in report.seconds.items()}
    seconds["logging"] = seconds.get("logging", 0) - report.own_seconds
    parts = {f"`{bucket}`": total for bucket, total in seconds.items() if bucket not in COMPUTE_BUCKETS}
    parts[_COMPUTE] = sum(seconds.get(bucket, 0) for bucket in COMPUTE_BUCKETS)
    parts["garbage collection or compiling"] = sum(report.paused_seconds.values())
    largest = max(parts, key=parts.__getitem__)
    text = f"bound by {largest}: {parts[largest] / report.wall_seconds:.0%} of its time"
    if largest != _COMPUTE:
        return text
    place = _costliest_place_in_model(report, parts[_COMPUTE])
    return f"{text}, most of all {place}" if place else text


def _costliest_place_in_model(report: "Report", compute_seconds: float) -> str | None:
    """Return words for the model's costliest function, submodule or line, such as "at model.py:42", if there is one.

    Each ``costliest_...`` call returns a few entries, each with its share of the whole run.
    """
    whole_model_share = _WHOLE_MODEL * compute_seconds / report.wall_seconds
    # A function's backward time is listed under "forward" too, so these are all the functions of the compute.
    candidates = [  # each is (share of the run, words)
        (share, f"in {row['function']}")
        for share, row in costliest_functions(report)
        if row["bucket"] == "forward" and share < whole_model_share
    ]
    for share, path in costliest_modules(report)[:1]:
        # A submodule that is nearly the whole model would outrank every function, so it counts only if there is none.
        if share < whole_model_share or not candidates:
            candidates.append((share, f"in `{path}`"))
    for share, bucket, line in costliest_lines(report):
        # A line's bucket may also be "forward and backward". An "and_after" line's time includes all the later lines
        # of its function, so that line may itself be cheap.
        if bucket.startswith(COMPUTE_BUCKETS) and not line.get("and_after"):
            candidates.append((share / _LINE_OVER_MODULE, f"at {line['location']}"))
    return max(candidates)[1] if candidates else None
