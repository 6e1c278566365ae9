"""StepTimer finds the steps and phases of loops that it is told nothing about."""

import copy
import gc
import io
import pickle
import random
import sys
import threading
import time
import weakref
from contextlib import nullcontext, suppress
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.data import DataLoader, IterableDataset

from lightning_steptime import StepTimeCallback, StepTimer, load_report, load_steps, section
from lightning_steptime.measure.outputs import Outputs

from harness import CLOCK, Model, Samples, assert_ms, codes, loader, make_trainer, only, spend
from loops import Net, NetWithLoss, sgd, step, timed_block, train

BATCH = torch.ones(2, 4)


def test_each_second_goes_to_its_bucket():
    def script():
        spend(100)
        model = Net(forward=3, backward=5)
        train(model, sgd(model, 2), loader(4, ms=7), epochs=3, after_step=lambda: spend(1))

    report = timed_block(script, dirpath="record")
    assert_ms(report, setup=100, loader_start=21, data=63, forward=36, backward=60, optimizer=24, other=12)
    assert (report.steps, report.median_ms["forward"]) == (12, 3)
    steps = load_steps("record")
    assert (list(steps["epoch"]), set(steps["samples"])) == ([0] * 4 + [1] * 4 + [2] * 4, {2})
    assert load_report("record") == report


def test_a_loader_that_has_no_name_still_gets_advice_on_its_workers():
    def script():
        model = Net(forward=10)
        optimizer = sgd(model)
        for batch in loader(100, ms=30):
            step(model, optimizer, batch)

    report = timed_block(script)
    assert report.settings["num_workers"] == [0]
    assert "num_workers from 0" in only(report.findings).fix


def test_the_loss_is_forward_and_a_pass_over_the_data_before_training_is_setup():
    def script():
        batches = loader(3, ms=10)
        sum(batch.mean() for batch in batches)
        model = Net(forward=3)
        model(BATCH)
        spend(50)
        optimizer = sgd(model)
        for batch in batches:
            output = model(batch)
            spend(2)
            output.square().mean().backward()
            optimizer.step()

    assert_ms(timed_block(script), setup=83, loader_start=10, data=20, forward=15)


@pytest.mark.parametrize("reads_ahead", [0, 1, 4])
def test_accumulation(reads_ahead):
    def ahead(batches):
        waiting = []
        for batch in batches:
            waiting.append(batch)
            if len(waiting) == 4 == reads_ahead:  # a whole window, as Hugging Face's Trainer does
                yield from waiting
                waiting = []
            elif len(waiting) > reads_ahead:
                yield waiting.pop(0)
        yield from waiting

    def script():
        model = Net(forward=1, backward=2)
        optimizer = sgd(model, 4)
        for _ in range(2):
            for index, batch in enumerate(ahead(loader(12)), 1):
                model(batch).sum().backward()
                if index % 4 == 0:
                    optimizer.step()

    report = timed_block(script, dirpath="record")
    assert_ms(report, forward=24, backward=48, optimizer=24)
    assert (list(load_steps("record")["samples"]), report.median_ms["step"]) == ([8] * 6, 16)


@pytest.mark.parametrize("batches", [loader(6), [BATCH] * 6], ids=["loader", "list"])
def test_two_optimizers_make_one_step(batches):
    generator, critic = Net(forward=1), Net(forward=2, backward=3)
    first, second = sgd(critic, 4), sgd(generator, 5)

    def script():
        for batch in batches:
            with torch.no_grad():
                fake = generator(batch).expand(2, 4)
            critic(fake).sum().backward()
            first.step()
            critic(generator(batch).expand(2, 4)).sum().backward()
            second.step()

    report = timed_block(script)
    assert (report.steps, report.median_ms["step"], "validation" in report.seconds) == (6, pytest.approx(21), False)
    assert sorted(report.learning_rates) == ["CostlySGD", "CostlySGD-1"]


def test_a_step_whose_update_the_scaler_skips_is_still_a_step(our_warnings):
    model, scaler = Net(forward=1, backward=2), torch.amp.GradScaler("cpu")
    optimizer = sgd(model, 4)

    def script():
        for index, batch in enumerate(loader(80)):
            optimizer.zero_grad()
            scaler.scale(model(batch).sum() * (float("inf") if index % 2 else 1e-3)).backward()
            scaler.step(optimizer)
            scaler.update()

    report = timed_block(script)
    assert_ms(report, forward=80, backward=160, optimizer=160)
    assert (report.steps, codes(report.findings)) == (80, ["lr-skipped-updates"])


