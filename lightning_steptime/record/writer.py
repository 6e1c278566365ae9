"""Writes one rank's record: a gzip stream of JSON lines, flushed after each so that a kill loses only the last."""

import json
import math
import secrets
import zlib
from concurrent.futures import Future
from pathlib import Path
from threading import Thread
from typing import Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

from lightning_steptime.record.buckets import LR, LR_EXPECTED
from lightning_steptime.record.digest import Columns
from lightning_steptime.record.files import FORMAT, GZIP, MAGIC, FileName, file_name

_UPLOAD_PATIENCE_S = 30
_MAX_BACKLOG_BYTES = 64 << 20


def name_next_fit(folder: str) -> str:
    """A name that sorts after the folder's earlier fits. The random part keeps simultaneous jobs apart."""
    filesystem, path = fsspec.core.url_to_fs(folder)
    names = map(FileName.parse, filesystem.ls(path, detail=False) if filesystem.isdir(path) else [])
    return f"fit{max((name.number + 1 for name in names if name), default=0)}-{secrets.token_hex(4)}"


class RecordWriter:
    def __init__(self, folder: str, fit: str, rank: int) -> None:
        self.bytes_written = 0
        self._filesystem, self._folder = fsspec.core.url_to_fs(folder)
        self._fit, self._rank = fit, rank
        self._compressor = zlib.compressobj(4, wbits=GZIP)
        self._backlog = self._compress({"record": MAGIC, "format": FORMAT})
        self._parts = 0
        self._upload: Future[None] | None = None
        self._filesystem.makedirs(self._folder, exist_ok=True)

    def write(self, facts: dict[str, Any], columns: Columns, last: bool = False) -> None:
        self._backlog += self._compress({"facts": facts, "rows": _rounded(columns)})
        self._backlog += self._compressor.flush(zlib.Z_FINISH if last else zlib.Z_SYNC_FLUSH)
        if isinstance(self._filesystem, LocalFileSystem):
            # No handle is kept open, so a forked loader worker inherits nothing to flush.
            with Path(self._folder, file_name(self._fit, self._rank)).open("ab") as file:
                file.write(self._take_backlog())
        else:
            self._write_part(last)

    def _write_part(self, last: bool) -> None:
        """Object stores cannot append, and may be slow: each chunk is an object, sent beside the training."""
        if self._upload:
            if not (last or self._upload.done() or len(self._backlog) > _MAX_BACKLOG_BYTES):
                return
            self._upload.result(_UPLOAD_PATIENCE_S if last else 0)
        path = f"{self._folder}/{file_name(self._fit, self._rank, self._parts)}"
        self._parts += 1
        self._upload = Future()
        # A daemon, unlike an executor's thread, cannot keep the process from ending.
        Thread(target=self._send, args=(path, self._take_backlog(), self._upload), daemon=True).start()
        if last:
            self._upload.result(_UPLOAD_PATIENCE_S)

    def _send(self, path: str, data: bytes, outcome: "Future[None]") -> None:
        try:
            self._filesystem.pipe_file(path, data)
            outcome.set_result(None)
        except Exception as error:  # noqa: BLE001  (raised again in the training thread, under its guard)
            outcome.set_exception(error)

    def _take_backlog(self) -> bytes:
        data, self._backlog = self._backlog, b""
        self.bytes_written += len(data)
        return data

    def _compress(self, line: dict[str, Any]) -> bytes:
        return self._compressor.compress(json.dumps(line, separators=(",", ":")).encode() + b"\n")


def _rounded(columns: Columns) -> Columns:
    """Six digits of an LR draw the same curve as seventeen, in a third of the bytes."""
    rounded = dict(columns)
    for name, values in columns.items():
        if name.startswith((LR, LR_EXPECTED)):
            short = {lr: float(f"{lr:.6g}") for lr in set(values) if lr is not None and math.isfinite(lr)}
            rounded[name] = list(map(short.get, values))  # type: ignore[arg-type]
    return rounded
