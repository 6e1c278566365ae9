"""Parts for plain PyTorch loops that spend set amounts of the hand-advanced clock."""

import torch

from lightning_steptime import StepTimer

from harness import CostlyBackward, CostlySGD, spend


class Net(torch.nn.Module):
    def __init__(self, forward=0, backward=0):
        super().__init__()
        torch.manual_seed(0)
        self.layer = torch.nn.Linear(4, 1)
        self.forward_ms, self.backward_ms = forward, backward

    def forward(self, batch):
        spend(self.forward_ms)
        return CostlyBackward.apply(self.layer(batch), lambda: spend(self.backward_ms))


class NetWithLoss(Net):
    def forward(self, batch):
        return super().forward(batch).square().mean()


def sgd(model, ms=0):
    return CostlySGD(model.parameters(), lambda: spend(ms))


def step(model, optimizer, batch):
    optimizer.zero_grad()
    model(batch).square().mean().backward()
    optimizer.step()


def train(model, optimizer, batches, epochs=1, after_step=lambda: None, after_epoch=lambda: None):
    for _ in range(epochs):
        for batch in batches:
            step(model, optimizer, batch)
            after_step()
        after_epoch()


def timed_block(function, *arguments, **options):
    """Runs the function under a timer, and gives the report."""
    with StepTimer(**{"summary": False, "dirpath": None, **options}) as timer:
        function(*arguments)
    return timer.report()
