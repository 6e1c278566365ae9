"""Prepares the process in which `tune` runs the user's unmodified script for one trial.

A trial is a short run of the script with some settings changed, such as ``num_workers=4``, to see whether they make it
faster. The process is a throwaway one, whose file writes are discarded, so no patch made here is ever undone.
The patches:

- apply the trial's settings, and any experiment that shows what loading or the callbacks cost;
- keep a distributed script to one device in this one process;
- time the steps, with a ``Stopwatch`` that sends the result and ends the process once it has seen enough;
- note which of the user's lines make the loaders, optimizers and Trainers, so that `tune` can say where to edit.
"""

import copy
import sys
import traceback
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import start_processes
from torch.utils.data import DataLoader, IterableDataset

from lightning_steptime.base import internals
from lightning_steptime.base.patches import Function, patch_permanently
from lightning_steptime.lightning import arguments
from lightning_steptime.loop.plain_loop import RunLength
from lightning_steptime.loop.timed_loop import TimedLoop
from lightning_steptime.measure.options import Options
from lightning_steptime.measure.run import MORE_PROBES
from lightning_steptime.measure.tracing.frames import UserCode
from lightning_steptime.scripts.patching import Replacement, change_arguments, replace_everywhere, when_imported
from lightning_steptime.scripts.throwaway import Throwaway
from lightning_steptime.tuning import applying
from lightning_steptime.tuning.results import Place
from lightning_steptime.tuning.stopwatch import Stopwatch, TrialState
from lightning_steptime.tuning.trial import FREE_DATA, NO_CALLBACKS, TRAINING_ARGUMENTS, Request


