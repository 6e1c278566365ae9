"""Finds time spent waiting for other ranks. The rank that waits least is the one that the others wait for.

A bucket is a phase such as `data` or `forward`. The `comm` bucket is the time in communication, waiting included.
The digest keeps a row of times for each of the slowest steps, and for a sample of the gaps between steps.

``run.unclaimed_seconds`` is each phase's time in the whole run that no earlier rule has blamed on a cause.
A result's ``claims`` are subtracted from it for the later rules, so that no time is reported twice.
"""

import numpy as np

from lightning_steptime.diagnosis.accounting import Result, Run
from lightning_steptime.diagnosis.advice import accumulation
from lightning_steptime.diagnosis.line_times import with_lines
from lightning_steptime.diagnosis.merge import where
from lightning_steptime.findings import Finding
from lightning_steptime.formatting import duration, name_rank
from lightning_steptime.record.buckets import BUCKETS
from lightning_steptime.record.digest import Floats

_OWN_WORK = [bucket for bucket in BUCKETS if bucket not in ("comm", "setup")]
# If rank 0 is slow in one of these buckets, the later rule for that bucket gives a better finding than "straggler".
_NAMED_ON_RANK_ZERO = ("callbacks", "logging", "checkpoint")
_FIXES = {
    "data": "Compare that rank's storage, its share of the data and its free cores with the others'.",
    "loader_start": "Compare that rank's storage, its share of the data and its free cores with the others'.",
    "callbacks": "Look for a callback or hook that does more on that rank than on the others.",
}
_FIX = "Check that its batches are no larger than the others', and that its device is not throttled or shared."
_ONE_WAIT_SHARE = 0.75  # of all waiting; one wait with that much is an incident, and not the cost of the exchange
# The ranks' work counts as unequal if the batches vary, and this rank clearly waits longer after a small one.
_STEPS_TO_CORRELATE = 20
_VARYING_SIZE = 0.1
_CLEAR_CORRELATION = -0.45
# The other ranks are represented by a quartile, so that a second slow rank does not hide the first.
_WAIT_PERCENTILE = 75
_WORK_PERCENTILE = 25


def straggler(run: Run) -> list[Result]:
    """Find the rank that the others wait for, and the bucket in which it is slow.

    Only rank 0 has the other ranks' totals, so ``run`` is rank 0's. Its claims matter only if it is the slow rank too.
    """
    numbers, per_step = _per_step(run)
    if len(numbers) < 2:
        return []
    slow = int(np.argmin(per_step["comm"]))
    wait = float(np.percentile(np.delete(per_step["comm"], slow), _WAIT_PERCENTILE) - per_step["comm"][slow])
    seconds = wait * run.steps
    if not run.is_costly(seconds):
        return []
    work = np.array([per_step[bucket] for bucket in _OWN_WORK])
    of_the_others = np.percentile(np.delete(work, slow, axis=1), _WORK_PERCENTILE, axis=1)
    excess = dict(zip(_OWN_WORK, (work[:, slow] - of_the_others).tolist(), strict=True))
    bucket = max(excess, key=excess.__getitem__)
    rank = numbers[slow]
    if rank == 0:
        claimed = run.recurring(bucket) - run.unclaimed_seconds[bucket]
        later_rule_warns = bucket in _NAMED_ON_RANK_ZERO and run.is_costly(run.unclaimed_seconds[bucket])
        if claimed > seconds / 2 or later_rule_warns:
            return []  # another rule names the cause
    own = float(per_step[bucket][slow])
    totals = next(each for each in run.ranks if each.rank == rank)
    name = name_rank(rank, totals.host)
    finding = Finding(
        "straggler",
        "warning",
        f"{name[0].upper()}{name[1:]} spends {duration(own)} a step in `{bucket}`, against "
        f"{duration(own - excess[bucket])} on other ranks. They wait {duration(wait)} a step for it, "
        f"{run.share(seconds)}.",
        _FIXES.get(bucket, _FIX),
        {"rank": rank, "bucket": bucket, **where(totals)},
        seconds,
    )
    return [Result(finding, claims={bucket: excess[bucket] * run.steps} if rank == 0 else {})]


