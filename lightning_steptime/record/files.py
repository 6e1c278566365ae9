"""How a record's files are named. docs/record.md gives the format."""

import re
from dataclasses import dataclass

FORMAT = 1
MAGIC = "lightning-steptime record"
FOLDER = "steptime"
GZIP = 31  # zlib's `wbits` for that framing

_NAME = re.compile(r"(fit(\d+)-[0-9a-f]+)-rank(\d+)\.jsonl\.gz(?:\.part(\d+))?")


@dataclass(frozen=True, order=True)
class FileName:
    number: int
    fit: str
    rank: int
    part: int

    @classmethod
    def parse(cls, path: str) -> "FileName | None":
        match = _NAME.fullmatch(path.rpartition("/")[2])
        return cls(int(match[2]), match[1], int(match[3]), int(match[4] or 0)) if match else None


def file_name(fit: str, rank: int, part: int = 0) -> str:
    return f"{fit}-rank{rank}.jsonl.gz" + (f".part{part:06d}" if part else "")
