"""Checks one optimizer's LR schedule in a plain loop, where only the run shows how the scheduler is stepped.

The main question is whether the schedule is as long as the run. Running a copy of the scheduler ahead (a "replay")
shows where the schedule ends, say at a position of 1,000 scheduler steps. Watching the real scheduler shows how often
it is stepped (its "cadence"), say at each update. A run of 4,000 updates then outlasts the schedule.

If the run's length is known, ``judge`` gives that verdict as soon as the cadence is known. Otherwise the schedule's end
is remembered: ``_follow`` warns once the run is well past that end, and ``finish`` compares the two lengths afterwards.

The check also reports a scheduler that is never stepped, an LR that other code overwrites, and an oddly shaped curve.
"""

import gc
import math
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, NamedTuple

from lightning_steptime.findings import Finding
from lightning_steptime.formatting import counted
from lightning_steptime.loop.plain_loop import PlainLoop
from lightning_steptime.measure.used_lrs import UsedLRs
from lightning_steptime.record.lr_curve import distinct
from lightning_steptime.schedule.finding_log import FindingLog
from lightning_steptime.schedule.plan.counts import Cadence, Plan
from lightning_steptime.schedule.predict import length
from lightning_steptime.schedule.predict.ending import ScheduleEnd
from lightning_steptime.schedule.predict.notices import changed_by_others, not_checked
from lightning_steptime.schedule.predict.prediction import PlannedRun, Prediction, predict
from lightning_steptime.schedule.replay.errors import NotReplayable
from lightning_steptime.schedule.replay.replayer import Replayer
from lightning_steptime.schedule.replay.schedulers import (
    last_lrs,
    plateau_in,
    position_of,
    state_of,
    uses_torch_step,
    with_inner,
)
from lightning_steptime.schedule.shape import JUDGED_CURVES, Circumstances, base_lr_of, judge_shape

REPLAY_SECONDS = 4.0
_FIRST_SHAPE_CHECK = 6  # updates; a warm-up that starts at its peak shows by then
_MAX_UPDATES_BETWEEN_SHAPE_CHECKS = 1000
_IDLE_UPDATES = 100  # without epochs, a scheduler that has not moved for this many updates has been forgotten
_TOLERANCE = 1e-6
_MAX_OPTIMIZER_WRAPPERS = 2


class _Move(NamedTuple):
    """An update before which the scheduler had been stepped."""

    update: int  # counted from 0
    epoch: int
    steps: int  # calls of `scheduler.step()` since the previous update
    is_first_of_epoch: bool


