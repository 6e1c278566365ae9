"""Checks a ``ReduceLROnPlateau`` by its settings and the values it is given, since its LRs cannot be predicted.

The plan is the run's batches and epochs, and the cadence is how often the scheduler is stepped. A position is a count
of its steps. On one unchanging value it first lowers the LR at step ``patience + 2``, since step 1 sets the best value.
``is_preflight`` is true under ``check-lr``, which stops the script before it really trains.
"""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau

from lightning_steptime.base.patches import Function, Patches, never_compiled
from lightning_steptime.findings import Finding, Severity
from lightning_steptime.formatting import counted
from lightning_steptime.lightning import internals, run_length
from lightning_steptime.lightning.namespaces import Trainer, is_users
from lightning_steptime.schedule.plan.counts import Cadence, Plan
from lightning_steptime.schedule.predict.notices import not_checked
from lightning_steptime.schedule.replay.schedulers import plateau_in, state_of, uses_torch_step

_LOWER_IS_BETTER = re.compile(
    r"loss|error|perplexity|distance|\b(err|r?mse|mae|mape|wer|cer|ppl|nll|fid|bpc|bpd|l1|l2)\b"
)
_HIGHER_IS_BETTER = re.compile(
    r"accuracy|jaccard|precision|recall|reward"
    r"|\b(acc|f1|auc|auroc|m? ?iou|dice|m?ap|psnr|ssim|bleu|rouge|r2|ndcg|mrr|mcc|top ?\d)\d*\b"
)
_NEGATED = re.compile(r"\b(neg|negative|minus|inv|inverse)\b|^-")
_MIN_VALUES_WITH_NAME_HINT = 3  # values needed to report a wrong mode, if the metric's name suggests the other mode
_MIN_VALUES_WITHOUT_HINT = 4  # the same, if its name suggests nothing
_MIN_EQUAL_VALUES = 4  # in a row, for repeats to count as periodic
_MIN_STEPS_FOR_A_PATIENCE = 6  # a shorter run is a trial, which no patience would suit
_PATIENCE_MEANT_AS_OFF = 1000  # pytorch-forecasting's default, for one
_MOSTLY_WORSE = 0.6  # of a metric's changes; noise alone would make half of them worse


def watch_plateau_steps(patches: Patches, on_step: Callable[[Any, Any], None]) -> None:
    """See the values that the user's own code gives to a plateau scheduler, which keeps none but the best.

    The wrap is on the class, since one on a scheduler itself would be saved in its ``state_dict``.
    """

    def watching(step: Function) -> Function:
        def watched(scheduler: Any, *args: Any, **kwargs: Any) -> Any:
            result = step(scheduler, *args, **kwargs)
            on_step(scheduler, args[0] if args else kwargs.get("metrics"))
            return result

        return never_compiled(watched)

    patches.wrap(ReduceLROnPlateau, "step", watching)


def usual_mode(metric: str | None) -> str | None:
    """Return the mode that the metric's name suggests, if any."""
    # "val/top1Acc" gives "val top1 acc".
    words = re.sub(r"[_/@]|(?<=[a-z0-9])(?=[A-Z][a-z0-9A-Z])", " ", metric or "").lower()
    if _NEGATED.search(words):
        return None
    if _LOWER_IS_BETTER.search(words):
        return "min"
    return "max" if _HIGHER_IS_BETTER.search(words) else None


