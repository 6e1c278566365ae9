"""Sends a plain loop's curves to the user's function, or to TensorBoard files that a thread of their own writes."""

import socket
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib import import_module
from io import BytesIO
from queue import SimpleQueue
from threading import Thread
from typing import Any

from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem

from lightning_steptime.base.guard import Guard
from lightning_steptime.measure.logs.tensorboard import Board
from lightning_steptime.measure.logs.writer import Logger

LogFunction = Callable[[dict[str, float], int], object]

_INTERVAL = 50  # steps between logged points, as in Lightning
_MAX_QUEUED_EVENTS = 10_000  # bounds the memory if the disk hangs or fails; events beyond it are dropped
_END_WAIT_S = 2.0
_UPLOAD_EVERY_S = 300.0  # an object store cannot append, so each upload is a file


class PlainLogs:
    """The loggers of a plain loop. It implements the ``Logs`` protocol of ``measure/loop.py``."""

    def __init__(self, log: LogFunction | None, guard: Guard) -> None:
        self.dirpath: str | None = None
        self._guard = guard
        self._function = _FunctionLogger(log) if log else None
        self._events: _EventFile | None = None

    def loggers(self) -> Sequence[Logger]:
        if self._function:
            return [self._function]
        if self.dirpath and self._events is None:
            self._events = _EventFile(self.dirpath, self._guard)
        return [self._events] if self._events else []

    def interval(self) -> int:
        return _INTERVAL

    def folder(self) -> str | None:
        return self.dirpath

    def x_of_last_epoch(self) -> int | None:
        return None

    def x_of_results(self) -> int:
        return 0

    def show_step_time(self, milliseconds: float) -> None:
        """Do nothing, since a plain loop's progress bar is its own."""

    def close(self) -> None:
        if self._events:
            self._events.close()


class _FunctionLogger:
    """Gives each point to a function of the user's."""

    name = "your log function"

    def __init__(self, log: LogFunction) -> None:
        self._log = log

    def write(self, step: int, metrics: dict[str, float]) -> None:
        self._log(dict(metrics), step)

    def flush(self) -> None:
        """Do nothing, since the function has had the point."""

    def board(self) -> Board | None:
        return None


class _EventFile:
    """Writes TensorBoard events. A ``SummaryWriter`` would wait for the disk, and W&B would take it for the user's."""

    name = "the TensorBoard file"

    def __init__(self, folder: str, guard: Guard) -> None:
        self._folder = folder
        self._guard = guard
        self._board = Board(self._add_summary, self.flush)
        self._queue: SimpleQueue[bytes | None] = SimpleQueue()
        self._thread = Thread(target=guard.run, args=(self.name, self._write_all), name="lightning-steptime events")
        self._thread.daemon = True
        self._thread.start()

    def write(self, step: int, metrics: dict[str, float]) -> None:
        self._board.add_scalars(step, metrics)

    def flush(self) -> None:
        """Do nothing, since the thread writes each event as soon as it can."""

    def board(self) -> Board:
        return self._board

    def close(self) -> None:
        self._queue.put(None)
        self._thread.join(_END_WAIT_S)

    def _add_summary(self, summary: Any, step: int) -> None:
        from tensorboard.compat.proto.event_pb2 import Event  # slow to import

        # For the writing thread: if that imported it while this thread imports TensorBoard too, the two could deadlock.
        import_module("tensorboard.summary.writer.record_writer")

        if self._queue.qsize() < _MAX_QUEUED_EVENTS:
            self._queue.put(Event(wall_time=time.time(), step=step, summary=summary).SerializeToString())

    def _write_all(self) -> None:
        """Write the queued events until ``close`` queues None. After a failed write they are kept for the next try."""
        filesystem, folder = url_to_fs(self._folder)
        folder = _folder_of_a_new_run(filesystem, folder)
        is_local = isinstance(filesystem, LocalFileSystem)
        path = ""
        waiting: list[bytes] = []
        written_at = time.monotonic()
        is_last = False
        while not is_last:
            events = [self._queue.get(), *(self._queue.get() for _ in range(self._queue.qsize()))]
            is_last = None in events
            waiting = [*waiting, *filter(None, events)][-_MAX_QUEUED_EVENTS:]
            if waiting and (is_local or is_last or time.monotonic() > written_at + _UPLOAD_EVERY_S):
                if not (path and is_local):  # one file on a local disk, and a new one for each upload
                    path = f"{folder}/events.out.tfevents.{time.time():.0f}.{socket.gethostname()}.steptime"
                if self._guard.attempt(self.name, _append, filesystem, path, waiting, is_local):
                    waiting = []
                    written_at = time.monotonic()


def _folder_of_a_new_run(filesystem: Any, folder: str) -> str:
    """Return the folder itself for its first run, and a numbered one for each later run, whose curves stay apart."""
    with suppress(OSError):  # the first write will tell the user
        if filesystem.glob(f"{folder}/events.out.tfevents.*"):
            number = 1
            while filesystem.exists(f"{folder}/fit{number}"):
                number += 1
            return f"{folder}/fit{number}"
    return folder


def _append(filesystem: Any, path: str, events: list[bytes], is_local: bool) -> None:
    from tensorboard.summary.writer.record_writer import RecordWriter

    buffer = BytesIO()
    for event in events:
        RecordWriter(buffer).write(event)
    filesystem.makedirs(path.rpartition("/")[0], exist_ok=True)
    with filesystem.open(path, "ab" if is_local else "wb") as file:
        file.write(buffer.getvalue())
