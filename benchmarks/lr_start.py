"""How long LRScheduleCheck delays the first step of a model with 1 GB of weights, and whether a child is left."""

import os
import statistics
import sys
import time
from pathlib import Path

import torch
from torch.optim import lr_scheduler as schedulers

from workloads import Tiny, make_trainer, random_batches, steptime

UPDATES = 100_000
PARENT = os.getpid()


def linear(step, total=UPDATES):
    return max(0, min(step / 1000, (total - step) / (total - 1000)))


def only_in_a_replay(action, from_step=30):
    def factor(step):
        if step >= from_step and os.getpid() != PARENT:
            action()
        return linear(step)

    return factor


def spin():
    while True:
        pass


def counting():
    calls = []
    return lambda step: calls.append(step) or linear(len(calls) - 1)


def by(factor):
    return lambda optimizer: schedulers.LambdaLR(optimizer, factor)


SCHEDULES = {
    "OneCycleLR (no child)": lambda optimizer: schedulers.OneCycleLR(optimizer, 0.1, UPDATES),
    "a lambda": by(linear),
    "a lambda of half the length": by(lambda step: linear(step, UPDATES // 2)),
    "a function with state": lambda optimizer: by(counting())(optimizer),
    "slower at every step": by(lambda step: linear(step) + 0 * sum(range(step))),
    "1 / 10 ** (step // 8)": by(lambda step: 1 / 10 ** (step // 8)),
    "loops for ever": by(only_in_a_replay(spin)),
    "loops for ever past the run": by(only_in_a_replay(spin, 2 * UPDATES)),
    "sleeps": by(only_in_a_replay(lambda: time.sleep(1000))),
    "takes memory without end": by(only_in_a_replay(lambda: list(iter(lambda: bytearray(1 << 20), None)))),
    "exits": by(only_in_a_replay(lambda: os._exit(1))),
}


class Stopwatch(steptime.LRScheduleCheck):
    """Adds up the time in the check's hooks up to the first step."""

    seconds = 0.0

    def __getattribute__(self, name):
        hook = super().__getattribute__(name)
        if name not in ("setup", "on_fit_start", "on_train_start", "on_train_batch_start"):
            return hook

        def timed(*args, **kwargs):
            began = time.perf_counter()
            hook(*args, **kwargs)
            self.seconds += time.perf_counter() - began

        return timed


class Large(Tiny):
    def __init__(self):
        super().__init__()
        self.ballast = torch.nn.ParameterList(torch.ones(1 << 20) for _ in range(256))

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.1, momentum=0.9)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": self.schedule(optimizer), "interval": "step"}}

    def on_train_batch_end(self, *args):
        self.trainer.should_stop = True


model = Large()
sys.stderr = open(os.devnull, "w")  # noqa: SIM115
for name, model.schedule in SCHEDULES.items():
    checks = [Stopwatch() for _ in range(5)]
    for check in checks:
        make_trainer([check], max_epochs=UPDATES // 1000).fit(model, random_batches(1000))
    seconds = [check.seconds for check in checks]
    left = [pid for path in Path("/proc/self/task").glob("*/children") for pid in path.read_text().split()]
    print(
        f"{name}: {statistics.median(seconds):.2f} s ({min(seconds):.2f} to {max(seconds):.2f}), "
        f"{[finding.code for finding in check.findings]}, {len(left)} children left"
    )