@pytest.mark.parametrize("has_loader", [True, False])
@pytest.mark.parametrize("switches_mode", [True, False])
@pytest.mark.parametrize("around", ["all", "each"])
@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode, lambda: torch.set_grad_enabled(False)])
def test_evaluation_is_validation(has_loader, switches_mode, around, context):
    model = Net(forward=1)

    def evaluate():
        model.train(not switches_mode)
        with context() if around == "all" else nullcontext():
            for batch in loader(3, ms=10) if has_loader else [BATCH] * 3:
                with context() if around == "each" else nullcontext():
                    model(batch)
        model.train()
        spend(2)

    report = timed_block(lambda: train(model, sgd(model), loader(4), 3, after_epoch=evaluate), dirpath="record")
    assert_ms(report, forward=12, validation=99 if has_loader else 9, other=6)
    assert list(load_steps("record")["epoch"]) == [0] * 4 + [1] * 4 + [2] * 4


def test_an_evaluation_within_the_epoch_that_is_broken_off():
    model = Net(forward=1)

    def evaluate():
        model.eval()
        with torch.no_grad():
            for batch in loader(9, ms=10):
                model(batch)
                break
        model.train()

    report = timed_block(lambda: train(model, sgd(model), loader(4, ms=2), after_step=evaluate))
    assert_ms(report, loader_start=2, data=6, forward=4, validation=44)


def test_a_teacher_is_no_validation_and_a_model_may_train_in_eval_mode():
    teacher, student = Net(forward=5).eval().requires_grad_(False), Net(forward=1).eval()
    optimizer = sgd(student)

    def script():
        for _ in range(2):
            for batch in loader(3):
                with torch.no_grad():
                    target = teacher(batch)
                (student(batch) - target).sum().backward()
                optimizer.step()

    assert_ms(timed_block(script), forward=36)


class SlowToPickle:
    def __reduce__(self):
        spend(30)
        return int, ()


def test_a_loop_like_nanogpts():
    """It has no loader, makes the next batch between forward and backward, and evaluates before it trains."""

    def get_batch():
        spend(4)
        return BATCH

    def script():
        model = NetWithLoss(forward=2, backward=3)
        optimizer = sgd(model, 1)
        batch = get_batch()
        for iteration in range(6):
            if iteration % 3 == 0:
                model.eval()
                with torch.no_grad():
                    model(batch), model(get_batch())
                model.train()
                if iteration:
                    torch.save(SlowToPickle(), io.BytesIO())
            for _ in range(2):
                loss = model(batch) / 2
                batch = get_batch()
                loss.backward()
            optimizer.step()
        spend(5000)

    report = timed_block(script, dirpath="record")
    assert_ms(report, setup=4, validation=16, checkpoint=30, forward=24, backward=36, optimizer=6, other=5048)
    assert (list(load_steps("record")["step_ms"]), list(load_steps("record")["samples"])) == ([19] * 6, [4] * 6)
    assert "stall" not in [finding.code for finding in report.findings]


def test_what_follows_the_last_update_is_no_part_of_its_step():
    def script():
        model = Net(forward=2)
        optimizer = sgd(model)
        for index, batch in enumerate(loader(50)):
            step(model, optimizer, batch)
            if index == 9:
                break
        spend(9000)

    timed_block(script, dirpath="record")
    assert list(load_steps("record")["step_ms"]) == [2] * 10


def test_a_loss_without_modules_and_a_closure():
    weight = torch.nn.Parameter(torch.ones(4))

    def functional():
        optimizer = torch.optim.SGD([weight], 0.1)
        for batch in loader(4):
            spend(3)
            (batch @ weight).sum().backward()
            optimizer.step()

    def with_closure():
        model = Net(forward=3, backward=1)
        optimizer = sgd(model, 2)
        for batch in loader(4):
            optimizer.step(lambda batch=batch: model(batch).sum().backward())

    assert_ms(timed_block(functional), forward=12)
    report = timed_block(with_closure)
    assert_ms(report, forward=12, backward=4, optimizer=8)
    assert report.steps == 4


class SlowShuffle(torch.utils.data.SequentialSampler):
    def __iter__(self):
        spend(500)
        return super().__iter__()


def slow_to_start():
    return DataLoader(Samples(20), 2, sampler=SlowShuffle(range(20)))


def test_a_loader_that_is_slow_to_start_each_epoch():
    model = Net(forward=10)
    report = timed_block(train, model, sgd(model), slow_to_start(), 5)
    finding = only(report.findings)
    assert (finding.code, finding.evidence["seconds_per_epoch"]) == ("loader-startup", pytest.approx(0.5))


