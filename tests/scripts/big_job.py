"""A script as one is written for a cluster. check-lr runs it unchanged."""

import argparse

import torch

from lightning_steptime import StepTimeCallback

from harness import Model, loader, pl
from schedules import linear

parser = argparse.ArgumentParser()
parser.add_argument("--total", type=int, required=True)
parser.add_argument("--strategy", default="ddp")
parser.add_argument("--real", action="store_true")
arguments = parser.parse_args()


class Job(Model):
    def configure_optimizers(self):
        torch.distributed.all_reduce(ranks := torch.ones(1))
        assert torch.distributed.get_world_size() == self.trainer.world_size == ranks
        return super().configure_optimizers()

    def training_step(self, batch, batch_idx):
        assert arguments.real
        return super().training_step(batch, batch_idx)


print("chatter that must stay out of the JSON")
if arguments.real:
    where = {"accelerator": "cpu", "devices": 2, "logger": False, "limit_train_batches": 0.01}
else:
    tracker = pl.loggers.WandbLogger(project="never contacted")
    tracker.experiment.config.update({"used": "before there is a Trainer"})
    loggers = [pl.loggers.TensorBoardLogger("logs"), tracker]
    where = {"accelerator": "gpu", "devices": 8, "num_nodes": 8, "precision": "16-mixed", "logger": loggers}
callbacks = [StepTimeCallback(dirpath="record", summary=False), pl.callbacks.OnExceptionCheckpoint(".")]
trainer = pl.Trainer(strategy=arguments.strategy, max_epochs=3, accumulate_grad_batches=3, callbacks=callbacks, **where)
trainer.fit(Job(linear(arguments.total, 5)), loader(12_510, size=4))
if trainer.is_global_zero:
    print(f"\n{trainer.world_size} {trainer.num_training_batches} {trainer.global_step}")
