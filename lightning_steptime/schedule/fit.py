"""One checked fit on one rank: keeps a track for each optimizer, and collects what they find."""

from dataclasses import replace
from functools import partial
from typing import Any

from lightning_steptime.faults import Guard
from lightning_steptime.findings import Finding
from lightning_steptime.record.buckets import LR_EXPECTED
from lightning_steptime.schedule import resume
from lightning_steptime.schedule.expectation import Expect
from lightning_steptime.schedule.inspection import names_in_hooks
from lightning_steptime.schedule.pace import configs_of
from lightning_steptime.schedule.plan import Plan
from lightning_steptime.schedule.track import Track
from lightning_steptime.trainer import loggers, loop, mlflow_files, shape
from lightning_steptime.trainer.actions import skip_empty_hooks
from lightning_steptime.trainer.namespaces import Trainer
from lightning_steptime.trainer.patches import Patches
from lightning_steptime.trainer.updates import optimizer_name, watch_updates

PART = "the LR check"

_ABOUT_LENGTH = ("lr-ends-early", "lr-never-finishes", "lr-stuck-at-zero", "lr-resume-changed", "lr-extra-steps")


class CheckedFit:
    def __init__(self, trainer: Trainer, expect: Expect | None, ignore: tuple[str, ...], guard: Guard) -> None:
        self.trainer, self._expect, self._ignore, self._guard = trainer, expect, ignore, guard
        self.patches = Patches()
        self.findings: dict[tuple[str, str], Finding] = {}
        self.unannounced: list[Finding] = []
        self.tracks: list[Track] = []
        self.plan: Plan | None = None
        self.log_every = 0
        self.updated_at = -1
        self._pace_every = 1
        self._configured: list[resume.Configured] = []
        self._in_batch = self._logged = False
        self._epoch = self._epoch_batches = self._whole_epochs = 0
        self._batches_seen: int | None = None
        self._basis: Plan | None = None

    def begin(self, callback: object) -> None:
        skip_empty_hooks(callback, self.trainer, self.patches)
        self._guard.run(mlflow_files.PART, mlflow_files.give_way, self.trainer, self.patches, self._guard)

    def note_configuration(self) -> None:
        """Call it before a checkpoint is restored."""
        if shape.is_resumed(self.trainer):
            self._configured = self._configurations()

    def _configurations(self) -> list[resume.Configured]:
        trainer = self.trainer
        sets_lr = "param_groups" in names_in_hooks(trainer)
        configurations = []
        for optimizer in trainer.optimizers:
            schedulers = [config.scheduler for config in configs_of(trainer, optimizer)]
            configurations.append(resume.Configured.of(optimizer, schedulers, not schedulers and not sets_lr))
        return configurations

    def start(self) -> None:
        trainer = self.trainer
        self._epoch = trainer.current_epoch
        # A step count can be checked at any time; a habit has to be watched in every batch.
        self._pace_every = 8 if trainer.lightning_module.automatic_optimization else 1
        self.log_every = (self.log_every or loggers.logging_interval(trainer)) * trainer.is_global_zero
        for optimizer, old, new in zip(
            trainer.optimizers, self._configured, self._configurations() if self._configured else [], strict=False
        ):
            if finding := resume.replaced(old, new):
                self.add(finding, optimizer)
        self._follow_optimizers(resumed=bool(self._configured))
        watch_updates(trainer, self.patches, partial(self._guard.run, PART, self._after_update))

    def plan_now(self) -> Plan:
        batch = shape.batches_done_in_epoch(self.trainer) if self.tracks or self._configured else 0
        return Plan(**shape.run_shape(self.trainer, batch, self._batches_seen))

    def _follow_optimizers(self, resumed: bool = False, afresh: bool = False) -> None:
        """Callbacks swap schedulers, add groups and change the loader; each calls for a new look ahead."""
        trainer, plan = self.trainer, self.plan_now()
        basis, self._basis = self._basis, plan.from_the_start()
        self.plan = self.plan or plan
        known, self.tracks = {id(track.optimizer): track for track in self.tracks}, []
        for index, optimizer in enumerate(trainer.optimizers):
            track = known.get(id(optimizer))
            if track is None or afresh or not track.is_current():
                expect = (
                    self._expect if index == 0 and (plan.swa_epoch is None or plan.epoch < plan.swa_epoch) else None
                )
                updates = track.pace.updates if track else self._updates_so_far()
                track = Track(trainer, optimizer, updates, partial(self.add, optimizer=optimizer), expect)
            elif basis == self._basis:
                self.tracks.append(track)
                continue
            self.tracks.append(track)
            self._withdraw_guesses(optimizer, plan)
            lr = optimizer.param_groups[0].get("lr")
            swapped = plan.swa_epoch is not None and plan.epoch >= plan.swa_epoch
            if not swapped:  # SWA's own schedule has no end to get wrong
                track.foresee(plan, float(lr) if resumed and lr is not None else None)

    def _updates_so_far(self) -> int:
        trainer = self.trainer
        return (
            trainer.global_step if len(trainer.optimizers) == 1 and trainer.global_step else loop.logging_step(trainer)
        )

    def _withdraw_guesses(self, optimizer: Any, plan: Plan) -> None:
        """Notes that stood in for a verdict while the run's length was unknown."""
        name = optimizer_name(optimizer, self.trainer.optimizers)
        for key, finding in list(self.findings.items()):
            is_guess = "unknown_length" in finding.evidence["causes"] or "if_reached" in finding.evidence
            if plan.is_known() and key[1] == name and is_guess and not finding.serious:
                del self.findings[key]

    def add(self, finding: Finding, optimizer: Any = None) -> None:
        """Each problem once: a finding replaces only a note with its code, and a wrong length has one finding."""
        optimizers = self.trainer.optimizers
        name = "" if optimizer is None else optimizer_name(optimizer, optimizers)
        rivals: tuple[str, ...] = _ABOUT_LENGTH if finding.code in _ABOUT_LENGTH[:3] else (finding.code,)
        rivals += ("lr-mismatch",) if finding.code in _ABOUT_LENGTH[:3] and self._expect else ()
        earlier = [self.findings[code, name] for code in rivals if (code, name) in self.findings]
        is_new = not any(old.serious or (old.code == finding.code and not finding.serious) for old in earlier)
        foresees_crash = finding.severity == "error" and all(old.severity != "error" for old in earlier)
        if finding.code in self._ignore or not (is_new or foresees_crash):
            return
        if name:
            message = f"{name}: {finding.message}" if len(optimizers) > 1 else finding.message
            finding = replace(finding, message=message, evidence={**finding.evidence, "optimizer": name})
        self.findings[finding.code, name] = finding
        self.unannounced.append(finding)

    def before_batch(self) -> None:
        self._in_batch = True
        if self.trainer.current_epoch != self._epoch or not self._epoch_batches:
            self._begin_epoch()
        if self._epoch_batches % self._pace_every == 0:
            for track in self.tracks:
                track.before_batch(self.plan_now)

    def _begin_epoch(self) -> None:
        is_next = self.trainer.current_epoch != self._epoch
        if is_next:
            self._batches_seen, self._whole_epochs = self._epoch_batches, self._whole_epochs + 1
            self._epoch, self._epoch_batches = self.trainer.current_epoch, 0
        self._follow_optimizers(afresh=shape.has_lr_finder(self.trainer))
        if is_next and self.plan:
            for track in self.tracks:
                track.pace.after_epoch(self.plan)

    def _after_update(self, optimizer: Any) -> None:
        if not self._in_batch:  # the LR finder's trial steps
            return
        for track in self.tracks:
            if track.optimizer is optimizer:
                if len(optimizer.param_groups) != len(track.names):
                    self._follow_optimizers()
                    self._after_update(optimizer)
                    return
                track.after_update()
                self.updated_at, self._logged = loop.logging_step(self.trainer), False

    def after_batch(self) -> None:
        self._in_batch = False
        self._epoch_batches = shape.batches_done_in_epoch(self.trainer)
        step = loop.logging_step(self.trainer)
        if self.log_every and (step + 1) % self.log_every == 0 and shape.closes_step(self.trainer):
            self._log(step)

    def finish(self) -> None:
        ended_an_epoch = self.plan is not None and self._epoch_batches == self.plan.batches_per_epoch
        for track in self.tracks:
            track.finish(self._whole_epochs + ended_an_epoch)
        if self.log_every:
            self._log(max(self.updated_at, loop.logging_step(self.trainer) - 1))

    def lrs(self, kind: str, prefix: str = "") -> dict[str, float]:
        """The ``live`` or ``expected`` LRs of each optimizer's last update."""
        return {
            prefix + name: lr
            for track in self.tracks
            for name, lr in zip(track.names, getattr(track, kind), strict=False)
        }

    def _log(self, step: int) -> None:
        if not self._logged and (expected := self.lrs("expected", LR_EXPECTED)):
            self._logged = True
            loggers.write(self.trainer, self._guard, expected, step)
