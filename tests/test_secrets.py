"""No login or query of a URL reaches the record, a warning or a report."""

import gzip
from pathlib import Path

import pytest
import torch

from lightning_steptime import StepTimeCallback
from lightning_steptime.base.urls import public_url, with_public_urls

from harness import Model, Recording, loader, make_trainer, pl, timed


@pytest.mark.parametrize(
    ("url", "public"),
    [
        ("sftp://me:hunter2@host/a.ckpt", "sftp://host/a.ckpt"),
        ("sftp://me:hun/t@er 2@host/a.ckpt", "sftp://host/a.ckpt"),
        ("https://host/a.ckpt?sig=hunter2#hunter2", "https://host/a.ckpt"),
        ("https://host/a.ckpt?user=a@b&sig=hunter2", "https://"),
        ("simplecache::s3://me:hunter2@bucket/a", "simplecache::s3://bucket/a"),
        ("/work/sftp:/me:hunter2@host/a", "/work/sftp:/host/a"),
        *((same, same) for same in ("s3://bucket/epoch=1-step=2.ckpt", "/home/a@b/why?.ckpt", "C:/runs/#1.ckpt")),
    ],
)
def test_a_url_loses_its_login_and_query(url, public):
    assert public_url(url) == public


def test_so_does_one_without_a_scheme_in_a_message():
    assert with_public_urls("url: /api?token=hunter2 or me:hunter2@host") == "url: /api or host"
    assert with_public_urls(plain := "Is train.py:12 (a @ b) at val/acc@1 slow?") == plain


class InMemory(pl.plugins.io.TorchCheckpointIO):
    def save_checkpoint(self, checkpoint, path, storage_options=None):
        torch.save(checkpoint, "stored.ckpt")

    def load_checkpoint(self, path, *args, **kwargs):
        return torch.load("stored.ckpt", weights_only=False)


def test_attempts_are_joined_by_a_checkpoints_url_without_its_secrets(cli):
    class Saving(Model):
        def on_train_epoch_end(self):
            self.trainer.save_checkpoint("memory://me:hunter2@host/last.ckpt?sig=hunter2-first")

        def on_save_checkpoint(self, checkpoint):
            checkpoint["state_dict"] = {name: value.to_sparse() for name, value in checkpoint["state_dict"].items()}

        def on_load_checkpoint(self, checkpoint):  # sparse weights have no hash, so only the path can join them
            checkpoint["state_dict"] = {name: value.to_dense() for name, value in checkpoint["state_dict"].items()}

    for epochs, source in [(1, None), (2, "memory://me:hunter2@host/last.ckpt?sig=hunter2-second")]:
        trainer = make_trainer(StepTimeCallback(dirpath="record"), max_epochs=epochs, plugins=[InMemory()])
        trainer.fit(Saving(), loader(), ckpt_path=source)
    assert "2 attempts" in cli("report", "record", "--job")[1]
    stored = b"".join(gzip.decompress(file.read_bytes()) for file in Path("record").iterdir())
    assert (b"memory://host/last.ckpt" in stored, b"hunter2" in stored) == (True, False)


def test_a_loggers_error_is_told_without_its_secrets(faults, our_warnings):
    class Refusing(Recording):
        def log_metrics(self, metrics, step=None):
            raise OSError("no answer from https://me:hunter2@tracker/api?key=hunter2")

    timed(Model(), logger=Refusing(), log_every_n_steps=2)
    told = " ".join(our_warnings())
    assert ("https://tracker/api" in told, "hunter2" in told) == (True, False)
