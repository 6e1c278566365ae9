"""Times the steps of one trial from inside its process, and ends that process once it has seen enough.

A trial is a short run of the user's script with some settings changed. Its first steps are a warm-up and do not count.
"""

import sys
import time
import traceback
from collections import deque
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

from lightning_steptime.base import internals
from lightning_steptime.errors import InputError
from lightning_steptime.measure.probe import Probe
from lightning_steptime.measure.probes.backward import first_root
from lightning_steptime.measure.probes.cores import emulates_half_precision
from lightning_steptime.measure.probes.flops import peak_flops, uses_tf32
from lightning_steptime.measure.run import TimedRun
from lightning_steptime.record.buckets import Row
from lightning_steptime.scripts.throwaway import Throwaway
from lightning_steptime.tuning import applying
from lightning_steptime.tuning.results import Measurement, Place
from lightning_steptime.tuning.trial import COUNT_FLOPS, LIBRARIES, Request

_WARM_UP_STEPS = 3
_MIN_STEPS = 3
_LONGEST_EPOCH = 3  # times the trial's length; a shorter epoch is waited for, to see its validation and its start
_MOST_WARM_UPS = 4  # a script that compiles again and again is timed as it is
_MAX_LOSSES = 200
_AMPERE = 8  # the first generation of GPUs with bfloat16 and TF32
_CONVOLUTIONS = (torch.nn.Conv1d, torch.nn.Conv2d, torch.nn.Conv3d, torch.nn.ConvTranspose2d)


@dataclass
class TrialState:
    """What a trial was asked to do, and what has been learnt about its script so far."""

    request: Request
    process: Throwaway
    variables: dict[str, str]
    """The environment variables that the script had set when it imported torch."""
    began: float
    """When the script started, by ``time.monotonic``."""
    has_several_devices: bool
    places: dict[str, list[Place]] = field(default_factory=dict)
    """The user's lines that make something, by its kind, such as "loader"."""


class _Moment(NamedTuple):
    """The end of a step, once the device has finished it."""

    steps: int
    samples: float
    seconds: float
    buckets: dict[str, float]


