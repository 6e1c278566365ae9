"""Finds another Python thread that keeps the training thread from running, by holding the GIL.

The fact `thread_use` has the CPU seconds of the `training` thread and of the `others`, over `seconds` of the run.

A result's ``claims`` are the seconds of each phase that it accounts for, which later rules then do not report again.
"""

from lightning_steptime.diagnosis.accounting import Result, Run
from lightning_steptime.findings import Finding
from lightning_steptime.formatting import duration, line_entry, name_line
from lightning_steptime.record.buckets import BUCKETS, MICROSECONDS, idle_by_bucket

_BUSY_SHARE = 0.2  # of a core; a thread that logs or uploads takes far less
_WAITS = ("comm", "checkpoint", "data", "loader_start")  # training may stand still in these for a disk or a process


def busy_thread(run: Run) -> list[Result]:
    """Find a busy thread. It costs at most its own CPU time, and at most the time that training stood still."""
    use = run.facts.get("thread_use")
    if not use or not use["others"] or not use["seconds"]:
        return []
    name = max(use["others"], key=use["others"].__getitem__)
    share = min(1.0, use["others"][name] / use["seconds"])
    share_not_running = 1 - use["training"] / use["seconds"]
    stood_still = share_not_running * run.training - sum(map(run.seconds, _WAITS))
    seconds = min(share * run.training, stood_still)
    if run.facts.get("clock") == "events":  # the host's time costs only while the GPU has nothing to do
        seconds = min(seconds, sum(idle_by_bucket(run.digest.totals).values()) / MICROSECONDS)
    if share < _BUSY_SHARE or not (severity := run.severity(seconds)):
        return []
    place, call = use["lines"].get(name, ("", ""))
    lines = [line_entry(place, share) | ({"call": call} if call else {})] if place else []
    where = f", mostly at {name_line(lines[0])}" if lines else ""
    message = (
        f"The thread {name} runs for {share:.0%} of the time{where}. Python runs one thread at a time, and the "
        f"training thread stood still for about {duration(seconds)}, {run.share(seconds)}."
    )
    fix = "If that thread polls, let it sleep between polls. If it does real work, move that into another process."
    finding = Finding("busy-thread", severity, message, fix, {"name": name, "share": share, "lines": lines}, seconds)
    return [
        Result(finding, claims=run.spread_over(seconds, [name for name in BUCKETS if name not in ("setup", *_WAITS)]))
    ]
