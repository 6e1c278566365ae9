"""Implements ``with section("name"):``, which times a block of the user's own code.

A section is reported in addition to the buckets (the phases of a step, such as ``forward``), and takes no time from
them.
"""

from contextlib import AbstractContextManager, nullcontext
from threading import get_native_id

import torch

from lightning_steptime.base.guard import Guard, warn
from lightning_steptime.measure.clock.event_clock import EventClock
from lightning_steptime.measure.clock.marks import SECTION_END, SECTION_START, SIDE_SECTION
from lightning_steptime.measure.clock.timeline import IN_BACKWARD, Timeline
from lightning_steptime.measure.probe import Probe

MAX_NAMES = 100


_of_thread: dict[int, list["Sections"]] = {}
"""The active probes, by the training thread's native id. A stage that runs inside another comes last."""


class _Section:
    """Marks a section's start and end on the timeline. On a side CUDA stream it uses events of its own instead."""

    def __init__(self, timeline: Timeline, name: str, guard: Guard) -> None:
        self._timeline = timeline
        self._name = name
        self._guard = guard
        # For each `with` that is open on this object: its side stream and start event, or None on the loop's stream.
        self._sides: list[tuple[object, object] | None] = []

    def __enter__(self) -> None:
        clock = self._timeline.clock
        self._sides.append(
            self._guard.run(Sections.name, clock.start_on_side_stream) if isinstance(clock, EventClock) else None
        )
        if self._sides[-1] is None:
            self._timeline.mark(SECTION_START, self._name)

    def __exit__(self, *exception: object) -> None:
        clock = self._timeline.clock
        side = self._sides.pop()
        if side is None or not isinstance(clock, EventClock):
            self._timeline.mark(SECTION_END, self._name)
        elif stamp := self._guard.run(Sections.name, clock.end_on_side_stream, *side):
            self._timeline.mark(SIDE_SECTION, (self._name, stamp))


def section(name: str) -> AbstractContextManager[None]:
    """Time the block on the step's own clock, without changing any bucket.

    It does nothing outside a timed run, in another process, in any thread but the training thread and autograd's, or in
    code that ``torch.compile`` traces.
    """
    if torch.compiler.is_compiling():
        return nullcontext()
    # In a backward pass on a GPU the caller is autograd's thread, which stands in for the training thread.
    thread = next((t.thread for t in IN_BACKWARD if t.is_in_our_backward()), None) or get_native_id()
    probe = next(reversed(_of_thread.get(thread, [])), None)
    if probe is None or probe.timeline.thread is None:
        return nullcontext()
    return probe.guarded(probe.section, str(name)) or nullcontext()


class Sections(Probe):
    """Connects calls of ``section`` to this run's timeline."""

    name = "the timing of sections"

    def on_setup(self) -> None:
        self._names: set[str] = set()
        self.patches.callback(self._remove, get_native_id())
        _of_thread.setdefault(get_native_id(), []).append(self)

    def _remove(self, thread: int) -> None:
        others = [probe for probe in _of_thread.pop(thread, ()) if probe is not self]
        if others:
            _of_thread[thread] = others

    def section(self, name: str) -> AbstractContextManager[None]:
        if name not in self._names:
            if len(self._names) >= MAX_NAMES:
                if len(self._names) == MAX_NAMES:
                    self._names.add(f"\0{name}")  # a dummy that takes the count past the limit, so we warn only once
                    warn(
                        f"lightning-steptime times {MAX_NAMES} section names at most: {name!r} and later ones are not."
                    )
                return nullcontext()
            self._names.add(name)
        return _Section(self.timeline, name, self.run.guard)
