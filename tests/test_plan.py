import pathlib
import random

import pytest
from torch.optim.lr_scheduler import ExponentialLR
from torch.utils.data import DataLoader

from lightning_steptime import LRScheduleCheck
from lightning_steptime.schedule.plan.counts import Cadence, Plan

from draws import seeds
from harness import LIGHTNING, Model, Samples, make_trainer, pl


class Counting(Model):
    updates = scheduler_steps = 0

    def on_before_optimizer_step(self, optimizer):
        self.updates += 1

    def lr_scheduler_step(self, scheduler, metric):
        self.scheduler_steps += 1
        scheduler.step()

    def on_train_batch_start(self, batch, batch_idx):
        self.plan = next(c for c in self.trainer.callbacks if isinstance(c, LRScheduleCheck))._fit.plan


@pytest.mark.parametrize("seed", seeds(30))
def test_the_plan_is_what_a_real_trainer_does(seed):
    draw = random.Random(seed)
    data = DataLoader(Samples(draw.randint(12, 40)), draw.randint(1, 4), drop_last=draw.random() < 0.5)
    cadence = Cadence(draw.choice(["step", "step", "epoch"]), draw.choice([1, 1, 2, 3]))
    options = {
        "limit_train_batches": draw.choice([None, None, 0.7, 5]),
        **draw.choice([{"max_epochs": draw.randint(2, 4)}, {"max_epochs": -1, "max_steps": draw.randint(4, 25)}]),
        **draw.choice([{}, {"max_steps": draw.randint(4, 25)}]),
    }
    schedule = draw.choice([None, None, {0: 2, 1: 3}, {2: 4}])
    options["accumulate_grad_batches"] = 1 if schedule else draw.randint(1, 4)

    def fit(*callbacks, ckpt_path=None, **more):
        model = Counting(lambda optimizer: ExponentialLR(optimizer, 0.99), cadence.interval, cadence.frequency)
        scheduled = [pl.callbacks.GradientAccumulationScheduler(dict(schedule))] if schedule else []
        make_trainer(LRScheduleCheck(), *scheduled, *callbacks, **options, **more).fit(model, data, ckpt_path=ckpt_path)
        return model

    saving = pl.callbacks.ModelCheckpoint(".", "{step}", every_n_train_steps=draw.choice([1, None]), save_top_k=-1)
    whole = fit(saving, enable_checkpointing=True)
    assert (whole.plan.updates, whole.plan.scheduler_steps(cadence)) == (whole.updates, whole.scheduler_steps)

    saved = sorted(pathlib.Path().glob("*.ckpt"), key=lambda path: int(path.stem[5:]))[:-1]
    resumed = fit(ckpt_path=draw.choice(saved)) if saved else None
    if resumed and resumed.batches:
        assert resumed.plan.updates == resumed.updates
        # Resumed at an epoch's last batch, Lightning runs past its end, which shifts `frequency`; 2.0 does so twice.
        slip = 2 if LIGHTNING < (2, 1) else 1
        assert resumed.plan.scheduler_steps(cadence) == pytest.approx(resumed.scheduler_steps, abs=slip)


def test_a_long_run_is_counted_without_walking_it():
    plan = Plan(batches_per_epoch=3, max_epochs=10**12, accumulation=((0, 1), (10, 2)))
    assert plan.updates == 30 + 2 * (10**12 - 10)


def test_a_stream_has_a_known_length_only_by_max_steps():
    assert Plan(None, None, max_steps=100).updates == 100
    assert not Plan(None, 3, max_steps=100).is_known()
    assert not Plan(10, None).is_known()


@pytest.mark.parametrize("max_epochs", [None, 1000])
def test_a_run_resumed_after_its_epochs_last_update_still_has_its_later_ones(max_epochs):
    """DeepSpeed makes no update from the two batches that are left of this epoch."""
    plan = Plan(10, max_epochs, 100, ((0, 4),), batch=8, updates_done=2, updates_on_short_window=False)
    assert plan.updates == 98
