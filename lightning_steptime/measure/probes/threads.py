"""Measures the CPU time of the process's threads, and finds the line that a busy one is running.

A busy Python thread holds the GIL, and so slows every phase of the training without appearing in any. This probe reads
the system's CPU counter of each thread now and then, and saves the totals for ``diagnosis/threads.py`` to judge.
For example, a thread that has polled for half of a 20 s run gives this ``thread_use``::

    {"seconds": 20.0, "training": 9.5, "native": 3.1, "others": {"poller": 10.0},
     "lines": {"poller": ["train.py:12 poll", "<the library function that this line calls>"]}}

"native" is the sum over the threads that Python did not start, such as torch's compute threads.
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
# So a short run gets several readings, and a long run is seldom disturbed.
_PAUSE_SHARE = 0.1
_SHORTEST_PAUSE_S = 0.25
_LONGEST_PAUSE_S = 10.0
_BUSY_SHARE = 0.1  # a thread's stack is read only if the thread has used this share of a core since the last reading
_RECORDED_THREADS = 4  # how many of the busiest other threads are saved
_MAX_NAME_LENGTH = 60
_MAX_THREAD_NAMES = 256  # bounds the memory, since a script may start a newly named thread in every step


class Threads(Probe):
    """Reads each thread's CPU time in the background, from the first epoch on."""

    name = "the measuring of threads"

    def on_setup(self) -> None:
        self._training_thread = threading.get_native_id()
        self._user_code: UserCode | None = (
            None  # tells the user's frames from libraries'; no reading is made while None
        )
        self._first_read_at = 0.0
        self._last_read_at = 0.0
        self._last_cpu_s: dict[int, float] | None = None  # by the system's id of each thread; None before any reading
        # These three are CPU seconds since the first reading.
        self._training_s = 0.0
        self._native_s = 0.0
        self._others_s: dict[str, float] = {}  # by the thread's name
        self._sightings: Counter[tuple[str, str, str]] = Counter()  # how often each (thread, line, call) was seen
        self._facts: MachineFacts = {}

    def on_start(self) -> None:
        # Elsewhere psutil numbers the threads in a way of its own, so its ids cannot be matched with Python's threads.
        if psutil.LINUX or psutil.WINDOWS:
            self._user_code = UserCode(self.loop.user_objects())

    def in_background(self) -> None:
        """Make a reading if one is due. The first reading is only the baseline for the later ones."""
        now = time.monotonic()
        pause_s = min(_LONGEST_PAUSE_S, max(_SHORTEST_PAUSE_S, _PAUSE_SHARE * (now - self._first_read_at)))
        if self._user_code is None or (self._last_cpu_s is not None and now < self._last_read_at + pause_s):
            return
        with ignoring_errors(psutil.Error, OSError):
            cpu_s = {each.id: each.user_time + each.system_time for each in psutil.Process().threads()}
            if self._last_cpu_s is None:
                self._first_read_at = now
            else:
                used_s = {id_: max(0.0, total - self._last_cpu_s.get(id_, 0)) for id_, total in cpu_s.items()}
                self._share_out(used_s, now - self._last_read_at, self._user_code)
                self._facts = {"thread_use": self._summary(now - self._first_read_at)}
            self._last_cpu_s = cpu_s
            self._last_read_at = now

    def _share_out(self, used_s: dict[int, float], elapsed_s: float, user_code: UserCode) -> None:
        """Add each thread's CPU time in the last ``elapsed_s`` to its total, and note where the busy threads stand.

        Each Python thread is popped from ``used_s``, so the entries that remain are the native threads.
        """
        self._training_s += used_s.pop(self._training_thread, 0)
        for thread in threading.enumerate():
            # Python lists a native thread as a _DummyThread, as it does autograd's once that has run a Python hook.
            is_native = type(thread).__name__ == "_DummyThread"
            seconds = 0 if is_native else used_s.pop(thread.native_id or 0, 0)
            # Our own threads and the DataLoader's pin-memory thread are not the user's, and go into no total.
            if not seconds or thread.name.startswith("lightning-steptime") or "_pin_memory_loop" in thread.name:
                continue
            name = with_public_urls(thread.name)[:_MAX_NAME_LENGTH]  # the name is saved, so a URL loses its secrets
            if name in self._others_s or len(self._others_s) < _MAX_THREAD_NAMES:
                self._others_s[name] = self._others_s.get(name, 0) + seconds
                wants_line = seconds >= _BUSY_SHARE * elapsed_s and self.run.options.lines
                # `line_of_thread` gives the user's innermost line and the library function that it calls, or None.
                if wants_line and (line_and_call := line_of_thread(thread.ident or 0, user_code)):
                    self._sightings[(name, *line_and_call)] += 1
        self._native_s += sum(used_s.values())

    def _summary(self, elapsed_s: float) -> ThreadUse:
        busiest = sorted(self._others_s, key=self._others_s.__getitem__, reverse=True)[:_RECORDED_THREADS]
        # Reversed, so that each thread's most frequent line comes last, and overwrites its other lines.
        lines = {name: [line, call] for (name, line, call), _ in reversed(self._sightings.most_common())}
        return {
            "seconds": round(elapsed_s, 2),
            "training": round(self._training_s, 2),
            "native": round(self._native_s, 2),
            "others": {name: round(self._others_s[name], 2) for name in busiest},
            "lines": {name: lines[name] for name in busiest if name in lines},
        }

    def facts(self) -> MachineFacts:
        return self._facts
