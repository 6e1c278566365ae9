"""Under DDP the LR reaches each value in half the steps: a length that is already per rank is divided again.

Start it with: torchrun --nproc-per-node 2 -m lightning_steptime run halved_schedule.py --epochs 10
"""

import sys

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

from common import FIXED, network, random_data

EPOCHS = 10
SAMPLES = 80 if "--short" in sys.argv else 10_906

if __name__ == "__main__":
    dist.init_process_group("gloo")
    data = random_data(SAMPLES)
    loader = DataLoader(data, batch_size=1, sampler=DistributedSampler(data))
    total = len(loader) * EPOCHS
    if not FIXED:
        total //= dist.get_world_size()  # the slip
    warmup = total // 100

    def factor(step):
        return step / warmup if step < warmup else max(0.0, (total - step) / (total - warmup))

    model = DistributedDataParallel(network())
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, factor)
    for epoch in range(EPOCHS):
        loader.sampler.set_epoch(epoch)
        for inputs, targets in loader:
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(model(inputs), targets).backward()
            optimizer.step()
            scheduler.step()
    dist.destroy_process_group()
