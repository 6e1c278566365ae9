"""Reads a record (the files of one run, one for each rank) as far as it goes, even if it is damaged or unfinished.

A file has rows (the times of steps, and of the stretches between them) and facts (values for the whole run). Its digest
is a summary of the rows in bounded memory.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from lightning_steptime.record.decoder import NO_END, Decoder, row_count, sliced
from lightning_steptime.record.digest import Digest
from lightning_steptime.record.schema import Checkpoint, Columns, Facts

UNREADABLE = "cannot be read"

_BLOCK_BYTES = 1 << 12  # small, because a block with damage in it yields nothing
_CELLS_AT_ONCE = 1 << 18  # rows times columns in a block from ``in_blocks``
_LEAST_COLUMNS = 8  # a narrower block counts as this wide, since the digest adds columns of its own to each row


@dataclass
class RankFile:
    """One rank's file of a record. On a remote file system it is in several parts.

    ``digest`` and ``blocks`` read it from the start each time, and fill in ``facts``, ``saved`` and ``flaw`` as they
    go. Those three are complete only once all rows have been read.
    """

    filesystem: Any
    paths: list[str] = field(default_factory=list)
    facts: Facts = field(default_factory=Facts)
    saved: list[Checkpoint] = field(default_factory=list)
    flaw: str | None = None
    """What is wrong with the file, in words such as "is damaged", or None."""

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
        """Yield all the rows."""
        return in_blocks(self._chunks())

    def started(self) -> float:
        """Return when the run began by the wall clock, or 0 if the file does not say."""
        try:
            for _ in self._chunks():  # reading fills in the facts
                if self.facts:
                    break
            return float(self.facts["started"])
        except (KeyError, OSError, OverflowError, TypeError, ValueError):  # reading it properly will say why
            return 0.0

    def _chunks(self) -> Iterator[Columns]:
        decoder = Decoder(self.paths[0])
        self.facts = decoder.facts
        self.saved = decoder.saved
        for data in chain.from_iterable(map(self._bytes, self.paths)):
            yield from decoder.feed(data)
            if decoder.flaw != NO_END:  # the file has ended properly, or is damaged
                break
        decoder.require_header()
        self.flaw = decoder.flaw
        yield from sliced(decoder.unsaved)  # the last chunk's provisional rows, which no later chunk has repeated

    def _bytes(self, path: str, start: int = 0) -> Iterator[bytes]:
        with self.filesystem.open(path, "rb") as file:
            file.seek(start)
            while data := file.read(_BLOCK_BYTES):
                yield data


@dataclass
class Record:
    """The files of one run, by rank."""

    location: str
    ranks: dict[int, RankFile]
    stage: str
    runs_found: int
    """The number of runs of the same stage in the place where this one was looked for."""

    @property
    def lead(self) -> RankFile:
        """The file of the lowest rank."""
        return self.ranks[min(self.ranks)]


def in_blocks(chunks: Iterable[Columns]) -> Iterator[Columns]:
    """Join small chunks of rows into larger blocks, since each numpy call has a fixed cost."""
    block: dict[str, list[float | None]] = {}
    length = 0
    for columns in chunks:
        count = row_count(columns)
        if length and (length + count) * max(len(block.keys() | columns.keys()), _LEAST_COLUMNS) > _CELLS_AT_ONCE:
            yield block
            block = {}
            length = 0
        for name in columns.keys() - block.keys():
            block[name] = [None] * length
        for name, values in block.items():
            values.extend(columns.get(name) or [None] * count)
        length += count
    if length:
        yield block
