"""Computes how long the training thread was ready to run and had no CPU core, over a range of steps.

A long wait means that other work on the machine slowed the run.
It reads the running totals in ``core_waits``, one of the facts: the values that are recorded for a whole run.
"""

import math

from lightning_steptime.record.schema import CoreWait, Facts


def core_wait_share(facts: Facts, from_step: int = 0, to_step: float = math.inf) -> float | None:
    """Return the share of time spent waiting in the shortest sampled stretch with these steps, or None if unmeasured.

    Steps are counted from the start of this run, whatever its logging axis says.
    """
    stretch = _stretch(facts, from_step, to_step)
    return min(1.0, max(0.0, stretch["waited"] / stretch["seconds"])) if stretch and stretch["seconds"] > 0 else None


def waited_in(facts: Facts, from_step: float = 0, to_step: float = math.inf) -> float:
    """Return the seconds of waiting in the shortest sampled stretch that holds these steps, or 0 if not measured."""
    stretch = _stretch(facts, from_step, to_step)
    return stretch["waited"] if stretch else 0.0


def waited_per_step(facts: Facts, from_step: float, to_step: float) -> float:
    stretch = _stretch(facts, from_step, to_step)
    return stretch["waited"] / max(1, stretch["steps"]) if stretch else 0.0


def _stretch(facts: Facts, from_step: float, to_step: float) -> CoreWait | None:
    """Return how much the running totals grew between the two samples that enclose these steps most closely."""
    samples = facts.get("core_waits")
    if not samples:
        return None
    first = next((sample for sample in reversed(samples) if sample["steps"] < from_step), samples[0])
    last = next((sample for sample in samples if sample["steps"] >= to_step), samples[-1])
    steps = last["steps"] - first["steps"]
    return {"steps": steps, "seconds": last["seconds"] - first["seconds"], "waited": last["waited"] - first["waited"]}
