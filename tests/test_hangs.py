"""A hang is reported while it lasts. Each one here lasts until it has been, so no test races the clock."""

import os
import signal
import sys
import threading
import time
from pathlib import Path

import pytest
from torch.utils.data import DataLoader

from lightning_steptime import InputError, StepTimeCallback, load_report

from harness import Model, Samples, codes, loader, only, timed
from launch import ROOT, start


def until(condition):
    for _ in range(4000):
        if result := condition():
            return result
        time.sleep(0.05)
    raise TimeoutError


def hang_in(folder, **wanted):
    try:
        findings = load_report(folder).findings
    except InputError:
        return None
    return next((f for f in findings if f.code == "hang" and all(f.evidence[k] == v for k, v in wanted.items())), None)


def test_a_hang_is_on_stderr_and_in_the_record_and_leaves_a_note_if_it_ends(capsys):
    def stuck():
        reader = threading.Thread(
            target=lambda: seen.append(until(lambda: hang_in("record", step=5, bucket="backward")))
        )
        reader.start()
        reader.join()
        return 0

    seen = []
    model = Model(backward=lambda batches: stuck() if batches == 6 else 0)
    report = timed(model, loader(9), timer=StepTimeCallback(dirpath="record", hang_after=1))
    assert (seen[0].severity, seen[0].evidence["rank"], model.batches) == ("warning", 0, 9)
    assert seen[0].evidence["lines"][0]["function"].endswith("stuck")
    assert "in fit step 5, in `backward` at " in capsys.readouterr().err
    assert [(finding.code, finding.severity) for finding in report.findings] == [("hang", "note")]


def test_a_deadlocked_worker_shows_its_line():
    class Locking(Samples):
        def __getitem__(self, index):
            if index == 10:
                with lock:
                    pass
            return self.values[index]

    with (lock := threading.Lock()):  # as when another thread holds it at the fork
        data = DataLoader(Locking(20), 2, num_workers=1, timeout=4, multiprocessing_context="fork")
        timer = StepTimeCallback(hang_after=2)
        with pytest.raises(RuntimeError, match="timed out"):
            timed(Model(), data, timer=timer)
    [finding] = [finding for finding in timer.report().findings if finding.code == "hang"]
    assert (finding.severity, finding.evidence["bucket"], finding.evidence["step"]) == ("warning", "data", 5)
    assert finding.evidence["lines"][0]["function"].endswith("__getitem__")
    assert "Loader worker 0 is stuck at" in finding.message


@pytest.mark.parametrize("options", [{"hang_after": None}, {"hang_after": 0.05, "ignore": ["hang"]}])
def test_switched_off(options, capsys):
    timed(Model(forward=lambda batches: time.sleep(0.3) or 0), loader(2), timer=StepTimeCallback(**options))
    assert "hang" not in "".join(capsys.readouterr())


@pytest.mark.parametrize("value", [0, -1, "5", True, float("nan")])
def test_a_bad_hang_after(value):
    with pytest.raises(ValueError, match="hang_after"):
        StepTimeCallback(hang_after=value)


def test_a_debuggers_prompt_is_no_hang(capsys):
    import pdb

    class Slow:
        def readline(self):
            time.sleep(2.5)
            return "continue\n"

    def prompt(batches):
        if batches == 2:
            pdb.Pdb(stdin=Slow(), stdout=sys.stdout, nosigint=True, readrc=False).set_trace()
        return 0

    report = timed(Model(forward=prompt), timer=StepTimeCallback(hang_after=1.5))
    assert (report.findings, report.steps, capsys.readouterr().err) == ([], 4, "")


def test_a_suspended_process_is_no_hang():
    process = start(ROOT / "tests/scripts/hanging.py", "suspended")
    until(lambda: Path("stopping").exists())
    pid = int(Path("pid0").read_text())
    os.kill(pid, signal.SIGSTOP)
    time.sleep(3)
    Path("resumed").touch()
    os.kill(pid, signal.SIGCONT)
    assert "step 3, in `forward`" not in process.communicate()[1]
    assert (process.returncode, codes(load_report("record").findings)) == (0, [])


@pytest.mark.parametrize("kind", ["skips", "sleeps", "fresh_loss"])
def test_ranks_say_where_they_are_and_the_record_outlives_a_kill(kind):
    process = start(ROOT / "tests/scripts/hanging.py", kind)
    try:
        until(
            lambda: (found := hang_in("record", step=3)) and len(found.evidence["ranks"]) == 2 and Path("pid1").exists()
        )
    finally:
        for pid in Path().glob("pid*"):
            os.kill(int(pid.read_text()), signal.SIGKILL)
        process.kill()
    err = process.communicate()[1]
    finding = hang_in("record")
    assert finding == only([each for each in load_report("record").findings if each.code == "hang"])
    groups = {group["ranks"][0]: group for group in finding.evidence["ranks"]}
    # A newer Lightning makes a broadcast before each step, in which the rank that is ahead waits.
    places = {"sleeps": ["forward"], "skips": ["backward"], "fresh_loss": ["callbacks", "comm"]}[kind]
    assert (groups[0]["bucket"], finding.evidence["differing_ranks"]) == ("comm", [1])
    assert groups[1]["bucket"] in places
    assert groups[0]["collective"] == ("barrier" if kind == "skips" else "the gradient exchange")
    assert ("In step 3 rank 1 skipped the gradient exchange" in finding.message) == (kind == "fresh_loss")
    assert groups[0]["line"] != groups[1]["line"]
    assert all(f"Rank {rank} made no progress" in err for rank in (0, 1))
    assert (".log" in finding.message) == (kind == "skips")


def test_a_rank_is_placed_where_its_device_stands(cuda):
    """As under NCCL, the host runs on past work that does not finish, and waits in a later step."""

    def backward(batches):
        cuda.launch(1e6 if batches == 4 else 1)
        return 0

    def forward(batches):
        if batches == 5:
            reader = threading.Thread(target=lambda: seen.append(until(lambda: hang_in("record"))))
            reader.start()
            reader.join()
            cuda.current_stream().synchronize()
        return 5

    seen = []
    timed(Model(forward=forward, backward=backward), loader(6), timer=StepTimeCallback(dirpath="record", hang_after=1))
    assert [seen[0].evidence[name] for name in ("bucket", "step", "lines")] == ["backward", 3, []]
