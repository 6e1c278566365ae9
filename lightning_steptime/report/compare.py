"""Compares two recorded runs for the `compare` command: did a fix help, or did a change slow training down?

Two runs of the same code never take the same time, so the task is to tell real changes from noise:

1. ``_RunTimes`` reduces each run to its mean time per step in each bucket (a phase such as `data`), with an error.
2. ``_change`` calls a difference real if it is larger than those errors, and the usual scatter of runs, can explain.
3. ``MachineChange`` says whether a busier or different machine accounts for the difference.
4. Unless the machine does, the source lines, submodules and metrics that changed most are named.

If the runs' steps hold different numbers of samples, the overall verdict is on the time per sample.
"""

import copy
import math
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightning_steptime.errors import InputError
from lightning_steptime.formatting import printable
from lightning_steptime.record.buckets import BUCKETS, COMPUTE_BUCKETS, STEP_BUCKETS
from lightning_steptime.record.core_waits import core_wait_share
from lightning_steptime.record.digest import Floats
from lightning_steptime.record.endings import COMPLETE, describe_ending
from lightning_steptime.record.reader import Record
from lightning_steptime.report.loading import read_report, reading
from lightning_steptime.report.machine import Conditions, MachineChange
from lightning_steptime.report.model import Report
from lightning_steptime.report.series import Series, read_series
from lightning_steptime.report.submodules import leading

_MIN_STEPS = 8
_BLOCKS = 10  # neighbouring steps are alike, so the error comes from the means of long blocks
_STANDARD_ERRORS = 3  # a change within this many is noise
BETWEEN_RUNS = 0.03  # the share by which two runs of the same code differ, however steady each one is
_MOST_NOISE = 0.08  # a share of the faster run's time; ``_change`` caps the slower run's error with it
_ERROR_OF_ONE = 0.1  # the relative error assumed for what happened only once, such as a single validation
_EXPLAINED_SHARE = 0.3  # a line is shown if it has this share of its bucket's change
_MODULE_SHARE = 0.2  # a submodule is shown if it has this share of the change in the model's compute
_METRIC_CHANGE = 0.3  # a metric is shown only if its own time has changed by over this share
_SHOWN_LINES = 4
# A stall is a rare step that takes many times the median. A few of them make a run's mean very uncertain.
_STALL_FACTOR = 5
_MOST_STALLED_STEPS = 0.05  # a share of the steps; if more are that long, none counts as a stall
_NOTABLE_STALL_SHARE = 0.1  # of the steps' time; less is the ordinary noise of a machine
_TOTAL = "total"  # the key for the sum of all buckets
# The warm-up that is left out is a tenth of the steps, within these limits.
_LEAST_WARM_UP = 2
_MOST_WARM_UP = 50


@dataclass(frozen=True)
class Change:
    """One row of the comparison's table, in milliseconds a step or a sample."""

    before: float | None  # None if that run has no such bucket
    after: float | None
    change: float
    uncertainty: float  # a change within this is noise
    verdict: str  # "slower", "faster" or "noise"


@dataclass(frozen=True)
class Slowdown:
    """How much longer the later run takes, in percent of the earlier one."""

    percent: float
    uncertainty_percent: float
    """A change within this is noise."""
    error_percent: float
    """The standard error."""
    excused_percent: float
    """What ``--allow-slower-machine`` puts down to the machine."""

    def exceeds(self, limit_percent: float) -> bool:
        return self.percent - self.uncertainty_percent > limit_percent

    def is_faster(self) -> bool:
        return self.percent + self.uncertainty_percent < 0


@dataclass(frozen=True)
class Breakdown:
    """The changes in time, all in one unit: milliseconds a step, or milliseconds a sample."""

    total: Change
    buckets: dict[str, Change]
    lines: list[dict[str, Any]]
    """The lines that changed most, each with its bucket, its ``before`` and its ``after``."""
    metrics: dict[str, dict[str, float]]
    modules: dict[str, dict[str, float]]


