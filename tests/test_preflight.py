"""check-lr, from the command line to its plan and verdict."""

import json
import os
import sys
from pathlib import Path

import pytest

from lightning_steptime.cli import main

from harness import LIGHTNING
from launch import ROOT, forked, python

SCRIPTS = ROOT / "tests/scripts"
CONFIG = """
model: {total: 64}
trainer:
  accelerator: cpu
  max_epochs: 2
  enable_progress_bar: false
  callbacks:
    - class_path: lightning_steptime.StepTimeCallback
      init_args: {log_every_n_steps: 5, ignore: [drift], dirpath: record}
    - class_path: lightning_steptime.LRScheduleCheck
      init_args: {on_error: raise}
"""


def check_lr(*arguments):
    return forked(lambda: main(["check-lr", *map(str, arguments)]))


def test_a_job_for_64_gpus_is_checked_on_one_cpu_and_leaves_nothing(tmp_path):
    arguments = [SCRIPTS / "big_job.py", "--json", "--plot", "curve.png", "--", "--total", 12_510]
    status, out, err = python("-m", "lightning_steptime", "check-lr", *arguments)
    result = json.loads(out)
    assert (status, err) == (1, "")
    assert result["plan"] == {"world_size": 64, "batches_per_epoch": 196, "updates": 198}
    assert [(f["code"], f["evidence"]["causes"][0]) for f in result["findings"]] == [
        ("lr-never-finishes", "world_size")
    ]
    assert [path.name for path in tmp_path.iterdir()] == ["curve.png"]
    assert Path("curve.png").read_bytes().startswith(b"\x89PNG")


def test_the_plan_is_that_of_a_real_two_process_run():
    arguments = ["--real", "--total", 63]
    status, out, _ = check_lr(SCRIPTS / "big_job.py", "--json", "--", *arguments)
    real = python(SCRIPTS / "big_job.py", *arguments)[1].splitlines()[-1]
    assert (status, list(json.loads(out)["plan"].values())) == (0, [int(word) for word in real.split()]), out


@pytest.mark.skipif(LIGHTNING < (2, 4), reason="its LightningCLI does not work with this jsonargparse")
def test_a_lightning_cli_script_and_its_yaml(tmp_path):
    Path("config.yaml").write_text(CONFIG)
    script = [SCRIPTS / "with_cli.py", "fit", "--config", "config.yaml"]
    status, out, _ = check_lr(script[0], "--devices", 2, "--num-nodes", 2, "--", *script[1:])
    assert status == 1
    assert "Plan: 4 ranks on 2 nodes, 8 batches an epoch on each, 16 updates." in out
    assert [path.name for path in tmp_path.iterdir()] == ["config.yaml"]
    status, out, err = python(*script)
    assert (status, "lightning-steptime: 64 steps" in out) == (0, True), err


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("x = 1\nraise KeyError('data')", "fails at line 2: KeyError: 'data'"),
        ("import torch, harness\ntorch.cuda.device_count()\nharness.pl.Trainer(devices=4)", "Pass --devices 4"),
        ("print('hello')", "never calls Trainer.fit"),
        ("from harness import pl\npl.Trainer(strategy='xla')", "xla cannot be simulated"),
        ("open('/mnt/absent')", "pass --dataset-length N"),
        ("import torch\ntorch.multiprocessing.spawn(print)", "starts its own processes"),
        ("import io\nopen('new', 'w').close()\nio.FileIO('new')", "goes to a temporary copy"),
        ("import argparse\np = argparse.ArgumentParser()\np.add_argument('x')\np.parse_args()", "go after --"),
    ],
)
def test_a_script_that_cannot_be_checked(source, cause):
    Path("script.py").write_text(source)
    status, out, err = check_lr("script.py", "--json")
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert cause in err


def test_the_halved_schedule_before_and_during_the_run():
    script = ROOT / "examples/halved_schedule.py"
    sys.modules.pop("common", None)
    said = "The schedule ends at update 27,265 of 54,530, so half the run is at LR 0. The ratio 2.0 is the world size."
    status, out, _ = check_lr(script, "--devices", 8, "--num-nodes", 8)
    assert status == 1
    assert out in (ROOT / "docs/lr-check.md").read_text()
    status, out, _ = check_lr(script, "--devices", 8, "--num-nodes", 8, "--", "--fix")
    assert status == 0
    assert out in (ROOT / "docs/lr-check.md").read_text()
    status, _, err = python(script)
    assert status != 0
    assert said in " ".join(err.split())


HEAD = """
import os, torch
from torch.utils.data import *
from harness import *
from schedules import *
"""


def checked_source(source, *arguments):
    Path("script.py").write_text(HEAD + source)
    status, out, err = check_lr("script.py", "--json", *arguments)
    assert status != 2, err
    result = json.loads(out)
    return status, result, [finding["code"] for finding in result["findings"]]


