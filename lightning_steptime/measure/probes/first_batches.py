"""Looks at a run's first batches while they are still on the host: are they pinned, padded, or the same again?

These show kinds of waste that timings alone do not.
This is a probe: the run calls its ``on_*`` methods, and saves what ``facts`` returns.
"""

import zlib
from itertools import islice
from typing import Any

import torch

from lightning_steptime.measure.batches import is_on_host, named_tensors, where_padded
from lightning_steptime.measure.probe import Probe
from lightning_steptime.record.schema import LoaderFacts

_BATCHES = 12
_ROUNDS = 3  # a round is one batch from each worker
_MAX_TENSORS = 64
_CHECKED_TENSORS = 8
_CHECKED_VALUES = 1024


class FirstBatches(Probe):
    """Inspects the first batches. It reads only tensors on the CPU, and keeps only shares and checksums."""

    name = "the look at the first batches"
    wants_more = False  # the run reads this, and stops passing on batches once no probe wants them

    def on_setup(self) -> None:
        self._facts: LoaderFacts = {}
        self._count = 0
        self._checksums: list[int] = []
        self._positions = 0  # in all masks so far, whether token or padding
        self._padded = 0
        self._beyond_longest = 0  # padding beyond the longest sequence of its batch

    def on_start(self) -> None:
        if not self._count:
            self.restart()

    def restart(self) -> None:
        """Forget the batches so far, and expect the first of the loop's current loader."""
        self.on_setup()
        loaders = self.loop.loaders()
        loader = loaders[0] if len(loaders) == 1 else None
        self._is_stream = loader is not None and loader.reads_a_stream
        self._workers = max(1, loader.num_workers if loader is not None else 0)
        self._wanted = max(_BATCHES, _ROUNDS * self._workers if self._is_stream else 0)
        self.wants_more = True

    def facts(self) -> LoaderFacts:
        return self._facts

    def look_at(self, batch: Any) -> None:
        """Inspect a training batch if more are wanted. An adapter calls this before its transfer to the device."""
        if not self.wants_more:
            return
        self._count += 1
        self.wants_more = self._count < self._wanted
        with self.timeline.our_work():
            self.guarded(self._inspect, batch)

    def _inspect(self, batch: Any) -> None:
        named = [(name, tensor) for name, tensor in islice(named_tensors(batch), _MAX_TENSORS) if is_on_host(tensor)]
        tensors = [tensor for _, tensor in named]
        if self._count == 1 and self.run.device.is_cuda and tensors:  # a loader leaves an unknown type unpinned
            pinned = sum(tensor.numel() for tensor in tensors if tensor.is_pinned())
            self._facts["batch_is_pinned"] = 2 * pinned >= sum(tensor.numel() for tensor in tensors)
        for name, tensor in named:
            if (is_padding := where_padded(name, tensor)) is not None:
                self._add_padding(is_padding)
        if self._is_stream:
            self._checksums.append(_checksum(tensors))
            self._compare_batches()

    def _add_padding(self, is_padding: torch.Tensor) -> None:
        self._positions += is_padding.numel()
        self._padded += int(is_padding.sum())
        self._beyond_longest += int(is_padding.all(dim=0).sum()) * len(is_padding)
        shares = {"share": self._padded / self._positions, "beyond_longest": self._beyond_longest / self._positions}
        self._facts["padding"] = {**shares, "batches": self._count}

    def _compare_batches(self) -> None:
        """Note whether all workers yield the same batches, and keep checksums for comparing the ranks.

        An iterable data set that is not sharded gives each worker, or rank, the same data. Workers take turns, so
        all batches of a round are then equal. Data that is the same in two rounds, or has no tensor, does not count.
        """
        if len(self._checksums) != _ROUNDS * self._workers:
            return
        rounds = [self._checksums[at : at + self._workers] for at in range(0, len(self._checksums), self._workers)]
        firsts = [checksums[0] for checksums in rounds]
        if len(set(firsts)) < _ROUNDS:
            return
        if self._workers > 1 and all(len(set(checksums)) == 1 for checksums in rounds):
            self._facts["repeats_among_workers"] = self._workers
        should_ranks_differ = self.loop.replicas() == self.loop.world_size > 1  # not so with tensor parallelism
        if should_ranks_differ:
            self._facts["batch_checksums"] = firsts


def _checksum(tensors: list[torch.Tensor]) -> int:
    checksum = 0
    for tensor in tensors[:_CHECKED_TENSORS]:
        odd_stride = tensor.numel() // _CHECKED_VALUES | 1  # so that it does not line up with the tensor's rows
        values = tensor.detach().flatten()[::odd_stride]
        checksum = zlib.crc32(repr(values.tolist()).encode(), checksum)
    return checksum
