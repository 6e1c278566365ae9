"""The private names that we rely on all stand in one table, exist, and can go without harm."""

import ast
import copy
import re
import sys
from contextlib import suppress
from functools import cache
from importlib import import_module

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel
from torchmetrics import SumMetric

from lightning_steptime.base import internals
from lightning_steptime.base.internals import Private
from lightning_steptime.lightning import internals as lightnings
from lightning_steptime.measure.memory import host

from fake_cuda import FakeCuda
from harness import PACKAGE, Manual, Model, Validated, loader, make_trainer, pl
from launch import ROOT
from loops import Net, sgd, timed_block, train
from safety import both, cosine
from scenarios import Fetching, OnGpu, on_plateau, scaled
from schedules import warm_cosine


def entries(value):
    return value.values() if isinstance(value, dict) else value if isinstance(value, list) else [value]


VALUES = [*vars(internals).values(), *vars(lightnings).values()]
TABLE = [entry for value in VALUES for entry in entries(value) if isinstance(entry, Private)]
LOOPS = {"fit_loop", "epoch_loop", "val_loop", "validate_loop", "test_loop", "predict_loop"}
SINCE_TORCH_2_5 = [
    internals.NODE_INPUTS,
    internals.IS_SPARSE_LOOKUP,
    internals.FRAME_CALLBACK,
    *internals.HEADER_FOLDERS,
]
SOURCES = [
    path for path in (ROOT / "lightning_steptime").rglob("*.py") if path.name not in ("internals.py", "migration.py")
]


class Everything(Validated):
    def __init__(self):
        super().__init__(warm_cosine(12))
        self.total = SumMetric()

    def validation_step(self, batch, batch_idx):
        self.total(1.0)

    test_step = predict_step = validation_step


def run_every_stage(trainer):
    model = Everything()
    trainer.fit(model, loader(6), loader(2))
    for stage in (trainer.validate, trainer.test, trainer.predict):
        stage(model, loader(2))
    return model


@pytest.fixture(scope="module")
def roots():
    class Looking(pl.Callback):
        def on_validation_batch_start(self, trainer, module, *args):
            loop = found.setdefault("EvaluationLoop", copy.copy(trainer.fit_loop.epoch_loop.val_loop))
            with suppress(AttributeError):  # that is for the test of the name to say
                found.setdefault("SequentialIterator", lightnings.LOADER_ITERATOR.of(loop))

    found, profiler = {}, pl.profilers.SimpleProfiler()
    trainer = make_trainer(Looking(), profiler=profiler)
    model = run_every_stage(trainer)
    make_trainer(swa := pl.callbacks.StochasticWeightAveraging(0.1, 2), max_epochs=2).fit(Validated(), loader())
    return found | {
        "Trainer": trainer,
        "Loop": trainer.fit_loop,
        "PredictionLoop": trainer.predict_loop,
        "TensorBoardLogger": pl.loggers.TensorBoardLogger("unused"),
        "SummaryWriter": pl.loggers.TensorBoardLogger("unused").experiment,
        "StochasticWeightAveraging": swa,
        "DDPStrategy": pl.strategies.DDPStrategy,
        "DistributedDataParallel": DistributedDataParallel,
        "Module": model,
        "WorkersIterator": iter(loader(1, num_workers=1)),
        "EmbeddingNode": torch.nn.Embedding(2, 2)(torch.tensor(0)).grad_fn,
        "Node": (model.layer.weight * 2).grad_fn,
        "Tensor": model.layer.weight,
        "SequentialLR": warm_cosine(12)(torch.optim.SGD(model.parameters(), 0.1)),
        "actions": list(profiler.recorded_durations),
    }


@pytest.mark.parametrize("private", TABLE, ids=repr)
def test_it_still_exists(private, roots):
    if private in SINCE_TORCH_2_5 and torch.__version__ < "2.5":
        pytest.skip("it is not read under this torch")
    is_object = private.root[0].isupper()
    root = roots[private.root] if is_object else import_module(private.root.replace("pytorch_lightning", PACKAGE))
    assert hasattr(private.owner(root), private.name), f"{private} has gone"


@pytest.mark.parametrize(
    "action", [lightnings.EPOCH_ACTION, lightnings.BATCH_ACTION, *lightnings.FETCH_ACTIONS.values()]
)
def test_lightning_still_names_the_action(action, roots):
    assert any(name.endswith(action) for name in roots["actions"]), f"{action} has gone"


def fit(model, *callbacks, data=None, val=None, **options):
    make_trainer(*both(), *callbacks, **{"max_epochs": 2, **options}).fit(model, data or loader(2), val)
    assert model.batches == 4


def in_every_stage():
    assert run_every_stage(make_trainer(*both(), logger=pl.loggers.TensorBoardLogger("logs"))).batches == 6


def on_a_gpu():
    with FakeCuda().installed():
        fit(OnGpu(forward=2))


def set_the_lr(trainer, *args):
    trainer.optimizers[0].param_groups[0]["lr"] = 1.0


def cut_short():
    with pytest.raises(ZeroDivisionError):
        fit(Model(forward=lambda batches: 0 / (batches - 3)))