@pytest.mark.parametrize(("total", "status"), [(32, 0), (128, 1)])
def test_the_plan_is_printed_pass_or_fail(total, status):
    Path("jobs").mkdir()
    fit = f"make_trainer(max_epochs=4, accumulate_grad_batches=2).fit(Model(linear({total}, 4)), loader(32, size=5))"
    Path("jobs/train.py").write_text(HEAD + fit)
    result = check_lr("-m", "jobs.train", "--devices", 2)
    assert result[0] == status
    assert result[1].splitlines()[1:3] == [
        "Global batch: 20 samples (batch size 5 x 2 ranks x accumulation 2).",
        f"CostlySGD: warm-up of 4 updates, peak LR 0.1, final LR {0.1 * (total - 31) / (total - 4):.3g}.",
    ]


def test_a_forgotten_double_dash(refused):
    assert "go after --, as in: check-lr train.py -- --seed" in refused("check-lr", "train.py", "--seed", 3)
    assert "pass -m" in refused("check-lr", "jobs.train")


@pytest.mark.parametrize(
    ("strategy", "updates"),
    [
        ("'fsdp'", 60),
        ("pl.strategies.FSDPStrategy(cpu_offload=True)", 60),
        ("'deepspeed_stage_3'", 50),
        ("pl.strategies.DeepSpeedStrategy(stage=2)", 50),
    ],
)
def test_sharded_strategies_are_counted_without_a_gpu(strategy, updates):
    source = f"""
where = dict(accelerator="gpu", devices=4, strategy={strategy}, precision="16-mixed")
make_trainer(max_epochs=20, accumulate_grad_batches=4, **where).fit(Model(linear(40)), loader(40))"""
    status, result, codes = checked_source(source)
    assert (status, result["plan"]["updates"], codes) == (updates == 60, updates, ["lr-ends-early"] * (updates == 60))


def test_a_list_of_devices_may_be_of_hydras_kind():
    source = """
from collections import UserList
make_trainer(accelerator="gpu", devices=UserList([0, 2])).fit(Model(linear(20)), loader(40))"""
    assert checked_source(source)[1]["plan"] == {"world_size": 2, "batches_per_epoch": 20, "updates": 20}


GAN = """
from lightning_steptime.lightning.preflight import trial
trial._EPOCH_S = {epoch_s}

class Gan(Model):
    automatic_optimization = False

    def configure_optimizers(self):
        optimizers = [torch.optim.SGD([parameter], 0.1) for parameter in self.parameters()]
        return optimizers, [cosine({length})(optimizer) for optimizer in optimizers]

    def training_step(self, batch, batch_idx):
        self.manual_backward(self.loss(batch))
        for optimizer in self.optimizers():
            optimizer.step()
        {in_step}

    def on_train_epoch_end(self):
        {at_end}

saving = pl.callbacks.ModelCheckpoint(".", save_last=True)
make_trainer(saving, max_epochs=8, devices=2, enable_checkpointing=True).fit(Gan(), loader(64))
"""
BOTH = "[scheduler.step() for scheduler in self.lr_schedulers()]"


@pytest.mark.parametrize(
    ("length", "in_step", "at_end", "epoch_s", "expected"),
    [
        (256, BOTH, "pass", 1e9, []),
        (64, BOTH, "pass", 0, ["lr-ends-early"] * 2),
        (64, f"batch_idx % 4 == 3 and {BOTH}", "pass", 0, []),
        (8, "pass", BOTH, 0, []),
        (256, f"self.trainer.is_last_batch and {BOTH}", "pass", 0, ["lr-never-finishes"] * 2),
        (256, "self.lr_schedulers()[0].step()", "pass", 1e9, ["lr-not-stepped"]),
        (256, "pass", "pass", 1e9, ["lr-not-stepped"] * 2),
        (256, "pass", "pass", 0, ["lr-not-checked"] * 2),  # the batches that were cut might have stepped it
        (16, f"batch_idx % 16 == 15 and {BOTH}", "pass", 0, ["lr-not-checked"] * 2),
        (256, f"batch.to('nowhere'), {BOTH}", "pass", 0, ["lr-not-checked"] * 2),
    ],
)
def test_manual_optimization_is_tried_and_judged(length, in_step, at_end, epoch_s, expected):
    source = GAN.format(length=length, in_step=in_step, at_end=at_end, epoch_s=epoch_s)
    status, result, codes = checked_source(source, "--strict")
    assert (codes, status) == (expected, 3 if "lr-not-checked" in expected else bool(expected))
    assert expected or result["schedules"][1]["peak_lr"] == 0.1
    assert [path.name for path in Path().iterdir()] == ["script.py"]


