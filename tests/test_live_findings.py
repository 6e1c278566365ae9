"""Problems that users have reported, and the probes behind findings, in a real Trainer."""

import gc
import os
import time

import pytest
import torch

from lightning_steptime import StepTimeCallback, section
from lightning_steptime.formatting import wrap
from lightning_steptime.report.render.description import describe_run, memory_use

from fake_cuda import MEMORY_STATS
from harness import CostlySGD, Manual, Model, Recording, Samples, SlowToStart, codes, loader, only, pl, spend, timed


def test_the_optimizer_slows_as_its_state_turns_subnormal():
    class Decaying(Manual):
        def on_train_batch_end(self, *args):
            value = 1e-42 if self.batches > 100 else 1e-3
            self.trainer.optimizers[0].state[self.layer.weight]["exp_avg_sq"] = torch.full((4,), value)

    logger = Recording()
    model = Decaying(raw_optimizer=True, forward=4, backward=6, optimizer=lambda batches: 14 if batches > 100 else 5)
    finding = only(timed(model, loader(300), logger=logger).findings)
    assert finding.evidence.pop("lines")[0]["function"].endswith("spend")
    assert finding.evidence == {
        "bucket": "optimizer",
        "causes": ["subnormals"],
        "since_step": 100,
        "from_ms": pytest.approx(5),
        "to_ms": pytest.approx(14),
    }
    assert logger.values("steptime/optimizer_ms") == [5, 5, 14, 14, 14, 14]
    assert set(logger.values("steptime/forward_ms")) == {4}


def test_an_epoch_takes_longer_than_its_batches():
    report = timed(Model(forward=10), SlowToStart(Samples(20), 2), max_epochs=5)
    assert (report.wall_seconds, report.seconds["loader_start"]) == pytest.approx((3, 2.5))
    finding = only(report.findings)
    assert (finding.code, finding.evidence["seconds_per_epoch"]) == ("loader-startup", pytest.approx(0.5))


def test_a_loader_built_in_every_step():
    class Building(Model):
        def training_step(self, batch, batch_idx):
            with section("first"):
                extra = sum(SlowToStart(Samples(4, ms=7.5), 2))
            return self.loss(batch + extra)

    report = timed(Building(forward=220), loader(6))
    assert (report.seconds["data"], report.seconds["forward"]) == pytest.approx((6 * 0.53, 6 * 0.22))
    finding = only(report.findings)
    line = Building.training_step.__code__.co_firstlineno + 2
    assert (finding.code, finding.evidence) == ("loader-in-step", {"location": f"{__file__}:{line}", "starts": 6})


def test_a_stepped_wall_clock_changes_no_duration(monkeypatch):
    model, real = Model(forward=10), time.time
    monkeypatch.setattr(time, "time", lambda: real() - 2.67 * (model.batches > 2))
    report = timed(model)
    assert report.wall_seconds == pytest.approx(0.04)
    [finding] = report.findings
    assert (finding.code, finding.severity) == ("clock-jump", "note")
    assert finding.evidence["seconds"] == pytest.approx(-2.67, abs=0.3)


def test_a_growing_graph_and_piling_hooks_are_seen():
    class Leaking(Model):
        carried = 0

        def loss(self, batch):
            self.layer.register_forward_hook(lambda *args: None)
            self.carried = self.carried + self.layer.bias.sum()
            return super().loss(batch) + self.carried

    finding = only(
        timed(Leaking(forward=5, optimizer=1, backward=lambda batches: 1 + batches / 2), loader(100)).findings
    )
    assert (finding.evidence["bucket"], finding.evidence["causes"]) == ("backward", ["graph_growth", "hook_growth"])


def test_growing_memory_is_a_cause_of_drift(cuda, monkeypatch):
    class Keeping(Model):
        def loss(self, batch):
            cuda.launch(10 + self.batches)
            return super().loss(batch)

    def stats(device):
        size = 2e9 + 2e7 * model.batches
        return MEMORY_STATS | {"allocated_bytes": {"all": {"current": size, "peak": size}}}

    model = Keeping()
    monkeypatch.setattr(torch.cuda, "memory_stats_as_nested_dict", stats)
    drift, leak = timed(model, loader(100)).findings
    assert (drift.code, drift.evidence["bucket"], leak.code) == ("drift", "forward", "memory-leak")
    assert (drift.evidence["causes"], "see memory-leak" in drift.message, drift.fix) == (
        ["memory_growth"],
        True,
        leak.fix,
    )


def test_slow_checkpoints():
    class Large(Model):
        def on_save_checkpoint(self, checkpoint):
            spend(500)

    saving = pl.callbacks.ModelCheckpoint(".", every_n_train_steps=10)
    finding = only(timed(Large(forward=10), loader(40), callbacks=[saving], enable_checkpointing=True).findings)
    assert (finding.code, finding.evidence["count"], finding.seconds_lost) == ("slow-checkpoint", 4, pytest.approx(2))