class Stopwatch(Probe):
    """Takes the times of a few steps' ends, at which it waits for the device, and the losses of all steps.

    The timed stretch begins after the warm-up, and anew after compiling. If epochs are short it runs from one epoch's
    start to a later one's, so that validation counts too. Otherwise it ends once the requested seconds have passed.
    """

    name = "the timing of the trial"

    def __init__(self, timed: TimedRun, trial: TrialState) -> None:
        super().__init__(timed.context)
        self._timed = timed
        self._trial = trial
        self._seconds = trial.request.seconds
        self._samples = 0.0
        self._losses: list[torch.Tensor] = []
        self._last_losses: deque[torch.Tensor] = deque(maxlen=_MIN_STEPS)
        self._start: _Moment | None = None
        self._epoch_starts: list[_Moment] = []
        self._epoch = 0
        self._warm_ups = 0
        self._warm_up_steps = _WARM_UP_STEPS
        self._has_compiled = False
        self._workers = 1
        self._flop_counter: FlopCounterMode | None = None

    def on_setup(self) -> None:
        if self.loop.stage == "fit":
            self.due_steps = 1
            self.patches.observe_private(internals.RUN_BACKWARD, self._before_backward)
            internals.DYNAMO_CALLBACKS.get().register_end_callback(self._after_compiling)

    def on_start(self) -> None:
        # Workers fill their queues during the first step, and until those are empty the steps wait for nothing.
        loaders = self.loop.loaders()
        self._warm_up_steps += max((each.prefetched_batches for each in loaders), default=0)
        self._workers = max([1, *(each.num_workers for each in loaders)])

    def _before_backward(self, roots: Any = (), *args: Any, **kwargs: Any) -> None:
        if kwargs.get("accumulate_grad") and (loss := first_root(roots)) is not None and loss.numel() == 1:
            (self._losses if len(self._losses) < _MAX_LOSSES else self._last_losses).append(loss.detach())

    def _after_compiling(self, *arguments: object) -> None:
        self._has_compiled = True
        self._warm_ups += self._start is not None
        if self._warm_ups < _MOST_WARM_UPS:
            self._start = None
            self._epoch_starts = []
            self._warm_up_steps = max(self._warm_up_steps, self.run.counter.steps + 2)

    def after_due_step(self, steps: int, row: Row) -> None:
        self.due_steps = steps + 1
        self._samples += row.get("samples", np.nan)
        is_new_epoch = row["epoch"] != self._epoch
        self._epoch = int(row["epoch"])
        if self._trial.request.experiment == COUNT_FLOPS:
            if steps >= _WARM_UP_STEPS:  # by then our own probes have done their arithmetic
                self._count_flops(steps)
        elif self._start is None:
            self._start = self._now() if steps >= self._warm_up_steps else None
        elif is_new_epoch and (not self._epoch_starts or self._elapsed(self._epoch_starts[0]) >= self._seconds):
            self._epoch_starts.append(self._now())
            if len(self._epoch_starts) > 1:
                self._finish(self._epoch_starts[0], self._epoch_starts[1], has_whole_epochs=True)
        elif self._has_seen_enough(self._start, steps):
            self._finish(self._start, self._now(), has_whole_epochs=False)

    def _elapsed(self, since: _Moment) -> float:
        return self.timeline.clock.now() / 1e9 - since.seconds

    def _has_seen_enough(self, start: _Moment, steps: int) -> bool:
        """Tell whether to stop within an epoch. Workers take turns, so only whole rounds of them count."""
        count = steps - start.steps
        elapsed = self._elapsed(start)
        if elapsed < self._seconds or count < _MIN_STEPS or count % self._workers:
            return False
        planned = self.loop.planned_steps(steps)
        if "epoch" not in planned and not self._epoch_starts:
            return True
        epoch_seconds = planned.get("epoch", steps) / (self._epoch + 1) * elapsed / count
        longest_epoch = _LONGEST_EPOCH * self._seconds
        is_overdue = elapsed > 3 * longest_epoch  # two epochs should have begun by now
        return epoch_seconds > longest_epoch or is_overdue

    def _now(self) -> _Moment:
        if wait := self.run.device.waiter():
            wait()
        seconds = self.timeline.clock.now() / 1e9
        return _Moment(self.run.counter.steps_done(), self._samples, seconds, self._timed.seconds_so_far())

    def _count_flops(self, steps: int) -> None:
        """Start torch's counter at the first call, and end the trial at the second, one step later."""
        if self._flop_counter is None:
            self._flop_counter = FlopCounterMode(display=False)
            self._flop_counter.__enter__()
        else:
            flops = self._flop_counter.get_total_flops()
            self._flop_counter.__exit__(None, None, None)
            self._finish(_Moment(steps - 1, 0, 0, {}), self._now(), False, flops)

    def on_end(self) -> None:
        """Time what there is of a script that is shorter than the trial."""
        if self.loop.stage != "fit":
            return
        end = self._now()
        start = self._start
        if start is None or end.steps <= start.steps:
            message = f"{self._trial.request.script.name} ends after {end.steps} steps, which is too few to time."
            self._trial.process.finish(InputError(message))
        self._finish(start, end, has_whole_epochs=self._epoch > 0, planned_steps=end.steps)

    def _finish(
        self,
        start: _Moment,
        end: _Moment,
        has_whole_epochs: bool,
        flops: float | None = None,
        planned_steps: int | None = None,
    ) -> None:
        try:
            self._trial.process.finish(self._measurement(start, end, has_whole_epochs, flops, planned_steps))
        except Exception:  # noqa: BLE001  (the guard would let the script train on)
            self._trial.process.finish(RuntimeError(f"The trial's timing failed:\n{traceback.format_exc()}"))

    def _measurement(
        self, start: _Moment, end: _Moment, has_whole_epochs: bool, flops: float | None, planned_steps: int | None
    ) -> Measurement:
        report = self._timed.report_so_far()
        steps = end.steps - start.steps
        step_seconds = (end.seconds - start.seconds) / steps
        spent = {name: seconds - start.buckets.get(name, 0) for name, seconds in end.buckets.items()}
        warm_up = sum(start.buckets.values()) - start.buckets.get("setup", 0)
        trained = sum(end.buckets.values()) - end.buckets.get("setup", 0)
        samples = (end.samples - start.samples) / steps
        memory = report.memory.get("device") or report.memory.get("host", {})
        measurement = Measurement(
            step_seconds=step_seconds,
            one_off_seconds=max(0.0, warm_up - start.steps * step_seconds),
            planned_steps=planned_steps or self.loop.planned_steps(end.steps).get("run"),
            samples_per_step=samples if samples > 0 else None,
            has_whole_epochs=has_whole_epochs,
            shares={name: seconds / (sum(spent.values()) or 1) for name, seconds in spent.items()},
            settings=report.settings,
            losses=[float(loss) for loss in (*self._losses, *self._last_losses)],
            startup_seconds=max(0.0, time.monotonic() - self._trial.began - trained),
            peak_memory_bytes=memory.get("peak_bytes"),
            flops_per_step=flops,
            peak_flops=peak_flops(self.run),
            is_compiled=self._has_compiled,
            has_several_devices=self._trial.has_several_devices,
            places=self._trial.places,
            variables=self._trial.variables,
            libraries=[name for name in LIBRARIES if name in sys.modules],
        )
        self._describe_possibilities(measurement)
        return measurement

    def _describe_possibilities(self, measurement: Measurement) -> None:
        """Note what decides which settings can apply."""
        device = self.run.device
        model = self.loop.model()
        loaders = self.loop.loaders()
        groups = [(each, group) for each in self.loop.optimizers() for group in each.param_groups]
        weights = [layer.weight for layer in model.modules() if isinstance(layer, torch.nn.Conv2d)]
        is_recent_gpu = device.is_cuda and device.generation() >= _AMPERE
        measurement.model = type(model).__name__
        measurement.is_on_gpu = device.is_cuda
        measurement.batch_size = loaders[0].batch_size if loaders else None
        measurement.reads_a_stream = any(loader.reads_a_stream for loader in loaders)
        measurement.can_fuse = any(type(each) in applying.FUSABLE and not group.get("fused") for each, group in groups)
        measurement.has_fast_bfloat16 = is_recent_gpu if device.is_cuda else not emulates_half_precision("bf16-mixed")
        measurement.could_use_tf32 = is_recent_gpu and not uses_tf32()
        measurement.has_convolutions = any(isinstance(layer, _CONVOLUTIONS) for layer in model.modules())
        measurement.uses_cudnn_benchmark = bool(torch.backends.cudnn.benchmark)
        measurement.could_use_channels_last = any(
            not weight.is_contiguous(memory_format=torch.channels_last) for weight in weights
        )
