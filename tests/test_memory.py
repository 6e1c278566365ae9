"""Memory in real runs. Each gets a process of its own, whose heap has no free space to hide a leak in."""

import ctypes
import gc
import json
import os
import random
import resource
import signal
import sys
import threading
import time
import warnings
import weakref
from collections import deque
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch
from torch.utils.data import DataLoader, Dataset

from lightning_steptime import Report, StepTimeCallback, StepTimeWarning, load_report
from lightning_steptime.measure.memory import host, walk
from lightning_steptime.measure.memory.walk import Walk
from lightning_steptime.record.memory import find_growth

from harness import Model, Recording, Validated, codes, lightning, loader, make_trainer, only, pl, spend, timed
from launch import forked
from leaks import HEALTHY, LEAKS, MB, Classifier, Keeping, Labelled, Trimmed, block, classify, fit, in_native_code

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the tests tune glibc's allocator")
LIBC = ctypes.CDLL(None)
M_MMAP_THRESHOLD = -3


def in_a_process(run):
    def report():
        gc.collect()  # or earlier tests' garbage would be freed in the middle of the run
        LIBC.malloc_trim(0)
        LIBC.mallopt(M_MMAP_THRESHOLD, 1 << 17)  # so that a block takes its own size and no more
        print(json.dumps(run().to_dict()))

    status, out, err = forked(report)
    assert not status, err
    return Report.from_dict(json.loads(out))


@pytest.mark.parametrize("holder", LEAKS)
def test_the_holder_and_the_rate(holder):
    report = in_a_process(LEAKS[holder])
    leak = only(report.findings)
    assert (leak.code, leak.evidence["where"], leak.evidence["holder"]) == ("memory-leak", "host", holder)
    assert leak.evidence["bytes_per_step"] == pytest.approx(2 * MB, rel=0.15)
    assert leak.evidence["keeps_graph"] == ("detach" in leak.fix) == (holder in ("Keeping.outputs", "Summing.total"))
    assert leak.evidence["steps_left"] * 2 * MB < 1.2 * report.memory["host"]["limit_bytes"]
    assert "after the run's planned end" in leak.message


def test_a_leak_without_a_holder_says_so():
    leak = only(in_a_process(in_native_code).findings)
    assert (leak.evidence["holder"], "No holder was found" in leak.message) == (None, True)


@pytest.mark.parametrize("case", HEALTHY)
def test_healthy_growth_is_no_leak(case):
    def run():
        with warnings.catch_warnings(record=True) as raised:
            warnings.simplefilter("always", StepTimeWarning)
            report = HEALTHY[case]()
        assert [each.message for each in raised if "memory-leak" in str(each.message)] == []
        return report

    assert leaks_in(in_a_process(run)) == []


def leave_holes_in_the_heap(draw):
    """The allocator then takes new pages for some steps after a buffer is full, though the buffer frees as much."""
    LIBC.malloc.restype = ctypes.c_void_p
    LIBC.mallopt(M_MMAP_THRESHOLD, 1 << 25)
    pieces = [LIBC.malloc(size) for _ in range(40) for size in (draw.randrange(MB, 9 * MB), MB)]
    for piece in pieces[::2]:
        LIBC.free(ctypes.c_void_p(piece))
    LIBC.malloc_trim(0)
    LIBC.mallopt(M_MMAP_THRESHOLD, 1 << 17)


def pop_the_oldest(model, loss):
    model.buffer.append(block())
    if len(model.buffer) > 72:
        del model.buffer[0]


def pop_the_oldest_key(model, loss):
    model.buffer[f"step {model.batches}"] = block()
    model.buffer.pop(f"step {model.batches - 72}", None)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    ("keep", "kind"), [(pop_the_oldest, list), (pop_the_oldest, deque), (pop_the_oldest_key, dict)]
)
def test_a_buffer_that_fills_late_is_no_leak_whatever_the_allocator_does(keep, kind, seed):
    def run():
        leave_holes_in_the_heap(random.Random(seed))
        return fit(Keeping(keep, buffer=kind()))

    assert leaks_in(in_a_process(run)) == []


