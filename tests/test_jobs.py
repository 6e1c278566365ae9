"""A job over its restarts. Each attempt is a real process, whose wall clock follows the hand-advanced one."""

import json
import os
import random
import shutil
import signal
import time
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lightning_steptime import StepTimeCallback, load_report

from harness import CLOCK, Model, let_the_record_catch_up, loader, make_trainer, pl, spend, timed
from launch import ROOT, forked, free_port, python
from records import made_up_rows, write_record

NOON = 1_800_000_000


class Failing(Model):
    """A step takes 3 s, so that each is on disk before the next, and a checkpoint 1 s."""

    def __init__(self, at, how, seed):
        super().__init__(forward=3000)
        self.at, self.how = at, how
        torch.nn.init.constant_(self.layer.bias, seed)

    def on_train_batch_start(self, batch, batch_idx):
        if self.global_step == self.at:
            let_the_record_catch_up()
            os.kill(os.getpid(), self.how)

    def on_save_checkpoint(self, checkpoint):
        spend(1000)


def attempt(start, resume=None, at=None, how=signal.SIGKILL, folder="saved", seed=0, data_ms=0, steps=60):
    def fit():
        CLOCK.ns, time.time = 0, lambda: NOON + start + CLOCK.ns / 1e9
        saving = pl.callbacks.ModelCheckpoint(folder, "{step}", every_n_train_steps=20, save_top_k=-1)
        timer, logger = StepTimeCallback(ignore=["clock-jump"]), pl.loggers.TensorBoardLogger("logs")
        trainer = make_trainer(timer, saving, logger=logger, enable_checkpointing=True, max_epochs=-1, max_steps=steps)
        try:
            trainer.fit(Failing(at, how, seed), loader(100, ms=data_ms), ckpt_path=resume)
        except SystemExit:
            return 143
        return 0

    status, _, err = forked(fit)
    assert status == (0 if at is None else -9 if how == signal.SIGKILL else 143), err


@pytest.fixture
def job(cli):
    def read(path="logs"):
        status, out, _ = cli("report", path, "--job", "--json")
        job = json.loads(out)
        assert (status, list(job["seconds"])) == (0, ["useful", "repeated", "overhead", "down"])
        assert sum(job["seconds"].values()) == pytest.approx(job["wall_seconds"])
        return job

    return read


def column(job, name):
    return [attempt[name] for attempt in job["attempts"]]


def test_a_job_that_was_killed_and_then_terminated(job, cli):
    attempt(0, at=38, data_ms=2000)
    attempt(300, "saved/step=20.ckpt", at=45, how=signal.SIGTERM)
    attempt(500, "saved/step=40.ckpt")
    whole = job()
    assert column(whole, "ending") == ["killed", "SIGTERM", "complete"]
    assert column(whole, "repeated_steps") == [18, 6, 0]
    assert whole["seconds"] == pytest.approx(
        {"useful": 20 * 5 - 2 + 40 * 3, "repeated": 18 * 5 + 6 * 3, "overhead": 2 + 3, "down": 109 + 121}
    )
    assert whole["wall_seconds"] == pytest.approx(561)
    assert [[finding["code"] for finding in each] for each in column(whole, "findings")] == [["input-bound"], [], []]
    best = whole["checkpoint_interval"]
    assert best["seconds"] == pytest.approx((2 * 1 * 326 / 2) ** 0.5, abs=2)
    assert best["expected_loss"] < best["loss"] == pytest.approx(111)

    text = cli("report", "logs", "--job", "--html", "page.html")[1]
    assert text.startswith("lightning-steptime: 3 attempts in 561 s, goodput 39%")
    assert max(map(len, text.splitlines())) <= 80
    assert Path("page.html").read_text().count('class="attempt"') == 3

    killed = load_report("logs/lightning_logs/version_0")
    assert (killed.host, killed.last_written) == (os.uname().nodename, pytest.approx(NOON + 191))
    assert f"last written at 2027-01-15 08:03:11 UTC, on {killed.host}" in " ".join(killed.notes)
    events = EventAccumulator("logs/lightning_logs/version_0").Reload()
    assert b"WARNING input-bound" in events.Tensors("steptime/findings/text_summary")[0].tensor_proto.string_val[0]


