"""The time that StepTimer adds to a plain loop's step, by the number of submodules, and beside TraceML.

Each variant trains in a process of its own, since both tools hook torch as a whole. The processes take turns.
Under `traceml run`, TraceML is one of the variants.
"""

import multiprocessing
import os
import random
import tempfile
import time
from contextlib import nullcontext

import numpy as np
import torch

from workloads import random_batches, steptime

STEPS = 25
ROUNDS = 1200
BATCHES = 20
UNDER_TRACEML = any(name.startswith("TRACEML_") for name in os.environ)


def train(variant, submodules, pipe):
    model = torch.nn.Sequential(torch.nn.Linear(8, 1), *(torch.nn.Identity() for _ in range(submodules - 1)))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.9999**step)
    around_step = nullcontext
    if variant == "TraceML":
        import traceml_ai as traceml

        traceml.init(mode="auto")
        around_step = lambda: traceml.trace_step(model)  # noqa: E731
    with tempfile.TemporaryDirectory() as folder:
        timer = (
            steptime.StepTimer(folder, log=lambda metrics, step: None, summary=False)
            if variant == "StepTimer"
            else nullcontext()
        )
        with timer:
            for step, (batch,) in enumerate(random_batches(STEPS * (ROUNDS + 1) + 1)):
                if step % STEPS == 0:
                    pipe.send(time.process_time())
                    pipe.recv()
                    pipe.send(time.process_time())
                with around_step():
                    optimizer.zero_grad()
                    model(batch).square().mean().backward()
                    optimizer.step()
                    scheduler.step()


def compare(submodules):
    variants = ["bare", "StepTimer", *["TraceML"] * UNDER_TRACEML]
    pipes, processes, times = {}, [], {variant: [] for variant in variants}
    for variant in variants:
        pipes[variant], theirs = multiprocessing.Pipe()
        processes.append(multiprocessing.get_context("spawn").Process(target=train, args=(variant, submodules, theirs)))
        processes[-1].start()
        pipes[variant].recv()
    order = random.Random(0)
    for _ in range(ROUNDS + 1):
        for variant in order.sample(variants, len(variants)):
            pipes[variant].send(None)
            began = pipes[variant].recv()
            times[variant].append((pipes[variant].recv() - began) / STEPS)
    for process in processes:
        process.kill()
    batches = {name: np.reshape(turns[1:], (BATCHES, -1)).mean(axis=1) * 1e6 for name, turns in times.items()}
    print(f"{submodules} submodules: a bare step takes {batches['bare'].mean():,.0f} us")
    for variant in variants[1:]:
        added = batches[variant] - batches["bare"]
        print(f"{variant:12}{added.mean():+8.0f} us +- {2 * added.std(ddof=1) / BATCHES**0.5:.0f}")


if __name__ == "__main__":
    for count in (1, 300):
        compare(count)
