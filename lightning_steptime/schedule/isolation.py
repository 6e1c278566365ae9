"""Keeps a replay's warnings and output from the user, and its random draws from the run.

All three are process-wide, and other threads may be using them.
"""

import random
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import lru_cache
from threading import RLock, get_ident
from typing import Any

import numpy as np
import torch

from lightning_steptime.schedule.replay import NotReplayable

_one_at_a_time = RLock()


@contextmanager
def undisturbed(may_draw: bool = True) -> Iterator[None]:
    """A draw cannot be traced to its thread, so the generators are left alone unless the scheduler ``may_draw``."""
    with _one_at_a_time, _muted(), _rewound() if may_draw else nullcontext():
        yield


class _Mute:
    """Stands in for standard output, and for the pattern of a warnings filter. It acts on one thread only."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self.thread: int | None = None
        self.has_printed = False

    def match(self, message: str) -> bool:
        return get_ident() == self.thread

    def write(self, text: str) -> Any:
        if get_ident() != self.thread:
            return self._stream and self._stream.write(text)
        self.has_printed = True
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


# Kept alive, because another thread's `print` holds no reference of its own to the stream that it is writing to.
_mute_for = lru_cache(maxsize=4)(_Mute)


@contextmanager
def _muted() -> Iterator[None]:
    stream = sys.stdout
    mute, filters = _mute_for(stream), warnings.filters
    ignore = ("ignore", mute, Warning, None, 0)
    mute.thread, mute.has_printed = get_ident(), False
    try:
        filters.insert(0, ignore)  # type: ignore[attr-defined]
        sys.stdout = mute
        yield
    finally:
        mute.thread = None
        if sys.stdout is mute:
            sys.stdout = stream
        with suppress(ValueError):
            filters.remove(ignore)  # type: ignore[attr-defined]
    if mute.has_printed:
        raise NotReplayable("it prints, and a replay would say everything twice")


@contextmanager
def _rewound() -> Iterator[None]:
    python, numpy, cpu = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        yield
    finally:
        drew = random.getstate() != python or not torch.equal(cpu, torch.get_rng_state())
        drew = drew or not all(map(np.array_equal, numpy, np.random.get_state()))
        if drew:
            random.setstate(python)
            np.random.set_state(numpy)
            torch.set_rng_state(cpu)
    if drew:
        raise NotReplayable("random numbers were drawn while it was replayed")