class ScheduleCheck:
    """Finds an optimizer's scheduler, learns how often it is stepped, and compares its length with the run's.

    ``Schedules`` creates it at the optimizer's first update, and calls ``after_update`` at each later one,
    ``after_step`` after each training step, and ``finish`` at the end. ``used`` has the LRs that the updates have used.
    """

    def __init__(
        self,
        loop: PlainLoop,
        used: UsedLRs,
        report: Callable[[Finding], object],
        our_work: Callable[[], AbstractContextManager[None]],
    ) -> None:
        """``report`` receives each finding. Time within ``our_work()`` is counted as our overhead."""
        optimizer = used.optimizer
        self.optimizer = weakref.ref(optimizer)
        self.name = used.names[0]
        self.cadence: Cadence | None = None
        self.prediction: Prediction | None = None
        self._loop = loop
        self._used = used
        self.report = report
        self._our_work = our_work
        self._replayer = Replayer(REPLAY_SECONDS)
        self._base_lr = base_lr_of(optimizer.param_groups[0])
        self._updates = 1
        self._next_shape_check = _FIRST_SHAPE_CHECK
        self._first_epoch = loop.epoch()
        self._last_epoch = loop.epoch()
        self._moves: list[_Move] = []
        self._end_to_watch: ScheduleEnd | None = None  # the schedule's end, while the run may yet miss or overrun it
        self._first_move: int | None = None  # the update before which the scheduler was first stepped
        self._described_for_batches = 0  # the accumulation with which the length was last described
        self._steps_an_update = 0
        self._has_reported_overrun = False
        self.is_set_by_others = False
        """Whether the LR in use has differed from the scheduler's, so that other code must be setting it."""
        scheduler = self._find_scheduler(optimizer)
        self.scheduler: Callable[[], Any] = weakref.ref(scheduler) if scheduler else lambda: None
        self.scheduler_name = type(scheduler).__name__ if scheduler else ""
        self._position = (position_of(scheduler) or 0) if scheduler else 0
        self._first_position = self._position

    def _find_scheduler(self, optimizer: Any) -> Any:
        """Return the one scheduler that can be replayed, and tell the user if there is another kind."""
        if "initial_lr" not in optimizer.param_groups[0]:  # a scheduler sets it, unless it follows a metric
            return None
        schedulers = [each for each in _schedulers_of(optimizer) if not plateau_in(each)]
        if len(schedulers) == 1 and position_of(schedulers[0]) is not None:
            return schedulers[0]
        if schedulers:
            reason = "several schedulers share one optimizer" if schedulers[1:] else "it does not count its steps"
            self.report(not_checked("The schedule's length", reason))
        return None

    @property
    def has_moved(self) -> bool:
        return self._position != self._first_position

    def after_update(self, used: UsedLRs) -> None:
        self._used = used
        self._updates += 1
        if (scheduler := self.scheduler()) is not None:
            self._follow(scheduler, used)
        if self._updates >= self._next_shape_check:
            self._next_shape_check += min(_MAX_UPDATES_BETWEEN_SHAPE_CHECKS, self._updates)  # the gaps double
            with self._our_work():
                self._judge_curves(has_ended=False)

    def _follow(self, scheduler: Any, used: UsedLRs) -> None:
        """Learn the cadence, and report an LR that is not the scheduler's, or a run that outlasts the schedule."""
        position = position_of(scheduler) or 0
        epoch = self._loop.epoch()
        if self.cadence is None and position > self._position:
            is_first_of_epoch = epoch != self._last_epoch
            move = _Move(self._updates - 1, epoch, position - self._position, is_first_of_epoch)
            self._moves = [*self._moves[-2:], move]  # `_observed_cadence` needs the last three
            self._first_move = self._first_move or move.update
            if cadence := self._observed_cadence():
                self.cadence = cadence
                with self._our_work():
                    self.judge(self.plan(), cadence)
        self._position = position
        self._last_epoch = epoch
        lr = used.by_group[0]
        if type(lr) is not float:  # a tensor on a GPU, and reading it would make the host wait
            return
        scheduled = last_lrs(scheduler)[:1] if uses_torch_step(scheduler) else ()
        if scheduled and not self.is_set_by_others and not math.isclose(lr, scheduled[0], rel_tol=_TOLERANCE):
            self.is_set_by_others = True
            self.report(changed_by_others(self.name, used.updates - 1, lr, scheduled[0], "your own code", "note"))
        end = self._end_to_watch
        if end and not self._has_reported_overrun and position > (1 + length.WASTED_SHARE) * end.position + 1:
            self._has_reported_overrun = True
            self.report(length.outlived(end, position, lr))

    @property
    def starts_late(self) -> bool:
        """Whether the scheduler stood still for longer at first than later, as it does during a warm-up by hand."""
        if len(self._moves) < 2 or not self._first_move:
            return False
        return self._first_move > self._moves[-1].update - self._moves[-2].update + 1

    def _observed_cadence(self) -> Cadence | None:
        """Return the cadence if the latest moves show it, and otherwise None.

        - A single move means "once an epoch" if it came at the start of the second epoch.
        - Two moves that each came at the start of an epoch mean "every so many epochs".
        - Two equal moves after equal gaps mean "every so many updates". The first gap counts from update 0.

        Where an epoch has only one update, the two kinds cannot be told apart, and it counts as stepping by update.
        """
        *earlier, last = self._moves
        if not earlier:
            is_by_epoch = last.is_first_of_epoch and last.update > 1 and last.epoch == self._first_epoch + 1
            return Cadence("epoch", 1, last.steps) if is_by_epoch else None
        gap = last.update - earlier[-1].update
        if gap > 1 and last.is_first_of_epoch and earlier[-1].is_first_of_epoch:
            return Cadence("epoch", last.epoch - earlier[-1].epoch, last.steps)
        gap_before = earlier[-1].update - (earlier[-2].update if len(earlier) > 1 else 0)
        if gap != gap_before or last.steps != earlier[-1].steps:
            return None
        frequency = gap * self._loop.batches_in_a_step if gap > 1 else 1  # in batches, but 1 means at each update
        return Cadence("step", frequency, last.steps)

    def plan(self) -> Plan:
        """Return what is left of the run, from the update that is being made."""
        loop = self._loop
        return Plan(
            batches_per_epoch=loop.batches_per_epoch,
            max_epochs=loop.length.epochs,
            max_steps=loop.length.updates,
            accumulation=((0, loop.batches_in_a_step),),
            epoch=loop.epoch(),
            batch=(loop.steps - loop.epoch_began_at) * loop.batches_in_a_step,
            updates_done=loop.steps,
            world_size=loop.world_size,
            replicas=loop.world_size,
            batch_size=loop.batch_size,
            is_manual=True,  # the user's own code steps the scheduler
            has_trainer=False,
        )

    def judge(self, plan: Plan, cadence: Cadence) -> None:
        """Replay the schedule over the rest of the run, and report what is wrong with it."""
        if not plan.is_known() or not (prediction := self._predict(plan, cadence)):
            return
        self.prediction = prediction
        if prediction.is_complete:  # the replay has covered the whole run
            # A finding settles the matter, unless the prediction gives an end to watch. Without a finding, the end from
            # `after_step` is still watched, since the script may run longer than planned.
            self._end_to_watch = prediction.end_to_watch or (None if prediction.findings else self._end_to_watch)
        for finding in prediction.findings:
            if finding.code != "lr-shape" or not self.is_set_by_others:
                self.report(finding)

    def _predict(self, plan: Plan, cadence: Cadence) -> Prediction | None:
        scheduler = self.scheduler()
        try:
            return predict(self._replayer, scheduler, PlannedRun(plan, cadence, position_of(scheduler) or 0))
        except NotReplayable as reason:
            self.report(not_checked(f"The curve of {self.scheduler_name}", str(reason)))
            self.scheduler = lambda: None
            return None

    def after_step(self) -> str | None:
        """Find the schedule's end, remember it for watching, and return a sentence such as "LinearLR lasts 50 updates".

        This is done after the first step, and again if the second step accumulates more batches. Other calls give None.
        """
        batches = self._loop.batches_in_a_step
        if self._described_for_batches == batches or (scheduler := self.scheduler()) is None:
            return None
        is_first = not self._described_for_batches
        self._described_for_batches = batches
        if is_first:
            self._steps_an_update = (position_of(scheduler) or 0) - self._first_position
        with self._our_work():
            # The end is a count of scheduler steps, so finding it needs neither the run's length nor the real cadence.
            prediction = self._predict(replace(self.plan(), max_epochs=None, max_steps=None), Cadence())
        if prediction is None or prediction.end is None:
            return None
        self._end_to_watch = None if prediction.end.is_only_warm_up else prediction.end_to_watch
        what = "warms up for" if prediction.end.is_only_warm_up else "lasts"
        how_long = self._describe_length(prediction.end.position, self._steps_an_update)
        correction = "" if is_first else f"With {batches} batches to an update, "
        return f"{correction}{self.scheduler_name} {what} {how_long}."

    def _describe_length(self, positions: int, steps_an_update: int) -> str:
        """Word a number of scheduler steps. ``steps_an_update`` is 0 if the scheduler has not been stepped yet."""
        loop = self._loop
        updates = math.ceil(positions / max(1, steps_an_update))
        text = counted(updates, "update")
        if loop.batches_per_epoch:
            epochs = updates / math.ceil(loop.batches_per_epoch / loop.batches_in_a_step)
            decimals = 0 if epochs >= 100 or epochs.is_integer() else 2
            text += f", which is {epochs:,.{decimals}f} "
            text += f"{'epoch' if epochs == 1 else 'epochs'} of this loader"
        if steps_an_update:
            return text
        by_epoch = f"{counted(positions, 'epoch')} if it is stepped once an epoch"
        return f"{by_epoch}. If it is stepped at each update, that is {text}"

    def finish(self, log: FindingLog) -> None:
        """Judge what only the end of a complete run shows."""
        if (scheduler := self.scheduler()) is not None:
            self._position = position_of(scheduler) or 0
        is_judged = self.prediction is not None and self.prediction.is_complete
        if self.scheduler_name and not self.has_moved:
            self.report_idle_scheduler()
        elif not (is_judged or self.is_set_by_others) and (finding := self._misfit()):
            # This finding has the final numbers, so it replaces the warning that `_follow` may have given on the way.
            log.withdraw_lengths(self.name.partition("/")[0])  # the optimizer's name, without its group's
            self.report(finding)
        self._judge_curves(has_ended=True)

    def _misfit(self) -> Finding | None:
        """Return a finding if the schedule's length does not fit the run as it turned out."""
        end = self._end_to_watch
        cadence = self.cadence
        if not (end and cadence):
            return None
        epochs = self._loop.epoch() + 1 if self._loop.batches_per_epoch else None
        plan = replace(self.plan().from_the_start(), max_epochs=epochs, max_steps=self._updates)
        # Count the steps that the cadence gives for the whole run, even if the script stopped stepping the scheduler.
        # That count is too high for a scheduler that started late, so there only the real position is used.
        steps_by_cadence = 0 if self.starts_late else plan.scheduler_steps(cadence)
        position = max(self._position, self._first_position + steps_by_cadence)
        return length.misfit_at_the_end(end, position, plan, cadence)

    def report_idle_scheduler(self) -> None:
        """Report a scheduler that has never moved, if it has had the time to."""
        has_epochs = self._loop.batches_per_epoch is not None
        has_had_time = self._loop.epoch() > self._first_epoch if has_epochs else self._updates >= _IDLE_UPDATES
        if has_had_time and not self.is_set_by_others:
            message = f"{self.scheduler_name} has not been stepped in {counted(self._updates, 'update')}."
            fix = "Call its step() after each update if it counts updates, or after each epoch if it counts epochs."
            self.report(Finding("lr-not-stepped", "warning", message, fix, {"causes": []}))

    def _judge_curves(self, has_ended: bool) -> None:
        """Judge the shape of the LRs that were really used. Only the first curve is checked for its base and length."""
        curves = distinct(self._used.curves(wait=has_ended))
        follows_scheduler = bool(self.scheduler_name) and not self.is_set_by_others
        for index, (curve, names) in enumerate(list(curves.items())[:JUDGED_CURVES]):
            known = Circumstances(
                updates=self._loop.length.updates,
                base_lr=None if index else self._base_lr,
                author=self.scheduler_name if follows_scheduler else "your own code",
                by_hand=not follows_scheduler,
                is_resumed=self._first_position > 1,
                # The curve's shape is used to judge the length only if no replay has given an end or a prediction.
                judges_length=has_ended and not (index or self._end_to_watch or self.prediction),
            )
            if finding := judge_shape(curve, known):
                message = f"{names[0]}: {finding.message}" if len(curves) > 1 else finding.message
                self.report(replace(finding, message=message))


