"""What the tests of our harmlessness share."""

import gc

import torch
from torch.optim import lr_scheduler as schedulers
from torch.optim import optimizer as optimizer_module
from torch.utils.data import DataLoader, dataloader

from lightning_steptime import LRScheduleCheck, StepTimeCallback


def cosine(optimizer):
    return schedulers.CosineAnnealingLR(optimizer, 12)


def both():
    return [StepTimeCallback(summary=False), LRScheduleCheck()]


def wraps_of(trainer):
    """Everything that we ever wrap or register with."""
    loop = trainer.fit_loop
    owners = [
        trainer,
        trainer.profiler,
        trainer.strategy,
        loop,
        loop.epoch_loop,
        loop.epoch_loop.val_loop,
        *trainer.loggers,
    ]
    iterators = dataloader._BaseDataLoaderIter.__next__, dataloader._MultiProcessingDataLoaderIter._shutdown_workers
    return [
        [name for owner in owners for name, value in vars(owner).items() if hasattr(value, "disarm")],
        [id(f) for f in (torch.autograd.backward, DataLoader.__iter__, torch.nn.utils.clip_grad_norm_, *iterators)],
        [*gc.callbacks, *optimizer_module._global_optimizer_pre_hooks, *optimizer_module._global_optimizer_post_hooks],
    ]
