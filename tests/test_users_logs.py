"""The user's own points arrive as they do without us, on the same axis, and their files stay whole."""

import csv
import os
import resource
import signal
from contextlib import contextmanager
from pathlib import Path

import fsspec
import pytest
import torch
from real_loggers import csv_file, mlflow, tensorboard, wandb_records, wandb_rows
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lightning_steptime import LRScheduleCheck, StepTimeCallback, load_report, section
from lightning_steptime.lightning.logs.mlflow_keys import may_use_files

from harness import LIGHTNING, Model, Recording, loader, make_trainer, pl, timed
from schedules import linear

appends_to_csv = pytest.mark.skipif(LIGHTNING < (2, 1), reason="its CSVLogger rewrites the file in every save")


def both():
    return StepTimeCallback(summary=False, lines=False), LRScheduleCheck()


class Logging(Model):
    """It calls ``log(model)`` in each step. With a GPU, the host runs far ahead of it."""

    def __init__(self, log, gpu=None, **options):
        super().__init__(**options)
        self.log_in_step, self.gpu = log, gpu

    def loss(self, batch):
        if self.gpu:
            self.gpu.launch(10)
        self.log_in_step(self)
        return super().loss(batch)


def log_loss(model):
    model.log("loss", float(model.batches))


@pytest.fixture(params=["on_time", "late"])
def gpu(request):
    return request.getfixturevalue("cuda") if request.param == "late" else None


@pytest.fixture
def wandb():
    wandb = pytest.importorskip("wandb")
    yield wandb
    wandb.finish()
    wandb.tensorboard.unpatch()


def wandb_logger(wandb, **options):
    settings = wandb.Settings(x_disable_stats=True, x_disable_meta=True, disable_git=True, console="off")
    return pl.loggers.WandbLogger(save_dir=Path.cwd(), offline=True, settings=settings, **options)


def at_global_step(model):
    log_loss(model)
    model.logger.experiment.log({"mine": model.batches}, step=model.global_step)


def at_epoch(model):
    if model.batches % 10 == 0:
        model.logger.experiment.log({"mine": model.batches}, step=model.current_epoch)


def without_a_step(model):
    log_loss(model)
    model.logger.experiment.log({"mine": model.batches})


@pytest.mark.parametrize(
    ("log", "every", "count"),
    [(at_global_step, 1, 30), (at_global_step, 4, 30), (at_epoch, 1, 3), (without_a_step, 2, 30)],
)
def test_the_users_rows_in_wandb_are_as_without_us(log, every, count, gpu, wandb):
    def rows_with(*callbacks):
        logger = wandb_logger(wandb)
        trainer = make_trainer(*callbacks, logger=logger, log_every_n_steps=every, max_epochs=3)
        trainer.fit(Logging(log, gpu, scheduler=linear(30)), loader(10))
        return wandb_rows(wandb_records(logger.experiment))

    def users(rows):
        keys = ("mine", "loss", "epoch", "trainer/global_step", "_step")
        return [[row.get(key) for key in keys] for row in rows if "mine" in row or "loss" in row]

    rows = rows_with(*both())
    assert users(rows) == users(rows_with())
    assert sum("mine" in row for row in rows) == count
    assert [row["steptime/step"] for row in rows if "steptime/step_ms" in row][-1] == 29


def test_our_points_in_wandb_have_their_own_steps(wandb):
    logger, second = wandb_logger(wandb, prefix="job"), Recording()
    model = Logging(log_loss, scheduler=linear(12), forward=lambda batches: batches)
    make_trainer(*both(), logger=[logger, second], log_every_n_steps=4, max_epochs=2).fit(model, loader(6))
    records = wandb_records(logger.experiment)
    axes = {record.metric.name: record.metric.step_metric for record in records if record.HasField("metric")}
    for key in ("steptime/step_ms", "steptime/epoch/forward_s", "lr/CostlySGD", "lr_expected/CostlySGD"):
        name = f"job-{key}"
        assert [(row[axes[name]], row[name]) for row in wandb_rows(records) if name in row] == second.points[key]


def test_wandb_follows_the_users_event_file_to_its_end(wandb):
    class Predicting(Logging):
        def forward(self, batch):
            return batch

    logger = wandb_logger(wandb, sync_tensorboard=True)
    run = logger.experiment
    model = Predicting(lambda model: model.loggers[0].log_metrics({"mine": model.batches}, model.batches))
    trainer = make_trainer(*both(), logger=[tensorboard()[0], logger], log_every_n_steps=5)
    trainer.fit(model, loader(20))
    trainer.predict(model, loader())
    rows = wandb_rows(wandb_records(run))
    assert len(list(Path("logs").rglob("*tfevents*"))) == 1
    assert [(row["global_step"], row["mine"]) for row in rows if "mine" in row] == [(n, n) for n in range(1, 21)]
    assert [row["global_step"] for row in rows if "steptime/step_ms" in row] == [4, 9, 14, 19]


