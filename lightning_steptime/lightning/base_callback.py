"""The base of ``StepTimeCallback`` and ``LRScheduleCheck``.

It pickles them, brings results back from their copies (as under ``ddp_spawn``), and gives each run a guard, which turns
an error of ours into a warning so that training goes on.
"""

import copy
from collections import Counter
from typing import Any

from lightning_steptime.base.guard import Guard
from lightning_steptime.errors import not_for_transformers
from lightning_steptime.lightning.handoff import Handoff
from lightning_steptime.lightning.namespaces import LightningCallback, Trainer
from lightning_steptime.record.migration import current_callback_state

_HANDOFF = "the results' return to the launcher"  # what the guard switches off, and names, if the handoff fails
# Lightning attaches the module's `log` and `log_dict` to each callback, and they would pickle the whole model.
_NEVER_PICKLED = ("_guard", "_handoff", "_listings", "_hook_calls", "log", "log_dict")


class Callback(LightningCallback):  # type: ignore[misc]
    """A callback that works with the Trainers of both ``pytorch_lightning`` and ``lightning.pytorch``.

    A subclass calls ``_reset`` in ``__init__``, ``_begin_run`` in ``setup``, ``_send`` with its results, ``_receive``
    before it gives results out, and ``_forget_module`` when a run ends. It implements ``_keep_result``,
    ``_plain_state`` and ``_restore``, and lists in ``_not_pickled`` the attributes that belong to a running stage.
    """

    is_lr_check = False
    """If True, it has ``findings`` and ``share_expected_lrs``, which are all that ``StepTimeCallback`` uses of it."""
    is_automatic = False
    """Whether LIGHTNING_STEPTIME=1 added it. If so, the user's own callback of this kind takes precedence."""
    _not_pickled: tuple[str, ...] = ()

    def on_init_end(self, *args: Any, **kwargs: Any) -> None:
        """Refuse Hugging Face's Trainer, which calls this hook first. Lightning has no such hook."""
        raise not_for_transformers(self)

    def _reset(self) -> None:
        """Forget all runs and results."""
        self._guard = Guard()
        self._handoff = Handoff()  # carries results from a copy of this callback to the original
        self._listings = 1  # how often this very object is in `trainer.callbacks`
        self._hook_calls: Counter[str] = Counter()  # by hook, modulo `_listings`

    def _is_repeated_setup(self, trainer: Trainer) -> bool:
        """Count how often this callback is listed, and tell whether this call of ``setup`` is a repeat."""
        self._listings = max(1, sum(other is self for other in trainer.callbacks))
        return self._is_repeated("setup")

    def _is_repeated(self, hook: str) -> bool:
        """Tell whether this call of a hook is a repeat, made because the callback is listed more than once."""
        calls = self._hook_calls[hook]
        self._hook_calls[hook] = (calls + 1) % self._listings
        return calls > 0

    def _begin_run(self, trainer: Trainer) -> None:
        self._guard = Guard()
        self._guard.run(_HANDOFF, self._handoff.begin, trainer)
        self._guard.run(_HANDOFF, self._receive)

    def _forget_module(self) -> None:
        """Drop the module's methods that Lightning attaches to each callback, so that we do not keep it alive."""
        self.__dict__.pop("log", None)
        self.__dict__.pop("log_dict", None)

    def _first_of(self, kind: type, trainer: Trainer) -> Any:
        """Return the callback of this kind that does the work: the user's first, or else the first automatic one."""
        alike: list[Any] = [callback for callback in trainer.callbacks if isinstance(callback, kind)]
        return min(alike, key=lambda callback: callback.is_automatic, default=self)

    def _send(self, trainer: Trainer, stage: str, result: Any) -> None:
        """Send a result, as plain data, to the callbacks that this one is a copy of."""
        self._guard.run(_HANDOFF, self._handoff.send, trainer, stage, result)

    def _receive(self) -> None:
        for stage, result in self._handoff.receive().items():
            self._keep_result(stage, result)

    def _keep_result(self, stage: str, result: Any) -> None:
        """Keep a result that a copy of this callback passed to ``_send``."""
        raise NotImplementedError

    def _plain_state(self) -> dict[str, Any]:
        """Return the options and results as plain data, since ``save_hyperparameters`` pickles callbacks."""
        raise NotImplementedError

    def _restore(self, state: dict[str, Any]) -> bool:
        """Load what ``_plain_state`` gave, and tell whether it has results."""
        raise NotImplementedError

    def _own_attributes(self, state: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in state.items() if name not in _NEVER_PICKLED + self._not_pickled}

    def __getstate__(self) -> dict[str, Any]:
        self._receive()
        return self._own_attributes(self.__dict__) | self._plain_state() | self._handoff.state()

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = current_callback_state(state)  # the pickle may come from an older release
        self._reset()
        self.__dict__.update(self._own_attributes(state))
        has_results = self._restore(state)
        self._handoff.restore(state, has_results)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Callback":
        copied = memo[id(self)] = object.__new__(type(self))
        copied.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        copied._handoff.follow(self._handoff)
        return copied
