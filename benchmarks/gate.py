"""How often does `compare --fail-over 5` fail a run that is no slower, and pass one that is?

Each round trains the same model once for each variant. Each run is held against the other rounds' unchanged runs.
"""

import statistics
import sys
import tempfile
import time
from collections import Counter
from itertools import permutations

from torch import nn

from workloads import Tiny, make_trainer, random_batches, steptime

from lightning_steptime.record.search import find_fits  # isort: skip  (workloads has put it on the path)
from lightning_steptime.report.compare import compare  # isort: skip
from lightning_steptime.report.gate import judge  # isort: skip

ROUNDS, STEPS, LIMIT = int(sys.argv[1]) if sys.argv[1:] else 12, 400, 5
SLOWDOWNS = (0, 0.1, 0.25, 0.5, 1.0)


class Slowed(Tiny):
    """Waits for a share of what the step before took, so that the slowdown holds whatever the machine's speed."""

    def __init__(self, share):
        super().__init__(network=nn.Sequential(nn.Linear(64, 512), nn.ReLU(), nn.Linear(512, 512), nn.Linear(512, 1)))
        self.share, self.since = share, None

    def forward(self, inputs):
        now = time.perf_counter()
        until = now + self.share * (now - (self.since or now))
        while time.perf_counter() < until:
            pass
        self.since = time.perf_counter()
        return super().forward(inputs)


def run(folder, share):
    timer = steptime.StepTimeCallback(summary=False, dirpath=folder)
    make_trainer([timer]).fit(Slowed(share), random_batches(STEPS, (256, 64)))
    return find_fits(folder)[0][1]


with tempfile.TemporaryDirectory() as scratch:
    run(f"{scratch}/warm-up", 0)
    rounds = [{share: run(f"{scratch}/{each}-{share}", share) for share in SLOWDOWNS} for each in range(ROUNDS)]
    for share in SLOWDOWNS:
        pairs = [(before[0], after[share]) for before, after in permutations(rounds, 2)]
        strict, lenient = ([compare(*pair, allow_slower_machine=allow) for pair in pairs] for allow in (False, True))
        seen = [each.slowdown.percent for each in strict]
        print(
            f"{share:4.0%} slower (seen as {statistics.median(seen):+.0f}%, {min(seen):+.0f}% to {max(seen):+.0f}%): "
            f"{dict(Counter(judge(each, LIMIT).verdict for each in strict))} of {len(pairs)} pairs; "
            f"{dict(Counter(judge(each, LIMIT).verdict for each in lenient))} with --allow-slower-machine"
        )