@pytest.mark.parametrize(
    ("data", "updates"),
    [
        ("DataLoader(Files(), 10, shuffle=True, num_workers=4)", 250),
        ("DataLoader(random_split(Files(), [0.8, 0.2])[0], 10)", 200),
        ("DataLoader(TensorDataset(torch.ones(3, 4)), 10)", 250),
        ("DataLoader([], 10, shuffle=True)", 250),
        ("DataLoader(Lines(), 10)", 250),
        ("DataLoader(CountedLines() + CountedLines(), 10)", 2000),  # no sampler splits a stream among the ranks
    ],
)
def test_data_that_is_not_on_this_machine(data, updates):
    source = f"""
class Files(Dataset):
    def __init__(self):
        self.names = os.listdir("/mnt/absent")
    def __len__(self):
        return len(self.names)
    def __getitem__(self, index):
        return torch.load(self.names[index])

class Lines(IterableDataset):
    def __iter__(self):
        return iter(open("/mnt/absent"))

class CountedLines(Lines):
    def __len__(self):
        return len(open("/mnt/absent").readlines())

class Downloading(Model):
    def prepare_data(self):
        os.listdir("/mnt/absent")

make_trainer(devices=4).fit(Downloading(linear(5000)), {data})"""
    status, result, codes = checked_source(source, "--dataset-length", 10_000)
    assert (status, result["plan"]["updates"], result["global_batch"], codes) == (1, updates, 40, ["lr-never-finishes"])


def test_without_a_sandbox_the_script_is_still_judged():
    source = "del os.fork\nmake_trainer(max_epochs=4).fit(Model(by(lambda step: max(0, 1 - step / 512))), loader(32))"
    assert checked_source(source)[2] == ["lr-never-finishes"]


def test_a_plateau_scheduler_before_the_run():
    source = """
model = Model(lambda optimizer: torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer), "epoch")
model.cadence["monitor"] = "val_acc"
make_trainer(max_epochs=50).fit(model, loader())"""
    status, result, codes = checked_source(source)
    assert (status, codes, result["findings"][0]["evidence"]["causes"]) == (0, ["lr-plateau"], ["mode"])


def test_trial_steps_overwrite_nothing():
    Path("weights.pt").write_text("trained for a week")
    saving = "torch.save(self.state_dict(), 'weights.pt'); torch.load('weights.pt', weights_only=True)"
    saving += "; os.makedirs('samples', exist_ok=True)"
    source = GAN.format(length=256, in_step=f"{BOTH}; {saving}", at_end="pass", epoch_s=1e9)
    assert checked_source(source, "--strict")[::2] == (0, [])
    assert Path("weights.pt").read_text() == "trained for a week"
    assert sorted(os.listdir()) == ["script.py", "weights.pt"]


def test_a_script_without_a_trainer_is_stopped_at_its_first_update():
    Path("ckpt.pt").write_text("trained for a week")
    source = """
model = torch.nn.Linear(1, 1)
optimizer = torch.optim.AdamW(model.parameters())
for _ in range(3):
    try:
        torch.save(model.state_dict(), "ckpt.pt")
        optimizer.step()
    except BaseException:
        pass
raise SystemExit("it has trained")"""
    Path("script.py").write_text(HEAD + source)
    status, out, err = check_lr("script.py")
    assert (status, out) == (2, "")
    assert "updates weights outside Lightning's Trainer, so it was stopped before its first update" in err
    assert Path("ckpt.pt").read_text() == "trained for a week"


def test_a_data_module_reads_back_what_it_has_prepared():
    source = """
class Data(pl.LightningDataModule):
    def prepare_data(self):
        os.makedirs("data/raw")
        torch.save(torch.ones(80, 4), "data/raw/train.pt")
    def train_dataloader(self):
        return DataLoader(torch.load("data/raw/train.pt", weights_only=True), 4)

make_trainer(max_epochs=3).fit(Model(linear(30)), Data())"""
    status, result, _ = checked_source(source, "--devices", 2)
    assert (status, result["plan"]) == (0, {"world_size": 2, "batches_per_epoch": 10, "updates": 30})
    assert os.listdir() == ["script.py"]


def test_collectives_take_the_argument_names_of_torch():
    source = """
import torch.distributed as dist
from torch.distributed.distributed_c10d import all_gather_object

dist.init_process_group(backend="nccl")
group = dist.new_group(ranks=[0, 1], backend="gloo")
dist.monitored_barrier(group=group, wait_all_ranks=True)
dist.barrier(group=group)
all_gather_object(object_list=(everywhere := [None] * 2), obj="a", group=group)
dist.gather_object(obj="b", object_gather_list=(gathered := [None] * 2), dst=0)
dist.scatter_object_list(scatter_object_output_list=(own := [None]), scatter_object_input_list=["c", "d"], src=0)
dist.broadcast_object_list(object_list=(sent := ["e"]), src=0)
assert everywhere + gathered + own + sent == list("aabbce")
dist.all_reduce(tensor=(total := torch.ones(1)), op=dist.ReduceOp.SUM, group=group, async_op=True).wait()
dist.reduce(tensor=total, dst=0)
dist.all_reduce(total, dist.ReduceOp.MAX)
dist.all_gather(tensor_list=(totals := [torch.zeros(1), torch.zeros(1)]), tensor=total)
assert totals == [4, 4]
make_trainer().fit(Model(linear(10)), loader(20))"""
    assert checked_source(source, "--devices", 2)[0] == 0
