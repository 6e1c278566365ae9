import copy
import math
from functools import partial

import pytest
import torch
from torch.optim import lr_scheduler as schedulers

from lightning_steptime.schedule.inspection import why_not_replayable
from lightning_steptime.schedule.isolation import undisturbed
from lightning_steptime.schedule.replay import Curve, Shadow

from harness import Model
from schedules import timm_schedulers

TORCH = {
    "LambdaLR": lambda o: schedulers.LambdaLR(o, [lambda s: 1 / (1 + s), lambda s: 0.9**s]),
    "MultiplicativeLR": lambda o: schedulers.MultiplicativeLR(o, lambda s: 0.9),
    "StepLR": lambda o: schedulers.StepLR(o, 7),
    "MultiStepLR": lambda o: schedulers.MultiStepLR(o, [5, 30]),
    "ConstantLR": lambda o: schedulers.ConstantLR(o),
    "LinearLR": lambda o: schedulers.LinearLR(o),
    "ExponentialLR": lambda o: schedulers.ExponentialLR(o, 0.9),
    "PolynomialLR": lambda o: schedulers.PolynomialLR(o, 30, 2),
    "CosineAnnealingLR": lambda o: schedulers.CosineAnnealingLR(o, 15),
    "CosineAnnealingWarmRestarts": lambda o: schedulers.CosineAnnealingWarmRestarts(o, 5, 2),
    "CyclicLR": lambda o: schedulers.CyclicLR(o, 0.01, 0.1, 6),
    "OneCycleLR": lambda o: schedulers.OneCycleLR(o, 0.1, 50),
    "ChainedScheduler": lambda o: schedulers.ChainedScheduler([TORCH["LinearLR"](o), TORCH["ExponentialLR"](o)]),
    "SequentialLR": lambda o: schedulers.SequentialLR(o, [TORCH["LinearLR"](o), TORCH["CosineAnnealingLR"](o)], [5]),
    "SWALR": lambda o: torch.optim.swa_utils.SWALR(o, 0.01),
}


def two_groups(lr=float):
    groups = [{"params": [torch.nn.Parameter(torch.ones(1))], "lr": lr(value)} for value in (0.1, 0.02)]
    return torch.optim.SGD(groups, lr(0.1), momentum=0.9)


def lrs(optimizer):
    return tuple(float(group["lr"]) for group in optimizer.param_groups)


def assert_foreseen(scheduler, step):
    before = copy.deepcopy(lrs(scheduler.optimizer))
    assert why_not_replayable(scheduler) is None
    with undisturbed():
        curve = Curve(scheduler, 0, 40)
        foreseen = [curve.at(position) for position in range(1, 41)]
    assert lrs(scheduler.optimizer) == before
    for position in range(1, 41):
        step(position)
        assert foreseen[position - 1] == pytest.approx(lrs(scheduler.optimizer), rel=1e-4, abs=1e-7)


def test_no_torch_scheduler_is_left_out():
    assert set(schedulers.__all__) - set(TORCH) == {"LRScheduler", "ReduceLROnPlateau"}


@pytest.mark.parametrize("lr", [float, torch.tensor])
@pytest.mark.parametrize("name", TORCH)
def test_torch(name, lr):
    scheduler = TORCH[name](two_groups(lr))
    assert_foreseen(scheduler, lambda position: scheduler.step())


@pytest.mark.parametrize(
    "name",
    [
        "linear",
        "cosine",
        "cosine_with_restarts",
        "polynomial",
        "constant",
        "constant_with_warmup",
        "inverse_sqrt",
        "cosine_with_min_lr",
        "warmup_stable_decay",
    ],
)
def test_transformers(name):
    if not pytest.importorskip("transformers").is_torch_available():
        pytest.skip("this transformers needs a newer torch")
    optimization = pytest.importorskip("transformers.optimization")
    extra = {"cosine_with_min_lr": {"min_lr": 0.001}, "warmup_stable_decay": {"num_decay_steps": 10}}.get(name)
    scheduler = optimization.get_scheduler(name, two_groups(), 5, 30, extra)
    assert_foreseen(scheduler, lambda position: scheduler.step())


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("CosineLRScheduler", {"t_initial": 30, "warmup_t": 5}),
        ("CosineLRScheduler", {"t_initial": 30, "noise_range_t": 10}),
        ("StepLRScheduler", {"decay_t": 7, "decay_rate": 0.5}),
        ("MultiStepLRScheduler", {"decay_t": [5, 20], "decay_rate": 0.5}),
        ("PolyLRScheduler", {"t_initial": 30}),
        ("TanhLRScheduler", {"t_initial": 30}),
    ],
)
def test_timm(name, options):
    scheduler = getattr(timm_schedulers(), name)(two_groups(), **options)
    assert_foreseen(scheduler, scheduler.step)


def test_a_long_run_is_not_stepped_through():
    with undisturbed():
        curve = Curve(schedulers.CosineAnnealingLR(two_groups(), 10**9), 0, 10**9)
        assert curve.at(5 * 10**8) == pytest.approx((0.05, 0.01))


def test_a_stateful_later_stage_is_stepped_through():
    optimizer = two_groups()
    stages = [schedulers.ConstantLR(optimizer, 1.0, 3000), schedulers.MultiplicativeLR(optimizer, lambda s: 0.5)]
    scheduler = schedulers.SequentialLR(optimizer, stages, [3000])
    with undisturbed():
        foreseen = Curve(scheduler, 0, 4000).at(3005)
    for _ in range(3005):
        scheduler.step()
    assert foreseen == lrs(optimizer)


class Holder:
    def __init__(self, model):
        self.model = model

    def __call__(self, step):
        return 1 / (1 + step)


class Uncopyable(Model):
    def __deepcopy__(self, memo):
        raise AssertionError("the model was copied")

    def factor(self, step):
        return 1 / (1 + step)


@pytest.mark.parametrize("factor", [lambda m: m.factor, lambda m: partial(Uncopyable.factor, m), Holder])
def test_the_model_is_never_copied(factor):
    model = Uncopyable()
    scheduler = schedulers.LambdaLR(torch.optim.SGD(model.parameters(), 0.1), factor(model))
    assert Shadow([scheduler]).groups[0]["params"] == []
    assert_foreseen(scheduler, lambda position: scheduler.step())


def test_what_cannot_be_replayed_says_why():
    model, calls = Model(), []

    def counting(step):
        calls.append(step)
        return 1.0

    def why(factor):
        return why_not_replayable(schedulers.LambdaLR(two_groups(), factor))

    wrapped = TORCH["StepLR"](two_groups())
    wrapped.step = partial(wrapped.step)
    assert "global_step" in why(lambda step: math.exp(-model.global_step))
    assert "ignores the step" in why(lambda step: model.batches)
    assert "side effects" in why(counting)
    assert "wrapped" in why_not_replayable(wrapped)
    assert "metric" in why_not_replayable(schedulers.ReduceLROnPlateau(two_groups()))
    assert "metric" in why_not_replayable(timm_schedulers().PlateauLRScheduler(two_groups()))