def with_an_embedding():
    class Looking(Model):
        def loss(self, batch):
            return super().loss(batch) + self.table(torch.tensor([1])).sum()

    model = Looking()
    model.table = torch.nn.Embedding(10_000, 64)
    fit(model, data=loader(4), max_epochs=1)


def predicting_with_a_leak():
    class Predicting(Model):
        def predict_step(self, batch, batch_idx):
            self.batches += 1

    model = Predicting()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(host, "held", lambda sizes: 10**7 * (1 + model.batches))
        make_trainer(*both()).predict(model, loader(20))
    assert model.batches == 20


def with_hyperparameters():
    model = Model()
    model.save_hyperparameters({"width": 4})
    fit(model)


def in_a_plain_loop():
    model = Net(forward=1)
    timed_block(train, model, sgd(model), loader(2), 2, lambda: None, lambda: torch.save({}, "weights.pt"))
    assert not torch.equal(model.layer.weight, Net().layer.weight)


RUNS = [
    lambda: fit(Model(warm_cosine(12), forward=1, backward=1)),
    lambda: fit(on_plateau(Validated), val=loader(1)),
    lambda: fit(Model(cosine), **scaled()),
    lambda: fit(Fetching()),
    lambda: fit(Manual(raw_backward=True)),
    with_hyperparameters,
    lambda: fit(Model(cosine), pl.callbacks.LambdaCallback(on_train_batch_start=set_the_lr)),
    cut_short,
    lambda: fit(Model(), data=loader(2, num_workers=1)),
    lambda: fit(Model(cosine), pl.callbacks.StochasticWeightAveraging(0.1, 2)),
    in_every_stage,
    on_a_gpu,
    with_an_embedding,
    predicting_with_a_leak,
    in_a_plain_loop,
]
ELSEWHERE = re.compile(
    r"DDP|[Dd]istributed|DatasetFetcher|prepare_data|_get_iterator|cuda._sleep|_current_graph_task_id"
    r"|_should_accumulate|epoch_loop$|spawn._wrap|_compiled_call_impl|tree_map_only|_HEADER_"
)
"""Only ranks, a loader's worker, a replay's child, and the commands read these."""


class Watched(Private):
    def __getattribute__(self, name):
        if name in ("of", "owner", "name"):
            vars(self)["was_read"] = True
        return super().__getattribute__(name)


@cache
def first_run_to_read():
    runs = {}
    with pytest.MonkeyPatch.context() as patch:
        for private in TABLE:
            patch.setattr(private, "__class__", Watched)
        for run in RUNS:
            run()
            runs = {private: run for private in TABLE if vars(private).pop("was_read", False)} | runs
    return runs


@pytest.mark.parametrize("private", [each for each in TABLE if not ELSEWHERE.search(repr(each))], ids=repr)
def test_training_goes_on_without_it(private, monkeypatch, faults):
    def gone(*args):
        raise AttributeError(f"{private} has gone")

    if private in SINCE_TORCH_2_5 and torch.__version__ < "2.5":
        pytest.skip("it is not read under this torch")
    assert private in first_run_to_read(), "no run reads it"
    run = first_run_to_read()[private]
    for way in ("of", "owner"):
        monkeypatch.setattr(private, way, gone)
    monkeypatch.setattr(private, "name", "gone")
    monkeypatch.setattr(private, "__class__", Watched)
    run()
    assert vars(private).pop("was_read")
    assert [fault for fault in faults if "gone" not in str(fault)] == []


def test_no_private_name_stands_anywhere_else():
    trees = {path: ast.parse(path.read_text()) for path in SOURCES}
    nodes = [(path, node) for path, tree in trees.items() for node in ast.walk(tree)]
    ours = {node.name for _, node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    ours |= {
        node.attr for _, node in nodes if isinstance(node, ast.Attribute) and getattr(node.value, "id", "") == "self"
    }
    ours |= {
        "_exit",
        "_getframe",
        "_current_frames",
        "_Base",
        "_replace",
        "_run_module_as_main",
        "_DummyThread",
    }  # Python's
    ours |= {"_step", "_batch_start", "_batch_end", "_backward", "_dataloader"}  # a CSV column, endings of hooks
    ours |= {"_s", "_ms", "_mb", "_memory_mb", "_ceiling"}  # endings of keys
    ours |= {"_pin_memory_loop"}  # in the name of torch's thread, which only hides it from a list
    used = {
        (path.name, name)
        for path, node in nodes
        if isinstance(name := node.attr if isinstance(node, ast.Attribute) else getattr(node, "value", None), str)
        and (re.fullmatch(r"_[A-Za-z]\w*", name) or name in LOOPS)
    }
    assert {(file, name) for file, name in used if name not in ours} == set()


def test_a_loaded_module_is_read_without_the_import_system():
    """A collection can call us in the middle of the user's import, whose lock Python 3.10 cannot take twice."""
    internals.GRAPH_TASK_ID.get()
    files = set()
    sys.setprofile(lambda frame, event, argument: files.add(frame.f_code.co_filename))
    try:
        internals.GRAPH_TASK_ID.get()
    finally:
        sys.setprofile(None)
    assert internals.__file__ in files
    assert [file for file in files if "importlib" in file] == []
