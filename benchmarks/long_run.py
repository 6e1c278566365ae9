"""Memory, and our own time in a step, early and late in 300,000 steps with both callbacks on."""

import tempfile
import time
from pathlib import Path

import torch

from workloads import Discarding, Tiny, make_trainer, random_batches, steptime

from lightning_steptime.timing.vitals import memory  # isort: skip

AT = (10_000, 30_000, 280_000, 300_000)


def reading():
    report = timer.report()
    return memory(torch.device("cpu"))["host_memory_mb"], time.process_time(), report.seconds["logging"]


with tempfile.TemporaryDirectory() as folder:
    timer, model = steptime.StepTimeCallback(summary=False), Tiny(AT, reading)
    make_trainer([timer, steptime.LRScheduleCheck()], logger=Discarding(folder), max_epochs=301).fit(
        model, random_batches(1000)
    )
    size = sum(file.stat().st_size for file in Path(folder).rglob("*.gz"))

megabytes, seconds, ours = zip(*model.readings, strict=True)
print(f"memory: {megabytes[0]:.1f} MB at step {AT[0]:,}, {megabytes[-1]:.1f} MB at step {AT[-1]:,}")
for first in (0, 2):
    whole, logging = ((clock[first + 1] - clock[first]) / 20_000 * 1e6 for clock in (seconds, ours))
    print(f"from step {AT[first]:,}: {whole:.0f} us a step, {logging:.1f} us of them in `logging`")
print(f"record: {size / timer.report().steps:.1f} bytes a step")
