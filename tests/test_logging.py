from pathlib import Path

import pytest
import torch
from real_loggers import csv_file, mlflow, tensorboard
from tensorboard.backend.event_processing.event_file_loader import EventFileLoader

from lightning_steptime import StepTimeCallback
from lightning_steptime.measure.batches import batch_shape

from harness import Manual, Model, Recording, Validated, loader, make_trainer, pl, timed


def halving(optimizer):
    return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)


def test_a_point_is_the_mean_of_its_window_and_the_last_window_is_logged():
    logger = Recording()
    timed(
        Model(halving, forward=lambda batches: 10 * batches, backward=5), loader(5), logger=logger, log_every_n_steps=2
    )
    assert logger.points["steptime/forward_ms"] == [(1, 15), (3, 35), (4, 50)]
    assert logger.points["steptime/step_ms"] == [(1, 20), (3, 40), (4, 55)]
    assert logger.points["steptime/step_max_ms"] == [(1, 25), (3, 45), (4, 55)]
    assert logger.values("steptime/samples_per_s") == pytest.approx([100, 50, 2 / 0.055])
    assert logger.points["lr/CostlySGD"] == [(1, 0.05), (3, 0.0125), (4, 0.00625)]
    assert "steptime/comm_ms" not in logger.points


def test_epoch_totals():
    logger = Recording()
    timed(Validated(forward=10, validation=30), loader(3, ms=4), loader(1), logger=logger, max_epochs=2)
    assert logger.points["steptime/epoch/forward_s"] == [(2, 0.03), (5, 0.03)]
    assert logger.points["steptime/epoch/validation_s"] == [(2, 0.03), (5, 0.03)]
    assert logger.points["steptime/epoch/loader_start_s"] == [(2, 0.004), (5, 0.004)]


def test_our_interval_overrides_the_trainers():
    logger = Recording()
    timed(Model(), timer=StepTimeCallback(log_every_n_steps=1), logger=logger, log_every_n_steps=50)
    assert logger.steps("steptime/step_ms") == [0, 1, 2, 3]


@pytest.mark.parametrize("raw", [False, True])
def test_the_lr_is_the_one_that_a_manual_update_used(raw):
    logger = Recording()
    timed(Manual(raw, scheduler=halving, step_scheduler=True), loader(3), logger=logger, log_every_n_steps=1)
    assert logger.points["lr/CostlySGD"] == [(0, 0.1), (1, 0.05), (2, 0.025)]


def test_an_lr_set_just_before_the_update():
    class Warming(Model):
        def on_before_optimizer_step(self, optimizer):
            optimizer.param_groups[0]["lr"] = self.batches / 100

    logger = Recording()
    timed(Warming(), loader(2), logger=logger, log_every_n_steps=1)
    assert logger.values("lr/CostlySGD") == [0.01, 0.02]


def test_every_optimizer_and_group_has_a_key():
    class Several(Manual):
        def configure_optimizers(self):
            groups = [{"params": [self.layer.weight], "name": "body"}, {"params": [self.layer.bias], "lr": 0.2}]
            return [torch.optim.SGD(groups, 0.1), torch.optim.SGD(self.parameters(), torch.tensor(0.5))]

        def training_step(self, batch, batch_idx):
            for optimizer in self.optimizers():
                optimizer.step()

    logger = Recording()
    timed(Several(), logger=logger)
    lrs = {key: points for key, points in logger.points.items() if key.startswith("lr/")}
    assert lrs == {"lr/SGD/body": [(3, 0.1)], "lr/SGD/pg2": [(3, 0.2)], "lr/SGD-1": [(3, 0.5)]}


@pytest.mark.parametrize(
    ("batch", "size"),
    [
        ({"ids": ["a", "b"], "x": (torch.ones(3, 2), torch.ones(5))}, 3),
        (torch.tensor(1.0), 1),
        (["only", "text"], None),
        ([iter([torch.ones(2)])], None),
    ],
)
def test_batch_size(batch, size):
    assert (batch_shape(batch) or [None])[0] == size


@pytest.mark.parametrize("options", [{"logger": False}, {"barebones": True}])
def test_no_logger_means_a_report_and_no_file(options, tmp_path):
    assert timed(Model(forward=10), **options).seconds["forward"] == pytest.approx(0.04)
    assert list(tmp_path.iterdir()) == []


def test_the_progress_bar_figure_is_opt_in():
    for wanted, shown in ((True, {"step_ms": 10}), (False, {})):
        trainer = make_trainer(StepTimeCallback(progress_bar=wanted), enable_progress_bar=True)
        trainer.fit(Model(forward=10), loader())
        assert trainer.progress_bar_metrics == shown


@pytest.mark.parametrize(("make", "lr"), [(tensorboard, "lr"), (csv_file, "lr"), (mlflow, "steptime/lr")])
def test_real_loggers_hold_what_was_logged(make, lr):
    (logger, read), second = make(), Recording()
    options = {"logger": [logger, second], "log_every_n_steps": 2, "accumulate_grad_batches": 2}
    timed(Model(halving, forward=8, optimizer=4), loader(6), **options)
    assert read("steptime/step_ms") == second.points["steptime/step_ms"] == [(1, 20), (2, 20)]
    assert read(f"{lr}/CostlySGD") == [(1, pytest.approx(0.05)), (2, pytest.approx(0.025))]
    assert read("steptime/epoch/forward_s") == [(2, pytest.approx(0.048))]


def test_samples_a_second_are_named_for_what_they_count():
    report = timed(Model(forward=10, setup=160), loader(4))
    assert report.samples_per_s == pytest.approx({"within_steps": 200, "whole_run": 40})
    assert "40.0 samples/s over the whole run" in str(report)


def test_a_point_is_one_event_in_tensorboard():
    logger = pl.loggers.TensorBoardLogger("logs")
    timed(Model(forward=1), logger=logger, log_every_n_steps=2)
    [file] = Path(logger.log_dir).glob("events.*")
    tags = [{value.tag for value in event.summary.value} for event in EventFileLoader(str(file)).Load()]
    points = [each for each in tags if "steptime/step_ms" in each]
    assert points
    assert all("steptime/forward_ms" in each for each in points)


def test_a_tensorboard_logger_of_the_users_own_sees_every_point():
    class Watching(pl.loggers.TensorBoardLogger):
        def log_metrics(self, metrics, step=None):
            keys.update(metrics)

    keys = set()
    timed(Model(forward=1), logger=Watching("logs"), log_every_n_steps=2)
    assert "steptime/forward_ms" in keys
