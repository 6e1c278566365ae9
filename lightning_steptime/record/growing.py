"""Reads the record file of a running job repeatedly, each time only what is new.

`report --follow` asks every few seconds, and a long run's file is too large to read whole each time. The file is a
gzip stream to which the job appends chunks of rows, with a row for each step and each stretch between steps. So this
reader keeps its byte offset and its ``Decoder`` from one poll to the next, and adds the new rows to a digest, which is
a summary of bounded size.

Three things complicate that:

- A chunk may end with a preview of rows that are not final, and that the next chunk holds again.
- On a remote file system, the stream is split into numbered files (parts), and new ones keep appearing.
- If the file is deleted, the job starts it again, and the offset then means nothing.
"""

from collections.abc import Iterator
from copy import deepcopy

import numpy as np

from lightning_steptime.record.buckets import LR, STEP_BUCKETS
from lightning_steptime.record.decoder import NO_END, Decoder, sliced
from lightning_steptime.record.digest import Digest
from lightning_steptime.record.files import FileName, file_name
from lightning_steptime.record.reader import RankFile, in_blocks
from lightning_steptime.record.schema import Columns
from lightning_steptime.record.table import EMPTY, Table

RECENT_STEPS = 50
_COMPARED_BYTES = 32  # at most this many of the last bytes read are read again, to notice a replaced file


class GrowingFile(RankFile):
    """A rank's file that keeps its digest and its latest steps from one reading to the next.

    Call ``read_on`` at each poll. It updates what ``digest`` returns, ``facts``, ``flaw``, and ``recent``, which is a
    table of the last ``RECENT_STEPS`` steps. ``flaw`` is ``NO_END`` while more may come. It becomes None once the file
    has ended properly, or another text if the file is damaged.
    """

    def __init__(self, file: RankFile) -> None:
        super().__init__(file.filesystem, list(file.paths))
        self._start_over()

    def blocks(self) -> Iterator[Columns]:
        """Yield all the rows, by a separate reading that leaves this one's position alone."""
        return RankFile(self.filesystem, self.paths).blocks()

    def digest(self) -> Digest:
        """Return the digest as of the last call of ``read_on``."""
        self._decoder.require_header()  # raises InputError if not even the file's first line has been read
        self.flaw = self._decoder.flaw
        # `unsaved` is the latest chunk's preview. It goes only into a copy, or its rows would later count twice.
        digest = deepcopy(self._digest) if self._decoder.unsaved else self._digest
        for rows in sliced(self._decoder.unsaved):
            digest.add(rows)
        return digest

    def read_on(self) -> bool:
        """Read what has been added, and tell whether there was anything."""
        bytes_read_before = self._decoder.size
        if self._is_replaced():
            self._start_over()
        for block in in_blocks(self._new_chunks()):  # joins small chunks, which is faster for numpy
            self._digest.add(block)
            self._keep_recent(block)
        self.flaw = self._decoder.flaw
        return self._decoder.size != bytes_read_before

    def _start_over(self) -> None:
        """Forget all that has been read, and go back to the file's first byte."""
        self.recent = EMPTY
        self._decoder = Decoder(self.paths[0])
        self._digest = Digest()
        # The decoder fills these two in place as it reads, so sharing them keeps them up to date. `facts` has the
        # values for the whole run, and `saved` lists the checkpoints that the run has saved.
        self._digest.facts = self.facts = self._decoder.facts
        self.saved = self._decoder.saved
        self._part = 0  # the index in ``paths``; only a remote file has several parts
        self._offset = 0  # within that part
        self._last_bytes = b""  # those just before the offset, for ``_is_replaced``

    def _is_replaced(self) -> bool:
        """Tell whether the file was started again, in which case the bytes just before the offset have changed."""
        start = self._offset - len(self._last_bytes)
        path = self.paths[self._part]
        return bool(self._offset) and self.filesystem.cat_file(path, start, self._offset) != self._last_bytes

    def _new_chunks(self) -> Iterator[Columns]:
        """Yield the chunks from the offset on, through all parts, until the bytes run out or the stream has ended."""
        while self._decoder.flaw == NO_END:
            # The bytes may stop in the middle of a chunk. The decoder keeps that piece until the rest is fed to it.
            for data in self._bytes(self.paths[self._part], self._offset):
                self._offset += len(data)
                self._last_bytes = data[-_COMPARED_BYTES:]
                yield from self._decoder.feed(data)
                if self._decoder.flaw != NO_END:
                    return
            if not self._has_next_part():
                return
            self._part += 1
            self._offset = 0

    def _has_next_part(self) -> bool:
        """Tell whether another part follows the current one. A newly uploaded part is added to ``paths``."""
        name = FileName.parse(self.paths[0])  # None if the file does not have the name that a run gives it
        if name and self._part + 1 == len(self.paths):
            folder = self.paths[0].rpartition("/")[0]
            path = f"{folder}/{file_name(name.run, name.rank, len(self.paths))}"  # parts are numbered from 0
            self.filesystem.invalidate_cache(folder)  # fsspec would answer from its old listing of the folder
            if self.filesystem.exists(path):
                self.paths.append(path)
        return self._part + 1 < len(self.paths)

    def _keep_recent(self, block: Columns) -> None:
        """Add a block's steps to ``recent``, with their numbers, times and LRs, and drop the oldest steps."""
        wanted = {name: values for name, values in block.items() if name in ("step", "epoch", *STEP_BUCKETS)}
        wanted |= {name: values for name, values in block.items() if name.startswith(LR)}
        rows = Table.joined([self.recent, Table.of_columns(wanted)])
        # `values` is indexed as [column, row]. A row between steps has NaN for its step, and is left out.
        steps = rows.values[:, ~np.isnan(rows.get("step"))]
        self.recent = Table(rows.names, steps[:, -RECENT_STEPS:])
