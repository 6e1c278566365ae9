"""A step takes -2.67 s: it was timed with the wall clock, which was stepped."""

import time
from unittest import mock

import pytorch_lightning as pl
from torch.utils.data import DataLoader

from lightning_steptime import StepTimeCallback

from common import FIXED, QUIET, Regression, random_data


class TimedByHand(Regression):
    wall_clock_error = 0.0

    def training_step(self, batch, batch_idx):
        now = time.perf_counter if FIXED else time.time
        start = now()
        loss = super().training_step(batch, batch_idx)
        if batch_idx == 10:
            self.wall_clock_error = -2.67  # as a time daemon might
            print(f"Step 10 took {now() - start:.2f} s by our own timer.")
        return loss


if __name__ == "__main__":
    model, true_time = TimedByHand(), time.time
    with mock.patch("time.time", lambda: true_time() + model.wall_clock_error):
        pl.Trainer(callbacks=[StepTimeCallback()], max_epochs=1, **QUIET).fit(model, DataLoader(random_data(800), 32))
