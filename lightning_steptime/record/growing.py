"""Reads the record file of a running job repeatedly, each time only what is new.

`report --follow` asks every few seconds, and a long run's file is too large to read whole each time.
The digest is a bounded summary of the file's rows, which hold the times of steps and of the stretches between them.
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


class GrowingFile(RankFile):
    """A rank's file that keeps its digest and its latest steps from one reading to the next.

    Call ``read_on`` at each poll. It updates what ``digest`` returns, ``facts``, ``flaw``, and ``recent``, which is a
    table of the last ``RECENT_STEPS`` steps.
    """

    def __init__(self, file: RankFile) -> None:
        super().__init__(file.filesystem, list(file.paths))
        self._start_over()

    def blocks(self) -> Iterator[Columns]:
        """Yield all the rows, by a separate reading that leaves this one's position alone."""
        return RankFile(self.filesystem, self.paths).blocks()

    def digest(self) -> Digest:
        """Return the digest as of the last call of ``read_on``."""
        self._decoder.require_header()
        self.flaw = self._decoder.flaw
        # Unsaved rows are a preview that a later chunk will hold again, so they go only into a copy.
        digest = deepcopy(self._digest) if self._decoder.unsaved else self._digest
        for rows in sliced(self._decoder.unsaved):
            digest.add(rows)
        return digest

    def read_on(self) -> bool:
        """Read what has been added, and tell whether there was anything."""
        before = self._decoder.size
        if self._is_replaced():
            self._start_over()
        for block in in_blocks(self._new_chunks()):
            self._digest.add(block)
            self._keep_recent(block)
        self.flaw = self._decoder.flaw
        return self._decoder.size != before

    def _start_over(self) -> None:
        self.recent = EMPTY
        self._decoder = Decoder(self.paths[0])
        self._digest = Digest()
        self._digest.facts = self.facts = self._decoder.facts
        self.saved = self._decoder.saved
        self._part = 0  # the index in ``paths``; only a remote file has several parts
        self._offset = 0  # within that part
        self._last_bytes = b""  # those just before the offset, for ``_is_replaced``

    def _is_replaced(self) -> bool:
        """Tell whether the bytes read last are gone. A run starts its file again if that is removed."""
        start = self._offset - len(self._last_bytes)
        path = self.paths[self._part]
        return bool(self._offset) and self.filesystem.cat_file(path, start, self._offset) != self._last_bytes

    def _new_chunks(self) -> Iterator[Columns]:
        while self._decoder.flaw == NO_END:
            for data in self._bytes(self.paths[self._part], self._offset):
                self._offset += len(data)
                self._last_bytes = data[-32:]
                yield from self._decoder.feed(data)
                if self._decoder.flaw != NO_END:
                    return
            if not self._has_next_part():
                return
            self._part += 1
            self._offset = 0

    def _has_next_part(self) -> bool:
        """Tell whether another part follows the current one. A newly uploaded part is added to ``paths``."""
        name = FileName.parse(self.paths[0])
        if name and self._part + 1 == len(self.paths):
            folder = self.paths[0].rpartition("/")[0]
            path = f"{folder}/{file_name(name.run, name.rank, len(self.paths))}"
            self.filesystem.invalidate_cache(folder)
            if self.filesystem.exists(path):
                self.paths.append(path)
        return self._part + 1 < len(self.paths)

    def _keep_recent(self, block: Columns) -> None:
        wanted = {name: values for name, values in block.items() if name in ("step", "epoch", *STEP_BUCKETS)}
        wanted |= {name: values for name, values in block.items() if name.startswith(LR)}
        rows = Table.joined([self.recent, Table.of_columns(wanted)])
        steps = rows.values[:, ~np.isnan(rows.get("step"))]
        self.recent = Table(rows.names, steps[:, -RECENT_STEPS:])
