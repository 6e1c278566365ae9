"""The summary leads with the largest gain, names functions, and says what the run was."""

import io
import re
import sys
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.data import DataLoader

from lightning_steptime import LRScheduleCheck, StepTimeCallback, load_report
from lightning_steptime.measure.probes import gpu_status, precision
from lightning_steptime.report.render.colours import COLOURS

from harness import CLOCK, CostlyBackward, Model, Recording, Validated, codes, loader, only, pl, spend, timed
from loops import Net, sgd, timed_block, train
from scenarios import OnGpu
from schedules import linear

LIBRARY = {"__name__": "vision.transforms", "CLOCK": CLOCK, "torch": torch}
SOURCE = """
def normalize(image):
    setattr(CLOCK, "ns", CLOCK.ns + 12_000_000)
    return image

class ToTensor:
    def __call__(self, image):
        setattr(CLOCK, "ns", CLOCK.ns + 6_000_000)
        return torch.ones(4)

class Compose:
    def __call__(self, image):
        return normalize(ToTensor()(image))

class Images:
    def __len__(self):
        return 60

    def __getitem__(self, index):
        return Compose()(index)
"""
exec(compile(SOURCE, "/site-packages/vision/transforms.py", "exec"), LIBRARY)


def text(report):
    return " ".join(str(report).split())


def verdict(report):
    return " ".join(str(report).partition("\n\n")[0].splitlines()[1:])


class Drawing(Model):
    def loss(self, batch):
        setattr(CLOCK, "ns", CLOCK.ns + 60_000_000)  # noqa: B010  (a call of a built-in, on this very line)
        return super().loss(batch)


class Masked(Model):
    def loss(self, batch):
        return super().loss(batch["values"])


def padded(batches, lengths=(10, 24)):
    mask = (torch.arange(100) < torch.tensor(lengths)[:, None]).long()
    return DataLoader([{"values": torch.ones(2, 4), "attention_mask": mask}] * batches, None)


@pytest.mark.parametrize(
    ("model", "data", "code", "words"),
    [
        (lambda: Drawing(forward=20), loader(40, ms=20), "slow-line", r"at \S*test_summary.py:\d+ .*2.40 s, 60%"),
        (lambda: Drawing(forward=20), loader(40, ms=120), "input-bound", "in loading the data: about 4.68 s, 58%"),
        (lambda: Masked(forward=50), padded(40), "padding", "by padding the batches less: about 1.52 s, 76%"),
    ],
)
def test_the_headline_is_the_largest_saving_whatever_its_kind(model, data, code, words):
    report = timed(model(), data)
    assert (report.findings[0].code, report.findings[0].severity) == (code, "warning")
    assert re.match(f"Most time can be won {words}", verdict(report)), verdict(report)


def test_a_note_leads_too_and_a_healthy_run_has_neither():
    assert verdict(timed(Model(forward=90), loader(40, ms=10))).startswith("Most time can be won in loading the data")
    healthy = timed(Model(forward=97), loader(40, ms=3))
    assert (healthy.findings, verdict(healthy)[:17], "tune" in text(healthy)) == ([], "No problem found.", False)


def test_a_line_has_one_figure():
    summary = text(timed(Drawing(forward=40), loader(40)))
    line = f"test_summary.py:{Drawing.loss.__code__.co_firstlineno + 1} "
    finding, _, listed = summary.partition("costliest lines")
    assert (line in finding, line in listed, "harness.py" in listed) == (True, False, True)


def test_a_finding_that_is_still_a_note_is_not_gone(cli):
    for folder, ms in (("before", 50), ("after", 6)):
        timed(Model(forward=50), loader(60, ms=ms), timer=StepTimeCallback(summary=False, dirpath=folder))
    assert [(each.code, each.severity) for each in load_report("after").findings] == [("input-bound", "note")]
    assert "gone" not in cli("compare", "before", "after")[1]


def test_a_librarys_transforms_are_named_where_no_line_is_the_users():
    report = timed(Model(forward=10), DataLoader(LIBRARY["Images"](), 2))
    rows = [
        (row["function"].split(".")[-1], row["location"], row["seconds"])
        for row in report.functions
        if row["bucket"] == "data"
    ]
    assert rows == [
        ("normalize", "vision/transforms.py:2", pytest.approx(29 * 0.024)),
        ("__call__", "vision/transforms.py:7", pytest.approx(29 * 0.012)),
    ]
    assert "The costliest part is normalize (vision/transforms.py:2)" in only(report.findings).message


