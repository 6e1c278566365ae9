"""Two ranks hang for good: only one of them enters a barrier. Without --fix you will have to kill it."""

import pytorch_lightning as pl
from torch.utils.data import DataLoader

from lightning_steptime import StepTimeCallback

from common import FIXED, LOGGED, Regression, random_data


class Syncing(Regression):
    def on_train_epoch_start(self):
        if self.current_epoch == 2 and (self.global_rank == 0 or FIXED):
            self.trainer.strategy.barrier()


if __name__ == "__main__":
    trainer = pl.Trainer(callbacks=[StepTimeCallback(hang_after=5)], devices=2, strategy="ddp", max_epochs=3, **LOGGED)
    trainer.fit(Syncing(), DataLoader(random_data(1024), batch_size=32))
