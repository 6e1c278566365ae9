"""The `run` command: it runs a script as ``python`` would, and times its training.

Nothing here imports torch or numpy before the script does, since the script may first set their environment variables.
Ranks that the script starts are timed too: see ``_rank_under_run`` for new programs, and ``_SpawnedRank`` for spawning.
"""

import os
import subprocess
import sys
import time
from argparse import Namespace
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from lightning_steptime.lightning import factory
from lightning_steptime.lightning.arguments import watch_imports
from lightning_steptime.scripts.patching import change_arguments, when_imported
from lightning_steptime.scripts.running import Script, without_our_frames
from lightning_steptime.tuning.results import Settings
from lightning_steptime.tuning.settings import parse

if TYPE_CHECKING:
    from lightning_steptime.loop.timed_loop import TimedLoop


def run(arguments: Namespace) -> int:
    script = Script(arguments.script, arguments.is_module, arguments.script_args)
    script.check_exists()
    dirpath = arguments.dirpath if "://" in arguments.dirpath else os.path.abspath(arguments.dirpath)
    is_a_later_rank = factory.RUN_VARIABLE in os.environ  # inherited from the first rank, which sets it below
    timing = _Timing(dirpath, arguments.updates, arguments.epochs, parse(arguments.set), is_spawned=is_a_later_rank)
    os.environ.update({factory.VARIABLE: "1", factory.RUN_VARIABLE: dirpath})  # a Lightning Trainer gets the callbacks
    path = os.path.abspath(script.name)
    change_arguments(subprocess.Popen, lambda given: _rank_under_run(given["args"], script, path, timing))
    try:
        timing.run(script.run)
    except SystemExit:
        raise
    except BaseException as error:
        sys.excepthook(type(error), without_our_frames(error), error.__traceback__)
        if isinstance(error, KeyboardInterrupt):  # Python then ends by the signal, as a shell expects
            sys.excepthook = lambda *args: None
            raise
        return 1
    return 0


def _rank_under_run(command: Any, script: Script, path: str, timing: "_Timing") -> dict[str, Any]:
    """Return the ``Popen`` arguments that make a new rank of the script run under this command too.

    Lightning and Fabric start their ranks as new programs. Any other program is left as it is.
    """
    script_words = ["-m", script.name] if script.is_module else [path]
    is_a_rank = isinstance(command, list) and command[: 1 + len(script_words)] == [sys.executable, *script_words]
    if not is_a_rank:
        return {}
    options = [f"--dirpath={timing.dirpath}", *(f"--set={name}={value}" for name, value in timing.settings.items())]
    options += [
        f"--{name}={count}" for name, count in (("updates", timing.updates), ("epochs", timing.epochs)) if count
    ]
    script_args = command[1 + len(script_words) :]
    return {"args": [sys.executable, "-m", "lightning_steptime", "run", *script_words, *options, "--", *script_args]}


@dataclass(frozen=True)
class _Timing:
    """Times the training in one process: the script's own, or a rank that it spawns."""

    dirpath: str
    updates: int | None
    epochs: int | None
    settings: Settings
    is_spawned: bool
    """Whether this process is a rank that the script has started."""

    def run(self, main: Callable[[], object]) -> None:
        """Call ``main``, and start timing as soon as torch has been imported."""
        began_ns = time.perf_counter_ns()
        timed: list[TimedLoop] = []  # stays empty until the script imports torch
        watch_imports()
        when_imported("torch", lambda torch: timed.append(self._start(began_ns)))
        try:
            main()
        except BaseException as error:
            self._end(timed, error)
            raise
        self._end(timed, None)

    def _start(self, began_ns: int) -> "TimedLoop":
        from lightning_steptime.base import internals
        from lightning_steptime.loop.plain_loop import RunLength
        from lightning_steptime.loop.timed_loop import TimedLoop
        from lightning_steptime.measure.options import Options
        from lightning_steptime.tuning.applying import apply

        apply(self.settings)
        options = Options(dirpath=self.dirpath, uses_stderr=True)
        timed = TimedLoop(options, RunLength(self.updates, self.epochs), began_ns=began_ns)
        timed.expects_training = not self.is_spawned  # if so, the user is told when nothing was trained
        timed.start()
        spawn = internals.RUN_SPAWNED.module()  # RUN_SPAWNED is torch.multiprocessing.spawn._wrap
        if not self.is_spawned:
            rank = _SpawnedRank(replace(self, is_spawned=True))
            rank.original = internals.RUN_SPAWNED.get()
            rank.parent = timed
            setattr(spawn, internals.RUN_SPAWNED.name, rank)
        return timed

    def _end(self, timed: list["TimedLoop"], error: BaseException | None) -> None:
        for each in timed:
            report = each.close(error)
            each.present(report)
        has_succeeded = error is None or (isinstance(error, SystemExit) and not error.code)
        if not timed and has_succeeded:
            print("lightning-steptime: the script never imported torch, so it made no update.", file=sys.stderr)


class _SpawnedRank:
    """Replaces the function that each process of ``torch.multiprocessing.spawn`` begins with, to time that process.

    ``_Timing._start`` sets ``original`` and ``parent``. A forked child inherits them; in a pickled copy they are None.
    """

    def __init__(self, timing: _Timing) -> None:
        self._timing = timing
        self.original: Callable[..., Any] | None = None
        self.parent: TimedLoop | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only the options. The new process imports torch afresh, and finds the original function there."""
        if self.parent:  # being pickled means that ranks are being spawned, so the parent itself need not train
            self.parent.expects_training = False
        return _SpawnedRank, (self._timing,)

    def __call__(self, function: Callable[..., Any], *args: Any) -> Any:
        from lightning_steptime.base import internals

        def timed(*arguments: Any) -> None:
            self._timing.run(lambda: function(*arguments))

        return (self.original or internals.RUN_SPAWNED.get())(timed, *args)
