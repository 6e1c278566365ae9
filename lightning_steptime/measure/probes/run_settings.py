"""Records a run's versions and settings as plain data, such as ``{"precision": "bf16-mixed", "num_workers": [4]}``.

A run is diagnosed from its record, perhaps long after it has ended, when the model and the loaders are gone. The advice
must still fit the run: it must not suggest ``fused=True`` for an optimizer that already has it, for example.

Two more facts are recorded: whether autograd's anomaly detection was on, and how busy torch's own threads were.
"""

import os
import platform
import sys
import time
from threading import get_native_id
from typing import Any

import torch

from lightning_steptime import __version__
from lightning_steptime.base.device import Device
from lightning_steptime.measure.loop import Loop
from lightning_steptime.measure.probe import Probe
from lightning_steptime.measure.probes.cores import cores_per_rank, emulates_half_precision, processor_name
from lightning_steptime.measure.tracing.frames import UserCode
from lightning_steptime.record.buckets import Row
from lightning_steptime.record.schema import SettingFacts, Settings


class RunSettings(Probe):
    """The probe that records the settings.

    The run calls ``on_start`` as the first epoch begins, ``after_due_step`` once it has made ``due_steps`` steps, and
    ``facts`` before each save of the record. The recorder keeps the dictionary of settings that ``facts`` gave it, so
    that dictionary is replaced, and never changed in place.
    """

    name = "the record of settings"

    def on_setup(self) -> None:
        self._facts: SettingFacts = {"detect_anomaly": False}

    def on_start(self) -> None:
        self._facts["settings"] = _describe(self.loop, self.run.device)
        self._cpu_times = time.process_time(), time.thread_time()
        self.due_steps = 2

    def after_due_step(self, steps: int, row: Row) -> None:
        """Read the precision and the gradient accumulation again, after the second step.

        In a hand-written loop both are inferred from what the loop does, and its first update may not show them.
        A loop that updates ``if i % 4 == 0``, for one, makes its first update after a single batch.
        """
        self.due_steps = Probe.due_steps  # the default, which is infinity: no further call is due
        self._facts["settings"] = self._facts["settings"] | _precision(self.loop, self.run.device)
        if batches := self.loop.settings().get("accumulate_grad_batches"):
            self._facts["settings"] = self._facts["settings"] | {"accumulate_grad_batches": batches}

    def facts(self) -> SettingFacts:
        # A script may switch anomaly detection on and off, so one sighting is kept.
        self._facts["detect_anomaly"] |= self.loop.stage == "fit" and torch.is_anomaly_enabled()
        settings = self._facts.get("settings", {})  # empty until `on_start`
        if settings and (batches_by_shape := self.run.counter.shapes.copy()):
            usual_shape = list(max(batches_by_shape, key=batches_by_shape.__getitem__))
            self._facts["settings"] = settings | {"batch_size": usual_shape[0], "batch_shape": usual_shape}
        # More threads than cores do harm only if the threads are busy. So the rule that reports them needs the share of
        # the process's CPU time that was spent outside the training thread. `thread_time` is the calling thread's, so
        # only the training thread can take this reading.
        has_more_threads_than_cores = settings.get("threads", 0) > settings.get("cores_per_rank", 1)
        if has_more_threads_than_cores and get_native_id() == self.timeline.thread:
            process_at_start, thread_at_start = self._cpu_times
            process_s = time.process_time() - process_at_start
            training_thread_s = time.thread_time() - thread_at_start
            self._facts["other_threads_share"] = round(1 - training_thread_s / process_s, 1) if process_s else 0
        return self._facts


def _describe(loop: Loop, device: Device) -> Settings:
    """Return the settings that only this kind of loop knows, such as its strategy, and those that every run has."""
    settings = loop.settings()
    loaders = loop.loaders()
    optimizers = loop.optimizers()
    is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    settings |= {
        "lightning_steptime": __version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "device": device.name,
        "cores_per_rank": cores_per_rank(settings.get("local_ranks", 1), loop.world_size),
        "module": type(loop.model()).__name__,
        "backend": str(torch.distributed.get_backend()) if is_distributed else "",
        "replicas": loop.replicas(),  # the ranks that train on different data
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "num_workers": [loader.num_workers for loader in loaders],
        "persistent_workers": [loader.persistent_workers for loader in loaders],
        "prefetched_batches": max((each.prefetched_batches for each in loaders), default=0),
        "pins_memory": all(loader.pin_memory for loader in loaders),
        "launch_blocking": device.is_cuda and os.environ.get("CUDA_LAUNCH_BLOCKING", "0") not in ("", "0"),
        "fused_optimizer": any(group.get("fused") for each in optimizers for group in each.param_groups),
        "unfused_optimizers": sorted({type(each).__name__ for each in optimizers if _could_be_fused(each, device)}),
        # Torch's threads for work on the CPU. They are not judged in a run on another device, which 0 stands for.
        "threads": torch.get_num_threads() if device.torch_device.type == "cpu" else 0,
    }
    if script := _script():
        settings["script"] = script
    if processor := processor_name():
        settings["processor"] = processor
    return settings | _precision(loop, device)


def _precision(loop: Loop, device: Device) -> Settings:
    """Return the precision, such as "bf16-mixed", and for 16 bits without CUDA whether the CPU has to emulate them."""
    precision = loop.precision()
    settings: Settings = {"precision": precision}
    if not device.is_cuda and "16" in precision:
        settings["emulates_half_precision"] = emulates_half_precision(precision)
    return settings


def _script() -> str | None:
    """Return the user's script as it follows ``python`` in the command, such as "train.py" or "-m project.train".

    The arguments are left out, since they may hold a secret. The result is None unless the main module is a Python file
    of the user's own. It is None in a notebook, for example, or under an installed command.
    """
    main = sys.modules["__main__"]
    path = getattr(main, "__file__", None)
    if not path or not UserCode([]).owns("__main__", path) or not path.endswith(".py"):
        return None
    spec = getattr(main, "__spec__", None)  # None for a script that was run by its path
    return f"-m {spec.name.removesuffix('.__main__')}" if spec else UserCode([]).shortened(path)


def _could_be_fused(optimizer: Any, device: Device) -> bool:
    """Tell whether ``fused=True`` may be suggested for this optimizer.

    That is so only for torch's own Adam and AdamW, and not for a subclass, which may have another constructor or step.
    Torch refuses ``fused`` beside ``foreach=True`` or ``differentiable=True``, and for weights that are not floats.
    """
    is_adam = type(optimizer) in (torch.optim.Adam, torch.optim.AdamW)
    if not is_adam or device.torch_device.type not in ("cpu", "cuda"):
        return False
    return all(
        not (group.get("fused") or group.get("foreach") or group.get("differentiable"))
        and all(each.is_floating_point() for each in group["params"])
        for group in optimizer.param_groups
    )
