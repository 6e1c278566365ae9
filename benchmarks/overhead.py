"""Added time per step, beside the peers, in shuffled turns. docs/benchmarks.md has the commands."""

import argparse
import gc
import os
import random
import re
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from pathlib import Path

import numpy as np
import pytorch_lightning as pl
import torch
from torch import nn

from workloads import Discarding, Tiny, make_trainer, random_batches, steptime

from lightning_steptime.measure.clock import clocks  # isort: skip  (workloads has put it on the path)
from lightning_steptime.base.device import Device  # isort: skip
from lightning_steptime.measure import watchdog

WARM_UP = 20
BATCHES = 20
UNDER_TRACEML = any(name.startswith("TRACEML_") for name in os.environ)


def traceml():
    from traceml_ai.integrations import lightning

    lightning.init()
    return lightning.TraceMLCallback()


def monitors():
    return [pl.callbacks.ThroughputMonitor(lambda batch: len(batch[0])), pl.callbacks.LearningRateMonitor("step")]


VARIANTS = {
    "bare": dict,
    "empty Callback": lambda: {"callbacks": [pl.Callback()]},
    "StepTimeCallback": lambda: {"callbacks": [steptime.StepTimeCallback(summary=False)]},
    "LRScheduleCheck": lambda: {"callbacks": [steptime.LRScheduleCheck()]},
    "SimpleProfiler": lambda: {"profiler": pl.profilers.SimpleProfiler(tempfile.gettempdir(), "discarded")},
    "Throughput+LR monitors": lambda: {"callbacks": monitors()},
    **({"TraceML": lambda: {"callbacks": [traceml()]}} if UNDER_TRACEML else {}),
}
OURS = ["bare", "StepTimeCallback"]


def convolutions():
    blocks = [(nn.Conv2d(a, b, 3, padding=1), nn.BatchNorm2d(b), nn.ReLU()) for a, b in ((3, 32), (32, 32), (32, 32))]
    return nn.Sequential(*(layer for block in blocks for layer in block))


class Spinning(Tiny):
    """20 ms of GPU work in each step."""

    cycles = None

    def forward(self, inputs):
        torch.cuda._sleep(self.cycles)
        return super().forward(inputs)


def drained_clock():
    torch.cuda.synchronize()
    return clocks.host_time()() / 1e9


class Contestant(threading.Thread):
    """One long fit that runs only in its turns, so that all variants meet the machine in the same moods."""

    def __init__(self, variant, setting, steps, rounds, folder):
        super().__init__(daemon=True)
        self.variant, self.setting, self.folder = variant, setting, folder
        self.at = range(WARM_UP, WARM_UP + steps * rounds + 1, steps)
        self.clock = drained_clock if setting == "gpu" else time.process_time
        self.go, self.done = threading.Semaphore(0), threading.Semaphore(0)
        self.start()

    def take_turn(self):
        """Seconds a step."""
        if UNDER_TRACEML:
            os.environ["TRACEML_DISABLED"] = str(int(self.variant != "TraceML"))
        start = self.clock()
        self.go.release()
        self.done.acquire()
        return (self.clock() - start) / self.at.step

    def wait_for_turn(self):
        self.done.release()
        self.go.acquire()

    def run(self):
        self.go.acquire()
        try:
            self.fit()
        except BaseException:  # noqa: BLE001
            traceback.print_exc()
            os._exit(1)
        self.done.release()

    def fit(self):
        batches, options = self.at[-1] + 1, {"logger": Discarding(self.folder), **VARIANTS[self.variant]()}
        model, data = Tiny(self.at, self.wait_for_turn), random_batches(batches)
        if self.setting == "tensorboard":
            options |= {"logger": pl.loggers.TensorBoardLogger(self.folder), "log_every_n_steps": 1}
        elif self.setting == "ddp":
            options |= {"strategy": "ddp", "devices": 2, "use_distributed_sampler": False}
        elif self.setting == "model":
            model, data = Tiny(self.at, self.wait_for_turn, convolutions()), random_batches(batches, (16, 3, 32, 32))
        elif self.setting == "gpu":
            model, data = Spinning(self.at, self.wait_for_turn), random_batches(batches, pin_memory=True)
            options |= {"accelerator": Device.named("cuda").torch_device.type, "devices": 1}
        trainer = make_trainer(**options)
        trainer.fit(model, data)
        assert any("TraceML" in type(each).__name__ for each in trainer.callbacks) == (self.variant == "TraceML")


