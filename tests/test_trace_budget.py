"""Where a trace ends, what it has cost by then, and what is said of the rest."""

import gc
import operator
import queue
import sys
import threading
import time
import weakref
from itertools import repeat

import pytest
import torch
from torch._dynamo import compiled_autograd
from torch.utils.data import DataLoader

from lightning_steptime import StepTimeCallback
from lightning_steptime.measure.tracing import traced_steps
from lightning_steptime.measure.tracing.frames import UserCode
from lightning_steptime.measure.tracing.stacks import line_of_thread
from lightning_steptime.measure.tracing.tracer import Tracer
from lightning_steptime.measure.watchdog import Watchdog
from lightning_steptime.record.search import find_record

from harness import CLOCK, Model, Samples, Validated, loader, timed
from launch import forked
from records import findings_of, made_up_rows

MS = 1_000_000
EVENT_NS = 4_000
BUDGET_MS = 150
LIBRARY = {"__name__": "library"}
exec(compile("def drain(items):\n for item in items:\n  pass", "/site-packages/library.py", "exec"), LIBRARY)


@pytest.fixture
def tracing(monkeypatch):
    """Each event costs `error` times what the tracer believes, on the hand clock. `ns` adds that up."""

    class Paying(Tracer):
        error, ns, counted = 1, 0, 0.0

        @property
        def events(self):
            return self.counted

        @events.setter
        def events(self, events):
            added = round(max(0, events - self.counted) * EVENT_NS * self.error)
            self.counted = events
            CLOCK.ns += added
            Paying.ns += added

    monkeypatch.setattr(traced_steps, "Tracer", Paying)
    monkeypatch.setattr(traced_steps, "cost_of_an_event", lambda now: EVENT_NS)
    monkeypatch.setattr(Watchdog, "_note_long_wait", lambda self: None)  # it would see a busy machine's real pauses
    return Paying


