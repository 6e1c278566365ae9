"""torch's own allocator, on a stand-in with 8 GiB."""

import ctypes
import gc

import pytest
import torch
from torch.utils.data import DataLoader

from lightning_steptime import StepTimeCallback

from harness import codes
from planted import Planted, batches, finding, host, kernel, run

MB = 1_000_000


@pytest.fixture(autouse=True)
def empty_device():
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()


def take(megabytes):
    return torch.empty(megabytes * MB, dtype=torch.uint8, device="cuda")


def failed(work, data=None):
    timer = StepTimeCallback(summary=False)
    with pytest.raises(torch.OutOfMemoryError):
        run(work, batches(200) if data is None else data, timer=timer)
    return timer.report()


def test_a_leak_is_raised_before_the_error_which_points_to_it(recwarn):
    def work(model, loss):
        model.kept.append(take(100))
        raised.append(any("memory-leak" in str(each.message) for each in recwarn))

    raised = []
    model = Planted(work)
    model.kept = []
    report = failed(model)
    leak = finding(report, "memory-leak").evidence
    assert (leak["where"], leak["holder"]) == ("device", "Planted.kept")
    assert leak["bytes_per_step"] == pytest.approx(100 * MB, rel=0.05)
    assert (raised.index(True) < len(raised) / 2, finding(report, "out-of-memory").evidence["causes"]) == (
        True,
        ["leak"],
    )


def test_one_long_batch():
    class Sized(Planted):
        def training_step(self, batch, batch_idx):
            take(batch.shape[1])
            return super().training_step(batch, batch_idx)

    report = failed(Sized(), DataLoader([torch.ones(2, 9000 if n == 30 else 100 + 10 * n) for n in range(40)], None))
    assert codes(report.findings) == ["out-of-memory"]
    assert finding(report, "out-of-memory").evidence["causes"] == ["large_batch"]


def test_another_user_of_the_card():
    address = ctypes.c_void_p()
    runtime = ctypes.CDLL(None)
    runtime.cudaMalloc(ctypes.byref(address), ctypes.c_size_t(6000 * MB))
    try:
        report = failed(lambda model, loss: take(4000))
    finally:
        runtime.cudaFree(address)
    assert finding(report, "out-of-memory").evidence["causes"] == ["other_process"]


def test_fragmentation():
    def work(model, loss):
        take(7000)
        pieces = [take(500) for _ in range(13)][::4]
        take(4000)
        return pieces

    assert finding(failed(work), "out-of-memory").evidence["causes"] == ["fragmentation"]


class InValidation(Planted):
    def validation_step(self, batch, batch_idx):
        take(900)


def in_forward(model, loss):
    take(900)


def in_backward(model, loss):
    loss.register_hook(lambda gradient: in_forward(model, loss))


@pytest.mark.parametrize("bucket", ["forward", "backward", "validation"])
def test_the_phase_of_the_peak_with_torchs_peak_left_alone(bucket):
    model = {"forward": Planted(in_forward), "backward": Planted(in_backward), "validation": InValidation()}[bucket]
    use = run(model, val=batches(2)).memory["device"]
    assert (use["peak_bucket"], use["limit_bytes"]) == (bucket, 8 << 30)
    assert use["peak_bytes"] == torch.cuda.max_memory_allocated() > 900 * MB


@pytest.mark.real_clock
@pytest.mark.parametrize("after_ms", [0, 50])
def test_emptying_the_cache_is_churn_if_it_costs_time(after_ms):
    def work(model, loss):
        take(100)
        kernel(120)
        torch.cuda.empty_cache()
        host(after_ms)

    report = run(work, batches(25))
    churn = [each for each in report.findings if each.code == "allocator-churn" and each.serious]
    assert [each.evidence["causes"] for each in churn] == ([["empty_cache"]] if after_ms else []), str(report)
