"""Chooses the steps and validations whose lines are traced."""

from functools import partial

from lightning_steptime.measure.frames import UserCode
from lightning_steptime.measure.line_tracer import LineTracer, Traced, cost_of_an_event
from lightning_steptime.measure.probe import Probe
from lightning_steptime.measure.tracer import is_thread_free
from lightning_steptime.record.buckets import Row
from lightning_steptime.trainer.namespaces import is_a

_FIRST_STEP, _SECOND_STEP, _GROWTH, _RETRY = 3, 5, 1.5, 1.05
_BUDGET_SHARE, _EARLY_SHARE, _EARLY_BUDGET_NS = 0.001, 0.008, 60_000_000


class Lines(Probe):
    """Traces single steps and validations, ever more rarely, and less often if that is costly."""

    name = "the tracing of lines"

    def on_setup(self) -> None:
        trainer = self.run.trainer
        self._is_on = self.run.traces_lines and not is_a(trainer.profiler, "AdvancedProfiler", "PyTorchProfiler")
        self._user_code = UserCode([self.run.module, trainer.datamodule])
        self._tracer: LineTracer | None = None
        self._steps, self._next_step, self._validations, self._next_validation = 0, _FIRST_STEP, 0, 1
        self._began, self._spent_us, self._cost_ns = self.timeline.clock.now(), 0, -1.0
        self._is_on_a_step = self._is_needed = False
        self.patches.callback(self._stop)
        self.run.guard.on_failure[self.name] = self._stop

    def needs_steps(self) -> bool:
        return self._is_on

    def on_step(self, row: Row) -> None:
        self._steps += 1
        if self._tracer:
            if self._is_on_a_step:
                row["lines_traced"] = 1
            self._stop()
        elif self._steps >= self._next_step:
            self._is_on_a_step = self._start(self._is_needed or self._is_early())
            self._is_needed = False
            self._next_step = round(self._steps * (_GROWTH if self._is_on_a_step else _RETRY)) + 1

    def on_epoch(self) -> None:
        if self._is_on and self._steps and self.run.stage == "fit" and self.run.trainer.validating:
            self._validations += 1
            if (
                self._validations >= self._next_validation
                and not self._tracer
                and self._start(self._next_validation == 1)
            ):
                self._next_validation, self._is_on_a_step = 2 * self._validations, False
        elif not self._is_on_a_step:
            self._stop()

    def on_finding(self) -> None:
        self._next_step, self._next_validation, self._is_needed = self._steps, 1, True

    def on_end(self) -> None:
        self._stop()

    def _is_early(self) -> bool:
        """Two early traces are better than one, unless the first was costly."""
        return self._next_step <= _SECOND_STEP and self._spent_us * 1000 <= _EARLY_BUDGET_NS // 2

    def _start(self, is_needed: bool) -> bool:
        """The first step and validation, and a step for each new finding, are traced whatever that costs."""
        now = self.timeline.clock.now
        elapsed = now() - self._began
        budget = min(_EARLY_BUDGET_NS, _EARLY_SHARE * elapsed) + _BUDGET_SHARE * elapsed
        if (self._spent_us * 1000 > budget and not is_needed) or not is_thread_free():
            return False
        if self._cost_ns < 0:
            self._cost_ns = cost_of_an_event(now)
        self._tracer = LineTracer(now, self._user_code, self._cost_ns, partial(self.run.guard.fail, self.name))
        self.timeline.take_lines_from(partial(self.guarded, self._take, self._tracer))
        return True

    def _take(self, tracer: LineTracer) -> Traced:
        traced = tracer.take()
        self._spent_us += traced.overhead
        if self.run.device.is_cuda:  # there a call into torch takes as long as the kernels queued before it
            return traced._replace(
                microseconds={line: us for line, us in traced.microseconds.items() if not line.is_tensor_work}
            )
        return traced

    def _stop(self) -> None:
        if tracer := self._tracer:
            self._tracer = None
            tracer.stop()
            self.timeline.take_lines_from(None)
