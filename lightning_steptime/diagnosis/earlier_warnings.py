"""Keeps in the final report what the user was warned of during the run, so that no warning vanishes without a word.

A run is diagnosed again and again as it goes on, and a later diagnosis may no longer find an earlier problem.
"""

from dataclasses import replace

from lightning_steptime.diagnosis.accounting import Run
from lightning_steptime.findings import Finding


def with_earlier_warnings(run: Run, findings: list[Finding]) -> list[Finding]:
    """Return the findings, and the earlier warnings that the rules do not give any more.

    An urgent warning, such as of a leak, predicts trouble, so it stands unless the run has reached its planned end.
    Any other earlier warning becomes a note, unless the rules still give a note on the same subject.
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
