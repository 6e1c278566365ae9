"""Finds why the GPU is idle: the host keeps waiting for it, or cannot queue work fast enough.

Normally the host queues kernels ahead of the GPU. A sync, such as ``.item()``, makes the host wait until the queue is
empty, and the GPU then idles while the host prepares more work. The host "paces" the GPU whenever the GPU has finished
all that was queued. There are three rules, which run in this order:

1. ``host_sync`` finds syncs that the user can remove: a line of their code, batches in memory that is not pinned, or
   an allocator that keeps emptying its cache.
2. ``frameworks_sync`` finds syncs outside the user's code.
3. ``host_bound`` finds a host that paces the GPU for most of the time that is still unexplained.

No time may be reported twice. So each result ``claims`` the seconds that it explains, by bucket (a phase of the step,
such as `forward`). Later rules see only the rest, in ``run.unclaimed_seconds``.

Syncs can be seen only in the few steps that are traced line by line. These leave totals in microseconds, such as:

    "sync_wait/train.py:42 training_step": 60000           the host waited at that line
    "sync_idle/backward/train.py:42 training_step": 20000  after that wait, the host paced the GPU in `backward`
    "traced/backward": 25000                               all the time in `backward` in which the host paced the GPU
    "traced": 2                                            the number of traced steps

Scaled to a run of 1,000 steps, the host waits 30 s at that line, and the GPU then idles for 10 s.
"""

from collections import defaultdict

import numpy as np

from lightning_steptime.diagnosis.accounting import Result, Run
from lightning_steptime.diagnosis.advice import fusing_fix, in_users_terms, loader_option, optimizers_to_fuse
from lightning_steptime.diagnosis.line_times import Entries, with_lines
from lightning_steptime.findings import Finding, Severity
from lightning_steptime.formatting import counted, duration, line_entry, times
from lightning_steptime.record.buckets import (
    CAUGHT_UP,
    HOST,
    IDLE,
    MICROSECONDS,
    PAUSED,
    STEP_BUCKETS,
    SYNC_IDLE,
    SYNC_WAIT,
    TRACED,
    under,
)
from lightning_steptime.record.memory import samples_of

_LAUNCHING = ("transfer", "forward", "backward", "optimizer", "other")  # the buckets in which the host queues kernels
_HOST_BOUND_SHARE = 0.5  # of the time in those buckets; with less, the GPU is what sets the pace
_PAGEABLE_SHARE = 0.25  # of the run; a shorter wait for a copy is just the queue that was ahead of it
_CHURNING_SHARE = 0.25  # of the steps; emptying the cache now and then is harmless
_WORTH_FUSING = 0.15  # of the time that the host paces; with more in the optimizer, a fused one is advised
_LINES_IN_EVIDENCE = 5
_NO_LINE = ""  # stands for the line of a wait outside the user's code


def host_sync(run: Run) -> list[Result]:
    """Find syncs in the user's own code.

    The wait itself loses nothing, since the GPU is busy meanwhile. The loss is the idling that follows. Without the
    sync, the host would be ahead by the time that it now waits, and could cover at most that much of the idling. So the
    cost is the smaller of the wait and the idling.
    """
    if pageable := _pageable_batches(run):
        return [pageable]
    waits, idle = _syncs(run)
    waits.pop(_NO_LINE, None)  # those are left to `frameworks_sync`
    idle_by_bucket = _summed([idle[line] for line in waits])
    seconds = min(sum(waits.values()), sum(idle_by_bucket.values()))
    if not (severity := run.severity(seconds)):  # None for a cost that is too small to mention
        return []
    # The lines are ranked by their wait and their idling together.
    weights = {line: waits[line] + sum(idle[line].values()) for line in waits}
    total = sum(weights.values())
    lines = [line_entry(line, weights[line] / total) for line in sorted(waits, key=lambda line: -weights[line])]
    # If the allocator causes the syncs, its finding gets the severity and the cost, and this one is only a note.
    churn = _allocator_churn(run, lines, severity, seconds)
    others = f", and {counted(len(lines) - 1, 'more line')}," if len(lines) > 1 else ""
    finding = Finding(
        "host-sync",
        "note" if churn else severity,
        f"At {lines[0]['location']}{others} the host waits {run.per_step(sum(waits.values()))} a step for the GPU. The "
        f"GPU then has nothing queued, and idles for {run.per_step(seconds)} a step, {run.share(seconds)}.",
        "Keep the value on the GPU: log the tensor itself, and call .item(), print or .cpu() only every N steps. "
        "Copy to the GPU from pinned memory, with non_blocking=True.",
        {"lines": lines[:_LINES_IN_EVIDENCE], "wait_seconds": sum(waits.values())},
        None if churn else seconds,
    )
    result = Result(finding, claims=_scaled(idle_by_bucket, seconds))
    return [Result(churn), result] if churn else [result]


