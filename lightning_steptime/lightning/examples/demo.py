"""The ``demo`` command: trains a small classifier with a slow data set, and then again with the fix."""

import logging
import shlex
import sys
import warnings
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.loggers import TensorBoardLogger
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

from lightning_steptime.errors import InputError
from lightning_steptime.lightning.lr_check.callback import LRScheduleCheck
from lightning_steptime.lightning.step_time_callback import StepTimeCallback

Sample = tuple[torch.Tensor, torch.Tensor]

_SIZE = 16
_DRAWN_SIZE = 192
_DIRECTIONS = 4


class Stripes(Dataset[Sample]):
    """Noisy stripes in one of four directions. Like photographs, each is made large and then scaled down."""

    def __init__(self, seeds: range) -> None:
        self._seeds = seeds

    def __len__(self) -> int:
        return len(self._seeds)

    def __getitem__(self, index: int) -> Sample:
        generator = torch.Generator().manual_seed(self._seeds[index])
        direction = torch.randint(_DIRECTIONS, (), generator=generator)
        angle = direction * torch.pi / _DIRECTIONS
        axis = torch.linspace(0, 20, _DRAWN_SIZE)
        image = torch.sin(axis * angle.cos() + axis[:, None] * angle.sin() + 6 * torch.rand((), generator=generator))
        image += 20 * torch.randn(image.shape, generator=generator)
        return nn.functional.adaptive_avg_pool2d(image[None], _SIZE), direction


class Classifier(pl.LightningModule):
    """A small convolutional network that tells the stripes' direction."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(1, 16, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(16, 32, 3, padding=1),
            nn.ReLU(),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
            nn.Linear(32, _DIRECTIONS),
        )

    def training_step(self, batch: Sample, batch_idx: int) -> torch.Tensor:
        loss = nn.functional.cross_entropy(self.layers(batch[0]), batch[1])
        self.log("loss", loss)
        return loss

    def validation_step(self, batch: Sample, batch_idx: int) -> None:
        self.log("accuracy", (self.layers(batch[0]).argmax(dim=1) == batch[1]).float().mean())

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.AdamW(self.parameters())
        updates = int(self.trainer.estimated_stepping_batches)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=updates)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


def run(folder: str) -> None:
    try:
        Path(folder).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"{folder} cannot be created: {error.strerror}.") from error
    logging.getLogger("pytorch_lightning").setLevel(logging.ERROR)
    logging.getLogger("lightning").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")  # the summaries say it all
    torch.set_num_threads(1)
    train = Stripes(range(1024))
    validation = _cached(Stripes(range(1024, 1280)))

    print("Training a small classifier on images that are drawn and resized on demand...")
    before = _train(train, validation, folder, "before")
    print("Training it again with the fix: the images are resized once, ahead of time...")
    after = _train(_cached(train), validation, folder, "after")

    python = shlex.quote(sys.executable)
    print(f"Open the curves:\n  {python} -m tensorboard.main --logdir {shlex.quote(folder)}")
    print(f"Compare the two runs:\n  {python} -m lightning_steptime compare {shlex.join([before, after])}")


def _cached(images: Stripes) -> TensorDataset:
    return TensorDataset(*next(iter(DataLoader(images, len(images)))))


def _train(train: Dataset[Any], validation: Dataset[Any], folder: str, name: str) -> str:
    torch.manual_seed(0)
    logger = TensorBoardLogger(folder, name, default_hp_metric=False)
    trainer = pl.Trainer(
        callbacks=[StepTimeCallback(), LRScheduleCheck()],
        logger=logger,
        devices=1,
        max_epochs=8,
        log_every_n_steps=4,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(Classifier(), DataLoader(train, 32, shuffle=True), DataLoader(validation, 64))
    print(f"\nValidation accuracy: {trainer.callback_metrics['accuracy']:.0%}\n")
    return logger.log_dir
