"""Chooses the steps and validations that are traced line by line, and starts and stops a ``Tracer`` for each.

A trace shows which of the user's lines take the time, but it slows Python down. So traces come at growing intervals:
after 3, 5, 9, 15, ... steps, and in validations 1, 2, 4, 8, ... A trace is put off if the ``Budget``, which limits the
time that tracing may add to the run, has too little left. The first traces, and those that the diagnosis requests to
explain a new finding, run regardless of the budget.

The lines' times go to the timeline. This file also keeps, as facts about the run, the other things that traces show:
lines that run in Python loops, embeddings with a needlessly dense gradient, and the reasons why lines were missed.
"""

from functools import partial
from typing import Any

from lightning_steptime.measure.clock.event_clock import EventClock
from lightning_steptime.measure.clock.samples import Sample
from lightning_steptime.measure.probe import Probe
from lightning_steptime.measure.tracing.autograd_graph import BackwardPass, looped_lines
from lightning_steptime.measure.tracing.budget import LEAST_LOAN_NS, Budget
from lightning_steptime.measure.tracing.call_tree import CallTree
from lightning_steptime.measure.tracing.frames import UserCode
from lightning_steptime.measure.tracing.module_paths import module_paths
from lightning_steptime.measure.tracing.tracer import Tracer, cost_of_an_event, is_thread_free
from lightning_steptime.record.buckets import Row
from lightning_steptime.record.schema import TracingFacts

_FIRST_STEP = 3  # the steps before it warm up
_NEXT_TRACE_FACTOR = 1.5  # after a trace at step n, the next is due at about 1.5 n
_RETRY_FACTOR = 1.05  # used instead if the trace could not start
_SCALE_ON_A_GPU = 4  # queued kernels hide most of the cost, and waits are found only in a step that is traced whole


