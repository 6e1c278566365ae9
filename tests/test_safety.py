"""We never change, hang or crash a training run, and leave nothing behind."""

import _thread
import copy
import gc
import inspect
import os
import pickle
import random
import signal
import threading
import warnings
import weakref
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.optim import lr_scheduler as schedulers
from torch.optim import optimizer as optimizer_module
from torch.utils.data import DataLoader, dataloader

from lightning_steptime import LRScheduleCheck, StepTimeCallback, load_report, section
from lightning_steptime.record import digest, ledger, timeline, writer
from lightning_steptime.schedule import fit as checked_fit
from lightning_steptime.schedule import follower, pace, track
from lightning_steptime.timing import alerts, clocks, fit, outputs, pauses, points, recorder, torch_probes, vitals
from lightning_steptime.trainer import probes

from harness import (
    CLOCK,
    Manual,
    Model,
    Recording,
    Samples,
    Validated,
    assert_ms,
    lightning,
    loader,
    make_trainer,
    pl,
    timed,
)


def cosine(optimizer):
    return schedulers.CosineAnnealingLR(optimizer, 12)


def both():
    return [StepTimeCallback(summary=False), LRScheduleCheck()]


def wraps_of(trainer):
    """Everything that we ever wrap or register with."""
    loop = trainer.fit_loop
    owners = [
        trainer,
        trainer.profiler,
        trainer.strategy,
        loop,
        loop.epoch_loop,
        loop.epoch_loop.val_loop,
        *trainer.loggers,
    ]
    iterators = dataloader._BaseDataLoaderIter.__next__, dataloader._MultiProcessingDataLoaderIter._shutdown_workers
    return [
        [name for owner in owners for name, value in vars(owner).items() if hasattr(value, "disarm")],
        [id(f) for f in (torch.autograd.backward, DataLoader.__iter__, torch.nn.utils.clip_grad_norm_, *iterators)],
        [*gc.callbacks, *optimizer_module._global_optimizer_pre_hooks, *optimizer_module._global_optimizer_post_hooks],
    ]


class Noisy(Validated, Manual):
    def loss(self, batch):
        self.log("own", 1.0)
        with section("noise"):
            return super().loss(torch.nn.functional.dropout(batch) * random.random() * np.random.rand())

    def training_step(self, batch, batch_idx):
        self.lrs.append(self.trainer.optimizers[0].param_groups[0]["lr"])
        return (Model if self.automatic_optimization else Manual).training_step(self, batch, batch_idx)

    def make_optimizer(self):
        return torch.optim.Adam(self.parameters(), 0.01)


@pytest.mark.real_clock
@pytest.mark.parametrize("seed", range(40))
def test_nothing_changes(seed):
    def run(*ours):
        draw = random.Random(seed)
        scheduler = draw.choice(
            [
                None,
                cosine,
                lambda o: schedulers.LambdaLR(o, lambda s: 0.9**s),
                lambda o: schedulers.OneCycleLR(o, 0.1, 99),
            ]
        )
        automatic, sized = draw.random() < 0.6, draw.random() < 0.7
        options = {
            "accumulate_grad_batches": draw.randint(1, 3) if automatic else 1,
            "gradient_clip_val": draw.choice([None, 0.1]) if automatic else None,
            "precision": draw.choice(["32-true", "bf16-mixed"]),
            "val_check_interval": draw.choice([1.0, 3]),
            "limit_train_batches": draw.choice([None, 5]),
            "num_sanity_val_steps": draw.choice([0, 1]),
            "max_steps": draw.choice([-1, -1, 7]),
            "log_every_n_steps": 1,
        }
        style = (draw.random() < 0.3, draw.random() < 0.3, scheduler is not None)
        interval = draw.choice(["step", "epoch"])
        data = loader(7, sized=sized, shuffle=sized, num_workers=int(draw.random() < 0.1))
        checkpoint = None
        for epochs in draw.choice([[3], [1, 3]]):
            model, logger = Noisy(*style, scheduler=scheduler, interval=interval), Recording()
            model.automatic_optimization, model.lrs = automatic, []
            pl.seed_everything(seed)
            trainer = make_trainer(*ours, logger=logger, max_epochs=epochs, **options)
            trainer.fit(model, data, loader(2), ckpt_path=checkpoint)
            trainer.save_checkpoint(checkpoint := "saved.ckpt")
        state = torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist(), np.random.rand()
        return [parameter.tolist() for parameter in model.parameters()], model.lrs, state, logger

    timer, check = both()
    *with_us, logger = run(timer, check)
    assert with_us == list(run()[:-1])
    report = timer.report()
    assert logger.steps("steptime/step_ms") == logger.steps("own")
    assert report.steps == len(logger.steps("own"))
    assert all(len(set(logger.steps(key))) == len(logger.steps(key)) for key in list(logger.points) if "/" in key)
    assert all(value >= 0 for key in list(logger.points) for value in logger.values(key))
    assert report.wall_seconds == pytest.approx(sum(report.seconds.values()))
    assert logger.points["lr_expected/Adam"] in ([], logger.points["lr/Adam"])


