"""The summary for a terminal, within 80 columns."""

from typing import TYPE_CHECKING, Any

from lightning_steptime.formatting import byte_size, counted, duration, lr_lines, name_line, printable, wrap
from lightning_steptime.record.buckets import BETWEEN_BUCKETS, STEP_BUCKETS
from lightning_steptime.record.endings import COMPLETE, RUNNING, UNKNOWN, describe_ending
from lightning_steptime.report.submodules import leading, totals_of

if TYPE_CHECKING:
    from lightning_steptime.report.model import Report

CLOCKS = {
    "host": "host (monotonic)",
    "events": "device events (the GPU's own timeline)",
    "blocking": "host, after waiting for the device at each boundary",
}
SHOWN_LINES = 4
_COMPUTE = ("forward", "backward")
_SHOWN_SHARE = 0.05
_NAME_WIDTH = 24
_SHOWN_METRICS = 5
_LINE_OVER_MODULE = 1.5  # a line that calls the submodule has a little more time, and says less
_PATH_WIDTH = 45
_SHORT_STAGE_S = 2.0


def headline(report: "Report") -> str:
    text = f"{counted(report.steps, 'step')} in {duration(report.wall_seconds)}"
    if report.stage != "fit":
        text = f"{report.stage}, {text}"
    if report.world_size > 1:
        text += f" on {report.world_size:,} ranks"
    if report.ending not in (None, COMPLETE):
        text += f"; it {describe_ending(printable(str(report.ending)))}"
    return text


def verdict(report: "Report") -> str:
    """Return what the run's findings come to. A run that did not finish is never said to have no problem."""
    if serious := [finding.code for finding in report.findings if finding.serious]:
        return f"{counted(len(serious), 'problem')} found: {', '.join(dict.fromkeys(serious))}."
    if not report.steps or not report.wall_seconds:
        return "No step was timed."
    timing = [finding for finding in report.findings if finding.traits.is_timing]
    noted = dict.fromkeys(finding.code for finding in timing if finding.traits.in_verdict)
    notes = f"the {'notes' if len(noted) > 1 else 'note'} on {', '.join(noted)}"
    if report.ending not in (None, COMPLETE, RUNNING):
        opening = "The record has no end." if report.ending == UNKNOWN else "The run did not finish."
        return f"{opening} See also {notes}." if noted else f"{opening} Up to there it was {_bound_by(report)}."
    so_far = " so far" if report.ending == RUNNING else ""
    if noted:
        return f"No serious problem found{so_far}, but see {notes}."
    return f"No problem found{so_far}. The run is {_bound_by(report)}."


def _bound_by(report: "Report") -> str:
    seconds = {name: each - report.paused_seconds.get(name, 0) for name, each in report.seconds.items()}
    seconds["logging"] = seconds.get("logging", 0) - report.own_seconds
    parts = {f"`{name}`": each for name, each in seconds.items() if name not in _COMPUTE}
    parts["the model's compute"] = sum(seconds.get(name, 0) for name in _COMPUTE)
    parts["garbage collection or compiling"] = sum(report.paused_seconds.values())
    largest = max(parts, key=parts.__getitem__)
    text = f"bound by {largest}: {parts[largest] / report.wall_seconds:.0%} of its time"
    if largest != "the model's compute":
        return text
    places = [(share, f"in `{path}`") for share, path in costliest_modules(report)[:1]]
    by_line: dict[str, float] = {}
    for share, bucket, line in costliest_lines(report):
        if bucket in _COMPUTE and not line.get("and_after"):
            by_line[line["location"]] = by_line.get(line["location"], 0) + share
    places += [(share / _LINE_OVER_MODULE, f"at {location}") for location, share in by_line.items()]
    return f"{text}, most of all {max(places)[1]}" if places else text


def closing_text(report: "Report") -> str:
    """Return what is printed when a stage ends: the summary, or one line if the stage was short and has no news."""
    is_quiet = report.ending == COMPLETE and not (report.findings or report.notes or report.sections)
    if is_quiet and report.wall_seconds < _SHORT_STAGE_S:
        lrs = "\n".join(map(printable, lr_lines(report.lr_curves)))
        return f"\nlightning-steptime: {headline(report)}. No problem found. {lrs}".rstrip() + "\n"
    return f"\n{summary(report)}\n"


