"""Messages between ranks, through the key-value store of ``torch.distributed``.

A collective would hang if one rank did not join it. Nothing here waits for another rank beyond a stated time.
"""

import json
import secrets
import time
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any

import torch.distributed

from lightning_steptime.base import internals

PART = "the exchange between ranks"  # what a warning calls this code if it fails
END_PATIENCE_S = 5.0
_RUNS = "steptime/runs"  # the key of a counter of the mailboxes that rank 0 has opened, on all topics


class Mailbox:
    """Passes the messages of one run on one topic between its ranks.

    Every rank calls ``open``. It can then ``share`` a message that the others read with ``shared``, or use any key
    with ``post``, ``read``, ``update`` and ``count``. A rank joins on its first use, and only joined ranks are awaited.

    The store outlives a run, and even a restart by torchrun, so each run's keys are prefixed with a token of its own.
    With ``has_barrier``, rank 0 posts a random token as it opens its mailbox, and the caller promises that a barrier
    lies between that and any other rank's first use. Without it, each rank counts its own runs, and that is the token.
    """

    def __init__(self, store: Any, topic: str, rank: int, world_size: int, has_barrier: bool = True) -> None:
        self._whole_store = store
        self._topic = f"steptime/{topic}"
        self.rank = rank
        self.world_size = world_size
        self._token = "" if has_barrier else str(store.add(f"{self._topic}/runs/{rank}", 1))
        if rank == 0:
            store.set(self._topic, secrets.token_hex(8))
            store.add(_RUNS, 1)

    @classmethod
    def open(cls, topic: str, rank: int, world_size: int, has_barrier: bool = True) -> "Mailbox | None":
        """Return a mailbox for this topic, or None if there is no other rank to talk to."""
        dist = torch.distributed
        if world_size == 1 or not (dist.is_available() and dist.is_initialized()):
            return None
        if dist.get_backend() == "fake":
            return None
        return cls(internals.DEFAULT_STORE.get()(), topic, rank, world_size, has_barrier)

    @cached_property
    def _store(self) -> Any:
        """This run's part of the store. The first use registers this rank as a member."""
        whole = self._whole_store
        token = self._token or (whole.get(self._topic).decode() if whole.check([self._topic]) else "none")
        store = torch.distributed.PrefixStore(f"{self._topic}/{token}", whole)  # type: ignore[attr-defined]
        store.set(f"rank/{self.rank}", "null")
        store.add("members", 1)
        return store

    def join(self) -> None:
        """Make the other ranks' waits include this rank from now on. Any other use of the mailbox does that too."""
        self.count("members")

    def post(self, key: str, message: Any) -> None:
        self._store.set(key, json.dumps(message))

    def update(self, key: str, change: Callable[[Any], Any]) -> Any:
        """Replace the message (at first None) by ``change`` of it, atomically, and return the new one.

        ``change`` is applied until it changes nothing more, so it must be idempotent.
        """
        # `compare_set` writes only if the key has the expected value ("" for an absent key), and returns what it holds.
        current = self._store.compare_set(key, "", "null").decode()
        while (wanted := json.dumps(change(json.loads(current)))) != current:
            current = self._store.compare_set(key, current, wanted).decode()
        return json.loads(current)

    def read(self, key: str) -> Any:
        return json.loads(self._store.get(key)) if self._store.check([key]) else None

    def share(self, message: Any) -> None:
        """Post this rank's message in place of its earlier one."""
        self.post(f"rank/{self.rank}", message)

    def shared(self, ranks: Iterable[int] | None = None) -> dict[int, Any]:
        """Return the latest message of each rank, or of the given ones."""
        keys = {rank: f"rank/{rank}" for rank in ranks or range(self.world_size)}
        if not self._store.check(list(keys.values())):  # asking for an absent key would wait for it
            keys = {rank: key for rank, key in keys.items() if self._store.check([key])}
        texts = self._store.multi_get(list(keys.values())) if keys else []
        messages = zip(keys, map(json.loads, texts), strict=True)
        return {rank: message for rank, message in messages if message is not None}

    def count(self, key: str, amount: int = 0) -> int:
        """Add ``amount`` to the counter that all ranks share under ``key``, and return its value."""
        return int(self._store.add(key, amount))

    def wait_for_all(self, key: str, seconds: float) -> None:
        """Wait, for ``seconds`` at most, until every rank that has joined has counted itself under ``key``."""
        members = self.count("members")
        wait_until(lambda: self.count(key) >= members, seconds)

    def wait_at_the_end(self, key: str, seconds: float = END_PATIENCE_S) -> None:
        """Wait as ``wait_for_all`` does, but only until one such wait has timed out in this run, on any topic.

        A rank that is missing at the end of the run then delays the others once, and not once for each topic.
        """
        store = self._whole_store
        run_number = store.add(_RUNS, 0)  # adding 0 reads a counter
        timed_out_key = f"steptime/late/{run_number}"
        if not store.check([timed_out_key]):
            self.wait_for_all(key, seconds)
            if self.count(key) < self.count("members"):
                store.set(timed_out_key, "")


def wait_until(condition: Callable[[], object], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    pause = 0.001
    while not condition() and time.monotonic() < deadline:
        time.sleep(pause)
        pause = min(2 * pause, 0.1)
