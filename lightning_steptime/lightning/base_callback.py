"""The base of ``StepTimeCallback`` and ``LRScheduleCheck``. It solves four problems that they share.

- An error of ours must not stop training. Each run gets a ``Guard``. ``_guard.run(part, function, *args)`` calls the
  function. If the function raises, the guard warns, and skips all later calls for that named part of our code.
- The object that runs may be a copy of the one that the user holds: ``ddp_spawn`` pickles the callback into another
  process, and some libraries deep-copy it. A ``Handoff`` carries the copy's results back to the original, through a
  temporary file if the copy is in another process.
- ``save_hyperparameters`` can pickle a callback into a checkpoint. So a pickle has the options and results as plain
  data, and nothing of a running stage, such as the model.
- ``trainer.callbacks`` may list one object several times, or several objects of one kind. ``_is_repeated`` and
  ``_first_of`` let the work be done only once.
"""

import copy
from collections import Counter
from typing import Any

from lightning_steptime.base.guard import Guard
from lightning_steptime.errors import not_for_transformers
from lightning_steptime.lightning.handoff import Handoff
from lightning_steptime.lightning.namespaces import LightningCallback, Trainer
from lightning_steptime.record.migration import current_callback_state

_HANDOFF = "the results' return to the launcher"  # the guard's name for this part, which the warning shows if it fails
# `_reset` makes the first four anew on unpickling. Lightning attaches the module's `log` and `log_dict` to each
# callback, and those bound methods would pickle the whole model.
_NEVER_PICKLED = ("_guard", "_handoff", "_listings", "_hook_calls", "log", "log_dict")


class Callback(LightningCallback):  # type: ignore[misc]
    """A callback that works with the Trainers of both ``pytorch_lightning`` and ``lightning.pytorch``.

    A subclass calls ``_reset`` in ``__init__``, ``_begin_run`` in ``setup``, ``_send`` with its results, ``_receive``
    before it gives results out, and ``_forget_module`` when a run ends. It implements ``_keep_result``,
    ``_plain_state`` and ``_restore``, and lists in ``_not_pickled`` the attributes that belong to a running stage.
    """

    is_lr_check = False
    """True for ``LRScheduleCheck``. ``StepTimeCallback`` then uses its ``findings`` and ``share_expected_lrs``."""
    is_automatic = False
    """Whether the environment variable LIGHTNING_STEPTIME=1 added this callback, rather than the user's code."""
    _not_pickled: tuple[str, ...] = ()

    def on_init_end(self, *args: Any, **kwargs: Any) -> None:
        """Refuse Hugging Face's Trainer, which calls this hook first. Lightning has no such hook."""
        raise not_for_transformers(self)

    def _reset(self) -> None:
        """Forget all runs and results."""
        self._guard = Guard()
        self._handoff = Handoff()  # carries results from a copy of this callback to the original
        self._listings = 1  # how often this very object is in `trainer.callbacks`
        self._hook_calls: Counter[str] = Counter()  # the count of each hook's calls, modulo `_listings`

    def _is_repeated_setup(self, trainer: Trainer) -> bool:
        """Count how often this callback is listed, and tell whether this call of ``setup`` is a repeat."""
        self._listings = max(1, sum(other is self for other in trainer.callbacks))
        return self._is_repeated("setup")

    def _is_repeated(self, hook: str) -> bool:
        """Tell whether this call of a hook is a repeat, made because the callback is listed more than once.

        Lightning calls a hook once for each listing. With three listings, the answers are False, True, True for each
        event. Every call counts, so ask exactly once in each call of the hook.
        """
        calls = self._hook_calls[hook]
        self._hook_calls[hook] = (calls + 1) % self._listings
        return calls > 0

    def _begin_run(self, trainer: Trainer) -> None:
        """Switch on again the parts that failed in an earlier run, and tell the handoff that this object now runs.

        Results that copies have already sent are taken in first, so that they cannot later replace this run's.
        """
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
        """Send the plain-data result of a stage, such as "fit", to the callbacks that this one is a copy of."""
        self._guard.run(_HANDOFF, self._handoff.send, trainer, stage, result)

    def _receive(self) -> None:
        """Keep the results that copies of this callback have sent since the last call."""
        for stage, result in self._handoff.receive().items():
            self._keep_result(stage, result)

    def _keep_result(self, stage: str, result: Any) -> None:
        """Keep a result that a copy of this callback passed to ``_send``."""
        raise NotImplementedError

    def _plain_state(self) -> dict[str, Any]:
        """Return the options and results as plain data, for the pickle."""
        raise NotImplementedError

    def _restore(self, state: dict[str, Any]) -> bool:
        """Load what ``_plain_state`` gave, and tell whether that included any results."""
        raise NotImplementedError

    def _own_attributes(self, state: dict[str, Any]) -> dict[str, Any]:
        """Return the entries that are pickled and restored as they are, such as the attributes of a user's subclass."""
        return {name: value for name, value in state.items() if name not in _NEVER_PICKLED + self._not_pickled}

    def __getstate__(self) -> dict[str, Any]:
        self._receive()  # so that the pickle includes the results that copies have sent
        # In a pickle for a spawned process, the handoff's state names the files to send results to. Else it is empty.
        return self._own_attributes(self.__dict__) | self._plain_state() | self._handoff.state()

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = current_callback_state(state)  # the pickle may come from an older release
        self._reset()
        self.__dict__.update(self._own_attributes(state))
        has_results = self._restore(state)
        # The handoff takes over those file names. It needs `has_results` for its warning that a callback has been
        # copied but has neither run nor got any results.
        self._handoff.restore(state, has_results)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Callback":
        """Copy as pickling would, and link the copy to this object, so that the copy's results come back here.

        A copy that is loaded from an ordinary pickle, such as a checkpoint, has no such link.
        """
        copied = memo[id(self)] = object.__new__(type(self))
        copied.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        copied._handoff.follow(self._handoff)
        return copied