def comm_bound(run: Run) -> list[Result]:
    """Find the cost of communication itself, which is the `comm` time of the rank that waits least."""
    numbers, per_step = _per_step(run)
    if len(numbers) < 2 or len(numbers) < run.facts["world_size"]:
        return []  # a rank that we have not heard from may be the one that all wait for
    seconds = min(float(per_step["comm"].min()) * run.steps, run.unclaimed_seconds["comm"])
    if not run.is_costly(seconds):
        return []
    if single := _single_wait(run, seconds):
        return [Result(with_lines(single, run.lines.longest_waits("comm"), "the long waits"))]
    message = f"Every rank waits on communication for at least {run.per_step(seconds)} a step, {run.share(seconds)}."
    fix = (
        f"Do more work for each exchange, with larger batches or {accumulation(run.settings)} above "
        f"{run.settings.get('accumulate_grad_batches', 1)}."
    )
    if run.settings.get("device") != "cpu":  # on a CPU, compressing costs what it saves
        fix += " Or compress the gradients with a DDP comm hook, or check the interconnect."
    causes = []
    logs = sum(seconds for line, seconds in run.lines.of("comm").items() if line.call.endswith((".log", ".log_dict")))
    if logs > run.lines.seconds("comm") / 2:
        causes = ["sync_dist"]
        message += " Most of that is self.log(sync_dist=True), and not the gradients."
        fix = "Pass sync_dist=True only with on_step=False, on_epoch=True: it then syncs once an epoch."
    elif _waits_after_small_batches(run):
        causes = ["unequal_work"]
        message += " The ranks get unequal work: this rank waits longest when its own batch is small."
        fix = (
            "Give the ranks batches of like size in each step: group samples by length, or fill each to a token budget."
        )
    evidence = {"seconds_per_step": seconds / run.steps, "causes": causes}
    finding = Finding("comm-bound", "warning", message, fix, evidence, seconds)
    return [Result(with_lines(finding, run.lines.costliest("comm")))]


def _single_wait(run: Run, seconds: float) -> Finding | None:
    """Return a stall, if one wait accounts for most of these seconds."""
    slowest = run.digest.slowest
    is_after_first_step = slowest["index"] > 0
    waits = np.where(is_after_first_step, slowest.seconds("comm"), 0)
    # A step that failed in its wait never ended, and so is among the rows between steps.
    waits_in_gaps = run.digest.gap_sample.seconds("comm")[1:]  # the first gap is set-up
    longest = max(float(waits.max()), float(waits_in_gaps.max(initial=0)))
    if longest < _ONE_WAIT_SHARE * seconds:
        return None
    step = int(slowest["step"][waits.argmax()]) if longest == waits.max() else run.digest.last_step + 1
    return Finding(
        "stall",
        "warning",
        f"At step {step:,} this rank waited once for the others, for {duration(longest)}: {run.share(longest)}.",
        "Look at what the other ranks did at that step: one may have been stuck, or have left out a collective call.",
        {"bucket": "comm", "steps": [step], "causes": []},
        longest,
    )


def _waits_after_small_batches(run: Run) -> bool:
    sizes = run.sample.elements
    waits = run.sample.seconds["comm"]
    varies = len(sizes) >= _STEPS_TO_CORRELATE and sizes.std() > _VARYING_SIZE * sizes.mean() and waits.std() > 0
    return bool(varies and np.corrcoef(sizes, waits)[0, 1] < _CLEAR_CORRELATION)


def _per_step(run: Run) -> tuple[list[int], dict[str, Floats]]:
    """Return the ranks that measured `comm`, and each bucket's seconds a step on them after the first step."""
    ranks = [rank for rank in run.ranks if "comm" in rank.seconds and rank.steps > 1]
    later_steps = np.array([rank.steps - 1 for rank in ranks])
    per_step = {}
    for bucket in BUCKETS:
        later = [rank.seconds.get(bucket, 0) - rank.warm_up.get(bucket, 0) for rank in ranks]
        per_step[bucket] = np.array(later) / later_steps
    return [rank.rank for rank in ranks], per_step