class TracedSteps(Probe):
    """Traces single steps and validations, at growing intervals, and less often if that is costly.

    Once the count of steps reaches ``due_steps``, the run calls ``after_due_step`` and then ``before_next_step``.
    A step's trace starts in ``before_next_step``, and stops in ``after_due_step`` one step later. In between, the
    timeline calls ``_take_samples`` at each change of phase, and ``_on_loss`` before each backward pass.

    A validation has two traces. The first starts in ``on_epoch``, and covers what precedes the first batch.
    ``_trace_middle_of_validation`` stops that trace, and starts the second at the middle batch.

    A tracer stops by itself if it uses up its allowance or meets code that cannot be traced. So if ``is_stopped`` is
    true before ``_stop`` is called, the trace was "cut short". Otherwise the trace is "whole".
    """

    name = "the tracing of lines"

    def on_setup(self) -> None:
        clock = self.timeline.clock
        has_profiler = self.loop.has_profiler
        self._is_on = self.run.options.lines and not has_profiler
        self._device_clock = clock if isinstance(clock, EventClock) else None
        self._budget = Budget(clock.now(), _SCALE_ON_A_GPU if self._device_clock else 1)
        self._allowed_ns = 0.0  # what the budget allows the current trace to cost
        self._event_ns: float | None = None  # the cost of one tracer event, measured before the first trace
        self._tracer: Tracer | None = None
        self._next_step = _FIRST_STEP
        if self._is_on:
            self.due_steps = _FIRST_STEP
        self._validations = 0
        self._next_validation = 1
        self._batches_to_middle = -1  # counts down in a traced validation, and is negative otherwise
        self._is_tracing_a_step = False
        self._is_needed = False  # whether the next trace should run even if the budget is used up
        self._module_paths: dict[int, str] | None = None
        self._facts: TracingFacts = {"lines_by_device": True} if self._device_clock else {}
        # The reasons why lines were missed. Each becomes a note in the report.
        self._unseen: set[str] = {"profiler"} if has_profiler else set()
        self._has_traced = False
        self._has_whole_step = False
        self.patches.callback(self._stop)
        self.run.guard.on_failure[self.name] = self._stop

    def on_start(self) -> None:
        self._user_code = UserCode(self.loop.user_objects())
        self._call_tree = CallTree()

    def after_due_step(self, steps: int, row: Row) -> None:
        """Stop any trace. If it was of this step, flag the step's row of measurements, and update the facts."""
        if self._tracer and self._is_tracing_a_step:
            row["lines_traced"] = 1
            if self._device_clock and not self._tracer.is_stopped:
                row["traced"] = 1  # traced whole on a GPU, so its waits for the device can be worked out
            self._has_whole_step |= not self._tracer.is_stopped
            self._tracer.leave_thread()  # ends the tracing but, unlike `stop`, leaves `is_stopped` as it is
            # A trace that was cut short has missed runs of a loop, so its counts must not replace earlier ones.
            keeps_earlier = self._tracer.is_stopped and "looped_lines" in self._facts
            if not keeps_earlier and (looped := looped_lines(self._tracer, self._user_code, row["batches"])):
                self._facts["looped_lines"] = looped
            if self._tracer.has_met_compiled_autograd:
                self._unseen.add("backward")
            if self._tracer.is_stopped and not self._has_whole_step:
                self._unseen.add("cut_short")
            else:
                self._unseen.discard("cut_short")
        self._stop()

    def before_next_step(self, steps: int) -> None:
        if steps >= self._next_step:
            # Only the first call lends anything: it lets one trace exceed the budget, to see a large model whole.
            self._budget.lend_for_a_step(self.timeline.clock.now(), steps)
            self._is_tracing_a_step = self._start(self._is_needed)
            self._is_needed = False
            self._next_step = round(steps * (_NEXT_TRACE_FACTOR if self._is_tracing_a_step else _RETRY_FACTOR)) + 1
        self.due_steps = steps + 1 if self._tracer else self._next_step

    def on_epoch(self) -> None:
        """Before a validation, start its trace if one is due. After an epoch, stop a validation's trace."""
        if self._is_on and self.loop.is_validating() and self.run.counter.steps_done() > 1:
            self._validations += 1
            self._batches_to_middle = -1
            is_due = self._validations >= self._next_validation and not self._tracer
            if is_due and self._start(is_needed=self._next_validation == 1, least_ns=LEAST_LOAN_NS):
                self._next_validation = 2 * self._validations
                self._is_tracing_a_step = False
                self.due_steps = 0  # so that `after_due_step` ends the trace after the next step at the latest
                self._batches_to_middle = (self.loop.validation_batches() or 0) // 2
        elif not self._is_tracing_a_step:
            self._stop()

    def before_validation_batch(self) -> None:
        """Start or stop the trace of a fit's validation. An adapter calls this before each of its batches."""
        if self._is_on:
            self.guarded(self._trace_middle_of_validation)

    def _trace_middle_of_validation(self) -> None:
        """Stop the trace at the first batch. Trace anew from the middle batch, until half the allowance is spent.

        The first batches would mislead: they have one-time costs, and lack any cost that grows with each batch.
        """
        if self._is_tracing_a_step:
            return
        if self._batches_to_middle == 0:
            if not self._tracer:
                self._start(is_needed=True, least_ns=LEAST_LOAN_NS)
        elif tracer := self._tracer:
            is_budget_used = tracer.is_stopped or tracer.spent_ns > self._allowed_ns / 2
            if is_budget_used or self._batches_to_middle > 0:
                self._stop()
        self._batches_to_middle -= 1

    def on_trace_request(self) -> None:
        """Trace the next step and the next validation, so that a new finding can name the lines that cause it."""
        if self._is_on:
            self._next_step = 0
            self.due_steps = 0
        self._next_validation = 1
        self._is_needed = True

    def on_end(self) -> None:
        self._stop()

    def on_stop(self) -> None:
        self._stop()

    def facts(self) -> TracingFacts:
        return self._facts | {"unseen": sorted(self._unseen)} if self.run.options.lines else {}

    def _start(self, is_needed: bool, least_ns: float = 0) -> bool:
        """Start a trace if the budget allows one and no other tracer is active, and tell whether it has started.

        A trace that ``is_needed`` gets a small allowance even if the budget is used up. Once allowed, the trace may
        cost ``least_ns`` even if the budget gives less.
        """
        now = self.timeline.clock.now
        if not is_thread_free():
            if not self._has_traced:
                self._unseen.add("other_tracer")
            return False
        began = now()
        self._allowed_ns = self._budget.allow(began, is_needed)
        if not self._allowed_ns:
            return False
        self._has_traced = True
        self._unseen.discard("other_tracer")
        if self._event_ns is None:
            self._event_ns = cost_of_an_event(now)
        if self._module_paths is None:
            self._module_paths = module_paths(self.loop.model())
        on_fault = partial(self.run.guard.fail, self.name)
        most_ns = max(least_ns, self._allowed_ns)
        most_ns -= min(now() - began, most_ns / 2)  # the first trace pays for the preparations above
        self._tracer = Tracer(
            now,
            self._user_code,
            self._event_ns,
            most_ns,
            on_fault,
            self._device_clock,
            self._module_paths,
            self._call_tree,
        )
        self.timeline.take_samples_from(partial(self.guarded, self._take_samples, self._tracer, self.loop.updates()))
        if self.loop.stage == "fit":
            self.timeline.loss_listeners.append(self._on_loss)
        self._tracer.adopt_running_calls()
        self._tracer.start()
        return True

    def _take_samples(self, tracer: Tracer, updates_before: int) -> list[Sample]:
        """Return the stretches of time that the tracer has charged to lines since the last call."""
        # A trace that is still on after the update has seen the whole model, even if a progress bar then cuts it short.
        if not (tracer.is_stopped or self.loop.is_manual) and self.loop.updates() > updates_before:
            self._has_whole_step = True
        return tracer.take()

    def _on_loss(self, loss: Any) -> None:
        """Hook the backward pass of this loss with the tracer paused, and count that time as the tracing's own."""
        if (tracer := self._tracer) and not tracer.is_stopped:
            tracer.leave_thread()
            began = self.timeline.clock.now()
            self.guarded(self._follow_backward, loss, tracer)
            tracer.discount(began, int(self._allowed_ns))
            tracer.start()

    def _follow_backward(self, loss: Any, tracer: Tracer) -> None:
        """Hook the loss's autograd nodes, so that each node's time is charged to the forward line that made it."""
        # The timeline drops a listener after one call, and a step may have several backward passes.
        self.timeline.loss_listeners.append(self._on_loss)
        backward = BackwardPass(loss, tracer, self._user_code, self._allowed_ns - tracer.spent_ns)
        backward.hook()
        if backward.is_visible:  # False if the graph is too large for the allowance, or under compiled autograd
            self._unseen = (self._unseen - {"backward"}) | backward.unseen()
            self._facts["dense_gradients"] = backward.dense_gradients()
        elif "dense_gradients" not in self._facts:  # no earlier pass was visible either
            self._unseen.add("backward")

    def _stop(self) -> None:
        if tracer := self._tracer:
            was_cut_short = tracer.is_stopped
            tracer.stop()
            tracer.release_running_calls()
            self.timeline.take_samples_from(None)
            if self._on_loss in self.timeline.loss_listeners:
                self.timeline.loss_listeners.remove(self._on_loss)
            self._tracer = None
            self._budget.spend(tracer.spent_ns, was_cut_short)
