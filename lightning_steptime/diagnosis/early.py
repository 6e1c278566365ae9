"""Tells which findings cannot be trusted yet, because the run has only just begun."""

from collections.abc import Mapping

from lightning_steptime.findings import Finding

MIN_STEPS = 10  # fewer are mostly warm-up
_YOUNG_RUN_S = 30  # by then a cost that is paid once no longer looks like most of the run


def is_premature(finding: Finding, seconds: Mapping[str, float]) -> bool:
    """Tell whether a finding is about an occasional cost, such as a checkpoint, that looms too large in a young run.

    ``seconds`` is the run's time so far in each of its phases.
    """
    is_young = sum(seconds.values()) - seconds.get("setup", 0) < _YOUNG_RUN_S
    return is_young and (finding.traits.overstated_early or finding.is_per_epoch)