@pytest.mark.parametrize("reorder", [list.reverse, random.Random(0).shuffle, lambda kept: kept.insert(0, kept.pop())])
def test_a_leak_whose_items_change_places_is_still_one(reorder):
    model = Keeping(lambda model, loss: model.kept.append(block()) or reorder(model.kept), kept=[])
    leak = only(in_a_process(lambda: fit(model)).findings)
    assert (leak.severity, leak.evidence["holder"]) == ("warning", "Keeping.kept")


def leaks_in(report):
    return [finding for finding in report.findings if finding.code == "memory-leak"]


@pytest.mark.parametrize(("epochs", "severity"), [(0, "note"), (2, "warning")])
def test_a_run_that_is_cut_short_in_its_first_epoch_leaves_a_doubt(epochs, severity):
    class Failing(Classifier):
        def on_train_batch_end(self, *args):
            if len(self.outputs) == 50:
                raise KeyError

    def run():
        timer = StepTimeCallback(summary=False)
        with suppress(KeyError):
            classify(Failing(), 20 if epochs else 80, timer=timer, max_epochs=9)
        return timer.report()

    [leak] = leaks_in(in_a_process(run))
    assert (leak.severity, "still filling" in leak.message) == (severity, severity == "note")


@pytest.mark.parametrize(("maxlen", "severities"), [(150, []), (1000, ["warning"])])
def test_a_maximum_length_counts_only_if_it_fits(maxlen, severities):
    def run():
        limit_memory(450)
        timer = StepTimeCallback(summary=False)
        model = Keeping(lambda model, loss: model.buffer.append(block()) or 1 / (120 - model.batches))
        model.buffer = deque(maxlen=maxlen)
        with suppress(ZeroDivisionError):
            fit(model, 2000, timer=timer)
        return timer.report()

    assert [leak.severity for leak in leaks_in(in_a_process(run))] == severities


def with_workers(data, batch_size=10, persistent=False, **options):
    batches = DataLoader(data, batch_size, num_workers=2, persistent_workers=persistent)
    patient = pl.callbacks.LambdaCallback(on_train_batch_end=let_the_workers_catch_up)
    return leaks_in(in_a_process(lambda: timed(Trimmed(1), batches, callbacks=[patient], **options)))


def let_the_workers_catch_up(*args):
    """Each sample then shows workers that have read all the way ahead, however busy the machine is."""
    for _ in range(3):
        time.sleep(0.002)
        while any(worker.status() == psutil.STATUS_RUNNING for worker in psutil.Process().children()):
            time.sleep(0.002)


@pytest.mark.parametrize(
    ("kept_mb", "options"), [(2, {}), (0.6, {"batch_size": 32}), (0.5, {"max_epochs": 3}), (0.5, {"persistent": True})]
)
def test_a_data_set_that_keeps_its_samples_in_the_workers(kept_mb, options):
    leak = only(with_workers(Labelled(500, kept_mb), **options))
    assert (leak.evidence["where"], "num_workers=0" in leak.fix) == ("workers", True)
    assert leak.evidence["bytes_per_step"] == pytest.approx(kept_mb * MB * options.get("batch_size", 10), rel=0.25)


@pytest.mark.parametrize(
    ("data", "options"),
    [
        (Labelled(500), {}),
        (Labelled(500, 0.5, most_kept=190), {}),
        (Labelled(500, 0.5), {"persistent": True, "max_epochs": 2}),
    ],
)
def test_workers_with_no_cache_or_one_that_fills_are_no_leak(data, options):
    assert with_workers(data, **options) == []


def test_the_training_thread_takes_no_slow_reading(monkeypatch):
    def pages_of(pid):
        threads.add(threading.current_thread())
        has_read.set()

    threads = set()
    has_read = threading.Event()
    monkeypatch.setattr(host, "pages_of", pages_of)
    timed(Keeping(lambda model, loss: has_read.wait(30)), loader(8, num_workers=1))
    assert (has_read.is_set(), threading.current_thread() in threads) == (True, False)


