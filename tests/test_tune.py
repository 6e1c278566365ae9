"""`tune`: what it recommends from made-up trials, and what real trials do to a script."""

import json
import math
import random
import signal
import textwrap
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
from torch.utils.data import DataLoader

from lightning_steptime.errors import InputError
from lightning_steptime.tuning import applying, runner
from lightning_steptime.tuning.results import Measurement, Place
from lightning_steptime.tuning.trial import COUNT_FLOPS, FREE_DATA

from harness import PACKAGE
from launch import finish, forked, python, start


class Script:
    """Stands in for the trials of a script. ``factors`` says by how much each setting changes the model's time."""

    def __init__(self, monkeypatch, data=0.0, noise=0.01, seed=0, planned=100_000, **factors):
        self.data, self.noise, self.planned, self.factors = data, noise, planned, factors
        self.draw, self.now, self.requests = random.Random(seed), 0.0, []
        Path("train.py").touch()
        monkeypatch.setattr(runner, "run_trial", self.run)
        monkeypatch.setattr(runner, "import_ahead", lambda baseline: None)
        monkeypatch.setattr(runner, "time", self)

    def monotonic(self):
        return self.now

    def run(self, request, timeout):
        self.now += 4
        self.requests.append(request)
        settings = request.settings
        workers = settings.get("num_workers", 0)
        growth = settings.get("batch_size", 8) / 8
        compute, losses, one_off = 0.05 + 0.05 * growth, [1 / (1 + step / 50) for step in range(40)], 0
        for name in settings:
            effect = self.factors.get(name, 1)
            if isinstance(effect, BaseException):
                raise effect
            if isinstance(effect, list):
                effect, losses = 0.5, effect
            compute *= effect
            one_off += 60 * (name == "compile")
        waiting = max(0, self.data * growth / workers - compute) if workers else self.data * growth
        waiting *= request.experiment != FREE_DATA
        step = compute + waiting
        described = {"framework": "pytorch", "cores_per_rank": 4, "threads": 4, "precision": "32-true"}
        described |= {"num_workers": [workers], "persistent_workers": [False]}
        measurement = Measurement(
            step * math.exp(self.draw.gauss(0, self.noise)),
            one_off,
            self.planned,
            8 * growth,
            False,
            {"data": waiting / step, "forward": 0.8 * compute / step, "optimizer": 0.2 * compute / step},
            described | {"precision": settings.get("precision", "32-true"), "threads": settings.get("num_threads", 4)},
            losses,
        )
        return replace(
            measurement,
            flops_per_step=2e9 if request.experiment == COUNT_FLOPS else None,
            startup_seconds=10_000,
            peak_memory_bytes=round(1e9 * growth),
            batch_size=8,
            can_fuse="fused" not in settings,
            has_fast_bfloat16=True,
            is_compiled="compile" in settings,
            model="Net",
            places={"loader": [Place("train.py:7", "")], "optimizer": [Place("train.py:9", "")]},
        )


@pytest.fixture
def tuned(cli):
    def run(*options):
        status, out, err = cli("tune", "train.py", "--json", *options)
        assert (status, "as it is" in err) == (0, True)
        return json.loads(out)

    return run


def reasons(result):
    return {name: trial["reason"] for trial in reversed(result["trials"]) for name in list(trial["settings"])[-1:]}


