"""Findings of any rank, on made-up records. `test_distributed.py` has real ranks."""

from dataclasses import replace

import pytest
import torch

from lightning_steptime import load_report
from lightning_steptime.base.mailbox import Mailbox
from lightning_steptime.diagnosis import diagnose
from lightning_steptime.measure.peers import Peers
from lightning_steptime.record.lines import Line
from lightning_steptime.report.building import build_report

from harness import codes, only
from records import digest_of, made_up_rows, write_record

FAULTS = {
    "leak": ("drift", "callbacks", lambda step: step / 10),
    "loader": ("input-bound", "data", lambda step: 20),
    "pause": ("stall", "data", lambda step: 4000 * (step == 150)),
}


def rows_of(rank, bucket, cost, slow_ranks, waits_in):
    rows = made_up_rows(extra=lambda step: {bucket if rank in slow_ranks else waits_in: cost(step)}, seed=rank)
    for row in rows[1:] if waits_in == "comm" else ():
        row.setdefault("comm", 10)
    for row in rows[5::40] if rank in slow_ranks else ():
        row |= {"lines_traced": 1, "line/" + Line("train.py:7 slow", "", False).key(bucket): row[bucket]}
    return rows


def report_of(fault, slow_ranks, waits_in, world=8):
    _, bucket, cost = FAULTS[fault]
    for rank in range(world):
        rows = rows_of(rank, bucket, cost, slow_ranks, waits_in)
        write_record("record", rows, fit="fit0-00", rank=rank, world_size=world, host=f"node{rank // 4}")
    return load_report("record")


@pytest.mark.parametrize("slow_rank", [0, 1])
@pytest.mark.parametrize("bucket", ["forward", "backward", "optimizer", "other"])
def test_a_stragglers_slow_line_is_counted_once(bucket, slow_rank):
    for rank in range(2):
        rows = rows_of(rank, bucket, lambda step: 30, [slow_rank], "comm")
        for row in rows:  # the line has the extra time only
            row |= {key: 30_000 for key in row if key.startswith("line/")}
        write_record("record", rows, fit="fit0-00", rank=rank, world_size=2)
    finding = only(load_report("record").findings)
    assert (finding.code, finding.evidence["lines"][0]["location"]) == ("straggler", "train.py:7")
    assert finding.seconds_lost == pytest.approx(12, rel=0.02)


@pytest.mark.parametrize("waits_in", ["comm", "forward", "other"])
@pytest.mark.parametrize("fault", FAULTS)
def test_one_ranks_fault_is_one_warning_with_its_rank_host_and_line(fault, waits_in):
    finding = only(report_of(fault, [5], waits_in).findings)
    assert finding.code == ("straggler" if (fault, waits_in) == ("loader", "comm") else FAULTS[fault][0])
    assert (finding.evidence["rank"], finding.evidence["host"]) == (5, "node1")
    assert "ank 5 (host node1)" in finding.message
    assert fault == "pause" or (finding.evidence["lines"][0]["location"], "train.py:7" in finding.message) == (
        "train.py:7",
        True,
    )


@pytest.mark.parametrize("fault", FAULTS)
def test_the_same_finding_on_many_ranks_is_said_once(fault):
    everywhere = only(report_of(fault, range(8), "comm").findings)
    assert (everywhere.evidence["ranks"], "all 8 ranks" in everywhere.message) == (list(range(8)), True)
    some = only(report_of(fault, [4, 5, 6], "forward").findings)
    assert (some.evidence["ranks"], some.evidence["rank"], "ranks 5, 6 too" in some.message) == ([4, 5, 6], 4, True)


def test_a_drift_that_may_be_a_wait_is_kept_if_no_rank_has_a_cause():
    for rank in range(2):
        rows = made_up_rows(extra=lambda step: {"backward": step / 10})
        write_record("record", rows, fit="fit0-00", rank=rank, world_size=2)
    assert "one rank may be the cause" in only(load_report("record").findings).message


@pytest.mark.parametrize("call", ["torch.cat", "torch.std", "numpy.stack", ""])
@pytest.mark.parametrize(
    "waits_in", ["torch.Module.__call__", "torch.all_reduce", "pytorch_lightning.LightningModule.log"]
)
def test_a_leak_is_told_from_the_wait_for_it_in_the_same_bucket(call, waits_in):
    for rank, line in enumerate([Line("train.py:9 step", waits_in, True), Line("train.py:7 step", call, True)]):
        rows = made_up_rows(extra=lambda step: {"forward": step / 10})
        for row in rows[5::40]:
            row |= {"lines_traced": 1, "line/" + line.key("forward"): row["forward"]}
        write_record("record", rows, fit="fit0-00", rank=rank, world_size=2)
    evidence = only(load_report("record").findings).evidence
    assert (evidence["ranks"], evidence["lines"][0]["location"]) == ([1], "train.py:7")


def test_a_thousand_ranks_through_a_store_with_one_missing():
    store, world = torch.distributed.HashStore(), 1024
    healthy, slow = (digest_of(rows_of(rank, *FAULTS["leak"][1:], [1], "forward"), world_size=world) for rank in (0, 1))
    totals = [diagnose(digest, "complete").totals for digest in (healthy, slow)]
    first = Peers(Mailbox(store, "timing", 0, world))
    for rank in set(range(1, world)) - {13}:
        posted = replace(totals[rank == 700], rank=rank, host="far")
        Mailbox(store, "timing", rank, world).share({"totals": vars(posted), "busy_ms": None})
    first.read_all()
    report = build_report(healthy, first.others)
    assert (codes(report.findings), only(report.findings).evidence["rank"]) == (["drift"], 700)
    assert report.notes == ["The numbers of rank 13 are missing."]


@pytest.mark.parametrize("diagnosed_at", [90, 100])
def test_ranks_are_compared_over_the_same_steps_whenever_one_is_diagnosed(diagnosed_at):
    store = torch.distributed.HashStore()
    ranks = [Peers(Mailbox(store, "timing", rank, 2)) for rank in (0, 1)]

    def digest(rank, steps):
        """Rank 1 is slower by 8 ms in half of the steps from 50 to 100."""
        rows = made_up_rows(steps, extra=lambda step: {"comm": 1, "data": 8 * rank * (50 <= step < 75)})
        return digest_of(rows, rank=rank, world_size=2)

    for steps in (50, 90, 100):
        if steps != 90:
            for rank, peers in enumerate(ranks):
                peers.post(digest(rank, steps))
        if steps == diagnosed_at:
            ranks[1].post_diagnosis(digest(1, steps), diagnose(digest(1, steps), "complete").totals)
    ranks[0].read_all()
    assert ranks[0].keys_to_log() == {"steptime/slowest_rank": 1, "steptime/rank_spread_ms": pytest.approx(4, abs=0.01)}
