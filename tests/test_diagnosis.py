"""Each rule fires on its fault, and stays silent on the near misses."""

import math
import random

import pytest

from harness import codes, only
from records import findings_of, findings_of_ranks, made_up_rows


def every(period, **ms):
    return lambda step: ms if step % period == period - 1 else {}


def always(columns):
    return lambda step: columns


def paused(cause, bucket, period, ms):
    return every(period, **{bucket: ms, cause: ms, f"paused/{bucket}": ms})


FAULTS = {
    "slow loader": ({"extra": always({"data": 10})}, "input-bound", 4.2),
    "every fourth step waits": ({"extra": every(4, data=60)}, "input-bound", 6.2),
    "every sixteenth waits long": ({"extra": every(16, data=400)}, "input-bound", 10.2),
    "workers restart": ({"between": every(100, loader_start=2000)}, "loader-startup", 8),
    "checkpoints": ({"between": every(10, checkpoint=200)}, "slow-checkpoint", 8),
    "logger": ({"extra": every(50, logging=500)}, "slow-logging", 4),
    "callback": ({"extra": always({"callbacks": 20, "hook/Plots.on_train_batch_end": 20})}, "slow-callback", 8),
    "collector": ({"extra": paused("gc", "data", 40, 500)}, "gc-pauses", 5),
    "compiler": ({"extra": paused("compile", "forward", 20, 900)}, "recompiles", 18),
    "stall": ({"extra": every(150, forward=2000)}, "stall", 4),
    "many stalls": ({"extra": every(12, forward=500)}, "stall", 16.5),
    "more stalls than are kept": ({"steps": 11_000, "extra": every(22, forward=500)}, "stall", 250),
    "ramp": ({"extra": lambda step: {"optimizer": step / 400 * 30}}, "drift", 6),
    "jump": ({"extra": lambda step: {"backward": 20 * (step >= 250)}}, "drift", 3),
    "slowing loader": ({"extra": lambda step: {"data": 40 * (step >= 200)}}, "drift", 8),
    "validation": ({"between": every(100, validation=3000)}, "slow-validation", 12),
}


@pytest.mark.parametrize("name", FAULTS)
def test_one_cause_gives_one_warning_with_its_cost(name):
    rows, code, seconds = FAULTS[name]
    finding = only(findings_of(made_up_rows(**rows)))
    assert (finding.code, finding.seconds_lost) == (code, pytest.approx(seconds, rel=0.1))


@pytest.mark.parametrize("steps", [100, 160, 2000])
@pytest.mark.parametrize("spread", [0, 0.3])
def test_a_steady_rise_costs_all_that_it_adds(steps, spread):
    added = [60 * step / steps * random.Random(step).lognormvariate(0, spread) for step in range(steps)]
    finding = only(findings_of(made_up_rows(steps, extra=lambda step: {"optimizer": added[step]})))
    assert finding.seconds_lost == pytest.approx(sum(added) / 1000, rel=0.03)


def varying_lengths(step):
    length = random.Random(step).lognormvariate(0, 0.7)
    return {"forward": 10 * length, "backward": 20 * length}


HEALTHY = {
    "plain": {},
    "tiny": {"steps": 5000, "speed": lambda step: 0.05, "extra": always({"data": 0.6})},
    "short": {"steps": 10, "extra": always({"data": 30})},
    "a twentieth": {"steps": 4000, "extra": always({"forward": 20, "data": 1.2})},
    "wandering machine": {"speed": lambda step: 1.1 + 0.37 * math.sin(step / 130 - 1.5)},
    "machine slows for good": {"speed": lambda step: 1 + 1.2 * (step > 200)},
    "long buckets preempted": {"extra": lambda step: {"forward": 6, "backward": 10} if step > 200 else {}},
    "warm-up": {"extra": lambda step: {"forward": 9000, "data": 4000} if step == 0 else {}},
    "first compiles": {
        "extra": lambda s: {"forward": 9000, "compile": 9000, "paused/forward": 9000} if s in (0, 1, 99) else {}
    },
    "varying lengths": {"extra": varying_lengths},
    "accumulation schedule": {"extra": lambda step: {"forward": 2000, "batches": 99} if step < 6 else {}},
    "speeds up": {"extra": lambda step: {"forward": 40 * (step < 100)}},
    "slow for a while": {"extra": lambda step: {"forward": 20 * (150 < step < 250)}},
    "some validation": {"between": every(100, validation=1000)},
}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_run_has_no_warning(name, seed):
    assert codes(findings_of(made_up_rows(**HEALTHY[name], seed=seed))) == []


def test_two_causes_come_costliest_first():
    rows = made_up_rows(extra=always({"data": 15}), between=every(10, checkpoint=300))
    assert codes(findings_of(rows)) == ["slow-checkpoint", "input-bound"]


@pytest.mark.parametrize("stall_ms", [0, 3000])
def test_the_wait_for_data_says_when_it_leaves_out_a_stall(stall_ms):
    rows = made_up_rows(extra=lambda step: {"data": 15 + stall_ms * (step == 150)})
    [finding] = [each for each in findings_of(rows) if each.code == "input-bound"]
    assert finding.evidence["seconds_per_step"] == pytest.approx(0.0155, rel=0.05)
    assert ("leaves out the waiting that other findings explain" in finding.message) == bool(stall_ms)


def test_ignore():
    assert findings_of(made_up_rows(extra=always({"data": 10})), ignore=["input-bound"]) == []


def test_a_stall_names_its_steps():
    assert only(findings_of(made_up_rows(extra=every(150, data=3000)))).evidence == {
        "causes": [],
        "bucket": "data",
        "steps": [149, 299],
    }