class PlateauCheck:
    """Checks one plateau scheduler for the wrong mode, a stale metric, and a patience that is never reached.

    ``predict`` judges the settings in advance. In the run, each metric value reaches ``after_step``: from
    ``notice_step`` if Lightning steps the scheduler, or else through ``watch_plateau_steps``. ``finish`` comes last.
    """

    def __init__(self, trainer: Trainer, config: Any, report: Callable[[Finding], object], is_preflight: bool) -> None:
        self._trainer = trainer
        self._config = config
        self._report = report
        self._is_preflight = is_preflight
        self.scheduler = plateau_in(config.scheduler)
        self._state = state_of(self.scheduler)
        self._position = self._state["last_epoch"]
        self._first_position = self._position
        self._is_automatic = trainer.lightning_module.automatic_optimization
        self.is_stepped_by_user = not (
            self._is_automatic
            and config.reduce_on_plateau
            and config.scheduler is self.scheduler
            and uses_torch_step(self.scheduler)
            and not is_users(trainer.lightning_module.lr_scheduler_step)
        )
        """If False, Lightning steps it, and gives it the monitored metric."""
        self._lightnings_calls = run_length.scheduler_calls(trainer)
        self._metric: str | None = config.monitor
        self._given: Any = None  # the object that the scheduler was last given
        self._first_value = 0.0
        self._last_value = 0.0
        self._steps = 0
        self._values = 0  # the steps, not counting repeats of a value
        self._worsenings = 0
        self._repeats = 0  # the steps in a row on the current value
        self._last_repeats = 0  # the same for the value before
        self._is_same_object = False  # whether all those repeats were one object
        self._has_reported_mode = False
        self._has_reported_period = False  # whether the steps for each new value have been reported
        self.was_judged = False
        """Whether its patience was compared with the run's length."""

    def predict(self, plan: Plan, cadence: Cadence) -> None:
        """Report the problems that the settings show in advance: a wrong mode, or a patience that is too long."""
        trainer = self._trainer
        patience = self._state["patience"]
        mode = self._state["mode"]
        if self._is_automatic:
            cadence = Cadence(self._config.interval, self._config.frequency)
        if self._is_automatic and not is_users(trainer.lightning_module.lr_scheduler_step):
            self._check_mode_by_name(mode)
        validates_every = run_length.batches_between_validations(trainer)  # None unless that is within an epoch
        if plan.is_known(cadence):
            self.was_judged = True
            self._check_patience(plan.from_the_start(), cadence, validates_every)
        # EarlyStopping's patience counts validations, so the scheduler's must be convertible to those.
        is_comparable = cadence.interval == "epoch" and trainer.check_val_every_n_epoch == 1 and not trainer.min_epochs
        if is_comparable and patience < _PATIENCE_MEANT_AS_OFF:
            validations_an_epoch = (plan.batches_per_epoch or 0) // validates_every if validates_every else 1
            self._check_early_stopping((patience + 1) * cadence.frequency * validations_an_epoch)

    def _check_patience(self, plan: Plan, cadence: Cadence, validates_every: int | None) -> None:
        """Report a patience that the run is too short to use up.

        The first step only sets the best value, and the last changes nothing that the run would use.
        """
        patience = self._state["patience"]
        steps = plan.scheduler_steps(cadence)
        possible_steps = steps  # with the best cadence that we can suggest
        if steps > patience + 1:
            return
        fixes = []
        if steps < _MIN_STEPS_FOR_A_PATIENCE and self._is_automatic:
            if validates_every:
                possible_steps = plan.scheduler_steps(Cadence("step", validates_every))
                fixes.append(f'Step it at each validation: set "interval": "step" and "frequency": {validates_every}.')
            elif cadence.frequency > 1 and self._trainer.check_val_every_n_epoch == 1:
                possible_steps = plan.scheduler_steps(Cadence("epoch"))
                fixes.append('Set "interval": "epoch" and "frequency": 1.')
        if possible_steps < _MIN_STEPS_FOR_A_PATIENCE:
            return
        if possible_steps <= patience + 1:
            fixes.append(f"Set patience to {possible_steps // 3 - 1} or so.")
        fact = f"its patience is {patience:,}, and the whole run steps it {counted(steps, 'time')}"
        severity: Severity = "note" if patience >= _PATIENCE_MEANT_AS_OFF else "warning"
        self._report_problem(
            "patience", f"The plateau scheduler can never lower the LR: {fact}.", " ".join(fixes), severity
        )

    def _check_early_stopping(self, checks: int) -> None:
        """Report an EarlyStopping that ends the run within the ``checks`` validations it takes to lower the LR."""
        for stopping in run_length.monitors_of(self._trainer, "EarlyStopping", self._metric):
            if stopping.mode == self._state["mode"] and stopping.patience <= checks:
                message = (
                    f"EarlyStopping ends the run after {counted(stopping.patience, 'validation')} without improvement, "
                    f"and the plateau scheduler lowers the LR only after {checks:,}."
                )
                self._report_problem("patience", message, f"Set EarlyStopping's patience to {2 * checks} or more.")

    def _check_mode_by_name(self, mode: str) -> None:
        """Report a mode that contradicts the metric's name.

        The name might be that of the metric's negative, so a warning needs a callback that has the usual mode.
        """
        callbacks = [
            callback
            for kind in ("ModelCheckpoint", "EarlyStopping")
            for callback in run_length.monitors_of(self._trainer, kind, self._metric)
        ]
        if (usual := usual_mode(self._metric)) not in (None, mode):
            message = f'The plateau scheduler has mode="{mode}" on {self._metric}, whose name suggests "{usual}".'
            if witness := next((callback for callback in callbacks if callback.mode == usual), None):
                self._report_problem(
                    "mode", f'{message} {type(witness).__name__} has "{usual}" too.', f'Set mode="{usual}".'
                )
            elif self._is_preflight:  # `check-lr` cannot wait for the metric's values, as a real run does
                self._report_problem("mode", message, f'Unless you log its negative, set mode="{usual}".', "note")

    def notice_step(self) -> None:
        """Judge the step that Lightning has made since the last call, if any. Call it before each batch."""
        position = self._state["last_epoch"]
        if position != self._position and not self.is_stepped_by_user:
            self._position = position
            calls = run_length.scheduler_calls(self._trainer)
            given = internals.CALLBACK_METRICS.of(self._trainer).get(self._metric)
            if calls != self._lightnings_calls and given is not None:  # Lightning stepped it, not the user
                self.after_step(given)
            self._lightnings_calls = calls

    def after_step(self, given: Any) -> None:
        """Track the metric value that the scheduler was just given: either a repeat, or a new value."""
        value = float(given.detach() if isinstance(given, torch.Tensor) else given)
        self._metric = self._metric or run_length.name_of_logged(self._trainer, given)
        is_repeat = self._steps > 0 and value == self._last_value
        self._steps += 1
        if is_repeat:
            self._repeats += 1
            if not _is_same_object(given, self._given):
                self._is_same_object = False
        else:
            self._check_staleness(has_changed=True)
            self._last_repeats = self._repeats
            self._repeats = 1
            self._is_same_object = True
            self._check_direction(value)
        self._given = given
        self._last_value = value
        if self._repeats == self._state["patience"] + 2:  # one value alone has just lowered the LR
            self._check_staleness(has_changed=False)

    def _check_staleness(self, has_changed: bool) -> None:
        """Report a scheduler that is stepped again and again on one value of its metric.

        A metric may also stand still, so equal values are not enough: they must be one object, or be periodic.
        ``has_changed`` says that a new value has just come, so that the count of repeats is final.
        """
        repeats = self._repeats
        patience = self._state["patience"]
        is_stepped_within_epochs = self._steps > 2 * (self._trainer.current_epoch + 1)
        repeats_as_before = repeats == self._last_repeats and repeats >= _MIN_EQUAL_VALUES
        is_periodic = has_changed and repeats_as_before and is_stepped_within_epochs
        if self._has_reported_period or repeats < patience + 2 or not (self._is_same_object or is_periodic):
            return
        self._has_reported_period = has_changed
        name = self._metric or "its metric"
        times = (
            f"{repeats:,} times for each new value" if has_changed else f"{repeats:,} times on one and the same value"
        )
        message = (
            f"The plateau scheduler is stepped {times} of {name}. Each repeat counts as no improvement, and its "
            f"patience is {patience:,}, so it lowers the LR whatever the metric does."
        )
        config = self._config
        every = self._trainer.check_val_every_n_epoch
        if not self._is_automatic:
            fix = "Step it once for each new value, such as in on_validation_epoch_end."
        elif config.interval == "epoch" and (has_changed or (every or 1) > 1):
            fix = f'Set "frequency": {repeats * config.frequency if has_changed else every}.'
        elif every is None:  # validation comes every so many batches, whatever the epoch
            fix = f'Set "frequency": {self._trainer.val_check_interval}, as often as you validate.'
        elif every * config.frequency > 1:
            fix = f'Set "interval": "epoch" and "frequency": {every}.'
        else:
            fix = 'Set "interval": "epoch".'
        self._report_problem("stale_metric", message, fix, steps_per_value=repeats)

    def _check_direction(self, value: float) -> None:
        """Report a metric that keeps moving the way that the scheduler's mode takes for worse.

        If the metric's name suggests the other mode, most changes must be for the worse. If it suggests none, all must.
        """
        mode = self._state["mode"]
        sign = 1 if mode == "min" else -1
        self._values += 1
        if self._values == 1:
            self._first_value = value
            return
        if sign * (value - self._last_value) > 0:
            self._worsenings += 1
        usual = usual_mode(self._metric)
        changes = self._values - 1
        if usual is None:  # it may as well be a loss that diverges, so more evidence is needed
            values_needed = max(_MIN_VALUES_WITHOUT_HINT, self._state["patience"] + 2)
            is_wrong = self._values >= values_needed and self._worsenings == changes
        else:
            keeps_worsening = self._worsenings > _MOSTLY_WORSE * changes and sign * (value - self._first_value) > 0
            is_wrong = usual != mode and self._values >= _MIN_VALUES_WITH_NAME_HINT and keeps_worsening
        if is_wrong and not self._has_reported_mode:
            other = "max" if mode == "min" else "min"
            moved = "risen" if mode == "min" else "fallen"
            message = (
                f"{self._metric or 'The metric'} has {moved} from {self._first_value:.4g} to {value:.4g}, and with "
                f'mode="{mode}" the plateau scheduler takes that for getting worse. '
                + ("It lowers the LR while the metric improves." if usual else "If it is improving, the mode is wrong.")
            )
            self._report_problem("mode", message, f'Set mode="{other}".')

    def finish(self) -> None:
        self.notice_step()
        if not self._steps and self._state["last_epoch"] != self._first_position:  # it moved, but we saw no step
            self._report(not_checked(type(self.scheduler).__name__, "it has a step method of its own"))
        else:
            self._check_staleness(has_changed=False)

    def _report_problem(
        self, cause: str, message: str, fix: str, severity: Severity = "warning", **evidence: Any
    ) -> None:
        if cause == "mode" and severity != "note":
            self._has_reported_mode = True
        self._report(
            Finding("lr-plateau", severity, message, fix, {"causes": [cause], "metric": self._metric, **evidence})
        )


def _is_same_object(given: Any, before: Any) -> bool:
    if isinstance(given, torch.Tensor) and isinstance(before, torch.Tensor):
        return given.data_ptr() == before.data_ptr()  # Lightning detaches what it has cached
    return given is before and type(given) is not int  # Python shares one object between equal small integers
