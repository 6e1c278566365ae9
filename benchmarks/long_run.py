"""Memory, and our own work between steps, over 300,000 steps with both callbacks on."""

import tempfile
import time
from pathlib import Path

import numpy as np

from workloads import Discarding, Tiny, make_trainer, random_batches, steptime

from lightning_steptime.measure.memory import host  # isort: skip  (workloads has put it on the path)
from lightning_steptime.measure.run import TimedRun  # isort: skip

AT = (10_000, 30_000, 280_000, 300_000)
periodic_ms = np.full(301_001, 0.0)


def reading():
    report = timer.report()
    return host.held(host.status()) / 1e6, time.process_time(), report.seconds["logging"]


def end_step(run, original=TimedRun.end_step):
    """All periodic work is done in here. The process's own clock leaves out the machine's other work."""
    began = time.process_time()
    original(run)
    periodic_ms[model.steps] = (time.process_time() - began) * 1e3


TimedRun.end_step = end_step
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
print(
    f"periodic work: {np.quantile(periodic_ms, 0.999):.2f} ms at the 99.9th percentile; over 2 ms in "
    f"{(periodic_ms > 2).sum()} steps; {periodic_ms.max():.2f} ms at most, in step {periodic_ms.argmax():,}"
)
