"""An epoch takes longer than its batches add up to: the loader's workers start anew each time."""

import time

import pytorch_lightning as pl
from torch.utils.data import DataLoader

from lightning_steptime import StepTimeCallback

from common import FIXED, QUIET, Regression, random_data


def open_the_data_set(worker):
    time.sleep(0.4)


if __name__ == "__main__":
    loader = DataLoader(random_data(512), 32, num_workers=1, worker_init_fn=open_the_data_set, persistent_workers=FIXED)
    pl.Trainer(callbacks=[StepTimeCallback()], max_epochs=5, **QUIET).fit(Regression(), loader)
