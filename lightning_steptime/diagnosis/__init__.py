"""Says why a run is slow: applies the rules to one rank's measurements, and returns their findings.

A rule is a function that looks for one kind of problem: see ``accounting.py``. The digest is a bounded summary of the
rank's step times, and a bucket is a phase that time is charged to, such as `data` or `forward`. Every rank diagnoses
itself. Rank 0 is also given the other ranks' totals and findings, as ``peers``, and merges them into the job's.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from lightning_steptime.diagnosis import (
    batches,
    compute,
    contention,
    drift,
    evaluation,
    gpu_idle,
    gpu_status,
    hangs,
    loaders,
    memory_leaks,
    metrics,
    out_of_memory,
    overheads,
    pauses,
    precision,
    rank_waits,
    settings,
    slow_operations,
    stalls,
    threads,
)
from lightning_steptime.diagnosis.accounting import MIN_SHARE_OF_RUN, Result, Run
from lightning_steptime.diagnosis.earlier_warnings import with_earlier_warnings
from lightning_steptime.diagnosis.merge import merge
from lightning_steptime.findings import Finding
from lightning_steptime.record.buckets import BUCKETS
from lightning_steptime.record.digest import Digest
from lightning_steptime.record.schema import RankTotals

_Rule = Callable[[Run], list[Result]]

_MIN_STEPS = 3  # the first step warms up, and a cost needs two more to be called recurring
# What a rank sends to rank 0 must stay small in a job of thousands.
_FINDINGS_OF_A_RANK = 4
_LINES_OF_A_BUCKET = 2
_SEVERITIES = ("error", "warning", "note")

# The order matters. A rule claims the seconds that it blames on its cause, and later rules see only the unclaimed time.
# So specific causes come before general ones.
_COST_RULES = (
    threads.busy_thread,
    contention.cpu_contention,
    gpu_status.throttled,
    gpu_status.shared,
    pauses.garbage_collection,
    pauses.recompiles,
    pauses.first_compiling,
    pauses.graph_recordings,
    metrics.slow_metrics,
    loaders.in_step,
    drift.drift,
    gpu_idle.host_sync,
    rank_waits.straggler,
    stalls.stall,
    evaluation.loaders,
    loaders.start_up,
    loaders.input_bound,
    overheads.callbacks,
    overheads.logging,
    overheads.checkpoints,
    evaluation.validation_hooks,
    evaluation.validation,
    rank_waits.comm_bound,
    gpu_idle.frameworks_sync,
    gpu_idle.host_bound,
    slow_operations.many_small_operations,
    slow_operations.dense_gradient,
    precision.slow_precision,
    batches.padding,
    batches.repeated_data,
    compute.slow_lines,
    compute.slow_optimizer,
    compute.oversubscribed,
    compute.slow_setup,
)
_MEMORY_RULES = (memory_leaks.leaks, out_of_memory.out_of_memory)
_SETTING_RULES = (hangs.hangs, settings.anomaly_mode, settings.frozen_global_step, settings.clock_jump)


@dataclass(frozen=True)
class Diagnosis:
    """The result of applying all rules to a run."""

    findings: list[Finding]
    """The findings of all ranks and of the LR check, the worst first."""
    totals: RankTotals
    """What this rank tells rank 0: its totals, its worst findings and its costliest lines."""


def diagnose(digest: Digest, ending: str, peers: Sequence[RankTotals] = ()) -> Diagnosis:
    """Apply the rules to one rank's digest. ``ending`` is one of those in ``record/endings.py``."""
    run = Run(digest, peers, ending)
    findings: list[Finding] = []
    for rule in _rules_for(run):
        results = rule(run)
        findings += [result.finding for result in results]
        run = run.without(results)
    totals = _rank_totals(run, findings)
    if peers:
        findings = merge(findings, totals, peers)
    findings = with_earlier_warnings(run, findings)
    findings += map(Finding.from_dict, run.facts.get("lr_findings", []))
    return Diagnosis(_worst_first(run, findings), totals)


def _rules_for(run: Run) -> Sequence[_Rule]:
    """Return the rules that a run of this length has enough data for."""
    if not run.wall > 0:
        return (*_MEMORY_RULES, *_SETTING_RULES)
    if run.steps < _MIN_STEPS:
        return (*_MEMORY_RULES, metrics.slow_metrics, *_SETTING_RULES)
    return (*_MEMORY_RULES, *_COST_RULES, *_SETTING_RULES)


def _rank_totals(run: Run, findings: list[Finding]) -> RankTotals:
    """Return this rank's totals, with its worst findings and the costliest lines of its larger buckets."""
    lines = {}
    for bucket in BUCKETS:
        is_large = bucket != "comm" and run.seconds(bucket) > MIN_SHARE_OF_RUN * run.wall
        if is_large and (costliest := run.lines.costliest(bucket)):
            lines[bucket] = costliest[:_LINES_OF_A_BUCKET]
    worst = _worst_first(run, findings)[:_FINDINGS_OF_A_RANK]
    own_totals = run.ranks[0]
    return replace(own_totals, findings=[vars(finding) for finding in worst], lines=lines)


def _worst_first(run: Run, findings: list[Finding]) -> list[Finding]:
    """Return the findings that the user does not ignore, by severity and then by cost."""
    ignored = run.facts.get("ignore", ())
    kept = [finding for finding in findings if finding.code not in ignored]
    return sorted(kept, key=lambda finding: (_SEVERITIES.index(finding.severity), -(finding.seconds_lost or 0)))
