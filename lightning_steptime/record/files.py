"""How a record's files are named. docs/record.md gives the format."""

import re
from dataclasses import dataclass

from lightning_steptime.record.buckets import STAGES

FOLDER = "steptime"
GZIP = 31  # zlib's `wbits` for that framing

_NAME = re.compile(rf"(({'|'.join(STAGES)})(\d+)-[0-9a-f]+)-rank(\d+)\.jsonl\.gz(?:\.part(\d+))?")


@dataclass(frozen=True, order=True)
class FileName:
    """The parts of a record file's name. ``run`` is what the files of all ranks have in common."""

    number: int
    run: str
    rank: int
    part: int
    stage: str

    @classmethod
    def parse(cls, path: str) -> "FileName | None":
        match = _NAME.fullmatch(path.rpartition("/")[2])
        return cls(int(match[3]), match[1], int(match[4]), int(match[5] or 0), match[2]) if match else None


def file_name(run: str, rank: int, part: int = 0) -> str:
    return f"{run}-rank{rank}.jsonl.gz" + (f".part{part:06d}" if part else "")
