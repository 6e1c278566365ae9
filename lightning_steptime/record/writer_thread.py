"""Writes the run's record (its stored measurements) in a thread, so that training never waits for the storage.

A chunk is what one save adds: rows (the times of steps) and facts (values for the whole run). The ``Guard`` turns an
exception in this thread into a warning, so that training goes on.
"""

import time
from collections.abc import Callable
from functools import partial
from queue import Empty, SimpleQueue
from threading import Lock, Thread
from typing import NamedTuple

from lightning_steptime.base.guard import Guard
from lightning_steptime.record.schema import Facts
from lightning_steptime.record.storage import LocalFile, RemoteParts
from lightning_steptime.record.table import Table
from lightning_steptime.record.writer import RecordEncoder, open_storage

RECORD = "the run record"
"""The guard uses this name in its warning when writing the record fails."""

END_WAIT_S = 8.0
"""How long a run's end waits for the storage: enough for a few slow writes, and less than a job's grace period."""
MAX_QUEUED_BYTES = 32 << 20
"""This much may wait behind a write that does not return. Later chunks are dropped."""
_BYTES_OF_FACTS = 32 << 10  # a generous estimate, since measuring them would mean encoding them
_RETRY_S = 2.5  # while chunks are not stored yet, the thread wakes this often to try again

# Each upload to a remote folder makes a new object. Their spacing doubles up to five minutes, which makes 288 a day.
_FIRST_UPLOAD_GAP_S = 2.0
_LONGEST_UPLOAD_GAP_S = 300.0
# An urgent chunk goes at once while the count of all uploads is below 20 plus one for each 150 s: about 600 a day.
_FREE_UPLOADS = 20
_SECONDS_PER_UPLOAD = 150.0


class Chunk(NamedTuple):
    """What one save adds to the record. Nothing may change it once it is queued."""

    facts: Facts
    rows: Table
    unsaved: Table
    """A preview of rows that a later chunk will hold again. A reader uses it only if the file ends with this chunk."""
    is_urgent: bool = False
    """Whether to upload it ahead of schedule, since the process may be about to die."""
    is_last: bool = False

    @property
    def size(self) -> int:
        return _BYTES_OF_FACTS + self.rows.values.nbytes + self.unsaved.values.nbytes


class WriterThread:
    """A thread that takes chunks from a bounded queue and stores them.

    It starts when constructed. The ``Recorder`` queues chunks through ``calls_to_put``, ends with one that has
    ``is_last``, and then calls ``wait``.
    The queue is a ``SimpleQueue``, whose ``put`` never blocks and is safe in a signal handler.
    """

    def __init__(self, folder: str, name_run: Callable[[], str], rank: int, guard: Guard, now: Callable[[], int]):
        """``name_run`` is called in the thread, since it may have to list the folder or wait for another rank.

        ``now`` gives the time in nanoseconds.
        """
        self._folder = folder
        self._name_run = name_run
        self._rank = rank
        self._guard = guard
        self._queue: SimpleQueue[Chunk] = SimpleQueue()
        self._queued_bytes: list[int] = []  # of each chunk in the queue
        self._has_dropped = False
        self._encoder = RecordEncoder()
        self._storage: LocalFile | RemoteParts | None = None
        self._uploads = _UploadPace(now)
        self._deadline: float | None = None
        # Held until the thread ends. It is not an Event, whose Python code could lose a signal handler's exception.
        self._running = Lock()
        self._running.acquire()
        Thread(target=self._run, name="lightning-steptime record", daemon=True).start()

    @property
    def bytes_written(self) -> int:
        return self._storage.size if self._storage else 0

    def calls_to_put(self, chunk: Chunk) -> list[Callable[[], object]]:
        """Return the built-in calls that queue a chunk. There are none if the queue is full.

        The caller makes them with no Python code in between, so that a signal handler never sees only some done.
        """
        if sum(self._queued_bytes) > MAX_QUEUED_BYTES and not chunk.is_last:
            self._has_dropped = True
            return []
        if self._has_dropped:
            chunk = chunk._replace(facts={**chunk.facts, "has_gap": True})
        return [partial(self._queued_bytes.append, chunk.size), partial(self._queue.put, chunk)]

    def wait(self, seconds: float) -> bool:
        """Wait up to ``seconds`` for the thread to end, and tell whether it has, even if its last write failed.

        No call waits beyond ``END_WAIT_S`` after the first call. A signal handler's exception ends the wait.
        """
        if self._deadline is None:
            self._deadline = time.monotonic() + END_WAIT_S
        if self._running.locked():
            timeout = max(0.0, min(seconds, self._deadline - time.monotonic()))
            if not self._running.acquire(timeout=timeout):
                return False
            self._running.release()
        return True

    def _run(self) -> None:
        try:
            self._guard.run(RECORD, self._write_until_last)
        finally:
            self._running.release()

    def _write_until_last(self) -> None:
        is_last = False
        while not is_last:
            for chunk in self._take_all():
                self._encoder.add(chunk.facts, chunk.rows.columns(), chunk.unsaved.columns())
                self._uploads.is_urgent |= chunk.is_urgent
                if is_last := chunk.is_last:
                    break
            is_stored = self._guard.attempt(RECORD, self._store, is_last)
            if is_last and not is_stored:  # one more try, as there is no later write to make up for it
                self._guard.attempt(RECORD, self._store, is_last)

    def _take_all(self) -> list[Chunk]:
        """Wait for a chunk, and return all queued chunks. If earlier ones are not stored yet, time out with []."""
        try:
            chunks = [self._queue.get(timeout=_RETRY_S if self._encoder.has_backlog else None)]
        except Empty:
            return []
        chunks += [self._queue.get() for _ in range(self._queue.qsize())]
        del self._queued_bytes[: len(chunks)]
        return chunks

    def _store(self, is_last: bool) -> None:
        if self._storage is None:
            self._storage = open_storage(self._folder, self._name_run(), self._rank)
        if is_last or isinstance(self._storage, LocalFile) or self._uploads.is_due():
            self._encoder.store(self._storage, is_last)
            self._uploads.count()


class _UploadPace:
    """Decides when to upload to a remote folder. The writer asks ``is_due``, and calls ``count`` after each write."""

    def __init__(self, now: Callable[[], int]) -> None:
        self.is_urgent = False  # the writer sets this while an urgent chunk waits
        self._now = now
        self._began = now()
        self._count = 0
        self._next_at = 0.0  # in seconds since the writer began, as ``_age`` is

    def _age(self) -> float:
        return (self._now() - self._began) / 1e9

    def is_due(self) -> bool:
        may_hurry = self._count < _FREE_UPLOADS + self._age() / _SECONDS_PER_UPLOAD
        return self._age() >= self._next_at or (self.is_urgent and may_hurry)

    def count(self) -> None:
        age = self._age()
        self.is_urgent = False
        self._count += 1
        self._next_at = age + min(max(age, _FIRST_UPLOAD_GAP_S), _LONGEST_UPLOAD_GAP_S)
