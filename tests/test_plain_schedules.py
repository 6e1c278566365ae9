"""The LR check in a plain loop, during the run and under check-lr."""

import json
from pathlib import Path

import pytest
import torch
from accelerate import Accelerator
from lightning_fabric import Fabric
from torch.optim import lr_scheduler

from harness import codes, loader, only
from loops import Net, sgd, step, timed_block, train
from schedules import linear


def run(make, by="update", epochs=4, batches=32, **options):
    model = Net()
    optimizer = sgd(model)
    scheduler = make(optimizer)
    hooks = {"update": {"after_step": scheduler.step}, "epoch": {"after_epoch": scheduler.step}, "never": {}}[by]
    return timed_block(lambda: train(model, optimizer, loader(batches), epochs, **hooks), **options.get("given", {}))


def cosine(length):
    return lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, length)


def warm_cosine(optimizer):
    parts = [lr_scheduler.LinearLR(optimizer, 0.1, total_iters=8), lr_scheduler.CosineAnnealingLR(optimizer, 120)]
    return lr_scheduler.SequentialLR(optimizer, parts, [8])


@pytest.mark.parametrize("given", [{}, {"epochs": 4}, {"updates": 128}])
@pytest.mark.parametrize(
    ("make", "by"),
    [
        (linear(128, 12), "update"),
        (cosine(4), "epoch"),
        (warm_cosine, "update"),
        (lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.1, 128), "update"),
        (lambda optimizer: lr_scheduler.StepLR(optimizer, 2), "epoch"),
        (lambda optimizer: lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 20), "update"),
    ],
)
def test_a_right_schedule_has_no_finding(make, by, given):
    assert run(make, by, given=given).findings == []


@pytest.mark.parametrize("given", [{}, {"epochs": 4}])
@pytest.mark.parametrize(
    ("make", "by", "code", "cause"),
    [
        (linear(64, 6), "update", "lr-ends-early", "batch_size"),
        (cosine(4), "update", "lr-ends-early", "interval"),
        (cosine(128), "epoch", "lr-never-finishes", "interval"),
    ],
)
def test_a_wrong_length_is_found_with_its_cause(make, by, code, cause, given):
    finding = only(run(make, by, given=given).findings)
    assert (finding.code, cause in finding.evidence["causes"]) == (code, True)
    assert [word for word in ("interval", "training_step", "on_train", "Trainer") if word in finding.fix] == []


@pytest.mark.parametrize(("given", "steps"), [({"updates": 128}, range(1, 4)), ({}, range(70, 75))])
def test_when_the_warning_comes(given, steps, our_warnings, capsys):
    model, warned = Net(), []
    optimizer = sgd(model)
    scheduler = linear(64, 6)(optimizer)

    def after_step():
        scheduler.step()
        warned.append(bool(our_warnings()))

    timed_block(lambda: train(model, optimizer, loader(32), 4, after_step), summary=True, **given)
    assert warned.index(True) in steps
    assert "LambdaLR lasts 64 updates, which is 2 epochs of this loader." in capsys.readouterr().err


def test_a_scheduler_that_is_stepped_now_and_then_is_not_taken_for_one_that_counts_updates():
    model = Net()
    optimizer = sgd(model)
    scheduler = cosine(10)(optimizer)

    def script():
        for index, batch in enumerate(loader(100)):
            step(model, optimizer, batch)
            if index % 10 == 0:
                scheduler.step()

    assert codes(timed_block(script, updates=100).findings) == []


def test_a_forgotten_scheduler_and_a_run_that_stops_early():
    assert codes(run(cosine(128), "never").findings) == ["lr-not-stepped"]
    assert [(each.code, each.severity) for each in run(cosine(177)).findings] == [("lr-never-finishes", "note")]


def test_an_lr_that_is_set_by_hand_is_shown_and_judged():
    model = Net()
    optimizer = sgd(model)

    def script():
        for index, batch in enumerate(loader(90)):
            optimizer.param_groups[0]["lr"] = 0.1 * min(1, (index % 30 + 1) / 10)
            step(model, optimizer, batch)

    report = timed_block(script)
    assert only(report.findings).evidence["causes"] == ["repeated_warmup"]
    assert report.learning_rates["CostlySGD"]["peak"] == 0.1