@pytest.mark.parametrize("outer", [range(20), loader(20)], ids=["alone", "beside another"])
def test_a_loader_that_is_started_in_each_step(outer):
    model = Net(forward=10)
    optimizer = sgd(model)

    def script():
        for _ in outer:
            step(model, optimizer, next(iter(slow_to_start())))

    report = timed_block(script)
    finding = only(report.findings)
    assert (finding.code, report.steps, "Combined" in finding.fix) == ("loader-in-step", 20, False)
    assert finding.evidence["location"].endswith(f"{Path(__file__).name}:{script.__code__.co_firstlineno + 2}")
    assert report.seconds["data"] + report.seconds["loader_start"] == pytest.approx(10)


class StartsALoader(IterableDataset):
    def __iter__(self):
        for _ in range(20):
            yield next(iter(slow_to_start()))


@pytest.mark.parametrize("has_trainer", [False, True])
def test_a_data_set_that_starts_a_loader_for_each_batch(has_trainer):
    batches = DataLoader(StartsALoader(), None)
    if has_trainer:
        make_trainer(timer := StepTimeCallback(summary=False)).fit(Model(forward=10), batches)
        report = timer.report()
    else:
        report = timed_block(train, model := Net(forward=10), sgd(model), batches)
    finding = only(report.findings)
    assert finding.code == "loader-in-step"
    assert finding.evidence["location"].endswith(f":{StartsALoader.__iter__.__code__.co_firstlineno + 2}")


def test_two_loaders_read_together_and_an_iterator_from_before_the_block():
    model = Net(forward=1)
    optimizer = sgd(model)

    def zipped():
        for _ in range(2):
            for first, second in zip(loader(3, ms=2), loader(3, ms=4), strict=True):
                step(model, optimizer, first + second)

    report = timed_block(zipped)
    assert_ms(report, loader_start=12, data=24, forward=6)
    assert (report.steps, report.findings) == (6, [])
    assert_ms(timed_block(train, model, optimizer, iter(loader(4, ms=2))), loader_start=2, data=6, forward=4)


def test_time_that_has_no_phase_has_its_line():
    def script():
        model = Net(forward=10)
        optimizer = sgd(model)
        for batch in loader(40):
            step(model, optimizer, batch)
            setattr(CLOCK, "ns", CLOCK.ns + 30_000_000)  # noqa: B010  (a call of a built-in, on this very line)

    report = timed_block(script)
    assert report.lines["other"][0]["location"].endswith(f":{script.__code__.co_firstlineno + 5}")
    assert codes(report.findings) == ["slow-line"]
    assert sys._getframe().f_trace is None


def test_the_fixes_name_no_trainer():
    model = Net(forward=1)

    def after_epoch():
        with torch.no_grad():
            [model(batch) for batch in loader(600)]
        torch.save([SlowToPickle() for _ in range(20)], io.BytesIO())

    report = timed_block(lambda: train(model, sgd(model), loader(10), 5, after_epoch=after_epoch))
    assert {"slow-validation", "slow-checkpoint"} <= {finding.code for finding in report.findings}
    assert [word for word in ("Trainer", "ModelCheckpoint", "limit_val", "_step") if word in str(report)] == []


def test_curves_sections_and_commands(cli):
    model = Net(forward=3)

    def script():
        for batch in loader(60):
            with section("model"):
                step(model, optimizer, batch)

    optimizer = sgd(model)
    for _ in range(2):
        report = timed_block(script, dirpath="steptime", log_every_n_steps=20)
    assert report.sections == {"model": pytest.approx(0.18)}
    for folder in ("steptime", "steptime/fit1"):
        events = EventAccumulator(folder).Reload()
        assert [(each.step, each.value) for each in events.Scalars("steptime/forward_ms")] == [
            (19, 3),
            (39, 3),
            (59, 3),
        ]
        assert events.Scalars("lr/CostlySGD")[0].value == pytest.approx(0.1)
    assert "2 runs" in cli("runs", "steptime")[1]
    assert cli("compare", *sorted(Path("steptime").glob("*.gz")), "--fail-over", 5)[0] == 0


