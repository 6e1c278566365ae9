"""A planted cost lands in its own bucket and in no other, however the training is set up."""

import pytest
import torch

from lightning_steptime import StepTimeCallback, section

from harness import (
    LIGHTNING,
    CostlySGD,
    Manual,
    Model,
    Recording,
    Samples,
    SlowToStart,
    Validated,
    assert_ms,
    lightning,
    loader,
    make_trainer,
    pl,
    spend,
    timed,
)

COSTS = {"forward": 10, "backward": 20, "optimizer": 5, "transfer": 1}


def times(count, **more):
    return {name: ms * count for name, ms in COSTS.items()} | more


def test_every_bucket_of_an_automatic_fit(tmp_path):
    class Hooked(Validated):
        def on_before_optimizer_step(self, optimizer):
            spend(2)

        def on_save_checkpoint(self, checkpoint):
            spend(70)

    class Slow(pl.Callback):
        def on_train_batch_end(self, *args):
            spend(4)

    logger = Recording(ms=6)
    train = SlowToStart(Samples(8, ms=1.5), batch_size=2)
    model = Hooked(**COSTS, setup=300, validation=7)
    options = {"max_epochs": 2, "num_sanity_val_steps": 1, "enable_checkpointing": True, "logger": logger}
    report = timed(model, train, loader(2, ms=2), [Slow()], **options)

    assert report.steps == 8
    validation = 5 * (7 + 2 + 1)
    between = {"setup": 300, "loader_start": 2 * 503, "validation": validation, "checkpoint": 140}
    assert_ms(report, **times(8, data=6 * 3, callbacks=8 * 6, logging=6 * logger.calls), **between)
    assert report.hooks["Slow.on_train_batch_end"] == pytest.approx(0.032)
    assert report.hooks["Hooked.on_before_optimizer_step"] == pytest.approx(0.016)


def test_what_did_not_happen_is_absent():
    assert {"comm", "validation", "checkpoint"}.isdisjoint(timed(Model(**COSTS)).seconds)


def test_accumulation_with_a_short_last_window():
    report = timed(Model(**COSTS), loader(7, ms=3), accumulate_grad_batches=3)
    assert report.steps == 3
    assert_ms(report, **times(7, optimizer=15, data=18, loader_start=3))


def test_clipping_is_the_optimizers():
    class Clipping(Model):
        def configure_gradient_clipping(self, optimizer, gradient_clip_val, gradient_clip_algorithm):
            spend(3)
            self.clip_gradients(optimizer, gradient_clip_val, gradient_clip_algorithm)

    assert_ms(timed(Clipping(**COSTS), gradient_clip_val=0.1), **times(4, optimizer=32))


def test_clipping_by_hand_is_the_optimizers_too():
    class Clipping(Manual):
        def slowly(self):
            spend(3)
            yield from self.parameters()

        def manual_backward(self, loss):
            super().manual_backward(loss)
            torch.nn.utils.clip_grad_norm_(self.slowly(), 1)

    assert_ms(timed(Clipping(**COSTS)), **times(4, optimizer=32))