class TrialProcess:
    """The set-up of one trial, which is made as soon as the script has imported torch.

    ``change_arguments``, ``change_trainers`` and ``change_fabrics`` patch a constructor. The function that they take is
    given each call's arguments by name, and returns the arguments to override.
    """

    def __init__(self, request: Request, process: Throwaway, variables: dict[str, str], began: float) -> None:
        """``variables`` are the environment variables that the script has set, and ``began`` is when it started."""
        # `request.variables` are different: `tune` supplies them only to a script that would not start without the
        # variables of torchrun. Such a script is meant for several devices.
        self._state = TrialState(request, process, variables, began, has_several_devices=bool(request.variables))
        torch.manual_seed(0)  # every trial has the same seeds, so that the losses of two trials can be compared
        np.random.seed(0)
        self._note_places()
        self._keep_to_one_device()

        # FREE_DATA times the script as if loading cost nothing. It repeats a batch in this process, without workers.
        applying.apply(request.settings | ({"num_workers": 0} if request.experiment == FREE_DATA else {}))
        if request.experiment == FREE_DATA:
            for fetch in internals.FETCHES:  # torch's methods that load one batch
                patch_permanently(fetch.owner(fetch.module()), fetch.name, _repeating_first_batch)

        # It is not known yet how the script trains, so there are two timers: a callback for any Lightning Trainer, and
        # a `TimedLoop` for a hand-written loop. The `TimedLoop` stands aside while the callback is timing.
        arguments.change_trainers(self._with_timer)
        if request.experiment == NO_CALLBACKS:
            arguments.change_trainers(arguments.without_callbacks_and_loggers)
        MORE_PROBES.append(partial(Stopwatch, trial=self._state))  # either timer then makes a Stopwatch for its run
        self._options = Options(summary=False, lines=False, hang_after=None)
        self._timed = TimedLoop(self._options, RunLength(request.updates, request.epochs))
        self._timed.start()

    def _with_timer(self, given: dict[str, Any]) -> dict[str, Any]:
        """Return a Trainer's callbacks with a quiet timer in place of any of the user's, and note its line."""
        # Imported only now that a Trainer is being made, since a script with a plain loop needs no Lightning.
        from lightning_steptime.lightning.step_time_callback import StepTimeCallback

        callbacks = given.get("callbacks") or []
        callbacks = list(callbacks) if isinstance(callbacks, Sequence) else [callbacks]  # Hydra has its own lists
        others = [callback for callback in callbacks if not isinstance(callback, StepTimeCallback)]
        self._note_place("trainer")
        return {"callbacks": [*others, StepTimeCallback(summary=False, lines=False, charts=False, hang_after=None)]}

    def _note_places(self) -> None:
        """Have the user's line noted whenever a loader, an optimizer or Hugging Face's TrainingArguments is made."""
        change_arguments(DataLoader, self._note_loader)
        change_arguments(torch.optim.Optimizer, lambda given: self._note_place("optimizer"))
        when_imported(
            TRAINING_ARGUMENTS,
            lambda module: change_arguments(module.TrainingArguments, lambda given: self._note_place("arguments")),
        )

    def _note_loader(self, given: dict[str, Any]) -> dict[str, Any]:
        return self._note_place("stream" if isinstance(given.get("dataset"), IterableDataset) else "loader")

    def _note_place(self, kind: str) -> dict[str, Any]:
        """Note the innermost of the user's lines on the stack as one that makes this kind of object.

        If "train.py:12" calls ``DataLoader`` itself, its place is ``Place("train.py:12", "")``. If it calls a function
        of timm that makes the loader, the place is ``Place("train.py:12", "timm")``. The result is always empty, which
        tells ``change_arguments`` to override no argument.
        """
        user_code = UserCode([])
        through = ""  # the outermost library so far between the constructor and the user's line
        for frame, line in traceback.walk_stack(None):  # from the innermost frame outwards
            function = user_code.function_of(frame)
            if function.is_users:
                place = Place(f"{function.path}:{line}", through)
                known = self._state.places.setdefault(kind, [])
                if all(each.location != place.location for each in known):
                    known.append(place)
                break
            package = str(frame.f_globals.get("__name__")).partition(".")[0]
            is_plumbing = package in ("torch", "lightning_steptime", *sys.stdlib_module_names)
            # Lightning wraps the constructors of loaders and of its Trainer, but the user's line still makes them.
            is_wrapper = "wrapper" in frame.f_code.co_name or frame.f_code.co_name == "insert_env_defaults"
            if not (is_plumbing or is_wrapper):
                through = package
        return {}

    def _keep_to_one_device(self) -> None:
        """Make a distributed script run as a single rank in this process, and note that it asked for several.

        ``first_rank_only`` replaces ``start_processes``, which ``torch.multiprocessing.spawn`` calls. ``alone``
        replaces ``init_process_group``, with a group of one whose store is in memory. Each is also given the original.
        """

        def on_several() -> None:
            self._state.has_several_devices = True

        def first_rank_only(original: Function, fn: Function, args: Any = (), *more: Any, **options: Any) -> None:
            on_several()
            fn(0, *args)

        def alone(original: Function, backend: str | None = None, *more: Any, **options: Any) -> None:
            on_several()
            original(backend, store=dist.HashStore(), rank=0, world_size=1)  # type: ignore[attr-defined]

        on_one_device = partial(arguments.on_one_device, on_several=on_several)
        arguments.change_trainers(on_one_device)
        arguments.change_fabrics(on_one_device)
        replace_everywhere([Replacement(start_processes, first_rank_only), Replacement(dist.init_process_group, alone)])

    def after_script(self) -> None:
        """End the timing of a plain loop that has run to its end."""
        self._timed.close(None)


def _repeating_first_batch(fetch: Function) -> Function:
    """Wrap a fetch so that it repeats each data set's first batch, to time the script without loading."""
    # By a data set's id: the data set and its first batch. Holding the data set keeps its id from being reused.
    batches: dict[int, tuple[Any, Any]] = {}

    def repeat(fetcher: Any, indices: Any) -> Any:
        if id(fetcher.dataset) not in batches:
            batches[id(fetcher.dataset)] = (fetcher.dataset, fetch(fetcher, indices))
        return copy.copy(batches[id(fetcher.dataset)][1])  # a copy, since a step may take items out of its batch

    return repeat
