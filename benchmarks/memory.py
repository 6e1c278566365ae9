"""Planted leaks in other libraries' models, and the same models without one. Needs transformers and psutil.

Each case runs in a process of its own. The true rate is the slope of the resident memory, read by psutil in every step.
"""

import multiprocessing
import time
from collections import deque

import numpy as np
import psutil
import pytorch_lightning as pl
import torch
import transformers.modeling_utils  # noqa: F401  (once, before the forks)
from torchmetrics import CatMetric

from library_models import MODELS, build, make_trainer
from workloads import steptime

BATCHES, EPOCHS = 20, 4
SEEN = []


def features():
    return torch.randn(500_000)


def second_pass(module, batch):
    return module.loss_of(module.model, batch)


def add_to_total(module, batch, loss):
    module.total = module.total + second_pass(module, batch)


class Collector(pl.Callback):
    def __init__(self, keeps):
        self.keeps = keeps
        self.gradients = {}

    def on_after_backward(self, trainer, module):
        if self.keeps:
            self.gradients[trainer.global_step] = [p.grad.clone() for p in module.parameters() if p.grad is not None]


class Resident(pl.Callback):
    def __init__(self):
        self.sizes = []

    def on_train_batch_end(self, *args):
        self.sizes.append(psutil.Process().memory_info().rss)


LEAKS = {
    "Wrapped.outputs": lambda module, batch, loss: module.outputs.append({"loss": second_pass(module, batch)}),
    "Wrapped.total": add_to_total,
    "Wrapped.scores": lambda module, batch, loss: module.scores.update(features()),
    "SEEN": lambda module, batch, loss: SEEN.append(features().numpy()),
    "Collector.gradients": lambda module, batch, loss: None,
}
HEALTHY = {
    "plain": lambda module, batch, loss: None,
    "bounded buffer": lambda module, batch, loss: module.buffer.append(features()),
}


def run(name, case):
    model, data = build(name, BATCHES)
    model.after = (LEAKS | HEALTHY)[case]
    model.outputs, model.total, model.scores, model.buffer = [], 0, CatMetric(), deque(maxlen=50)
    timer, resident = steptime.StepTimeCallback(summary=False), Resident()
    make_trainer(timer, resident, Collector(case == "Collector.gradients"), max_epochs=EPOCHS).fit(model, data)
    true_rate = np.polyfit(range(len(resident.sizes) - 5), resident.sizes[5:], 1)[0]
    return [finding.evidence for finding in timer.report().findings if finding.code == "memory-leak"], true_rate


def cost_of_a_sample():
    from lightning_steptime.measure.memory.probe import Memory

    def timed(self, *args):
        began = time.perf_counter()
        after_due_step(self, *args)
        spent.append(time.perf_counter() - began)

    spent, after_due_step, Memory.after_due_step = [], Memory.after_due_step, timed
    model = pl.demos.boring_classes.BoringModel()
    data = torch.utils.data.DataLoader(torch.randn(10_000, 1, 32), None)
    make_trainer(steptime.StepTimeCallback(summary=False), max_epochs=1, limit_val_batches=0).fit(model, data)
    return len(spent), sum(spent) / len(data) * 1e6


if __name__ == "__main__":
    import pytorch_lightning.demos.boring_classes

    torch.set_num_threads(1)
    names = list(MODELS)
    planted = [(names[(index + shift) % len(names)], case) for shift in (0, 2) for index, case in enumerate(LEAKS)]
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        for name, case in [*planted, *((name, case) for name in names for case in HEALTHY)]:
            leaks, true_rate = pool.apply(run, (name, case))
            said = [f"{each['holder']}, {each['bytes_per_step'] / true_rate - 1:+.0%}" for each in leaks]
            print(f"{name:12} {case:20} {true_rate / 1e6:6.2f} MB a step  {said}", flush=True)
        print("{} samples in 10,000 steps: {:.2f} us a step".format(*pool.apply(cost_of_a_sample)))