@pytest.mark.parametrize("kind", [Model, Manual])
def test_a_gradient_scaler_that_skips_updates(kind):
    class Overflowing(kind):
        def loss(self, batch):
            return super().loss(batch) * (float("inf") if self.batches == 2 else 1)

    plugins = lightning("plugins.precision")
    mixed = getattr(plugins, "MixedPrecision", None) or plugins.MixedPrecisionPlugin
    plugin = mixed("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=1))
    report = timed(Overflowing(**COSTS), plugins=[plugin])
    assert report.steps == 4
    assert_ms(report, **times(4, optimizer=15))


@pytest.mark.parametrize("mode", ["automatic", "wrapped", "raw"])
def test_lbfgs_closures_are_not_the_optimizers(mode):
    class Searching(Model):
        evaluations = 0

        def make_optimizer(self):
            return torch.optim.LBFGS(self.parameters(), lr=0.01, max_iter=3)

        def training_step(self, batch, batch_idx):
            def closure():
                self.evaluations += 1
                loss = self.loss(batch)
                if mode != "automatic":
                    self.zero_grad()
                    self.manual_backward(loss)
                return loss

            return closure() if mode == "automatic" else self.optimizers(mode == "wrapped").step(closure)

    model = Searching(forward=10, backward=20)
    model.automatic_optimization = mode == "automatic"
    report = timed(model)
    assert (report.steps, model.evaluations) == (4, 12)
    assert_ms(report, forward=120, backward=240)


@pytest.mark.parametrize("raw_optimizer", [False, True])
@pytest.mark.parametrize("raw_backward", [False, True])
def test_manual_optimization(raw_optimizer, raw_backward):
    report = timed(Manual(raw_optimizer, raw_backward, **COSTS), loader(ms=3))
    assert report.steps == 4
    assert_ms(report, **times(4, data=9, loader_start=3))


class TwoOptimizers(Manual):
    def configure_optimizers(self):
        return [CostlySGD([parameter], lambda: self.pay("optimizer")) for parameter in self.parameters()]

    def training_step(self, batch, batch_idx):
        for name, optimizer in zip(("generator", "critic"), self.optimizers(), strict=True):
            with section(name):
                self.manual_backward(self.loss(batch))
                optimizer.step()


def test_two_optimizers_make_one_step():
    report = timed(TwoOptimizers(**COSTS))
    assert report.steps == 4
    assert_ms(report, **times(8, transfer=4))
    assert report.sections == pytest.approx({"generator": 0.14, "critic": 0.14})


def test_an_optimizer_step_that_raises_and_is_caught():
    class Catching(Manual):
        def make_optimizer(self):
            return CostlySGD(self.parameters(), lambda: 1 / (self.batches - 2))

        def training_step(self, batch, batch_idx):
            try:
                super().training_step(batch, batch_idx)
            except ZeroDivisionError:
                self.caught = True

    model = Catching(raw_optimizer=True, forward=10, transfer=1)
    assert_ms(timed(model), forward=40, transfer=4)
    assert model.caught


def test_a_step_that_takes_the_iterator():
    class Pulling(Model):
        def training_step(self, dataloader_iter):
            first, second = next(dataloader_iter), next(dataloader_iter)
            return self.loss(first[0] + second[0])

    logger = Recording()
    report = timed(Pulling(forward=10, backward=20), loader(6, ms=3), logger=logger)
    assert report.steps == 3
    assert_ms(report, forward=30, backward=60, data=15, loader_start=3)
    assert "steptime/samples_per_s" not in logger.points


def test_an_unsized_loader():
    report = timed(Model(**COSTS), loader(ms=3, sized=False), max_epochs=2)
    assert report.steps == 8
    assert_ms(report, **times(8, data=18, loader_start=6))


def test_combined_loaders():
    class Combining(Model):
        def training_step(self, batch, batch_idx):
            return self.loss(batch["long"] + batch["short"])

    report = timed(Combining(**COSTS), {"long": loader(4, ms=3), "short": loader(2, ms=2)})
    assert_ms(report, **times(4, data=15, loader_start=5))


@pytest.mark.parametrize("fresh", [True, False])
def test_a_loader_inside_the_step_is_data(fresh):
    kept = iter(loader(ms=8))

    class Reading(Model):
        def training_step(self, batch, batch_idx):
            return self.loss(next(iter(SlowToStart(Samples(2, ms=8))) if fresh else kept))

    assert_ms(timed(Reading(**COSTS)), **times(4, data=4 * (508 if fresh else 8)))


def test_a_step_that_returns_none():
    class Skipping(Model):
        def training_step(self, batch, batch_idx):
            loss = self.loss(batch)
            return loss if batch_idx % 2 else None

    report = timed(Skipping(**COSTS))
    assert report.steps == 4
    assert_ms(report, **times(4, backward=40))


def test_an_epoch_cut_short_by_the_module():
    class Cutting(Model):
        def on_train_batch_start(self, batch, batch_idx):
            return -1 if batch_idx == 2 else None

    report = timed(Cutting(**COSTS), loader(ms=3), max_epochs=2)
    assert report.steps == 4
    assert_ms(report, **times(4, transfer=6, data=12, loader_start=6))


def test_a_loader_that_yields_none():
    batch = torch.ones(2, 4)
    report = timed(Model(**COSTS), torch.utils.data.DataLoader([batch, None, batch], None, collate_fn=lambda x: x))
    assert report.steps == 3
    assert_ms(report, **times(2, transfer=3))


def test_validation_in_the_middle_of_a_window_is_no_part_of_the_step():
    options = {"val_check_interval": 3, "accumulate_grad_batches": 2}
    report = timed(Validated(**COSTS, validation=100), loader(6), loader(1), **options)
    assert_ms(report, **times(6, optimizer=15, validation=202))
    assert (report.steps, report.median_ms["step"], report.p95_ms["step"]) == (3, pytest.approx(67), pytest.approx(67))


def test_resuming_in_mid_epoch_logs_where_self_log_does():
    class Logging(Model):
        def training_step(self, batch, batch_idx):
            self.log("own", 1.0)
            return super().training_step(batch, batch_idx)

    saving = pl.callbacks.ModelCheckpoint(".", "saved-{step}", every_n_train_steps=3, save_top_k=-1)
    make_trainer(saving, enable_checkpointing=True).fit(Logging(), loader(8))
    logger = Recording()
    options = {"logger": logger, "log_every_n_steps": 1, "max_epochs": 2, "ckpt_path": "saved-step=3.ckpt"}
    report = timed(Logging(**COSTS), loader(8), **options)
    assert logger.steps("steptime/step_ms") == logger.steps("own")
    assert_ms(report, **times(len(logger.steps("own"))))


def test_sections_nest_and_change_no_bucket():
    class Sectioned(Validated):
        def loss(self, batch):
            with section("outer"):
                spend(1)
                with section("inner"), section("outer"):
                    return super().loss(batch)

        def validation_step(self, batch, batch_idx):
            with section("metrics"):
                spend(9)

    logger = Recording()
    report = timed(Sectioned(forward=10), val=loader(1), logger=logger)
    assert_ms(report, forward=44, validation=9)
    assert report.sections == pytest.approx({"outer": 0.044, "inner": 0.04, "metrics": 0.009})
    assert logger.points["steptime/section/inner_ms"] == [(3, 10)]


def test_a_section_outside_a_fit_does_nothing():
    timer = StepTimeCallback()
    timed(Model(), timer=timer)
    with pytest.raises(KeyError), section("late"):
        raise KeyError
    assert timer.report().sections == {}


def test_section_names_are_bounded(our_warnings):
    class Naming(Model):
        def loss(self, batch):
            with section(f"batch {self.batches}"):
                return super().loss(batch)

    assert len(timed(Naming(), loader(110)).sections) == 100
    assert len(our_warnings()) == 1


@pytest.mark.skipif(LIGHTNING < (2, 2), reason="Lightning's own check refuses a compiled module under this torch")
@pytest.mark.parametrize("kind", ["automatic", "wrapped", "raw"])
def test_compiled_modules_keep_their_graphs(kind):
    class Compiled(Model):
        def training_step(self, batch, batch_idx):
            with section("traced"):
                loss = self.layer(batch).sin().mean()
            if kind != "automatic":
                loss.backward() if kind == "raw" else self.manual_backward(loss)
                torch.nn.utils.clip_grad_norm_(self.parameters(), 1)
                self.optimizers(kind == "wrapped").step()
            return loss

    def graphs(*callbacks):
        seen = []

        def backend(graph, inputs):
            seen.append([node.op for node in graph.graph.nodes])
            return graph.forward

        torch.compiler.reset()
        model = Compiled(optimizer=5)
        model.automatic_optimization = kind == "automatic"
        make_trainer(*callbacks).fit(torch.compile(model, backend=backend, fullgraph=kind == "automatic"), loader(12))
        return seen

    timer = StepTimeCallback(summary=False)
    assert graphs(timer) == graphs() != []
    assert_ms(timer.report(), optimizer=60)
    assert "backward" in timer.report().seconds


@pytest.mark.parametrize("stage", ["fit", "test"])
def test_preparing_the_data_is_setup(stage):
    class Caching(pl.LightningDataModule):
        def prepare_data(self):
            spend(3000)

        def setup(self, stage):
            spend(14_000)

        def train_dataloader(self):
            return loader()

        test_dataloader = train_dataloader

    class Tested(Model):
        def prepare_data(self):
            spend(500)

        def test_step(self, batch, batch_idx):
            self.pay("forward")

    timer = StepTimeCallback(summary=False)
    trainer = make_trainer(timer)
    for _ in range(2 if stage == "test" else 1):
        spend(999)  # before the stage, and so no part of it
        getattr(trainer, stage)(Tested(forward=10), datamodule=Caching())
        assert_ms(timer.report(), setup=17_500, forward=40)
