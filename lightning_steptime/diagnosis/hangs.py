"""Describes the times at which a run made no progress for ``hang_after`` seconds.

A hang holds the bucket (the phase, such as `data` or `comm`) and the source line at which each process was stuck.
A line is a pair: the user's "path:line function", and the library function that it calls. A hang's `ranks` are groups
of ranks that stood at the same point, the smallest first. `skipped` has the ranks that left out a gradient exchange,
each with that step. A process is spinning if it keeps a core busy while it makes no progress.
"""

from lightning_steptime.diagnosis.accounting import Result, Run
from lightning_steptime.findings import Finding
from lightning_steptime.formatting import duration, line_entry, name_ranks
from lightning_steptime.record.schema import DescribedHang as Hang

_NAMED_WORKERS = 4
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
    """Report the last hang if the run never got past it, and else the longest."""
    if not (found := run.facts.get("hangs")):
        return []
    failed_there = run.facts.get("ending") not in (None, "complete") and found[-1]["step"] >= run.digest.last_step
    never_got_past = failed_there or not found[-1]["has_ended"]
    hang = found[-1] if never_got_past else max(found, key=lambda each: each["seconds"])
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

    Those are the ranks that skipped an exchange, or else those outside `comm`, or else the smallest group.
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
    """Return sentences that say where this rank, its loader's workers and the other ranks stood in a hang."""
    ranks = []
    for group in hang["ranks"]:
        state = "no hang reported"
        if group["bucket"]:
            state = f"step {group['step']:,}, in `{group['bucket']}`{_at([group['line'], ''])}"
        if group.get("collective"):
            state += f"; the last collective was {group['collective']}"
        ranks.append(f"{name_ranks(group['ranks']).capitalize()}: {state}.")
    for rank, step in hang.get("skipped", {}).items():
        ranks.append(f"In step {step:,} rank {rank} skipped the gradient exchange, which the others wait in.")
    if "collective" in hang and not hang.get("skipped") and (differing := _differing(hang)):
        ranks.append(f"Start with {name_ranks(differing)}, which the others wait for.")
    own = (
        f"Rank {hang['rank']} made no progress for {duration(hang['seconds'])} in {stage} step {hang['step']:,}, "
        f"in `{hang['bucket']}`{_at(hang['line'])}."
    )
    if hang.get("is_spinning"):
        own += " It is spinning, not waiting: it keeps a core busy."
    elif hang.get("collective") and hang["bucket"] == "comm" and not hang["ranks"]:
        own += f" It waits in {hang['collective']}."
    workers = [
        f"Loader worker {number} is {'spinning' if number in hang.get('spinning_workers', ()) else 'stuck'}{_at(line)}."
        for number, line in list(hang["workers"].items())[:_NAMED_WORKERS]
    ]
    return " ".join(ranks if only_ranks else [own, *workers, *ranks])


def _at(line: list[str]) -> str:
    place, call = line
    location, _, function = place.rpartition(" ")
    text = f" at {location} ({function})" if place else ""
    if call:
        text += f", calling {call}"
    return text
