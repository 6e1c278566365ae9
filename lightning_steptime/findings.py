"""The one type that the timing half and the LR half share."""

import textwrap
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

Severity = Literal["note", "warning", "error"]

TIMING_CODES = (
    "input-bound",
    "loader-startup",
    "loader-in-step",
    "drift",
    "stall",
    "gc-pauses",
    "recompiles",
    "slow-callback",
    "slow-logging",
    "slow-checkpoint",
    "slow-validation",
    "straggler",
    "comm-bound",
    "anomaly-mode",
    "frozen-global-step",
    "clock-jump",
)
LR_CODES = (
    "lr-ends-early",
    "lr-never-finishes",
    "lr-stuck-at-zero",
    "lr-not-stepped",
    "lr-extra-steps",
    "lr-mismatch",
    "lr-rank-divergence",
    "lr-resume-changed",
    "lr-unscheduled-group",
    "lr-plateau",
    "lr-detached",
    "lr-replaced",
    "lr-skipped-updates",
    "lr-explodes",
    "lr-low-peak",
    "lr-long-warmup",
    "lr-not-checked",
)
CODES = TIMING_CODES + LR_CODES


@dataclass(frozen=True)
class Finding:
    """A measured fact and what to do about it. ``seconds_lost`` estimates what removing the cause would save."""

    code: str
    severity: Severity
    message: str
    fix: str
    evidence: dict[str, Any] = field(default_factory=dict)
    seconds_lost: float | None = None

    @property
    def serious(self) -> bool:
        return self.severity != "note"

    def __str__(self) -> str:
        cost = "" if self.seconds_lost is None else f": costs about {duration(self.seconds_lost)}"
        body = [self.message, f"Fix: {self.fix}"] if self.fix else [self.message]
        return "\n".join([f"{self.severity.upper()} {self.code}{cost}", *(wrap(text, "  ") for text in body)])


def check_codes(ignore: Iterable[str]) -> tuple[str, ...]:
    """The ``ignore`` option as a tuple of known codes."""
    codes = tuple(ignore) if isinstance(ignore, Iterable) and not isinstance(ignore, str) else (ignore,)
    for code in codes:
        if code not in CODES:
            raise ValueError(f"ignore={code!r} is not a finding code. Allowed: {', '.join(CODES)}.")
    return codes


def duration(seconds: float) -> str:
    """Three digits, in the unit that a person would choose."""
    for limit, scale, unit in ((0.9995, 1e3, "ms"), (599.5, 1, "s"), (7200, 1 / 60, "min"), (1e99, 1 / 3600, "h")):
        if abs(seconds) < limit:
            value = seconds * scale
            digits = 0 if abs(value) >= 99.95 else 1 if abs(value) >= 9.995 else 2
            return f"{value:.{digits}f} {unit}"
    return f"{seconds} s"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def printable(text: str) -> str:
    """Users' names and paths must not carry control characters into a terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def wrap(text: str, indent: str = "") -> str:
    return textwrap.fill(printable(text), 80, initial_indent=indent, subsequent_indent=indent, break_on_hyphens=False)
