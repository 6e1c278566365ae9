import json
import math
import random
from pathlib import Path

import pytest
import torch
from torch.utils.tensorboard import SummaryWriter

from lightning_steptime import StepTimeCallback

from draws import seeds
from harness import Model, loader, make_trainer, pl
from schedules import linear, linear_factor

INTENDED = ["--schedule", "linear", "--lr", "1e-4", "--total-steps", 54_530, "--warmup-steps", 545]
HALVED = {100: 3.676470441860147e-05, 200: 7.352940883720294e-05, 300: 9.989627142203972e-05}


def curve(total=54_530, warmup=545, steps=range(49, 54_530, 50), lr=1e-4, shift=0):
    return {step: lr * linear_factor(total, warmup)(step + shift) for step in steps}


def as_csv(points, header="step,lr"):
    return "\n".join([header, *(f"{step},{lr!r}" for step, lr in points.items())]) + "\n"


def events(points, folder="run", tag="train/learning_rate", suffix=""):
    with SummaryWriter(folder, filename_suffix=suffix) as writer:
        for step, lr in points.items():
            writer.add_scalar(tag, lr, step)
            writer.add_scalar("loss", 1.0, step)
    return folder


@pytest.fixture
def audit(cli):
    def run(log, *options, intended=INTENDED):
        if isinstance(log, dict | bytes):
            Path("log.csv").write_bytes(log if isinstance(log, bytes) else as_csv(log).encode())
            log = "log.csv"
        status, out, err = cli("audit-lr", log, *intended, *options, "--json")
        findings = json.loads(out)["findings"]
        is_wrong = any(finding["severity"] != "note" for finding in findings)
        is_undecided = any("too_few_points" in finding["evidence"]["causes"] for finding in findings)
        assert (status, err) == (1 if is_wrong else 3 * is_undecided, "")
        return findings

    return run


@pytest.mark.parametrize(
    ("options", "causes"), [([], ["world_size"]), (["--world-size", 2], ["world_size"]), (["--world-size", 8], [])]
)
def test_the_halved_schedule_from_three_points(audit, options, causes):
    [finding] = audit(HALVED, *options)
    assert (finding["code"], finding["evidence"]["speed"], finding["evidence"]["causes"]) == (
        "lr-mismatch",
        2.0,
        causes,
    )


@pytest.mark.parametrize("shift", [-1, 0, 1])
def test_the_same_curve_in_float32_on_any_axis(audit, shift):
    assert audit(events(curve(shift=shift))) == []


@pytest.mark.parametrize("speed", [1 / 64, 1 / 4, 1 / 1.5, 1.25, 3, 8])
def test_another_speed(audit, speed):
    [finding] = audit(curve(int(54_530 / speed), int(545 / speed)))
    assert finding["evidence"]["speed"] == pytest.approx(speed, rel=0.005)


def test_a_fixed_warm_up_with_a_wrong_total(audit):
    evidence = audit(curve(27_265), "--world-size", 2)[0]["evidence"]
    assert (evidence["total_steps"], evidence["causes"]) == (pytest.approx(27_265, rel=0.01), ["world_size"])


