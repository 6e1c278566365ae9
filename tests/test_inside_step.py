"""Lines and submodules within forward and backward, and the notes on wasted work."""

import io
import math
import time
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from lightning_steptime import StepTimeCallback
from lightning_steptime.measure.probes import cores
from lightning_steptime.measure.tracing.frames import UserCode
from lightning_steptime.measure.tracing.module_paths import module_paths
from lightning_steptime.measure.tracing.tracer import Node, Tracer
from lightning_steptime.record.lines import Line

from harness import CLOCK, CostlyBackward, Manual, Model, codes, loader, pl, spend, timed


class Costly(nn.Module):
    """It spends its milliseconds in forward, and twice as many in backward."""

    def __init__(self, ms, pay=spend):
        super().__init__()
        self.ms, self.pay = ms, pay

    def forward(self, values):
        self.pay(self.ms)
        return CostlyBackward.apply(values, lambda: self.pay(2 * self.ms))


class Block(nn.Module):
    def __init__(self, attention_ms, pay):
        super().__init__()
        self.attention = Costly(attention_ms, pay)
        self.mlp = Costly(2, pay)

    def forward(self, values):
        return self.mlp(self.attention(values))


class Stack(Model):
    def __init__(self, attention_ms=8, pay=spend, run=lambda block, values: block(values)):
        super().__init__()
        self.blocks = nn.ModuleList(Block(attention_ms, pay) for _ in range(3))
        self.head = Costly(5, pay)
        self.run = run

    def loss(self, batch):
        values = self.layer(batch)
        for block in self.blocks:
            values = self.run(block, values)
        return self.head(values).mean()


class ManualStack(Manual, Stack):
    pass


def ms_a_step(report):
    return {
        path: [round(each * 1e3 / report.steps) for each in seconds.values()]
        for path, seconds in report.modules.items()
    }


EXPECTED = {
    "blocks": [30, 60],
    "blocks.*": [30, 60],
    "blocks.*.attention": [24, 48],
    "blocks.*.mlp": [6, 12],
    "head": [5, 10],
}


@pytest.mark.parametrize("kind", [Stack, ManualStack])
@pytest.mark.parametrize("accumulation", [1, 2])
def test_forward_and_backward_by_submodule_with_layers_folded(kind, accumulation):
    batches = accumulation if kind is Stack else 1
    model = kind()
    report = timed(model, loader(20 * batches), accumulate_grad_batches=batches)
    assert ms_a_step(report) == {path: [batches * each for each in ms] for path, ms in EXPECTED.items()}
    assert "most of all in `blocks.*.attention`" in " ".join(str(report).split())
    assert not any(part._forward_hooks or part._forward_pre_hooks or part._backward_hooks for part in model.modules())


def test_on_a_gpu_a_kernel_gets_its_line_and_submodule(cuda):
    def queue(ms):
        cuda.launch(ms)

    class TwoLines(Stack):
        def loss(self, batch):
            cuda.launch(150)
            spend(20)  # hidden behind the kernel
            return super().loss(batch)

    report = timed(TwoLines(pay=queue), loader(20))
    assert {path: ms for path, ms in ms_a_step(report).items() if any(ms)} == EXPECTED
    first = report.lines["forward"][0]
    assert first["location"].endswith(f"test_inside_step.py:{TwoLines.loss.__code__.co_firstlineno + 1}")
    assert first["share"] == pytest.approx(150 / 185, abs=0.01)
    assert not [line for line in report.lines["forward"] if "spend" in line["function"]]


def test_the_events_of_our_own_hook_are_not_taken_from_a_small_node():
    event_ns = 2_000

    class Paying(Tracer):
        def _on_call(self, *arguments):
            CLOCK.ns += event_ns
            super()._on_call(*arguments)

    tracer = Paying(partial(getattr, CLOCK, "ns"), UserCode([]), event_ns, math.inf, pytest.fail)
    node = Node(Line("model.py:1 loss", "AddBackward0", True), "", (), False)
    tracer.start()
    for _ in range(10):
        tracer.enter_node(node)
        CLOCK.ns += 40_000
    tracer.leave_thread()
    in_nodes = sum(sample.host_ns for sample in tracer.take() if sample.line == node.line)
    # The hook's last few events stay in the sample. The report scales such an excess away, but not a lack.
    assert 40_000 <= in_nodes / 10 <= 40_000 + 15 * event_ns


