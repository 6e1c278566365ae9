"""Finds a number format that is slower than float32: float64, or a 16-bit format that the CPU only emulates.

Both are easy to miss. float64 is numpy's default, and mixed precision is meant to be faster.

``run.unclaimed_seconds`` is each phase's time in the whole run that no earlier rule has blamed on a cause.
A result's ``claims`` are subtracted from it for the later rules, so that no time is reported twice.
"""

from lightning_steptime.diagnosis.accounting import Result, Run
from lightning_steptime.diagnosis.advice import in_users_terms
from lightning_steptime.findings import Finding
from lightning_steptime.record.buckets import ARITHMETIC, COMPUTE_BUCKETS, LINE, under
from lightning_steptime.record.lines import NOT_TRACED, Line

_DOUBLE_SLOWDOWN = 2.0  # a CPU's vector registers and its memory carry half as many doubles
_CLEARLY_SLOWER = 1.3  # two timings of a matrix product may differ by less through noise alone
_COMPUTE_BOUND = 0.5  # without a measured cost, forward and backward must take this share of the training for a note


def slow_precision(run: Run) -> list[Result]:
    """Report a slow number format, with its cost if that can be estimated, and otherwise as a plain note.

    An estimate needs the format's slowdown, and traced steps that show how much of the time is arithmetic.
    """
    slowdown = _slowdown(run)
    has_traced_steps = bool(under(LINE, run.digest.totals))
    if slowdown is not None and has_traced_steps:
        return _finding_with_cost(run, slowdown)
    return _note_without_cost(run, slowdown)


def _is_double(run: Run) -> bool:
    return run.settings.get("precision", "").startswith("64")


def _slowdown(run: Run) -> float | None:
    """Return how many times as long arithmetic takes as in float32. That is known only on a CPU."""
    if _is_double(run) and run.settings.get("device") == "cpu":
        return _DOUBLE_SLOWDOWN
    return run.facts.get("precision_slowdown")  # for 16 bits, the run has timed a matrix product in both formats


def _finding_with_cost(run: Run, slowdown: float) -> list[Result]:
    """Report the seconds that float32 would save, if the format is clearly slower and they are worth mentioning."""
    # Under autocast the weights stay in float32, so only float64 slows the optimizer too.
    buckets = (*COMPUTE_BUCKETS, "optimizer") if _is_double(run) else COMPUTE_BUCKETS
    saved_share = 1 - 1 / slowdown
    saved = {bucket: _seconds_of_arithmetic(run, bucket) * saved_share for bucket in buckets}
    seconds = sum(saved.values())
    if slowdown < _CLEARLY_SLOWER or not (severity := run.severity(seconds)):
        return []
    message, fix, evidence = _describe(run, slowdown)
    message += f" Its arithmetic takes {slowdown:.1f} times as long as in 32 bits, which costs {run.share(seconds)}."
    return [Result(Finding("slow-op", severity, message, fix, evidence, seconds), claims=saved)]


def _note_without_cost(run: Run, slowdown: float | None) -> list[Result]:
    """Give a note if the format is known to be slow, and the run spends most of its time in forward and backward."""
    is_slow_format = _is_double(run) or run.settings.get("emulates_half_precision")
    compute = sum(map(run.seconds, COMPUTE_BUCKETS))
    is_compute_bound = run.is_notable(compute) and compute >= _COMPUTE_BOUND * run.training
    if not (is_slow_format and is_compute_bound):
        return []
    message, fix, evidence = _describe(run, slowdown)
    message += f" The model's compute takes {run.share(compute)}."
    return [Result(Finding("slow-op", "note", message, fix, evidence))]


def _describe(run: Run, slowdown: float | None) -> tuple[str, str, dict[str, object]]:
    """Return the finding's first sentence, its fix and its evidence."""
    precision = run.settings.get("precision", "")
    if _is_double(run):
        cause = "double_precision"
        message = f"The model computes in 64 bits ({precision}), which is numpy's default."
        fix = "Unless it needs that accuracy, convert the data and the model to float32"
        fix += in_users_terms(run.settings, lightning=', and use precision="32-true".', plain=".")
    else:
        cause = "emulated_precision"
        message = f"The precision is {precision}, and this processor has no fast instructions for it."
        fix = in_users_terms(
            run.settings,
            lightning='Use precision="32-true" on this processor.',
            transformers="Leave bf16 and fp16 off on this processor.",
            plain="Compute in float32 on this processor, without autocast.",
        )
    return message, fix, {"causes": [cause], "slowdown": slowdown}


def _seconds_of_arithmetic(run: Run, bucket: str) -> float:
    """Estimate the seconds of a bucket (a phase such as `forward`) that are tensor arithmetic, over the whole run.

    Only these depend on the number format: Python and the overhead of calling torch do not. A few steps were traced
    line by line, and the share of arithmetic in their traced time is taken to hold for all steps.
    """
    traced_us = 0.0
    for key, microseconds in under(LINE, run.digest.totals).items():
        lines_bucket, line = Line.parse(key)
        if lines_bucket == bucket and line != NOT_TRACED:  # NOT_TRACED is the rest of a step whose trace ended early
            traced_us += microseconds
    arithmetic_us = run.digest.totals.get(ARITHMETIC + bucket, 0)
    share = arithmetic_us / traced_us if traced_us else 0
    return min(1.0, share) * run.unclaimed_seconds[bucket]
