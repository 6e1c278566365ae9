"""The workload of ``selftest``: a small Trainer run with costs of known length, and independent ways to time it."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.plugins.environments import LightningEnvironment  # type: ignore[attr-defined]
from torch.utils.data import DataLoader

from lightning_steptime.base.device import Device
from lightning_steptime.lightning.step_time_callback import StepTimeCallback
from lightning_steptime.measure.clock import clocks
from lightning_steptime.measure.sections import section
from lightning_steptime.report.model import Report

LIGHTNING_VERSION = vars(pl)["__version__"]
PHASES = ("forward", "backward", "optimizer")
_CALIBRATION_CYCLES = 100_000_000


@dataclass(frozen=True)
class Costs:
    """The milliseconds added to each step. The phases and ``side_stream`` are kernels, and the rest is host work."""

    forward: float = 10
    backward: float = 20
    optimizer: float = 5
    data: float = 0
    host: float = 0
    side_stream: float = 0
    syncs: bool = False
    """Whether ``.item()`` comes between the forward kernel and the host's work."""


@dataclass(frozen=True)
class Outcome:
    """One run's report, if it had a ``StepTimeCallback``, and the host's time for each step."""

    report: Report
    step_ms: list[float]
    wall_seconds: float


def hold_host(ms: float) -> None:
    """Keep the host busy for that long. A sleep might overshoot."""
    now = clocks.host_time()
    until = now() + ms * 1e6
    while now() < until:
        pass


class Workload:
    """Runs training steps with known costs on one device."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self._now = clocks.host_time()
        self._cycles_per_ms = 1.0
        if device.is_cuda:
            for _ in range(5):  # until the GPU's clock has ramped up
                self._cycles_per_ms = _CALIBRATION_CYCLES / self._timed_ms(lambda: device.spin(_CALIBRATION_CYCLES))

    def kernel(self, ms: float) -> None:
        """Give the device that much work: a GPU queues it, and a CPU does it at once."""
        with torch.profiler.record_function("selftest kernel"):
            if self.device.is_cuda:
                self.device.spin(round(ms * self._cycles_per_ms))
            else:
                hold_host(ms)

    def synchronized_ms(self, ms: float) -> float:
        """Return a kernel's least time by the host's clock, with the device waited for before and after."""
        return min(self._timed_ms(lambda: self.kernel(ms)) for _ in range(5))

    def _timed_ms(self, work: Callable[[], None]) -> float:
        self.drain()
        began = self._now()
        work()
        self.drain()
        return (self._now() - began) / 1e6

    def drain(self) -> None:
        if self.device.is_cuda:
            self.device.synchronize()

    def fit(self, costs: Costs, steps: int, with_us: bool = True) -> Outcome:
        """Train for that many steps. ``with_us`` says whether the Trainer has a ``StepTimeCallback``."""
        timer = StepTimeCallback(summary=False)
        watch = _Stopwatch(self)
        device = self.device.torch_device
        trainer = pl.Trainer(
            accelerator=device.type,
            devices=[device.index or 0] if device.type == "cuda" else 1,
            max_epochs=1,
            callbacks=[watch, timer] if with_us else [watch],
            plugins=[LightningEnvironment()],  # also inside a cluster's job
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )

        def collate(samples: list[int]) -> int:
            hold_host(costs.data)
            return 0

        batches: DataLoader[int] = DataLoader(range(steps), collate_fn=collate)  # type: ignore[arg-type]
        trainer.fit(_Planted(self, costs), batches)
        step_ms = [(later - earlier) / 1e6 for earlier, later in pairwise(watch.step_times)]
        return Outcome(timer.report(), step_ms, wall_seconds=(watch.ended - watch.began) / 1e9)

    def profiled(self, costs: Costs, steps: int) -> tuple[Report, dict[str, float]]:
        """Return our report, and each phase's median milliseconds by ``torch.profiler`` for the same steps."""
        kinds = torch.profiler.ProfilerActivity
        with torch.profiler.profile(activities=[kinds.CUDA if self.device.is_cuda else kinds.CPU]) as profile:
            report = self.fit(costs, steps).report
        name = "spin_kernel" if self.device.is_cuda else "selftest kernel"
        kernels = [event for event in profile.events() or () if name in event.name]
        ranges = sorted((event.time_range.start, event.time_range.end) for event in kernels)
        if len(ranges) != steps * len(PHASES):  # only their order tells which kernel is which phase's
            return report, {}
        lengths = [(end - start) / 1000 for start, end in ranges]
        return report, {phase: statistics.median(lengths[index :: len(PHASES)]) for index, phase in enumerate(PHASES)}


class _Stopwatch(pl.Callback):
    """Times a run independently. It waits for the device before the third step and after the last."""

    def __init__(self, workload: Workload) -> None:
        self._workload = workload
        self._now = clocks.host_time()
        self.step_times: list[int] = []
        self.began = 0
        self.ended = 0

    def setup(self, *args: Any, **kwargs: Any) -> None:
        self._workload.drain()
        self.began = self._now()

    def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if batch_idx in (1, trainer.num_training_batches - 1):
            self._workload.drain()
        if batch_idx:
            self.step_times.append(self._now())

    def on_fit_end(self, *args: Any) -> None:
        self.ended = self._now()


class _Planted(pl.LightningModule):
    """A module with one weight, whose steps take the given costs."""

    def __init__(self, workload: Workload, costs: Costs) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))
        self._workload = workload
        self._costs = costs

    def training_step(self, batch: Any, batch_idx: int) -> torch.Tensor:
        workload = self._workload
        costs = self._costs
        if costs.side_stream:
            with workload.device.on_side_stream(), section("side stream"):
                workload.kernel(costs.side_stream)
        workload.kernel(costs.forward)
        loss = self.weight * 1
        if costs.syncs:
            loss.item()
        hold_host(costs.host)
        loss.register_hook(lambda gradient: workload.kernel(costs.backward))
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        optimizer = torch.optim.SGD(self.parameters(), 0.01)
        optimizer.register_step_post_hook(lambda *_: self._workload.kernel(self._costs.optimizer))
        return optimizer