def slowly(index):
    time.sleep(0.02)
    return torch.ones(4)


class Decoding:
    def __len__(self):
        return 40

    def __getitem__(self, index):
        return slowly(index)


@pytest.mark.real_clock
def test_a_workers_functions():
    row = timed(Model(), DataLoader(Decoding(), 2, num_workers=1)).functions[0]
    assert (row["function"], row["bucket"]) == ("slowly", "data")


def likelihood(value):
    for _ in range(3):
        setattr(CLOCK, "ns", CLOCK.ns + 3_000_000)  # noqa: B010
        value = CostlyBackward.apply(value, lambda: spend(6))
    return value.mean()


class Autoencoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = Net(forward=20, backward=20), Net(forward=13, backward=20)

    def forward(self, batch):
        return likelihood(self.decoder(self.encoder(batch).expand(2, 4)))


class Wrapping(Model):
    def __init__(self):
        super().__init__()
        self.module = Autoencoder()

    def loss(self, batch):
        return self.module(batch)


@pytest.mark.parametrize("has_trainer", [True, False])
def test_a_function_counts_whole_with_its_backward_and_the_model_is_no_function(has_trainer):
    model = Autoencoder()
    report = timed(Wrapping(), loader(20)) if has_trainer else timed_block(train, model, sgd(model), loader(20))
    by_name = {row["function"]: row for row in report.functions}
    assert by_name["likelihood"]["seconds"] == pytest.approx(20 * 0.027)
    assert by_name["likelihood"]["location"].endswith(f"test_summary.py:{likelihood.__code__.co_firstlineno}")
    assert [name for name in by_name if re.search("Autoencoder|Wrapping|step", name)] == []
    assert "27% forward: likelihood" in text(report)


@pytest.mark.real_clock
def test_the_slowdown_of_a_format_is_measured_without_a_random_number(monkeypatch):
    seen = []
    monkeypatch.setattr(precision.Precision, "on_stop", lambda self: seen.append(self.facts()))
    model, data = Model(), loader(4)
    torch.manual_seed(0)
    timed(model, data, precision="bf16-mixed")
    state = torch.get_rng_state()
    torch.manual_seed(0)
    iter(data)  # it draws the one number that a fit without us would
    assert (seen[0]["precision_slowdown"] > 0, torch.equal(state, torch.get_rng_state())) == (True, True)


@pytest.mark.parametrize(
    ("kind", "options", "slowdown", "cause"),
    [
        (torch.float64, {}, 2, "double_precision"),
        (torch.float32, {"precision": "bf16-mixed"}, 8, "emulated_precision"),
        (torch.float32, {"precision": "bf16-mixed"}, 0.5, None),
    ],
)
def test_a_slow_precision_has_its_cost(kind, options, slowdown, cause, monkeypatch):
    class Large(Model):
        def loss(self, batch):
            CLOCK.ns += 500_000_000  # an operator, which a tracer takes for a tensor's
            return self.layer(batch.to(kind)).sum()

    monkeypatch.setattr(precision.Precision, "_time_product", lambda _, of: 1 if of is torch.float32 else slowdown)
    report = timed(Large().to(kind), loader(40), **options)
    found = [(each.evidence["causes"], each.severity, each.seconds_lost) for each in report.findings]
    assert found == ([([cause], "warning", pytest.approx(20 * (1 - 1 / slowdown), rel=0.01))] if cause else [])
    assert ("by computing in 32 bits" in verdict(report)) == bool(cause)


def test_compiling_that_takes_most_of_the_run_is_said_with_its_cost():
    model = Model(forward=25)
    model.layer = torch.compile(model.layer, backend=lambda graph, inputs: spend(3000) or graph)
    torch.compiler.reset()
    report = timed(model, loader(40))
    assert [(each.code, each.severity, each.seconds_lost) for each in report.findings] == [("slow-compile", "note", 3)]
    assert verdict(report).startswith("Most time can be won in compiling: about 3.00 s, 75% of the run")


def poll_memory(stop, pause):
    while not stop.is_set():
        sum(range(2000))
        pause and time.sleep(pause)


