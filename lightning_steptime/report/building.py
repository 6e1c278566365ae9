"""Builds the report from a digest, in the same way for a live run and for one read from its files.

A digest is a bounded summary of one rank's times, by bucket (a phase such as `data`), with the run's facts (its values
such as the settings). Peers are the other ranks' totals. A column is one recorded quantity, with durations in
microseconds, and a family is the columns with one prefix, such as ``HOOK``.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from lightning_steptime.diagnosis import diagnose
from lightning_steptime.diagnosis.function_times import costliest_functions
from lightning_steptime.diagnosis.line_times import LineTimes
from lightning_steptime.formatting import duration, moment, name_ranks
from lightning_steptime.record.buckets import (
    BETWEEN_BUCKETS,
    BUCKETS,
    BY_OPTIMIZER,
    COMPUTE_BUCKETS,
    HOOK,
    HOST,
    MICROSECONDS,
    OWN_LOGGING,
    PAUSED,
    SECTION,
    STEP_BUCKETS,
    idle_by_bucket,
    metric_totals,
    under,
    validation_buckets,
)
from lightning_steptime.record.digest import Digest, Floats
from lightning_steptime.record.endings import ending_of
from lightning_steptime.record.lr_curve import by_name
from lightning_steptime.record.memory import samples_of, slope
from lightning_steptime.record.schema import RankTotals
from lightning_steptime.report.model import Report
from lightning_steptime.report.submodules import module_seconds

_MISSING_RANKS_SOUGHT = 8  # a note names only the first few missing ranks, so a large job need not be searched whole
# The notes for the values of the fact "unseen", in which the tracer of source lines lists what it could not see.
_UNSEEN = {
    "compiled": "Compiled code is seen as one piece, without its lines and submodules.",
    "graphed": "A CUDA graph is seen as one piece, without its lines and submodules.",
    "checkpointed": "The backward of a reentrant checkpoint is charged to the line that calls it.",
    "backward": "The backward pass has no lines or submodules: its graph is compiled, or too large to trace.",
    "cut_short": "No step could be traced to its end, so its later lines and submodules are missing.",
}
_NOT_TRACED = {
    "profiler": "No lines were traced, since the Trainer's profiler needs Python's tracing hooks.",
    "other_tracer": "No lines were traced, since a debugger, a profiler or a coverage tool has Python's tracing hooks.",
}


def build_report(digest: Digest, peers: Sequence[RankTotals] = (), flaws: Sequence[str] = ()) -> Report:
    """Return the report of a rank's digest. ``flaws`` are notes on what is wrong with the record's files."""
    facts = digest.facts
    ending = ending_of(facts)
    own = digest.rank_totals()
    peers = sorted((peer for peer in peers if peer.rank != own.rank), key=lambda peer: peer.rank)
    line_times = LineTimes(digest)
    spread = {name: _median_and_p95(seconds) * 1e3 for name, seconds in _durations(digest)}
    by_optimizer = _seconds(BY_OPTIMIZER, digest)
    return Report(
        world_size=int(facts["world_size"]),
        steps=digest.steps,
        wall_seconds=sum(own.seconds.values()),
        seconds=own.seconds,
        sections=_seconds(SECTION, digest),
        ranks=[_rank(totals) for totals in (own, *peers)],
        memory=_memory(digest),
        learning_rates=by_name(facts.get("lr_curves", [])),
        lr_curves=list(facts.get("lr_curves", [])),
        modules=module_seconds(digest.totals),
        findings=diagnose(digest, ending, peers).findings,
        clock=facts["clock"],
        host_seconds=_seconds(HOST, digest),
        hooks=_seconds(HOOK, digest),
        median_ms={name: float(median) for name, (median, _) in spread.items()},
        p95_ms={name: float(p95) for name, (_, p95) in spread.items()},
        settings=dict(facts.get("settings", {})),
        notes=[*flaws, *_run_notes(digest, has_flaws=bool(flaws)), *_rank_notes(digest, peers)],
        device=_device(digest),
        lines={bucket: lines for bucket in BUCKETS if (lines := line_times.costliest(bucket))},
        functions=costliest_functions(digest, line_times),
        startup_seconds=facts.get("startup_seconds"),
        threads=_threads(digest),
        optimizers=by_optimizer if len(by_optimizer) > 1 else {},
        samples_per_s=_samples_per_s(digest),
        host=facts.get("host"),
        hparams=dict(facts.get("hparams", {})),
        started=facts.get("started"),
        last_written=facts.get("written"),
        ending=ending,
        own_seconds=(digest.totals.get(OWN_LOGGING, 0) - digest.totals.get(PAUSED + OWN_LOGGING, 0)) / MICROSECONDS,
        paused_seconds={name: seconds for name, seconds in _seconds(PAUSED, digest).items() if name in BUCKETS},
        stage=str(facts.get("stage", "fit")),
        validation={name: total / MICROSECONDS for name, total in validation_buckets(digest.totals).items()},
        metrics={name: total / MICROSECONDS for name, total in sorted(metric_totals(digest.totals).items())},
    )


def _median_and_p95(values: Floats) -> Floats:
    """Return the median and the 95th percentile. Calls of np.percentile would take a sixth of a short run's report."""
    positions = np.arange(len(values))
    wanted_positions = np.multiply((0.5, 0.95), positions[-1])
    return np.asarray(np.interp(wanted_positions, positions, np.sort(values)))


