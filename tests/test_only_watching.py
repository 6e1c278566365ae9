"""Whatever the logger, the disk, the step's Python and the compiler, the user's results are those without us."""

import csv
import os
import random
import threading
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lightning_steptime import LRScheduleCheck, StepTimeCallback
from lightning_steptime.record import writer_thread

from draws import seeds
from harness import LIGHTNING, let_the_record_catch_up, loader, make_trainer, pl, spend
from safety import cosine

USERS_KEYS = ("loss", "lr", "val")
PYTHON_IN_THE_STEP = [
    lambda: 0,
    lambda: sum(k for k in range(20_000)),
    lambda: sorted(range(5000), key=lambda k: -k)[0],
    lambda: sum([abs(k) for k in range(5000)]),
    random.random,
]


def csv_points(logger):
    with open(Path(logger.log_dir, "metrics.csv")) as file:
        rows = list(csv.DictReader(file))
    return {key: [(row["step"], row[key]) for row in rows if row[key]] for key in USERS_KEYS}


def tensorboard_points(logger):
    events = EventAccumulator(logger.log_dir).Reload()
    return {key: [(event.step, event.value) for event in events.Scalars(key)] for key in USERS_KEYS}


def mlflow_points(logger):
    histories = {key: logger.experiment.get_metric_history(logger.run_id, key) for key in USERS_KEYS}
    return {key: sorted((point.step, point.value) for point in history) for key, history in histories.items()}


def mlflow_logger():
    """One new experiment in ten draws from ``random`` for its id, so it is made here, before the run is seeded."""
    uri = Path("my runs").absolute().as_uri()
    pytest.importorskip("mlflow").MlflowClient(uri).create_experiment("mine")
    return pl.loggers.MLFlowLogger("mine", tracking_uri=uri)


LOGGERS = [
    (lambda: pl.loggers.CSVLogger("logs"), csv_points),
    (lambda: pl.loggers.TensorBoardLogger("logs"), tensorboard_points),
    (mlflow_logger, mlflow_points),
]


class Drawn(pl.LightningModule):
    def __init__(self, python, is_compiled):
        super().__init__()
        self.network = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout(), torch.nn.Linear(4, 1))
        self.python = python
        self.graphs = []
        self.run_network = self.network.forward
        if is_compiled:
            self.run_network = torch.compile(self.network.forward, backend=self.keep_graph, fullgraph=True)

    def keep_graph(self, graph, inputs):
        self.graphs.append([node.op for node in graph.graph.nodes])
        return graph.forward

    def training_step(self, batch, batch_idx):
        spend(700)
        loss = self.run_network(batch).square().mean() * (1 + self.python() % 1)
        self.log_dict({"loss": loss, "lr": self.optimizers().param_groups[0]["lr"]})
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val", self.network(batch).mean())

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 0.01)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": cosine(optimizer), "interval": "step"}}


@pytest.fixture
def disk(monkeypatch):
    """Sets what the record's files do when they are opened."""
    answers = threading.Event()
    behaviours = {"well": int, "full": lambda: os.write(-1, b""), "dead": lambda: answers.wait(120)}
    real_open = Path.open

    def choose(state):
        def opening(path, *args, **kwargs):
            if path.name.endswith(".jsonl.gz"):
                behaviours[state]()
            return real_open(path, *args, **kwargs)

        monkeypatch.setattr(Path, "open", opening)
        if state == "dead":
            monkeypatch.setattr(writer_thread, "END_WAIT_S", 0.01)

    yield choose
    answers.set()
    let_the_record_catch_up()


def files_but_ours(logger):
    """The names without what differs between any two runs."""
    varying = [str(getattr(logger, name, None) or "-") for name in ("run_id", "experiment_id")]
    names = []
    for path in Path().rglob("*"):
        if path.is_file() and not {"steptime"} & set(path.parts):
            name = str(path).partition(".tfevents.")[0]
            names.append(name.replace(varying[0], "run").replace(varying[1], "experiment"))
    return sorted(names)


@pytest.mark.parametrize("seed", seeds(9))
def test_weights_logs_and_files_are_those_without_us(seed, disk, tmp_path, monkeypatch, faults):
    draw = random.Random(seed)
    make_logger, read_points = LOGGERS[seed % len(LOGGERS)]
    state = ["well", "full", "dead"][seed // len(LOGGERS) % 3]
    python = draw.choice(PYTHON_IN_THE_STEP)
    is_compiled = draw.random() < 0.4 and LIGHTNING >= (2, 2)
    every = draw.choice([1, 2, 5])
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    disk(state)

    def run(folder, *ours):
        (tmp_path / folder).mkdir()
        monkeypatch.chdir(tmp_path / folder)
        logger = make_logger()
        torch.compiler.reset()
        torch.manual_seed(seed)
        random.seed(seed)
        model = Drawn(python, is_compiled)
        trainer = make_trainer(*ours, logger=logger, log_every_n_steps=every, max_epochs=2, enable_checkpointing=True)
        trainer.fit(model, loader(6, shuffle=True), loader(2))
        weights = [parameter.tolist() for parameter in model.parameters()]
        return weights, model.graphs, read_points(logger), files_but_ours(logger)

    timer = StepTimeCallback(summary=False)
    assert run("with", timer, LRScheduleCheck()) == run("without")
    assert timer.report().steps == 12
    assert all(isinstance(fault, OSError) for fault in faults)
    assert bool(faults) == (state != "well")
