"""Merges the ranks' findings into the job's, so that each is said once, with the ranks that have it.

A bucket is a phase such as `forward`. Under some strategies communication has no `comm` bucket of its own, so a rank's
wait for the others shows as slowness in another bucket. A straggler is the rank that the others wait for, and peers are
the other ranks. A finding's `traits` hold what is true of all findings with its code: see ``findings.py``.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from lightning_steptime.findings import Finding
from lightning_steptime.formatting import name_line, name_rank, name_ranks
from lightning_steptime.record.schema import RankTotals

_ALIKE_COST = 0.5  # of the worst rank's cost; a rank with less is left out of the group, and is not reported
_TYPICAL_COST = 0.8  # of the worst rank's cost; a rank with this much can speak for its group
# Where a wait for other ranks shows if there is no `comm` bucket, as under sharded strategies.
_SHARDED_WAITS_IN = ("forward", "backward", "optimizer", "other")
# A module, an optimizer or a collective may wait for other ranks. A plain operator, such as torch.cat, does not.
_MAY_WAIT = re.compile(
    r"(pytorch_)?lightning|deepspeed|torch\.([A-Z]|.*(all_|reduce|broadcast|barrier|grad|backward|wait))"
)


@dataclass(frozen=True)
class _Seen:
    """A finding, and the rank that has it."""

    rank: RankTotals
    finding: Finding

    @property
    def cost(self) -> float:
        return self.finding.seconds_lost or 0.0


def merge(findings: list[Finding], own: RankTotals, peers: Sequence[RankTotals]) -> list[Finding]:
    """Return the job's findings. ``findings`` are those of ``own``, whose rules have also seen the peers' totals."""
    ranks = [own, *(peer for peer in peers if peer.findings is not None)]
    if len(ranks) == 1:
        return findings
    of_the_job = [finding for finding in findings if finding.compares_ranks]
    seen = [_Seen(own, finding) for finding in findings if not finding.compares_ranks]
    seen += [_Seen(peer, Finding.from_dict(data)) for peer in peers for data in peer.findings or ()]
    groups = _group(_without_waits(seen))
    for index, finding in enumerate(of_the_job):
        if finding.code == "straggler":
            of_the_job[index] = _explain_straggler(finding, groups, ranks)
    return of_the_job + [_say_once(group, diagnosed=len(ranks), heard=len(peers) + 1) for group in groups]


def _without_waits(seen: list[_Seen]) -> list[_Seen]:
    """Leave out the findings that only show a rank waiting for another's problem.

    Without a `comm` bucket, one rank's leak or pause shows on all the others, wherever they wait for it. A finding is
    taken for such a wait if another rank has a cause that costs at least half as much, and its own rank does not.
    """
    causes = sorted((each for each in seen if each.cost and not _may_be_a_wait(each)), key=lambda each: -each.cost)
    ranks_and_codes = {(each.rank.rank, each.finding.code) for each in causes}
    costliest = {each.finding.code: each for each in reversed(causes)}  # the costliest comes last, and wins

    def waits_for(each: _Seen, cause: _Seen) -> bool:
        if each.finding.code == "drift" and not cause.finding.traits.can_grow:
            return False
        has_it_too = (each.rank.rank, cause.finding.code) in ranks_and_codes
        return cause.cost >= each.cost / 2 and not has_it_too

    def is_a_wait(each: _Seen) -> bool:
        return _may_be_a_wait(each) and any(waits_for(each, cause) for cause in costliest.values())

    return [each for each in seen if not is_a_wait(each)]


def _may_be_a_wait(each: _Seen) -> bool:
    """Tell whether a finding's time may have been spent waiting for another rank."""
    finding = each.finding
    if "comm" in each.rank.seconds or not finding.traits.can_be_a_wait:
        return False
    may_wait = not finding.lines or _MAY_WAIT.match(finding.lines[0].get("call", ""))
    has_own_cause = set(finding.causes) - {"memory_growth"}
    return finding.bucket in _SHARDED_WAITS_IN and not has_own_cause and bool(may_wait)


def _group(seen: list[_Seen]) -> list[list[_Seen]]:
    """Group the ranks that have the same finding at a similar cost. The first of a group represents it."""
    by_subject: dict[tuple[Any, ...], list[_Seen]] = defaultdict(list)
    for each in seen:
        finding = each.finding
        line = finding.lines[0]["location"] if finding.code in ("slow-line", "slow-op") and finding.lines else ""
        place = () if finding.code == "hang" else (finding.bucket, finding.holder, line)
        by_subject[(finding.subject, *place)].append(each)
    groups = []
    for group in by_subject.values():
        worst = max(group, key=lambda each: (each.finding.serious, each.cost))
        alike = [each for each in group if each.cost >= _ALIKE_COST * worst.cost]
        as_serious = [each for each in alike if each.finding.serious == worst.finding.serious]
        first = next(each for each in as_serious if each.cost >= _TYPICAL_COST * worst.cost)
        groups.append([first, *(each for each in alike if each is not first)])
    return groups


