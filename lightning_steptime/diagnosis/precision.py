"""Finds a number format that is slower than 32 bits on the run's device."""

from lightning_steptime.diagnosis.accounting import Result, Run
from lightning_steptime.diagnosis.advice import in_users_terms
from lightning_steptime.findings import Finding
from lightning_steptime.record.buckets import ARITHMETIC, COMPUTE_BUCKETS, LINE, under
from lightning_steptime.record.lines import NOT_TRACED

_DOUBLE_SLOWDOWN = 2.0  # a CPU's vector registers and its memory carry half as many doubles
_CLEARLY_SLOWER = 1.3  # two timings of a matrix product may differ by less through noise alone
_COMPUTE_BOUND = 0.5  # of the training; without a measured cost, a run with less compute gets no note


def slow_precision(run: Run) -> list[Result]:
    """Find 64-bit numbers, or 16-bit ones on a processor that has no instructions for them."""
    precision = run.settings.get("precision", "")
    is_double = precision.startswith("64")
    is_double_on_cpu = is_double and run.settings.get("device") == "cpu"
    slowdown = _DOUBLE_SLOWDOWN if is_double_on_cpu else run.facts.get("precision_slowdown")
    if is_double:
        message = f"The model computes in 64 bits ({precision}), which is numpy's default."
        fix = "Unless it needs that accuracy, convert the data and the model to float32"
        fix += in_users_terms(run.settings, lightning=', and use precision="32-true".', plain=".")
    else:
        message = f"The precision is {precision}, and this processor has no fast instructions for it."
        fix = in_users_terms(
            run.settings,
            lightning='Use precision="32-true" on this processor.',
            transformers="Leave bf16 and fp16 off on this processor.",
            plain="Compute in float32 on this processor, without autocast.",
        )
    evidence = {"causes": ["double_precision" if is_double else "emulated_precision"], "slowdown": slowdown}
    if slowdown is None or not under(LINE, run.digest.totals):
        compute = sum(map(run.seconds, COMPUTE_BUCKETS))
        is_slow = is_double or run.settings.get("emulates_half_precision")
        if not (is_slow and run.is_notable(compute) and compute >= _COMPUTE_BOUND * run.training):
            return []
        message += f" The model's compute takes {run.share(compute)}."
        return [Result(Finding("slow-op", "note", message, fix, evidence))]
    buckets = (*COMPUTE_BUCKETS, "optimizer") if is_double else COMPUTE_BUCKETS  # autocast leaves the weights alone
    saved = {bucket: _seconds_of_arithmetic(run, bucket) * (1 - 1 / slowdown) for bucket in buckets}
    seconds = sum(saved.values())
    if slowdown < _CLEARLY_SLOWER or not (severity := run.severity(seconds)):
        return []
    message += f" Its arithmetic takes {slowdown:.1f} times as long as in 32 bits, which costs {run.share(seconds)}."
    return [Result(Finding("slow-op", severity, message, fix, evidence, seconds), saved)]


def _seconds_of_arithmetic(run: Run, bucket: str) -> float:
    """Return the part of a bucket that a number format can change. Python and the calls into torch stay as they are."""
    lines = under(LINE, run.digest.totals)
    traced = sum(us for key, us in lines.items() if key.startswith(f"{bucket}\t") and key != NOT_TRACED.key(bucket))
    share = run.digest.totals.get(ARITHMETIC + bucket, 0) / traced if traced else 0
    return min(1.0, share) * run.unexplained[bucket]
