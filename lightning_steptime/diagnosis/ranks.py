"""Time spent waiting for other ranks. The rank that waits least is the one that the others wait for."""

from collections.abc import Iterator

import numpy as np

from lightning_steptime.diagnosis.run import Run
from lightning_steptime.findings import Finding
from lightning_steptime.formatting import duration
from lightning_steptime.record.buckets import BUCKETS
from lightning_steptime.record.digest import Floats

_OWN_WORK = [bucket for bucket in BUCKETS if bucket not in ("comm", "setup")]
_NAMED_ON_RANK_ZERO = ("callbacks", "logging", "checkpoint")
_FIXES = {
    "data": "Compare that rank's storage, its share of the data and its free cores with the others'.",
    "loader_start": "Compare that rank's storage, its share of the data and its free cores with the others'.",
    "callbacks": "Look for a callback or hook that does more on that rank than on the others.",
}
_FIX = "Check that its batches are no larger than the others', and that its device is not throttled or shared."


def straggler(run: Run) -> Iterator[Finding]:
    numbers, per_step = _per_step(run)
    if len(numbers) < 2:
        return
    slow = int(np.argmin(per_step["comm"]))
    others = {bucket: np.delete(values, slow) for bucket, values in per_step.items()}
    wait = float(np.percentile(others["comm"], 75) - per_step["comm"][slow])
    excess = {bucket: float(per_step[bucket][slow] - np.percentile(others[bucket], 25)) for bucket in _OWN_WORK}
    bucket, rank, seconds = max(excess, key=excess.__getitem__), numbers[slow], wait * run.steps
    if not run.is_costly(seconds):
        return
    if rank == 0:
        explained = run.recurring(bucket) - run.unexplained[bucket]
        if explained > seconds / 2 or (bucket in _NAMED_ON_RANK_ZERO and run.is_costly(run.unexplained[bucket])):
            return  # another rule names the cause
        run.explain(bucket, excess[bucket] * run.steps)
    own = float(per_step[bucket][slow])
    yield Finding(
        "straggler",
        "warning",
        f"Rank {rank} spends {duration(own)} a step in `{bucket}`, against {duration(own - excess[bucket])} on other "
        f"ranks. They wait {duration(wait)} a step for it, {run.share(seconds)}.",
        _FIXES.get(bucket, _FIX),
        {"rank": rank, "bucket": bucket},
        seconds,
    )


def comm_bound(run: Run) -> Iterator[Finding]:
    numbers, per_step = _per_step(run)
    if len(numbers) < 2 or len(numbers) < run.facts["world_size"]:
        return  # a rank that we have not heard from may be the one that all wait for
    seconds = min(float(per_step["comm"].min()) * run.steps, run.unexplained["comm"])
    if run.is_costly(seconds):
        accumulation = run.settings.get("accumulate_grad_batches", 1)
        yield Finding(
            "comm-bound",
            "warning",
            f"Every rank waits on communication for at least {run.per_step(seconds)} a step, {run.share(seconds)}.",
            f"Do more work for each exchange, with larger batches or accumulate_grad_batches above {accumulation}; "
            "compress the gradients with a DDP comm hook; or check the interconnect. Batches of uneven cost look "
            "the same, since ranks then take turns to wait.",
            {"seconds_per_step": seconds / run.steps},
            seconds,
        )


def _per_step(run: Run) -> tuple[list[int], dict[str, Floats]]:
    """The ranks that measured `comm`, and their seconds a step after the first."""
    ranks = [rank for rank in run.ranks if "comm" in rank.seconds and rank.steps > 1]
    return [rank.rank for rank in ranks], {
        bucket: np.array(
            [(rank.seconds.get(bucket, 0) - rank.warm_up.get(bucket, 0)) / (rank.steps - 1) for rank in ranks]
        )
        for bucket in BUCKETS
    }
