"""The real event code, against a simulated device."""

import pytest
import torch

from lightning_steptime import section
from lightning_steptime.measure import clocks
from lightning_steptime.measure.clocks import choose_clock

from fake_cuda import FakeCuda
from harness import CLOCK, Model, Recording, assert_ms, codes, loader, spend, timed


@pytest.fixture
def cuda(monkeypatch):
    device = FakeCuda()
    monkeypatch.setattr(clocks, "choose_clock", lambda *_: clocks.EventClock(device, torch.device("cuda"), CLOCK))
    return device


class OnDevice(Model):
    """Each phase takes the host 1 ms to launch, and the device its cost to run."""

    def __init__(self, cuda, **costs):
        super().__init__(**costs)
        self.cuda = cuda

    def pay(self, name):
        if name in self.costs:
            self.cuda.launch(self.costs[name])
            spend(1)


def test_durations_are_the_devices_and_a_hidden_wait_costs_nothing(cuda):
    report = timed(OnDevice(cuda, forward=10, backward=20, optimizer=5), loader(100, ms=15))
    assert_ms(report, forward=1000, backward=2000, optimizer=500, loader_start=15)
    assert report.wall_seconds == pytest.approx(CLOCK.ns / 1e9)
    assert (report.clock, codes(report.findings)) == ("events", [])
    assert (report.host_seconds["forward"], report.host_seconds["data"]) == pytest.approx((0.1, 99 * 0.015))
    assert max(map(len, str(report).splitlines())) <= 80


def test_a_wait_that_starves_the_device_is_data(cuda):
    report = timed(OnDevice(cuda, forward=10), loader(5, ms=30))
    assert_ms(report, forward=50, data=4 * 21, loader_start=30)


def test_late_results_are_logged_at_their_own_step_and_no_step_waits(cuda):
    class Watching(OnDevice):
        def on_train_epoch_end(self):
            self.seen = (cuda.synchronizations, len(logger.points["steptime/step_ms"]))

    logger = Recording()
    model = Watching(cuda, forward=10)
    timed(model, loader(30), logger=logger, log_every_n_steps=1)
    assert model.seen[0] == 0
    assert 0 < model.seen[1] < 5
    assert logger.points["steptime/forward_ms"] == [(step, 10) for step in range(30)]
    assert logger.points["steptime/epoch/forward_s"] == [(29, 0.3)]


def test_events_are_reused(cuda):
    timed(OnDevice(cuda, forward=1), loader(1500))
    assert cuda.events < 1500


def test_no_event_is_left_for_the_collector_of_a_forked_worker(cuda):
    timed(OnDevice(cuda, forward=10))
    assert cuda.events > 0
    assert not cuda.alive


def test_a_full_pool_neither_grows_nor_waits_nor_misplaces_time(cuda, monkeypatch):
    monkeypatch.setattr(clocks, "POOL_SIZE", 40)
    report = timed(OnDevice(cuda, forward=10, backward=20), loader(50))
    assert cuda.events == 40
    assert cuda.synchronizations <= 3
    assert report.wall_seconds == pytest.approx(1.5)
    assert report.seconds["forward"] <= 0.5
    assert report.seconds["backward"] <= 1
    assert report.seconds["optimizer"] == report.seconds["data"] == 0
    assert "had no events" in report.notes[0]


def test_nothing_is_recorded_during_graph_capture(cuda):
    class Capturing(OnDevice):
        def loss(self, batch):
            cuda.capturing = True
            with section("captured"):
                pass
            cuda.capturing = False
            return super().loss(batch)

    assert_ms(timed(Capturing(cuda, forward=10)), forward=40)


def test_blocking_agrees_with_events(cuda, monkeypatch):
    monkeypatch.setattr(clocks, "choose_clock", lambda *_: clocks.BlockingClock(cuda.synchronize, CLOCK))
    report = timed(OnDevice(cuda, forward=10, backward=20))
    assert_ms(report, forward=40, backward=80)
    assert report.clock == "blocking"


@pytest.mark.parametrize(
    ("device", "sync", "name"),
    [
        ("cpu", "blocking", "host"),
        ("cuda", "events", "events"),
        ("cuda", "blocking", "blocking"),
        ("mps", "events", "blocking"),
    ],
)
def test_which_clock(device, sync, name):
    assert choose_clock(torch.device(device), sync).name == name
