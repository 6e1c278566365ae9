"""On hardware: ``python -m pytest -m gpu tests/test_gpu.py``."""

import warnings

import pytest
import torch

from lightning_steptime import LRScheduleCheck, StepTimeCallback

from harness import Model, Recording, loader, make_trainer, pl, timed

pytestmark = pytest.mark.gpu
COSTS = {"forward": 20, "backward": 40, "optimizer": 10}
ON_GPU = {"accelerator": "cuda", "devices": 1}


@pytest.fixture(scope="module")
def cycles_per_ms():
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    for _ in range(3):  # until the clock has ramped up
        start.record()
        torch.cuda._sleep(500_000_000)
        end.record()
        end.synchronize()
    return 500_000_000 / start.elapsed_time(end)


class Spinning(Model):
    transfer_batch_to_device = pl.LightningModule.transfer_batch_to_device

    def __init__(self, cycles_per_ms, **options):
        super().__init__(**COSTS, **options)
        self.cycles_per_ms = cycles_per_ms

    def pay(self, name):
        if name in COSTS:
            torch.cuda._sleep(int(COSTS[name] * self.cycles_per_ms))


def pinned():
    return loader(30, pin_memory=True)


def test_known_kernels_land_in_their_buckets_where_the_host_clock_is_wrong(cycles_per_ms):
    report = timed(Spinning(cycles_per_ms), pinned(), **ON_GPU)
    assert {name: report.median_ms[name] for name in COSTS} == pytest.approx(COSTS, rel=0.02)
    assert any(report.host_seconds[name] < report.seconds[name] / 2 for name in COSTS)
    assert report.wall_seconds == pytest.approx(sum(report.host_seconds.values()), rel=0.005)


def test_the_two_sync_modes_agree(cycles_per_ms):
    events, blocking = (
        timed(Spinning(cycles_per_ms), pinned(), timer=StepTimeCallback(sync=sync), **ON_GPU).median_ms
        for sync in ("events", "blocking")
    )
    assert [blocking[name] for name in COSTS] == pytest.approx([events[name] for name in COSTS], rel=0.05)


def test_sync_debug_mode_sees_nothing_of_ours(cycles_per_ms):
    class Strict(Spinning):
        def on_train_epoch_start(self):
            torch.cuda.set_sync_debug_mode("warn")

        def on_train_epoch_end(self):
            torch.cuda.set_sync_debug_mode("default")

    def synchronizations(*callbacks):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            make_trainer(*callbacks, logger=Recording(), log_every_n_steps=1, **ON_GPU).fit(
                Strict(cycles_per_ms), pinned()
            )
        return sum("called a synchronizing" in str(warning.message) for warning in caught)

    assert synchronizations(StepTimeCallback(), LRScheduleCheck()) == synchronizations()


def test_an_lr_on_the_device_is_logged(cycles_per_ms):
    class Fused(Spinning):
        def make_optimizer(self):
            return torch.optim.Adam(self.parameters(), torch.tensor(0.5, device="cuda"), fused=True)

    logger = Recording()
    model = Fused(cycles_per_ms, scheduler=lambda optimizer: torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5))
    timed(model, loader(3), logger=logger, log_every_n_steps=1, **ON_GPU)
    assert logger.values("lr/Adam") == [0.5, 0.25, 0.125]