@dataclass(frozen=True)
class Comparison(Breakdown):
    """What changed from one run to another. The inherited breakdown is in milliseconds a step."""

    per_sample: Breakdown | None
    """The breakdown by the sample, if the runs' steps hold different numbers of samples."""
    samples_per_s: dict[str, float | None]
    slowdown: Slowdown
    """The overall change: by the sample if both runs know their batch size, and otherwise by the step."""
    without_stalls: Slowdown | None
    """The same without the rare steps that stalled, if those take a notable part of either run."""
    incomplete: list[str]
    """A sentence for each run that did not complete."""
    core_wait_share: dict[str, float | None]
    """For "before" and "after", the share of the time in which training was ready to run but had no CPU core."""
    machine_causes: list[str]
    """The evidence by which the machine accounts for most of the change."""
    findings_gone: list[str]
    """The codes of the earlier run's warnings and errors that the later run does not have even as a note."""
    findings_new: list[str]
    """The codes of the later run's warnings and errors that were at most a note in the earlier run."""
    differences: list[str]
    """A sentence for each setting, such as the batch size, by which the runs do different work."""
    notes: list[str]

    def to_dict(self) -> dict[str, Any]:
        data = asdict(self)
        slowdown = data.pop("slowdown")
        whole = {"slowdown_percent": slowdown["percent"], "uncertainty_percent": slowdown["uncertainty_percent"]}
        return {"format": 1, **data, **whole}


