"""Times backward passes by watching torch's autograd entry point, in the two cases where Lightning's hooks fall short.

A raw ``loss.backward()`` calls no hook, and under DDP no hook separates computing from the wait for other ranks.
"""

from lightning_steptime.base import internals
from lightning_steptime.measure.probe import Probe
from lightning_steptime.measure.probes import backward


class Backward(Probe):
    """Times a raw ``loss.backward()`` under manual optimization, and the wait for other ranks under DDP."""

    name = backward.PART

    def on_start(self) -> None:
        if self.loop.ddp() or (self.loop.is_manual and self.loop.stage == "fit"):
            self.patches.observe_private(internals.RUN_BACKWARD, backward.BackwardTimer(self.run).before_pass)
