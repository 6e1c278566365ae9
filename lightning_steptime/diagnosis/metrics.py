"""Reports the torchmetrics metrics that slow a run, and says how to make each one cheaper.

Metrics run inside other buckets (phases of the run), so their time is recorded under two kinds of column. For example,
"metric/accuracy/update" is one part of one metric's work, and "in_metrics/forward" is all metrics' time in `forward`.
The first kind says which metric to blame and which fix to give. The second kind says from which buckets to claim the
time, so that later rules do not report the same seconds again, for example as a slow `forward`.

Metrics are judged by their time after warm-up, which lasts until the end of the first step.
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
    """Report each metric that is costly alone. If none is, the slowest metric may be reported for all of them.

    "Costly" means worth a warning, which takes about a fifth of the training. So metrics of 30%, 25% and 2% give two
    warnings. Metrics of 10%, 8% and 7% give one warning, which names the first and claims the time of all three.
    """
    by_name = _seconds_by_metric(run)
    totals = {name: sum(parts.values()) for name, parts in by_name.items()}
    together_s = sum(totals.values())
    if not together_s:
        return []
    slowest_first = sorted(totals, key=totals.__getitem__, reverse=True)
    costly = [name for name in slowest_first if run.is_costly(totals[name])]
    severity: Severity | None = "warning" if costly else _severity_together(run, together_s)
    if not severity:
        return []
    results = []
    for name in costly or slowest_first[:1]:
        part = max(_PARTS, key=lambda part: by_name[name].get(part, 0))
        part_name, part_words = _PARTS[part]
        shown_s = totals[name] + _warm_up_seconds(run, name)  # to match the report's table, which includes warm-up
        message = f"The metric {name} takes {duration(shown_s)}, {run.share(shown_s)}, mostly in {part_words}."
        if not costly and together_s > _CLEARLY_MORE * shown_s:
            message += f" All {len(totals)} metrics together take {run.share(together_s)}."
        # The finding states the named metric's own cost, unless that alone is too small to be worth a user's attention.
        seconds_lost = shown_s if costly or shown_s >= MIN_SHARE_OF_RUN * run.wall else together_s
        evidence = {"name": name, "part": part_name}
        finding = Finding("slow-metric", severity, message, _fix(run, name, part), evidence, seconds_lost)
        results.append(Result(finding, claims=_in_buckets(run, totals[name] if costly else together_s)))
    return results


def _severity_together(run: Run, together_s: float) -> Severity | None:
    """Judge all metrics as one cost. If that is not costly, a large part of a costly validation still gets a note."""
    if run.is_costly(together_s):
        return "warning"
    in_validation_s = run.after_warm_up(IN_METRICS + "validation")  # unlike `together_s`, this includes waits for ranks
    return run.severity_in_validation(min(together_s, in_validation_s))


def _warm_up_seconds(run: Run, name: str) -> float:
    columns = [METRIC + column for column in under(METRIC, run.digest.totals) if column.rpartition("/")[0] == name]
    return sum(run.seconds(column) - run.after_warm_up(column) for column in columns)


def _in_buckets(run: Run, seconds: float) -> dict[str, float]:
    """Divide seconds among the buckets and hooks in which metrics were called.

    Which metric ran where is not recorded. So a metric with 30% of all metrics' time claims 30% of it in each place.
    """
    share = seconds / sum(run.after_warm_up(METRIC + column) for column in under(METRIC, run.digest.totals))
    columns = under(IN_METRICS, run.digest.totals).keys() & run.unclaimed_seconds.keys()
    return {column: share * run.after_warm_up(IN_METRICS + column) for column in columns}


def _seconds_by_metric(run: Run) -> dict[str, dict[str, float]]:
    """Return each metric's seconds after warm-up, by the part of its work."""
    # In a sync, each rank waits for the slowest. So only the shortest sync among the ranks is the metric's own cost.
    # Without every rank's time, the cost cannot be told from the wait, and none of the sync is blamed on the metric.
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