class _RunTimes:
    """One run's mean milliseconds a step (``ms``) and their standard errors (``errors``), by bucket and in total.

    The warm-up steps and `setup` are left out. Time between steps, such as validation, is spread over the steps.
    """

    def __init__(self, record: Record, report: Report, series: Series, with_stalls: bool = True) -> None:
        """``record`` is the stored run, ``report`` its summary, and ``series`` has its times step by step."""
        self.report = report
        if series.count < _MIN_STEPS:
            raise InputError(f"{record.location} has {series.count} steps, and a comparison needs {_MIN_STEPS}.")
        self.warm_up = max(_LEAST_WARM_UP, min(series.count // 10, _MOST_WARM_UP))
        step_ms = {name: seconds[self.warm_up :] * 1e3 for name, seconds in series.buckets().items()}
        stalled = _stalled(np.sum(list(step_ms.values()), axis=0))
        self.has_stalls = _are_stalls_notable(step_ms, stalled)
        if not with_stalls:
            step_ms = {name: values[~stalled] for name, values in step_ms.items()}
        self.conditions = self._machine_conditions(record, step_ms)

        self.ms = {name: float(values.mean()) for name, values in step_ms.items()}
        self.errors = {name: _block_error(values) for name, values in step_ms.items()}
        # The buckets of one step may rise and fall together, so the total's error comes from the whole steps' times.
        self._add_gaps_and_total(series, error_of_steps=_block_error(np.sum(list(step_ms.values()), axis=0)))
        if not self.ms[_TOTAL] > 0:
            raise InputError(f"{record.location} has no measured time to compare.")

        samples = series.steps.get("samples", np.full(series.count, np.nan))[self.warm_up :]  # on this rank
        is_sized = not np.isnan(samples).any() and samples.any()
        self.batch_size = int(np.median(samples)) if is_sized else None
        replicas = self.report.settings.get("replicas", 1)  # the number of ranks that read different data
        self.samples_per_step = float(samples.mean()) * replicas if is_sized else None
        self.samples_per_s: float | None = None
        if self.samples_per_step:
            self.samples_per_s = self.samples_per_step / self.ms[_TOTAL] * 1e3
        # Each metric's milliseconds a step. The report has only their totals, so these include the warm-up.
        self.metrics = {name: seconds * 1e3 / self.report.steps for name, seconds in self.report.metrics.items()}

    def _machine_conditions(self, record: Record, step_ms: dict[str, Floats]) -> Conditions:
        """Return what the run shows of its machine: the waits for a CPU core, and each bucket's median time."""
        medians = {name: float(np.median(values)) for name, values in step_ms.items()}
        with reading(record):  # turns an error from a damaged record into a message for the user
            share = core_wait_share(record.lead.facts, self.warm_up)
        return Conditions(self.report, share, medians)

    def _add_gaps_and_total(self, series: Series, error_of_steps: float) -> None:
        """Spread the time between steps over the steps, and then enter the total, in ``ms`` and ``errors``.

        Two validations of 500 ms in 100 steps add 10 ms a step. The errors of such time are taken to be independent of
        the steps' errors, so the variances add up.
        """
        variance = error_of_steps**2
        steps = series.count - self.warm_up
        for name in BUCKETS:
            ms = self._between_steps(series, name)
            if len(ms) and name != "setup":
                error = _error_of_sum(ms) / steps
                self.ms[name] = self.ms.get(name, 0) + float(ms.sum()) / steps
                self.errors[name] = math.hypot(self.errors.get(name, 0), error)
                variance += error**2
        self.ms[_TOTAL] = sum(self.ms.values())
        self.errors[_TOTAL] = math.sqrt(variance)

    def _between_steps(self, series: Series, bucket: str) -> Floats:
        """Return a bucket's milliseconds each time that it occurred between two steps, after warm-up."""
        if bucket not in series.gaps:
            return np.empty(0)
        # After a fit's last step, time in a step's bucket such as `callbacks` is teardown, and is left out.
        # The last validation and checkpoint do count. So does all that follows the last step of another stage, since
        # that is the work on the results, such as computing the metrics.
        last = series.count
        if bucket in STEP_BUCKETS and self.report.stage == "fit":
            last -= 1
        steps_before = series.gaps["steps_before"]
        ms = series.gaps[bucket][(steps_before > self.warm_up) & (steps_before <= last)] * 1e3
        return ms[~np.isnan(ms)]

    def divided_by(self, samples: float) -> "_RunTimes":
        """Return the same run in milliseconds a sample."""
        side = copy.copy(self)
        side.ms = {name: ms / samples for name, ms in self.ms.items()}
        side.errors = {name: ms / samples for name, ms in self.errors.items()}
        side.metrics = {name: ms / samples for name, ms in self.metrics.items()}
        return side

    def traits(self) -> dict[str, Any]:
        """Return the settings in which two runs must agree to be doing the same work."""
        report = self.report
        return {
            "stage": report.stage,
            "batch size (samples a step on each rank)": self.batch_size,
            "world size": report.world_size,
            "device": report.settings.get("device"),
            "precision": report.settings.get("precision"),
            "clock": report.clock,
        }

    def lines(self, bucket: str) -> dict[tuple[str, ...], dict[str, Any]]:
        """Return a bucket's source lines, each with its milliseconds under "ms".

        The report gives a line's ``share`` of its bucket, and its ``location``, such as "src/model.py:42". An edit
        moves the line numbers, so the key is the file's name, the function, and the costliest call that the line makes.
        """
        lines: dict[tuple[str, ...], dict[str, Any]] = {}
        for line in self.report.lines.get(bucket, ()):
            path = line["location"].rpartition(":")[0]
            file_name = path.rpartition("/")[2]
            key = file_name, line["function"], line.get("call", "")
            if key not in lines:
                lines[key] = {name: line[name] for name in line if name != "share"}
                lines[key]["ms"] = 0.0
            lines[key]["ms"] += line["share"] * self.ms.get(bucket, 0)
        return lines

    def modules(self) -> dict[str, float]:
        """Return the milliseconds of each submodule's forward and backward together, by the submodule's path.

        A submodule with 30% of the whole run's `forward` gets 30% of ``ms["forward"]``, and likewise for `backward`.
        """
        seconds = self.report.seconds
        return {
            path: sum(each / seconds[bucket] * self.ms.get(bucket, 0) for bucket, each in parts.items() if each)
            for path, parts in self.report.modules.items()
        }

    def problems(self) -> list[str]:
        """Return the codes of the run's serious findings."""
        return list(dict.fromkeys(finding.code for finding in self.report.findings if finding.serious))


def compare(*records: Record, allow_slower_machine: bool = False) -> Comparison:
    """Compare two records, the earlier one first."""
    runs = [(record, read_report(record), read_series(record)) for record in records]
    before, after = (_RunTimes(*run) for run in runs)
    differences = _differences_in_work(before, after)
    ratio = _time_ratio(before, after)
    machine = MachineChange(before.conditions, after.conditions, same_work=not differences)
    # The allowance is a share of the faster run's time that counts as noise too, since the machine may have caused it.
    allowance = machine.allowance(ratio) if allow_slower_machine else 0.0
    by_sample = _by_sample(before, after)
    judged = by_sample or (before, after)
    # Ask without the allowance, so that the machine is named even for a change that the allowance excuses.
    has_changed = _change(*judged, _TOTAL, allowance=0.0).verdict != "noise"
    causes = machine.causes(ratio) if has_changed else []  # such as ["core_wait"]; empty if the machine is not to blame
    per_step = _breakdown(before, after, allowance, blames_code=not causes)
    per_sample = _breakdown(*by_sample, allowance, blames_code=not causes) if by_sample else None

    without_stalls = None
    if before.has_stalls or after.has_stalls:
        old, new = (_RunTimes(*run, with_stalls=False) for run in runs)
        without_stalls = _slowdown(*(_by_sample(old, new) or (old, new)), allowance)

    notes = machine.notes(ratio)
    if allowance:
        notes.append(f"With --allow-slower-machine, a change of {allowance:.0%} counts as noise.")
    notes.append(f"The first {before.warm_up} and {after.warm_up} steps, and setup, are left out as warm-up.")
    notes += [f"Before: {note}" for note in before.report.notes]
    notes += [f"After: {note}" for note in after.report.notes]
    return Comparison(
        **vars(per_step),
        per_sample=per_sample,
        samples_per_s={"before": before.samples_per_s, "after": after.samples_per_s},
        slowdown=_slowdown(*judged, allowance),
        without_stalls=without_stalls,
        incomplete=incomplete_runs(before.report, after.report),
        core_wait_share={"before": before.conditions.core_wait_share, "after": after.conditions.core_wait_share},
        machine_causes=causes,
        findings_gone=[code for code in before.problems() if all(each.code != code for each in after.report.findings)],
        findings_new=[code for code in after.problems() if code not in before.problems()],
        differences=differences,
        notes=notes,
    )


def _differences_in_work(before: _RunTimes, after: _RunTimes) -> list[str]:
    return [
        f"The runs differ in {trait}: {old} before, {new} after."
        for (trait, old), new in zip(before.traits().items(), after.traits().values(), strict=True)
        if old != new
    ]


def _time_ratio(before: _RunTimes, after: _RunTimes) -> float:
    """Return the later run's time over the earlier run's: for a sample if both know that, and otherwise for a step."""
    if before.samples_per_s and after.samples_per_s:
        return before.samples_per_s / after.samples_per_s
    return after.ms[_TOTAL] / before.ms[_TOTAL]


def incomplete_runs(before: Report, after: Report) -> list[str]:
    """Return a sentence for each run whose record does not show it to its end."""
    return [
        f"The {which} run {describe_ending(printable(str(report.ending)))}."
        for which, report in (("first", before), ("second", after))
        if report.ending != COMPLETE
    ]


def _stalled(step_ms: Floats) -> NDArray[np.bool_]:
    """Tell for each step whether it stalled. Long steps that come often are a part of the run's pace."""
    is_long = step_ms > _STALL_FACTOR * np.median(step_ms)
    is_rare = is_long.sum() <= max(1, _MOST_STALLED_STEPS * len(step_ms))
    return np.asarray(is_long & is_rare)


def _are_stalls_notable(step_ms: dict[str, Floats], stalled: NDArray[np.bool_]) -> bool:
    in_stalls = sum(values[stalled].sum() for values in step_ms.values())
    return bool(in_stalls > _NOTABLE_STALL_SHARE * sum(values.sum() for values in step_ms.values()))


def _slowdown(before: _RunTimes, after: _RunTimes, allowance: float) -> Slowdown:
    change = _change(before, after, _TOTAL, allowance)
    percent_per_ms = 100 / before.ms[_TOTAL]
    return Slowdown(
        percent=percent_per_ms * change.change,
        uncertainty_percent=percent_per_ms * change.uncertainty,
        error_percent=percent_per_ms * math.hypot(before.errors[_TOTAL], after.errors[_TOTAL]),
        excused_percent=percent_per_ms * allowance * min(before.ms[_TOTAL], after.ms[_TOTAL]),
    )


def _by_sample(before: _RunTimes, after: _RunTimes) -> tuple[_RunTimes, _RunTimes] | None:
    """Return both runs in time per sample if their steps hold different numbers of samples, and otherwise None."""
    old = before.samples_per_step
    new = after.samples_per_step
    if old and new and not math.isclose(old, new):
        return before.divided_by(old), after.divided_by(new)
    return None


def _breakdown(before: _RunTimes, after: _RunTimes, allowance: float, blames_code: bool) -> Breakdown:
    """Return each bucket's change. ``blames_code`` is false if the machine explains it, and then no code is named."""
    names = [name for name in BUCKETS if name in before.ms or name in after.ms]
    buckets = {name: _change(before, after, name, allowance) for name in names}
    return Breakdown(
        total=_change(before, after, _TOTAL, allowance),
        buckets=buckets,
        lines=_changed_lines(before, after, buckets) if blames_code else [],
        modules=_changed_modules(before, after, buckets) if blames_code else {},
        metrics=_changed_metrics(before, after, allowance) if blames_code else {},
    )


def _change(before: _RunTimes, after: _RunTimes, name: str, allowance: float) -> Change:
    """Judge the change in one bucket, or in the total.

    It is noise if it is within the uncertainty, or at most 1% of the earlier run's total. The uncertainty is the sum
    of the noise within the two runs, the usual difference between two runs, and the allowance.

    Take 100 ms before and 110 ms after, with standard errors of 0.6 and 0.8 ms, which combine to 1 ms. Without an
    allowance the uncertainty is 3 * 1 ms + 3% of 100 ms = 6 ms, so the change of 10 ms is "slower".
    """
    old = before.ms.get(name)
    new = after.ms.get(name)
    faster, slower = sorted((side.ms.get(name, 0), side.errors.get(name, 0)) for side in (before, after))
    fast, fast_error = faster
    _, slow_error = slower
    # A slowdown in only a part of a run gives that run a large error, which could make the slowdown pass for noise.
    # So the slower run's error counts only as far as the faster run's error or time makes it plausible.
    slow_error_cap = max(2 * fast_error, _MOST_NOISE * fast)
    error = math.hypot(fast_error, min(slow_error, slow_error_cap))
    difference = (new or 0) - (old or 0)
    uncertainty = _STANDARD_ERRORS * error + (BETWEEN_RUNS + allowance) * fast
    if abs(difference) <= max(uncertainty, before.ms[_TOTAL] / 100):
        return Change(old, new, difference, uncertainty, "noise")
    return Change(old, new, difference, uncertainty, "slower" if difference > 0 else "faster")


def _changed_lines(before: _RunTimes, after: _RunTimes, buckets: dict[str, Change]) -> list[dict[str, Any]]:
    """Return the lines that explain much of a bucket's change. Few steps are traced, so a small share is noise."""
    if not (before.report.lines and after.report.lines):
        return []
    changed = []
    for bucket, change in buckets.items():
        if change.verdict == "noise":
            continue
        old = before.lines(bucket)
        new = after.lines(bucket)
        # A key includes the line's costliest call, which may have changed. The line would then seem to be two lines.
        # So an old line without a match takes the key of an unmatched new line at the same location, if there is one.
        keys_by_location = {line["location"]: key for key, line in new.items() if key not in old}
        old = {key if key in new else keys_by_location.get(line["location"], key): line for key, line in old.items()}
        for key, line in (old | new).items():
            old_ms = old[key]["ms"] if key in old else 0.0
            new_ms = new[key]["ms"] if key in new else 0.0
            if (new_ms - old_ms) / change.change >= _EXPLAINED_SHARE:  # negative if the line moved against its bucket
                named = {name: line[name] for name in line if name != "ms"}
                changed.append({"bucket": bucket, **named, "before": old_ms, "after": new_ms})
    return sorted(changed, key=lambda line: -abs(line["after"] - line["before"]))[:_SHOWN_LINES]


def _changed_modules(before: _RunTimes, after: _RunTimes, buckets: dict[str, Change]) -> dict[str, dict[str, float]]:
    """Return the submodules that explain much of a change in the model's compute."""
    change = sum(
        buckets[name].change for name in COMPUTE_BUCKETS if name in buckets and buckets[name].verdict != "noise"
    )
    old = before.modules()
    new = after.modules()
    if not (change and old and new):
        return {}
    shares = {path: (new.get(path, 0) - old.get(path, 0)) / change for path in old | new}
    # A submodule's time includes its children's. `leading` picks the largest ones of which none contains another.
    largest = leading(shares, whole=1)
    paths = [path for path in largest if shares[path] >= _MODULE_SHARE]
    return {path: {"before": old.get(path, 0.0), "after": new.get(path, 0.0)} for path in paths}


def _changed_metrics(before: _RunTimes, after: _RunTimes, allowance: float) -> dict[str, dict[str, float]]:
    """Return the torchmetrics metrics whose time has changed by much, both for the metric and for the whole step."""
    if not (before.report.host and after.report.host):  # a record without a host is of version 0.1, which timed none
        return {}
    changed = {}
    for name in before.metrics | after.metrics:
        old = before.metrics.get(name, 0.0)
        new = after.metrics.get(name, 0.0)
        if abs(new - old) > max(BETWEEN_RUNS * before.ms[_TOTAL], (_METRIC_CHANGE + allowance) * min(old, new)):
            changed[name] = {"before": old, "after": new}
    return changed


def _error_of_sum(ms: Floats) -> float:
    """Return the standard error of the sum of some occasional costs."""
    if len(ms) == 1:
        return float(_ERROR_OF_ONE * ms[0])
    return float(ms.std(ddof=1) * math.sqrt(len(ms)))


def _block_error(values: Floats) -> float:
    """Return the standard error of the mean of some steps' times.

    The usual formula takes the steps to be independent, and is too small when slow steps come in streaks. So the steps
    are cut into long blocks, and the formula is applied to the blocks' means (the method of batch means).
    """
    means = [block.mean() for block in np.array_split(values, min(_BLOCKS, len(values)))]
    return float(np.std(means, ddof=1) / math.sqrt(len(means)))