def _say_once(group: list[_Seen], diagnosed: int, heard: int) -> Finding:
    """Return one finding for a group. Of the ``heard`` ranks that sent totals, ``diagnosed`` sent findings too."""
    rank = group[0].rank
    finding = group[0].finding
    numbers = sorted({each.rank.rank for each in group})
    if finding.code == "hang":  # it names its ranks itself
        return finding.with_evidence(**where(rank))
    if len(numbers) == diagnosed:
        how_many = f"all {diagnosed:,}" if diagnosed == heard else f"{diagnosed:,}"
        message = f"{finding.message} It is so on {how_many} ranks."
        if _may_be_a_wait(group[0]) and finding.code != "slow-line":
            message += " This strategy's waits are inside that bucket, so one rank may be the cause."
        return replace(finding, message=message).with_evidence(ranks=numbers)
    others = [number for number in numbers if number != rank.rank]
    message = f"On {name_rank(rank.rank, rank.host)}: {finding.message}{_also_on(others)}"
    return replace(finding, message=message).with_evidence(**where(rank), ranks=numbers)


def _explain_straggler(straggler: Finding, groups: list[list[_Seen]], ranks: list[RankTotals]) -> Finding:
    """Return the straggler finding with its cause: the first of these that covers over half of the lost time.

    1. The slow rank has warnings of occasional slowness, such as stalls. The straggler finding becomes a note.
    2. It has a finding in the same bucket. That is folded in, and removed from ``groups`` so that it warns only once.
    3. One source line takes longer on it than on the other ranks. That line is named.
    """
    bucket = straggler.bucket or ""
    seconds = straggler.seconds_lost or 0
    if not (slow := next((rank for rank in ranks if rank.rank == straggler.rank), None)):
        return straggler
    own = []  # the slow rank's findings that not every rank has, each with its group
    for group in groups:
        if len(group) < len(ranks):
            own += [(group, each) for each in group if each.rank is slow]
    irregular = sum(each.cost for _, each in own if each.finding.serious and each.finding.traits.irregular)
    if irregular > seconds / 2:  # the rank is slow only at times, for a reason that has its own warning
        return replace(straggler, severity="note", fix="", seconds_lost=None)
    for group, each in own:
        cause = each.finding
        if (cause.traits.bucket or cause.bucket) == bucket and each.cost > seconds / 2:
            groups.remove(group)
            others = sorted(other.rank.rank for other in group if other is not each)
            message = f"{straggler.message} There: {cause.message}{_also_on(others)}"
            evidence = {key: value for key, value in cause.evidence.items() if key in ("lines", "name")}
            fix = f"{straggler.fix} {cause.fix}"
            return replace(straggler, message=message, fix=fix).with_evidence(**evidence)
    if not (line := _extra_line(slow, ranks, bucket, seconds)):
        return straggler
    message = f"{straggler.message} Most of the difference is at {name_line(line)}."
    fix = f"See why that line has more to do on this rank. {straggler.fix}"
    return replace(straggler, message=message, fix=fix).with_evidence(lines=[line])


def _extra_line(slow: RankTotals, ranks: list[RankTotals], bucket: str, seconds: float) -> dict[str, Any] | None:
    """Return the line that accounts for most of the slow rank's extra ``seconds``, if there is one."""

    def time_at(rank: RankTotals, location: str) -> float:
        share = sum(line["share"] for line in rank.lines.get(bucket, ()) if line["location"] == location)
        return float(share * rank.seconds.get(bucket, 0))

    for line in slow.lines.get(bucket, ()):
        times = sorted(time_at(rank, line["location"]) for rank in ranks if rank is not slow)
        median_of_others = times[len(times) // 2]
        if time_at(slow, line["location"]) - median_of_others > seconds / 2:
            return line
    return None


def _also_on(ranks: list[int]) -> str:
    return f" It is so on {name_ranks(ranks)} too." if ranks else ""


def where(rank: RankTotals) -> dict[str, Any]:
    """Return the evidence that names a rank, and its host if that is known."""
    if rank.host:
        return {"rank": rank.rank, "host": rank.host}
    return {"rank": rank.rank}
