"""Steps take far longer than their timed parts: each one starts a loader. Two models train side by side."""

import time

import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader, WeightedRandomSampler

from lightning_steptime import StepTimeCallback, section

from common import FIXED, QUIET, Regression, network, random_data


def open_the_data_set(worker):
    time.sleep(0.05)


class TwoModels(Regression):
    def __init__(self):
        super().__init__()
        self.student, self.extra = network(), random_data(1024)
        self.kept = iter(self.extra_loader()) if FIXED else None

    def extra_loader(self):
        sampler = WeightedRandomSampler(torch.rand(1024), 1024)
        return DataLoader(self.extra, 32, sampler=sampler, num_workers=1, worker_init_fn=open_the_data_set)

    def training_step(self, batch, batch_idx):
        inputs, targets = next(self.kept or iter(self.extra_loader()))
        with section("teacher"):
            loss = super().training_step(batch, batch_idx)
        with section("student"):
            return loss + torch.nn.functional.mse_loss(self.student(inputs.to(self.device)), targets.to(self.device))


if __name__ == "__main__":
    pl.Trainer(callbacks=[StepTimeCallback()], max_epochs=1, **QUIET).fit(TwoModels(), DataLoader(random_data(800), 32))
