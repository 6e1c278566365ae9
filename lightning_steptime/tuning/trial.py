"""Runs the script once for `tune`, for a short time, in a throwaway process, whose file writes are discarded."""

import os
import random
import sys
import time
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from typing import Any

from lightning_steptime.errors import InputError
from lightning_steptime.lightning import factory
from lightning_steptime.lightning.arguments import watch_imports
from lightning_steptime.scripts.patching import watch_import, when_imported
from lightning_steptime.scripts.running import Script, failing_line
from lightning_steptime.scripts.throwaway import Throwaway
from lightning_steptime.tuning.results import Measurement, Settings

FREE_DATA = "free_data"
NO_CALLBACKS = "no_callbacks"
COUNT_FLOPS = "count_flops"
TRAINING_ARGUMENTS = "transformers.training_args"  # the module whose class holds a Hugging Face script's settings

LIBRARIES = ("torch", "torch._dynamo", "pytorch_lightning", "lightning", "torchvision", "transformers", "accelerate")
"""These take seconds to import, and importing them starts no thread and no GPU. So trials can share the import."""


@dataclass(frozen=True)
class Request:
    """What one run is to do."""

    script: Script
    seconds: float
    """How long its steps are timed, after the warm-up."""
    settings: Settings = field(default_factory=dict)
    experiment: str = ""
    """``FREE_DATA`` (one batch repeated), ``NO_CALLBACKS``, ``COUNT_FLOPS``, or empty for an ordinary run."""
    updates: int | None = None
    epochs: int | None = None
    variables: dict[str, str] = field(default_factory=dict)


def run_trial(request: Request, timeout: float) -> Measurement:
    """Return what the run has shown. Raise ``InputError`` with the reason if it fails, and ``TimeoutError``."""
    measurement: Measurement = Throwaway.run(partial(_in_throwaway, request), timeout)
    return measurement


def import_ahead(baseline: Measurement) -> None:
    """Import the script's large libraries as it would, so that each later trial begins with them."""
    os.environ.update(baseline.variables)
    for name in baseline.libraries:
        import_module(name)
    import_module("lightning_steptime.tuning.trial_process")


def _in_throwaway(request: Request, process: Throwaway) -> None:
    """Run the script. The trial ends the process with its result, so the last lines are reached only without one.

    The trial is set up only when the script imports torch, since it may first set variables such as OMP_NUM_THREADS.
    """
    os.environ.update(request.variables, HYDRA_FULL_ERROR="1")  # or Hydra would turn an error into an exit
    os.environ.pop(factory.VARIABLE, None)
    before = dict(os.environ)
    began = time.monotonic()
    random.seed(0)  # so that the losses of two runs can be compared
    started: list[Any] = []

    def start(torch: object) -> None:
        from lightning_steptime.tuning.trial_process import TrialProcess

        variables = {name: value for name, value in os.environ.items() if before.get(name) != value}
        started.append(TrialProcess(request, process, variables, began))

    watch_imports()
    watch_import(TRAINING_ARGUMENTS)
    when_imported("torch", start)
    script = request.script
    try:
        script.run()
    except SystemExit as error:
        if error.code:
            said = error.code if isinstance(error.code, str) else process.last_line_of_output()
            raise InputError(f"{script.name} exits with an error: {said or f'status {error.code}'}") from None
    except Exception as error:  # noqa: BLE001
        line = failing_line(error)
        message = " ".join(str(error).split())
        where = f" at line {line}" if line else ""
        raise InputError(f"{script.name} fails{where}: {type(error).__name__}: {message}") from None
    for trial in started:
        trial.after_script()
    reason = "makes no optimizer update" if "torch" in sys.modules else "never imports torch"
    raise InputError(f"{script.name} {reason}, so there is no training step to time.")