def test_unrelated_fits_are_not_joined_and_a_moved_checkpoint_is_known(job):
    attempt(0, at=30, seed=1, folder="first")
    attempt(200, at=30, seed=2, folder="second")
    assert column(job(), "ending") == ["killed"]
    shutil.move("first/step=20.ckpt", "moved.ckpt")
    attempt(400, "moved.ckpt", steps=25)
    assert column(job(), "started") == [NOON, NOON + 400]
    [alone] = job("logs/lightning_logs/version_2")["attempts"]
    assert "moved.ckpt, and no one fit here" in alone["notes"][0]


def test_an_attempt_that_saved_nothing_is_all_repeated_and_another_experiment_is_left_out(job):
    attempt(0, at=25)
    attempt(100, "saved/step=20.ckpt", steps=30, folder="other")
    attempt(200, "saved/step=20.ckpt", at=29)
    attempt(300, "saved/step=20.ckpt", steps=30)
    whole = job()
    assert (column(whole, "started"), column(whole, "repeated_steps")) == ([NOON, NOON + 200, NOON + 300], [5, 9, 0])
    assert (whole["seconds"]["useful"], whole["wall_seconds"]) == pytest.approx((90, 330))


def test_one_fit_is_a_job_with_no_advice(job, refused):
    timed(Model(forward=10, setup=60), timer=StepTimeCallback(dirpath="logs"))
    whole = job()
    assert (whole["seconds"]["useful"], whole["checkpoint_interval"]) == (pytest.approx(0.04), None)
    write_record("tested", made_up_rows(5), fit="test0-00", stage="test")
    assert "joins fits" in refused("report", "tested", "--job")


def first_release(start, first, steps, saves_after=(), **facts):
    """Its records named no checkpoint."""
    rows = made_up_rows(steps, between=lambda step: {"checkpoint": 50} if first + step + 1 in saves_after else {})
    write_record(
        "logs", [row | {"step": row["step"] + first} if "step" in row else row for row in rows], started=start, **facts
    )


def test_records_of_the_first_release_give_what_they_can(job):
    assert column(job(ROOT / "tests/samples/format-1-two-ranks"), "world_size") == [2]
    first_release(100, 0, 380, [200])
    first_release(200, 0, 300, [200], settings={"module": "Another"})
    first_release(300, 200, 100)
    whole = job()
    assert (column(whole, "started"), column(whole, "repeated_steps")) == ([100, 300], [180, 0])
    assert "joined by its step numbers" in whole["attempts"][1]["notes"][0]
    first_release(250, 0, 300, [200])
    first_release(400, 200, 100)
    assert column(job(), "started") == [400]


@pytest.mark.parametrize("seed", range(10))
def test_the_parts_of_a_drawn_job_add_up_to_its_time(seed, job):
    draw, start, done, repeated = random.Random(seed), 1000.0, 0, []
    for number in range(draw.randint(2, 6)):
        steps, resumed = draw.randint(10, 90), {"path": f"/{done}.ckpt", "global_step": done, "hash": ""}
        kept = draw.randint(1, steps)
        saved = {"path": f"/{done + kept}.ckpt", "global_step": done + kept, "hash": "", "steps": kept}
        facts = {"started": start, "written": (end := start + 5), "saved": saved}
        write_record("logs", made_up_rows(steps), **facts, **({"resumed_from": resumed} if number else {}))
        start, done, repeated = end + draw.uniform(0, 500), done + kept, [*repeated, steps - kept]
    whole = job()
    assert (column(whole, "repeated_steps"), whole["wall_seconds"]) == ([*repeated[:-1], 0], pytest.approx(end - 1000))


@pytest.mark.real_clock
def test_a_restart_by_torchrun_and_then_another_world_size(job):
    launcher = ["--nproc-per-node=2", "--max-restarts=1", "--rdzv-backend=c10d", "--local-addr=127.0.0.1"]
    script = ROOT / "tests/scripts/restarting.py"
    status, _, err = python(
        "-m",
        "torch.distributed.run",
        *launcher,
        f"--rdzv-endpoint=127.0.0.1:{free_port()}",
        script,
        TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1",  # or gloo reads the first attempt's addresses
    )
    assert status == 0, err
    timer = StepTimeCallback(dirpath="logs")
    timed(Model(), loader(40), timer=timer, ckpt_path="saved/step=20.ckpt", max_epochs=-1, max_steps=25)
    whole = job()
    assert (column(whole, "world_size"), column(whole, "ending")[1:]) == ([2, 2, 1], ["complete"] * 2)
    assert (column(whole, "ending")[0] != "complete", column(whole, "repeated_steps")[1:]) == (True, [0, 0])
    assert sum(column(whole, "steps")) - sum(column(whole, "repeated_steps")) == 25
    assert whole["seconds"]["down"] > 0