def test_a_schedule_stepped_once_an_epoch(audit):
    stairs = {step: 1e-4 * linear_factor(54_530, 545)(step // 500) for step in range(0, 54_530, 50)}
    assert audit(stairs)[0]["evidence"]["causes"] == ["interval"]


def test_something_else(audit):
    assert audit(curve(lr=2e-4))[0]["evidence"]["scale"] == pytest.approx(2)
    assert "not the intended curve at any speed" in audit(curve(warmup=5000))[0]["message"]
    assert audit(dict.fromkeys(range(500), 0.0))[0]["severity"] == "warning"


@pytest.mark.parametrize("steps", [[30_000], [100, 200, 300]])
def test_points_that_cannot_decide_are_no_pass(audit, steps):
    assert [finding["code"] for finding in audit(curve(steps=steps))] == ["lr-not-checked"]


@pytest.mark.parametrize(
    ("name", "make", "warmup"),
    [
        ("cosine", lambda o: torch.optim.lr_scheduler.CosineAnnealingLR(o, 100), []),
        ("one-cycle", lambda o: torch.optim.lr_scheduler.OneCycleLR(o, 0.1, 100), []),
        (
            "one-cycle",
            lambda o: torch.optim.lr_scheduler.OneCycleLR(o, 0.1, 100, pct_start=0.1),
            ["--warmup-steps", 10],
        ),
        ("constant", lambda o: torch.optim.lr_scheduler.LambdaLR(o, lambda s: min(1, s / 10)), ["--warmup-steps", 10]),
        ("linear", linear(100), []),
    ],
)
def test_real_runs_logs(audit, name, make, warmup):
    loggers = [pl.loggers.TensorBoardLogger("board"), pl.loggers.CSVLogger("table")]
    callbacks = [StepTimeCallback(), pl.callbacks.LearningRateMonitor(log_momentum=True)]
    make_trainer(*callbacks, logger=loggers, log_every_n_steps=3).fit(Model(make), loader(99))
    intended = ["--schedule", name, "--lr", 0.1, "--total-steps", 100, *warmup]
    assert audit("board", intended=intended) == audit("table", intended=intended) == []


def test_steps_repeated_after_a_restart(audit):
    events(curve(steps=range(0, 3000, 50), lr=5e-4), suffix="a")
    assert audit(events(curve(steps=range(0, 9000, 50)), suffix="b")) == []


def test_a_truncated_event_file(audit):
    [path] = Path(events(curve(27_265, 272))).iterdir()
    path.write_bytes(path.read_bytes()[:40_001])
    mismatch, note = audit("run")
    assert (mismatch["evidence"]["speed"], "truncated" in note["message"]) == (2, True)


PLAIN = as_csv(curve(steps=range(0, 54_530, 500)))
SPREADSHEETS = {
    "bom": PLAIN.encode("utf-8-sig"),
    "utf-16 with tabs": PLAIN.replace(",", "\t").encode("utf-16"),
    "semicolons and decimal commas": PLAIN.replace(",", ";").replace(".", ",").encode(),
    "letter case and CRLF": PLAIN.upper().replace("\n", "\r\n").encode(),
    "title and blank rows": ("My run,\n,\n\n" + PLAIN.replace("\n", "\n,\n", 3)).encode(),
    "three digits": "\n".join(["Step,LR", *(f"{s},{lr:.2E}" for s, lr in curve().items())]).encode(),
    "two digits": "\n".join(["Step,LR", *(f"{s},{lr:.1e}" for s, lr in curve().items())]).encode(),
    "six decimals": "\n".join(["Step,LR", *(f"{s},{lr:.6f}" for s, lr in curve().items())]).encode(),
    "thousands": "\n".join(["step;lr", *(f"{s:,};{lr}" for s, lr in curve().items())]).encode(),
    "TensorBoard's export": "\n".join(
        ["Wall time,Step,Value", *(f"1.7e9,{s},{lr}" for s, lr in curve().items())]
    ).encode(),
    "W&B's export": "\n".join(
        [
            '"trainer/global_step","run-1 - _step","run-1 - lr-AdamW","run-1 - lr-AdamW__MIN"',
            *(f'"{s}","1","{lr}","0"' for s, lr in curve().items()),
        ]
    ).encode(),
}


@pytest.mark.parametrize("name", SPREADSHEETS)
def test_files_as_users_save_them(audit, name):
    assert audit(SPREADSHEETS[name]) == []


def test_several_series_are_listed_for_tag(audit, refused):
    Path("two.csv").write_text(
        "step,lr-Adam/pg1,lr-Adam/pg2\n" + "".join(f"{s},{lr},{lr / 2}\n" for s, lr in curve().items())
    )
    assert "--tag: lr-Adam/pg1, lr-Adam/pg2" in refused("audit-lr", "two.csv", *INTENDED)
    assert audit("two.csv", "--tag", "lr-adam/pg1") == []


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("step,loss\n1,2\n", "has no LR series. Choose one with --tag: loss"),
        ("step,lr\n1,fast\n", "line 2: 'fast' in column 'lr' is not a number"),
        ("step,lr\n1,0,001\n", "line 2: more cells"),
        ("step;lr\n1.000;0,1\n2.000;0,1\n", "thousands separator"),
        ("", "no header"),
        ("\0\1\2", "neither a CSV"),
    ],
)
def test_bad_logs(refused, content, cause):
    Path("log.csv").write_text(content)
    assert cause in refused("audit-lr", "log.csv", *INTENDED)


