"""Keeps the LR findings of one fit, so that each problem is reported once even if several rules detect it."""

from dataclasses import replace

from lightning_steptime.findings import Finding
from lightning_steptime.schedule.replay.errors import IS_RANDOM
from lightning_steptime.schedule.shape import is_apart_from_length

_WRONG_LENGTH = ("lr-ends-early", "lr-never-finishes", "lr-stuck-at-zero")
_EXPLAIN_A_WRONG_LENGTH = (*_WRONG_LENGTH, "lr-resume-changed", "lr-extra-steps", "lr-replaced")
_KEPT_UP_TO_DATE = ("lr-plateau", "lr-skipped-updates")  # announced once, and kept with their latest numbers


class FindingLog:
    """Keeps at most one finding for each code and optimizer.

    The checks call ``add``. The log's owner shows the user what is in ``unannounced``, and then empties that list.
    ``ignore`` has the codes that the user has switched off. ``has_expect`` says whether the user gave a function with
    the expected LRs, in which case a mismatch with it already covers a schedule of the wrong length.
    """

    def __init__(self, ignore: tuple[str, ...], has_expect: bool) -> None:
        self._ignore = ignore
        self._has_expect = has_expect
        self._findings: dict[tuple[str, str, str], Finding] = {}  # by code, optimizer and, for `lr-plateau`, cause
        self.unannounced: list[Finding] = []
        self.has_gaps = False
        """Whether something could not be checked, even if the note on that is ignored."""

    @property
    def findings(self) -> list[Finding]:
        return list(self._findings.values())

    def add(self, finding: Finding, optimizer: str = "", is_one_of_several: bool = False) -> bool:
        """Keep a finding unless its problem is known already. Return False if its code is ignored.

        A problem is known if the optimizer has a serious finding (a warning or an error) with the same code, or one
        that explains this one. A note is also not repeated. Even so, the first error on a problem is always kept.
        ``is_one_of_several`` says that the fit has several optimizers, so that the message must name this one.
        """
        if finding.code == "lr-not-checked" or finding.is_conditional:
            self.has_gaps = True
        if finding.code in self._ignore:
            return False
        if optimizer:
            message = f"{optimizer}: {finding.message}" if is_one_of_several else finding.message
            finding = replace(finding, message=message).with_evidence(optimizer=optimizer)
        cause = finding.causes[0] if finding.code == "lr-plateau" else ""
        same_problem: tuple[str, ...] = (finding.code,)
        if finding.code in _WRONG_LENGTH:
            same_problem = _EXPLAIN_A_WRONG_LENGTH
            if self._has_expect:
                same_problem += ("lr-mismatch",)
        if finding.code == "lr-shape" and self._is_shape_explained(finding, optimizer):
            return True
        earlier = [old for code in same_problem if (old := self._findings.get((code, optimizer, cause)))]
        is_repeat = any(old.serious or (old.code == finding.code and not finding.serious) for old in earlier)
        is_first_error = finding.severity == "error" and all(old.severity != "error" for old in earlier)
        is_new = is_first_error or not is_repeat
        if is_new:
            self.unannounced.append(finding)
        if is_new or (finding.code in _KEPT_UP_TO_DATE and finding.serious):
            self._findings[finding.code, optimizer, cause] = finding
        return True

    def _is_shape_explained(self, shape: Finding, optimizer: str) -> bool:
        """Tell whether an earlier serious finding, or a schedule known to be random, accounts for this odd shape."""
        unrelated = _WRONG_LENGTH if is_apart_from_length(shape) else ()
        others = [old for (code, name, _), old in self._findings.items() if name == optimizer and code not in unrelated]
        return any(old.serious or IS_RANDOM in old.message for old in others)

    def withdraw_lengths(self, optimizer: str | None = None) -> None:
        """Drop the findings on the length of one optimizer's schedule, or of all, so that better ones can follow."""
        for code, name, cause in list(self._findings):
            if code in _WRONG_LENGTH and optimizer in (None, name):
                del self._findings[code, name, cause]

    def withdraw_guesses(self, optimizer: str) -> None:
        """Drop the notes that stood in for a verdict while the run's length was unknown."""
        for key, finding in list(self._findings.items()):
            is_guess = "unknown_length" in finding.causes or finding.is_conditional
            if key[1] == optimizer and is_guess and not finding.serious:
                del self._findings[key]
