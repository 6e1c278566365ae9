"""Keeps in the report what the user was warned of during the run."""

from dataclasses import replace

from lightning_steptime.diagnosis.accounting import Run
from lightning_steptime.findings import Finding


def with_earlier_warnings(run: Run, findings: list[Finding]) -> list[Finding]:
    """Return the findings, and the earlier warnings that the rules do not give any more.

    An urgent warning is about what is to come, so it stands unless the run has reached its planned end. Any other has
    been put in proportion by the later steps, and becomes a note.
    """
    by_subject = {finding.subject: finding for finding in findings}
    has_reached_its_end = run.steps >= run.facts.get("steps_planned", {}).get("run", float("inf"))
    for entry in run.facts.get("warned", []):
        warning = Finding.from_dict(entry)
        current = by_subject.get(warning.subject)
        if current and current.serious:
            continue
        message = f"After {entry['steps']:,} steps: {warning.message}"
        if warning.traits.is_urgent and not has_reached_its_end:
            findings = [each for each in findings if each is not current] + [replace(warning, message=message)]
        elif current is None:
            message += " The later steps did not bear that out."
            findings = [*findings, replace(warning, severity="note", message=message, fix="", seconds_lost=None)]
    return findings
