"""Many runs at once, the hyperparameters that tell them apart, and a report in a notebook."""

import enum
import gzip
import json
import shutil
import subprocess
import sys
from argparse import Namespace
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
import torch

from lightning_steptime import Report, StepTimeCallback, load_report, load_reports

from harness import Model, loader, make_trainer, pl, timed
from launch import ROOT
from records import made_up_rows, write_record

MARKUP = "<script>alert(1)</script>\x1b[2J"


@pytest.fixture
def sweep():
    for started, name, workers, waits in ((300, "a", 0, 30), (200, "b", 0, 20), (100, "c/1/2/3/4/5/6", 4, 0)):
        rows = made_up_rows(extra=lambda step, waits=waits: {"data": waits})
        hparams = {"workers": workers, "lr": 0.1, "tag": MARKUP if waits == 20 else "plain"}
        write_record(f"sweep/{name}/steptime", rows, started=started, hparams=hparams)
    return "sweep"


def test_every_run_is_read_oldest_first(sweep):
    reports = load_reports(sweep)
    assert [report.started for report in reports] == [100, 200, 300]
    assert reports == [load_report(report.record) for report in reports]


def test_the_newest_run_is_found_however_deep_it_lies(sweep):
    write_record("sweep/2026-01-01/12-00-00/lightning_logs/version_0/steptime", made_up_rows(), started=400)
    assert load_report(sweep).started == 400


def test_the_table_and_its_causes(sweep, cli, monkeypatch):
    monkeypatch.setenv("COLUMNS", "140")
    status, out, err = cli("runs", sweep)
    _, table, causes = out.split("\n\n")
    header, *rows = table.splitlines()
    assert (status, err, "\x1b" in out) == (0, "", False)
    assert header.split()[:7] == ["run", "ending", "steps", "step", "samples/s", "lost", "finding"]
    assert header.split()[-2:] == ["workers", "tag"]
    assert [(row.split()[0], "input-bound" in row) for row in rows] == [
        ("c/1/2/3/4/5/6", False),
        ("b", True),
        ("a", True),
    ]
    data = json.loads(cli("runs", sweep, "--json")[1])
    (cause,) = data["causes"]
    assert (cause["code"], cause["runs"], data["differing_hparams"]) == ("input-bound", 2, ["workers", "tag"])
    assert cause["seconds_lost"] == sum(run["seconds_lost"] for run in data["runs"]) == pytest.approx(20, rel=0.03)
    assert causes.startswith(
        f"What to fix first\n  input-bound: about {cause['seconds_lost']:.1f} s in 2 runs\n    Fix for a:"
    )


@pytest.mark.parametrize("facts", [None, {"started": "noon"}, {"hparams": 3}, {"world_size": "two"}])
def test_a_damaged_record_is_one_row(facts, sweep, cli):
    write_record("sweep/d", made_up_rows(5), **facts or {})
    if facts is None:
        next(Path("sweep/d").iterdir()).write_bytes(b"no gzip")
    status, out, _ = cli("runs", sweep)
    row = next(line for line in out.splitlines() if line.startswith("d "))
    assert (status, row.split()[1], "The record of d is" in out) == (0, "unreadable", True)
    assert [report.ending for report in load_reports(sweep)] == ["unreadable", *["complete"] * 3]


def test_a_record_with_damage_in_the_middle_gives_what_came_before(cli):
    (file,) = Path(write_record("run", made_up_rows(3000))).iterdir()
    lines = gzip.decompress(file.read_bytes()).splitlines(keepends=True)
    file.write_bytes(gzip.compress(b"".join([*lines[:4], b"rubbish\n", *lines[4:]])))
    assert "no end, damaged    199" in cli("runs", "run")[1]


def test_stages_and_older_records(cli, refused):
    shutil.copytree(ROOT / "tests/samples/format-1", "all/old")
    trainer = make_trainer(StepTimeCallback(dirpath="all/new"))
    trainer.fit(Model(), loader())
    trainer.fit_loop.max_epochs = 2
    trainer.fit(Model(), loader())
    assert [report.steps for report in load_reports("all")] == [120, 4, 4]
    assert [line.split("  ")[0] for line in cli("runs", "all")[1].splitlines()[3:6]] == ["old", "new fit0", "new fit1"]
    assert "holds no record of test" in refused("runs", "all", "--stage", "test")


def test_many_runs_need_no_torch(sweep):
    code = "import sys, lightning_steptime.cli as c; c.main(['runs', 'sweep']); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, check=False).returncode == 0


class Kind(str, enum.Enum):
    SMALL = "small"


