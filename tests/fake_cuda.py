"""An asynchronous device that keeps CUDA's documented rules, driven by the hand-advanced clock."""

import weakref

from harness import CLOCK


class FakeCuda:
    def __init__(self):
        self.busy_until = 0
        self.capturing = False
        self.events = self.synchronizations = 0
        self.alive = weakref.WeakSet()

    def launch(self, ms):
        self.busy_until = max(self.busy_until, CLOCK.ns) + round(ms * 1e6)

    def synchronize(self, device=None):
        assert not self.capturing
        self.synchronizations += 1
        CLOCK.ns = max(CLOCK.ns, self.busy_until)

    def is_current_stream_capturing(self):
        return self.capturing

    def current_stream(self, device):
        return self

    def Event(self, enable_timing=False):
        self.events += 1
        event = _Event(self, enable_timing)
        self.alive.add(event)
        return event


class _Event:
    def __init__(self, cuda, enable_timing):
        self.cuda, self.enable_timing, self.at = cuda, enable_timing, None

    def record(self, stream):
        assert not self.cuda.capturing
        self.at = max(stream.busy_until, CLOCK.ns)

    def query(self):
        assert not self.cuda.capturing
        return self.at is None or self.at <= CLOCK.ns

    def elapsed_time(self, end):
        if not all(event.enable_timing and event.at is not None and event.query() for event in (self, end)):
            raise RuntimeError("Both events must be recorded and completed before calculating elapsed time.")
        return (end.at - self.at) / 1e6
