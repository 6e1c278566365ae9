"""Asks NVIDIA's driver how busy the card is, and whether it is throttled or shared. It needs ``nvidia-ml-py``.

This is a probe: the run calls its ``on_*`` methods, saves its ``facts``, and logs its ``keys_to_log`` with each point
(one write to the loggers). ``patches`` is an exit stack that is closed when the run ends.
"""

import os
from collections import deque
from importlib import import_module
from threading import Event, Thread
from typing import Any, NamedTuple

from lightning_steptime.base.guard import ignoring_errors
from lightning_steptime.measure.probe import Probe
from lightning_steptime.record.schema import MachineFacts

POLL_S = 0.5  # the driver's own sample period is between a sixth of a second and a second
_JOIN_S = 0.5
_RECENT_READINGS = 1200
# The bits of NVML's clock event reasons that mean a slowdown. Being idle, or set to certain clocks, is not one.
_SLOWDOWNS = {0x8: "a hardware slowdown", 0x20: "heat", 0x40: "heat", 0x80: "the power supply"}
_POWER_CAP = 0x4
_LOWERED_POWER_LIMIT = 0.9  # of the default; a busy card is often held at its default limit, and that is normal
_ACTIVE_PERCENT = 10  # a process with less has only a context on the card


class _Reading(NamedTuple):
    """One reading of the GPU's status. The numbers are shares of the time, and None means unknown."""

    utilization: float
    lost_to_throttling: float
    reasons: frozenset[str]
    has_other_processes: bool
    used_by_others: float | None


class GpuStatus(Probe):
    """Polls the GPU's status in its own thread, since a driver call can block for as long as the card is in trouble."""

    name = "the reading of the GPU's status"

    def on_setup(self) -> None:
        self._has_ended = Event()
        self._since_last_point: deque[float] = deque(maxlen=_RECENT_READINGS)
        self._utilization: float | None = None
        self._count = 0
        self._sums = [0.0] * 4  # of the four values in `_add`
        self._reasons: set[str] = set()
        self._facts: MachineFacts = {}

    def on_start(self) -> None:
        if self.run.device.is_cuda and (uuid := self.run.device.uuid()):
            thread = Thread(target=self.guarded, args=(self._watch, uuid), name="lightning-steptime GPU", daemon=True)
            thread.start()
            self.patches.callback(thread.join, _JOIN_S)
            self.patches.callback(self._has_ended.set)  # callbacks run in reverse, so this precedes the join

    def _watch(self, uuid: str) -> None:
        with ignoring_errors(ImportError):
            nvml: Any = import_module("pynvml")
            with ignoring_errors(nvml.NVMLError):  # no driver, or a part of a card (MIG), which has no utilization
                nvml.nvmlInit()  # NVML counts its users, so the shutdown below does not end the user's own use
                try:
                    card = _Card(nvml, nvml.nvmlDeviceGetHandleByUUID(uuid))
                    while not self._has_ended.wait(POLL_S):
                        self._add(card.read())
                finally:
                    nvml.nvmlShutdown()

    def _add(self, reading: _Reading) -> None:
        self._since_last_point.append(reading.utilization)
        self._count += 1
        self._reasons |= reading.reasons
        values = (reading.utilization, reading.lost_to_throttling, reading.has_other_processes, reading.used_by_others)
        self._sums = [total + (value or 0) for total, value in zip(self._sums, values, strict=True)]
        utilization, lost, with_others, by_others = (round(total / self._count, 2) for total in self._sums)
        self._facts = {
            "gpu_use": {
                "utilization": utilization,
                "lost_to_throttling": lost,
                "throttle_reasons": sorted(self._reasons),
                "with_other_processes": with_others,
                "used_by_others": None if reading.used_by_others is None and not by_others else by_others,
            }
        }

    def keys_to_log(self) -> dict[str, float]:
        if readings := [self._since_last_point.popleft() for _ in range(len(self._since_last_point))]:
            self._utilization = 100 * sum(readings) / len(readings)
        return {} if self._utilization is None else {"steptime/gpu_utilization": self._utilization}

    def facts(self) -> MachineFacts:
        return self._facts


class _Card:
    """One GPU, as NVML shows it. Only its utilization is required, since cards and drivers differ in the rest."""

    def __init__(self, nvml: Any, handle: Any) -> None:
        self._nvml = nvml
        self._handle = handle
        self._last_sample = 0

    def _ask(self, function: str, *arguments: Any) -> Any:
        """Call ``nvmlDeviceGet<function>``. Return None if this card, driver or binding does not support it."""
        with ignoring_errors(self._nvml.NVMLError, AttributeError):
            return getattr(self._nvml, f"nvmlDeviceGet{function}")(self._handle, *arguments)
        return None

    def read(self) -> _Reading:
        utilization = self._nvml.nvmlDeviceGetUtilizationRates(self._handle).gpu / 100
        reasons = self._slowdowns()
        clock = self._ask("ClockInfo", self._nvml.NVML_CLOCK_SM)
        highest = self._ask("MaxClockInfo", self._nvml.NVML_CLOCK_SM)
        lost = utilization * (1 - clock / highest) if reasons and clock and highest else 0.0
        has_others = len(self._ask("ComputeRunningProcesses") or ()) > 1
        return _Reading(utilization, lost, reasons, has_others, self._used_by_others() if has_others else None)

    def _slowdowns(self) -> frozenset[str]:
        bits = self._ask("CurrentClocksEventReasons") or self._ask("CurrentClocksThrottleReasons") or 0
        reasons = {reason for bit, reason in _SLOWDOWNS.items() if bits & bit}
        if bits & _POWER_CAP:
            limit = self._ask("EnforcedPowerLimit")
            default = self._ask("PowerManagementDefaultLimit")
            if limit and default and limit < _LOWERED_POWER_LIMIT * default:
                reasons.add("a lowered power limit")
        return frozenset(reasons)

    def _used_by_others(self) -> float | None:
        """Return the share of the time that other processes' kernels ran. In a container our own pid is not known."""
        samples = self._ask("ProcessUtilization", self._last_sample)
        if not samples:
            return None
        self._last_sample = max(sample.timeStamp for sample in samples)
        active = {sample.pid: sample.smUtil for sample in samples if sample.smUtil >= _ACTIVE_PERCENT}
        is_ours_known = any(sample.pid == os.getpid() for sample in samples)
        # If no pid is ours, the busiest process is taken to be this one.
        ours = active.get(os.getpid(), 0) if is_ours_known else max(active.values(), default=0)
        return min(1.0, float(sum(active.values()) - ours) / 100)
