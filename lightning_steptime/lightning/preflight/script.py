"""Runs the user's unchanged script for the ``check-lr`` command, just far enough to judge its LR schedule.

Only the script knows its optimizer, its scheduler and its run's length, but it must not really train. So:

1. The script runs in a ``Throwaway``, a child process whose changes to files go to a temporary folder.
2. A ``Simulation`` patches torch and Lightning so that this process acts, on the CPU, as rank 0 of the whole job.
3. When the script calls ``Trainer.fit``, a ``_StoppingCheck`` is put among the callbacks. It judges the schedule, and
   calls ``Throwaway.finish``, which sends the result (a ``Preflight``) to the parent and ends the process.

A script that trains without a Trainer is judged by a ``PlainLoopCheck`` instead. A script that returns, exits or fails
before it is judged gives an ``InputError``, whose message says why and what to try.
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
    """The LR check that ends the script as soon as its schedule can be judged.

    Usually that is before the first step, since Lightning's configuration says how often each scheduler is stepped.
    Under manual optimization the user's code steps the schedulers, so a ``TrialRun`` first watches some real steps.

    The base class makes ``_fit``, which does the checking, and calls ``_start`` as training begins. Its
    ``_guard.run(PART, f)`` calls ``f``, catches any error, and notes that error in ``_guard.failed[PART]``.
    """

    _is_preflight = True
    finish: Callable[[Preflight | InputError], NoReturn]  # `Throwaway.finish`, which ends the process
    stream_length: int | None = None  # the samples of --dataset-length, for a data set that has no length
    _trial: TrialRun | None = None  # None unless trial steps are running

    def _start(self, fit: CheckedFit) -> None:
        if self.stream_length:
            # A real fit learns a stream's length by reading one epoch. Give the check that length as if it had.
            fit.batches_seen = batches_of_a_stream(fit.trainer, self.stream_length)
        self._started = True
        self._guard.run(PART, fit.start)
        # There is a check for each optimizer. Its cadence is how often its scheduler is stepped.
        has_unknown_cadence = any(check.count.is_finding_cadence for check in fit.checks)
        # The plan has the run's batches and epochs. It is None if `fit.start` failed before it got that far.
        if fit.plan and has_unknown_cadence and not fit.trainer.fast_dev_run:
            self._trial = TrialRun(fit, fit.plan)
        else:
            self._stop_script(fit)

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        if self._fit and not self._started:  # the base class leaves a resumed fit unstarted until its first batch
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
        """Conclude any trial, and end the process with the findings.

        ``failure`` says why the trial broke off, and ``has_ended`` whether the training ended during the trial.
        """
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
    """Run the script. The process ends in its first fit, so the rest of this function explains why it did not."""
    trainers: list[Any] = []

    def on_fit(trainer: Any) -> None:
        trainers.append(trainer)
        plain.stop()
        _add_stopping_check(trainer, process, dataset_length)

    def instead_of_spawning(*args: Any, **kwargs: Any) -> None:
        process.finish(InputError(_OWN_PROCESSES.format(script=script.name)))

    Simulation(devices, num_nodes, str(process.scratch), on_fit).install()
    replace_everywhere([Replacement(start_processes, instead_of_spawning)])  # `spawn` goes through this function
    if dataset_length:
        assume_length(dataset_length)  # every data set claims this length, and errors in its constructor are ignored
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
    if trainers:  # `fit` was called, and returned without beginning to train
        hint = "" if dataset_length else _NO_DATA
        raise InputError(f"{script.name} has nothing to train on.{hint}")
    raise InputError(f"{script.name} never calls Trainer.fit, and makes no optimizer update.")


def _add_stopping_check(trainer: Any, process: Throwaway, dataset_length: int | None) -> None:
    """Put a ``_StoppingCheck`` in place of all of this package's callbacks, and their subclasses, in the Trainer.

    The new check takes over ``expect`` and ``ignore`` from the user's own ``LRScheduleCheck``, if there is one.
    """
    users_check = next((c for c in trainer.callbacks if isinstance(c, LRScheduleCheck)), LRScheduleCheck())
    check = _StoppingCheck(expect=users_check._expect, ignore=users_check._ignore)
    check.finish = process.finish
    check.stream_length = dataset_length
    if dataset_length:  # the data is not on this machine, so preparing it may well fail
        ignore_errors_in_prepare_data(trainer)
    others = [c for c in trainer.callbacks if not any(_is_ours(cls) for cls in type(c).__mro__)]
    trainer.callbacks = [*others, check]


def _is_ours(cls: type) -> bool:
    return cls.__module__.startswith("lightning_steptime.")


def _why_it_exited(script: Script, error: SystemExit, last_line: str) -> str:
    """Return the message for a script that exited. Its output is hidden, so the message quotes its ``last_line``."""
    if not error.code:
        return f"{script.name} exits before it calls Trainer.fit."
    said = error.code if isinstance(error.code, str) else last_line or f"status {error.code}"
    is_usage_error = error.code == 2  # argparse's status
    hint = " (The script's own arguments go after --.)" if is_usage_error and not script.arguments else ""
    return f"{script.name} exits before its first step: {said}{hint}"


def _why_it_failed(script: Script, error: Exception, has_length: bool) -> str:
    """Return the message for a script that raised, with a hint if the cause may be the throwaway files or no data."""
    line = failing_line(error)
    where = f" at line {line}" if line else ""
    message = f"{script.name} fails{where}: {_described(error)}"
    if _may_be_from_native_files(error):
        return f"{message.rstrip('.')}.{_NATIVE_FILES}"
    if isinstance(error, OSError) or "num_samples" in str(error):  # RandomSampler's word for an empty data set
        return f"{message}.{_ONLY_DATASETS if has_length else _NO_DATA}"
    return message


def _may_be_from_native_files(error: Exception) -> bool:
    """Tell whether an error may come from native code or another program, which the throwaway copies do not cover.

    The writes of such code are refused. Its reads miss a file that the script has just written, since that file is
    really in the temporary folder. ``os.path.exists`` is redirected there, so an error that says "No such file" of a
    quoted path which exists for Python shows such a miss.
    """
    said = str(error)
    is_only_a_copy = "No such file" in said and any(map(os.path.exists, re.findall(r"'([^']+)'", said)))
    return is_only_a_copy or isinstance(error, CalledProcessError) or "Permission denied" in said


def _described(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"
