"""Finds time in which the process, or its loader's workers, were ready to run and had no CPU core.

Such a run is slow through no fault of its code. Linux reports these waits, and the run has sampled them.

``run.unclaimed_seconds`` is each phase's time in the whole run that no earlier rule has blamed on a cause.
A result's ``claims`` are subtracted from it for the later rules, so that no time is reported twice.
"""

from lightning_steptime.diagnosis.accounting import Result, Run
from lightning_steptime.diagnosis.loaders import CHEAPER_SAMPLES
from lightning_steptime.diagnosis.threads import busy_thread
from lightning_steptime.findings import Finding
from lightning_steptime.formatting import counted, duration
from lightning_steptime.record.buckets import BUCKETS
from lightning_steptime.record.core_waits import core_wait_share, waited_in

# Any shared machine takes a little time away. Less than this is not reported.
_LEAST_SHARE = 0.1
_LEAST_SECONDS = 0.5
_LEAST_SHARE_IN_WORKERS = 0.2
_ALL_CORES = 0.85  # a run that uses this much of its cores competes with its own threads and workers
_WAITING_FOR_WORKERS = ("data", "loader_start")


def cpu_contention(run: Run) -> list[Result]:
    """Find a lack of cores. This rule comes early, so that no other blames the code for that time.

    The cost is the training thread's wait for a core, plus the wait for data that starved workers caused. The fix
    depends on who takes the cores: another process, the run's own loader workers, or its own threads.
    """
    share = core_wait_share(run.facts)
    cores = run.settings.get("cores_per_rank", 1)
    if share is None or not (use := run.facts.get("core_use")) or run.settings.get("threads", 0) > cores:
        return []  # too many threads have a finding of their own
    if busy_thread(run):  # that thread takes the core, and has its own finding
        return []
    measured_s = run.facts["core_waits"][-1]["seconds"]
    fills_own_cores = use["ran"] + use["workers_ran"] >= _ALL_CORES * cores * measured_s
    has_workers = any(run.settings.get("num_workers", ()))
    workers_share = use["workers_waited"] / max(1e-9, use["workers_waited"] + use["workers_ran"])
    lost_in_workers = 0.0
    if has_workers and not fills_own_cores and workers_share >= _LEAST_SHARE_IN_WORKERS:
        waited_for_data = sum(run.unclaimed_seconds[name] for name in _WAITING_FOR_WORKERS)
        # A worker that mostly sleeps or reads can have a high share of a short time, so its seconds limit the cost too.
        lost_in_workers = min(waited_for_data, workers_share * measured_s, use["workers_waited"])
    waited = waited_in(run.facts)
    seconds = min(waited + lost_in_workers, run.training)
    if seconds < max(_LEAST_SECONDS, _LEAST_SHARE * run.training):
        return []

    message = f"The process was ready to run and had no core for {duration(waited)}, {share:.0%} of its time."
    if lost_in_workers:
        message += f" Its loader's workers had none for {workers_share:.0%} of theirs."
    cost: float | None = seconds
    if not fills_own_cores:
        message += " Another process takes the cores, or the container's CPU quota is used up."
        fix = "Find the other process with top, and stop it or give this job cores of its own. Or raise the quota."
    elif use["workers_ran"] >= waited:
        message += f" Its loader's workers take {duration(use['workers_ran'])} on its {counted(cores, 'core')}."
        fix = f"{CHEAPER_SAMPLES} Or ask for more cores."
    else:
        message += f" Its own threads and workers fill its {counted(cores, 'core')}."
        fix = "Ask for more cores, or leave one to the training thread by using fewer threads or workers."
        cost = None  # the cores were busy with this run's own work, so no time is known to be lost
    evidence = {"share": share, "workers_share": workers_share if has_workers else None}
    finding = Finding("cpu-contention", run.severity(cost or 0) or "note", message, fix, evidence, cost)

    not_working = ("setup", "comm", *(_WAITING_FOR_WORKERS if has_workers else ()))
    claims = run.spread_over(lost_in_workers, _WAITING_FOR_WORKERS)
    claims |= run.spread_over(waited, [name for name in BUCKETS if name not in not_working])
    claims["comm"] = waited  # other ranks on this machine lack cores too, and this rank waits as long for them
    return [Result(finding, claims=claims)]
