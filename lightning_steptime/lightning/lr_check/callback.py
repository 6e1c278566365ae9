"""``LRScheduleCheck``, which a user adds to a Trainer to learn whether the LR schedule fits the run.

The checking itself is done by a ``CheckedFit``, one for each call of ``fit``. The callback has four other jobs.

It passes Lightning's hooks on. Calls go through ``_guard.run(part, function, *args)``, so that a bug of ours cannot end
the training. If the function raises, the guard warns, returns None, and skips that part from then on. ``PART`` names
the check and ``mailbox.PART`` the exchange between ranks, so either can fail while the other goes on.

It announces the findings on rank 0, and prints the LR curves at the end.

With ``on_error="raise"`` it stops the fit at a serious finding, which is a warning or an error. A rank that raised
alone would leave the others hanging in their next collective. So with several ranks, it only posts a request to stop
(``Ranks.ask_to_stop``), and all ranks raise together at the next of these points:

- at the start and the end of training, where they wait for each other (``Ranks.agree``);
- before the first update, in the same way, if the first LR is in doubt;
- every ``EVERY_N_STEPS`` steps, without waiting (``Ranks.pass_check``). The ranks also compare their LRs there.

It keeps the findings for the user. Under ``ddp_spawn`` a pickled copy of the callback does the work in another process.
The copy then passes its findings to the base class's ``_send``, and ``_receive`` in the original picks them up.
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

    is_lr_check = True  # tells a `StepTimeCallback` that it can use `findings` and `share_expected_lrs`
    _is_preflight = False  # True in the subclass for `check-lr`, which stops the script before it really trains
    # These belong to a running fit. The hook is among them because `_start` may set it as an attribute.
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
        self._fit: CheckedFit | None = None  # None outside a fit, or if this callback does not check the fit
        self._ranks: Ranks | None = None  # None if there is no other rank to talk to
        self._findings: list[Finding] = []  # those of the last fit; a running fit has them in its `log`
        self._started = False
        self._stop: str | None = None  # this rank's own reason to stop, used if the exchange between ranks fails

    @property
    def findings(self) -> list[Finding]:
        """What the running or the last fit has shown, each problem once."""
        findings = self._current_findings()
        # If only a copy of this callback has run, the user must not take an empty list for a clean result.
        self._handoff.warn_if_unused(self)
        return findings

    def _current_findings(self) -> list[Finding]:
        if self._fit:
            return self._fit.log.findings
        self._receive()  # the findings of copies of this callback, as under `ddp_spawn`
        return list(self._findings)

    def _keep_result(self, stage: str, result: Any) -> None:
        """Keep the findings that a copy of this callback has sent. ``_receive`` calls this."""
        self._findings = [Finding.from_dict(finding) for finding in result]

    def share_expected_lrs(self) -> Callable[[float], dict[str, float]]:
        """Leave the logging of expected LRs to the caller, and return a function that gives them for a step.

        The caller is a ``StepTimeCallback``, which logs them with its own metrics. The function returns, for example,
        {"lr_expected/Adam": 0.001} for the step of the latest update, and {} for any other step.
        """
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
        self._end()  # closes an earlier fit, if one is still open
        # A check that the environment variable LIGHTNING_STEPTIME=1 has added gives way to the user's own.
        if self.is_automatic and self._first_of(LRScheduleCheck, trainer) is not self:
            return
        self._begin_run(trainer)  # makes a fresh guard, so a part that failed in an earlier fit runs again
        self._findings = []
        self._started = False
        self._stop = None
        options = (self._expect, self._ignore, self._guard, self._is_preflight)
        self._fit = self._guard.run(PART, CheckedFit, trainer, *options)
        if self._fit:
            # Lightning does not always call `on_exception`, as in a spawned process, so failures are watched directly.
            self._guard.run(
                PART, watch_failure, trainer, self._fit.patches, partial(self.on_exception, trainer, pl_module)
            )
        # The ranks talk through a mailbox in torch.distributed's key-value store. A Trainer may have several checks,
        # so each has a topic by its position, which is the same on every rank: "lr0", "lr1", and so on.
        earlier = takewhile(lambda callback: callback is not self, trainer.callbacks)
        topic = f"lr{sum(isinstance(callback, LRScheduleCheck) for callback in earlier)}"
        box = loops.open_mailbox(trainer, topic, self._guard)
        self._ranks = Ranks(box) if box else None

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._fit:
            self._guard.run(PART, self._fit.note_configuration)
        if self._ranks:
            self._guard.run(mailbox.PART, self._ranks.join)  # from now on, the other ranks' waits include this rank

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Where a resumed run stands is settled only as its first batch begins, so `on_train_batch_start` starts it.
        if self._fit and not self._started and not run_length.is_resumed(trainer):
            self._start(self._fit)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        # A callback that is in `trainer.callbacks` more than once (`_listings`) gets each hook that many times.
        # `_is_repeated` is true for all but the first of those calls. Testing `_listings` first saves a call per batch.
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
        """Predict the schedule, and announce what is wrong with it before anything is trained."""
        self._started = True
        self._guard.run(PART, fit.start)
        self._announce_and_agree(fit, "start")
        # `fit.checks` has a check for each optimizer. A pending mismatch means that the first LR differs from `expect`.
        # The training step may still set that LR, so the verdict has to wait until just before the first update.
        if any(check.pending_mismatch for check in fit.checks):
            # Patch the hook in only when it is needed, since under manual optimization it may run in `torch.compile`.
            fit.patches.wrap(self, "on_before_optimizer_step", followed_by(self._before_first_update, fit))

    def _before_first_update(self, fit: CheckedFit) -> None:
        """Settle each pending mismatch. This runs before every update, but the first call leaves none pending."""
        for check in fit.checks:
            if check.pending_mismatch:
                self._guard.run(PART, check.before_first_update)
                self._announce_and_agree(fit, "first update")

    def _compare_ranks(self, fit: CheckedFit, ranks: Ranks, final: bool = False) -> None:
        """Post this rank's latest LRs. Rank 0 announces a finding if another rank's LRs differ at the same step."""

        def compare() -> None:
            step = loops.logging_step(fit.trainer) - (1 if final else 0)  # at the end it has moved past the last step
            if finding := ranks.compare(step, fit.live_lrs(), final):
                fit.add(finding)

        self._guard.run(mailbox.PART, compare)
        self._announce(fit)

    def _announce_and_agree(self, fit: CheckedFit, moment: str) -> None:
        """Announce new findings and, with ``on_error="raise"``, agree with the other ranks on whether to stop.

        ``moment`` names the point of the fit at which the ranks wait for each other.
        """
        self._announce(fit)
        if self._ranks and self._on_error == "raise":
            agreed = self._guard.run(mailbox.PART, self._ranks.agree, moment)
            # `agreed` is any rank's reason to stop, or None. If the exchange has failed, each rank decides by itself.
            self._raise(self._stop if mailbox.PART in self._guard.failed else agreed)

    def _announce(self, fit: CheckedFit) -> None:
        """Print new findings on rank 0. With ``on_error="raise"`` a serious one raises, or asks all ranks to stop."""
        findings = fit.log.unannounced
        fit.log.unannounced = []
        if findings:  # send them now, since no hook of ours runs at the end of a spawned process that crashes
            self._send_findings(fit)
        for finding in findings:
            if not fit.trainer.is_global_zero:
                break
            if not finding.serious:
                say(str(finding))
            elif self._on_error == "warn":  # with "raise", the exception will carry the text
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
        """Undo the fit's patches, keep its findings, print its curves, and let go of it.

        Which hooks Lightning calls depends on how the fit ends, so several call this. Later calls do nothing.
        """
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
        # `timer_logs` is true once a `StepTimeCallback` has called `share_expected_lrs`.
        if fit.trainer.is_global_zero and not fit.timer_logs and not self._is_preflight:
            lines = self._guard.run(PART, lambda: lr_lines(described(fit.used.reader.curves()))) or []
            write_out(sys.stdout, "".join(f"lightning-steptime: {printable(line)}\n" for line in lines))

    def _plain_state(self) -> dict[str, Any]:
        """Return the attributes that are pickled in another form than they have. ``__getstate__`` calls this."""
        expect = self._expect
        # During a fit, the whole Trainer may be pickled for a loader worker. A lambda as `expect` would make that fail,
        # so an `expect` that cannot be pickled is left out.
        if self._fit:
            expect = None
            with ignoring_errors():
                pickle.dumps(self._expect)
                expect = self._expect
        return {"_expect": expect, "_findings": [vars(finding) for finding in self._current_findings()]}

    def _restore(self, state: dict[str, Any]) -> bool:
        """Load the findings from an unpickled state, and tell ``__setstate__`` whether there are any."""
        self._findings = [Finding.from_dict(finding) for finding in state["_findings"]]
        return bool(self._findings)


keep_pickled_name(LRScheduleCheck)  # checkpoints name it by its former module, which users' allow-lists rely on


def _is_time_to_compare(trainer: Trainer) -> bool:
    return run_length.closes_step(trainer) and (loops.logging_step(trainer) + 1) % EVERY_N_STEPS == 0