def summary(report: "Report") -> str:
    """Return the verdict, the findings, the table, the costliest lines and the notes."""
    blocks = [f"lightning-steptime: {headline(report)}\n{wrap(verdict(report))}", *map(str, report.findings)]
    if report.wall_seconds:
        blocks.append("\n".join(_table(report)))
    if modules := costliest_modules(report):
        blocks.append("\n".join(_module_table(report, modules)))
    if costliest := costliest_lines(report)[:SHOWN_LINES]:
        named = [f"{share:.0%} {bucket}: {name_line(line)}" for share, bucket, line in costliest]
        blocks.append("\n".join(["Your costliest lines, as shares of the run", *(wrap(text, "  ") for text in named)]))
    return "\n\n".join([*blocks, "\n".join(map(wrap, footer(report)))])


def footer(report: "Report") -> list[str]:
    return [
        *report.notes,
        *lr_lines(report.lr_curves),
        *throughput(report),
        *device_use(report),
        *memory_use(report),
        *_rank_spread(report),
        f"Clock: {CLOCKS.get(report.clock, report.clock)}.",
    ]


def costliest_modules(report: "Report") -> list[tuple[float, str]]:
    """Return the few submodules that matter, each after its share of the run."""
    times = totals_of(report.modules)
    paths = leading(times, sum(report.seconds.get(name, 0) for name in _COMPUTE))
    return [
        (times[path] / report.wall_seconds, path) for path in paths if times[path] >= _SHOWN_SHARE * report.wall_seconds
    ]


def _module_table(report: "Report", modules: list[tuple[float, str]]) -> list[str]:
    rows = [["Your costliest submodules", "share", *_COMPUTE]]
    for share, path in modules:
        name = printable(path)
        name = name if len(name) <= _PATH_WIDTH else "..." + name[3 - _PATH_WIDTH :]
        seconds = report.modules[path]
        rows.append(
            [f"  {name}", f"{share:.1%}", *(duration(seconds[each]) if each in seconds else "" for each in _COMPUTE)]
        )
    return [(name.ljust(_PATH_WIDTH + 2) + "".join(cell.rjust(11) for cell in cells)).rstrip() for name, *cells in rows]


def costliest_lines(report: "Report") -> list[tuple[float, str, dict[str, Any]]]:
    """Return the costliest lines, each after its share of the run and its bucket.

    A line that only calls the model says less than the submodules do, and is left out.
    """
    seconds = report.seconds | {name: each for name, each in report.host_seconds.items() if name not in _COMPUTE}
    calls_model = {
        line["location"]
        for line in report.lines.get("forward", ())
        if line.get("call", "").endswith("Module.__call__") and _calls_whole_model(report, line["share"])
    }
    lines = [
        (line["share"] * seconds.get(bucket, 0) / report.wall_seconds, bucket, line)
        for bucket in report.lines
        for line in report.lines[bucket]
        if bucket not in _COMPUTE or line["location"] not in calls_model
    ]
    return sorted((line for line in lines if line[0] >= _SHOWN_SHARE), key=lambda line: -line[0])


def _calls_whole_model(report: "Report", share: float) -> bool:
    """Tell whether a line has clearly more of `forward` than any of the submodules that are shown."""
    largest = max((report.modules[path]["forward"] for _, path in costliest_modules(report)), default=None)
    return largest is not None and share * report.seconds["forward"] > 1.15 * largest


def _table(report: "Report") -> list[str]:
    def line(name: str, *cells: str) -> str:
        name = printable(name)
        name = name if len(name) <= _NAME_WIDTH else name[: _NAME_WIDTH - 3] + "..."
        return (name.ljust(_NAME_WIDTH) + "".join(cell.rjust(11) for cell in cells)).rstrip()

    def cells(seconds: float, bucket: str = "") -> list[str]:
        spread = [duration(ms[bucket] / 1e3) if bucket in ms else "" for ms in (report.median_ms, report.p95_ms)]
        host = [duration(report.host_seconds[bucket])] if bucket in report.host_seconds else []
        return [duration(seconds), f"{seconds / report.wall_seconds:.1%}", *spread, *host]

    header = ["total", "share", "median", "p95"]
    if report.host_seconds:
        header.append("on host")
    lines = [line("", *header)]
    for title, buckets in (("step", STEP_BUCKETS), ("between steps", BETWEEN_BUCKETS)):
        if measured := {name: report.seconds[name] for name in buckets if name in report.seconds}:
            lines.append(line(title, *cells(sum(measured.values()), title)))
        for name, seconds in measured.items():
            lines.append(line(f"  {name}", *cells(seconds, name)))
            lines += [line(f"    {part}", *cells(each)) for part, each in parts_of(report, name).items()]
    if report.sections:
        lines.append("sections (within the above)")
        lines += [line(f"  {name}", *cells(seconds)) for name, seconds in report.sections.items()]
    if report.optimizers:
        lines.append("optimizers, each with its forward and backward")
        lines += [line(f"  {name}", *cells(seconds)) for name, seconds in report.optimizers.items()]
    if report.metrics:
        costliest = sorted(report.metrics.items(), key=lambda item: -item[1])
        lines.append("metrics (within the above)")
        lines += [line(f"  {_cut_at_start(name)}", *cells(seconds)) for name, seconds in costliest[:_SHOWN_METRICS]]
        if rest := costliest[_SHOWN_METRICS:]:
            lines.append(line(f"  {len(rest)} more", *cells(sum(seconds for _, seconds in rest))))
    return lines


