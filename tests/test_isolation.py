"""Whatever a schedule does when it is replayed, the run goes on as it would, and gets the verdict that can be had."""

import ctypes
import math
import multiprocessing
import os
import platform
import signal
import subprocess
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.optim import lr_scheduler as schedulers
from torch.utils.tensorboard import SummaryWriter

from lightning_steptime import LRScheduleCheck
from lightning_steptime.lightning.lr_check import fit
from lightning_steptime.schedule.plan.counts import Cadence, Plan
from lightning_steptime.schedule.predict import lr_tables
from lightning_steptime.schedule.predict.prediction import PlannedRun, predict
from lightning_steptime.schedule.replay import child, curve, fork, sandbox
from lightning_steptime.schedule.replay.replayer import Replayer

from harness import Model, Recording, codes, loader, only
from launch import forked, python
from schedules import by, checked, cosine, linear, linear_factor, one_cycle, timm_schedulers, warm_cosine

PARENT = os.getpid()


def children():
    return {pid for path in Path("/proc/self/task").glob("*/children") for pid in path.read_text().split()}


@pytest.fixture(autouse=True)
def no_child_is_left():
    before = children()
    yield
    assert children() <= before


def reason(findings):
    [finding] = findings
    assert finding.code == "lr-not-checked"
    return finding.evidence["reason"]


def in_a_replay(action, from_step=30, length=128):
    """A linear schedule whose copies, and only they, do something."""

    def factor(step):
        if step >= from_step and os.getpid() != PARENT:
            action()
        return linear_factor(length)(step)

    return by(factor)


def spin():
    while True:
        pass


MISBEHAVIOUR = {
    "loops": (spin, "too long"),
    "sleeps": (lambda: time.sleep(1000), "too long"),
    "exits": (sys.exit, "SystemExit"),
    "exits at once": (lambda: os._exit(3), "exited"),
    "crashes": (lambda: ctypes.string_at(0), "crashed"),
    "takes memory": (lambda: bytearray(2 << 30), "MemoryError"),
    "signals its parent": (lambda: os.kill(PARENT, signal.SIGTERM), "another process"),
    "starts a thread": (lambda: threading.Thread(target=int).start(), "RuntimeError"),
}


@pytest.mark.parametrize("name", MISBEHAVIOUR)
def test_a_copy_that_misbehaves_within_the_run_is_not_checked(name, monkeypatch):
    action, said = MISBEHAVIOUR[name]
    monkeypatch.setattr(fit, "REPLAY_SECONDS", 0.5 if said == "too long" else 60)
    model = Model(in_a_replay(action))
    assert said in reason(checked(model))
    assert model.batches == 128


@pytest.mark.parametrize("name", MISBEHAVIOUR)
def test_one_that_does_so_past_the_run_still_gets_its_verdict(name):
    assert codes(checked(in_a_replay(MISBEHAVIOUR[name][0], 500, length=64))) == ["lr-ends-early"]


