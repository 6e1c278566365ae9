"""Times the steps of one trial from inside its process, and ends that process once it has seen enough.

`tune` compares settings by trials. A trial is a short run of the user's script, in a throwaway process, with some
settings changed. Its result is a ``Measurement``: the time of a step, the losses (to see whether a setting has changed
the training), and facts about the model that decide which other settings are worth a trial.

The first steps are a warm-up and do not count. The stretch that is timed after them is one of these:

- Whole epochs, if epochs are short, so that validation and the loaders' restarts have their true share of the time.
- Otherwise, the steps of about the requested number of seconds.
- All the remaining steps, if the script ends sooner.

A special trial, ``COUNT_FLOPS``, counts the floating-point operations of one step instead.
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
_LONGEST_SHORT_EPOCH = 3  # times the requested seconds
_MOST_WARM_UPS = 4  # a script that compiles again and again is timed as it is
_MAX_FIRST_LOSSES = 200
_AMPERE = 8  # the first generation of GPUs with bfloat16 and TF32
_CONVOLUTIONS = (torch.nn.Conv1d, torch.nn.Conv2d, torch.nn.Conv3d, torch.nn.ConvTranspose2d)


@dataclass
class TrialState:
    """What a trial was asked to do, and what has been learnt about its script so far."""

    request: Request
    process: Throwaway
    """The trial's process. Its ``finish`` hands a result or an error to `tune` and exits, so it never returns."""
    variables: dict[str, str]
    """The environment variables that the script had set when it imported torch."""
    began: float
    """When the script started, by ``time.monotonic``."""
    has_several_devices: bool
    places: dict[str, list[Place]] = field(default_factory=dict)
    """The user's lines that make a loader, an optimizer or a Trainer, under keys such as "loader"."""


class _Moment(NamedTuple):
    """The run's totals at the end of a step, once the device has finished that step."""

    steps: int
    samples: float
    seconds: float
    """The clock's reading. Only the difference between two readings has a meaning."""
    buckets: dict[str, float]
    """The seconds so far in each phase of the run, such as "data" or "setup"."""


