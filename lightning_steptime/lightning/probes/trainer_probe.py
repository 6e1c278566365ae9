"""The base of the probes that read or wrap a Trainer. A probe takes one kind of measurement of a run."""

from lightning_steptime.lightning.namespaces import Trainer
from lightning_steptime.measure.probe import Probe, RunContext


class TrainerProbe(Probe):
    """A probe that knows the Trainer."""

    def __init__(self, run: RunContext, trainer: Trainer) -> None:
        super().__init__(run)
        self.trainer = trainer