def test_bad_paths_and_options(refused):
    with open("huge.csv", "wb") as file:
        file.truncate(3 * 10**9)
    Path("empty").mkdir()
    assert "the limit is 2 GB" in refused("audit-lr", "huge.csv", *INTENDED)
    assert "does not exist" in refused("audit-lr", "nowhere", *INTENDED)
    assert "holds no" in refused("audit-lr", "empty", *INTENDED)
    assert "'nan' is not a positive number" in refused("audit-lr", "huge.csv", *INTENDED, "--lr", "nan")
    assert "must be less than" in refused("audit-lr", events(HALVED), *INTENDED, "--warmup-steps", 10**6)


def test_the_plot(audit):
    audit(HALVED, "--plot", "curve.svg")
    assert "intended" in Path("curve.svg").read_text()


@pytest.mark.parametrize("seed", seeds(60))
def test_a_mangled_log_gives_a_verdict_or_a_clear_error(seed, cli, capped):
    draw = random.Random(seed)
    path = next(Path(events(HALVED)).iterdir()) if seed % 3 == 0 else Path("log.csv")
    data = bytearray(path.read_bytes() if path.exists() else as_csv(HALVED).encode())
    for _ in range(draw.randint(1, 3)):
        at = draw.randrange(len(data))
        data[at : at + draw.randint(0, 3)] = draw.choice(
            [b",", b'"', b"\n", b"e99", b"-", b"9" * 30, b"\xff", b"", b"inf"]
        )
    path.write_bytes(data)
    status, out, err = cli("audit-lr", path, *INTENDED, "--json")
    assert (status == 2 and err.count("\n") == 1) or (not err and "findings" in json.loads(out))


@pytest.mark.parametrize(("steps", "verdict", "status"), [([100], "undecided", 3), (range(0, 54_530, 50), "pass", 0)])
def test_a_script_can_tell_undecided_from_a_pass(steps, verdict, status, cli):
    Path("log.csv").write_text(as_csv(curve(steps=steps)))
    lenient, strict = (cli("audit-lr", "log.csv", *INTENDED, "--json", *more) for more in ([], ["--strict"]))
    assert (lenient[0], json.loads(lenient[1])["verdict"], strict[0]) == (status, verdict, status)


def test_too_few_points_for_a_shape_are_no_pass(cli):
    Path("log.csv").write_text(as_csv(HALVED))
    status, out, _ = cli("audit-lr", "log.csv")
    assert (status, out.splitlines()[-1]) == (3, "Undecided: nothing could be checked.")


def test_a_truncated_log_that_fits_passes_unless_strict(cli):
    [path] = Path(events(curve())).iterdir()
    path.write_bytes(path.read_bytes()[:40_001])
    assert [cli("audit-lr", "run", *INTENDED, *more)[0] for more in ([], ["--strict"])] == [0, 3]


def by_epoch(epochs=10, t_max=10):
    optimizer = torch.optim.SGD([torch.ones(1)], 0.1)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, t_max)
    return [
        scheduler.get_last_lr()[0] if not epoch else scheduler.step() or scheduler.get_last_lr()[0]
        for epoch in range(epochs)
    ]


def write_csv(header, rows):
    Path("log.csv").write_text("\n".join([header, *(f"{x},{lr!r}" for x, lr in rows)]))
    return "log.csv"


COSINE = ("--schedule", "cosine", "--lr", 0.1, "--total-steps")


@pytest.mark.parametrize("path", ["output", "output/checkpoint-200/trainer_state.json"])
def test_hugging_faces_trainer_state(path, cli, refused):
    def write(last, length):
        history = [
            {"epoch": 0.1, "learning_rate": 1e-3 * max(0, 1 - (step - 1) / length), "step": step}
            for step in range(10, last + 1, 10)
        ]
        state = {"log_history": [*history, {"eval_loss": 1.0, "step": last}], "max_steps": 200}
        Path(f"output/checkpoint-{last}").mkdir(parents=True, exist_ok=True)
        Path(f"output/checkpoint-{last}/trainer_state.json").write_text(json.dumps(state), encoding="utf-8-sig")

    write(90, 200)
    for length, status in ((200, 0), (100, 1)):
        write(200, length)
        result = cli("audit-lr", path, "--schedule", "linear", "--lr", 1e-3)
        assert (result[0], "20 points, at steps 10 to 200" in result[1]) == (status, True)
    for content, words in (("{", "not valid JSON"), ('{"lr": 1}', "no `log_history`")):
        Path("other.json").write_text(content)
        assert words in refused("audit-lr", "other.json")


