"""Runs one trial for the `tune` command: a short, timed run of the user's script, with some settings changed.

`tune` compares many trials, such as one with ``{"num_workers": 4}`` against the unchanged script. A trial must leave
no checkpoints or logs behind, so it runs in a ``Throwaway``, a child process whose file writes are discarded.

In that process a ``TrialProcess`` applies the settings and times the steps. When it has timed enough of them, it sends
the ``Measurement`` to the parent and ends the process, in the middle of the script. So a script that returns or raises
has usually failed as a trial, and this module turns that into an ``InputError`` with a message for the user.

``import_ahead`` saves each later trial the seconds that importing torch and other large libraries takes.
"""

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

# An experiment is a trial that tries no setting, and measures something about the script instead.
FREE_DATA = "free_data"  # repeats one batch, to time the script without loading
NO_CALLBACKS = "no_callbacks"  # times the script without its callbacks and loggers
COUNT_FLOPS = "count_flops"  # counts a step's floating-point operations

TRAINING_ARGUMENTS = "transformers.training_args"  # the module whose class holds a Hugging Face script's settings

LIBRARIES = ("torch", "torch._dynamo", "pytorch_lightning", "lightning", "torchvision", "transformers", "accelerate")
"""These take seconds to import, and importing them starts no thread and no GPU. So trials can share the import."""


@dataclass(frozen=True)
class Request:
    """The description of one trial."""

    script: Script
    seconds: float
    """How long its steps are timed, after the warm-up."""
    settings: Settings = field(default_factory=dict)
    experiment: str = ""
    """``FREE_DATA``, ``NO_CALLBACKS``, ``COUNT_FLOPS``, or empty for an ordinary run."""
    # The planned length of the real training, from --updates and --epochs, for a loop that has no Trainer to ask.
    updates: int | None = None
    epochs: int | None = None
    variables: dict[str, str] = field(default_factory=dict)
    """Environment variables to set, such as RANK for a script that does not start without those of torchrun."""


def run_trial(request: Request, timeout: float) -> Measurement:
    """Run a trial. Raise ``InputError`` if the script fails, and ``TimeoutError`` after ``timeout`` seconds."""
    measurement: Measurement = Throwaway.run(partial(_in_throwaway, request), timeout)
    return measurement


def import_ahead(baseline: Measurement) -> None:
    """Import, in the parent process, those of ``LIBRARIES`` that the first trial (``baseline``) has imported.

    On Linux each trial is a fork of the parent, and so begins with them. A library may read environment variables when
    it is imported, so the variables that the script had set before importing torch are set first.
    """
    os.environ.update(baseline.variables)
    for name in baseline.libraries:
        import_module(name)
    import_module("lightning_steptime.tuning.trial_process")


def _in_throwaway(request: Request, process: Throwaway) -> None:
    """Be the trial's process. This never returns: either the ``TrialProcess`` ends the process, or this raises."""
    os.environ.update(request.variables, HYDRA_FULL_ERROR="1")  # or Hydra would turn an error into an exit
    # LIGHTNING_STEPTIME=1 would add this package's callbacks to each Trainer, but a trial brings its own timer.
    os.environ.pop(factory.VARIABLE, None)
    environment_before = dict(os.environ)
    began = time.monotonic()
    random.seed(0)  # so that the losses of two runs can be compared
    started: list[Any] = []  # gets the `TrialProcess`, once there is one

    def start_trial(torch: object) -> None:
        from lightning_steptime.tuning.trial_process import TrialProcess

        set_by_script = {name: value for name, value in os.environ.items() if environment_before.get(name) != value}
        started.append(TrialProcess(request, process, set_by_script, began))

    # The trial needs torch, but must not be the first to import it: the script may set variables such as
    # OMP_NUM_THREADS before its own import. So the trial starts only when the script has imported torch.
    # That may be in the middle of importing Lightning or transformers, whose classes the trial patches.
    # Watching those imports from now on makes each patch wait until its module is complete.
    watch_imports()
    watch_import(TRAINING_ARGUMENTS)
    when_imported("torch", start_trial)

    script = request.script
    try:
        script.run()
    except SystemExit as error:
        if error.code:
            # `sys.exit("text")` carries its reason. After `sys.exit(2)`, the reason is likely the last line printed.
            said = error.code if isinstance(error.code, str) else process.last_line_of_output()
            raise InputError(f"{script.name} exits with an error: {said or f'status {error.code}'}") from None
    except Exception as error:  # noqa: BLE001
        line = failing_line(error)
        message = " ".join(str(error).split())
        where = f" at line {line}" if line else ""
        raise InputError(f"{script.name} fails{where}: {type(error).__name__}: {message}") from None

    # The script has ended before the trial's time was up. Closing the timer still ends the process with a result if a
    # plain loop has made enough steps.
    for trial in started:
        trial.after_script()
    reason = "makes no optimizer update" if "torch" in sys.modules else "never imports torch"
    raise InputError(f"{script.name} {reason}, so there is no training step to time.")
