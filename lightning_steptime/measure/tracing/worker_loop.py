"""Measures a DataLoader worker from inside, since the training process sees only that it waits for data.

A worker leaves three results in shared memory, where workers.py reads them:

- The slow lines and call stacks. Tracing line by line is costly, so only workers 0 and 1 do it, only at their batches
  2, 8, 32, 128 and so on, and only while their ``Budget`` (some milliseconds plus a share of the elapsed time) lasts.
- The mean time of the untraced batches, which shows whether training waits for the loading or only for the hand-over.
- The line at which the worker is stuck, if it is, for the report of a hang.

Neither ``worker_init_fn`` nor a seed is touched, so that the batches stay the same.
"""

import json
import threading
import time
from collections import Counter
from typing import Any

import torch
from torch.utils.data import get_worker_info

from lightning_steptime.base import internals
from lightning_steptime.base.guard import ignoring_errors
from lightning_steptime.base.patches import Function, patch_permanently
from lightning_steptime.measure.probes.schedstat import BusyShare
from lightning_steptime.measure.tracing.budget import Budget
from lightning_steptime.measure.tracing.frames import UserCode
from lightning_steptime.measure.tracing.stacks import line_of_thread
from lightning_steptime.measure.tracing.tracer import Tracer, cost_of_an_event, is_thread_free
from lightning_steptime.record.lines import NOT_TRACED, Line
from lightning_steptime.record.stacks import Stack, stack_key, without_small

MAX_WORKERS = 32
_TRACED_WORKERS = 2
_MESSAGE_BYTES = 8192
_NEXT_TRACE_FACTOR = 4
_SEND_MEAN_EVERY = 64  # batches
_SENT_LINES = 12
_SMALLEST_STACK_SHARE = 0.04  # of all stacks' time; a smaller stack is merged into its caller
_KINDS = LINES, STACKS, STUCK, BATCH_SECONDS = range(4)


class Messages:
    """Shared memory in which a loader's workers leave results for the training process.

    Each worker has one slot of JSON for each kind of message, and overwrites it without a lock. ``LINES`` and
    ``STACKS`` have the microseconds of each line or stack, and ``BATCH_SECONDS`` has the mean. ``STUCK`` has None, or
    the user's line, the library function that it calls and a state: ``["data.py:12 load", "queue.get", "waiting"]``.
    """

    def __init__(self, workers: int) -> None:
        shape = min(workers, MAX_WORKERS), len(_KINDS), _MESSAGE_BYTES
        self._bytes = torch.zeros(shape, dtype=torch.uint8, device="cpu").share_memory_()

    def write(self, worker: int, kind: int, message: object) -> None:
        data = json.dumps(message).encode().ljust(_MESSAGE_BYTES)
        if len(data) == _MESSAGE_BYTES and worker < len(self._bytes):  # a longer message is dropped
            self._bytes.numpy()[worker, kind] = memoryview(data)

    def read(self, kind: int) -> dict[int, Any]:
        """Return the latest message of this kind from each worker that has one, by the worker's number."""
        messages = {}
        for worker, data in enumerate(self._bytes.numpy()[:, kind]):
            with ignoring_errors(ValueError):  # none yet, or just being written
                messages[worker] = json.loads(data.tobytes().decode())
        return {worker: message for worker, message in messages.items() if message}


