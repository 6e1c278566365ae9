"""Runs the user's script for ``check-lr``, as rank 0 of a simulated job, until its LR schedule can be judged.

That is before the first step, or after a few trial steps under manual optimization, which show each scheduler's
cadence: how often it is stepped. The plan is the run's batches and epochs, and a ``Preflight`` is the check's result.
The script runs in a ``Throwaway``, a child process whose ``finish`` sends a result to the parent and exits.
"""

import os
import re
from collections.abc import Callable
from functools import partial
from subprocess import CalledProcessError
from typing import Any, NoReturn, Protocol

from torch.multiprocessing.spawn import start_processes

from lightning_steptime.errors import InputError
from lightning_steptime.lightning.lr_check.callback import LRScheduleCheck
from lightning_steptime.lightning.lr_check.fit import PART, CheckedFit
from lightning_steptime.lightning.preflight.missing_data import (
    assume_length,
    batches_of_a_stream,
    ignore_errors_in_prepare_data,
)
from lightning_steptime.lightning.preflight.result import preflight_of
from lightning_steptime.lightning.preflight.simulation import Simulation
from lightning_steptime.lightning.preflight.strategies import has_deepspeed_scheduler
from lightning_steptime.lightning.preflight.trial import TrialRun
from lightning_steptime.schedule.predict.notices import not_checked
from lightning_steptime.schedule.preflight import Preflight
from lightning_steptime.scripts.patching import Replacement, replace_everywhere
from lightning_steptime.scripts.running import Script, failing_line
from lightning_steptime.scripts.throwaway import Throwaway

_NO_DATA = " If the data is not on this machine, pass --dataset-length N."
_ONLY_DATASETS = (
    " --dataset-length covers what a Dataset's constructor, __len__ or prepare_data reads, and nothing else."
)
_NATIVE_FILES = (
    " To keep your files safe from accidents, what the script writes goes to a temporary copy, which native code and"
    " other programs can neither read nor write. If they prepare the data, run that step first."
)
_OWN_PROCESSES = (
    "{script} starts its own processes with torch.multiprocessing.spawn, where check-lr could not stop their training."
    " Have it read its rank from the environment, as under torchrun; audit-lr judges the log of any run."
)


class PlainLoopCheck(Protocol):
    """Checks a script that turns out to train without a Lightning Trainer."""

    def start(self, process: Throwaway) -> None:
        """Begin to watch for updates. It ends the process once it has a result."""

    def stop(self) -> None:
        """Leave the script to Lightning's check."""

    def after_script(self) -> None:
        """End the process with a result, if the script has made an update."""


class _StoppingCheck(LRScheduleCheck):
    """Ends the script as soon as its schedule can be judged."""

    _is_preflight = True
    finish: Callable[[Preflight | InputError], NoReturn]
    stream_length: int | None = None
    _trial: TrialRun | None = None

    def _start(self, fit: CheckedFit) -> None:
        if self.stream_length:
            fit.batches_seen = batches_of_a_stream(fit.trainer, self.stream_length)
        self._started = True
        self._guard.run(PART, fit.start)
        has_unknown_cadence = any(check.count.is_finding_cadence for check in fit.checks)
        if fit.plan and has_unknown_cadence and not fit.trainer.fast_dev_run:
            self._trial = TrialRun(fit, fit.plan)
        else:
            self._stop_script(fit)

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        if self._fit and not self._started:
            self._start(self._fit)
        if self._fit and self._trial and not self._trial.before_batch():  # False once the trial has seen enough
            self._stop_script(self._fit)

    def on_train_batch_end(self, *args: Any, **kwargs: Any) -> None:
        """Do nothing, since a trial step is neither logged nor compared."""

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        if self._fit and self._trial:
            self._stop_script(self._fit, has_ended=True)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        if self._fit and self._trial and isinstance(exception, Exception):
            self._stop_script(self._fit, failure=f"a trial step on the CPU failed ({_described(exception)})")

    def _stop_script(self, fit: CheckedFit, failure: str = "", has_ended: bool = False) -> NoReturn:
        trial = self._trial
        self._trial = None
        if trial:
            self._guard.run(PART, trial.conclude, failure, has_ended)
        if PART in self._guard.failed or fit.plan is None:  # the guard has caught an error in the LR check
            self.finish(InputError(f"The check itself failed on this script ({self._guard.failed.get(PART)})."))
        if fit.trainer.fast_dev_run:
            fit.add(not_checked("The schedule", "fast_dev_run cuts the run short"))
        if has_deepspeed_scheduler(fit.trainer):
            fit.add(not_checked("The scheduler in DeepSpeed's configuration", "only DeepSpeed can build it"))
        self.finish(preflight_of(fit, fit.plan))


