"""StepTimeCallback's options, checked."""

import os
from dataclasses import dataclass


@dataclass(frozen=True)
class Options:
    """The arguments of StepTimeCallback. The first release's pickles name this class."""

    log_every_n_steps: int | None
    sync: str
    dirpath: str | os.PathLike[str] | None
    summary: bool
    ignore: tuple[str, ...]
    progress_bar: bool
    charts: bool
    lines: bool = True
    hang_after: float | None = 300.0

    def __post_init__(self) -> None:
        every = self.log_every_n_steps
        if every is not None and (isinstance(every, bool) or not isinstance(every, int) or every < 1):
            self._refuse("log_every_n_steps", "a whole number from 1, or None to follow the Trainer")
        if self.sync not in ("events", "blocking"):
            self._refuse("sync", "'events' or 'blocking'")
        if self.dirpath is not None and not (isinstance(self.dirpath, str | os.PathLike) and os.fspath(self.dirpath)):
            self._refuse("dirpath", "a folder's path or URL, or None for the log directory")
        after = self.hang_after
        if after is not None and (isinstance(after, bool) or not isinstance(after, int | float) or not 0 < after < 1e9):
            self._refuse("hang_after", "seconds above 0, or None for no watch")
        for name in ("summary", "progress_bar", "charts", "lines"):
            if not isinstance(getattr(self, name), bool):
                self._refuse(name, "True or False")

    def _refuse(self, name: str, allowed: str) -> None:
        raise ValueError(f"StepTimeCallback({name}={getattr(self, name)!r}) is not valid. Allowed: {allowed}.")
