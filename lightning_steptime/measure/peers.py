"""Gathers every rank's timings on rank 0, so that it can find a straggler and report other ranks' problems.

Under DDP all ranks have the same step time, since the fast ones wait for the slowest. So ranks are compared by their
busy time: the step time without ``comm``, which is the time spent waiting for other ranks.

Messages go through the mailbox, a key-value store, because a collective would hang if one rank missed it.
"""

from collections.abc import Callable
from dataclasses import replace

from lightning_steptime.base.mailbox import END_PATIENCE_S, Mailbox, wait_until
from lightning_steptime.record.buckets import STEP_BUCKETS
from lightning_steptime.record.digest import Digest
from lightning_steptime.record.schema import RankTotals

PATIENCE_AFTER_FAILURE_S = 0.5

_NAME_PATIENCE_S = 60.0  # rank 0 may still be logging its hyperparameters
# Every rank posts after these counts of steps, so rank 0 knows when to read.
_EARLY_STEPS = (5, 10, 20, 50)
_EVERY_N_STEPS = 100
RANKS_AT_ONCE = 16  # rank 0 reads this many posts after one step, so that no step pays for a large world
_READ_LAG_STEPS = 2  # by then every rank has posted, since none can be a whole step behind


def posts_at(steps: int) -> bool:
    return steps > 0 and (steps % _EVERY_N_STEPS == 0 or steps in _EARLY_STEPS)


def reads_at(steps: int) -> bool:
    return posts_at(steps - _READ_LAG_STEPS)


def next_exchange(steps: int) -> int:
    """Return the next count of steps after which a rank posts or reads."""
    last_regular_post = steps - steps % _EVERY_N_STEPS  # rank 0 may not have read it yet
    posts = (*_EARLY_STEPS, last_regular_post, last_regular_post + _EVERY_N_STEPS)
    reads = [post + _READ_LAG_STEPS for post in posts]
    return min(count for count in (*posts, *reads) if count > steps)


class Peers:
    """One rank's side of the exchange. ``Outputs`` uses it in this order:

    1. The thread that writes the run's file calls ``agree_on_name``, on every rank.
    2. Every rank calls ``post`` when ``posts_at(steps)``. After each diagnosis during the run, the ranks other than 0
       call ``post_diagnosis``.
    3. Rank 0 calls ``read_some`` when ``reads_at(steps)`` or before a diagnosis, and then after each step while
       ``is_reading``. The results are in ``others`` and ``keys_to_log``.
    4. Every rank calls ``finish`` when the run ends.
    """

    def __init__(self, mailbox: Mailbox) -> None:
        self.mailbox = mailbox
        self.diagnosed: RankTotals | None = None
        """The result of this rank's last diagnosis. Its findings and costliest source lines go into each post."""
        self._posts: dict[int, tuple[RankTotals, float | None]] = {}  # by rank: its totals, and busy ms per step
        self._name = ""
        self._next_rank = 0  # where `read_some` goes on
        self._posted: tuple[int, float] = (0, 0.0)  # the run's steps and busy microseconds up to the last post
        self._busy_ms: float | None = None  # per step, between the last two calls of `post`

    @property
    def others(self) -> list[RankTotals]:
        """The other ranks' totals as last read, in the order of their ranks. Only rank 0 has any."""
        posts = sorted(self._posts.copy().items())
        return [totals for rank, (totals, _) in posts if rank != self.mailbox.rank]

    def agree_on_name(self, choose: Callable[[], str]) -> str:
        """Return the name that all ranks' files share. Rank 0 calls ``choose``, only once even if this is retried."""
        if self.mailbox.rank == 0:
            self._name = self._name or choose()
            self.mailbox.post("record name", self._name)
            return self._name
        wait_until(lambda: self.mailbox.read("record name"), _NAME_PATIENCE_S)
        if not (name := self.mailbox.read("record name")):
            raise TimeoutError("rank 0 has not named it")
        return str(name)

    def post(self, digest: Digest) -> None:
        """Post this rank's totals for the whole run, and its busy time per step since the last post."""
        busy_us = sum(digest.in_steps.get(name, 0) for name in STEP_BUCKETS if name != "comm")
        steps_before, before_us = self._posted
        steps = digest.steps - steps_before
        self._posted = (digest.steps, busy_us)
        is_comm_measured = "comm" in digest.in_steps  # under FSDP it is not, so the busy time is unknown
        self._busy_ms = (busy_us - before_us) / steps / 1000 if steps and is_comm_measured else None
        self._share(digest)

    def post_diagnosis(self, digest: Digest, diagnosed: RankTotals) -> None:
        """Post new findings. The busy time stays as it was, so that it is of the same steps on all ranks."""
        self.diagnosed = diagnosed
        self._share(digest)

    def _share(self, digest: Digest) -> None:
        totals = digest.rank_totals()
        if self.diagnosed:
            totals = replace(totals, findings=self.diagnosed.findings, lines=self.diagnosed.lines)
        self.mailbox.share({"totals": vars(totals), "busy_ms": self._busy_ms})

    @property
    def is_reading(self) -> bool:
        """Whether ``read_some`` has begun to go through the ranks, and has not reached the last one."""
        return self._next_rank > 0

    def read_some(self) -> None:
        """Read the latest posts of the next ``RANKS_AT_ONCE`` ranks."""
        ranks = range(self.mailbox.world_size)[self._next_rank : self._next_rank + RANKS_AT_ONCE]
        self._next_rank = ranks.stop % self.mailbox.world_size  # 0 after the last rank
        self._read(ranks)

    def read_all(self) -> None:
        self._read(range(self.mailbox.world_size))

    def _read(self, ranks: range) -> None:
        posts = self.mailbox.shared(ranks)
        self._posts |= {rank: (RankTotals.from_dict(post["totals"]), post["busy_ms"]) for rank, post in posts.items()}

    def keys_to_log(self) -> dict[str, float]:
        """Return the metrics that show a straggler: the busiest rank, and its ms per step above the least busy one."""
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