@pytest.fixture(autouse=True)
def no_seed_left():
    yield
    os.environ.pop("PL_GLOBAL_SEED", None)
    os.environ.pop("PL_SEED_WORKERS", None)


@pytest.mark.parametrize("saved_with_us", [True, False])
def test_checkpoints_go_both_ways(saved_with_us):
    trainer = make_trainer(*both() * saved_with_us)
    trainer.fit(Model(cosine), loader())
    trainer.save_checkpoint("saved.ckpt")
    assert not torch.load("saved.ckpt", weights_only=True)["callbacks"]
    trainer = make_trainer(*both() * (not saved_with_us), max_epochs=3)
    trainer.fit(Model(cosine), loader(), ckpt_path="saved.ckpt")
    assert trainer.global_step == 12


def methods(*classes):
    return [(cls, name) for cls in classes for name, member in vars(cls).items() if inspect.isfunction(member)]


# All but the three that contain a fault themselves; the next test fails inside `mark`.
BREAKABLE = [
    (cls, name)
    for cls, name in methods(
        fit.TimedFit,
        outputs.Outputs,
        recorder.Recorder,
        points.Points,
        alerts.Alerts,
        vitals.Vitals,
        probes.LoopProbes,
        torch_probes.TorchProbes,
        digest.Digest,
        ledger.Ledger,
        writer.RecordWriter,
        timeline.Timeline,
        checked_fit.CheckedFit,
        track.Track,
        pace.Pace,
        follower.Follower,
    )
    if name not in ("mark", "stop", "undo")
] + [(pauses, "watch_collector"), (pauses, "watch_compiler")]


@pytest.mark.parametrize(("cls", "name"), BREAKABLE, ids=lambda value: getattr(value, "__name__", value))
def test_a_fault_of_ours_never_stops_training(cls, name, monkeypatch, our_warnings, faults):
    def broken(*args, **kwargs):
        calls.append(name)
        raise RuntimeError("injected")

    calls = []
    monkeypatch.setattr(cls, name, broken)
    model = Manual(scheduler=cosine, step_scheduler=True, forward=300)
    trainer = make_trainer(*both(), logger=Recording(), max_epochs=2)
    before = wraps_of(trainer)
    trainer.fit(model, loader(6))
    assert model.batches == 12
    assert len(our_warnings()) == bool(calls) == bool(faults)
    assert wraps_of(trainer) == before


def test_a_clock_that_fails_keeps_the_report_so_far(monkeypatch, our_warnings, faults):
    model = Model(forward=1000)
    clock = clocks.HostClock(CLOCK)
    clock.stamp = lambda: CLOCK() + 0 // (model.batches < 20)
    monkeypatch.setattr(clocks, "choose_clock", lambda *_: clock)
    report = timed(model, loader(40))
    assert (model.batches, len(our_warnings()), len(faults)) == (40, 1, 1)
    assert 15 <= report.steps < 20
    assert "stopped early" in report.notes[0]


def test_a_probe_that_does_not_fit_leaves_its_bucket_absent(monkeypatch, our_warnings, faults):
    monkeypatch.setattr(probes.LoopProbes, "data", lambda self: self._span(self._epoch_loop, "renamed", probes.DATA))
    report = timed(Model(forward=10), loader(ms=3))
    assert_ms(report, forward=40, other=12)
    assert "data" not in report.seconds
    assert len(our_warnings()) == len(faults) == 1


def test_a_logger_that_refuses_our_keys(our_warnings, faults):
    class Refusing(Recording):
        def log_metrics(self, metrics, step=None):
            raise ValueError("no slashes")

    good = Recording()
    timed(Model(), logger=[Refusing(), good], log_every_n_steps=1)
    assert (len(good.points["steptime/step_ms"]), len(our_warnings()), len(faults)) == (4, 1, 1)


def test_warnings_as_errors_do_not_stop_training():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "input-bound")
        assert timed(Model(forward=10), loader(200, ms=50)).steps == 200


def interrupt(error):
    raise error


