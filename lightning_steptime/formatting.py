"""Formats durations, sizes, source lines, ranks and LR curves for people to read."""

import re
import sys
import textwrap
import time
from collections.abc import Mapping, Sequence
from typing import Any

# (limit in seconds, units in a second, unit). Limits like 0.9995 lie where rounding would print the next round number.
_UNITS = ((0.9995, 1e3, "ms"), (599.5, 1, "s"), (7200, 1 / 60, "min"), (1e99, 1 / 3600, "h"))
_WIDTH = 80
_SPACE_BEFORE_A_UNIT = re.compile(r"(?<=\d) (?=(ms|s|min|h|[kMGT]?B)\b)")
_NAMED_RANKS = 4
_BLOCKS = "▁▂▃▄▅▆▇█"
_PLAIN_BLOCKS = "_.,-=+*#"
_SHOWN_CURVES = 6


def duration(seconds: float) -> str:
    """Format a duration with three digits, in the unit that a person would choose."""
    for limit, per_second, unit in _UNITS:
        if abs(seconds) < limit:
            return f"{_three_digits(seconds * per_second)} {unit}"
    return f"{seconds} s"


def byte_size(size: float) -> str:
    """Format a number of bytes with three digits, in decimal units."""
    for unit in ("B", "kB", "MB", "GB"):
        if abs(size) < 999.5:
            return f"{size:.0f} B" if unit == "B" else f"{_three_digits(size)} {unit}"
        size /= 1000
    return f"{_three_digits(size)} TB"


def _three_digits(value: float) -> str:
    if abs(value) >= 99.95:
        return f"{value:.0f}"
    if abs(value) >= 9.995:
        return f"{value:.1f}"
    return f"{value:.2f}"


def moment(unix_time: float) -> str:
    """Format a Unix time as a date and time in UTC."""
    return time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(unix_time))


def counted(count: int, noun: str) -> str:
    """Return a count with its noun, as in "1 step" or "2,000 steps"."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def printable(text: str) -> str:
    """Escape control characters, which users' names and paths must not carry into a terminal."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def wrap(text: str, indent: str = "") -> str:
    """Wrap text for the terminal, without a line break between a number and its unit."""
    joined = _SPACE_BEFORE_A_UNIT.sub("\0", printable(text))  # NUL stands in for a space that must not break
    lines = textwrap.fill(joined, _WIDTH, initial_indent=indent, subsequent_indent=indent, break_on_hyphens=False)
    return lines.replace("\0", " ")


def times(count: int) -> str:
    return "once" if count == 1 else f"{count:,} times"


def line_entry(line: str, share: float) -> dict[str, Any]:
    """Turn "path:line function" into the entry that a report has for a line."""
    location, _, function = line.rpartition(" ")
    return {"location": location, "function": function, "share": share}


def name_line(line: dict[str, Any]) -> str:
    """Return a line's entry as "path:line (function, calling name)"."""
    call = f", calling {line['call']}" if "call" in line else ""
    return f"{line['location']} ({line['function']}{call})"


def name_function(function: dict[str, Any]) -> str:
    """Return a function's entry as "name (path:line)"."""
    return f"{function['function']} ({function['location']})"


def name_rank(number: int, host: str | None) -> str:
    return f"rank {number} (host {host})" if host else f"rank {number}"


def name_ranks(numbers: Sequence[int], count: int = 0) -> str:
    """Name the first few ranks, and count the rest. ``count`` is how many there are, if ``numbers`` has only some."""
    named = numbers[:_NAMED_RANKS]
    listed = ", ".join(map(str, named))
    if more := max(count, len(numbers)) - len(named):
        listed += f" and {more} more"
    return f"ranks {listed}" if len(numbers) > 1 else f"rank {listed}"


def sparkline(shares: Sequence[float]) -> str:
    """Draw numbers from 0 to 1, in plain characters if standard output's encoding has no blocks."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    blocks = _BLOCKS if _BLOCKS.encode(encoding, "replace").decode(encoding) == _BLOCKS else _PLAIN_BLOCKS
    return "".join(blocks[round(min(1, max(0, share)) * (len(blocks) - 1))] for share in shares)


def lr_lines(curves: Sequence[Mapping[str, Any]]) -> list[str]:
    """Return a line of text for each LR curve. Of too many curves, only the first few and the last are shown.

    A curve has the ``names`` of the parameter groups that follow it, and an ``outline`` of values from 0 to 1.
    """
    lines = []
    for curve in curves if len(curves) <= _SHOWN_CURVES else [*curves[: _SHOWN_CURVES - 1], curves[-1]]:
        names = curve["names"]
        who = " and ".join(names) if len(names) < 3 else f"{names[0]} and {len(names) - 1} more groups"
        first, peak, final = (
            "not finite" if curve[key] is None else f"{curve[key]:.3g}" for key in ("first", "peak", "final")
        )
        if curve["first"] == curve["peak"] == curve["final"] and len(set(curve["outline"])) == 1:
            lines.append(f"LR of {who}: {first} throughout.")
            continue
        if curve["first"] != curve["peak"]:
            start = f"from {first}, peak {peak} at update {curve['peak_update']:,},"
        elif curve["final"] == curve["peak"]:
            start = f"from its peak {first}, down, and back"
        else:
            start = f"from its peak {first}"
        lines.append(f"LR of {who}: {start} to {final} {sparkline(curve['outline'])}")
    if len(curves) > _SHOWN_CURVES:
        lines.insert(-1, f"{counted(len(curves) - _SHOWN_CURVES, 'more group')} with another curve.")
    return lines
