import json
import random
import re

import pytest
from pytest import approx
from torchmetrics import SumMetric

from lightning_steptime import StepTimeCallback
from lightning_steptime.measure.probes import run_queue

from harness import CLOCK, Model, loader, timed
from records import made_up_rows, write_record


@pytest.fixture
def compare(cli):
    def run(before, after, *options):
        for seed, (name, run) in enumerate({"before": dict(before), "after": dict(after)}.items(), 1):
            facts = run.pop("facts", {})
            write_record(name, made_up_rows(**run, seed=seed), **facts)
        status, out, _ = cli("compare", "before", "after", "--json", *options)
        assert max(map(len, cli("compare", "before", "after", *options)[1].splitlines()[2:])) <= 80
        return status, json.loads(out)

    return run


def verdicts(result):
    return {name: change["verdict"] for name, change in result["buckets"].items() if change["verdict"] != "noise"}


def test_a_fix_that_helped(compare):
    status, result = compare({"extra": lambda step: {"data": 19}}, {}, "--fail-over", 0)
    assert (status, verdicts(result), result["findings_gone"]) == (0, {"data": "faster"}, ["input-bound"])
    assert result["buckets"]["data"]["change"] == pytest.approx(-19, abs=0.05)
    assert list(result["samples_per_s"].values()) == pytest.approx([32 / 0.038, 32 / 0.019], rel=0.01)


def test_a_fix_between_the_steps(compare):
    _, result = compare({"between": lambda step: {"loader_start": 2000} if step % 100 == 50 else {}}, {})
    assert verdicts(result) == {"loader_start": "faster"}


@pytest.mark.parametrize(("percent", "status"), [(5, 1), (25, 0)])
def test_the_gate(compare, percent, status):
    assert compare({}, {"extra": lambda step: {"backward": 4}}, "--fail-over", percent)[0] == status