@pytest.mark.parametrize("kind", [Model, Manual])
@pytest.mark.parametrize(
    "disturb",
    [
        lambda: interrupt(KeyError("mine")),
        lambda: interrupt(KeyboardInterrupt()),
        lambda: signal.raise_signal(signal.SIGTERM),
    ],
    ids=["exception", "ctrl-c", "sigterm"],
)
def test_a_fit_that_is_cut_short_ends_as_it_would_without_us(kind, disturb, capsys):
    def run(*ours):
        model = kind(forward=lambda batches: disturb() or 10 if batches == 4 else 10)
        trainer = make_trainer(*ours, logger=logger)
        before, outcome = wraps_of(trainer), None
        try:
            trainer.fit(model, loader(9))
        except BaseException as error:  # noqa: BLE001
            outcome = repr(error)
        assert wraps_of(trainer) == before
        return outcome, model.batches

    logger, timer = Recording(), StepTimeCallback(dirpath="record")
    assert run(timer, LRScheduleCheck()) == run()
    assert timer.report().steps in (3, 4)
    assert load_report("record") == timer.report()
    assert "The fit ended with" in capsys.readouterr().out
    assert logger.values("steptime/forward_ms") == [10]


@pytest.mark.real_clock
def test_a_ctrl_c_during_a_collection_is_not_lost():
    class Collecting(Model):
        def loss(self, batch):
            gc.collect()  # other garbage may have finalizers, which lose the signal too
            # The collector calls this built-in, so the signal is pending when the collection ends.
            loop = []
            loop.append(loop)
            loop.append(type("Interrupting", (), {"__del__": staticmethod(_thread.interrupt_main)})())
            del loop
            gc.collect()
            return super().loss(batch)

    model = Collecting()
    with suppress(SystemExit):  # Lightning exits after a Ctrl-C, from 2.4 on
        make_trainer(*both()).fit(model, loader())
    assert model.batches == 1


def test_a_subclass_may_use_any_hook():
    class Subclass(StepTimeCallback):
        calls = 0

        def on_before_backward(self, *args):
            super().on_before_backward(*args)
            self.calls += 1

    timer = Subclass()
    assert timed(Model(), timer=timer).steps == timer.calls == 4


def test_everything_pickles_during_and_after_a_fit():
    trainer = make_trainer(*both(), Pickling(), logger=pl.loggers.CSVLogger("logs"))
    trainer.fit(Plain(), loader())
    restored = pickle.loads(pickle.dumps(trainer))
    assert restored.callbacks[0].report() == trainer.callbacks[0].report()
    assert trainer.callbacks[2].copies == 2