@pytest.mark.real_clock
@pytest.mark.parametrize("pause", [0, 0.05])
def test_a_busy_thread_and_its_function(pause, monkeypatch):
    # On a busy machine even a spinning thread gets little of a core.
    monkeypatch.setattr("lightning_steptime.diagnosis.threads._BUSY_SHARE", 0.1)

    class UntilEnough(Model):
        def loss(self, batch):
            self.trainer.should_stop = time.monotonic() > began + 2.5 and self.batches > 5
            return super().loss(batch)

    stop, began = threading.Event(), time.monotonic()
    thread = threading.Thread(target=poll_memory, args=(stop, pause), name="poller https://me:secret@host/?key=1")
    thread.start()
    try:
        report = timed(UntilEnough(), loader(50), max_epochs=-1)
    finally:
        stop.set()
        thread.join()
    found = [each.evidence for each in report.findings if each.code == "busy-thread"]
    expected = [] if pause else [("poller https://host/", "poll_memory")]
    assert [(each["name"], each["lines"][0]["function"]) for each in found] == expected
    assert ("CPU time by thread: training" in text(report)) == (not pause)


def test_what_the_run_was_and_where_its_record_is(capsys):
    report = timed(Model(forward=200), loader(12, size=8), timer=StepTimeCallback(), accumulate_grad_batches=4)
    out = " ".join(capsys.readouterr().out.split())
    assert "on the CPU in precision 32-true, with 1 thread and 0 loader workers." in out
    assert "An update has 32 samples: 4 batches of shape 8x4." in out
    assert "No record was kept: give the Trainer a logger" in out
    later = timed(Model(), timer=StepTimeCallback(), logger=pl.loggers.CSVLogger("logs"))
    assert f"The record is in {Path('logs/lightning_logs/version_0/steptime').resolve()}" in capsys.readouterr().out
    assert later.startup_seconds == report.startup_seconds == load_report("logs").startup_seconds > 0


def test_the_time_left_counts_validations_and_tokens_are_counted_without_padding():
    class Both(Masked, Validated):
        pass

    logger = Recording()
    model = Both(forward=lambda batches: 900 if batches == 1 else 10, validation=100)
    timed(model, padded(10), loader(4), logger=logger, log_every_n_steps=5, max_epochs=4)
    left = dict(logger.points["steptime/seconds_left"])
    assert (left[4], left[14], left[34]) == pytest.approx((0.35, 0.25 + 3 * 0.4, 0.05 + 0.4))
    assert logger.values("steptime/tokens_per_s")[1:] == pytest.approx([3400] * 7)
    timed(Model(forward=10), logger=(plain := Recording()), log_every_n_steps=2, max_epochs=-1, max_time={"seconds": 0})
    assert not {"steptime/seconds_left", "steptime/tokens_per_s"} & plain.points.keys()


class NVMLError(Exception):
    pass


def fake_nvml(reasons=0, clock=1400, limit=400, processes=None):
    def utilization(handle):
        callers.add(threading.current_thread().name)
        read.set()
        return SimpleNamespace(gpu=90)

    def by_process(handle, since):
        if None in processes.values():
            raise NVMLError
        return [SimpleNamespace(pid=pid, smUtil=share, timeStamp=since + 1) for pid, share in processes.items()]

    callers, read, processes = set(), threading.Event(), processes or {1: 90}
    answers = {
        "HandleByUUID": lambda uuid: uuid,
        "UtilizationRates": utilization,
        "CurrentClocksEventReasons": lambda handle: reasons,
        "ClockInfo": lambda handle, kind: clock,
        "MaxClockInfo": lambda handle, kind: 1400,
        "EnforcedPowerLimit": lambda handle: limit,
        "PowerManagementDefaultLimit": lambda handle: 400,
        "ComputeRunningProcesses": lambda handle: list(processes),
        "ProcessUtilization": by_process,
    }
    functions = {f"nvmlDeviceGet{name}": answer for name, answer in answers.items()}
    functions |= {"nvmlInit": lambda: None, "nvmlShutdown": lambda: None, "NVMLError": NVMLError, "NVML_CLOCK_SM": 1}
    assert [name for name in functions if not hasattr(pytest.importorskip("pynvml"), name)] == []
    return SimpleNamespace(**functions), callers, read


