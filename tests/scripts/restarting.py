"""Under torchrun: rank 1 is killed in step 15 of the first attempt, and the second resumes from step 10."""

import os
import signal

from lightning_steptime import StepTimeCallback

from harness import Model, loader, make_trainer, pl

IS_RESTART = os.environ["TORCHELASTIC_RESTART_COUNT"] != "0"


class Dying(Model):
    def on_train_batch_start(self, batch, batch_idx):
        if self.global_step == 15 and self.global_rank == 1 and not IS_RESTART:
            os.kill(os.getpid(), signal.SIGKILL)


saving = pl.callbacks.ModelCheckpoint("saved", "{step}", every_n_train_steps=10, save_top_k=-1)
options = {"strategy": "ddp", "devices": 2, "enable_checkpointing": True, "max_epochs": -1, "max_steps": 20}
trainer = make_trainer(StepTimeCallback(dirpath="logs"), saving, **options)
trainer.fit(Dying(), loader(80), ckpt_path="saved/step=10.ckpt" if IS_RESTART else None)