class Stopwatch(Probe):
    """The probe that times a trial.

    ``TimedRun`` calls the ``on_`` methods, and calls ``after_due_step`` once the count of steps reaches ``due_steps``.
    The probe waits for the device only when it takes a ``_Moment``, so the steps in between run as they usually do.
    """

    name = "the timing of the trial"

    def __init__(self, timed: TimedRun, trial: TrialState) -> None:
        super().__init__(timed.context)
        self._timed = timed
        self._trial = trial
        self._requested_s = trial.request.seconds
        self._samples = 0.0
        self._first_losses: list[torch.Tensor] = []
        self._last_losses: deque[torch.Tensor] = deque(maxlen=_MIN_STEPS)
        self._start: _Moment | None = None  # the end of the warm-up, or None during the warm-up
        self._epoch_starts: list[_Moment] = []  # at most two, each taken at the end of an epoch's first step
        self._epoch: int | None = None
        self._epochs_seen = 0  # a resumed run does not begin at epoch 0
        self._restarts = 0  # the compilations that came after a warm-up had ended
        self._warm_up_until_step = _WARM_UP_STEPS
        self._has_compiled = False
        # The most workers that a loader has. A loader without workers counts as having one.
        self._workers = 1
        self._flop_counter: FlopCounterMode | None = None

    def on_setup(self) -> None:
        if self.loop.stage == "fit":
            self.due_steps = 1
            self.patches.observe_private(internals.RUN_BACKWARD, self._before_backward)
            internals.DYNAMO_CALLBACKS.get().register_end_callback(self._after_compiling)

    def on_start(self) -> None:
        # Workers fill their queues during the first step, and until those are empty the steps wait for nothing.
        # Such steps would hide a slow loader, so they belong to the warm-up.
        loaders = self.loop.loaders()
        self._warm_up_until_step += max((each.prefetched_batches for each in loaders), default=0)
        self._workers = max([1, *(each.num_workers for each in loaders)])

    def _before_backward(self, roots: Any = (), *args: Any, **kwargs: Any) -> None:
        """Keep the loss of a backward pass. The arguments are those of autograd's engine.

        The first losses are for comparing trials, and the last few show whether the loss has stayed finite.
        They stay tensors until the end, since reading one would wait for the GPU.
        """
        # `accumulate_grad` is true for `loss.backward()`, and false for `torch.autograd.grad`.
        if kwargs.get("accumulate_grad") and (loss := first_root(roots)) is not None and loss.numel() == 1:
            (self._first_losses if len(self._first_losses) < _MAX_FIRST_LOSSES else self._last_losses).append(
                loss.detach()
            )

    def _after_compiling(self, *arguments: object) -> None:
        """Go back to warming up, since the time of a compilation by ``torch.compile`` must not count as step time."""
        self._has_compiled = True
        self._restarts += self._start is not None
        if self._restarts < _MOST_WARM_UPS:
            self._start = None
            self._epoch_starts = []
            # The counter has only finished steps, so the warm-up lasts for the step that compiled and one more.
            self._warm_up_until_step = max(self._warm_up_until_step, self.run.counter.steps + 2)

    def after_due_step(self, steps: int, row: Row) -> None:
        """Take the trial forward after each step: end the warm-up, note an epoch's start, or finish."""
        self.due_steps = steps + 1
        self._samples += row.get("samples", np.nan)
        is_new_epoch = row["epoch"] != self._epoch
        self._epoch = int(row["epoch"])
        self._epochs_seen += is_new_epoch
        if self._trial.request.experiment == COUNT_FLOPS:
            if steps >= _WARM_UP_STEPS:  # by then our own probes have done their arithmetic
                self._count_flops(steps)
        elif self._start is None:  # still warming up
            self._start = self._now() if steps >= self._warm_up_until_step else None
        elif is_new_epoch and (not self._epoch_starts or self._elapsed(self._epoch_starts[0]) >= self._requested_s):
            # Whole epochs are timed from the first start of an epoch after the warm-up, up to the first start that is
            # at least the requested seconds later. With 1 s requested and epochs of 0.4 s, that makes three epochs.
            self._epoch_starts.append(self._now())
            if len(self._epoch_starts) > 1:
                self._finish(self._epoch_starts[0], self._epoch_starts[1], has_whole_epochs=True)
        elif self._has_seen_enough(self._start, steps):
            self._finish(self._start, self._now(), has_whole_epochs=False)

    def _elapsed(self, since: _Moment) -> float:
        return self.timeline.clock.now() / 1e9 - since.seconds

    def _has_seen_enough(self, start: _Moment, steps: int) -> bool:
        """Tell whether to stop within an epoch, and time the steps since the end of the warm-up."""
        timed_steps = steps - start.steps
        elapsed_s = self._elapsed(start)
        # Only whole rounds of the workers count: with 4 slow workers, one step may wait long and the next 3 not at all.
        if elapsed_s < self._requested_s or timed_steps < _MIN_STEPS or timed_steps % self._workers:
            return False
        # That is enough steps. What remains is whether epochs are so short that whole ones are worth waiting for.
        planned = self.loop.planned_steps(steps)  # "epoch", if known, is the count of steps at which this epoch ends
        if "epoch" not in planned and not self._epoch_starts:  # nothing shows that an epoch will ever end
            return True
        # If the third epoch ends at step 300, an epoch has 100 steps, and takes 100 times the mean step so far.
        # Where the epoch's end is not known, the steps so far stand in for it, which gives a low estimate.
        epoch_s = planned.get("epoch", steps) / self._epochs_seen * elapsed_s / timed_steps
        longest_short_epoch_s = _LONGEST_SHORT_EPOCH * self._requested_s
        is_overdue = elapsed_s > 3 * longest_short_epoch_s  # two short epochs should have begun by now
        return epoch_s > longest_short_epoch_s or is_overdue

    def _now(self) -> _Moment:
        """Wait for the device to finish its queued work, and return the totals."""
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
            # This trial is not for timing, so its start is a placeholder that makes the stretch one step long.
            start = _Moment(steps=steps - 1, samples=0, seconds=0, buckets={})
            self._finish(start, self._now(), has_whole_epochs=False, flops=flops)

    def on_end(self) -> None:
        """Time what there is of a script that is shorter than the trial."""
        if self.loop.stage != "fit":
            return
        end = self._now()
        start = self._start
        if start is None or end.steps <= start.steps:
            message = f"{self._trial.request.script.name} ends after {end.steps} steps, which is too few to time."
            self._trial.process.finish(InputError(message))
        self._finish(start, end, has_whole_epochs=self._epochs_seen > 1, planned_steps=end.steps)

    def _finish(
        self,
        start: _Moment,
        end: _Moment,
        has_whole_epochs: bool,
        flops: float | None = None,
        planned_steps: int | None = None,
    ) -> None:
        """Exit the process with the measurement of the stretch from ``start`` to ``end``.

        An error exits it too. If the error were raised, the guard around each probe would only switch this probe off,
        and the script would train on to its end.
        """
        try:
            self._trial.process.finish(self._measurement(start, end, has_whole_epochs, flops, planned_steps))
        except Exception:  # noqa: BLE001  (handed to `tune`)
            self._trial.process.finish(RuntimeError(f"The trial's timing failed:\n{traceback.format_exc()}"))

    def _measurement(
        self, start: _Moment, end: _Moment, has_whole_epochs: bool, flops: float | None, planned_steps: int | None
    ) -> Measurement:
        report = self._timed.report_so_far()
        steps = end.steps - start.steps
        step_seconds = (end.seconds - start.seconds) / steps
        spent = {name: seconds - start.buckets.get(name, 0) for name, seconds in end.buckets.items()}
        # Both are counted from the end of the set-up.
        warm_up_s = sum(start.buckets.values()) - start.buckets.get("setup", 0)
        trained_s = sum(end.buckets.values()) - end.buckets.get("setup", 0)
        samples = (end.samples - start.samples) / steps  # NaN if a step's number of samples was not known
        memory = report.memory.get("device") or report.memory.get("host", {})
        measurement = Measurement(
            step_seconds=step_seconds,
            # If 5 steps of warm-up took 30 s and a later step takes 1 s, then 25 s are paid only once.
            one_off_seconds=max(0.0, warm_up_s - start.steps * step_seconds),
            planned_steps=planned_steps or self.loop.planned_steps(end.steps).get("run"),
            samples_per_step=samples if samples > 0 else None,
            has_whole_epochs=has_whole_epochs,
            shares={name: seconds / (sum(spent.values()) or 1) for name, seconds in spent.items()},
            settings=report.settings,
            losses=[float(loss) for loss in (*self._first_losses, *self._last_losses)],
            startup_seconds=max(0.0, time.monotonic() - self._trial.began - trained_s),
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
        """Add the facts about the model, the loaders and the device from which `tune` picks the settings to try."""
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