def check_script(
    script: Script,
    plain: PlainLoopCheck,
    devices: int | None,
    num_nodes: int | None,
    dataset_length: int | None,
) -> Preflight:
    """Check the script in a throwaway process, which changes none of the user's files."""
    work = partial(_check, script, plain, devices, num_nodes, dataset_length)
    result: Preflight = Throwaway.run(work)
    return result


def _check(
    script: Script,
    plain: PlainLoopCheck,
    devices: int | None,
    num_nodes: int | None,
    dataset_length: int | None,
    process: Throwaway,
) -> NoReturn:
    """Run the script. The process ends in its first fit, unless the script cannot be checked."""
    trainers: list[Any] = []

    def on_fit(trainer: Any) -> None:
        trainers.append(trainer)
        plain.stop()
        users_check = next((c for c in trainer.callbacks if isinstance(c, LRScheduleCheck)), LRScheduleCheck())
        check = _StoppingCheck(expect=users_check._expect, ignore=users_check._ignore)
        check.finish = process.finish
        check.stream_length = dataset_length
        if dataset_length:
            ignore_errors_in_prepare_data(trainer)
        others = [c for c in trainer.callbacks if not any(_is_ours(cls) for cls in type(c).__mro__)]
        trainer.callbacks = [*others, check]

    def instead_of_spawning(*args: Any, **kwargs: Any) -> None:
        process.finish(InputError(_OWN_PROCESSES.format(script=script.name)))

    Simulation(devices, num_nodes, str(process.scratch), on_fit).install()
    replace_everywhere([Replacement(start_processes, instead_of_spawning)])
    if dataset_length:
        assume_length(dataset_length)
    os.environ["HYDRA_FULL_ERROR"] = "1"  # or Hydra would turn the script's error into an exit
    plain.start(process)
    try:
        script.run()
    except InputError:
        raise
    except SystemExit as error:
        plain.after_script()
        raise InputError(_why_it_exited(script, error, process.last_line_of_output())) from None
    except Exception as error:  # noqa: BLE001
        raise InputError(_why_it_failed(script, error, has_length=bool(dataset_length))) from None
    plain.after_script()
    if trainers:
        hint = "" if dataset_length else _NO_DATA
        raise InputError(f"{script.name} has nothing to train on.{hint}")
    raise InputError(f"{script.name} never calls Trainer.fit, and makes no optimizer update.")


def _is_ours(cls: type) -> bool:
    return cls.__module__.startswith("lightning_steptime.")


def _why_it_exited(script: Script, error: SystemExit, last_line: str) -> str:
    if not error.code:
        return f"{script.name} exits before it calls Trainer.fit."
    said = error.code if isinstance(error.code, str) else last_line or f"status {error.code}"
    is_usage_error = error.code == 2  # argparse's status
    hint = " (The script's own arguments go after --.)" if is_usage_error and not script.arguments else ""
    return f"{script.name} exits before its first step: {said}{hint}"


def _why_it_failed(script: Script, error: Exception, has_length: bool) -> str:
    line = failing_line(error)
    where = f" at line {line}" if line else ""
    message = f"{script.name} fails{where}: {_described(error)}"
    if _may_be_from_native_files(error):
        return f"{message.rstrip('.')}.{_NATIVE_FILES}"
    if isinstance(error, OSError) or "num_samples" in str(error):  # RandomSampler's word for an empty data set
        return f"{message}.{_ONLY_DATASETS if has_length else _NO_DATA}"
    return message


def _may_be_from_native_files(error: Exception) -> bool:
    """Tell whether an error looks like a refused write, or like a miss of a file that only the script sees."""
    said = str(error)
    is_only_a_copy = "No such file" in said and any(map(os.path.exists, re.findall(r"'([^']+)'", said)))
    return is_only_a_copy or isinstance(error, CalledProcessError) or "Permission denied" in said


def _described(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"