def _allocator_churn(run: Run, lines: Entries, severity: Severity, seconds: float) -> Finding | None:
    """Return a finding if the waits come from torch's allocator releasing its cache in many steps.

    Each release is a call of ``cudaFree``, which waits for the GPU. A retry is an allocation that failed, and that made
    torch empty its cache. Many releases without many retries are put down to the user's calls of ``empty_cache()``.
    """
    # The memory samples hold running counts. Those up to the first step are left out, as warm-up.
    samples = [sample for sample in samples_of(run.facts) if "releases" in sample and sample["steps"] > 1]
    if len(samples) < 2:
        return None
    steps, retries, releases = (samples[-1][key] - samples[0][key] for key in ("steps", "retries", "releases"))
    if releases < _CHURNING_SHARE * steps:
        return None
    cost = (
        f"Each time the host waits for the GPU, which then idles: {run.per_step(seconds)} a step, {run.share(seconds)}."
    )
    if retries >= _CHURNING_SHARE * steps:
        cause = "retries"
        message = f"The GPU is so full that torch emptied its cache {times(round(retries))} to fit a tensor. {cost}"
        fix = "Use smaller batches, or set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True."
    else:
        cause = "empty_cache"
        message = f"torch's cache of GPU memory is emptied again and again, at {lines[0]['location']}. {cost}"
        fix = "Remove the call of empty_cache(). It frees no tensor, and torch does it when it has to."
    return Finding(
        "allocator-churn", severity, message, fix, {"causes": [cause], "lines": lines[:_LINES_IN_EVIDENCE]}, seconds
    )


def frameworks_sync(run: Run) -> list[Result]:
    """Find the waits of the framework and the gradient scaler, for the idling that no other finding has claimed."""
    waits, idle = _syncs(run)
    idle_by_bucket = {bucket: min(seconds, run.unclaimed_seconds[bucket]) for bucket, seconds in idle[_NO_LINE].items()}
    seconds = min(waits.get(_NO_LINE, 0), sum(idle_by_bucket.values()))
    # A copy from pageable memory is also a wait outside the user's code, but `_pageable_batches` deals with that.
    if not run.is_notable(seconds) or _waits_for_copies(run):
        return []
    who = in_users_terms(run.settings, lightning="Lightning", transformers="The Trainer", plain="A library")
    reasons = in_users_terms(
        run.settings,
        lightning="for values in the progress bar, for the gradient scaler (not with bf16 or a fused optimizer), and "
        "from 2.5.2 on for each batch under DDP",
        transformers="for logging_nan_inf_filter, and for the gradient scaler (not with bf16 or a fused optimizer)",
        plain="for the gradient scaler, though not with bf16 or a fused optimizer",
    )
    finding = Finding(
        "host-sync",
        "note",  # the user can do little about it
        f"{who} itself waits for the GPU in each step, which then idles for {run.per_step(seconds)}, "
        f"{run.share(seconds)}. No line of yours is the cause.",
        f"It does so {reasons}. Larger batches make it matter less.",
        {"lines": [], "wait_seconds": waits[_NO_LINE]},
        seconds,
    )
    return [Result(finding, claims=_scaled(idle_by_bucket, seconds))]


