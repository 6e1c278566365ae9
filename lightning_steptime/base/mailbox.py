"""Passes messages between the ranks of a job, through the key-value store of ``torch.distributed``.

A collective would hang the training if one rank did not join it, for example because our code has failed there.
With the store, a rank writes and reads keys alone, and never waits for another rank beyond a stated time.

Messages are JSON, and a key has the form ``steptime/<topic>/<token>/<key>``. For example, rank 2's latest message on
the topic "timing" is under ``steptime/timing/9f3a61c07b2e55d4/rank/2``. The token tells one run's keys from another's,
since the store outlives a run, and even a restart by torchrun.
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
END_PATIENCE_S = 5.0  # how long a rank waits for the others at the end of a run
# The key of a counter of the mailboxes that rank 0 has opened, on all topics.
# A run opens its mailboxes as it begins, so at the run's end the count is a number for that run which all topics share.
_RUNS = "steptime/runs"
_NO_MESSAGE = "null"  # the JSON for None
_ABSENT = ""  # the expected value by which the store's `compare_set` matches a key that does not exist
_NO_TOKEN = "none"  # stands in for the token if rank 0 has never posted one


class Mailbox:
    """Passes the messages of one run on one topic between its ranks.

    Every rank calls ``open``. It can then ``share`` a message that the others read with ``shared``, or use any key
    with ``post``, ``read``, ``update`` and ``count``. A rank joins on its first use, and only joined ranks are awaited.

    The ranks must agree on the run's token without waiting for each other. There are two ways:

    - With ``has_barrier``, rank 0 posts a random token as it opens its mailbox, and each rank reads it on first use.
      The caller promises a barrier in between, or else a rank could read the previous run's token.
    - Without a barrier, each rank counts the mailboxes that it has opened on this topic, and the count is the token.
      The counts agree as long as every rank makes the same runs.
    """

    def __init__(self, store: Any, topic: str, rank: int, world_size: int, has_barrier: bool = True) -> None:
        self._whole_store = store
        self._topic = f"steptime/{topic}"
        self.rank = rank
        self.world_size = world_size
        # An empty token means that `_store` has to read the one which rank 0 posts under the topic's own key.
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
        if dist.get_backend() == "fake":  # `check-lr` simulates a job with this backend, and no other rank exists
            return None
        return cls(internals.DEFAULT_STORE.get()(), topic, rank, world_size, has_barrier)

    @cached_property
    def _store(self) -> Any:
        """This run's part of the store, which puts the topic and the token before each key.

        The property is cached, so its body runs once, at the mailbox's first use. That is how a rank joins.
        """
        whole = self._whole_store
        token = self._token or (whole.get(self._topic).decode() if whole.check([self._topic]) else _NO_TOKEN)
        store = torch.distributed.PrefixStore(f"{self._topic}/{token}", whole)  # type: ignore[attr-defined]
        store.set(f"rank/{self.rank}", _NO_MESSAGE)  # once all ranks have joined, `shared` needs only one check
        store.add("members", 1)
        return store

    def join(self) -> None:
        """Make the other ranks' waits include this rank from now on. Any other use of the mailbox does that too."""
        self.count("members")  # only reads the counter; the first access to `_store` does the joining

    def post(self, key: str, message: Any) -> None:
        self._store.set(key, json.dumps(message))

    def update(self, key: str, change: Callable[[Any], Any]) -> Any:
        """Replace the message (at first None) by ``change`` of it, atomically, and return the new one.

        ``change`` is applied until it changes nothing more, so it must be idempotent.
        """
        # `compare_set` writes only if the key has the expected value, and either way returns what the key then holds.
        # So if another rank writes in between, the loop applies `change` to that rank's message.
        current = self._store.compare_set(key, _ABSENT, _NO_MESSAGE).decode()
        while (wanted := json.dumps(change(json.loads(current)))) != current:
            current = self._store.compare_set(key, current, wanted).decode()
        return json.loads(current)

    def read(self, key: str) -> Any:
        """Return the message under this key, or None if there is none yet."""
        return json.loads(self._store.get(key)) if self._store.check([key]) else None

    def share(self, message: Any) -> None:
        """Post this rank's message in place of its earlier one."""
        self.post(f"rank/{self.rank}", message)

    def shared(self, ranks: Iterable[int] | None = None) -> dict[int, Any]:
        """Return the latest message of each rank, or of the given ranks. A rank that has shared none is left out."""
        keys = {rank: f"rank/{rank}" for rank in ranks or range(self.world_size)}
        # Getting an absent key would wait for it. So unless `check` finds all the keys, keep only those that exist.
        if not self._store.check(list(keys.values())):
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
    """Return once the condition holds or the time is up. The pause between two tries grows from 1 ms to 0.1 s."""
    deadline = time.monotonic() + seconds
    pause = 0.001
    while not condition() and time.monotonic() < deadline:
        time.sleep(pause)
        pause = min(2 * pause, 0.1)
