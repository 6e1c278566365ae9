"""On hardware: ``make test-gpu``. The suite runs them against the simulated device, only to show that they run."""

import json
import os
import warnings
from pathlib import Path

import pytest
import torch
from torch.optim import lr_scheduler as schedulers

from lightning_steptime import LRScheduleCheck, StepTimeCallback

from fake_cuda import IS_SIMULATED
from harness import Model, Recording, codes, loader, make_trainer, pl, timed
from launch import free_port, python

pytestmark = pytest.mark.gpu
COSTS = {"forward": 20, "backward": 40, "optimizer": 10}
DEVICE = "cpu" if IS_SIMULATED else "cuda"
ON_GPU = {"accelerator": DEVICE, "devices": 1}


@pytest.fixture
def cycles_per_ms():
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    for _ in range(3):  # until the clock has ramped up
        start.record()
        torch.cuda._sleep(300_000_000)
        end.record()
        end.synchronize()
    return 300_000_000 / start.elapsed_time(end)


class Spinning(Model):
    transfer_batch_to_device = pl.LightningModule.transfer_batch_to_device

    def __init__(self, cycles_per_ms, **options):
        super().__init__(**options)
        self.cycles_per_ms = cycles_per_ms

    def pay(self, name):
        if name in COSTS:
            torch.cuda._sleep(int(COSTS[name] * self.cycles_per_ms))


def pinned(batches=40):
    return loader(batches, pin_memory=not IS_SIMULATED)


def assert_true_buckets(report, names=tuple(COSTS)):
    assert {name: report.median_ms[name] for name in names} == pytest.approx(
        {n: COSTS[n] for n in names}, rel=0.02, abs=0.3
    )
    assert report.wall_seconds == pytest.approx(sum(report.host_seconds.values()), rel=0.005)
    assert (report.clock, codes(report.findings), report.notes) == ("events", [], [])


def test_known_kernels_land_in_their_buckets_where_the_host_clock_is_wrong(cycles_per_ms):
    report = timed(Spinning(cycles_per_ms), pinned(), **ON_GPU)
    assert_true_buckets(report)
    assert any(report.host_seconds[name] < report.seconds[name] / 2 for name in COSTS)


def test_the_two_sync_modes_agree(cycles_per_ms):
    events, blocking = (
        timed(Spinning(cycles_per_ms), pinned(), timer=StepTimeCallback(sync=sync), **ON_GPU).median_ms
        for sync in ("events", "blocking")
    )
    assert [blocking[name] for name in COSTS] == pytest.approx([events[name] for name in COSTS], rel=0.05)


@pytest.mark.skipif(IS_SIMULATED, reason="the simulated device has no sync debug mode")
def test_sync_debug_mode_sees_nothing_of_ours(cycles_per_ms):
    class Strict(Spinning):
        def on_train_epoch_start(self):
            torch.cuda.set_sync_debug_mode("warn")

        def on_train_epoch_end(self):
            torch.cuda.set_sync_debug_mode("default")

    def synchronizations(*callbacks):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            trainer = make_trainer(*callbacks, logger=Recording(), log_every_n_steps=1, **ON_GPU)
            trainer.fit(Strict(cycles_per_ms), pinned())
        return sum("called a synchronizing" in str(warning.message) for warning in caught)

    assert synchronizations(StepTimeCallback(), LRScheduleCheck()) == synchronizations()


@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed"])
def test_mixed_precision(precision, cycles_per_ms):
    report = timed(Spinning(cycles_per_ms), pinned(), callbacks=[LRScheduleCheck()], precision=precision, **ON_GPU)
    assert_true_buckets(report, ("forward", "backward"))  # the scaler's sync adds idle time to the update
    assert report.median_ms["optimizer"] == pytest.approx(COSTS["optimizer"], rel=0.15)


class Fused(Spinning):
    def make_optimizer(self):
        return torch.optim.Adam(self.parameters(), torch.tensor(0.5, device=DEVICE), fused=True)


def test_a_fused_optimizer_with_an_lr_tensor(cycles_per_ms):
    logger, model = (
        Recording(),
        Fused(cycles_per_ms, scheduler=lambda optimizer: schedulers.ExponentialLR(optimizer, 0.5)),
    )
    report = timed(model, pinned(3), callbacks=[LRScheduleCheck()], logger=logger, log_every_n_steps=1, **ON_GPU)
    assert logger.values("lr/Adam") == logger.values("lr_expected/Adam") == [0.5, 0.25, 0.125]
    assert report.findings == []


