"""``check-lr``: runs the user's script up to its first step, in a simulated world, and judges the schedule there."""

import os
import runpy
import sys
import tempfile
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lightning_steptime.faults import InputError
from lightning_steptime.findings import Finding
from lightning_steptime.schedule.callback import LRScheduleCheck
from lightning_steptime.schedule.fit import PART, CheckedFit
from lightning_steptime.schedule.plan import Plan
from lightning_steptime.schedule.rules import not_checked
from lightning_steptime.trainer.simulation import Simulation


@dataclass
class Preflight:
    plan: Plan
    findings: list[Finding]
    curves: dict[str, list[tuple[int, float]]] = field(default_factory=dict)
    is_manual: bool = False
    has_scheduler: bool = True

    def plan_dict(self) -> dict[str, Any]:
        plan = self.plan
        updates = plan.updates_done + plan.updates if plan.is_known() else None
        return {"world_size": plan.world_size, "batches_per_epoch": plan.batches_per_epoch, "updates": updates}

    def describe_plan(self) -> str:
        plan, updates = self.plan, self.plan_dict()["updates"]
        nodes = f" on {plan.num_nodes:,} nodes" if plan.num_nodes > 1 else ""
        batches = "an unknown number of" if plan.batches_per_epoch is None else f"{plan.batches_per_epoch:,}"
        total = "an unknown number of" if updates is None else f"{updates:,}"
        return (
            f"Plan: {plan.world_size:,} rank{'s' * (plan.world_size > 1)}{nodes}, {batches} batches an epoch on each, "
            f"{total} updates{' if each batch makes one' * self.is_manual}."
        )


class _Stop(BaseException):
    """Not an ``Exception``, so that a script's own handlers let it through."""


class _StoppingCheck(LRScheduleCheck):
    result: Preflight | None = None

    def _settle(self, fit: CheckedFit, moment: str) -> None:
        if PART in self._guard.failed or fit.plan is None:
            raise InputError("The check itself failed on this script; LRScheduleCheck in the run will say where.")
        is_manual = not fit.trainer.lightning_module.automatic_optimization
        if is_manual and fit.trainer.lr_scheduler_configs:
            fit.add(not_checked("The schedule", "under manual optimization only a run shows how it is stepped"))
        if fit.trainer.fast_dev_run:
            fit.add(not_checked("The schedule", "fast_dev_run cuts the run short"))
        curves = {track.names[0]: track.outlook.drawn for track in fit.tracks if track.outlook and track.outlook.drawn}
        if self._expect and curves:
            curves["expected"] = [(update, float(self._expect(update))) for update, _ in next(iter(curves.values()))]
        self.result = Preflight(fit.plan, self.findings, curves, is_manual, bool(fit.trainer.lr_scheduler_configs))
        raise _Stop


def check_script(script: str, arguments: Sequence[str], devices: int | None, num_nodes: int | None) -> Preflight:
    checks: list[_StoppingCheck] = []

    def on_fit(trainer: Any) -> None:
        own = next((c for c in trainer.callbacks if isinstance(c, LRScheduleCheck)), LRScheduleCheck())
        checks.append(_StoppingCheck(expect=own._expect, ignore=own._ignore))
        others = [c for c in trainer.callbacks if not any(_is_ours(cls) for cls in type(c).__mro__)]
        trainer.callbacks = [*others, checks[-1]]

    with tempfile.TemporaryDirectory() as scratch:
        output = Path(scratch, "output")
        Simulation(devices, num_nodes, scratch, on_fit).install()
        try:
            with _output_to(output):
                sys.argv, sys.path[0] = [script, *arguments], str(Path(script).resolve().parent)
                runpy.run_path(script, run_name="__main__")
        except (_Stop, Exception, SystemExit) as error:  # noqa: BLE001
            if not (checks and checks[-1].result):
                raise _why_it_failed(script, error, output) from None
    if checks and checks[-1].result:
        return checks[-1].result
    raise InputError(f"{script} " + ("has nothing to train on." if checks else "never calls Trainer.fit."))


def _is_ours(cls: type) -> bool:
    return cls.__module__.startswith("lightning_steptime.")


def _why_it_failed(script: str, error: BaseException, output: Path) -> InputError:
    if isinstance(error, InputError):
        return error
    if isinstance(error, SystemExit):
        if not error.code:
            return InputError(f"{script} exits before it calls Trainer.fit.")
        last_words = output.read_text(errors="replace").strip().splitlines()[-1:]
        said = error.code if isinstance(error.code, str) else "".join(last_words) or f"status {error.code}"
        return InputError(f"{script} exits before its first step: {said}")
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == script]
    where = f" at line {lines[-1]}" if lines else ""
    return InputError(f"{script} fails{where}: {type(error).__name__}: {' '.join(str(error).split())}")


@contextmanager
def _output_to(path: Path) -> Iterator[None]:
    """By descriptor, so that native code and child processes stay out of our JSON too."""
    kept = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    streams = sys.stdout, sys.stderr
    with path.open("wb") as file:
        for descriptor in kept:
            os.dup2(file.fileno(), descriptor)
        try:
            yield
        finally:
            sys.stdout, sys.stderr = streams
            for stream in streams:
                stream.flush()
            for descriptor, original in kept.items():
                os.dup2(original, descriptor)
                os.close(original)