@pytest.mark.parametrize(("threads", "found"), [(4, ["oversubscribed"]), (1, [])])
def test_more_threads_than_cores(threads, found, monkeypatch):
    """The process's CPU time is set to that of so many busy threads."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0}, raising=False)
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    monkeypatch.setattr(time, "process_time", lambda: threads * time.thread_time())
    findings = timed(Model(forward=50), loader(40)).findings
    assert codes(findings) == found
    assert all("torch.set_num_threads(1)" in finding.fix for finding in findings if finding.serious)


def test_collections_are_the_collectors_and_no_stall():
    class Collecting(Model):
        def loss(self, batch):
            if self.batches % 10 == 0:
                gc.callbacks.append(lambda phase, info: spend(250 * (phase == "start")))
                gc.collect(0)
                gc.callbacks.pop()
            return super().loss(batch)

    finding = only(timed(Collecting(forward=10), loader(60)).findings)
    assert (finding.code, finding.seconds_lost) == ("gc-pauses", pytest.approx(1.5))


def test_recompiles():
    torch.compiler.reset()
    compiled = torch.compile(
        lambda x: x.sin(), backend=lambda graph, inputs: spend(500) or graph.forward, dynamic=False
    )

    class Reshaping(Model):
        def loss(self, batch):
            compiled(torch.ones(2 + self.batches // 10))
            return super().loss(batch)

    finding = only(timed(Reshaping(forward=10), loader(45)).findings)
    assert (finding.code, finding.seconds_lost) == ("recompiles", pytest.approx(2))


def test_a_slow_callback_and_a_slow_hook_are_named():
    class Plots(pl.Callback):
        def on_before_optimizer_step(self, *args):
            spend(30)

    class Hooked(Model):
        def on_train_batch_start(self, *args):
            spend(20)

    findings = timed(Hooked(forward=10), loader(60), callbacks=[Plots()]).findings
    assert [finding.evidence["name"] for finding in findings] == ["Plots", "Hooked.on_train_batch_start"]


def test_a_callbacks_own_update_is_the_callbacks():
    class Probe(pl.Callback):
        def on_train_batch_end(self, trainer, module, *args):
            CostlySGD(module.parameters(), lambda: spend(20)).step()

    assert only(timed(Manual(forward=10), loader(60), callbacks=[Probe()]).findings).evidence["name"] == "Probe"


def test_a_hook_that_is_slow_in_each_epoch():
    class Mining(Model):
        def on_train_epoch_start(self):
            spend(1000)

    finding = only(timed(Mining(forward=10), loader(300), max_epochs=2).findings)
    assert finding.message == "Mining.on_train_epoch_start takes 1.00 s: 25% of the run."


def test_a_slow_loader_is_not_blamed_on_its_restarts():
    class Cycling(Model):
        def loss(self, batch):
            if self.batches % 2:
                self.extra = iter(loader(2, ms=20))
            return super().loss(next(self.extra))

    assert codes(timed(Cycling(forward=5), loader(100)).findings) == ["input-bound"]
    assert codes(timed(Model(forward=5), loader(1, ms=80), max_epochs=30).findings) == ["input-bound"]


def test_settings_that_are_wrong():
    assert codes(timed(Model(), detect_anomaly=True).findings) == ["anomaly-mode"]
    assert codes(timed(Manual(raw_optimizer=True), max_steps=2).findings) == ["frozen-global-step"]
    assert timed(Manual(), max_steps=2).findings == []


def test_a_serious_finding_is_raised_once_and_early(our_warnings):
    class Listening(Model):
        def on_train_epoch_end(self):
            self.heard = our_warnings()

    model = Listening(forward=10)
    timed(model, loader(300, ms=20))
    assert model.heard == our_warnings()
    assert [warning.partition(":")[0] for warning in model.heard] == ["input-bound"]


def test_an_early_one_off_cost_raises_nothing(our_warnings):
    timed(Model(forward=lambda batches: 3000 if batches == 15 else 100), loader(700))
    assert our_warnings() == []


def test_the_summary(capsys):
    timed(Model(forward=10, backward=30), loader(100, ms=40), timer=(timer := StepTimeCallback(lines=False)))
    assert capsys.readouterr().out.splitlines()[1:] == [
        "lightning-steptime: 100 steps in 8.00 s",
        "Most time can be won in loading the data: about 3.96 s, 50% of the run, which",
        "could be up to 2.0 times as fast. 1 problem found: input-bound.",
        "",
        *str(timer.report().findings[0]).splitlines(),
        "",
        "                              total      share     median        p95",
        "step                         7.96 s      99.5%    80.0 ms    80.0 ms",
        "  data                       3.96 s      49.5%    40.0 ms    40.0 ms",
        "  transfer                  0.00 ms       0.0%    0.00 ms    0.00 ms",
        "  forward                    1.00 s      12.5%    10.0 ms    10.0 ms",
        "  backward                   3.00 s      37.5%    30.0 ms    30.0 ms",
        "  optimizer                 0.00 ms       0.0%    0.00 ms    0.00 ms",
        "  logging                   0.00 ms       0.0%    0.00 ms    0.00 ms",
        "  other                     0.00 ms       0.0%    0.00 ms    0.00 ms",
        "between steps               40.0 ms       0.5%",
        "  setup                     0.00 ms       0.0%    0.00 ms    0.00 ms",
        "  loader_start              40.0 ms       0.5%    40.0 ms    40.0 ms",
        "",
        *wrap(describe_run(timer.report())[0]).splitlines(),
        "LR of CostlySGD: 0.1 throughout.",
        "25.0 samples/s over the whole run, set-up included.",
        *memory_use(timer.report()),
        "To try faster settings: lightning-steptime tune SCRIPT [-- ARGUMENTS]",
        "No record was kept: give the Trainer a logger, or StepTimeCallback a dirpath.",
    ]


def test_a_healthy_run_says_what_bounds_it():
    assert "No problem found. The run is bound by the model's compute: 100%" in str(timed(Model(forward=10)))
