"""Every measurement. A new one is a ``Probe`` in a file of its own, and a line here."""

from lightning_steptime.measure import (
    drift_causes,
    gradients,
    inner_loaders,
    metrics,
    pauses,
    sections,
    streams,
    traced_steps,
    wall_clock,
)
from lightning_steptime.measure.probe import Probe
from lightning_steptime.trainer import (
    actions,
    fetches,
    flops,
    learning_rates,
    lines,
    mlflow_files,
    probes,
    settings,
    worker_lines,
)

PROBES: tuple[type[Probe], ...] = (
    actions.Actions,
    fetches.TrainingFetches,
    fetches.EvaluationFetches,
    inner_loaders.InnerLoaders,
    gradients.ManualBackward,
    gradients.ManualClipping,
    probes.ManualOptimizers,
    probes.Communication,
    probes.Validation,
    probes.Checkpoints,
    probes.Loggers,
    sections.Sections,
    streams.LoopStream,
    traced_steps.TracedSteps,
    lines.Lines,
    worker_lines.WorkerLines,
    flops.Flops,
    metrics.Metrics,
    pauses.CollectorPauses,
    pauses.CompilerPauses,
    learning_rates.LearningRates,
    learning_rates.ExpectedLearningRates,
    drift_causes.DriftCauses,
    wall_clock.ClockJumps,
    settings.RunSettings,
    mlflow_files.MLflowKeys,
)
