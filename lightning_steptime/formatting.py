"""Numbers and users' text, as a person reads them."""

import textwrap
import time
from collections.abc import Sequence
from typing import Any


def duration(seconds: float) -> str:
    """Three digits, in the unit that a person would choose."""
    for limit, scale, unit in ((0.9995, 1e3, "ms"), (599.5, 1, "s"), (7200, 1 / 60, "min"), (1e99, 1 / 3600, "h")):
        if abs(seconds) < limit:
            value = seconds * scale
            digits = 0 if abs(value) >= 99.95 else 1 if abs(value) >= 9.995 else 2
            return f"{value:.{digits}f} {unit}"
    return f"{seconds} s"


def moment(unix_time: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(unix_time))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def printable(text: str) -> str:
    """Users' names and paths must not carry control characters into a terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def wrap(text: str, indent: str = "") -> str:
    return textwrap.fill(printable(text), 80, initial_indent=indent, subsequent_indent=indent, break_on_hyphens=False)


def times(count: int) -> str:
    return "once" if count == 1 else f"{count:,} times"


def line_entry(line: str, share: float) -> dict[str, Any]:
    """From "path:line function" to the form that a report has."""
    location, _, function = line.rpartition(" ")
    return {"location": location, "function": function, "share": share}


def name_line(line: dict[str, Any]) -> str:
    """Of an entry in that form."""
    return f"{line['location']} ({line['function']}{', calling ' + line['call'] if 'call' in line else ''})"


def name_rank(number: int, host: str | None) -> str:
    return f"rank {number}" + f" (host {host})" * bool(host)


def name_ranks(numbers: Sequence[int], count: int = 0) -> str:
    more = max(count, len(numbers)) - len(numbers[:4])
    listed = ", ".join(map(str, numbers[:4])) + (f" and {more} more" if more else "")
    return f"rank{'s' if len(numbers) > 1 else ''} {listed}"
