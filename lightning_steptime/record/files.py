"""Builds and parses the file names of a record, which is a run's stored measurements. See docs/record.md.

Each rank has one file. An object store cannot append, so there the file is split into numbered parts.
"""

import re
from dataclasses import dataclass

from lightning_steptime.record.buckets import STAGES

FOLDER = "steptime"
GZIP = 31  # the `wbits` with which zlib reads and writes gzip

# For example "fit3-9f2c01ab-rank0.jsonl.gz.part000002": the run is "fit3-9f2c01ab", its stage "fit" and its number 3.
_NAME = re.compile(rf"(({'|'.join(STAGES)})(\d+)-[0-9a-f]+)-rank(\d+)\.jsonl\.gz(?:\.part(\d+))?")


@dataclass(frozen=True, order=True)
class FileName:
    """A parsed name of a record's file. ``run`` is what the files of all ranks have in common."""

    number: int
    run: str
    rank: int
    part: int
    stage: str

    @classmethod
    def parse(cls, path: str) -> "FileName | None":
        match = _NAME.fullmatch(path.rpartition("/")[2])
        if not match:
            return None
        run, stage, number, rank, part = match.groups()
        return cls(int(number), run, int(rank), int(part or 0), stage)


def file_name(run: str, rank: int, part: int = 0) -> str:
    return f"{run}-rank{rank}.jsonl.gz" + (f".part{part:06d}" if part else "")