@pytest.mark.parametrize("fields", [("rss", "vms"), ("rss", "vms", "private", "peak_pagefile")], ids=["mac", "windows"])
def test_a_leak_is_found_without_linuxs_files(fields):
    def memory_info(process):
        info = on_linux(process)
        return SimpleNamespace(**dict.fromkeys(fields, info.rss) | {"vms": info.vms})

    def run():
        host.PROC = Path("absent")
        psutil.LINUX = False
        psutil.Process.memory_info = memory_info
        return classify(Classifier())

    on_linux = psutil.Process.memory_info
    report = in_a_process(run)
    assert only(report.findings).evidence["holder"] == "Classifier.outputs"
    assert report.memory["host"]["limit_bytes"] == psutil.virtual_memory().total


def test_the_peak_is_this_runs_and_is_logged_with_its_limit():
    def run():
        block(600)
        logger = Recording()
        model = Keeping(lambda model, loss: model.batches == 7 and len(block(300)))
        report = fit(model, 10, logger=logger, log_every_n_steps=5)
        assert logger.values("steptime/host_memory_limit_mb")[0] == report.memory["host"]["limit_bytes"] / MB
        assert report.memory["host"]["peak_bytes"] < (logger.values("steptime/host_memory_mb")[-1] + 400) * MB
        return report

    assert "Peak memory: " in str(in_a_process(run))


class Captions(Dataset):
    def __init__(self, as_array):
        self.names = [f"picture-{index:012}.jpg" for index in range(2_000_000)]
        if as_array:
            self.names = np.array(self.names, "S24")

    def __len__(self):
        return 60

    def __getitem__(self, index):
        sum(map(len, self.names[index * 33_000 : (index + 1) * 33_000 : 8]))
        return torch.ones(4)


@pytest.mark.parametrize("as_array", [False, True])
def test_python_objects_that_workers_copy(as_array, monkeypatch):
    # On a busy machine the readings are slow, and their pauses would outlast this short run.
    monkeypatch.setattr("lightning_steptime.measure.memory.meter._PAUSE_IN_READINGS", 0)
    model = Keeping(lambda model, loss: time.sleep(0.1))
    report = in_a_process(lambda: timed(model, DataLoader(Captions(as_array), num_workers=2)))
    leaks = [
        (each.evidence["where"], each.evidence["holder"]) for each in report.findings if each.code == "memory-leak"
    ]
    assert leaks == ([] if as_array else [("workers", "Captions.names")])
    assert (report.memory["host"]["workers_peak_bytes"] < 100 * MB) == as_array  # shared pages count once


def limit_memory(megabytes):
    LIBC.malloc_trim(0)
    resource.setrlimit(resource.RLIMIT_DATA, (host.status().data_segment + megabytes * MB,) * 2)


def test_a_warning_in_time_and_the_same_from_the_record_after_a_kill():
    def keep(model, loss):
        model.outputs.append(block(4))
        time.sleep(0.02)
        if model.batches == 100:
            os.kill(os.getpid(), signal.SIGKILL)

    def run():
        warnings.simplefilter("always")
        warnings.showwarning = lambda message, *args: print(message, flush=True)
        limit_memory(600)
        fit(Keeping(keep, outputs=[]), 1000, timer=StepTimeCallback(dirpath="record"))

    _, out, _ = forked(run)
    assert "`Keeping.outputs` holds it" in out
    assert "before the run's planned end" in out
    report = load_report("record")
    found = {finding.code: finding for finding in report.findings}
    assert (report.ending, found["memory-leak"].evidence["holder"]) == ("killed", "Keeping.outputs")
    assert found["out-of-memory"].evidence["causes"] == ["leak", "killed_near_limit"]


@pytest.mark.parametrize("megabytes", [400, 401, 402, 403])  # one of them leaves next to nothing for the report
def test_predictions_that_will_not_fit(megabytes):
    class Predicting(Model):
        def predict_step(self, batch, batch_idx):
            return block(4)

    def run():
        limit_memory(megabytes)
        timer = StepTimeCallback(summary=False)
        with suppress(RuntimeError):
            make_trainer(timer).predict(Predicting(), loader(500))
        return timer.report()

    error, leak = in_a_process(run).findings
    assert (error.evidence["causes"], "return_predictions=False" in leak.fix) == (["leak"], True)


