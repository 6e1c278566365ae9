"""Marks for what Lightning does not name to its profiler. Each probe that does not fit leaves its bucket absent."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch.nn.parallel import DistributedDataParallel

from lightning_steptime.record.ledger import ENTER, EPOCH_LOOP, LEAVE, Span
from lightning_steptime.record.timeline import Timeline
from lightning_steptime.trainer.loop import fetches_inside_step
from lightning_steptime.trainer.namespaces import Trainer
from lightning_steptime.trainer.patches import Function, Patches, untraced

DATA, LOADER_START, COMM = Span("data"), Span("loader_start"), Span("comm")


class LoopProbes:
    def __init__(self, trainer: Trainer, timeline: Timeline, patches: Patches) -> None:
        self._trainer, self._timeline, self._patches = trainer, timeline, patches
        self._epoch_loop = trainer.fit_loop.epoch_loop
        self._next_fetch = DATA
        self.fetches = 0

    def steps(self, after_batch: Callable[[], None], after_epoch: Callable[[], None]) -> None:
        """``after_batch`` runs once the logging axis has ticked; ``after_epoch`` after the epoch's checkpoint."""
        self._span(self._epoch_loop, "run", EPOCH_LOOP)
        self._patches.wrap(self._epoch_loop, "on_advance_end", partial(_followed_by, after_batch))
        self._patches.wrap(self._trainer.fit_loop, "on_advance_end", partial(_followed_by, after_epoch))

    def failure(self, on_failure: Callable[[BaseException], None]) -> None:
        """``on_exception`` is never called in a spawned process, nor after another callback has failed in it."""

        def watching(run: Function) -> Function:
            def watched() -> Any:
                try:
                    return run()
                except BaseException as error:
                    on_failure(error)
                    raise

            return watched

        self._patches.wrap(self._trainer, "_run_stage", watching)

    def loader_start(self) -> None:
        def first_fetch_follows() -> None:
            # An unsized loader is read one ahead, so its first batch came with the iterator.
            has_first_batch = getattr(self._trainer.fit_loop._data_fetcher, "batches", None)
            self._next_fetch = DATA if has_first_batch else LOADER_START

        self._span(self._trainer.fit_loop, "setup_data", LOADER_START)
        self._span(self._epoch_loop, "on_run_start", LOADER_START)
        self._patches.wrap(self._epoch_loop, "on_run_start", partial(_followed_by, first_fetch_follows))

    def data(self) -> None:
        loop, mark = self._epoch_loop, self._timeline.mark
        starts, stops = loop._on_before_fetch, loop._on_after_fetch  # both or neither

        def before_fetch() -> None:
            starts()
            mark((ENTER, self._next_fetch))

        def after_fetch() -> None:
            mark((LEAVE, self._next_fetch))
            self._next_fetch = DATA
            self.fetches += 1
            stops()

        may_be_compiled = fetches_inside_step(self._trainer)
        self._patches.wrap(
            loop, "_on_before_fetch", lambda _: untraced(before_fetch) if may_be_compiled else before_fetch
        )
        self._patches.wrap(loop, "_on_after_fetch", lambda _: untraced(after_fetch) if may_be_compiled else after_fetch)

    def validation(self) -> None:
        self._span(self._epoch_loop.val_loop, "run", Span("validation"))

    def checkpoint(self) -> None:
        self._span(self._trainer, "save_checkpoint", Span("checkpoint"))
        self._span(self._trainer.strategy, "remove_checkpoint", Span("checkpoint"))
        for logger in self._trainer.loggers:  # where a tracker uploads the file
            self._span(logger, "after_save_checkpoint", Span("checkpoint"))

    def logging(self) -> None:
        for logger in self._trainer.loggers:
            for name in ("log_metrics", "save"):
                self._span(logger, name, Span("logging"), within_step=True)

    def measures_comm(self) -> bool:
        """Sharded strategies communicate all through forward and backward, where we cannot tell it apart."""
        return self._trainer.world_size > 1 and isinstance(self._trainer.strategy.model, DistributedDataParallel)

    def comm(self) -> None:
        self._span(self._trainer.strategy.model, "_pre_forward", COMM)  # broadcasts the buffers

    def _span(self, owner: object, name: str, span: Span, within_step: bool = False) -> None:
        def timed(original: Function) -> Function:
            spanned = self._timeline.spanned(span, original)
            return untraced(spanned) if within_step else spanned

        self._patches.wrap(owner, name, timed)


def _followed_by(after: Callable[[], None], function: Function) -> Function:
    def both(*args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        after()
        return result

    return both
