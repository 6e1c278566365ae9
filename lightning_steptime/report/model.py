"""The report as plain data.

The summary, the page, the notebook's view and the JSON are all made from it.
"""

from dataclasses import asdict, dataclass, field, fields
from typing import Any

from lightning_steptime.findings import Finding
from lightning_steptime.formatting import printable
from lightning_steptime.record.migration import current_report_fields
from lightning_steptime.report.render.text import summary
from lightning_steptime.report.render.verdict import headline

FORMAT = 1


@dataclass(repr=False)
class Report:
    """Says where a run's time went, and why. docs/reference.md describes each field."""

    world_size: int = 1
    steps: int = 0
    wall_seconds: float = 0.0
    seconds: dict[str, float] = field(default_factory=dict)
    sections: dict[str, float] = field(default_factory=dict)
    ranks: list[dict[str, Any]] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    clock: str = "host"
    host_seconds: dict[str, float] = field(default_factory=dict)
    hooks: dict[str, float] = field(default_factory=dict)
    median_ms: dict[str, float] = field(default_factory=dict)
    p95_ms: dict[str, float] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    stage: str = "fit"
    validation: dict[str, float] = field(default_factory=dict)
    metrics: dict[str, float] = field(default_factory=dict)
    device: dict[str, Any] = field(default_factory=dict)
    lines: dict[str, list[dict[str, Any]]] = field(default_factory=dict)
    optimizers: dict[str, float] = field(default_factory=dict)
    samples_per_s: dict[str, float] = field(default_factory=dict)
    host: str | None = None
    last_written: float | None = None
    ending: str | None = None
    own_seconds: float = 0.0
    modules: dict[str, dict[str, float]] = field(default_factory=dict)
    learning_rates: dict[str, dict[str, Any]] = field(default_factory=dict)
    lr_curves: list[dict[str, Any]] = field(default_factory=list)
    memory: dict[str, dict[str, Any]] = field(default_factory=dict)
    hparams: dict[str, Any] = field(default_factory=dict)
    started: float | None = None
    paused_seconds: dict[str, float] = field(default_factory=dict)
    functions: list[dict[str, Any]] = field(default_factory=list)
    startup_seconds: float | None = None
    threads: dict[str, float] = field(default_factory=dict)
    record: str | None = field(default=None, compare=False)
    """The file that it was read from. It is no part of the run's data, which is the same wherever it lies."""

    def to_dict(self) -> dict[str, Any]:
        return {"format": FORMAT, **{name: value for name, value in asdict(self).items() if name != "record"}}

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> "Report":
        values = {entry.name: data[entry.name] for entry in fields(cls) if entry.name in data}
        values["findings"] = [Finding.from_dict(finding) for finding in data["findings"]]
        return cls(**current_report_fields(values))

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Load a pickle, with defaults for the fields that an earlier release lacked."""
        vars(self).update(vars(Report()) | current_report_fields(state))

    def __str__(self) -> str:
        return summary(self)

    def __repr__(self) -> str:
        codes = ", ".join(dict.fromkeys(finding.code for finding in self.findings))
        return printable(f"<Report: {headline(self)}; {codes or 'no finding'}>")

    def _repr_html_(self) -> str:
        from lightning_steptime.report.render.notebook import notebook_html  # Jinja2 is slow to import

        return notebook_html(self)