@pytest.mark.parametrize("slow", [lambda step: 1 / 10 ** (step // 8), lambda step: sum(1 for _ in range(step))])
@pytest.mark.parametrize(("length", "expected"), [(128, []), (64, ["lr-ends-early"]), (512, ["lr-never-finishes"])])
def test_a_function_that_gets_slower_with_every_step(slow, length, expected):
    findings = checked(by(lambda step: linear_factor(length)(step) + 0 * slow(step)))
    assert [finding.code for finding in findings] == expected


@pytest.mark.parametrize(("length", "expected"), [(128, []), (64, ["lr-ends-early"]), (1024, ["lr-never-finishes"])])
def test_a_function_that_counts_its_own_calls(length, expected):
    calls = []
    findings = checked(by(lambda step: calls.append(step) or linear_factor(length)(len(calls) - 1)))
    assert ([finding.code for finding in findings], calls) == (expected, list(range(129)))


def test_state_far_into_a_long_run_is_not_jumped_over():
    marks = {}

    def factor(step):
        if step == 30_000:
            marks["decay"] = step
        return 1 if step < 30_000 else max(0, 1 - (step - marks["decay"]) / 34_000)

    class Stopping(Model):
        def on_train_start(self):
            self.trainer.should_stop = True

    assert codes(checked(Stopping(by(factor)), max_epochs=2000)) == []


def test_a_summary_writer_gets_each_point_once():
    with SummaryWriter("board") as writer:
        checked(by(lambda step: writer.add_scalar("factor", 1.0, step) or 1 - step / 40), loader(10))
    assert [event.step for event in EventAccumulator("board").Reload().Scalars("factor")] == list(range(41))


def test_a_patched_step_is_called_by_training_alone():
    original = schedulers.StepLR.step
    with mock.patch.object(schedulers.StepLR, "step", autospec=True, side_effect=original) as step:
        checked(Model(lambda optimizer: schedulers.StepLR(optimizer, 1), "epoch"))
    assert step.call_count == 5


def test_no_method_of_a_scheduler_runs_for_us():
    class Telling(schedulers.CosineAnnealingLR):
        def __getattr__(self, name):
            seen.append(name)
            raise AttributeError(name)

        def __eq__(self, other):
            return seen.append("==") or self is other

        def __deepcopy__(self, memo):
            seen.append("copy")

        def get_lr(self):
            return seen.append("get_lr") or super().get_lr()

    def run(**options):
        seen.clear()
        checked(lambda optimizer: Telling(optimizer, 128), **options)
        return list(seen)

    seen = []
    assert run() == run(check=Inert())


class Inert(LRScheduleCheck):
    def setup(self, *args, **kwargs):
        pass


def test_expect_is_the_users_code_too():
    calls = []
    check = LRScheduleCheck(expect=lambda update: calls.append(update) or 0.1 * linear_factor(128)(update))
    assert (only(checked(linear(64), check=check)).evidence["speed"], calls) == (2, [])


def test_a_lock_that_another_thread_holds_at_the_fork():
    lock = threading.Lock()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(lock.acquire).result()
        assert "waited for a lock" in reason(checked(in_a_replay(lock.acquire)))


@pytest.mark.parametrize(
    ("factor", "said"),
    [
        (lambda model: lambda step: min(1, (model.trainer.current_epoch + 1) / 2), "`current_epoch`"),
        (lambda model: lambda step: min(1, model.batches / 10) * (1 - step / 128), "`batches`"),
        (lambda model: lambda step: float(model.trainer.callback_metrics.get("loss", 1)), "`callback_metrics`"),
        (lambda model: lambda step: torch.rand(()).item(), "random numbers"),
        (lambda model: lambda step: np.random.rand(), "random numbers"),
    ],
)
def test_a_schedule_that_follows_the_run_gives_no_false_alarm(factor, said):
    model = Model()
    model.make_scheduler = by(factor(model))
    assert said in reason(checked(model))


@pytest.mark.parametrize(
    "factor",
    [lambda losses, step: min(1, len(losses) / 9), lambda losses, step: min(1, step / 9) if step < 20 else losses[-1]],
)
def test_nor_does_one_that_reads_what_a_hook_will_fill(factor):
    class Filling(Model):
        def loss(self, batch):
            losses.append(1.0)
            return super().loss(batch)

    losses = []
    assert [finding.code for finding in checked(Filling(by(lambda step: factor(losses, step))))] == ["lr-not-checked"]


def test_a_schedule_may_refuse_steps_past_the_run(recwarn):
    def asserting(step):
        assert step <= 128
        return 1 - step / 128

    for factor in (asserting, lambda step: np.power(1 - step / 128, 0.9)):
        assert checked(by(factor)) == []
    assert not [warning for warning in recwarn if warning.category is RuntimeWarning]


def test_a_schedules_own_error_within_the_run_is_predicted():
    def refusing(step):
        if step > 100:
            raise RuntimeError("over")
        return 1 - step / 100

    check = LRScheduleCheck()
    with pytest.raises(RuntimeError, match="over"):
        checked(by(refusing), check=check)
    assert "crashes after update 101 of 128" in only(check.findings).message


@pytest.mark.parametrize("is_refused", [True, False])
def test_without_a_fork_only_what_is_pure_is_checked(is_refused, monkeypatch):
    if is_refused:
        monkeypatch.setitem(fork._SYS_CLONE, platform.machine(), -1)
    else:
        monkeypatch.delattr(os, "fork")
    assert "cannot be isolated here" in reason(checked(linear(512)))
    assert codes(checked(cosine(64))) == ["lr-ends-early"]
    assert codes(checked(None, check=LRScheduleCheck(expect=lambda update: 0.2))) == ["lr-mismatch"]


def test_pure_schedulers_need_no_child(monkeypatch):
    monkeypatch.setattr(fork, "forked", forked := mock.Mock())
    for model in (warm_cosine(640), one_cycle(640)):
        assert checked(model, max_epochs=20) == []
    forked.assert_not_called()


def test_a_scheduler_of_timms_is_checked_without_a_fork(monkeypatch):
    class Timm(Model):
        def lr_scheduler_step(self, scheduler, metric):
            scheduler.step_update(self.global_step)

    monkeypatch.delattr(os, "fork")
    model = Timm(lambda optimizer: timm_schedulers().CosineLRScheduler(optimizer, 64, t_in_epochs=False))
    assert codes(checked(model)) == ["lr-ends-early"]


def test_the_run_outlasts_a_replayed_table(monkeypatch):
    class Meddling(Model):
        def on_train_batch_start(self, batch, batch_idx):
            if self.batches == 120:
                self.optimizers().param_groups[0]["lr"] = 0.5

    monkeypatch.setattr(lr_tables, "MAX_TABLE_STEPS", 50)
    logger = Recording()
    assert only(checked(Meddling(linear(128)), logger=logger, log_every_n_steps=1)).evidence["update"] == 120
    assert logger.values("lr_expected/CostlySGD") == pytest.approx([0.1 * (1 - step / 128) for step in range(128)])


@pytest.fixture
def sigchld():
    before = signal.getsignal(signal.SIGCHLD)
    yield lambda handler: signal.signal(signal.SIGCHLD, handler)
    signal.signal(signal.SIGCHLD, before)


def test_a_users_sigchld_handler_hears_of_their_children_only(sigchld):
    def outlasting_theirs():
        while Path(f"/proc/{theirs.pid}/stat").read_text().split()[2] != "Z":
            pass
        yield

    sigchld(handler := mock.Mock())
    assert codes(checked(linear(64))) == ["lr-ends-early"]
    handler.assert_not_called()
    with subprocess.Popen(["sleep", "0.2"]) as theirs:
        child.run_in_child(outlasting_theirs, 60)
        assert (handler.call_count, signal.getsignal(signal.SIGCHLD)) == (1, handler)


def test_sigchld_may_be_ignored(sigchld):
    sigchld(signal.SIG_IGN)
    assert codes(checked(linear(64))) == ["lr-ends-early"]


def test_in_a_daemonic_process_and_in_another_thread():
    def fit_and_exit():
        os._exit(7 * (codes(checked(linear(64))) == ["lr-ends-early"]))

    daemon = multiprocessing.get_context("fork").Process(target=fit_and_exit, daemon=True)
    daemon.start()
    daemon.join()
    assert daemon.exitcode == 7
    with ThreadPoolExecutor(1) as pool:
        assert codes(pool.submit(checked, linear(64)).result()) == ["lr-ends-early"]


def test_a_ctrl_c_during_a_replay_is_the_users(monkeypatch):
    monkeypatch.setattr(child, "_last_result", mock.Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        child.run_in_child(spin, math.inf)


def test_a_full_standard_error_does_not_stop_the_run(monkeypatch):
    with open("/dev/full", "wb", buffering=0) as full:
        monkeypatch.setattr(sys, "stderr", mock.Mock(write=lambda text: full.write(text.encode())))
        assert "random" in reason(checked(by(lambda step: np.random.rand())))


@pytest.mark.parametrize("scheduler", [cosine(64), warm_cosine(64), one_cycle(512), linear(64)])
def test_a_replay_is_silent_and_leaves_the_warning_filters_alone(scheduler):
    class Watched(list):
        def insert(self, index, entry):
            inserted.append(entry)

    inserted = []
    real = scheduler(torch.optim.SGD([torch.ones(1)], 0.1))
    question = PlannedRun(Plan(32, 4), Cadence(), 0)
    with warnings.catch_warnings(record=True) as shown:
        warnings.simplefilter("always")
        warnings.filters = Watched(warnings.filters)
        assert codes(predict(Replayer(60), real, question).findings)
    assert (shown, inserted) == ([], [])


BESIDE_THREADS = """
import ctypes, faulthandler, os, threading
import numpy as np, torch
from harness import codes
from schedules import by, checked

def multiply():
    matrix = np.ones((300, 300))
    while not done.is_set():
        matrix @ matrix

def spin():
    while not done.wait(0.001):
        sum(range(1000))

def factor(step):
    if step == 1:
        torch.ones(100_000).sum()  # enough for OpenMP's threads
    return max(0, 1 - step / 64)

faulthandler.dump_traceback_later(240, exit=True)
torch.set_num_threads(2)
factor(1)
done = threading.Event()
held = threading.Lock()
held.acquire()
os.register_at_fork(before=held.acquire, after_in_child=lambda: os.mkdir("handler-ran"))
libc = ctypes.CDLL(None)
if hasattr(libc, "__register_atfork"):
    libc.__register_atfork(libc.pause, libc.pause, libc.pause, None)
threads = [threading.Thread(target=target) for target in (multiply, spin)]
for thread in threads:
    thread.start()
try:
    print(codes(checked(by(factor))))
finally:
    done.set()
"""


def test_busy_threads_and_fork_handlers_that_never_return():
    """A fork handler cannot be removed, so this takes a process of its own."""
    status, out, err = python("-c", BESIDE_THREADS, fresh=True, OPENBLAS_NUM_THREADS="2")
    assert (status, out.splitlines()[-1:], Path("handler-ran").exists()) == (0, ["['lr-ends-early']"], False), err


def test_an_audit_hook_and_a_thread_that_waits_for_the_gil():
    """filelock, which torch imports, adds such a hook. It cannot be removed, so this takes a process of its own."""

    def spin():
        while True:
            pass

    def replaying():
        sys.setprofile(None)
        sys.addaudithook(lambda event, arguments: None)
        sys.setswitchinterval(1e-5)  # the thread then asks for the GIL during every fork
        threading.Thread(target=spin, daemon=True).start()
        print([child.run_in_child(lambda: iter([7]), 30) for _ in range(3)], sys.getprofile())

    status, out, err = forked(replaying)
    assert (status, out) == (0, "[7, 7, 7] None\n"), err


def test_a_profile_function_of_the_users_stays_in_place():
    def profile(frame, event, argument):
        pass

    sys.setprofile(profile)
    try:
        assert (child.run_in_child(lambda: iter([7]), 60), sys.getprofile()) == (7, profile)
    finally:
        sys.setprofile(None)


@pytest.mark.parametrize("accident", [lambda: time.sleep(1000), lambda: os._exit(1)])
def test_a_child_that_is_lost_is_tried_again(accident, monkeypatch):
    def enter_at_the_second_try(keep):
        if not Path("tried").exists():
            Path("tried").touch()
            accident()
        enter(keep)

    enter = sandbox.enter
    monkeypatch.setattr(sandbox, "enter", enter_at_the_second_try)
    assert child.run_in_child(lambda: iter([7]), 60) == 7


@pytest.mark.parametrize(
    ("error", "said"),
    [
        (RuntimeError("CUDA error: initialization error\nException raised from c10_cuda_check"), "it uses the GPU"),
        (OSError("No good.\nframe #0: c10::Error"), "its copy raised OSError: No good"),
    ],
)
def test_a_long_error_becomes_one_plain_sentence(error, said):
    [finding] = checked(in_a_replay(mock.Mock(side_effect=error)))
    assert finding.message == f"The curve of LambdaLR was not checked: {said}."


@pytest.fixture(params=[TimeoutError, ValueError, SystemExit])
def interruption(request):
    """The class of what the user's handler for SIGUSR1 raises."""

    def handler(number, frame):
        raise request.param("the user's")

    before = signal.signal(signal.SIGUSR1, handler)
    yield request.param
    signal.signal(signal.SIGUSR1, before)


@pytest.mark.parametrize(
    ("owner", "name", "scheduler"),
    [
        (curve, "_jump_to", cosine(128)),
        (Connection, "recv", linear(128)),
        (child, "Pipe", linear(128)),
    ],
)
def test_what_a_signal_handler_raises_in_a_replay_is_the_users(
    owner, name, scheduler, interruption, monkeypatch, faults
):
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: signal.raise_signal(signal.SIGUSR1))
    with pytest.raises(interruption, match="the user's"):
        checked(scheduler)


def test_what_a_signal_handler_raises_in_expect_is_the_users(interruption, monkeypatch, faults):
    monkeypatch.delattr(os, "fork")
    with pytest.raises(interruption, match="the user's"):
        checked(None, check=LRScheduleCheck(expect=lambda update: signal.raise_signal(signal.SIGUSR1)))
