import json

import pytest
from pytest import approx
from torchmetrics import SumMetric

from lightning_steptime import StepTimeCallback

from harness import CLOCK, Model, loader, timed
from records import made_up_rows, write_record


@pytest.fixture
def compare(cli):
    def run(before, after, *options):
        write_record("before", made_up_rows(**before, seed=1))
        write_record("after", made_up_rows(**after, seed=2))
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


@pytest.mark.parametrize(("data_ms", "is_said"), [(0, True), (200, False)])
def test_the_machine_is_suspected_only_if_it_explains_much_of_the_change(compare, data_ms, is_said):
    _, result = compare({}, {"speed": lambda step: 1.2, "extra": lambda step: {"data": data_ms}})
    assert any("All buckets moved" in note for note in result["notes"]) == is_said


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


def test_too_few_steps(refused):
    assert "needs 8" in refused("compare", write_record("short", made_up_rows(3)), "short")