def _schedulers_of(optimizer: Any) -> list[Any]:
    """Return the optimizer's outermost schedulers, whoever holds them. They may have been made before the timer was."""
    found = []
    optimizers = [optimizer]
    for _ in range(1 + _MAX_OPTIMIZER_WRAPPERS):  # Fabric and Accelerate give the script a wrapper around its optimizer
        holders = [each for each in _holders_of(optimizers) if hasattr(type(each), "step")]
        holders = [each for each in holders if hasattr(type(each), "state_dict")]
        # A holder with `zero_grad` is a wrapper, whose own holders are searched next. Any other is a scheduler.
        optimizers = [each for each in holders if hasattr(type(each), "zero_grad")]
        found += [each for each in holders if not hasattr(type(each), "zero_grad")]
        if not optimizers:
            break
    inner = {id(part) for each in found for part in with_inner([each])[1:]}
    return list({id(each): each for each in found if id(each) not in inner}.values())


def _holders_of(optimizers: list[Any]) -> list[Any]:
    """Return the objects that have one of these as their attribute ``optimizer`` or ``_optimizer``."""

    def holds_one(attributes: dict[str, Any]) -> bool:
        return any(attributes.get(name) is each for name in ("optimizer", "_optimizer") for each in optimizers)

    referrers = gc.get_referrers(*optimizers)
    dictionaries = [each for each in referrers if type(each) is dict and holds_one(each)]
    referrers += gc.get_referrers(*dictionaries) if dictionaries else []  # an object may refer through its `__dict__`
    return [each for each in referrers if holds_one(state_of(each))]
