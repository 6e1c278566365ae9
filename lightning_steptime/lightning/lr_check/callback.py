"""``LRScheduleCheck``, which a user adds to a Trainer to learn whether the LR schedule fits the run.

A ``CheckedFit`` does the checking. The callback passes Lightning's hooks to it, announces its findings (``serious`` if
more than a note), and with ``on_error="raise"`` stops all ranks at the same step, through ``Ranks``.

From the base class come ``_guard.run(part, f, *args)``, which turns an error of ours into a warning and then skips that
part; ``_send`` and ``_receive``, which bring findings from a copy of the callback, as under ``ddp_spawn``, to the
original's ``_keep_result``; and pickling, through ``_not_pickled``, ``_plain_state`` and ``_restore``.
"""

import pickle
import sys
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from itertools import takewhile
from typing import Any

from lightning_steptime.base import mailbox
from lightning_steptime.base.guard import ignoring_errors, in_one_line, say, warn, write_out
from lightning_steptime.base.patches import followed_by
from lightning_steptime.errors import LRScheduleError
from lightning_steptime.findings import Finding, check_codes
from lightning_steptime.formatting import lr_lines, printable
from lightning_steptime.lightning import loops, run_length
from lightning_steptime.lightning.base_callback import Callback
from lightning_steptime.lightning.failure import watch_failure
from lightning_steptime.lightning.lr_check.fit import PART, CheckedFit
from lightning_steptime.lightning.lr_check.rank_exchange import EVERY_N_STEPS, Ranks
from lightning_steptime.lightning.namespaces import LightningModule, Trainer
from lightning_steptime.record.lr_curve import described
from lightning_steptime.record.migration import keep_pickled_name


