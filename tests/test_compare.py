import json

import pytest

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
    [{}, {"speed": lambda step: 1.4}, {"extra": lambda step: {"forward": 5000} if step in (0, 1) else {}}],
    ids=["the same", "a slower machine", "warm-up"],
)
def test_noise_is_noise(compare, after):
    status, result = compare({}, after, "--fail-over", 1)
    assert (status, result["total"]["verdict"], verdicts(result)) == (0, "noise", {})


def test_a_slowdown_late_in_the_run_does_not_excuse_itself(compare):
    assert compare({}, {"extra": lambda step: {"forward": 150 * (step > 340)}}, "--fail-over", 10)[0] == 1


def test_larger_batches_are_judged_by_the_sample(compare):
    status, result = compare({}, {"speed": lambda step: 1.5, "samples": 64}, "--fail-over", 5)
    assert (status, result["slowdown_percent"]) == (0, pytest.approx(-25, abs=1))
    assert "batch size" in result["differences"][0]


def test_too_few_steps(refused):
    assert "needs 8" in refused("compare", write_record("short", made_up_rows(3)), "short")
