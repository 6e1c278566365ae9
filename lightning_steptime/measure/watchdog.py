"""A background thread that shows where a run is stuck, which the stuck training thread cannot report itself.

The training thread adds a timestamped "mark" to the run's timeline whenever it enters or leaves a phase of the step.
This thread polls the timeline ten times a second. While no new mark appears, the run is in a "wait". The thread:

- charges a long wait to the source line that the training thread is in. With steps of 0.2 s, a wait is long after
  0.6 s. The line is then read from that thread's stack, and again each time the wait has grown by a fifth;
- reports a wait of ``hang_after`` seconds (the user's option) as a hang, through ``HangReports``;
- saves the measurements while the training thread does not, since a stuck job is likely to be killed;
- takes the readings that are too slow for the training thread, such as those of memory.

``guard.run(name, function)`` calls the function. If that raises, the guard warns, and skips that name from then on.
"""

import time
from collections import Counter
from collections.abc import Callable
from threading import Event, Thread, get_ident

from lightning_steptime.measure.hang_reports import HangReports
from lightning_steptime.measure.probe import RunContext
from lightning_steptime.measure.probes.schedstat import BusyShare
from lightning_steptime.measure.recorder import Recorder
from lightning_steptime.measure.tracing.frames import UserCode
from lightning_steptime.measure.tracing.stacks import line_of_thread
from lightning_steptime.measure.tracing.workers import WorkerLines
from lightning_steptime.record.buckets import OWN_LOGGING
from lightning_steptime.record.lines import Line
from lightning_steptime.record.schema import DescribedHang as Hang

POLL_S = 0.1
STALL_S = 3.0
"""After this many seconds without a save, this thread writes what the training thread has measured since."""
_JOIN_S = 3.0
_MOST_POLLS_IN_A_WAIT = 5  # one sleep counts as this many polls at most: a longer one means the process was suspended
# A wait is long once it has lasted this many usual steps or, before there are steps, this many seconds.
_LONG_WAIT_STEPS = 3
_LONG_START_S = 0.3
_LOOK_AGAIN_AFTER = 1.2  # reading a stack is costly, so it is read again only when the wait has grown by this factor
_POLLS_BEFORE_A_HANG = 4  # at least, also with a very short `hang_after`
_MAX_LINES = 40  # the most different lines whose long waits are recorded
# A bucket is the phase that time is charged to.
_HOST_ONLY = ("data", "loader_start", "setup", "checkpoint")  # buckets that do not wait for the GPU
_WITH_WORKERS = ("data", "loader_start", "validation")  # buckets that may wait for loader workers


