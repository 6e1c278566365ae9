"""Stores the bytes of one rank's run record: in one local file, or as numbered parts in an object store.

Both classes have one interface. For each write, ``RecordEncoder.store`` calls ``was_lost`` and then ``append``, and it
tries again later if either raises. ``size`` is the number of bytes stored so far.
"""

import os
import time
from pathlib import Path
from typing import Any

from lightning_steptime.record.files import file_name

# A folder that has vanished may be a network share that comes back. After this long it is made anew.
_WAIT_FOR_THE_FOLDER_S = 600


class LocalFile:
    """A local file that is appended to. No handle stays open, so a forked worker inherits nothing to flush."""

    def __init__(self, folder: str, run: str, rank: int) -> None:
        self._path = Path(folder, file_name(run, rank))
        self._written_at = time.monotonic()
        self.size = 0

    def was_lost(self, is_last_write: bool) -> bool:
        """Tell whether the file was deleted or cut short. If so, the next ``append`` starts it again.

        If its whole folder is missing and may yet come back, raise FileNotFoundError instead.
        """
        try:
            is_lost = self.size > 0 and self._path.stat().st_size < self.size
        except FileNotFoundError:
            may_come_back = not is_last_write and time.monotonic() <= self._written_at + _WAIT_FOR_THE_FOLDER_S
            if may_come_back and not self._path.parent.is_dir():
                raise
            is_lost = True
        if is_lost:
            self.size = 0
        return is_lost

    def append(self, data: bytes) -> None:
        if not self.size:
            self._path.parent.mkdir(parents=True, exist_ok=True)
        with self._path.open("ab") as file:
            if file.tell() > self.size:  # drop what is left of a failed write, or of a file that was cut short
                os.ftruncate(file.fileno(), self.size)
            file.write(data)
        self.size += len(data)
        self._written_at = time.monotonic()


class RemoteParts:
    """Numbered objects in a store that cannot append. Each write makes one more."""

    def __init__(self, filesystem: Any, folder: str, run: str, rank: int) -> None:
        self._filesystem = filesystem
        self._folder = folder
        self._run = run
        self._rank = rank
        self._parts = 0
        self.size = 0

    def was_lost(self, is_last_write: bool) -> bool:
        return False

    def append(self, data: bytes) -> None:
        if not self._parts:
            self._filesystem.makedirs(self._folder, exist_ok=True)
        self._filesystem.pipe_file(f"{self._folder}/{file_name(self._run, self._rank, self._parts)}", data)
        self._parts += 1
        self.size += len(data)
