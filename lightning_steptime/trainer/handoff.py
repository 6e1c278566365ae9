"""Brings results back to the launching process after ``ddp_spawn`` or ``ddp_fork``, which lose callback state."""

import json
import os
import secrets
import tempfile
import weakref
from contextlib import suppress
from multiprocessing.context import get_spawning_popen
from pathlib import Path
from typing import Any

from lightning_steptime import internals
from lightning_steptime.trainer.namespaces import Trainer, is_a


class Handoff:
    """A temporary file whose name both sides know. Unlike Lightning's own return queue, it survives a failed fit."""

    def __init__(self) -> None:
        self._name = f"lightning-steptime-{secrets.token_hex(16)}.json"
        self._is_launched = False
        weakref.finalize(self, _discard, self._name, os.getpid())

    def begin(self, trainer: Trainer) -> None:
        """Call it in ``setup``, which runs only in the processes that train."""
        launchers = internals.SPAWN_LAUNCHER_CLASS.name, internals.XLA_LAUNCHER_CLASS.name
        self._is_launched = is_a(trainer.strategy.launcher, *launchers)

    def send(self, trainer: Trainer, stage: str, result: Any) -> None:
        if self._is_launched and trainer.local_rank == 0:
            others = {name: sent for name, sent in self._read().items() if name != stage}
            descriptor, draft = tempfile.mkstemp()
            with os.fdopen(descriptor, "w") as file:
                json.dump({**others, stage: result}, file)
            os.replace(draft, _path(self._name))

    def receive(self) -> dict[str, Any]:
        """What launched processes have sent since the last call, by stage, the latest last."""
        results = {} if self._is_launched else self._read()
        if results:
            _discard(self._name, os.getpid())
        return results

    def state(self) -> dict[str, str]:
        """For the owner's pickle. Only a copy on its way to a spawned process is to share the file."""
        return {"_handoff": self._name} if get_spawning_popen() else {}

    def restore(self, state: dict[str, Any]) -> None:
        if isinstance(name := state.get("_handoff"), str):
            self._name = name

    def _read(self) -> dict[str, Any]:
        try:
            return dict(json.loads(_path(self._name).read_text()))
        except OSError:
            return {}


def _path(name: str) -> Path:
    return Path(tempfile.gettempdir(), name)


def _discard(name: str, owner_pid: int) -> None:
    if os.getpid() == owner_pid:
        with suppress(OSError):
            _path(name).unlink()
