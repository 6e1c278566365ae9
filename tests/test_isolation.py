"""A replay shows nowhere, and leaves other threads alone."""

import logging
import math
import random
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from random import random as draw
from threading import Event

import numpy as np
import pytest
import torch
from numpy.random import rand

from lightning_steptime.schedule.inspection import may_draw
from lightning_steptime.schedule.isolation import undisturbed
from lightning_steptime.schedule.replay import Curve, NotReplayable

from schedules import by, checked, cosine, linear, one_cycle, warm_cosine

NOISE = torch.distributions.Uniform(0.0, 1.0)


def made(scheduler):
    return scheduler(torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], 0.1))


def test_random_draws_are_given_back():
    scheduler = made(by(lambda step: random.random() + step))
    state = random.getstate()
    with pytest.raises(NotReplayable, match="random"), undisturbed():
        Curve(scheduler, 0, 100)
    assert random.getstate() == state


@pytest.mark.parametrize(
    "source",
    [
        lambda: random.random(),
        lambda: draw(),
        lambda: np.random.rand(),
        lambda: rand(),
        lambda: torch.rand(()).item(),
        lambda: NOISE.sample().item(),
    ],
)
def test_a_scheduler_with_a_way_to_a_generator_may_draw(source):
    assert may_draw(made(by(lambda step: source() + step)))


@pytest.mark.parametrize(
    "scheduler", [cosine(9), warm_cosine(20), one_cycle(9), linear(9, 2), by(lambda step: math.cos(step / 9))]
)
def test_the_usual_schedulers_cannot_draw(scheduler):
    assert not may_draw(made(scheduler))


def test_another_thread_draws_prints_and_warns_as_ever(capsys, recwarn):
    def meanwhile():
        print("theirs")
        warnings.warn("theirs", stacklevel=1)
        return random.random()

    with undisturbed(may_draw=False), ThreadPoolExecutor(1) as pool:
        warnings.warn("ours", stacklevel=1)
        drawn = pool.submit(meanwhile).result()
    assert (capsys.readouterr().out, [str(warning.message) for warning in recwarn]) == ("theirs\n", ["theirs"])
    assert random.random() != drawn


def test_replays_in_two_threads_leave_output_and_warnings_as_they_were():
    def second():
        with undisturbed():
            entered.set()
            first_has_left.wait()

    before, entered, first_has_left = (sys.stdout, list(warnings.filters)), Event(), Event()
    with ThreadPoolExecutor(1) as pool:
        with undisturbed():
            outcome = pool.submit(second)
            entered.wait(0.1)
        first_has_left.set()
        outcome.result()
    assert (sys.stdout, warnings.filters) == before


def test_a_schedule_may_refuse_steps_past_the_run(recwarn):
    def asserting(step):
        assert step <= 128
        return 1 - step / 128

    for factor in (asserting, lambda step: np.power(1 - step / 128, 0.9)):
        assert checked(by(factor)) == []
    assert not [warning for warning in recwarn if warning.category is RuntimeWarning]


def test_a_schedule_that_logs_says_it_once(caplog):
    def announcing(step):
        if step == 50:
            logging.warning("warmed up")
        return min(1, step / 50)

    assert [finding.code for finding in checked(by(announcing))] == ["lr-not-checked"]
    assert caplog.messages.count("warmed up") == 1
