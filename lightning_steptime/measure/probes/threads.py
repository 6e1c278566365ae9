"""Measures the CPU time of the process's threads, and finds the line that a busy one is running.

A busy Python thread holds the GIL, and so slows every phase of the training without appearing in any.
"""

import threading
import time
from collections import Counter

import psutil

from lightning_steptime.base.guard import ignoring_errors
from lightning_steptime.base.urls import with_public_urls
from lightning_steptime.measure.probe import Probe
from lightning_steptime.measure.tracing.frames import UserCode
from lightning_steptime.measure.tracing.stacks import line_of_thread
from lightning_steptime.record.schema import MachineFacts, ThreadUse

# The pause between two readings is a share of the run so far, within these limits.
_PAUSE_SHARE = 0.1
_SHORTEST_PAUSE_S = 0.25
_LONGEST_PAUSE_S = 10.0
_BUSY_SHARE = 0.1  # of a core; only then is a thread's stack read
_RECORDED_THREADS = 4
_MAX_NAME = 60
_MAX_REMEMBERED = 256  # a script may start a new thread in every step


class Threads(Probe):
    """Reads each thread's CPU time in the background, from the first epoch on."""

    name = "the measuring of threads"

    def on_setup(self) -> None:
        self._training_thread = threading.get_native_id()
        self._user_code: UserCode | None = None
        self._began = 0.0
        self._read_at = 0.0
        self._last: dict[int, float] | None = None  # CPU seconds by the system's id of each thread
        # CPU seconds so far: of the training thread, of the threads that Python did not start, and of others by name.
        self._training = 0.0
        self._native = 0.0
        self._others: dict[str, float] = {}
        self._lines: Counter[tuple[str, str, str]] = Counter()  # how often each (thread, line, call) was seen
        self._facts: MachineFacts = {}

    def on_start(self) -> None:
        if psutil.LINUX or psutil.WINDOWS:  # elsewhere psutil numbers the threads in a way of its own
            self._user_code = UserCode(self.loop.user_objects())

    def in_background(self) -> None:
        now = time.monotonic()
        pause = min(_LONGEST_PAUSE_S, max(_SHORTEST_PAUSE_S, _PAUSE_SHARE * (now - self._began)))
        if self._user_code is None or (self._last is not None and now < self._read_at + pause):
            return
        with ignoring_errors(psutil.Error, OSError):
            seconds = {each.id: each.user_time + each.system_time for each in psutil.Process().threads()}
            if self._last is None:
                self._began = now
            else:
                used = {number: max(0.0, total - self._last.get(number, 0)) for number, total in seconds.items()}
                self._add(used, now - self._read_at, self._user_code)
                self._facts = {"thread_use": self._summary(now - self._began)}
            self._last = seconds
            self._read_at = now

    def _add(self, used: dict[int, float], elapsed: float, user_code: UserCode) -> None:
        """Share out ``used``, each thread's CPU seconds in the last ``elapsed`` seconds, and note busy ones' lines."""
        self._training += used.pop(self._training_thread, 0)
        for thread in threading.enumerate():
            is_native = type(thread).__name__ == "_DummyThread"  # such as autograd's, once it has run a Python hook
            seconds = 0 if is_native else used.pop(thread.native_id or 0, 0)
            if not seconds or thread.name.startswith("lightning-steptime") or "_pin_memory_loop" in thread.name:
                continue
            name = with_public_urls(thread.name)[:_MAX_NAME]
            if name in self._others or len(self._others) < _MAX_REMEMBERED:
                self._others[name] = self._others.get(name, 0) + seconds
                is_busy = seconds >= _BUSY_SHARE * elapsed and self.run.options.lines
                if is_busy and (line := line_of_thread(thread.ident or 0, user_code)):
                    self._lines[(name, *line)] += 1
        self._native += sum(used.values())

    def _summary(self, elapsed: float) -> ThreadUse:
        busiest = sorted(self._others, key=self._others.__getitem__, reverse=True)[:_RECORDED_THREADS]
        # Reversed, so that each thread's most frequent line comes last, and wins.
        lines = {name: [place, call] for (name, place, call), _ in reversed(self._lines.most_common())}
        return {
            "seconds": round(elapsed, 2),
            "training": round(self._training, 2),
            "native": round(self._native, 2),
            "others": {name: round(self._others[name], 2) for name in busiest},
            "lines": {name: lines[name] for name in busiest if name in lines},
        }

    def facts(self) -> MachineFacts:
        return self._facts
