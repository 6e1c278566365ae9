"""Decides which settings `tune` tries, in which order, and what counts as a gain.

Short runs of a script are noisy, so each speed-up is a ``Gain`` with a 95% interval from ``low`` to ``high``. A gain of
1.10 (1.06 to 1.14) counts, but 1.10 (0.98 to 1.23) is within the noise. The search has five stages:

1. Time the baseline, which is the unchanged script.
2. Try each change on top of those that have helped, the likeliest first, and keep the change if its gain counts.
3. Try the changes whose gains were each within the noise once more, all together.
4. Confirm the best settings in fresh runs, which give the reported figure.
5. With the time that is left, measure what is only shown to the user: the limits (the most that free data, or no
   callbacks, could gain), a step's FLOPs, and larger batches.

A ``Trial`` is some settings with their runs. Its ``reason`` says why it was rejected, and is empty if it is kept.
``Runner.repeat`` adds one run to a trial. If that run fails, it returns False and writes the failure to ``reason``.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import fmean, median

from lightning_steptime.formatting import duration
from lightning_steptime.tuning import statistics
from lightning_steptime.tuning.results import Gain, Measurement, Settings, Trial, Tuning
from lightning_steptime.tuning.runner import TIME_WAS_UP, Runner
from lightning_steptime.tuning.settings import SETTINGS, as_text
from lightning_steptime.tuning.trial import COUNT_FLOPS, FREE_DATA, NO_CALLBACKS, Request

WORTHWHILE = 1.02
"""A speed-up counts only if its whole interval lies above this."""
_PROMISING = 1.04  # a first run that shows less is not repeated
_BEYOND_DOUBT = 1.3  # a first run whose interval lies above this is not repeated either
_LEAST_EXPECTED_SHARE = 0.015  # a change that could save less could not be told from noise
_MOST_ROUNDS = 2  # for one change alone; a round is a run with the change and one without
_MOST_ROUNDS_TOGETHER = 4
_CONFIRMING_ROUNDS = range(3, 9)  # the fewest and, if the interval stays wide and time is left, the most
_RUNS_TO_TRY_AND_CONFIRM = 2 + 2 * _CONFIRMING_ROUNDS.start  # one more round, and the fewest confirming ones
_NARROW_INTERVAL = 1.1  # its upper end over its lower; confirming stops there
_RUNS_FOR_THE_REST = 4  # the limits, the FLOPs and a batch size
_RUNS_FOR_ONE_CHANGE = 3  # its trial and one confirming round, which is better than trying nothing
_COMPILING_S = 90.0  # torch.compile is not tried with less time left
_NEGLIGIBLE_ONE_OFF_S = 2.0
_INTERRUPTED = "it was interrupted"  # a trial's reason while it runs, which is shown if Ctrl-C ends the search
_WITHIN_THE_NOISE = "its gain is within the noise"
_WORKER_SETTINGS = ("persistent_workers", "prefetch_factor")


class Search:
    """Runs trials until nothing is left to try or the time is up, and keeps ``tuning`` up to date all the while."""

    def __init__(self, request: Request, seconds: float, show: Callable[[str], None]) -> None:
        self.tuning = Tuning()
        self._runner = Runner(request, seconds, self.tuning.baseline)
        self._show = show
        self._best_so_far = self.tuning.baseline
        self._left_out: list[str] = []  # what there was no time for
        self._repeats: list[list[Measurement]] = [self._best_so_far.runs]  # each trial's runs, which show the noise

    def run(self) -> None:
        self._run_baseline()
        while change := self._next_change():
            self._try(change, _MOST_ROUNDS)
        self._try_doubtful_together()
        self._confirm()
        for trial in self.tuning.trials:  # more runs now show the noise, so compute each gain again
            trial.gain = trial.gain and self._gain(self.tuning.baseline.runs, trial.runs)
        self._find_limits()
        self._try_batch_sizes()
        if self._left_out:
            self.tuning.notes.append(f"There was no time for {'; '.join(self._left_out)}. Raise --minutes for that.")

    def _run_baseline(self) -> None:
        self._show("as it is")
        first = self._runner.run_first()
        self.tuning.planned_steps = first.planned_steps
        self.tuning.startup_seconds = first.startup_seconds
        for _ in range(2):
            if self._runner.has_time_for(1):
                self._runner.repeat(self.tuning.baseline)
        if len(self.tuning.baseline.runs) > 2:  # the first has filled the disk's cache, and imported more
            del self.tuning.baseline.runs[0]

    def _costs(self, runs: Sequence[Measurement]) -> list[float]:
        """Return each run's seconds a step. What is paid once is spread over the planned steps, if they are known."""
        planned = self.tuning.planned_steps or math.inf
        one_off = min((run.one_off_seconds for run in runs), default=0)  # a cold cache or a neighbour only adds to it
        return [run.step_seconds + one_off / planned for run in runs]

    def _gain(self, before: Sequence[Measurement], after: Sequence[Measurement]) -> Gain:
        return statistics.gain(self._costs(before), self._costs(after), list(map(self._costs, self._repeats)))

    def _new_trial(self, added: Settings) -> Trial:
        """Return a trial of the best settings so far, with these added."""
        settings = self._best_so_far.settings | added
        if settings.get("num_workers") == 0:  # a loader without workers refuses these
            settings = {name: value for name, value in settings.items() if name not in _WORKER_SETTINGS}
        trial = Trial(settings, added)
        self._repeats.append(trial.runs)
        return trial

    def _next_change(self) -> Settings | None:
        """Return the untried change that may save the largest share of the time, or None if the search is over."""
        latest = self._best_so_far.runs[-1]
        proposals = [each for setting in SETTINGS.values() for each in setting.propose(latest)]
        first = self.tuning.baseline.runs[0]
        already_set = [{"num_workers": max(first.num_workers, default=0)}, {"num_threads": first.threads}]
        tried = [*already_set, *(trial.added for trial in self.tuning.trials)]
        untried = [
            (share, change) for share, change in proposals if share >= _LEAST_EXPECTED_SHARE and change not in tried
        ]
        possible = [each for each in untried if "compile" not in each[1] or self._runner.seconds_left() > _COMPILING_S]
        runs_needed = _RUNS_TO_TRY_AND_CONFIRM if self.tuning.trials else _RUNS_FOR_ONE_CHANGE
        if possible and self._runner.has_time_for(runs_needed):
            return max(possible, key=lambda each: each[0])[1]
        self._left_out += [as_text(change) for _, change in untried]
        return None

    def _try_doubtful_together(self) -> None:
        """Combine the changes that looked faster but not beyond the noise, since their gains may add up."""
        doubtful = [trial for trial in self.tuning.trials if trial.reason == _WITHIN_THE_NOISE]
        change: Settings = {}
        for trial in sorted(doubtful, key=lambda trial: trial.gain.speedup if trial.gain else 0, reverse=True):
            # Of two values for one setting, take the one that was kept already, or else the faster one.
            if not trial.added.keys() & (change.keys() | self._best_so_far.settings.keys()):
                change |= trial.added
        if change and self._best_so_far is self.tuning.baseline:
            self._best_so_far = self._new_trial(change)  # the confirming runs are their test
        elif change and self._runner.has_time_for(_RUNS_TO_TRY_AND_CONFIRM):
            self._try(change, _MOST_ROUNDS_TOGETHER)

    def _try(self, change: Settings, most_rounds: int) -> None:
        """Try a change, and keep it unless there is a reason against it."""
        self._show(as_text(change))
        trial = self._new_trial(change)
        self.tuning.trials.append(trial)
        trial.reason = _INTERRUPTED
        if not self._runner.repeat(trial):
            return
        baseline = self.tuning.baseline
        trial.gain = self._gain(baseline.runs, trial.runs)  # shown if Ctrl-C comes during the further runs
        reason = statistics.why_loss_is_wrong(trial.runs[0].losses, baseline.runs[0].losses, may_differ=False)
        reason = reason or self._why_not_worth_its_one_off_cost(trial) or self._why_no_gain(trial, most_rounds)
        trial.gain = self._gain(baseline.runs, trial.runs)  # `_why_no_gain` may have added runs
        trial.reason = reason
        if not reason:
            self._best_so_far = trial

    def _why_not_worth_its_one_off_cost(self, trial: Trial) -> str:
        one_off = trial.runs[0].one_off_seconds - median(run.one_off_seconds for run in self._best_so_far.runs)
        saved = fmean(run.step_seconds for run in self._best_so_far.runs) - trial.runs[0].step_seconds
        if one_off < _NEGLIGIBLE_ONE_OFF_S or saved <= 0:
            return ""
        trial.break_even_steps = math.ceil(one_off / saved)
        planned = self.tuning.planned_steps
        if planned and planned > trial.break_even_steps:
            return ""
        length = f"the run has {planned:,}" if planned else "the run's length is not known (pass --updates or --epochs)"
        return f"it costs {duration(one_off)} once, and pays after {trial.break_even_steps:,} steps; {length}"

    def _why_no_gain(self, trial: Trial, most_rounds: int) -> str:
        """Run the trial and the best settings so far in turn, until it is clear which is faster.

        Return the reason to reject the trial, or an empty string if it is the faster one.
        """
        current = self._best_so_far
        first_recent = len(current.runs) - min(2, len(current.runs))  # the machine's load may have changed since
        while True:
            gain = self._gain(current.runs[first_recent:], trial.runs)
            if gain.low > (WORTHWHILE if len(trial.runs) > 1 else _BEYOND_DOUBT):
                return ""
            # One run that shows no gain gets a second, if its interval is so wide that a large gain could hide in it.
            may_be_unlucky = len(trial.runs) == 1 and gain.high > _BEYOND_DOUBT
            if gain.speedup < _PROMISING and not may_be_unlucky:
                return "slower" if gain.high < 1 else "no gain"
            if len(trial.runs) >= most_rounds or not self._runner.has_time_for(_RUNS_TO_TRY_AND_CONFIRM):
                return _WITHIN_THE_NOISE if gain.speedup >= _PROMISING else "no gain"
            if not self._runner.repeat(current):
                current.reason = ""  # these settings have worked before, so one failed run does not reject them
            if not self._runner.repeat(trial):
                return trial.reason

    def _confirm(self) -> None:
        """Keep the best settings only if fresh runs show their gain too, since the earlier runs may have been lucky."""
        baseline = self.tuning.baseline
        if self._best_so_far is baseline:
            return
        self._show(f"confirming {as_text(self._best_so_far.settings)}")
        before = Trial({}, {})  # the unchanged script
        after = self._new_trial({})  # the best settings
        self._run_confirming_rounds(before, after)
        if after.runs and not after.reason:  # these changes may not have run together before
            after.reason = statistics.why_loss_is_wrong(after.runs[0].losses, baseline.runs[0].losses, may_differ=False)
        baseline.runs += before.runs
        if after.gain and after.gain.low > WORTHWHILE and after.reason in ("", TIME_WAS_UP):
            after.reason = ""  # running out of time does not undo the rounds that were finished
            for trial in self.tuning.trials:  # a doubtful change that is among the confirmed settings is kept after all
                if trial.reason == _WITHIN_THE_NOISE and trial.added.items() <= after.settings.items():
                    trial.reason = ""
            self.tuning.best = self._best_so_far = after
        else:
            why = after.reason or before.reason or "its gain was within the noise"
            self.tuning.notes.append(f"Fresh runs did not confirm {as_text(after.settings)}: {why}.")
            self._best_so_far = baseline

    def _run_confirming_rounds(self, before: Trial, after: Trial) -> None:
        """Run both trials in turn, and update ``after.gain``, until its interval is narrow or the time is short."""
        # Estimate the noise from these two settings only. Others, such as too many workers, may vary far more.
        alike = (self.tuning.baseline, before, self._best_so_far, after)
        for rounds in range(1, _CONFIRMING_ROUNDS.stop):
            in_turn = (before, after) if rounds % 2 else (after, before)
            if not all(map(self._runner.repeat, in_turn)):
                break
            repeats = [self._costs(trial.runs) for trial in alike]
            after.gain = statistics.gain(self._costs(before.runs), self._costs(after.runs), repeats)
            is_narrow = after.gain.high / after.gain.low < _NARROW_INTERVAL
            # A round takes two runs. Leave time for the last stage too, unless the gain is still in doubt.
            is_in_doubt = after.gain.low <= WORTHWHILE < after.gain.speedup
            has_time = self._runner.has_time_for(2 if is_in_doubt else 2 + _RUNS_FOR_THE_REST)
            if rounds >= _CONFIRMING_ROUNDS.start and (is_narrow or not has_time):
                break

    def _gain_over_baseline(self, runs: Sequence[Measurement]) -> Gain:
        """Return the gain of these runs over the baseline, by way of the best settings, whose runs are nearest in time.

        If the best settings gain 1.5, and these runs are 1.2 times as fast as the best settings, the result is 1.8.
        """
        confirmed = self.tuning.best.gain.speedup if self.tuning.best and self.tuning.best.gain else 1.0
        return Gain(*(confirmed * each for each in self._gain(self._best_so_far.runs, runs)))

    def _find_limits(self) -> None:
        """Measure the most that free data, or no callbacks, could gain, and count a step's FLOPs."""
        first = self.tuning.baseline.runs[0]
        experiments = {FREE_DATA: bool(first.num_workers), NO_CALLBACKS: first.framework == "lightning"}
        for experiment in [name for name, applies in experiments.items() if applies]:
            name = experiment.replace("_", " ")
            if not self._runner.has_time_for(1):
                self._left_out.append(f"the limit with {name}")
                continue
            self._show(name)
            trial = self.tuning.limits[experiment] = self._new_trial({})
            trial.reason = _INTERRUPTED
            if self._runner.repeat(trial, experiment):
                trial.reason = ""
                trial.gain = self._gain_over_baseline(trial.runs)
        counting = Trial({}, {})
        if not self._runner.has_time_for(1):
            self._left_out.append("counting the FLOPs")
        elif self._runner.repeat(counting, COUNT_FLOPS):
            self.tuning.flops_per_step = counting.runs[0].flops_per_step

    def _try_batch_sizes(self) -> None:
        """Double the batch for as long as that gives clearly more samples a second."""
        first = self.tuning.baseline.runs[0]
        if not (first.batch_size and first.samples_per_step):
            return
        speedup = self._gain_over_baseline(self._best_so_far.runs).speedup
        for size in (2 * first.batch_size, 4 * first.batch_size, 8 * first.batch_size):
            if not self._runner.has_time_for(2):
                self._left_out.append(f"batch_size={size}")
                return
            self._show(f"batch_size={size}")
            trial = self._new_trial({"batch_size": size})
            trial.reason = _INTERRUPTED
            self.tuning.batch_sizes.append(trial)
            if not self._runner.repeat(trial):
                return
            run = trial.runs[0]
            growth = (run.samples_per_step or 0) / first.samples_per_step
            trial.reason = statistics.why_loss_is_wrong(run.losses, first.losses, may_differ=True)
            if growth < _PROMISING:  # the setting has had no effect on the samples in a step
                trial.reason = "the batches did not get larger"
            if trial.reason:
                return
            # Compare the times for the same number of samples.
            trial.gain = self._gain_over_baseline([replace(run, step_seconds=run.step_seconds / growth)])
            if trial.gain.speedup < _PROMISING * speedup:
                return
            speedup = trial.gain.speedup