def _waits_for_copies(run: Run) -> float:
    """Return the seconds that the host waited for batches in pageable memory, or 0 unless that is much of the run.

    A copy from pageable (not pinned) memory holds up the host until the GPU has worked off its queue. By the GPU's
    clock, `transfer` is only the copy. By the host's clock, it is the copy and that wait.
    """
    wait = run.after_warm_up(HOST + "transfer") - run.after_warm_up("transfer")  # both without the first step
    # What was seen of the first batch outranks the loader's setting, since a loader leaves unknown types unpinned.
    is_pinned = run.facts.get("batch_is_pinned", run.settings.get("pins_memory", True))
    return 0.0 if is_pinned or wait < _PAGEABLE_SHARE * run.training else wait


def _pageable_batches(run: Run) -> Result | None:
    """Find idling that is caused by copying batches from pageable memory. The cost is reckoned as in ``host_sync``."""
    wait = _waits_for_copies(run)
    idle = {bucket: _paced_by_host(run, bucket) for bucket in _LAUNCHING}
    seconds = min(wait, sum(idle.values()))
    if not (severity := run.severity(seconds)):
        return None
    message = (
        f"The host waits {run.per_step(wait)} a step to copy the batch from pageable memory. The GPU then has "
        f"nothing queued, and idles for {run.per_step(seconds)} a step, {run.share(seconds)}."
    )
    fix = f"Pass {loader_option(run.settings, 'pin_memory')}=True to the DataLoader."
    if run.settings.get("pins_memory") and run.settings.get("num_workers"):
        fix = "pin_memory=True does not reach this type of batch. Give it a pin_memory() method, or use a dict."
    return Result(Finding("host-sync", severity, message, fix, {"lines": []}, seconds), claims=_scaled(idle, seconds))


def host_bound(run: Run) -> list[Result]:
    """Find a GPU that keeps up with the host, so that the host's speed sets the length of the step.

    The GPU does run short kernels in that time. Our CUDA events do not show for how long, so the finding has no cost.
    """
    paced = {bucket: _paced_by_host(run, bucket) for bucket in _LAUNCHING}
    seconds = sum(paced.values())
    if not run.is_costly(seconds):  # too little for a warning
        return []
    if seconds < _HOST_BOUND_SHARE * sum(run.unclaimed_seconds[name] for name in _LAUNCHING):
        return []
    fixes = ["Use larger batches, if memory allows: the host's time for a step stays the same."]
    if run.settings.get("launch_blocking"):
        fixes.insert(0, "Unset CUDA_LAUNCH_BLOCKING, which makes the host wait for every kernel.")
    if not run.seconds("compile"):  # the run has compiled nothing
        fixes.append('torch.compile(model, mode="reduce-overhead") queues far fewer kernels.')
    if paced["optimizer"] > _WORTH_FUSING * seconds and optimizers_to_fuse(run.settings):
        fixes.append(f"{fusing_fix(run.settings)}, whose step takes the host {run.per_step(paced['optimizer'])}.")
    bucket = max(paced, key=paced.__getitem__)
    finding = Finding(
        "host-bound",
        "warning",
        f"The GPU finishes its work as fast as the host can queue it, for {duration(seconds / run.steps)} a step, "
        f"{run.share(seconds)}, mostly in `{bucket}`. A faster GPU would not shorten that.",
        " ".join(fixes),
        {"bucket": bucket, "host_paced_seconds": seconds},
    )
    return [Result(with_lines(finding, run.lines.costliest(bucket), "the host's time there"), claims=paced)]


