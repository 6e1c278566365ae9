"""A thread that looks at the run when it stands still: it notes where a long wait is, and reports a hang."""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from threading import Event, Thread, get_ident
from typing import cast

from lightning_steptime.base import mailbox
from lightning_steptime.base.guard import say
from lightning_steptime.diagnosis.hangs import describe
from lightning_steptime.formatting import printable, wrap
from lightning_steptime.measure.memory import meter
from lightning_steptime.measure.probe import RunContext
from lightning_steptime.measure.probes.schedstat import BusyShare
from lightning_steptime.measure.recorder import Recorder
from lightning_steptime.measure.tracing.frames import UserCode
from lightning_steptime.measure.tracing.stacks import line_of_thread
from lightning_steptime.measure.tracing.workers import WorkerLines
from lightning_steptime.record.lines import Line
from lightning_steptime.record.schema import DescribedHang as Hang

POLL_S = 0.1
STALL_S = 3.0
"""After so long without a save, this thread writes what the training thread has measured since."""
_JOIN_S = 3.0
_LONG_WAIT_STEPS = 3
_LONG_START_S = 0.3
_MAX_LINES = 40
_MAX_HANGS = 10
_HOST_ONLY = ("data", "loader_start", "setup", "checkpoint")


class Watchdog:
    """A thread that watches for new marks on the timeline. It never stops or interrupts the run."""

    name = "the watch for hangs"

    def __init__(self, run: RunContext, recorder: Recorder, workers: WorkerLines) -> None:
        self._run = run
        self._recorder = recorder
        self._workers = workers
        self._hang_after = None if "hang" in run.options.ignore else run.options.hang_after
        self._poll = min(POLL_S, (run.options.hang_after or 100) / 4)
        self._user_code = UserCode(run.loop.user_objects())
        self._has_ended = Event()
        self._thread = Thread(target=self._watch, name="lightning-steptime", daemon=True)
        self._training_thread = get_ident()
        self._counter = run.counter
        self.mailbox: mailbox.Mailbox | None = None
        self.on_hang: Callable[[str], None] = lambda text: None
        self._marks = -1
        self._still = 0.0
        self._sampled = 0.0
        self._bucket = ""
        self._in_steps = 0.0
        self._saved_marks = -1
        self._was_stalled = False
        self._long_waits: Counter[str] = Counter()
        self._hangs: list[Hang] = []
        self._hang: Hang | None = None
        self._busy = BusyShare()
        self._has_told_of_skip = False

    def start(self) -> None:
        self._thread.start()

    def connect(self, box: mailbox.Mailbox | None, on_hang: Callable[[str], None]) -> None:
        """From now on, compare a hang with the other ranks through ``box``, and pass its text to ``on_hang``."""
        self.mailbox = box
        self.on_hang = on_hang

    def stop(self) -> None:
        self._has_ended.set()
        if self._thread.is_alive():
            self._thread.join(_JOIN_S)
        if self._hang:
            self._end_hang()
        self._tell_of_skip()

    def _watch(self) -> None:
        last = time.monotonic()
        now = self._run.timeline.clock.now
        last_ns = now()
        while not self._has_ended.wait(self._poll):
            # A process that was suspended has not been waiting all that time.
            waited = min(time.monotonic() - last, 5 * self._poll)
            last = time.monotonic()
            measured = (now() - last_ns) / 1e9
            last_ns = now()
            self._run.guard.run(self.name, self._look, waited, measured)
            self._tell_of_skip()
            self._run.guard.run(meter.PART, self._run.memory.refresh)
            self._run.guard.run("the saving of a stalled run", self._save_if_stalled)

    def _save_if_stalled(self) -> None:
        """Save what is new. The record says where the run stands only for as long as it stands there."""
        is_stalled = self._still >= STALL_S or self._hang is not None
        is_overdue = time.monotonic() - self._recorder.saved_at > STALL_S and self._marks != self._saved_marks
        if is_overdue or is_stalled != self._was_stalled:
            self._saved_marks = self._marks
            self._was_stalled = is_stalled
            self._recorder.save_preview(is_stalled)

    def _look(self, waited: float, measured: float) -> None:
        marks = self._marks
        self._marks = self._run.timeline.entries
        if marks != self._marks:
            if self._counter.steps:
                self._in_steps += self._still + waited
            if self._hang:
                self._end_hang()
            self._still = 0.0
            self._sampled = 0.0
            self._bucket = ""
            return
        if not self._still:
            self._busy.restart()
        self._still += waited
        limit = _LONG_WAIT_STEPS * self._in_steps / self._counter.steps if self._counter.steps > 1 else _LONG_START_S
        if self._run.options.lines and measured and self._still >= max(limit, 1.2 * self._sampled):
            self._note_long_wait()
        if self._hang_after and self._still >= self._hang_after:
            self._report_hang()

    def _where(self) -> tuple[str, str] | None:
        """Return the user's line and its call. None at a debugger's prompt, or if the run has just moved on."""
        if not self._bucket:
            self._bucket = self._run.timeline.preview().progress.position.bucket
        line = line_of_thread(self._training_thread, self._user_code)
        if line is None:
            self._still = 0.0
            self._sampled = 0.0
        return line if self._run.timeline.entries == self._marks else None

    def _may_wait_for_gpu(self, call: str) -> bool:
        """Such a wait is for kernels that other lines may have queued, and CUDA spins in it."""
        return self._run.device.is_cuda and (call.startswith("torch") or not call) and self._bucket not in _HOST_ONLY

    def _note_long_wait(self) -> None:
        if not (line := self._where()):
            return
        seconds = self._still - self._sampled
        self._sampled = self._still
        place, call = line
        if self._may_wait_for_gpu(call):
            return
        key = Line(place, call, call.startswith("torch") or not call).key(self._bucket)
        if (place or call) and (key in self._long_waits or len(self._long_waits) < _MAX_LINES):
            self._long_waits[key] += round(seconds * 1e6)
            self._recorder.update_facts({"long_waits": dict(self._long_waits)})

    def _report_hang(self) -> None:
        run = self._run
        if self._hang is None:
            if not (line := self._where()):
                return
            step = self._counter.logging_step()
            # NCCL's collectives return at once, so the host waits at its next synchronization, perhaps a step later.
            if on_device := run.guard.run("the look at a stuck device", run.timeline.device_position):
                position, device_step = on_device
                if position.bucket != self._bucket or device_step is not None:
                    line = ("", "")
                self._bucket = position.bucket
                step = step if device_step is None else device_step
            workers = self._workers.stuck() if self._bucket in ("data", "loader_start", "validation") else {}
            self._hang = {
                "rank": run.loop.rank,
                "step": step,
                "bucket": self._bucket,
                "line": list(line if run.options.lines else ("", "")),
                "workers": {str(number): line[:2] for number, line in workers.items()},
                "spinning_workers": [str(number) for number, line in workers.items() if "spinning" in line[2:]],
                "is_spinning": self._busy.is_spinning()
                and self._bucket != "comm"
                and not self._may_wait_for_gpu(line[1]),
                "collective": run.collectives.last,
                "skipped": {},
                "ranks": [],
                "seconds": self._still,
                "has_ended": False,
            }
            say(printable(f"hang: {describe(self._hang, run.loop.stage)} The run is left as it is."))
            self._save_hang()
            self.on_hang(wrap(f"WARNING hang: {describe(self._hang, run.loop.stage)}"))
            self._tell_ranks([self._bucket, step, self._hang["line"][0], run.collectives.last])
            self._ranks_due = self._still + min(5.0, self._still)
        elif self.mailbox and run.loop.rank == 0 and not self._hang["ranks"] and self._still >= self._ranks_due:
            run.guard.run(mailbox.PART, self._compare_ranks, self.mailbox, self._hang)
        elif self.mailbox and run.loop.rank and self._still >= self._ranks_due:
            self._ranks_due = math.inf
            run.guard.run(mailbox.PART, self._ask_rank_zero, self.mailbox, self._hang)
        elif self._still >= 2 * self._hang["seconds"]:
            self._save_hang()

    def _tell_ranks(self, place: list[object] | None) -> None:
        if self.mailbox:  # last, since the store may be busy with the training thread's own wait
            self._run.guard.run(mailbox.PART, self.mailbox.post, f"hang/{self._run.loop.rank}", place)

    def _tell_of_skip(self) -> None:
        """It is told at once, since the hang may come much later, when this rank has finished."""
        step = self._run.collectives.first_skipped
        if self.mailbox and step is not None and not self._has_told_of_skip:
            self._has_told_of_skip = True
            self._run.guard.run(mailbox.PART, self.mailbox.post, f"skipped/{self._run.loop.rank}", step)

    def _ask_rank_zero(self, box: mailbox.Mailbox, hang: Hang) -> None:
        """If rank 0 is the one that skipped an exchange, it may have finished, and will compare nothing."""
        if (step := box.read("skipped/0")) is not None and self._run.collectives.first_skipped is None:
            hang["skipped"] = {"0": step}
            self._save_hang()

    def _compare_ranks(self, box: mailbox.Mailbox, hang: Hang) -> None:
        groups = defaultdict(list)
        for rank in range(box.world_size):
            groups[tuple(box.read(f"hang/{rank}") or ("", 0, "", ""))].append(rank)
        ordered = sorted(groups.items(), key=lambda group: len(group[1]))[:4]
        hang["ranks"] = [
            dict(zip(("ranks", "bucket", "step", "line", "collective"), (ranks, *at), strict=True))
            for at, ranks in ordered
        ]
        skipped = {
            str(rank): step for rank in range(box.world_size) if (step := box.read(f"skipped/{rank}")) is not None
        }
        hang["skipped"] = (
            dict(list(skipped.items())[:4]) if len(skipped) < box.world_size or len(set(skipped.values())) > 1 else {}
        )
        say(printable(f"hang: {describe(hang, self._run.loop.stage, only_ranks=True)}"))
        self._save_hang()

    def _save_hang(self) -> None:
        hang = cast(Hang, self._hang)
        hang["seconds"] = self._still
        self._recorder.update_facts({"hangs": [*self._hangs, hang.copy()]})
        self._was_stalled = True
        self._recorder.save_preview(is_stalled=True, is_urgent=True)

    def _end_hang(self) -> None:
        hang = cast(Hang, self._hang)
        self._hang = None
        hang.update({"seconds": self._still, "has_ended": True})
        self._hangs = [*self._hangs, hang][-_MAX_HANGS:]
        self._recorder.update_facts({"hangs": self._hangs})
        if not self._has_ended.is_set():
            self._tell_ranks(None)
