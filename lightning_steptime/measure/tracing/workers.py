"""Reaches into the workers of the run's loaders."""

import statistics
from collections import Counter
from threading import get_native_id
from typing import Any

from lightning_steptime.base import internals
from lightning_steptime.base.patches import Function, never_compiled
from lightning_steptime.measure.probe import Probe
from lightning_steptime.measure.tracing.worker_loop import BATCH_SECONDS, LINES, STUCK, Messages, WorkerLoop
from lightning_steptime.record.buckets import VALIDATION
from lightning_steptime.record.schema import TracingFacts

_LOADERS_KEPT = 8


class WorkerLines(Probe):
    """Starts each worker inside a ``WorkerLoop``, and gathers what they write."""

    name = "the tracing of loader workers"

    def on_setup(self) -> None:
        self._starts: Counter[str] = Counter()
        self._messages: dict[str, list[Messages]] = {}
        self._earlier: Counter[str] = Counter()
        self.patches.wrap_private(internals.START_WORKERS, internals.START_WORKERS.module(), self._starting)

    def _starting(self, start: Function) -> Function:
        module = internals.WORKER_LOOP.module()
        name = internals.WORKER_LOOP.name

        def with_our_loop(iterator: Any, loader: Any, *args: Any, **kwargs: Any) -> None:
            torchs = getattr(module, name)
            is_ours = get_native_id() == self.timeline.thread and torchs.__module__ == module.__name__
            is_traced = is_ours and self.run.options.lines
            setattr(module, name, (is_traced and self.guarded(self._loop_for, loader, torchs)) or torchs)
            try:
                start(iterator, loader, *args, **kwargs)
            finally:
                if is_ours:
                    setattr(module, name, torchs)
            if is_ours:
                self.guarded(self._note_processes, iterator)

        return never_compiled(with_our_loop)

    def _note_processes(self, iterator: Any) -> None:
        self.run.memory.worker_pids.update([process.pid for process in internals.WORKER_PROCESSES.of(iterator)])

    def _loop_for(self, loader: Any, torchs: Function) -> WorkerLoop:
        part = VALIDATION + "data" if self.loop.is_validating() else "data"
        self._starts[part] += 1
        kept = self._messages.setdefault(part, [])
        kept.append(Messages(loader.num_workers))
        if len(kept) > _LOADERS_KEPT:
            self._earlier += _lines(part, kept.pop(0))
        traces = self._starts[part] <= 4 or self._starts[part].bit_count() == 1  # ever more rarely, over the epochs
        return WorkerLoop(kept[-1], traces, self.run.options.hang_after and self.run.options.hang_after / 3, torchs)

    def facts(self) -> TracingFacts:
        lines = sum((_lines(part, each) for part, kept in self._messages.items() for each in kept), self._earlier)
        facts: TracingFacts = {"worker_lines": dict(lines.most_common(24))} if lines else {}
        for part, kept in self._messages.items():
            if seconds := [each for messages in kept for each in messages.read(BATCH_SECONDS).values()]:
                facts.setdefault("worker_seconds", {})[part] = float(f"{statistics.mean(seconds):.2g}")
        return facts

    def stuck(self) -> dict[int, list[str]]:
        """Return the line and the call of each stuck worker, by its number."""
        return {
            n: line for kept in list(self._messages.values()) for each in kept for n, line in each.read(STUCK).items()
        }


def _lines(part: str, messages: Messages) -> Counter[str]:
    return sum(
        (Counter({part + key: us for key, us in lines.items()}) for lines in messages.read(LINES).values()), Counter()
    )