class LRScheduleCheck(Callback):
    """Recomputes the LR schedule for the run as it really is, and says where it is wrong.

    What can be predicted is said before the first update, and the rest as it happens::

        check = LRScheduleCheck(on_error="raise")
        Trainer(callbacks=[check]).fit(model, loader)
        check.findings

    Args:
        expect: The intended schedule of the first optimizer's first group, from update index (from 0) to LR.
        on_error: ``"warn"``, or ``"raise"`` to stop every rank with ``LRScheduleError`` at a warning or an error.
        ignore: Codes of findings to leave out.
    """

    is_lr_check = True
    _is_preflight = False  # True in the subclass for `check-lr`, which stops the script before it really trains
    _not_pickled = ("_fit", "_ranks", "_started", "_stop", "on_before_optimizer_step")

    def __init__(
        self, *, expect: Callable[[int], float] | None = None, on_error: str = "warn", ignore: Sequence[str] = ()
    ) -> None:
        if expect is not None and not callable(expect):
            raise ValueError(f"LRScheduleCheck(expect={expect!r}) is not valid. Allowed: a function, or None.")
        if on_error not in ("warn", "raise"):
            raise ValueError(f"LRScheduleCheck(on_error={on_error!r}) is not valid. Allowed: 'warn' or 'raise'.")
        self._expect = expect
        self._on_error = on_error
        self._ignore = check_codes(ignore)
        self._reset()

    def _reset(self) -> None:
        super()._reset()
        self._fit: CheckedFit | None = None
        self._ranks: Ranks | None = None
        self._findings: list[Finding] = []
        self._started = False
        self._stop: str | None = None  # this rank's own reason to stop, for when the ranks cannot agree

    @property
    def findings(self) -> list[Finding]:
        """What the running or the last fit has shown, each problem once."""
        findings = self._current_findings()
        self._handoff.warn_if_unused(self)
        return findings

    def _current_findings(self) -> list[Finding]:
        if self._fit:
            return self._fit.log.findings
        self._receive()  # the findings of copies of this callback, as under `ddp_spawn`
        return list(self._findings)

    def _keep_result(self, stage: str, result: Any) -> None:
        self._findings = [Finding.from_dict(finding) for finding in result]

    def share_expected_lrs(self) -> Callable[[float], dict[str, float]]:
        """Leave the logging of expected LRs to the caller, and return a function that gives them for a step."""
        if self._fit is None:
            return lambda step: {}
        self._fit.timer_logs = True
        weak_fit = weakref.ref(self._fit)  # the caller may outlive the Trainer

        def expected_at(step: float) -> dict[str, float]:
            fit = weak_fit()
            if fit is None or fit.updated_at != step:
                return {}
            return self._guard.run(PART, fit.expected_lrs) or {}

        return expected_at

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage != "fit" or self._is_repeated_setup(trainer):
            return
        self._end()
        # A check that LIGHTNING_STEPTIME=1 has added gives way to the user's own.
        if self.is_automatic and self._first_of(LRScheduleCheck, trainer) is not self:
            return
        self._begin_run(trainer)
        self._findings = []
        self._started = False
        self._stop = None
        options = (self._expect, self._ignore, self._guard, self._is_preflight)
        self._fit = self._guard.run(PART, CheckedFit, trainer, *options)
        if self._fit:
            self._guard.run(
                PART, watch_failure, trainer, self._fit.patches, partial(self.on_exception, trainer, pl_module)
            )
        earlier = takewhile(lambda callback: callback is not self, trainer.callbacks)
        topic = f"lr{sum(isinstance(callback, LRScheduleCheck) for callback in earlier)}"  # a mailbox for each check
        box = loops.open_mailbox(trainer, topic, self._guard)
        self._ranks = Ranks(box) if box else None

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._fit:
            self._guard.run(PART, self._fit.note_configuration)
        if self._ranks:
            self._guard.run(mailbox.PART, self._ranks.join)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Where a resumed run stands is settled only as its first batch begins.
        if self._fit and not self._started and not run_length.is_resumed(trainer):
            self._start(self._fit)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        # A callback that is in `trainer.callbacks` more than once (`_listings`) gets each hook that many times.
        if (fit := self._fit) and not (self._listings > 1 and self._is_repeated("batch start")):
            if not self._started:
                self._start(fit)
            self._guard.run(PART, fit.before_batch)
            if fit.log.unannounced:
                self._announce(fit)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if (fit := self._fit) and not (self._listings > 1 and self._is_repeated("batch end")):
            self._guard.run(PART, fit.after_batch)
            if fit.log.unannounced:
                self._announce(fit)
            if self._ranks and self._guard.run(mailbox.PART, _is_time_to_compare, trainer):
                self._compare_ranks(fit, self._ranks)
                if self._on_error == "raise":
                    reason_to_stop = self._guard.run(mailbox.PART, self._ranks.pass_check)  # the same on every rank
                    self._raise(reason_to_stop)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if (fit := self._fit) and not self._is_repeated("end"):
            self._guard.run(PART, fit.finish)
            if self._ranks:
                self._compare_ranks(fit, self._ranks, final=True)
            self._announce_and_agree(fit, "end")

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            self._end()
        self._forget_module()

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._end()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._end()
        self._forget_module()

    def _start(self, fit: CheckedFit) -> None:
        self._started = True
        self._guard.run(PART, fit.start)
        self._announce_and_agree(fit, "start")
        # The first LR differs from `expect`, but the training step may still set it before the first update.
        if any(check.pending_mismatch for check in fit.checks):
            # Patch the hook in only when it is needed, since under manual optimization it may run in `torch.compile`.
            fit.patches.wrap(self, "on_before_optimizer_step", followed_by(self._before_first_update, fit))

    def _before_first_update(self, fit: CheckedFit) -> None:
        for check in fit.checks:
            if check.pending_mismatch:
                self._guard.run(PART, check.before_first_update)
                self._announce_and_agree(fit, "first update")

    def _compare_ranks(self, fit: CheckedFit, ranks: Ranks, final: bool = False) -> None:
        def compare() -> None:
            step = loops.logging_step(fit.trainer) - (1 if final else 0)  # at the end it has moved past the last step
            if finding := ranks.compare(step, fit.live_lrs(), final):
                fit.add(finding)

        self._guard.run(mailbox.PART, compare)
        self._announce(fit)

    def _announce_and_agree(self, fit: CheckedFit, moment: str) -> None:
        """Announce new findings and, with ``on_error="raise"``, agree with the other ranks on whether to stop."""
        self._announce(fit)
        if self._ranks and self._on_error == "raise":
            agreed = self._guard.run(mailbox.PART, self._ranks.agree, moment)
            self._raise(self._stop if mailbox.PART in self._guard.failed else agreed)

    def _announce(self, fit: CheckedFit) -> None:
        """Print new findings on rank 0. With ``on_error="raise"`` a serious one raises, or asks all ranks to stop."""
        findings = fit.log.unannounced
        fit.log.unannounced = []
        if findings:  # now, since no hook of ours runs in a spawned process that crashes
            self._send_findings(fit)
        for finding in findings:
            if not fit.trainer.is_global_zero:
                break
            if not finding.serious:
                say(str(finding))
            elif self._on_error == "warn":
                warn(in_one_line(finding))
        serious = "\n".join(in_one_line(finding) for finding in findings if finding.serious)
        if serious and self._on_error == "raise":
            self._stop = serious
            if self._ranks is None:
                self._raise(serious)
            else:
                self._guard.run(mailbox.PART, self._ranks.ask_to_stop, serious)

    def _raise(self, message: str | None) -> None:
        """Stop the fit if there is a message."""
        if message:
            raise LRScheduleError(message)

    def _send_findings(self, fit: CheckedFit) -> None:
        self._send(fit.trainer, "fit", [vars(finding) for finding in fit.log.findings])

    def _end(self) -> None:
        if fit := self._fit:
            self._guard.run("the end of the LR check", fit.patches.close)
            self._send_findings(fit)
            self._findings = self.findings
            self._show_curves(fit)
            self._guard.run("the end of the LR check", fit.close)
            self._fit = None
            self._ranks = None

    def _show_curves(self, fit: CheckedFit) -> None:
        """Print the LR curves that were used, unless a ``StepTimeCallback`` has them in its summary."""
        if fit.trainer.is_global_zero and not fit.timer_logs and not self._is_preflight:
            lines = self._guard.run(PART, lambda: lr_lines(described(fit.used.reader.curves()))) or []
            write_out(sys.stdout, "".join(f"lightning-steptime: {printable(line)}\n" for line in lines))

    def _plain_state(self) -> dict[str, Any]:
        expect = self._expect
        if self._fit:  # the whole Trainer may be on its way to a loader worker, which a lambda must not prevent
            expect = None
            with ignoring_errors():
                pickle.dumps(self._expect)
                expect = self._expect
        return {"_expect": expect, "_findings": [vars(finding) for finding in self._current_findings()]}

    def _restore(self, state: dict[str, Any]) -> bool:
        self._findings = [Finding.from_dict(finding) for finding in state["_findings"]]
        return bool(self._findings)


keep_pickled_name(LRScheduleCheck)  # checkpoints name it by its former module, which users' allow-lists rely on


def _is_time_to_compare(trainer: Trainer) -> bool:
    return run_length.closes_step(trainer) and (loops.logging_step(trainer) + 1) % EVERY_N_STEPS == 0
