"""Under DDP the LR reaches each value in half the steps: a length that is already per rank is divided again."""

import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader, DistributedSampler

from lightning_steptime import LRScheduleCheck

from common import FIXED, QUIET, Regression, random_data


class Scheduled(Regression):
    def train_dataloader(self):
        data = random_data(10_906)
        return DataLoader(data, batch_size=1, sampler=DistributedSampler(data))

    def configure_optimizers(self):
        total = len(self.train_dataloader()) * self.trainer.max_epochs
        if not FIXED:
            total //= self.trainer.world_size  # the slip
        warmup = total // 100

        def factor(step):
            return step / warmup if step < warmup else max(0.0, (total - step) / (total - warmup))

        optimizer = torch.optim.AdamW(self.parameters(), lr=1e-4)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, factor)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


if __name__ == "__main__":
    check = LRScheduleCheck(on_error="raise")
    trainer = pl.Trainer(callbacks=[check], devices=2, strategy="ddp", max_epochs=10, **QUIET)
    trainer.fit(Scheduled())
