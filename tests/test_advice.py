"""A fix is given only where following it runs."""

import pytest
import torch

from lightning_steptime.diagnosis.advice import dense_gradient_fix
from lightning_steptime.measure.probes import cores

from harness import Model, loader, make_trainer, spend, timed


class WithAdam(Model):
    def __init__(self, **options):
        super().__init__(forward=50)
        self.options = options

    def make_optimizer(self):
        optimizer = torch.optim.AdamW(self.parameters(), **self.options)
        optimizer.register_step_post_hook(lambda *args: spend(15))
        return optimizer


class ClippingItself(WithAdam):
    def configure_gradient_clipping(self, optimizer, gradient_clip_val, gradient_clip_algorithm):
        self.clip_gradients(optimizer, 1.0)


def runs(model, **options):
    try:
        make_trainer(**options).fit(model, loader(2))
    except RuntimeError:
        return False
    return True


@pytest.mark.parametrize(
    ("kind", "adam", "options", "is_advised"),
    [
        (WithAdam, {}, {"precision": "bf16-mixed", "gradient_clip_val": 1.0}, False),
        (ClippingItself, {}, {"precision": "bf16-mixed"}, False),
        (WithAdam, {"foreach": True}, {}, False),
        (WithAdam, {}, {"precision": "bf16-mixed"}, True),
        (WithAdam, {}, {"gradient_clip_val": 1.0}, True),
    ],
)
def test_fused_is_advised_just_where_it_runs(kind, adam, options, is_advised):
    findings = timed(kind(**adam), loader(50), **options).findings
    assert any("fused=True" in finding.fix for finding in findings) == is_advised
    assert runs(kind(fused=True, **adam), **options) == is_advised


class Sparse(Model):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Embedding(8, 2, sparse=True)

    def loss(self, batch):
        return self.layer(torch.tensor([1])).sum()


@pytest.mark.parametrize(("options", "is_advised"), [({}, True), ({"gradient_clip_val": 1.0}, False)])
def test_sparse_is_advised_just_where_it_runs(options, is_advised):
    settings = timed(Model(), **options).settings
    assert ("sparse=True" in dense_gradient_fix(settings)) == runs(Sparse(), **options) == is_advised


@pytest.mark.parametrize(
    ("strategy", "backend", "is_advised"),
    [("DDPStrategy", "gloo", True), ("DDPStrategy", "nccl", False), ("FSDPStrategy", "gloo", False)],
)
def test_sparse_needs_ranks_that_can_exchange_it(strategy, backend, is_advised):
    settings = {"strategy": strategy, "backend": backend, "clips_gradients": False}
    assert ("sparse=True" in dense_gradient_fix(settings)) == is_advised


V1 = {"cpu/job/cpu.cfs_quota_us": "300000", "cpu/job/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("own", "files", "expected"),
    [
        ("0::/job/step", {"job/step/cpu.max": "400000 100000"}, 4),
        ("0::/job/step", {"job/step/cpu.max": "800000 100000", "job/cpu.max": "200000 100000"}, 2),
        ("0::/job/step", {"job/step/cpu.max": "max 100000", "other/cpu.max": "200000 100000"}, 64),
        ("0::/as/the/host/names/it", {"cpu.max": "500000 100000"}, 5),
        ("5:cpuset:/\n4:cpu,cpuacct:/job/step", V1, 3),
        ("5:cpuset:/job\n4:cpu,cpuacct:/", V1, 64),
    ],
)
def test_the_cores_for_workers_are_within_each_cgroups_quota(own, files, expected, monkeypatch, tmp_path):
    for name, text in {"own": own, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: range(64), raising=False)
    monkeypatch.setattr(cores, "CGROUP", tmp_path)
    monkeypatch.setattr(cores, "OWN_CGROUPS", tmp_path / "own")
    assert cores.cores_per_rank(local_ranks=1, world_size=1) == expected
