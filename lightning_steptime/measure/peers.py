"""Exchanges each rank's timing totals and findings, and the name of the run's files, between the ranks.

Every rank posts to the mailbox (a key-value store) after fixed counts of steps, and rank 0 reads a little later.
``comm`` is the time spent waiting for other ranks, and a rank is busy for the rest of a step.
"""

from collections.abc import Callable
from dataclasses import replace

from lightning_steptime.base.mailbox import END_PATIENCE_S, Mailbox, wait_until
from lightning_steptime.record.buckets import STEP_BUCKETS
from lightning_steptime.record.digest import Digest
from lightning_steptime.record.schema import RankTotals

PATIENCE_AFTER_FAILURE_S = 0.5

_NAME_PATIENCE_S = 60.0  # rank 0 may still be logging its hyperparameters
_EARLY_STEPS = (5, 10, 20, 50)
_EVERY_N_STEPS = 100
RANKS_AT_ONCE = 16
_READ_LAG_STEPS = 2  # by then every rank has posted, since none can be a whole step behind


def posts_at(steps: int) -> bool:
    return steps > 0 and (steps % _EVERY_N_STEPS == 0 or steps in _EARLY_STEPS)


def reads_at(steps: int) -> bool:
    return posts_at(steps - _READ_LAG_STEPS)


def next_exchange(steps: int) -> int:
    """Return the next count of steps after which a rank posts or reads."""
    hundreds = steps - steps % _EVERY_N_STEPS
    posts = (*_EARLY_STEPS, hundreds, hundreds + _EVERY_N_STEPS)
    return min(count for post in posts for count in (post, post + _READ_LAG_STEPS) if count > steps)


class Peers:
    """Posts this rank's totals and, on rank 0, keeps the latest totals of every rank."""

    def __init__(self, mailbox: Mailbox) -> None:
        self.mailbox = mailbox
        self.diagnosed: RankTotals | None = None
        """This rank's totals at its last diagnosis, whose findings and costliest lines go into each post."""
        self._posts: dict[int, tuple[RankTotals, float | None]] = {}  # by rank, its totals and busy ms a step
        self._name = ""
        self._next_rank = 0
        self._posted: tuple[int, float] = (0, 0.0)  # the steps and the busy microseconds at the last post

    @property
    def others(self) -> list[RankTotals]:
        return [totals for rank, (totals, _) in sorted(self._posts.copy().items()) if rank != self.mailbox.rank]

    def agree_on_name(self, choose: Callable[[], str]) -> str:
        """Return the name of the run's files, which rank 0 chooses. The record's writer calls it, and may try again."""
        if self.mailbox.rank == 0:
            self._name = self._name or choose()
            self.mailbox.post("record name", self._name)
            return self._name
        wait_until(lambda: self.mailbox.read("record name"), _NAME_PATIENCE_S)
        if not (name := self.mailbox.read("record name")):
            raise TimeoutError("rank 0 has not named it")
        return str(name)

    def post(self, digest: Digest) -> None:
        """Post this rank's totals, and its mean step time without ``comm`` since the last post."""
        busy_us = sum(digest.in_steps.get(name, 0) for name in STEP_BUCKETS if name != "comm")
        steps_before, before_us = self._posted
        steps = digest.steps - steps_before
        self._posted = (digest.steps, busy_us)
        busy_ms = (busy_us - before_us) / steps / 1000 if steps and "comm" in digest.in_steps else None
        totals = digest.rank_totals()
        if self.diagnosed:
            totals = replace(totals, findings=self.diagnosed.findings, lines=self.diagnosed.lines)
        self.mailbox.share({"totals": vars(totals), "busy_ms": busy_ms})

    @property
    def is_reading(self) -> bool:
        """Whether a round of reading has ranks left."""
        return self._next_rank > 0

    def read_some(self) -> None:
        """Take in the latest posts of the next few ranks, so that no step pays for a large world."""
        ranks = range(self.mailbox.world_size)[self._next_rank : self._next_rank + RANKS_AT_ONCE]
        self._next_rank = ranks.stop % self.mailbox.world_size  # 0 after the last rank
        self._read(ranks)

    def read_all(self) -> None:
        self._read(range(self.mailbox.world_size))

    def _read(self, ranks: range) -> None:
        posts = self.mailbox.shared(ranks)
        self._posts |= {rank: (RankTotals.from_dict(post["totals"]), post["busy_ms"]) for rank, post in posts.items()}

    def keys_to_log(self) -> dict[str, float]:
        busy = {rank: ms for rank, (_, ms) in self._posts.items() if ms is not None}
        if len(busy) < 2:
            return {}
        slowest = max(busy, key=busy.__getitem__)
        return {"steptime/slowest_rank": slowest, "steptime/rank_spread_ms": busy[slowest] - min(busy.values())}

    def finish(self, totals: RankTotals, failed: bool) -> None:
        """Post this rank's final totals. Rank 0 then waits briefly for the others, and reads theirs."""
        self.mailbox.share({"totals": vars(totals), "busy_ms": None})
        self.mailbox.count("finished", 1)
        if self.mailbox.rank == 0:
            self.mailbox.wait_at_the_end("finished", PATIENCE_AFTER_FAILURE_S if failed else END_PATIENCE_S)
            self.read_all()
