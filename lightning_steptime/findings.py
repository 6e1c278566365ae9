"""The one type that the timing half and the LR half share."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from lightning_steptime.formatting import duration, wrap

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
    "slow-metric",
    "slow-optimizer",
    "slow-line",
    "oversubscribed",
    "hang",
    "host-bound",
    "host-sync",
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

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> "Finding":
        """What a later version has added is left out, and a severity of its own becomes a note."""
        severity: Any = data["severity"] if data["severity"] in ("warning", "error") else "note"
        return cls(data["code"], severity, data["message"], data["fix"], data["evidence"], data["seconds_lost"])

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
