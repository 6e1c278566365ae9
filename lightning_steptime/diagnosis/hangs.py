"""Explains a hang, which is a time in which a run made no progress for ``hang_after`` seconds.

``hangs`` makes the report's finding, with the likely culprit and a fix. ``describe`` gives the finding's text, which is
also printed while the run hangs. The key idea is that ranks inside a collective only wait, so the culprit is the rank
that is somewhere else. The watchdog thread stores each hang as a dict. In this one, rank 0 waits for rank 3's loader:

    rank, step, seconds   0, 120, 600.0
    bucket                "comm"                the phase of the step; `comm` is communication between ranks
    line                  ["train.py:40 training_step", "torch.distributed.barrier"]
                                                the user's line and the library function that it calls; "" if unknown
    workers               {}                    such a line for each stuck loader worker, by the worker's number
    ranks                 [{"ranks": [3], "bucket": "data", ...}, {"ranks": [0, 1, 2], "bucket": "comm", ...}]
                                                the ranks grouped by where they stand, the smallest group first
    has_ended             False                 True once the run has moved on, or has stopped

``ranks`` is filled in only on rank 0, a few seconds into the hang. Older records lack the following keys:

    collective            "barrier"             the last collective that this rank called
    skipped               {}                    by rank, the first step in which it left out DDP's gradient exchange
    is_spinning           False                 whether the process keeps a core busy, as in an endless loop
    spinning_workers      []                    the numbers of the workers that do so
"""

from lightning_steptime.diagnosis.accounting import Result, Run
from lightning_steptime.findings import Finding
from lightning_steptime.formatting import duration, line_entry, name_ranks
from lightning_steptime.record.schema import DescribedHang as Hang

_NAMED_WORKERS = 4
# The keys are two buckets, "comm" and "data", and two symptoms.
_FIXES = {
    "comm": "Every rank must make the same collective calls in the same order. Look for a synced log call, a "
    "metric's compute or a barrier on only some ranks, and for unequal numbers of batches.",
    "data": "Look for a lock, a connection or a thread pool that was made before the workers were forked, and for a "
    "read without a timeout. num_workers=0 rules the workers out.",
    "spinning": "Look there for a loop that never ends, such as a retry without a limit, and give it one.",
    "skipped": "Every rank must run backward through the model in every step. To leave a batch out, multiply its real "
    "loss by 0, and do not return a new tensor.",
}


def hangs(run: Run) -> list[Result]:
    """Warn of the last hang if the run never got past it. Otherwise give a note on the longest hang."""
    if not (found := run.facts.get("hangs")):
        return []
    # `has_ended` is also set when a hung run stops, as at a timeout. Such a run has an ending other than "complete",
    # and finished no step after the one that hung. A killed or running job has no ending, and `has_ended` is right.
    failed_there = run.facts.get("ending") not in (None, "complete") and found[-1]["step"] >= run.digest.last_step
    never_got_past = failed_there or not found[-1]["has_ended"]
    hang = found[-1] if never_got_past else max(found, key=lambda each: each["seconds"])
    # List each source line once, with the share of this rank's stuck processes that stand there, the workers first.
    places = [place for place, *_ in (*hang["workers"].values(), hang["line"]) if place]
    lines = [line_entry(place, places.count(place) / len(places)) for place in dict.fromkeys(places)]
    evidence = {"rank": hang["rank"], "bucket": hang["bucket"], "step": hang["step"], "seconds": hang["seconds"]}
    evidence |= {"lines": lines, "ranks": hang["ranks"], "differing_ranks": _differing(hang)}
    evidence["is_spinning"] = _is_spinning(hang)
    if never_got_past:
        return [Result(Finding("hang", "warning", describe(hang, run.stage), _fix(hang), evidence))]
    return [Result(Finding("hang", "note", f"{describe(hang, run.stage)} The run then went on.", "", evidence))]


def _is_spinning(hang: Hang) -> bool:
    return bool(hang.get("is_spinning") or hang.get("spinning_workers"))


