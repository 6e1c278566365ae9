"""What a rule is given, what it returns, and the scale on which all rules judge a cost.

A rule is a function from a ``Run`` to a list of ``Result``. Rules run in order, and must not report the same lost time
twice. So each result claims the seconds that it blames on its cause, and these are subtracted from the
``unclaimed_seconds`` that later rules see. If a lack of cores claims 8 of the 10 s spent waiting for data, the rule for
slow loading judges only the other 2 s.

Times come from the digest, a bounded summary of a rank's steps. A column is any timed quantity, such as a hook or a
bucket (a phase such as `data` or `forward`). Facts are values recorded for the whole run. Warm-up is all up to the end
of the first step. Seconds are totals for the whole run, unless a name says otherwise.
"""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from lightning_steptime.diagnosis.line_times import LineTimes
from lightning_steptime.diagnosis.steps import comparable_steps, usual_batches
from lightning_steptime.findings import Finding, Severity
from lightning_steptime.formatting import duration
from lightning_steptime.record.buckets import BETWEEN_BUCKETS, BUCKETS, HOOK, MICROSECONDS, PAUSED, VALIDATION
from lightning_steptime.record.digest import Digest
from lightning_steptime.record.schema import RankTotals, Settings

# A note needs this share of the run. Less is not worth a user's attention.
MIN_SHARE_OF_RUN = 0.05
_MIN_NOTED_SECONDS = 0.2
# A warning needs a fifth of the run without its set-up, less a tenth of that, since estimates err on the low side.
_WARNING_SHARE_OF_TRAINING = 0.18
# These two keep a very short run, or one with very short steps, from getting warnings about fixed costs.
_MIN_WARNED_SECONDS = 0.8
_MIN_WARNED_SECONDS_PER_STEP = 0.001
# Whoever is told that validation is slow needs to know its largest part, even if that is small for the whole run.
_NOTED_SHARE_OF_VALIDATION = 0.4


@dataclass(frozen=True)
class Result:
    """A finding, with the time that it accounts for."""

    finding: Finding
    claims: Mapping[str, float] = field(default_factory=dict)
    """By bucket or hook, the seconds to subtract from ``Run.unclaimed_seconds`` before the next rule runs."""


class Run:
    """One rank's measurements and the other ranks' totals, in seconds. No rule changes it."""

    def __init__(self, digest: Digest, peers: Sequence[RankTotals], ending: str) -> None:
        self.digest = digest
        self.ending = ending
        self.facts = digest.facts
        self.steps = digest.steps
        self.settings: Settings = digest.facts.get("settings", {})
        self.stage = digest.facts.get("stage", "fit")
        self.has_several_loaders = self.stage != "fit" and len(digest.facts.get("evaluation_loaders", ())) > 1
        """Whether an evaluation reads several loaders. Its steps are then too unlike to be compared."""
        self.ranks = [digest.rank_totals(), *peers]  # this rank comes first
        self.wall = sum(self.seconds(bucket) for bucket in BUCKETS)
        self.training = self.wall - self.seconds("setup")  # the run's length without its set-up
        self.lines = LineTimes(digest)
        batches = usual_batches(digest.step_sample)
        self.sample = comparable_steps(digest.step_sample, batches)
        """An even sample of the steps with the usual number of batches. ``slowest`` has the longest such steps."""
        self.slowest = comparable_steps(digest.slowest, batches)
        self.unclaimed_seconds = self._recurring_costs()
        """By bucket and hook, the ``recurring`` seconds less those that earlier rules have claimed."""

    def _recurring_costs(self) -> Mapping[str, float]:
        columns = sorted(self.digest.totals)
        hooks = {column: self.recurring(column) for column in columns if column.startswith(HOOK)}
        costs = {bucket: self.recurring(bucket) for bucket in BUCKETS} | hooks
        costs["callbacks"] = max(costs["callbacks"], sum(hooks.values()))
        for column in columns:
            if column.startswith(VALIDATION + HOOK):
                costs[column] = self.after_warm_up(column) - self.after_warm_up(PAUSED + column)
        return costs

    def without(self, results: Sequence[Result]) -> "Run":
        """Return a copy of this run for the next rule, with the results' claims subtracted."""
        unclaimed = dict(self.unclaimed_seconds)
        for result in results:
            for column, seconds in result.claims.items():
                unclaimed[column] = max(0.0, unclaimed.get(column, 0) - seconds)
        run = copy.copy(self)
        run.unclaimed_seconds = unclaimed
        return run

    def unclaimed_under(self, prefix: str) -> dict[str, float]:
        """Return the unclaimed seconds of one family of columns, such as the hooks, without their prefix."""
        columns = self.unclaimed_seconds.items()
        return {name.removeprefix(prefix): seconds for name, seconds in columns if name.startswith(prefix)}

    def spread_over(self, seconds: float, buckets: Sequence[str]) -> dict[str, float]:
        """Divide a cost among buckets in proportion to their unclaimed seconds, if it is not known where it fell."""
        total = sum(self.unclaimed_seconds[name] for name in buckets)
        return {name: seconds * self.unclaimed_seconds[name] / total for name in buckets} if total else {}

    def seconds(self, column: str) -> float:
        """Return a column's total seconds."""
        return self.digest.totals.get(column, 0) / MICROSECONDS

    def after_warm_up(self, column: str) -> float:
        """Return a column's seconds after the end of the first step."""
        once = self.digest.before_first_step.get(column, 0) + self.digest.first_step.get(column, 0)
        return self.seconds(column) - once / MICROSECONDS

    def recurring(self, column: str) -> float:
        """Return a column's steady cost: its seconds without one-time costs, garbage collection or compiling.

        Warm-up is slow, so it counts as no more than one average later occurrence. In a bucket that lies between
        steps, such as `validation`, it does not count at all.
        """
        later = self.after_warm_up(column) - self.after_warm_up(PAUSED + column)
        if column in BETWEEN_BUCKETS:
            return later
        first = self.seconds(column) - self.after_warm_up(column)
        later_occurrences = self.digest.rows_with[column]
        average = later / max(1, later_occurrences)
        return later + min(first, average)

    def severity(self, seconds: float) -> Severity | None:
        """Return the severity of a recurring cost, or None if it is too small to mention."""
        if self.is_costly(seconds):
            return "warning"
        return "note" if self.is_notable(seconds) else None

    def severity_in_validation(self, seconds: float) -> Severity | None:
        """Return the severity of a cost in validation. A large part of a costly validation is at least a note."""
        if self.is_costly(seconds):
            return "warning"
        whole = self.recurring("validation")
        return "note" if self.is_costly(whole) and seconds >= _NOTED_SHARE_OF_VALIDATION * whole else None

    def is_costly(self, seconds: float) -> bool:
        """Tell whether a loss of that many seconds is worth a warning."""
        least = max(_MIN_WARNED_SECONDS, _MIN_WARNED_SECONDS_PER_STEP * self.steps)
        return seconds >= max(least, MIN_SHARE_OF_RUN * self.wall, _WARNING_SHARE_OF_TRAINING * self.training)

    def is_notable(self, seconds: float) -> bool:
        """Tell whether a loss of that many seconds is worth a note."""
        return seconds >= max(_MIN_NOTED_SECONDS, MIN_SHARE_OF_RUN * self.wall)

    def share(self, seconds: float) -> str:
        """Format seconds as a share of the run, as in "12% of the run"."""
        return f"{min(1, seconds / self.wall):.0%} of the run"

    def per_step(self, seconds: float) -> str:
        """Format seconds as the mean duration in a step."""
        return duration(seconds / self.steps)
