"""Finds out, for the training process, what its DataLoader workers spend their time on or are stuck at.

The training process sees only that it waits for data. The line that is slow, or stuck, runs in a worker.
So each worker is started with a ``WorkerLoop`` (worker_loop.py) as its main function. That runs torch's own loop, times
a few batches line by line, and leaves its results in shared memory, a ``Messages``. This file arranges that start and
adds up the results. It also notes the workers' process ids, by which other probes read their memory and CPU use.

A start is one launch of a loader's workers. Without ``persistent_workers``, each epoch has a new one.
"""

import statistics
from collections import Counter
from threading import get_native_id
from typing import Any

from lightning_steptime.base import internals
from lightning_steptime.base.patches import Function, never_compiled
from lightning_steptime.measure.probe import Probe
from lightning_steptime.measure.tracing.worker_loop import BATCH_SECONDS, LINES, STACKS, STUCK, Messages, WorkerLoop
from lightning_steptime.record.buckets import VALIDATION
from lightning_steptime.record.schema import TracingFacts

_STARTS_KEPT = 8  # of training, and as many of validation; the shared memory of older starts is let go
_ALWAYS_TRACED_STARTS = 4
_RECORDED_TIMES = 24  # the record gets this many of the costliest lines, and as many call stacks
_CHECKS_PER_HANG = 3  # a worker needs up to two checks to find itself stuck, so it knows before a hang is reported


class WorkerLines(Probe):
    """Starts each worker inside a ``WorkerLoop``, and gathers what they write."""

    name = "the tracing of loader workers"

    def on_setup(self) -> None:
        # The first two are by `part`, the phase that waits for the loader: "data" or "validation/data".
        self._starts: Counter[str] = Counter()
        self._messages: dict[str, list[Messages]] = {}  # one for each of the latest starts, the oldest first
        # The summed microseconds from starts that are no longer kept, by the kind of message.
        self._dropped_times: dict[int, Counter[str]] = {LINES: Counter(), STACKS: Counter()}
        self.patches.wrap_private(internals.START_WORKERS, internals.START_WORKERS.module(), self._starting)

    def _starting(self, start: Function) -> Function:
        """Wrap ``start``, the ``__init__`` of torch's loader iterator, which launches the workers.

        It looks up ``_worker_loop`` in torch's module and makes that the target of each new process. So the wrapper
        puts a ``WorkerLoop`` under that name for the length of the call.
        """
        module = internals.WORKER_LOOP.module()
        name = internals.WORKER_LOOP.name

        def with_our_loop(iterator: Any, loader: Any, *args: Any, **kwargs: Any) -> None:
            torch_loop = getattr(module, name)
            # Leave alone a loader that another thread starts, and a loop that something else has replaced already.
            if get_native_id() != self.timeline.thread or torch_loop.__module__ != module.__name__:
                start(iterator, loader, *args, **kwargs)
                return
            # If our code raises, `guarded` gives None, and the workers run torch's loop alone.
            our_loop = self.guarded(self._loop_for, loader, torch_loop) if self.run.options.lines else None
            try:
                setattr(module, name, our_loop or torch_loop)
                start(iterator, loader, *args, **kwargs)
            finally:
                setattr(module, name, torch_loop)
            self.guarded(self._note_processes, iterator)

        return never_compiled(with_our_loop)

    def _note_processes(self, iterator: Any) -> None:
        self.run.memory.worker_pids.update([process.pid for process in internals.WORKER_PROCESSES.of(iterator)])

    def _loop_for(self, loader: Any, torch_loop: Function) -> WorkerLoop:
        """Count a start, give it shared memory, and return the main function for its workers."""
        part = VALIDATION + "data" if self.loop.is_validating() else "data"
        self._starts[part] += 1
        kept = self._messages.setdefault(part, [])
        kept.append(Messages(loader.num_workers))
        if len(kept) > _STARTS_KEPT:
            oldest = kept.pop(0)
            for kind, times in self._dropped_times.items():
                times.update(_times(part, oldest, kind))
        # Each new worker has a fresh allowance of time for tracing, so tracing every start would cost time in every
        # epoch. After the first few, only starts 8, 16, 32 and so on are traced. The others still time whole batches.
        traces = self._starts[part] <= _ALWAYS_TRACED_STARTS or self._starts[part].bit_count() == 1
        hang_after_s = self.run.options.hang_after  # None if hangs are not watched for
        seconds_between_checks = hang_after_s and hang_after_s / _CHECKS_PER_HANG
        return WorkerLoop(kept[-1], traces, seconds_between_checks, torch_loop)

    def facts(self) -> TracingFacts:
        """Return the microseconds of the costliest lines and call stacks, and each part's seconds to load a batch."""
        facts: TracingFacts = {}
        if lines := self._costliest(LINES):
            facts = {"worker_lines": lines, "worker_stacks": self._costliest(STACKS)}
        for part, kept in self._messages.items():
            # Each worker has written its own mean. The mean of those is recorded to two significant digits.
            if seconds := [each for messages in kept for each in messages.read(BATCH_SECONDS).values()]:
                facts.setdefault("worker_seconds", {})[part] = float(f"{statistics.mean(seconds):.2g}")
        return facts

    def _costliest(self, kind: int) -> dict[str, int]:
        """Return the largest times of one kind, ``LINES`` or ``STACKS``, summed over all starts."""
        recent = (_times(part, each, kind) for part, kept in self._messages.items() for each in kept)
        return dict(sum(recent, self._dropped_times[kind]).most_common(_RECORDED_TIMES))

    def stuck(self) -> dict[int, list[str]]:
        """Return ``[source line, library call, "spinning" or "waiting"]`` by each stuck worker's number.

        The thread that watches for hangs calls this. It copies the dict's values, since training may add a part.
        """
        return {
            worker: where
            for kept in list(self._messages.values())
            for messages in kept
            for worker, where in messages.read(STUCK).items()
        }


def _times(part: str, messages: Messages, kind: int) -> Counter[str]:
    r"""Return the microseconds of one start's lines or call stacks, summed over its workers.

    A key in the record begins with its part, as in "data\tpython\t<library call>\t<source line>". A worker does not
    know its part and leaves that field empty, so the part is put in front here.
    """
    total: Counter[str] = Counter()
    for of_one_worker in messages.read(kind).values():
        total.update({part + key: microseconds for key, microseconds in of_one_worker.items()})
    return total
