"""Traces a few steps, ever more rarely, to see where the host waits for the device and what that costs."""

import sys
import warnings
from contextlib import suppress
from functools import partial
from threading import get_ident
from types import FrameType
from typing import Any

from lightning_steptime import internals
from lightning_steptime.measure.device import SYNC_MODE_WARNING, SYNC_WARNING
from lightning_steptime.measure.frames import UserCode
from lightning_steptime.measure.patches import untraced
from lightning_steptime.measure.probe import Probe
from lightning_steptime.measure.rows import SAMPLE, SYNC
from lightning_steptime.measure.timeline import Timeline
from lightning_steptime.measure.tracer import Tracer, is_thread_free
from lightning_steptime.record.buckets import Row

_FIRST_STEP, _GROWTH, _STEPS = 8, 4, 3
_MIN_INTERVAL_NS = 200_000
_SAMPLES_PER_STEP = 200
_MAX_SAMPLES = 2000  # the device's events are limited


class TracedSteps(Probe):
    """Switches on a tracer and torch's sync debug mode for three steps, of which the last two count."""

    name = "the tracing of steps"

    def on_setup(self) -> None:
        self._steps, self._next = 0, _FIRST_STEP
        self._tracer: Tracer | None = None
        self._user_code = UserCode([self.run.module])
        self._filter = ("ignore", _OnWarning(self), Warning, None, 0)
        self._began = self._samples = self._interval = self._left = self._before_warning = 0
        self.patches.callback(self._stop)
        self.run.guard.on_failure[self.name] = self._stop

    def needs_steps(self) -> bool:
        return self.timeline.clock.name == "events" and self.run.traces_lines

    def on_step(self, row: Row) -> None:
        self._steps += 1
        if self._tracer:
            self._left -= 1
            row["traced"] = self._tracer.is_running and self._left < _STEPS - 1
            if not (self._left and self._tracer.is_running):
                self._stop()
        elif self._steps == self._next - 1:
            self._began = self.timeline.clock.now()
        elif self._steps == self._next:
            length, self._began = self.timeline.clock.now() - self._began, self.timeline.clock.now()
            is_free = is_thread_free() and not self.run.device.warns_of_syncs()
            self._next = self._next * _GROWTH if is_free else self._next + 1  # this step's lines may be traced
            if is_free:
                self._start(length // _SAMPLES_PER_STEP)

    def on_end(self) -> None:
        self._stop()

    def _start(self, interval: int) -> None:
        self._interval, self._samples, self._left = max(_MIN_INTERVAL_NS, interval), 0, _STEPS
        filters: Any = warnings.filters
        filters.insert(0, self._filter)
        self._filters = filters
        self._tracer = Tracer(self.timeline.clock.now, self._interval, partial(self.guarded, self._on_sample))
        self.run.device.warn_of_syncs(True)

    def _stop(self) -> None:
        if tracer := self._tracer:
            self._tracer = None
            tracer.stop()
            try:
                self.run.device.warn_of_syncs(False)
            finally:
                lists: Any = self._filters, warnings.filters  # `catch_warnings` works on a copy
                for filters in lists:
                    with suppress(ValueError):
                        filters.remove(self._filter)

    def _on_sample(self, frame: FrameType, event: str, argument: Any, elapsed: int) -> bool:
        timeline, code = self.timeline, frame.f_code
        if timeline.clock.is_busy or frame.f_globals is Timeline.mark.__globals__:
            return False
        if code is _OnWarning.match.__code__:  # if the warning is of a sync, this was the wait
            self._before_warning = elapsed
        elif (pause := timeline.open_pause()) is None and timeline.thread is not None:
            self._sample(frame, elapsed)
        elif pause != "gc" and self._tracer:  # a compilation would be slowed, and a forked child is not ours to trace
            self._tracer.stop()
        return True

    def _sample(self, frame: FrameType, elapsed: int) -> None:
        self._samples, self._before_warning = self._samples + 1, 0
        if self._samples > _MAX_SAMPLES and self._tracer:
            self._tracer.stop()
        elif frame.f_code.co_name == "synchronize":  # torch warns of no explicit one
            self._mark_sync(frame, elapsed)
        else:
            self.timeline.mark((SAMPLE, None))

    def after_sync(self, frame: FrameType | None) -> None:
        if self._tracer and self._tracer.is_running and get_ident() == self.timeline.thread:
            self._mark_sync(frame, self._before_warning)

    def _mark_sync(self, frame: FrameType | None, elapsed: int) -> None:
        is_the_scalers = frame is not None and "grad_scaler" in frame.f_code.co_filename
        line = "" if is_the_scalers else self._user_code.line_in(frame)[0]
        self.timeline.mark((SYNC, (line, elapsed // 1000 if elapsed > 1.5 * self._interval else 0)))
        self._before_warning = 0


class _OnWarning:
    """Takes the place of a warnings filter's pattern. Torch warns just after the wait, from the line that waited."""

    def __init__(self, probe: TracedSteps) -> None:
        internals.DYNAMO_SKIP_CODE.get()(self.match.__code__)
        self._after_sync = untraced(lambda frame: probe.guarded(probe.after_sync, frame))

    def match(self, message: object) -> bool:
        if str(message).startswith(SYNC_WARNING):
            self._after_sync(sys._getframe(1))
            return True
        return str(message).startswith(SYNC_MODE_WARNING)
