"""Tells a callback that its ``fit``, ``validate``, ``test`` or ``predict`` has failed."""

from collections.abc import Callable
from typing import Any

from lightning_steptime.base.patches import Function, Patches
from lightning_steptime.lightning import internals
from lightning_steptime.lightning.namespaces import Trainer


def watch_failure(trainer: Trainer, patches: Patches, on_failure: Callable[[BaseException], None]) -> None:
    """Call ``on_failure`` when the stage raises, possibly more than once.

    The ``on_exception`` hook is not enough. Lightning does not call it in a spawned process, under the Tuner, or after
    another callback's ``on_exception`` has raised.
    """

    def telling(on_exception: Function) -> Function:
        def told(exception: BaseException) -> None:
            on_failure(exception)
            on_exception(exception)

        return told

    def watching(run: Function) -> Function:
        def watched() -> Any:
            try:
                return run()
            except BaseException as error:
                on_failure(error)
                raise

        return watched

    patches.wrap_private(internals.RUN_STAGE, trainer, watching)
    patches.wrap(trainer.strategy, "on_exception", telling)