def _paced_by_host(run: Run, bucket: str) -> float:
    """Return a bucket's unclaimed seconds in which the GPU had run out of work, and went at the host's pace.

    There are two estimates, and both err on the high side, so the smaller counts. The one from all steps includes the
    host's waits in syncs, and the one from the traced steps includes the cost of tracing.
    """
    # Every step records the time that ended with the GPU's queue empty, as in "caught_up/forward". For a bucket whose
    # own code is taken to queue no kernels, the prefix is "idle/" instead. Among the buckets here, that is `other`.
    in_all_steps = run.after_warm_up((IDLE if bucket == "other" else CAUGHT_UP) + bucket)
    # `recurring` is what `unclaimed_seconds` began with. All that earlier rules claimed is taken to be paced time.
    claimed = max(0.0, run.recurring(bucket) - run.unclaimed_seconds[bucket])
    in_traced_steps = _for_the_run(run, run.digest.totals.get(TRACED + bucket, 0))
    in_gc_or_compiling = run.after_warm_up(PAUSED + bucket)  # such pauses have rules of their own
    paced = min(in_all_steps - in_gc_or_compiling, in_traced_steps)
    return max(0.0, paced - claimed)


def _syncs(run: Run) -> tuple[dict[str, float], dict[str, dict[str, float]]]:
    """Return (waits, idle), in seconds over the whole run.

    ``waits[line]`` is the host's wait at a source line, and ``idle[line][bucket]`` is the GPU's idling that followed.
    """
    totals = run.digest.totals
    waits = {line: _for_the_run(run, us) for line, us in under(SYNC_WAIT, totals).items()}
    idle: dict[str, dict[str, float]] = defaultdict(dict)
    # Tracing slows the host, and so lengthens the time in which the host paces the GPU. If tracing added 5 ms to 25 ms
    # of paced time, only 80% of each idle time counts.
    paced_us = sum(under(TRACED, totals).values())
    share_not_from_tracing = max(0.0, 1 - _cost_of_tracing(run) / paced_us) if waits and paced_us else 0.0
    for column, us in under(SYNC_IDLE, totals).items():
        bucket, _, line = column.partition("/")
        # Removing a sync would not shorten a wait for the loader's workers, which load during the sync anyway.
        # Time in `comm` is a wait for other ranks, and time between steps is not paid in every step.
        is_workers_pace = bucket == "data" and any(run.settings.get("num_workers", []))
        if bucket in STEP_BUCKETS and bucket != "comm" and not is_workers_pace:
            idle[line][bucket] = _for_the_run(run, us * share_not_from_tracing)
    return waits, idle


def _cost_of_tracing(run: Run) -> float:
    """Return the microseconds by which the traced steps together were longer than usual steps."""
    step_seconds = np.sum([run.digest.step_sample.seconds(name) for name in STEP_BUCKETS], axis=0)
    usual_step_s = float(np.median(step_seconds))
    totals = run.digest.totals
    traced_steps = totals.get("traced", 0)
    return max(0.0, totals.get("traced_length", 0) - traced_steps * usual_step_s * MICROSECONDS)


def _for_the_run(run: Run, microseconds: float) -> float:
    """Scale the traced steps' microseconds to seconds in the whole run."""
    traced_steps = run.digest.totals.get("traced", 0)
    return microseconds / MICROSECONDS * run.steps / traced_steps if traced_steps else 0.0


def _summed(parts: list[dict[str, float]]) -> dict[str, float]:
    """Add up several lines' seconds, bucket by bucket."""
    return {bucket: sum(part.get(bucket, 0) for part in parts) for bucket in STEP_BUCKETS}


def _scaled(idle_by_bucket: dict[str, float], seconds: float) -> dict[str, float]:
    """Divide a cost of ``seconds`` among the buckets, in proportion to their idling."""
    return {bucket: seconds * part / sum(idle_by_bucket.values()) for bucket, part in idle_by_bucket.items()}