def test_a_kill_far_from_the_limit_is_not_put_down_to_memory():
    def keep(model, loss):
        spend(200)
        if model.batches == 50:
            os.kill(os.getpid(), signal.SIGKILL)

    forked(lambda: fit(Keeping(keep), timer=StepTimeCallback(dirpath="record")))
    assert (load_report("record").ending, codes(load_report("record").findings)) == ("killed", [])


def too_much():
    return torch.empty(1 << 50)


def failed(model, train, val=None, **options):
    timer = StepTimeCallback(summary=False)
    with pytest.raises(RuntimeError, match="can't allocate memory"):
        timed(model, train, val, timer=timer, **options)
    return only(timer.report().findings)


def test_one_long_batch():
    batches = [torch.ones(2, 900 if index == 9 else 10 + index % 3, 4) for index in range(20)]
    error = failed(Keeping(lambda model, loss: model.batches == 10 and too_much()), DataLoader(batches, None))
    evidence = error.evidence
    assert (error.code, evidence["step"], evidence["bucket"]) == ("out-of-memory", 9, "forward")
    assert (evidence["causes"], evidence["lines"][0]["function"]) == (["large_batch"], "too_much")
    assert "[2, 900, 4], and the usual one [2, 11, 4]" in error.message


class FailsInValidation(Validated):
    def validation_step(self, batch, batch_idx):
        too_much()


@pytest.mark.parametrize("sanity_steps", [0, 1])
def test_in_validation(sanity_steps):
    error = failed(FailsInValidation(), loader(), loader(), num_sanity_val_steps=sanity_steps)
    assert (error.evidence["bucket"], error.evidence["causes"]) == ("validation", ["validation"])


@pytest.mark.parametrize("bucket", ["forward", "backward", "optimizer", "transfer"])
def test_a_step_that_never_fitted(bucket):
    error = failed(Model(**{bucket: lambda batches: too_much()}), loader())
    assert (error.evidence["bucket"], error.evidence["causes"]) == (bucket, ["never_fitted"])


@pytest.mark.parametrize("is_its_own_cause", [False, True])
def test_an_error_that_was_raised_from_another(is_its_own_cause):
    def wrapping(batches):
        try:
            too_much()
        except RuntimeError as cause:
            error = ValueError("the step failed")
            raise error from (error if is_its_own_cause else cause)

    timer = StepTimeCallback(summary=False)
    with pytest.raises(ValueError, match="the step failed"):
        timed(Model(forward=wrapping), timer=timer)
    assert codes(timer.report().findings) == ([] if is_its_own_cause else ["out-of-memory"])


def test_nothing_of_ours_keeps_the_failed_steps_tensors():
    def keep(model, loss):
        references.append(weakref.ref(loss))
        too_much()

    references = []
    timer = StepTimeCallback(summary=False)
    with suppress(RuntimeError):
        timed(Keeping(keep), timer=timer)
    gc.collect()
    assert (references[0](), codes(timer.report().findings)) == (None, ["out-of-memory"])


