"""Did the fix help? Two runs, side by side, with what is noise called noise."""

import math
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from lightning_steptime.faults import InputError
from lightning_steptime.formatting import duration, name_line, wrap
from lightning_steptime.record.buckets import BUCKETS, STEP_BUCKETS
from lightning_steptime.record.digest import Floats
from lightning_steptime.record.reader import Record
from lightning_steptime.report.loading import read_report
from lightning_steptime.report.model import Report
from lightning_steptime.report.series import read_series

_MIN_STEPS = 8
_BLOCKS = 10  # neighbouring steps are alike, so the error comes from the means of long blocks
_STANDARD_ERRORS = 3
_BETWEEN_RUNS = 0.03  # what two runs differ by, however steady each one is
_MOST_NOISE = 0.08
_ERROR_OF_ONE = 0.1  # of what happened only once, such as a single validation
_SLOWEST_MACHINE = 1.6
_EXPLAINED_SHARE = 0.3
_SHOWN_LINES = 4
_TOTAL = "total"


@dataclass(frozen=True)
class Change:
    """In milliseconds a step."""

    before: float | None
    after: float | None
    change: float
    uncertainty: float
    verdict: str


@dataclass(frozen=True)
class Comparison:
    """What changed from one run to another."""

    total: Change
    buckets: dict[str, Change]
    samples_per_s: dict[str, float | None]
    slowdown_percent: float
    uncertainty_percent: float
    """Like the slowdown, in time a sample where both runs know their batch size, and else in time a step."""
    findings_gone: list[str]
    findings_new: list[str]
    differences: list[str]
    notes: list[str]
    lines: list[dict[str, Any]]
    """Those that changed most, each with its bucket, and its ``before`` and ``after`` in milliseconds a step."""
    metrics: dict[str, dict[str, float]]

    def exceeds(self, percent: float) -> bool:
        return self.slowdown_percent - self.uncertainty_percent > percent

    def gate(self, percent: float) -> str:
        if self.exceeds(percent):
            worst = max(self.buckets, key=lambda name: self.buckets[name].change)
            where = f", most of all in `{worst}`" * (self.buckets[worst].verdict == "slower")
            return f"Gate failed: slower by over {percent:g}% beyond noise{where}."
        passed = f"Gate passed: not slower by over {percent:g}% beyond noise."
        if self.slowdown_percent > percent:
            passed += f" These runs can show only a slowdown of over {percent + self.uncertainty_percent:.0f}%."
        return passed

    def to_dict(self) -> dict[str, Any]:
        return {"format": 1, **asdict(self)}

    def __str__(self) -> str:
        size = f"{abs(self.slowdown_percent):.1f}% ± {self.uncertainty_percent:.1f}%"
        unit = "sample" if all(self.samples_per_s.values()) else "step"
        if abs(self.slowdown_percent) <= self.uncertainty_percent:
            head = f"No change beyond noise: {size} {'more' if self.slowdown_percent > 0 else 'less'} time a {unit}."
        else:
            head = (
                f"Slower: {size} more time a {unit}."
                if self.slowdown_percent > 0
                else f"Faster: {size} less time a {unit}."
            )
        lines = [head, "", _line("per step", "before", "after", "change", "uncertainty", "")]
        for name, row in {**self.buckets, _TOTAL: self.total}.items():
            values = ["-" if ms is None else duration(ms / 1e3) for ms in (row.before, row.after)]
            change = "+" * (row.change >= 0) + duration(row.change / 1e3)
            lines.append(_line(name, *values, change, f"± {duration(row.uncertainty / 1e3)}", row.verdict))
        lines.append("")
        changed = [(f"In `{line['bucket']}`, {name_line(line)}", line) for line in self.lines]
        changed += [(f"The metric {name}", ms) for name, ms in self.metrics.items()]
        lines += [
            wrap(f"{what} went from {duration(ms['before'] / 1e3)} to {duration(ms['after'] / 1e3)} a step.")
            for what, ms in changed
        ]
        if unit == "sample":
            before, after = self.samples_per_s.values()
            lines.append(
                wrap(f"Samples/s after warm-up, with the time between steps: {before:,.1f}, then {after:,.1f}.")
            )
        lines += [
            wrap(f"Findings {what}: {', '.join(codes)}.")
            for what, codes in (("gone", self.findings_gone), ("new", self.findings_new))
            if codes
        ]
        return "\n".join([*lines, *map(wrap, self.differences + self.notes)])


