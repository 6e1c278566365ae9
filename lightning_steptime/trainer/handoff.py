"""Brings a result back to the launching process after ``ddp_spawn`` or ``ddp_fork``, which lose callback state."""

import json
import os
import secrets
import tempfile
import weakref
from contextlib import suppress
from multiprocessing.context import get_spawning_popen
from pathlib import Path
from typing import Any

from lightning_steptime.trainer.namespaces import Trainer, is_a


class Handoff:
    """A temporary file whose name both sides know. Unlike Lightning's own return queue, it survives a failed fit."""

    def __init__(self) -> None:
        self._name = f"lightning-steptime-{secrets.token_hex(16)}.json"
        self._is_launched = False
        weakref.finalize(self, _discard, self._name, os.getpid())

    def begin(self, trainer: Trainer) -> None:
        """Call it in ``setup``, which runs only in the processes that train."""
        self._is_launched = is_a(trainer.strategy.launcher, "_MultiProcessingLauncher", "_XLALauncher")
        self.receive()  # an earlier fit's

    def send(self, trainer: Trainer, result: Any) -> None:
        if self._is_launched and trainer.local_rank == 0:
            descriptor, draft = tempfile.mkstemp()
            with os.fdopen(descriptor, "w") as file:
                json.dump(result, file)
            os.replace(draft, _path(self._name))

    def receive(self) -> Any:
        """What a launched process has sent since the last call, or None."""
        if self._is_launched:
            return None
        try:
            result = json.loads(_path(self._name).read_text())
        except OSError:
            return None
        _discard(self._name, os.getpid())
        return result

    def state(self) -> dict[str, str]:
        """For the owner's pickle. Only a copy on its way to a spawned process is to share the file."""
        return {"_handoff": self._name} if get_spawning_popen() else {}

    def restore(self, state: dict[str, Any]) -> None:
        if isinstance(name := state.get("_handoff"), str):
            self._name = name


def _path(name: str) -> Path:
    return Path(tempfile.gettempdir(), name)


def _discard(name: str, owner_pid: int) -> None:
    if os.getpid() == owner_pid:
        with suppress(OSError):
            _path(name).unlink()
