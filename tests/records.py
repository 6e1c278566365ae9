"""Made-up runs, with no real time in them."""

import random

from lightning_steptime.record.digest import Digest, to_columns
from lightning_steptime.record.writer import RecordEncoder, name_next_run, open_storage
from lightning_steptime.report.building import build_report

HEALTHY_MS = {"data": 0.5, "forward": 6, "backward": 10, "optimizer": 2, "callbacks": 0.1, "other": 0.4}
SETTINGS = {"num_workers": [4], "persistent_workers": [False], "cores_per_rank": 8, "module": "Net", "device": "cpu"}


def made_up_rows(steps=400, extra=lambda step: {}, between=lambda step: {}, speed=lambda step: 1, seed=0, samples=32):
    """``extra`` adds milliseconds to a step's columns, and ``between`` makes a row after it."""
    noise = random.Random(seed)
    rows = [{"setup": 100_000, "loader_start": 1000}]
    for step in range(steps):
        ms = {name: value * speed(step) * noise.uniform(0.9, 1.1) for name, value in HEALTHY_MS.items()}
        for name, value in extra(step).items():
            ms[name] = ms.get(name, 0) + value
        counts = {
            "step": step,
            "epoch": step // 100,
            "batches": ms.pop("batches", 1),
            "samples": samples,
            "lr/SGD": 1 / (1 + step),
        }
        rows.append({name: round(value * 1000) for name, value in ms.items()} | counts)
        if gap := between(step):
            rows.append({name: round(value * 1000) for name, value in gap.items()})
    return rows


def made_up_facts(settings=None, **facts):
    return {"rank": 0, "world_size": 1, "clock": "host", "started": 1, "settings": SETTINGS | (settings or {}), **facts}


def digest_of(rows, **facts):
    digest = Digest()
    digest.facts = made_up_facts(**facts)
    digest.add(to_columns(rows))
    return digest


def findings_of(rows, **facts):
    return build_report(digest_of(rows, **facts)).findings


def findings_of_ranks(*extras):
    digests = [
        digest_of(made_up_rows(extra=lambda step, extra=extra: extra, seed=rank), rank=rank, world_size=len(extras))
        for rank, extra in enumerate(extras)
    ]
    peers = [digest.rank_totals(final=True) for digest in digests[1:]]
    return build_report(digests[0], peers).findings


class RecordWriter:
    """Writes a record at once, without a run's writer thread."""

    def __init__(self, folder, run, rank):
        self.storage, self.encoder = open_storage(str(folder), run, rank), RecordEncoder()

    def write(self, facts, columns, last=False, unsaved=None):
        self.encoder.add(facts, columns, unsaved)
        self.encoder.store(self.storage, last)


def write_record(folder, rows, chunk=100, fit=None, ending="complete", **facts):
    """Without an ending, it is the record of a run that was killed."""
    facts = made_up_facts(**facts)
    writer = RecordWriter(str(folder), fit or name_next_run(str(folder)), facts["rank"])
    writer.write(facts, {})
    for start in range(0, len(rows), chunk):
        writer.write({}, to_columns(rows[start : start + chunk]))
    if ending:
        writer.write({"ending": ending}, {}, last=True)
    return folder