def test_backward_is_charged_to_the_forward_line_with_its_node():
    [line] = timed(Stack(), loader(20)).lines["backward"]
    assert (line["function"].split(".")[-1], line["call"], line["share"]) == ("forward", "CostlyBackwardBackward", 1)


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_activation_checkpointing(is_reentrant):
    report = timed(Stack(run=lambda block, values: checkpoint(block, values, use_reentrant=is_reentrant)), loader(20))
    assert ms_a_step(report)["blocks.*.attention"][0] == 24
    assert ms_a_step(report)["head"] == [5, 10]
    assert any("reentrant" in note for note in report.notes) == is_reentrant


def test_compiled_code_is_said_to_be_one_piece():
    model = Stack()
    model.layer = torch.compile(model.layer, backend="aot_eager")
    report = timed(model, loader(20))
    assert any("Compiled code" in note for note in report.notes)
    assert ms_a_step(report)["head"] == [5, 10]


def test_only_repeated_layers_are_folded():
    def stack(*widths):
        return nn.Sequential(*(nn.Linear(4, width) for width in widths))

    root = nn.ModuleDict({"same": stack(4, 4, 4), "different": stack(4, 8), "compiled": torch.compile(stack(2))})
    paths = {"", "same", "same.*", "different", "different.0", "different.1", "compiled", "compiled.0"}
    assert set(module_paths(root).values()) == paths


def test_compare_names_the_submodule_and_the_page_has_the_tree(cli, tmp_path):
    for name, ms in (("before", 8), ("after", 20)):
        timed(Stack(ms), loader(20), timer=StepTimeCallback(dirpath=name, summary=False))
    out = " ".join(cli("compare", "before", "after")[1].split())
    assert "The submodule blocks.*.attention went from 72.0 ms to 180 ms a step." in out
    assert out.count("The submodule") == 1
    cli("report", "after", "--html", "page.html")
    assert 'title="blocks.*.attention"' in (tmp_path / "page.html").read_text()


def notes(report, code):
    return [finding for finding in report.findings if finding.code == code]


class Looping(Model):
    def __init__(self, is_batched):
        super().__init__()
        self.is_batched = is_batched

    def loss(self, batch):
        values = self.layer(batch)
        if self.is_batched:
            return (values * 2 + 1).abs().sum()
        total = 0
        for value in values:
            total = total + (value * 2 + 1).abs().sum()
        return total


@pytest.mark.real_clock
def test_a_python_loop_of_small_operations(no_wait_for_a_core):
    report = timed(Looping(False), loader(120, size=256))
    [note] = notes(report, "slow-op")
    assert (note.evidence["causes"], note.evidence["operations"] >= 5 * 256) == (["many_small_operations"], True)
    assert (note.evidence["lines"][0]["function"].endswith("loss"), notes(report, "slow-line")) == (True, [])
    assert notes(timed(Looping(True), loader(120, size=256)), "slow-op") == []


class Lookup(Model):
    def __init__(self, is_sparse=False, is_tied=False):
        super().__init__()
        self.table = nn.Embedding(300_000, 64, sparse=is_sparse)
        self.positions = nn.Embedding(8_000, 64)
        self.is_tied = is_tied

    def loss(self, batch):
        rows = self.positions(torch.arange(1)) + self.table(torch.arange(len(batch)))
        return (rows @ self.table.weight.T if self.is_tied else rows).sum()


@pytest.mark.real_clock
@pytest.mark.parametrize("options", [{}, {"is_sparse": True}, {"is_tied": True}])
def test_a_dense_gradient_for_a_few_rows(options, no_wait_for_a_core):
    found = notes(timed(Lookup(**options), loader(6 if "is_sparse" in options else 25)), "slow-op")
    evidence = [
        (each.evidence["causes"], each.evidence["lines"][0]["call"], each.evidence["rows_used"]) for each in found
    ]
    assert evidence == ([] if options or torch.__version__ < "2.5" else [(["dense_gradient"], "EmbeddingBackward0", 2)])


