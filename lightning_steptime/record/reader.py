"""Finds records, and reads them as far as they go."""

import json
import os
import zlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import fsspec

from lightning_steptime.faults import InputError
from lightning_steptime.record.digest import Columns, Digest
from lightning_steptime.record.files import FOLDER, FORMAT, GZIP, MAGIC, FileName

_BLOCK_BYTES = 1 << 12  # small, because a block with damage in it yields nothing
_MAX_LINE_BYTES = 32 << 20
_MAX_COLUMNS = 20_000
_CELLS_AT_ONCE = 1 << 18
_SEARCH_DEPTH = 5


@dataclass
class RankFile:
    """One rank's record. On a remote file system it is in several parts."""

    filesystem: Any
    paths: list[str] = field(default_factory=list)
    facts: dict[str, Any] = field(default_factory=dict)
    """Filled in by reading, like ``flaw``."""
    flaw: str | None = None

    @property
    def size(self) -> int:
        return sum(self.filesystem.size(path) for path in self.paths)

    def digest(self) -> Digest:
        digest = Digest()
        for columns in self.blocks():
            digest.add(columns)
        digest.facts = self.facts
        return digest

    def blocks(self) -> Iterator[Columns]:
        """The rows, with small chunks joined: array work has a price per call."""
        block: dict[str, list[float | None]] = {}
        length = 0
        for columns in self._chunks():
            count = len(next(iter(columns.values()), ()))
            if length and (length + count) * len(block.keys() | columns.keys()) > _CELLS_AT_ONCE:
                yield block
                block, length = {}, 0
            for name in columns.keys() - block.keys():
                block[name] = [None] * length
            for name, values in block.items():
                values.extend(columns.get(name) or [None] * count)
            length += count
        if length:
            yield block

    def started(self) -> float:
        """When the fit began, by the wall clock; 0 if the file does not say."""
        try:
            next(self._chunks(), None)
            return float(self.facts["started"])
        except (KeyError, OSError, OverflowError, TypeError, ValueError):  # reading it properly will say why
            return 0.0

    def _chunks(self) -> Iterator[Columns]:
        lines = self._lines()
        self._check_header(next(lines, b""))
        for line in lines:
            chunk = _parse(line)
            if not _is_chunk(chunk):
                self.flaw = "is damaged"
                return
            self.facts.update(chunk["facts"])
            yield chunk["rows"]

    def _check_header(self, line: bytes) -> None:
        header = _parse(line)
        if header.get("record") != MAGIC or not isinstance(header.get("format"), int):
            raise InputError(f"{self.paths[0]} is not a lightning-steptime record, or ends before its first line.")
        if header["format"] > FORMAT:
            raise InputError(
                f"{self.paths[0]} has record format {header['format']}, and this version reads up to {FORMAT}. "
                "Upgrade lightning-steptime."
            )

    def _lines(self) -> Iterator[bytes]:
        stream = zlib.decompressobj(GZIP)
        unfinished = bytearray()
        self.flaw = "is damaged"
        for block in self._bytes():
            try:
                text = stream.decompress(block)
            except zlib.error:
                return
            unfinished += text
            if b"\n" in text:
                *lines, unfinished = unfinished.split(b"\n")
                yield from map(bytes, lines)
            if len(unfinished) > _MAX_LINE_BYTES:
                return
            if stream.eof:
                self.flaw = None
                return
        self.flaw = "has no end: the job is still running, was killed, or the file was cut short"

    def _bytes(self) -> Iterator[bytes]:
        for path in self.paths:
            with self.filesystem.open(path, "rb") as file:
                while block := file.read(_BLOCK_BYTES):
                    yield block


@dataclass
class Record:
    """The files of one fit, by rank."""

    location: str
    ranks: dict[int, RankFile]
    fits_found: int = 1


def find_record(location: str | os.PathLike[str]) -> Record:
    """The newest fit under a folder, or the fit that a file belongs to."""
    location = os.fspath(location)
    try:
        filesystem, path = fsspec.core.url_to_fs(location)
    except (ImportError, ValueError) as error:
        raise InputError(f"{location} cannot be opened: {error}") from error
    if not location or not filesystem.exists(path):
        raise InputError(f"{location!r} does not exist.")
    if filesystem.isdir(path):
        fits = _group(filesystem, filesystem.find(path, maxdepth=_SEARCH_DEPTH))
        fits = fits or _group(filesystem, filesystem.find(f"{path}/{FOLDER}", maxdepth=1))  # a link is not followed
        if not fits:
            raise InputError(f"{location} holds no run record (steptime/fit*-rank*.jsonl.gz).")
    elif name := FileName.parse(path):
        siblings = filesystem.ls(path.rpartition("/")[0], detail=False)
        fits = {key: ranks for key, ranks in _group(filesystem, siblings).items() if key[2] == name.fit}
    else:  # renamed, perhaps, on its way to a colleague
        return Record(path, {0: RankFile(filesystem, [path])})
    # Within a folder the fits are numbered; between folders only the wall clock can tell.
    last_in_folder = {key[0]: fits[key] for key in sorted(fits)}
    ranks = max(last_in_folder.values(), key=lambda ranks: ranks[min(ranks)].started())
    return Record(ranks[min(ranks)].paths[0], ranks, len(fits))


def _group(filesystem: Any, paths: list[str]) -> dict[tuple[str, int, str], dict[int, RankFile]]:
    fits: dict[tuple[str, int, str], dict[int, RankFile]] = defaultdict(dict)
    for name, path in sorted((name, path) for path in paths if (name := FileName.parse(path))):
        file = fits[path.rpartition("/")[0], name.number, name.fit].setdefault(name.rank, RankFile(filesystem))
        if name.part == len(file.paths) or not file.paths:  # nothing after a missing part can be decoded
            file.paths.append(path)
    return fits


def _parse(line: bytes) -> dict[str, Any]:
    try:
        parsed = json.loads(line)
    except (ValueError, RecursionError):
        return {}
    return parsed if isinstance(parsed, dict) else {}


def _is_chunk(chunk: dict[str, Any]) -> bool:
    rows = chunk.get("rows")
    return (
        isinstance(chunk.get("facts"), dict)
        and isinstance(rows, dict)
        and len(rows) <= _MAX_COLUMNS
        and all(isinstance(values, list) for values in rows.values())
        and len({len(values) for values in rows.values()}) <= 1
    )