def test_the_gains_are_combined_confirmed_and_given_as_edits(monkeypatch, tuned, cli):
    script = Script(monkeypatch, data=0.2, fused=0.8)
    result = tuned()
    best = result["best"]
    assert (best["settings"], best["speedup"]) == ({"num_workers": 4, "fused": True}, pytest.approx(3.75, rel=0.03))
    assert best["interval"][0] < 3.75 < best["interval"][1]
    assert best["whole_script_speedup"] == pytest.approx(40_000 / 18_000, rel=0.03)
    assert [edit["location"] for edit in best["edits"]] == ["train.py:7", "train.py:9"]
    assert (result["trials"][0]["settings"], script.now <= 300) == ({"num_workers": 4}, True)
    assert result["limits"]["free_data"]["speedup"] == pytest.approx(3.75, rel=0.05)
    assert result["limits"]["flops_per_s"] == pytest.approx(2e9 / 0.3, rel=0.03)
    larger = [trial for trial in result["trials"] if "batch_size" in trial["settings"]]
    assert (larger[0]["changes"], larger[0]["peak_memory_bytes"]) == ("the training itself", 2e9)
    Script(monkeypatch, data=0.2, fused=0.8)
    out = cli("tune", "train.py")[1]
    assert "train.py:7: pass num_workers=4 to the DataLoader" in out
    assert "lightning-steptime run train.py --set num_workers=4 --set fused=True" in out


def test_gains_that_are_each_within_the_noise_add_up(monkeypatch, tuned):
    found = 0
    for seed in range(20):
        Script(monkeypatch, noise=0.12, seed=seed, fused=0.82, precision=0.82)
        found += {"fused", "precision"} <= tuned()["best"]["settings"].keys()
    assert found >= 10  # judged one at a time, both are found in less than a third


@pytest.mark.parametrize("noise", [0.01, 0.05, 0.15])
def test_noise_alone_is_not_recommended(noise, monkeypatch, tuned):
    recommended = 0
    for seed in range(40):
        Script(monkeypatch, noise=noise, seed=seed)
        recommended += bool(tuned()["best"]["settings"])
    assert recommended <= 2


@pytest.mark.parametrize(
    ("effect", "reason"),
    [
        (InputError("train.py fails at line 3: OutOfMemoryError"), "OutOfMemoryError"),
        (TimeoutError(), "it hung"),
        ([1.0, math.nan] * 20, "its loss is not finite"),
        ([1.0] * 40, "its loss strays"),
        (1.5, "slower"),
    ],
)
def test_a_trial_that_goes_wrong_is_one_row_with_its_reason(effect, reason, monkeypatch, tuned):
    Script(monkeypatch, precision=effect, fused=0.8)
    result = tuned()
    assert (reason in reasons(result)["precision"], result["best"]["settings"]) == (True, {"fused": True})


@pytest.mark.parametrize(("planned", "is_taken"), [(100_000, True), (1000, False), (None, False)])
def test_compiling_counts_against_the_runs_length(planned, is_taken, monkeypatch, tuned):
    Script(monkeypatch, planned=planned, compile=0.5)
    result = tuned()
    [trial] = [trial for trial in result["trials"] if list(trial["settings"]) == ["compile"]]
    assert (trial["break_even_steps"], "compile" in result["best"]["settings"]) == (
        pytest.approx(1200, rel=0.1),
        is_taken,
    )


def test_a_setting_that_fails_while_it_is_confirmed_is_not_recommended(monkeypatch, tuned):
    script = Script(monkeypatch, data=0.2)

    def run(request, timeout):
        is_confirming = sum(not each.settings for each in script.requests) > 3
        if is_confirming and request.settings == script.requests[-1].settings == {"num_workers": 4}:
            raise InputError("out of memory")  # in the second round, which begins as the first ended
        return script.run(request, timeout)

    monkeypatch.setattr(runner, "run_trial", run)
    result = tuned()
    assert (result["best"]["settings"], result["notes"][0]) == (
        {},
        "Fresh runs did not confirm num_workers=4: out of memory.",
    )


def test_it_says_what_there_was_no_time_for(monkeypatch, tuned):
    Script(monkeypatch, data=0.2)
    note = tuned("--minutes", 0.25)["notes"][0]
    assert [each in note for each in ("num_workers", "free data", "FLOPs", "batch_size=16")] == [True] * 4


def test_ctrl_c_prints_what_is_known(monkeypatch, cli):
    Script(monkeypatch, data=0.2, fused=KeyboardInterrupt())
    status, out, _ = cli("tune", "train.py")
    assert (status, "num_workers=4" in out, "interrupted" in out) == (130, True, True)


