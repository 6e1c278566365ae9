"""check-lr changes its process for good, so each test starts one."""

import json
from pathlib import Path

import pytest

from harness import LIGHTNING
from launch import ROOT, python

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
    return python("-m", "lightning_steptime", "check-lr", *arguments)


def test_a_job_for_64_gpus_is_checked_on_one_cpu_and_leaves_nothing(tmp_path):
    status, out, err = check_lr(SCRIPTS / "big_job.py", "--json", "--plot", "curve.png", "--", "--total", 12_510)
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
    assert (status, list(json.loads(out)["plan"].values())) == (0, [int(word) for word in real.split()])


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
        ("from harness import pl\npl.Trainer(strategy='deepspeed')", "deepspeed cannot be simulated"),
    ],
)
def test_a_script_that_cannot_be_checked(source, cause):
    Path("script.py").write_text(source)
    status, out, err = check_lr("script.py", "--json")
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert cause in err


def test_the_halved_schedule_before_and_during_the_run():
    script = ROOT / "examples/halved_schedule.py"
    said = "The schedule ends at update 27,265 of 54,530, so half the run is at LR 0. The ratio 2.0 is the world size."
    status, out, _ = check_lr(script)
    assert status == 1
    assert said in " ".join(out.split())
    assert out in (ROOT / "docs/lr-check.md").read_text()
    status, out, _ = check_lr(script, "--", "--fix")
    assert status == 0
    assert out in (ROOT / "docs/lr-check.md").read_text()
    status, _, err = python(script)
    assert status != 0
    assert said in " ".join(err.split())
