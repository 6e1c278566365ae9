"""Counts each step's tokens without padding, for the rate of tokens a second. It needs a batch's mask on the host."""

from itertools import islice
from typing import Any

import numpy as np
import torch

from lightning_steptime.measure.batches import is_on_host, named_tensors, where_padded
from lightning_steptime.measure.probe import Probe
from lightning_steptime.record.buckets import Row

_MAX_TENSORS = 64


class Tokens(Probe):
    """Learns from the first batch which tensors are masks, and from then on only counts their entries."""

    name = "the count of tokens"
    wants_more = True

    def on_setup(self) -> None:
        self._masks: set[str] | None = None
        self._tokens = 0

    def restart(self) -> None:
        """Forget the batches so far, which turned out not to be training."""
        self.on_setup()
        self.wants_more = True

    def look_at(self, batch: Any) -> None:
        """Count a training batch's tokens. An adapter calls this before the batch's transfer to the device."""
        if self.wants_more:
            self.guarded(self._count, batch)

    def _count(self, batch: Any) -> None:
        named = list(islice(named_tensors(batch), _MAX_TENSORS))
        if self._masks is None:
            self._masks = {name for name, each in named if is_on_host(each) and where_padded(name, each) is not None}
            self.wants_more = bool(self._masks)
        for name, mask in named:
            if name in self._masks and is_on_host(mask):
                # Prefer numpy, which wakes none of torch's threads.
                can_use_numpy = not (mask.is_floating_point() or mask.requires_grad)
                marked = int(np.count_nonzero(mask.numpy()) if can_use_numpy else torch.count_nonzero(mask))
                # A padding mask marks the padding, and an attention mask marks the tokens.
                self._tokens += mask.numel() - marked if name.endswith("padding_mask") else marked

    def on_step(self, row: Row) -> None:
        if self._tokens:
            row["tokens"] = self._tokens
            self._tokens = 0
