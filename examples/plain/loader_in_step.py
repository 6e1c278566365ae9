"""Steps take far longer than their timed parts: each one starts a loader. Two models train side by side."""

import time

import torch
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader, WeightedRandomSampler

from common import FIXED, network, random_data


def open_the_data_set(worker):
    time.sleep(0.05)


def weighted_loader(data):
    sampler = WeightedRandomSampler(torch.rand(len(data)), len(data))
    return DataLoader(data, 32, sampler=sampler, num_workers=1, worker_init_fn=open_the_data_set)


if __name__ == "__main__":
    teacher = network()
    student = network()
    optimizer = torch.optim.SGD([*teacher.parameters(), *student.parameters()], lr=0.01)
    extra = random_data(1024)
    kept = iter(weighted_loader(extra)) if FIXED else None
    for inputs, targets in DataLoader(random_data(800), 32):
        extra_inputs, extra_targets = next(kept or iter(weighted_loader(extra)))
        loss = mse_loss(teacher(inputs), targets) + mse_loss(student(extra_inputs), extra_targets)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