class _Side:
    """One run's mean milliseconds a step, and their standard errors, without warm-up."""

    def __init__(self, record: Record) -> None:
        self.report: Report = read_report(record)
        series = read_series(record)
        if series.count < _MIN_STEPS:
            raise InputError(f"{record.location} has {series.count} steps, and a comparison needs {_MIN_STEPS}.")
        self.warm_up = max(2, min(series.count // 10, 50))
        steps = series.count - self.warm_up
        in_steps = {name: seconds[self.warm_up :] * 1e3 for name, seconds in series.buckets().items()}
        self.ms = {name: float(values.mean()) for name, values in in_steps.items()}
        self.medians = {name: float(np.median(values)) for name, values in in_steps.items()}
        self.errors = {name: _block_error(values) for name, values in in_steps.items()}
        variance = _block_error(np.sum(list(in_steps.values()), axis=0)) ** 2
        # What comes after the last step is teardown, apart from the last validation and checkpoint.
        # In another stage it is the work on the results, such as computing the metrics.
        place = series.gaps["steps_before"]
        for name in BUCKETS:
            last = series.count - (name in STEP_BUCKETS and self.report.stage == "fit")
            ms = series.gaps.get(name, place * np.nan)[(place > self.warm_up) & (place <= last)] * 1e3
            if len(ms := ms[~np.isnan(ms)]) and name != "setup":
                error = float(ms.std(ddof=1) * math.sqrt(len(ms)) if len(ms) > 1 else _ERROR_OF_ONE * ms[0]) / steps
                self.ms[name] = self.ms.get(name, 0) + float(ms.sum()) / steps
                self.errors[name] = math.hypot(self.errors.get(name, 0), error)
                variance += error**2
        self.ms[_TOTAL], self.errors[_TOTAL] = sum(self.ms.values()), math.sqrt(variance)
        if not self.ms[_TOTAL] > 0:
            raise InputError(f"{record.location} has no measured time to compare.")
        samples = series.steps.get("samples", np.full(series.count, np.nan))[self.warm_up :]
        is_sized = not np.isnan(samples).any() and samples.any()
        self.batch_size = int(np.median(samples)) if is_sized else None
        replicas = self.report.settings.get("replicas", 1)
        self.rate = float(samples.mean()) * replicas / self.ms[_TOTAL] * 1e3 if is_sized else None

    def traits(self) -> dict[str, Any]:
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
        """By file, function and call, since an edit moves the line numbers."""
        lines: dict[tuple[str, ...], dict[str, Any]] = {}
        for line in self.report.lines.get(bucket, ()):
            key = line["location"].rpartition(":")[0].rpartition("/")[2], line["function"], line.get("call", "")
            entry = lines.setdefault(key, {name: line[name] for name in line if name != "share"} | {"ms": 0.0})
            entry["ms"] += line["share"] * self.ms.get(bucket, 0)
        return lines

    def problems(self) -> list[str]:
        return list(dict.fromkeys(f.code for f in self.report.findings if f.serious))


def compare(*records: Record, allow_slower_machine: bool = False) -> Comparison:
    before, after = map(_Side, records)
    notes = [f"The first {before.warm_up} and {after.warm_up} steps, and setup, are left out as warm-up."]
    differences = [
        f"The runs differ in {trait}: {old} before, {new} after."
        for (trait, old), new in zip(before.traits().items(), after.traits().values(), strict=True)
        if old != new
    ]
    shift = 0.0 if differences else _common_shift(before, after)
    machine = shift * allow_slower_machine
    step_ratio = after.ms[_TOTAL] / before.ms[_TOTAL]
    if machine or shift > (max(step_ratio, 1 / step_ratio) - 1) * _EXPLAINED_SHARE:
        choice = "That counts as noise." if machine else "--allow-slower-machine would count that as noise."
        notes.append(f"All buckets moved by about {shift:.0%}, as when a machine's speed changes. {choice}")

    def change(name: str) -> Change:
        old, new = before.ms.get(name), after.ms.get(name)
        (fast, steady), (_, unsteady) = sorted(
            (side.ms.get(name, 0), side.errors.get(name, 0)) for side in (before, after)
        )
        # A slowdown in part of a run makes that run look noisy, and must not excuse itself by it.
        error = math.hypot(steady, min(unsteady, max(2 * steady, _MOST_NOISE * fast)))
        difference = (new or 0) - (old or 0)
        uncertainty = _STANDARD_ERRORS * error + (_BETWEEN_RUNS + machine) * min(old or 0, new or 0)
        is_noise = abs(difference) <= max(uncertainty, before.ms[_TOTAL] / 100)
        return Change(
            old, new, difference, uncertainty, "noise" if is_noise else "slower" if difference > 0 else "faster"
        )

    total = change(_TOTAL)
    ratio = before.rate / after.rate if before.rate and after.rate else step_ratio
    buckets = {name: change(name) for name in BUCKETS if name in before.ms or name in after.ms}
    return Comparison(
        total=total,
        buckets=buckets,
        lines=_changed_lines(before, after, buckets),
        metrics=_changed_metrics(before, after, machine),
        samples_per_s={"before": before.rate, "after": after.rate},
        slowdown_percent=100 * (ratio - 1),
        uncertainty_percent=100 * total.uncertainty / before.ms[_TOTAL] * ratio / step_ratio,
        findings_gone=[code for code in before.problems() if code not in after.problems()],
        findings_new=[code for code in after.problems() if code not in before.problems()],
        differences=differences,
        notes=[
            *notes,
            *(f"Before: {note}" for note in before.report.notes),
            *(f"After: {note}" for note in after.report.notes),
        ],
    )


def _changed_lines(before: _Side, after: _Side, buckets: dict[str, Change]) -> list[dict[str, Any]]:
    """Lines come from a few steps, so only those count that explain much of a bucket's change."""
    changed = []
    for bucket, change in buckets.items() if before.report.lines and after.report.lines else ():
        old, new = before.lines(bucket), after.lines(bucket)
        for key, line in (old | new).items() if change.verdict != "noise" else ():
            first, second = (lines[key]["ms"] if key in lines else 0.0 for lines in (old, new))
            if (second - first) / change.change >= _EXPLAINED_SHARE:
                named = {name: line[name] for name in line if name != "ms"}
                changed.append({"bucket": bucket, **named, "before": first, "after": second})
    return sorted(changed, key=lambda line: -abs(line["after"] - line["before"]))[:_SHOWN_LINES]


def _changed_metrics(before: _Side, after: _Side, machine: float) -> dict[str, dict[str, float]]:
    if not (before.report.host and after.report.host):  # version 0.1 timed no metric
        return {}
    changed = {}
    for name in before.report.metrics | after.report.metrics:
        old, new = (1e3 * side.report.metrics.get(name, 0) / side.report.steps for side in (before, after))
        if abs(new - old) > max(_BETWEEN_RUNS * before.ms[_TOTAL], (_EXPLAINED_SHARE + machine) * min(old, new)):
            changed[name] = {"before": old, "after": new}
    return changed


def _block_error(values: Floats) -> float:
    means = [block.mean() for block in np.array_split(values, min(_BLOCKS, len(values)))]
    return float(np.std(means, ddof=1) / math.sqrt(len(means)))


def _common_shift(before: _Side, after: _Side) -> float:
    """A change in code moves some buckets; a change in the machine moves all, Lightning's own loop among them."""
    ratios = np.array(
        [after.medians[name] / ms for name, ms in before.medians.items() if ms and after.medians.get(name)]
    )
    if len(ratios) < 4 or not ((ratios > 1 + _BETWEEN_RUNS).all() or (ratios < 1 - _BETWEEN_RUNS).all()):
        return 0.0
    own_loop = after.medians.get("other", 1) / (before.medians.get("other") or 1) or 1
    typical, own_loop = (max(ratio, 1 / ratio) for ratio in (float(np.median(ratios)), own_loop))
    return min(typical, 1.1 * own_loop, _SLOWEST_MACHINE) - 1


def _line(name: str, *cells: str) -> str:
    return (
        name.ljust(14) + "".join(cell.rjust(13) for cell in cells[:4]) + "".join(f"  {cell}" for cell in cells[4:])
    ).rstrip()
