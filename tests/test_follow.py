"""`report --follow`. The record grows, and time passes, only while the follower sleeps."""

import json
import os
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import fsspec
import pytest

from lightning_steptime import load_report
from lightning_steptime.cli import follow
from lightning_steptime.record.decoder import Decoder
from lightning_steptime.record.digest import to_columns
from lightning_steptime.record.process import name_process

from records import RecordWriter, made_up_facts, made_up_rows, write_record

ROWS = made_up_rows(400, extra=lambda step: {"data": 80} if step >= 300 else {})
MEMORY = {"steps": 1, "epoch": 0, "seconds": 1, "shapes": 1, "host": 2e9, "workers": 1e9}


@pytest.fixture
def meanwhile(monkeypatch):
    """Takes a generator that runs up to its first `yield` now, and on to the next whenever the follower sleeps."""
    clock = SimpleNamespace(now=0)

    def start(events):
        def sleep(seconds):
            clock.now += seconds
            assert clock.now < 2000, "it never ends"
            next(events, None)

        next(events)
        monkeypatch.setattr(
            follow, "time", SimpleNamespace(monotonic=lambda: clock.now, time=lambda: 5000, sleep=sleep)
        )
        return clock

    return start


def job(folder="record", ends=True, rank=0, **facts):
    write = RecordWriter(folder, "fit0-ab", rank).write
    write(made_up_facts(rank=rank, steps_planned={"run": 1000}, memory_now=MEMORY, **facts), {})
    yield
    for start, stop in ((0, 201), (201, 301), (301, 351), (351, 401)):
        write({}, {}, unsaved=to_columns(ROWS[start : start + 20]))
        yield
        write({}, to_columns(ROWS[start:stop]))
        yield
    if ends:
        write({"ending": "complete"}, {}, last=True)


@pytest.mark.parametrize("folder", ["record", "memory://followed"])
def test_plain_updates_and_then_the_summary(folder, meanwhile, cli, monkeypatch):
    fed = []
    feed = Decoder.feed
    monkeypatch.setattr(Decoder, "feed", lambda self, data: fed.append(len(data)) or feed(self, data))
    meanwhile(job(folder))
    status, out, err = cli("report", folder, "--follow")
    filesystem, path = fsspec.core.url_to_fs(folder)
    assert 0 <= sum(fed) - filesystem.du(path) < 500  # finding the run reads its first chunk
    assert (status, err, "\x1b" in out) == (0, "", False)
    updates, _, summary = out.partition("\n\n")
    assert summary == f"{load_report(folder)}\n"
    assert re.search(
        r"^400 of 1,000 steps in 15.7 s, epoch 3; about 59.\d s left. Recent steps: 9\d.\d ms, against 39.\d ms over "
        r"the run. LR: 0.0025 \(SGD\). Memory: 3.00 GB on the host.$",
        updates,
        re.MULTILINE,
    )
    warnings = re.findall(r"^WARNING (\S+):", updates, re.MULTILINE)
    assert len(warnings) == len(set(warnings)) > 0
    assert updates.index("WARNING") > updates.index("300 of 1,000")


@pytest.mark.parametrize("rows", [50, 8])
def test_a_terminal_is_redrawn_within_its_size(rows, meanwhile, cli, monkeypatch, capsys):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    for name, value in (("TERM", "xterm"), ("COLUMNS", "60"), ("LINES", str(rows))):
        monkeypatch.setenv(name, value)
    meanwhile(job())
    *frames, last = cli("report", "record", "--follow")[1].split("\r")[1:]
    heights = [frame.count("\n") for frame in frames]
    ups = [int(re.match(r"\x1b\[(\d+)A", frame)[1]) for frame in (*frames[1:], last)]
    assert (ups, max(heights) < rows) == (heights, True)
    assert max(len(line) for frame in frames for line in re.sub(r"\x1b\[\d*\w", "", frame).splitlines()) <= 60
    assert re.search(r"last 50 steps +whole run\n.*step +9\d.\d ms +39.\d ms", frames[-1])
    assert last.endswith(f"{load_report('record')}\n")


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
@pytest.mark.parametrize(
    ("facts", "ending", "seconds"),
    [
        (lambda: {"process": name_process(os.getpid()) + "0"}, "killed", 3),
        (lambda: {"written": 4990}, "killed or still running", 600),
        (lambda: {"written": 10}, "killed or still running", 3),
    ],
    ids=["killed", "elsewhere", "long ago"],
)
def test_a_run_without_an_end(facts, ending, seconds, meanwhile, cli):
    clock = meanwhile(job(ends=False, **facts()))
    status, out, _ = cli("report", "record", "--follow", "--json")
    assert (status, json.loads(out)["ending"], json.loads(out)["steps"]) == (0, ending, 400)
    assert clock.now == pytest.approx(4 + seconds, abs=1)


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_a_silent_run_that_lives_is_followed_until_ctrl_c(meanwhile, cli):
    def events():
        yield from job(ends=False, process=name_process(os.getpid()), written=10)
        yield from range(1500)
        raise KeyboardInterrupt

    clock = meanwhile(events())
    status, _, err = cli("report", "record", "--follow")
    assert (status, err.strip(), clock.now > 700) == (0, "", True)


def test_a_file_that_is_removed_and_begun_again(meanwhile, cli):
    def events():
        for number, _ in enumerate(job()):
            if number == 2:
                Path("record/fit0-ab-rank0.jsonl.gz").unlink()
                yield
            yield

    meanwhile(events())
    report = json.loads(cli("report", "record", "--follow", "--json")[1])
    assert (report, report["steps"]) == (load_report("record").to_dict(), 200)


def test_a_rank_that_begins_later(meanwhile, cli):
    def events():
        lead = job(world_size=2)
        yield next(lead)
        yield from zip(job(rank=1, world_size=2), lead, strict=False)

    meanwhile(events())
    report = json.loads(cli("report", "record", "--follow", "--json", "--csv", "steps.csv")[1])
    assert [rank["steps"] for rank in report["ranks"]] == [400, 400]
    assert len(Path("steps.csv").read_text().splitlines()) == 401


def test_a_finished_run_and_no_run(cli, refused):
    write_record("record", ROWS)
    assert cli("report", "record", "--follow") == cli("report", "record")
    Path("fit0-ab-rank0.jsonl.gz").write_text("words")
    assert "not a lightning-steptime record" in refused("report", "fit0-ab-rank0.jsonl.gz", "--follow")