@pytest.mark.parametrize(
    ("card", "found"),
    [
        ({}, []),
        ({"reasons": 0x4, "clock": 900}, []),
        ({"reasons": 0x4, "clock": 700, "limit": 200}, [("gpu-throttled", "warning")]),
        ({"reasons": 0x20, "clock": 700}, [("gpu-throttled", "warning")]),
        ({"processes": {1: 45, 2: 45}}, [("gpu-shared", "warning")]),
        ({"processes": {1: 90, 2: 0}}, []),
        ({"processes": {1: None, 2: None}}, [("gpu-shared", "note")]),
    ],
)
def test_the_gpus_status(card, found, cuda, monkeypatch):
    class Waiting(OnGpu):
        def loss(self, batch):
            for _ in range(2 * (self.batches == 2)):  # the first reading has been added once the second begins
                read.clear()
                assert read.wait(60)
            cuda.launch(50)
            return super().loss(batch)

    nvml, callers, read = fake_nvml(**card)
    monkeypatch.setitem(sys.modules, "pynvml", nvml)
    monkeypatch.setattr(gpu_status, "POLL_S", 0.005)
    monkeypatch.setattr("lightning_steptime.base.device.Device.uuid", lambda self: "GPU-1")
    report = timed(Waiting(), loader(60), logger=(logger := Recording()), log_every_n_steps=20)
    assert [(each.code, each.severity) for each in report.findings] == found
    assert (logger.values("steptime/gpu_utilization"), callers) == (pytest.approx([90] * 3), {"lightning-steptime GPU"})


def test_without_a_driver_the_gpus_status_is_simply_absent(cuda, monkeypatch):
    monkeypatch.setattr("lightning_steptime.base.device.Device.uuid", lambda self: "GPU-no-such-card")
    assert "utilization" not in timed(OnGpu(forward=2)).device


@pytest.mark.parametrize("steps", [100, 160, 280])
def test_tensorboard_gets_one_run_with_a_picture_that_shows_the_change(steps):
    model = Model(forward=10, backward=lambda batches: 30 if batches > steps / 2 else 0)
    timed(model, loader(steps), logger=pl.loggers.TensorBoardLogger("logs"))
    [folder] = {path.parent for path in Path("logs").rglob("*tfevents*")}
    events = EventAccumulator(str(folder)).Reload()
    picture = events.Images("steptime/where_the_time_goes")[-1]
    pixels = np.array(Image.open(io.BytesIO(picture.encoded_image_string)))
    is_backward = (pixels[pixels.shape[0] // 2 :] == list(bytes.fromhex(COLOURS["backward"][1:]))).all(axis=2)
    assert is_backward.any(axis=0).argmax() / picture.width == pytest.approx(0.54, abs=0.02)
    assert "custom_scalars__config__" not in events.Tags()["tensors"]


def test_the_page_opens_with_the_verdict_and_the_plot_that_shows_it(cli):
    for folder, model in (("slow", Drawing(forward=20)), ("wrong", Model(linear(20), forward=20))):
        report = timed(model, loader(40), callbacks=[LRScheduleCheck()], timer=StepTimeCallback(dirpath=folder))
        assert (cli("report", folder, "--html", "page.html")[0], len(codes(report.findings))) == (0, 1)
        opening = Path("page.html").read_text().partition("<table")[0]
        assert ("learning rate" in re.search('<img alt="(.*?)"', opening)[1]) == (folder == "wrong")


@pytest.mark.parametrize("columns", [80, 120])
def test_runs_fits_the_terminal_and_shows_the_settings_that_differ(columns, cli, monkeypatch):
    for size, number_format in ((2, "32-true"), (8, "bf16-mixed")):
        model = Model(forward=30)
        model.save_hyperparameters({f"a_long_hyperparameter_{number}": size * number for number in range(1, 9)})
        timer = StepTimeCallback(summary=False, dirpath=f"sweep/{'deep/' * 12}{size}/{'long' * 9}{size}")
        timed(model, loader(40, ms=30, size=size), timer=timer, precision=number_format)
    monkeypatch.setenv("COLUMNS", str(columns))
    out = cli("runs", "sweep")[1]
    assert max(map(len, out.splitlines())) <= columns
    assert re.search(r"precision.*\n.* 32-true.*\n.* bf16-mixed", out), out
    assert re.search(r"batch_size.*\n.* 2\b.*\n.* 8\b", out), out
