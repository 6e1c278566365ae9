"""What the tests of our harmlessness share."""

import gc
import sys
import threading
import warnings
from inspect import isfunction

import torch
import torch._dynamo
from torch.optim import lr_scheduler as schedulers
from torch.optim import optimizer as optimizer_module
from torch.utils.data import DataLoader, dataloader
from torchmetrics import Metric

from lightning_steptime import LRScheduleCheck, StepTimeCallback
from lightning_steptime.base.patches import _ExceptInSubclasses, _Wrap


def cosine(optimizer):
    return schedulers.CosineAnnealingLR(optimizer, 12)


def both():
    return [StepTimeCallback(summary=False), LRScheduleCheck()]


def is_ours(value):
    return isinstance(value, _Wrap | _ExceptInSubclasses) or (
        isfunction(value) and "lightning_steptime" in value.__code__.co_filename
    )


def wraps_of(trainer):
    """Everything that we ever wrap, register with or start. The first item is what is wrapped on objects."""
    loops = [trainer.fit_loop, trainer.fit_loop.epoch_loop, trainer.fit_loop.epoch_loop.val_loop]
    loops += [trainer.validate_loop, trainer.test_loop, trainer.predict_loop]
    owners = [trainer, trainer.profiler, trainer.strategy, trainer.strategy.model, *loops, *trainer.loggers]
    owners += [getattr(trainer.precision_plugin, "scaler", None), *trainer.callbacks]
    loaders = DataLoader, dataloader._BaseDataLoaderIter, dataloader._MultiProcessingDataLoaderIter
    shared = (
        torch.autograd,
        torch.distributed,
        torch.nn.utils,
        torch.distributed.Work,
        torch.distributed.ProcessGroup,
        torch.autocast,
        *loaders,
        schedulers.ReduceLROnPlateau,
        Metric,
    )
    compiler = torch._dynamo.callback.callback_handler
    return [
        [name for owner in filter(None, owners) for name, value in vars(owner).items() if isinstance(value, _Wrap)],
        [(owner.__name__, name) for owner in shared for name, value in vars(owner).items() if is_ours(value)],
        [*gc.callbacks, *optimizer_module._global_optimizer_pre_hooks, *optimizer_module._global_optimizer_post_hooks],
        [*compiler.start_callbacks, *compiler.end_callbacks],
        [
            sys.getprofile(),
            sys.gettrace(),
            torch.utils.data._utils.worker._worker_loop,
            *(each for each in warnings.filters if "lightning_steptime" in type(each[1]).__module__),
        ],
        [thread for thread in threading.enumerate() if thread.name == "lightning-steptime"],
    ]
