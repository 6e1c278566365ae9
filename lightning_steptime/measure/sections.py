"""``with section("name"):`` around a part of the user's own code."""

import os
import threading
from contextlib import AbstractContextManager, nullcontext

import torch

from lightning_steptime.faults import warn
from lightning_steptime.measure.probe import Probe
from lightning_steptime.measure.rows import SECTION_END, SECTION_START
from lightning_steptime.measure.timeline import Timeline

MAX_NAMES = 100


class _Current(threading.local):
    timeline: Timeline | None = None
    names: set[str]


_current = _Current()


class _Section:
    def __init__(self, timeline: Timeline, name: str) -> None:
        self._timeline, self._name = timeline, name

    def __enter__(self) -> None:
        self._timeline.mark((SECTION_START, self._name))

    def __exit__(self, *exception: object) -> None:
        self._timeline.mark((SECTION_END, self._name))


def section(name: str) -> AbstractContextManager[None]:
    """Times the block on the step's own clock, without changing any bucket.

    It does nothing outside a timed run, in another thread or process, or in code that ``torch.compile`` traces.
    """
    if torch.compiler.is_compiling():
        return nullcontext()
    timeline = _current.timeline
    if timeline is None or timeline.thread is None:
        return nullcontext()
    name = str(name)
    if name not in _current.names:
        if len(_current.names) >= MAX_NAMES:
            if len(_current.names) == MAX_NAMES:
                _current.names.add(f"\0{name}")
                warn(f"lightning-steptime times {MAX_NAMES} section names at most: {name!r} and later ones are not.")
            return nullcontext()
        _current.names.add(name)
    return _Section(timeline, name)


class Sections(Probe):
    """Sends ``section`` to this run's timeline."""

    name = "the timing of sections"

    def on_setup(self) -> None:
        self.patches.callback(_restore, dict(vars(_current)))
        _current.timeline, _current.names = self.timeline, set()


def _restore(outer: dict[str, object]) -> None:
    vars(_current).clear()
    vars(_current).update(outer)


def _stop_in_child() -> None:
    """A forked loader worker inherits our probes, and must not touch the parent's device through them."""
    if _current.timeline is not None:
        _current.timeline.stop()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_stop_in_child)