@pytest.mark.parametrize("make", [tensorboard, csv_file, mlflow])
def test_the_users_points_are_as_without_us(make, gpu):
    def log(model):
        log_loss(model)
        model.logger.log_metrics({"direct": model.batches}, model.batches)
        if model.batches > 7:
            model.log("lr", 7.0)

    def points_with(*callbacks):
        logger, read = make()
        trainer = make_trainer(*callbacks, logger=logger, log_every_n_steps=2, max_epochs=2)
        trainer.fit(Logging(log, gpu, scheduler=linear(12)), loader(6))
        return [read(key) for key in ("loss", "direct", "lr", "epoch")]

    points = points_with(*both())
    assert points == points_with()
    assert list(map(len, points)) == [6, 12, 3, 6]


@pytest.mark.parametrize("when", ["before", "during"])
def test_a_layout_of_the_users_is_the_one_that_tensorboard_shows(when):
    def add_layout(moment):
        if when == moment:
            logger.experiment.add_custom_scalars({"the user's": {"chart": ["Multiline", ["loss"]]}})

    logger, _ = tensorboard()
    add_layout("before")
    timed(Logging(lambda model: add_layout("during")), logger=logger)
    timed(Model(), logger=logger)
    last = EventAccumulator(logger.log_dir).Reload().Tensors("custom_scalars__config__")[-1]
    assert b"the user's" in last.tensor_proto.string_val[0]
    assert {str(file.parent) for file in Path.cwd().rglob("*tfevents*")} == {logger.log_dir}


@contextmanager
def limit_on_file_size():
    """Gives a function that sets the size beyond which a write fails, as on a full disk."""
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    try:
        yield lambda size: resource.setrlimit(resource.RLIMIT_FSIZE, (size or limits[0], limits[1]))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


class OwnCSVLogger(pl.loggers.CSVLogger):
    def log_metrics(self, metrics, step=None):
        super().log_metrics(metrics, step)