def test_what_the_tuner_catches_is_no_failure():
    class Tuned(Model):
        batch_size = 2

        def train_dataloader(self):
            return loader(64 // self.batch_size, size=self.batch_size)

        def training_step(self, batch, batch_idx):
            return too_much() if len(batch) > 8 else super().training_step(batch, batch_idx)

    timer = StepTimeCallback(summary=False)
    trainer = make_trainer(timer)
    model = Tuned()
    lightning("tuner").Tuner(trainer).scale_batch_size(model)
    assert timer.report().findings == []
    trainer.fit(model)
    assert (model.batch_size <= 8, timer.report().findings, timer.report().ending) == (True, [], "complete")


def test_the_walk_runs_no_code_of_the_users_and_keeps_nothing():
    def touched(*args, **kwargs):
        calls.append(args)

    names = (
        "__getattr__",
        "__getattribute__",
        "__iter__",
        "__len__",
        "__getitem__",
        "__bool__",
        "__eq__",
        "__sizeof__",
    )
    traps = dict.fromkeys((*names, "items", "values"), touched) | {"size": property(touched)}
    meta = type("Meta", (type,), {"__getattr__": touched, "__eq__": touched, "__hash__": touched})
    root = type("Root", (), {})()
    root.things = [
        type("Trap", (base,), traps)(*start) for base, start in ((object, ()), (list, [[1]]), (dict, [{1: 2}]))
    ]
    root.odd = meta("Odd", (), {"__dict__": property(touched)})()
    root.tensor = block().as_subclass(type("Watched", (torch.Tensor,), {"__torch_function__": classmethod(touched)}))
    root.views = block().chunk(2)
    root.cycle = root
    calls = []
    done = Walk(lambda name: True)
    done.run([("Root", root)], [])
    assert (calls, done.is_complete) == ([], True)
    assert [done.holdings[f"Root.{name}"].sizes["host"] // MB for name in ("tensor", "views")] == [2, 2]
    reference = weakref.ref(root)
    del root
    gc.collect()
    assert reference() is None


def test_the_walk_is_bounded(monkeypatch):
    monkeypatch.setattr(walk, "MAX_OBJECTS", 500)
    root = type("Root", (), {})()
    root.many = [str(index) for index in range(1_000_000)]
    root.tree = [[[type("Leaf", (), {})() for _ in range(9)] for _ in range(9)] for _ in range(9)]
    vars(root).update({f"list_{index}": [index + 0.5] for index in range(400)})
    done = Walk(lambda name: False)
    done.run([("Root", root)], [])
    assert (done.is_complete, done.holdings["Root.many"].objects) == (False, pytest.approx(1_000_000))


@pytest.mark.parametrize("version", [1, 2])
def test_the_limit_is_the_smallest_of_the_cgroups_and_the_page_cache_is_free(version, monkeypatch):
    limit, usage, prefix = [
        ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
        ("memory.max", "memory.current", ""),
    ][version - 1]
    root = "cgroup/memory" if version == 1 else "cgroup"
    files = {
        "proc/self/cgroup": "4:memory:/job/step\n" if version == 1 else "0::/job/step\n",
        f"{root}/job/step/{limit}": str(1 << 62) if version == 1 else "max",
        f"{root}/job/{limit}": "5000",
        f"{root}/job/{usage}": "4500",
        f"{root}/job/memory.stat": f"{prefix}active_file 1000\n{prefix}inactive_file 500\n",
    }
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    monkeypatch.setattr(host, "PROC", Path("proc"))
    monkeypatch.setattr(host, "CGROUP", Path("cgroup"))
    assert min(host.limits(host.status())) == (5000, 2000)


@pytest.mark.parametrize("seed", range(20))
def test_growth_is_told_from_noise_steps_and_saw_teeth(seed):
    draw = random.Random(seed)
    rate = draw.uniform(1, 20) * MB
    at = draw.randrange(50, 800)
    period = draw.randrange(30, 300)

    def growth(curve):
        samples = [{"steps": n, "host": 1e9 + curve(n) + draw.uniform(0, 10 * MB)} for n in range(0, 1000, 16)]
        return find_growth(samples, "host")

    assert growth(lambda n: rate * max(0, n - at)).bytes_per_step == pytest.approx(rate, rel=0.15)
    assert growth(lambda n: rate * min(n, at / 2)) is None
    assert growth(lambda n: 1e9 * (n > at)) is None
    assert growth(lambda n: rate * (n % period)) is None


@pytest.mark.parametrize("own_tensors", [0, 600])
def test_a_tensor_that_a_list_repeats_is_counted_once(own_tensors):
    items = [torch.zeros(1000)] * 1200 + [torch.zeros(1000) for _ in range(own_tensors)]
    done = Walk(lambda name: False)
    done.run([("items", items)], [])
    assert done.holdings["items"].sizes["host"] == pytest.approx(8 * len(items) + 4000 * (1 + own_tensors), rel=0.25)
