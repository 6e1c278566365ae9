"""Our warning and error classes."""


class StepTimeWarning(UserWarning):
    """A serious finding, or a part of lightning-steptime that had to be switched off."""


class InputError(ValueError):
    """A file, folder or script that cannot be used. The message names the cause."""


class LRScheduleError(RuntimeError):
    """Raised on every rank by ``LRScheduleCheck(on_error="raise")``."""


def not_for_transformers(callback: object) -> TypeError:
    """Return the error for one of our objects that was given to Hugging Face's Trainer as a callback."""
    return TypeError(
        f"{type(callback).__name__} is no callback for Hugging Face's Trainer. Take it out of `callbacks`, and write "
        "`with StepTimer(): trainer.train()`, or start the script with `lightning-steptime run`."
    )
