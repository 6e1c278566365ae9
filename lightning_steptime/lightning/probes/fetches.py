"""Times the wait for each batch and the start-up of each data loader.

Each is a span: a stretch of time that counts towards one bucket of the step's time, here `data` or `loader_start`.
Marks are the timestamps at its ends. On a GPU, an ``ON_HOST`` mark needs only the host's time, an ``IN_LOOP`` one a
CUDA event, and an ``ANYWHERE`` one also a check that no CUDA graph is being captured. A row holds one step's numbers,
and facts are what is recorded about the whole run.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

from lightning_steptime.base.patches import Function, followed_by, never_compiled
from lightning_steptime.lightning import internals, loops
from lightning_steptime.lightning.probes.trainer_probe import TrainerProbe
from lightning_steptime.measure.clock.marks import ANYWHERE, COUNT, ENTER, IN_LOOP, LEAVE, ON_HOST, Mark, Span
from lightning_steptime.measure.probes.loader_starts import settings_of
from lightning_steptime.record.buckets import LOADER, Row
from lightning_steptime.record.schema import LoaderFacts, LoaderSettings

_MAX_LOADERS = 64


class _Fetch:
    """The marks that begin and end one kind of batch fetch.

    ``enter`` and ``leave`` are indexed by ``timeline.in_step``: the first mark is for a fetch by Lightning's loop, and
    the second for a fetch inside a step that takes ``dataloader_iter``.
    """

    def __init__(self, span: Span) -> None:
        self.span = span
        self.enter = (Mark(ENTER, span, ON_HOST), Mark(ENTER, span, ANYWHERE))
        self.leave = (Mark(LEAVE, span, IN_LOOP), Mark(LEAVE, span, ANYWHERE))


_DATA = _Fetch(Span("data"))
_LOADER_START = _Fetch(Span("loader_start"))


class Fetches(TrainerProbe):
    """Counts the wait for a batch as `data`, and an iterator's creation and first batch as `loader_start`.

    Lightning has no hook around a fetch, but calls its profiler's ``start`` and ``stop`` there, so those are wrapped.
    For training and for evaluation alike, ``_*_started`` runs once the loop has made its iterator, and then
    ``_before_*_fetch`` and ``_after_*_fetch`` run around each batch.
    """

    name = "the `data` and `loader_start` buckets"

    def on_setup(self) -> None:
        trainer = self.trainer
        stage = self.loop.stage
        self._in_fit = stage == "fit"
        self._training_loop = loops.loop_of(trainer, "fit")
        self._evaluation_loop = loops.evaluation_loop(trainer, stage)
        self._training_fetch = _DATA  # what the next training fetch counts as
        self._fetches = 0  # training fetches in this step
        # Which evaluation loader a fetch reads is known only afterwards, so the fetch begins with these generic marks.
        self._unassigned_fetch = _Fetch(Span("data", is_validations=self._in_fit))
        self._loader = -1  # the index of the evaluation loader that has already started, or -1
        self._settings: list[LoaderSettings | None] = []  # of each evaluation loader
        # By the profiler's name for a fetch, the method to call before it and after it.
        before = {internals.FETCH_ACTIONS["validate" if self._in_fit else stage]: self._before_evaluation_fetch}
        after = dict.fromkeys(before, self._after_evaluation_fetch)
        start_span = Span("loader_start", detail=f"{LOADER}0/loader_start", is_validations=self._in_fit)
        # The method that makes an iterator is wrapped twice: to time it, and to learn that it has run.
        timed_as_start = partial(self.timeline.spanned, start_span)
        self.patches.wrap_private(internals.START_EVALUATION_ITERATOR, self._evaluation_loop, timed_as_start)
        started = followed_by(self.guarded, self._evaluation_started)
        self.patches.wrap_private(internals.START_EVALUATION_ITERATOR, self._evaluation_loop, started)
        if self._in_fit:
            before[internals.FETCH_ACTIONS["fit"]] = self._before_training_fetch
            after[internals.FETCH_ACTIONS["fit"]] = self._after_training_fetch
            for private in (internals.SET_UP_TRAINING_DATA, internals.START_TRAINING_ITERATOR):
                self.patches.wrap_private(private, trainer, partial(self.timeline.spanned, _LOADER_START.span))
            started = followed_by(self.guarded, self._training_started)
            self.patches.wrap_private(internals.START_TRAINING_ITERATOR, trainer, started)
        self.patches.wrap(trainer.profiler, "start", partial(self._with_fetch_hooks, before))
        self.patches.wrap(trainer.profiler, "stop", partial(self._with_fetch_hooks, after))

    def _with_fetch_hooks(self, methods: dict[str, Callable[[], None]], original: Function) -> Function:
        """Return a profiler method that first calls the entry of ``methods`` for the action's name, if any."""
        timeline = self.timeline
        guarded = self.run.guard.run
        in_a_step = never_compiled(guarded)  # a step that takes `dataloader_iter` may be a compiled function

        def watched(action_name: str, *args: Any, **kwargs: Any) -> Any:
            if type(action_name) is str and (method := methods.get(action_name.rpartition(".")[2])):
                run = in_a_step if timeline.in_step else guarded
                run(self.name, method)
            return original(action_name, *args, **kwargs)

        return watched

    def needs_every_step(self) -> bool:
        return self._in_fit and loops.fetches_inside_step(self._training_loop)

    def on_step(self, row: Row) -> None:
        # A step that takes `dataloader_iter` may fetch several batches, and `samples` would count only the last one.
        if self._fetches != row["batches"]:
            row.pop("samples", None)
        self._fetches = 0

    def facts(self) -> LoaderFacts:
        return {"evaluation_loaders": self._settings} if self._settings else {}

    def _training_started(self) -> None:
        # If Lightning has prefetched, the first batch was already timed with the creation of the iterator.
        self._training_fetch = _DATA if loops.has_read_ahead(self._training_loop) else _LOADER_START

    def _before_training_fetch(self) -> None:
        self.timeline.mark(self._training_fetch.enter[self.timeline.in_step])

    def _after_training_fetch(self) -> None:
        self.timeline.mark(self._training_fetch.leave[self.timeline.in_step])
        self._training_fetch = _DATA
        self._fetches += 1

    def _evaluation_started(self) -> None:
        self._settings = list(map(settings_of, loops.loaders_of(self._evaluation_loop)[:_MAX_LOADERS]))
        self._loader = 0 if loops.has_read_ahead(self._evaluation_loop) else -1

    def _before_evaluation_fetch(self) -> None:
        self.timeline.mark(self._unassigned_fetch.enter[self.timeline.in_step])

    def _after_evaluation_fetch(self) -> None:
        """End the fetch and relabel its first mark, since only now is it known which loader was read."""
        timeline = self.timeline
        if not self._settings:  # a `trainer.validate()` within the fit has a loop of its own
            timeline.mark(self._unassigned_fetch.leave[timeline.in_step])
            return
        index = min(loops.current_loader(self._evaluation_loop), len(self._settings) - 1)
        fetch = _evaluation_fetch("data" if index == self._loader else "loader_start", index, self._in_fit)
        self._loader = index
        in_step = timeline.in_step
        was_relabelled = timeline.replace_last(self._unassigned_fetch.enter[in_step], fetch.enter[in_step])
        timeline.mark((fetch if was_relabelled else self._unassigned_fetch).leave[in_step])
        timeline.mark(COUNT, f"{fetch.span.detail}_fetches")  # adds 1 to this column of the row


@cache
def _evaluation_fetch(bucket: str, loader: int, in_fit: bool) -> _Fetch:
    return _Fetch(Span(bucket, detail=f"{LOADER}{loader}/{bucket}", is_validations=in_fit))
