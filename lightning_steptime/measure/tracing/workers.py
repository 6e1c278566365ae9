"""Sets up the tracing of DataLoader workers, and reads their results through shared memory in the training process.

The training process sees only that it waits for data. The line that is slow, or stuck, runs in a worker.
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

_LOADERS_KEPT = 8
_ALWAYS_TRACED_STARTS = 4  # after those, a loader is traced at its 8th start, its 16th, and so on
_RECORDED_TIMES = 24  # lines, and as many stacks
_CHECKS_PER_HANG = 3  # a worker needs up to two checks to find itself stuck, so it knows before a hang is reported


class WorkerLines(Probe):
    """Starts each worker inside a ``WorkerLoop``, and gathers what they write."""

    name = "the tracing of loader workers"

    def on_setup(self) -> None:
        # Both are by `part`, which is the phase that waits for the loader: the data of training, or of validation.
        self._starts: Counter[str] = Counter()
        self._messages: dict[str, list[Messages]] = {}  # one for each of the latest starts
        self._dropped_times: dict[int, Counter[str]] = {LINES: Counter(), STACKS: Counter()}  # from older starts
        self.patches.wrap_private(internals.START_WORKERS, internals.START_WORKERS.module(), self._starting)

    def _starting(self, start: Function) -> Function:
        """Wrap the start of a loader's workers, so that they run a ``WorkerLoop`` around torch's loop."""
        module = internals.WORKER_LOOP.module()
        name = internals.WORKER_LOOP.name

        def with_our_loop(iterator: Any, loader: Any, *args: Any, **kwargs: Any) -> None:
            torch_loop = getattr(module, name)
            # Leave alone a loader that another thread starts, and a loop that something else has replaced already.
            is_ours = get_native_id() == self.timeline.thread and torch_loop.__module__ == module.__name__
            is_traced = is_ours and self.run.options.lines
            our_loop = self.guarded(self._loop_for, loader, torch_loop) if is_traced else None
            setattr(module, name, our_loop or torch_loop)
            try:
                start(iterator, loader, *args, **kwargs)
            finally:
                if is_ours:
                    setattr(module, name, torch_loop)
            if is_ours:
                self.guarded(self._note_processes, iterator)

        return never_compiled(with_our_loop)

    def _note_processes(self, iterator: Any) -> None:
        self.run.memory.worker_pids.update([process.pid for process in internals.WORKER_PROCESSES.of(iterator)])

    def _loop_for(self, loader: Any, torch_loop: Function) -> WorkerLoop:
        part = VALIDATION + "data" if self.loop.is_validating() else "data"
        self._starts[part] += 1
        kept = self._messages.setdefault(part, [])
        kept.append(Messages(loader.num_workers))
        if len(kept) > _LOADERS_KEPT:
            oldest = kept.pop(0)
            for kind, times in self._dropped_times.items():
                times.update(_times(part, oldest, kind))
        traces = self._starts[part] <= _ALWAYS_TRACED_STARTS or self._starts[part].bit_count() == 1
        stuck_after = self.run.options.hang_after and self.run.options.hang_after / _CHECKS_PER_HANG
        return WorkerLoop(kept[-1], traces, stuck_after, torch_loop)

    def facts(self) -> TracingFacts:
        facts: TracingFacts = {}
        if lines := self._costliest(LINES):
            facts = {"worker_lines": lines, "worker_stacks": self._costliest(STACKS)}
        for part, kept in self._messages.items():
            if seconds := [each for messages in kept for each in messages.read(BATCH_SECONDS).values()]:
                facts.setdefault("worker_seconds", {})[part] = float(f"{statistics.mean(seconds):.2g}")
        return facts

    def _costliest(self, kind: int) -> dict[str, int]:
        recent = (_times(part, each, kind) for part, kept in self._messages.items() for each in kept)
        return dict(sum(recent, self._dropped_times[kind]).most_common(_RECORDED_TIMES))

    def stuck(self) -> dict[int, list[str]]:
        """Return ``[line, call, "spinning" or "waiting"]`` by each stuck worker's number. The watchdog calls this."""
        return {
            n: line for kept in list(self._messages.values()) for each in kept for n, line in each.read(STUCK).items()
        }


def _times(part: str, messages: Messages, kind: int) -> Counter[str]:
    """Return the microseconds of one loader's lines or stacks, summed over its workers."""
    total: Counter[str] = Counter()
    for times in messages.read(kind).values():
        total.update({part + key: us for key, us in times.items()})
    return total
