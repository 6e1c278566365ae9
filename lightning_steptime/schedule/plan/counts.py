"""Counts the updates and scheduler steps that a run will really make. All counts are per rank.

A schedule that was made for other counts ends too early or too late.
An update is one optimizer step, and a window is the batches that gradient accumulation turns into one update.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple


@dataclass(frozen=True)
class Cadence:
    """Says how often a scheduler is stepped: ``times`` times at every ``frequency``-th batch or epoch."""

    interval: str = "step"
    frequency: int = 1
    times: int = 1


class _EpochRange(NamedTuple):
    """Consecutive epochs that each begin with ``start`` batches done, and end with ``stop`` batches done."""

    first_epoch: int
    epochs: int
    start: int
    stop: int
    accumulation: int


@dataclass(frozen=True)
class Plan:
    """The size of a run and how far it has come, from which the work that remains is counted.

    ``updates``, ``batches``, ``epochs`` and ``scheduler_steps`` count only what REMAINS, and need ``is_known``. For the
    whole run's totals, ask ``plan.from_the_start()``, or add ``updates_done`` to ``updates``.
    """

    batches_per_epoch: int | None  # None if unknown
    # The limits on the whole run, including what is done. None is no limit.
    max_epochs: int | None
    max_steps: int | None = None  # in updates
    accumulation: tuple[tuple[int, int], ...] = ((0, 1),)
    """Pairs of an epoch and the number of batches that make an update from that epoch on."""
    # How far the run has come.
    epoch: int = 0  # the current one, counted from 0
    batch: int = 0  # the batches of ``epoch`` that are done
    updates_done: int = 0
    # Of the rest, only `updates_on_short_window` changes a count. The others explain a schedule of the wrong length.
    world_size: int = 1
    replicas: int = 1  # the ranks that read different data
    num_nodes: int = 1
    batch_size: int | None = None
    optimizers: int = 1
    may_stop_early: bool = False  # by early stopping or a time limit
    length_is_a_limit: bool = False
    """The loader has no length of its own, and may end before ``batches_per_epoch``."""
    swa_epoch: int | None = None  # from this epoch on, stochastic weight averaging sets the LR
    updates_on_short_window: bool = True
    """Whether the batches left over at an epoch's end count as an update. Under DeepSpeed they do not."""
    is_manual: bool = False
    """Whether the user's own code steps the schedulers."""
    has_trainer: bool = True
    """Whether this is a Lightning fit and not a plain loop, so that advice may name Lightning's arguments and hooks."""

    def is_known(self, cadence: Cadence = Cadence()) -> bool:
        """Tell whether the number of scheduler steps at this cadence can be worked out; by default, of updates."""
        if self.batches_per_epoch is not None:
            return self.max_epochs is not None or self.max_steps is not None
        if cadence.interval == "epoch":
            return self.max_epochs is not None and self.max_steps is None
        return self.max_steps is not None and self.max_epochs is None

    @property
    def is_in_swa(self) -> bool:
        """Tell whether stochastic weight averaging has taken over the LR."""
        return self.swa_epoch is not None and self.epoch >= self.swa_epoch

    @property
    def updates(self) -> int:
        """Return the remaining updates, as Lightning counts them in ``global_step`` and for its schedulers."""
        return sum(
            part.epochs * self._updates(part.start, part.stop, part.accumulation) for part in self._epoch_ranges()
        )

    def real_updates(self, counted: int) -> int:
        """Return the optimizer's true updates by the time Lightning has ``counted``. Both are totals from the start.

        They differ only under DeepSpeed, whose engine carries an epoch's leftover batches over into its next update.
        Lightning starts each epoch's count anew, and never counts those batches.
        """
        if self.updates_on_short_window or self.batches_per_epoch is None:
            return counted
        whole_run = self.from_the_start()
        is_at_end = whole_run.is_known() and counted >= whole_run.updates
        batches = whole_run.batches if is_at_end else whole_run.after(counted).batches
        return batches // self.accumulation_in(self.epoch)

    @property
    def batches(self) -> int:
        """Return the remaining batches."""
        return sum(part.epochs * (part.stop - part.start) for part in self._epoch_ranges())

    @property
    def epochs(self) -> int:
        """Return the remaining epochs. One that has begun, or that ``max_steps`` cuts short, counts as one."""
        return sum(part.epochs for part in self._epoch_ranges())

    def scheduler_steps(self, cadence: Cadence) -> int:
        """Return the remaining steps of a scheduler with this cadence."""
        steps = 0
        every = cadence.frequency
        for first_epoch, epochs, start, stop, accumulation in self._epoch_ranges():
            if cadence.interval == "epoch":
                if stop == self._length:  # an epoch that is cut short does not step the scheduler
                    steps += (first_epoch + epochs) // every - first_epoch // every
            else:
                # Lightning steps after a batch that ends a window, if its number in the epoch is a multiple of `every`.
                period = math.lcm(every, accumulation)
                steps_per_epoch = stop // period - start // period
                if self._ends_in_short_window(stop, accumulation) and stop % every == 0:
                    steps_per_epoch += 1
                steps += epochs * steps_per_epoch
        return steps * cadence.times

    def accumulation_in(self, epoch: int) -> int:
        _, window = max(change for change in self.accumulation if change[0] <= epoch)  # the latest change so far
        return window

    def after(self, updates: int) -> "Plan":
        """Return the same run, stopped after this many more updates."""
        limit = self.updates_done + updates
        return replace(self, max_steps=limit if self.max_steps is None else min(limit, self.max_steps))

    def from_the_start(self) -> "Plan":
        """Return the same run with nothing done yet, so that its remaining counts are the totals."""
        return replace(self, epoch=0, batch=0, updates_done=0)

    @property
    def _length(self) -> int:
        """Return the batches in an epoch, or a dummy if that is unknown. No count that ``is_known`` depends on it."""
        if self.batches_per_epoch is not None:
            return self.batches_per_epoch
        return 1 if self.max_steps is None else 1 << 62  # under max_steps, one epoch that never ends

    def _updates(self, start: int, stop: int, accumulation: int) -> int:
        """Return the updates that one epoch makes between ``start`` and ``stop`` batches done."""
        whole_windows = stop // accumulation - start // accumulation
        return whole_windows + 1 if self._ends_in_short_window(stop, accumulation) else whole_windows

    def _ends_in_short_window(self, stop: int, accumulation: int) -> bool:
        """Tell whether the epoch ends with an update made from fewer batches than the accumulation asks for."""
        return self.updates_on_short_window and stop == self._length and stop % accumulation != 0

    def _epoch_ranges(self) -> Iterator[_EpochRange]:
        """Yield the rest of the run as ranges of identical epochs, so that counting need not visit each epoch."""
        if self.max_epochs is None and self.max_steps is None:
            raise ValueError("the run has no end")
        epoch = self.epoch
        start = self.batch
        length = self._length
        updates_left = math.inf if self.max_steps is None else self.max_steps - self.updates_done
        epoch_limit = math.inf if self.max_epochs is None else self.max_epochs
        while epoch < epoch_limit and updates_left > 0 and length:
            if start >= length:
                epoch = epoch + 1
                start = 0
                continue
            accumulation = self.accumulation_in(epoch)
            updates_per_epoch = self._updates(start, length, accumulation)
            if updates_left < updates_per_epoch:  # max_steps ends the run within this epoch
                stop = (start // accumulation + int(updates_left)) * accumulation
                yield _EpochRange(epoch, 1, start, stop, accumulation)
                return
            # The range ends at max_epochs, where the accumulation changes, or before the epoch that max_steps cuts.
            until = min([epoch_limit, *(first for first, _ in self.accumulation if first > epoch)])
            if updates_per_epoch and updates_left < math.inf:
                until = min(until, epoch + updates_left // updates_per_epoch)
            if until == math.inf and not start:  # every epoch is shorter than a window, and makes no update
                return
            epochs = 1 if start else int(until - epoch)  # an epoch that has begun is shorter than the next ones
            yield _EpochRange(epoch, epochs, start, length, accumulation)
            epoch = epoch + epochs
            start = 0
            updates_left -= epochs * updates_per_epoch
