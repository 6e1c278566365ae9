"""Makes the short runs of the script for `tune`, within the time that the user has allowed."""

import re
import time
from dataclasses import replace

from lightning_steptime.errors import InputError
from lightning_steptime.formatting import duration
from lightning_steptime.tuning.results import Measurement, Trial
from lightning_steptime.tuning.trial import Request, import_ahead, run_trial

TIME_WAS_UP = "the time was up"

# A trial has hung if it takes this many times as long as the unchanged script's slowest run, plus this many seconds.
_HANG_FACTOR = 3
_HANG_S = 10.0
_AS_UNDER_TORCHRUN = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1"}


class Runner:
    """Runs trials one at a time, and tells how many more runs fit into the time that is left.

    Call ``run_first`` before the rest. The runs of ``baseline``, the unchanged script, show how long a run takes.
    """

    def __init__(self, request: Request, seconds: float, baseline: Trial) -> None:
        self._request = request
        self._deadline = time.monotonic() + seconds
        self._baseline = baseline
        self._durations: list[float] = []  # of the baseline's runs, from start to end

    def seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    def has_time_for(self, runs: int) -> bool:
        return self.seconds_left() > runs * min(self._durations)

    def run_first(self) -> Measurement:
        """Run the unchanged script, and raise ``InputError`` if it cannot be timed."""
        began = time.monotonic()
        try:
            first = self._run_with_a_rank_if_needed()
        except TimeoutError:
            raise InputError(
                f"{self._request.script.name} made too few training steps within the time. Raise --minutes."
            ) from None
        self._durations.append(time.monotonic() - began)
        self._baseline.runs.append(first)
        import_ahead(first)
        return first

    def _run_with_a_rank_if_needed(self) -> Measurement:
        """A script for torchrun fails without its variables. It then gets them, for all later runs too."""
        try:
            return run_trial(self._request, self.seconds_left())
        except InputError as error:
            if not re.search(r"RANK|WORLD_SIZE", str(error)):
                raise
        self._request = replace(self._request, variables=_AS_UNDER_TORCHRUN)
        return run_trial(self._request, self.seconds_left())

    def repeat(self, trial: Trial, experiment: str = "") -> bool:
        """Add a run to a trial, and tell whether that gave a result. If not, the trial's ``reason`` says why."""
        left = self.seconds_left()
        timeout = _HANG_FACTOR * max(self._durations) + _HANG_S
        if trial.settings.get("compile"):  # compiling can take minutes without being a hang
            timeout = max(timeout, left / 2)
        began = time.monotonic()
        try:
            request = replace(self._request, settings=trial.settings, experiment=experiment)
            measurement = run_trial(request, min(timeout, max(0.0, left)))
        except TimeoutError:
            trial.reason = TIME_WAS_UP if left < timeout else f"it hung, or took over {duration(timeout)}"
            return False
        except InputError as error:
            trial.reason = str(error)
            return False
        if trial is self._baseline:
            self._durations.append(time.monotonic() - began)
        trial.runs.append(measurement)
        return True
