"""Schedule functions that do more than compute, and all that a run with one of them leaves behind."""

import logging
import os
import random
import shutil
import sqlite3
import subprocess
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from torch.optim.lr_scheduler import LambdaLR

from harness import Model, loader, make_trainer, pl

UTILS = SimpleNamespace()
"""Reached through a module's global, as people keep a generator."""


def _append(run, step):
    with open(run.folder / "appended", "a") as file:
        file.write(f"{step}\n")


def _insert(run, step):
    with closing(sqlite3.connect(run.folder / "steps.db")) as database, database:
        database.execute(f"create table t{step}_{len(database.execute('select * from sqlite_master').fetchall())} (a)")


IMPURE = {
    "closure": lambda run, step: run.seen.add(step),
    "freeze": lambda run, step: run.model.layer.bias.requires_grad_(False),
    "weights": lambda run, step: run.model.layer.weight.data.mul_(0.5),
    "attribute": lambda run, step: setattr(run.model, "scale", run.model.scale * 0.9),
    "own generator": lambda run, step: UTILS.generator.random(),
    "global generators": lambda run, step: (random.random(), np.random.rand(), torch.rand(1)),
    "shared memory": lambda run, step: run.shared.add_(1),
    "mapped file": lambda run, step: np.add(run.mapped, 1, out=run.mapped),
    "open file": lambda run, step: os.write(run.descriptor, b"%d\n" % step),
    "read offset": lambda run, step: os.read(run.source, 1),
    "new file": _append,
    "file from C": lambda run, step: torch.save(step, str(run.folder / f"{step}.pt")),
    "database": _insert,
    "removal": lambda run, step: (run.folder / f"old-{step}").unlink(missing_ok=True),
    "process": lambda run, step: subprocess.run(["mkdir", "-p", run.folder / f"made-{step}"], check=True),
    "print": lambda run, step: print("step", step, flush=True),
    "descriptor 2": lambda run, step: os.write(2, b"step\n"),
    "log": lambda run, step: run.log.warning("step %d", step),
}


class Impure(Model):
    scale = 1.0

    def __init__(self, effects, from_step):
        super().__init__()
        self.effects, self.from_step = effects, from_step
        self.register_buffer("lrs", torch.zeros(24, dtype=torch.float64))  # a buffer comes back from a forked rank

    def loss(self, batch):
        self.lrs[self.batches - 1] = self.trainer.optimizers[0].param_groups[0]["lr"]
        return super().loss(batch) * self.scale * UTILS.generator.random()

    def configure_optimizers(self):
        folder = Path(f"left-{self.global_rank}")
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        for step in range(40):
            (folder / f"old-{step}").write_text("x" * 40)
        log = logging.Logger("schedule")
        log.addHandler(logging.FileHandler(folder / "log"))
        UTILS.generator = random.Random(0)
        UTILS.run = run = SimpleNamespace(
            model=self,
            folder=folder,
            seen=set(),
            log=log,
            shared=torch.zeros(1).share_memory_(),
            mapped=np.memmap(folder / "mapped", mode="w+", shape=1),
            descriptor=os.open(folder / "written", os.O_WRONLY | os.O_CREAT),
            source=os.open(folder / "old-39", os.O_RDONLY),
        )
        effects = [IMPURE[name] for name in self.effects if name != "freeze" or self.trainer.world_size == 1]

        def factor(step):
            if step >= self.from_step and step % 5 == 0:
                for effect in effects:
                    effect(run, step)
            return (0.1 if run.seen else 1.0) * max(0, 1 - step / 24)

        optimizer = self.make_optimizer()
        return [optimizer], [{"scheduler": LambdaLR(optimizer, factor), "interval": "step"}]

    def on_train_end(self):
        run = UTILS.run
        state = [run.seen, run.shared, os.lseek(run.source, 0, os.SEEK_CUR), UTILS.generator.random(), self.scale]
        (run.folder / "state").write_text(repr([*state, random.random(), np.random.rand(), torch.rand(1)]))
        os.close(run.descriptor)
        os.close(run.source)
        run.log.handlers[0].close()
        self.trainer.strategy.barrier()


def outcome(seed, callbacks, effects=None, **options):
    """The weights, LRs, random state and files after a run of 24 updates with drawn effects."""
    draw = random.Random(seed)
    model = Impure(effects or draw.sample(sorted(IMPURE), draw.randint(1, 4)), draw.randint(1, 20))
    pl.seed_everything(seed)
    trainer = make_trainer(*callbacks, max_epochs=2, **options)
    trainer.fit(model, loader(12 * options.get("devices", 1)))
    files = Path(f"left-{trainer.global_rank}").iterdir()
    left = {path.name: path.is_dir() or path.suffix == ".pt" or path.read_bytes() for path in files}
    return {name: tensor.tolist() for name, tensor in model.state_dict().items()}, left
