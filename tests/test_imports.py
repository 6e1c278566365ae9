"""Importing and using us leaves Lightning's logging as it is without us, in any order of imports."""

import pytest

from launch import python

SCRIPT = """
import logging, sys
from lightning_utilities.core import rank_zero

def state():
    names = ("pytorch_lightning", "lightning", "lightning.pytorch", "lightning_fabric")
    loggers = [logging.getLogger(name) for name in names]
    return getattr(rank_zero, "log", None), [(log.level, log.propagate, len(log.handlers)) for log in loggers]

before = state()
from lightning_steptime import LRScheduleCheck, StepTimeCallback
callbacks = [StepTimeCallback(), LRScheduleCheck()]
assert state() == before

for name in sys.argv[1:]:
    package = __import__(name, fromlist=["Trainer"])
    assert rank_zero.log.name == name + ".utilities.rank_zero"
    before = state()
    assert issubclass(StepTimeCallback, package.Callback)
    package.Trainer(callbacks=[*callbacks, StepTimeCallback()], logger=False, accelerator="cpu")
    assert state() == before
"""


def test_we_import_neither_package_and_fit_each_that_the_user_imports_later():
    pytest.importorskip("lightning")
    status, _, err = python("-c", SCRIPT, "pytorch_lightning", "lightning.pytorch", fresh=True)
    assert status == 0, err