def items(ms, count=50_000):
    """Each item advances the clock. Only built-ins run, so a tracer sees nothing of that."""
    times = map(operator.add, map(getattr, repeat(CLOCK, count), repeat("ns")), repeat(ms * MS // count))
    return map(setattr, repeat(CLOCK), repeat("ns"), times)


def small(item):
    return 0


def generator_expression(ms):
    sum(1 for _ in items(ms))


def generator_function(ms):
    def generate():
        for _ in items(ms):
            yield 1

    sum(generate())


def key_function(ms):
    max(items(ms), key=lambda item: 0)


def small_calls(ms):
    for item in items(ms):
        small(item)


def plain_loop(ms):
    for _ in items(ms):
        pass


def comprehension(ms):
    return [0 for _ in items(ms)]


def library_loop(ms):
    LIBRARY["drain"](items(ms))


LOOPS = [generator_expression, generator_function, key_function, small_calls, plain_loop, comprehension, library_loop]


class Looping(Model):
    def __init__(self, loop, ms, **costs):
        super().__init__(**costs)
        self.loop, self.ms, self.traced = loop, ms, []

    def loss(self, batch):
        before = bool(sys.gettrace())
        self.loop(self.ms)
        self.traced.append((before, bool(sys.gettrace() or sys.getprofile())))
        return super().loss(batch)


def shares(lines, function):
    """The share of the lines within this function."""
    first = function.__code__.co_firstlineno
    last = max(number or 0 for _, _, number in function.__code__.co_lines())
    own = [line for line in lines if __name__ in line["location"]]
    return sum(line["share"] for line in own if first <= int(line["location"].rpartition(":")[2]) <= last)


@pytest.mark.parametrize("loop", LOOPS)
def test_any_loop_ends_the_trace_in_time_and_is_still_named(loop, tracing):
    model = Looping(loop, 100)
    report = timed(model, loader(6))
    assert model.traced[3] == (True, False)
    assert BUDGET_MS / 2 < tracing.ns / MS <= BUDGET_MS
    assert report.seconds["forward"] == pytest.approx(0.6, abs=0.005)
    assert report.own_seconds == pytest.approx(tracing.ns / 1e9, rel=0.05)
    # A line with under 2% is left out of a report, and such a loop has two.
    assert shares(report.lines["forward"], loop) + shares(report.lines["forward"], small) == pytest.approx(1, abs=0.04)
    assert [finding.code for finding in report.findings] == ["slow-line"]


@pytest.mark.parametrize("loop", [generator_expression, library_loop])
def test_the_budget_holds_where_events_cost_more_than_was_measured(loop, tracing):
    tracing.error = 2.5
    timed(Looping(loop, 100), loader(5))
    assert BUDGET_MS / 2 < tracing.ns / MS <= BUDGET_MS


@pytest.mark.parametrize("loop", LOOPS)
def test_a_short_loop_is_not_charged_with_what_its_caller_does_next(loop, tracing):
    report = timed(Looping(loop, 20, forward=380), loader(5))
    assert sum(line["share"] for line in report.lines["forward"]) == pytest.approx(0.05, abs=0.025)
    assert report.modules == {}


def test_a_line_that_stands_for_the_later_ones_says_so_and_is_not_blamed_for_their_tensor_work(tracing):
    class Inline(Model):
        def loss(self, batch):
            for _ in items(5):
                pass
            return super().loss(batch)

    report = timed(Inline(forward=400), loader(6))
    assert (report.lines["forward"][0]["and_after"], report.findings) == (True, [])
    assert "most of all at" not in " ".join(str(report).split())
    assert "and_after" not in timed(Looping(generator_expression, 100), loader(5)).lines["forward"][0]


def test_a_generator_is_not_charged_with_the_loop_that_reads_it(tracing):
    def generate():
        for _ in range(2000):
            for _ in range(20):
                pass
            yield

    def read(ms):
        for _ in generate():
            CLOCK.ns += ms * MS // 2000

    lines = timed(Looping(read, 400), loader(5)).lines["forward"]
    assert shares(lines, read) > 0.95


def test_the_traced_part_of_a_validation_does_not_stand_for_all_of_it(tracing):
    class LoopingFirst(Validated):
        def validation_step(self, batch, batch_idx):
            generator_expression(100)
            CLOCK.ns += 300 * MS

    [line] = timed(LoopingFirst(), loader(2), loader(1)).lines["validation"]
    assert line["share"] == pytest.approx(0.25, abs=0.02)


def test_a_call_that_was_running_at_the_end_frees_its_locals_when_it_returns(tracing):
    def holding(ms):
        tensor = torch.ones(1)
        references.append(weakref.ref(tensor))
        plain_loop(ms)

    references, alive = [], []
    timed(Looping(holding, 100, forward=lambda batches: alive.append(references[-1]() is not None) or 0), loader(5))
    assert alive == [False] * 5


class LoopingSamples(Samples):
    def __getitem__(self, index):
        before = bool(sys.gettrace())
        sum(number for number in range(1_000_000))
        return torch.tensor([before, bool(sys.gettrace()), 0.0, 0.0])


@pytest.mark.real_clock
def test_a_workers_trace_ends_too():
    class Keeping(Model):
        def loss(self, batch):
            traced.append(batch[0, :2].tolist())
            return super().loss(batch)

    traced = []
    report = timed(Keeping(), DataLoader(LoopingSamples(4), num_workers=1))
    assert traced == [[0, 0], [1, 0], [0, 0], [0, 0]]
    assert shares(report.lines["data"][:1], LoopingSamples.__getitem__) > 0


@pytest.mark.parametrize(
    ("extra_ms", "traced_step", "found"), [(900, 3, []), (900, 6, ["stall"]), (9000, 3, ["stall"])]
)
def test_what_tracing_may_have_left_in_its_step_is_no_stall(extra_ms, traced_step, found):
    rows = made_up_rows(40, lambda step: {"forward": extra_ms * (step == 3)})
    rows[1 + traced_step] |= {"lines_traced": 1, "logging": 400_000, "own_logging": 400_000, "own_tracing": 400_000}
    assert [finding.code for finding in findings_of(rows)] == found


def unseen(lines=True, **options):
    timed(Model(forward=5), loader(6), timer=StepTimeCallback(dirpath="record", lines=lines, summary=False), **options)
    return find_record("record").lead.digest().facts.get("unseen", [])


@pytest.mark.parametrize("install", [sys.settrace, sys.setprofile])
def test_another_tool_is_recorded_as_the_reason_for_having_no_lines(install):
    assert unseen() == []
    install(lambda *args: None)
    try:
        assert (unseen(), unseen(lines=False)) == (["other_tracer"], [])
        assert "No lines were traced, since a debugger" in str(timed(Model(forward=5), loader(6)))
    finally:
        install(None)


@pytest.mark.parametrize(
    ("profiler", "reasons"), [("pytorch", ["profiler"]), ("advanced", ["profiler"]), ("simple", [])]
)
def test_a_profiler_is_recorded_as_the_reason_for_having_no_lines(profiler, reasons):
    assert unseen(profiler=profiler) == reasons


@pytest.mark.parametrize("from_batch", [1, 4])
def test_compiled_autograd_gets_the_same_graphs(from_batch):
    enable = getattr(compiled_autograd, "_enable", None) or compiled_autograd.enable

    class Compiling(Model):
        def loss(self, batch):
            return self.layer(batch).square().mean()

        def backward(self, loss):
            if self.batches < from_batch:
                return loss.backward()
            with enable(self.compiler):
                return loss.backward()

        def compiler(self, graph):
            self.graphs.append([node.name for node in graph.graph.nodes])
            return torch.compile(graph, backend="eager", fullgraph=True)

    def fit(lines):
        torch.compiler.reset()
        model = Compiling()
        model.graphs = []
        timed(model, loader(8), timer=StepTimeCallback(lines=lines, summary=False))
        return model.graphs, model.layer.weight.tolist()

    graphs, weights = fit(lines=False)
    assert graphs
    assert fit(lines=True) == (graphs, weights)


@pytest.mark.parametrize("collects", [True, False])
def test_a_threads_line_is_found_among_many_and_the_garbage_collector_is_left_as_it_was(collects):
    def waiting():
        begun.release()
        release.wait()

    begun, release = threading.Semaphore(0), threading.Event()
    threads = [threading.Thread(target=waiting), *(threading.Thread(target=release.wait) for _ in range(110))]
    for thread in threads:
        thread.start()
    begun.acquire()
    (gc.enable if collects else gc.disable)()
    try:
        place, _ = line_of_thread(threads[0].ident, UserCode([]))
        assert (place.endswith("waiting"), gc.isenabled()) == (True, collects)
    finally:
        gc.enable()
        release.set()


def test_the_standard_library_is_not_the_users_however_its_folder_is_spelled():
    assert not UserCode([]).owns("threading", threading.__file__.swapcase())
    assert UserCode([]).owns("train", __file__.swapcase())


def test_a_thread_that_frees_a_returning_calls_locals_can_be_looked_at():
    """A tensor releases the GIL as it is freed. Here a weak reference's callback does so, and waits."""

    def returning(_):
        local = Samples(1)
        references.append(weakref.ref(local, gate.get))

    def called_from_native_code():
        list(map(returning, [0]))

    def look():
        thread = threading.Thread(target=called_from_native_code)
        thread.start()
        while not references or references[0]() is not None:
            time.sleep(0.01)
        time.sleep(0.05)
        print(line_of_thread(thread.ident, UserCode([]))[0])
        gate.put(None)
        thread.join()

    references, gate = [], queue.SimpleQueue()
    status, out, err = forked(look)
    assert (status, "called_from_native_code" in out) == (0, True), err
