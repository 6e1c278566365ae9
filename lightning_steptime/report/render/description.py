"""Writes the sentences below a summary's tables: what the run was, and which resources it used.

Each function returns a list of lines, which is empty if it has nothing to say. A bucket is a phase such as `data`.
"""

from typing import TYPE_CHECKING

from lightning_steptime.formatting import byte_size, counted, duration, lr_lines
from lightning_steptime.record.buckets import COMPUTE_BUCKETS
from lightning_steptime.record.endings import COMPLETE

if TYPE_CHECKING:
    from lightning_steptime.report.model import Report

CLOCKS = {
    "host": "host (monotonic)",
    "events": "device events (the GPU's own timeline)",
    "blocking": "host, after waiting for the device at each boundary",
}
_BUSY_THREAD_SHARE = 0.05  # of the run; only with such a thread of the user's are the threads listed
_HELPED_BY_TUNING = ("input-bound", "loader-startup", "slow-optimizer", "oversubscribed", "host-bound")
_WORTH_TUNING_S = 30.0  # of the model's compute


def footer(report: "Report") -> list[str]:
    clock = [] if report.clock == "host" else [f"Clock: {CLOCKS.get(report.clock, report.clock)}."]
    return [
        *report.notes,
        *describe_run(report),
        *lr_lines(report.lr_curves),
        *throughput(report),
        *device_use(report),
        *memory_use(report),
        *thread_use(report),
        *_rank_spread(report),
        *clock,
        *tune_hint(report),
    ]


def describe_run(report: "Report") -> list[str]:
    """Return the device, the precision, the batches, the threads and the workers, as far as the record has them."""
    settings = report.settings
    if "device" not in settings:
        return []
    device = "the CPU" if settings["device"] == "cpu" else str(settings["device"])
    helpers = [counted(settings["threads"], "thread")] if settings.get("threads") else []
    if settings.get("num_workers"):
        helpers.append(counted(sum(settings["num_workers"]), "loader worker"))
    sentences = [f"It ran on {device} in precision {settings.get('precision', 'unknown')}"]
    sentences[0] += f", with {' and '.join(helpers)}." if helpers else "."
    if shape := settings.get("batch_shape"):
        batches = settings.get("accumulate_grad_batches", 1) if report.stage == "fit" else 1
        replicas = settings.get("replicas", 1)
        each = f" on each of {replicas:,} ranks" if replicas > 1 else ""
        unit = "An update" if report.stage == "fit" else "A step"
        sentences.append(
            f"{unit} has {counted(batches * replicas * shape[0], 'sample')}: "
            f"{batches:,} {'batch' if batches == 1 else 'batches'} of shape {'x'.join(map(str, shape))}{each}."
        )
    if report.startup_seconds:
        sentences.append(f"The process took {duration(report.startup_seconds)} to reach its first run.")
    return [" ".join(sentences)]


def thread_use(report: "Report") -> list[str]:
    others = list(report.threads.values())[2:]  # the first two are the training thread and the native threads
    if max(others, default=0) < max(1e-9, _BUSY_THREAD_SHARE * report.wall_seconds):
        return []
    listed = ", ".join(f"{name} {duration(seconds)}" for name, seconds in report.threads.items() if seconds)
    return [f"CPU time by thread: {listed}."]


def tune_hint(report: "Report") -> list[str]:
    """Name the `tune` command if a finding is one that its settings may cure, or if the model's compute is long."""
    compute = sum(report.seconds.get(name, 0) for name in COMPUTE_BUCKETS)
    may_help = any(finding.code in _HELPED_BY_TUNING or finding.is_of_precision for finding in report.findings)
    if report.stage != "fit" or report.ending != COMPLETE or not (may_help or compute >= _WORTH_TUNING_S):
        return []
    script = report.settings.get("script", "SCRIPT")
    return [f"To try faster settings: lightning-steptime tune {script} [-- ARGUMENTS]"]  # no record has the arguments


def throughput(report: "Report") -> list[str]:
    rate = report.samples_per_s.get("whole_run")
    if not rate:
        return []
    digits = 1 if rate < 100 else 0
    return [f"{rate:,.{digits}f} samples/s over the whole run, set-up included."]


def device_use(report: "Report") -> list[str]:
    lines = []
    if (idle := report.device.get("idle_seconds")) is not None and report.wall_seconds:
        bucket = max(report.device["idle_by_bucket"], key=report.device["idle_by_bucket"].get)
        mostly = f", mostly in `{bucket}`" if idle >= 0.01 * report.wall_seconds else ""
        lines.append(
            f"The GPU was idle for at least {duration(idle)}, {idle / report.wall_seconds:.0%} of the run{mostly}."
        )
    if "mfu" in report.device:
        lines.append(f"MFU: the steps reached {report.device['mfu']:.1%} of the GPU's peak FLOPs.")
    if "utilization" in report.device:
        lines.append(f"By its driver, the GPU ran a kernel for {report.device['utilization']:.0%} of the time.")
    return lines


def memory_use(report: "Report") -> list[str]:
    """Return a sentence on the peak of the host's and the GPU's memory, on the rank where each was highest."""
    parts = []
    for place, name in (("host", "on the host"), ("device", "on the GPU")):
        uses = {rank["rank"]: rank["memory"][place] for rank in report.ranks if place in rank.get("memory", ())}
        if not uses:
            continue
        rank = max(uses, key=lambda rank: uses[rank]["peak_bytes"])
        use = uses[rank]
        limit = f" of {byte_size(use['limit_bytes'])}" if "limit_bytes" in use else ""
        details = [f"rank {rank}"] if len(uses) > 1 else []
        if "workers_peak_bytes" in use:
            details.append(f"workers {byte_size(use['workers_peak_bytes'])}")
        if "peak_bucket" in use:
            details.append(f"in `{use['peak_bucket']}`")
        parts.append(f"{byte_size(use['peak_bytes'])}{limit} {name}" + (f" ({', '.join(details)})" if details else ""))
    return [f"Peak memory: {'; '.join(parts)}."] if parts else []


def _rank_spread(report: "Report") -> list[str]:
    """Return a sentence on the least and the most `comm` among the ranks, if several measured it."""
    waits = {rank["rank"]: rank["seconds"]["comm"] for rank in report.ranks if "comm" in rank["seconds"]}
    if len(waits) < 2:
        return []
    least = min(waits, key=waits.__getitem__)
    most = max(waits, key=waits.__getitem__)
    return [
        f"The table is rank {report.ranks[0]['rank']}'s. `comm` runs from {duration(waits[least])} on rank {least} "
        f"to {duration(waits[most])} on rank {most}."
    ]
