"""An epoch takes longer than its batches add up to: the loader's workers start anew each time."""

import time

import torch
from torch.utils.data import DataLoader

from common import FIXED, network, random_data


def open_the_data_set(worker):
    time.sleep(0.4)


if __name__ == "__main__":
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    loader = DataLoader(random_data(512), 32, num_workers=1, worker_init_fn=open_the_data_set, persistent_workers=FIXED)
    for _ in range(5):
        for inputs, targets in loader:
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(model(inputs), targets).backward()
            optimizer.step()
