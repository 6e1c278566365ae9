"""Encodes one rank's record, the file of a run's measurements, so that it stays readable if the job is killed.

The file is one gzip stream of JSON lines. Each line after the header is a chunk, with new rows (the times of steps) and
changed facts (values for the whole run). Each write holds all waiting chunks and ends with a gzip flush, so a reader
can decode everything up to the last complete write. writer_thread.py decides when to write.
"""

import json
import secrets
import zlib
from collections import deque
from typing import Any

import fsspec
import numpy as np
from fsspec.implementations.local import LocalFileSystem

from lightning_steptime.record.buckets import LR, LR_EXPECTED
from lightning_steptime.record.files import GZIP, FileName
from lightning_steptime.record.schema import HEADER, Columns, Facts
from lightning_steptime.record.storage import LocalFile, RemoteParts
from lightning_steptime.record.table import Floats

MAX_BACKLOG_BYTES = 16 << 20
"""This much is kept while the storage fails. Beyond that the oldest chunks are dropped."""


def name_next_run(folder: str, stage: str = "fit") -> str:
    """Return a name whose number follows the folder's earlier runs. Its random part keeps simultaneous jobs apart."""
    filesystem, path = fsspec.core.url_to_fs(folder)
    names = map(FileName.parse, filesystem.ls(path, detail=False) if filesystem.isdir(path) else [])
    return f"{stage}{max((name.number + 1 for name in names if name), default=0)}-{secrets.token_hex(4)}"


def open_storage(folder: str, run: str, rank: int) -> LocalFile | RemoteParts:
    filesystem, path = fsspec.core.url_to_fs(folder)
    if isinstance(filesystem, LocalFileSystem):
        return LocalFile(path, run, rank)
    return RemoteParts(filesystem, path, run, rank)


class RecordEncoder:
    """Turns facts and rows into chunks, and writes them to a storage.

    The writer thread calls ``add`` for each chunk, and ``store`` when a write is due. Chunks stay in a backlog until
    a ``store`` succeeds, so a failed write can be repeated.
    """

    def __init__(self) -> None:
        self._compressor = zlib.compressobj(zlib.Z_BEST_SPEED, wbits=GZIP)
        self._facts: dict[str, Any] = {}  # the latest value of every fact
        self._texts_of_facts: dict[str, bytes] = {}  # the same as JSON, to see which facts have changed
        self._backlog: deque[bytes] = deque()
        self._backlog_bytes = 0
        self._has_lost_chunks = False

    @property
    def has_backlog(self) -> bool:
        return bool(self._backlog)

    def add(self, facts: Facts, columns: Columns, unsaved: Columns | None = None) -> None:
        """Add a chunk to the backlog, with the rows in ``columns`` and those facts that have changed.

        ``unsaved`` is a preview of rows that are not final yet, written in case the job is killed before they are.
        A later chunk will hold those rows again, so a reader ignores a preview unless its chunk is the file's last.
        """
        texts = {name: _line(value) for name, value in facts.items()}
        changed = {name: value for name, value in facts.items() if texts[name] != self._texts_of_facts.get(name)}
        self._facts.update(changed)
        self._texts_of_facts.update(texts)
        chunk = {"facts": changed, "rows": _as_lists(columns)}
        if unsaved:
            chunk["unsaved"] = _as_lists(unsaved)
        self._backlog.append(_line(chunk))
        self._backlog_bytes += len(self._backlog[-1])
        while self._backlog_bytes > MAX_BACKLOG_BYTES and len(self._backlog) > 1:
            self._backlog_bytes -= len(self._backlog.popleft())
            self._has_lost_chunks = True

    def store(self, storage: LocalFile | RemoteParts, is_last: bool) -> None:
        """Write all waiting chunks at once, and raise if the storage fails. ``is_last`` ends the stream."""
        if storage.was_lost(is_last):  # the file was deleted or cut short, so a new stream begins
            self._compressor = zlib.compressobj(zlib.Z_BEST_SPEED, wbits=GZIP)
            self._has_lost_chunks = True
        lines = [] if storage.size else [_line(HEADER)]
        if self._has_lost_chunks:  # a fact is written only when it changes, so a lost chunk may have had its only copy
            lines.append(_line({"facts": self._facts | {"has_gap": True}, "rows": {}}))
        lines += self._backlog
        compressor = self._compressor.copy()  # if the write fails, the next try starts from the unchanged original
        data = compressor.compress(b"".join(lines))
        storage.append(data + compressor.flush(zlib.Z_FINISH if is_last else zlib.Z_SYNC_FLUSH))
        self._compressor = compressor
        self._has_lost_chunks = False
        self._backlog.clear()
        self._backlog_bytes = 0


def _line(data: object) -> bytes:
    return json.dumps(data, separators=(",", ":")).encode() + b"\n"


def _as_lists(columns: Columns) -> dict[str, list[float | None]]:
    """Return the columns as JSON has them: durations and counts are whole numbers, and an absent value is None."""
    lists = {}
    for name, column in columns.items():
        values = np.asarray(column, dtype=float)
        is_absent = ~np.isfinite(values)
        values = np.where(is_absent, 0, values)
        cells: Any = _six_digits(values) if name.startswith((LR, LR_EXPECTED)) else values.astype(np.int64)
        if is_absent.any():
            cells = cells.astype(object)
            cells[is_absent] = None
        lists[name] = cells.tolist()
    return lists


def _six_digits(lrs: Floats) -> Any:
    """Round LRs to six significant digits, which draw the same curve as seventeen in a third of the bytes."""
    decimals = 5 - np.floor(np.log10(np.abs(lrs) + 1e-290))  # the tiny term keeps the logarithm of 0 finite
    scale = 10.0 ** np.maximum(decimals, 0)
    return np.rint(lrs * scale) / scale