def timed_rounds(names, setting, steps, rounds):
    order, results = random.Random(0), {name: [] for name in names}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        contestants = [Contestant(name, setting, steps, rounds, folder) for name in names]
        for _ in range(rounds + 2):  # the first turn starts the fit, and the last ends it
            for contestant in order.sample(contestants, len(names)):
                results[contestant.variant].append(contestant.take_turn())
    if os.environ.get("LOCAL_RANK", "0") != "0":
        return
    # Means over batches of turns, so that work done only every few hundred steps is counted.
    batches = {name: np.reshape(turns[1:-1], (BATCHES, -1)).mean(axis=1) * 1e6 for name, turns in results.items()}
    bare = batches["bare"].mean()
    print(f"{setting}: a bare step takes {bare:,.0f} us; {rounds} turns of {steps} steps")
    for name in names[1:]:
        added = batches[name] - batches["bare"]
        error = 2 * added.std(ddof=1) / BATCHES**0.5
        print(f"{name:24}{added.mean():+8.0f} us +- {error:.0f} ({added.mean() / bare:+.2%} +- {error / bare:.2%})")
    if setting == "gpu" and (added.mean() - error) / bare > 0.005:
        sys.exit("That is over the target of 0.5%.")


def count_instructions(names, steps):
    """One process under callgrind, which counts only between the two readings of each fit."""
    with tempfile.TemporaryDirectory() as folder:
        valgrind = ["valgrind", "--tool=callgrind", "--instr-atstart=no", f"--callgrind-out-file={folder}/out"]
        command = [*valgrind, sys.executable, __file__, "under-callgrind", "--steps", str(steps)]
        subprocess.run(command, check=True, capture_output=True, env={**os.environ, "PYTHONHASHSEED": "0"})
        dumps = [Path(folder, f"out.{number + 1}").read_text() for number in range(len(names))]
    counts = [int(re.search(r"^totals: (\d+)", dump, re.MULTILINE)[1]) / steps for dump in dumps]
    print(f"a bare step takes {counts[0]:,.0f} instructions; {steps} steps")
    for name, count in zip(names[1:], counts[1:], strict=True):
        print(f"{name:24}{count - counts[0]:+10,.0f}")


def under_callgrind(names, steps):
    def switch():
        for flag in next(flags):
            subprocess.run(["callgrind_control", flag, str(os.getpid())], check=True, capture_output=True)

    flags = iter([["--instr=on"], ["--dump", "--instr=off"]] * len(names))
    watchdog.STALL_S, watchdog.POLL_S = 50 * watchdog.STALL_S, 50 * watchdog.POLL_S
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            trainer = make_trainer(**VARIANTS[name](), logger=Discarding(folder))
            for callback in trainer.callbacks:  # its time-driven work must not run 50 times as often as it would
                if isinstance(callback, steptime.StepTimeCallback):
                    clocks.choose_clock = lambda *_: slowed(clocks.HostClock(time.perf_counter_ns))
            gc.collect()
            trainer.fit(Tiny((WARM_UP, WARM_UP + steps), switch), random_batches(WARM_UP + steps + 1))


def slowed(clock):
    clock.now = lambda: time.perf_counter_ns() // 50
    return clock


def calibrate_gpu():
    for _ in range(3):
        start = drained_clock()
        torch.cuda._sleep(10**9)
        Spinning.cycles = int(10**9 * 0.02 / (drained_clock() - start))
    print(torch.cuda.get_device_name())


if __name__ == "__main__":
    defaults = {"tiny": (25, 1200), "tensorboard": (25, 200), "ddp": (25, 300), "model": (1, 3000), "gpu": (20, 60)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("setting", choices=[*defaults, "instructions", "under-callgrind"], nargs="?", default="tiny")
    parser.add_argument("--steps", type=int)
    parser.add_argument("--rounds", type=int, help=f"a multiple of {BATCHES}")
    arguments = parser.parse_args()
    steps, rounds = defaults.get(arguments.setting, (1024, 1))
    steps, rounds = arguments.steps or steps, arguments.rounds or rounds
    if arguments.setting == "gpu":
        calibrate_gpu()
    if arguments.setting == "instructions":
        count_instructions(list(VARIANTS), steps)
    elif arguments.setting == "under-callgrind":
        under_callgrind(list(VARIANTS), steps)
    else:
        peers = {
            "tiny": list(VARIANTS),
            "tensorboard": [*OURS, "Throughput+LR monitors"],
            "ddp": [*OURS, "LRScheduleCheck"],
        }
        timed_rounds(peers.get(arguments.setting, OURS), arguments.setting, steps, rounds)
