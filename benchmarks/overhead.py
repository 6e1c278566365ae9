"""Added time per step, beside the peers, in shuffled rounds. docs/benchmarks.md has the commands."""

import argparse
import gc
import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytorch_lightning as pl
import torch
from torch import nn

from workloads import Discarding, Tiny, make_trainer, random_batches, steptime

WARM_UP = 20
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
    return time.perf_counter()


def fit(variant, setting, steps):
    """Seconds a step."""
    if UNDER_TRACEML:
        os.environ["TRACEML_DISABLED"] = str(int(variant != "TraceML"))
    at = (WARM_UP, WARM_UP + steps)
    model, data, options = Tiny(at), random_batches(at[1] + 1), VARIANTS[variant]()
    with tempfile.TemporaryDirectory() as folder:
        options["logger"] = Discarding(folder)
        if setting == "tensorboard":
            options |= {"logger": pl.loggers.TensorBoardLogger(folder), "log_every_n_steps": 1}
        elif setting == "ddp":
            options |= {"strategy": "ddp", "devices": 2, "use_distributed_sampler": False}
            if variant == "StepTimeCallback":  # rank 0's temporary folder may be gone before rank 1 has finished
                options["callbacks"] = [steptime.StepTimeCallback(summary=False, dirpath="lightning_logs/overhead")]
        elif setting == "model":
            model, data = Tiny(at, network=convolutions()), random_batches(at[1] + 1, (16, 3, 32, 32))
        elif setting == "gpu":
            model, data = Spinning(at, drained_clock), random_batches(at[1] + 1, pin_memory=True)
            options |= {"accelerator": "cuda", "devices": 1}
        trainer = make_trainer(**options)
        gc.collect()
        trainer.fit(model, data)
    if variant != "TraceML":
        assert not any("TraceML" in type(callback).__name__ for callback in trainer.callbacks)
    return (model.readings[1] - model.readings[0]) / steps


def timed_rounds(names, setting, steps, rounds):
    order, results = random.Random(0), {name: [] for name in names}
    for _ in range(rounds):
        for name in order.sample(names, len(names)):
            results[name].append(fit(name, setting, steps))
    if os.environ.get("LOCAL_RANK", "0") != "0":
        return
    bare = statistics.median(results["bare"])
    print(f"{setting}: a bare step takes {bare * 1e6:,.0f} us; {rounds} rounds of {steps} steps")
    for name in names[1:]:
        added = [ours - theirs for ours, theirs in zip(results[name], results["bare"], strict=True)]
        low, middle, high = (seconds * 1e6 for seconds in statistics.quantiles(added))
        print(f"{name:24}{middle:+8.0f} us ({middle / 1e6 / bare:+.2%}); quartiles {low:+.0f} to {high:+.0f}")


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
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            trainer = make_trainer(**VARIANTS[name](), logger=Discarding(folder))
            for callback in trainer.callbacks:  # its time-driven work must not run 50 times as often as it would
                if isinstance(callback, steptime.StepTimeCallback):
                    from lightning_steptime.timing import clocks

                    clocks.choose_clock = lambda *_: slowed(clocks.HostClock())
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
    defaults = {"tiny": (600, 40), "tensorboard": (300, 15), "ddp": (300, 20), "model": (25, 60), "gpu": (100, 15)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("setting", choices=[*defaults, "instructions", "under-callgrind"], nargs="?", default="tiny")
    parser.add_argument("--steps", type=int)
    parser.add_argument("--rounds", type=int)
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