class Watchdog:
    """A thread that watches for new marks on the timeline. It never stops or interrupts the run."""

    name = "the watch for hangs"

    def __init__(
        self, run: RunContext, recorder: Recorder, workers: WorkerLines, in_background: Callable[[], None]
    ) -> None:
        """``in_background`` is called at each poll, for readings that are too slow for the training thread."""
        self.hangs = HangReports(run, recorder)
        self._run = run
        self._recorder = recorder
        self._workers = workers
        self._in_background = in_background
        self._hang_after = None if "hang" in run.options.ignore else run.options.hang_after
        self._poll_s = min(POLL_S, self._hang_after / _POLLS_BEFORE_A_HANG) if self._hang_after else POLL_S
        self._user_code = UserCode(run.loop.user_objects())
        self._has_ended = Event()
        self._thread = Thread(target=self._watch, name="lightning-steptime", daemon=True)
        self._training_thread = get_ident()
        self._marks = -1  # the size of the timeline at the last poll
        self._saved_marks = -1  # its size when this thread last saved
        self._wait_s = 0.0  # the length of the current wait, which is the time since the last mark
        self._charged_s = 0.0  # how much of this wait has been charged to a line
        self._training_s = 0.0  # the time since the first step ended, for the usual length of a step
        self._bucket = ""  # the bucket of the current wait, or "" until it is looked up
        self._is_in_our_work = False  # whether the wait is in this package's own logging; set with `_bucket`
        self._was_stalled = False  # what this thread's last save said
        self._long_waits: Counter[str] = Counter()  # microseconds over the run, by bucket and line
        self._busy = BusyShare()  # tells whether the training thread has kept a core busy during the wait

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._has_ended.set()
        if self._thread.is_alive():
            self._thread.join(_JOIN_S)
        self.hangs.end(self._wait_s, run_goes_on=False)
        self.hangs.tell_of_skipped_exchange()  # for a skip since the last poll; see `_watch`

    def _watch(self) -> None:
        guard = self._run.guard
        run_clock_ns = self._run.timeline.clock.now
        last_poll_s = time.monotonic()
        last_poll_ns = run_clock_ns()
        while not self._has_ended.wait(self._poll_s):
            since_poll_s = min(time.monotonic() - last_poll_s, _MOST_POLLS_IN_A_WAIT * self._poll_s)
            last_poll_s = time.monotonic()
            has_time_passed = run_clock_ns() > last_poll_ns
            last_poll_ns = run_clock_ns()
            guard.run(self.name, self._check_progress, since_poll_s, has_time_passed)
            # A rank that skips DDP's exchange of gradients makes the other ranks hang, and may never hang itself.
            # So it tells them of a skip without waiting for a hang.
            self.hangs.tell_of_skipped_exchange()
            self._in_background()
            guard.run("the saving of a stalled run", self._save_if_stalled)

    def _save_if_stalled(self) -> None:
        """Save the new measurements if a save is overdue, or if the run has just stalled or resumed.

        The save is a "preview", which readers use only if nothing follows it. For a stalled run it names the bucket.
        """
        is_stalled = self._wait_s >= STALL_S or self.hangs.current is not None
        is_overdue = time.monotonic() - self._recorder.saved_at > STALL_S and self._marks != self._saved_marks
        if is_overdue or is_stalled != self._was_stalled:
            self._saved_marks = self._marks
            self._was_stalled = is_stalled
            self._recorder.save_preview(is_stalled)

    def _check_progress(self, since_poll_s: float, has_time_passed: bool) -> None:
        """Check for new marks. If there are none, note a long wait or report a hang once either is due.

        ``has_time_passed`` is whether the run's own clock has moved, which a test's fake clock may not have.
        """
        run = self._run
        steps = run.counter.steps
        marks_before = self._marks
        self._marks = run.timeline.entries
        if self._marks != marks_before:
            if steps:
                self._training_s += self._wait_s + since_poll_s
            self.hangs.end(self._wait_s, run_goes_on=True)
            self._forget_wait()
            return
        if not self._wait_s:  # a wait begins
            self._busy.restart()
        self._wait_s += since_poll_s
        long_s = _LONG_WAIT_STEPS * self._training_s / steps if steps > 1 else _LONG_START_S
        next_look_s = max(long_s, _LOOK_AGAIN_AFTER * self._charged_s)
        # The option `lines` says whether the user wants source lines to be recorded.
        if run.options.lines and has_time_passed and self._wait_s >= next_look_s:
            self._note_long_wait()
        if hang := self.hangs.current:
            self.hangs.go_on(hang, self._wait_s)
        elif self._is_hanging() and (line := self._where()):
            self.hangs.begin(self._describe_hang(line))

    def _is_hanging(self) -> bool:
        """Tell whether the wait is a hang. Outside its training a plain loop may do anything, for any time."""
        return self._hang_after is not None and self._wait_s >= self._hang_after and self._run.loop.expects_progress()

    def _forget_wait(self) -> None:
        self._wait_s = 0.0
        self._charged_s = 0.0
        self._bucket = ""

    def _where(self) -> tuple[str, str] | None:
        """Find where the training thread waits: set ``_bucket`` and ``_is_in_our_work``, and return its line.

        The line is a pair of the user's source line, as in "train.py:40 main", and the library function that it calls.
        Either may be "". Return None if there is no wait to report after all.
        """
        if not self._bucket:  # the bucket changes only with a mark, so one lookup serves the whole wait
            position = self._run.timeline.preview().progress.position  # the position after the latest mark
            self._bucket = position.bucket
            self._is_in_our_work = OWN_LOGGING in position.details
        line = line_of_thread(self._training_thread, self._user_code)
        if line is None:  # the thread stands at a debugger's prompt, which is no hang, so the wait starts again from 0
            self._forget_wait()
        # If a mark has come since the poll, the run has moved on, and the line may not be the one that waited.
        return line if self._run.timeline.entries == self._marks else None

    def _may_wait_for_gpu(self, call: str) -> bool:
        """Tell whether the wait may be for GPU kernels: it is in a call into torch, or in one that is not known."""
        return self._run.device.is_cuda and (call.startswith("torch") or not call) and self._bucket not in _HOST_ONLY

    def _note_long_wait(self) -> None:
        """Charge the wait since the last look to the line that the training thread is in."""
        if not (line := self._where()):
            return
        seconds = self._wait_s - self._charged_s
        self._charged_s = self._wait_s
        source_line, call = line
        # In two cases the line is not to blame. In a plain loop our own work runs inside a call of the user's.
        # And a line that waits for the GPU waits for kernels that other lines may have queued.
        if self._is_in_our_work or self._may_wait_for_gpu(call):
            return
        key = Line(source_line, call, is_tensor_work=call.startswith("torch") or not call).key(self._bucket)
        if (source_line or call) and (key in self._long_waits or len(self._long_waits) < _MAX_LINES):
            self._long_waits[key] += round(seconds * 1e6)
            self._recorder.update_facts({"long_waits": dict(self._long_waits)})

    def _describe_hang(self, line: tuple[str, str]) -> Hang:
        """Return the record of a hang that begins now, with the training thread at this line.

        The host's place can mislead. A collective on a GPU returns at once, so if the GPU is stuck in one, the host
        goes on until its next synchronization, perhaps a step later. So if the GPU is behind, its place is reported.
        """
        run = self._run
        source_line, call = line
        step = run.counter.logging_step()
        if unfinished_on_device := run.guard.run("the look at a stuck device", run.timeline.device_position):
            position, earlier_step = unfinished_on_device  # the step is None if the host is in the same one
            if position.bucket != self._bucket or earlier_step is not None:
                source_line = call = ""  # the host's line is not where the device is stuck
            self._bucket = position.bucket
            step = step if earlier_step is None else earlier_step
        # Each stuck loader worker's number maps to its state, which is [source line, call, "spinning" or "waiting"].
        workers = self._workers.stuck() if self._bucket in _WITH_WORKERS else {}
        # A thread that keeps a core busy ("spins") points to an endless loop. But a wait for other ranks, in the bucket
        # `comm`, or for a GPU may spin too.
        spins_by_design = self._bucket == "comm" or self._may_wait_for_gpu(call)
        return {
            "rank": run.loop.rank,
            "step": step,
            "bucket": self._bucket,
            "line": [source_line, call] if run.options.lines else ["", ""],
            "workers": {str(number): state[:2] for number, state in workers.items()},
            "spinning_workers": [str(number) for number, state in workers.items() if "spinning" in state[2:]],
            "is_spinning": self._busy.is_spinning() and not spins_by_design,
            "collective": run.collectives.last,
            # `HangReports` fills these two in, once it has compared the ranks.
            "skipped": {},
            "ranks": [],
            "seconds": self._wait_s,
            "has_ended": False,
        }
