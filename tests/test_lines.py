"""The user's costliest lines. A planted line advances the hand clock itself."""

import contextlib
import inspect
import json
import sys
import time
from functools import partial

import pytest
import torch
from PIL import Image
from scripts.slow_samples import Augmented
from torch.utils.data import DataLoader

from lightning_steptime import StepTimeCallback, load_report
from lightning_steptime.measure.tracing.sampler import Sampler
from lightning_steptime.record.lines import Line

from harness import CLOCK, Model, Samples, Validated, codes, loader, only, pl, timed
from records import findings_of, made_up_rows

MS = 1_000_000


def place_of(function, marker="planted"):
    source, first = inspect.getsourcelines(function)
    number = first + next(index for index, line in enumerate(source) if marker in line)
    return f"{inspect.getsourcefile(function).rpartition('/')[2]}:{number}"


def assert_first(lines, function, share=None):
    assert lines[0]["location"].endswith(place_of(function)), lines
    assert function.__qualname__.replace(".<locals>", "").endswith(lines[0]["function"])
    assert share is None or lines[0]["share"] == pytest.approx(share, abs=0.02)


class TwoLines(Model):
    def loss(self, batch):
        CLOCK.ns += 10 * MS
        CLOCK.ns += 30 * MS  # planted
        return super().loss(batch)


class SlowSamples(Samples):
    def __getitem__(self, index):
        CLOCK.ns += 20 * MS  # planted
        return self.values[index]


def test_each_bucket_has_its_lines_in_the_report_the_summary_and_the_record():
    report = timed(TwoLines(), DataLoader(SlowSamples(80), 2), timer=StepTimeCallback(dirpath="record"))
    assert_first(report.lines["forward"], TwoLines.loss, 0.75)
    assert report.lines["forward"][1]["share"] == pytest.approx(0.25, abs=0.02)
    assert_first(report.lines["data"], SlowSamples.__getitem__, 1)
    finding = only(report.findings)
    assert_first(finding.evidence["lines"], SlowSamples.__getitem__, 1)
    assert place_of(SlowSamples.__getitem__) in finding.message
    assert place_of(TwoLines.loss).partition(":")[2] + "(" in "".join(str(report).split())
    assert load_report("record") == report


def test_generated_code_is_charged_to_the_line_that_calls_it():
    generated = {}
    exec("def init(): CLOCK.ns += 30 * MS", globals(), generated)  # as dataclasses and namedtuple make their methods

    class Wrapping(Model):
        def loss(self, batch):
            generated["init"]()  # planted
            return super().loss(batch)

    assert_first(timed(Wrapping(), loader(40)).lines["forward"], Wrapping.loss, 1)


def test_a_callback_a_collate_function_and_validation():
    class Slow(pl.Callback):
        def on_train_batch_end(self, *args):
            CLOCK.ns += 40 * MS  # planted

    class SlowValidation(Validated):
        def validation_step(self, batch, batch_idx):
            CLOCK.ns += 100 * MS  # planted

    def collate(samples):
        CLOCK.ns += 5 * MS  # planted
        return torch.stack(samples)

    report = timed(SlowValidation(forward=20), loader(30, collate_fn=collate), loader(5), [Slow()])
    assert_first(report.lines["data"], collate, 1)
    assert_first(report.lines["validation"], SlowValidation.validation_step, 1)
    assert_first(only(report.findings).evidence["lines"], Slow.on_train_batch_end, 1)


@pytest.mark.parametrize("batches", [2, 9, 40])
def test_the_first_batchs_one_time_cost_does_not_stand_for_the_whole_validation(batches):
    class SlowAtFirst(Validated):
        def validation_step(self, batch, batch_idx):
            CLOCK.ns += 30 * MS * (batch_idx == 0)
            CLOCK.ns += 40 * MS * batch_idx  # planted

    lines = timed(SlowAtFirst(forward=20), loader(30), loader(batches)).lines["validation"]
    assert len(lines) == 1
    assert_first(lines, SlowAtFirst.validation_step, 1)


