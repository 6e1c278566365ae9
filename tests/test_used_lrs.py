"""The LR curves of optimizers that are replaced, or that have very many parameter groups."""

import gc
import weakref

import pytest
import torch

from lightning_steptime import LRScheduleCheck, StepTimeCallback, load_steps
from lightning_steptime.measure.used_lrs import UsedLRs

from fake_cuda import DeviceScalar
from harness import Manual, Model, Recording, loader, make_trainer, timed


def replacing(base, kinds):
    class Replacing(base):
        def __init__(self):
            super().__init__()
            self.made = []

        def make_optimizer(self):
            count = len(self.made)
            optimizer = kinds[count % len(kinds)](self.parameters(), lr=1 / (count + 1))
            self.made.append(weakref.ref(optimizer))
            return optimizer

        def on_train_epoch_start(self):
            if self.current_epoch:
                self.trainer.strategy.setup_optimizers(self.trainer)

        def on_train_end(self):
            gc.collect()
            self.alive = [made() is not None for made in self.made]

    return Replacing()


@pytest.mark.parametrize("base", [Model, Manual])
def test_a_replaced_optimizer_is_freed_and_its_curve_goes_on(base):
    model, logger = replacing(base, [torch.optim.Adam]), Recording()
    report = timed(model, loader(2), logger=logger, log_every_n_steps=2, max_epochs=10)
    assert model.alive == [False] * 9 + [True]
    assert logger.values("lr/Adam") == [1 / count for count in range(1, 11)]
    assert report.learning_rates == {"Adam": {"first": 1, "peak": 1, "peak_update": 0, "final": 0.1}}


def test_optimizers_of_two_kinds_take_turns():
    model = replacing(Model, [torch.optim.Adam, torch.optim.SGD])
    assert timed(model, loader(2), max_epochs=4).learning_rates == {
        "Adam": {"first": 1, "peak": 1, "peak_update": 0, "final": 1 / 3},
        "SGD": {"first": 1 / 2, "peak": 1 / 2, "peak_update": 2, "final": 1 / 4},
    }
    assert model.alive == [False, False, False, True]


def test_a_replacement_with_other_groups_has_other_curves():
    def named(name):
        return lambda parameters, lr: torch.optim.SGD([{"params": parameters, "name": name}], lr)

    report = timed(replacing(Model, [named("head"), named("all")]), loader(2), max_epochs=2)
    assert {name: lrs["first"] for name, lrs in report.learning_rates.items()} == {"SGD/head": 1, "SGD/all": 0.5}


class Grouped(Model):
    def __init__(self, lrs, **options):
        super().__init__(**options)
        self.lrs = lrs

    def make_optimizer(self):
        return torch.optim.SGD([{"params": [torch.ones(1)], "lr": lr} for lr in self.lrs], 1)


def halving(optimizer):
    return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)


def lr_points(logger):
    return {key: logger.values(key) for key in logger.points if key.startswith("lr")}


@pytest.mark.parametrize("count", [17, 500])
def test_many_groups_are_summarized(count):
    logger, timer = Recording(), StepTimeCallback(dirpath="record", summary=False)
    model = Grouped([3.0] * (count - 3) + [8.0, 2.0, 4.0], scheduler=halving)
    report = timed(model, loader(2), callbacks=[LRScheduleCheck()], timer=timer, logger=logger, log_every_n_steps=1)
    curves = {"SGD/lowest": [2, 1], "SGD/highest": [8, 4]}
    assert lr_points(logger) == {
        f"{kind}/{name}": lrs for kind in ("lr", "lr_expected") for name, lrs in curves.items()
    }
    assert {name: [lrs["first"], lrs["final"]] for name, lrs in report.learning_rates.items()} == curves
    assert {name for name in load_steps("record") if name.startswith("lr")} == {f"lr/{name}" for name in curves}


@pytest.mark.parametrize(("count", "keys"), [(16, 16), (17, 2)])
@pytest.mark.parametrize("callback", [StepTimeCallback, LRScheduleCheck])
def test_up_to_sixteen_groups_have_a_key_each(callback, count, keys):
    logger = Recording()
    make_trainer(callback(), logger=logger).fit(Grouped([1.0] * count, scheduler=halving), loader(2))
    assert len(lr_points(logger)) == keys


def test_groups_that_are_added_beyond_the_limit():
    class Unfreezing(Grouped):
        def on_train_epoch_end(self):
            self.trainer.optimizers[0].add_param_group({"params": [torch.ones(1)], "lr": 0.5})

    lrs = timed(Unfreezing([1.0] * 16), max_epochs=2).learning_rates
    assert (len(lrs), lrs["SGD/pg16"]["final"], lrs["SGD/lowest"]["peak_update"]) == (18, 1, 4)


@pytest.mark.parametrize("sync", ["events", "blocking"])
def test_many_lrs_on_a_gpu_are_read_only_once_they_have_arrived(sync, cuda):
    class OnGPU(Grouped):
        def loss(self, batch):
            cuda.launch(10)
            return super().loss(batch)

    logger, model = Recording(), OnGPU([torch.tensor(float(lr)).as_subclass(DeviceScalar) for lr in range(1, 21)])
    timed(model, loader(2), timer=StepTimeCallback(sync=sync), logger=logger, log_every_n_steps=1)
    assert lr_points(logger) == {"lr/SGD/lowest": [1, 1], "lr/SGD/highest": [20, 20]}


def test_groups_share_a_curve_until_they_part_and_the_different_curves_are_few():
    optimizer = Grouped([1.0] * 100).make_optimizer()
    used = UsedLRs(optimizer, [optimizer], 0, torch.device("cpu"))

    def curves_after_an_update(lrs):
        for group, lr in zip(optimizer.param_groups, lrs, strict=True):
            group["lr"] = float(lr)
        used.after_update([optimizer])
        return [curve.lrs for curve in used.curves().values()]

    assert curves_after_an_update([1] * 100) == [(1,)] * 100
    assert curves_after_an_update([1] * 99 + [2]) == [(1,)] * 99 + [(1, 2)]
    assert curves_after_an_update(range(2, 102)) == [(1, lr) for lr in range(2, 18)]
    assert curves_after_an_update([0] * 100) == [(1, lr, 0) for lr in range(2, 18)]
