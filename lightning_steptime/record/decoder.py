"""Decodes one rank's record file a piece at a time, with limits that keep a bad file from using up time or memory.

The file is gzipped JSON lines. After the header, each line is a chunk with rows (the times of steps, and of the
stretches between them) and facts (values for the whole run).
"""

import json
import zlib
from collections.abc import Iterator
from typing import Any, NoReturn

from lightning_steptime.errors import InputError
from lightning_steptime.record.files import GZIP
from lightning_steptime.record.schema import FORMAT, MAGIC, Checkpoint, Columns, Facts, known_columns, known_facts

NO_END = "has no end: the job is still running, was killed, or the file was cut short"
DAMAGED = "is damaged"

# A run's own chunks hold a few hundred rows. docs/record.md states these limits.
_MAX_LINE_BYTES = 32 << 20
_MAX_ROWS = 2_000_000
_MAX_COLUMNS = 20_000
_MAX_OBJECTS = 4_000_000  # lists, dicts and strings in one line
_FREE_BYTES = 64 << 20  # a file may unpack to this much, plus _MAX_EXPANSION times its own size
_MAX_EXPANSION = 250
_ROWS_AT_ONCE = 1 << 15


class Decoder:
    """An incremental decoder of one file, which can continue when the file has grown.

    Pass the file's bytes to ``feed`` in order, while ``flaw`` is ``NO_END``, and then call ``require_header``.
    Iterating over ``feed`` updates the public attributes. A foreign file, or one past a limit, raises InputError.
    """

    def __init__(self, path: str) -> None:
        self.facts: Facts = {}
        self.saved: list[Checkpoint] = []  # every checkpoint that the run has saved
        self.unsaved: Columns = {}
        """The latest chunk's preview of rows that were not final yet. Use it only if no further chunk follows."""
        self.flaw: str | None = NO_END
        """What is wrong with the file, or None if it has ended properly. Only ``NO_END`` means that more may come."""
        self.size = 0  # the compressed bytes fed so far
        self._path = path
        self._stream = zlib.decompressobj(GZIP)
        self._unfinished = bytearray()
        self._has_header = False
        self._unpacked_size = 0
        self._rows = 0

    def feed(self, data: bytes) -> Iterator[Columns]:
        """Yield the rows that these bytes complete."""
        self.size += len(data)
        try:
            text = self._stream.decompress(data)
        except zlib.error:
            self.flaw = DAMAGED
            return
        self._unpacked_size += len(text)
        self._unfinished += text
        if b"\n" in text:
            *lines, self._unfinished = self._unfinished.split(b"\n")
            for line in lines:
                if (rows := self._take(line)) is None:
                    self.flaw = DAMAGED
                    return
                yield from sliced(rows)
        if len(self._unfinished) > _MAX_LINE_BYTES:
            self._refuse("a line of over 32 MB")
        if self._unpacked_size > _FREE_BYTES + _MAX_EXPANSION * self.size:
            self._refuse(f"data that unpacks to over {_MAX_EXPANSION} times its size")
        if self._stream.eof:
            self.flaw = None

    def require_header(self) -> None:
        if not self._has_header:
            raise InputError(f"{self._path} is not a lightning-steptime record, or ends before its first line.")

    def _take(self, line: bytearray) -> Columns | None:
        """Keep a line's facts and return its rows, or return None if the line is not a valid chunk."""
        # Each list, dict or string begins with a bracket or a quote, so counting those limits what parsing allocates.
        if len(line) > _MAX_OBJECTS and sum(map(line.count, b'[{"')) > _MAX_OBJECTS:
            self._refuse("a line of millions of lists or names")
        chunk = _parse(line)
        if not self._has_header:
            self._check_header(chunk)
            return {}
        rows = self._table(chunk.get("rows"))
        if rows is None or not isinstance(chunk.get("facts"), dict):
            return None
        self.facts.update(known_facts(chunk["facts"]))
        if "saved" in chunk["facts"]:  # the fact itself holds only the latest
            self.saved.append(self.facts["saved"])
        self.unsaved = self._table(chunk.get("unsaved")) or {}
        self._rows += row_count(rows)
        if self._rows > _MAX_ROWS + self.size:
            self._refuse("more rows than bytes")
        return rows

    def _check_header(self, header: dict[str, Any]) -> None:
        self._has_header = header.get("record") == MAGIC and isinstance(header.get("format"), int)
        self.require_header()
        if header["format"] > FORMAT:
            raise InputError(
                f"{self._path} has record format {header['format']}, and this version reads up to {FORMAT}. "
                "Upgrade lightning-steptime."
            )

    def _table(self, rows: object) -> Columns | None:
        """Return the columns that this version knows, or None unless they are lists of one length."""
        if not isinstance(rows, dict) or len(rows) > _MAX_COLUMNS:
            return None
        known = known_columns(rows)
        if not all(isinstance(values, list) for values in known.values()) or len(set(map(len, known.values()))) > 1:
            return None
        if row_count(known) > _MAX_ROWS:
            self._refuse(f"a chunk of {row_count(known):,} rows, where {_MAX_ROWS:,} are allowed")
        return known

    def _refuse(self, what: str) -> NoReturn:
        self.require_header()
        raise InputError(f"{self._path} is past a limit of the record format: it has {what}.")


def row_count(columns: Columns) -> int:
    return len(next(iter(columns.values()), ()))


def sliced(rows: Columns) -> Iterator[Columns]:
    """Yield a chunk's rows in pieces that take little memory as arrays. A chunk without rows is one piece."""
    if row_count(rows) <= _ROWS_AT_ONCE:
        yield rows
        return
    for start in range(0, row_count(rows), _ROWS_AT_ONCE):
        yield {name: values[start : start + _ROWS_AT_ONCE] for name, values in rows.items()}


def _parse(line: bytearray) -> dict[str, Any]:
    try:
        parsed = json.loads(line)
    except (ValueError, RecursionError):
        return {}
    return parsed if isinstance(parsed, dict) else {}