@pytest.mark.parametrize("val", [loader(1), loader(6, sized=False), [loader(2), loader(3)]])
def test_a_validation_of_any_length_gets_lines(val):
    class SlowValidation(Validated):
        def validation_step(self, batch, batch_idx, dataloader_idx=0):
            CLOCK.ns += 100 * MS  # planted

    report = timed(SlowValidation(forward=20), loader(30), val)
    assert_first(report.lines["validation"], SlowValidation.validation_step, 1)


def test_a_validations_trace_ends_between_batches(monkeypatch):
    class TwoInValidation(Validated):
        def validation_step(self, batch, batch_idx):
            traced.append(bool(sys.getprofile()))
            CLOCK.ns += 20 * MS
            for _ in range(8):
                CLOCK.ns += 10 * MS  # planted
            traced.append(bool(sys.getprofile()))

    def charge(sampler, line, *args):
        usual(sampler, line, *args)
        sampler.spent_ns += 8 * MS * ("validation_step" in line.place)

    traced, usual = [], Sampler.charge
    monkeypatch.setattr(Sampler, "charge", charge)
    report = timed(TwoInValidation(forward=20), loader(30), loader(3))
    assert traced == [False, False, True, True, False, False]
    assert_first(report.lines["validation"], TwoInValidation.validation_step, 0.8)


def test_drift_names_the_line_that_grew_and_not_the_largest():
    class Growing(Model):
        def loss(self, batch):
            CLOCK.ns += 60 * MS
            CLOCK.ns += self.batches * MS // 2  # planted
            return super().loss(batch)

    finding = only(timed(Growing(backward=20), loader(200)).findings)
    assert finding.code == "drift"
    assert_first(finding.evidence["lines"], Growing.loss, 1)


def test_plain_python_gets_a_note_and_an_operator_does_not():
    class Looping(Model):
        def loss(self, batch):
            for _ in range(2000):
                CLOCK.ns += 4000  # planted
            return super().loss(batch)

    report = timed(Looping(backward=20), loader(60))
    [note] = report.findings
    assert (note.code, note.severity, note.seconds_lost) == ("slow-line", "note", pytest.approx(0.48, rel=0.05))
    assert_first(note.evidence["lines"], Looping.loss)
    assert "No problem found" not in str(report)
    assert timed(TwoLines(), loader(60)).findings == []


def test_on_a_gpu_no_line_is_blamed_for_waiting_on_kernels(cuda):
    class Waiting(Model):
        def loss(self, batch):
            cuda.launch(50)
            batch.sum().item()
            for _ in range(500):
                CLOCK.ns += 4000  # planted
            return super().loss(batch)

    kernel, loop = timed(Waiting(), loader(40)).lines["forward"]
    assert_first([loop], Waiting.loss, 2 / 52)
    launch = Waiting.loss.__code__.co_firstlineno + 1
    assert (kernel["location"].endswith(f":{launch}"), kernel["share"]) == (True, pytest.approx(50 / 52, abs=0.01))


def test_lines_off_traces_nothing():
    seen = set()
    model = Model(forward=lambda batches: seen.update([sys.gettrace(), sys.getprofile()]) or 10)
    assert timed(model, loader(20), timer=StepTimeCallback(lines=False)).lines == {}
    assert seen == {None}


@pytest.mark.parametrize(("install", "installed"), [(sys.settrace, sys.gettrace), (sys.setprofile, sys.getprofile)])
@pytest.mark.parametrize("from_batch", [1, 4])
def test_it_stands_aside_for_another_tool_also_in_the_middle_of_a_traced_step(install, installed, from_batch):
    def tool(*args):
        return None

    def cost(batches):
        if batches == from_batch:
            install(tool)
        seen.append(installed())
        return 10

    seen = []
    try:
        timed(Model(forward=cost), loader(20))
        after = installed()
    finally:
        install(None)
    assert {*seen[from_batch - 1 :], after} == {tool}
    assert (sys.gettrace(), sys.getprofile()) == (None, None)


