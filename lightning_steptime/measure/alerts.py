"""Raises each serious finding once, as a Python warning, as soon as it can be trusted.

A finding is a problem that the diagnosis reports. A review is a diagnosis of the run so far, made during training at
growing intervals.
"""

from typing import Any

from lightning_steptime.base.guard import in_one_line, warn
from lightning_steptime.diagnosis.early import MIN_STEPS, is_premature
from lightning_steptime.findings import Finding
from lightning_steptime.record.schema import RankTotals

_FIRST_REVIEW_NS = 1_000_000_000
_LONGEST_WAIT_NS = 60_000_000_000
_WAITS_IN_RUN_SO_FAR = 3  # between those limits, the next review comes after a third of the time so far


class Alerts:
    """Decides when the run is reviewed, and which findings become warnings.

    ``Outputs`` calls ``start`` once, ``next_review`` and ``review`` for each review, and ``announce_rest`` at the end.
    To announce a finding is to issue its warning. Findings are told apart by their ``subject``.
    """

    def __init__(self) -> None:
        self._started = 0
        self._suspected: set[str] = set()  # found by the last review
        self._seen: set[str] = set()  # found by any review
        self._announced: set[str] = set()
        self.warned: list[dict[str, Any]] = []
        """The warnings that were raised during the run, each with the count of steps at that time."""

    def start(self, now: int) -> int:
        """Note when the run began, and return the time of the first review."""
        self._started = now
        return self.next_review(now)

    def next_review(self, now: int) -> int:
        """Return the time of the next review. The wait grows with the length of the run."""
        wait_ns = (now - self._started) // _WAITS_IN_RUN_SO_FAR
        return now + min(_LONGEST_WAIT_NS, max(_FIRST_REVIEW_NS, wait_ns))

    def review(self, findings: list[Finding], totals: RankTotals) -> bool:
        """Announce the findings that can be trusted. Return whether a serious one has appeared for the first time.

        Only rank 0 announces. It trusts a finding that is urgent or that two reviews in a row have made, unless the
        run is still too short to judge it.
        """
        if totals.steps < MIN_STEPS:
            return False
        found = _serious(findings)
        if totals.rank == 0:
            confirmed = {
                key: finding for key, finding in found.items() if key in self._suspected or finding.traits.is_urgent
            }
            due = {key: each for key, each in confirmed.items() if not is_premature(each, totals.seconds)}
            new = [vars(each) | {"steps": totals.steps} for key, each in due.items() if key not in self._announced]
            self.warned = self.warned + new
            self._announce(due)
        is_new = bool(found.keys() - self._seen)
        self._suspected = set(found)
        self._seen.update(found)
        return is_new

    def announce_rest(self, findings: list[Finding]) -> None:
        """Warn of the serious timing findings that have not been announced yet."""
        self._announce(_serious(findings))

    def announced(self, findings: list[Finding]) -> dict[str, Finding]:
        """Return the serious findings that this class or LRScheduleCheck has told the user of, by subject."""
        serious = {finding.subject: finding for finding in findings if finding.serious}
        return {
            key: finding for key, finding in serious.items() if key in self._announced or not finding.traits.is_timing
        }

    def _announce(self, findings: dict[str, Finding]) -> None:
        for key, finding in findings.items():
            if key not in self._announced:
                self._announced.add(key)
                warn(in_one_line(finding))


def _serious(findings: list[Finding]) -> dict[str, Finding]:
    """Return the serious timing findings by subject. LRScheduleCheck announces its own."""
    return {finding.subject: finding for finding in findings if finding.serious and finding.traits.is_timing}