def _rank(totals: RankTotals) -> dict[str, Any]:
    rank = {"rank": totals.rank, "steps": totals.steps, "seconds": totals.seconds}
    return rank | {"memory": totals.memory} if totals.memory else rank


def _memory(digest: Digest) -> dict[str, dict[str, Any]]:
    """Return the host's and device's peak and limit, and their growth per step over the later half of the run."""
    samples = samples_of(digest.facts)
    later = [sample for sample in samples if sample["steps"] >= max(2, samples[-1]["steps"] / 2)]
    memory = {place: dict(use) for place, use in digest.facts.get("memory", {}).items()}
    for place, use in memory.items():
        if len(known := [sample for sample in later if place in sample]) > 2:
            use["growth_bytes_per_step"] = slope(known, place)
    return memory


def _seconds(prefix: str, digest: Digest) -> dict[str, float]:
    """Return the seconds of one family of columns, by name."""
    return {name: total / MICROSECONDS for name, total in sorted(under(prefix, digest.totals).items())}


def _samples_per_s(digest: Digest) -> dict[str, float]:
    """Return the throughput of all replicas together, or nothing unless every step's batch size is known."""
    sized_steps = digest.rows_with["samples"]  # that count leaves out the first step
    if "samples" in digest.first_step:
        sized_steps += 1
    if sized_steps != digest.steps:
        return {}
    samples = digest.in_steps.get("samples", 0) * digest.facts.get("settings", {}).get("replicas", 1)
    times = {"whole_run": digest.totals, "within_steps": digest.in_steps}
    lengths = {name: sum(sums.get(bucket, 0) for bucket in BUCKETS) for name, sums in times.items()}
    return {name: samples * MICROSECONDS / length for name, length in lengths.items() if length and samples}


def _threads(digest: Digest) -> dict[str, float]:
    """Return each thread's CPU seconds. Those that Python did not start, such as torch's, count as one."""
    use = digest.facts.get("thread_use")
    return {"training": use["training"], "native threads": use["native"], **use["others"]} if use else {}


def _device(digest: Digest) -> dict[str, Any]:
    """Return the device's idle time, MFU and utilization, each only where it is known."""
    device: dict[str, Any] = {}
    if idle := {name: total / MICROSECONDS for name, total in sorted(idle_by_bucket(digest.totals).items())}:
        device |= {"idle_seconds": sum(idle.values()), "idle_by_bucket": idle}
    later = {name: total - digest.first_step.get(name, 0) for name, total in digest.in_steps.items()}
    total = sum(later.get(name, 0) for name in STEP_BUCKETS)
    time_at_peak_flops = later.get("at_peak", 0)  # what the steps' FLOPs would take at the GPU's peak rate
    if 0 < time_at_peak_flops <= total:  # above the peak, the count or the number format is not what it seems
        device["mfu"] = time_at_peak_flops / total
    if use := digest.facts.get("gpu_use"):
        device["utilization"] = use["utilization"]
    return device