def test_a_log_function_takes_the_place_of_tensorboard(faults, our_warnings):
    model, points = Net(forward=3), []
    timed_block(train, model, sgd(model), loader(100), dirpath="record", log=lambda *point: points.append(point))
    assert [step for metrics, step in points if "steptime/step_ms" in metrics] == [49, 99]
    assert (faults, list(Path("record").glob("*tfevents*"))) == ([], [])
    assert timed_block(train, model, sgd(model), loader(100), log=lambda *point: 1 / 0).steps == 100
    assert len(our_warnings()) == 1


def test_a_block_without_an_update_says_so_in_one_line(capsys):
    with StepTimer() as timer, torch.no_grad():
        [Net()(batch) for batch in loader(3)]
    out, err = capsys.readouterr()
    assert (out, err.count("\n"), "no optimizer made an update" in err) == ("", 1, True)
    assert (timer.report().steps, list(Path().iterdir())) == (0, [])


def test_an_exception_comes_through_and_ends_the_record():
    model = Net(forward=1)
    with pytest.raises(ZeroDivisionError), StepTimer(summary=False) as timer:
        train(model, sgd(model), loader(5), after_epoch=lambda: 1 / 0)
    assert (timer.report().steps, load_report("steptime").ending) == (5, "ZeroDivisionError")


def test_an_update_that_raises_and_is_caught():
    model = Net(forward=1)
    optimizer = sgd(model)

    def script():
        for index, batch in enumerate(loader(6, ms=2)):
            optimizer.cost = lambda index=index: 1 / (index - 2)
            with suppress(ZeroDivisionError):
                step(model, optimizer, batch)

    report = timed_block(script)
    assert_ms(report, loader_start=2, data=10, forward=6)
    assert report.steps == 5


def test_a_callback_inside_the_block_times_its_fit_alone(capsys):
    with StepTimer() as outer:
        make_trainer(inner := StepTimeCallback()).fit(Model(forward=2), loader(4))
    out, err = capsys.readouterr()
    assert (outer.report().steps, inner.report().steps, (out + err).count("lightning-steptime:")) == (0, 4, 1)


def state_of_torch():
    owners = [torch.autograd, torch.serialization, torch.nn.utils, DataLoader, torch.optim.Optimizer, torch.no_grad]
    owners += [torch.amp.GradScaler, torch.autocast, type(iter(loader())).__base__, torch._dynamo.OptimizedModule]
    hooks = [
        torch.nn.modules.module._global_forward_pre_hooks,
        gc.callbacks,
        torch._dynamo.callback_handler.start_callbacks,
    ]
    hooks += [
        getattr(sys.modules["torch.optim.optimizer"], f"_global_optimizer_{when}_hooks") for when in ("pre", "post")
    ]
    functions = [{name: value for name, value in vars(owner).items() if callable(value)} for owner in owners]
    return functions, list(map(len, hooks)), sys.gettrace(), sys.getprofile()


@pytest.mark.parametrize("seed", range(12))
def test_drawn_loops_end_with_the_same_weights_and_nothing_of_ours_is_left(seed):
    draw = random.Random(seed)
    window, has_loader, evaluates, copies = draw.choice([1, 3]), *(draw.random() < 0.5 for _ in range(3))

    def script():
        torch.manual_seed(seed)
        model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(0.2), Net(2, 3).requires_grad_())
        model[0] = torch.nn.Linear(4, 4)
        optimizer = torch.optim.AdamW(model.parameters())
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.9**step)
        for _ in range(2):
            for index, batch in enumerate(loader(6, ms=1, shuffle=True) if has_loader else torch.randn(6, 2, 4), 1):
                model(batch).square().mean().backward()
                if index % window == 0:
                    torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
                    optimizer.step(), scheduler.step(), optimizer.zero_grad()
                if copies:
                    pickle.dumps(copy.deepcopy(model))
            with torch.no_grad():
                evaluates and model(torch.randn(2, 4))
        alive.append(weakref.ref(model))
        return [weight.tolist() for weight in model.parameters()], torch.get_rng_state().tolist()

    alive = []
    expected, before, threads = script(), state_of_torch(), threading.active_count()
    with StepTimer(summary=False) as timer:
        result = script()
        gc.collect()
        assert alive[1]() is None
    assert (result, state_of_torch(), threading.active_count() <= threads + 1) == (expected, before, True)
    report = timer.report()
    assert (report.steps, report.seconds["backward"]) == (12 // window, pytest.approx(0.036))


@pytest.mark.parametrize("how", ["module", "in place", "function"])
def test_a_compiled_model_keeps_its_graphs(how, recwarn):
    def script():
        torch.compiler.reset()
        graphs = []
        options = {"backend": lambda graph, inputs: graphs.append(len(graph.graph.nodes)) or graph, "fullgraph": True}
        model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 1))
        compiled = {"module": torch.compile(model, **options), "function": torch.compile(lambda x: model(x), **options)}
        if how == "in place":
            model = InPlace()
            model.compile(**options)
        train(compiled.get(how, model), sgd(model, 2), loader(6, ms=1), 2)
        return graphs

    expected = script()
    with StepTimer(summary=False) as timer:
        assert script() == expected != []
    assert_ms(timer.report(), loader_start=2, data=10, optimizer=24)
    assert (timer.report().steps, "forward" in timer.report().seconds) == (12, True)
    assert [str(each.message) for each in recwarn if "hook" in str(each.message)] == []