@pytest.mark.parametrize("kind", [Spinning, Fused])
def test_the_forked_replay_under_live_cuda(kind, cycles_per_ms):
    def run(*callbacks):
        model = kind(cycles_per_ms, scheduler=lambda o: schedulers.LambdaLR(o, lambda step: max(0, 1 - step / 10)))
        make_trainer(*callbacks, **ON_GPU).fit(model, pinned(20))
        return [parameter.tolist() for parameter in model.parameters()]

    check = LRScheduleCheck()
    assert run(check) == run()
    assert [finding.code for finding in check.findings] == ["lr-ends-early"]


def test_a_schedule_that_uses_the_gpu_leaves_it_working(cycles_per_ms):
    one = torch.ones((), device=DEVICE)
    model = Spinning(cycles_per_ms, scheduler=lambda o: schedulers.LambdaLR(o, lambda step: float(one / (1 + step))))
    report = timed(model, pinned(10), callbacks=[LRScheduleCheck()], **ON_GPU)
    assert (report.steps, codes(report.findings), float(one)) == (10, [], 1)


def test_torch_compile_with_cuda_graphs():
    class Compiled(Model):
        transfer_batch_to_device = pl.LightningModule.transfer_batch_to_device

        def training_step(self, batch, batch_idx):
            return self.compiled(batch)

    def run(*callbacks):
        torch.compiler.reset()
        torch._dynamo.utils.counters.clear()
        model, options = Compiled(), {"backend": "aot_eager"} if IS_SIMULATED else {"mode": "reduce-overhead"}
        model.compiled = torch.compile(lambda batch: model.layer(batch).sin().mean(), **options)
        make_trainer(*callbacks, **ON_GPU).fit(model, pinned())
        counters = torch._dynamo.utils.counters
        compiled = (
            counters["stats"]["unique_graphs"],
            dict(counters["graph_break"]),
            counters["inductor"]["cudagraph_skips"],
        )
        return [parameter.tolist() for parameter in model.parameters()], compiled

    timer = StepTimeCallback()
    assert run(timer) == run()
    assert (timer.report().steps, "recompiles" in codes(timer.report().findings)) == (40, False)


def test_nccl_with_one_rank(cycles_per_ms, monkeypatch):
    class Reducing(Spinning):
        def loss(self, batch):
            torch.distributed.all_reduce(torch.ones(1, device=DEVICE), async_op=True).wait()
            return super().loss(batch)

    monkeypatch.setattr(os, "environ", {**os.environ, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())})
    try:
        report = timed(Reducing(cycles_per_ms), pinned(), callbacks=[LRScheduleCheck()], strategy="ddp", **ON_GPU)
        assert torch.distributed.get_backend() == ("gloo" if IS_SIMULATED else "nccl")
    finally:
        torch.distributed.destroy_process_group()
    assert [report.median_ms[name] for name in COSTS] == pytest.approx(list(COSTS.values()), rel=0.05)


TUNED_SCRIPT = """
import torch
from torch.utils.data import DataLoader

model = torch.nn.Sequential(torch.nn.Conv2d(8, 8, 3), torch.nn.Flatten(), torch.nn.Linear(8 * 14 * 14, 1)).cuda()
optimizer = torch.optim.AdamW(model.parameters())
for batch in DataLoader(torch.randn(1, 8, 16, 16).expand(10**6, 8, 16, 16), 16):
    model(batch.cuda(non_blocking=True)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
"""
TRIALS = """
import json
from lightning_steptime.scripts.running import Script
from lightning_steptime.tuning.trial import Request, run_trial

changed = {"pin_memory": True, "fused": True, "precision": "bf16-mixed", "matmul_precision": "high"}
changed |= {"cudnn_benchmark": True, "channels_last": True}
print(json.dumps([vars(run_trial(Request(Script("train.py"), 0.3, settings), 100)) for settings in ({}, changed)]))
"""


@pytest.mark.skipif(IS_SIMULATED, reason="a trial is a process of its own, which has no simulated GPU")
def test_a_trial_of_tune_applies_the_gpus_settings():
    Path("train.py").write_text(TUNED_SCRIPT)
    status, out, err = python("-c", TRIALS, CUDA_VISIBLE_DEVICES=os.environ.get("CUDA_VISIBLE_DEVICES", "0"))
    assert status == 0, err
    before, after = (
        (
            run["is_on_gpu"],
            run["can_fuse"],
            run["uses_cudnn_benchmark"],
            run["could_use_channels_last"],
            run["settings"]["pins_memory"],
        )
        for run in json.loads(out)
    )
    assert (before, after) == ((True, True, False, True, False), (True, False, True, False, True))
