"""This module lets pickles from the first release load, since they name ``Handoff`` by this path."""

from lightning_steptime.lightning.handoff import Handoff

__all__ = ["Handoff"]
