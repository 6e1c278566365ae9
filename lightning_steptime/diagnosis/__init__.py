"""Rules from a run's digest to findings."""

from collections.abc import Sequence

from lightning_steptime.diagnosis import device, drift, evaluation, loaders, metrics, overheads, pauses, ranks, settings
from lightning_steptime.diagnosis.run import Run
from lightning_steptime.findings import Finding
from lightning_steptime.record.digest import Digest
from lightning_steptime.record.schema import RankTotals

_MIN_STEPS = 3

# From the specific to the general: a later rule sees only the time that earlier ones left unexplained.
_COST_RULES = (
    pauses.collector,
    pauses.recompiles,
    pauses.graph_recordings,
    metrics.slow_metrics,
    loaders.in_step,
    drift.drift,
    device.host_sync,
    device.pageable_batches,
    ranks.straggler,
    pauses.stall,
    evaluation.loaders,
    loaders.start_up,
    loaders.input_bound,
    overheads.callbacks,
    overheads.logging,
    overheads.checkpoints,
    evaluation.validation_hooks,
    evaluation.validation,
    ranks.comm_bound,
    device.frameworks_sync,
    device.host_bound,
)
_SETTING_RULES = (settings.anomaly_mode, settings.frozen_global_step, settings.clock_jump)


def diagnose(digest: Digest, peers: Sequence[RankTotals] = ()) -> list[Finding]:
    run = Run(digest, peers)
    cost_rules = _COST_RULES if run.steps >= _MIN_STEPS else (metrics.slow_metrics,)
    rules = (*cost_rules, *_SETTING_RULES) if run.wall > 0 else _SETTING_RULES
    return [finding for rule in rules for finding in rule(run)]
