"""Finds time spent in torchmetrics' metrics, in whichever bucket (phase of the run) they were called.

A column is a recorded time. ``METRIC + "<name>/<part>"`` is one part of a metric's work, such as its updates, and
``IN_METRICS + bucket`` is all metrics' time in a bucket. Warm-up is all up to the end of the first step.

A result's ``claims`` are subtracted from ``run.unclaimed_seconds``, so that later rules do not report that time again.
"""

from collections import defaultdict

from lightning_steptime.diagnosis.accounting import MIN_SHARE_OF_RUN, Result, Run
from lightning_steptime.diagnosis.advice import in_users_terms
from lightning_steptime.findings import Finding, Severity
from lightning_steptime.formatting import duration
from lightning_steptime.record.buckets import IN_METRICS, METRIC, under

_CLEARLY_MORE = 1.2  # with less, the other metrics are not worth a sentence
_COUNTING_CLASSES = ("MulticlassStatScores", "MulticlassConfusionMatrix")
# For each part of a metric's work: its name in a finding's evidence, and its words in the message.
_PARTS = {
    "update": ("update", "its updates"),
    "forward": ("update", "giving a value for each batch"),
    "compute_per_batch": ("compute", "compute(), which is called for each batch"),
    "compute": ("compute", "compute()"),
    "sync": ("sync", "gathering its state from the other ranks"),
}


def slow_metrics(run: Run) -> list[Result]:
    """Find the metrics that are costly alone, or the costliest of several that are costly together."""
    by_name = _seconds_by_metric(run)
    totals = {name: sum(parts.values()) for name, parts in by_name.items()}
    together = sum(totals.values())
    if not together:
        return []
    results = []
    in_validation = run.after_warm_up(IN_METRICS + "validation")
    overall: Severity | None = "warning"
    if not run.is_costly(together):
        overall = run.severity_in_validation(min(together, in_validation))
    for position, name in enumerate(sorted(totals, key=totals.__getitem__, reverse=True)):
        seconds = totals[name]
        is_costly = run.is_costly(seconds)
        if is_costly:
            severity: Severity = "warning"
            claimed = seconds
        elif position == 0 and overall:  # the costliest is reported for all of them
            severity = overall
            claimed = together
        else:
            break
        part = max(_PARTS, key=lambda part: by_name[name].get(part, 0))
        part_name, part_words = _PARTS[part]
        seconds += _first_use(run, name)  # severity ignores warm-up, but the message must match the report's table
        message = f"The metric {name} takes {duration(seconds)}, {run.share(seconds)}, mostly in {part_words}."
        if not is_costly and together > _CLEARLY_MORE * seconds:
            message += f" All {len(totals)} metrics together take {run.share(together)}."
        cost = seconds if is_costly or seconds >= MIN_SHARE_OF_RUN * run.wall else together
        evidence = {"name": name, "part": part_name}
        finding = Finding("slow-metric", severity, message, _fix(run, name, part), evidence, cost)
        results.append(Result(finding, claims=_in_buckets(run, claimed)))
    return results


def _first_use(run: Run, name: str) -> float:
    """Return a metric's seconds up to the end of the first step."""
    columns = [METRIC + column for column in under(METRIC, run.digest.totals) if column.rpartition("/")[0] == name]
    return sum(run.seconds(column) - run.after_warm_up(column) for column in columns)


def _in_buckets(run: Run, seconds: float) -> dict[str, float]:
    """Divide seconds of the metrics' time among the buckets and hooks in which metrics were called."""
    share = seconds / sum(run.after_warm_up(METRIC + column) for column in under(METRIC, run.digest.totals))
    columns = under(IN_METRICS, run.digest.totals).keys() & run.unclaimed_seconds.keys()
    return {column: share * run.after_warm_up(IN_METRICS + column) for column in columns}


def _seconds_by_metric(run: Run) -> dict[str, dict[str, float]]:
    """Return each metric's seconds after warm-up, by the part of its work."""
    # Only the shortest sync among the ranks is the metric's cost. The rest is waiting for a slower rank.
    syncs = [rank.metric_sync for rank in run.ranks]
    this_ranks_sync = syncs[0]
    is_shortest_known = this_ranks_sync and len(syncs) == run.facts["world_size"]
    own_part = min(syncs) / this_ranks_sync if is_shortest_known else 0
    by_name: dict[str, dict[str, float]] = defaultdict(dict)
    for column in under(METRIC, run.digest.totals):
        name, _, part = column.rpartition("/")
        seconds = run.after_warm_up(METRIC + column)
        by_name[name][part] = seconds * own_part if part == "sync" else seconds
    return by_name


def _fix(run: Run, name: str, part: str) -> str:
    traits = set(run.facts.get("metric_traits", {}).get(name, ()))  # its classes, and "binned" if it has thresholds
    metric = f"self.{name}" if name.isidentifier() else "metric"
    if part == "compute_per_batch":
        how = in_users_terms(
            run.settings,
            lightning=f'log the metric object, as in self.log("{name}", {metric}, on_step=False, on_epoch=True): '
            "Lightning then computes it once an epoch. If it gives several values, call compute() at the epoch's end.",
            plain="call compute() and reset() at the epoch's end.",
        )
        return f"Each call goes over all that the metric has seen so far. Call only its update() in the step, and {how}"
    if part == "sync":
        return "Leave dist_sync_on_step off, and compute it less often."
    if part == "update" and run.settings.get("deterministic") and traits & set(_COUNTING_CLASSES):
        micro = ' Or use average="micro".' if "MulticlassStatScores" in traits else ""
        return (
            "With deterministic algorithms on, torchmetrics counts in a way whose cost grows with the square of the "
            f"number of classes. Update it only in validation, or switch deterministic off.{micro}"
        )
    if part == "forward":
        how = in_users_terms(
            run.settings, lightning="log the metric object with on_step=False", plain="compute() at the epoch's end"
        )
        return f"Call {metric}.update(...) in place of {metric}(...), and {how}."
    if part == "update" and "binned" in traits and run.settings.get("device") == "cpu":
        return (
            "Pass fewer thresholds, since each prediction is compared with all of them. thresholds=None is quicker on "
            "a CPU, but keeps every prediction in memory."
        )
    if part == "update":
        return "Update it on fewer batches, or only in validation. Most metrics also take validate_args=False."
    if "MeanAveragePrecision" in traits:
        backend = "" if "faster_coco_eval" in traits else 'Pass backend="faster_coco_eval". '
        return f"{backend}Give it fewer boxes for each image, by a score threshold, or compute it less often."
    return "Compute it less often or on fewer samples, and keep a cheaper metric for the epochs between."