class Plain(Model):
    def make_optimizer(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class Pickling(pl.Callback):
    def on_train_batch_end(self, trainer, module, *args):
        parts = (module, trainer.callbacks, trainer.logger, trainer.profiler)
        copies = [pickle.loads(pickle.dumps(parts)), copy.deepcopy(parts)]
        self.copies = sum(not hasattr(parts[2].log_metrics, "disarm") for parts in copies)


def test_fit_twice_and_one_callback_in_two_trainers():
    timer, logger = StepTimeCallback(), Recording()
    trainer = make_trainer(timer, logger=logger)
    trainer.fit(Model(forward=10), loader())
    trainer.fit_loop.max_epochs = 3
    trainer.fit(Model(forward=20), loader())
    assert_ms(timer.report(), forward=160)
    assert logger.points["steptime/step_ms"] == [(3, 10), (11, 20)]
    assert_ms(timed(Model(backward=5), timer=timer), backward=20)


def test_two_callbacks_in_one_trainer_log_once():
    second, logger = StepTimeCallback(summary=False), Recording()
    report = timed(Model(forward=10), callbacks=[second], logger=logger)
    assert (second.report(), logger.points["steptime/step_ms"]) == (report, [(3, 10)])


def test_validate_test_and_predict_are_left_alone():
    class Everything(Validated):
        test_step = predict_step = lambda self, batch, batch_idx: self.pay("forward")

    timer, model = StepTimeCallback(), Everything(forward=10)
    trainer = make_trainer(timer, LRScheduleCheck())
    trainer.fit(model, loader())
    report = timer.report()
    for run in (trainer.validate, trainer.test, trainer.predict):
        run(model, loader())
    assert timer.report() == report


def test_the_tuner_is_no_part_of_the_run(capsys):
    class Tunable(Model):
        batch_size, lr = 2, 0.1

        def train_dataloader(self):
            return DataLoader(Samples(64), self.batch_size)

    timer, model = StepTimeCallback(dirpath="record"), Tunable(forward=10)
    trainer = make_trainer(timer, LRScheduleCheck())
    tuner = lightning("tuner").Tuner(trainer)
    tuner.scale_batch_size(model, max_trials=2)
    tuner.lr_find(model, num_training=15)
    assert "lightning-steptime" not in capsys.readouterr().out
    assert not Path("record").exists()
    trainer.fit(model)
    assert_ms(timer.report(), forward=10 * 64 // model.batch_size)
    report = timed(
        Tunable(forward=10), callbacks=[pl.callbacks.LearningRateFinder(num_training_steps=15)], max_epochs=2
    )
    assert report.seconds["forward"] == pytest.approx(report.steps / 100)
    assert report.seconds["setup"] > 0


def test_the_profiler_still_decorates():
    class Decorating(Model):
        def loss(self, batch):
            return self.trainer.profiler.profile("mine")(super().loss)(batch)

    assert_ms(timed(Decorating(forward=10)), forward=40)


def test_the_users_time_limit_strikes_inside_our_code_too(faults):
    class Alarmed(Recording):
        def log_metrics(self, metrics, step=None):
            signal.raise_signal(signal.SIGUSR1)

    model, before = Model(), signal.signal(signal.SIGUSR1, lambda *args: interrupt(TimeoutError()))
    with pytest.raises(TimeoutError):
        timed(model, logger=Alarmed(), log_every_n_steps=1)
    signal.signal(signal.SIGUSR1, before)
    assert model.batches == 1
    assert {type(fault) for fault in faults} == {TimeoutError}


def test_a_users_profiler_sees_what_it_would():
    def counts(*ours):
        profiler = pl.profilers.SimpleProfiler()
        make_trainer(*ours, profiler=profiler).fit(Model(forward=10), loader(ms=1))
        return {name: len(times) for name, times in profiler.recorded_durations.items() if "StepTime" not in name}

    timer = StepTimeCallback()
    assert counts(timer) == counts()
    assert_ms(timer.report(), forward=40, data=3, loader_start=1)


@pytest.mark.parametrize("name", ["StochasticWeightAveraging", "WeightAveraging"])
def test_callbacks_that_copy_the_model(name):
    kind = getattr(pl.callbacks, name, None) or pytest.skip(f"this Lightning has no {name}")
    averaging = kind(0.01, 2) if name.startswith("Stoch") else kind()
    report = timed(Model(cosine, forward=10), callbacks=[averaging, LRScheduleCheck()], max_epochs=3)
    assert_ms(report, forward=120)
    assert report.findings == []


class SectionedSamples(Samples):
    def __getitem__(self, index):
        with section("worker"):
            return next(iter(loader(1)))[0]


def test_other_processes_and_threads_leave_no_marks():
    class Threading(Model):
        def loss(self, batch):
            thread = threading.Thread(target=lambda: SectionedSamples(1)[0])
            thread.start()
            thread.join()
            return super().loss(batch)

    report = timed(Threading(forward=10), DataLoader(SectionedSamples(8), 2, num_workers=1))
    assert (report.steps, report.sections, report.findings) == (4, {}, [])


def test_a_hundred_fits_leak_nothing():
    callbacks, trainers = both(), []
    before = wraps_of(make_trainer()), threading.active_count(), len(os.listdir("/dev/fd"))
    for _ in range(100):
        trainer = make_trainer(*callbacks, logger=Recording())
        trainer.fit(Manual(scheduler=cosine, step_scheduler=True), loader(3))
        trainers.append(weakref.ref(trainer))
    gc.collect()
    assert sum(reference() is not None for reference in trainers[1:-1]) == 0
    assert wraps_of(trainer) == before[0]
    assert threading.active_count() <= before[1]
    assert len(os.listdir("/dev/fd")) <= before[2]


@pytest.mark.parametrize(
    ("kind", "options", "said"),
    [
        (StepTimeCallback, {"sync": "cuda"}, "'cuda'.*'events' or 'blocking'"),
        (StepTimeCallback, {"log_every_n_steps": 0}, "=0.*whole number"),
        (StepTimeCallback, {"log_every_n_steps": 2.5}, "2.5.*whole number"),
        (StepTimeCallback, {"dirpath": 3}, "=3.*path"),
        (StepTimeCallback, {"summary": "no"}, "'no'.*True or False"),
        (StepTimeCallback, {"ignore": ["drfit"]}, "'drfit'.*drift"),
        (LRScheduleCheck, {"on_error": "stop"}, "'stop'.*'warn' or 'raise'"),
        (LRScheduleCheck, {"expect": 0.1}, "0.1.*function"),
        (LRScheduleCheck, {"ignore": 5}, "5.*lr-mismatch"),
    ],
)
def test_a_wrong_option_is_refused_at_construction(kind, options, said):
    with pytest.raises(ValueError, match=said):
        kind(**options)