@pytest.mark.real_clock
@pytest.mark.parametrize(("context", "persistent"), [("fork", False), ("fork", True), ("spawn", True)])
def test_a_workers_line_with_the_same_batches_as_without_us(context, persistent):
    class Keeping(Model):
        def loss(self, batch):
            batches.append(batch.tolist())
            return super().loss(batch)

    def fit(**options):
        pl.seed_everything(1, workers=True)
        data = DataLoader(
            Augmented(), 2, True, num_workers=2, persistent_workers=persistent, multiprocessing_context=context
        )
        return timed(Keeping(), data, timer=StepTimeCallback(**options), max_epochs=2)

    batches = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PL_GLOBAL_SEED", "1")
        patch.setenv("PL_SEED_WORKERS", "1")
        report = fit()
        fit(lines=False)
    assert batches[:20] == batches[20:]
    assert_first(report.lines["data"], Augmented.__getitem__)
    assert report.lines["data"][0]["call"] == "time.sleep"


def test_a_long_step_and_a_long_set_up_are_looked_at_from_another_thread(monkeypatch):
    def wait_until_seen(timer, bucket):
        waits = timer._stage.run._watchdog._long_waits
        while sum(us for key, us in waits.copy().items() if key.startswith(bucket)) < 1e6:
            CLOCK.ns += 20 * MS; time.sleep(0.02)  # planted  # noqa: E702  # fmt: skip

    class Stalling(Model):
        def configure_optimizers(self):
            wait_until_seen(timer, "setup")
            return super().configure_optimizers()

    timer = StepTimeCallback()
    model = Stalling(
        forward=5, backward=lambda batches: wait_until_seen(timer, "backward") or 5 if batches == 30 else 5
    )
    found = {finding.code: finding.evidence for finding in timed(model, loader(40), timer=timer).findings}
    assert (found["stall"]["steps"], found["slow-line"]["bucket"]) == ([29], "setup")
    assert {found[code]["lines"][0]["function"].rpartition(".")[2] for code in ("stall", "slow-line")} == {
        "wait_until_seen"
    }


def test_a_path_stays_text_and_no_value_is_stored(cli):
    names = {"CLOCK": CLOCK}
    source = "def cost(secret):\n    CLOCK.ns += 30_000_000\n    return 0"
    exec(compile(source, "/a\tb/<i>\x1b[31m c.py", "exec"), names)
    timed(
        Model(forward=lambda batches: partial(names["cost"], "hunter2")()),
        loader(20),
        timer=StepTimeCallback(dirpath="record"),
    )
    out = cli("report", "record", "--json")[1]
    assert json.loads(out)["lines"]["forward"][0]["location"] == "/a\tb/<i>\x1b[31m c.py:2"
    assert "hunter2" not in out
    assert "\x1b" not in cli("report", "record", "--html", "page.html")[1] + str(load_report("record"))
    with open("page.html", encoding="utf-8") as page:
        assert "&lt;i&gt;" in page.read()
    assert codes(load_report("record").findings) == []


@pytest.mark.parametrize("on_gpu", [False, True])
def test_code_that_tracing_could_break(on_gpu, request):
    def names(first=1):
        for name in locals():
            later = len(name)
        return later

    class Unusual(Model):
        def loss(self, batch):
            exec(compile("", __file__, "exec"))  # an empty module has no line
            with contextlib.suppress(KeyError):
                for _ in (yielded for yielded in range(3)):
                    try:
                        raise KeyError
                    finally:
                        CLOCK.ns += MS
            seen.add(names())
            return super().loss(batch)

    seen = set()
    if on_gpu:
        request.getfixturevalue("cuda")
    assert (timed(Unusual(), loader(14)).steps, seen) == (14, {5})


def test_tracing_causes_no_recompile_and_no_graph_break():
    def graphs(**options):
        torch.compiler.reset()
        compiled, model = [], Model(forward=5)
        model.layer = torch.compile(
            torch.nn.Sequential(model.layer, Doubling()), backend=lambda graph, inputs: compiled.append(graph) or graph
        )
        report = timed(model, loader(30), timer=StepTimeCallback(**options))
        return len(compiled), bool(report.lines)

    class Doubling(torch.nn.Module):
        def forward(self, values):
            return 2 * values

    assert (graphs(), graphs(lines=False)) == ((1, True), (1, False))