def parts_of(report: "Report", bucket: str) -> dict[str, float]:
    """Return the seconds that a table shows under a bucket, by name."""
    if bucket == "validation":
        return report.validation
    parts = {}
    if bucket == "logging" and report.own_seconds:
        parts["lightning-steptime"] = report.own_seconds
    paused = report.paused_seconds.get(bucket, 0)
    if paused > _SHOWN_SHARE * report.wall_seconds:
        parts["gc or compiling"] = paused
    return parts


def throughput(report: "Report") -> list[str]:
    rate = report.samples_per_s.get("whole_run")
    if not rate:
        return []
    digits = 1 if rate < 100 else 0
    return [f"{rate:,.{digits}f} samples/s over the whole run, set-up included."]


def device_use(report: "Report") -> list[str]:
    lines = []
    if (idle := report.device.get("idle_seconds")) is not None and report.wall_seconds:
        bucket = max(report.device["idle_by_bucket"], key=report.device["idle_by_bucket"].get)
        mostly = f", mostly in `{bucket}`" if idle >= 0.01 * report.wall_seconds else ""
        lines.append(
            f"The GPU was idle for at least {duration(idle)}, {idle / report.wall_seconds:.0%} of the run{mostly}."
        )
    if "mfu" in report.device:
        lines.append(f"MFU: the steps reached {report.device['mfu']:.1%} of the GPU's peak FLOPs.")
    return lines


def memory_use(report: "Report") -> list[str]:
    """Return a sentence on the peak of the host's and the GPU's memory, on the rank where each was highest."""
    parts = []
    for place, name in (("host", "on the host"), ("device", "on the GPU")):
        uses = {rank["rank"]: rank["memory"][place] for rank in report.ranks if place in rank.get("memory", ())}
        if not uses:
            continue
        rank = max(uses, key=lambda rank: uses[rank]["peak_bytes"])
        use = uses[rank]
        limit = f" of {byte_size(use['limit_bytes'])}" if "limit_bytes" in use else ""
        details = [f"rank {rank}"] if len(uses) > 1 else []
        if "workers_peak_bytes" in use:
            details.append(f"workers {byte_size(use['workers_peak_bytes'])}")
        if "peak_bucket" in use:
            details.append(f"in `{use['peak_bucket']}`")
        parts.append(f"{byte_size(use['peak_bytes'])}{limit} {name}" + (f" ({', '.join(details)})" if details else ""))
    return [f"Peak memory: {'; '.join(parts)}."] if parts else []


def _cut_at_start(name: str) -> str:
    """Shorten a metric's name from its start, since the metrics of a collection differ at the end."""
    return name if len(name) <= _NAME_WIDTH - 2 else "..." + name[5 - _NAME_WIDTH :]


def _rank_spread(report: "Report") -> list[str]:
    """Return a sentence on the least and the most `comm` among the ranks, if several measured it."""
    waits = {rank["rank"]: rank["seconds"]["comm"] for rank in report.ranks if "comm" in rank["seconds"]}
    if len(waits) < 2:
        return []
    least = min(waits, key=waits.__getitem__)
    most = max(waits, key=waits.__getitem__)
    return [
        f"The table is rank {report.ranks[0]['rank']}'s. `comm` runs from {duration(waits[least])} on rank {least} "
        f"to {duration(waits[most])} on rank {most}."
    ]
