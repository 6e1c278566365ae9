"""Finds time in which the process, or its loader's workers, were ready to run and had no CPU core.

Such a run is slow through no fault of its code. Linux counts these waits, and the run has sampled the counts.
The cost has two parts: the training thread's own wait for a core, and its wait for data from workers that had no core.

For example, in a run of 100 s the training thread had no core for 15 s, and waited 30 s for data. The workers had no
core for a quarter of the time in which they wanted one, so up to 25 s of those 30 s are put down to that.
The cost is 40 s.

This rule runs early and "claims" that time. Claims are subtracted from ``run.unclaimed_seconds``, which has the time
of each bucket (a phase such as ``data``). So the later rule for slow loading judges only the other 5 s.
"""

from lightning_steptime.diagnosis.accounting import Result, Run
from lightning_steptime.diagnosis.loaders import CHEAPER_SAMPLES
from lightning_steptime.diagnosis.threads import busy_thread
from lightning_steptime.findings import Finding
from lightning_steptime.formatting import counted, duration
from lightning_steptime.record.buckets import BUCKETS
from lightning_steptime.record.core_waits import core_wait_share, waited_in
from lightning_steptime.record.schema import CoreUse

# Any shared machine takes a little time away. Less than this is not reported.
_LEAST_SHARE = 0.1
_LEAST_SECONDS = 0.5
_LEAST_SHARE_IN_WORKERS = 0.2
_ALL_CORES = 0.85  # a run that uses this much of its cores competes with its own threads and workers
_WAITING_FOR_WORKERS = ("data", "loader_start")


def cpu_contention(run: Run) -> list[Result]:
    """Report a lack of cores. The fix depends on who takes them: another process, or the run's workers or threads."""
    share = core_wait_share(run.facts)  # of the training thread's time; None if the waits were not measured
    use = run.facts.get("core_use")  # seconds: the process `ran`, its `workers_ran`, and its `workers_waited`
    cores = run.settings.get("cores_per_rank", 1)
    if share is None or not use:
        return []
    # Two causes have findings of their own: more torch threads than cores, and a Python thread that keeps a core busy.
    if run.settings.get("threads", 0) > cores or busy_thread(run):
        return []

    measured_s = run.facts["core_waits"][-1]["seconds"]  # the time that the samples cover
    fills_own_cores = use["ran"] + use["workers_ran"] >= _ALL_CORES * cores * measured_s
    has_workers = any(run.settings.get("num_workers", ()))  # one count for each loader
    workers_share = use["workers_waited"] / max(1e-9, use["workers_waited"] + use["workers_ran"])
    lost_in_workers_s = 0.0
    # If the run fills its cores, the workers wait behind the run's own work, and no other process has taken that time.
    if has_workers and not fills_own_cores and workers_share >= _LEAST_SHARE_IN_WORKERS:
        lost_in_workers_s = _data_wait_from_starved_workers(run, use, workers_share * measured_s)
    thread_waited_s = waited_in(run.facts)
    lost_s = min(thread_waited_s + lost_in_workers_s, run.training)  # `training` is the run's length without set-up
    if lost_s < max(_LEAST_SECONDS, _LEAST_SHARE * run.training):
        return []

    message = f"The process was ready to run and had no core for {duration(thread_waited_s)}, {share:.0%} of its time."
    if lost_in_workers_s:
        message += f" Its loader's workers had none for {workers_share:.0%} of theirs."
    cost: float | None = lost_s
    if not fills_own_cores:  # the run waited although it did not use all of its cores
        message += " Another process takes the cores, or the container's CPU quota is used up."
        fix = "Find the other process with top, and stop it or give this job cores of its own. Or raise the quota."
    elif use["workers_ran"] >= thread_waited_s:  # the workers used enough CPU time to account for the whole wait
        message += f" Its loader's workers take {duration(use['workers_ran'])} on its {counted(cores, 'core')}."
        fix = f"{CHEAPER_SAMPLES} Or ask for more cores."
    else:
        message += f" Its own threads and workers fill its {counted(cores, 'core')}."
        fix = "Ask for more cores, or leave one to the training thread by using fewer threads or workers."
        cost = None  # the cores were busy with this run's own work, so no time is known to be lost
    evidence = {"share": share, "workers_share": workers_share if has_workers else None}
    severity = run.severity(cost or 0) or "note"  # a cost that is small or unknown has no severity of its own
    finding = Finding("cpu-contention", severity, message, fix, evidence, cost)
    return [Result(finding, claims=_claims(run, thread_waited_s, lost_in_workers_s, has_workers))]


def _data_wait_from_starved_workers(run: Run, use: CoreUse, starved_s: float) -> float:
    """Estimate how many seconds of the wait for data came from the workers' lack of cores.

    ``starved_s`` is how long a worker had no core, assuming that it wanted one throughout the run. That is too much for
    a worker that mostly sleeps or reads, so the workers' measured wait is a limit too.
    """
    waited_for_data_s = sum(run.unclaimed_seconds[name] for name in _WAITING_FOR_WORKERS)
    return min(waited_for_data_s, starved_s, use["workers_waited"])


def _claims(run: Run, thread_waited_s: float, lost_in_workers_s: float, has_workers: bool) -> dict[str, float]:
    """Return, by bucket, the seconds that later rules must not blame on the user's code.

    Linux does not say in which bucket the training thread waited. A thread waits for a core only when it has work to
    do, so its wait is spread over the buckets in which it works, in proportion to their time.
    """
    # The samples begin after set-up. In the other buckets here, the thread waits for other ranks or for the workers.
    left_out = ("setup", "comm", *(_WAITING_FOR_WORKERS if has_workers else ()))
    claims = run.spread_over(lost_in_workers_s, _WAITING_FOR_WORKERS)
    claims |= run.spread_over(thread_waited_s, [name for name in BUCKETS if name not in left_out])
    claims["comm"] = thread_waited_s  # other ranks on this machine lack cores too, and this rank waits as long for them
    return claims
