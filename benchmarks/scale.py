"""A million steps, a thousand runs, a million updates and 1,024 ranks."""

import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict
from datetime import timedelta
from pathlib import Path

import torch
from torch.optim import lr_scheduler as schedulers

from workloads import ROOT, Tiny, make_trainer, random_batches, steptime

sys.path.append(str(ROOT / "tests"))
from lightning_steptime.base.mailbox import Mailbox
from lightning_steptime.diagnosis import diagnose
from lightning_steptime.measure.peers import Peers
from lightning_steptime.record.digest import to_columns
from lightning_steptime.report.building import build_report

from records import RecordWriter, digest_of, made_up_facts, made_up_rows, write_record

# The child reports its own peak: the kernel's figure for a child includes its parent's at the fork.
MEASURED = (
    "import sys; from lightning_steptime.cli import main; main(sys.argv[1:]);"
    "print([line.split()[1] for line in open('/proc/self/status') if 'VmHWM' in line][0])"
)


def command(*words):
    start = time.perf_counter()
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    result = subprocess.run(
        [sys.executable, "-c", MEASURED, *map(str, words)], capture_output=True, check=True, env=environment
    )
    assert not result.stderr, result.stderr
    return f"{time.perf_counter() - start:.2f} s, {int(result.stdout.split()[-1]) / 1000:.0f} MB"


def records(folder):
    for steps in (1000, 100_000, 1_000_000):
        writer = RecordWriter(f"{folder}/{steps}", "fit0-00", 0)
        writer.write(made_up_facts(), {})
        for start in range(0, steps, 125):  # as a 20 ms step would chunk it
            rows = made_up_rows(
                125, lambda step, start=start: {"forward": 900 * (start + step == 654_321)}, seed=start
            )[1:]
            writer.write(
                {}, to_columns([row | {"step": start + row["step"], "epoch": start // 50_000} for row in rows])
            )
        writer.write({"ending": "complete"}, {}, last=True)
        print(f"report of {steps:,} steps: {command('report', f'{folder}/{steps}')}")
    page = Path(folder, "page.html")
    print(f"its page: {command('report', f'{folder}/{steps}', '--html', page)}; {page.stat().st_size / 1e6:.2f} MB")
    table = Path(folder, "steps.csv")
    print(f"its CSV: {command('report', f'{folder}/{steps}', '--csv', table)}; {table.stat().st_size / 1e6:.0f} MB")
    start = time.perf_counter()
    columns = steptime.load_steps(f"{folder}/{steps}")
    print(f"its {len(columns)} columns, by load_steps: {time.perf_counter() - start:.2f} s")


def sweep(folder, runs=1000):
    for run in range(runs):
        rows = made_up_rows(400, lambda step, run=run: {"data": 10 * (run % 3)}, seed=run)
        write_record(f"{folder}/version_{run}/steptime", rows, started=run + 1, hparams={"lr": 1 / (1 + run)})
    print(f"runs, of {runs:,} fits: {command('runs', folder)}")


def ranks(world=1024):
    store = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True, timeout=timedelta(seconds=10))
    peers = [Peers(Mailbox(store, "scale/", rank, world)) for rank in range(world)]
    for steps in (100, 10_000):
        waiting, slow = (
            digest_of(made_up_rows(steps, lambda step, ms=ms: ms), world_size=world)
            for ms in ({"comm": 30}, {"comm": 1, "data": 29})
        )
        for rank in reversed(range(world)):
            digest = slow if rank == 700 else waiting
            digest.facts["rank"] = rank
            peers[rank].diagnosed = diagnose(digest, "complete").totals
            peers[rank].post(digest)
        start = time.perf_counter()
        peers[0].read_all()
        finding = build_report(waiting, peers[0].others).findings[0]
        print(
            f"{world:,} ranks after {steps:,} steps: merged and diagnosed in {time.perf_counter() - start:.3f} s, "
            f"{finding.code} {finding.evidence}; sent {len(json.dumps(asdict(peers[700].diagnosed)))} bytes"
        )


def plans(updates=1_000_000):
    half = updates // 2
    kinds = {
        "LambdaLR": lambda o: schedulers.LambdaLR(o, lambda step: max(0, min(step / 1000, 1 - step / half))),
        "OneCycleLR": lambda o: schedulers.OneCycleLR(o, 0.1, half),
        "SequentialLR": lambda o: schedulers.SequentialLR(
            o, [schedulers.LinearLR(o), schedulers.CosineAnnealingLR(o, half)], [5]
        ),
        "MultiplicativeLR": lambda o: schedulers.MultiplicativeLR(o, lambda step: 0.999999),
    }

    class Scheduled(Tiny):
        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), 0.1)
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": make(optimizer), "interval": "step"}}

        def on_train_start(self):
            self.trainer.should_stop = True

    for name, make in kinds.items():  # noqa: B007
        check, start = steptime.LRScheduleCheck(), time.perf_counter()
        make_trainer([check], max_epochs=updates // 1000).fit(Scheduled(), random_batches(1000))
        print(f"{updates:,} updates of {name}: {time.perf_counter() - start:.2f} s, {[f.code for f in check.findings]}")


def preflight():
    for nodes, devices in ((1, 2), (128, 8)) * 3:
        script = ROOT / "examples/halved_schedule.py"
        print(
            f"{nodes * devices:,} ranks:",
            command("check-lr", script, "--devices", devices, "--num-nodes", nodes, "--", "--fix"),
        )


with tempfile.TemporaryDirectory() as scratch:
    records(scratch)
    sweep(f"{scratch}/sweep")
ranks()
plans()
preflight()
