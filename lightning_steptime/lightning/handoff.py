"""Brings results back to the callback that the user holds, from a copy of it.

Training often runs with a copy of the callback, and the user's original would then have an empty report. Each callback
has a ``Handoff``, and the route of the results depends on how the copy was made:

- A deep copy, which some libraries make, refers to the original's handoff (``follow``) and fills that handoff's inbox.
- A copy in a process of ``ddp_spawn`` or ``ddp_fork`` writes a temporary file, which the original reads. The file's
  random name is chosen in advance. A fork inherits the name, and a spawn gets it by pickle (``state``, ``restore``).
- A copy from any other pickle, such as a checkpoint, has no route back. The original then warns (``warn_if_unused``).

Routes combine. If A is deep-copied to B, and B is spawned as C, then C writes the files of both B and A.
"""

import json
import os
import secrets
import tempfile
import weakref
from multiprocessing.context import get_spawning_popen
from pathlib import Path
from typing import Any

from lightning_steptime.base.guard import ignoring_errors, warn
from lightning_steptime.lightning import internals
from lightning_steptime.lightning.namespaces import Trainer, is_a

_MAX_ORIGINALS = 8  # in a longer chain of deep copies, only the 7 oldest and the direct original get the results


class Handoff:
    """Passes results from a callback's copies to the original.

    A copy calls ``begin`` and ``send``, and the original calls ``receive``. Both routes hold the latest result of each
    stage, as in {"fit": ..., "test": ...}. Unlike Lightning's own return queue, the file survives a failed fit.
    """

    def __init__(self) -> None:
        self._name = f"lightning-steptime-{secrets.token_hex(16)}.json"  # the file where results arrive
        self._is_in_spawned_process = False  # a process of `ddp_fork` counts too
        self._has_run = self._has_results = self._was_copied = False
        self._originals: list[Handoff] = []  # the handoffs of the callbacks that this one was deep-copied from
        self._inbox: dict[str, Any] = {}  # results from copies in this process
        weakref.finalize(self, _discard, self._name, os.getpid())

    def begin(self, trainer: Trainer) -> None:
        """Note that this callback runs, and whether in a spawned process. Call it in ``setup``."""
        self._has_run = True
        launchers = internals.SPAWN_LAUNCHER_CLASS.name, internals.XLA_LAUNCHER_CLASS.name
        self._is_in_spawned_process = is_a(trainer.strategy.launcher, *launchers)

    def follow(self, original: "Handoff") -> None:
        """Make this deep copy send its results to ``original``, and to the handoffs that ``original`` stems from."""
        self._originals = [*original._originals[: _MAX_ORIGINALS - 1], original]

    def send(self, trainer: Trainer, stage: str, result: Any) -> None:
        """Deliver a result to the originals: to their inboxes, or from a spawned process to their files."""
        # An original that has run has results of its own, which a copy's must not replace.
        originals = [original for original in self._originals if not original._has_run]
        if not self._is_in_spawned_process:
            for original in originals:
                original._inbox = _with_result(original._inbox, stage, json.loads(json.dumps(result)))
        elif trainer.local_rank == 0:  # one writer on each machine, since a machine's ranks share the file
            for handoff in (self, *originals):  # `self` has the same file name as the callback in the parent process
                descriptor, draft = tempfile.mkstemp()
                with os.fdopen(descriptor, "w") as file:
                    json.dump(_with_result(handoff._read(), stage, result), file)
                os.replace(draft, _path(handoff._name))

    def receive(self) -> dict[str, Any]:
        """Return what copies have sent since the last call, by stage, the latest last."""
        from_file = {} if self._is_in_spawned_process else self._read()  # the file is for the parent process
        if from_file:
            _discard(self._name, os.getpid())
        results = self._inbox | from_file
        self._inbox = {}
        self._has_results |= bool(results)
        return results

    def warn_if_unused(self, owner: object) -> None:
        """Warn if only a copy may have run, so that empty results are not mistaken for a run without problems."""
        if self._was_copied and not (self._has_run or self._has_results):
            self._was_copied = False
            warn(
                f"This {type(owner).__name__} has no results: it has never run, though a copy of it may have. A copy's "
                "results are in trainer.callbacks, in its printed output, and in `lightning-steptime report LOG_DIR`."
            )

    def state(self) -> dict[str, Any]:
        """Return this object's part of the callback's pickle. Only a copy for a spawned process shares the files."""
        self._was_copied = True
        names = [self._name, *(original._name for original in self._originals if not original._has_run)]
        is_for_spawned_process = get_spawning_popen() is not None
        return {"_handoff": names} if is_for_spawned_process else {}

    def restore(self, state: dict[str, Any], has_results: bool) -> None:
        """Take over the file names from ``state``. ``has_results`` says whether the pickle itself held results."""
        self._has_results = has_results
        if isinstance(names := state.get("_handoff"), list):
            self._originals = [Handoff() for _ in names[1:]]  # stand-ins: the real ones are in the parent process
            for handoff, name in zip((self, *self._originals), names, strict=True):
                handoff._name = name

    def _read(self) -> dict[str, Any]:
        with ignoring_errors(OSError):
            return dict(json.loads(_path(self._name).read_text()))
        return {}


def _with_result(results: dict[str, Any], stage: str, result: Any) -> dict[str, Any]:
    """Return the results with this stage's replaced, and moved to the end."""
    return {name: sent for name, sent in results.items() if name != stage} | {stage: result}


def _path(name: str) -> Path:
    return Path(tempfile.gettempdir(), name)


def _discard(name: str, owner_pid: int) -> None:
    """Delete the file. A forked child inherits the finalizer that calls this, but must leave the file to its parent."""
    if os.getpid() == owner_pid:
        # Python drops what a signal handler raises in a finalizer, so be quick: `missing_ok` avoids examining an error.
        with ignoring_errors(OSError):
            _path(name).unlink(missing_ok=True)