@pytest.mark.parametrize(("swing", "status"), [(0, 0), (0.5, 3)], ids=["steady", "noisy"])
def test_runs_that_are_too_noisy_to_tell_do_not_pass(compare, cli, swing, status):
    run = {"speed": lambda step: 1 + swing * (step // 40 % 2)}
    assert compare(run, run, "--fail-over", 5)[0] == status
    assert ("too noisy to tell" in cli("compare", "before", "after", "--fail-over", 5)[1]) == (status == 3)


def stalling(seed, speed, share=0.01):
    """Steps of 1.9 ms at a speed of 1, of which a few pause for 150 ms."""
    stalled = random.Random(seed).sample(range(400), round(400 * share))
    return {"speed": lambda step: speed / 10, "extra": lambda step: {"data": 150} if step in stalled else {}}


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("speed", "statuses"), [(1, (0, 3)), (1.25, (1,)), (1.5, (1,)), (0.6, (0, 3))])
def test_a_few_stalls_hide_no_slowdown_and_raise_no_alarm(compare, seed, speed, statuses):
    assert compare(stalling(seed, 1), stalling(seed + 9, speed), "--fail-over", 5)[0] in statuses


def test_stalls_that_come_or_go_count(compare):
    assert compare(stalling(0, 1, share=0), stalling(1, 1, share=0.03), "--fail-over", 5)[0] == 1
    every_25th = {"speed": lambda step: 0.1, "extra": lambda step: {"data": 150} if step % 25 == 0 else {}}
    assert compare(every_25th, stalling(1, 1.25, share=0), "--fail-over", 5)[0] == 0


@pytest.mark.parametrize("steps", [3, 400])
@pytest.mark.parametrize("ending", [None, "SIGTERMException", "RuntimeError"])
@pytest.mark.parametrize("which", [0, 1])
def test_a_run_that_did_not_complete_passes_no_gate(cli, steps, ending, which):
    whole = write_record("whole", made_up_rows())
    cut = write_record("cut", made_up_rows(steps, speed=lambda step: 0.2), ending=ending)
    runs = [whole, cut] if which else [cut, whole]
    status, out, _ = cli("compare", *runs, "--fail-over", 5)
    assert (status, f"Gate undecided: The {('first', 'second')[which]} run" in out) == (3, True)
    assert json.loads(cli("compare", *runs, "--fail-over", 5, "--json")[1])["verdict"] == "undecided"


@pytest.mark.parametrize(
    "after",
    [{}, {"extra": lambda step: {"forward": 5000} if step in (0, 1) else {}}],
    ids=["the same", "warm-up"],
)
def test_noise_is_noise(compare, after):
    status, result = compare({}, after, "--fail-over", 1)
    assert (status, result["total"]["verdict"], verdicts(result)) == (0, "noise", {})


@pytest.mark.parametrize("factor", [1.15, 1.5])
def test_a_run_that_is_slower_throughout_fails_unless_the_user_excuses_it(compare, factor):
    slower = {"speed": lambda step: factor}
    assert compare({}, slower, "--fail-over", 5)[0] == 1
    assert compare({}, slower, "--fail-over", 5, "--allow-slower-machine")[0] == 0


def waiting(share, **facts):
    return {
        "core_waits": [{"steps": 0, "seconds": 0, "waited": 0}, {"steps": 400, "seconds": 1, "waited": share}],
        **facts,
    }


HERE = waiting(0, host="here", settings={"processor": "Fast"})
ELSEWHERE = waiting(0, host="there", settings={"processor": "Slow"})
ALL_SLOWER = {"speed": lambda step: 1.4}
# Being descheduled falls on the long buckets, and leaves the medians of the short ones alone.
TWICE_AS_LONG = {"extra": lambda step: {"forward": 7, "backward": 12}}
FASTER_FORWARD = {"speed": lambda step: 0.95, "extra": lambda step: {"forward": -3}}


@pytest.mark.parametrize(
    ("before", "after", "facts", "causes"),
    [
        pytest.param(HERE, TWICE_AS_LONG, HERE | waiting(0.5), ["core_wait"], id="a shared core"),
        pytest.param(waiting(0.5), {"speed": lambda step: 0.5}, waiting(0), ["core_wait"], id="a core set free"),
        pytest.param(HERE, ALL_SLOWER, ELSEWHERE, ["host", "processor"], id="a slower machine"),
        pytest.param(HERE, ALL_SLOWER, HERE, [], id="code that slows every bucket"),
        pytest.param({}, ALL_SLOWER, ELSEWHERE, [], id="an older record"),
        pytest.param(HERE, FASTER_FORWARD, HERE, [], id="a faster forward"),
        pytest.param(HERE, FASTER_FORWARD, ELSEWHERE, [], id="a faster forward on another machine"),
        pytest.param(waiting(0.5), TWICE_AS_LONG, waiting(0.5), [], id="slower code on a machine that stays busy"),
        pytest.param(waiting(0), TWICE_AS_LONG, waiting(0.1), [], id="too short a wait"),
        pytest.param(waiting(0.5), TWICE_AS_LONG, waiting(0), [], id="a wait that went the other way"),
        pytest.param(waiting(0), {}, waiting(0.5), [], id="no change"),
        pytest.param(waiting(0), TWICE_AS_LONG, waiting(0.5, settings={"num_workers": [32]}), [], id="its own workers"),
        pytest.param(waiting(0, clock="events"), TWICE_AS_LONG, waiting(0.5, clock="events"), [], id="a GPU"),
    ],
)
def test_the_machine_is_blamed_only_on_evidence_about_it(compare, cli, before, after, facts, causes):
    _, result = compare({"facts": before}, {**after, "facts": facts})
    assert result["machine_causes"] == causes
    assert ("machine" in cli("compare", "before", "after", "--fail-over", 5)[1]) == bool(causes)


def test_a_wait_for_a_core_is_excused_only_on_request_and_only_as_far_as_it_goes(compare):
    quiet = {"facts": waiting(0)}
    busy = {**TWICE_AS_LONG, "facts": waiting(0.5)}
    assert compare(quiet, busy, "--fail-over", 5)[0] == 1
    assert compare(quiet, busy, "--fail-over", 5, "--allow-slower-machine")[0] == 0
    assert compare(quiet, {**busy, "facts": waiting(0.2)}, "--fail-over", 5, "--allow-slower-machine")[0] == 1
    assert compare({"facts": waiting(0.5)}, {**busy, **quiet}, "--fail-over", 5, "--allow-slower-machine")[0] == 1


@pytest.mark.parametrize("share", [0, 0.5])
def test_no_line_is_named_for_a_wait_for_a_core(cli, monkeypatch, share):
    monkeypatch.setattr(run_queue, "waited_ns", lambda: 0)
    timed(Model(forward=20), loader(40), timer=StepTimeCallback(dirpath="before"))
    monkeypatch.setattr(run_queue, "waited_ns", lambda: round(CLOCK.ns * share))
    timed(Model(forward=40), loader(40), timer=StepTimeCallback(dirpath="after"))
    result = json.loads(cli("compare", "before", "after", "--json")[1])
    assert result["core_wait_share"] == {"before": 0, "after": share}
    assert bool(result["lines"]) == (share == 0)
    assert ("most of all in" in cli("compare", "before", "after", "--fail-over", 5)[1]) == (share == 0)


def test_a_damaged_count_of_waits_is_refused(refused):
    assert "damaged" in refused("compare", write_record("odd", made_up_rows(), core_waits=[1, 2]), "odd")


@pytest.mark.parametrize("validations", [1, 4])
def test_a_slower_validation_is_not_hidden_by_faster_steps(compare, cli, validations):
    def validating(ms):
        return lambda step: {"validation": ms / validations} if (step + 1) % (400 // validations) == 0 else {}

    after = {"between": validating(4500), "speed": lambda step: 0.85}
    status, result = compare({"between": validating(300)}, after, "--fail-over", 5)
    assert (status, verdicts(result)["validation"]) == (1, "slower")
    assert "most of all in `validation`" in cli("compare", "before", "after", "--fail-over", 5)[1]


def test_it_names_the_lines_and_metrics_that_changed(cli):
    class Metered(Model):
        def __init__(self, ms):
            super().__init__(backward=10)
            self.ms, self.score = ms, Costly(ms)

        def loss(self, batch):
            CLOCK.ns += 20_000_000
            self.prepare()
            self.score.update(1.0)
            return super().loss(batch)

        def prepare(self):
            CLOCK.ns += self.ms * 2_000_000

    class Costly(SumMetric):
        def __init__(self, ms):
            super().__init__()
            self.ms = ms

        def update(self, value):
            CLOCK.ns += self.ms * 1_000_000

    for name, ms in (("before", 1), ("after", 9)):
        timed(Metered(ms), loader(40), timer=StepTimeCallback(dirpath=name))
    result = json.loads(cli("compare", "before", "after", "--json")[1])
    line = result["lines"][0]
    assert (line["function"].endswith("prepare"), line["before"], line["after"]) == (True, approx(2), approx(18))
    assert not any(line["function"].endswith("loss") for line in result["lines"])
    assert result["metrics"] == {"score": {"before": approx(1), "after": approx(9)}}
    assert "The metric score went from 1.00 ms to 9.00 ms" in cli("compare", "before", "after")[1]


def test_a_slowdown_late_in_the_run_does_not_excuse_itself(compare):
    assert compare({}, {"extra": lambda step: {"forward": 150 * (step > 340)}}, "--fail-over", 10)[0] == 1


def test_larger_batches_are_judged_by_the_sample(compare):
    status, result = compare({}, {"speed": lambda step: 1.5, "samples": 64}, "--fail-over", 5)
    assert (status, result["slowdown_percent"]) == (0, pytest.approx(-25, abs=1))
    assert "batch size" in result["differences"][0]


def test_the_verdict_and_the_table_have_one_unit(compare, cli):
    _, result = compare({"samples": 16}, {"speed": lambda step: 4, "samples": 64})
    assert result["total"]["verdict"] == "slower"
    assert result["total"]["after"] == approx(76, rel=0.01)
    assert result["per_sample"]["total"]["after"] == approx(76 / 64, rel=0.01)
    out = cli("compare", "before", "after")[1]
    assert re.match(r"No change beyond noise: .* time a sample\.\n\nper sample ", out)
    assert re.search(r"\nforward +37\d µs +37\d µs .* noise\n", out)
    assert "slower" not in out

    _, result = compare({}, {"speed": lambda step: 2})
    assert result["per_sample"] is None
    assert re.search(r"Slower: .* time a step\.\n\nper step ", cli("compare", "before", "after")[1])


def test_too_few_steps(refused):
    assert "needs 8" in refused("compare", write_record("short", made_up_rows(3)), "short")
