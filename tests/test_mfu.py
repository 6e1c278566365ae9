"""MFU is right or absent."""

import numpy as np
import pytest
import torch

from lightning_steptime.measure.probes.peak_flops import PEAK_TFLOPS

from harness import Model, Recording, loader, timed

A100 = "NVIDIA A100-SXM4-80GB"
STEP_MS = 40


class Counted(Model):
    """Each step is one kernel. The count is set in the step with this number, or before the fit."""

    def __init__(self, cuda, flops, set_in_step=None):
        super().__init__()
        self.gpu = cuda
        self.flops = flops
        self.set_in_step = set_in_step
        if set_in_step is None:
            self.flops_per_batch = flops

    def loss(self, batch):
        if self.batches == self.set_in_step:
            self.flops_per_batch = self.flops
        self.gpu.launch(STEP_MS, "forward")
        return super().loss(batch.to(self.layer.weight.dtype))


def half_of(tflops):
    return tflops * 1e12 * STEP_MS / 1000 / 2


@pytest.fixture
def mfu(cuda):
    def run(model, card=A100, precision="bf16-mixed", **options):
        torch.cuda.get_device_name = lambda device: card  # the fixture puts the real one back
        logger = Recording()
        report = timed(model, loader(12), precision=precision, logger=logger, log_every_n_steps=3, **options)
        logged = logger.values("steptime/mfu")
        assert report.device.get("mfu") == (pytest.approx(logged[-1], rel=0.001) if logged else None)
        return round(report.device["mfu"], 3) if logged else None

    return run


@pytest.fixture
def matmul_precision():
    yield torch.set_float32_matmul_precision
    torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize(
    ("card", "precision", "tflops"),
    [
        (A100, "bf16-mixed", 312),
        (A100, "32-true", 19.5),
        ("NVIDIA L4", "bf16-mixed", 121),
        ("NVIDIA L40S", "bf16-mixed", 362.05),
        ("NVIDIA H100 80GB HBM3", "bf16-mixed", 989.5),
        ("NVIDIA H100 80GB HBM3", "64-true", 67),
    ],
)
def test_the_peak_is_the_cards_dense_one(mfu, cuda, card, precision, tflops):
    assert mfu(Counted(cuda, half_of(tflops)), card, precision) == 0.5


@pytest.mark.parametrize("card", ["NVIDIA RTX A1000", f"{A100} MIG 1g.10gb", "An unknown card", "Tesla T4"])
def test_there_is_none_without_a_figure_for_that_name_and_format(mfu, cuda, card):
    assert mfu(Counted(cuda, 1e12), card) is None


def test_no_figure_is_a_sparse_one():
    """A tensor core does twice as much in 16 bits as in TF32, so one sparse figure would stand out."""
    for peaks in PEAK_TFLOPS.values():
        if "tf32" in peaks:
            assert peaks["bf16"] == peaks["fp16"] == pytest.approx(2 * peaks["tf32"], rel=0.02)


@pytest.mark.parametrize("kind", [int, np.int64, np.float32])
@pytest.mark.parametrize("set_in_step", [None, 1])
def test_any_number_will_do_if_the_first_step_has_it(mfu, cuda, kind, set_in_step):
    assert mfu(Counted(cuda, kind(half_of(312)), set_in_step)) == 0.5


def test_each_batch_of_a_step_counts(mfu, cuda):
    assert mfu(Counted(cuda, half_of(312)), accumulate_grad_batches=2) == 0.5


@pytest.mark.parametrize("flops", [None, 0, float("nan"), float("inf"), "1e12", torch.tensor(1e12)], ids=repr)
def test_there_is_none_without_a_number(mfu, cuda, flops):
    assert mfu(Counted(cuda, flops)) is None


def test_there_is_none_if_the_count_begins_late(mfu, cuda):
    assert mfu(Counted(cuda, 1e12, set_in_step=6)) is None


def test_float32_follows_the_tf32_switches(mfu, cuda, matmul_precision, monkeypatch):
    matmul_precision("high")
    assert mfu(Counted(cuda, half_of(156)), precision="32-true") == 0.5
    assert mfu(Counted(cuda, half_of(8.1)), "Tesla T4", "32-true") == 0.5
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    assert mfu(Counted(cuda, half_of(19.5)), precision="32-true") == 0.5


def test_there_is_none_where_convolutions_may_use_tf32_and_matrix_products_do_not(mfu, cuda):
    model = Counted(cuda, 1e12)
    model.convolution = torch.nn.Conv2d(1, 1, 1)
    assert mfu(model, precision="32-true") is None


def test_without_mixed_precision_the_weights_decide(mfu, cuda):
    assert mfu(Counted(cuda, half_of(312)).bfloat16(), precision="32-true") == 0.5
    model = Counted(cuda, 1e12)
    model.backbone = torch.nn.Linear(1, 1).bfloat16()
    assert mfu(model, precision="32-true") is None


class Autocasting(Counted):
    """It computes under an autocast of its own from that batch on."""

    first_batch = 0

    def loss(self, batch):
        with torch.autocast("cpu", enabled=self.batches >= self.first_batch):
            return super().loss(batch)

    def validation_step(self, batch, batch_idx):
        with torch.autocast("cpu"):
            self.layer(batch)


@pytest.mark.parametrize("set_in_step", [None, 1])
def test_there_is_none_under_the_users_own_autocast(mfu, cuda, set_in_step):
    assert mfu(Autocasting(cuda, half_of(19.5), set_in_step), precision="32-true") is None


def test_there_is_none_under_an_autocast_around_the_fit(mfu, cuda):
    with torch.autocast("cpu", cache_enabled=False):
        assert mfu(Counted(cuda, half_of(19.5)), precision="32-true") is None


def test_there_is_none_under_an_autocast_in_compiled_code(mfu, cuda):
    model = Counted(cuda, half_of(19.5))
    torch.compiler.reset()

    def forward(batch):
        with torch.autocast("cpu"):
            return torch.nn.functional.linear(batch, model.layer.weight)

    model.layer.forward = torch.compile(forward, backend="aot_eager", fullgraph=True)
    assert mfu(model, precision="32-true") is None


def test_an_autocast_that_begins_late_ends_the_mfu(cuda):
    torch.cuda.get_device_name = lambda device: A100
    model, logger = Autocasting(cuda, half_of(19.5)), Recording()
    model.first_batch = 8
    report = timed(model, loader(12), logger=logger, log_every_n_steps=3)
    assert "mfu" not in report.device
    assert logger.values("steptime/mfu") == pytest.approx([0.5, 0.5], rel=0.001)


def test_an_autocast_that_changes_no_training_step_keeps_the_mfu(mfu, cuda):
    model = Autocasting(cuda, half_of(19.5))
    model.first_batch = 99
    assert mfu(model, precision="32-true", val=loader(1), num_sanity_val_steps=1) == 0.5
    assert mfu(Autocasting(cuda, half_of(312)).bfloat16(), precision="32-true") == 0.5
