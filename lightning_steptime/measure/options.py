"""The options that ``StepTimeCallback`` and ``StepTimer`` share."""

import os
from dataclasses import dataclass

_MAX_HANG_AFTER_S = 1e9  # more would overflow a wait's timeout


@dataclass(frozen=True)
class Options:
    """How a run is measured and reported. ``StepTimeCallback`` documents each field."""

    log_every_n_steps: int | None = None
    sync: str = "events"
    dirpath: str | os.PathLike[str] | None = None
    summary: bool = True
    ignore: tuple[str, ...] = ()
    progress_bar: bool = False
    charts: bool = True
    lines: bool = True
    hang_after: float | None = 300.0
    uses_stderr: bool = False
    """Whether the summary goes to standard error, as it does under the `run` command."""

    def check(self, owner: str) -> None:
        """Raise ValueError for the first value that is not valid. ``owner`` is the class that was given it."""

        def require(is_valid: bool, name: str, allowed: str) -> None:
            if not is_valid:
                raise ValueError(f"{owner}({name}={getattr(self, name)!r}) is not valid. Allowed: {allowed}.")

        every = self.log_every_n_steps
        require(every is None or is_count(every), "log_every_n_steps", "a whole number from 1, or None for the default")
        require(self.sync in ("events", "blocking"), "sync", "'events' or 'blocking'")
        is_path = isinstance(self.dirpath, str | os.PathLike) and bool(os.fspath(self.dirpath))
        require(self.dirpath is None or is_path, "dirpath", "a folder's path or URL, or None for the default")
        after = self.hang_after
        is_duration = isinstance(after, int | float) and not isinstance(after, bool) and 0 < after < _MAX_HANG_AFTER_S
        require(after is None or is_duration, "hang_after", "seconds above 0, or None for no watch")
        for name in ("summary", "progress_bar", "charts", "lines"):
            require(isinstance(getattr(self, name), bool), name, "True or False")


def is_count(value: object) -> bool:
    """Tell whether the value is a whole number from 1."""
    return isinstance(value, int) and not isinstance(value, bool) and value >= 1