def _differing(hang: Hang) -> list[int]:
    """Return the ranks that the others probably wait for, or none if no rank stands out.

    The best evidence is a skipped gradient exchange. Next, if only some ranks are in `comm`, they wait for the rest.
    Otherwise the smallest group is suspected, unless all the listed groups have the same size.
    """
    groups = hang["ranks"]
    if skipped := hang.get("skipped"):
        return [int(rank) for rank in skipped]
    outside = [group for group in groups if group["bucket"] != "comm"]
    if 0 < len(outside) < len(groups):
        return [rank for group in outside for rank in group["ranks"]]
    has_a_minority = len(groups) > 1 and len(groups[0]["ranks"]) < len(groups[-1]["ranks"])
    return list(groups[0]["ranks"]) if has_a_minority else []


def _fix(hang: Hang) -> str:
    """Return the advice for the most specific symptom.

    A rank in `comm` is often only the victim, so a skipped exchange, an endless loop and stuck workers come first.
    """
    if hang.get("skipped"):
        return _FIXES["skipped"]
    if _is_spinning(hang):
        return _FIXES["spinning"]
    if hang["workers"]:
        return _FIXES["data"]
    if any(group["bucket"] == "comm" for group in hang["ranks"]):
        return _FIXES["comm"]
    return _FIXES.get(hang["bucket"], "Look at what that line waits for.")


def describe(hang: Hang, stage: str, only_ranks: bool = False) -> str:
    """Return sentences that say where this rank, its loader's workers and the other ranks stood in a hang.

    ``only_ranks`` is for the second message of a live run, which adds the comparison of the ranks to the first.
    """
    ranks = _sentences_on_ranks(hang)
    own = _sentences_on_this_rank(hang, stage)
    workers = [
        f"Loader worker {number} is {'spinning' if number in hang.get('spinning_workers', ()) else 'stuck'}{_at(line)}."
        for number, line in list(hang["workers"].items())[:_NAMED_WORKERS]
    ]
    return " ".join(ranks if only_ranks else [own, *workers, *ranks])


def _sentences_on_ranks(hang: Hang) -> list[str]:
    """Say where each group of ranks stood, and then which ranks are to blame."""
    sentences = []
    for group in hang["ranks"]:
        state = "no hang reported"  # the ranks that have posted no hang form a group whose bucket is ""
        if group["bucket"]:
            state = f"step {group['step']:,}, in `{group['bucket']}`{_at([group['line'], ''])}"
        if group.get("collective"):
            state += f"; the last collective was {group['collective']}"
        sentences.append(f"{name_ranks(group['ranks']).capitalize()}: {state}.")
    for rank, step in hang.get("skipped", {}).items():
        sentences.append(f"In step {step:,} rank {rank} skipped the gradient exchange, which the others wait in.")
    # After a skipped exchange the culprit has just been named. An older record, without "collective", gets no hint.
    if "collective" in hang and not hang.get("skipped") and (differing := _differing(hang)):
        sentences.append(f"Start with {name_ranks(differing)}, which the others wait for.")
    return sentences


def _sentences_on_this_rank(hang: Hang, stage: str) -> str:
    text = (
        f"Rank {hang['rank']} made no progress for {duration(hang['seconds'])} in {stage} step {hang['step']:,}, "
        f"in `{hang['bucket']}`{_at(hang['line'])}."
    )
    if hang.get("is_spinning"):
        text += " It is spinning, not waiting: it keeps a core busy."
    # Only in `comm` is the last collective still running. If there are groups of ranks, their sentences name it.
    elif hang.get("collective") and hang["bucket"] == "comm" and not hang["ranks"]:
        text += f" It waits in {hang['collective']}."
    return text


def _at(line: list[str]) -> str:
    """Turn ``["train.py:40 load", "time.sleep"]`` into " at train.py:40 (load), calling time.sleep"."""
    place, call = line
    location, _, function = place.rpartition(" ")
    text = f" at {location} ({function})" if place else ""
    if call:
        text += f", calling {call}"
    return text
