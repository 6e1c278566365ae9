"""Replays schedulers: runs copies of them ahead of the training, to learn their future LRs.

"Pure" schedulers, which have only a library's code, run in this process. The user's code may have side effects, so it
runs in a sandboxed child process with a budget of time.
"""

import random
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
import torch

from lightning_steptime.schedule.replay.child import run_in_child
from lightning_steptime.schedule.replay.errors import IS_RANDOM, NoIsolation, NotReplayable, reads_progress
from lightning_steptime.schedule.replay.pure import copy_of, is_pure, private_tensors

T = TypeVar("T")

Work = Callable[["Replay"], Iterator[T]]
"""A generator function that may do anything to the schedulers it is given.

It yields ever better results, and the last one counts. So a child that runs out of time may still have an answer.
"""

_SHARE_OF_RUN = 0.01  # the most that replays may take of a long run
_MIN_SECONDS = 0.1  # a child needs that long just to start


@dataclass
class Replay:
    """Holds copies of one optimizer's schedulers for one piece of work, and notices what makes them unpredictable."""

    schedulers: Sequence[Any]
    deadline: float
    is_pure: bool = False
    has_shared_state: bool = False
    """Whether the copies share closures with the originals. A replay may then change those, so it can run only once."""
    # The ``watch`` function given to the ``Replayer`` has these two lists filled while the copies run.
    progress_read: list[str] = field(default_factory=list)
    """The attributes that were read and that change as the run goes on, such as ``global_step``."""
    unset_read: list[str] = field(default_factory=list)
    """The user's attributes that were read while None, empty or 0. Each may be a constant, or a counter."""

    def __post_init__(self) -> None:
        self._rng_at_start = None if self.is_pure else _rng_states()

    def check(self) -> None:
        """Raise ``NotReplayable`` if what has run so far would not go the same way in the real run."""
        if self.progress_read:
            raise reads_progress(self.progress_read[0])
        if self._rng_at_start and self._rng_at_start != _rng_states():
            raise NotReplayable(IS_RANDOM)


class Replayer:
    """Replays pure schedulers here, on a copy, and all others in a child.

    Children share a budget of ``seconds``, which refills by a hundredth of the time that passes. If no child can be
    started, the user's code is not replayed, except by ``check-lr`` (``is_preflight``), which has no training to harm.
    """

    def __init__(
        self,
        seconds: float,
        is_preflight: bool = False,
        watch: Callable[[Replay], None] = lambda replay: None,
        shared: Sequence[object] = (),
    ) -> None:
        """``watch`` makes a replay notice reads of the loop's progress. Objects in ``shared`` are never copied."""
        self._watch = watch
        self._shared = shared
        self.is_preflight = is_preflight
        self._budget_left_s = seconds
        self._full_budget_s = self._budget_left_s
        self._last_used = time.monotonic()

    def run(self, schedulers: Sequence[Any], work: Work[T]) -> T:
        """Return the last result of ``work`` on copies of the schedulers, or raise ``NotReplayable``.

        ``schedulers`` may be empty, to run other code of the user's with the same isolation.
        """
        began = time.monotonic()
        seconds = min(self._full_budget_s, self._budget_left_s + _SHARE_OF_RUN * (began - self._last_used))
        if schedulers and is_pure(schedulers):
            return _run_here(work, Replay(copy_of(schedulers), began + self._full_budget_s, is_pure=True))
        if seconds < _MIN_SECONDS:
            raise NotReplayable("replaying it would take too much of the run's time")
        try:
            return self._run_in_child(schedulers, work, seconds)
        except NoIsolation:
            if not self.is_preflight:
                raise
            copies = copy_of(schedulers, self._shared) if schedulers else []
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                return _run_here(work, self._watched(copies, began + seconds, has_shared_state=True))
        finally:
            self._last_used = time.monotonic()
            self._budget_left_s = seconds - (self._last_used - began)

    def _run_in_child(self, schedulers: Sequence[Any], work: Work[T], seconds: float) -> T:
        # This list also keeps the originals alive in the child, where freeing a GPU tensor is not safe.
        tensors = list(private_tensors(schedulers)) if schedulers else []
        deadline = time.monotonic() + 0.9 * seconds  # the last tenth is for sending the result to the parent

        def in_child() -> Iterator[T]:
            for container, key, _original, cpu_copy in tensors:  # the child may not use the GPU
                container[key] = cpu_copy
            return _checked(work, self._watched(schedulers, deadline))

        return run_in_child(in_child, seconds)

    def _watched(self, schedulers: Sequence[Any], deadline: float, has_shared_state: bool = False) -> Replay:
        replay = Replay(schedulers, deadline, has_shared_state=has_shared_state)
        self._watch(replay)
        return replay


def _checked(work: Work[T], replay: Replay) -> Iterator[T]:
    """Yield the results of ``work``, checking before each that the real run would go the same way."""
    try:
        for result in work(replay):
            replay.check()
            yield result
    except NotReplayable:
        replay.check()  # if the code read the run's progress or drew random numbers, give that as the reason
        raise


def _run_here(work: Work[T], replay: Replay) -> T:
    with np.errstate(all="ignore"):  # for this thread alone
        results = list(_checked(work, replay))
    return results[-1]


def _rng_states() -> tuple[Any, ...]:
    _, keys, *position = np.random.get_state()
    return random.getstate(), bytes(keys), position, torch.get_rng_state().numpy().tobytes()  # type: ignore[arg-type]
