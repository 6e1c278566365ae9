"""A GPU that keeps the documented rules of CUDA and torch. It replaces ``torch.cuda``, so our real code runs.

Tensors stay on the CPU. Time is the hand-advanced clock's, and the device's log of its work is the oracle.
"""

import math
import operator
import os
import sys
import threading
import traceback
import weakref
from collections import defaultdict, deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from itertools import starmap
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch

from lightning_steptime.base import device
from lightning_steptime.lightning.examples import selftest_workload
from lightning_steptime.measure.clock import clocks, event_clock
from lightning_steptime.measure.probes import run_queue
from lightning_steptime.measure.tracing import frames

from harness import CLOCK, spend

IS_SIMULATED = bool(os.environ.get("STEPTIME_SIMULATE_GPU"))
"""The hardware tests and the GPU benchmark then run against this device, to show that they run at all."""

CYCLES_PER_MS = 1_500_000
QUEUE_DEPTH = 1024
HOST_NS = {"launch": 5000, "record": 2000, "query": 1000}
EPOCH_NS = 7_000_000_000  # the device's clock has no common zero with the host's
MEMORY_STATS = {"allocated_bytes": {"all": {"current": 2e9, "peak": 2e9}}, "num_alloc_retries": 0, "num_device_free": 0}
CPU_SCALARS = ("torch.optim", "torch.utils.data", "lightning_steptime.measure.probes.drift_causes")


class Stream:
    def __init__(self, cuda, device=None):
        self.cuda, self.free_at = cuda, 0

    def wait_event(self, event):
        self.free_at = max(self.free_at, event.at or 0)

    def wait_stream(self, other):
        self.free_at = max(self.free_at, other.free_at)

    def synchronize(self):
        list(self.cuda.waiting(self.free_at))


class Event:
    def __init__(self, cuda, enable_timing=False):
        self.cuda, self.enable_timing, self.at = cuda, enable_timing, None
        cuda.events += 1
        cuda.alive.add(self)

    def record(self, stream=None):
        self.cuda.call("record")
        self.at = max((stream or self.cuda.current_stream()).free_at, CLOCK.ns)

    def query(self):
        self.cuda.call("query")
        return self.at is None or self.at <= CLOCK.ns

    def synchronize(self):
        list(self.cuda.waiting(self.at or 0))

    def elapsed_time(self, end):
        self.cuda.call("query")
        if not all(event.enable_timing and event.at is not None and event.at <= CLOCK.ns for event in (self, end)):
            raise RuntimeError("Both events must be recorded and completed before calculating elapsed time.")
        ticks = [round((event.at * (1 + self.cuda.drift) + EPOCH_NS) / 500) for event in (self, end)]
        return float(np.float32((ticks[1] - ticks[0]) / 2000))


class DeviceScalar(torch.Tensor):
    """A number on the device, such as an LR tensor."""

    is_cuda = True

    def to(self, *args, non_blocking=False, **kwargs):
        cuda, value = FakeCuda.current, torch.Tensor.tolist(self)
        if not non_blocking:
            cuda.current_stream().synchronize()
            return torch.tensor(value)
        cuda.launch(0.001, "copy")
        done_at = cuda.current_stream().free_at
        return type("Copy", (), {"__float__": lambda _: value if done_at <= CLOCK.ns else -12345.0})()


