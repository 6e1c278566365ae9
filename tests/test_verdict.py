"""Runs that once got "No problem found", or the wrong cause."""

import warnings

import pytest
import torch
from torch.utils.data import DataLoader

from lightning_steptime import StepTimeCallback, StepTimeWarning
from lightning_steptime.base import mailbox
from lightning_steptime.record.lines import Line
from lightning_steptime.record.schema import RankTotals
from lightning_steptime.report.building import build_report

from harness import CostlySGD, Manual, Model, codes, loader, only, pl, spend, timed
from records import digest_of, made_up_rows


def notes(report):
    return {finding.code: finding for finding in report.findings if not finding.serious}


def sized(lengths):
    return DataLoader([torch.ones(2, length, 4) for length in lengths], None)


class BySize(Model):
    def loss(self, batch):
        spend(self.costs["each"](self.batches, batch.shape[1]))
        return super().loss(batch)


@pytest.mark.parametrize(("data_ms", "noted"), [(10, ["input-bound"]), (2, [])])
def test_a_visible_cost_gets_a_note(data_ms, noted):
    report = timed(Model(forward=50, optimizer=10), loader(100, ms=data_ms))
    assert (codes(report.findings), list(notes(report))) == ([], noted)
    assert ("No problem found. The run is bound by the model's compute: 81%" in str(report)) == (not noted)


def test_a_progress_bar_on_a_tiny_model():
    class Bar(pl.callbacks.TQDMProgressBar):
        def on_train_batch_end(self, *args):
            spend(0.5)

    report = timed(Model(forward=2), loader(600), callbacks=[Bar()], enable_progress_bar=True)
    assert notes(report)["slow-callback"].evidence["name"] == "Bar"


@pytest.mark.parametrize(("fused", "ms", "is_noted"), [(False, 15, True), (True, 15, False), (False, 2, False)])
def test_slow_optimizer(fused, ms, is_noted):
    class WithAdam(Model):
        def make_optimizer(self):
            optimizer = torch.optim.AdamW(self.parameters(), fused=fused)
            optimizer.register_step_post_hook(lambda *args: spend(ms))
            return optimizer

    assert list(notes(timed(WithAdam(forward=50), loader(50)))) == ["slow-optimizer"] * is_noted


@pytest.mark.parametrize(
    ("cost", "warned"), [(lambda step, size: size, []), (lambda step, size: size * (1 + step / 4), ["drift"])]
)
def test_growing_batches_are_no_drift_unless_time_outgrows_them(cost, warned):
    report = timed(BySize(each=cost, backward=5), sized([20 + step // 2 for step in range(100)]))
    assert codes(report.findings) == warned
    assert warned or notes(report)["drift"].evidence["causes"] == ["input_growth"]


@pytest.mark.parametrize("on_new_shapes", [True, False])
def test_new_shapes_explain_stalls(on_new_shapes):
    def cost(step, size):
        is_new, _ = size not in seen, seen.add(size)
        return 5 + 200 * (is_new if on_new_shapes else step % 17 == 0)

    seen = set()
    finding = only(timed(BySize(each=cost), sized([1 + step // 10 for step in range(200)])).findings)
    assert (finding.code, finding.evidence["causes"]) == ("stall", ["new_shapes"] * on_new_shapes)


def test_time_by_optimizer():
    class Adversarial(Manual):
        def configure_optimizers(self):
            return [torch.optim.Adam(self.parameters()), CostlySGD(self.parameters(), lambda: spend(3))]

        def training_step(self, batch, batch_idx):
            for optimizer, ms in zip(self.optimizers(), (2, 40), strict=True):
                spend(ms)
                self.manual_backward(self.loss(batch))
                optimizer.step()

    report = timed(Adversarial(backward=1), loader(10))
    assert report.optimizers == pytest.approx({"Adam": 0.03, "CostlySGD": 0.44})
    assert timed(Model(forward=1)).optimizers == {}


def test_a_warning_is_shown_as_ours():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        timed(Model(), loader(40, ms=50), timer=StepTimeCallback(summary=False))
    assert [each.filename for each in caught if each.category is StepTimeWarning] == ["lightning-steptime"]


@pytest.mark.parametrize(("threads", "busy", "found"), [(8, 0.8, ["oversubscribed"]), (8, 0, []), (2, 0.5, [])])
def test_oversubscribed(threads, busy, found):
    digest = digest_of(made_up_rows(200, lambda step: {}), other_threads_share=busy)
    digest.facts["settings"] |= {"threads": threads, "cores_per_rank": 2}
    assert codes(build_report(digest).findings) == found


@pytest.mark.parametrize("grows", [True, False])
def test_a_csv_file_that_is_written_again_and_again(grows):
    digest = digest_of(made_up_rows(300, lambda step: {"logging": step / 5 if grows else 30}))
    digest.facts["settings"] |= {"loggers": ["CSVLogger"]}
    finding = only(build_report(digest).findings)
    assert (finding.code, "new key" in finding.fix, "local disk" in finding.fix) == ("slow-logging", grows, False)


def on_two_like_ranks(rows):
    digest = digest_of(rows, world_size=2)
    own = digest.rank_totals()
    return only(build_report(digest, [RankTotals(1, own.steps, own.seconds, own.warm_up)]).findings)


def test_waits_of_self_log_are_told_from_the_gradients():
    rows = made_up_rows(100, lambda step: {"comm": 30})
    assert on_two_like_ranks(rows).evidence["causes"] == []
    for row in rows[5::20]:
        line = Line("train.py:7 Net.training_step", "pytorch_lightning.LightningModule.log", True)
        row.update({"lines_traced": 1, "line/" + line.key("comm"): 27_000})
    finding = on_two_like_ranks(rows)
    assert (finding.evidence["causes"], finding.evidence["lines"][0]["location"]) == (["sync_dist"], "train.py:7")


def test_unequal_batches_are_told_from_a_slow_network():
    rows = made_up_rows(100, lambda step: {"comm": 40 * (step % 2), "forward": 40 * (1 - step % 2)})
    for row in rows[1:]:
        row["elements"] = 100 if row.get("step", 0) % 2 else 900
    assert on_two_like_ranks(rows).evidence["causes"] == ["unequal_work"]


def test_one_long_wait_is_not_spread_over_the_steps():
    finding = on_two_like_ranks(made_up_rows(24, lambda step: {"comm": 5000 if step == 20 else 1}))
    assert (finding.code, finding.evidence["steps"], finding.seconds_lost) == ("stall", [20], pytest.approx(5, rel=0.2))


def test_ranks_that_are_late_at_the_end_are_waited_for_once_in_each_run(monkeypatch):
    waits, store = [], torch.distributed.HashStore()
    monkeypatch.setattr(mailbox, "wait_until", lambda condition, seconds: waits.append(seconds))
    for _ in range(2):
        boxes = [mailbox.Mailbox(store, topic, rank, 2) for rank in (0, 1) for topic in ("timing", "lr")]
        for box in boxes:
            box.join()
        for box in boxes[:2]:
            box.count("ended", 1)
            box.wait_at_the_end("ended")
    assert waits == [5, 5]


def test_hyperparameters_that_take_long_to_save():
    rows = made_up_rows(100)
    rows[0]["logging"] = 2_400_000
    waits = {Line("", "pytorch_lightning._log_hyperparams", False).key("logging"): 2_200_000}
    [note] = build_report(digest_of(rows, long_waits=waits)).findings
    assert (note.code, note.evidence["bucket"], "save_hyperparameters(ignore" in note.fix) == (
        "slow-line",
        "setup",
        True,
    )