@pytest.mark.parametrize("framework", ["fabric", "accelerate"])
def test_a_scheduler_of_a_wrapped_optimizer(framework):
    model = Net()
    wrap = Fabric(accelerator="cpu").setup_optimizers if framework == "fabric" else Accelerator(cpu=True).prepare
    optimizer = wrap(torch.optim.SGD(model.parameters(), 0.1))
    scheduler = cosine(1280)(optimizer)
    finding = only(timed_block(train, model, optimizer, loader(32), 4, scheduler.step, epochs=4).findings)
    assert (finding.code, "1,280" in finding.message) == ("lr-never-finishes", True)


def test_a_first_update_with_fewer_batches(capsys):
    model = Net()
    optimizer = sgd(model)
    scheduler = cosine(75)(optimizer)

    def script():
        for _ in range(3):
            for index, batch in enumerate(loader(100)):
                model(batch).sum().backward()
                if index % 4 == 0:
                    optimizer.step(), scheduler.step()

    report = timed_block(script, epochs=3, summary=True)
    assert (report.findings, report.settings["accumulate_grad_batches"]) == ([], 4)
    assert (
        "With 4 batches to an update, CosineAnnealingLR lasts 75 updates, which is 3 epochs" in capsys.readouterr().err
    )


@pytest.mark.parametrize("given", [{}, {"epochs": 20}])
@pytest.mark.parametrize(("stepped_after", "length"), [(range(5, 20), 15), (range(1, 20, 2), 10)])
def test_a_scheduler_that_is_not_stepped_after_each_epoch(stepped_after, length, given):
    model, epochs = Net(), iter(range(20))
    optimizer = sgd(model)
    scheduler = cosine(length)(optimizer)

    def after_epoch():
        if next(epochs) in stepped_after:
            scheduler.step()

    assert timed_block(lambda: train(model, optimizer, loader(8), 20, after_epoch=after_epoch), **given).findings == []


SCRIPT = """
import sys, time, torch
from torch.utils.data import DataLoader, DistributedSampler
import os
data = torch.ones(640, 4)
sampler = None
if "RANK" in os.environ:
    torch.distributed.init_process_group("gloo")
    sampler = DistributedSampler(data)
loader = DataLoader(data, 8, sampler=sampler)
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, int(sys.argv[1]))
for epoch in range(10):
    for batch in loader:
        model(batch).sum().backward()
        optimizer.step()
        torch.save(model, "weights.pt")
        if sys.argv[2] == "update":
            scheduler.step()
    if sys.argv[2] == "epoch":
        scheduler.step()
"""


@pytest.mark.real_clock
@pytest.mark.parametrize(
    ("options", "arguments", "status", "updates", "found"),
    [
        ("--epochs 10", "800 update", 0, 800, []),
        ("--updates 800", "10 epoch", 0, 800, []),
        ("--epochs 10", "800 epoch", 1, 800, [("lr-never-finishes", "interval")]),
        ("--epochs 10 --devices 4", "800 update", 1, 200, [("lr-never-finishes", "world_size")]),
    ],
)
def test_check_lr_takes_a_plain_loop(options, arguments, status, updates, found, cli):
    Path("train.py").write_text(SCRIPT)
    Path("weights.pt").write_text("trained")
    result = cli("check-lr", "train.py", "--json", *options.split(), "--", *arguments.split())
    data = json.loads(result[1])
    assert (result[0], data["plan"]["updates"]) == (status, updates)
    assert [(each["code"], each["evidence"]["causes"][0]) for each in data["findings"]] == found
    assert (Path("weights.pt").read_text(), len(list(Path().iterdir()))) == ("trained", 2)


