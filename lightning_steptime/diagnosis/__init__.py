"""Applies the rules to a run's digest, and gives their findings."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from lightning_steptime.diagnosis import (
    batches,
    compute,
    contention,
    drift,
    evaluation,
    gpu_idle,
    hangs,
    loaders,
    memory_leaks,
    metrics,
    out_of_memory,
    overheads,
    pauses,
    rank_waits,
    settings,
    slow_operations,
)
from lightning_steptime.diagnosis.accounting import MIN_SHARE_OF_RUN, Run
from lightning_steptime.diagnosis.earlier_warnings import with_earlier_warnings
from lightning_steptime.diagnosis.merge import merge
from lightning_steptime.findings import Finding
from lightning_steptime.record.buckets import BUCKETS
from lightning_steptime.record.digest import Digest
from lightning_steptime.record.schema import RankTotals

_Rule = Callable[[Run], Iterator[Finding | None]]
"""A rule yields its findings. One that takes long also yields None, where the review may pause."""

_MIN_STEPS = 3
_FINDINGS_OF_A_RANK = 4
_LINES_OF_A_BUCKET = 2
_SEVERITIES = ("error", "warning", "note")

# From the specific to the general: a later rule sees only the time that earlier ones left unexplained.
_COST_RULES = (
    contention.cpu_contention,
    pauses.collector,
    pauses.recompiles,
    pauses.graph_recordings,
    metrics.slow_metrics,
    loaders.in_step,
    drift.drift,
    gpu_idle.host_sync,
    rank_waits.straggler,
    pauses.stall,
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
    slow_operations.emulated_precision,
    batches.padding,
    batches.repeated_data,
    compute.slow_lines,
    compute.slow_optimizer,
    compute.oversubscribed,
    compute.slow_setup,
)
_MEMORY_RULES = (memory_leaks.leaks, out_of_memory.out_of_memory)
_SETTING_RULES = (hangs.hangs, settings.anomaly_mode, settings.frozen_global_step, settings.clock_jump)


class Diagnosis:
    """One review of a rank's digest, which can be done in short pieces between training steps.

    The digest may grow between two pieces, since the first few copy what the rules read. After a piece has raised,
    the review has no result.
    """

    _findings: list[Finding]
    _totals: RankTotals

    def __init__(self, digest: Digest, peers: Sequence[RankTotals] = ()) -> None:
        self._pieces = self._review(digest, peers)

    def advance(self) -> bool:
        """Do the next piece of the review, and tell whether all of it is done."""
        for _ in self._pieces:
            return False
        return True

    def findings(self) -> list[Finding]:
        """Finish the review, and return the findings of all ranks and of the LR check, the worst first."""
        self._finish()
        return self._findings

    def totals(self) -> RankTotals:
        """Finish the review, and return what this rank tells rank 0: its totals, findings and costliest lines."""
        self._finish()
        return self._totals

    def _finish(self) -> None:
        while not self.advance():
            pass

    def _review(self, digest: Digest, peers: Sequence[RankTotals]) -> Iterator[None]:
        """Do all the work, with a ``yield`` at the end of each piece."""
        run = Run(digest, peers)
        yield
        yield from run.prepare()

        findings: list[Finding] = []
        for rule in _rules_for(run):
            for finding in rule(run):
                if finding is None:
                    yield
                else:
                    findings.append(finding)
            yield

        self._totals = _rank_totals(run, findings)
        if others := run.ranks[1:]:
            yield
            findings = merge(findings, self._totals, others)
        findings = with_earlier_warnings(run, findings)
        findings.extend(Finding.from_dict(finding) for finding in run.facts.get("lr_findings", []))
        self._findings = _worst_first(run, findings)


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
    return replace(run.ranks[0], findings=[vars(finding) for finding in worst], lines=lines)


def _worst_first(run: Run, findings: list[Finding]) -> list[Finding]:
    """Return the findings that the user does not ignore, by severity and then by cost."""
    ignored = run.facts.get("ignore", ())
    kept = [finding for finding in findings if finding.code not in ignored]
    return sorted(kept, key=lambda finding: (_SEVERITIES.index(finding.severity), -(finding.seconds_lost or 0)))
