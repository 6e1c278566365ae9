"""Reads the LRs that a plain loop uses, and has each optimizer's schedule checked."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from lightning_steptime.base.guard import in_one_line, say, warn
from lightning_steptime.findings import Finding
from lightning_steptime.formatting import printable
from lightning_steptime.loop.plain_loop import PlainLoop
from lightning_steptime.loop.schedule_check import ScheduleCheck
from lightning_steptime.measure.probe import RunContext
from lightning_steptime.measure.probes.learning_rates import LearningRates
from lightning_steptime.measure.used_lrs import optimizer_name
from lightning_steptime.record.buckets import Row
from lightning_steptime.record.schema import UpdateFacts
from lightning_steptime.schedule.finding_log import FindingLog
from lightning_steptime.schedule.scaler import ScalerCheck

PART = "the LR check"  # the name under which the guard switches these checks off if they raise

_MAX_CHECKS = 8  # a script that makes a new optimizer in each step must not pay for a scheduler search each time


class Schedules(LearningRates):
    """The probe that records each update's LRs, keeps a ``ScheduleCheck`` for each optimizer, and announces findings.

    The ``StepFinder`` calls ``read_update`` after each update, and ``watch_scaler`` at each ``GradScaler.step``.
    The ``TimedRun`` calls ``on_step`` and ``on_end``.
    """

    may_gain_optimizers = True

    def __init__(self, run: RunContext, loop: PlainLoop) -> None:
        super().__init__(run)
        self.log = FindingLog(run.options.ignore, has_expect=False)
        self.checks: list[ScheduleCheck] = []
        self._plain_loop = loop
        self._scaler_check: ScalerCheck | None = None

    def read_update(self, optimizer: Any, optimizers: Sequence[Any]) -> None:
        used = self.reader.read(optimizer, optimizers, self._plain_loop.steps)
        self.after_update(used, optimizers)
        check = next((check for check in self.checks if check.optimizer() is optimizer), None)
        if check:
            self.run.guard.run(PART, check.after_update, used)
        elif len(self.checks) < _MAX_CHECKS:
            report = partial(self._add, optimizer_name(optimizer, optimizers))
            with self.timeline.our_work():
                check = self.run.guard.run(PART, ScheduleCheck, self._plain_loop, used, report, self.timeline.our_work)
            self.checks += [check] if check else []

    def watch_scaler(self, scaler: Any) -> None:
        if self._scaler_check is None:
            self._scaler_check = ScalerCheck(
                scaler, self.patches, partial(self._add, ""), partial(self.run.guard.run, PART)
            )

    def _add(self, optimizer: str, finding: Finding) -> None:
        self.log.add(finding, optimizer, len(self.checks) > 1)

    def on_step(self, row: Row) -> None:
        super().on_step(row)
        for check in self.checks:
            if line := self.run.guard.run(PART, check.after_step):
                self._say(line)
        if self.log.unannounced:
            self._announce()

    def on_end(self) -> None:
        super().on_end()
        for check in self.checks:
            self.run.guard.run(PART, check.finish, self.log)
        if self._scaler_check:
            self.run.guard.run(PART, self._scaler_check.judge)
        self._announce()

    def _announce(self) -> None:
        findings = self.log.unannounced
        self.log.unannounced = []
        for finding in findings:
            if not finding.serious:
                self._say(in_one_line(finding))
            elif self.loop.rank == 0:
                warn(in_one_line(finding))

    def _say(self, text: str) -> None:
        if self.loop.rank == 0 and self.run.options.summary:
            say(printable(text))

    def facts(self) -> UpdateFacts:
        return {**super().facts(), "lr_findings": [vars(finding) for finding in self.log.findings]}