KEPT = {"lr": 1e-3, "bias": True, "name": "bert-base", "max_tokens": 9, "key_dim": 8, "tokenizer": "bpe"}
WORDS = ["AdamW", "ReLU", "resnet50", "bert-base-uncased", "16-mixed", "ViT-B-16", "CosineAnnealingLR", "1e-3", ""]
KEPT |= {f"word_{number}": word for number, word in enumerate(WORDS)}
MADE_UP_SECRETS = [
    "Server=h;Pwd=hunter2",
    "me:hunter2@host",
    "me/hunter2",
    "https://hooks.example/T0/hunter2",
    "Bearer hunter2",
    "hunter2!",
    "AKIAIOSFODNN7EXAMPLE",
    "a3f9c2e81b7d",
    "qZxKwPmTvBnR",
    "abcd-efgh-ijkl-mnop",
    "123e4567-e89b-12d3-a456-426614174000",
    "aHVudGVyMg==",
    "4111111111111111",
]
LEFT_OUT = {
    **dict.fromkeys(("api_key", "hfToken", "DB_PASSWORD", "client_secret", "auth", "wandbkey", "tokens"), "hunter2"),
    **{f"value_{number}": secret for number, secret in enumerate(MADE_UP_SECRETS)},
    "mixture": {"s3://me:hunter2@bucket": 0.5, "ab" * 17: 0.5},
    "pin": 1234,
    "url": "s3://me:hunter2@bucket",
    "link": "https://a.b/c?s=hunter2",
    "hub": "hf_" + "ab" * 17,
    "prompt": "a " * 80,
    "weights": torch.ones(2),
    "sizes": [1, 2],
    "nothing": None,
    "huge": 10**5000,
    "credentials": {"user": "hunter2"},
}


def test_which_hyperparameters_are_stored():
    model = Model()
    converted = {"optim": Namespace(decay=np.float32(0.5), password="hunter2"), "clip": np.inf, "kind": Kind.SMALL}
    model.hparams.update(KEPT | LEFT_OUT | converted)
    report = timed(model, timer=StepTimeCallback(dirpath="record"))
    assert (
        report.hparams == load_report("record").hparams == KEPT | {"optim.decay": 0.5, "clip": "inf", "kind": "small"}
    )
    assert b"hunter2" not in gzip.decompress(next(Path("record").iterdir()).read_bytes())


def test_a_data_modules_hyperparameters_count_too():
    class Data(pl.LightningDataModule):
        def __init__(self, batch_size):
            super().__init__()
            self.save_hyperparameters()

        def train_dataloader(self):
            return loader()

    timer = StepTimeCallback()
    make_trainer(timer).fit(Model(), datamodule=Data(32))
    assert timer.report().hparams == {"batch_size": 32}


@pytest.mark.parametrize(
    ("options", "stored"), [({}, ["width", "site"]), ({"logger": False}, []), ({"ignore": "site"}, ["width"])]
)
def test_what_lightning_is_told_not_to_log_is_not_stored(options, stored):
    class Saving(Model):
        def __init__(self, width=3, site="clinic"):
            super().__init__()
            self.save_hyperparameters("width", *["site"] * ("ignore" not in options), **options)

    class Data(pl.LightningDataModule):
        def __init__(self, site="clinic"):
            super().__init__()
            self.save_hyperparameters(**options)

        def train_dataloader(self):
            return loader()

    timer = StepTimeCallback()
    make_trainer(timer).fit(Saving(), datamodule=Data())
    assert sorted(timer.report().hparams) == sorted(stored)


class Parsed(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(dict(attributes))

    def handle_data(self, text):
        self.text += text


def test_a_report_in_a_notebook():
    rows = made_up_rows(extra=lambda step: {"data": 30, f"section/{MARKUP}\ud800": 1})
    report = load_report(write_record("record", rows))
    page = Parsed(report._repr_html_().encode().decode())
    assert page.tags <= {"div", "b", "table", "thead", "tbody", "tr", "th", "td"}
    assert page.attributes == {"style", "class"}
    for shown in ("1 problem found: input-bound.", report.findings[0].fix, "backward", "<script>alert(1)</script>"):
        assert shown in page.text
    assert repr(report) == "<Report: 400 steps in 19.7 s; input-bound>"


def test_the_report_of_no_run_in_a_notebook():
    assert "No step was timed." in Report()._repr_html_()


def test_a_run_that_crashed_is_not_said_to_have_no_problem(cli):
    write_record("sweep/a/steptime", made_up_rows())
    assert cli("runs", "sweep")[1].endswith("No problem found.\n")
    write_record("sweep/b/steptime", made_up_rows(), ending="ValueError")
    assert cli("runs", "sweep")[1].endswith("1 run did not finish or cannot be read.\n")
