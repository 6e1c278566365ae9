"""The step gets slower under Adam: the state of dead units decays into subnormal numbers."""

import torch
from torch.utils.data import DataLoader

from common import FIXED, network, random_data

EPOCHS = 64

if __name__ == "__main__":
    torch.set_flush_denormal(FIXED)
    model = network()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01, betas=(0.9, 0.95))
    loader = DataLoader(random_data(2048), batch_size=32, shuffle=True)
    for _ in range(EPOCHS):
        for inputs, targets in loader:
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(model(inputs), targets).backward()
            optimizer.step()
