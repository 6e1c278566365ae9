"""Models, loggers and Trainers that the benchmarks share. Importing this makes them run from a plain checkout."""

import logging
import sys
import time
import warnings
from pathlib import Path

import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader, TensorDataset

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT))

import lightning_steptime as steptime  # noqa: E402

steptime.StepTimeCallback  # noqa: B018  (imports both Lightning packages before they are quietened)
for name in ("pytorch_lightning", "lightning", "lightning.pytorch", "lightning_fabric"):
    logging.getLogger(name).setLevel(logging.ERROR)
warnings.simplefilter("ignore")
warnings.filterwarnings("always", "lightning-steptime switched off")
torch.set_num_threads(1)


class Discarding(pl.loggers.Logger):
    name, version = "discarding", 0

    def __init__(self, folder):
        super().__init__()
        self.folder = folder

    @property
    def save_dir(self):
        return self.folder

    def log_metrics(self, metrics, step=None):
        pass

    def log_hyperparams(self, *args, **kwargs):
        pass


class Tiny(pl.LightningModule):
    """Notes a clock at the given steps, so that measuring needs no callback."""

    def __init__(self, at=(), clock=time.process_time, network=None):
        super().__init__()
        self.network = network or torch.nn.Linear(8, 1)
        self.at, self.clock, self.readings, self.steps = set(at), clock, [], 0

    def forward(self, inputs):
        return self.network(inputs)

    def training_step(self, batch, batch_idx):
        if self.steps in self.at:
            self.readings.append(self.clock())
        self.steps += 1
        return self(batch[0]).square().mean()

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=1e-4)
        steps = self.trainer.estimated_stepping_batches
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


def random_batches(count, shape=(4, 8), **options):
    return DataLoader(
        TensorDataset(torch.randn(1, *shape[1:]).expand(count * shape[0], *shape[1:])), shape[0], **options
    )


def make_trainer(callbacks=(), **options):
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False}
    plain = {"accelerator": "cpu", "logger": False, "max_epochs": 1, "num_sanity_val_steps": 0}
    return pl.Trainer(callbacks=list(callbacks), **{**quiet, **plain, **options})