class WorkerLoop:
    """The main function of a worker process, in place of torch's ``_worker_loop``.

    workers.py creates it in the training process, and each worker calls its own copy. The copy wraps the fetching of a
    batch, and then runs torch's ``loop``. ``traces`` says whether any batch may be traced. ``stuck_after`` is the
    seconds between two checks for a stuck worker, or None for no checks.
    """

    def __init__(
        self, messages: Messages, traces: bool, stuck_after: float | None, loop: Function | None = None
    ) -> None:
        self._messages = messages
        self._traces = traces
        self._stuck_after = stuck_after
        self._loop = loop
        self._line_us: Counter[Line] = Counter()
        self._stack_us: Counter[Stack] = Counter()
        self._batches_begun = 0
        self._next_traced_batch = 2  # the first batch opens files and fills caches
        self._is_fetching = False
        self._event_ns: float | None = None
        self._budget = Budget(time.perf_counter_ns())
        self._untraced_batches = 0
        self._untraced_seconds = 0.0

    def __reduce__(self) -> tuple[Any, ...]:
        # Torch's loop cannot be pickled for a spawned worker while this object has its name in torch's module.
        # That worker imports torch anew, so `__call__` finds the loop there.
        return WorkerLoop, (self._messages, self._traces, self._stuck_after)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        loop = self._loop or internals.WORKER_LOOP.get()
        with ignoring_errors():  # silently, since every new worker would repeat the warning
            # A forked worker inherits torch's module with this object in the loop's place. Put the loop back.
            setattr(internals.WORKER_LOOP.module(), internals.WORKER_LOOP.name, loop)
            for fetch in internals.FETCHES:  # torch's methods that load one batch
                patch_permanently(fetch.owner(fetch.module()), fetch.name, self._wrap_fetch)
            if self._stuck_after:
                arguments = threading.get_ident(), self._stuck_after, BusyShare()
                threading.Thread(
                    target=self._report_if_stuck, args=arguments, name="lightning-steptime", daemon=True
                ).start()
        return loop(*args, **kwargs)

    def _wrap_fetch(self, fetch: Function) -> Function:
        def watched(*args: Any) -> Any:
            if self._is_fetching:  # a loader inside the data set, whose time is part of the outer batch
                return fetch(*args)
            self._batches_begun += 1
            self._is_fetching = True
            tracer = None
            began = time.perf_counter()
            try:
                if self._batches_begun == self._next_traced_batch:
                    with ignoring_errors():
                        tracer = self._make_tracer()
                        if tracer:
                            tracer.start()
                return fetch(*args)
            finally:
                self._is_fetching = False
                if tracer:
                    self._finish_trace(tracer)
                else:
                    self._count_untraced(time.perf_counter() - began)

        return watched

    def _make_tracer(self) -> Tracer | None:
        """Schedule the next trace, and return a tracer for this batch, or None if this trace is to be skipped."""
        worker: Any = get_worker_info()
        now = time.perf_counter_ns
        self._next_traced_batch *= _NEXT_TRACE_FACTOR
        began = now()
        allowed_ns = self._budget.allow(began)  # what this trace may cost; 0 if too little is left
        # The thread is not free if a debugger, a coverage tool or a profiler is tracing it already.
        if not (self._traces and allowed_ns and worker.id < _TRACED_WORKERS and is_thread_free()):
            return None
        if self._event_ns is None:
            self._event_ns = cost_of_an_event(now)  # a short benchmark, by which the tracer estimates its own cost
        allowed_ns -= min(now() - began, allowed_ns / 2)  # the first trace pays for the benchmark, with half at most
        return Tracer(now, UserCode([worker.dataset]), self._event_ns, allowed_ns, on_fault=lambda error: None)

    def _finish_trace(self, tracer: Tracer) -> None:
        """Stop the trace, and send the costliest lines and stacks so far to the training process."""
        with ignoring_errors():
            was_cut_short = tracer.is_stopped  # it stops by itself, for example when its allowed time is used up
            try:
                samples = tracer.take()
            finally:
                tracer.stop()
            self._budget.spend(tracer.spent_ns, was_cut_short)
            for sample in samples:  # each is a stretch of time; NOT_TRACED stands for the time after an early stop
                self._line_us[sample.line] += sample.host_ns // 1000
                self._stack_us[sample.stack] += 0 if sample.line == NOT_TRACED else sample.host_ns // 1000
            worker: Any = get_worker_info()
            # A key begins with the phase that waits for the loader. Only workers.py knows that, and fills it in.
            lines = self._line_us.most_common(_SENT_LINES)
            self._messages.write(worker.id, LINES, {line.key(""): us for line, us in lines})
            stacks = without_small(self._stack_us, _SMALLEST_STACK_SHARE)
            self._messages.write(worker.id, STACKS, {stack_key("", stack): us for stack, us in stacks.items()})

    def _count_untraced(self, seconds: float) -> None:
        """Add an untraced batch's time, and send the mean after 1, 2, 4, ... 64 of them, and then after every 64."""
        self._untraced_batches += 1
        self._untraced_seconds += seconds
        is_power_of_two = self._untraced_batches.bit_count() == 1
        if is_power_of_two or self._untraced_batches % _SEND_MEAN_EVERY == 0:
            with ignoring_errors():
                worker: Any = get_worker_info()
                self._messages.write(worker.id, BATCH_SECONDS, self._untraced_seconds / self._untraced_batches)

    def _report_if_stuck(self, thread: int, stuck_after: float, busy: BusyShare) -> None:
        """Report, from a background thread, the line at which the worker is stuck, if it is."""
        batches_before = -1  # no count equals this, so the first check finds nothing stuck
        with ignoring_errors():
            while True:
                busy.restart()
                time.sleep(stuck_after)
                if worker := get_worker_info():
                    # Stuck means no new batch since the last check, while in a fetch or, perhaps, in worker_init_fn.
                    is_stuck = batches_before == self._batches_begun and (self._is_fetching or not batches_before)
                    line = line_of_thread(thread, UserCode([worker.dataset])) if is_stuck else None
                    state = "spinning" if busy.is_spinning() else "waiting"  # whether it was mostly busy or blocked
                    # An empty `line[0]` means outside the user's code. Before any batch, that is only a wait for work.
                    is_idle = line is not None and not line[0] and not batches_before
                    self._messages.write(worker.id, STUCK, [*line, state] if line and not is_idle else None)
                    batches_before = self._batches_begun