@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize("total", [10, 320])
def test_a_log_by_epoch(first, total, cli):
    status, out, _ = cli("audit-lr", write_csv("epoch,lr", enumerate(by_epoch(), first)), *COSINE, total)
    assert (status, f"at epochs {first} to {first + 9}" in out) == (0, True), out
    assert cli("audit-lr", write_csv("epoch,lr", enumerate(by_epoch(t_max=5), first)), *COSINE, total)[0] == 1


@pytest.mark.parametrize("every", [1, 7, 32])
@pytest.mark.parametrize(
    ("t_max", "total", "status"), [(10, 10, 0), (10, 320, 0), (320, 320, 1), (5, 10, 1), (20, 10, 1)]
)
def test_a_cosine_that_is_stepped_by_epoch(every, t_max, total, status, cli):
    lrs = by_epoch(t_max=t_max)
    log = write_csv("step,lr", [(step, lrs[step // 32]) for step in range(0, 320, every)])
    assert cli("audit-lr", log, *COSINE, total)[0] == status


@pytest.mark.parametrize(("floor", "offset"), [(0.002, 0), (0.01, 1)])
def test_a_cosine_with_a_floor(floor, offset, cli, refused):
    def lr(step):
        if step < 100:
            return 0.1 * (step + offset) / (100 + offset)
        return floor + (0.1 - floor) * (1 + math.cos(math.pi * min(1, (step - 100) / 900))) / 2

    command = ["audit-lr", write_csv("iter,lr", [(step, lr(step)) for step in range(0, 1050, 10)]), *COSINE, 1000]
    command += ["--warmup-steps", 100]
    assert cli(*command, "--min-lr", floor)[0] == 0
    for wrong in ([], ["--min-lr", 0.03]):
        status, out, _ = cli(*command, *wrong)
        assert (status, f"decays to {floor}," in " ".join(out.split()), f"--min-lr {floor}." in out) == (1, True, True)
    assert "less than --lr" in refused(*command, "--min-lr", 1)


def test_stairs_are_no_excuse_for_a_schedule_that_stands_still_or_is_too_long(audit):
    [finding] = audit(dict.fromkeys(range(0, 20_001, 50), 0.1), intended=[*COSINE, 90_000])
    assert finding["code"] == "lr-mismatch"
    four_times_as_long = curve(total=4000, warmup=0, steps=range(100, 4000, 100))
    [finding] = audit(four_times_as_long, intended=["--schedule", "linear", "--lr", 1e-4, "--total-steps", 1000])
    assert (finding["evidence"]["speed"], finding["evidence"]["causes"]) == (0.25, ["world_size"])


@pytest.mark.parametrize(("total", "status"), [(10, 0), (30, 1), (320, 3)])
def test_the_length_of_a_log_by_epoch_is_checked_in_epochs_only(total, status, cli):
    assert cli("audit-lr", write_csv("epoch,lr", enumerate(by_epoch())), *COSINE, total, "--strict")[0] == status


@pytest.mark.parametrize("intended", [INTENDED, []])
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_an_lr_that_is_no_number(value, intended, audit):
    findings = audit(events(curve() | {54_499: value, 54_449: value}), intended=intended)
    assert [(each["code"], "step 54,449" in each["message"]) for each in findings] == [("lr-explodes", True)]


def with_loss_rows(points, no_value):
    return (
        "step,lr,loss\n" + "".join(f"{at},{lr},{no_value}\n{at},{no_value},1\n" for at, lr in points.items())
    ).encode()


@pytest.mark.parametrize("value", ["nan", "NaN", "inf", "-inf", "Infinity"])
def test_an_lr_that_is_no_number_in_a_csv_file(value, audit):
    findings = audit(with_loss_rows(curve() | {54_499: value, 54_449: value}, no_value=""))
    assert [(each["code"], "step 54,449" in each["message"]) for each in findings] == [("lr-explodes", True)]


@pytest.mark.parametrize("cut_row", [b"", b"54529,"])
def test_nan_in_place_of_every_empty_cell_is_no_lr(cut_row, audit):
    assert audit(with_loss_rows(curve(), no_value="NaN") + cut_row) == []
