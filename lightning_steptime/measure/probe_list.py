"""Every measurement. A plain timed call is a row in `probes/calls.py`; one with logic is a ``Probe``, listed here."""

from lightning_steptime.lightning.probes import actions, checkpoints, fetches, hyperparameters
from lightning_steptime.measure.memory.probe import Memory
from lightning_steptime.measure.probe import Probe, RunContext
from lightning_steptime.measure.probes import (
    backward,
    calls,
    drift_causes,
    first_batches,
    flops,
    inner_loaders,
    learning_rates,
    metric_calls,
    process_pauses,
    run_queue,
    run_settings,
    sections,
    streams,
    wall_clock,
)
from lightning_steptime.measure.tracing import traced_steps, workers

PROBES: tuple[type[Probe], ...] = (
    actions.Actions,
    fetches.Fetches,
    inner_loaders.InnerLoaders,
    backward.Backward,
    checkpoints.Attempts,
    sections.Sections,
    streams.LoopStream,
    traced_steps.TracedSteps,
    workers.WorkerLines,
    flops.Flops,
    metric_calls.Metrics,
    process_pauses.CollectorPauses,
    process_pauses.CompilerPauses,
    learning_rates.Updates,
    learning_rates.ExpectedLearningRates,
    drift_causes.DriftCauses,
    Memory,
    wall_clock.ClockJumps,
    run_queue.RunQueue,
    run_settings.RunSettings,
    hyperparameters.Hyperparameters,
    first_batches.FirstBatches,
)


def make_probes(run: RunContext) -> list[Probe]:
    timed_calls = [calls.TimedCalls(run, row) for row in calls.TABLE if run.stage in row.stages]
    return [*(probe(run) for probe in PROBES if run.stage in probe.stages), *timed_calls]