class InPlace(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def forward(self, batch):
        return self.layer(batch)


def test_on_a_gpu_the_buckets_have_the_devices_times(cuda, monkeypatch):
    class Queueing(Net):
        def forward(self, batch):
            cuda.launch(4)
            output = super().forward(batch)
            output.register_hook(lambda gradient: cuda.launch(6))
            return output

    model = Queueing()
    optimizer = sgd(model)
    optimizer.cost = lambda: cuda.launch(2)
    monkeypatch.setattr("lightning_steptime.loop.plain_loop.device_in_use", lambda: torch.device("cuda", 0))
    report = timed_block(train, model, optimizer, loader(30))
    assert report.clock == "events"
    assert [report.median_ms[name] for name in ("forward", "backward", "optimizer")] == pytest.approx(
        [4, 6, 2], abs=0.1
    )


@pytest.mark.parametrize("options", [{"updates": 0}, {"epochs": 1.5}, {"log": "wandb"}, {"sync": "no"}])
def test_a_bad_option_is_named(options):
    with pytest.raises(ValueError, match=f"StepTimer\\({next(iter(options))}="):
        StepTimer(**options)


@pytest.mark.parametrize("has_new_loaders", [False, True])
def test_an_epoch_that_begins_in_eval_mode_is_training(has_new_loaders):
    model, batches = Net(forward=1), loader(4, ms=2)
    optimizer = sgd(model)

    def evaluate():
        model.eval()
        with torch.no_grad():
            [model(batch) for batch in loader(2)]

    def script():
        evaluate()
        for _ in range(3):
            for batch in DataLoader(batches.dataset, 2) if has_new_loaders else batches:
                step(model.train(), optimizer, batch)
            evaluate()

    assert_ms(timed_block(script, dirpath="record"), loader_start=6, data=18, forward=12, validation=8)
    assert list(load_steps("record")["epoch"]) == [0] * 4 + [1] * 4 + [2] * 4


def test_an_evaluation_on_the_training_data_with_gradients_on():
    model, batches = Net(forward=1), loader(4, ms=2)

    def evaluate():
        model.eval()
        [model(batch) for batch in batches]
        model.train()

    report = timed_block(lambda: train(model, sgd(model), batches, 2, after_epoch=evaluate))
    assert_ms(report, loader_start=4, data=12, forward=8, validation=24)


@pytest.mark.parametrize("looks", [0, 1])
def test_an_iterator_that_is_kept_for_a_sample_is_not_the_training_loader(looks):
    def script():
        examples = iter(loader(50))
        [next(examples) for _ in range(looks)]
        model = Net(forward=1)
        train(model, sgd(model), loader(4, ms=2), 3)

    report = timed_block(script, dirpath="record")
    assert (list(load_steps("record")["epoch"]), report.findings) == ([0] * 4 + [1] * 4 + [2] * 4, [])
    assert report.seconds["data"] + report.seconds["loader_start"] == pytest.approx(0.024, abs=0.0021)


def test_validation_is_found_where_no_module_is_called():
    weight = torch.nn.Parameter(torch.ones(4))
    optimizer = torch.optim.SGD([weight], 0.1)

    def evaluate():
        with torch.no_grad():
            [batch @ weight for batch in loader(3, ms=10)]

    report = timed_block(lambda: train(weight.mul, optimizer, loader(4), 2, after_epoch=evaluate), dirpath="record")
    assert_ms(report, validation=60)
    assert list(load_steps("record")["samples"]) == [2] * 8


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_torchscript_model():
    model = torch.jit.script(torch.nn.Sequential(torch.nn.Linear(4, 1)))
    report = timed_block(train, model, sgd(model, 2), loader(40, ms=100))
    assert_ms(report, loader_start=100, data=3900, optimizer=80)


class Interrupted(Net):
    is_interrupted = True

    def forward(self, batch):
        if self.is_interrupted:
            raise KeyboardInterrupt
        return super().forward(batch)


def test_ctrl_c_in_the_forward_pass_leaves_a_model_that_can_be_saved():
    model = Interrupted()
    with StepTimer(summary=False, dirpath=None):
        with suppress(KeyboardInterrupt):
            model(BATCH)
        saved, copied = pickle.dumps(model), copy.deepcopy(model)
    assert (b"lightning_steptime" in saved, len(model._forward_hooks)) == (False, 0)
    for each in (pickle.loads(saved), copied):
        each.is_interrupted = False
        assert each(BATCH).shape == (2, 1)


@pytest.mark.real_clock
@pytest.mark.parametrize(
    ("batches", "options", "stops_in_loop", "hangs"),
    [
        (loader(9), {}, False, False),
        (loader(9), {}, True, True),
        ([BATCH] * 9, {}, False, False),
        ([BATCH] * 9, {"updates": 5}, False, False),
        ([BATCH] * 9, {"updates": 9}, True, True),
    ],
)
def test_what_follows_the_training_is_no_hang(batches, options, stops_in_loop, hangs, capfd):
    model = Net()
    optimizer = sgd(model)

    def script():
        for index, batch in enumerate(batches):
            step(model, optimizer, batch)
            if index == 4:
                time.sleep(1.5 * stops_in_loop)
                break
        time.sleep(1.5 * (not stops_in_loop))

    timed_block(script, hang_after=0.3, **options)
    assert ("hang" in capfd.readouterr().err) == hangs


def test_a_long_wait_in_our_own_work_is_not_put_on_the_users_line(monkeypatch):
    def open_slowly(outputs):
        for _ in range(100):
            spend(20)
            time.sleep(0.02)  # so that the watchdog looks meanwhile
        open_outputs(outputs)

    open_outputs = Outputs.open
    monkeypatch.setattr(Outputs, "open", open_slowly)
    model = Net(forward=3)
    report = timed_block(train, model, sgd(model), loader(10))
    assert (report.own_seconds, report.lines.get("logging", [])) == (pytest.approx(2), [])


def test_the_advice_on_a_rollout_says_why_it_counts_as_validation():
    def script():
        model = Net(forward=50)
        optimizer = sgd(model)
        for _ in range(20):
            with torch.no_grad():
                for _ in range(8):
                    model(BATCH)
            step(model, optimizer, BATCH)

    finding = only(timed_block(script).findings)
    assert (finding.code, "this may be a rollout" in finding.fix) == ("slow-validation", True)


@pytest.mark.parametrize("batches", [[BATCH] * 3, loader(3)], ids=["no loader", "loader"])
def test_a_closure_that_is_called_again_and_again_has_one_batch(batches):
    def script():
        model = NetWithLoss(forward=1)
        optimizer = torch.optim.LBFGS(model.parameters(), lr=1e-3, max_iter=5)
        for batch in batches:

            def closure(batch=batch):
                loss = model(batch)
                loss.backward()
                return loss

            optimizer.step(closure)

    report = timed_block(script, dirpath="record")
    assert_ms(report, forward=15)
    assert (list(load_steps("record")["samples"]), report.settings["accumulate_grad_batches"]) == ([2, 2, 2], 1)


@pytest.mark.parametrize(("folds", "expected"), [(1, {}), (2, {"CostlySGD": 0.04, "CostlySGD-1": 0.04})])
def test_an_optimizer_keeps_its_time_from_before_the_next_was_made(folds, expected):
    def script():
        for _ in range(folds):
            models.append(Net(forward=3, backward=1))
            optimizers.append(sgd(models[-1]))
            train(models[-1], optimizers[-1], loader(10))

    models, optimizers = [], []
    assert timed_block(script).optimizers == pytest.approx(expected)


@pytest.mark.parametrize("raises", [True, False], ids=["an error", "None"])
def test_a_bad_batch_that_the_loop_skips_has_no_samples(raises):
    def collate(numbers):
        if numbers[0] % 6 != 4:
            return BATCH
        if raises:
            raise ValueError("a corrupt file")
        return None

    def script():
        model = Net(forward=1)
        optimizer = sgd(model)
        batches = iter(DataLoader(range(20), 2, collate_fn=collate))
        for _ in range(10):
            with suppress(ValueError):
                if (batch := next(batches)) is not None:
                    step(model, optimizer, batch)

    timed_block(script, dirpath="record")
    assert list(load_steps("record")["samples"]) == [2] * 7
