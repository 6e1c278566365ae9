"""Validation takes most of the run: a metric is computed anew, over all that it has seen, for each batch."""

import pytorch_lightning as pl
from torch.utils.data import DataLoader
from torchmetrics.classification import BinaryAUROC

from lightning_steptime import StepTimeCallback

from common import FIXED, LOGGED, Regression, random_data


class Ranked(Regression):
    def __init__(self):
        super().__init__()
        self.auroc = BinaryAUROC()

    def on_validation_start(self):
        self.auroc.reset()

    def validation_step(self, batch, batch_idx):
        self.auroc.update(batch[0][:, :1].sigmoid(), (batch[1] > 0).long())
        self.log("auroc", self.auroc if FIXED else self.auroc.compute())


if __name__ == "__main__":
    inputs, targets = random_data(64 * 1024).tensors
    validation = list(zip(inputs.split(512), targets.split(512), strict=True))
    trainer = pl.Trainer(callbacks=[StepTimeCallback()], max_epochs=4, **LOGGED)
    trainer.fit(Ranked(), DataLoader(random_data(4096), batch_size=64), DataLoader(validation, batch_size=None))