DATA = """
import time
import torch
from torch.utils.data import DataLoader

class Slow:
    def __len__(self):
        return 4000

    def __getitem__(self, index):
        time.sleep(0.01)
        return torch.ones(4)

open("results.txt", "w").write("overwritten")
loader = DataLoader(Slow(), 4)
"""
PLAIN = """
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for batch in loader:
    model(batch).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
"""
LIGHTNING = f"""
import {PACKAGE} as pl

class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def training_step(self, batch):
        return self.layer(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)

pl.Trainer(accelerator="cpu", devices=2, max_epochs=1).fit(Model(), loader)
"""
ONE_TRIAL = """
    import json
    from lightning_steptime.scripts.running import Script
    from lightning_steptime.tuning.trial import Request, run_trial

    def trial(**options):
        run = run_trial(Request(Script("train.py"), 0.1, **options), 200)
        return [run.step_seconds, run.settings["num_workers"], run.flops_per_step, run.has_several_devices, run.places]

    experiments = [trial(experiment=name) for name in ("free_data", "count_flops")]
    print(json.dumps([trial(settings={"num_workers": 2}), *experiments]))
"""


@pytest.mark.parametrize("loop", [PLAIN, LIGHTNING], ids=["plain", "lightning"])
def test_real_trials_apply_their_settings_and_change_no_file(loop):
    Path("train.py").write_text(DATA + loop)
    Path("results.txt").write_text("a week's work")
    status, out, err = python("-c", textwrap.dedent(ONE_TRIAL))
    assert status == 0, err
    with_workers, free, counted = json.loads(out)
    assert (with_workers[1], with_workers[0] >= 0.015, free[1]) == ([2], True, [0])  # a sleep is never shorter
    assert (counted[2], counted[3], counted[4]["loader"][0][0]) == (64, loop is LIGHTNING, "train.py:15")
    assert sorted(path.name for path in Path().iterdir()) == ["results.txt", "train.py"]
    assert Path("results.txt").read_text() == "a week's work"


def test_a_script_may_import_lightning_before_torch_and_pass_lists_as_hydra_does():
    loop = LIGHTNING.replace("devices=2", "callbacks=UserList([pl.Callback()])")
    Path("train.py").write_text(f"import {PACKAGE}\nfrom collections import UserList\n{DATA}{loop}")
    trial = 'run_trial(Request(Script("train.py"), 0.1, {"precision": "bf16-mixed"}), 200)'
    code = f"from lightning_steptime.tuning.trial import *; print({trial}.settings['precision'])"
    status, out, err = python("-c", code, fresh=True)
    assert (status, out) == (0, "bf16-mixed\n"), err


@pytest.mark.parametrize(
    ("code", "words"), [("import torch", "makes no optimizer update"), ("1 / 0", "fails at line 1: ZeroDivisionError")]
)
def test_a_script_that_cannot_be_timed_gets_one_error(code, words):
    Path("train.py").write_text(code)
    status, out, err = python("-m", "lightning_steptime", "tune", "train.py")
    assert (status, out, words in err.splitlines()[-1]) == (2, "", True), err


def test_ctrl_c_leaves_no_process():
    Path("train.py").write_text("import time; time.sleep(400)")
    process = start("-m", "lightning_steptime", "tune", "train.py", fresh=True)
    while not (children := psutil.Process(process.pid).children(recursive=True)):
        assert process.poll() is None
    process.send_signal(signal.SIGINT)
    assert finish(process)[0] == 130
    assert psutil.wait_procs(children, timeout=60)[1] == []


@pytest.mark.parametrize(("given", "size"), [({}, 8), ({"batch_size": 2}, 8), ({"batch_size": None}, None)])
def test_a_batch_size_is_set_on_each_loader_that_makes_batches(given, size):
    def loading():
        applying.apply({"batch_size": 8})
        print(DataLoader(range(32), **given).batch_size)

    assert forked(loading)[:2] == (0, f"{size}\n")
