"""Finds work that the batches waste: padding, and the same data from every worker or rank.

Both are seen in the run's first batches: padding by their masks, and repeats by their checksums.

``run.unclaimed_seconds`` is each phase's time in the whole run that no earlier rule has blamed on a cause.
A result's ``claims`` are subtracted from it for the later rules, so that no time is reported twice.
"""

from lightning_steptime.diagnosis.accounting import Result, Run
from lightning_steptime.diagnosis.advice import in_users_terms
from lightning_steptime.findings import Finding
from lightning_steptime.record.buckets import COMPUTE_BUCKETS

_NOTED_PADDING = 0.4  # share of a batch; batches of mixed lengths usually have less
_WORTH_CUTTING = 0.2  # with less padding beyond the longest sample, only grouping by length helps
_SAVED_BY_GROUPING = 0.25  # share of the padding; a low estimate, since grouping by length makes batches less random


def padding(run: Run) -> list[Result]:
    """Find batches that are mostly padding. The cost assumes that the model computes on it, as most do."""
    seen = run.facts.get("padding")
    if not seen or seen["share"] < _NOTED_PADDING:
        return []
    message = f"By their masks, {seen['share']:.0%} of the first {seen['batches']:.0f} batches is padding."
    fix = "Put samples of like length into one batch, or pack several into one row."
    saved_share = _SAVED_BY_GROUPING * seen["share"]
    if seen["beyond_longest"] >= _WORTH_CUTTING:
        message += f" {seen['beyond_longest']:.0%} lies beyond each batch's longest sample."
        fix = 'Pad each batch to its own longest sample, in the collate function: padding="longest".'
        saved_share = seen["beyond_longest"]
    saved = {bucket: saved_share * run.unclaimed_seconds[bucket] for bucket in COMPUTE_BUCKETS}
    seconds = sum(saved.values())
    if not (severity := run.severity(seconds)):
        return []
    evidence = {"share": seen["share"], "beyond_longest": seen["beyond_longest"]}
    return [Result(Finding("padding", severity, message, fix, evidence, seconds), claims=saved)]


def repeated_data(run: Run) -> list[Result]:
    """Find an iterable data set that is not split among the workers, or among the ranks."""
    findings = []
    if workers := run.facts.get("repeats_among_workers"):
        message = (
            f"All {workers} loader workers yield the same batches, so each sample comes {workers} times in an epoch."
        )
        fix = (
            "In __iter__, read torch.utils.data.get_worker_info(), and yield only every num_workers-th sample, "
            "starting at its id. If the samples are drawn at random, put that id into the seed."
        )
        evidence = {"among": "workers", "copies": workers}
        findings.append(Finding("repeated-data", "warning", message, fix, evidence, run.training * (1 - 1 / workers)))
    checksums = [rank.batch_checksums for rank in run.ranks]
    if len(checksums) > 1 and checksums[0] and all(each == checksums[0] for each in checksums):
        copies = run.facts["world_size"]
        who = in_users_terms(run.settings, lightning="Lightning", plain="A DataLoader")
        message = (
            "All ranks get the same batches, so the others only repeat the first one's work. "
            f"{who} does not split an IterableDataset."
        )
        fix = (
            "In __iter__, yield only every world_size-th sample, starting at the rank, and equally many on each. If "
            "the samples are drawn at random, put the rank into the seed."
        )
        # If the workers repeat each other too, the finding above already counts all but 1 / workers of the time.
        seconds = run.training * (1 - 1 / copies) / (workers or 1)
        findings.append(
            Finding("repeated-data", "warning", message, fix, {"among": "ranks", "copies": copies}, seconds)
        )
    return list(map(Result, findings))