@pytest.mark.parametrize(
    ("flags", "precision", "causes"),
    [
        ("avx2", "bf16-mixed", [["emulated_precision"]]),
        ("avx2 amx_bf16", "bf16-mixed", []),
        ("avx2 avx512_bf16", "16-true", [["emulated_precision"]]),
        ("avx2 avx512_fp16", "16-true", []),
    ],
)
def test_a_number_format_that_the_processor_lacks(flags, precision, causes, tmp_path, monkeypatch):
    monkeypatch.setattr(cores, "CPUINFO", tmp_path / "cpuinfo")
    cores.CPUINFO.write_text(f"flags\t: {flags}\n")
    if precision == "16-true" and not hasattr(pl.plugins, "HalfPrecision"):
        pytest.skip("true half precision came with Lightning 2.1")
    report = timed(Model(forward=100), loader(10), precision=precision)
    assert [note.evidence["causes"] for note in notes(report, "slow-op")] == causes


class OnDictionaries(Model):
    def loss(self, batch):
        return super().loss(batch["values"])


@pytest.mark.parametrize(
    ("name", "lengths", "share", "fix"),
    [
        ("attention_mask", [10, 22], 0.84, "longest"),
        ("attention_mask", [4, 4, 4, 100], 0.72, "like length"),
        ("src_key_padding_mask", [10, 22], 0.84, "longest"),
        ("attention_mask", [80, 100], None, None),
        ("loss_mask", [10, 22], None, None),
    ],
)
def test_padding(name, lengths, share, fix):
    mask = torch.arange(100) < torch.tensor(lengths)[:, None]
    batch = {"values": torch.ones(2, 4), name: ~mask if "padding" in name else mask.long()}
    found = notes(timed(OnDictionaries(forward=50), DataLoader([batch] * 40, None)), "padding")
    assert [(each.evidence["share"], fix in each.fix) for each in found] == ([(share, True)] if share else [])


class Numbers(IterableDataset):
    def __init__(self, kind):
        self.kind = kind

    def __iter__(self):
        worker = get_worker_info()
        for number in range(worker.id if self.kind == "split" else 0, 32, 2):
            yield torch.randn(4) if self.kind == "random" else torch.full((4,), number / 99 * (self.kind != "constant"))


@pytest.mark.parametrize("kind", ["whole", "split", "constant", "random"])
def test_workers_that_yield_the_same_batches(kind):
    report = timed(Model(forward=5), DataLoader(Numbers(kind), 2, num_workers=2))
    assert codes(report.findings) == (["repeated-data"] if kind == "whole" else [])
    assert all(each.evidence["among"] == "workers" for each in notes(report, "repeated-data"))


@pytest.mark.parametrize("is_spinning", [False, True])
def test_a_hang_that_spins_is_told_from_one_that_waits(is_spinning, monkeypatch):
    monkeypatch.setattr("sys.stderr", said := io.StringIO())

    def stuck(batches):
        deadline = time.monotonic() + 40
        while batches == 3 and "hang" not in said.getvalue() and time.monotonic() < deadline:
            if not is_spinning:
                time.sleep(0.2)
        return 0

    timer = StepTimeCallback(hang_after=1, summary=False)
    [hang] = timed(Model(forward=stuck), timer=timer).findings
    assert (hang.evidence["is_spinning"], "spinning" in hang.message) == (is_spinning, is_spinning)


def test_a_stack_of_layers_under_accumulation_is_no_python_loop():
    class Layer(torch.nn.Module):
        def forward(self, value):
            return setattr(CLOCK, "ns", CLOCK.ns + 200_000) or ((value + 1) * 2 - 1) / 2 + value.sin().cos().tanh()

    class Deep(Model):
        def loss(self, batch):
            return self.layers(self.layer(batch)).sum()

    model = Deep()
    model.layers = torch.nn.Sequential(*(Layer() for _ in range(12)))
    assert notes(timed(model, loader(320), accumulate_grad_batches=8), "slow-op") == []


def test_hooks_that_pile_up_are_a_drift_and_no_python_loop():
    def hook(module, inputs, output):
        return setattr(CLOCK, "ns", CLOCK.ns + 50_000) or output * 1  # on one line, as a real operation's time is

    class Hooking(Model):
        def loss(self, batch):
            for _ in range(10):
                self.layer.register_forward_hook(hook)
            return super().loss(batch)

    report = timed(Hooking(forward=2), loader(160))
    assert [finding.code for finding in report.findings if finding.serious] == ["drift"]
