"""Tells `compare` whether the machine, and not the code, made two runs differ in speed.

Throughout, a ratio is the later run's time over the earlier run's, so 1.25 is 25% slower. The machine can show in two
ways, and each gives an estimate of the ratio that the machine alone would have caused:

- Waiting for a core. If the training thread had a core all the time before, and only half of the time after, the same
  work takes twice as long. This is direct evidence, and is enough to blame the machine.
- A shift: every bucket (a phase of the step, such as `data` or `forward`) got slower, or every bucket got faster.
  A slower machine does that, but so can a change in code. So a shift blames the machine only if the host or the
  processor differs too.

With ``--allow-slower-machine`` the user asks for the benefit of the doubt, and a shift counts as noise in any case.
"""

import math
from dataclasses import dataclass

import numpy as np

from lightning_steptime.formatting import printable
from lightning_steptime.report.model import Report

_MIN_SHIFT = 0.03  # the share by which every bucket must have moved
_MIN_BUCKETS = 4  # with fewer buckets, moving together is not taken for a shift
_MAX_EXCUSED_SHIFT = 0.6  # ``--allow-slower-machine`` excuses a shift only up to this share
_MIN_WAIT_SHARE_CHANGE = 0.05  # a smaller change in the share of time spent waiting for a core is ignored
_MAX_WAIT_SHARE = 0.99  # keeps the ratio finite for a run that waited all the time
_OWN_LOAD = ("num_workers", "threads")
_LOOP_TOLERANCE = 1.1  # a shift may go beyond the ratio of the framework's own loop by this factor


@dataclass(frozen=True)
class Conditions:
    """What one run shows of the machine that it ran on."""

    report: Report
    core_wait_share: float | None
    """The share of the time in which the training thread was ready to run and had no core. None if not measured."""
    medians: dict[str, float]
    """Each bucket's median milliseconds in a step."""


class MachineChange:
    """What changed in the machine between two runs.

    ``same_work`` says that the runs agree in batch size, precision and so on. If not, every bucket may have moved
    for that reason, so no shift is looked for. The methods take the ``ratio`` that was measured between the runs.
    """

    def __init__(self, before: Conditions, after: Conditions, same_work: bool) -> None:
        self._shift = _common_shift(before.medians, after.medians) if same_work else 1.0
        self._differences = _differences(before.report, after.report)
        self._wait_ratio = 1.0  # the ratio that the change in waiting for a core would cause by itself
        self._wait_note = ""
        old = before.core_wait_share
        new = after.core_wait_share
        if old is None or new is None or abs(new - old) < _MIN_WAIT_SHARE_CHANGE:
            return
        self._wait_note = (
            f"Training was ready to run and had no core for {old:.0%} of the time before, {new:.0%} after."
        )
        # The change in waiting is always mentioned, but in two cases it does not count against the machine: the run
        # may have taken the cores from itself, or a GPU may have gone on working while the host waited.
        is_timed_on_gpu = "events" in (before.report.clock, after.report.clock)  # that clock uses CUDA events
        if _own_load(before.report) != _own_load(after.report):
            self._wait_note += " The runs differ in their workers, threads or ranks, which may be the reason."
        elif is_timed_on_gpu:
            self._wait_note += " That costs time only while the GPU has nothing queued."
        else:  # the same work takes longer as the share of the time with a core shrinks
            self._wait_ratio = (1 - min(old, _MAX_WAIT_SHARE)) / (1 - min(new, _MAX_WAIT_SHARE))

    def causes(self, ratio: float) -> list[str]:
        """Return those of "core_wait", "host" and "processor" that explain at least half of this ratio."""
        causes = []
        if _accounts_for(self._wait_ratio, ratio):
            causes.append("core_wait")
        if _accounts_for(self._shift, ratio):
            causes.extend(self._differences)
        return causes

    def allowance(self, ratio: float) -> float:
        """Return the share of the faster run's time that ``--allow-slower-machine`` counts as noise.

        It is the larger of the two estimates. The shift counts whichever way it went. The waiting counts only if it
        went the way of the measured change: less waiting, for example, is no excuse for a slower run.
        """
        shift = min(_size(self._shift), _MAX_EXCUSED_SHIFT)
        has_same_direction = (self._wait_ratio > 1) == (ratio > 1)
        return max(shift, _size(self._wait_ratio)) if has_same_direction else shift

    def notes(self, ratio: float) -> list[str]:
        """Return the sentences about the machine for the comparison's text."""
        notes = [self._wait_note] if self._wait_note else []
        for name, (old, new) in self._differences.items():
            notes.append(f"The runs differ in {name}: {printable(old)} before, {printable(new)} after.")
        if self._differences and _accounts_for(self._shift, ratio):
            notes.append(f"All buckets moved by about {_size(self._shift):.0%}.")
        return notes


def _differences(before: Report, after: Report) -> dict[str, tuple[str, str]]:
    """Return the host and the processor where they differ. An older record may name neither."""
    pairs = {
        "host": (before.host, after.host),
        "processor": (before.settings.get("processor"), after.settings.get("processor")),
    }
    return {name: (str(old), str(new)) for name, (old, new) in pairs.items() if old and new and old != new}


def _own_load(report: Report) -> list[object]:
    """Return the settings by which a run takes cores from its own training thread."""
    return [report.world_size, *map(report.settings.get, _OWN_LOAD)]


def _common_shift(before: dict[str, float], after: dict[str, float]) -> float:
    """Return the median ratio by which all buckets moved, or 1 if they did not all move the same way.

    The bucket "other" holds the framework's own loop, which is the same code in both runs. Its ratio therefore limits
    what can be put down to the machine. If the median ratio is 2 and that of "other" is 1.2, the shift is only 1.32.
    """
    ratios = {name: after[name] / ms for name, ms in before.items() if ms and after.get(name)}
    values = np.array(list(ratios.values()))
    if len(values) < _MIN_BUCKETS:
        return 1.0
    typical = float(np.median(values))
    own_loop = ratios.get("other", 1.0)
    if (values > 1 + _MIN_SHIFT).all():
        return min(typical, own_loop * _LOOP_TOLERANCE)
    if (values < 1 - _MIN_SHIFT).all():
        return max(typical, own_loop / _LOOP_TOLERANCE)
    return 1.0


def _accounts_for(part: float, whole: float) -> bool:
    """Tell whether one ratio makes up at least half of another, in the same direction.

    Ratios multiply, so their logarithms are compared: 1.2 is half of 1.44.
    """
    return whole != 1 and math.log(part) / math.log(whole) >= 0.5


def _size(ratio: float) -> float:
    """Return by what share the larger side of a ratio exceeds the smaller: 0.25 for both 1.25 and 0.8."""
    return max(ratio, 1 / ratio) - 1
