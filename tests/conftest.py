"""Nothing here imports torch until it is needed, since xdist's first process reads this file and runs no test."""

import gc
import logging
import os
import resource
import signal
import sys
import threading
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import pytest

from lightning_steptime import StepTimeWarning
from lightning_steptime.base.guard import Guard
from lightning_steptime.cli import main

import warm_python

os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo", MLFLOW_DISABLE_TELEMETRY="true")
os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", WANDB_SILENT="true")


def pytest_configure(config):
    """xdist's workers inherit the variable, and so share one server. Set it to a real Python to do without."""
    if warm_python.VARIABLE not in os.environ:
        stack = ExitStack()
        config.add_cleanup(stack.close)
        os.environ[warm_python.VARIABLE] = stack.enter_context(warm_python.serving())


def pytest_collectstart():
    gc.disable()


def pytest_collection_finish():
    """The libraries' million objects stay for good, and each full collection would spend half a second on them."""
    gc.freeze()
    gc.enable()


@pytest.fixture(scope="session", autouse=True)
def quick_and_quiet_libraries():
    import torch

    from lightning_steptime.lightning.namespaces import import_installed_packages

    import_installed_packages()  # each sets its log level as it is imported, and binds the stream of that moment

    for name in ("lightning_fabric.utilities.registry", "lightning.fabric.utilities.registry"):
        if hasattr(module := sys.modules.get(name), "entry_points"):  # each Trainer reads every package's metadata
            module.entry_points = cache(module.entry_points)
    torch.set_num_threads(1)
    for name in ("pytorch_lightning", "lightning", "lightning.pytorch", "lightning_fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)


def pytest_collection_modifyitems(items):
    import torch

    from fake_cuda import IS_SIMULATED

    for item in items:
        if "gpu" in item.keywords and not (torch.cuda.is_available() or IS_SIMULATED):
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job starts ignoring it
    yield
    signal.signal(signal.SIGINT, handler)  # Lightning ignores it after a Ctrl-C


@pytest.fixture(autouse=True)
def hand_clock(request, monkeypatch):
    from lightning_steptime.measure.clock import clocks
    from lightning_steptime.measure.probes import run_queue

    from harness import CLOCK

    CLOCK.ns = 0
    if not {"gpu", "real_clock"} & set(request.keywords):
        monkeypatch.setattr(clocks, "host_time", lambda: CLOCK)
        monkeypatch.setattr(run_queue, "waited_ns", lambda: None)  # the real wait has no place on that clock


@pytest.fixture
def no_wait_for_a_core(monkeypatch):
    """On a busy machine `cpu-contention` would rightly claim the time that a test looks for in another finding."""
    monkeypatch.setattr("lightning_steptime.measure.probes.run_queue.waited_ns", lambda: None)


@pytest.fixture
def cuda():
    from fake_cuda import FakeCuda

    with FakeCuda().installed() as fake:
        yield fake


@pytest.fixture(autouse=True)
def simulated_hardware(request):
    from fake_cuda import IS_SIMULATED

    if "gpu" in request.keywords and IS_SIMULATED:
        request.getfixturevalue("cuda")


@pytest.fixture(autouse=True)
def faults(request, monkeypatch):
    """The guard hides our faults from users. A test that does not ask for this fixture must have none."""
    caught = []
    tell = Guard._warn_once
    monkeypatch.setattr(
        Guard, "_warn_once", lambda guard, part, error, text: caught.append(error) or tell(guard, part, error, text)
    )
    yield caught
    if caught and "faults" not in request.function.__code__.co_varnames:
        raise caught[0]


@pytest.fixture(autouse=True)
def no_thread_is_left():
    before = set(threading.enumerate())
    yield
    assert [each for each in set(threading.enumerate()) - before if each.name == "lightning-steptime"] == []


@pytest.fixture
def our_warnings(recwarn):
    return lambda: [str(warning.message) for warning in recwarn if warning.category is StepTimeWarning]


@pytest.fixture
def capped():
    """Fails the test after 20 s of CPU time, or with a MemoryError at another gigabyte."""
    limits = resource.getrlimit(resource.RLIMIT_AS)
    if (statm := Path("/proc/self/statm")).exists():
        in_use = int(statm.read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (in_use + 2**30, limits[1]))
    handler = signal.signal(signal.SIGPROF, lambda *args: pytest.fail("over the cap on time"))
    signal.setitimer(signal.ITIMER_PROF, 20)
    yield
    signal.setitimer(signal.ITIMER_PROF, 0)
    signal.signal(signal.SIGPROF, handler)
    resource.setrlimit(resource.RLIMIT_AS, limits)


@pytest.fixture
def cli(capsys):
    def run(*words):
        capsys.readouterr()
        status = main([str(word) for word in words])
        return (status, *capsys.readouterr())

    return run


@pytest.fixture
def refused(cli):
    """Runs a command that must end with one line and exit status 2, and gives that line."""

    def run(*words):
        status, out, err = cli(*words)
        assert (status, out, err.count("\n")) == (2, "", 1), err
        return err

    return run