def _durations(digest: Digest) -> Iterator[tuple[str, Floats]]:
    """Yield a step bucket's seconds in each sampled step, and another bucket's each time that it occurred."""
    if digest.steps:
        in_steps = {name: digest.step_sample.seconds(name) for name in STEP_BUCKETS if name in digest.in_steps}
        yield "step", np.sum(list(in_steps.values()), axis=0)
        yield from in_steps.items()
    for name in BETWEEN_BUCKETS:
        occurred = ~np.isnan(digest.gap_sample[name])
        if occurred.any():
            yield name, digest.gap_sample.seconds(name)[occurred]


def _run_notes(digest: Digest, has_flaws: bool) -> Iterator[str]:
    """Yield what a reader should know about how the run ended and how it was measured."""
    facts = digest.facts
    ending = facts.get("ending")
    if ending not in (None, "complete"):
        yield f"The {'fit' if facts.get('stage', 'fit') == 'fit' else 'run'} ended with {ending}."
    if has_flaws and not ending and "written" in facts:
        yield f"The record was last written at {moment(facts['written'])}, on {facts.get('host')}."
    if bucket := facts.get("last_seen_in"):
        yield f"When the record was last written, the run was in `{bucket}`."
    if facts.get("has_gap"):
        yield "A part of the run is missing: its record was removed, or could not be written for a long time."
    if seconds := facts.get("slow_write_s"):
        yield f"lightning-steptime logged fewer points, to keep its share small: each write took {duration(seconds)}."
    if facts.get("settings", {}).get("launch_blocking"):
        yield "CUDA_LAUNCH_BLOCKING is set, so the host waits for every kernel. Unset it unless you are debugging."
    compute = sum(digest.totals.get(name, 0) for name in COMPUTE_BUCKETS)
    is_mostly_compute = 2 * compute > sum(digest.in_steps.get(name, 0) for name in STEP_BUCKETS)
    if is_mostly_compute:  # otherwise it matters little what tracing missed inside the model
        yield from (_UNSEEN[what] for what in facts.get("unseen", ()) if what in _UNSEEN)
    yield from (_NOT_TRACED[what] for what in facts.get("unseen", ()) if what in _NOT_TRACED)
    if facts.get("timing_failed"):
        yield "The timing stopped early, after a fault in lightning-steptime."
    if reason := facts.get("device_fallback"):
        yield f"{reason}. The steps that it had not finished have the host's times."
    if unplaced := digest.totals.get("unplaced"):
        yield f"The device fell so far behind that {unplaced / MICROSECONDS:.3g} s had no events; they are in `other`."


def _rank_notes(digest: Digest, peers: Sequence[RankTotals]) -> Iterator[str]:
    """Yield a note for each way in which the ranks' numbers are incomplete or unequal."""
    facts = digest.facts
    ending = facts.get("ending")
    if facts["rank"]:
        yield f"These are the numbers of rank {facts['rank']}; rank 0's are missing here."
    elif absent := facts["world_size"] - 1 - len(peers):
        heard = {peer.rank for peer in peers}
        search_end = min(facts["world_size"], 1 + len(peers) + _MISSING_RANKS_SOUGHT)
        named = [rank for rank in range(1, search_end) if rank not in heard]
        yield f"The numbers of {name_ranks(named, absent)} are missing."
    final_step_counts = {peer.steps for peer in peers if peer.final} | {digest.steps}
    if ending and len(final_step_counts) > 1:
        most = max([digest.rank_totals(), *peers], key=lambda rank: rank.steps)
        least = min([digest.rank_totals(), *(peer for peer in peers if peer.final)], key=lambda rank: rank.steps)
        counts = ", ".join(f"{rank.steps:,} on rank {rank.rank}" for rank in (least, most))
        yield f"The ranks made unequal numbers of steps: {counts}."
    if ending and (behind := [peer.rank for peer in peers if not peer.final]):
        yield f"The numbers of {name_ranks(behind)} end before the run does."
