"""A comparison of two runs, for a terminal."""

from lightning_steptime.formatting import duration, name_line, wrap
from lightning_steptime.report.compare import Breakdown, Comparison, Slowdown

_MACHINE_CAUSES = {"core_wait": "waiting for a core", "host": "another host", "processor": "another processor"}


def comparison_text(comparison: Comparison) -> str:
    """Return the verdict, the table, and the remarks below it."""
    unit = "sample" if comparison.per_sample else "step"
    shown = comparison.per_sample or comparison
    changed = [(f"In `{line['bucket']}`, {name_line(line)}", line) for line in shown.lines]
    changed += [(f"The submodule {path}", ms) for path, ms in shown.modules.items()]
    changed += [(f"The metric {name}", ms) for name, ms in shown.metrics.items()]
    remarks = [
        f"{what} went from {_time(ms['before'], unit)} to {_time(ms['after'], unit)} a {unit}." for what, ms in changed
    ]
    before = comparison.samples_per_s["before"]
    after = comparison.samples_per_s["after"]
    if before and after:
        remarks.append(f"Samples/s after warm-up, with the time between steps: {before:,.1f}, then {after:,.1f}.")
    for what, codes in (("gone", comparison.findings_gone), ("new", comparison.findings_new)):
        if codes:
            remarks.append(f"Findings {what}: {', '.join(codes)}.")
    remarks += comparison.differences + comparison.notes
    return "\n".join([_verdict(comparison, unit), "", *_table(shown, unit), "", *map(wrap, remarks)])


def _verdict(comparison: Comparison, unit: str) -> str:
    verdict = _sentence(comparison.slowdown, unit)
    if comparison.incomplete:
        verdict = wrap(f"{' '.join(comparison.incomplete)} Only the steps up to there are compared.") + f"\n{verdict}"
    if comparison.without_stalls:
        verdict += "\n" + wrap(f"{_sentence(comparison.without_stalls, unit)[:-1]}, without the few that stalled.")
    if comparison.machine_causes:
        evidence = " and ".join(_MACHINE_CAUSES[cause] for cause in comparison.machine_causes)
        verdict += "\n" + wrap(f"The machine accounts for most of that: {evidence}.")
    return verdict


def _sentence(slowdown: Slowdown, unit: str) -> str:
    is_slower = slowdown.percent > 0
    size = f"{abs(slowdown.percent):.1f}% ± {slowdown.uncertainty_percent:.1f}%"
    change = f"{size} {'more' if is_slower else 'less'} time a {unit}"
    if abs(slowdown.percent) <= slowdown.uncertainty_percent:
        return f"No change beyond noise: {change}."
    return f"{'Slower' if is_slower else 'Faster'}: {change}."


def _table(breakdown: Breakdown, unit: str) -> list[str]:
    lines = [_line(f"per {unit}", ["before", "after", "change", "uncertainty"], "")]
    for name, row in {**breakdown.buckets, "total": breakdown.total}.items():
        values = ["-" if ms is None else _time(ms, unit) for ms in (row.before, row.after)]
        sign = "+" if row.change >= 0 else ""
        change = sign + _time(row.change, unit)
        lines.append(_line(name, [*values, change, f"± {_time(row.uncertainty, unit)}"], row.verdict))
    return lines


def _time(ms: float, unit: str) -> str:
    """Format milliseconds. A sample's part of a bucket is often far below one, and is then given in microseconds."""
    if unit == "sample" and abs(ms) < 0.9995:  # more would round to 1,000 µs
        return duration(ms).replace("ms", "µs")  # ``duration`` takes seconds, so its unit is 1,000 times too large
    return duration(ms / 1e3)


def _line(name: str, cells: list[str], verdict: str) -> str:
    numbers = "".join(cell.rjust(13) for cell in cells)
    return f"{name:<14}{numbers}  {verdict}".rstrip()