class FakeCuda:
    current = None

    def __init__(self, drift=0.0):
        self.drift, self.default_stream = drift, Stream(self)
        self.streams, self.log, self.queue = [self.default_stream], [], deque()
        self.capturing, self.fails_at = False, math.inf
        self.events, self.alive, self.waiters = 0, weakref.WeakSet(), []
        self._local = threading.local()

    def current_stream(self, device=None):
        return getattr(self._local, "stream", self.default_stream)

    def call(self, kind):
        CLOCK.ns += HOST_NS[kind]
        self.check(kind)

    def check(self, kind):
        assert not self.capturing, f"{kind} during a capture"
        if self.fails_at <= CLOCK.ns:  # for good, and in whichever call comes next
            raise RuntimeError("CUDA error: device-side assert triggered\nCUDA kernel errors might be reported late.")

    def launch(self, ms, label="kernel"):
        self.check("launch")
        now = CLOCK.ns + HOST_NS["launch"]
        while self.queue and self.queue[0] <= now:
            self.queue.popleft()
        if len(self.queue) >= QUEUE_DEPTH:
            now = self.queue.popleft()
        stream = self.current_stream()
        start = max(stream.free_at, now)
        stream.free_at = start + ms * 1e6 if ms == math.inf else start + round(ms * 1e6)
        CLOCK.ns = max(CLOCK.ns, now)  # last, so that a tracer sees the time pass only once the kernel is queued
        self.queue.append(stream.free_at)
        self.log.append(SimpleNamespace(label=label, stream=stream, start=start, end=stream.free_at))

    def arrival(self):
        return max(self.current_stream().free_at, CLOCK.ns)

    def collective(self, last_arrival):
        """It returns at once, and finishes when the last rank has arrived, which may be never."""
        self.launch(max(0, last_arrival - self.arrival()) / 1e6, "comm")

    def fail_soon(self):
        """A kernel fails, once the device gets to it."""
        self.fails_at = min(self.fails_at, self.arrival())

    def waiting(self, moment):
        """For ``list``: the wait in one built-in call, which is how a tracer sees a native one."""
        assert moment < math.inf, "this would never return"
        callers = (frame.f_globals["__name__"] for frame, _ in traceback.walk_stack(sys._getframe(1)))
        self.waiters.append(next(name for name in callers if name != __name__))
        self.call("query")
        steps = [(setattr, CLOCK, "ns", max(CLOCK.ns, moment))]
        return map(operator.methodcaller("__call__"), list(starmap(partial, steps)))

    def seconds_by_label(self, stream=None):
        seconds = defaultdict(float)
        for work in self.log:
            seconds[work.label] += (work.end - work.start) / 1e9 * (work.stream is (stream or self.default_stream))
        return {label: total for label, total in seconds.items() if total}

    @contextmanager
    def stream(self, stream):
        before, self._local.stream = self.current_stream(), stream
        try:
            yield
        finally:
            self._local.stream = before

    def _new_stream(self, device=None):
        self.streams.append(Stream(self))
        return self.streams[-1]

    @contextmanager
    def _profile(self, activities):
        first = len(self.log)
        spans = lambda: (SimpleNamespace(start=work.start / 1e3, end=work.end / 1e3) for work in self.log[first:])  # noqa: E731
        yield SimpleNamespace(events=lambda: [SimpleNamespace(name="spin_kernel(long)", time_range=s) for s in spans()])

    @contextmanager
    def installed(self):
        def synchronize(device=None):
            list(self.waiting(max(stream.free_at for stream in self.streams)))

        def item(tensor):
            if not sys._getframe(1).f_globals["__name__"].startswith(CPU_SCALARS):
                list(self.waiting(self.current_stream().free_at))
            return real_item(tensor)

        def on_autograds_thread(*args, **kwargs):
            if (
                threading.current_thread().name.startswith("autograd") or torch._C._len_torch_dispatch_stack()
            ):  # or traced
                return run_backward(*args, **kwargs)
            stream = self.current_stream()
            return pool.submit(lambda: self.stream(stream)(run_backward)(*args, **kwargs)).result()

        real_item, run_backward = torch.Tensor.item, torch.autograd._engine_run_backward
        is_installed = frames._is_installed
        functions = {
            "Event": partial(Event, self),
            "Stream": self._new_stream,
            "stream": self.stream,
            "set_stream": partial(setattr, self._local, "stream"),
            "current_stream": self.current_stream,
            "synchronize": synchronize,
            "is_current_stream_capturing": lambda: self.capturing,
            "_sleep": lambda cycles: self.launch(cycles / CYCLES_PER_MS),
            "device": lambda device: nullcontext(),
            "memory_stats_as_nested_dict": lambda device: MEMORY_STATS,
            "get_device_properties": lambda device: SimpleNamespace(total_memory=40 * 10**9),
            "get_device_capability": lambda device=None: (8, 0),
            "get_device_name": lambda device=None: "Simulated A100",
        }
        with ExitStack() as stack, ThreadPoolExecutor(1, "autograd") as pool:
            for owner, name, value in [
                *((torch.cuda, name, function) for name, function in functions.items()),
                (torch.Tensor, "item", item),
                (torch.autograd, "_engine_run_backward", on_autograds_thread),
                (torch.profiler, "profile", self._profile),
                (device, "is_cuda", lambda device: True),
                (device.Device, "named", classmethod(lambda kind, name: kind(torch.device("cpu")))),
                (clocks, "host_time", lambda: CLOCK),
                (run_queue, "waited_ns", lambda: None),
                (event_clock, "time", SimpleNamespace(sleep=lambda seconds: spend(seconds * 1e3))),
                (FakeCuda, "current", self),
                (frames, "_is_installed", lambda path: path == __file__ or is_installed(path)),
            ]:
                stack.enter_context(mock.patch.object(owner, name, value))
            stack.enter_context(mock.patch("torch.cuda.get_per_process_memory_fraction", lambda _: 1.0, create=True))
            yield self


@contextmanager
def host_spends_hand_time():
    """For the self-test, whose host work would wait for ever for a clock that stands still."""

    with mock.patch.object(selftest_workload, "hold_host", spend):
        yield