@pytest.mark.parametrize(("period", "steps"), [(120, "119, 239, 359"), (60, "59, 119, 179, 239, 299 and 1 more")])
def test_a_step_that_stalls_in_two_buckets_is_one_stall(period, steps):
    message = only(findings_of(made_up_rows(extra=every(period, forward=2000, backward=3000)))).message
    assert message.startswith(f"Steps {steps} took up to 5.0")
    assert "The time went to `backward` and `forward`: " in message


@pytest.mark.parametrize(
    ("bucket", "vital", "causes"),
    [
        ("optimizer", {"subnormal": (0, 0.4)}, ["subnormals"]),
        ("forward", {"subnormal": (0, 0.4)}, []),
        ("backward", {"graph_nodes": (20, 4000)}, ["graph_growth"]),
        ("forward", {"hooks": (2, 400), "host_memory_mb": (500, 900)}, ["hook_growth", "memory_growth"]),
        ("forward", {"hooks": (400, 400), "host_memory_mb": (500, 520)}, []),
    ],
)
def test_drift_says_what_since_when_and_why(bucket, vital, causes):
    vitals = [{name: values[moment] for name, values in vital.items()} for moment in (0, 1)]
    evidence = only(findings_of(made_up_rows(extra=lambda s: {bucket: 30 * (s >= 170)}), vitals=vitals)).evidence
    assert (evidence["bucket"], evidence["causes"]) == (bucket, causes)
    assert evidence["since_step"] == pytest.approx(170, abs=3)
    assert evidence["to_ms"] - evidence["from_ms"] == pytest.approx(30, rel=0.05)


def test_subnormals_without_a_slowdown_are_no_warning():
    assert findings_of(made_up_rows(), vitals=[{"subnormal": 0}, {"subnormal": 0.9}]) == []


def test_drift_is_found_in_a_sample_of_a_long_run():
    finding = only(findings_of(made_up_rows(20_000, lambda step: {"optimizer": 10 * (step >= 12_000)})))
    assert finding.evidence["since_step"] == pytest.approx(12_000, abs=50)
    assert finding.seconds_lost == pytest.approx(80, rel=0.05)


def test_fixes_fit_the_settings():
    restarting, waiting = made_up_rows(between=every(100, loader_start=2000)), made_up_rows(extra=always({"data": 10}))
    assert "persistent_workers" in only(findings_of(restarting)).fix
    assert "persistent_workers" not in only(findings_of(restarting, settings={"persistent_workers": [True]})).fix
    assert "persistent_workers" not in only(findings_of(restarting, settings={"num_workers": [0]})).fix
    assert "from 4 to as many as 7" in only(findings_of(waiting)).fix
    assert "Raise" not in only(findings_of(waiting, settings={"cores_per_rank": 4})).fix


def test_a_queue_that_runs_dry_is_no_drift():
    rows = made_up_rows(120, lambda step: {"data": 35 * (step > 22)})
    assert codes(findings_of(rows, settings={"prefetched_batches": 20})) == ["input-bound"]


def test_callbacks_are_named_when_they_start_late_or_only_add_up():
    late = made_up_rows(
        extra=lambda step: dict.fromkeys(["callbacks", "hook/EMA.on_train_batch_end"], 20 * (step > 99))
    )
    assert only(findings_of(late)).evidence["name"] == "EMA.on_train_batch_end"
    several = made_up_rows(extra=always({"callbacks": 12, "hook/A.on_x": 3.5, "hook/B.on_x": 4.5, "hook/C.on_x": 4}))
    assert only(findings_of(several)).evidence["name"] == "B"


def test_a_slow_loader_with_short_epochs_is_not_slow_to_start():
    def first_batch_of_three(step):
        return {"data": 100} if step % 3 else {}

    rows = made_up_rows(extra=first_batch_of_three, between=every(3, loader_start=100))
    assert codes(findings_of(rows, settings={"num_workers": [0]})) == ["input-bound"]


@pytest.mark.parametrize(
    ("settings", "severity"), [({}, "note"), ({"max_steps": 9}, "warning"), ({"checkpointing": True}, "warning")]
)
def test_frozen_global_step(settings, severity):
    [finding] = findings_of(made_up_rows(), frozen_global_step=True, settings=settings)
    assert (finding.code, finding.severity) == ("frozen-global-step", severity)


@pytest.mark.parametrize("slow", [0, 2])
@pytest.mark.parametrize("bucket", ["data", "forward", "backward"])
def test_the_rank_that_waits_is_never_blamed(slow, bucket):
    ranks = [{bucket: 30, "comm": 1} if rank == slow else {"comm": 31} for rank in range(4)]
    finding = only(findings_of_ranks(*ranks))
    assert (finding.code, finding.evidence) == ("straggler", {"rank": slow, "bucket": bucket})
    assert finding.seconds_lost == pytest.approx(12, rel=0.02)


def test_a_metrics_sync_is_blamed_only_for_what_every_rank_waits():
    def waiting(ms):
        return dict.fromkeys(["comm", "metric/map/sync", "in_metrics/comm"], ms)

    assert codes(findings_of_ranks(waiting(31), {"forward": 30, **waiting(1)})) == ["straggler"]
    assert only(findings_of_ranks(waiting(31), waiting(30))).evidence == {"name": "map", "part": "sync"}


def test_ranks_that_are_alike():
    assert codes(findings_of_ranks({"comm": 20}, {"comm": 21})) == ["comm-bound"]
    assert codes(findings_of_ranks({"comm": 1, "data": 20}, {"comm": 2, "data": 19})) == ["input-bound"]
    assert codes(findings_of_ranks({"comm": 1, "logging": 20}, {"comm": 21})) == ["slow-logging"]
    assert codes(findings_of_ranks({"comm": 1}, {"comm": 2})) == []