def test_long_collections_go_to_the_line_that_makes_the_objects():
    rows = made_up_rows(200, lambda step: dict.fromkeys(("data", "gc", "paused/data"), 150 * (step % 10 == 9)))
    making, other = Line("a.py:1 make", "", False).key("data"), Line("a.py:2 read", "", False).key("data")
    for row in rows[4::20]:
        row |= {"lines_traced": 1, f"line/{making}": 100, f"line/{other}": 400, f"collections/{making}": 20}
    finding = only(findings_of(rows))
    assert (finding.code, finding.evidence["lines"][0]["location"]) == ("gc-pauses", "a.py:1")


@pytest.mark.parametrize("before_the_cut", [{}, {"line/" + Line("a.py:2 read", "", False).key("data"): 100}])
def test_a_trace_that_ended_before_a_bucket_does_not_lower_its_lines(before_the_cut):
    rows = made_up_rows(12, lambda step: {"forward": 50})
    whole = {"lines_traced": 1, "line/" + Line("a.py:1 wait", "time.sleep", False).key("forward"): rows[3]["forward"]}
    rows[3] |= whole
    rows[6] |= {"lines_traced": 1, **before_the_cut}
    rows[10] |= whole
    (finding,) = findings_of(rows)
    assert finding.evidence["lines"][0]["share"] == pytest.approx(1, abs=0.02)


@pytest.mark.skipif(sys.version_info >= (3, 13), reason="`locals()` ends no trace")
@pytest.mark.parametrize(("hook", "is_noted"), [("on_before_backward", True), ("on_train_batch_end", False)])
def test_a_trace_that_ends_early_is_noted_only_if_it_missed_the_models_work(hook, is_noted):
    ending = type("Ending", (pl.Callback,), {hook: lambda *args: locals()})
    report = timed(TwoLines(backward=20), loader(30), callbacks=[ending()])
    assert any("traced to its end" in note for note in report.notes) == is_noted


def test_an_import_within_the_step_does_not_end_its_trace():
    class Importing(Model):
        def loss(self, batch):
            with contextlib.suppress(ImportError):
                import an_optional_library  # noqa: F401
            CLOCK.ns += 50 * MS
            return super().loss(batch)

    report = timed(Importing(), loader(30))
    assert (report.notes, report.lines["forward"][0]["share"]) == ([], pytest.approx(1, abs=0.01))


def test_opening_an_image_does_not_end_a_trace():
    class Opening(Model):
        def loss(self, batch):
            Image.open("image.jpg").close()
            CLOCK.ns += 50 * MS
            return super().loss(batch)

    Image.new("RGB", (8, 8)).save("image.jpg")
    report = timed(Opening(), loader(30))
    assert (report.notes, report.lines["forward"][0]["share"]) == ([], pytest.approx(1, abs=0.01))


def test_a_new_finding_is_traced_at_once():
    class Late(Model):
        def loss(self, batch):
            traced.extend([self.batches] * bool(sys.getprofile()))
            CLOCK.ns += 40 * MS * (self.batches > start)
            return super().loss(batch)

    runs = []
    for start in (10**6, 300):  # noqa: B007
        runs.append(traced := [])
        timed(Late(backward=10), loader(500))
    assert len(runs[1]) > len(runs[0]) > 0


@pytest.mark.parametrize(("tracing", "found"), [(0, ["slow-logging"]), (300_000, [])])
def test_what_tracing_took_is_not_blamed_on_the_logger(tracing, found):
    rows = made_up_rows(40)
    rows[5] |= {"logging": 300_000, "own_logging": 300_000, "own_tracing": tracing}
    assert [finding.code for finding in findings_of(rows)] == found


def test_an_installed_packages_path_starts_at_the_package():
    made = {"CLOCK": CLOCK}
    exec(
        compile("def slow():\n    CLOCK.ns += 10**7\n    return 0", "/lib/site-packages/forecasts/model.py", "exec"),
        made,
    )
    made["__name__"] = __name__

    class Installed(Model):
        def loss(self, batch):
            return made["slow"]() + super().loss(batch)

    assert timed(Installed(), loader(10)).lines["forward"][0]["location"] == "forecasts/model.py:2"