DISTRIBUTED = """
import torch
from torch.utils.data import DataLoader, DistributedSampler
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 800)
loader = DataLoader(torch.ones(640, 4), 8)
backward = torch.Tensor.backward
{}
for epoch in range(10):
    for batch in loader:
        backward(model(batch).sum())
        optimizer.step()
        scheduler.step()
"""
WAYS = {
    "ddp": """
torch.distributed.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(model)
loader = DataLoader(loader.dataset, 8, sampler=DistributedSampler(loader.dataset))""",
    "fabric": """
from lightning_fabric import Fabric
fabric = Fabric(accelerator="cuda", precision="16-mixed")
fabric.launch()
model, optimizer = fabric.setup(model, optimizer)
loader, backward = fabric.setup_dataloaders(loader), fabric.backward""",
    "accelerate": """
from accelerate import Accelerator, state
state.AcceleratorState._reset_state(True)  # an earlier test's
model, optimizer, loader = Accelerator().prepare(model, optimizer, loader)""",
}
WAYS["fabric run"] = WAYS["fabric"].replace("fabric.launch()", "")  # that command launches it


@pytest.mark.real_clock
@pytest.mark.parametrize("way", WAYS)
def test_check_lr_shards_the_data_as_the_framework_would(way, cli):
    Path("train.py").write_text(DISTRIBUTED.format(WAYS[way]))
    status, out, err = cli("check-lr", "train.py", "--json", "--epochs", 10, "--devices", 2, "--num-nodes", 2)
    assert status == 1, err
    assert json.loads(out)["plan"] == {"world_size": 4, "batches_per_epoch": 20, "updates": 200}
    assert [each["evidence"]["causes"][0] for each in json.loads(out)["findings"]] == ["world_size"]


@pytest.mark.real_clock
@pytest.mark.parametrize(("strategy", "name"), [("'dp'", "dp"), ("DataParallelStrategy()", "DataParallelStrategy")])
def test_check_lr_gives_no_plan_for_a_fabric_that_shards_otherwise(strategy, name, refused):
    way = WAYS["fabric"].replace("Fabric(", f"Fabric(strategy={strategy}, ")
    Path("train.py").write_text(DISTRIBUTED.format(f"from lightning_fabric.strategies import *{way}"))
    assert f"The strategy {name} cannot be simulated" in refused("check-lr", "train.py", "--epochs", 10, "--devices", 2)


@pytest.mark.real_clock
@pytest.mark.skipif(torch.__version__ < "2.6", reason="this torch cannot be told to skip compiling")
def test_check_lr_compiles_nothing(cli):
    Path("train.py").write_text(DISTRIBUTED.format("model = torch.compile(model, backend=lambda *args: 1 / 0)"))
    status, _, err = cli("check-lr", "train.py", "--epochs", 10)
    assert status == 0, err


@pytest.mark.real_clock
def test_check_lr_passes_no_script_that_ignores_the_devices(refused):
    Path("train.py").write_text(DISTRIBUTED.format(""))
    assert "trains as 1 rank" in refused("check-lr", "train.py", "--epochs", 10, "--devices", 4)


@pytest.mark.real_clock
def test_check_lr_needs_the_length_and_sees_the_end_of_a_long_epoch(cli, refused, monkeypatch):
    Path("train.py").write_text(SCRIPT)
    assert "Pass --updates N or --epochs N" in refused("check-lr", "train.py", "--", 10, "epoch")
    monkeypatch.setattr("lightning_steptime.loop.preflight._EPOCH_S", 0)
    status, out, _ = cli("check-lr", "train.py", "--epochs", 10, "--", 10, "epoch")
    assert (status, "80 batches an epoch on each, 800 updates." in out) == (0, True)


@pytest.mark.real_clock
def test_check_lr_takes_the_length_from_the_scripts_own_timer(cli):
    timer = "import lightning_steptime; lightning_steptime.StepTimer(epochs=10).__enter__()\n"
    Path("train.py").write_text(timer + SCRIPT)
    assert [cli("check-lr", "train.py", "--", length, "update")[0] for length in (800, 400)] == [0, 1]
