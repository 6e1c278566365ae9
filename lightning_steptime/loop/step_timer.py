"""``with StepTimer():`` around any PyTorch training loop."""

import os
from collections.abc import Sequence
from types import TracebackType
from typing import Any

from lightning_steptime.errors import not_for_transformers
from lightning_steptime.findings import check_codes
from lightning_steptime.loop.logs import LogFunction
from lightning_steptime.loop.plain_loop import RunLength
from lightning_steptime.loop.timed_loop import TimedLoop
from lightning_steptime.measure.options import Options, is_count
from lightning_steptime.record.files import FOLDER
from lightning_steptime.report.model import Report


class StepTimer:
    """Times the phases of each training step inside a ``with`` block, says why they are slow, and checks the LR.

    It works with a plain loop, Fabric, Accelerate and Hugging Face's Trainer::

        with StepTimer() as timer:
            train()
        timer.report().seconds["data"]

    It never changes the training, and leaves nothing in place after the block.

    Args:
        dirpath: The folder for the run's record and its TensorBoard curves. With ``None`` no file is written.
        updates: The planned number of optimizer updates. With it, the LR schedule is judged as training begins.
        epochs: The planned number of epochs, for the same purpose.
        log: A function of ``(metrics, step)`` that gets the curves in place of TensorBoard.
        log_every_n_steps: Steps between logged points. ``None`` means 50, or more if ``log`` is slow.

    The other options are those of ``StepTimeCallback``.
    """

    def __init__(
        self,
        dirpath: str | os.PathLike[str] | None = FOLDER,
        updates: int | None = None,
        epochs: int | None = None,
        log: LogFunction | None = None,
        *,
        log_every_n_steps: int | None = None,
        sync: str = "events",
        summary: bool = True,
        ignore: Sequence[str] = (),
        charts: bool = True,
        lines: bool = True,
        hang_after: float | None = 300.0,
    ) -> None:
        self._options = Options(
            log_every_n_steps, sync, dirpath, summary, check_codes(ignore), False, charts, lines, hang_after
        )
        self._options.check("StepTimer")
        for name, count in (("updates", updates), ("epochs", epochs)):
            if count is not None and not is_count(count):
                raise ValueError(f"StepTimer({name}={count!r}) is not valid. Allowed: a whole number from 1, or None.")
        if log is not None and not callable(log):
            raise ValueError(f"StepTimer(log={log!r}) is not valid. Allowed: a function of (metrics, step), or None.")
        self.length = RunLength(updates, epochs)
        self._log = log
        self._timed: TimedLoop | None = None
        self._report = Report()

    def __enter__(self) -> "StepTimer":
        if self._timed:
            raise RuntimeError("This StepTimer is running already. Use one `with` block for each at a time.")
        self._timed = TimedLoop(self._options, self.length, self._log)
        self._timed.start()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if timed := self._timed:
            self._timed = None
            self._report = timed.close(error)
            timed.present(self._report)

    def report(self) -> Report:
        """Return the report of the last block, or of the running one so far. Rank 0's covers all ranks."""
        return self._timed.report_so_far() if self._timed else self._report

    def on_init_end(self, *args: Any, **kwargs: Any) -> None:
        """Refuse to be a callback of Hugging Face's Trainer, which calls this hook first."""
        raise not_for_transformers(self)