@appends_to_csv
@pytest.mark.parametrize("kind", [pl.loggers.CSVLogger, OwnCSVLogger])
def test_a_disk_that_fills_after_the_last_step_costs_no_row(kind, faults):
    class Filling(Logging):
        def on_train_epoch_end(self):
            limit(Path(logger.log_dir, "metrics.csv").stat().st_size // 2)

    logger, read = csv_file(kind)
    with limit_on_file_size() as limit:
        make_trainer(both()[0], logger=logger, log_every_n_steps=1).fit(Filling(log_loss), loader(40))
    assert read("loss") == [(step, step + 1) for step in range(40)]
    assert faults
    assert [file.name for file in Path(logger.log_dir).glob("metrics*")] == ["metrics.csv"]


@appends_to_csv
def test_half_a_row_of_ours_does_not_spoil_the_users_next(faults):
    def log(model):
        limit(None)
        logger.log_metrics({"mine": model.batches}, model.batches)
        logger.save()
        if model.batches == 3:
            limit(Path(logger.log_dir, "metrics.csv").stat().st_size + 10)

    logger, read = csv_file()
    with limit_on_file_size() as limit:
        timed(Logging(log), loader(6), logger=logger, log_every_n_steps=1)
    assert read("mine") == [(step, step) for step in range(1, 7)]
    assert [step for step, _ in read("steptime/step_ms")] == list(range(6))
    assert faults


@appends_to_csv
def test_rows_without_a_step_are_numbered_as_without_us():
    logger, read = csv_file()
    timed(Logging(lambda model: logger.log_metrics({"mine": 7})), logger=logger, log_every_n_steps=1)
    assert read("mine") == [(step, 7) for step in range(4)]


@appends_to_csv
def test_a_linked_csv_file_keeps_its_link_and_its_mode():
    def log(model):
        log_loss(model)
        if model.batches == 2:
            file.rename("elsewhere.csv")
            file.symlink_to(Path("elsewhere.csv").resolve())
            file.chmod(0o640)

    logger, read = csv_file(prefix="job")
    file = Path(logger.log_dir, "metrics.csv")
    timed(Logging(log), logger=logger, log_every_n_steps=1)
    assert (file.is_symlink(), file.stat().st_mode & 0o777) == (True, 0o640)
    assert (len(read("job-loss")), len(read("job-steptime/epoch/forward_s"))) == (4, 1)


@appends_to_csv
def test_a_remote_csv_file():
    logger = pl.loggers.CSVLogger("memory://users-logs")
    timed(Logging(log_loss), logger=logger, log_every_n_steps=1, timer=StepTimeCallback(dirpath="record"))
    with fsspec.open(f"{logger.log_dir}/metrics.csv", "r") as file:
        rows = list(csv.DictReader(file))
    assert [
        sum(bool(row[key]) for row in rows) for key in ("loss", "steptime/step_ms", "steptime/epoch/forward_s")
    ] == [4, 4, 1]


@pytest.mark.parametrize("prefix", ["", "job"])
@pytest.mark.parametrize("key", ["lr", "lr/CostlySGD", "lr/CostlySGD/x", "lr_expected"])
def test_every_key_outside_ours_stays_free_in_mlflows_files(key, prefix):
    logger, read = mlflow(prefix=prefix)
    make_trainer(*both(), logger=logger, log_every_n_steps=1).fit(Model(linear(4)), loader())
    logger.log_metrics({key: 7.0}, 0)
    prefix += "-" * bool(prefix)
    assert read(prefix + key) == [(0, 7)]
    assert len(read(f"{prefix}steptime/lr/CostlySGD")) == len(read(f"{prefix}steptime/lr_expected/CostlySGD")) == 4


def test_only_a_store_without_files_keeps_our_usual_keys():
    assert all(map(may_use_files, ["file:./mlruns", "mlruns", r"C:\mlruns", "https://mlflow.example"]))
    assert not any(map(may_use_files, ["sqlite:///mlflow.db", "postgresql+psycopg2://db.example/runs", "databricks"]))


@pytest.mark.parametrize("fits_before", [0, 1])
def test_a_group_added_later_has_a_key_in_mlflows_files(fits_before):
    def unfreeze(model):
        if model.batches == 3 - 2 * fits_before:
            model.trainer.optimizers[0].add_param_group({"params": [torch.nn.Parameter(torch.ones(1))], "lr": 0.5})

    logger, read = mlflow()
    for model in [Model()] * fits_before + [Logging(unfreeze)]:
        timed(model, logger=logger, log_every_n_steps=1)
    assert read("steptime/lr.CostlySGD.pg2")[-1] == (3, 0.5)


@pytest.mark.parametrize(
    "names", [["主干", "头部"], ["x" * 300, "x" * 301], ["a", "a/b"], ["", "..", "a//b", "b/", "c:d"]]
)
def test_mlflow_takes_every_point_whatever_the_names(names, recwarn):
    class Named(Model):
        def make_optimizer(self):
            groups = [{"params": [torch.ones(1)], "name": name, "lr": lr} for lr, name in enumerate(names)]
            return torch.optim.SGD(groups, 1)

        def loss(self, batch):
            with section("前向"):
                return super().loss(batch)

    logger, read = mlflow(prefix="job")
    timed(Named(forward=1), logger=logger, log_every_n_steps=1)
    keys = logger.experiment.get_run(logger.run_id).data.metrics
    lrs = sorted(read(key) for key in keys if key.startswith("job-steptime/lr"))
    assert lrs == [[(step, lr) for step in range(4)] for lr in range(len(names))]
    assert [warning for warning in recwarn if "MLFlow" in str(warning.message)] == []


@pytest.mark.parametrize("folder", ["mlruns", "my runs", "试验 100%"])
def test_the_record_lies_in_mlflows_run(folder):
    logger, _ = mlflow(folder)
    report = timed(Model(), logger=logger)
    assert os.listdir() == [folder]
    assert not Path(folder, "steptime").exists()
    assert load_report(Path(folder, logger.experiment_id, logger.run_id)) == report


def log_samples_as_step(model):
    log_loss(model)
    model.log("step", 100.0 * model.batches)


def test_our_points_follow_the_users_own_step(gpu):
    logger = Recording()
    model = Logging(log_samples_as_step, gpu, scheduler=linear(10))
    make_trainer(*both(), logger=logger, log_every_n_steps=3, max_epochs=2).fit(model, loader(5))
    assert logger.steps("loss") == [300, 600, 900]
    for key in ("steptime/step_ms", "lr/CostlySGD", "lr_expected/CostlySGD"):
        assert logger.steps(key) == [300, 600, 900, 1000]
    assert logger.steps("steptime/epoch/forward_s") == [500, 1000]


def test_the_lr_check_alone_follows_the_users_own_step():
    logger = Recording()
    model = Logging(log_samples_as_step, scheduler=linear(7))
    make_trainer(LRScheduleCheck(), logger=logger, log_every_n_steps=3).fit(model, loader(7))
    assert logger.steps("lr_expected/CostlySGD") == [300, 600, 700]


def test_a_step_that_is_logged_by_epoch_moves_only_the_epochs_points(gpu):
    class ByEpoch(Logging):
        def validation_step(self, batch, batch_idx):
            self.log_dict({"val": 1.0, "step": 50.0 + self.current_epoch})

    logger, model = Recording(), ByEpoch(log_loss, gpu)
    trainer = make_trainer(*both(), logger=logger, log_every_n_steps=2, max_epochs=2)
    trainer.fit(model, loader(4), loader(1))
    trainer.validate(model, loader(1), verbose=False)
    assert logger.steps("steptime/step_ms") == logger.steps("loss") == [1, 3, 5, 7]
    ours = logger.steps("steptime/epoch/forward_s") + logger.steps("steptime/validate/step_ms")
    assert ours == logger.steps("val") == [50, 51, 52]


@pytest.mark.parametrize("options", [{"logger": False}, {"on_epoch": True}])
def test_a_step_that_moves_no_axis(options):
    logger = Recording()
    model = Logging(lambda model: (log_loss(model), model.log("step", 100.0, **options)))
    timed(model, logger=logger, log_every_n_steps=2)
    assert logger.steps("steptime/step_ms") == logger.steps("loss") == [1, 3]
    assert logger.steps("steptime/epoch/forward_s") == [3]
